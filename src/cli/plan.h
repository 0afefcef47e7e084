/* What `muonshard plan` predicts: plan.c fills it in, and plan_report.c prints it. */
#ifndef MUON_CLI_PLAN_H
#define MUON_CLI_PLAN_H

#include "cli/scenario.h"
#include "plan/assign.h"

#define MUON_POLICIES 4

/* One plan. Times and state are those of the worst rank; bytes are summed over all. */
typedef struct muon_summary {
  double imbalance;
  double seconds;       /* simulated */
  double bound_seconds; /* without waits */
  int32_t rounds;
  double trainer_seconds; /* beside service ranks, with the delay */
  double early_seconds;   /* the part of that which a backward pass can hide */
  double work_seconds;
  double wire_seconds;
  int64_t state_bytes;
  int64_t trainer_state_bytes;
  int64_t sent_bytes[MUON_DISTANCES];
  bool within_caps;
} muon_summary;

typedef enum muon_mode { MUON_EMBEDDED, MUON_SERVICE, MUON_MIXED, MUON_MODES } muon_mode;

/* The times of a forward and backward pass at which a job takes fewer rank-seconds per step with
 * service ranks than without. It is empty unless `longest` is the greater. */
typedef struct muon_pass_range {
  double shortest;
  double longest;
} muon_pass_range;

typedef struct muon_mode_summary {
  bool feasible; /* under the caps */
  muon_summary summary;
  muon_pass_range without_delay;
  muon_pass_range with_delay;
} muon_mode_summary;

/* A service rank on the spare cores of each node, with `early` and `delay`. */
typedef struct muon_host_service {
  int64_t cores; /* 0: there is none */
  const char *profile_path;
  int64_t link_bytes_per_second;
  double pass_seconds; /* of the trainers' forward and backward pass; 0: not given */
  /* The verdict: */
  double least_pass_seconds; /* at which the service keeps up */
  bool transfers_limit;      /* they set that time by themselves, without the arithmetic */
  double exposed_seconds;    /* that a step adds to the pass */
} muon_host_service;

typedef struct muon_prediction {
  const muon_scenario *scenario;
  const char *hardware;
  int64_t ranks_per_node;
  int64_t services;
  uint32_t methods;       /* a bit for each muon_method in use */
  muon_assignment chosen; /* by the chosen policy */
  muon_host_service host;
  muon_summary policies[MUON_POLICIES];
  int64_t compared_services;           /* `services`, or a guess at a number if there are none */
  muon_mode_summary modes[MUON_MODES]; /* only with a layout */
} muon_prediction;

/* Reports count all state on a rank, whether it keeps it as an owner or as a holder. */
static inline int64_t muon_cost_state_bytes(const muon_rank_cost *cost) {
  return cost->state_bytes + cost->held_momentum_bytes;
}

void muon_prediction_print(const muon_prediction *prediction, bool each_rank);
json_t *muon_prediction_json(const muon_prediction *prediction);

#endif
