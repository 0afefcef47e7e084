/* Turns the caller's arrays, the owners' fields and the holders' momenta into items, under the
 * names that docs/checkpoint-format.md gives. Also describes the parameters for the manifest. */
#include "checkpoint/items.h"

#include "rule/rule.h"

#include <stdlib.h>
#include <string.h>

typedef struct dense_copy {
  int64_t piece;
  void *data;
} dense_copy;

static muon_status add(muon_items *items, const char *key, const muon_array *array) {
  muon_array item = {.type = array->type, .dims = array->dims, .host = array->host};
  item.tensor.data = array->tensor.data;
  const bool dense = muon_strides_dense(item.dims, array->tensor.strides);
  for (int64_t d = item.dims - 1, stride = 1; d >= 0; stride *= item.box.extent[d--]) {
    item.shape[d] = array->shape[d];
    item.box.offset[d] = array->whole ? 0 : array->box.offset[d];
    item.box.extent[d] = array->whole ? array->shape[d] : array->box.extent[d];
    item.tensor.strides[d] = dense ? stride : array->tensor.strides[d];
  }
  /* Empty boxes only declare their tensor, so all are alike. */
  if (muon_box_elements(item.dims, &item.box) == 0) item.box = (muon_box){0};

  char *name = NULL;
  MUON_TRY(muon_bytes_append(&items->storage, &item, sizeof item));
  items->at = (muon_array *)items->storage.data;
  MUON_NEW(name, (int64_t)strlen(key) + 1);
  items->at[items->count++].name = memcpy(name, key, strlen(key) + 1);
  return MUON_OK;
}

void muon_items_destroy(muon_items *items) {
  for (int64_t i = 0; i < items->count; i++) free((char *)items->at[i].name);
  for (int64_t at = 0; at < items->copies.size; at += sizeof(dense_copy))
    muon_queue_release(items->state->queue, MUON_SPACE_DEVICE,
                       ((dense_copy *)(items->copies.data + at))->data);
  free(items->copies.data);
  free(items->storage.data);
  *items = (muon_items){0};
}

static muon_status check_array(const muon_array *array) {
  const char *name = array->name;
  MUON_TRY(muon_name_check("an array", name));
  MUON_REQUIRE(muon_element_name(array->type), "array '%s' has type %d", name, array->type);
  MUON_REQUIRE(array->dims >= 0 && array->dims <= MUON_MAX_DIMS,
               "array '%s' has %d dimensions; the limit is %d", name, array->dims, MUON_MAX_DIMS);
  MUON_REQUIRE(muon_shape_elements(array->dims, array->shape) >= 0,
               "array '%s' has a negative side, or more than the limit of %lld elements", name,
               MUON_MAX_ELEMENTS);
  const muon_box box = array->whole ? muon_box_whole(array->dims, array->shape) : array->box;
  MUON_TRY(muon_box_check(name, array->dims, array->shape, &box));
  if (muon_box_elements(array->dims, &box) == 0) return MUON_OK;
  MUON_REQUIRE(array->tensor.data, "array '%s' has no memory", name);
  for (int32_t d = 0; d < array->dims; d++) {
    const int64_t stride = array->tensor.strides[d];
    MUON_REQUIRE(stride >= 0 && stride <= 256 * MUON_MAX_ELEMENTS / box.extent[d],
                 "array '%s' has stride %ld in dimension %d", name, stride, d);
  }
  return MUON_OK;
}

muon_status muon_items_add_arrays(muon_items *items, const muon_array *arrays, int64_t count,
                                  const void *blob, int64_t blob_bytes) {
  MUON_REQUIRE(count >= 0 && count <= MUON_MAX_PIECES, "there are %ld arrays; the limit is %d",
               count, MUON_MAX_PIECES);
  MUON_REQUIRE(arrays || count == 0, "the arrays are NULL");
  for (int64_t i = 0; i < count; i++) {
    char key[MUON_KEY_BYTES];
    MUON_TRY(check_array(&arrays[i]));
    snprintf(key, sizeof key, MUON_ARRAY_PREFIX "%s", arrays[i].name);
    MUON_TRY(add(items, key, &arrays[i]));
  }
  if (!blob) return MUON_OK;
  const muon_array bytes = {MUON_BLOB_KEY, MUON_ELEMENT_U8, 1,
                            {blob_bytes},  .whole = true,   .tensor.data = (void *)blob,
                            .host = true};
  MUON_TRY(check_array(&bytes));
  return add(items, MUON_BLOB_KEY, &bytes);
}

/* Small matrices of a stack share a tensor, since each tensor costs JSON and a system call. Bundles
 * stay small because a rank tests the whole of each part that it needs a matrix from. These two
 * numbers are part of the format. */
enum { BUNDLE_MATRICES = 64, BUNDLE_ELEMENTS = 1 << 19 };
/* All that an item spans travels to and from a GPU. */
enum { MAX_RUN_SPAN_BYTES = 16 << 20 };

/* Adds the one matrix of `next` to `run`, if it follows in the stack and at the run's stride. */
static bool extend(muon_array *run, const muon_array *next) {
  const int64_t count = run->box.extent[0], element_bytes = muon_element_bytes(run->type);
  const int64_t distance = (const char *)next->tensor.data - (const char *)run->tensor.data;
  const int64_t stride = count == 1 ? distance / element_bytes : run->tensor.strides[0];
  if (next->box.offset[0] != run->box.offset[0] + count || distance <= 0 ||
      distance > MAX_RUN_SPAN_BYTES || distance != count * stride * element_bytes)
    return false;
  run->tensor.strides[0] = stride;
  run->box.extent[0]++;
  return true;
}

/* Names the tensor that a matrix's field belongs to, sets its shape, and returns the matrix's
 * index along that. */
static int64_t find_bundle(const muon_layout *layout, const muon_matrix *matrix, muon_field field,
                           char key[MUON_KEY_BYTES], muon_array *array) {
  const muon_parameter *parameter = &layout->entries[matrix->parameter].parameter;
  const int64_t stack = muon_parameter_stack(parameter);
  const int64_t elements = muon_shape_elements(parameter->dims, parameter->shape) / stack;
  const int64_t bundle = muon_max(muon_min(BUNDLE_ELEMENTS / elements, BUNDLE_MATRICES), 1);
  const int64_t first = matrix->stack_index / bundle * bundle;
  snprintf(key, MUON_KEY_BYTES, "%s/%s/%ld/%d", muon_field_name(field), parameter->name, first,
           matrix->block);
  array->dims =
      1 + muon_field_sides(field, parameter, &layout->recipes[matrix->recipe], array->shape + 1);
  array->type = (muon_element)muon_field_type(field, parameter);
  array->shape[0] = muon_min(bundle, stack - first);
  return matrix->stack_index - first;
}

/* The matrix may extend an item from `first_item` on. */
static muon_status add_field(muon_items *items, int64_t first_item, const muon_state *state,
                             int64_t serial, muon_field field, void *data) {
  const muon_layout *layout = &state->plan->layout;
  const muon_matrix *matrix = &layout->matrices[serial];
  const muon_parameter *parameter = &layout->entries[matrix->parameter].parameter;
  muon_array array = {.tensor.data = data};
  if (!data) return MUON_OK;
  char key[MUON_KEY_BYTES];
  const int64_t index = find_bundle(layout, matrix, field, key, &array);
  array.box = muon_box_whole(array.dims, array.shape);
  array.box.offset[0] = index;
  array.box.extent[0] = 1;

  /* Only the other fields and blocks of the parameter were added since the matrix before. */
  const int64_t reach = index > 0 ? MUON_FIELD_COUNT * muon_parameter_blocks(parameter) : 0;
  for (int64_t i = items->count - 1; i >= muon_max(items->count - reach, first_item); i--) {
    if (strcmp(items->at[i].name, key) == 0 && extend(&items->at[i], &array)) return MUON_OK;
  }
  return add(items, key, &array);
}

muon_status muon_items_add_field(muon_items *items, const muon_state *state, int64_t serial,
                                 muon_field field, void *data) {
  return add_field(items, 0, state, serial, field, data);
}

/* A patch, as it lies in a holder's memory and in its dense matrix. */
typedef struct held_patch {
  muon_patch patch;
  muon_walk memory;
  muon_walk matrix;
  int32_t row_dim; /* the patch's dimensions that become a box's sides */
  int32_t col_dim;
} held_patch;

/* Adds a box for each index of the patch's other dimensions, from `d` on. */
static muon_status add_boxes(muon_items *items, const char *key, muon_array array,
                             const held_patch *h, int32_t d, int64_t in_memory, int64_t in_matrix) {
  if (d > h->patch.dims) {
    array.tensor.data = (char *)array.tensor.data + in_memory * muon_element_bytes(array.type);
    array.box.offset[1] = in_matrix / array.shape[2];
    array.box.offset[2] = in_matrix % array.shape[2];
    return add(items, key, &array);
  }
  for (int64_t i = 0; i < (d == h->row_dim || d == h->col_dim ? 1 : h->patch.extent[d]); i++) {
    MUON_TRY(add_boxes(items, key, array, h, d + 1, in_memory + i * h->memory.strides[d],
                       in_matrix + i * h->matrix.strides[d]));
  }
  return MUON_OK;
}

/* Replicas must cut their boxes alike, so only shapes decide. */
static muon_status add_patch(muon_items *items, const char *key, muon_array array,
                             const muon_parameter *p, held_patch h) {
  const bool flattened = p->cut == MUON_CUT_FLATTEN;
  h.row_dim = flattened ? 1 : p->dims - 1;
  h.col_dim = p->dims;
  /* Runs of one element: the periods are the side. */
  if (h.patch.extent[0] > 1 && h.matrix.strides[0] == h.matrix.strides[h.patch.axis + 1])
    *(h.patch.axis + 1 == h.row_dim ? &h.row_dim : &h.col_dim) = 0;
  /* The columns of a flattened matrix run on through the dimensions that the piece has all of. */
  for (int32_t d = p->dims - 1;
       flattened && d > 1 && h.patch.extent[p->dims] == h.matrix.strides[d]; d--) {
    h.patch.extent[p->dims] *= h.patch.extent[d];
    h.patch.extent[d] = 1;
  }
  array.box.extent[1] = h.patch.extent[h.row_dim];
  array.box.extent[2] = h.patch.extent[h.col_dim];
  array.tensor.strides[1] = h.memory.strides[h.row_dim];
  array.tensor.strides[2] = h.memory.strides[h.col_dim];
  return add_boxes(items, key, array, &h, 0, h.memory.offset, h.matrix.offset);
}

/* Copies a momentum that has no single stride along a flattened matrix's rows. */
static muon_status add_copy(muon_items *items, const muon_state *state, int64_t piece,
                            muon_tensor *dense) {
  const muon_parameter *p = &muon_plan_entry(state->plan, piece)->parameter;
  const int64_t bytes = muon_box_elements(p->dims, &state->plan->pieces[piece].box) *
                        muon_dtype_bytes(p->momentum_type);
  items->state = state;
  MUON_TRY(muon_bytes_append(&items->copies, &(dense_copy){piece}, sizeof(dense_copy)));
  dense_copy *copy = (dense_copy *)(items->copies.data + items->copies.size) - 1;
  MUON_TRY(muon_queue_allocate(state->queue, MUON_SPACE_DEVICE, bytes, &copy->data));
  *dense = (muon_tensor){copy->data};
  return MUON_OK;
}

muon_status muon_items_copy(const muon_items *items, bool to_holders) {
  const muon_state *state = items->state;
  for (int64_t at = 0; at < items->copies.size; at += sizeof(dense_copy)) {
    const dense_copy *copy = (const dense_copy *)(items->copies.data + at);
    const muon_box *box = &state->plan->pieces[copy->piece].box;
    const muon_area area =
        muon_area_of_box(muon_plan_entry(state->plan, copy->piece)->parameter.dims, box);
    const muon_storage lent = muon_state_momentum(state, copy->piece);
    const muon_storage both[] = {lent, {copy->data, lent.type, box}};
    muon_queue_add(
        state->queue, &area, box,
        &(muon_move){.from = both[to_holders], .to = both[!to_holders], .from_scale = 1});
  }
  return state ? muon_queue_flush(state->queue) : MUON_OK;
}

static bool rows_are_even(const muon_parameter *p, const muon_box *box, const int64_t *strides) {
  for (int32_t d = 2; p->cut == MUON_CUT_FLATTEN && d < p->dims; d++) {
    if (strides[d - 1] != strides[d] * box->extent[d]) return false;
  }
  return true;
}

/* No item spans two pieces. Their memory may be two allocations, and replicas of either must list
 * the same boxes. */
muon_status muon_items_add_second_moments(muon_items *items, const muon_state *state,
                                          int64_t piece) {
  const int64_t first_item = items->count;
  int64_t m = 0;
  for (const int64_t end = muon_state_moment_matrices(state, piece, &m); m < end; m++)
    MUON_TRY(add_field(items, first_item, state, m, MUON_FIELD_SECOND_MOMENT,
                       muon_state_second_moment(state, piece, m)));
  return MUON_OK;
}

muon_status muon_items_add_piece(muon_items *items, const muon_state *state, int64_t piece) {
  const muon_layout *layout = &state->plan->layout;
  const muon_local_piece *local = &state->plan->pieces[piece];
  const muon_entry *entry = &layout->entries[local->parameter];
  const muon_parameter *p = &entry->parameter;
  if (!local->shard || !entry->momentum_held) return MUON_OK;
  muon_tensor momentum = state->lent[piece].momentum;
  MUON_TRY(muon_state_check_lent(state, piece));
  if (!rows_are_even(p, &local->box, momentum.strides))
    MUON_TRY(add_copy(items, state, piece, &momentum));
  const int32_t stack_dim = p->cut == MUON_CUT_FLATTEN ? -1 : p->dims - 3;
  for (int64_t m = entry->first_matrix; m < entry->first_matrix + entry->matrix_count; m++) {
    const muon_area area = muon_layout_area(layout, m);
    muon_patch patches[MUON_MAX_PATCHES];
    const int32_t count = muon_area_patches(&area, &local->box, patches);
    if (count == 0) continue;
    char key[MUON_KEY_BYTES];
    muon_array array = {.box.extent = {1}, .tensor.data = momentum.data};
    array.box.offset[0] =
        find_bundle(layout, &layout->matrices[m], MUON_FIELD_MOMENTUM, key, &array);
    if (stack_dim >= 0) {
      /* A box takes the following matrices of its bundle along. */
      const int64_t before = area.bounds.offset[stack_dim] - local->box.offset[stack_dim];
      if (before > 0 && array.box.offset[0] > 0) continue;
      array.box.extent[0] =
          muon_min(local->box.extent[stack_dim] - before, array.shape[0] - array.box.offset[0]);
    }
    for (const muon_patch *patch = patches; patch < patches + count; patch++) {
      const held_patch h = {.patch = *patch,
                            .memory = muon_patch_in_box(patch, &local->box, momentum.strides),
                            .matrix = muon_patch_in_area(patch, &area)};
      array.tensor.strides[0] = h.memory.strides[stack_dim + 1];
      MUON_TRY(add_patch(items, key, array, p, h));
    }
  }
  return MUON_OK;
}

muon_stored muon_item_whole(const muon_array *item) {
  muon_stored whole = {.name = item->name, .type = item->type, .dims = item->dims};
  memcpy(whole.shape, item->shape, sizeof whole.shape);
  whole.bytes = muon_shape_elements(item->dims, item->shape) * muon_element_bytes(item->type);
  return whole;
}

muon_shape_text muon_stored_text(const muon_stored *tensor) {
  muon_shape_text out;
  int used = snprintf(out.text, sizeof out.text, "%s [", muon_element_name(tensor->type));
  for (int32_t d = 0; d < tensor->dims; d++)
    used +=
        snprintf(out.text + used, sizeof out.text - used, d ? ", %ld" : "%ld", tensor->shape[d]);
  snprintf(out.text + used, sizeof out.text - used, "]");
  return out;
}

/* Two parameters with equal geometry have the same elements in the same matrices. */
static json_t *describe_geometry(const muon_parameter *parameter) {
  json_t *blocks = json_array();
  json_t *runs = json_array();
  for (int32_t b = 0; b < muon_parameter_blocks(parameter); b++) {
    int64_t sides[2];
    const muon_area area = muon_parameter_area(parameter, 0, b);
    muon_parameter_block_shape(parameter, b, &sides[0], &sides[1]);
    muon_json_add(&blocks, NULL, muon_json_of_integers(sides, 2));
    if (area.period < parameter->shape[area.axis] && muon_parameter_blocks(parameter) > 1)
      muon_json_add(&runs, NULL, json_integer(area.run));
  }
  json_t *json = json_object();
  muon_json_add(&json, "shape", muon_json_of_integers(parameter->shape, parameter->dims));
  muon_json_add(&json, "stack", json_integer(muon_parameter_stack(parameter)));
  muon_json_add(&json, "blocks", blocks);
  muon_json_add(&json, "interleaved_runs", runs);
  return json;
}

/* For each block, the lines that have a second moment. */
static json_t *describe_lines(const muon_layout *layout, const muon_entry *entry) {
  json_t *lines = json_array();
  for (int32_t b = 0; b < muon_parameter_blocks(&entry->parameter); b++) {
    const muon_recipe *recipe = muon_layout_recipe(layout, entry->first_matrix + b);
    const bool columns = muon_normalizes_columns(&entry->parameter, recipe->rows, recipe->cols);
    muon_json_add(&lines, NULL, json_string(columns ? "columns" : "rows"));
  }
  return lines;
}

muon_status muon_parameters_describe(const muon_state *state, json_t **parameters) {
  const muon_layout *layout = &state->plan->layout;
  *parameters = json_object();
  for (int64_t e = 0; e < layout->entry_count; e++) {
    const muon_entry *entry = &layout->entries[e];
    if (entry->matrix_count == 0) continue;
    json_t *methods = json_array();
    for (int32_t b = 0; b < muon_parameter_blocks(&entry->parameter); b++) {
      const muon_recipe *recipe = muon_layout_recipe(layout, entry->first_matrix + b);
      muon_json_add(&methods, NULL, json_string(muon_method_name(recipe->method)));
    }
    json_t *json = json_object();
    muon_json_add(&json, "geometry", describe_geometry(&entry->parameter));
    muon_json_add(&json, "methods", methods);
    muon_json_add(&json, "delayed", json_boolean(state->delayed[e].waits));
    if (state->delayed[e].rate > 0)
      muon_json_add(&json, "delayed_rate", json_real(state->delayed[e].rate));
    if (entry->parameter.normalize)
      muon_json_add(&json, "normalized", describe_lines(layout, entry));
    muon_json_add(parameters, entry->parameter.name, json);
  }
  MUON_CHECK(*parameters, MUON_ERROR_MEMORY, "out of host memory to describe the parameters");
  return MUON_OK;
}
