/* Device memory over a host link. A batch of messages is copied to a pinned mirror, travels from
 * there, and what has arrived is copied back. The copies run on a stream of their own, and posting
 * does not wait for them: batches queue up, and are passed on to the host link, in order, by
 * whichever later call finds their copies finished.
 *
 * A slot may have several mirrors. A batch that only sends then counts as done once its copy is
 * queued, so a host that is far ahead of its GPU can hand over a whole backward pass, and each
 * gradient leaves when the GPU gets there. */
#include "transport/transport.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct batch {
  char *mirror;
  muon_message *messages; /* in the mirror */
  muon_event *copied;     /* follows the copies to the mirror, and all earlier ones from it */
  muon_message *originals;
  int32_t count;
  int32_t slot;
  bool receives;
  bool abandoned;     /* its originals are marked, though it has not left */
  struct batch *next; /* in the queue */
} batch;

typedef struct ring {
  batch *batches;
  int32_t depth;
  int64_t posted;
  int64_t finished;
  batch *travelling; /* on the host link */
} ring;

typedef struct staging {
  muon_link host;
  muon_device *device;
  void *stream;         /* NULL if the device has none */
  muon_event *handover; /* between that stream and the caller's */
  int64_t timeout_ms;
  ring rings[MUON_LINK_SLOTS];
  batch *queue;
  batch **queue_end;
  const batch *newest; /* NULL once it is done */
  bool waiting;
  void (*interlude)(void *context); /* the device's own */
  void *interlude_context;
  muon_status failure; /* in an interlude, for the next wait to report */
  char cause[MUON_ERROR_BYTES];
} staging;

/* ---- Copies ---- */

static muon_status join(const staging *s, muon_event *event) {
  return s->stream ? s->device->table->event_join(s->device, event) : MUON_OK;
}

static muon_status copy_out(staging *s, batch *b) {
  const muon_device_table *table = s->device->table;
  MUON_TRY(join(s, s->handover));
  char *next = b->mirror;
  for (int32_t i = 0; i < b->count; next += b->originals[i++].bytes) {
    const muon_message *m = &b->originals[i];
    b->messages[i] = (muon_message){next, m->bytes, m->peer, m->send};
    b->receives |= !m->send;
    if (m->send) MUON_TRY(table->transfer(s->device, next, m->data, m->bytes));
  }
  return table->event_record(s->device, b->copied);
}

static muon_status copy_in(staging *s, batch *b) {
  const muon_device_table *table = s->device->table;
  for (int32_t i = 0; i < b->count; i++) {
    muon_message *m = &b->originals[i];
    if (m->done || !b->messages[i].done) continue;
    m->done = true;
    if (!m->send) MUON_TRY(table->transfer(s->device, m->data, b->messages[i].data, m->bytes));
  }
  return table->event_record(s->device, s->handover);
}

static muon_status aside(staging *s, muon_status (*copy)(staging *, batch *), batch *b) {
  void *callers = s->device->stream;
  s->device->stream = s->stream;
  const muon_status status = copy(s, b);
  s->device->stream = callers;
  return status;
}

/* ---- The host link ---- */

/* Waits for what travels in a slot, if anything does. Running out of time is no error. */
static muon_status land(staging *s, int32_t slot, int64_t timeout_ms) {
  ring *r = &s->rings[slot];
  if (!r->travelling) return MUON_OK;
  MUON_TRY(s->host.wait(s->host.context, slot, timeout_ms));
  for (int32_t i = 0; i < r->travelling->count; i++) {
    if (!r->travelling->messages[i].done) return MUON_OK;
  }
  r->travelling = NULL;
  r->finished++;
  return MUON_OK;
}

/* Passes on what it can of the queue. A peer may need any of it before it answers, so a caller that
 * is going to wait passes on all. */
static muon_status pass_on(staging *s, int64_t timeout_ms) {
  const muon_device_table *table = s->device->table;
  while (s->queue) {
    batch *b = s->queue;
    bool copied = true;
    MUON_TRY(land(s, b->slot, timeout_ms));
    if (s->rings[b->slot].travelling) return MUON_OK;
    MUON_TRY(timeout_ms == 0 && s->stream ? table->event_query(s->device, b->copied, &copied)
                                          : table->event_wait(s->device, b->copied, s->timeout_ms));
    if (!copied) return MUON_OK;
    MUON_TRY(s->host.post(s->host.context, b->slot, b->messages, b->count));
    s->rings[b->slot].travelling = b;
    s->queue = b->next;
  }
  s->queue_end = &s->queue;
  return MUON_OK;
}

static void interlude(void *context) {
  staging *s = context;
  if (!s->waiting && s->failure == MUON_OK) {
    s->failure = pass_on(s, 0);
    if (s->failure != MUON_OK) snprintf(s->cause, sizeof s->cause, "%s", muon_last_error());
  }
  if (s->interlude) s->interlude(s->interlude_context);
}

/* ---- The link ---- */

static muon_status post(void *context, int32_t slot, muon_message *messages, int32_t count) {
  staging *s = context;
  ring *r = &s->rings[slot];
  batch *b = &r->batches[r->posted++ % r->depth];
  *b = (batch){b->mirror, b->messages, b->copied, messages, count, slot};
  MUON_TRY(s->device->table->event_record(s->device, s->handover));
  MUON_TRY(aside(s, copy_out, b));
  s->newest = *s->queue_end = b;
  s->queue_end = &b->next;
  interlude(s);
  return MUON_OK;
}

/* The newest batch is never left behind like this. The caller's stream would wait for a copy that
 * has only just begun, and nobody would wait for the batch itself. */
static bool may_abandon(const staging *s, const batch *b) {
  const ring *r = &s->rings[b->slot];
  return !b->receives && s->newest && s->newest != b && r->posted - r->finished < r->depth;
}

static muon_status finish(staging *s, int32_t slot, int64_t timeout_ms) {
  const ring *r = &s->rings[slot];
  batch *b = &r->batches[(r->posted - 1) % r->depth];
  MUON_CHECK(s->failure == MUON_OK, s->failure, "%s", s->cause);
  MUON_TRY(pass_on(s, timeout_ms));
  if (may_abandon(s, b)) {
    b->abandoned = true;
    for (int32_t i = 0; i < b->count; i++) b->originals[i].done = true;
    return join(s, b->copied);
  }
  for (int32_t other = 0; b == s->newest && other < MUON_LINK_SLOTS; other++) {
    const batch *earlier = s->rings[other].travelling;
    if (!earlier || !earlier->abandoned) continue;
    MUON_TRY(land(s, other, timeout_ms));
    if (s->rings[other].travelling) return MUON_OK;
  }
  if (r->travelling == b) MUON_TRY(land(s, slot, timeout_ms));
  if (b == s->newest && r->finished == r->posted) s->newest = NULL;
  MUON_TRY(aside(s, copy_in, b));
  return b->receives ? join(s, s->handover) : MUON_OK;
}

static muon_status wait_for(void *context, int32_t slot, int64_t timeout_ms) {
  staging *s = context;
  s->waiting = true;
  const muon_status status = finish(s, slot, timeout_ms);
  s->waiting = false;
  return status;
}

static muon_status open_ring(staging *s, ring *r, muon_mirrors mirrors) {
  const muon_device_table *table = s->device->table;
  MUON_NEW(r->batches, mirrors.count);
  r->depth = mirrors.count;
  for (batch *b = r->batches; b < r->batches + r->depth; b++) {
    MUON_NEW(b->messages, 2 * (int64_t)s->host.size);
    MUON_TRY(table->allocate(s->device, MUON_SPACE_PINNED, mirrors.bytes, (void **)&b->mirror));
    MUON_TRY(table->event_create(s->device, &b->copied));
  }
  return MUON_OK;
}

muon_status muon_staging_open(const muon_link *host, muon_device *device,
                              const muon_mirrors mirrors[MUON_LINK_SLOTS], int64_t timeout_ms,
                              muon_link *link) {
  staging *s = NULL;
  MUON_NEW(s, 1);
  *s = (staging){.host = *host,
                 .device = device,
                 .timeout_ms = timeout_ms,
                 .queue_end = &s->queue,
                 .interlude = device->interlude,
                 .interlude_context = device->interlude_context};
  *link = (muon_link){s, host->rank, host->size, post, wait_for};
  device->interlude = interlude;
  device->interlude_context = s;
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++) {
    if (mirrors[slot].bytes > 0) MUON_TRY(open_ring(s, &s->rings[slot], mirrors[slot]));
  }
  if (device->table->stream_create) MUON_TRY(device->table->stream_create(device, &s->stream));
  return device->table->event_create(device, &s->handover);
}

void muon_staging_close(muon_link *link, bool faulted) {
  staging *s = link->context;
  link->context = NULL;
  if (!s) return;
  const muon_device_table *table = s->device->table;
  s->device->interlude = s->interlude;
  s->device->interlude_context = s->interlude_context;
  if (faulted) return; /* the host link may still write to the mirrors */
  for (const ring *r = s->rings; r < s->rings + MUON_LINK_SLOTS; r++) {
    for (int32_t i = 0; i < r->depth; i++) {
      free(r->batches[i].messages);
      table->release(s->device, MUON_SPACE_PINNED, r->batches[i].mirror);
      table->event_destroy(s->device, r->batches[i].copied);
    }
    free(r->batches);
  }
  if (s->stream) table->stream_destroy(s->device, s->stream);
  table->event_destroy(s->device, s->handover);
  free(s);
}
