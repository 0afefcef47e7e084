/* The planner's entry. Every matrix needs one owner, the rank that orthogonalizes it, and this
 * chooses them from the layout and a description of the ranks. All ranks call it with the same
 * input and get the same owners, so no plan is ever sent. */
#ifndef MUON_ASSIGN_H
#define MUON_ASSIGN_H

#include "plan/simulate.h"

/* A problem's solution. muon_assignment_destroy() accepts one that failed. */
typedef struct muon_assignment {
  int32_t *owners;       /* of each matrix */
  muon_rank_cost *costs; /* of each rank */
  muon_simulation simulation;
} muon_assignment;

/* The problem of a live layout. If there are service ranks they own everything, except that with
 * `mixed` a matrix that needs no traffic stays on its trainer, as far as that one's cap allows. */
muon_status muon_plan_problem(const muon_assign_args *args, muon_problem *problem);

/* Balances, and simulates the result. Where the balanced policy's plan waits, a plain policy's
 * takes its place if that is faster. `plain_seconds` may give their simulated times, by policy,
 * with INFINITY for one that is out of the question. */
muon_status muon_plan_assign(const muon_problem *problem, muon_policy policy,
                             const double *plain_seconds, muon_assignment *assignment);
void muon_assignment_destroy(muon_assignment *assignment);

#endif
