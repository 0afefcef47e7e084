/* State, fallbacks, and the promise that the CPU's bits depend on values and recipe alone. */
#include "device/cpu/cpu.h"
#include "harness.h"

#include <fenv.h>
#include <math.h>
#include <omp.h>

static muon_job stateful_job(muon_device *device, const muon_recipe *recipe, matrix gradient) {
  muon_job job = job_for(device, gradient);
  job.beta = 0.95F;
  job.one_minus_beta = 0.05F;
  job.eps = 1e-7F;
  job.nesterov = true;
  job.momentum = zero_floats(device, recipe->rows * recipe->cols);
  job.state = zero_floats(device, muon_recipe_state_floats(recipe));
  return job;
}

static matrix two_steps(muon_device *device, const muon_recipe *recipe, const muon_job *jobs,
                        int64_t count) {
  for (int step = 0; step < 2; step++) run_jobs(device, recipe, jobs, count);
  return update_of(device, recipe, &jobs[count - 1]);
}

ON_HOST(cpu, bits_depend_on_values_and_recipe_alone) {
  static const int64_t shapes[][2] = {{9, 17}, {200, 70}, {400, 701}};
  muon_device *one = fixture_device(MUON_DEVICE_CPU, 1);
  muon_device *three = fixture_device(MUON_DEVICE_CPU, 3);
  for (int64_t i = 0; i < COUNT_OF(shapes) * METHOD_COUNT; i++) {
    const int64_t rows = shapes[i / METHOD_COUNT][0];
    const int64_t cols = shapes[i / METHOD_COUNT][1];
    const muon_recipe recipe =
        recipe_for(one, (muon_method_options){.method = all_methods[i % METHOD_COUNT]}, rows, cols);
    const matrix x = matrix_rounded(matrix_gaussian(rows, cols), MUON_BF16);
    muon_job jobs[3] = {stateful_job(one, &recipe, x)};
    const matrix expected = two_steps(one, &recipe, jobs, 1);

    jobs[0] = stateful_job(three, &recipe, x);
    cr_expect(matrix_distance(two_steps(three, &recipe, jobs, 1), expected) == 0, "tiles, case %ld",
              i);

    for (int j = 0; j < 3; j++) jobs[j] = stateful_job(three, &recipe, matrix_gaussian(rows, cols));
    uint16_t *halves = device_memory(three, 2 * (cols * (rows + 1) + 1));
    matrix_write(three, matrix_transposed(x), halves + 1, MUON_BF16, rows + 1);
    jobs[2].gradient = (muon_view){halves + 1, MUON_BF16, 1, rows + 1};
    cr_expect(matrix_distance(two_steps(three, &recipe, jobs, 3), expected) == 0,
              "a batch, case %ld", i);
    fixture_release();
  }
}

ON_HOST(cpu, the_callers_modes_and_threads_neither_matter_nor_change) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 2);
  const muon_recipe recipe = recipe_for(device, (muon_method_options){0}, 300, 900);
  const muon_job job = job_for(device, matrix_gaussian(300, 900));
  const matrix expected = two_steps(device, &recipe, &job, 1);
  omp_set_num_threads(5);
  fesetround(FE_UPWARD);
  run_jobs(device, &recipe, &job, 1);
  const volatile float tiny = 0x1p-126F;
  cr_expect(omp_get_max_threads() == 5 && tiny / 2 > 0 && 1 + tiny > 1);
  fesetround(FE_TONEAREST);
  cr_expect(matrix_distance(update_of(device, &recipe, &job), expected) == 0);
}

/* More matrices than one launch of a GPU's passes takes. */
ON_EACH_DEVICE(each_matrix_of_a_long_batch_is_normalized_alone) {
  enum { COUNT = 130 };
  const muon_method_options options = {.method = MUON_METHOD_NEWTON_SCHULZ, .steps = 1};
  const muon_recipe recipe = recipe_for(device, options, 65, 65);
  const matrix x = matrix_gaussian(65, 65);
  const matrix expected = run_method(device, options, x);
  muon_job jobs[COUNT];
  for (int i = 0; i < COUNT; i++) jobs[i] = job_for(device, matrix_scaled(pow(1.1, i), x));
  run_jobs(device, &recipe, jobs, COUNT);
  for (int i = 0; i < COUNT; i += 3) {
    const matrix error = matrix_sum(1, update_of(device, &recipe, &jobs[i]), -1, expected);
    cr_expect(matrix_norm(error) < 2e-3 * matrix_norm(expected), "matrix %d", i);
  }
}

ON_EACH_DEVICE(an_idle_matrix_fades_to_zero_and_comes_back) {
  for (int m = 0; m < METHOD_COUNT; m++) {
    const matrix x = matrix_gaussian(70, 100);
    const muon_recipe recipe =
        recipe_for(device, (muon_method_options){.method = all_methods[m]}, 70, 100);
    muon_job job = stateful_job(device, &recipe, x);
    job.beta = job.one_minus_beta = 1e-4F;
    run_jobs(device, &recipe, &job, 1);
    job.gradient_scale = 0;
    for (int step = 0; step < 12; step++) {
      cr_assert(run_jobs(device, &recipe, &job, 1).dropped == 0);
      const double norm = matrix_spectral_norm(update_of(device, &recipe, &job));
      cr_assert(step == 11 ? norm == 0 : norm < (step < 3 ? 2 : 1e-4), "%s, step %d: %g",
                muon_method_name(all_methods[m]), step, norm);
    }
    job.gradient_scale = 1;
    run_jobs(device, &recipe, &job, 1);
    const svd input = matrix_svd(x);
    expect_in_band(all_methods[m], &input, update_of(device, &recipe, &job), "a return");
  }
}

ON_EACH_DEVICE(streaming_power_starts_at_the_first_nonzero_step_and_follows_a_drift) {
  const muon_method_options options = {.method = MUON_METHOD_STREAMING_POWER};
  const matrix start = real_momentum(3);
  const muon_recipe recipe = recipe_for(device, options, start.rows, start.cols);
  muon_job job = job_for(device, matrix_zeros(start.rows, start.cols));
  job.state = zero_floats(device, muon_recipe_state_floats(&recipe));
  run_jobs(device, &recipe, &job, 1);
  for (int step = 0; step < 6; step++) {
    const matrix other = real_momentum(4);
    const matrix x =
        matrix_sum(1 / matrix_norm(start), start, 0.01 * step / matrix_norm(other), other);
    job.gradient = job_for(device, x).gradient;
    cr_expect(run_jobs(device, &recipe, &job, 1).redone == 0);
    const matrix update = update_of(device, &recipe, &job);
    if (step == 0) cr_expect(matrix_distance(update, run_method(device, options, x)) < 1e-4);
    const svd input = matrix_svd(x);
    expect_in_band(options.method, &input, update, "a drifting momentum");
  }
}

ON_EACH_DEVICE(streaming_power_settles_on_low_rank_and_steep_spectra) {
  const matrix inputs[] = {real_momentum(0), with_spectrum(400, 500, (double[8]){1}, 8)};
  for (int64_t i = 0; i < COUNT_OF(inputs); i++) {
    const muon_recipe recipe =
        recipe_for(device, (muon_method_options){.method = MUON_METHOD_STREAMING_POWER},
                   inputs[i].rows, inputs[i].cols);
    muon_job job = job_for(device, inputs[i]);
    job.state = zero_floats(device, muon_recipe_state_floats(&recipe));
    run_jobs(device, &recipe, &job, 1);
    /* A real tensor core may truncate enough for the audit to refuse a G of low rank. */
    for (int step = 0; step < 10; step++)
      cr_expect(run_jobs(device, &recipe, &job, 1).redone == 0 || device->kind == MUON_DEVICE_CUDA);
    const svd input = matrix_svd(inputs[i]);
    expect_in_band(recipe.method, &input, update_of(device, &recipe, &job), "a steady input");
  }
}

ON_EACH_DEVICE(streaming_power_catches_up_with_a_new_momentum) {
  const muon_recipe recipe =
      recipe_for(device, (muon_method_options){.method = MUON_METHOD_STREAMING_POWER}, 256, 768);
  float *state = zero_floats(device, muon_recipe_state_floats(&recipe));
  for (int64_t i = 2; i < REAL_MOMENTA; i++) {
    const matrix x = real_momentum(i);
    muon_job job = job_for(device, x);
    job.state = state;
    run_jobs(device, &recipe, &job, 1);
    const svd input = matrix_svd(x);
    expect_in_band(recipe.method, &input, update_of(device, &recipe, &job), "an unrelated input");
  }
}

/* ---- Fallbacks ---- */

static const muon_algebra *sound_algebra;
static const void *victim;

/* Negates the leaves of the job that has the victim's gradient. */
static muon_status failing_cholesky(const muon_work *work, const muon_leaf *given) {
  const muon_stack *a = &given->a;
  for (int64_t i = 0; i < work->count; i++) {
    if (work->jobs[i].gradient.data != victim) continue;
    muon_work alone = *work;
    alone.count = 1;
    muon_stack leaf = *a;
    leaf.data = muon_stack_floats(a, i);
    MUON_TRY(sound_algebra->combine(&alone, &leaf, &(muon_sum){.terms = {{-1, leaf}}}, 0));
  }
  return sound_algebra->inverse_cholesky(work, given);
}

static muon_status failing_sum(const muon_work *work, const muon_inverses *given) {
  static const float negative[MUON_MAX_INVERSES] = {-1};
  muon_inverses inverses = *given;
  if (work->jobs->gradient.data == victim) inverses.shifts = negative;
  return sound_algebra->sum_inverses(work, &inverses);
}

/* Gives the device a copy of its algebra, for the test to change. */
static muon_algebra *intercept(muon_device *device) {
  static muon_algebra algebra;
  static muon_device_table table;
  sound_algebra = device->table->algebra;
  algebra = *sound_algebra;
  table = *device->table;
  table.algebra = &algebra;
  device->table = &table;
  for (int32_t i = 0; device->kind == MUON_DEVICE_CPU && i < device->threads; i++) {
    ((muon_cpu *)device)->workers[i].base.table = &table;
  }
  return &algebra;
}

static muon_dtype last_type;

static muon_status watched_prepare(const muon_work *work, const muon_stack *x, float norm,
                                   bool advance) {
  last_type = x->type;
  return sound_algebra->prepare(work, x, norm, advance);
}

static muon_dtype type_used(muon_device *device, matrix x) {
  const svd input = matrix_svd(x);
  expect_in_band(MUON_METHOD_AUTO, &input, run_method(device, (muon_method_options){0}, x),
                 "a choice of type");
  return last_type;
}

ON_HOST(cpu, bf16_is_kept_for_real_momenta_and_refused_where_it_would_show) {
  if (!muon_cpu_has_bf16()) cr_skip_test("this processor has no bf16 products");
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  muon_algebra *algebra = intercept(device);
  algebra->prepare = watched_prepare;
  algebra->fast_half = muon_cpu_has_bf16; /* as with AMX */
  const svd real = matrix_svd(real_momentum(0));
  cr_expect(type_used(device, with_spectrum(400, 700, real.values, real.count)) == MUON_BF16);
  cr_expect(type_used(device, matrix_gaussian(1024, 256)) == MUON_BF16);
  /* Too few directions for rounding X, and then too many large ones for the sketch. */
  cr_expect(type_used(device, with_spectrum(256, 1024, (double[16]){1}, 16)) == MUON_F32);
  cr_expect(type_used(device, with_spectrum(256, 1024, (double[4]){1}, 4)) == MUON_F32);
}

/* A second batch runs over the scratch memory before the first is finished. */
static void expect_redone(muon_device *device, muon_method_options options, int64_t rows,
                          int64_t cols) {
  const muon_recipe recipe = recipe_for(device, options, rows, cols);
  matrix inputs[4];
  muon_job jobs[4];
  for (int i = 0; i < 4; i++) {
    inputs[i] = matrix_scaled(1 + 0.4 * i, matrix_gaussian(rows, cols));
    jobs[i] = stateful_job(device, &recipe, inputs[i]);
  }
  victim = jobs[1].gradient.data;
  muon_batch batches[2] = {batch_for(device, &recipe, jobs, 2),
                           batch_for(device, &recipe, jobs + 2, 2)};
  batches[1].scratch = batches[0].scratch;
  muon_outcome outcome = {0};
  for (int i = 0; i < 2; i++) OK(muon_batch_start(device, &batches[i]));
  for (int i = 0; i < 2; i++) OK(muon_batch_finish(device, &batches[i], 60000, &outcome));
  cr_expect(outcome.redone == 1 && outcome.dropped == 0, "%ld redone", outcome.redone);
  for (int i = 0; i < 4; i++) {
    const svd input = matrix_svd(inputs[i]);
    const matrix update = update_of(device, &recipe, &jobs[i]);
    expect_in_band(recipe.method, &input, update, "a fallback");
    if (options.tolerance != 0) cr_expect(accuracy_of(&input, update).error < options.tolerance);
    const matrix momentum = matrix_read(device, rows, cols, jobs[i].momentum, MUON_F32, cols);
    cr_expect(matrix_distance(momentum, matrix_scaled(0.05, inputs[i])) < 1e-6);
  }
}

ON_EACH_DEVICE(a_failed_factorization_is_redone_and_counted) {
  muon_algebra *algebra = intercept(device);
  algebra->inverse_cholesky = failing_cholesky;
  if (algebra->sum_inverses) algebra->sum_inverses = failing_sum;
  expect_redone(device, (muon_method_options){.method = MUON_METHOD_GRAM_RATIONAL}, 30, 40);
  expect_redone(device, (muon_method_options){.method = MUON_METHOD_GRAM_RATIONAL}, 1024, 256);
  expect_redone(device, (muon_method_options){.tolerance = 0.001F}, 70, 150);
  expect_redone(device, (muon_method_options){.method = MUON_METHOD_STREAMING_POWER}, 140, 200);
}

static muon_status failing_lanes(const muon_work *work, const muon_inverses *given) {
  static const float negative[MUON_MAX_INVERSES] = {-1};
  muon_inverses inverses = *given;
  inverses.shifts = negative;
  return sound_algebra->lanes->algebra.sum_inverses(work, &inverses);
}

ON_HOST(cpu, a_failed_factorization_in_a_lane_is_tried_again_alone) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  muon_algebra *algebra = intercept(device);
  if (!algebra->lanes || algebra->lanes->width(device, 20, 30) == 0)
    cr_skip_test("this processor has no kernels for lanes");
  static muon_lanes lanes;
  lanes = *algebra->lanes;
  lanes.algebra.sum_inverses = failing_lanes;
  algebra->lanes = &lanes;
  algebra->inverse_cholesky = failing_cholesky;
  algebra->sum_inverses = failing_sum;
  expect_redone(device, (muon_method_options){0}, 20, 30);
}

ON_EACH_DEVICE(an_update_that_is_not_finite_is_dropped) {
  const matrix x = matrix_gaussian(70, 80);
  muon_recipe recipe =
      recipe_for(device, (muon_method_options){.method = MUON_METHOD_GRAM_NS}, 70, 80);
  recipe.coefficients[4][0] = 1e30F;
  const muon_job job = job_for(device, x);
  cr_expect(run_jobs(device, &recipe, &job, 1).dropped == 1);
  cr_expect(matrix_distance(update_of(device, &recipe, &job), matrix_zeros(70, 80)) == 0);
}

ON_EACH_DEVICE(an_input_of_zeros_keeps_the_basis_and_has_singular_values_of_zero) {
  const int64_t n = 12;
  const muon_recipe recipe =
      recipe_for(device, (muon_method_options){.method = MUON_METHOD_STREAMING_POWER}, n, 20);
  muon_job job = job_for(device, matrix_gaussian(n, 20));
  cr_assert(muon_recipe_state_floats(&recipe) == n * n + n);
  job.state = zero_floats(device, n * n + n);
  run_jobs(device, &recipe, &job, 1);
  const matrix expected = matrix_read(device, n + 1, n, job.state, MUON_F32, n);
  cr_assert(AT(expected, n, 0) > 0);
  for (int64_t i = 0; i < n; i++) AT(expected, n, i) = 0;
  job.gradient_scale = 0;
  run_jobs(device, &recipe, &job, 1);
  cr_expect(matrix_distance(matrix_read(device, n + 1, n, job.state, MUON_F32, n), expected) == 0);
}

ON_EACH_DEVICE(streaming_power_recovers_from_a_damaged_basis) {
  const matrix x = matrix_gaussian(70, 150);
  const svd input = matrix_svd(x);
  const muon_recipe recipe =
      recipe_for(device, (muon_method_options){.method = MUON_METHOD_STREAMING_POWER}, 70, 150);
  muon_job job = job_for(device, x);
  job.state = device_memory(device, muon_recipe_state_floats(&recipe) * (int64_t)sizeof(float));
  cr_expect(run_jobs(device, &recipe, &job, 1).dropped == 0);
  expect_in_band(recipe.method, &input, update_of(device, &recipe, &job), "a basis of NaN");
}

ON_EACH_DEVICE(footprints_are_aligned_and_never_shrink) {
  for (int m = 0; m < METHOD_COUNT; m++) {
    const muon_recipe recipe =
        recipe_for(device, (muon_method_options){.method = all_methods[m]}, 1001, 333);
    muon_footprint last = {0};
    for (int64_t count = 1; count < 20; count++) {
      const muon_footprint next = muon_recipe_footprint(device, &recipe, count);
      cr_assert(next.kept_bytes >= last.kept_bytes && next.scratch_bytes >= last.scratch_bytes);
      cr_assert(next.kept_bytes % MUON_ALIGNMENT == 0 && next.scratch_bytes % MUON_ALIGNMENT == 0);
      last = next;
    }
  }
}
