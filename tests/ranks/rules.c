/* The update rules and the look-ahead, against their formulas in fp64. Each test takes the
 * orthogonalized updates from a second optimizer that has no rule, so only the rule is judged. */
#include "ranks/rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 24, COLS = 40, ELEMENTS = ROWS * COLS, STEPS = 6 };
static const double RATES[STEPS] = {0.02, 0.05, 0.04, 0.001, 0, 0.03};
static const double DECAY = 2;

typedef struct run {
  model *m;
  model *plain;
  muon_parameter p;
  double weight[ELEMENTS];
  double update[ELEMENTS];
  float gradient[ELEMENTS];
} run;

static run *start(const test_rig *rig, muon_parameter rules, muon_config config) {
  run *r = rig_allocate(1, sizeof *r);
  r->p = jordan_matrix("w", ROWS, COLS);
  r->p.scale = MUON_SCALE_NONE;
  r->plain = model_create(rig);
  model_add_chunk(r->plain, r->p, -1);
  OK(model_start(r->plain));
  memcpy(&rules, &r->p, offsetof(muon_parameter, weight_type));
  rules.method = r->p.method;
  r->p = rules;
  r->m = model_create(rig);
  r->m->config = config;
  model_add_chunk(r->m, r->p, 1);
  float *weight = random_values(1, ELEMENTS, MUON_F32);
  for (int i = 0; i < ELEMENTS; i++) r->weight[i] = weight[i];
  buffer_write(rig, &r->m->weights[0], r->p.shape, weight);
  free(weight);
  OK(model_start(r->m));
  return r;
}

/* Sets `update`. The gradient has few directions, so that the update's lines differ in size. */
static void step(run *r, int index, double weight_decay) {
  float *values = random_values(10 + (uint64_t)index, ROWS + COLS, MUON_F32);
  for (int i = 0; i < ELEMENTS; i++)
    r->gradient[i] = values[i / COLS] * values[ROWS + i % COLS] + (float)(i % 97 == 0);
  free(values);
  float update[ELEMENTS] = {0};
  buffer_write(r->m->rig, &r->plain->weights[0], r->p.shape, update);
  model_set_gradient(r->plain, 0, r->gradient);
  OK(model_step(r->plain));
  buffer_read(r->m->rig, &r->plain->weights[0], r->p.shape, update);
  for (int i = 0; i < ELEMENTS; i++) r->update[i] = -update[i];
  r->m->groups[0].lr = RATES[index];
  r->m->groups[0].weight_decay = weight_decay;
  model_set_gradient(r->m, 0, r->gradient);
  OK(model_step(r->m));
}

static void expect(const run *r, const double *weight, double tolerance) {
  float expected[ELEMENTS];
  for (int i = 0; i < ELEMENTS; i++) expected[i] = (float)weight[i];
  EXPECT_WEIGHT(r->m, 0, expected, tolerance);
}

static void finish(run *r) {
  model_destroy(r->m);
  model_destroy(r->plain);
  free(r);
}

static double norm(const double *values) {
  double squares = 0;
  for (int i = 0; i < ELEMENTS; i++) squares += values[i] * values[i];
  return sqrt(squares);
}

static void each_scale_is_its_formula(const test_rig *rig) {
  const struct {
    muon_parameter rules;
    double scale;
  } cases[] = {{{.scale = MUON_SCALE_SPECTRAL}, sqrt(24 / 40.0)},
               {{.scale = MUON_SCALE_SPECTRAL, .transposed = true}, sqrt(40 / 24.0)},
               {{.scale = MUON_SCALE_NONE, .transposed = true}, 1},
               {{.scale = MUON_SCALE_MATCH_RMS_ADAMW, .update_rms = 0.18}, 0.18 * sqrt(40)}};
  for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
    run *r = start(rig, cases[c].rules, rig->config);
    step(r, 0, 0);
    for (int i = 0; i < ELEMENTS; i++) r->weight[i] -= RATES[0] * cases[c].scale * r->update[i];
    expect(r, r->weight, 2e-7);
    finish(r);
  }
}

static void normalize_lines(run *r, bool columns, double beta, double *moments) {
  const double before = norm(r->update);
  for (int line = 0; line < (columns ? COLS : ROWS); line++) moments[line] *= beta;
  for (int i = 0; i < ELEMENTS; i++)
    moments[columns ? i % COLS : i / COLS] +=
        (1 - beta) * r->update[i] * r->update[i] / (columns ? ROWS : COLS);
  for (int i = 0; i < ELEMENTS; i++)
    r->update[i] /= sqrt(moments[columns ? i % COLS : i / COLS]) + 1e-8;
  const double after = norm(r->update);
  for (int i = 0; i < ELEMENTS; i++) r->update[i] *= before / after;
}

static void normuon_evens_out_the_lines(const test_rig *rig) {
  const struct {
    muon_parameter rules;
    bool columns;
    double beta;
  } cases[] = {{{.normalize = MUON_NORMALIZE_ROWS}, false, 0.95},
               {{.normalize = MUON_NORMALIZE_ROWS, .transposed = true}, true, 0.95},
               {{.normalize = MUON_NORMALIZE_LONG_SIDE, .normalize_beta = 0.5}, true, 0.5}};
  for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
    run *r = start(rig, cases[c].rules, rig->config);
    const double scale = r->p.transposed ? sqrt(40 / 24.0) : 1;
    double moments[COLS] = {0};
    for (int s = 0; s < STEPS; s++) {
      step(r, s, DECAY);
      normalize_lines(r, cases[c].columns, cases[c].beta, moments);
      for (int i = 0; i < ELEMENTS; i++)
        r->weight[i] -= RATES[s] * (DECAY * r->weight[i] + scale * r->update[i]);
      expect(r, r->weight, 5e-5);
    }
    finish(r);
  }
}

static void cautious_decay_spares_what_the_update_grows(const test_rig *rig) {
  run *r = start(rig, (muon_parameter){.cautious = true}, rig->config);
  for (int s = 0; s < STEPS; s++) {
    step(r, s, DECAY);
    for (int i = 0; i < ELEMENTS; i++)
      r->weight[i] -=
          RATES[s] * (DECAY * r->weight[i] * (r->update[i] * r->weight[i] >= 0) + r->update[i]);
    expect(r, r->weight, 1e-6);
  }
  finish(r);
}

static void hyperball_keeps_the_norm(const test_rig *rig) {
  run *r =
      start(rig, (muon_parameter){.hyperball = true, .scale = MUON_SCALE_SPECTRAL}, rig->config);
  const double radius = norm(r->weight);
  for (int s = 0; s < STEPS; s++) {
    step(r, s, DECAY);
    const double size = norm(r->update);
    for (int i = 0; i < ELEMENTS; i++) r->weight[i] -= RATES[s] * radius * r->update[i] / size;
    const double moved = norm(r->weight);
    for (int i = 0; i < ELEMENTS; i++) r->weight[i] *= radius / moved;
    expect(r, r->weight, 1e-6);
  }
  const int64_t kept = muon_stats_get(r->m->optimizer).buffer_bytes;
  EXPECT(rig->trainers + rig->services > 1 || kept == 0, "a rank alone keeps %ld bytes", kept);
  finish(r);
}

/* Each step's rounding adds about 3e-6 to the norm, which would come to 0.9% here. */
static void hyperball_does_not_let_a_bf16_weight_grow(const test_rig *rig) {
  if (rig->trainers + rig->services > 1 || rig->config.device != MUON_DEVICE_CPU) return;
  run *r = start(rig, (muon_parameter){.hyperball = true, .weight_type = MUON_BF16}, rig->config);
  const double radius = norm(r->weight);
  r->m->groups[0].lr = 0.02;
  for (uint64_t s = 0; s < 3000; s++) {
    float *gradient = random_values(100 + s, ELEMENTS, MUON_F32);
    model_set_gradient(r->m, 0, gradient);
    OK(model_step(r->m));
    free(gradient);
  }
  float weight[ELEMENTS];
  buffer_read(rig, &r->m->weights[0], r->p.shape, weight);
  for (int i = 0; i < ELEMENTS; i++) r->weight[i] = weight[i];
  EXPECT(fabs(norm(r->weight) / radius - 1) < 0.0025, "the norm went from %g to %g", radius,
         norm(r->weight));
  finish(r);
}

/* The summary of a step has room for a few rates, and needs each to have one successor. */
static void owners_learn_any_number_of_rates(const test_rig *rig) {
  enum { GROUPS = 15 };
  static const char names[GROUPS][2] = {"a", "b", "c", "d", "e", "f", "g", "h",
                                        "i", "j", "k", "l", "m", "n", "o"};
  model *m = model_create(rig);
  m->config.delay = true;
  m->config.look_ahead = 1;
  for (int32_t g = 0; g < GROUPS; g++) {
    model_add_chunk(m, jordan_matrix(names[g], 1, 1), 0);
    m->pieces[g].group = g;
  }
  OK(model_start(m));
  double total[GROUPS] = {0};
  for (int s = 0; s <= 5; s++) {
    muon_group groups[GROUPS];
    for (int32_t g = 0; g < GROUPS; g++) {
      const int distinct = (const int[]){1, 1, 2, GROUPS, GROUPS, 1}[s];
      groups[g] = (muon_group){.lr = (1 + g % distinct) / (8.0 + s)};
      model_set_gradient(m, g, s < 5 ? (float[]){1} : NULL);
      total[g] -= s < 5 ? groups[g].lr * jordan_gain(1) : 0;
    }
    const muon_step_args args = {groups, GROUPS, m->gradients};
    OK(muon_step(m->optimizer, &args, NULL));
  }
  for (int32_t g = 0; g < GROUPS; g++)
    EXPECT_WEIGHT(m, g, (float[]){(float)total[g]}, -0.01 * total[g]);
  model_destroy(m);
}

static void the_weights_run_ahead_of_the_delayed_steps(const test_rig *rig) {
  muon_config config = rig->config;
  config.delay = true;
  config.look_ahead = 1.5;
  config.delay_after = 1;
  run *r = start(rig, (muon_parameter){0}, config);
  double ahead[ELEMENTS];
  for (int s = 0; s < STEPS; s++) {
    step(r, s, 0);
    /* `weight` has all the steps. The real one lacks the newest, and has more of the one before. */
    if (s > 1) expect(r, ahead, 1e-4);
    if (s == 1) expect(r, r->weight, 1e-6);
    for (int i = 0; i < ELEMENTS; i++) {
      r->weight[i] -= RATES[s] * r->update[i];
      ahead[i] = r->weight[i] - 1.5 * RATES[s] * r->update[i];
    }
    if (s == 0) expect(r, r->weight, 1e-6);
  }
  r->m->groups[0].lr = 0;
  model_set_gradient(r->m, 0, NULL);
  for (int s = 0; s < 2; s++) {
    OK(model_step(r->m));
    expect(r, r->weight, 1e-4);
  }
  finish(r);
}

static void metrics_describe_the_latest_recorded_step(const test_rig *rig) {
  run *r = start(rig, (muon_parameter){.scale = MUON_SCALE_SPECTRAL}, rig->config);
  r->m->loss_scale = 4;
  /* After each step: what the call asks for, or -1 for no call, and whether it finds a record. */
  const struct {
    int64_t every;
    bool recorded;
  } calls[] = {{-1}, {1, false}, {2, true},  {2, false}, {-1},
               {-1}, {0, true},  {1, false}, {1, true}};
  for (int s = 0; s < (int)(sizeof calls / sizeof *calls); s++) {
    step(r, s % 4, 0);
    if (calls[s].every < 0) continue;
    const muon_metrics *m = NULL;
    int64_t count = 0;
    OK(muon_metrics_gather(r->m->optimizer, calls[s].every, NULL, &m, &count));
    double gradient[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++) gradient[i] = r->gradient[i] / 4;
    EXPECT(count == 1 && fabs(m->momentum_norm / norm(gradient) - 1) < 1e-6,
           "the momentum has norm %g", m->momentum_norm);
    if (!calls[s].recorded) {
      EXPECT(isnan(m->gradient_norm) && isnan(m->update_rms), "an unasked step was recorded");
      continue;
    }
    EXPECT(fabs(m->gradient_norm / norm(gradient) - 1) < 1e-6, "the gradient has norm %g",
           m->gradient_norm);
    EXPECT(fabs(m->update_rms * COLS / norm(r->update) - 1) < 1e-6, "the update has RMS %g",
           m->update_rms);
  }
  finish(r);
}

/* Each step adds 2^-12 to a momentum of about 1, whose neighbours in bf16 are 2^-7 away. */
static void a_bf16_momentum_keeps_what_is_below_its_last_bit(const test_rig *rig) {
  run *r = start(rig, (muon_parameter){.momentum_type = MUON_BF16}, rig->config);
  float values[ELEMENTS];
  for (int s = 0; s <= 16; s++) {
    for (int i = 0; i < ELEMENTS; i++) values[i] = s ? 2 : 1;
    r->m->groups[0].momentum = s ? 1 - 0x1p-12 : 0;
    model_set_gradient(r->m, 0, values);
    OK(model_step(r->m));
  }
  model_read_state(r->m, "w", MUON_FIELD_MOMENTUM, 2, r->p.shape, values);
  double mean = 0;
  for (int i = 0; i < ELEMENTS; i++) mean += values[i] / ELEMENTS;
  EXPECT(fabs(mean - (1 + 0x1p-8)) < 0x1p-10, "the mean is %.9g", mean);
  finish(r);
}

static void what_does_not_go_together_is_refused(const test_rig *rig) {
  const struct {
    muon_parameter rules;
    const char *cause;
  } cases[] = {{{.hyperball = true, .cautious = true}, "cannot be cautious"},
               {{.hyperball = true}, "look-ahead"},
               {{.update_rms = 0.18}, "update_rms belongs to"},
               {{.normalize = MUON_NORMALIZE_ROWS, .normalize_beta = 1}, "normalize_beta is 1"},
               {{.momentum_type = MUON_F16}, "fp32 or bf16"}};
  for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
    model *m = model_create(rig);
    muon_parameter p = cases[c].rules;
    p.name = "w";
    p.shape[0] = p.shape[1] = p.dims = 2;
    model_add_chunk(m, p, -1);
    m->config.delay = true;
    m->config.look_ahead = 1;
    REFUSED(model_start(m), cases[c].cause);
    model_destroy(m);
  }
}

static void hyperball_refuses_a_matrix_of_zeros(const test_rig *rig) {
  for (int32_t axis = -1; axis <= 0; axis++) {
    model *m = model_create(rig);
    const muon_parameter p = {.name = "w", .dims = 3, .shape = {2, 1, 2}, .hyperball = true};
    const float weight[] = {1, 2, 0, 0};
    model_add_chunk(m, p, axis);
    buffer_write(rig, &m->weights[0], p.shape, weight);
    OK(model_start(m));
    model_set_gradient(m, 0, (float[]){1, 0, 0, 1});
    REFUSED(model_step(m), "'w' has a matrix of zeros");
    EXPECT_WEIGHT(m, 0, weight, 0);
    model_destroy(m);
  }
}

const test rule_tests[] = {TEST(each_scale_is_its_formula, 1),
                           TEST(normuon_evens_out_the_lines, 1),
                           TEST(cautious_decay_spares_what_the_update_grows, 1),
                           TEST(hyperball_keeps_the_norm, 1),
                           TEST(hyperball_does_not_let_a_bf16_weight_grow, 1),
                           TEST(owners_learn_any_number_of_rates, 1),
                           TEST(hyperball_refuses_a_matrix_of_zeros, 1),
                           TEST(the_weights_run_ahead_of_the_delayed_steps, 1),
                           TEST(metrics_describe_the_latest_recorded_step, 1),
                           TEST(a_bf16_momentum_keeps_what_is_below_its_last_bit, 1),
                           TEST(what_does_not_go_together_is_refused, 1),
                           {0}};
