/* The balancer's input: a model's matrices, the ranks that hold them, and what they cost.
 *
 * A model has up to millions of matrices, but few that differ. Those with the same shape (two
 * sides and a method: one of the layout's recipes), the same sharding and as much state cost the
 * same wherever they go, and form one class. The balancer only decides how many of each class a
 * rank owns.
 *
 * The live optimizer and `muonshard plan` both add one parameter at a time. */
#ifndef MUON_PROBLEM_H
#define MUON_PROBLEM_H

#include "plan/intern.h"
#include "plan/members.h"

/* The elements of one matrix that a rank and its node hold. */
typedef struct muon_rank_overlap {
  int32_t node;
  int32_t rank;
  int64_t elements;
  int64_t node_copies;   /* replicas counted */
  int64_t node_distinct; /* replicas not counted */
} muon_rank_overlap;

/* Which ranks hold how much of a matrix. With no overlaps, nobody does and there is no traffic. */
typedef struct muon_sharding {
  int64_t first_overlap; /* sorted by node, then by rank */
  int32_t overlap_count;
  int32_t candidates; /* the set of ranks that are tried first as its owner */
  int64_t copies;     /* elements, replicas counted */
  int64_t distinct;   /* elements, replicas not counted */
  int64_t wire_bytes; /* of an element that is gathered */
  bool all_send;      /* every holder sends its gradient, not one replica of each shard */
  bool on_trainer;    /* in mixed mode: its only holder owns it, if its cap allows */
} muon_sharding;

/* Costs are those of one matrix to its owner, and times those of one GPU or thread of speed 1. */
typedef struct muon_matrix_class {
  int32_t shape; /* the recipe's index; classes of one shape share a batch */
  int32_t sharding;
  int64_t count;
  int64_t short_side, long_side, state_bytes;
  double m2n, flops, seconds, batch_seconds;
  /* A batch ends with its round. This is the matrix's share in starting one for each full round. */
  double restart_seconds;
} muon_matrix_class;

/* Work of a rank that no choice of owners changes. */
typedef struct muon_fixed_work {
  double measure_seconds;   /* the pass over its gradients that opens a step */
  double averaging_seconds; /* of passive gradients */
  double advance_seconds;   /* of the momentum that it holds */
  double apply_seconds;     /* of the updates */
  int64_t elements;         /* that it holds of all matrices */
  int64_t momentum_bytes;   /* that it keeps as a holder */
} muon_fixed_work;

/* All of it that follows the agreement. */
static inline double muon_fixed_seconds(const muon_fixed_work *work) {
  return work->averaging_seconds + work->advance_seconds + work->apply_seconds;
}

typedef struct muon_problem {
  muon_assign_args args;       /* `policy` is unused */
  muon_device_kind device;     /* of the owners */
  int32_t first_owner;         /* ranks from here on may own any matrix */
  bool node_local;             /* a matrix goes to a service rank on a node that holds some of it */
  muon_fixed_work *fixed_work; /* of each rank */

  int32_t *matrix_classes;                 /* of each matrix */
  muon_bytes overlaps, shardings, classes; /* arrays of the structs above */
  muon_intern sharding_ids, class_ids, rank_sets;
  muon_bytes sharding_key, order, candidates; /* scratch */
} muon_problem;

/* What `args` points to must outlive the problem. Each of the layout's entries is then added. */
muon_status muon_problem_create(const muon_assign_args *args, muon_problem *problem);
void muon_problem_destroy(muon_problem *problem);

/* `entry` is one of the layout's, or a copy with other shards, of which there may be none. */
muon_status muon_problem_add(muon_problem *problem, const muon_entry *entry);

static inline const muon_matrix_class *muon_problem_class(const muon_problem *problem,
                                                          int32_t class_id) {
  return (const muon_matrix_class *)problem->classes.data + class_id;
}

static inline const muon_sharding *muon_class_sharding(const muon_problem *problem,
                                                       int32_t class_id) {
  return (const muon_sharding *)problem->shardings.data +
         muon_problem_class(problem, class_id)->sharding;
}

static inline const muon_rank_overlap *muon_sharding_overlaps(const muon_problem *problem,
                                                              const muon_sharding *sharding) {
  return (const muon_rank_overlap *)problem->overlaps.data + sharding->first_overlap;
}

/* In a sorted array of structs that start with two int32_t, the index of the first one that is not
 * before (major, minor). */
static inline int64_t muon_lower_bound(const void *array, int64_t count, size_t size, int32_t major,
                                       int32_t minor) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    const int32_t *key = (const int32_t *)((const char *)array + middle * size);
    if (key[0] < major || (key[0] == major && key[1] < minor)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/* The ranks to try first: the holders if they may own the class, the service ranks on their nodes
 * if the problem is `node_local`, or else all that may. */
const int32_t *muon_class_candidates(const muon_problem *problem, int32_t class_id, int32_t *count);
/* The service ranks if there are any, or else all ranks. */
const int32_t *muon_problem_owners(const muon_problem *problem, int32_t *count);

/* The overlaps of the ranks on `node`. */
const muon_rank_overlap *muon_sharding_on_node(const muon_problem *problem,
                                               const muon_sharding *sharding, int32_t node,
                                               int32_t *count);
/* A rank that holds nothing gets 0 elements, and still its node's totals. */
muon_rank_overlap muon_sharding_on_rank(const muon_problem *problem, const muon_sharding *sharding,
                                        int32_t rank);

static inline const muon_profile *muon_problem_profile(const muon_problem *problem, int32_t rank) {
  const muon_assign_args *args = &problem->args;
  return args->gpu_profile && !args->members[rank].service ? args->gpu_profile : args->profile;
}

/* Relative to one GPU or thread of speed 1. */
static inline double muon_problem_rate(const muon_problem *problem, int32_t rank) {
  const muon_member *member = &problem->args.members[rank];
  const bool gpu = muon_problem_profile(problem, rank)->device == MUON_DEVICE_CUDA;
  return member->speed * (gpu ? 1 : member->threads);
}

#endif
