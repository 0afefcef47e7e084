/* The live optimizer's entry to the planner. Every matrix needs one owner, the rank that
 * orthogonalizes it, and this chooses them from the layout and a description of the ranks. All
 * ranks call it with the same input and get the same owners, so no plan is ever sent. */
#ifndef MUON_ASSIGN_H
#define MUON_ASSIGN_H

#include "plan/balance.h"

/* Fills the problem, which the caller destroys, one owner per matrix and one cost per rank. If
 * there are service ranks they own everything, except that with `mixed` a matrix that needs no
 * traffic stays on its trainer, as far as that one's cap allows. */
muon_status muon_plan_assign(const muon_assign_args *args, muon_problem *problem, int32_t *owners,
                             muon_rank_cost *costs);

#endif
