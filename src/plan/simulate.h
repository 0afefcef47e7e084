/* Cuts every owner's matrices into rounds by simulating a step, and so also predicts its time. The
 * live optimizer and `muonshard plan` both get their rounds here. docs/planner.md has the model. */
#ifndef MUON_SIMULATE_H
#define MUON_SIMULATE_H

#include "plan/backlog.h"

/* What the simulation found for one rank. */
typedef struct muon_rank_step {
  double seconds;
  double work_seconds;  /* as an owner, in the batches that its rounds have */
  double wait_seconds;  /* for transfers, and so for its peers */
  double early_seconds; /* with `early`, the part of `seconds` that a backward pass can hide */
  muon_rank_memory memory;
} muon_rank_step;

typedef struct muon_simulation {
  double seconds;       /* the slowest rank's */
  double bound_seconds; /* if no rank waited between rounds */
  int32_t rounds;       /* in which some rank computes */
  int32_t waves;        /* rounds with transfers */
  bool links_set_pace;  /* and would stand still while a large matrix is computed */
  muon_rank_step *ranks;
  muon_unit_timing *timings; /* of each matrix */
} muon_simulation;

/* `owners` and `costs` are the balancer's. */
muon_status muon_simulate(const muon_problem *problem, const int32_t *owners,
                          const muon_rank_cost *costs, const muon_own_rank *own,
                          muon_simulation *result);
void muon_simulation_destroy(muon_simulation *result);

#endif
