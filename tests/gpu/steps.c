/* What only a GPU's step does, through the public calls: the last product moves local fp32 weights,
 * and an update that the band rules out is redone. Each test runs on the checking device and on
 * CUDA. */
#include "method/method.h"
#include "support/matrix.h"

#define ON_GPU_PATHS(name)                                                                         \
  static void name(muon_device *device);                                                           \
  Test(checking, name, .fini = fixture_end) { name(fixture_device(MUON_DEVICE_CHECKING, 1)); }     \
  Test(steps, name, .fini = fixture_end) { name(fixture_device(MUON_DEVICE_CUDA, 1)); }            \
  static void name(muon_device *device)

enum { MATRICES = 3, ROWS = 136, COLS = 200, FEW_JOBS = 16, MOST_JOBS = 128 };

static float *floats_of(muon_device *device, matrix values, int64_t offset) {
  float *memory = device_memory(device, 4 * (values.rows * values.cols + offset));
  matrix_write(device, values, memory + offset, MUON_F32, values.cols);
  return memory + offset;
}

static const muon_group GROUPS[] = {{.lr = 0.5, .weight_decay = 0.2},
                                    {.lr = 0.1, .weight_decay = 1}};

typedef struct problem {
  matrix weights[MATRICES];
  matrix gradients[MATRICES];
} problem;

static problem draw_problem(bool tall) {
  problem in;
  for (int i = 0; i < MATRICES; i++) {
    in.weights[i] = matrix_gaussian(tall ? COLS : ROWS, tall ? ROWS : COLS);
    in.gradients[i] = matrix_scaled(i == 0 && tall ? 0 : 1 + i,
                                    matrix_gaussian(in.weights[i].rows, in.weights[i].cols));
  }
  return in;
}

/* Steps on separate parameters in two groups. A weight that starts one float off a multiple of
 * 16 bytes keeps the whole batch from being moved by the product. Unless `rms` is NULL, the metrics
 * are asked for after each step, and it gets those of the updates. */
static void step(muon_device *device, const problem *in, int steps, int64_t offset, matrix *results,
                 double rms[][MATRICES]) {
  static const char *const names[MATRICES] = {"a", "b", "c"};
  const matrix *weights = in->weights;
  muon_piece pieces[MATRICES];
  muon_gradient given[MATRICES];
  for (int i = MATRICES - 1; i >= 0; i--) {
    pieces[i] = (muon_piece){.parameter = {names[i],
                                           2,
                                           {weights[i].rows, weights[i].cols},
                                           .method.method = MUON_METHOD_GRAM_RATIONAL},
                             .whole = true,
                             .group = i / 2,
                             .weight.data = floats_of(device, weights[i], i == 1 ? offset : 0)};
    given[i] = (muon_gradient){.tensor.data = floats_of(device, in->gradients[i], 0)};
  }
  const muon_config config = {.size = sizeof config, .device = device->kind};
  muon_world *world = NULL;
  muon_optimizer *optimizer = NULL;
  OK(muon_world_create_linked(NULL, NULL, &world));
  OK(muon_optimizer_create(world, &config, pieces, MATRICES, &optimizer));
  for (int s = 0; s < steps; s++) {
    const muon_metrics *metrics = NULL;
    int64_t count = 0;
    OK(muon_step(optimizer, &(muon_step_args){GROUPS, 2, given}, NULL));
    if (rms) OK(muon_metrics_gather(optimizer, 1, NULL, &metrics, &count));
    for (int64_t i = 0; i < count; i++) rms[s][i] = metrics[i].update_rms;
  }
  cr_expect_eq(muon_stats_get(optimizer).redone, 0);
  for (int i = 0; i < MATRICES; i++)
    results[i] = matrix_read(device, weights[i].rows, weights[i].cols, pieces[i].weight.data,
                             MUON_F32, weights[i].cols);
  OK(muon_world_destroy(world));
}

ON_GPU_PATHS(the_last_product_moves_weights_as_a_separate_pass_does) {
  for (int tall = 0; tall < 2; tall++) {
    const problem in = draw_problem(tall);
    matrix fused[MATRICES];
    matrix apart[MATRICES];
    step(device, &in, 1, 0, fused, NULL);
    step(device, &in, 1, 1, apart, NULL);
    /* The separate pass reads an update that was rounded to fp16. */
    for (int i = 0; i < MATRICES; i++)
      cr_expect(matrix_distance(fused[i], apart[i]) < 2e-4, "matrix %d", i);
    cr_expect(matrix_distance(fused[1], apart[1]) > 1e-5, "the product did not move the weights");
  }
}

ON_GPU_PATHS(the_metrics_measure_each_update_and_change_no_bit) {
  for (int variant = 0; variant < 3; variant++) {
    const problem in = draw_problem(variant == 1);
    matrix plain[MATRICES];
    matrix measured[MATRICES];
    double rms[2][MATRICES] = {0};
    step(device, &in, 2, variant == 2, plain, NULL);
    step(device, &in, 2, variant == 2, measured, rms);
    for (int i = 0; i < MATRICES; i++) {
      cr_expect(matrix_distance(measured[i], plain[i]) == 0, "variant %d, matrix %d", variant, i);
      /* Without momentum, both steps take the same update. */
      const double lr = GROUPS[i / 2].lr, decay = 1 - lr * GROUPS[i / 2].weight_decay;
      const double expected = matrix_norm(matrix_sum(decay * decay, in.weights[i], -1, plain[i])) /
                              (lr * (1 + decay) * sqrt(ROWS * COLS));
      for (int s = 0; s < 2; s++)
        cr_expect(fabs(rms[s][i] - expected) < 1e-6, "variant %d, step %d: %.8g, not %.8g", variant,
                  s, rms[s][i], expected);
    }
  }
}

/* ---- Faults that the start-up test has missed ---- */

static const muon_algebra *sound;
static float wrong_factor;

/* Scales the second matrix's part of the last symmetric product or of the update, except in a
 * repair. */
static muon_status faulty_product(const muon_work *work, const muon_product *product) {
  muon_work victim = *work;
  victim.count = 1;
  const bool applies = work->jobs->weight.data && !work->jobs->rules.moments;
  const bool last = applies ? product->d.rows == ROWS + MUON_SAMPLES
                            : product->delivery.target == MUON_TO_UPDATES;
  if (!last || work->library_only) return sound->product(work, product);
  muon_stack a = product->a;
  a.data = (char *)a.data + a.stride * muon_dtype_bytes(a.type);
  MUON_TRY(sound->combine(&victim, &a, &(muon_sum){{{wrong_factor, a}}}, 0));
  /* Few small matrices then take the Hopper kernel in several launches, on any GPU. */
  muon_work all = *work;
  all.as_if_large |= work->count <= FEW_JOBS;
  return sound->product(&all, product);
}

static void run_jobs(muon_device *device, muon_method method, const muon_job *jobs, int64_t count,
                     muon_outcome *outcome) {
  muon_recipe recipe;
  OK(muon_recipe_resolve(&(muon_method_options){.method = method}, device->kind, ROWS,
                         jobs->update.row_stride, &recipe));
  const muon_footprint footprint = muon_recipe_footprint(device, &recipe, count);
  const muon_batch batch = {.recipe = &recipe,
                            .jobs = jobs,
                            .count = count,
                            .kept = device_memory(device, footprint.kept_bytes),
                            .scratch = device_memory(device, footprint.scratch_bytes),
                            .flags = pinned_memory(device, count * (int64_t)sizeof(int32_t)),
                            .event = device_event(device)};
  const muon_device_table *usual = device->table;
  muon_device_table table = *usual;
  muon_algebra algebra = *(sound = usual->algebra);
  algebra.product = faulty_product;
  table.algebra = &algebra;
  device->table = &table;
  OK(muon_batch_start(device, &batch));
  OK(muon_batch_finish(device, &batch, 60000, outcome));
  device->table = usual;
}

/* Returns the second of two matrices' results: its update, or its weight after a step. */
static matrix run_batch(muon_device *device, muon_method method, const matrix *inputs,
                        const matrix *weight, muon_outcome *outcome, double *squares) {
  muon_job jobs[2];
  for (int i = 0; i < 2; i++) {
    jobs[i] =
        (muon_job){.gradient = {floats_of(device, inputs[i], 0), MUON_F32, COLS, 1},
                   .gradient_scale = 1,
                   .update = {floats_of(device, inputs[i], 0), MUON_F32, COLS, 1},
                   .weight = {weight ? floats_of(device, *weight, 0) : NULL, MUON_F32, COLS, 1},
                   .decay = 0.5F,
                   .rate = -1,
                   .update_squares = device_memory(device, sizeof *squares)};
  }
  run_jobs(device, method, jobs, 2, outcome);
  *squares = *(double *)downloaded(device, jobs[1].update_squares, sizeof *squares);
  return matrix_read(device, ROWS, COLS, weight ? jobs[1].weight.data : jobs[1].update.data,
                     MUON_F32, COLS);
}

static void expect_redone(muon_device *device, muon_method method, float factor, bool applies) {
  const matrix inputs[2] = {matrix_gaussian(ROWS, COLS), matrix_gaussian(ROWS, COLS)};
  const matrix weight = matrix_gaussian(ROWS, COLS);
  wrong_factor = factor;
  muon_outcome outcome = {0};
  double squares = 0;
  const matrix result =
      run_batch(device, method, inputs, applies ? &weight : NULL, &outcome, &squares);
  cr_expect(outcome.redone == 1 && outcome.dropped == 0, "%s times %g: %ld redone, %ld dropped",
            muon_method_name(method), factor, outcome.redone, outcome.dropped);
  const svd input = matrix_svd(inputs[1]);
  const matrix update = applies ? matrix_sum(0.5, weight, -1, result) : result;
  const double error =
      matrix_spectral_norm(matrix_sum(1, update, -1, matrix_product(input.left, input.right)));
  cr_expect(error < 0.25, "%s times %g is off by %g", muon_method_name(method), factor, error);
  cr_expect(fabs(sqrt(squares) / matrix_norm(update) - 1) < 1e-5, "its squares are %g", squares);
}

ON_GPU_PATHS(an_update_whose_norm_the_band_rules_out_is_redone_and_counted) {
  for (muon_method method = MUON_METHOD_GRAM_NS; muon_method_name(method); method++)
    expect_redone(device, method, method == MUON_METHOD_STREAMING_POWER ? 2.2F : 1.4F, false);
  expect_redone(device, MUON_METHOD_GRAM_RATIONAL, 1e-3F, false);
}

ON_GPU_PATHS(a_weight_whose_update_is_ruled_out_decays_once_and_takes_the_redone_one) {
  expect_redone(device, MUON_METHOD_GRAM_RATIONAL, 1.5F, true);
  expect_redone(device, MUON_METHOD_GRAM_RATIONAL, 1e-3F, true);
  expect_redone(device, MUON_METHOD_GRAM_RATIONAL, __builtin_nanf(""), true);
}

/* ---- The rules, which a Hopper product carries ---- */

/* Each has the same values, in memory of its own. */
static void make_twins(muon_device *device, int64_t count, int64_t cols,
                       muon_job twins[2][MOST_JOBS]) {
  uint16_t *updates = device_memory(device, 2L * 2 * count * ROWS * cols);
  for (int64_t i = 0; i < count; i++) {
    const matrix weight = matrix_gaussian(ROWS, cols);
    const matrix moments = matrix_gaussian(1, cols);
    float *gradient = floats_of(device, matrix_gaussian(ROWS, cols), 0);
    for (int64_t twin = 0; twin < 2; twin++) {
      twins[twin][i] = (muon_job){
          .gradient = {gradient, MUON_F32, cols, 1},
          .gradient_scale = 1,
          .update = {updates + (twin * count + i) * ROWS * cols, MUON_F16, cols, 1},
          .weight = {floats_of(device, weight, 0), MUON_F32, cols, 1},
          .decay = 0.5F,
          .rate = -0.25F,
          .rules = {i % 4 < 2 ? floats_of(device, moments, 0) : NULL, 0.5F, 0.5F,
                    .by_columns = i % 2, .cautious = i % 3 == 1, .hyperball = i % 3 == 2},
          .update_squares = device_memory(device, sizeof(double))};
    }
  }
}

static void expect_rules_once(muon_device *device, int64_t count, int64_t cols) {
  muon_job twins[2][MOST_JOBS];
  muon_job bare[MOST_JOBS];
  make_twins(device, count, cols, twins);
  for (int i = 0; i < count; i++)
    bare[i] = (muon_job){twins[1][i].gradient, 1, .update = twins[1][i].update};
  muon_outcome outcome = {0};
  wrong_factor = 1.5F;
  run_jobs(device, MUON_METHOD_GRAM_RATIONAL, twins[0], count, &outcome);
  run_jobs(device, MUON_METHOD_GRAM_RATIONAL, bare, count, &outcome);
  cr_expect(outcome.redone == 2 && outcome.dropped == 0);
  /* There is room for the factors of a few matrices at a time. */
  const muon_work work = {device, count, twins[1], .spare = device_memory(device, 5L * 4 * cols),
                          .spare_bytes = 5L * 4 * cols};
  OK(device->table->algebra->apply_updates(&work, ROWS, cols));
  for (int i = 0; i < count; i++) {
    const muon_job *a = &twins[0][i], *b = &twins[1][i];
    const struct {
      void *a, *b;
      int64_t bytes;
    } results[] = {{a->weight.data, b->weight.data, 4L * ROWS * cols},
                   {a->rules.moments, b->rules.moments, 4L * cols},
                   {a->update_squares, b->update_squares, sizeof(double)}};
    for (int r = 0; r < 3; r++)
      cr_expect(!results[r].a || memcmp(downloaded(device, results[r].a, results[r].bytes),
                                        downloaded(device, results[r].b, results[r].bytes),
                                        (size_t)results[r].bytes) == 0,
                "result %d of matrix %d differs", r, i);
    const double squares = *(double *)downloaded(device, a->update_squares, sizeof squares);
    cr_expect(squares > 0.7 * ROWS && squares < 1.4 * ROWS, "matrix %d has squares of %g", i,
              squares);
  }
}

ON_GPU_PATHS(each_matrix_takes_its_rules_once_and_a_redone_one_only_afterwards) {
  expect_rules_once(device, FEW_JOBS, COLS);
}

/* On a real GPU, every multiprocessor has blocks of a launch that carries a pass. */
Test(large, a_full_grid_carries_the_rules) {
  expect_rules_once(fixture_device(MUON_DEVICE_CUDA, 1), MOST_JOBS, 1280);
}
