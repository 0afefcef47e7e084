/* muon_agree(). Each rank sends its parent an envelope with its call, its status and a payload.
 * Parents fold their children's payloads into their own, and rank 0 sends the result back down. A
 * tree of point-to-point messages works over any link, and tells which ranks are missing when a
 * deadline passes. */
#include "world/world.h"

#include <stdio.h>
#include <string.h>

/* A parent must outwait its children, so that their report of who is missing reaches it. */
enum { GRACE_MS = 1000 };
/* A parent receives as many payloads at once as fit in this, and at least one. */
enum { PARTS_BYTES = 16 << 20, PART_ALIGNMENT = 16 };

muon_status muon_world_break(muon_world *world, muon_status status) {
  if (status != MUON_OK && !world->broken) {
    world->broken = true;
    snprintf(world->fault, sizeof world->fault, "%s", muon_last_error());
  }
  return status;
}

muon_status muon_world_ready(const muon_world *world, muon_call call) {
  MUON_CHECK(!world->broken, MUON_ERROR_STATE, "%s: an earlier fault ended this world: %s",
             muon_call_name(call), world->fault);
  MUON_CHECK(!world->stepping, MUON_ERROR_STATE, "%s: a step is open; finish it first",
             muon_call_name(call));
  MUON_CHECK(world->info.rank < world->info.trainers, MUON_ERROR_STATE,
             "%s: this is a service rank", muon_call_name(call));
  return MUON_OK;
}

static muon_status exchange(muon_world *world, int32_t slot, muon_message *messages, int32_t count,
                            muon_call call) {
  MUON_TRY(muon_link_post(&world->link, slot, messages, count, call));
  return muon_link_await(&world->link, slot, messages, count, world->timeout_ms, call);
}

muon_status muon_world_transfer(muon_world *world, muon_call call, muon_message message) {
  world->agreement.up[0] = message;
  return muon_world_break(world, exchange(world, MUON_SLOT_UP, world->agreement.up, 1, call));
}

static int32_t first_child(const muon_world *world) { return world->link.rank * MUON_FAN_OUT + 1; }

static int32_t rising_slot(int32_t sender) { return MUON_SLOT_UP + muon_tree_depth(sender) % 2; }

static int32_t child_count(const muon_world *world) {
  const int32_t ranks =
      world->agreement.collective.trainers_only ? world->info.trainers : world->link.size;
  return (int32_t)muon_max(0, muon_min(MUON_FAN_OUT, ranks - first_child(world)));
}

static int64_t levels_below(const muon_world *world, int64_t rank) {
  int64_t levels = 0;
  for (; rank * MUON_FAN_OUT + 1 < world->link.size; rank = rank * MUON_FAN_OUT + 1) levels++;
  return levels;
}

static bool travels_apart(const muon_envelope *envelope) {
  return envelope->status == MUON_OK && envelope->payload_bytes > (int64_t)sizeof envelope->text;
}

/* The first error stays. */
static void envelope_fail(muon_envelope *envelope, muon_status status, const char *cause) {
  if (envelope->status != MUON_OK || status == MUON_OK) return;
  envelope->status = (int32_t)status;
  snprintf(envelope->text, sizeof envelope->text, "%s", cause);
}

static muon_status check_version(const muon_envelope *envelope, int32_t rank, int32_t own_rank) {
  MUON_CHECK(strncmp(envelope->version, MUON_VERSION, sizeof envelope->version) == 0,
             MUON_ERROR_MISMATCH, "rank %d runs muonshard %.31s, but rank %d runs %s", rank,
             envelope->version, own_rank, MUON_VERSION);
  return MUON_OK;
}

static muon_status check_call(const muon_envelope *own, const muon_envelope *child) {
  if (child->call == MUON_CALL_ANY) return MUON_OK;
  MUON_CHECK(child->call == own->call, MUON_ERROR_MISMATCH,
             "rank %d called %s, but rank %d called %s", own->rank, muon_call_name(own->call),
             child->rank, muon_call_name(child->call));
  MUON_CHECK(child->client == own->client, MUON_ERROR_MISMATCH,
             "ranks %d and %d called %s on different optimizers", own->rank, child->rank,
             muon_call_name(own->call));
  return MUON_OK;
}

static muon_status fold_part(const muon_collective *collective, const muon_bytes *part) {
  muon_bytes *total = collective->payload;
  if (part->size == 0 || !total) return MUON_OK;
  if (total->size == 0) return muon_bytes_append(total, part->data, part->size);
  const muon_status status = collective->fold(total, part);
  MUON_CHECK(status == MUON_OK, status, "%s: %s", muon_call_name(collective->call),
             muon_last_error());
  return MUON_OK;
}

/* What a child got wrong goes into this rank's envelope. */
static void merge_child(muon_world *world, int32_t index, const muon_bytes *part) {
  muon_agreement *a = &world->agreement;
  const muon_envelope *child = &a->children[index];
  a->arrived[index] = !child->gave_up;
  muon_status status = check_version(child, first_child(world) + index, world->link.rank);
  if (status == MUON_OK) {
    envelope_fail(&a->envelope, (muon_status)child->status, child->text);
    status = check_call(&a->envelope, child);
  }
  if (status == MUON_OK && a->envelope.status == MUON_OK) status = fold_part(&a->collective, part);
  envelope_fail(&a->envelope, status, muon_last_error());
}

/* The room that a child's payload needs if it follows its envelope. */
static int64_t room_for(const muon_envelope *child) {
  const bool follows =
      strncmp(child->version, MUON_VERSION, sizeof child->version) == 0 && travels_apart(child);
  return follows ? muon_round_up(child->payload_bytes, PART_ALIGNMENT) : 0;
}

/* Merges the children from `*next` on that fit in one batch. Their payloads arrive in any order,
 * and are folded in a fixed one. Only a failure of the link or of memory is returned. */
static muon_status merge_children(muon_world *world, int32_t *next) {
  muon_agreement *a = &world->agreement;
  int64_t bytes = 0;
  int32_t end = *next, count = 0;
  while (end < child_count(world) &&
         (bytes == 0 || bytes + room_for(&a->children[end]) <= PARTS_BYTES))
    bytes += room_for(&a->children[end++]);
  if (bytes > 0) MUON_TRY(muon_bytes_resize(&a->parts, bytes));
  muon_bytes parts[MUON_FAN_OUT];
  muon_arena arena = {a->parts.data};
  for (int32_t i = *next; i < end; i++) {
    muon_envelope *child = &a->children[i];
    parts[i] = (muon_bytes){child->text, child->payload_bytes};
    if (room_for(child) == 0) continue;
    parts[i].data = muon_arena_take(&arena, parts[i].size, PART_ALIGNMENT);
    a->up[count++] = (muon_message){parts[i].data, parts[i].size, first_child(world) + i};
  }
  MUON_TRY(exchange(world, rising_slot(first_child(world)), a->up, count, a->collective.call));
  for (; *next < end; ++*next) merge_child(world, *next, &parts[*next]);
  return MUON_OK;
}

static void seal(muon_agreement *a) {
  const muon_bytes *payload = a->collective.payload;
  a->envelope.payload_bytes = payload && a->envelope.status == MUON_OK ? payload->size : 0;
  if (a->envelope.payload_bytes > 0 && !travels_apart(&a->envelope)) {
    memcpy(a->envelope.text, payload->data, (size_t)payload->size);
  }
}

/* Fills `down` with a message to each child that has arrived, and returns their number. */
static int32_t address_children(muon_world *world, void *data, int64_t bytes) {
  muon_agreement *a = &world->agreement;
  int32_t count = 0;
  for (int32_t i = 0; i < child_count(world); i++) {
    if (!a->arrived[i]) continue;
    a->down[count++] =
        (muon_message){.data = data, .bytes = bytes, .peer = first_child(world) + i, .send = true};
  }
  return count;
}

static muon_status post_down(muon_world *world) {
  muon_agreement *a = &world->agreement;
  a->down_count = address_children(world, &a->envelope, sizeof a->envelope);
  return muon_link_post(&world->link, MUON_SLOT_DOWN, a->down, a->down_count, a->envelope.call);
}

/* Waits for the envelope to reach the children, and then sends the payload if it did not fit. */
static muon_status finish_down(muon_world *world) {
  muon_agreement *a = &world->agreement;
  const muon_call call = (muon_call)a->envelope.call;
  MUON_TRY(muon_link_await(&world->link, MUON_SLOT_DOWN, a->down, a->down_count, world->timeout_ms,
                           call));
  if (!travels_apart(&a->envelope)) return MUON_OK;
  const muon_bytes *payload = a->collective.payload ? a->collective.payload : &a->parts;
  const int32_t count = address_children(world, payload->data, a->envelope.payload_bytes);
  return exchange(world, MUON_SLOT_DOWN, a->down, count, call);
}

static int64_t patience_ms(const muon_world *world, int64_t levels) {
  return world->agreement.collective.call == MUON_CALL_ANY ? -1
                                                           : world->timeout_ms + GRACE_MS * levels;
}

static muon_status post_up(muon_world *world, void *data, int64_t bytes) {
  muon_agreement *a = &world->agreement;
  const int32_t rank = world->link.rank;
  a->report =
      (muon_message){.data = data, .bytes = bytes, .peer = muon_tree_parent(rank), .send = true};
  return muon_link_post(&world->link, rising_slot(rank), &a->report, 1, a->collective.call);
}

static muon_status rise(muon_world *world, bool block) {
  muon_agreement *a = &world->agreement;
  const muon_link *link = &world->link;
  const muon_call call = a->collective.call;
  const int32_t children = child_count(world);
  const int64_t timeout_ms = patience_ms(world, levels_below(world, first_child(world)));
  MUON_TRY(muon_link_wait(link, rising_slot(first_child(world)), a->up, children,
                          block ? timeout_ms : 0, call));
  for (int32_t i = 0; i < children; i++) a->arrived[i] = a->up[i].done;
  if (!muon_messages_done(a->up, children)) {
    return block ? muon_link_missing(a->up, children, world->timeout_ms, call) : MUON_OK;
  }
  for (int32_t next = 0; next < children;) MUON_TRY(merge_children(world, &next));
  seal(a);
  a->stage = MUON_AGREE_FALLING;
  if (link->rank == 0) return MUON_OK;

  a->down[0] = (muon_message){
      .data = &a->reply, .bytes = sizeof a->reply, .peer = muon_tree_parent(link->rank)};
  MUON_TRY(post_up(world, &a->envelope, sizeof a->envelope));
  return muon_link_post(link, MUON_SLOT_DOWN, a->down, 1, call);
}

static muon_status await_parent(muon_world *world, int32_t slot, const muon_message *message) {
  const muon_call call = world->agreement.collective.call;
  const int64_t timeout_ms = patience_ms(world, levels_below(world, 0));
  MUON_TRY(muon_link_wait(&world->link, slot, message, 1, timeout_ms, call));
  MUON_CHECK(message->done, MUON_ERROR_TIMEOUT,
             "%s: no answer within %g s from rank %d, which is missing or came late and waits for "
             "another rank",
             muon_call_name(call), (double)world->timeout_ms / 1000, message->peer);
  return MUON_OK;
}

static muon_status finish_report(muon_world *world, const muon_bytes *payload) {
  muon_agreement *a = &world->agreement;
  const int32_t slot = rising_slot(world->link.rank);
  MUON_TRY(await_parent(world, slot, &a->report));
  if (!travels_apart(&a->envelope)) return MUON_OK;
  MUON_TRY(post_up(world, payload->data, payload->size));
  const muon_status status = await_parent(world, slot, &a->report);
  if (status != MUON_ERROR_TIMEOUT) return status;
  /* A parent that gave up on another rank takes no payloads, but has said who is missing. */
  char cause[MUON_ERROR_BYTES];
  snprintf(cause, sizeof cause, "%s", muon_last_error());
  (void)muon_link_wait(&world->link, MUON_SLOT_DOWN, a->down, 1, GRACE_MS, a->collective.call);
  return MUON_FAIL(status, "%s", a->down->done ? a->reply.text : cause);
}

static muon_status receive_reply(muon_world *world) {
  muon_agreement *a = &world->agreement;
  const int32_t parent = muon_tree_parent(world->link.rank);
  muon_bytes *payload = a->collective.payload ? a->collective.payload : &a->parts;
  MUON_TRY(finish_report(world, payload));
  MUON_TRY(await_parent(world, MUON_SLOT_DOWN, a->down));
  MUON_TRY(check_version(&a->reply, parent, world->link.rank));
  a->envelope = a->reply;
  if (a->envelope.status != MUON_OK) return MUON_OK;
  MUON_TRY(muon_bytes_resize(payload, a->envelope.payload_bytes));
  if (!travels_apart(&a->envelope)) {
    memcpy(payload->data, a->envelope.text, (size_t)payload->size);
    return MUON_OK;
  }
  a->down[0] = (muon_message){payload->data, payload->size, parent};
  return exchange(world, MUON_SLOT_DOWN, a->down, 1, (muon_call)a->envelope.call);
}

static muon_status advance(muon_world *world, bool block) {
  muon_agreement *a = &world->agreement;
  if (a->stage == MUON_AGREE_RISING) MUON_TRY(rise(world, block));
  if (a->stage == MUON_AGREE_RISING) return MUON_OK;
  if (a->stage == MUON_AGREE_FALLING && world->link.rank > 0) {
    bool replied = true;
    if (!block) {
      MUON_TRY(
          muon_link_poll(&world->link, MUON_SLOT_DOWN, a->down, 1, a->collective.call, &replied));
    }
    if (!replied) return MUON_OK;
    MUON_TRY(receive_reply(world));
  }
  if (a->stage == MUON_AGREE_FALLING) MUON_TRY(post_down(world));
  a->stage = MUON_AGREE_SENDING;
  /* An MPI send may end only once its receiver calls MPI. That rank may be in a collective call of
   * the trainer's by now, and wait there for this one. */
  bool sent = true;
  if (!block) {
    MUON_TRY(muon_link_poll(&world->link, MUON_SLOT_DOWN, a->down, a->down_count,
                            a->collective.call, &sent));
  }
  if (!sent) return MUON_OK;
  a->stage = MUON_AGREE_IDLE;
  return finish_down(world);
}

muon_status muon_agree_start(muon_world *world, const muon_collective *collective) {
  muon_agreement *a = &world->agreement;
  MUON_CHECK(!world->broken, collective->status ? collective->status : MUON_ERROR_STATE, "%s",
             world->fault);
  a->collective = *collective;
  a->envelope = (muon_envelope){.version = MUON_VERSION,
                                .call = (int32_t)collective->call,
                                .client = collective->client,
                                .rank = world->link.rank};
  if (collective->status != MUON_OK && world->link.size > 1) {
    muon_error_set("rank %d: %s", world->link.rank, muon_last_error());
  }
  envelope_fail(&a->envelope, collective->status, muon_last_error());
  for (int32_t i = 0; i < child_count(world); i++) {
    a->arrived[i] = false;
    a->up[i] = (muon_message){
        .data = &a->children[i], .bytes = sizeof a->children[i], .peer = first_child(world) + i};
  }
  a->stage = MUON_AGREE_RISING;
  return muon_world_break(world, muon_link_post(&world->link, rising_slot(first_child(world)),
                                                a->up, child_count(world), collective->call));
}

/* The ranks that did arrive learn who is missing, if the link still works. */
static void spread_timeout(muon_world *world) {
  muon_agreement *a = &world->agreement;
  a->envelope.status = MUON_OK;
  a->envelope.gave_up = true;
  envelope_fail(&a->envelope, MUON_ERROR_TIMEOUT, world->fault);
  const int32_t rank = world->link.rank;
  if (rank > 0 && a->stage == MUON_AGREE_RISING &&
      post_up(world, &a->envelope, sizeof a->envelope) == MUON_OK) {
    (void)muon_link_wait(&world->link, rising_slot(rank), &a->report, 1, GRACE_MS,
                         a->collective.call);
  }
  /* The slot is not free while this rank still expects its parent's reply. */
  if (a->stage != MUON_AGREE_RISING && !a->down->done) return;
  if (post_down(world) == MUON_OK) (void)finish_down(world);
}

muon_status muon_agree_advance(muon_world *world, bool block, bool *done) {
  muon_agreement *a = &world->agreement;
  const muon_status status = muon_world_break(world, advance(world, block));
  if (status == MUON_ERROR_TIMEOUT && a->stage != MUON_AGREE_IDLE) spread_timeout(world);
  MUON_CHECK(status == MUON_OK, status, "%s", world->fault);
  *done = a->stage == MUON_AGREE_IDLE;
  if (!*done || a->envelope.status == MUON_OK) return MUON_OK;
  const muon_status agreed = MUON_FAIL((muon_status)a->envelope.status, "%s", a->envelope.text);
  return agreed == MUON_ERROR_TIMEOUT ? muon_world_break(world, agreed) : agreed;
}

muon_status muon_agree(muon_world *world, const muon_collective *collective) {
  bool done = false;
  MUON_TRY(muon_agree_start(world, collective));
  const muon_status status = muon_agree_advance(world, true, &done);
  if (world->broken && collective->payload) *collective->payload = (muon_bytes){0};
  return status;
}

muon_status muon_channel_agree(muon_channel channel, muon_call call, muon_status status,
                               muon_bytes *payload, muon_fold fold) {
  return muon_agree(channel.world, &(muon_collective){call, channel.id, status, payload, fold});
}

muon_status muon_agree_reserve(muon_world *world, int64_t bytes) {
  const int64_t all = child_count(world) * muon_round_up(bytes, PART_ALIGNMENT);
  MUON_TRY(muon_bytes_resize(&world->agreement.parts,
                             muon_max(bytes + PART_ALIGNMENT, muon_min(all, PARTS_BYTES))));
  const int64_t size = world->request.size;
  MUON_TRY(muon_bytes_resize(&world->request, muon_max(bytes, size)));
  world->request.size = size;
  return MUON_OK;
}
