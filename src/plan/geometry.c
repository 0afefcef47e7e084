/* Checks a parameter's description against the limits, and finds its matrices. */
#include "plan/geometry.h"

#include "rule/rule.h"

#include <errno.h>
#include <jansson.h>
#include <string.h>

static int32_t split_dimension(const muon_parameter *p) {
  return p->cut == MUON_CUT_FLATTEN ? p->split.axis : p->dims - 2 + p->split.axis;
}

static muon_status check_shape(const muon_parameter *p) {
  MUON_REQUIRE(p->dims >= 1 && p->dims <= MUON_MAX_DIMS,
               "it has %d dimensions; 1 to %d are allowed", p->dims, MUON_MAX_DIMS);
  int64_t elements = 1;
  for (int32_t d = 0; d < p->dims; d++) {
    MUON_REQUIRE(p->shape[d] >= (p->cut == MUON_CUT_PASSIVE ? 0 : 1), "dimension %d has size %ld",
                 d, p->shape[d]);
    MUON_REQUIRE(p->shape[d] <= MUON_MAX_ELEMENTS / elements,
                 "it has more than the limit of %lld elements", MUON_MAX_ELEMENTS);
    elements *= muon_max(p->shape[d], 1);
  }
  if (p->cut == MUON_CUT_PASSIVE) return MUON_OK;
  MUON_REQUIRE(p->dims >= 2, "it has one dimension; give a flattened weight its logical shape, or "
                             "make it passive");
  MUON_REQUIRE(p->dims <= 3 || p->cut != MUON_CUT_DEFAULT,
               "it has %d dimensions; say whether to flatten it or to cut it as a stack", p->dims);
  return MUON_OK;
}

static muon_status check_split(const muon_parameter *p) {
  const muon_split *split = &p->split;
  MUON_REQUIRE(split->blocks >= 0 && split->blocks <= MUON_MAX_BLOCKS,
               "it is split into %d blocks; the limit is %d", split->blocks, MUON_MAX_BLOCKS);
  if (split->blocks <= 1) return MUON_OK;
  MUON_REQUIRE(p->cut != MUON_CUT_PASSIVE, "it is passive, so it cannot be split");
  MUON_REQUIRE(split->axis == 0 || split->axis == 1, "its split axis is %d; it must be 0 or 1",
               split->axis);
  MUON_REQUIRE(p->cut != MUON_CUT_FLATTEN || split->axis == 0 || p->dims == 2,
               "it is flattened, so only its rows can be split");
  const int64_t length = p->shape[split_dimension(p)];
  int64_t total = split->sizes ? 0 : split->blocks;
  for (int32_t b = 0; split->sizes && b < split->blocks; b++) {
    MUON_REQUIRE(split->sizes[b] >= 1 && split->sizes[b] <= length,
                 "block %d of its split has size %ld, along a side of %ld", b, split->sizes[b],
                 length);
    total += split->sizes[b];
  }
  if (split->sizes && !split->interleaved) {
    MUON_REQUIRE(total == length, "its split sizes add up to %ld, but that side is %ld", total,
                 length);
  }
  MUON_REQUIRE(length % total == 0, "its split needs a multiple of %ld, but that side is %ld",
               total, length);
  return MUON_OK;
}

static muon_status check_description(const muon_parameter *p) {
  MUON_REQUIRE((unsigned)p->weight_type <= MUON_F16, "its weight type is %d", p->weight_type);
  MUON_REQUIRE((unsigned)p->gradient_type <= MUON_F16, "its gradient type is %d", p->gradient_type);
  MUON_REQUIRE((unsigned)p->cut <= MUON_CUT_PASSIVE, "its cut is %d", p->cut);
  MUON_TRY(muon_rules_check(p));
  MUON_TRY(check_shape(p));
  MUON_TRY(check_split(p));
  if (p->cut == MUON_CUT_PASSIVE) return MUON_OK;

  const int32_t triples = p->method.coefficient_count;
  MUON_REQUIRE(triples >= 0 && triples <= MUON_MAX_STEPS,
               "it has %d coefficient triples; the limit is %d", triples, MUON_MAX_STEPS);
  MUON_REQUIRE(triples == 0 || p->method.coefficients, "its coefficients are NULL");
  for (int32_t b = 0; b < muon_parameter_blocks(p); b++) {
    int64_t rows = 0;
    int64_t cols = 0;
    muon_parameter_block_shape(p, b, &rows, &cols);
    MUON_REQUIRE(muon_min(rows, cols) <= MUON_MAX_SHORT_SIDE &&
                     muon_max(rows, cols) <= MUON_MAX_LONG_SIDE,
                 "its matrices are %ld x %ld; the limit is %d x %d", rows, cols,
                 MUON_MAX_SHORT_SIDE, MUON_MAX_LONG_SIDE);
  }
  return MUON_OK;
}

muon_status muon_name_check(const char *what, const char *name) {
  MUON_REQUIRE(name && name[0], "%s has no name", what);
  MUON_REQUIRE(strnlen(name, MUON_MAX_NAME_BYTES + 1) <= MUON_MAX_NAME_BYTES,
               "the name '%.60s...' is longer than the limit of %d bytes", name,
               MUON_MAX_NAME_BYTES);
  /* Checkpoints keep names in JSON, so its rules for text apply from the start. */
  errno = 0;
  json_t *text = json_string(name);
  MUON_CHECK(text || errno != ENOMEM, MUON_ERROR_MEMORY, "out of host memory for a name");
  MUON_REQUIRE(text, "the name '%s' of %s is not UTF-8", name, what);
  json_decref(text);
  return MUON_OK;
}

muon_status muon_parameter_check(const muon_parameter *parameter) {
  MUON_TRY(muon_name_check("a parameter", parameter->name));
  MUON_REQUIRE(check_description(parameter) == MUON_OK, "parameter '%s': %s", parameter->name,
               muon_error_buffer());
  return MUON_OK;
}

int64_t muon_parameter_stack(const muon_parameter *parameter) {
  if (parameter->cut == MUON_CUT_PASSIVE) return 0;
  if (parameter->cut == MUON_CUT_FLATTEN) return 1;
  int64_t count = 1;
  for (int32_t d = 0; d < parameter->dims - 2; d++) count *= parameter->shape[d];
  return count;
}

int32_t muon_parameter_blocks(const muon_parameter *parameter) {
  return parameter->split.blocks > 1 ? parameter->split.blocks : 1;
}

muon_area muon_parameter_area(const muon_parameter *parameter, int64_t stack_index, int32_t block) {
  muon_box box = muon_box_whole(parameter->dims, parameter->shape);
  for (int32_t d = parameter->dims - 3; d >= 0 && parameter->cut != MUON_CUT_FLATTEN; d--) {
    box.offset[d] = stack_index % parameter->shape[d];
    box.extent[d] = 1;
    stack_index /= parameter->shape[d];
  }
  muon_area area = muon_area_of_box(parameter->dims, &box);
  const muon_split *split = &parameter->split;
  if (split->blocks <= 1) return area;

  area.axis = split_dimension(parameter);
  const int64_t length = parameter->shape[area.axis];
  area.run = split->interleaved ? 1 : length / split->blocks;
  area.period = area.run * split->blocks;
  int64_t start = area.run * block;
  if (split->sizes) {
    area.run = split->sizes[block];
    area.period = 0;
    for (int32_t b = 0; b < split->blocks; b++) {
      if (b == block) start = area.period;
      area.period += split->sizes[b];
    }
  }
  area.bounds.offset[area.axis] = start;
  area.bounds.extent[area.axis] = length - area.period + area.run;
  return area;
}

void muon_parameter_block_shape(const muon_parameter *parameter, int32_t block, int64_t *rows,
                                int64_t *cols) {
  const muon_area area = muon_parameter_area(parameter, 0, block);
  *rows =
      muon_area_packed(&area).extent[parameter->cut == MUON_CUT_FLATTEN ? 0 : parameter->dims - 2];
  *cols = muon_area_elements(&area) / *rows;
}
