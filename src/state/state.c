/* The store: one allocation for all fields of the matrices that this rank owns. See state.h. */
#include "state/state.h"

#include <stdlib.h>
#include <xxhash.h>

enum { FIELD_ALIGNMENT = 64 };

muon_placement muon_state_placement(const muon_state *state, muon_field field, int64_t matrix) {
  const muon_layout *layout = &state->plan->layout;
  return muon_field_placement(field, muon_layout_entry(layout, matrix),
                              muon_layout_recipe(layout, matrix), state->plan->delay,
                              state->plan->look_ahead > 0);
}

static int64_t field_bytes(const muon_state *state, muon_field field, int64_t matrix) {
  const muon_layout *layout = &state->plan->layout;
  return muon_field_bytes(field, &muon_layout_entry(layout, matrix)->parameter,
                          muon_layout_recipe(layout, matrix));
}

static void divide_memory(muon_state *state) {
  const muon_route *route = &state->plan->matrices;
  muon_arena arena = {state->memory};
  state->delayed_bytes = 0;
  for (int64_t u = 0; u < route->unit_count; u++) {
    for (muon_field field = 0; field < MUON_FIELD_COUNT; field++) {
      if (muon_state_placement(state, field, route->units[u].matrix) != MUON_PLACEMENT_OWNERS)
        continue;
      const int64_t bytes = field_bytes(state, field, route->units[u].matrix);
      state->fields[u][field] = muon_arena_take(
          &arena, bytes, muon_schema[field].form == MUON_OF_METHOD ? 1 : FIELD_ALIGNMENT);
      if (muon_schema[field].of_delay)
        state->delayed_bytes += muon_round_up(bytes, FIELD_ALIGNMENT);
    }
    arena.used = muon_round_up(arena.used, FIELD_ALIGNMENT);
  }
  state->bytes = arena.used;
}

muon_status muon_state_create(muon_state *state, const muon_piece *pieces) {
  const muon_plan *plan = state->plan;
  MUON_NEW(state->lent, plan->piece_count);
  MUON_NEW(state->fields, plan->matrices.unit_count);
  MUON_NEW(state->delayed, plan->layout.entry_count);
  for (int64_t i = 0; i < plan->piece_count; i++)
    state->lent[i] = (muon_lent){pieces[i].weight, pieces[i].momentum, pieces[i].second_moment};
  divide_memory(state);
  MUON_TRY(muon_queue_allocate(state->queue, MUON_SPACE_DEVICE, state->bytes, &state->memory));
  divide_memory(state);
  return muon_queue_clear(state->queue, state->memory, state->bytes);
}

void muon_state_destroy(muon_state *state) {
  muon_queue_release(state->queue, MUON_SPACE_DEVICE, state->memory);
  free(state->lent);
  free(state->fields);
  free(state->delayed);
}

muon_status muon_state_sound(const muon_state *state) {
  MUON_CHECK(!state->faulted, MUON_ERROR_STATE,
             "a step or a load broke off, so the state may be half updated; load a checkpoint");
  return MUON_OK;
}

static int matrix_against_unit(const void *matrix, const void *unit) {
  return MUON_COMPARE(*(const int64_t *)matrix, ((const muon_unit *)unit)->matrix);
}

void *muon_state_field(const muon_state *state, muon_field field, int64_t matrix) {
  const muon_route *route = &state->plan->matrices;
  if (state->plan->owners[matrix] != route->rank) return NULL;
  const muon_unit *unit =
      bsearch(&matrix, route->units, (size_t)route->unit_count, sizeof *unit, matrix_against_unit);
  return state->fields[unit - route->units][field];
}

muon_status muon_state_clear(const muon_state *state, muon_field field, int64_t matrix) {
  return muon_queue_clear(state->queue, muon_state_field(state, field, matrix),
                          field_bytes(state, field, matrix));
}

muon_storage muon_state_momentum(const muon_state *state, int64_t piece) {
  const muon_tensor *momentum = &state->lent[piece].momentum;
  return (muon_storage){momentum->data,
                        muon_plan_entry(state->plan, piece)->parameter.momentum_type,
                        &state->plan->pieces[piece].box, momentum->strides};
}

int64_t muon_state_moment_matrices(const muon_state *state, int64_t piece, int64_t *first) {
  const muon_entry *entry = muon_plan_entry(state->plan, piece);
  const muon_box *box = &state->plan->pieces[piece].box;
  const int64_t length = entry->parameter.shape[0];
  *first = entry->first_matrix + entry->matrix_count * box->offset[0] / muon_max(length, 1);
  const bool lends = entry->second_moment_held && state->lent[piece].second_moment &&
                     state->plan->pieces[piece].shard;
  return *first + (lends ? entry->matrix_count * box->extent[0] / length : 0);
}

float *muon_state_second_moment(const muon_state *state, int64_t piece, int64_t matrix) {
  const muon_layout *layout = &state->plan->layout;
  const muon_matrix *m = &layout->matrices[matrix];
  const int32_t blocks = muon_parameter_blocks(&layout->entries[m->parameter].parameter);
  int64_t first = 0;
  muon_state_moment_matrices(state, piece, &first);
  return state->lent[piece].second_moment +
         (matrix - first) / blocks * muon_lines_before(layout, m->parameter, blocks) +
         muon_lines_before(layout, m->parameter, m->block);
}

uint64_t muon_state_key(const muon_state *state, const muon_entry *entry, uint64_t stream) {
  const uint64_t words[] = {entry->name_hash, (uint64_t)state->progress.steps, stream};
  return XXH3_64bits_withSeed(words, sizeof words, state->progress.seed);
}

muon_status muon_state_check_lent(const muon_state *state, int64_t piece) {
  const muon_entry *entry = muon_plan_entry(state->plan, piece);
  MUON_REQUIRE(!entry->momentum_held || state->lent[piece].momentum.data,
               "parameter '%s': its holders keep its momentum, but none is lent",
               entry->parameter.name);
  MUON_REQUIRE(!entry->second_moment_held || state->lent[piece].second_moment,
               "parameter '%s': its holders keep its second moment, but none is lent",
               entry->parameter.name);
  return MUON_OK;
}
