#include "cluster.h"

#include <math.h>
#include <string.h>

#define EXPERT 2048, 7168
#define EXPERT_STATE (4LL * 2048 * 7168)

static cluster c;

static void finish(void) { cluster_destroy(&c); }

TestSuite(balance, .fini = finish);

static void balance(void) {
  cluster_build(&c);
  cluster_balance(&c, MUON_POLICY_BALANCED);
}

Test(balance, whole_experts_stay_beside_sharded_matrices_of_uneven_cost) {
  for (muon_device_kind device = MUON_DEVICE_CPU; device <= MUON_DEVICE_CUDA; device++) {
    cluster_destroy(&c);
    cluster_start(&c, 4, 0, 4);
    c.profile = muon_profile_default(device);
    cluster_add(&c, 8, 16, 24, 0, 4, 0, 4);
    for (int64_t side = 8; side <= 40; side += 8) cluster_add(&c, 1, side, 32, 1, 2, 0, 4);
    balance();
    for (int32_t expert = 0; expert < 8; expert++) cr_expect_eq(c.owners[expert], expert / 2);
  }
}

Test(balance, an_idle_stage_takes_work_over_a_fast_link) {
  cluster_start(&c, 2, 0, 2);
  cluster_add(&c, 40, EXPERT, 0, 1, 0, 1);
  balance();
  cr_expect_geq(c.costs[1].matrices, 15);
  cr_expect_eq(cluster_sent_bytes(&c), c.costs[1].matrices * EXPERT_STATE / 4 * 6);
}

Test(balance, nothing_crosses_a_link_that_is_slower_than_the_work) {
  cluster_start(&c, 2, 0, 1);
  c.profile.network_bytes_per_second = 1e9;
  cluster_add(&c, 40, EXPERT, 0, 1, 0, 1);
  balance();
  cr_expect_eq(cluster_sent_bytes(&c), 0);
}

Test(balance, a_helper_on_the_same_node_is_preferred) {
  cluster_start(&c, 4, 0, 2);
  cluster_add(&c, 2, 7168, 18432, 0, 1, 2, 1);
  balance();
  cr_expect(c.costs[2].matrices == 1 && c.costs[3].matrices == 1);
}

Test(balance, work_follows_speed) {
  cluster_start(&c, 1, 2, 3);
  c.members[2].speed = 3;
  c.profile.node_bytes_per_second = 1e15;
  cluster_add(&c, 80, EXPERT, 0, 1, 0, 1);
  balance();
  cr_expect(c.costs[1].matrices == 20 && c.costs[2].matrices == 60);
}

Test(balance, a_cap_moves_even_whole_matrices) {
  cluster_start(&c, 2, 0, 1);
  c.members[0].state_cap_bytes = 3 * EXPERT_STATE;
  cluster_add(&c, 16, EXPERT, 0, 2, 0, 2);
  balance();
  cr_expect(c.costs[0].matrices == 3 && c.costs[1].matrices == 13);
}

Test(balance, state_follows_the_momentums_type_the_rule_and_the_delay) {
  cluster_start(&c, 1, 0, 1);
  c.args.delay = c.args.looks_ahead = true;
  cluster_add(&c, 1, EXPERT, 0, 1, 0, 1);
  cluster_add(&c, 1, EXPERT, 0, 1, 0, 1)->momentum_type = MUON_BF16;
  cluster_add(&c, 1, EXPERT, 0, 1, 0, 1)->normalize = true;
  balance();
  const int64_t vector = c.costs[0].state_bytes - EXPERT_STATE / 4 * (8 + 6 + 8);
  cr_expect(vector == 4LL * 2048 || vector == 4LL * 7168, "%ld bytes", vector);
}

Test(balance, caps_that_only_a_tight_packing_meets_are_met) {
  cluster_start(&c, 2, 0, 2);
  c.members[0].state_cap_bytes = c.members[1].state_cap_bytes = 4LL * 64 * 600;
  cluster_add(&c, 2, 64, 300, 1, 2, 0, 2);
  cluster_add(&c, 3, 64, 200, 1, 2, 0, 2);
  balance();
  cr_expect_eq(c.costs[0].state_bytes, c.members[0].state_cap_bytes);
}

Test(balance, caps_that_cannot_be_met_are_an_error_with_every_policy) {
  cluster_start(&c, 2, 0, 2);
  c.members[0].state_cap_bytes = c.members[1].state_cap_bytes = EXPERT_STATE;
  cluster_add(&c, 3, EXPERT, 1, 2, 0, 2);
  cluster_build(&c);
  for (c.args.policy = 0; muon_policy_name(c.args.policy); c.args.policy++) {
    cr_expect_eq(cluster_assign(&c, c.owners), MUON_ERROR_ARGUMENT);
    cr_expect(strstr(muon_last_error(), " cap"), "%s", muon_last_error());
  }
}

/* Longest first gives 3 + 2 + 2 against 3 + 2. */
Test(balance, refinement_beats_longest_first) {
  cluster_start(&c, 2, 0, 2);
  c.profile.node_bytes_per_second = 1e18;
  cluster_add(&c, 2, 1024, 3 << 20, 1, 2, 0, 2);
  cluster_add(&c, 3, 1024, 2 << 20, 1, 2, 0, 2);
  balance();
  cr_expect_lt(muon_costs_imbalance(&c.problem, c.costs), 1.001);
  cluster_balance(&c, MUON_POLICY_M2N);
  cr_expect_gt(muon_costs_imbalance(&c.problem, c.costs), 1.16);
}

Test(balance, small_matrices_of_one_shape_stay_in_one_batch) {
  cluster_start(&c, 4, 0, 4);
  for (int64_t cols = 192; cols < 196; cols++) cluster_add(&c, 32, 64, cols, 0, 1, 0, 4);
  balance();
  for (int32_t rank = 0; rank < 4; rank++) cr_expect_eq(c.costs[rank].batches, 1);
}

Test(balance, a_batch_of_gram_rational_pays_for_its_cholesky_factor_once) {
  cluster_start(&c, 1, 0, 1);
  cluster_add(&c, 3, EXPERT, 0, 1, 0, 1)->method.method = MUON_METHOD_GRAM_RATIONAL;
  c.args.workspace_bytes = INT64_MAX / 2; /* which one round never fills */
  balance();
  const double charged = c.costs[0].seconds, chain = 2048 * c.profile.cholesky_seconds_per_row;
  cluster_destroy(&c);
  c.profile.cholesky_seconds_per_row = 0;
  balance();
  cr_expect(chain > 0 && fabs(charged - c.costs[0].seconds - chain) < 1e-10);
}

Test(balance, mixed_mode_gives_the_service_only_what_must_move) {
  cluster_start(&c, 2, 1, 2);
  c.args.mixed = true;
  cluster_add(&c, 2, EXPERT, 0, 2, 0, 2);
  cluster_add(&c, 1, EXPERT, 1, 2, 0, 2);
  cluster_add(&c, 1, EXPERT, 0, 1, 0, 2);
  balance();
  cr_expect_arr_eq(c.owners, ((int32_t[]){0, 1, 2, 2}), 4 * sizeof(int32_t));
}

Test(balance, in_mixed_mode_the_service_takes_what_a_trainers_cap_leaves_over) {
  cluster_start(&c, 2, 1, 2);
  c.args.mixed = true;
  c.members[0].state_cap_bytes = 3 * EXPERT_STATE;
  cluster_add(&c, 16, EXPERT, 0, 2, 0, 2);
  balance();
  cr_expect(c.costs[0].matrices == 3 && c.costs[1].matrices == 8 && c.costs[2].matrices == 5);
}

/* Two nodes, each with two trainers and a service rank. The first has three times the experts. */
static void start_hosts(void) {
  cluster_start(&c, 4, 2, 2);
  c.profile = muon_profile_default(MUON_DEVICE_CPU);
  c.profile.network_bytes_per_second = 1e12;
  c.members[4].node = 0;
  c.members[5].node = 1;
  cluster_add(&c, 24, EXPERT, 0, 2, 0, 2);
  cluster_add(&c, 8, EXPERT, 1, 2, 2, 2);
}

Test(balance, a_service_on_the_trainers_hosts_owns_what_its_node_holds) {
  start_hosts();
  cluster_add(&c, 4, EXPERT, 1, 4, 0, 4); /* on both nodes, so it goes to the idler one */
  balance();
  for (int32_t m = 0; m < 36; m++) cr_expect_eq(c.owners[m], m < 24 ? 4 : 5, "matrix %d", m);
}

Test(balance, matrices_leave_their_node_for_a_cap_or_a_slow_service_rank) {
  start_hosts();
  c.members[4].state_cap_bytes = 20 * EXPERT_STATE;
  balance();
  cr_expect_eq(c.costs[4].matrices, 20);
  cluster_destroy(&c);
  start_hosts();
  c.members[4].speed = 0.5;
  balance();
  cr_expect_leq(c.costs[4].matrices, 11);
}

Test(balance, a_gpu_gathers_half_the_bytes_from_holders_of_the_momentum) {
  for (muon_device_kind device = MUON_DEVICE_CPU; device <= MUON_DEVICE_CUDA; device++) {
    cluster_destroy(&c);
    cluster_start(&c, 2, 0, 2);
    c.profile = muon_profile_default(device);
    cluster_add(&c, 2, EXPERT, 1, 2, 0, 2);
    cluster_hold_momentum(&c);
    balance();
    const int64_t gathered = device == MUON_DEVICE_CUDA ? 2 : 4, scattered = 2;
    cr_expect_eq(cluster_sent_bytes(&c), EXPERT_STATE / 4 * (gathered + scattered));
    cr_expect(c.costs[0].state_bytes == 0 && c.costs[0].held_momentum_bytes == EXPERT_STATE);
  }
}

/* Where a matrix is whole on its only holder, both placements run the same pass. */
Test(balance, held_momentum_costs_time_only_where_replicas_repeat_it) {
  double seconds[2][2];
  for (int replicated = 0; replicated < 2; replicated++) {
    for (int held = 0; held < 2; held++) {
      cluster_destroy(&c);
      cluster_start(&c, 4, 0, 4);
      c.profile.node_bytes_per_second = 1e18;
      cluster_add(&c, 4, EXPERT, 0, replicated ? 1 : 4, 0, 4);
      if (held) cluster_hold_momentum(&c);
      cluster_build(&c);
      seconds[replicated][held] = cluster_balance(&c, MUON_POLICY_BALANCED);
    }
  }
  const double byte = EXPERT_STATE / 4.0 / c.profile.memory_bytes_per_second;
  cr_expect_float_eq(seconds[0][1], seconds[0][0], 1e-12);
  cr_expect_float_eq(seconds[1][1] - seconds[1][0], (4 * 12 - 8) * byte, 1e-9);
}

/* Under mpirun --map-by node, the first and the last replica may share a node that others do not.
 */
Test(balance, averaging_crosses_the_network_if_any_replica_is_on_another_node) {
  double seconds[3];
  for (int32_t apart = 0; apart < 3; apart++) {
    cluster_destroy(&c);
    cluster_start(&c, 3, 0, 3);
    c.members[apart].node = 1;
    muon_parameter *embedding = cluster_add(&c, 1, EXPERT, 0, 1, 0, 3);
    *embedding = (muon_parameter){.name = "embedding",
                                  .dims = 3,
                                  .shape = {1, EXPERT},
                                  .cut = MUON_CUT_PASSIVE,
                                  .partial = true};
    cluster_build(&c);
    seconds[apart] = cluster_balance(&c, MUON_POLICY_BALANCED);
  }
  cr_expect_gt(seconds[0], EXPERT_STATE / c.profile.network_bytes_per_second);
  cr_expect(seconds[1] == seconds[0] && seconds[2] == seconds[0]);
}

Test(balance, a_profile_of_another_kind_of_device_is_refused) {
  cluster_start(&c, 2, 0, 2);
  cluster_add(&c, 4, EXPERT, 0, 2, 0, 2);
  cluster_build(&c);
  c.profile = muon_profile_default(MUON_DEVICE_CPU);
  cr_expect_eq(cluster_assign(&c, c.owners), MUON_ERROR_ARGUMENT);
  cr_expect(strstr(muon_last_error(), "profile is for \"cpu\""), "%s", muon_last_error());
}

/* A profile in which time is FLOPs alone. */
static double kimi_imbalance(muon_policy policy) {
  enum { RANKS = 1024 };
  static muon_member members[RANKS];
  static muon_rank_cost costs[RANKS];
  for (int32_t rank = 0; rank < RANKS; rank++) members[rank] = (muon_member){.speed = 1};
  const muon_profile flops = {MUON_DEVICE_CUDA, 1, 1, 1e30, 1, 1, .overlap = 0};
  muon_layout layout;
  const muon_assign_args args = {
      .layout = &layout, .members = members, .member_count = RANKS, .profile = &flops};
  const muon_parameter common = {.method = {.method = MUON_METHOD_GRAM_NS}};
  muon_model model;
  muon_problem problem;
  OK(muon_model_read(MUON_TEST_DATA "/models/kimi-k2.json", 0, &model));
  OK(muon_model_layout(&model, &common, MUON_DEVICE_CUDA, &layout));
  OK(muon_problem_create(&args, &problem));
  OK(muon_mesh_describe(NULL, &model, false, &problem));
  OK(muon_balance(&problem, policy, NULL, costs));
  const double imbalance = muon_costs_imbalance(&problem, costs);
  muon_problem_destroy(&problem);
  muon_layout_destroy(&layout);
  muon_model_destroy(&model);
  return imbalance;
}

Test(balance, kimi_k2_on_1024_ranks_is_within_two_percent_of_the_bound) {
  cr_expect_leq(kimi_imbalance(MUON_POLICY_BALANCED), 1.02);
  cr_expect_float_eq(kimi_imbalance(MUON_POLICY_M2N), 1.16, 0.02);
  cr_expect_float_eq(kimi_imbalance(MUON_POLICY_EQUAL_COUNTS), 1.89, 0.02);
  /* It depends on the order of the matrices, which decides whether two large ones meet. */
  cr_expect_geq(kimi_imbalance(MUON_POLICY_ROUND_ROBIN), 1.4);
}
