/* All ranks learn every request and go through them in pairs, so that each meets its peers without
 * a plan. See mover.h. */
#include "state/mover.h"

#include <stdlib.h>
#include <string.h>

enum { PART_ELEMENTS = 1 << 22 };

muon_status muon_relay_open(muon_relay *relay, muon_queue *queue, int64_t bytes) {
  relay->queue = queue;
  MUON_TRY(muon_queue_resume(queue));
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_PINNED, bytes, &relay->host));
  return muon_queue_allocate(queue, MUON_SPACE_DEVICE, bytes, &relay->device);
}

void muon_relay_close(const muon_relay *relay, const muon_world *world) {
  if (!world->broken) muon_queue_release(relay->queue, MUON_SPACE_PINNED, relay->host);
  muon_queue_release(relay->queue, MUON_SPACE_DEVICE, relay->device);
}

static muon_status copy(muon_queue *queue, const muon_area *area, const muon_box *box,
                        muon_storage from, muon_storage to) {
  muon_queue_add(queue, area, box, &(muon_move){.from = from, .to = to, .from_scale = 1});
  return muon_queue_flush(queue);
}

muon_status muon_relay_copy(const muon_relay *relay, const muon_area *area, const muon_box *box,
                            muon_storage storage, muon_dtype type, bool to_host) {
  muon_device *device = relay->queue->device;
  const muon_storage packed = {relay->device, type};
  const int64_t bytes = muon_area_overlap(area, box) * muon_dtype_bytes(type);
  MUON_TRY(muon_queue_resume(relay->queue));
  if (to_host) {
    MUON_TRY(copy(relay->queue, area, box, storage, packed));
    MUON_TRY(device->table->transfer(device, relay->host, relay->device, bytes));
  } else {
    MUON_TRY(device->table->transfer(device, relay->device, relay->host, bytes));
    MUON_TRY(copy(relay->queue, area, box, packed, storage));
  }
  return muon_queue_wait(relay->queue);
}

enum { OWNER, ASKER };

typedef struct mover {
  muon_state *state;
  muon_call call;
  bool writes;
  bool one_device;                   /* the state's and the askers' */
  const muon_state_request **firsts; /* by rank */
  const muon_state_request *end;
  bool sizing;         /* the first visit only finds `capacity` */
  int64_t capacity[2]; /* in bytes, by role */
  muon_relay relays[2];
  muon_status device_status; /* a failure here must not keep the peers waiting */
} mover;

static muon_status move_part(mover *m, const muon_state_request *r, int64_t matrix,
                             const muon_area *area, const muon_box *box) {
  const muon_state *state = m->state;
  muon_world *world = state->channel.world;
  const int32_t ranks[] = {state->plan->owners[matrix], r->rank};
  const int from = m->writes ? ASKER : OWNER, to = !from;
  const bool gives = ranks[from] == world->link.rank, takes = ranks[to] == world->link.rank;
  const int64_t bytes = muon_area_overlap(area, box) * (int64_t)sizeof(float);
  const bool direct = gives && takes && m->one_device;
  if (m->sizing && !direct) {
    if (gives) m->capacity[from] = muon_max(m->capacity[from], bytes);
    if (takes) m->capacity[to] = muon_max(m->capacity[to], bytes);
  }
  if (m->sizing || bytes == 0) return MUON_OK;

  const bool live = m->writes || muon_field_is_live(r->field, state->delayed[r->parameter]);
  const muon_storage sides[] = {
      {live ? muon_state_field(state, r->field, matrix) : NULL,
       muon_field_type(r->field, &state->plan->layout.entries[r->parameter].parameter),
       .area = area},
      {r->tensor.data, r->type, r->is_matrix ? NULL : &r->box, r->tensor.strides, area}};
  muon_status *status = &m->device_status;
  if (direct) {
    if (*status == MUON_OK) *status = copy(state->queue, area, box, sides[from], sides[to]);
    return MUON_OK;
  }
  if (gives && *status == MUON_OK)
    *status = muon_relay_copy(&m->relays[from], area, box, sides[from], MUON_F32, true);
  if (gives && takes) {
    memcpy(m->relays[to].host, m->relays[from].host, (size_t)bytes);
  } else {
    const muon_message message = {m->relays[gives ? from : to].host, bytes,
                                  ranks[gives ? to : from], gives};
    MUON_TRY(muon_world_transfer(world, m->call, message));
  }
  if (takes && *status == MUON_OK)
    *status = muon_relay_copy(&m->relays[to], area, box, sides[to], MUON_F32, false);
  return MUON_OK;
}

static muon_status visit_request(mover *m, const muon_state_request *r, int32_t owner) {
  const muon_layout *layout = &m->state->plan->layout;
  const muon_entry *entry = &layout->entries[r->parameter];
  for (int64_t i = entry->first_matrix; i < entry->first_matrix + entry->matrix_count; i++) {
    if (m->state->plan->owners[i] != owner) continue;
    if (r->block >= 0 && layout->matrices[i].block != r->block) continue;
    const muon_area area = muon_field_area(r->field, layout, i);
    muon_box common;
    if (!muon_box_intersect(area.dims, &area.bounds, &r->box, &common)) continue;
    const int64_t parts = muon_ceil_div(muon_box_elements(area.dims, &common), PART_ELEMENTS);
    for (int64_t part = 0; part < parts; part++) {
      const muon_box box = muon_box_part(area.dims, &common, part, parts);
      MUON_TRY(move_part(m, r, i, &area, &box));
    }
  }
  return MUON_OK;
}

static muon_status visit_pair(mover *m, int32_t asker, int32_t owner) {
  for (const muon_state_request *r = m->firsts[asker]; r && r < m->end && r->rank == asker; r++)
    MUON_TRY(visit_request(m, r, owner));
  return MUON_OK;
}

/* Visits the parts that this rank asks for or owns. In each turn, ranks work in disjoint pairs. */
static muon_status visit(mover *m) {
  const muon_link *link = &m->state->channel.world->link;
  MUON_TRY(visit_pair(m, link->rank, link->rank));
  for (int32_t turn = 1; turn < 2 * link->size; turn++) {
    const int32_t peer = link->rank ^ turn;
    if (peer >= link->size) continue;
    const int32_t lower = (int32_t)muon_min(peer, link->rank);
    const int32_t upper = (int32_t)muon_max(peer, link->rank);
    MUON_TRY(visit_pair(m, lower, upper));
    MUON_TRY(visit_pair(m, upper, lower));
  }
  return MUON_OK;
}

/* The first write of a delayed update makes the rest of that parameter's update zero. */
static muon_status start_delayed_updates(muon_state *state, const muon_bytes *requests) {
  for (int64_t at = 0; at < requests->size; at += sizeof(muon_state_request)) {
    const muon_state_request *r = (const muon_state_request *)(requests->data + at);
    if (!muon_schema[r->field].of_delay) continue;
    muon_delayed *delayed = &state->delayed[r->parameter];
    const muon_entry *entry = &state->plan->layout.entries[r->parameter];
    for (int64_t m = 0; !delayed->waits && m < entry->matrix_count; m++) {
      MUON_TRY(muon_state_clear(state, MUON_FIELD_DELAYED_UPDATE, entry->first_matrix + m));
      MUON_TRY(muon_state_clear(state, MUON_FIELD_LOOK_AHEAD, entry->first_matrix + m));
    }
    *delayed = (muon_delayed){true, r->sets_rate ? r->delayed_rate : delayed->rate};
  }
  return MUON_OK;
}

static muon_status prepare(mover *m, const muon_bytes *requests, muon_queue *askers) {
  m->firsts = muon_allocate(m->state->channel.world->link.size, sizeof(const muon_state_request *));
  if (!m->firsts) return MUON_ERROR_MEMORY;
  for (int64_t at = 0; at < requests->size; at += sizeof(muon_state_request)) {
    const muon_state_request *r = (const muon_state_request *)(requests->data + at);
    if (!m->firsts[r->rank]) m->firsts[r->rank] = r;
    m->end = r + 1;
  }
  MUON_TRY(visit(m));
  m->sizing = false;
  MUON_TRY(muon_relay_open(&m->relays[ASKER], askers, m->capacity[ASKER]));
  return muon_relay_open(&m->relays[OWNER], m->state->queue, m->capacity[OWNER]);
}

static muon_status move_all(mover *m, const muon_bytes *requests, muon_queue *askers) {
  muon_state *state = m->state;
  MUON_TRY(muon_channel_agree(state->channel, m->call, prepare(m, requests, askers), NULL, NULL));
  if (m->writes) m->device_status = start_delayed_updates(state, requests);
  state->touched |= m->writes;
  MUON_TRY(visit(m));
  if (m->device_status == MUON_OK) m->device_status = muon_queue_resume(state->queue);
  if (m->device_status == MUON_OK) m->device_status = muon_queue_wait(state->queue);
  const muon_status status =
      muon_channel_agree(state->channel, m->call, m->device_status, NULL, NULL);
  state->faulted |= status != MUON_OK && m->writes;
  return status;
}

muon_status muon_state_move(muon_state *state, muon_call call, bool writes,
                            const muon_bytes *requests, muon_queue *askers) {
  mover m = {state, call, writes, askers == state->queue, .sizing = true};
  const muon_status status = move_all(&m, requests, askers);
  for (int role = OWNER; role <= ASKER; role++)
    muon_relay_close(&m.relays[role], state->channel.world);
  free(m.firsts);
  return status;
}
