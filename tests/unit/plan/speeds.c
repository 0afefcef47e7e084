#include "plan/speeds.h"

#include <criterion/criterion.h>
#include <math.h>

enum { MOST = 64 };

typedef struct outcome {
  double planned[MOST];
  muon_rank_speed speeds[MOST];
  bool replan;
} outcome;

/* Rank 1 was planned at `planned`, and the others at 1. */
static outcome estimate(muon_speed_sample *samples, int64_t count, int32_t ranks, double planned) {
  outcome o;
  for (int r = 0; r < MOST; r++) o.planned[r] = r == 1 ? planned : 1;
  cr_assert_eq(muon_speeds_estimate(samples, count, ranks, o.planned, o.speeds, &o.replan),
               MUON_OK);
  return o;
}

Test(speeds, a_rank_at_half_speed_is_named_and_planned_for) {
  muon_speed_sample samples[] = {{0, 0, 0.3, 0.1}, {1, 0, 0.6, 0.1}};
  const outcome o = estimate(samples, 2, 2, 1);
  cr_assert(o.replan && o.speeds[1].slow && !o.speeds[0].slow);
  cr_assert(o.planned[0] == 1 && fabs(o.planned[1] - 0.5) < 1e-9);
}

Test(speeds, it_stays_named_but_moves_nothing_more_until_it_recovers) {
  muon_speed_sample still[] = {{0, 0, 0.4, 0.1}, {1, 0, 0.41, 0.1}};
  outcome o = estimate(still, 2, 2, 0.5);
  cr_assert(!o.replan && o.speeds[1].slow && o.planned[1] == 0.5);
  muon_speed_sample recovered[] = {{0, 0, 0.4, 0.1}, {1, 0, 0.2, 0.1}};
  o = estimate(recovered, 2, 2, 0.5);
  cr_assert(o.replan && !o.speeds[1].slow && o.planned[0] == 1 && o.planned[1] == 1);
}

Test(speeds, equal_ranks_with_scattered_times_move_nothing) {
  muon_speed_sample samples[MOST];
  for (int r = 0; r < MOST; r++) samples[r] = (muon_speed_sample){r, 0, 1 + 0.12 * sin(r), 1, 0.02};
  const outcome o = estimate(samples, MOST, MOST, 1);
  cr_assert(!o.replan);
  for (int r = 0; r < MOST; r++) cr_assert(o.speeds[r].measured && !o.speeds[r].slow);
}

Test(speeds, a_shape_that_the_model_underrates_does_not_make_its_owner_slow) {
  muon_speed_sample samples[] = {
      {0, 0, 0.9, 0.9}, {0, 1, 0.3, 0.1}, {1, 0, 0.1, 0.1}, {1, 1, 2.7, 0.9}};
  const outcome o = estimate(samples, 4, 2, 1);
  cr_assert(!o.replan && fabs(o.speeds[1].speed - 1) < 1e-9);
}

Test(speeds, a_rank_that_owns_little_is_judged_only_if_it_holds_up_the_others) {
  muon_speed_sample cold[] = {{0, 0, 1, 1}, {1, 0, 0.03, 0.01}};
  outcome o = estimate(cold, 2, 3, 1);
  cr_assert(!o.replan && !o.speeds[1].measured && !o.speeds[1].slow && !o.speeds[2].measured);
  muon_speed_sample stuck[] = {{0, 0, 1, 1}, {1, 0, 2, 0.01}};
  o = estimate(stuck, 2, 3, 1);
  cr_assert(o.replan && o.speeds[1].slow && o.planned[2] == 1);
}

Test(speeds, a_difference_within_the_noise_means_nothing) {
  muon_speed_sample noisy[] = {{0, 0, 1, 1}, {1, 0, 1.4, 1, 0.3}};
  muon_speed_sample brief[] = {{0, 0, 2e-5, 1e-5}, {1, 0, 4e-5, 1e-5}};
  const outcome outcomes[] = {estimate(noisy, 2, 2, 1), estimate(brief, 2, 2, 1)};
  for (int i = 0; i < 2; i++)
    cr_assert(!outcomes[i].replan && !outcomes[i].speeds[1].slow, "%d", i);
}
