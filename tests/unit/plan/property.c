#include "cluster.h"
#include "plan/assign.h"
#include "plan/schedule.h"
#include "plan/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SEEDS 300

static cluster c;
static unsigned state;

static int32_t pick(int32_t least, int32_t most) {
  return least + rand_r(&state) % (most - least + 1);
}

static void add_random_parameter(int32_t trainers) {
  const int32_t first = pick(0, 1) ? 0 : pick(0, trainers - 1);
  const int32_t ranks = pick(0, 1) ? trainers - first : pick(1, trainers - first);
  const int64_t stack = pick(0, 1) ? 1 : pick(2, 24);
  const int64_t rows = 2LL << pick(2, 11), cols = 6LL * pick(1, 1500);
  const int32_t dim = pick(0, 2), shards = pick(0, 1) ? ranks : pick(1, ranks);
  muon_parameter *parameter = cluster_add(&c, stack, rows, cols, dim, shards, first, ranks);
  parameter->partial = pick(0, 1);
  if (!parameter->partial && pick(0, 1)) cluster_hold_momentum(&c);
  parameter->gradient_type = pick(0, 2);
  parameter->method.method = pick(0, MUON_METHOD_NEWTON_SCHULZ);
  parameter->split.blocks = pick(1, 2);
  parameter->split.axis = pick(0, 1);
  parameter->split.interleaved = pick(0, 1);
}

static void build_random_cluster(unsigned seed) {
  state = seed;
  const int32_t trainers = pick(1, 16), services = pick(0, 2) ? 0 : pick(1, 6);
  cluster_start(&c, trainers, services, pick(1, 8));
  c.profile = muon_profile_default(pick(MUON_DEVICE_CPU, MUON_DEVICE_CUDA));
  c.args.mixed = pick(0, 1);
  c.args.bf16_wire = pick(0, 1);
  const bool uneven = pick(0, 1), capped = pick(0, 2) == 0;
  for (int32_t rank = 0; rank < trainers + services; rank++) {
    if (uneven) c.members[rank].speed = pick(1, 8) / 4.0;
    /* The last rank has no cap, so a plan always exists. */
    if (capped && rank + 1 < trainers + services)
      c.members[rank].state_cap_bytes = 1LL << pick(20, 31);
  }
  for (int32_t count = pick(1, 12); count > 0; count--) add_random_parameter(trainers);
  cluster_build(&c);
}

Test(property, the_plan_keeps_the_caps_and_is_never_slower_than_a_plain_policy) {
  for (unsigned seed = 0; seed < SEEDS; seed++) {
    build_random_cluster(seed);
    const double balanced = cluster_balance(&c, MUON_POLICY_BALANCED);
    cr_assert_eq(muon_costs_check_caps(&c.problem, c.costs), MUON_OK, "seed %u", seed);
    for (muon_policy policy = MUON_POLICY_M2N; muon_policy_name(policy); policy++) {
      const double plain = cluster_balance(&c, policy);
      cr_assert(balanced <= plain || muon_costs_check_caps(&c.problem, c.costs) != MUON_OK,
                "seed %u: %g s against %s's %g s", seed, balanced, muon_policy_name(policy), plain);
    }
    cluster_destroy(&c);
  }
}

/* The class of some matrix that the rank owns, or -1. */
static int32_t pick_class(const muon_cost_model *model, int32_t rank) {
  int64_t count;
  const muon_owned_class *owned = muon_cost_model_owned(model, rank, &count);
  return count > 0 ? owned[pick(0, (int32_t)count - 1)].class_id : -1;
}

/* A search that believes in gains that are not there makes plans worse, and goes in circles. */
Test(property, a_swap_takes_the_time_at_which_it_was_priced) {
  for (unsigned seed = 0; seed < SEEDS; seed++) {
    build_random_cluster(seed);
    muon_cost_model model;
    OK(muon_cost_model_create(&c.problem, &model));
    OK(muon_search_start(&model, MUON_POLICY_BALANCED));
    for (int trial = 0; trial < 50; trial++) {
      const int32_t a = pick(0, c.args.member_count - 1), b = pick(0, c.args.member_count - 1);
      const int32_t given = pick_class(&model, a), taken = pick_class(&model, b);
      if (a == b || given < 0 || taken < 0 || given == taken) continue;
      const muon_change swap[] = {{given, a, -1}, {given, b, 1}, {taken, b, -1}, {taken, a, 1}};
      const double priced = muon_cost_model_seconds(&model, a, swap, 4);
      for (int i = 0; i < 4; i++) OK(muon_cost_model_apply(&model, swap[i]));
      const double taking = muon_cost_model_seconds(&model, a, NULL, 0);
      cr_assert(priced == taking || fabs(priced - taking) < 1e-9 * taking,
                "seed %u: %g s, not %g s", seed, taking, priced);
    }
    muon_cost_model_destroy(&model);
    cluster_destroy(&c);
  }
}

/* What the step's own schedule moves into a rank, and how many matrices it gives it. */
static void follow_route(int32_t rank, int64_t received[MUON_DISTANCES], int64_t *matrices) {
  const muon_route_args args = {&c.layout, c.members,        c.args.member_count,
                                rank,      c.args.bf16_wire, c.profile.device == MUON_DEVICE_CUDA};
  muon_route route = {0};
  OK(muon_route_matrices(&args, c.owners, &route));
  *matrices = route.unit_count;
  for (muon_side side = MUON_HOLDER; side <= MUON_OWNER; side++) {
    const muon_direction inward = side == MUON_OWNER ? MUON_GATHER : MUON_SCATTER;
    for (int64_t i = 0; i < route.segment_count[side]; i++) {
      const muon_segment *segment = &route.segments[side][i];
      if (segment->peer == rank || !muon_segment_moves(segment, inward)) continue;
      received[c.members[segment->peer].node != c.members[rank].node] +=
          muon_area_overlap(&segment->area, &segment->shard->box) *
          muon_dtype_bytes(muon_route_wire_type(&route, segment->parameter, inward));
    }
  }
  muon_route_destroy(&route);
}

Test(property, predicted_bytes_are_those_that_the_schedule_moves) {
  for (unsigned seed = SEEDS; seed < 2 * SEEDS; seed++) {
    build_random_cluster(seed);
    cluster_balance(&c, seed % 4);
    int64_t total = 0;
    for (int32_t rank = 0; rank < c.args.member_count; rank++) {
      int64_t received[MUON_DISTANCES] = {0}, matrices;
      follow_route(rank, received, &matrices);
      cr_assert_eq(matrices, c.costs[rank].matrices, "seed %u, rank %d", seed, rank);
      cr_assert_arr_eq(received, c.costs[rank].received_bytes, sizeof received, "seed %u", seed);
      cr_assert(rank >= c.problem.first_owner || c.args.mixed || matrices == 0, "seed %u", seed);
      total += received[MUON_INTRA_NODE] + received[MUON_INTER_NODE];
    }
    cr_assert_eq(cluster_sent_bytes(&c), total, "seed %u", seed);
    cluster_destroy(&c);
  }
}

Test(property, rounds_fit_the_workspace_and_no_plain_policy_is_simulated_to_be_faster) {
  for (unsigned seed = 0; seed < SEEDS / 2; seed++) {
    build_random_cluster(seed);
    muon_assign_args *args = &c.problem.args;
    args->workspace_bytes = pick(0, 1) ? 0 : 1LL << pick(20, 32);
    args->early = pick(0, 3) == 0;
    args->delay = pick(0, 3) == 0;
    args->gather_first = args->early || args->delay;
    muon_simulation balanced = {0};
    for (muon_policy policy = 0; muon_policy_name(policy); policy++) {
      muon_assignment plan;
      OK(muon_plan_assign(&c.problem, policy, NULL, &plan));
      if (policy == MUON_POLICY_BALANCED) balanced = plan.simulation;
      for (int32_t rank = 0; rank < c.args.member_count; rank++) {
        const muon_rank_memory *m = &plan.simulation.ranks[rank].memory;
        cr_assert_leq(2 * (m->peak.kept_bytes + m->slot_bytes[0] + m->slot_bytes[1]) +
                          m->peak.sum_bytes + m->peak.scratch_bytes,
                      m->cap_bytes, "seed %u, rank %d", seed, rank);
      }
      cr_assert(balanced.seconds <= 1.011 * fmax(plan.simulation.seconds, balanced.bound_seconds) ||
                    muon_costs_check_caps(&c.problem, plan.costs) != MUON_OK,
                "seed %u: %s", seed, muon_policy_name(policy));
      muon_assignment_destroy(&plan);
    }
    cluster_destroy(&c);
  }
}

Test(property, the_order_in_which_pieces_arrive_does_not_change_the_plan) {
  for (unsigned seed = 0; seed < SEEDS / 10; seed++) {
    build_random_cluster(seed);
    cluster_balance(&c, MUON_POLICY_BALANCED);
    cluster_destroy(&c);
    for (int32_t i = 0; i < c.holding_count; i++) {
      const int32_t other = pick(0, i);
      const muon_holding swapped = c.holdings[other];
      c.holdings[other] = c.holdings[i];
      c.holdings[i] = swapped;
    }
    cluster_build(&c);
    int32_t owners[MOST_MATRICES] = {0};
    const double seconds = c.costs[0].seconds;
    OK(cluster_assign(&c, owners));
    cr_assert_arr_eq(owners, c.owners, sizeof owners, "seed %u", seed);
    cr_assert_eq(seconds, c.costs[0].seconds, "seed %u", seed);
    cluster_destroy(&c);
  }
}
