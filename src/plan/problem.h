/* What the balancer needs to know of a model on some ranks. Matrices that cost the same wherever
 * they go form one lot, so a model takes four bytes per matrix and a few entries per rank. The live
 * optimizer and the offline planner both feed it one parameter at a time. */
#ifndef MUON_PROBLEM_H
#define MUON_PROBLEM_H

#include "plan/assign.h"
#include "plan/intern.h"

/* Matrices that may share a batch. */
typedef struct muon_kind {
  int64_t short_side;
  int64_t long_side;
  muon_method method;
  double flops;
  double seconds; /* on one GPU or thread of speed 1 */
  int64_t state_bytes;
} muon_kind;

/* The elements of one matrix that a rank and its node hold. */
typedef struct muon_stake {
  int32_t node;
  int32_t rank;
  int64_t elements;
  int64_t node_copies;   /* replicas counted */
  int64_t node_distinct; /* replicas not counted */
} muon_stake;

/* Where a matrix lives. One without stakes lives nowhere and causes no traffic. */
typedef struct muon_home {
  int64_t first_stake; /* sorted by node, then by rank */
  int32_t stake_count;
  int32_t team;
  int64_t copies;
  int64_t distinct;
  int64_t wire_bytes; /* of a gradient's element */
  bool all_send;      /* every holder sends its gradient, not one replica of each shard */
  bool fixed;         /* it must stay on its only holder */
} muon_home;

typedef struct muon_lot {
  int32_t kind;
  int32_t home;
  int64_t count;
} muon_lot;

/* Work of a rank that no choice of owners changes. */
typedef struct muon_chores {
  double measure_seconds;
  double other_seconds; /* applying updates and averaging passive gradients */
} muon_chores;

typedef struct muon_problem {
  muon_assign_args args; /* `layout` and `policy` are unused */
  muon_device_kind device;
  int32_t first_owner; /* ranks from here on may own any matrix */
  int64_t matrix_count;
  muon_chores *chores;
  muon_bytes kinds, stakes, homes, lots, matrix_lots;
  muon_intern kind_ids, home_ids, lot_ids, teams;
  muon_bytes description, order, team; /* scratch */
} muon_problem;

/* `device` is the owners'. The members and the profile must outlive the problem. */
muon_status muon_problem_create(const muon_assign_args *args, muon_device_kind device,
                                muon_problem *problem);
void muon_problem_destroy(muon_problem *problem);

/* Appends a valid parameter's matrices, by stack index and then by block. Reads the entry's
 * parameter, its shards, of which there may be none, and `averaged`. */
muon_status muon_problem_add(muon_problem *problem, const muon_entry *entry);

static inline const muon_lot *muon_problem_lot(const muon_problem *problem, int32_t lot) {
  return (const muon_lot *)problem->lots.data + lot;
}

static inline int32_t muon_problem_lot_of(const muon_problem *problem, int64_t matrix) {
  return ((const int32_t *)problem->matrix_lots.data)[matrix];
}

static inline const muon_kind *muon_lot_kind(const muon_problem *problem, int32_t lot) {
  return (const muon_kind *)problem->kinds.data + muon_problem_lot(problem, lot)->kind;
}

static inline const muon_home *muon_lot_home(const muon_problem *problem, int32_t lot) {
  return (const muon_home *)problem->homes.data + muon_problem_lot(problem, lot)->home;
}

static inline const muon_stake *muon_home_stakes(const muon_problem *problem,
                                                 const muon_home *home) {
  return (const muon_stake *)problem->stakes.data + home->first_stake;
}

static inline double muon_kind_m2n(const muon_kind *kind) {
  return (double)kind->short_side * (double)kind->short_side * (double)kind->long_side;
}

/* The ranks to try first: the holders if they may own the lot, or else all that may. */
const int32_t *muon_lot_team(const muon_problem *problem, int32_t lot, int32_t *count);
/* All ranks that may own the lot. */
const int32_t *muon_lot_owners(const muon_problem *problem, int32_t lot, int32_t *count);

/* The stakes on `node`. */
const muon_stake *muon_home_on_node(const muon_problem *problem, const muon_home *home,
                                    int32_t node, int32_t *count);
/* Has no elements if the rank holds none. */
muon_stake muon_home_stake(const muon_problem *problem, const muon_home *home, int32_t rank);

/* Relative to one GPU or thread of speed 1. */
static inline double muon_problem_rate(const muon_problem *problem, int32_t rank) {
  const muon_member *member = &problem->args.members[rank];
  return member->speed * (problem->device == MUON_DEVICE_CUDA ? 1 : member->threads);
}

#endif
