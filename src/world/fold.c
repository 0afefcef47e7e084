/* See fold.h. */
#include "world/fold.h"

#include <stdlib.h>
#include <string.h>

muon_status muon_fold_append(muon_bytes *total, const muon_bytes *part) {
  return muon_bytes_append(total, part->data, part->size);
}

muon_status muon_fold_or(muon_bytes *total, const muon_bytes *part) {
  MUON_CHECK(total->size == part->size, MUON_ERROR_MISMATCH, "ranks pass different sizes");
  unsigned char *bits = (unsigned char *)total->data;
  for (int64_t i = 0; i < part->size; i++) bits[i] |= (unsigned char)part->data[i];
  return MUON_OK;
}

muon_status muon_fold_equal(muon_bytes *total, const muon_bytes *part) {
  MUON_CHECK(total->size == part->size && memcmp(total->data, part->data, (size_t)part->size) == 0,
             MUON_ERROR_MISMATCH, "ranks pass different values");
  return MUON_OK;
}

muon_status muon_fold_sums(muon_bytes *total, const muon_bytes *part) {
  double *sums = (double *)total->data;
  const double *terms = (const double *)part->data;
  for (size_t i = 0; i < (size_t)total->size / sizeof *sums; i++) sums[i] += terms[i];
  return MUON_OK;
}

muon_status muon_fold_sorted(muon_bytes *total, const muon_bytes *part,
                             int (*compare)(const void *a, const void *b),
                             muon_status (*join)(void *kept, const void *other)) {
  MUON_AUTOFREE muon_bytes merged = {0};
  for (int64_t i = 0, j = 0; i < total->size || j < part->size;) {
    const char *a = total->data + i, *b = part->data + j;
    const int order = i == total->size ? 1 : j == part->size ? -1 : compare(a, b);
    const char *next = order <= 0 ? a : b;
    const int64_t size = *(const int64_t *)next;
    MUON_TRY(muon_bytes_append(&merged, next, size));
    if (order == 0) MUON_TRY(join(merged.data + merged.size - size, b));
    if (order <= 0) i += size;
    if (order >= 0) j += size;
  }
  free(total->data);
  *total = merged;
  merged.data = NULL;
  return MUON_OK;
}
