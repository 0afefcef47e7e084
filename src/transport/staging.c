/* Device memory over a host link: each slot has a pinned mirror of its messages. */
#include "transport/transport.h"

#include <stdlib.h>

typedef struct mirror {
  char *buffer;
  muon_message *originals;
  muon_message *messages;
  int32_t count;
} mirror;

typedef struct staging {
  muon_link host;
  muon_device *device;
  muon_event *event;
  int64_t timeout_ms;
  mirror mirrors[MUON_LINK_SLOTS];
} staging;

static muon_status post(void *context, int32_t slot, muon_message *messages, int32_t count) {
  staging *s = context;
  const muon_device_table *device = s->device->table;
  mirror *m = &s->mirrors[slot];
  m->originals = messages;
  m->count = count;
  char *next = m->buffer;
  for (int32_t i = 0; i < count; next += messages[i++].bytes) {
    m->messages[i] = messages[i];
    m->messages[i].data = next;
    if (messages[i].send)
      MUON_TRY(device->transfer(s->device, next, messages[i].data, messages[i].bytes));
  }
  /* This also covers the copies that were still reading the mirror's last batch. */
  MUON_TRY(device->event_record(s->device, s->event));
  MUON_TRY(device->event_wait(s->device, s->event, s->timeout_ms));
  return s->host.post(s->host.context, slot, m->messages, count);
}

static muon_status wait_for(void *context, int32_t slot, int64_t timeout_ms) {
  staging *s = context;
  const mirror *m = &s->mirrors[slot];
  MUON_TRY(s->host.wait(s->host.context, slot, timeout_ms));
  for (int32_t i = 0; i < m->count; i++) {
    muon_message *original = &m->originals[i];
    if (original->done || !m->messages[i].done) continue;
    original->done = true;
    if (original->send) continue;
    MUON_TRY(s->device->table->transfer(s->device, original->data, m->messages[i].data,
                                        original->bytes));
  }
  return MUON_OK;
}

muon_status muon_staging_open(const muon_link *host, muon_device *device,
                              const int64_t slot_bytes[MUON_LINK_SLOTS], int64_t timeout_ms,
                              muon_link *link) {
  staging *s = NULL;
  MUON_NEW(s, 1);
  *s = (staging){.host = *host, .device = device, .timeout_ms = timeout_ms};
  *link = (muon_link){s, host->rank, host->size, post, wait_for};
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++) {
    if (slot_bytes[slot] == 0) continue;
    mirror *m = &s->mirrors[slot];
    MUON_NEW(m->messages, 2 * (int64_t)host->size);
    MUON_TRY(
        device->table->allocate(device, MUON_SPACE_PINNED, slot_bytes[slot], (void **)&m->buffer));
  }
  return device->table->event_create(device, &s->event);
}

void muon_staging_close(muon_link *link, bool faulted) {
  staging *s = link->context;
  link->context = NULL;
  if (!s || faulted) return; /* the host link may still write to the mirrors */
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++) {
    free(s->mirrors[slot].messages);
    s->device->table->release(s->device, MUON_SPACE_PINNED, s->mirrors[slot].buffer);
  }
  s->device->table->event_destroy(s->device, s->event);
  free(s);
}
