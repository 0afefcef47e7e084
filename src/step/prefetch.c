/* See prefetch.h. A trainer goes through the scatter twice, each time over a link that is none: the
 * first notes the messages, and the second answers them from memory. */
#include "step/prefetch.h"

#include <stdlib.h>

static const muon_state *state_of(const muon_prefetch *p) { return p->exchange->decision->state; }

static bool is_service(const muon_prefetch *p) {
  const muon_world_info *info = &state_of(p)->channel.world->info;
  return info->rank >= info->trainers;
}

muon_status muon_prefetch_open(muon_prefetch *p, muon_exchange *exchange) {
  p->exchange = exchange;
  if (is_service(p)) return MUON_OK;
  const muon_route *route = exchange->route;
  const muon_queue *queue = state_of(p)->queue;
  int64_t transfers = 0, bytes = 0;
  for (int32_t round = 0; round < route->rounds; round++) {
    const int32_t slices = route->slices[2 * round + MUON_SCATTER];
    if (slices > 0) bytes += slices * muon_route_slice_bytes(route, round, MUON_SCATTER, slices);
    transfers += slices;
  }
  MUON_NEW(p->transfers, transfers);
  MUON_NEW(p->messages, transfers * state_of(p)->channel.world->info.services);
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_PINNED, bytes, &p->memory));
  return queue->device->table->event_create(queue->device, &p->drained);
}

void muon_prefetch_close(muon_prefetch *p) {
  /* In a broken world, messages may still arrive. */
  if (!p->exchange || state_of(p)->channel.world->broken) return;
  const muon_queue *queue = state_of(p)->queue;
  muon_queue_release(queue, MUON_SPACE_PINNED, p->memory);
  queue->device->table->event_destroy(queue->device, p->drained);
  free(p->messages);
  free(p->transfers);
}

static muon_status note(void *context, int32_t slot, muon_message *messages, int32_t count) {
  muon_prefetch *p = context;
  muon_message *own = p->messages + p->listed * state_of(p)->channel.world->info.services;
  p->transfers[p->listed++] = (muon_prefetched){own, count, slot};
  for (int32_t i = 0; i < count; p->listed_bytes += messages[i++].bytes)
    own[i] = (muon_message){p->memory + p->listed_bytes, messages[i].bytes, messages[i].peer};
  return MUON_OK;
}

static muon_status answer(void *context, int32_t slot, muon_message *messages, int32_t count) {
  (void)slot;
  muon_prefetch *p = context;
  muon_device *device = state_of(p)->queue->device;
  const muon_message *own = p->transfers[p->copied++].messages;
  for (int32_t i = 0; i < count; i++) {
    MUON_TRY(device->table->transfer(device, messages[i].data, own[i].data, own[i].bytes));
    messages[i].done = true;
    p->exchange->decision->timeline->counters.received_bytes -= own[i].bytes; /* counted before */
  }
  return MUON_OK;
}

static muon_status start(muon_prefetch *p, muon_decision *decision) {
  const muon_state *state = state_of(p);
  const int32_t rounds = p->exchange->route->rounds;
  p->listed = p->posted = p->arrived = p->copied = p->listed_bytes = 0;
  p->started = true;
  decision->delays = true; /* so the scatter is of what waits; the verdict sets it anew */
  if (is_service(p)) {
    MUON_TRY(muon_scatter(p->exchange, rounds, rounds));
  } else {
    muon_exchange listing = *p->exchange;
    listing.link = &(muon_link){p, .post = note};
    MUON_TRY(muon_scatter_post_all(&listing));
    muon_device *device = state->queue->device;
    MUON_TRY(device->table->event_wait(device, p->drained, state->queue->timeout_ms));
  }
  p->exchange->flows[MUON_SCATTER] = (muon_flow){0};
  return MUON_OK;
}

muon_status muon_prefetch_advance(muon_prefetch *p, muon_decision *decision, bool block) {
  if (!p->exchange) return MUON_OK;
  if (!p->started) MUON_TRY(start(p, decision));
  const muon_world *world = state_of(p)->channel.world;
  const muon_link *link = &world->link;
  for (bool done = true; done && p->arrived < p->listed; p->arrived += done) {
    const muon_prefetched *t = &p->transfers[p->arrived];
    muon_phase_enter(decision->timeline, MUON_PHASE_SCATTER);
    if (p->posted == p->arrived) {
      p->posted++;
      MUON_TRY(muon_link_post(link, t->slot, t->messages, t->count, MUON_CALL_STEP));
    }
    MUON_TRY(block ? muon_link_await(link, t->slot, t->messages, t->count, world->timeout_ms,
                                     MUON_CALL_STEP)
                   : muon_link_poll(link, t->slot, t->messages, t->count, MUON_CALL_STEP, &done));
  }
  return MUON_OK;
}

/* An update that waits is changed if its parameter has no gradient; see muon_delay_take_back(). */
static bool is_outdated(const muon_decision *d) {
  const muon_plan *plan = d->state->plan;
  for (int64_t e = 0; plan->look_ahead > 0 && e < plan->layout.entry_count; e++) {
    if (d->state->delayed[e].waits && !d->parameters[e].active) return true;
  }
  return false;
}

muon_status muon_prefetch_use(muon_prefetch *p) {
  if (!p->exchange || is_outdated(p->exchange->decision)) return MUON_OK;
  const int32_t rounds = p->exchange->route->rounds;
  p->exchange->flows[MUON_SCATTER] = (muon_flow){{.round = rounds}, {.round = rounds}};
  if (is_service(p)) return MUON_OK;
  muon_exchange answering = *p->exchange;
  answering.link = &(muon_link){p, .post = answer};
  answering.flows[MUON_SCATTER] = (muon_flow){0};
  MUON_TRY(muon_scatter(&answering, rounds, rounds));
  muon_device *device = state_of(p)->queue->device;
  return device->table->event_record(device, p->drained);
}
