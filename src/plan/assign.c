/* Turns a live layout into a problem (problem.h), has the balancer (balance.h) solve it, and checks
 * the balancer's choice by simulation (simulate.h). */
#include "plan/assign.h"

#include <math.h>
#include <stdlib.h>

#define FEW_WAVES 4         /* among more, those before and after a large matrix can hide it */
#define WORTH_CHANGING 1.01 /* a smaller ratio of times is within the model's error */

muon_status muon_plan_problem(const muon_assign_args *args, muon_problem *problem) {
  MUON_TRY(muon_problem_create(args, problem));
  const muon_device_kind device = problem->device;
  /* A profile's rates are a whole GPU's or one thread's. The checking device stands for either. */
  const bool for_gpu = args->profile->device == MUON_DEVICE_CUDA;
  MUON_REQUIRE(device == MUON_DEVICE_CHECKING || for_gpu == (device == MUON_DEVICE_CUDA),
               "the profile is for \"%s\", but the matrices' owners compute on %s",
               for_gpu ? "cuda" : "cpu", for_gpu ? "the CPU" : "GPUs");
  for (int64_t i = 0; i < args->layout->entry_count; i++)
    MUON_TRY(muon_problem_add(problem, &args->layout->entries[i]));
  return MUON_OK;
}

/* Leaves the time infinite if some rank's arithmetic or transfers alone take `limit_seconds`. */
static muon_status solve(const muon_problem *problem, muon_policy policy, double limit_seconds,
                         muon_assignment *a) {
  *a = (muon_assignment){.simulation.seconds = INFINITY};
  MUON_NEW(a->owners, problem->args.layout->matrix_count);
  MUON_NEW(a->costs, problem->args.member_count);
  MUON_TRY(muon_balance(problem, policy, a->owners, a->costs));
  for (const muon_rank_cost *cost = a->costs; cost < a->costs + problem->args.member_count;
       cost++) {
    if (fmax(cost->work_seconds, cost->wire_seconds) >= limit_seconds) return MUON_OK;
  }
  return muon_simulate(problem, a->owners, a->costs, &(muon_own_rank){0}, &a->simulation);
}

/* Takes the policy's result if that is clearly faster, and keeps the caps. */
static muon_status challenge(const muon_problem *problem, muon_policy policy,
                             muon_assignment *best) {
  const double limit = best->simulation.seconds / WORTH_CHANGING;
  muon_assignment other;
  const muon_status status = solve(problem, policy, limit, &other);
  const bool wins = status == MUON_OK && other.simulation.seconds < limit &&
                    muon_costs_check_caps(problem, other.costs) == MUON_OK;
  muon_assignment_destroy(wins ? best : &other);
  if (wins) *best = other;
  return status;
}

/* The balancer sums each rank's load over the step. If links are full throughout, it also matters
 * that ranks have like matrices, which fall into like waves, and other policies give them those. */
muon_status muon_plan_assign(const muon_problem *problem, muon_policy policy,
                             const double *plain_seconds, muon_assignment *best) {
  *best = (muon_assignment){0};
  MUON_REQUIRE(muon_policy_name(policy), "%d is not a policy", (int)policy);
  MUON_TRY(solve(problem, policy, INFINITY, best));
  const muon_simulation *step = &best->simulation;
  if (policy != MUON_POLICY_BALANCED) return MUON_OK;
  if (step->links_set_pace && problem->first_owner == 0) {
    MUON_TRY(challenge(problem, (muon_policy)MUON_POLICY_EVEN_LINKS, best));
    if (step->waves <= FEW_WAVES)
      MUON_TRY(challenge(problem, (muon_policy)MUON_POLICY_FREE_LINKS, best));
  }
  if (step->seconds <= WORTH_CHANGING * step->bound_seconds) return MUON_OK;
  for (policy = MUON_POLICY_M2N; muon_policy_name(policy); policy++) {
    if (!plain_seconds || plain_seconds[policy] < step->seconds / WORTH_CHANGING)
      MUON_TRY(challenge(problem, policy, best));
  }
  return MUON_OK;
}

void muon_assignment_destroy(muon_assignment *assignment) {
  free(assignment->owners);
  free(assignment->costs);
  muon_simulation_destroy(&assignment->simulation);
  *assignment = (muon_assignment){0};
}
