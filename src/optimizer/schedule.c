/* Chooses owners, rounds and slices. Every rank finds the same owners. Each then simulates the
 * step, but has a say only in the rounds of its own matrices, since only it knows its device. Last,
 * every rank asks for the slices that its buffers need. */
#include "optimizer/stages.h"
#include "plan/assign.h"

#include <stdlib.h>
#include <string.h>

muon_status muon_fold_maxima(muon_bytes *total, const muon_bytes *part) {
  int32_t *maxima = (int32_t *)total->data;
  const int32_t *values = (const int32_t *)part->data;
  for (int64_t i = 0; i < part->size / (int64_t)sizeof *values; i++) {
    if (values[i] > maxima[i]) maxima[i] = values[i];
  }
  return MUON_OK;
}

static muon_status build_routes(const muon_setup *setup) {
  muon_engine *engine = setup->engine;
  const muon_route_args args = {&engine->plan.layout,
                                setup->members,
                                engine->state.channel.world->link.size,
                                engine->state.channel.world->link.rank,
                                engine->settings.bf16_wire,
                                engine->settings.device == MUON_DEVICE_CUDA};
  /* Two rounds of sums, each up to twice this long, then fill a quarter of the cap at most. */
  const int64_t stated = engine->settings.workspace_bytes;
  const int64_t cap = stated > 0 ? stated : muon_default_cap(engine->settings.device, 0);
  const int64_t round_elements = muon_max(cap / 64, 1);
  MUON_TRY(muon_route_matrices(&args, engine->plan.owners, &engine->plan.matrices));
  return muon_route_passive(&args, round_elements, &engine->plan.passive);
}

static muon_status adopt_rounds(muon_setup *setup, const muon_simulation *simulation) {
  muon_plan *plan = setup->plan;
  const muon_rank_step *own = &simulation->ranks[plan->matrices.rank];
  MUON_REQUIRE(own->memory.needed_bytes <= plan->stated_cap_bytes || plan->stated_cap_bytes == 0,
               "the workspace cap of %ld bytes is too small for one matrix; this rank needs %ld",
               plan->stated_cap_bytes, own->memory.needed_bytes);
  plan->predicted_seconds = own->seconds;
  plan->round_memory = own->memory.peak;
  plan->fills_cap = own->memory.fills_cap;
  memcpy(setup->slot_bytes, own->memory.slot_bytes, sizeof setup->slot_bytes);
  for (int64_t u = 0; u < plan->matrices.unit_count; u++)
    plan->matrices.units[u].timing = simulation->timings[plan->matrices.units[u].matrix];
  return MUON_OK;
}

/* The assignment's own simulation is the same on all ranks, and so knows nothing of this one. */
static muon_status cut_rounds(muon_setup *setup, const muon_problem *problem,
                              muon_assignment *assignment) {
  muon_plan *plan = setup->plan;
  MUON_TRY(muon_costs_check_caps(problem, assignment->costs));
  plan->owners = assignment->owners;
  assignment->owners = NULL;
  MUON_TRY(build_routes(setup));
  const muon_own_rank own = {setup->engine->queue.device, &plan->matrices,
                             muon_passive_round_bytes(&plan->passive), plan->passive.has_traffic};
  muon_simulation_destroy(&assignment->simulation);
  MUON_TRY(muon_simulate(problem, plan->owners, assignment->costs, &own, &assignment->simulation));
  return adopt_rounds(setup, &assignment->simulation);
}

muon_status muon_setup_owners(muon_setup *setup, muon_device_kind device) {
  const muon_settings *settings = &setup->engine->settings;
  const muon_profile profile =
      settings->has_profile ? settings->profile : muon_profile_default(device);
  const muon_profile gpu_profile = muon_profile_default(MUON_DEVICE_CUDA);
  const bool beside_gpus = settings->device == MUON_DEVICE_CUDA && device == MUON_DEVICE_CPU;
  const muon_assign_args args = {.layout = &setup->plan->layout,
                                 .members = setup->members,
                                 .member_count = setup->world->link.size,
                                 .profile = &profile,
                                 .policy = settings->policy,
                                 .mixed = settings->mixed,
                                 .bf16_wire = settings->bf16_wire,
                                 .delay = settings->delay,
                                 .early = setup->plan->early,
                                 .gather_first = setup->plan->gather_first,
                                 .looks_ahead = settings->look_ahead > 0,
                                 .workspace_bytes = settings->workspace_bytes,
                                 .gpu_profile = beside_gpus ? &gpu_profile : NULL};
  muon_problem problem = {0};
  muon_assignment assignment = {0};
  muon_status status = muon_plan_problem(&args, &problem);
  if (status == MUON_OK) status = muon_plan_assign(&problem, args.policy, NULL, &assignment);
  if (status == MUON_OK) status = cut_rounds(setup, &problem, &assignment);
  muon_assignment_destroy(&assignment);
  muon_problem_destroy(&problem);
  return status;
}

/* The payload is each matrix's muon_unit_timing, and then whether any rank has traffic. */
muon_status muon_setup_rounds(muon_setup *setup) {
  const muon_route *route = &setup->plan->matrices;
  const int64_t count = route->layout->matrix_count;
  MUON_TRY(muon_bytes_resize(&setup->payload, (count + 1) * (int64_t)sizeof(muon_unit_timing)));
  muon_unit_timing *values = memset(setup->payload.data, 0, (size_t)setup->payload.size);
  for (int64_t u = 0; u < route->unit_count; u++)
    values[route->units[u].matrix] = route->units[u].timing;
  values[count].compute = route->has_traffic || setup->plan->passive.has_traffic;
  return MUON_OK;
}

static int64_t slice_table_bytes(const muon_route *route) {
  return 2 * (int64_t)route->rounds * (int64_t)sizeof *route->slices;
}

muon_status muon_setup_slice_count(muon_setup *setup) {
  muon_route *routes[] = {&setup->plan->matrices, &setup->plan->passive};
  const muon_unit_timing *agreed = (const muon_unit_timing *)setup->payload.data;
  setup->has_traffic = agreed[setup->plan->layout.matrix_count].compute;
  MUON_TRY(muon_route_order(routes[0], agreed));
  setup->payload.size = 0;
  for (int r = 0; r < 2; r++) {
    muon_route_slice(routes[r], setup->slot_bytes);
    MUON_TRY(muon_bytes_append(&setup->payload, routes[r]->slices, slice_table_bytes(routes[r])));
  }
  return MUON_OK;
}

void muon_setup_slices(muon_setup *setup) {
  muon_route *routes[] = {&setup->plan->matrices, &setup->plan->passive};
  const char *agreed = setup->payload.data;
  for (int r = 0; r < 2; r++) {
    memcpy(routes[r]->slices, agreed, (size_t)slice_table_bytes(routes[r]));
    agreed += slice_table_bytes(routes[r]);
  }
}
