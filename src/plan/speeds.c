/* See speeds.h. */
#include "plan/speeds.h"

#include <math.h>
#include <stdlib.h>

/* Below this share of the busiest rank's time, cold caches and short batches decide a rank's. */
#define LEAST_SHARE 0.25
/* Differences that are within the model's error, or that an interrupt can make, mean nothing. */
#define LEAST_NOISE 0.05
#define JITTER_SECONDS 1e-4
#define SLOW 0.75
/* Moving state costs several steps, so the arithmetic must get shorter by this factor. */
#define WORTH_REPLANNING 1.1

typedef struct rank_time {
  double seconds;
  double modelled_seconds;
  double expected_seconds; /* what its matrices take a typical rank, at this one's planned speed */
  double noise;
  double next_speed;
} rank_time;

static double cost_of(const muon_speed_sample *s) { return s->seconds / s->modelled_seconds; }

static int by_recipe_and_cost(const void *left, const void *right) {
  const muon_speed_sample *a = left, *b = right;
  if (a->recipe != b->recipe) return MUON_COMPARE(a->recipe, b->recipe);
  return cost_of(a) != cost_of(b) ? MUON_COMPARE(cost_of(a), cost_of(b))
                                  : MUON_COMPARE(a->rank, b->rank);
}

static int by_value(const void *left, const void *right) {
  return MUON_COMPARE(*(const double *)left, *(const double *)right);
}

/* Of two ranks, the faster is the typical one: hardware falls behind, and does not get ahead. */
static double typical_speed(double *speeds, int32_t count) {
  qsort(speeds, (size_t)count, sizeof *speeds, by_value);
  return speeds[count / 2];
}

static void sum_by_rank(muon_speed_sample *samples, int64_t count, int32_t ranks, rank_time *times,
                        double *scratch) {
  for (const muon_speed_sample *s = samples; s < samples + count; s++) {
    times[s->rank].seconds += s->seconds;
    times[s->rank].modelled_seconds += s->modelled_seconds;
    times[s->rank].noise = s->noise;
  }
  int32_t timed = 0;
  for (const rank_time *t = times; t < times + ranks; t++) {
    if (t->seconds > 0) scratch[timed++] = t->modelled_seconds / t->seconds;
  }
  const double usual_cost = 1 / typical_speed(scratch, timed);
  qsort(samples, (size_t)count, sizeof *samples, by_recipe_and_cost);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    while (end < count && samples[end].recipe == samples[first].recipe) end++;
    const double cost = end - first > 1 ? cost_of(&samples[(first + end - 1) / 2]) : usual_cost;
    for (const muon_speed_sample *s = samples + first; s < samples + end; s++)
      times[s->rank].expected_seconds += cost * s->modelled_seconds;
  }
}

/* A rank that should have little to do is still judged if that takes it long. */
static void judge(rank_time *times, int32_t ranks, const double *planned, muon_rank_speed *speeds,
                  double *scratch) {
  double least = 0;
  for (int32_t r = 0; r < ranks; r++) least = fmax(least, LEAST_SHARE * times[r].expected_seconds);
  int32_t busy = 0;
  for (int32_t r = 0; r < ranks; r++) {
    if (times[r].expected_seconds >= least)
      scratch[busy++] = planned[r] * times[r].expected_seconds / times[r].seconds;
  }
  const double typical = typical_speed(scratch, busy);
  for (int32_t r = 0; r < ranks; r++) {
    rank_time *t = &times[r];
    t->next_speed = planned[r];
    if (fmax(t->expected_seconds, t->seconds) < least) continue;
    const double speed = planned[r] * t->expected_seconds / t->seconds / typical;
    t->noise = fmax(LEAST_NOISE, t->noise + JITTER_SECONDS / t->seconds);
    speeds[r] = (muon_rank_speed){speed, true, speed * (1 + t->noise) < SLOW};
    if (fmax(speed / planned[r], planned[r] / speed) > 1 + t->noise) t->next_speed = speed;
  }
}

/* How much shorter the arithmetic would be if work followed the speeds. A rank that has fallen
 * behind gets the benefit of its noise. */
static double gain(const rank_time *times, int32_t ranks, const double *planned) {
  double work = 0, work_now = 0, longest = 0, longest_now = 0;
  for (int32_t r = 0; r < ranks; r++) {
    const rank_time *t = &times[r];
    const double change = t->next_speed / planned[r];
    work += t->expected_seconds * planned[r];
    work_now += t->expected_seconds * t->next_speed;
    longest = fmax(longest, t->expected_seconds);
    longest_now = fmax(longest_now, t->expected_seconds / change / (change < 1 ? 1 + t->noise : 1));
  }
  return longest_now / (longest * work / work_now);
}

muon_status muon_speeds_estimate(muon_speed_sample *samples, int64_t count, int32_t ranks,
                                 double *planned, muon_rank_speed *speeds, bool *replan) {
  *replan = false;
  for (int32_t r = 0; r < ranks; r++)
    speeds[r] = (muon_rank_speed){planned[r], false, planned[r] < SLOW};
  if (count == 0) return MUON_OK;
  rank_time *times = muon_allocate(ranks, sizeof *times);
  double *scratch = muon_allocate(ranks, sizeof *scratch);
  const bool allocated = times && scratch;
  if (allocated) {
    sum_by_rank(samples, count, ranks, times, scratch);
    judge(times, ranks, planned, speeds, scratch);
    *replan = gain(times, ranks, planned) > WORTH_REPLANNING;
    for (int32_t r = 0; *replan && r < ranks; r++) planned[r] = times[r].next_speed;
  }
  free(times);
  free(scratch);
  return allocated ? MUON_OK : MUON_ERROR_MEMORY;
}
