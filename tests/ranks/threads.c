#include "ranks/threads.h"

#include "transport/transport.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct batch {
  muon_message *messages;
  int32_t count;
  int32_t pending;
  int64_t order;
} batch;

typedef struct rank_state {
  struct exchange *exchange;
  muon_link link;
  pthread_t thread;
  batch batches[MUON_LINK_SLOTS];
} rank_state;

typedef struct exchange {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  int64_t posts;
  bool sizes_differ;
  bool tagged;
  rank_state *ranks;
  threads_body *body;
  void *context;
} exchange;

static bool is_control(int32_t slot) { return slot >= MUON_SLOT_DOWN; }

/* The batch of `rank` that can match a peer's batch in `slot`. */
static batch *head(rank_state *rank, int32_t slot) {
  if (is_control(slot) || rank->exchange->tagged) return &rank->batches[slot];
  batch *oldest = &rank->batches[slot];
  for (int32_t s = 0; s < MUON_LINK_SLOTS; s++) {
    batch *b = &rank->batches[s];
    if (!is_control(s) && b->pending > 0 && (oldest->pending == 0 || b->order < oldest->order))
      oldest = b;
  }
  return oldest;
}

static bool match(exchange *e, int32_t rank, int32_t slot) {
  batch *own = head(&e->ranks[rank], slot);
  bool moved = false;
  for (int32_t i = 0; own->pending > 0 && i < own->count; i++) {
    muon_message *a = &own->messages[i];
    batch *other = head(&e->ranks[a->peer], slot);
    for (int32_t j = 0; !a->done && other->pending > 0 && j < other->count; j++) {
      muon_message *b = &other->messages[j];
      if (b->done || b->peer != rank || b->send == a->send) continue;
      e->sizes_differ |= a->bytes != b->bytes;
      memcpy((a->send ? b : a)->data, (a->send ? a : b)->data,
             (size_t)muon_min(a->bytes, b->bytes));
      a->done = b->done = moved = true;
      own->pending--;
      other->pending--;
    }
  }
  return moved;
}

/* Data moves for all ranks at once, as it does on GPUs whatever their hosts are doing. */
static bool progress(exchange *e, const rank_state *own, int32_t slot) {
  if (is_control(slot)) return match(e, own->link.rank, slot);
  bool moved = false;
  for (int32_t rank = 0; rank < own->link.size; rank++) moved |= match(e, rank, slot);
  return moved;
}

static muon_status post(void *context, int32_t slot, muon_message *messages, int32_t count) {
  rank_state *own = context;
  exchange *e = own->exchange;
  pthread_mutex_lock(&e->mutex);
  const bool was_free = own->batches[slot].pending == 0;
  own->batches[slot] = (batch){messages, count, count, e->posts++};
  pthread_cond_broadcast(&e->changed);
  pthread_mutex_unlock(&e->mutex);
  MUON_CHECK(was_free, MUON_ERROR_TRANSPORT, "slot %d is in use", slot);
  return MUON_OK;
}

static muon_status wait_for(void *context, int32_t slot, int64_t timeout_ms) {
  rank_state *own = context;
  exchange *e = own->exchange;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  const int64_t nanoseconds = deadline.tv_nsec + timeout_ms % 1000 * 1000000;
  deadline.tv_sec += timeout_ms < 0 ? 3600 : timeout_ms / 1000 + nanoseconds / 1000000000;
  deadline.tv_nsec = timeout_ms < 0 ? 0 : nanoseconds % 1000000000;
  pthread_mutex_lock(&e->mutex);
  while (own->batches[slot].pending > 0) {
    if (progress(e, own, slot)) {
      pthread_cond_broadcast(&e->changed);
    } else if (pthread_cond_timedwait(&e->changed, &e->mutex, &deadline) != 0) {
      break;
    }
  }
  const bool sizes_differ = e->sizes_differ;
  pthread_mutex_unlock(&e->mutex);
  MUON_CHECK(!sizes_differ, MUON_ERROR_TRANSPORT, "a send met a receive of another size");
  return MUON_OK;
}

static void *run_rank(void *argument) {
  rank_state *own = argument;
  exchange *e = own->exchange;
  e->body(&own->link, e->context);
  pthread_mutex_lock(&e->mutex);
  memset(own->batches, 0, sizeof own->batches);
  pthread_mutex_unlock(&e->mutex);
  return NULL;
}

static void run_all(int ranks, bool tagged, threads_body *body, void *context) {
  exchange e = {.mutex = PTHREAD_MUTEX_INITIALIZER,
                .changed = PTHREAD_COND_INITIALIZER,
                .tagged = tagged,
                .ranks = calloc((size_t)ranks, sizeof *e.ranks),
                .body = body,
                .context = context};
  if (!e.ranks) abort();
  for (int r = 0; r < ranks; r++) {
    e.ranks[r] = (rank_state){.exchange = &e, .link = {&e.ranks[r], r, ranks, post, wait_for}};
  }
  for (int r = 0; r < ranks; r++) {
    if (pthread_create(&e.ranks[r].thread, NULL, run_rank, &e.ranks[r]) != 0) abort();
  }
  for (int r = 0; r < ranks; r++) pthread_join(e.ranks[r].thread, NULL);
  free(e.ranks);
}

void threads_run(int ranks, threads_body *body, void *context) {
  run_all(ranks, false, body, context);
}

void threads_run_tagged(int ranks, threads_body *body, void *context) {
  run_all(ranks, true, body, context);
}
