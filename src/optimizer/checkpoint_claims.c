/* Lists of boxes that merge on their way up the tree, so that a thousand replicas cost no more
 * than one. */
#include "optimizer/checkpoint.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static int compare_boxes(const char *a_key, const muon_box *a, const char *b_key,
                         const muon_box *b) {
  const int order = strcmp(a_key, b_key);
  for (int32_t d = 0; order == 0 && d < MUON_MAX_DIMS; d++) {
    if (a->offset[d] != b->offset[d]) return MUON_COMPARE(a->offset[d], b->offset[d]);
    if (a->extent[d] != b->extent[d]) return MUON_COMPARE(a->extent[d], b->extent[d]);
  }
  return order;
}

static int compare_items(const void *left, const void *right) {
  const muon_array *a = left, *b = right;
  return compare_boxes(a->name, &a->box, b->name, &b->box);
}

int muon_claims_compare(const muon_claim *a, const muon_claim *b) {
  return compare_boxes(a->key, &a->box, b->key, &b->box);
}

static muon_stored whole_of(const muon_claim *claim) {
  muon_array array = {.name = claim->key, .type = claim->type, .dims = claim->dims};
  memcpy(array.shape, claim->shape, sizeof array.shape);
  return muon_item_whole(&array);
}

muon_status muon_claims_make(muon_items *items, int32_t rank, muon_bytes *claims) {
  if (items->count > 0) qsort(items->at, (size_t)items->count, sizeof(muon_array), compare_items);
  for (int64_t i = 0; i < items->count; i++) {
    const muon_array *item = &items->at[i];
    MUON_REQUIRE(i == 0 || compare_items(item - 1, item) != 0, "rank %d gives %s twice", rank,
                 item->name);
    const size_t length = strlen(item->name);
    const int64_t size = muon_round_up((int64_t)(sizeof(muon_claim) + length + 1), 8);
    MUON_TRY(muon_bytes_resize(claims, claims->size + size));
    muon_claim *claim = memset(claims->data + claims->size - size, 0, (size_t)size);
    *claim = (muon_claim){size, item->type, item->dims, .box = item->box, .writer = rank};
    memcpy(claim->shape, item->shape, sizeof claim->shape);
    memcpy(claim->key, item->name, length + 1);
    claim->lot = XXH3_64bits_withSeed(item->name, length, (uint64_t)rank);
  }
  return MUON_OK;
}

static muon_status check_alike(const muon_claim *a, const muon_claim *b) {
  const muon_stored first = whole_of(a), second = whole_of(b);
  MUON_CHECK(a->type == b->type && a->dims == b->dims &&
                 memcmp(a->shape, b->shape, sizeof a->shape) == 0,
             MUON_ERROR_MISMATCH, "%s is %s on rank %ld, but %s on rank %ld", a->key,
             muon_stored_text(&first).text, a->writer, muon_stored_text(&second).text, b->writer);
  return MUON_OK;
}

static const muon_claim *claim_at(const muon_bytes *list, int64_t offset) {
  return offset < list->size ? (const muon_claim *)(list->data + offset) : NULL;
}

static muon_status merge(const muon_bytes *left, const muon_bytes *right, muon_bytes *merged) {
  for (int64_t i = 0, j = 0;;) {
    const muon_claim *a = claim_at(left, i), *b = claim_at(right, j);
    if (!a && !b) return MUON_OK;
    const int order = a && b ? muon_claims_compare(a, b) : a ? -1 : 1;
    const muon_claim *next = order < 0 || (order == 0 && a->lot <= b->lot) ? a : b;
    if (order == 0) {
      MUON_TRY(check_alike(a, b));
      MUON_CHECK(a->checksum == b->checksum, MUON_ERROR_MISMATCH,
                 "ranks %ld and %ld hold different values in the same box of %s; save it from one "
                 "rank, or under a name for each",
                 a->writer, b->writer, a->key);
    }
    MUON_TRY(muon_bytes_append(merged, next, next->size));
    i += order <= 0 ? next->size : 0;
    j += order >= 0 ? next->size : 0;
  }
}

muon_status muon_claims_merge(muon_bytes *total, const muon_bytes *part, void *context) {
  (void)context;
  muon_bytes merged = {0};
  const muon_status status = merge(total, part, &merged);
  free(status == MUON_OK ? total->data : merged.data);
  if (status == MUON_OK) *total = merged;
  return status;
}

/* An array must be covered by the same rule as a parameter. */
static muon_status check_cover(const muon_claim *claim, muon_bytes *holdings) {
  muon_parameter parameter = {.name = claim->key, .dims = claim->dims, .cut = MUON_CUT_PASSIVE};
  memcpy(parameter.shape, claim->shape, sizeof parameter.shape);
  muon_layout layout;
  const muon_status status =
      muon_layout_build(&parameter, 1, (muon_holding *)holdings->data,
                        holdings->size / (int64_t)sizeof(muon_holding), MUON_DEVICE_CPU, &layout);
  muon_layout_destroy(&layout);
  holdings->size = 0;
  return status;
}

static muon_status check_all(const muon_bytes *claims, muon_bytes *holdings) {
  MUON_TRY(muon_bytes_resize(holdings, 0));
  MUON_EACH_CLAIM(claim, claims) {
    const muon_holding holding = {.rank = (int32_t)claim->writer, .box = claim->box};
    if (muon_box_elements(claim->dims, &claim->box) > 0)
      MUON_TRY(muon_bytes_append(holdings, &holding, sizeof holding));
    const muon_claim *next = claim_at(claims, (char *)claim - claims->data + claim->size);
    MUON_TRY(next && strcmp(claim->key, next->key) == 0 ? check_alike(claim, next)
                                                        : check_cover(claim, holdings));
  }
  return MUON_OK;
}

muon_status muon_claims_check(const muon_bytes *claims) {
  muon_bytes holdings = {0};
  const muon_status status = check_all(claims, &holdings);
  free(holdings.data);
  return status;
}

muon_status muon_claims_record(const muon_bytes *claims, muon_manifest *manifest) {
  int64_t count = 0;
  MUON_EACH_CLAIM(claim, claims) count++;
  MUON_NEW(manifest->records, count);
  MUON_NEW(manifest->parts, count);
  muon_record *record = NULL;
  muon_part *part = manifest->parts;
  MUON_EACH_CLAIM(claim, claims) {
    if (!record || strcmp(record->whole.name, claim->key) != 0) {
      record = &manifest->records[manifest->record_count++];
      *record = (muon_record){.whole = whole_of(claim), .parts = part};
    }
    if (muon_box_elements(claim->dims, &claim->box) == 0) continue;
    *part++ = (muon_part){claim->writer, claim->box, claim->checksum};
    record->part_count++;
  }
  return MUON_OK;
}
