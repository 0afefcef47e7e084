/* Turns a live layout into a problem (problem.h), and has the balancer (balance.h) solve it. */
#include "plan/assign.h"

muon_status muon_plan_assign(const muon_assign_args *args, muon_problem *problem, int32_t *owners,
                             muon_rank_cost *costs) {
  MUON_TRY(muon_problem_create(args, problem));
  const muon_device_kind device = problem->device;
  /* A profile's rates are a whole GPU's or one thread's. The checking device stands for either. */
  const bool for_gpu = args->profile->device == MUON_DEVICE_CUDA;
  MUON_REQUIRE(device == MUON_DEVICE_CHECKING || for_gpu == (device == MUON_DEVICE_CUDA),
               "the profile is for \"%s\", but the matrices' owners compute on %s",
               for_gpu ? "cuda" : "cpu", for_gpu ? "the CPU" : "GPUs");
  for (int64_t i = 0; i < args->layout->entry_count; i++)
    MUON_TRY(muon_problem_add(problem, &args->layout->entries[i]));
  MUON_TRY(muon_balance(problem, args->policy, owners, costs));
  return muon_costs_check_caps(problem, costs);
}
