/* Builds a layout from the boxes that all ranks announce: groups equal boxes into shards, checks
 * that those cover their parameter, and resolves each matrix's method. */
#include "plan/layout.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static int by_parameter(const void *a, const void *b) {
  return MUON_COMPARE(((const muon_holding *)a)->parameter, ((const muon_holding *)b)->parameter);
}

static int by_box_then_rank(const void *left, const void *right, void *axis) {
  const muon_holding *a = left;
  const muon_holding *b = right;
  const int32_t d = *(const int32_t *)axis;
  if (a->box.offset[d] != b->box.offset[d]) return MUON_COMPARE(a->box.offset[d], b->box.offset[d]);
  const int order = memcmp(&a->box, &b->box, sizeof a->box);
  return order ? order : MUON_COMPARE(a->rank, b->rank);
}

/* Sweeping along the most finely cut dimension keeps the search for overlaps near linear. */
static int32_t finest_axis(const muon_parameter *p, const muon_holding *holdings, int64_t count) {
  int32_t finest = 0;
  double least = (double)count;
  for (int32_t d = 0; d < p->dims; d++) {
    double share = 0;
    for (int64_t i = 0; i < count; i++) {
      share += (double)holdings[i].box.extent[d] / (double)p->shape[d];
    }
    if (share < least) {
      least = share;
      finest = d;
    }
  }
  return finest;
}

static muon_status check_cover(const muon_entry *entry, int32_t axis) {
  const muon_parameter *p = &entry->parameter;
  int64_t covered = 0;
  for (int32_t i = 0; i < entry->shard_count; i++) {
    const muon_shard *a = &entry->shards[i];
    const int64_t end = a->box.offset[axis] + a->box.extent[axis];
    for (int32_t j = i + 1; j < entry->shard_count && entry->shards[j].box.offset[axis] < end;
         j++) {
      muon_box common;
      MUON_REQUIRE(!muon_box_intersect(p->dims, &a->box, &entry->shards[j].box, &common),
                   "parameter '%s': pieces of ranks %d and %d partly overlap", p->name,
                   a->holders[0].rank, entry->shards[j].holders[0].rank);
    }
    covered += muon_box_elements(p->dims, &a->box);
  }
  const muon_box whole = muon_box_whole(p->dims, p->shape);
  const int64_t elements = muon_box_elements(p->dims, &whole);
  MUON_REQUIRE(covered == elements,
               "parameter '%s': its pieces leave a gap; they cover %ld of %ld elements", p->name,
               covered, elements);
  return MUON_OK;
}

/* Groups one parameter's holdings into shards, in the storage that `shards` and `holders` start. */
static muon_status find_shards(muon_entry *entry, muon_holding *holdings, int64_t count,
                               muon_shard *shards, muon_holder *holders) {
  int32_t axis = finest_axis(&entry->parameter, holdings, count);
  qsort_r(holdings, (size_t)count, sizeof *holdings, by_box_then_rank, &axis);
  entry->shards = shards;
  entry->holder_count = (int32_t)count;
  entry->first_piece = INT32_MAX;
  for (int64_t i = 0; i < count; i++) {
    const muon_holding *holding = &holdings[i];
    if (i > 0 && memcmp(&holding->box, &holding[-1].box, sizeof holding->box) == 0) {
      MUON_REQUIRE(holding->rank != holding[-1].rank,
                   "parameter '%s': rank %d registers the same piece twice", entry->parameter.name,
                   holding->rank);
      entry->averaged = entry->parameter.partial;
    } else {
      shards[entry->shard_count++] = (muon_shard){.box = holding->box, .holders = &holders[i]};
    }
    entry->momentum_held = holdings->holds_momentum;
    MUON_CHECK(holding->holds_momentum == holdings->holds_momentum, MUON_ERROR_MISMATCH,
               "parameter '%s': only some of its pieces bring a momentum", entry->parameter.name);
    entry->second_moment_held = holdings->holds_second_moment;
    MUON_CHECK(holding->holds_second_moment == holdings->holds_second_moment, MUON_ERROR_MISMATCH,
               "parameter '%s': only some of its pieces bring a second moment",
               entry->parameter.name);
    MUON_REQUIRE(!entry->momentum_held || !entry->averaged,
                 "parameter '%s': replicas with partial gradients cannot hold its momentum; leave "
                 "it to the owners",
                 entry->parameter.name);
    shards[entry->shard_count - 1].holder_count++;
    holders[i] = (muon_holder){holding->rank, holding->piece};
    entry->first_piece = (int32_t)muon_min(entry->first_piece, holding->piece);
  }
  return check_cover(entry, axis);
}

static muon_status find_recipe(const muon_parameter *p, int32_t block, muon_method preferred,
                               muon_device_kind device, muon_bytes *recipes, int32_t *index) {
  int64_t rows = 0;
  int64_t cols = 0;
  muon_recipe recipe;
  muon_parameter_block_shape(p, block, &rows, &cols);
  muon_method_options options = p->method;
  if (options.method == MUON_METHOD_AUTO) options.method = preferred;
  const muon_status status = muon_recipe_resolve(&options, device, rows, cols, &recipe);
  MUON_CHECK(status == MUON_OK, status, "parameter '%s': %s", p->name, muon_error_buffer());
  const int64_t size = sizeof recipe;
  for (*index = 0; *index * size < recipes->size; ++*index) {
    if (memcmp(recipes->data + *index * size, (const char *)&recipe, sizeof recipe) == 0) {
      return MUON_OK;
    }
  }
  return muon_bytes_append(recipes, &recipe, size);
}

static muon_status list_matrices(const muon_layout *layout, const muon_method *preferred,
                                 muon_device_kind device, muon_bytes *recipes) {
  for (int32_t e = 0; e < layout->entry_count; e++) {
    const muon_entry *entry = &layout->entries[e];
    const int32_t blocks = muon_parameter_blocks(&entry->parameter);
    muon_matrix *matrices = &layout->matrices[entry->first_matrix];
    for (int32_t m = 0; m < entry->matrix_count; m++) {
      matrices[m] = (muon_matrix){.parameter = e, .block = m % blocks, .stack_index = m / blocks};
      if (m < blocks) {
        const muon_method method =
            preferred ? preferred[entry->first_matrix + m] : MUON_METHOD_AUTO;
        MUON_TRY(find_recipe(&entry->parameter, m, method, device, recipes, &matrices[m].recipe));
      } else {
        matrices[m].recipe = matrices[m - blocks].recipe;
      }
    }
  }
  return MUON_OK;
}

muon_status muon_layout_resolve(muon_layout *layout, const muon_method *preferred,
                                muon_device_kind device) {
  muon_bytes recipes = {0};
  const muon_status status = list_matrices(layout, preferred, device, &recipes);
  free(layout->recipes);
  layout->recipes = (muon_recipe *)recipes.data;
  layout->recipe_count = recipes.size / (int64_t)sizeof(muon_recipe);
  return status;
}

/* Whether the options alone give a block of two parameters the same recipe. */
static bool resolve_alike(const muon_parameter *a, const muon_parameter *b, int32_t block,
                          muon_device_kind device) {
  muon_bytes recipes = {0};
  int32_t index = 0;
  const bool alike = a->method.method == b->method.method &&
                     muon_parameter_blocks(a) == muon_parameter_blocks(b) &&
                     find_recipe(a, block, MUON_METHOD_AUTO, device, &recipes, &index) == MUON_OK &&
                     find_recipe(b, block, MUON_METHOD_AUTO, device, &recipes, &index) == MUON_OK &&
                     index == 0;
  free(recipes.data);
  return alike;
}

muon_status muon_layout_keep_methods(muon_layout *layout, const muon_layout *before,
                                     muon_device_kind device) {
  muon_method *methods = NULL;
  MUON_NEW(methods, layout->matrix_count);
  for (int64_t m = 0; m < layout->matrix_count; m++) {
    const muon_matrix *matrix = &layout->matrices[m];
    const muon_parameter *p = &layout->entries[matrix->parameter].parameter;
    methods[m] = muon_layout_recipe(layout, m)->method;
    const int64_t e = matrix->stack_index == 0 ? muon_layout_find(before, p->name) : -1;
    if (e >= 0 && before->entries[e].matrix_count > 0 &&
        resolve_alike(p, &before->entries[e].parameter, matrix->block, device))
      methods[m] =
          muon_layout_recipe(before, before->entries[e].first_matrix + matrix->block)->method;
  }
  const muon_status status = muon_layout_resolve(layout, methods, device);
  free(methods);
  return status;
}

/* Resolves again where the job has so few matrices of a recipe that `auto` has a faster choice.
 * Counting over the whole job keeps the methods the same for any number of ranks. */
static muon_status resolve_by_count(muon_layout *layout, muon_device_kind device) {
  MUON_TRY(muon_layout_resolve(layout, NULL, device));
  if (device == MUON_DEVICE_CPU) return MUON_OK;
  int64_t *counts = muon_allocate(layout->recipe_count, sizeof *counts);
  muon_method *methods = muon_allocate(layout->matrix_count, sizeof *methods);
  muon_status status = counts && methods ? MUON_OK : MUON_ERROR_MEMORY;
  for (int64_t m = 0; m < layout->matrix_count && status == MUON_OK; m++)
    counts[layout->matrices[m].recipe]++;
  for (int64_t m = 0; m < layout->matrix_count && status == MUON_OK; m++) {
    const muon_matrix *matrix = &layout->matrices[m];
    methods[m] = muon_method_for_few(&layout->entries[matrix->parameter].parameter.method,
                                     &layout->recipes[matrix->recipe], counts[matrix->recipe]);
  }
  if (status == MUON_OK) status = muon_layout_resolve(layout, methods, device);
  free(counts);
  free(methods);
  return status;
}

muon_status muon_layout_build(const muon_parameter *parameters, int64_t parameter_count,
                              muon_holding *holdings, int64_t holding_count,
                              muon_device_kind device, muon_layout *layout) {
  *layout = (muon_layout){.entry_count = parameter_count};
  MUON_NEW(layout->entries, parameter_count);
  MUON_NEW(layout->shards, holding_count);
  MUON_NEW(layout->holders, holding_count);
  qsort(holdings, (size_t)holding_count, sizeof *holdings, by_parameter);

  muon_shard *shards = layout->shards;
  for (int64_t e = 0, first = 0, end = 0; e < parameter_count; e++, first = end) {
    muon_entry *entry = &layout->entries[e];
    entry->parameter = parameters[e];
    entry->name_hash = XXH3_64bits(parameters[e].name, strlen(parameters[e].name));
    while (end < holding_count && holdings[end].parameter == e) end++;
    MUON_TRY(find_shards(entry, holdings + first, end - first, shards, layout->holders + first));
    shards += entry->shard_count;
    entry->first_matrix = layout->matrix_count;
    entry->matrix_count =
        muon_parameter_stack(&parameters[e]) * muon_parameter_blocks(&parameters[e]);
    layout->matrix_count += entry->matrix_count;
    MUON_REQUIRE(layout->matrix_count <= MUON_MAX_MATRICES,
                 "with parameter '%s' there are %ld matrices; the limit is %d", parameters[e].name,
                 layout->matrix_count, MUON_MAX_MATRICES);
  }
  MUON_NEW(layout->matrices, layout->matrix_count);
  return resolve_by_count(layout, device);
}

void muon_layout_destroy(muon_layout *layout) {
  free(layout->entries);
  free(layout->matrices);
  free(layout->recipes);
  free(layout->shards);
  free(layout->holders);
  *layout = (muon_layout){0};
}

static int name_against_entry(const void *name, const void *entry) {
  return strcmp(name, ((const muon_entry *)entry)->parameter.name);
}

int64_t muon_layout_find(const muon_layout *layout, const char *name) {
  const muon_entry *entry = bsearch(name, layout->entries, (size_t)layout->entry_count,
                                    sizeof *layout->entries, name_against_entry);
  return entry ? entry - layout->entries : -1;
}

muon_area muon_layout_area(const muon_layout *layout, int64_t matrix) {
  const muon_matrix *m = &layout->matrices[matrix];
  return muon_parameter_area(&layout->entries[m->parameter].parameter, m->stack_index, m->block);
}

static int rank_against_holder(const void *rank, const void *holder) {
  return MUON_COMPARE(*(const int32_t *)rank, ((const muon_holder *)holder)->rank);
}

const muon_holder *muon_shard_holder(const muon_shard *shard, int32_t rank) {
  return bsearch(&rank, shard->holders, (size_t)shard->holder_count, sizeof *shard->holders,
                 rank_against_holder);
}
