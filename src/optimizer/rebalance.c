/* muon_optimizer_rebalance(): ranks share the times of their latest steps (step/stopwatch.h), all
 * find the same speeds in them (plan/speeds.h), and plan again with those if it is worth it. */
#include "optimizer/optimizer.h"

#include "plan/speeds.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_STEPS = 3 };

typedef struct rebalancing {
  muon_optimizer *optimizer;
  muon_bytes planned; /* a double per rank */
  muon_bytes samples;
  muon_rank_speed *speeds;
  int64_t moved;
} rebalancing;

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

static muon_status prepare(rebalancing *b) {
  const muon_world *world = muon_optimizer_world(b->optimizer);
  muon_engine *engine = b->optimizer->engine;
  double *own = NULL;
  MUON_NEW(b->speeds, world->link.size);
  MUON_TRY(muon_table_open(world, &b->planned, sizeof *own, (void **)&own));
  *own = muon_planned_speed(&b->optimizer->timeline, &(muon_resources){0});
  MUON_TRY(muon_queue_resume(&engine->queue));
  MUON_TRY(muon_queue_wait(&engine->queue));
  MUON_TRY(muon_stopwatch_read(&engine->stepper.rounds.stopwatch));
  return list_samples(b->optimizer, &b->samples);
}

static muon_status move_owners(rebalancing *b, void *stream) {
  muon_optimizer *optimizer = b->optimizer;
  muon_engine *old = optimizer->engine, *engine = NULL;
  MUON_TRY(muon_optimizer_rebuild(optimizer, MUON_CALL_REBALANCE, NULL, &engine));
  for (int64_t m = 0; m < old->plan.layout.matrix_count; m++)
    b->moved += old->plan.owners[m] != engine->plan.owners[m];
  return muon_optimizer_move(optimizer, engine, stream);
}

static muon_status rebalance(rebalancing *b, void *stream) {
  const muon_channel channel = b->optimizer->client.channel;
  const muon_call call = MUON_CALL_REBALANCE;
  MUON_TRY(muon_channel_agree(channel, call, prepare(b), &b->planned, muon_fold_or));
  MUON_TRY(muon_channel_agree(channel, call, MUON_OK, &b->samples, muon_fold_append));
  double *planned = (double *)b->planned.data;
  bool replan = false;
  muon_status status = muon_speeds_estimate((muon_speed_sample *)b->samples.data,
                                            b->samples.size / (int64_t)sizeof(muon_speed_sample),
                                            channel.world->link.size, planned, b->speeds, &replan);
  MUON_TRY(muon_channel_agree(channel, call, status, NULL, NULL));
  if (!replan) return MUON_OK;
  muon_timeline *timeline = &b->optimizer->timeline;
  const double before = timeline->measured_speed;
  timeline->measured_speed = planned[timeline->rank];
  status = move_owners(b, stream);
  if (status != MUON_OK) timeline->measured_speed = before;
  return status;
}

static muon_status run(muon_optimizer *optimizer, muon_rank_speed *speeds, int64_t *moved,
                       void *stream) {
  const muon_world *world = optimizer->client.channel.world;
  rebalancing b = {optimizer};
  const muon_status status = rebalance(&b, stream);
  if (status == MUON_OK && speeds && b.speeds)
    memcpy(speeds, b.speeds, (size_t)world->link.size * sizeof *speeds);
  if (status == MUON_OK && moved) *moved = b.moved;
  free(b.speeds);
  if (world->broken) return status;
  free(b.planned.data);
  free(b.samples.data);
  return status;
}

muon_status muon_rebalance_serve(muon_optimizer *optimizer) {
  return run(optimizer, NULL, NULL, NULL);
}

muon_status muon_optimizer_rebalance(muon_optimizer *optimizer, muon_rank_speed *speeds,
                                     int64_t *moved, void *stream) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  MUON_TRY(muon_world_ready(held, MUON_CALL_REBALANCE));
  MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_REBALANCE,
                              muon_state_sound(&optimizer->engine->state), NULL, NULL));
  return run(optimizer, speeds, moved, stream);
}
