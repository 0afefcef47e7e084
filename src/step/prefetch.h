/* With `early` and `delay`, the updates that wait on the service travel during the backward pass,
 * into pinned memory of the trainers. The step then has only to copy them to the GPU.
 *
 * The service scatters as soon as a step is announced, before it takes any gradient. That is before
 * the verdict, but changes nothing: if the step is skipped, or must take a look-ahead back, the
 * trainers drop what they have. */
#ifndef MUON_PREFETCH_H
#define MUON_PREFETCH_H

#include "step/exchange.h"

typedef struct muon_prefetched {
  muon_message *messages;
  int32_t count;
  int32_t slot;
} muon_prefetched;

typedef struct muon_prefetch {
  muon_exchange *exchange; /* NULL if the plan does not prefetch */
  bool started;            /* in the open step */
  /* The rest is a trainer's. */
  char *memory;
  muon_event *drained; /* follows the copies from it */
  muon_message *messages;
  muon_prefetched *transfers;
  int64_t listed, posted, arrived, copied; /* transfers */
  int64_t listed_bytes;
} muon_prefetch;

/* Trainers must own nothing, and the exchange must go over the world's link, staged or not. */
muon_status muon_prefetch_open(muon_prefetch *p, muon_exchange *exchange);
void muon_prefetch_close(muon_prefetch *p);

/* Once all ranks know of the step. A service rank sends everything. A trainer takes what has come,
 * and with `block` the rest; it must do that before it waits for a gather. */
muon_status muon_prefetch_advance(muon_prefetch *p, muon_decision *decision, bool block);
/* After the verdict. If what has travelled is still right, this completes the scatter with it. */
muon_status muon_prefetch_use(muon_prefetch *p);

#endif
