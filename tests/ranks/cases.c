/* Kinds of faults that other Muon optimizers have had, each on the smallest input that shows it.
 * From zero weights at lr 1, the gradient A = diag(3, 4) gives -U. */
#include "ranks/rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define U0 0.7229F
#define U1 1.1192F
#define RANK_ONE 0.6964F
#define CLOSE 0.01

static const float A[] = {3, 0, 0, 4};
static const float MINUS_U[] = {-U0, 0, 0, -U1};
static const float ZEROS[4];

/* A model of one 2 x 2 matrix, cut along `axis`. */
static model *small_model(const test_rig *rig, int32_t axis) {
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", 2, 2), axis);
  return m;
}

static void step_with(model *m, const float *gradient) {
  for (int32_t i = 0; i < m->count; i++) model_set_gradient(m, i, gradient);
  OK(model_step(m));
}

static void shards_are_orthogonalized_together(const test_rig *rig) {
  for (int32_t axis = -1; axis < 2; axis++) {
    model *m = small_model(rig, axis);
    OK(model_start(m));
    step_with(m, A);
    EXPECT_WEIGHT(m, 0, MINUS_U, CLOSE);
    model_destroy(m);
  }
}

static void padding_reaches_the_tiled_kernels(const test_rig *rig) {
  enum { ROWS = 136, COLS = 264, LAST = ROWS * COLS - 1 };
  float *gradient = rig_allocate(LAST + 1, sizeof *gradient);
  float *expected = rig_allocate(LAST + 1, sizeof *expected);
  gradient[0] = 3, gradient[LAST] = 4;
  expected[0] = -U0, expected[LAST] = -U1;
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", ROWS, COLS), 0);
  OK(model_start(m));
  step_with(m, gradient);
  EXPECT_WEIGHT(m, 0, expected, CLOSE);
  model_destroy(m);
  free(gradient);
  free(expected);
}

static void every_matrix_is_updated_once(const test_rig *rig) {
  static const char *const names[] = {"a", "b", "c", "d"};
  for (int32_t count = 1; count <= 4; count *= 2) {
    model *m = model_create(rig);
    for (int32_t i = 0; i < count; i++) model_add_chunk(m, jordan_matrix(names[i], 2, 2), -1);
    OK(model_start(m));
    step_with(m, A);
    for (int32_t i = 0; i < count; i++) EXPECT_WEIGHT(m, i, MINUS_U, CLOSE);
    EXPECT(model_totals(m).orthogonalized == count, "a matrix was orthogonalized twice");
    model_destroy(m);
  }
}

static void partial_gradients_are_averaged_first(const test_rig *rig) {
  const float n = (float)rig->trainers;
  const float parts[][4] = {{3 * n, 0, 0, 0}, {0, 0, 0, 4 * n}};
  model *m = small_model(rig, -1);
  m->pieces[0].parameter.partial = true;
  m->config.max_grad_norm = INFINITY;
  OK(model_start(m));
  step_with(m, rig->rank < 2 ? parts[rig->rank] : ZEROS);
  EXPECT_WEIGHT(m, 0, MINUS_U, CLOSE);
  EXPECT(fabs(m->verdict.grad_norm - 5) < 1e-5, "the norm is %g", m->verdict.grad_norm);
  model_destroy(m);
}

static void a_parameter_without_gradient_keeps_its_bits(const test_rig *rig) {
  model *m = small_model(rig, 0);
  model_add_chunk(m, jordan_matrix("other", 2, 2), 0);
  m->groups[0].weight_decay = 0.1;
  m->groups[0].momentum = 0.95;
  OK(model_start(m));
  step_with(m, A);
  const int64_t *shape = m->pieces[0].parameter.shape;
  float weight[4] = {0};
  float before[4];
  float after[4];
  buffer_read(rig, &m->weights[0], shape, weight);
  model_read_state(m, "w", MUON_FIELD_MOMENTUM, 2, shape, before);
  model_set_gradient(m, 0, NULL);
  OK(model_step(m));
  model_read_state(m, "w", MUON_FIELD_MOMENTUM, 2, shape, after);
  EXPECT_WEIGHT(m, 0, weight, 0);
  EXPECT(before[0] > 0 && before[0] == after[0] && before[3] == after[3], "the momentum changed");
  EXPECT(!m->active[0] && m->active[1], "the wrong parameter is reported active");
  EXPECT_WEIGHT(m, 1, ((float[]){-1.9F * U0, 0, 0, -1.9F * U1}), 2 * CLOSE);
  model_destroy(m);
}

static void an_expert_that_one_rank_used_is_updated_on_all(const test_rig *rig) {
  model *m = small_model(rig, -1);
  model_add_chunk(m, jordan_matrix("other", 2, 2), -1);
  m->pieces[0].parameter.partial = m->pieces[1].parameter.partial = true;
  OK(model_start(m));
  for (int32_t i = 0; i < 2; i++)
    model_set_gradient(m, i, rig->rank == i ? (float[]){6, 0, 0, 8} : NULL);
  OK(model_step(m));
  for (int32_t i = 0; i < 2; i++) EXPECT_WEIGHT(m, i, MINUS_U, CLOSE);
  model_destroy(m);
}

static void experts_of_a_stack_are_normalized_apart(const test_rig *rig) {
  muon_parameter stack = jordan_matrix("w", 2, 2);
  stack.dims = 3;
  stack.shape[2] = 2;
  for (int32_t axis = 0; axis < 3; axis++) {
    model *m = model_create(rig);
    model_add_chunk(m, stack, axis);
    OK(model_start(m));
    step_with(m, (float[]){3, 0, 0, 4, 3000, 0, 0, 4000});
    EXPECT_WEIGHT(m, 0, ((float[]){-U0, 0, 0, -U1, -U0, 0, 0, -U1}), CLOSE);
    model_destroy(m);
  }
}

static void fused_blocks_are_normalized_apart(const test_rig *rig) {
  for (int variant = 0; variant < 4; variant++) {
    const bool interleaved = variant % 2;
    const int32_t axis = variant / 2;
    muon_parameter fused = jordan_matrix("w", axis ? 2 : 4, axis ? 4 : 2);
    fused.split = (muon_split){.blocks = 2, .axis = axis, .interleaved = interleaved};
    const int64_t up = (int64_t)(interleaved ? 1 : 2) * (axis ? 1 : 2);
    float gradient[8] = {1};
    float expected[8] = {-RANK_ONE};
    gradient[up] = 1000;
    expected[up] = -RANK_ONE;
    model *m = model_create(rig);
    model_add_chunk(m, fused, axis);
    OK(model_start(m));
    step_with(m, gradient);
    EXPECT_WEIGHT(m, 0, expected, CLOSE);
    model_destroy(m);
  }
}

static void the_scale_comes_from_the_logical_matrix(const test_rig *rig) {
  const struct {
    bool tall, transposed;
    muon_scale rule;
    float scale;
  } rows[] = {{true, false, MUON_SCALE_ORIGINAL, sqrtf(2)},
              {false, true, MUON_SCALE_ORIGINAL, sqrtf(2)},
              {false, false, MUON_SCALE_ORIGINAL, 1},
              {false, false, MUON_SCALE_MATCH_RMS_ADAMW, 0.4F}};
  for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
    muon_parameter p = jordan_matrix("w", rows[i].tall ? 4 : 2, rows[i].tall ? 2 : 4);
    p.transposed = rows[i].transposed;
    p.scale = rows[i].rule;
    float gradient[8] = {3};
    float expected[8] = {-U0 * rows[i].scale};
    gradient[7] = 4;
    expected[7] = -U1 * rows[i].scale;
    model *m = model_create(rig);
    model_add_chunk(m, p, !rows[i].tall);
    OK(model_start(m));
    step_with(m, gradient);
    EXPECT_WEIGHT(m, 0, expected, CLOSE);
    model_destroy(m);
  }
}

static void each_group_follows_its_own_changing_rate(const test_rig *rig) {
  model *m = small_model(rig, 0);
  m->pieces[model_add_chunk(m, jordan_matrix("other", 2, 2), 0)].group = 1;
  m->groups[1].lr = 0.1;
  OK(model_start(m));
  for (int step = 0; step < 2; step++) {
    const float sum = step ? 1.5F : 1;
    step_with(m, A);
    EXPECT_WEIGHT(m, 0, ((float[]){-sum * U0, 0, 0, -sum * U1}), 2 * CLOSE);
    EXPECT_WEIGHT(m, 1, ((float[]){-sum * U0 / 10, 0, 0, -sum * U1 / 10}), CLOSE / 5);
    m->groups[0].lr /= 2;
    m->groups[1].lr /= 2;
  }
  model_destroy(m);
}

static void clipping_and_unscaling_act_on_the_gradient(const test_rig *rig) {
  for (int32_t axis = -1; axis < 1; axis++) {
    model *m = small_model(rig, axis);
    m->config.max_grad_norm = 1;
    m->loss_scale = 1024;
    OK(model_start(m));
    step_with(m, (float[]){3 * 1024, 0, 0, 4 * 1024});
    float momentum[4];
    model_read_state(m, "w", MUON_FIELD_MOMENTUM, 2, m->pieces[0].parameter.shape, momentum);
    EXPECT(m->verdict.grad_norm == 5, "the norm is %g", m->verdict.grad_norm);
    EXPECT(fabs(m->verdict.gradient_scale * 5 * 1024 - 1) < 1e-6, "the factor is wrong");
    EXPECT(fabs(momentum[3] - 0.8) < 1e-6, "the momentum is %g", momentum[3]);
    EXPECT_WEIGHT(m, 0, MINUS_U, CLOSE);
    model_destroy(m);
  }
}

static void the_update_ignores_the_scale_of_the_gradient(const test_rig *rig) {
  const float scales[] = {1e-20F, 1e-12F, 1e20F, 0};
  for (int i = 0; i < 4; i++) {
    model *m = small_model(rig, 0);
    OK(model_start(m));
    step_with(m, (float[]){3 * scales[i], 0, 0, 4 * scales[i]});
    EXPECT_WEIGHT(m, 0, scales[i] > 0 ? MINUS_U : ZEROS, scales[i] > 0 ? CLOSE : 0);
    model_destroy(m);
  }
}

static void one_infinity_skips_the_step_everywhere(const test_rig *rig) {
  for (int32_t axis = -1; axis < 1; axis++) {
    model *clean = small_model(rig, axis);
    model *m = small_model(rig, axis);
    m->groups[0].momentum = clean->groups[0].momentum = 0.95;
    OK(model_start(clean));
    OK(model_start(m));
    step_with(clean, A);
    step_with(m, A);
    step_with(m, (float[]){rig->rank == 0 ? INFINITY : 3, 0, 0, 4});
    EXPECT(m->verdict.skipped, "the step was not skipped");
    step_with(clean, (float[]){4, 0, 0, -3});
    step_with(m, (float[]){4, 0, 0, -3});
    EXPECT(!m->verdict.skipped && muon_progress_get(m->optimizer).steps == 2, "the count is wrong");
    float expected[4] = {0};
    buffer_read(rig, &clean->weights[0], clean->pieces[0].parameter.shape, expected);
    EXPECT_WEIGHT(m, 0, expected, 0);
    model_destroy(m);
    model_destroy(clean);
  }
}

/* The gradient has one entry in each row and column of its short side, so its SVD is known. */
static void odd_shapes_give_the_reference_result(const test_rig *rig) {
  const int64_t shapes[][2] = {{1, 1}, {1, 7}, {7, 1}, {4, 12}, {9, 17}};
  for (size_t s = 0; s < sizeof shapes / sizeof *shapes; s++) {
    const int64_t rows = shapes[s][0];
    const int64_t cols = shapes[s][1];
    const int64_t n = muon_min(rows, cols);
    const double norm = sqrt((double)(n * (n + 1) * (2 * n + 1)) / 6);
    float gradient[9 * 17] = {0};
    float expected[9 * 17] = {0};
    for (int64_t i = 0; i < n; i++) {
      const int64_t at = (rows - 1 - i) * cols + (2 * i) % cols;
      gradient[at] = (float)(i + 1);
      expected[at] = (float)(-sqrt(fmax(1, (double)rows / (double)cols)) *
                             jordan_gain((double)(i + 1) / norm));
    }
    model *m = model_create(rig);
    model_add_chunk(m, jordan_matrix("w", rows, cols), 1);
    OK(model_start(m));
    step_with(m, gradient);
    EXPECT_WEIGHT(m, 0, expected, CLOSE);
    model_destroy(m);
  }
}

static void momentum_stays_fp32_beside_bf16_weights(const test_rig *rig) {
  const float ones[] = {1, 1, 1, 1};
  muon_parameter p = jordan_matrix("w", 2, 2);
  p.weight_type = p.gradient_type = MUON_BF16;
  model *m = model_create(rig);
  model_add_chunk(m, p, 0);
  m->groups[0].momentum = 0.9;
  OK(model_start(m));
  step_with(m, ones);
  float momentum[4];
  model_read_state(m, "w", MUON_FIELD_MOMENTUM, 2, p.shape, momentum);
  for (int i = 0; i < 4; i++) EXPECT(momentum[i] == 0.1F, "the momentum is %.9g", momentum[i]);
  EXPECT_GRADIENT(m, 0, ones, 0);
  model_destroy(m);
}

static model *expert_model(const test_rig *rig, int64_t experts, int32_t axis, int64_t cap) {
  muon_parameter stack = jordan_matrix("experts", experts, 16);
  stack.dims = 3;
  stack.shape[2] = 24;
  model *m = model_create(rig);
  model_add_chunk(m, stack, axis);
  m->config.workspace_bytes = cap;
  return m;
}

static void scratch_does_not_grow_with_the_experts(const test_rig *rig) {
  const int64_t owners = rig->services > 0 ? rig->services : rig->trainers;
  model *m = expert_model(rig, 8 * owners, 1, 1000);
  REFUSED(model_start(m), "too small for one matrix");
  do {
    m->config.workspace_bytes += m->config.workspace_bytes / 16;
  } while (model_start(m) != MUON_OK && strstr(muon_last_error(), "too small"));
  const int64_t cap = m->config.workspace_bytes;
  model *many = expert_model(rig, 800 * owners, 1, cap);
  OK(model_start(many));
  const muon_stats totals = model_totals(many);
  EXPECT(totals.workspace_bytes == cap && model_totals(m).workspace_bytes == cap,
         "the scratch is %ld bytes under a cap of %ld", totals.workspace_bytes, cap);
  EXPECT(totals.state_bytes == 4 * parameter_elements(&many->pieces[0].parameter),
         "the state is %ld bytes", totals.state_bytes);
  model_destroy(m);
  model_destroy(many);
}

static void a_replicated_mesh_does_each_matrix_once(const test_rig *rig) {
  static const char *const names[] = {"a", "b", "c", "d"};
  model *m = model_create(rig);
  const muon_box row = {.offset = {rig->rank % 2}, .extent = {1, 2}};
  for (int32_t i = 0; i < 4; i++) model_add(m, jordan_matrix(names[i], 2, 2), row, 0);
  OK(model_start(m));
  step_with(m, A);
  for (int32_t i = 0; i < 4; i++) EXPECT_WEIGHT(m, i, MINUS_U, CLOSE);
  EXPECT(model_totals(m).orthogonalized == 4, "a matrix was orthogonalized twice");
  model_destroy(m);
}

static void whole_experts_send_nothing(const test_rig *rig) {
  model *m = expert_model(rig, 2 * (int64_t)rig->trainers, 0, 0);
  m->config.mixed = true;
  OK(model_start(m));
  float *gradient = random_values(1, parameter_elements(&m->pieces[0].parameter), MUON_F32);
  step_with(m, gradient);
  const muon_stats totals = model_totals(m);
  EXPECT(totals.sent_bytes == 0 && totals.orthogonalized == 2 * (int64_t)rig->trainers,
         "%ld bytes were sent", totals.sent_bytes);
  free(gradient);
  model_destroy(m);
}

static void steps_leave_the_gradients_alone(const test_rig *rig) {
  model *m = small_model(rig, 0);
  model_add_chunk(
      m, (muon_parameter){.name = "bias", .dims = 1, .shape = {4}, .cut = MUON_CUT_PASSIVE}, -1);
  m->groups[0] = (muon_group){.momentum = 0.95, .nesterov = true};
  m->config.max_grad_norm = 1;
  OK(model_start(m));
  for (int step = 0; step < 3; step++) {
    step_with(m, A);
    EXPECT(fabs(m->verdict.grad_norm - sqrt(50)) < 1e-9, "the norm is %g", m->verdict.grad_norm);
    for (int32_t i = 0; i < 2; i++) {
      EXPECT_GRADIENT(m, i, A, 0);
      EXPECT_WEIGHT(m, i, ZEROS, 0);
    }
  }
  model_destroy(m);
}

const test case_tests[] = {TEST(shards_are_orthogonalized_together, 1),
                           TEST(padding_reaches_the_tiled_kernels, 1),
                           TEST(every_matrix_is_updated_once, 1),
                           TEST(partial_gradients_are_averaged_first, 2),
                           TEST(a_parameter_without_gradient_keeps_its_bits, 1),
                           TEST(an_expert_that_one_rank_used_is_updated_on_all, 2),
                           TEST(experts_of_a_stack_are_normalized_apart, 1),
                           TEST(fused_blocks_are_normalized_apart, 1),
                           TEST(the_scale_comes_from_the_logical_matrix, 1),
                           TEST(each_group_follows_its_own_changing_rate, 1),
                           TEST(clipping_and_unscaling_act_on_the_gradient, 1),
                           TEST(the_update_ignores_the_scale_of_the_gradient, 1),
                           TEST(one_infinity_skips_the_step_everywhere, 1),
                           TEST(odd_shapes_give_the_reference_result, 1),
                           TEST(momentum_stays_fp32_beside_bf16_weights, 1),
                           TEST(scratch_does_not_grow_with_the_experts, 1),
                           TEST(a_replicated_mesh_does_each_matrix_once, 2),
                           TEST(whole_experts_send_nothing, 1),
                           TEST(steps_leave_the_gradients_alone, 1),
                           {0}};
