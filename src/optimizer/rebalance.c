/* muon_optimizer_rebalance(): ranks share the times of their latest steps (step/stopwatch.h), all
 * find the same speeds in them (plan/speeds.h), and plan again with those if it is worth it. */
#include "optimizer/optimizer.h"

#include "plan/speeds.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_STEPS = 3 };

typedef struct timed_step {
  const muon_recipe_time *times;
  double cost; /* its time over the model's */
} timed_step;

static int by_cost(const void *left, const void *right) {
  return MUON_COMPARE(((const timed_step *)left)->cost, ((const timed_step *)right)->cost);
}

/* What the plan expected of this rank. A GPU counts as one thread. */
static double modelled_seconds(const muon_optimizer *optimizer, const muon_profile *profile,
                               int32_t recipe_index, const muon_recipe_time *time) {
  const muon_engine *engine = optimizer->engine;
  const muon_recipe *recipe = &engine->plan.layout.recipes[recipe_index];
  if (time->matrices == 0) return 0;
  return (time->matrices * muon_profile_seconds(profile, recipe, true) +
          time->batches * muon_profile_batch_seconds(profile, recipe)) /
         (muon_planned_speed(&optimizer->timeline, &engine->resources) *
          engine->queue.device->threads);
}

/* The fastest and the slowest quarter of the steps are left out, and with them the first step's
 * page faults and any passing disturbance. The spread of the rest is the noise. */
static muon_status list_samples(const muon_optimizer *optimizer, muon_bytes *samples) {
  const muon_engine *engine = optimizer->engine;
  const muon_stopwatch *watch = &engine->stepper.rounds.stopwatch;
  const int32_t recipes = (int32_t)watch->layout->recipe_count;
  const int64_t count = muon_min(watch->steps, MUON_TIMED_STEPS);
  if (count < LEAST_STEPS) return MUON_OK;
  const muon_profile profile = engine->settings.has_profile
                                   ? engine->settings.profile
                                   : muon_profile_default(watch->device->kind);
  timed_step steps[MUON_TIMED_STEPS];
  for (int64_t i = 0; i < count; i++) {
    const muon_recipe_time *times = watch->times + i * recipes;
    double seconds = 0, modelled = 0;
    for (int32_t r = 0; r < recipes; r++) {
      seconds += times[r].seconds;
      modelled += modelled_seconds(optimizer, &profile, r, &times[r]);
    }
    steps[i] = (timed_step){times, seconds / modelled};
  }
  qsort(steps, (size_t)count, sizeof *steps, by_cost);
  const timed_step *first = steps + (count + 1) / 4, *last = steps + count - 1 - (count + 1) / 4;
  const double kept = (double)(last - first + 1);
  const double noise = (1 - first->cost / last->cost) / sqrt(kept);
  for (int32_t r = 0; r < recipes; r++) {
    muon_speed_sample sample = {optimizer->timeline.rank, r, .noise = noise};
    for (const timed_step *step = first; step <= last; step++) {
      sample.seconds += step->times[r].seconds / kept;
      sample.modelled_seconds += modelled_seconds(optimizer, &profile, r, &step->times[r]) / kept;
    }
    if (sample.seconds > 0) MUON_TRY(muon_bytes_append(samples, &sample, sizeof sample));
  }
  return MUON_OK;
}

/* `planned` gets a double for each rank: the speed that it was planned with. */
static muon_status measure(const muon_optimizer *optimizer, muon_bytes *planned,
                           muon_bytes *samples) {
  muon_engine *engine = optimizer->engine;
  double *own = NULL;
  MUON_TRY(muon_table_open(muon_optimizer_world(optimizer), planned, sizeof *own, (void **)&own));
  *own = muon_planned_speed(&optimizer->timeline, &(muon_resources){0});
  MUON_TRY(muon_queue_resume(&engine->queue));
  MUON_TRY(muon_queue_wait(&engine->queue));
  MUON_TRY(muon_stopwatch_read(&engine->stepper.rounds.stopwatch));
  return list_samples(optimizer, samples);
}

/* A failure leaves the old speed, with the old plan. */
static muon_status replan_at(muon_optimizer *optimizer, double speed, void *stream,
                             int64_t *moved) {
  muon_engine *old = optimizer->engine, *engine = NULL;
  const double before = optimizer->timeline.measured_speed;
  optimizer->timeline.measured_speed = speed;
  muon_status status = muon_optimizer_rebuild(optimizer, MUON_CALL_REBALANCE, NULL, &engine);
  for (int64_t m = 0; status == MUON_OK && m < old->plan.layout.matrix_count; m++)
    *moved += old->plan.owners[m] != engine->plan.owners[m];
  if (status == MUON_OK) status = muon_optimizer_move(optimizer, engine, stream);
  if (status != MUON_OK) optimizer->timeline.measured_speed = before;
  return status;
}

static muon_status run(muon_optimizer *optimizer, muon_rank_speed *speeds, int64_t *moved,
                       void *stream) {
  const muon_channel channel = optimizer->client.channel;
  const muon_call call = MUON_CALL_REBALANCE;
  const int32_t ranks = channel.world->link.size;
  MUON_AUTOFREE muon_bytes table = {0};
  MUON_AUTOFREE muon_bytes samples = {0};
  MUON_AUTOFREE muon_rank_speed *found = muon_allocate(ranks, sizeof *found);
  muon_status status = found ? measure(optimizer, &table, &samples) : MUON_ERROR_MEMORY;
  MUON_TRY(muon_channel_agree(channel, call, status, &table, muon_fold_or));
  MUON_TRY(muon_channel_agree(channel, call, MUON_OK, &samples, muon_fold_append));
  double *planned = (double *)table.data;
  bool replan = false;
  int64_t count = 0;
  status = muon_speeds_estimate((muon_speed_sample *)samples.data,
                                samples.size / (int64_t)sizeof(muon_speed_sample), ranks, planned,
                                found, &replan);
  MUON_TRY(muon_channel_agree(channel, call, status, NULL, NULL));
  if (replan) MUON_TRY(replan_at(optimizer, planned[optimizer->timeline.rank], stream, &count));
  if (speeds && found) memcpy(speeds, found, (size_t)ranks * sizeof *speeds);
  if (moved) *moved = count;
  return MUON_OK;
}

muon_status muon_rebalance_serve(muon_optimizer *optimizer) {
  return run(optimizer, NULL, NULL, NULL);
}

muon_status muon_optimizer_rebalance(muon_optimizer *optimizer, muon_rank_speed *speeds,
                                     int64_t *moved, void *stream) {
  MUON_ENTER(optimizer, MUON_CALL_REBALANCE);
  MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_REBALANCE,
                              muon_state_sound(&optimizer->engine->state), NULL, NULL));
  return run(optimizer, speeds, moved, stream);
}
