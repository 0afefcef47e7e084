/* Every owner's matrices, queued to be cut into rounds that fit its workspace. simulate.c says when
 * to cut a round and how long it should be; this says what fits.
 *
 * An owner has four queues. A local matrix is whole on its only holder, which owns it, so it can
 * be done at any time. The others are exchanged: they have something to gather or to scatter. Those
 * of them that take at least a third as long as the longest are large. Where transfers run
 * beside arithmetic, those with more to gather than the mean are bulky. The rest are small. */
#ifndef MUON_BACKLOG_H
#define MUON_BACKLOG_H

#include "plan/cost_model.h"

/* What a live rank knows better of itself than the problem says. Any of it may be missing. */
typedef struct muon_own_rank {
  const muon_device *device;
  const muon_route *route;
  int64_t passive_bytes; /* that averaging passive gradients needs */
  bool passive_traffic;
} muon_own_rank;

/* How a rank divides its workspace. */
typedef struct muon_rank_memory {
  int64_t needed_bytes; /* the least cap: every matrix then has a round to itself */
  int64_t cap_bytes;
  int64_t budget_bytes;    /* for arithmetic */
  int64_t slot_bytes[2];   /* by direction: the most that a transfer's slot may have */
  muon_round_memory least; /* that serves any one matrix */
  muon_round_memory peak;  /* that serves all rounds so far */
  bool fills_cap;          /* some round was ended for lack of memory */
} muon_rank_memory;

typedef struct muon_queued {
  float priority;
  float wire_bytes;      /* that arrive for it */
  double seconds;        /* to its owner; of a local matrix, with the passes over its weight */
  float batch_seconds;   /* if it is the first of its recipe in a round */
  float wire_seconds[2]; /* of its owner's link, by direction */
  int32_t owner;
  int32_t recipe;
  int32_t class_id;
  int32_t turn; /* of its class: owners begin with different ones, and so with different holders */
  int32_t matrix;
  int32_t wave; /* that gathers it, if it is exchanged */
  muon_unit_timing timing;
  bool direct; /* its gradient is used where it lies */
  int8_t queue;
} muon_queued;

enum { MUON_LARGE, MUON_BULKY, MUON_SMALL, MUON_LOCAL, MUON_QUEUES };

/* One owner's queues, the costliest matrix first. Queue q runs from start[q] to start[q + 1]. */
typedef struct muon_queues {
  muon_queued *start[MUON_QUEUES + 1];
  muon_queued *next[MUON_QUEUES];
  muon_rank_memory memory;
} muon_queues;

typedef struct muon_backlog {
  const muon_problem *problem;
  muon_own_rank own;
  muon_queued *matrices;
  muon_queues *ranks;
  struct muon_known_footprint *footprints;
  struct muon_batch_size *batches; /* of each recipe, in the round that is being cut */
  int64_t rounds_opened;
} muon_backlog;

/* A round of one owner while it is being cut. Only the latest to be opened may grow. */
typedef struct muon_open_round {
  int32_t rank;
  int64_t matrices;
  double seconds;
  double wire_bytes;
  muon_round_memory memory;
} muon_open_round;

muon_status muon_backlog_create(const muon_problem *problem, const int32_t *owners,
                                const muon_rank_cost *costs, const muon_own_rank *own,
                                muon_backlog *backlog);
void muon_backlog_destroy(muon_backlog *backlog);
/* Puts all matrices back into their queues. */
void muon_backlog_rewind(muon_backlog *backlog);

muon_open_round muon_round_open(muon_backlog *backlog, int32_t rank);
/* What is added from now on is gathered with the rest, but computed in another round. */
void muon_round_part(muon_backlog *backlog, muon_open_round *round);
/* Adds the matrix if it fits, as the first one always does. */
bool muon_round_add(muon_backlog *backlog, muon_open_round *round, const muon_queued *matrix);

static inline float muon_queued_wire(const muon_queued *matrix) {
  return matrix->wire_seconds[MUON_GATHER] + matrix->wire_seconds[MUON_SCATTER];
}

static inline bool muon_queues_have(const muon_queues *queues, int queue) {
  return queues->next[queue] < queues->start[queue + 1];
}

#endif
