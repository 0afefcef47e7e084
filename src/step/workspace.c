/* See workspace.h. Each buffer is divided twice: once to find its size, and once it exists. */
#include "step/workspace.h"

#include <stdlib.h>

static int64_t divide_whole_sums(muon_workspace *w) {
  const muon_route *route = &w->state->plan->matrices;
  muon_arena a = {.base = w->whole_sums};
  for (int64_t u = 0; w->state->plan->gather_first && u < route->unit_count; u++) {
    if (route->units[u].direct_piece < 0)
      w->matrices[u].sum = muon_arena_take(&a, 4 * muon_area_elements(&route->units[u].area), 64);
  }
  return a.used;
}

static muon_status list_held(muon_workspace *w) {
  const muon_route *route = &w->state->plan->matrices;
  w->held = muon_allocate(route->segment_count[MUON_HOLDER] + route->segment_count[MUON_OWNER],
                          sizeof(const muon_segment *));
  if (!w->held) return MUON_ERROR_MEMORY;
  for (int64_t u = 0; u < route->unit_count; u++) w->matrices[u].piece = -1;
  for (muon_side side = MUON_HOLDER; side <= MUON_OWNER; side++) {
    for (int64_t i = 0; i < route->segment_count[side]; i++) {
      const muon_segment *segment = &route->segments[side][i];
      if (side == MUON_OWNER && segment->peer != route->rank) continue;
      if (side == MUON_OWNER) w->matrices[segment->unit].piece = segment->piece;
      w->held[w->held_count++] = segment;
    }
  }
  return MUON_OK;
}

static int64_t divide_held_memory(muon_workspace *w, const bool *keeps_updates) {
  const muon_plan *plan = w->state->plan;
  const muon_route *route = &plan->matrices;
  muon_arena a = {.base = w->held_memory};
  for (int64_t u = 0; u < route->unit_count; u++) {
    const int64_t bytes = muon_route_moment_bytes(route, route->units[u].parameter);
    if (bytes > 0 && w->matrices[u].piece < 0)
      w->matrices[u].second_moment = muon_arena_take(&a, bytes, 64);
  }
  for (int64_t i = 0; i < plan->piece_count; i++) {
    const int32_t dims = muon_plan_entry(plan, i)->parameter.dims;
    if (keeps_updates[i])
      w->held_updates[i] =
          muon_arena_take(&a, 2 * muon_box_elements(dims, &plan->pieces[i].box), MUON_ALIGNMENT);
  }
  return a.used;
}

static muon_status create_held_memory(muon_workspace *w) {
  const muon_plan *plan = w->state->plan;
  bool *keeps_updates = NULL; /* for each piece */
  MUON_NEW(keeps_updates, plan->piece_count);
  for (int64_t i = 0; i < w->held_count; i++)
    keeps_updates[w->held[i]->piece] |= muon_plan_keeps_update(plan, w->held[i]);
  w->held_bytes = divide_held_memory(w, keeps_updates);
  const muon_status status =
      muon_queue_allocate(w->state->queue, MUON_SPACE_DEVICE, w->held_bytes, &w->held_memory);
  divide_held_memory(w, keeps_updates);
  free(keeps_updates);
  return status;
}

float *muon_workspace_second_moment(const muon_workspace *w, int32_t unit) {
  const muon_unit_buffers *buffers = &w->matrices[unit];
  float *own = w->state->fields[unit][MUON_FIELD_SECOND_MOMENT];
  if (own || buffers->second_moment) return own ? own : buffers->second_moment;
  return muon_state_second_moment(w->state, buffers->piece,
                                  w->state->plan->matrices.units[unit].matrix);
}

static int64_t divide_passive_round(const muon_route *route, int32_t round, char *base,
                                    muon_unit_buffers *buffers) {
  muon_arena a = {.base = base};
  for (int64_t i = route->order_start[round]; i < route->order_start[round + 1]; i++) {
    const int32_t u = route->order[i];
    float *sum = muon_arena_take(&a, 4 * muon_area_elements(&route->units[u].area), MUON_ALIGNMENT);
    if (buffers) buffers[u] = (muon_unit_buffers){.sum = sum, .result = sum};
  }
  return a.used;
}

int64_t muon_passive_round_bytes(const muon_route *route) {
  int64_t bytes = 0;
  for (int32_t round = 0; round < route->rounds; round++) {
    bytes = muon_max(bytes, divide_passive_round(route, round, NULL, NULL));
  }
  return bytes;
}

/* All that one round gathers shares the sums, even if some of it is computed later. Updates take
 * two buffers by turns, so the schedule must scatter a round before the next but one is computed.
 */
static void divide_rounds(muon_workspace *w, char *sums) {
  const muon_route *route = &w->state->plan->matrices;
  muon_arena gathered = {.base = sums};
  for (int32_t round = 0, gather_round = 0; round < route->rounds; round++) {
    muon_arena updates = {.base = w->kept[round % 2]};
    for (int64_t i = route->order_start[round]; i < route->order_start[round + 1]; i++) {
      const muon_unit *unit = &route->units[route->order[i]];
      muon_unit_buffers *buffers = &w->matrices[route->order[i]];
      const int64_t elements = muon_area_elements(&unit->area);
      buffers->result = w->state->plan->delay
                            ? w->state->fields[route->order[i]][MUON_FIELD_DELAYED_UPDATE]
                            : muon_arena_take(&updates, 2 * elements, MUON_ALIGNMENT);
      if (w->state->plan->gather_first || unit->direct_piece >= 0) continue;
      if (unit->timing.transfer[MUON_GATHER] != gather_round) gathered.used = 0;
      gather_round = unit->timing.transfer[MUON_GATHER];
      buffers->sum = muon_arena_take(&gathered, 4 * elements, MUON_ALIGNMENT);
    }
    w->update_bytes[round] = updates.used;
  }
}

static void size_slots(muon_workspace *w) {
  const muon_route *routes[] = {&w->state->plan->matrices, &w->state->plan->passive};
  for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER; d++) {
    /* The greeting takes a byte to and from each peer. */
    const bool greets = d == MUON_GATHER && (routes[0]->has_traffic || routes[1]->has_traffic);
    int64_t bytes = greets ? 2 * (int64_t)w->state->channel.world->link.size : 0;
    for (int r = 0; r < 2; r++) {
      for (int32_t round = 0; round < routes[r]->rounds; round++) {
        const int32_t slices = routes[r]->slices[2 * round + d];
        bytes = muon_max(bytes, muon_route_slice_bytes(routes[r], round, d, slices));
      }
    }
    muon_transfer_buffer *pair = &w->slots[d == MUON_GATHER ? MUON_SLOT_GATHER : MUON_SLOT_SCATTER];
    pair[0].bytes = pair[1].bytes = bytes;
  }
}

/* Passive gradients are averaged before any matrix is touched, so the two share their memory. */
static int64_t divide_workspace(muon_workspace *w) {
  const muon_round_memory *memory = &w->state->plan->round_memory;
  const muon_route *matrices = &w->state->plan->matrices;
  const muon_route *passive = &w->state->plan->passive;
  muon_arena a = {.base = w->memory};
  for (int s = 0; s < MUON_LINK_SLOTS; s++) {
    w->slots[s].data = muon_arena_take(&a, w->slots[s].bytes, MUON_ALIGNMENT);
  }
  muon_arena shared = a;
  const int64_t passive_bytes = muon_passive_round_bytes(passive);
  char *passive_sums[2] = {0};
  for (int b = 0; b < 2; b++) {
    if (b < passive->rounds)
      passive_sums[b] = muon_arena_take(&shared, passive_bytes, MUON_ALIGNMENT);
    if (b < matrices->rounds) w->kept[b] = muon_arena_take(&a, memory->kept_bytes, MUON_ALIGNMENT);
  }
  char *sums = muon_arena_take(&a, memory->sum_bytes, MUON_ALIGNMENT);
  w->scratch = muon_arena_take(&a, memory->scratch_bytes, MUON_ALIGNMENT);
  divide_rounds(w, sums);
  for (int32_t round = 0; round < passive->rounds; round++) {
    divide_passive_round(passive, round, passive_sums[round % 2], w->passive);
  }
  return muon_max(a.used, shared.used);
}

muon_status muon_workspace_create(muon_workspace *w) {
  const muon_plan *plan = w->state->plan;
  const muon_queue *queue = w->state->queue;
  MUON_NEW(w->matrices, plan->matrices.unit_count);
  MUON_NEW(w->passive, plan->passive.unit_count);
  MUON_NEW(w->update_bytes, plan->matrices.rounds);
  for (int s = MUON_SLOT_GATHER; s < MUON_SLOT_SCATTER + 2; s++)
    MUON_NEW(w->slots[s].messages, 2 * (int64_t)w->state->channel.world->link.size);
  const int64_t flags = plan->holds_momenta ? plan->matrices.unit_count : 0;
  MUON_TRY(
      muon_queue_allocate(queue, MUON_SPACE_DEVICE, flags * (int64_t)sizeof(int32_t), &w->moving));
  w->whole_sum_bytes = divide_whole_sums(w);
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_DEVICE, w->whole_sum_bytes, &w->whole_sums));
  divide_whole_sums(w);
  MUON_NEW(w->held_updates, plan->piece_count);
  MUON_TRY(list_held(w));
  MUON_TRY(create_held_memory(w));

  size_slots(w);
  w->bytes = divide_workspace(w);
  if (plan->stated_cap_bytes > 0) {
    MUON_REQUIRE(w->bytes <= plan->stated_cap_bytes,
                 "the workspace cap of %ld bytes is too small for the transfers of one matrix; "
                 "this rank needs %ld",
                 plan->stated_cap_bytes, w->bytes);
    /* A stated cap that the model fills is taken whole, so memory does not vary with the model. */
    if (plan->fills_cap) w->bytes = plan->stated_cap_bytes;
  }
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_DEVICE, w->bytes, &w->memory));
  divide_workspace(w);
  return MUON_OK;
}

void muon_workspace_destroy(muon_workspace *w) {
  /* Messages that are still in flight point into the slots. */
  if (!w->state->channel.world->broken) {
    muon_queue_release(w->state->queue, MUON_SPACE_DEVICE, w->memory);
    for (int s = 0; s < MUON_LINK_SLOTS; s++) free(w->slots[s].messages);
  }
  muon_queue_release(w->state->queue, MUON_SPACE_DEVICE, w->whole_sums);
  muon_queue_release(w->state->queue, MUON_SPACE_DEVICE, w->moving);
  muon_queue_release(w->state->queue, MUON_SPACE_DEVICE, w->held_memory);
  free(w->held_updates);
  free(w->held);
  free(w->matrices);
  free(w->passive);
  free(w->update_bytes);
}
