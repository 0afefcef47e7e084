/* muon_optimizer_replan() and muon_optimizer_rebalance(). property.c compares the bits of new plans
 * over random layouts. */
#include "optimizer/optimizer.h"
#include "ranks/rig.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SIDE = 24, ELEMENTS = SIDE * SIDE };

static model *start(const test_rig *rig, bool delay) {
  model *m = model_create(rig);
  m->config.delay = delay;
  m->groups[0].momentum = 0.5;
  model_add_chunk(m, jordan_matrix("w", SIDE, SIDE), 0);
  OK(model_start(m));
  float *gradient = random_values(1, ELEMENTS, MUON_F32);
  model_set_gradient(m, 0, gradient);
  free(gradient);
  OK(model_step(m));
  return m;
}

static muon_status replan(model *m) {
  return muon_optimizer_replan(m->optimizer, &m->config, m->pieces, m->count, NULL);
}

static void expect_momentum(model *m, const char *name, float share) {
  float actual[ELEMENTS];
  float *gradient = random_values(1, ELEMENTS, MUON_F32);
  model_read_state(m, name, MUON_FIELD_MOMENTUM, 2, (int64_t[]){SIDE, SIDE}, actual);
  for (int i = 0; i < ELEMENTS; i++)
    EXPECT(actual[i] == share * gradient[i], "'%s' has momentum %g at %d", name, actual[i], i);
  free(gradient);
}

static void a_new_parameter_starts_afresh_and_a_new_split_keeps_the_momentum(const test_rig *rig) {
  model *m = start(rig, false);
  model_add_chunk(m, jordan_matrix("a", SIDE, SIDE), 1);
  m->pieces[0].parameter.split = (muon_split){2, 1, (int64_t[]){1, 3}, .interleaved = true};
  OK(replan(m));
  expect_momentum(m, "w", 0.5F);
  expect_momentum(m, "a", 0);
  EXPECT(muon_progress_get(m->optimizer).steps == 1, "the step count was lost");
  model_destroy(m);
}

static void a_refused_plan_leaves_the_old_one_working(const test_rig *rig) {
  model *m = start(rig, true);
  m->config.workspace_bytes = 256;
  REFUSED(replan(m), "too small");
  m->config.workspace_bytes = 0;
  m->config.delay = false;
  REFUSED(replan(m), "'w' has a delayed update");
  m->config.delay = true;
  muon_piece narrower = m->pieces[0];
  narrower.parameter.shape[1] = narrower.box.extent[1] = SIDE - 1;
  REFUSED(muon_optimizer_replan(m->optimizer, &m->config, &narrower, 1, NULL), "changed its shape");
  expect_momentum(m, "w", 0.5F);

  model *reference = start(rig, true);
  float expected[ELEMENTS] = {0};
  OK(model_step(m));
  OK(model_step(reference));
  buffer_read(rig, &reference->weights[0], m->pieces[0].parameter.shape, expected);
  EXPECT_WEIGHT(m, 0, expected, 0);
  model_destroy(reference);
  model_destroy(m);
}

static void state_moves_to_another_kind_of_device(const test_rig *rig) {
  model *m = start(rig, false);
  const muon_config first = m->config;
  m->config.device = first.device == MUON_DEVICE_CPU ? MUON_DEVICE_CHECKING : MUON_DEVICE_CPU;
  OK(muon_optimizer_replan(m->optimizer, &m->config, NULL, MUON_SAME_PIECES, NULL));
  OK(muon_optimizer_replan(m->optimizer, &first, NULL, MUON_SAME_PIECES, NULL));
  expect_momentum(m, "w", 0.5F);
  model_destroy(m);
}

static muon_method method_of(const model *m, const char *name) {
  muon_block_info info;
  OK(muon_block_describe(m->optimizer, name, 0, &info));
  return info.method;
}

/* Off the CPU, `auto` iterates on a single matrix, and factors many. */
static void a_parameter_keeps_its_method_until_its_options_change(const test_rig *rig) {
  model *m = model_create(rig);
  if (m->config.device == MUON_DEVICE_CPU) m->config.device = MUON_DEVICE_CHECKING;
  model_add_chunk(m, (muon_parameter){"w", 2, {72, 832}}, 0);
  OK(model_start(m));
  const muon_method alone = method_of(m, "w");
  model_add_chunk(m, (muon_parameter){"e", 3, {12, 72, 832}}, 0);
  OK(replan(m));
  EXPECT(method_of(m, "e") != alone, "the count did not matter");
  EXPECT(method_of(m, "w") == alone, "another parameter changed the method");
  m->pieces[0].parameter.method.tolerance = 0.05F;
  OK(replan(m));
  EXPECT(method_of(m, "w") == MUON_METHOD_GRAM_RATIONAL, "the new option was ignored");
  model_destroy(m);
}

static void fields_are_described(const test_rig *rig) {
  model *m = model_create(rig);
  m->holders = true;
  const muon_parameter experts = {
      "e", 3, {4, 6, 10}, .split = {2}, .method = {MUON_METHOD_STREAMING_POWER}};
  model_add_chunk(m, experts, 0);
  OK(model_start(m));
  const muon_field_info expected[] = {{MUON_PLACEMENT_HOLDERS, MUON_F32, false, 3, {4, 6, 10}},
                                      {MUON_PLACEMENT_NONE, MUON_F16, false, 3, {4, 6, 10}},
                                      {MUON_PLACEMENT_OWNERS, MUON_F32, true, 3, {4, 3, 3}},
                                      {MUON_PLACEMENT_OWNERS, MUON_F32, true, 2, {4, 3}}};
  for (muon_field field = 0; field <= MUON_FIELD_SINGULAR_VALUES; field++) {
    muon_field_info info;
    const muon_field_info *e = &expected[field];
    OK(muon_field_describe(m->optimizer, "e", field, 1, &info));
    EXPECT(info.placement == e->placement && info.type == e->type &&
               info.per_block == e->per_block && info.dims == e->dims &&
               memcmp(info.shape, e->shape, (size_t)e->dims * sizeof *e->shape) == 0,
           "%s is wrong", muon_field_name(field));
  }
  model_destroy(m);
}

enum { MOST_RANKS = 8, STEPS = 4, EXPERTS = 24 };

static model *start_experts(const test_rig *rig, int64_t side, bool holders) {
  model *m = model_create(rig);
  m->holders = holders;
  m->config.delay = !holders;
  m->config.delay_after = 1;
  m->config.resources.threads = 1;
  m->groups[0].momentum = 0.5;
  model_add_chunk(m, (muon_parameter){"e", 3, {EXPERTS, side, 2 * side}}, 1);
  OK(model_start(m));
  return m;
}

static void take_steps(model *m, int count) {
  for (int step = 0; step < count; step++) {
    const uint64_t seed = (uint64_t)muon_progress_get(m->optimizer).steps;
    float *gradient = random_values(seed, parameter_elements(&m->pieces[0].parameter), MUON_F32);
    model_set_gradient(m, 0, gradient);
    free(gradient);
    OK(model_step(m));
  }
}

static void every_owner_is_timed_once_there_are_enough_steps(const test_rig *rig) {
  model *m = start_experts(rig, 4, false);
  muon_rank_speed speeds[MOST_RANKS];
  int64_t moved = -1;
  take_steps(m, 2);
  OK(muon_optimizer_rebalance(m->optimizer, speeds, &moved, NULL));
  for (int32_t r = 0; r < rig->trainers + rig->services; r++)
    EXPECT(moved == 0 && !speeds[r].measured && !speeds[r].slow, "two steps judged rank %d", r);
  take_steps(m, 1);
  OK(muon_optimizer_rebalance(m->optimizer, speeds, NULL, NULL));
  bool typical = false;
  for (int32_t r = 0; r < rig->trainers + rig->services; r++) {
    EXPECT(!speeds[r].measured || r >= rig->trainers || !rig->services, "rank %d owns nothing", r);
    typical |= speeds[r].measured && speeds[r].speed == 1;
  }
  EXPECT(typical, "no rank was timed");
  model_destroy(m);
}

static void dawdle(void *context) { (void)context, usleep(2000); }

/* The CPU runs its interlude before each matrix. On a busy machine, a try may be too noisy. */
static void a_slow_rank_is_named_and_relieved_and_the_bits_stay(const test_rig *rig) {
  if (rig->services || rig->config.device != MUON_DEVICE_CPU) return;
  for (int holders = 0; holders < 2; holders++) {
    model *m = start_experts(rig, 64, holders), *reference = start_experts(rig, 64, holders);
    const int64_t owned = muon_stats_get(m->optimizer).owned_matrices;
    muon_rank_speed speeds[MOST_RANKS] = {0};
    int64_t moved = 0;
    for (int tries = 0; tries < 10 && !(moved && speeds[1].slow); tries++) {
      if (rig->rank == 1) m->optimizer->engine->queue.device->interlude = dawdle;
      take_steps(m, STEPS);
      OK(muon_optimizer_rebalance(m->optimizer, speeds, &moved, NULL));
    }
    EXPECT(moved && speeds[1].slow, "rank 1 has speed %g", speeds[1].speed);
    EXPECT(rig->rank != 1 || muon_stats_get(m->optimizer).owned_matrices < owned, "it kept all");
    take_steps(m, 2);
    take_steps(reference, (int)muon_progress_get(m->optimizer).steps);
    float *expected = rig_allocate(parameter_elements(&m->pieces[0].parameter), sizeof(float));
    buffer_read(rig, &reference->weights[0], m->pieces[0].parameter.shape, expected);
    EXPECT_WEIGHT(m, 0, expected, 0);
    free(expected);
    model_destroy(reference);
    model_destroy(m);
  }
}

const test replan_tests[] = {
    TEST(every_owner_is_timed_once_there_are_enough_steps, 1),
    TEST(a_slow_rank_is_named_and_relieved_and_the_bits_stay, 2),
    TEST(a_new_parameter_starts_afresh_and_a_new_split_keeps_the_momentum, 1),
    TEST(a_refused_plan_leaves_the_old_one_working, 1),
    TEST(state_moves_to_another_kind_of_device, 1),
    TEST(a_parameter_keeps_its_method_until_its_options_change, 1),
    TEST(fields_are_described, 1),
    {0}};
