#include "harness.h"

#include "format/safetensors.h"
#include "method/rational.h"

#include <math.h>
#include <stdio.h>

const muon_method all_methods[METHOD_COUNT] = {MUON_METHOD_GRAM_NS, MUON_METHOD_GRAM_RATIONAL,
                                               MUON_METHOD_STREAMING_POWER,
                                               MUON_METHOD_NEWTON_SCHULZ};
const float jordan[3] = {3.4445F, -4.7750F, 2.0315F};

muon_recipe recipe_for(const muon_device *device, muon_method_options options, int64_t rows,
                       int64_t cols) {
  muon_recipe recipe;
  OK(muon_recipe_resolve(&options, device->kind, rows, cols, &recipe));
  return recipe;
}

muon_job job_for(muon_device *device, matrix gradient) {
  const int64_t bytes = gradient.rows * gradient.cols * (int64_t)sizeof(float);
  const muon_job job = {.gradient = {device_memory(device, bytes), MUON_F32, gradient.cols, 1},
                        .gradient_scale = 1,
                        .update = {device_memory(device, bytes), MUON_F32, gradient.cols, 1}};
  matrix_write(device, gradient, job.gradient.data, MUON_F32, gradient.cols);
  return job;
}

float *zero_floats(muon_device *device, int64_t count) {
  const int64_t bytes = count * (int64_t)sizeof(float);
  return uploaded(device, host_memory(bytes), bytes);
}

matrix update_of(muon_device *device, const muon_recipe *recipe, const muon_job *job) {
  return matrix_read(device, recipe->rows, recipe->cols, job->update.data, job->update.type,
                     job->update.row_stride);
}

muon_batch batch_for(muon_device *device, const muon_recipe *recipe, const muon_job *jobs,
                     int64_t count) {
  const muon_footprint footprint = muon_recipe_footprint(device, recipe, count);
  return (muon_batch){.recipe = recipe,
                      .jobs = jobs,
                      .count = count,
                      .kept = device_memory(device, footprint.kept_bytes),
                      .scratch = device_memory(device, footprint.scratch_bytes),
                      .flags = pinned_memory(device, count * (int64_t)sizeof(int32_t)),
                      .event = device_event(device)};
}

muon_outcome run_jobs(muon_device *device, const muon_recipe *recipe, const muon_job *jobs,
                      int64_t count) {
  const muon_batch batch = batch_for(device, recipe, jobs, count);
  muon_outcome outcome = {0};
  OK(muon_batch_start(device, &batch));
  OK(muon_batch_finish(device, &batch, 60000, &outcome));
  return outcome;
}

matrix run_method(muon_device *device, muon_method_options options, matrix x) {
  const muon_recipe recipe = recipe_for(device, options, x.rows, x.cols);
  const muon_job job = job_for(device, x);
  cr_assert(run_jobs(device, &recipe, &job, 1).dropped == 0);
  return update_of(device, &recipe, &job);
}

double newton_schulz_value(const muon_recipe *recipe, double value) {
  for (int32_t i = 0; i < recipe->steps; i++) {
    const float *k = recipe->coefficients[i];
    value = k[0] * value + k[1] * pow(value, 3) + k[2] * pow(value, 5);
  }
  return value;
}

static double halley_value(const muon_halley *k, double s) {
  const double w = k->shift / (s * s + k->shift);
  double v[MUON_OPERANDS] = {
      [MUON_G] = s * s, [MUON_H] = k->u + k->v * w, [MUON_A] = w + k->slope * s * s + k->offset};
  if (k->step_count == 0) return s * (v[MUON_H] + k->slope * s * s);
  for (const muon_halley_step *step = k->steps; step < k->steps + k->step_count; step++) {
    double sum = step->alpha * v[step->left] * v[step->right] + step->identity;
    for (int i = 0; i < 2; i++) sum += step->terms[i].scale * v[step->terms[i].operand];
    v[step->to] = sum;
  }
  return s * v[k->steps[k->step_count - 1].to] * (k->shift != 0 ? v[MUON_H] : 1);
}

double rational_value(const muon_recipe *recipe, double value) {
  if (muon_halley_form(recipe)) return halley_value(muon_halley_form(recipe), value);
  if (recipe->form == MUON_FORM_FRACTION) return value * muon_fraction_gain(value);
  for (int32_t i = 0; i < recipe->passes.count; i++) {
    value = recipe->type == MUON_F16 ? halley_value(&recipe->passes.halleys[i], value)
                                     : value * muon_gain_of(&recipe->passes.fractions[i], value);
  }
  return value;
}

double error_above(const svd *input, matrix update, double floor) {
  const bool wide = update.rows <= update.cols;
  const matrix seen = wide ? matrix_product(matrix_transposed(input->left), update)
                           : matrix_product(input->right, matrix_transposed(update));
  matrix difference = matrix_sum(1, seen, -1, wide ? input->right : matrix_transposed(input->left));
  difference.rows = 0;
  while (difference.rows < input->count && input->values[difference.rows] >= floor)
    difference.rows++;
  return matrix_norm(difference) / sqrt((double)difference.rows);
}

accuracy accuracy_of(const svd *input, matrix update) {
  muon_recipe express;
  OK(muon_recipe_resolve(&(muon_method_options){.method = MUON_METHOD_GRAM_NS}, MUON_DEVICE_CPU, 1,
                         1, &express));
  double squares = 0;
  int64_t count = 0;
  for (; count < input->count && input->values[count] >= 1e-3; count++) {
    squares += pow(newton_schulz_value(&express, input->values[count]) - 1, 2);
  }
  return (accuracy){error_above(input, update, 1e-3), matrix_spectral_norm(update),
                    sqrt(squares / (double)count)};
}

void expect_in_band(muon_method method, const svd *input, matrix update, const char *label) {
  const accuracy a = accuracy_of(input, update);
  const bool lags = method == MUON_METHOD_STREAMING_POWER;
  const double limit = lags ? 0.25 : fmax(0.16, a.express + 0.025);
  char line[256];
  snprintf(line, sizeof line, "%s on %s, %ld x %ld: error %.3f (limit %.3f), norm %.2f",
           muon_method_name(method), label, update.rows, update.cols, a.error, limit, a.norm);
  cr_log_info("%s", line);
  cr_expect(a.error <= limit && a.norm <= (lags ? 2 : 1.25), "%s", line);
}

/* From the Gram matrix, which is quick for a long input, and exact for the values that count. */
static svd svd_for_band(matrix x) {
  const matrix unit = matrix_scaled(1 / matrix_norm(x), x);
  const matrix turned = matrix_transposed(unit);
  const bool wide = x.rows <= x.cols;
  const matrix gram = wide ? matrix_product(unit, turned) : matrix_product(turned, unit);
  svd s = matrix_svd(gram);
  const matrix scaled = matrix_scaled(1, s.left);
  const double norm = matrix_norm(gram);
  for (int64_t i = 0; i < s.count; i++) s.values[i] = sqrt(s.values[i] * norm);
  for (int64_t i = 0; i < s.count * s.count; i++)
    scaled.data[i] /= fmax(s.values[i % s.count], 1e-6);
  if (wide)
    return (svd){s.left, s.values, matrix_product(matrix_transposed(scaled), unit), s.count};
  return (svd){matrix_product(unit, scaled), s.values, matrix_transposed(s.left), s.count};
}

void expect_all_in_band(muon_device *device, matrix x, const char *label) {
  const svd input = svd_for_band(matrix_rounded(x, MUON_F32));
  const bool halves = device->kind != MUON_DEVICE_CPU && input.count > MUON_SMALL_SIDE;
  const muon_method_options others[] = {
      {.floor = 3.3e-4}, {.floor = 2.3e-5}, {.tolerance = 0.075F}};
  for (int m = 0; m < METHOD_COUNT + 2 + halves; m++) {
    const muon_method_options options = m < METHOD_COUNT
                                            ? (muon_method_options){.method = all_methods[m]}
                                            : others[m - METHOD_COUNT];
    const void *mark = fixture_mark();
    const muon_recipe recipe = recipe_for(device, options, x.rows, x.cols);
    const muon_job job = job_for(device, x);
    const muon_outcome outcome = run_jobs(device, &recipe, &job, 1);
    char run[128];
    snprintf(run, sizeof run, "%s (floor %g, tolerance %g, redone %ld)", label, options.floor,
             recipe.tolerance, outcome.redone);
    cr_expect(outcome.dropped == 0, "%s dropped %s", muon_method_name(recipe.method), run);
    expect_in_band(recipe.method, &input, update_of(device, &recipe, &job), run);
    fixture_release_since(mark);
  }
}

matrix real_momentum(int64_t index) {
  muon_safetensors archive;
  OK(muon_safetensors_open(MUON_TEST_DATA "/momenta.safetensors", &archive));
  cr_assert(archive.count == REAL_MOMENTA);
  const muon_stored *tensor = &archive.tensors[index];
  float *values = host_memory(tensor->bytes);
  OK(muon_file_read(&archive.file, tensor->offset, tensor->bytes, values));
  const matrix x = matrix_zeros(tensor->shape[0], tensor->shape[1]);
  for (int64_t i = 0; i < x.rows * x.cols; i++) x.data[i] = values[i];
  muon_safetensors_close(&archive);
  return x;
}

matrix with_spectrum(int64_t rows, int64_t cols, const double *values, int64_t count) {
  const int64_t n = muon_min(rows, cols);
  double *stretched = matrix_zeros(1, n).data;
  for (int64_t i = 0; i < n; i++) stretched[i] = values[i * count / n];
  const matrix left = matrix_orthonormal(matrix_gaussian(rows, n));
  return matrix_compose(left, stretched,
                        matrix_transposed(matrix_orthonormal(matrix_gaussian(cols, n))));
}
