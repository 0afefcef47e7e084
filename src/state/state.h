/* What lasts from one step to the next on one rank: the fields (plan/schema.h) of the matrices that
 * it owns, the caller's weights and momenta, and the count of steps. Steps and checkpoints work on
 * this, and find the plan, the device and the other ranks through it. */
#ifndef MUON_STATE_H
#define MUON_STATE_H

#include "device/queue.h"
#include "plan/plan.h"
#include "plan/schema.h"
#include "world/world.h"

/* A piece's memory, which is the caller's. */
typedef struct muon_lent {
  muon_tensor weight;
  muon_tensor momentum; /* NULL data unless its holders keep it and one is lent */
  float *second_moment; /* likewise */
} muon_lent;

/* Of a parameter. Every rank knows it. */
typedef struct muon_delayed {
  bool waits;  /* its owners hold an update that the next step applies */
  double rate; /* as in muon_delayed_rate_get() */
} muon_delayed;

typedef struct muon_state {
  const muon_plan *plan;
  muon_queue *queue;
  muon_channel channel;

  muon_lent *lent;                   /* one per piece */
  void *(*fields)[MUON_FIELD_COUNT]; /* per owned matrix: dense, or NULL if it has none */
  char *memory;                      /* that they point into */
  int64_t bytes;
  int64_t delayed_bytes; /* of those */
  muon_delayed *delayed;
  muon_progress progress;
  bool touched; /* the fields are no longer the zeros that they were created as */
  bool faulted; /* a step or a load broke off, so they may be half new; a load clears it */
} muon_state;

/* The first three members are set. `pieces` are the plan's. */
muon_status muon_state_create(muon_state *state, const muon_piece *pieces);
void muon_state_destroy(muon_state *state);

/* Refuses to go on from a step that broke off. */
muon_status muon_state_sound(const muon_state *state);
muon_placement muon_state_placement(const muon_state *state, muon_field field, int64_t matrix);
/* Whether a field of the delay holds anything. Any other always does. */
static inline bool muon_field_is_live(muon_field field, muon_delayed delayed) {
  return !muon_schema[field].of_delay ||
         (field == MUON_FIELD_LOOK_AHEAD ? delayed.rate > 0 : delayed.waits);
}
/* NULL unless this rank owns the matrix and the matrix has that field. */
void *muon_state_field(const muon_state *state, muon_field field, int64_t matrix);
/* Zeroes that, if it is not NULL. */
muon_status muon_state_clear(const muon_state *state, muon_field field, int64_t matrix);
muon_storage muon_state_momentum(const muon_state *state, int64_t piece);
/* The matrices of a piece that lends a second moment are `*first` and the following, up to the
 * result. For any other piece there are none. */
int64_t muon_state_moment_matrices(const muon_state *state, int64_t piece, int64_t *first);
/* One of those matrices' part of it. */
float *muon_state_second_moment(const muon_state *state, int64_t piece, int64_t matrix);
/* The key of stochastic rounding for a parameter in the coming step. `stream` tells uses apart. */
uint64_t muon_state_key(const muon_state *state, const muon_entry *entry, uint64_t stream);
/* Refuses a piece that should lend state, but does not. */
muon_status muon_state_check_lent(const muon_state *state, int64_t piece);

#endif
