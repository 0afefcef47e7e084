/* The arithmetic of a step. Hands a round's matrices to their methods, in batches of one recipe. */
#ifndef MUON_ROUNDS_H
#define MUON_ROUNDS_H

#include "step/recorder.h"
#include "step/stopwatch.h"

/* The batches of a round that has started and not finished. */
typedef struct muon_round_batches {
  muon_batch *batches; /* `most_batches` of them, each with its event */
  int32_t count;
  muon_job *jobs;
  int32_t *flags;
} muon_round_batches;

typedef struct muon_rounds {
  const muon_decision *decision;
  muon_workspace *workspace;
  const muon_recorder *recorder;
  muon_round_batches open[2];
  int64_t most_batches;
  muon_stopwatch stopwatch;
} muon_rounds;

/* The first three members are set. */
muon_status muon_rounds_create(muon_rounds *rounds);
void muon_rounds_destroy(muon_rounds *rounds);

/* Queues the work, and does not wait for a GPU. */
muon_status muon_round_start(muon_rounds *rounds, int32_t round);
/* Work that is queued afterwards sees the round's updates. */
muon_status muon_round_finish(muon_rounds *rounds, int32_t round);

#endif
