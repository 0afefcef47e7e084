/* Lists what this rank owns and which peers it exchanges each part with, and puts both in the
 * order of the rounds. See schedule.h. */
#include "plan/schedule.h"

#include "device/momentum.h"
#include "plan/schema.h"

#include <stdlib.h>

/* Passive chunks are large enough to be worth a descriptor, and small enough to spread. */
enum { SMALLEST_CHUNK = 1 << 14, LARGEST_CHUNK = 1 << 18 };

typedef struct builder {
  const muon_route_args *args;
  muon_route *route;
  muon_bytes units;
  muon_bytes segments[2];
  muon_bytes held; /* the indices of this rank's shards of the current parameter */
} builder;

muon_dtype muon_route_wire_type(const muon_route *route, int32_t parameter,
                                muon_direction direction) {
  const muon_dtype type = route->layout->entries[parameter].parameter.gradient_type;
  if (route->passive) return type;
  if (direction == MUON_SCATTER) return MUON_F16;
  if (route->layout->entries[parameter].momentum_held)
    return route->bf16_wire || route->from_gpus ? MUON_F16 : MUON_F32;
  return route->bf16_wire && type == MUON_F32 ? MUON_BF16 : type;
}

int64_t muon_route_moment_bytes(const muon_route *route, int32_t parameter) {
  const muon_entry *entry = &route->layout->entries[parameter];
  int64_t bytes = 0;
  for (int32_t b = 0; entry->second_moment_held && b < muon_parameter_blocks(&entry->parameter);
       b++)
    bytes = muon_max(bytes,
                     muon_field_bytes(MUON_FIELD_SECOND_MOMENT, &entry->parameter,
                                      muon_layout_recipe(route->layout, entry->first_matrix + b)));
  return muon_round_up(bytes, MUON_WIRE_ALIGNMENT);
}

int64_t muon_route_wire_bytes(const muon_route *route, int32_t parameter, muon_direction direction,
                              int64_t elements) {
  const bool noted = direction == MUON_GATHER && route->layout->entries[parameter].momentum_held;
  const int64_t bytes =
      elements * muon_dtype_bytes(muon_route_wire_type(route, parameter, direction));
  if (bytes == 0) return 0;
  return (noted ? (int64_t)sizeof(muon_input_note) : 0) +
         muon_round_up(bytes, MUON_WIRE_ALIGNMENT) + muon_route_moment_bytes(route, parameter);
}

bool muon_segment_moves(const muon_segment *segment, muon_direction direction) {
  return direction == MUON_SCATTER || segment->source;
}

/* The replica that supplies a reduced gradient: the owner, else one on its node, else any. */
static int32_t nearest_replica(const builder *b, const muon_shard *shard, int32_t owner,
                               int64_t serial) {
  if (muon_shard_holder(shard, owner)) return owner;
  const muon_member *members = b->args->members;
  const int64_t start = (owner + serial) % shard->holder_count;
  for (int32_t i = 0; i < shard->holder_count; i++) {
    const int32_t rank = shard->holders[(start + i) % shard->holder_count].rank;
    if (members[rank].node == members[owner].node) return rank;
  }
  return shard->holders[start].rank;
}

/* A method reads a gradient through one pair of strides. */
static bool is_rectangle(const muon_parameter *p, const muon_area *area) {
  const bool one_run = area->bounds.extent[area->axis] == area->run;
  return p->cut != MUON_CUT_PASSIVE && (p->cut != MUON_CUT_FLATTEN || p->dims == 2) &&
         (one_run || area->run == 1);
}

static muon_status add_owned_shard(builder *b, muon_unit *unit, muon_segment segment) {
  const muon_entry *entry = &b->args->layout->entries[unit->parameter];
  const muon_shard *shard = segment.shard;
  const int64_t overlap = muon_area_overlap(&unit->area, &shard->box);
  if (overlap == 0) return MUON_OK;
  const int32_t rank = b->args->rank;
  const int32_t nearest = nearest_replica(b, shard, rank, segment.serial);
  const bool direct = !entry->averaged && nearest == rank &&
                      overlap == muon_area_elements(&unit->area) &&
                      is_rectangle(&entry->parameter, &unit->area);
  for (int32_t h = 0; h < shard->holder_count; h++) {
    segment.peer = shard->holders[h].rank;
    segment.piece = shard->holders[h].piece;
    segment.source = !direct && (entry->averaged || segment.peer == nearest);
    segment.adds = entry->averaged && h > 0;
    if (segment.peer == rank && direct) unit->direct_piece = segment.piece;
    b->route->has_traffic |= segment.peer != rank;
    MUON_TRY(muon_bytes_append(&b->segments[MUON_OWNER], &segment, sizeof segment));
  }
  return MUON_OK;
}

static muon_status add_held_shard(builder *b, muon_segment segment) {
  if (muon_area_overlap(&segment.area, &segment.shard->box) == 0) return MUON_OK;
  const int32_t rank = b->args->rank;
  segment.piece = muon_shard_holder(segment.shard, rank)->piece;
  segment.source = b->args->layout->entries[segment.parameter].averaged ||
                   nearest_replica(b, segment.shard, segment.peer, segment.serial) == rank;
  b->route->has_traffic = true;
  return muon_bytes_append(&b->segments[MUON_HOLDER], &segment, sizeof segment);
}

static muon_status add_unit(builder *b, muon_unit unit, int64_t serial, int32_t owner) {
  muon_segment segment = {.area = unit.area,
                          .serial = serial,
                          .unit = (int32_t)(b->units.size / (int64_t)sizeof unit),
                          .parameter = unit.parameter,
                          .timing = unit.timing,
                          .peer = owner};
  const muon_entry *entry = &b->args->layout->entries[unit.parameter];
  if (owner != b->args->rank) {
    const int32_t *held = (const int32_t *)b->held.data;
    for (int64_t i = 0; i < b->held.size / (int64_t)sizeof *held; i++) {
      segment.shard = &entry->shards[held[i]];
      MUON_TRY(add_held_shard(b, segment));
    }
    return MUON_OK;
  }
  unit.direct_piece = -1;
  for (int32_t s = 0; s < entry->shard_count; s++) {
    segment.shard = &entry->shards[s];
    MUON_TRY(add_owned_shard(b, &unit, segment));
  }
  return muon_bytes_append(&b->units, &unit, sizeof unit);
}

static muon_status find_held(builder *b, const muon_entry *entry) {
  b->held.size = 0;
  for (int32_t s = 0; s < entry->shard_count; s++) {
    if (muon_shard_holder(&entry->shards[s], b->args->rank)) {
      MUON_TRY(muon_bytes_append(&b->held, &s, sizeof s));
    }
  }
  return MUON_OK;
}

static muon_status add_matrices(builder *b, const int32_t *owners) {
  const muon_layout *layout = b->args->layout;
  for (int32_t e = 0; e < layout->entry_count; e++) {
    const muon_entry *entry = &layout->entries[e];
    MUON_TRY(find_held(b, entry));
    for (int64_t m = entry->first_matrix; m < entry->first_matrix + entry->matrix_count; m++) {
      const muon_unit unit = {.area = muon_layout_area(layout, m), .matrix = m, .parameter = e};
      MUON_TRY(add_unit(b, unit, m, owners[m]));
    }
  }
  return MUON_OK;
}

/* `loads` has the elements that each rank was given so far. */
static muon_status add_chunks(builder *b, int64_t round_elements, int64_t *loads) {
  const muon_layout *layout = b->args->layout;
  int64_t serial = 0;
  for (int32_t e = 0; e < layout->entry_count; e++) {
    const muon_entry *entry = &layout->entries[e];
    if (entry->parameter.cut != MUON_CUT_PASSIVE || !entry->averaged) continue;
    MUON_TRY(find_held(b, entry));
    const int32_t dims = entry->parameter.dims;
    for (const muon_shard *s = entry->shards; s < entry->shards + entry->shard_count; s++) {
      const int64_t elements = muon_box_elements(dims, &s->box);
      const int64_t share = muon_max(muon_ceil_div(elements, s->holder_count), SMALLEST_CHUNK);
      const int64_t size = muon_min(share, muon_min(round_elements, LARGEST_CHUNK));
      const int64_t chunks =
          muon_min(muon_ceil_div(elements, size), s->box.extent[muon_box_longest(dims, &s->box)]);
      for (int64_t c = 0; c < chunks; c++, serial++) {
        const muon_box box = muon_box_part(dims, &s->box, c, chunks);
        const int32_t owner = s->holders[serial % s->holder_count].rank;
        const int32_t round = (int32_t)(loads[owner] / round_elements);
        const muon_unit unit = {.area = muon_area_of_box(dims, &box),
                                .matrix = -1,
                                .parameter = e,
                                .timing = {round, {round, round}}};
        loads[owner] +=
            muon_round_up(muon_box_elements(dims, &box), MUON_ALIGNMENT / sizeof(float));
        b->route->rounds = (int32_t)muon_max(b->route->rounds, round + 1);
        MUON_TRY(add_unit(b, unit, serial, owner));
      }
    }
  }
  return MUON_OK;
}

static builder start_route(const muon_route_args *args, bool passive, muon_route *route) {
  *route = (muon_route){.layout = args->layout,
                        .rank = args->rank,
                        .passive = passive,
                        .bf16_wire = args->bf16_wire,
                        .from_gpus = args->from_gpus};
  return (builder){.args = args, .route = route};
}

static void finish_route(builder *b) {
  b->route->units = (muon_unit *)b->units.data;
  b->route->unit_count = b->units.size / (int64_t)sizeof(muon_unit);
  for (int side = 0; side < 2; side++) {
    b->route->segments[side] = (muon_segment *)b->segments[side].data;
    b->route->segment_count[side] = b->segments[side].size / (int64_t)sizeof(muon_segment);
  }
  free(b->held.data);
}

muon_status muon_route_matrices(const muon_route_args *args, const int32_t *owners,
                                muon_route *route) {
  builder b = start_route(args, false, route);
  const muon_status status = add_matrices(&b, owners);
  finish_route(&b);
  return status;
}

muon_status muon_route_passive(const muon_route_args *args, int64_t round_elements,
                               muon_route *route) {
  builder b = start_route(args, true, route);
  int64_t *loads = NULL;
  MUON_NEW(loads, args->member_count);
  const muon_status status = add_chunks(&b, round_elements, loads);
  finish_route(&b);
  free(loads);
  MUON_TRY(status);
  return muon_route_order(route, NULL);
}

static int by_round_peer_unit(const void *left, const void *right, void *direction) {
  const muon_segment *a = *(const muon_segment *const *)left,
                     *b = *(const muon_segment *const *)right;
  const muon_direction d = *(const muon_direction *)direction;
  if (a->timing.transfer[d] != b->timing.transfer[d])
    return MUON_COMPARE(a->timing.transfer[d], b->timing.transfer[d]);
  if (a->peer != b->peer) return MUON_COMPARE(a->peer, b->peer);
  if (a->serial != b->serial) return MUON_COMPARE(a->serial, b->serial);
  return MUON_COMPARE(a->shard, b->shard);
}

static int by_round_recipe(const void *left, const void *right, void *context) {
  const muon_route *route = context;
  const muon_unit *a = &route->units[*(const int32_t *)left];
  const muon_unit *b = &route->units[*(const int32_t *)right];
  if (a->timing.compute != b->timing.compute)
    return MUON_COMPARE(a->timing.compute, b->timing.compute);
  const muon_matrix *matrices = route->layout->matrices;
  const int order =
      route->passive ? 0 : MUON_COMPARE(matrices[a->matrix].recipe, matrices[b->matrix].recipe);
  return order ? order : MUON_COMPARE(a, b);
}

static muon_status order_segments(muon_route *route, muon_direction d, muon_side side,
                                  const muon_unit_timing *timings) {
  struct muon_moves *moves = &route->moves[d][side];
  const int64_t count = route->segment_count[side];
  moves->segments = muon_allocate(count, sizeof(const muon_segment *));
  if (!moves->segments) return MUON_ERROR_MEMORY;
  MUON_NEW(moves->start, route->rounds + 1);
  for (int64_t i = 0; i < count; i++) {
    muon_segment *segment = &route->segments[side][i];
    if (timings) segment->timing = timings[segment->serial];
    moves->segments[i] = segment;
    moves->start[segment->timing.transfer[d] + 1]++;
  }
  for (int32_t r = 0; r < route->rounds; r++) moves->start[r + 1] += moves->start[r];
  qsort_r(moves->segments, (size_t)count, sizeof(const muon_segment *), by_round_peer_unit, &d);
  return MUON_OK;
}

/* Whether the unit's job is made like that of the one before it, which has no state that differs
 * from matrix to matrix but in its address. */
static bool is_like_previous(const muon_route *route, const muon_unit *unit) {
  if (unit->direct_piece < 0 || unit->direct_piece != unit[-1].direct_piece) return false;
  const muon_parameter *p = &route->layout->entries[unit->parameter].parameter;
  const muon_recipe *recipe = muon_unit_recipe(route, unit);
  return unit->timing.compute == unit[-1].timing.compute &&
         recipe == muon_unit_recipe(route, unit - 1) && recipe->device == MUON_DEVICE_CPU &&
         p->momentum_type == MUON_F32 && !p->normalize;
}

/* Whether it lies as far from the one before it as the series' second does from its `first`. */
static bool keeps_pace(const muon_unit *first, const muon_unit *unit) {
  for (int32_t d = 0; d < unit->area.dims; d++) {
    if (unit->area.bounds.offset[d] - unit[-1].area.bounds.offset[d] !=
        first[1].area.bounds.offset[d] - first->area.bounds.offset[d])
      return false;
  }
  return true;
}

/* Making a tiny matrix's job takes longer than its arithmetic, so a stack of them is one series. */
static void find_series(muon_route *route) {
  for (int64_t first = 0, end = 0; first < route->unit_count; first = end) {
    muon_unit *units = route->units;
    for (end = first + 1; end < route->unit_count; end++) {
      if (!is_like_previous(route, &units[end]) || !keeps_pace(&units[first], &units[end])) break;
    }
    units[first].unlisted = (int32_t)muon_max(end - first - 2, 0);
  }
}

muon_status muon_route_order(muon_route *route, const muon_unit_timing *timings) {
  for (int64_t m = 0; timings && m < route->layout->matrix_count; m++)
    route->rounds = (int32_t)muon_max(route->rounds, timings[m].transfer[MUON_SCATTER] + 1);
  MUON_NEW(route->slices, 2 * (int64_t)route->rounds);
  MUON_NEW(route->order, route->unit_count);
  MUON_NEW(route->order_start, route->rounds + 1);
  for (int32_t u = 0; u < route->unit_count; u++) {
    route->order[u] = u;
    route->order_start[route->units[u].timing.compute + 1]++;
  }
  for (int32_t r = 0; r < route->rounds; r++) route->order_start[r + 1] += route->order_start[r];
  qsort_r(route->order, (size_t)route->unit_count, sizeof *route->order, by_round_recipe, route);
  if (!route->passive) find_series(route);
  for (int i = 0; i < 4; i++) MUON_TRY(order_segments(route, i / 2, i % 2, timings));
  return MUON_OK;
}

void muon_route_destroy(muon_route *route) {
  free(route->units);
  free(route->order);
  free(route->order_start);
  free(route->slices);
  for (int side = 0; side < 2; side++) {
    free(route->segments[side]);
    for (int d = 0; d < 2; d++) {
      free(route->moves[d][side].segments);
      free(route->moves[d][side].start);
    }
  }
  *route = (muon_route){0};
}
