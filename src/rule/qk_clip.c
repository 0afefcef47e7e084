/* See qk_clip.h. */
#include "rule/qk_clip.h"

#include <float.h>
#include <math.h>

double muon_qk_gamma(const float *logits, int32_t heads, double threshold) {
  double largest = -INFINITY;
  for (int32_t h = 0; h < heads; h++) largest = fmax(largest, logits[h]);
  return largest > threshold ? threshold / largest : 1;
}

float muon_qk_factor(muon_qk_part part, double gamma, double alpha) {
  const double exponents[] = {
      [MUON_QK_QUERY] = alpha, [MUON_QK_KEY] = 1 - alpha, [MUON_QK_ROTARY] = 1};
  return (float)fmax(pow(gamma, exponents[part]), FLT_MIN);
}

muon_status muon_qk_rows_resolve(const muon_parameter *parameter, int32_t groups,
                                 muon_qk_rows *rows) {
  const char *name = parameter->name;
  MUON_REQUIRE((uint32_t)rows->part <= MUON_QK_ROTARY, "parameter '%s': there is no part %d", name,
               (int)rows->part);
  MUON_REQUIRE(rows->axis >= 0 && rows->axis < parameter->dims, "parameter '%s' has no axis %d",
               name, rows->axis);
  const int64_t length = parameter->shape[rows->axis];
  if (rows->size == 0) {
    MUON_REQUIRE(length % groups == 0, "parameter '%s': its %ld outputs are not %d equal groups",
                 name, length, groups);
    rows->size = length / groups;
  }
  if (rows->period == 0) rows->period = rows->size;
  /* The earlier bounds keep the last from overflowing. */
  MUON_REQUIRE(rows->start >= 0 && rows->start < length && rows->size > 0 &&
                   rows->size <= rows->period && rows->period <= length &&
                   rows->start + (groups - 1) * rows->period + rows->size <= length,
               "parameter '%s': its %ld outputs do not hold %d groups of %ld, one every %ld from "
               "%ld on",
               name, length, groups, rows->size, rows->period, rows->start);
  return MUON_OK;
}

muon_box muon_qk_rows_box(const muon_parameter *parameter, const muon_qk_rows *rows,
                          int32_t group) {
  muon_box box = muon_box_whole(parameter->dims, parameter->shape);
  box.offset[rows->axis] = rows->start + group * rows->period;
  box.extent[rows->axis] = rows->size;
  return box;
}
