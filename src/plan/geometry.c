#include "plan/geometry.h"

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
  MUON_REQUIRE((unsigned)p->scale <= MUON_SCALE_MATCH_RMS_ADAMW, "its scale rule is %d", p->scale);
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

/* The sides of the area once its runs are pushed together. */
static muon_box area_packed(const muon_area *area) {
  muon_box box = area->bounds;
  box.extent[area->axis] = muon_ceil_div(box.extent[area->axis], area->period) * area->run;
  return box;
}

void muon_parameter_block_shape(const muon_parameter *parameter, int32_t block, int64_t *rows,
                                int64_t *cols) {
  const muon_area area = muon_parameter_area(parameter, 0, block);
  *rows = area_packed(&area).extent[parameter->cut == MUON_CUT_FLATTEN ? 0 : parameter->dims - 2];
  *cols = muon_area_elements(&area) / *rows;
}

muon_box muon_box_whole(int32_t dims, const int64_t *shape) {
  muon_box box = {0};
  memcpy(box.extent, shape, (size_t)dims * sizeof *shape);
  return box;
}

int64_t muon_box_elements(int32_t dims, const muon_box *box) {
  int64_t elements = 1;
  for (int32_t d = 0; d < dims; d++) elements *= box->extent[d];
  return elements;
}

muon_status muon_box_check(const char *name, int32_t dims, const int64_t *shape,
                           const muon_box *box) {
  for (int32_t d = 0; d < dims; d++) {
    const int64_t offset = box->offset[d];
    const int64_t extent = box->extent[d];
    MUON_REQUIRE(offset >= 0 && extent >= 0 && (extent == 0 || extent <= shape[d] - offset) &&
                     extent <= shape[d],
                 "parameter '%s': offset %ld and extent %ld do not fit dimension %d, of size %ld",
                 name, offset, extent, d, shape[d]);
  }
  return MUON_OK;
}

bool muon_box_intersect(int32_t dims, const muon_box *a, const muon_box *b, muon_box *common) {
  muon_box result = {0};
  for (int32_t d = 0; d < dims; d++) {
    if (a->extent[d] == 0 || b->extent[d] == 0) return false;
    result.offset[d] = muon_max(a->offset[d], b->offset[d]);
    result.extent[d] =
        muon_min(a->offset[d] + a->extent[d], b->offset[d] + b->extent[d]) - result.offset[d];
    if (result.extent[d] <= 0) return false;
  }
  *common = result;
  return true;
}

int32_t muon_box_longest(int32_t dims, const muon_box *box) {
  int32_t longest = 0;
  for (int32_t d = 1; d < dims; d++) {
    if (box->extent[d] > box->extent[longest]) longest = d;
  }
  return longest;
}

muon_box muon_box_part(int32_t dims, const muon_box *box, int64_t index, int64_t count) {
  const int32_t d = muon_box_longest(dims, box);
  const int64_t size = box->extent[d] / count;
  const int64_t larger = box->extent[d] % count;
  muon_box part = *box;
  part.offset[d] += index * size + muon_min(index, larger);
  part.extent[d] = size + (index < larger);
  return part;
}

bool muon_strides_dense(int32_t dims, const int64_t *strides) {
  for (int32_t d = 0; strides && d < dims; d++) {
    if (strides[d] != 0) return false;
  }
  return true;
}

muon_status muon_tensor_check(const char *name, const char *role, int32_t dims, const muon_box *box,
                              const muon_tensor *tensor, muon_dtype type, bool written) {
  MUON_REQUIRE(tensor && tensor->data, "parameter '%s': its %s is NULL", name, role);
  MUON_REQUIRE((uintptr_t)tensor->data % (uintptr_t)muon_dtype_bytes(type) == 0,
               "parameter '%s': its %s is not aligned to one element", name, role);
  if (muon_strides_dense(dims, tensor->strides)) return MUON_OK;
  for (int32_t d = 0; d < dims; d++) {
    MUON_REQUIRE(box->extent[d] == 1 || tensor->strides[d] >= (written ? 1 : 0),
                 "parameter '%s': its %s has stride %ld in dimension %d", name, role,
                 tensor->strides[d], d);
  }
  return MUON_OK;
}

muon_area muon_area_of_box(int32_t dims, const muon_box *box) {
  return (muon_area){.dims = dims, .run = box->extent[0], .period = box->extent[0], .bounds = *box};
}

int64_t muon_area_elements(const muon_area *area) {
  const muon_box packed = area_packed(area);
  return muon_box_elements(area->dims, &packed);
}

int64_t muon_area_overlap(const muon_area *area, const muon_box *box) {
  muon_patch patches[MUON_MAX_PATCHES];
  const int32_t count = muon_area_patches(area, box, patches);
  int64_t elements = 0;
  for (int32_t i = 0; i < count; i++) elements += muon_patch_elements(&patches[i]);
  return elements;
}

/* `start` counts from the area's first element along its axis. */
static muon_patch patch_of_runs(const muon_area *area, const muon_box *common, int64_t start,
                                int64_t length, int64_t periods) {
  muon_patch patch = {.dims = area->dims, .axis = area->axis, .period = area->period};
  memcpy(patch.origin, common->offset, sizeof common->offset);
  memcpy(patch.extent + 1, common->extent, sizeof common->extent);
  patch.origin[area->axis] = area->bounds.offset[area->axis] + start;
  patch.extent[area->axis + 1] = length;
  patch.extent[0] = periods;
  return patch;
}

int32_t muon_area_patches(const muon_area *area, const muon_box *box,
                          muon_patch patches[MUON_MAX_PATCHES]) {
  muon_box common;
  if (!muon_box_intersect(area->dims, &area->bounds, box, &common)) return 0;
  int64_t start = common.offset[area->axis] - area->bounds.offset[area->axis];
  const int64_t end = start + common.extent[area->axis];
  int32_t count = 0;

  const int64_t phase = start % area->period;
  if (phase > 0) {
    const int64_t length = muon_min(end - start, area->run - phase);
    if (length > 0) patches[count++] = patch_of_runs(area, &common, start, length, 1);
    start += area->period - phase;
  }
  if (end - start >= area->run) {
    const int64_t periods = (end - start - area->run) / area->period + 1;
    patches[count++] = patch_of_runs(area, &common, start, area->run, periods);
    start += periods * area->period;
  }
  if (start < end) patches[count++] = patch_of_runs(area, &common, start, end - start, 1);
  return count;
}

int64_t muon_patch_elements(const muon_patch *patch) {
  int64_t elements = 1;
  for (int32_t d = 0; d <= patch->dims; d++) elements *= patch->extent[d];
  return elements;
}

muon_walk muon_patch_in_box(const muon_patch *patch, const muon_box *box, const int64_t *strides) {
  const bool dense = !strides || muon_strides_dense(patch->dims, strides);
  muon_walk walk = {0};
  int64_t dense_stride = 1;
  for (int32_t d = patch->dims - 1; d >= 0; d--) {
    walk.strides[d + 1] = dense ? dense_stride : strides[d];
    walk.offset += (patch->origin[d] - box->offset[d]) * walk.strides[d + 1];
    dense_stride *= box->extent[d];
  }
  walk.strides[0] = patch->period * walk.strides[patch->axis + 1];
  return walk;
}

muon_walk muon_patch_in_area(const muon_patch *patch, const muon_area *area) {
  const muon_box box = area_packed(area);
  const int64_t start = patch->origin[area->axis] - box.offset[area->axis];
  muon_patch packed = *patch;
  packed.origin[area->axis] -= start / area->period * (area->period - area->run);
  packed.period = area->run;
  return muon_patch_in_box(&packed, &box, NULL);
}

muon_walk muon_patch_packed(const muon_patch *patch) {
  muon_walk walk = {0};
  int64_t stride = 1;
  for (int32_t d = patch->dims - 1; d >= 0; d--) {
    walk.strides[d + 1] = stride;
    stride *= patch->extent[d + 1];
    if (d == patch->axis) {
      walk.strides[0] = stride;
      stride *= patch->extent[0];
    }
  }
  return walk;
}
