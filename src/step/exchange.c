/* A transfer is one slice of one round: its segments are packed into one message per peer, and
 * unpacked when it has arrived. See exchange.h. */
#include "step/exchange.h"

typedef struct muon_cursor cursor;

typedef struct transfer {
  muon_exchange *exchange;
  const muon_route *route;
  const muon_decision *decision;
  const muon_state *state;
  muon_direction direction;
  cursor at;
  int32_t slices;
  int32_t slot_index;
  muon_transfer_buffer *slot;
} transfer;

/* A round in which no rank has anything to move takes no slot, and nobody waits for it. */
static bool is_local(const muon_route *route, int32_t round) {
  return route->slices[2 * (int64_t)round] == 0;
}

static transfer transfer_at(muon_exchange *exchange, muon_direction direction, cursor at) {
  const int32_t first = direction == MUON_GATHER ? MUON_SLOT_GATHER : MUON_SLOT_SCATTER;
  const int32_t slot = first + (int32_t)(at.count % 2);
  return (transfer){exchange,
                    exchange->route,
                    exchange->decision,
                    exchange->decision->state,
                    direction,
                    at,
                    (int32_t)muon_max(exchange->route->slices[2 * at.round + direction], 1),
                    slot,
                    &exchange->workspace->slots[slot]};
}

static cursor after(const transfer *t) {
  const bool last = t->at.slice + 1 == t->slices;
  cursor next = t->at;
  next.round += last;
  next.slice = last ? 0 : next.slice + 1;
  if (is_local(t->route, t->at.round)) return next;
  next.count++;
  if (last) next.moved = next.round;
  return next;
}

#define FOR_SEGMENTS(segment, t, side)                                                             \
  MUON_FOR_SEGMENTS(segment, (t)->route, (t)->direction, side, (t)->at.round)

static const muon_entry *entry_of(const transfer *t, const muon_segment *segment) {
  return &t->route->layout->entries[segment->parameter];
}

/* Whether what is gathered is the Nesterov input, which the holders form. */
static bool carries_input(const transfer *t, const muon_segment *segment) {
  return t->direction == MUON_GATHER && entry_of(t, segment)->momentum_held;
}

/* Gradients that leave before the verdict all travel, as zeros if need be, since the owners do not
 * know yet which there are. */
static bool takes_part(const transfer *t, const muon_segment *segment) {
  const muon_plan *plan = t->state->plan;
  const bool active = t->decision->parameters[segment->parameter].active;
  if (!muon_segment_moves(segment, t->direction)) return false;
  if (t->route->passive) return active;
  if (t->direction == MUON_SCATTER) return muon_decision_applies(t->decision, segment->parameter);
  if (carries_input(t, segment)) return t->exchange->gathering != MUON_GATHER_GRADIENTS && active;
  return t->exchange->gathering != MUON_GATHER_INPUTS && (plan->early || active);
}

/* What this rank has to give: a holder's gradient, or an owner's result. */
static muon_storage source_of(const transfer *t, const muon_segment *segment) {
  if (t->direction == MUON_SCATTER) {
    return (muon_storage){t->exchange->buffers[segment->unit].result,
                          t->route->passive ? MUON_F32 : MUON_F16, .area = &segment->area};
  }
  muon_storage store = muon_decision_gradient(t->decision, segment->piece);
  if (t->decision->pieces[segment->piece].gradient.absent) store.data = NULL;
  return store;
}

/* What becomes of the data at its destination: it joins a sum, replaces a gradient, moves a
 * weight or waits for hyperball. */
static muon_move delivery_of(const transfer *t, const muon_segment *segment) {
  const muon_entry *entry = entry_of(t, segment);
  if (t->direction == MUON_GATHER) {
    return (muon_move){
        .to = {t->exchange->buffers[segment->unit].sum, MUON_F32, .area = &segment->area},
        .from_scale = entry->averaged ? 1.0F / (float)segment->shard->holder_count : 1,
        .to_scale = segment->adds ? 1 : 0};
  }
  if (t->route->passive)
    return (muon_move){.to = muon_decision_gradient(t->decision, segment->piece), .from_scale = 1};

  void *held = t->exchange->workspace->held_updates[segment->piece];
  if (held) return (muon_move){.to = {held, MUON_F16, &segment->shard->box}, .from_scale = 1};
  const muon_matrix_step step = muon_decision_step(t->decision, segment->serial);
  return muon_decision_weight_move(t->decision, segment, &step);
}

static muon_storage wire_at(const transfer *t, const muon_segment *segment, char *data) {
  return (muon_storage){.data = data,
                        .type = muon_route_wire_type(t->route, segment->parameter, t->direction)};
}

static int64_t wire_bytes(const transfer *t, const muon_segment *segment, int64_t elements) {
  return muon_route_wire_bytes(t->route, segment->parameter, t->direction, elements);
}

static int64_t queue(const transfer *t, const muon_segment *segment, const muon_move *move) {
  const muon_box box = muon_segment_slice(segment, t->at.slice, t->slices);
  return muon_queue_add(t->state->queue, &segment->area, &box, move);
}

/* Queues a stage of the momentum of one of this rank's pieces. */
static int64_t queue_input(const transfer *t, const muon_segment *segment,
                           muon_momentum_region stage, muon_storage x) {
  stage.rates = muon_decision_step(t->decision, segment->serial).momentum;
  return queue(t, segment,
               &(muon_move){.from = source_of(t, segment),
                            .to = x,
                            .stage = &stage,
                            .momentum = muon_state_momentum(t->state, segment->piece)});
}

static int64_t expect(const transfer *t, const muon_segment *segment) {
  const muon_box box = muon_segment_slice(segment, t->at.slice, t->slices);
  return wire_bytes(t, segment, muon_area_overlap(&segment->area, &box));
}

/* Takes the inputs of a transfer through one stage. Replicas that send none advance all the same.
 */
static muon_status pack_inputs(const transfer *t, muon_momentum_stage stage) {
  char *data = t->slot->data;
  FOR_SEGMENTS(segment, t, MUON_HOLDER) {
    const int64_t bytes = takes_part(t, segment) ? expect(t, segment) : 0;
    muon_input_note *note = (muon_input_note *)data;
    data += bytes;
    if (!carries_input(t, segment) || !t->decision->parameters[segment->parameter].active) continue;
    const muon_storage wire = wire_at(t, segment, bytes ? (char *)(note + 1) : NULL);
    if (stage != MUON_MOMENTUM_ADVANCE && (!bytes || wire.type != MUON_F16)) continue;
    const muon_momentum_region noted = {
        .stage = stage, .note = note, .moving = bytes ? &note->moving : NULL};
    queue_input(t, segment, bytes ? noted : (muon_momentum_region){0},
                bytes ? wire : (muon_storage){0});
  }
  return muon_queue_flush(t->state->queue);
}

/* Copies a second moment that holders keep to or from a segment's part of a message, which stops
 * at `end`. */
static void carry_second_moment(const transfer *t, const muon_segment *segment, char *end,
                                bool send) {
  const muon_entry *entry = entry_of(t, segment);
  if (!entry->second_moment_held) return;
  const bool on_holder = send == (t->direction == MUON_GATHER);
  float *own = on_holder ? muon_state_second_moment(t->state, segment->piece, segment->serial)
                         : muon_workspace_second_moment(t->exchange->workspace, segment->unit);
  void *wire = end - muon_route_moment_bytes(t->route, segment->parameter);
  const muon_area area =
      muon_field_area(MUON_FIELD_SECOND_MOMENT, t->route->layout, segment->serial);
  muon_queue_add(
      t->state->queue, &area, &area.bounds,
      &(muon_move){.from = {send ? own : wire}, .to = {send ? wire : own}, .from_scale = 1});
}

static int64_t pack(const transfer *t, const muon_segment *segment, char *data) {
  const int64_t bytes = expect(t, segment);
  if (bytes == 0) return 0;
  carry_second_moment(t, segment, data + bytes, true);
  if (carries_input(t, segment)) {
    muon_queue_zero(t->state->queue, data, sizeof(muon_input_note) / sizeof(float));
    return bytes;
  }
  muon_move move = {
      .from = source_of(t, segment), .to = wire_at(t, segment, data), .from_scale = 1};
  if (t->direction == MUON_GATHER && move.to.type != move.from.type) {
    /* Each sender rounds otherwise, so that the errors average out. */
    move.keyed_shape = entry_of(t, segment)->parameter.shape;
    move.key = muon_state_key(t->state, entry_of(t, segment), 1 + (uint64_t)t->route->rank);
  }
  queue(t, segment, &move);
  return bytes;
}

/* Lists one side's messages from `data` on, packs them if they are sent, and returns their bytes.
 */
static int64_t list_messages(const transfer *t, bool send, char *data) {
  const muon_route *route = t->route;
  const muon_side side = send == (t->direction == MUON_GATHER) ? MUON_HOLDER : MUON_OWNER;
  muon_transfer_buffer *slot = t->slot;
  muon_message *message = NULL;
  int64_t total = 0;
  FOR_SEGMENTS(segment, t, side) {
    if (segment->peer == route->rank || !takes_part(t, segment)) continue;
    const int64_t bytes = send ? pack(t, segment, data + total) : expect(t, segment);
    if (bytes == 0) continue;
    if (!message || message->peer != segment->peer) {
      message = &slot->messages[slot->count++];
      *message = (muon_message){.data = data + total, .peer = segment->peer, .send = send};
    }
    message->bytes += bytes;
    total += bytes;
  }
  return total;
}

/* An owner's own pieces take its results at once, while they are still in their round's memory. */
static muon_status deliver_locally(const transfer *t) {
  const muon_route *route = t->route;
  if (!route->passive) muon_phase_enter(t->decision->timeline, MUON_PHASE_APPLY);
  FOR_SEGMENTS(segment, t, MUON_OWNER) {
    if (segment->peer != route->rank || !takes_part(t, segment)) continue;
    if (t->exchange->buffers[segment->unit].applied) {
      at += route->units[segment->unit].unlisted; /* they have one segment each */
      continue;
    }
    muon_move move = delivery_of(t, segment);
    move.from = source_of(t, segment);
    queue(t, segment, &move);
  }
  return muon_queue_flush(t->state->queue);
}

static void enter_transfer_phase(const transfer *t) {
  muon_phase_enter(t->decision->timeline,
                   t->direction == MUON_GATHER ? MUON_PHASE_GATHER : MUON_PHASE_SCATTER);
}

static muon_status post(muon_exchange *exchange, muon_direction direction) {
  const transfer t = transfer_at(exchange, direction, exchange->flows[direction].posted);
  muon_transfer_buffer *slot = t.slot;
  exchange->flows[direction].posted = after(&t);
  if (is_local(t.route, t.at.round))
    return direction == MUON_SCATTER ? deliver_locally(&t) : MUON_OK;
  slot->count = 0;
  if (exchange->route->has_traffic) {
    enter_transfer_phase(&t);
    slot->sent_bytes = list_messages(&t, true, slot->data);
    t.decision->timeline->counters.sent_bytes += slot->sent_bytes;
    t.decision->timeline->counters.received_bytes +=
        list_messages(&t, false, slot->data + slot->sent_bytes);
    if (direction == MUON_GATHER && t.state->plan->holds_momenta &&
        exchange->gathering != MUON_GATHER_GRADIENTS) {
      MUON_TRY(pack_inputs(&t, MUON_MOMENTUM_SAMPLE));
      MUON_TRY(pack_inputs(&t, MUON_MOMENTUM_ADVANCE));
      MUON_TRY(pack_inputs(&t, MUON_MOMENTUM_RESCALE));
    }
    MUON_TRY(muon_queue_flush(t.state->queue));
    MUON_TRY(
        muon_link_post(exchange->link, t.slot_index, slot->messages, slot->count, MUON_CALL_STEP));
  }
  return direction == MUON_SCATTER ? deliver_locally(&t) : MUON_OK;
}

/* Segments are in rank order, and a sum takes each replica only after the one before it. */
static muon_status unpack(const transfer *t) {
  const muon_route *route = t->route;
  int64_t offset = t->slot->sent_bytes;
  int32_t flushed_before = -1;
  FOR_SEGMENTS(segment, t, t->direction == MUON_GATHER ? MUON_OWNER : MUON_HOLDER) {
    if (!takes_part(t, segment)) continue;
    if (segment->adds && flushed_before != segment->peer) {
      MUON_TRY(muon_queue_flush(t->state->queue));
      flushed_before = segment->peer;
    }
    const bool local = segment->peer == route->rank;
    muon_move move = delivery_of(t, segment);
    char *data = local ? NULL : t->slot->data + offset;
    muon_momentum_region stage = {0};
    if (carries_input(t, segment)) {
      stage.moving = &t->exchange->workspace->moving[segment->unit];
      if (local) {
        queue_input(t, segment, stage, move.to);
        continue;
      }
      stage.stage = MUON_MOMENTUM_RECEIVE;
      stage.note = (muon_input_note *)data;
      data += sizeof *stage.note;
      move.stage = &stage;
    }
    move.from = local ? source_of(t, segment) : wire_at(t, segment, data);
    const int64_t elements = queue(t, segment, &move);
    if (local || elements == 0) continue;
    offset += wire_bytes(t, segment, elements);
    carry_second_moment(t, segment, t->slot->data + offset, false);
  }
  return muon_queue_flush(t->state->queue);
}

static muon_status finish(muon_exchange *exchange, muon_direction direction) {
  const transfer t = transfer_at(exchange, direction, exchange->flows[direction].finished);
  exchange->flows[direction].finished = after(&t);
  if (is_local(t.route, t.at.round)) return MUON_OK;
  enter_transfer_phase(&t);
  MUON_TRY(muon_link_await(exchange->link, t.slot_index, t.slot->messages, t.slot->count,
                           t.state->queue->timeout_ms, MUON_CALL_STEP));
  if (direction == MUON_SCATTER && !exchange->route->passive)
    muon_phase_enter(t.decision->timeline, MUON_PHASE_APPLY);
  return unpack(&t);
}

static bool has_free_slot(const muon_flow *flow) {
  return flow->posted.count < flow->finished.count + 2;
}

void muon_exchange_rewind(muon_exchange *exchange, enum muon_gathering gathering) {
  exchange->flows[MUON_GATHER] = exchange->flows[MUON_SCATTER] = (muon_flow){0};
  exchange->gathering = gathering;
}

muon_status muon_gather(muon_exchange *exchange, int32_t rounds) {
  const muon_flow *flow = &exchange->flows[MUON_GATHER];
  const int64_t total = exchange->route->rounds;
  for (;;) {
    if (flow->posted.round < total && flow->posted.moved <= rounds && has_free_slot(flow)) {
      MUON_TRY(post(exchange, MUON_GATHER));
    } else if (flow->finished.round < muon_min(rounds, total)) {
      MUON_TRY(finish(exchange, MUON_GATHER));
    } else {
      return MUON_OK;
    }
  }
}

muon_status muon_scatter(muon_exchange *exchange, int32_t sent, int32_t applied) {
  const muon_flow *flow = &exchange->flows[MUON_SCATTER];
  const int64_t total = exchange->route->rounds;
  while (flow->posted.round < muon_min(sent, total)) {
    const bool may_post = has_free_slot(flow) || is_local(exchange->route, flow->posted.round);
    MUON_TRY((may_post ? post : finish)(exchange, MUON_SCATTER));
  }
  while (flow->finished.round < muon_min(applied, total)) {
    MUON_TRY(finish(exchange, MUON_SCATTER));
  }
  return MUON_OK;
}

muon_status muon_scatter_post_all(muon_exchange *exchange) {
  while (exchange->flows[MUON_SCATTER].posted.round < exchange->route->rounds)
    MUON_TRY(post(exchange, MUON_SCATTER));
  return MUON_OK;
}

static bool is_handed_over(const muon_exchange *exchange, int32_t round) {
  const muon_route *route = exchange->route;
  for (muon_side side = MUON_HOLDER; side <= MUON_OWNER; side++) {
    MUON_FOR_SEGMENTS(segment, route, MUON_GATHER, side, round) {
      const bool own = side == MUON_HOLDER || segment->peer == route->rank;
      if (own && segment->source && !exchange->decision->pieces[segment->piece].handed_over)
        return false;
    }
  }
  return true;
}

muon_status muon_gather_handed_over(muon_exchange *exchange) {
  const muon_flow *flow = &exchange->flows[MUON_GATHER];
  for (;;) {
    if (flow->posted.round < exchange->route->rounds && has_free_slot(flow) &&
        is_handed_over(exchange, flow->posted.round)) {
      MUON_TRY(post(exchange, MUON_GATHER));
      continue;
    }
    if (flow->finished.count == flow->posted.count) return MUON_OK;
    const transfer t = transfer_at(exchange, MUON_GATHER, flow->finished);
    bool arrived = false;
    MUON_TRY(muon_link_poll(exchange->link, t.slot_index, t.slot->messages, t.slot->count,
                            MUON_CALL_STEP, &arrived));
    if (!arrived) return MUON_OK;
    MUON_TRY(finish(exchange, MUON_GATHER));
  }
}
