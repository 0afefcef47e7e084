/* muon_qk_clip(), against fp64 and against one rank. */

#include "ranks/rig.h"
#include "world/world.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADS = 6, GROUPS = 3, WIDTH = 4, INPUTS = 10, PERIOD = 4 * WIDTH };
enum { OUTPUTS = GROUPS * PERIOD, ELEMENTS = OUTPUTS * INPUTS };
enum { MATRIX, TRANSPOSED, BIAS, TENSORS };

/* Group 0 stays, and the others have gamma 1/4 and 5/8. */
static const float largest[HEADS] = {100, -300, 120, 400, 160, 99};
static const double gammas[GROUPS] = {1, 0.25, 0.625};
static const double ALPHA = 0.25;

/* Each tensor has, for each group, WIDTH outputs of every part and then as many of values. */
typedef struct attention {
  model *m;
  float logits[HEADS];
  muon_qk_rows rows[3 * TENSORS];
  muon_qk_layer layer;
  muon_qk_clip_args args;
} attention;

static float *first_values(const model *m, int32_t piece) {
  return random_values(1 + (uint64_t)piece, ELEMENTS, m->pieces[piece].parameter.weight_type);
}

/* The tensors are cut along `axis`, or with -1 replicated. */
static attention *start(const test_rig *rig, muon_dtype type, int32_t axis, bool delay) {
  attention *a = rig_allocate(1, sizeof *a);
  model *m = a->m = model_create(rig);
  m->config.delay = delay;
  muon_parameter parameters[] = {jordan_matrix("w", OUTPUTS, INPUTS),
                                 jordan_matrix("t", INPUTS, OUTPUTS),
                                 {"b", 1, {OUTPUTS}, .cut = MUON_CUT_PASSIVE}};
  for (int32_t t = 0; t < TENSORS; t++) {
    parameters[t].weight_type = type;
    model_add_chunk(m, parameters[t], (int32_t)muon_min(axis, parameters[t].dims - 1));
    float *values = first_values(m, t);
    buffer_write(rig, &m->weights[t], parameters[t].shape, values);
    free(values);
    for (int32_t part = 0; part < 3; part++) {
      a->rows[3 * t + part] = (muon_qk_rows){t,
                                             (muon_qk_part)part,
                                             t == TRANSPOSED,
                                             (int64_t)part * WIDTH,
                                             WIDTH,
                                             PERIOD,
                                             type,
                                             t == BIAS ? m->weights[t].tensor : (muon_tensor){0}};
    }
  }
  OK(model_start(m));
  a->layer = (muon_qk_layer){"layer", HEADS, GROUPS, a->logits, a->rows, 3L * TENSORS};
  a->args = (muon_qk_clip_args){&a->layer, 1, 100, ALPHA};
  return a;
}

static void finish(attention *a) {
  model_destroy(a->m);
  free(a);
}

/* One rank sees each head's largest logit. The others see less, nothing, or an overflow. */
static muon_status clip(attention *a, muon_qk_report *report) {
  const test_rig *rig = a->m->rig;
  for (int32_t h = 0; h < HEADS; h++) {
    const float others[] = {largest[h] - 50, -INFINITY, NAN, INFINITY};
    a->logits[h] = h % rig->trainers == rig->rank ? largest[h] : others[(h + rig->rank) % 4];
  }
  return muon_qk_clip(a->m->optimizer, &a->args, report);
}

static void expect_scaled(const attention *a, bool clipped, double tolerance) {
  const double exponents[] = {ALPHA, 1 - ALPHA, 1, 0};
  for (int32_t t = 0; t < TENSORS; t++) {
    float *values = first_values(a->m, t);
    for (int32_t i = 0; clipped && i < ELEMENTS; i++) {
      const int32_t output = t == MATRIX ? i / INPUTS : i % OUTPUTS;
      values[i] = (float)(values[i] * pow(gammas[output / PERIOD], exponents[output / WIDTH % 4]));
    }
    EXPECT_WEIGHT(a->m, t, values, tolerance);
    free(values);
  }
}

static void each_part_takes_its_factor_from_the_largest_logit_on_any_rank(const test_rig *rig) {
  for (int32_t axis = -1; axis < 2; axis++) {
    attention *a = start(rig, MUON_F32, axis, false);
    muon_qk_report report;
    OK(clip(a, &report));
    expect_scaled(a, true, 1.2e-7);
    for (int32_t h = 0; h < HEADS; h++)
      EXPECT(a->logits[h] == largest[h], "head %d has %g", h, a->logits[h]);
    EXPECT(report.max_logit == 400 && report.heads == HEADS && report.clipped_heads == 4,
           "%g, %ld of %ld", report.max_logit, report.clipped_heads, report.heads);
    finish(a);
  }
}

static void sixteen_bit_shards_and_replicas_have_the_bits_of_one_rank(const test_rig *rig) {
  test_rig alone = *rig;
  alone.rank = alone.services = 0;
  alone.trainers = 1;
  OK(muon_world_create_linked(NULL, NULL, &alone.world));
  for (int32_t trial = 0; trial < 4; trial++) {
    const muon_dtype type = trial == 3 ? MUON_F16 : MUON_BF16;
    attention *a = start(rig, type, trial % 3 - 1, false), *one = start(&alone, type, -1, false);
    OK(clip(a, NULL));
    OK(clip(one, NULL));
    expect_scaled(one, true, type == MUON_F16 ? 0x1p-11 : 0x1p-8);
    for (int32_t t = 0; t < TENSORS; t++) {
      float values[ELEMENTS];
      buffer_read(rig, &one->m->weights[t], one->m->pieces[t].parameter.shape, values);
      EXPECT_WEIGHT(a->m, t, values, 0);
    }
    finish(a);
    finish(one);
  }
  OK(muon_world_destroy(alone.world));
}

static void a_factor_below_the_last_bit_of_bf16_still_shrinks_the_weights(const test_rig *rig) {
  attention *a = start(rig, MUON_BF16, -1, false);
  const int64_t *shape = a->m->pieces[MATRIX].parameter.shape;
  float values[ELEMENTS], logit = 100.15F;
  for (int32_t i = 0; i < ELEMENTS; i++) values[i] = 1;
  buffer_write(rig, &a->m->weights[MATRIX], shape, values);
  a->layer = (muon_qk_layer){"layer", 1, 0, &logit, &(muon_qk_rows){MATRIX, MUON_QK_ROTARY}, 1};
  OK(muon_qk_clip(a->m->optimizer, &a->args, NULL));
  buffer_read(rig, &a->m->weights[MATRIX], shape, values);
  double loss = 0;
  for (int32_t i = 0; i < ELEMENTS; i++) loss += (1.0 - values[i]) / ELEMENTS;
  EXPECT(fabs(loss - 0.0015) < 0.0004, "the weights lost %g on average", loss);
  finish(a);
}

static void logits_that_are_small_or_not_finite_change_nothing(const test_rig *rig) {
  attention *a = start(rig, MUON_BF16, 0, false);
  memcpy(a->logits, (float[]){NAN, INFINITY, -INFINITY, -500, 0, 100}, sizeof a->logits);
  muon_qk_report report;
  OK(muon_qk_clip(a->m->optimizer, &a->args, &report));
  EXPECT(report.max_logit == 100 && report.clipped_heads == 0, "%g", report.max_logit);
  a->args.threshold = INFINITY;
  OK(clip(a, NULL));
  expect_scaled(a, false, 0);
  finish(a);
}

/* With so many heads, the logits do not fit in the agreement's envelope. */
static void stages_bring_different_layers(const test_rig *rig) {
  enum { MANY = 501 };
  attention *a = start(rig, MUON_F32, 0, false);
  char name[32];
  snprintf(name, sizeof name, "stage %d", rig->rank);
  float own[MANY] = {[7] = 1000.0F + (float)rig->rank};
  const muon_qk_layer layers[] = {{name, MANY, 0, own}, a->layer};
  a->args.layers = layers;
  a->args.layer_count = 2;
  muon_qk_report report;
  OK(clip(a, &report));
  expect_scaled(a, true, 1.2e-7);
  EXPECT(own[7] == 1000 + rig->rank && report.max_logit == 999 + rig->trainers &&
             report.heads == HEADS + MANY * rig->trainers &&
             report.clipped_heads == 4 + rig->trainers,
         "%g, %ld of %ld", report.max_logit, report.clipped_heads, report.heads);
  finish(a);
}

/* A rate of 0 leaves the clip as the only change. */
static void it_goes_between_delayed_steps(const test_rig *rig) {
  attention *a = start(rig, MUON_F32, 0, true);
  a->m->groups[0].lr = 0;
  for (int32_t step = 0; step < 3; step++) {
    float *gradient = random_values(9, ELEMENTS, MUON_F32);
    model_set_gradient(a->m, MATRIX, gradient);
    free(gradient);
    OK(model_step(a->m));
    a->args.threshold = step == 1 ? 100 : 400;
    OK(clip(a, NULL));
  }
  expect_scaled(a, true, 1.2e-7);
  finish(a);
}

static _Thread_local struct {
  muon_link link;
  int32_t last_peer;
} spy;

static muon_status post_and_note(void *context, int32_t slot, muon_message *messages,
                                 int32_t count) {
  for (int32_t i = 0; i < count; i++)
    spy.last_peer = (int32_t)muon_max(spy.last_peer, messages[i].peer);
  return spy.link.post(context, slot, messages, count);
}

/* Waiting for one would undo the overlap that the delay buys. */
static void no_service_rank_takes_part(const test_rig *rig) {
  attention *a = start(rig, MUON_F32, 0, false);
  spy.link = rig->world->link;
  rig->world->link.post = post_and_note;
  OK(clip(a, NULL));
  rig->world->link = spy.link;
  EXPECT(spy.last_peer < rig->trainers, "it has a message for rank %d", spy.last_peer);
  finish(a);
}

/* The last rank alone makes the change. */
#define REFUSED_WITH(change, cause)                                                                \
  do {                                                                                             \
    const attention before = *a;                                                                   \
    if (rig->rank == rig->trainers - 1) (change);                                                  \
    REFUSED(clip(a, NULL), cause);                                                                 \
    *a = before;                                                                                   \
  } while (0)

static void bad_arguments_are_refused_on_all_ranks(const test_rig *rig) {
  attention *a = start(rig, MUON_F32, -1, false);
  REFUSED_WITH(a->args.threshold = NAN, "threshold is nan");
  REFUSED_WITH(a->args.alpha = 2, "alpha is 2");
  REFUSED_WITH(a->args.layer_count = MUON_MAX_QK_LAYERS + 1, "cannot take");
  REFUSED_WITH(a->layer.heads = 0, "layer 'layer': it has 0 heads");
  REFUSED_WITH(a->layer.kv_heads = 4, "no multiple of its 4 key heads");
  REFUSED_WITH(a->rows[8].piece = TENSORS, "there is no piece 3");
  REFUSED_WITH(a->rows[8].weight.data = NULL, "'b': its weight");
  REFUSED_WITH(a->rows[8].axis = 1, "'b' has no axis 1");
  REFUSED_WITH(a->rows[8].start = PERIOD - 1, "do not hold 3 groups");
  REFUSED_WITH(a->rows[8].period = INT64_MAX, "do not hold 3 groups");
  if (rig->trainers > 1) {
    REFUSED_WITH(a->args.threshold = 50, "ranks differ in threshold");
    REFUSED_WITH(a->layer.heads = 3, "heads in 3 groups on one rank");
    REFUSED_WITH(a->layer.row_count--, "the same rows");
    REFUSED_WITH(a->layer.name = "another", "the same rows");
    REFUSED(rig->rank ? clip(a, NULL) : model_step(a->m), "called muon_qk_clip");
    REFUSED(rig->rank ? model_step(a->m) : clip(a, NULL), "called muon_qk_clip");
  }
  expect_scaled(a, false, 0);
  OK(clip(a, NULL));
  expect_scaled(a, true, 1.2e-7);
  finish(a);
}

const test qk_clip_tests[] = {
    TEST(each_part_takes_its_factor_from_the_largest_logit_on_any_rank, 1),
    TEST(sixteen_bit_shards_and_replicas_have_the_bits_of_one_rank, 1),
    TEST(a_factor_below_the_last_bit_of_bf16_still_shrinks_the_weights, 1),
    TEST(logits_that_are_small_or_not_finite_change_nothing, 1),
    TEST(stages_bring_different_layers, 1),
    TEST(it_goes_between_delayed_steps, 1),
    TEST(no_service_rank_takes_part, 1),
    TEST(bad_arguments_are_refused_on_all_ranks, 1),
    {0}};
