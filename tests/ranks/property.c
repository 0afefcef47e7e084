/* Any way of cutting, replicating and serving a random model gives the result of one rank that
 * holds it whole: the same bits, except on a GPU, where only the replicas must match exactly. Every
 * trainer draws the same model from the seed, and runs the one-rank reference for itself. */
#include "ranks/rig.h"

#include "device/element.h"
#include "optimizer/optimizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MOST_PARAMETERS = 6, MOST_SHARDS = 8, STEPS = 5 };

typedef struct shard {
  muon_box box;
  int32_t first_holder; /* the holders follow it, around the ring of trainers */
  int32_t holders;
  int32_t piece; /* on this rank, or -1 */
} shard;

typedef struct drawn {
  muon_parameter parameter;
  char name[16];
  int64_t sizes[3];
  shard shards[MOST_SHARDS];
  int32_t shard_count;
  bool held; /* its momentum is on its holders */
  bool moments_held;
} drawn;

typedef struct trial {
  const test_rig *rig;
  uint64_t random;
  drawn parameters[MOST_PARAMETERS];
  int32_t count;
  model *sharded;
  model *whole;
} trial;

static int64_t draw(trial *t, int64_t bound) { return random_below(&t->random, bound); }

static void draw_split(trial *t, drawn *d) {
  muon_parameter *p = &d->parameter;
  muon_split *split = &p->split;
  *split = (muon_split){.blocks = 2 + (int32_t)draw(t, 2), .interleaved = draw(t, 2)};
  split->axis = p->cut == MUON_CUT_FLATTEN ? 0 : (int32_t)draw(t, 2);
  int64_t length = split->blocks * (1 + draw(t, 9));
  if (draw(t, 2)) {
    split->sizes = d->sizes;
    length = 0;
    for (int32_t b = 0; b < split->blocks; b++) length += d->sizes[b] = 1 + draw(t, 4);
    length *= split->interleaved ? 1 + draw(t, 4) : 1;
  }
  p->shape[p->cut == MUON_CUT_FLATTEN ? 0 : p->dims - 2 + split->axis] = length;
}

static void draw_parameter(trial *t, drawn *d) {
  muon_parameter *p = &d->parameter;
  *p = (muon_parameter){.name = d->name, .cut = (muon_cut)draw(t, 4)};
  p->weight_type = (muon_dtype)draw(t, 3);
  p->gradient_type = (muon_dtype)draw(t, 3);
  p->transposed = draw(t, 2);
  p->partial = draw(t, 2);
  p->scale = (muon_scale)draw(t, 4);
  p->momentum_type = draw(t, 3) ? MUON_F32 : MUON_BF16;
  p->normalize = draw(t, 2) ? MUON_NORMALIZE_NONE : (muon_normalize)(1 + draw(t, 2));
  p->cautious = draw(t, 4) == 0;
  const muon_config *config = &t->sharded->config;
  p->hyperball = !p->cautious && !(config->delay && config->look_ahead > 0) && draw(t, 4) == 0;
  p->method.method = (muon_method)draw(t, 5);
  if (p->method.method == MUON_METHOD_GRAM_RATIONAL && draw(t, 3) == 0) p->method.floor = 3.3e-4;
  p->dims =
      (p->cut == MUON_CUT_PASSIVE ? 1 : 2) + (int32_t)draw(t, p->cut == MUON_CUT_DEFAULT ? 2 : 4);
  const int64_t longest = p->dims <= 2 && draw(t, 6) == 0 ? 180 : 20;
  for (int32_t i = 0; i < p->dims; i++) p->shape[i] = 1 + draw(t, i < p->dims - 2 ? 3 : longest);
  if (p->cut != MUON_CUT_PASSIVE && draw(t, 2)) draw_split(t, d);
}

/* Cuts anywhere, so shards are uneven and some are empty. */
static void draw_shards(trial *t, drawn *d) {
  const muon_parameter *p = &d->parameter;
  d->shards[0].box = muon_box_whole(p->dims, p->shape);
  d->shard_count = 1;
  const bool first_only = draw(t, 3) == 0;
  for (int64_t cuts = draw(t, 3) ? draw(t, MOST_SHARDS) : 0; cuts > 0; cuts--) {
    muon_box *left = &d->shards[draw(t, d->shard_count)].box;
    muon_box *right = &d->shards[d->shard_count++].box;
    const int64_t axis = first_only ? 0 : draw(t, p->dims);
    *right = *left;
    left->extent[axis] = draw(t, left->extent[axis] + 1);
    right->offset[axis] += left->extent[axis];
    right->extent[axis] -= left->extent[axis];
  }
  const int32_t trainers = t->rig->trainers;
  const bool replicated = draw(t, 3);
  for (shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    s->first_holder = (int32_t)draw(t, trainers);
    s->holders = replicated ? 1 + (int32_t)draw(t, trainers) : 1;
  }
}

static bool holds(const trial *t, const shard *s, int32_t rank) {
  return (rank - s->first_holder + t->rig->trainers) % t->rig->trainers < s->holders;
}

static bool is_averaged(const drawn *d) {
  bool replicated = false;
  for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    replicated |= s->holders > 1 && muon_box_elements(d->parameter.dims, &s->box) > 0;
  }
  return replicated && d->parameter.partial;
}

static bool may_be_held(const drawn *d) {
  return d->parameter.cut != MUON_CUT_PASSIVE && !is_averaged(d);
}

/* Where its state lives. */
static void draw_placement(trial *t, drawn *d) {
  const muon_parameter *p = &d->parameter;
  d->held = may_be_held(d) && draw(t, 2);
  d->moments_held = d->held && p->normalize && !t->sharded->config.delay && draw(t, 4);
  for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    for (int32_t i = p->dims > 2 && p->cut != MUON_CUT_FLATTEN; i < p->dims; i++)
      d->moments_held &=
          s->box.extent[i] == p->shape[i] || muon_box_elements(p->dims, &s->box) == 0;
  }
}

static void register_parameter(trial *t, drawn *d) {
  const muon_parameter *p = &d->parameter;
  const int32_t group = (int32_t)draw(t, 2);
  draw_placement(t, d);
  t->sharded->holders = true;
  float *weight = random_values(random_next(&t->random), parameter_elements(p), p->weight_type);
  for (shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    const uint64_t arrangement =
        (uint64_t)draw(t, 3) * (random_next(&t->random) + (uint64_t)t->rig->rank);
    s->piece = holds(t, s, t->rig->rank) ? model_add(t->sharded, *p, s->box, arrangement) : -1;
    if (s->piece < 0) continue;
    t->sharded->pieces[s->piece].group = group;
    buffer_write(t->rig, &t->sharded->weights[s->piece], p->shape, weight);
  }
  muon_parameter averaged = *p;
  if (p->cut != MUON_CUT_PASSIVE) averaged.gradient_type = MUON_F32;
  const int32_t piece = model_add_chunk(t->whole, averaged, -1);
  t->whole->pieces[piece].group = group;
  buffer_write(t->rig, &t->whole->weights[piece], p->shape, weight);
  free(weight);
}

/* Half the time under nearly the smallest cap that is accepted, for many rounds and slices. */
static void start_sharded(trial *t, muon_status (*start)(model *m)) {
  for (const drawn *d = t->parameters; d < t->parameters + t->count; d++) {
    for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
      if (s->piece < 0) continue;
      t->sharded->pieces[s->piece].momentum =
          d->held ? t->sharded->momenta[s->piece].tensor : (muon_tensor){0};
      t->sharded->pieces[s->piece].second_moment =
          d->moments_held ? t->sharded->second_moments[s->piece].tensor.data : NULL;
    }
  }
  muon_config *config = &t->sharded->config;
  /* With the delay, `early` sends the updates ahead too. */
  config->early = draw(t, 3) < 1 + config->delay;
  config->mixed = draw(t, 2) && !t->rig->cpu_service;
  config->policy = (muon_policy)draw(t, 4);
  config->workspace_bytes = draw(t, 2) ? 1 << 14 : 0;
  while (start(t->sharded) != MUON_OK) {
    EXPECT(strstr(muon_last_error(), "too small"), "%s", muon_last_error());
    config->workspace_bytes *= 2;
  }
  EXPECT(config->workspace_bytes == 0 ||
             muon_stats_get(t->sharded->optimizer).workspace_bytes <= config->workspace_bytes,
         "the workspace is over its cap");
}

static bool lies_in(const muon_parameter *p, const muon_box *box, int64_t index) {
  for (int32_t d = p->dims - 1; d >= 0; index /= p->shape[d--]) {
    const int64_t at = index % p->shape[d] - box->offset[d];
    if (at < 0 || at >= box->extent[d]) return false;
  }
  return true;
}

/* Gives the holders their gradients, and writes the fp32 average, taken in rank order. */
static void draw_shard_gradients(trial *t, const drawn *d, const shard *s, float *average) {
  const muon_parameter *p = &d->parameter;
  const int64_t elements = parameter_elements(p);
  const bool averaged = is_averaged(d);
  const uint64_t seed = random_next(&t->random);
  /* One holder may lack its gradient, as long as the parameter's first element has one. */
  const bool may_idle = p->partial && (s->holders > 1 || !lies_in(p, &s->box, 0));
  const int64_t idle = may_idle ? draw(t, 2 * (int64_t)t->rig->trainers) : -1;
  bool first = true;
  for (int32_t rank = 0; rank < t->rig->trainers; rank++) {
    if (!holds(t, s, rank) || (!averaged && !first && rank != t->rig->rank)) continue;
    float *values =
        random_values(seed + (averaged ? (uint64_t)rank : 0), elements, p->gradient_type);
    if (rank == t->rig->rank)
      model_set_gradient(t->sharded, s->piece, rank == idle ? NULL : values);
    for (int64_t i = 0; i < elements && rank != idle; i++) {
      if (!lies_in(p, &s->box, i)) continue;
      average[i] = averaged ? average[i] + 1.0F / (float)s->holders * values[i] : values[i];
    }
    first = false;
    free(values);
  }
}

static void draw_gradients(trial *t, int32_t index) {
  const drawn *d = &t->parameters[index];
  float *average =
      draw(t, 6) ? rig_allocate(parameter_elements(&d->parameter), sizeof *average) : NULL;
  for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    if (s->piece >= 0) model_set_gradient(t->sharded, s->piece, NULL);
    if (average) draw_shard_gradients(t, d, s, average);
  }
  model_set_gradient(t->whole, index, average);
  free(average);
}

static void hand_over_most(trial *t) {
  model *m = t->sharded;
  uint64_t own = random_next(&t->random) + (uint64_t)t->rig->rank;
  for (int32_t i = m->count - 1; m->config.early && i >= 0; i--) {
    const muon_gradient *g = &m->gradients[i];
    if (g->absent || !g->tensor.data || random_below(&own, 8) == 0) continue;
    OK(muon_gradient_ready(m->optimizer, i, &g->tensor, NULL));
  }
}

/* One trainer calls a step off, whatever has travelled by then. The reference never hears of it. */
static void skip_step(trial *t) {
  model *m = t->sharded;
  for (int32_t i = 0; i < t->count; i++) draw_gradients(t, i);
  hand_over_most(t);
  muon_step_args args = model_args(m);
  args.skip = draw(t, t->rig->trainers) == t->rig->rank;
  OK(muon_step(m->optimizer, &args, &m->verdict));
  EXPECT(m->verdict.skipped, "the step was taken");
}

static void step_both(trial *t) {
  model *m = t->sharded;
  for (int g = 0; g < 2; g++) {
    muon_group *group = &m->groups[g];
    *group = (muon_group){.lr = 0.01 * (double)(1 + draw(t, 5)), .weight_decay = 0.1, .eps = 1e-7};
    group->momentum = 0.3 * (double)draw(t, 4);
    group->nesterov = draw(t, 2);
    t->whole->groups[g] = *group;
  }
  m->loss_scale = t->whole->loss_scale = draw(t, 2) ? 0 : 8;
  for (int32_t i = 0; i < t->count; i++) draw_gradients(t, i);
  hand_over_most(t);
  OK(model_step(m));
  /* The gradients are the caller's again, however slow the transport. */
  for (int32_t i = 0; i < m->count; i++) {
    if (m->pieces[i].parameter.cut != MUON_CUT_PASSIVE) model_set_gradient(m, i, NULL);
  }
  OK(model_step(t->whole));
  const double norm = t->whole->verdict.grad_norm;
  /* The reference's passive averages are rounded to their type, and the owners' are not. */
  EXPECT(fabs(m->verdict.grad_norm - norm) <= 4e-3 * norm ||
             (m->config.max_grad_norm == 0 && isnan(m->verdict.grad_norm)),
         "the norm is %.9g, not %.9g", m->verdict.grad_norm, norm);
}

static double tolerance(const trial *t) {
  return t->rig->config.device == MUON_DEVICE_CUDA ? 0.03 : 0;
}

static void expect_equal_replicas(const trial *t, const drawn *d, const shard *s) {
  const int64_t elements = parameter_elements(&d->parameter);
  float *values = rig_allocate(elements, sizeof *values);
  uint64_t *all = rig_allocate(t->rig->trainers, sizeof *all);
  if (s->piece >= 0)
    buffer_read(t->rig, &t->sharded->weights[s->piece], d->parameter.shape, values);
  const uint64_t hash = XXH3_64bits(values, (size_t)elements * sizeof *values);
  OK(muon_world_allgather(t->rig->world, &hash, sizeof hash, all));
  EXPECT(s->piece < 0 || hash == all[s->first_holder], "replicas of '%s' differ", d->name);
  free(values);
  free(all);
}

static void compare(const trial *t, int32_t index, bool last) {
  const drawn *d = &t->parameters[index];
  const bool averaged = d->parameter.cut == MUON_CUT_PASSIVE && t->whole->active[index];
  float *expected = rig_allocate(parameter_elements(&d->parameter), sizeof *expected);
  const model *whole = t->whole;
  buffer_read(t->rig, averaged ? &whole->gradient_buffers[index] : &whole->weights[index],
              d->parameter.shape, expected);
  for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    if (last) expect_equal_replicas(t, d, s);
    if (s->piece < 0) continue;
    EXPECT(t->sharded->active[s->piece] == whole->active[index], "'%s' is wrongly active", d->name);
    if (averaged) {
      EXPECT_GRADIENT(t->sharded, s->piece, expected, 0);
    } else {
      EXPECT_WEIGHT(t->sharded, s->piece, expected, tolerance(t));
    }
  }
  if (d->held)
    model_read_state(t->whole, d->name, MUON_FIELD_MOMENTUM, d->parameter.dims, d->parameter.shape,
                     expected);
  for (const shard *s = d->shards; d->held && s < d->shards + d->shard_count; s++) {
    if (s->piece >= 0)
      model_expect(t->sharded, s->piece, &t->sharded->momenta[s->piece], expected, 0, __FILE__,
                   __LINE__);
  }
  free(expected);
}

static void expect_near(const trial *t, const muon_metrics *m, double value, double expected) {
  EXPECT(fabs(value - expected) <= (1e-9 + tolerance(t)) * expected,
         "matrix %d of '%s' has %.12g, not %.12g", m->stack_index, m->name, value, expected);
}

/* The first call starts the recording, and compares only the momenta. */
static void compare_metrics(const trial *t, bool recorded) {
  const muon_metrics *sharded = NULL, *whole = NULL;
  int64_t counts[2];
  OK(muon_metrics_gather(t->sharded->optimizer, 1, NULL, &sharded, &counts[0]));
  OK(muon_metrics_gather(t->whole->optimizer, 1, NULL, &whole, &counts[1]));
  EXPECT(counts[0] == counts[1], "there are metrics of %ld matrices", counts[0]);
  for (int64_t i = 0; i < counts[0]; i++) {
    expect_near(t, &sharded[i], sharded[i].momentum_norm, whole[i].momentum_norm);
    if (!recorded) continue;
    expect_near(t, &sharded[i], sharded[i].gradient_norm, whole[i].gradient_norm);
    expect_near(t, &sharded[i], sharded[i].update_rms, whole[i].update_rms);
  }
}

static void carry_box(const trial *t, muon_optimizer *from, muon_state_box box, int32_t dims,
                      const int64_t *shape, bool mine) {
  buffer b = buffer_create(t->rig, MUON_F32, dims, box.box, t->random);
  buffer_write(t->rig, &b, shape, NULL);
  box.tensor = b.tensor;
  OK(muon_state_read(from, &box, mine, NULL));
  OK(muon_state_write(t->sharded->optimizer, &box, mine, NULL));
  buffer_destroy(t->rig, &b);
}

static void carry_state(trial *t, muon_optimizer *from, const drawn *d) {
  const muon_parameter *p = &d->parameter;
  muon_block_info info = {0};
  for (int32_t block = 0; block < muon_parameter_blocks(p); block++) {
    OK(muon_block_describe(from, p->name, block, &info));
    const int64_t shape[] = {info.matrices, muon_min(info.rows, info.cols),
                             muon_min(info.rows, info.cols)};
    for (int32_t dims = 2; dims <= 3 && info.method == MUON_METHOD_STREAMING_POWER; dims++) {
      const muon_state_box box = {.name = p->name,
                                  .field =
                                      dims == 3 ? MUON_FIELD_BASIS : MUON_FIELD_SINGULAR_VALUES,
                                  .block = block,
                                  .box = muon_box_whole(dims, shape)};
      carry_box(t, from, box, dims, shape, draw(t, t->rig->trainers) == t->rig->rank);
    }
  }
  muon_field_info lines;
  OK(muon_field_describe(from, p->name, MUON_FIELD_SECOND_MOMENT, 0, &lines));
  if (lines.placement == MUON_PLACEMENT_OWNERS) {
    const muon_state_box box = {p->name, MUON_FIELD_SECOND_MOMENT,
                                .box = muon_box_whole(2, lines.shape)};
    carry_box(t, from, box, 2, lines.shape, t->rig->rank == 0);
  }
  double rate = 0;
  OK(muon_delayed_rate_get(from, p->name, &rate));
  OK(muon_delayed_rates_set(t->sharded->optimizer, &p->name, &rate, rate > 0 && t->rig->rank == 0));
  for (const shard *s = d->shards; s < d->shards + d->shard_count; s++) {
    muon_state_box box = {.name = p->name, .box = s->box};
    if (!d->held) carry_box(t, from, box, p->dims, p->shape, s->piece >= 0);
    box.field = MUON_FIELD_DELAYED_UPDATE;
    if (info.delayed) carry_box(t, from, box, p->dims, p->shape, s->first_holder == t->rig->rank);
    box.field = MUON_FIELD_LOOK_AHEAD;
    if (rate > 0) carry_box(t, from, box, p->dims, p->shape, s->first_holder == t->rig->rank);
  }
}

/* Goes on with a new optimizer, which has other owners and rounds, from the state of the old. */
static void change_optimizer(trial *t) {
  muon_optimizer *old = t->sharded->optimizer;
  start_sharded(t, model_start);
  const muon_progress progress = muon_progress_get(old);
  OK(muon_progress_set(t->sharded->optimizer, &progress));
  for (const drawn *d = t->parameters; d < t->parameters + t->count; d++) {
    if (d->parameter.cut != MUON_CUT_PASSIVE) carry_state(t, old, d);
  }
  OK(muon_optimizer_destroy(old));
}

/* Likewise through a checkpoint, which lets each momentum change its placement. */
static void save_and_load(trial *t) {
  model *m = t->sharded;
  const folder saves = folder_create(t->rig);
  OK(muon_checkpoint_save(m->optimizer, &(muon_save_args){.directory = saves.path}));
  OK(muon_optimizer_destroy(m->optimizer));
  for (drawn *d = t->parameters; d < t->parameters + t->count; d++) draw_placement(t, d);
  for (int32_t i = 0; i < m->count; i++) {
    buffer_write(t->rig, &m->momenta[i], m->pieces[i].parameter.shape, NULL);
    buffer_write(t->rig, &m->second_moments[i], m->second_moments[i].box.extent, NULL);
  }
  start_sharded(t, model_start);
  OK(muon_checkpoint_load(m->optimizer, &(muon_load_args){.path = saves.path}));
  folder_destroy(t->rig, &saves);
}

static muon_status replan(model *m) {
  const muon_config config = model_config(m);
  return muon_optimizer_replan(m->optimizer, &config, m->pieces, m->count, NULL);
}

/* As a rebalancing does it. */
static muon_status replan_same_pieces(model *m) {
  const muon_config config = model_config(m);
  return muon_optimizer_replan(m->optimizer, &config, NULL, MUON_SAME_PIECES, NULL);
}

/* Likewise within one optimizer. */
static void plan_again(trial *t) {
  if (draw(t, 3) == 0) {
    start_sharded(t, replan_same_pieces);
    return;
  }
  for (drawn *d = t->parameters; d < t->parameters + t->count; d++) draw_placement(t, d);
  start_sharded(t, replan);
}

/* Collective. Whether some matrix is gathered in one wave and scattered in the next. */
static bool straddles(const trial *t) {
  const muon_route *route = &t->sharded->optimizer->engine->plan.matrices;
  bool own = false, any = false, *all = rig_allocate(t->rig->trainers, sizeof *all);
  for (int side = 0; side < 2; side++) {
    for (int64_t i = 0; i < route->segment_count[side]; i++) {
      const int32_t *rounds = route->segments[side][i].timing.transfer;
      own |= rounds[MUON_GATHER] != rounds[MUON_SCATTER];
    }
  }
  OK(muon_world_allgather(t->rig->world, &own, sizeof own, all));
  for (int32_t rank = 0; rank < t->rig->trainers; rank++) any |= all[rank];
  free(all);
  return any;
}

/* With a `profile`, takes steps only if some matrix straddles. Returns whether it took them. */
static bool run_trial(const test_rig *rig, muon_world *alone, int32_t number, const char *profile) {
  const uint64_t seed =
      1000000 * (uint64_t)(100 * rig->trainers + rig->services) + (uint64_t)number;
  snprintf(rig_context, sizeof rig_context, "seed %lu, rank %d", seed, rig->rank);
  trial t = {.rig = rig, .random = seed, .sharded = model_create(rig), .whole = model_create(rig)};
  muon_config *config = &t.sharded->config;
  config->seed = seed;
  config->delay = draw(&t, 3) == 0;
  config->look_ahead = draw(&t, 3) ? 1.5 : 0;
  config->delay_after = draw(&t, 3);
  config->max_grad_norm = draw(&t, 2) ? 0 : 1e9;
  t.whole->config = *config;
  t.whole->world = alone;
  config->profile_path = profile;
  t.count = 1 + (int32_t)draw(&t, MOST_PARAMETERS);
  for (int32_t i = 0; i < t.count; i++) {
    drawn *d = &t.parameters[i];
    snprintf(d->name, sizeof d->name, "p%d.%d", (int)draw(&t, 10), i);
    draw_parameter(&t, d);
    draw_shards(&t, d);
    register_parameter(&t, d);
  }
  start_sharded(&t, model_start);
  const bool runs = !profile || straddles(&t);
  OK(model_start(t.whole));
  for (int step = 0; runs && step < STEPS; step++) {
    if (step == 2 && draw(&t, 2)) change_optimizer(&t);
    if (step == 1 && draw(&t, 2)) save_and_load(&t);
    if (step > 0 && draw(&t, 3) == 0) plan_again(&t);
    if (draw(&t, 5) == 0) skip_step(&t);
    step_both(&t);
    for (int32_t i = 0; i < t.count; i++) compare(&t, i, step == STEPS - 1);
    if (step >= STEPS - 2 && seed % 2) compare_metrics(&t, step == STEPS - 1);
  }
  model_destroy(t.sharded);
  model_destroy(t.whole);
  return runs;
}

static void any_layout_gives_the_result_of_one_rank(const test_rig *rig) {
  muon_world *alone = NULL;
  OK(muon_world_create_linked(NULL, NULL, &alone));
  for (int32_t i = 0; i < rig->trials; i++) run_trial(rig, alone, i, NULL);
  OK(muon_world_destroy(alone));
}

/* A GPU's costs, which the checking device accepts too, slowed down for matrices this small. */
static void write_profile(const char *path) {
  FILE *file = fopen(path, "w");
  EXPECT(file, "cannot write %s", path);
  fputs("{\"device\": \"cuda\", \"half_flops_per_second\": 1e8, \"full_flops_per_second\": 1e8, "
        "\"node_bytes_per_second\": 1e6}",
        file);
  EXPECT(fclose(file) == 0, "cannot write %s", path);
}

static void matrices_that_straddle_waves_give_the_result_of_one_rank(const test_rig *rig) {
  muon_world *alone = NULL;
  OK(muon_world_create_linked(NULL, NULL, &alone));
  const folder profiles = folder_create(rig);
  char path[64];
  snprintf(path, sizeof path, "%s/%d.json", profiles.path, rig->rank);
  write_profile(path);
  for (int32_t i = 0, found = 0; 2 * found < rig->trials; i++) {
    EXPECT(i < 500 * (found + 1), "only %d of %d plans let a matrix straddle", found, i);
    found += run_trial(rig, alone, i, path);
  }
  folder_destroy(rig, &profiles);
  OK(muon_world_destroy(alone));
}

const test property_tests[] = {TEST(any_layout_gives_the_result_of_one_rank, 1), {0}};
const test wave_tests[] = {TEST(matrices_that_straddle_waves_give_the_result_of_one_rank, 2), {0}};
