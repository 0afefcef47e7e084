/* The delay, early hand-over, the bf16 wire, stochastic rounding and readable singular values. */
#include "ranks/rig.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const float A[] = {3, 0, 0, 4};
static const float ZEROS[4];

static void a_delayed_update_lands_with_the_next_step(const test_rig *rig) {
  const float minus_u[] = {(float)-jordan_gain(0.6), 0, 0, (float)-jordan_gain(0.8)};
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", 2, 2), 0);
  m->config.delay = true;
  OK(model_start(m));
  const float *gradients[] = {A, (float[]){NAN, 0, 0, 4}, NULL, NULL};
  for (int step = 0; step < 4; step++) {
    model_set_gradient(m, 0, gradients[step]);
    OK(model_step(m));
    muon_block_info info;
    OK(muon_block_describe(m->optimizer, "w", 0, &info));
    EXPECT(info.delayed == (step < 2), "step %d reports the wrong delay", step);
    EXPECT_WEIGHT(m, 0, step < 2 ? ZEROS : minus_u, step < 2 ? 0 : 0.01);
  }
  model_destroy(m);
}

static model *early_model(const test_rig *rig) {
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("first", 2, 2), -1);
  model_add_chunk(m, jordan_matrix("last", 2, 2), -1);
  m->config.early = true;
  OK(model_start(m));
  model_set_gradient(m, 0, A);
  model_set_gradient(m, 1, A);
  return m;
}

static muon_status hand_over(model *m, int32_t piece) {
  return muon_gradient_ready(m->optimizer, piece, &m->gradients[piece].tensor, NULL);
}

static void a_nan_in_the_last_gradient_handed_over_skips_the_step(const test_rig *rig) {
  model *m = early_model(rig);
  if (rig->rank == 0) model_set_gradient(m, 0, (float[]){3, 0, 0, NAN});
  OK(hand_over(m, 1));
  OK(hand_over(m, 0));
  OK(model_step(m));
  EXPECT(m->verdict.skipped, "the step was not skipped");
  float momentum[4];
  model_read_state(m, "last", MUON_FIELD_MOMENTUM, 2, m->pieces[1].parameter.shape, momentum);
  EXPECT(momentum[0] == 0, "the momentum changed");
  EXPECT_WEIGHT(m, 1, ZEROS, 0);
  model_destroy(m);
}

static void a_gradient_handed_over_is_final(const test_rig *rig) {
  model *m = early_model(rig);
  OK(hand_over(m, 0));
  REFUSED(hand_over(m, 0), "'first': its gradient was handed over already");
  m->gradients[0] = m->gradients[1];
  REFUSED(model_step(m), "'first': the step's gradient is not the one that was handed over");
  EXPECT_WEIGHT(m, 1, ZEROS, 0);
  model_destroy(m);
}

/* Step 2 is skipped and step 4 has no gradient, which outdates the updates that came ahead. */
static void take_delayed_step(model *m, int step) {
  const int64_t elements = parameter_elements(&m->pieces[0].parameter);
  float *gradient = random_values((uint64_t)step, elements, MUON_F32);
  if (step == 2) gradient[0] = NAN;
  model_set_gradient(m, 0, step == 4 ? NULL : gradient);
  free(gradient);
  if (m->config.early && step != 4) OK(hand_over(m, 0));
  const muon_step_args args = model_args(m);
  OK(muon_step_begin(m->optimizer, &args, NULL));
  const int64_t ahead = muon_stats_get(m->optimizer).received_bytes;
  OK(muon_step_end(m->optimizer));
  const bool fetches = m->config.early && m->rig->services && m->config.device != MUON_DEVICE_CPU;
  EXPECT(!fetches || step != 3 || muon_stats_get(m->optimizer).received_bytes == ahead,
         "updates arrived after the verdict");
}

static void updates_that_travel_during_the_pass_change_no_bit(const test_rig *rig) {
  model *pair[2];
  for (int early = 0; early < 2; early++) {
    model *m = pair[early] = model_create(rig);
    model_add_chunk(m, (muon_parameter){"e", 3, {12, 16, 40}}, 1);
    m->config.transport = MUON_TRANSPORT_STAGED;
    m->config.early = early;
    m->config.delay = true;
    m->config.delay_after = 0;
    m->config.look_ahead = 1.5;
    m->config.workspace_bytes = 1 << 16; /* for several rounds */
    OK(model_start(m));
    for (int step = 0; step < 7; step++) take_delayed_step(m, step);
  }
  const muon_stats totals = model_totals(pair[1]);
  EXPECT(totals.sent_bytes == totals.received_bytes, "the bytes do not add up");
  float expected[12 * 16 * 40];
  buffer_read(rig, &pair[0]->weights[0], pair[0]->pieces[0].parameter.shape, expected);
  EXPECT_WEIGHT(pair[1], 0, expected, 0);
  for (int early = 0; early < 2; early++) model_destroy(pair[early]);
}

static void no_stated_speed_is_too_extreme_to_plan_with(const test_rig *rig) {
  static const double speeds[] = {1, 1e-50, DBL_TRUE_MIN, DBL_MAX};
  float expected[12 * 16 * 40] = {0};
  float *gradient = random_values(1, sizeof expected / sizeof *expected, MUON_F32);
  for (size_t i = 0; i < sizeof speeds / sizeof *speeds; i++) {
    model *m = model_create(rig);
    model_add_chunk(m, (muon_parameter){"e", 3, {12, 16, 40}}, 0);
    m->config.resources.speed = speeds[i];
    OK(model_start(m));
    model_set_gradient(m, 0, gradient);
    OK(model_step(m));
    if (i == 0) buffer_read(rig, &m->weights[0], m->pieces[0].parameter.shape, expected);
    EXPECT_WEIGHT(m, 0, expected, rig->config.device == MUON_DEVICE_CUDA ? 1e-3 : 0);
    model_destroy(m);
  }
  free(gradient);
}

static double mean(const float *values, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += values[i];
  return sum / (double)count;
}

enum { SIDE = 64, ELEMENTS = SIDE * SIDE };

static float *filled(float value) {
  float *values = rig_allocate(ELEMENTS, sizeof *values);
  for (int i = 0; i < ELEMENTS; i++) values[i] = value;
  return values;
}

/* 1 + 2^-9 is a quarter of the way from one bf16 number to the next. */
static void the_bf16_wire_halves_the_bytes_without_bias(const test_rig *rig) {
  muon_parameter p = jordan_matrix("w", SIDE, SIDE);
  p.partial = true;
  model *m = model_create(rig);
  model_add_chunk(m, p, -1);
  m->config.bf16_wire = true;
  OK(model_start(m));
  float *values = filled(1 + 0x1p-9F);
  model_set_gradient(m, 0, values);
  OK(model_step(m));
  model_read_state(m, "w", MUON_FIELD_MOMENTUM, 2, p.shape, values);
  EXPECT(fabs(mean(values, ELEMENTS) - (1 + 0x1p-9)) < 0x1p-12, "the mean is %.9g",
         mean(values, ELEMENTS));
  const int64_t senders = rig->trainers - (rig->services == 0);
  const muon_stats totals = model_totals(m);
  EXPECT(totals.sent_bytes == senders * 4 * ELEMENTS && totals.received_bytes == totals.sent_bytes,
         "%ld bytes were sent", totals.sent_bytes);
  free(values);
  model_destroy(m);
}

static void decay_below_the_spacing_of_bf16_still_counts(const test_rig *rig) {
  muon_parameter p = jordan_matrix("w", SIDE, SIDE);
  p.weight_type = MUON_BF16;
  model *m = model_create(rig);
  model_add_chunk(m, p, -1);
  m->groups[0].weight_decay = 0x1p-11;
  OK(model_start(m));
  float *values = filled(1);
  float *zeros = filled(0);
  buffer_write(rig, &m->weights[0], p.shape, values);
  model_set_gradient(m, 0, zeros);
  for (int step = 0; step < 8; step++) OK(model_step(m));
  buffer_read(rig, &m->weights[0], p.shape, values);
  EXPECT(fabs(mean(values, ELEMENTS) - pow(1 - 0x1p-11, 8)) < 3e-4, "the mean is %.9g",
         mean(values, ELEMENTS));
  free(values);
  free(zeros);
  model_destroy(m);
}

static void singular_values_are_readable_per_matrix(const test_rig *rig) {
  const muon_parameter p = {
      .name = "w", .dims = 3, .shape = {2, 2, 2}, .method.method = MUON_METHOD_STREAMING_POWER};
  model *m = model_create(rig);
  model_add_chunk(m, p, 1);
  OK(model_start(m));
  model_set_gradient(m, 0, (float[]){4, 0, 0, 3, 12, 0, 0, 5});
  OK(model_step(m));
  const float expected[] = {0.8F, 0.6F, 12.0F / 13, 5.0F / 13};
  float values[4];
  model_read_state(m, "w", MUON_FIELD_SINGULAR_VALUES, 2, p.shape, values);
  for (int i = 0; i < 4; i++)
    EXPECT(fabsf(values[i] - expected[i]) < 2e-3, "value %d is %g", i, values[i]);
  model_destroy(m);
}

static void a_moved_weight_is_updated_where_it_lives(const test_rig *rig) {
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", 2, 2), -1);
  OK(model_start(m));
  const int32_t moved = model_add(m, m->pieces[0].parameter, m->pieces[0].box, 5);
  OK(muon_piece_move(m->optimizer, 0, &m->weights[moved].tensor));
  model_set_gradient(m, 0, A);
  OK(model_step(m));
  EXPECT_WEIGHT(m, 0, ZEROS, 0);
  EXPECT_WEIGHT(m, moved, ((float[]){(float)-jordan_gain(0.6), 0, 0, (float)-jordan_gain(0.8)}),
                0.01);
  model_destroy(m);
}

static void one_trainer_can_skip_the_step_with_no_other_arguments(const test_rig *rig) {
  model *m = early_model(rig);
  OK(hand_over(m, 1));
  OK(rig->rank == 0 ? muon_step(m->optimizer, &(muon_step_args){.skip = true}, &m->verdict)
                    : model_step(m));
  EXPECT(m->verdict.skipped, "the step was not skipped");
  EXPECT_WEIGHT(m, 1, ZEROS, 0);
  model_destroy(m);
}

static void a_delayed_update_past_fp16_is_refused(const test_rig *rig) {
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", 2, 2), -1);
  m->config.delay = true;
  OK(model_start(m));
  model_set_gradient(m, 0, (float[4]){1e6F});
  const muon_state_box box = {.name = "w",
                              .field = MUON_FIELD_DELAYED_UPDATE,
                              .whole = true,
                              .tensor = m->gradients[0].tensor};
  REFUSED(muon_state_write(m->optimizer, &box, 1, NULL), "too large to be an update");
  model_destroy(m);
}

const test option_tests[] = {TEST(one_trainer_can_skip_the_step_with_no_other_arguments, 1),
                             TEST(a_delayed_update_past_fp16_is_refused, 1),
                             TEST(updates_that_travel_during_the_pass_change_no_bit, 1),
                             TEST(no_stated_speed_is_too_extreme_to_plan_with, 1),
                             TEST(a_delayed_update_lands_with_the_next_step, 1),
                             TEST(a_nan_in_the_last_gradient_handed_over_skips_the_step, 1),
                             TEST(a_gradient_handed_over_is_final, 1),
                             TEST(the_bf16_wire_halves_the_bytes_without_bias, 1),
                             TEST(decay_below_the_spacing_of_bf16_still_counts, 1),
                             TEST(singular_values_are_readable_per_matrix, 1),
                             TEST(a_moved_weight_is_updated_where_it_lives, 1),
                             {0}};
