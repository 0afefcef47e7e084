#include "cluster.h"
#include "plan/assign.h"

#include <math.h>

#define EXPERT 2048, 7168

static cluster c;
static muon_assignment plan;

static void finish(void) {
  muon_assignment_destroy(&plan);
  cluster_destroy(&c);
}

TestSuite(rounds, .fini = finish);

static double simulate(void) {
  cluster_build(&c);
  OK(muon_plan_assign(&c.problem, c.args.policy, NULL, &plan));
  return plan.simulation.seconds;
}

/* Gradients of 4 bytes an element come in, and updates of 2 go out. */
Test(rounds, one_matrix_is_gathered_computed_and_scattered_in_turn) {
  cluster_start(&c, 1, 1, 1);
  c.profile.latency_seconds = 0;
  c.profile.memory_bytes_per_second = 1e30;
  cluster_add(&c, 1, EXPERT, 0, 1, 0, 1);
  const double seconds = simulate(), wire = 6.0 * 2048 * 7168 / c.profile.network_bytes_per_second;
  cr_expect_float_eq(seconds, wire + plan.costs[1].work_seconds, 1e-3 * seconds);
  cr_expect_gt(plan.simulation.ranks[0].wait_seconds, plan.costs[1].work_seconds);
}

Test(rounds, local_matrices_hide_both_transfers_of_a_sharded_one) {
  cluster_start(&c, 4, 0, 1);
  cluster_add(&c, 160, EXPERT, 0, 4, 0, 4);
  cluster_add(&c, 4, 7168, 8192, 1, 4, 0, 4);
  const double seconds = simulate();
  for (int32_t rank = 0; rank < 4; rank++) {
    cr_expect_gt(plan.costs[rank].wire_seconds, seconds / 10);
    cr_expect_lt(plan.simulation.ranks[rank].wait_seconds, seconds / 100);
  }
  const muon_unit_timing *rounds = plan.simulation.timings;
  int32_t before = 0, after = 0;
  for (int32_t m = 0; m < 160; m++) {
    before += rounds[m].compute < rounds[160].compute;
    after += rounds[m].compute > rounds[160].compute;
  }
  cr_expect(before > 0 && after > 0);
}

Test(rounds, a_service_gets_several_waves_so_that_transfers_hide) {
  cluster_start(&c, 1, 1, 2);
  c.profile.node_bytes_per_second = 150e9;
  cluster_add(&c, 8, EXPERT, 0, 1, 0, 1);
  const double seconds = simulate();
  cr_expect_gt(plan.simulation.rounds, 1);
  cr_expect_lt(seconds, 0.9 * (plan.costs[1].work_seconds + plan.costs[1].wire_seconds));
}

/* The best of all splits of a stack of which each rank holds half. */
static double best_split_seconds(void) {
  const int64_t count = c.layout.matrix_count;
  double best = INFINITY;
  for (int64_t first = 0; first <= count; first++) {
    muon_cost_model model;
    muon_simulation simulation;
    OK(muon_cost_model_create(&c.problem, &model));
    for (int64_t m = 0; m < count; m++) {
      c.owners[m] = m >= first;
      muon_cost_model_charge_holders(&model, c.problem.matrix_classes[m], 1);
      OK(muon_cost_model_apply(&model, (muon_change){c.problem.matrix_classes[m], c.owners[m], 1}));
    }
    muon_cost_model_report(&model, c.costs);
    OK(muon_simulate(&c.problem, c.owners, c.costs, &(muon_own_rank){0}, &simulation));
    best = fmin(best, simulation.seconds);
    muon_simulation_destroy(&simulation);
    muon_cost_model_destroy(&model);
  }
  return best;
}

Test(rounds, a_rank_of_half_the_speed_gets_nearly_the_best_split) {
  for (int trial = 0; trial < 16; trial++) {
    const bool whole = trial & 1, held = trial & 2, small = trial & 4, gpu = trial & 8;
    finish();
    cluster_start(&c, 2, 0, 2);
    c.profile = muon_profile_default(gpu ? MUON_DEVICE_CUDA : MUON_DEVICE_CPU);
    c.members[1].speed = 0.5;
    cluster_add(&c, 48, small ? 256 : 1024, small ? 512 : 2048, whole ? 0 : 1, 2, 0, 2);
    if (held) cluster_hold_momentum(&c);
    const double seconds = simulate(), best = best_split_seconds();
    cr_expect_leq(seconds, 1.03 * best + 4 * c.profile.latency_seconds, "trial %d: %g s, not %g s",
                  trial, seconds, best);
  }
}

/* Every rank holds all experts, so these have only updates to send. The others are sharded. */
Test(rounds, updates_travel_while_a_large_matrix_is_computed) {
  enum { EXPERTS = 320, SHARDED = 5 };
  cluster_start(&c, 16, 0, 1);
  for (int32_t group = 0; group < 4; group++) {
    cluster_add(&c, EXPERTS / 4, EXPERT, 0, 1, 4 * group, 4);
    cluster_hold_momentum(&c);
  }
  cluster_add(&c, 1, 7168, 16384, 1, 16, 0, 16);
  cluster_add(&c, SHARDED - 1, 1536, 24576, 1, 16, 0, 16);
  simulate();
  const muon_unit_timing *rounds = plan.simulation.timings;
  const int32_t large = rounds[EXPERTS].compute;
  int32_t before = 0, after = 0;
  for (int32_t m = 0; m < EXPERTS; m++) {
    before += rounds[m].compute < large;
    after += rounds[m].compute > large;
  }
  cr_expect(before > 0 && after > 0, "%d before, %d after", before, after);
}

/* FSDP cuts through all matrices, and the large one's trip alone takes most of the step. */
Test(rounds, a_large_matrix_is_gathered_first_and_scattered_last) {
  enum { EXPERTS = 192 };
  cluster_start(&c, 24, 0, 1);
  cluster_add(&c, EXPERTS, EXPERT, 1, 24, 0, 24);
  cluster_hold_momentum(&c);
  cluster_add(&c, 1, 7168, 18432, 1, 24, 0, 24);
  cluster_hold_momentum(&c);
  const double seconds = simulate();
  cr_expect_leq(seconds, 1.05 * plan.simulation.bound_seconds);
  const muon_unit_timing *timings = plan.simulation.timings, large = timings[EXPERTS];
  int32_t hidden = 0;
  for (int32_t m = 0; m < EXPERTS; m++) {
    cr_assert_geq(timings[m].transfer[MUON_GATHER], large.transfer[MUON_GATHER]);
    cr_assert_leq(timings[m].transfer[MUON_SCATTER], large.transfer[MUON_SCATTER]);
    hidden += timings[m].transfer[MUON_SCATTER] < large.compute;
  }
  cr_expect_gt(hidden, EXPERTS / 4);
}
