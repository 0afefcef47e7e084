/* Momentum that stays with the ranks that hold the weight. property.c compares its bits. */
#include "ranks/rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 96, COLS = 200, ELEMENTS = ROWS * COLS };

/* One matrix, cut along `axis` or with -1 replicated. */
static model *start(const test_rig *rig, bool holders, int32_t axis, bool narrow) {
  model *m = model_create(rig);
  m->holders = holders;
  m->config.bf16_wire = narrow;
  m->groups[0].momentum = 0.5;
  m->groups[0].nesterov = true;
  model_add_chunk(m, jordan_matrix("w", ROWS, COLS), axis);
  OK(model_start(m));
  return m;
}

static void step(model *m, uint64_t seed, float scale) {
  float *gradient = random_values(seed, ELEMENTS, MUON_F32);
  for (int i = 0; i < ELEMENTS; i++) gradient[i] *= scale;
  model_set_gradient(m, 0, gradient);
  OK(model_step(m));
  free(gradient);
}

static float *contents(const model *m, const buffer *b) {
  float *values = rig_allocate(ELEMENTS, sizeof *values);
  buffer_read(m->rig, b, m->pieces[0].parameter.shape, values);
  return values;
}

static void expect_same_weights(model *m, model *reference, double tolerance) {
  float *expected = contents(reference, &reference->weights[0]);
  EXPECT_WEIGHT(m, 0, expected, tolerance);
  free(expected);
  model_destroy(m);
  model_destroy(reference);
}

static void fp16_inputs_do_not_depend_on_the_gradients_scale(const test_rig *rig) {
  for (int power = -80; power <= 80; power += 160) {
    model *m = start(rig, true, 0, true), *reference = start(rig, true, 0, true);
    for (uint64_t seed = 1; seed <= 2; seed++) {
      step(m, seed, ldexpf(1, power));
      step(reference, seed, 1);
    }
    expect_same_weights(m, reference, rig->config.device == MUON_DEVICE_CUDA ? 1e-3 : 0);
  }
}

static void an_element_that_no_sample_foresees_does_not_overflow(const test_rig *rig) {
  for (int others = 0; others < 2; others++) {
    model *both[] = {start(rig, true, 0, true), start(rig, false, 0, false)};
    float *gradient = random_values(1, ELEMENTS, MUON_F32);
    for (int i = 0; i < ELEMENTS; i++) gradient[i] *= (float)others;
    gradient[COLS + 1] = gradient[ELEMENTS - 3] = 3e7F;
    for (int i = 0; i < 2; i++) {
      model_set_gradient(both[i], 0, gradient);
      OK(model_step(both[i]));
    }
    free(gradient);
    expect_same_weights(both[0], both[1], 0.03);
  }
}

/* With eps far above the norm, the update is all but zero exactly if the whole gradient is. */
static void eps_floors_the_norm_only_of_an_idle_matrix(const test_rig *rig) {
  for (int idle = 0; idle < 2; idle++) {
    model *both[] = {start(rig, true, 0, true), start(rig, false, 0, false)};
    float *gradient = rig_allocate(ELEMENTS, sizeof *gradient);
    gradient[ELEMENTS - 1] = idle ? 0 : 1e-12F;
    for (int i = 0; i < 2; i++) {
      both[i]->groups[0].lr = 0;
      step(both[i], 1, 1e-12F);
      both[i]->groups[0].lr = 1;
      both[i]->groups[0].eps = 1;
      model_set_gradient(both[i], 0, gradient);
      OK(model_step(both[i]));
    }
    if (idle) EXPECT_WEIGHT(both[0], 0, gradient, 1e-6);
    free(gradient);
    expect_same_weights(both[0], both[1], 0.01);
  }
}

static void a_skipped_step_leaves_the_momentum(const test_rig *rig) {
  model *m = start(rig, true, 0, false);
  step(m, 1, 1);
  float *before = contents(m, &m->momenta[0]);
  step(m, 2, rig->rank == 0 ? INFINITY : 1);
  EXPECT(m->verdict.skipped, "the step was taken");
  model_expect(m, 0, &m->momenta[0], before, 0, __FILE__, __LINE__);
  free(before);
  model_destroy(m);
}

static void the_momentum_may_be_replaced_between_steps(const test_rig *rig) {
  model *m = start(rig, true, 1, false), *fresh = start(rig, true, 1, false);
  m->groups[0].lr = 0;
  step(m, 1, 1);
  m->groups[0].lr = 1;
  OK(muon_momentum_move(m->optimizer, 0, &(muon_tensor){0}));
  REFUSED(model_step(m), "'w': its holders keep its momentum, but none is lent");
  buffer_destroy(rig, &m->momenta[0]);
  m->momenta[0] = buffer_create(rig, MUON_F32, 2, m->pieces[0].box, 7);
  float *zeros = rig_allocate(ELEMENTS, sizeof *zeros);
  buffer_write(rig, &m->momenta[0], m->pieces[0].parameter.shape, zeros);
  free(zeros);
  OK(muon_momentum_move(m->optimizer, 0, &m->momenta[0].tensor));
  step(m, 2, 1);
  step(fresh, 2, 1);
  expect_same_weights(m, fresh, rig->config.device == MUON_DEVICE_CUDA ? 1e-3 : 0);
}

static void replicas_stay_equal_though_their_gradients_differ_by_rounding(const test_rig *rig) {
  model *m = start(rig, true, -1, false);
  step(m, 1, 1 + 0x1p-20F * (float)rig->rank);
  float *expected = random_values(1, ELEMENTS, MUON_F32);
  for (int i = 0; i < ELEMENTS; i++) expected[i] *= 0.5F;
  model_expect(m, 0, &m->momenta[0], expected, 0, __FILE__, __LINE__);
  free(expected);
  model_destroy(m);
}

/* Updates are fp16 either way, and are as many elements as the gather has. */
static void a_gpu_gathers_half_the_bytes_of_fp32_gradients(const test_rig *rig) {
  int64_t sent[2];
  for (int holders = 0; holders < 2; holders++) {
    model *m = start(rig, holders, 0, holders && rig->config.device != MUON_DEVICE_CUDA);
    step(m, 1, 1);
    const muon_stats total = model_totals(m);
    EXPECT(total.state_bytes == (holders ? 0 : 4 * ELEMENTS), "%ld bytes of state",
           total.state_bytes);
    sent[holders] = total.sent_bytes;
    model_destroy(m);
  }
  const int64_t updates = sent[0] / 3, notes = 16 * (int64_t)(rig->trainers - !rig->services);
  EXPECT(updates > 0 && sent[1] - updates == (sent[0] - updates) / 2 + notes,
         "holders gather %ld bytes, and owners %ld", sent[1] - updates, sent[0] - updates);
}

static void placements_that_cannot_work_are_refused(const test_rig *rig) {
  model *m = model_create(rig);
  m->holders = true;
  model_add_chunk(m, jordan_matrix("w", ROWS, COLS), -1);
  m->pieces[0].parameter.partial = true;
  REFUSED(model_start(m), "partial gradients cannot hold its momentum");
  m->pieces[0].parameter.partial = false;
  if (rig->rank == 1) m->pieces[0].momentum.data = NULL;
  REFUSED(model_start(m), "only some of its pieces bring a momentum");
  m->pieces[0].holds_momentum = true;
  OK(model_start(m));
  const muon_state_box box = {.name = "w", .whole = true, .tensor = m->momenta[0].tensor};
  REFUSED(muon_state_read(m->optimizer, &box, 1, NULL), "its holders keep its momentum");
  model_destroy(m);
}

/* Rank 0 has both halves of a stack, with their second moments side by side, and the other ranks
 * have replicas of the second half. */
static void second_moments_of_neighbouring_pieces_are_saved(const test_rig *rig) {
  enum { LINES = 8, HALF = 2 * LINES };
  const int64_t count = 2LL * HALF;
  buffer moments = buffer_create(rig, MUON_F32, 1, muon_box_whole(1, &count), 0);
  float saved[2 * HALF], loaded[2 * HALF];
  for (int i = 0; i < count; i++) saved[i] = (float)(1 + i);
  buffer_write(rig, &moments, &count, saved);
  model *m = model_create(rig);
  m->holders = true;
  const muon_parameter stack = {"e", 3, {4, LINES, LINES}, .normalize = MUON_NORMALIZE_ROWS};
  for (int64_t half = rig->rank > 0; half < 2; half++) {
    const int32_t piece = model_add(m, stack, (muon_box){{2 * half}, {2, LINES, LINES}}, 0);
    m->pieces[piece].second_moment = (float *)moments.tensor.data + half * HALF;
  }
  OK(model_start(m));
  const folder saves = folder_create(rig);
  OK(muon_checkpoint_save(m->optimizer, &(muon_save_args){.directory = saves.path}));
  buffer_write(rig, &moments, &count, NULL);
  OK(muon_checkpoint_load(m->optimizer, &(muon_load_args){.path = saves.path}));
  buffer_read(rig, &moments, &count, loaded);
  for (int i = rig->rank > 0 ? HALF : 0; i < count; i++)
    EXPECT(loaded[i] == saved[i], "line %d has %g", i, loaded[i]);
  folder_destroy(rig, &saves);
  model_destroy(m);
  buffer_destroy(rig, &moments);
}

#undef muon_optimizer_create
static void pieces_of_the_first_version_are_shorter(const test_rig *rig) {
  enum { FIRST_PIECE_BYTES = 288, FIRST_PARAMETER_BYTES = 144 };
  model *m = model_create(rig), *reference = model_create(rig);
  _Alignas(muon_piece) char pieces[2][FIRST_PIECE_BYTES];
  for (int i = 0; i < 2; i++) {
    model_add_chunk(m, jordan_matrix(i ? "v" : "w", ROWS, COLS), 0);
    model_add_chunk(reference, m->pieces[i].parameter, 0);
    memcpy(pieces[i], &m->pieces[i], FIRST_PARAMETER_BYTES);
    memcpy(pieces[i] + FIRST_PARAMETER_BYTES, &m->pieces[i].whole,
           FIRST_PIECE_BYTES - FIRST_PARAMETER_BYTES);
  }
  OK(muon_optimizer_create(m->world, &m->config, (muon_piece *)pieces, 2, &m->optimizer));
  OK(model_start(reference));
  step(m, 1, 1);
  step(reference, 1, 1);
  expect_same_weights(m, reference, 0);
}

const test holder_tests[] = {TEST(fp16_inputs_do_not_depend_on_the_gradients_scale, 1),
                             TEST(an_element_that_no_sample_foresees_does_not_overflow, 1),
                             TEST(eps_floors_the_norm_only_of_an_idle_matrix, 1),
                             TEST(a_skipped_step_leaves_the_momentum, 1),
                             TEST(the_momentum_may_be_replaced_between_steps, 1),
                             TEST(replicas_stay_equal_though_their_gradients_differ_by_rounding, 2),
                             TEST(a_gpu_gathers_half_the_bytes_of_fp32_gradients, 2),
                             TEST(placements_that_cannot_work_are_refused, 2),
                             TEST(second_moments_of_neighbouring_pieces_are_saved, 2),
                             TEST(pieces_of_the_first_version_are_shorter, 1),
                             {0}};
