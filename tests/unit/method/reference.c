/* Each method against its own function of the singular values, in float64. */
#include "harness.h"
#include "method/rational.h"

#include <math.h>

static const int64_t shapes[][2] = {{1, 1},   {1, 7},    {7, 1},     {4, 12},     {9, 17},
                                    {64, 64}, {65, 200}, {203, 131}, {257, 1030}, {1030, 257}};

static double expected_value(const muon_recipe *recipe, double value) {
  return recipe->method == MUON_METHOD_GRAM_RATIONAL ? rational_value(recipe, value)
                                                     : newton_schulz_value(recipe, value);
}

static void expect_reference(muon_device *device, muon_method_options options, matrix x,
                             const svd *input) {
  const muon_recipe recipe = recipe_for(device, options, x.rows, x.cols);
  double *values = matrix_zeros(1, input->count).data;
  for (int64_t i = 0; i < input->count; i++) values[i] = expected_value(&recipe, input->values[i]);
  const matrix expected = matrix_compose(input->left, values, input->right);
  const double error = matrix_norm(matrix_sum(1, run_method(device, options, x), -1, expected));
  const bool fixed_point =
      device->kind == MUON_DEVICE_CPU && recipe.method == MUON_METHOD_GRAM_RATIONAL;
  const double limit = muon_recipe_flops(&recipe).half > 0 ? 0.01 : fixed_point ? 0.005 : 5e-4;
  cr_expect(error <= limit * matrix_norm(expected), "%s on %ld x %ld is off by %g",
            muon_method_name(recipe.method), x.rows, x.cols, error / matrix_norm(expected));
}

ON_EACH_DEVICE(methods_match_their_functions) {
  const muon_method_options options[] = {
      {.method = MUON_METHOD_GRAM_NS},
      {.method = MUON_METHOD_NEWTON_SCHULZ},
      {.method = MUON_METHOD_GRAM_NS, .steps = 8},
      {.steps = 5, .coefficient_count = 1, .coefficients = jordan},
      {.steps = 1, .coefficient_count = 1, .coefficients = jordan},
      {.tolerance = 0.05F},
      {.tolerance = 0.08F},
      {.tolerance = 0.12F},
      {.floor = 3.3e-4}};
  for (int64_t s = 0; s < COUNT_OF(shapes); s++) {
    random_seed(s);
    const matrix x = matrix_rounded(matrix_gaussian(shapes[s][0], shapes[s][1]), MUON_F32);
    const svd input = matrix_svd(x);
    for (int64_t i = 0; i < COUNT_OF(options); i++) expect_reference(device, options[i], x, &input);
    fixture_release();
  }
}

ON_EACH_DEVICE(jordan_steps_give_the_known_values_in_a_padded_matrix) {
  for (int64_t n = 2; n <= 130; n += 128) {
    const matrix x = matrix_zeros(n, n);
    const matrix expected = matrix_zeros(n, n);
    AT(x, 0, 0) = 3, AT(expected, 0, 0) = 0.7229;
    AT(x, 1, 1) = 4, AT(expected, 1, 1) = 1.1192;
    muon_method_options options = {.steps = 5, .coefficient_count = 1, .coefficients = jordan};
    const double limit = n == 2 || device->kind == MUON_DEVICE_CPU ? 1e-4 : 0.01;
    cr_expect(matrix_distance(run_method(device, options, x), expected) < limit, "n = %ld", n);
    options.method = MUON_METHOD_NEWTON_SCHULZ;
    cr_expect(matrix_distance(run_method(device, options, x), expected) < limit, "n = %ld", n);
  }
}

/* Equal elements of Q round alike, which changes a constant's gain by up to 0.14 uncorrected. */
ON_EACH_DEVICE(a_constant_gets_its_exact_gain_without_a_fallback) {
  for (int64_t n = 67; n < 300; n += 28) {
    const matrix ones = matrix_zeros(n, n + 7);
    for (int64_t i = 0; i < n * (n + 7); i++) ones.data[i] = 1;
    const muon_recipe recipe =
        recipe_for(device, (muon_method_options){.method = MUON_METHOD_GRAM_RATIONAL}, n, n + 7);
    const muon_job job = job_for(device, ones);
    cr_expect(run_jobs(device, &recipe, &job, 1).redone == 0, "n = %ld", n);
    const double gain = expected_value(&recipe, 1) / matrix_norm(ones);
    const double error = matrix_norm(matrix_sum(1, update_of(device, &recipe, &job), -gain, ones));
    cr_expect(error < 0.03, "n = %ld: %g", n, error);
  }
}

Test(constants, reach_their_tolerances) {
  double fraction = 0;
  double halley[MUON_HALLEY_FORMS] = {0};
  for (int step = 0; step <= 10000; step++) {
    const double s = pow(MUON_RATIONAL_LOW, step / 1e4);
    fraction = fmax(fraction, fabs(s * muon_fraction_gain(s) - 1));
    for (int i = 0; i < MUON_HALLEY_FORMS; i++)
      halley[i] =
          fmax(halley[i],
               fabs(rational_value(&(muon_recipe){.form = MUON_FORM_HALLEY_SQUARES + i}, s) - 1));
  }
  cr_expect(fabs(muon_fraction_constants.tolerance - fraction - 0.001) <= 0.001, "%g", fraction);
  for (int i = 0; i < MUON_HALLEY_FORMS; i++)
    cr_expect(fabs(muon_halley_forms[i].tolerance - halley[i] - 0.001) <= 0.001, "%g", halley[i]);
}

ON_EACH_DEVICE(a_tight_tolerance_holds_for_every_singular_value) {
  double values[130];
  for (int i = 0; i < 130; i++) values[i] = i ? 0.2 * pow(0.963, i) : 1;
  const matrix x = with_spectrum(300, 130, values, 130);
  const svd input = matrix_svd(x);
  cr_assert(input.values[129] > MUON_RATIONAL_LOW && input.values[129] < 1.1 * MUON_RATIONAL_LOW);
  const matrix update = run_method(device, (muon_method_options){.tolerance = 0.001F}, x);
  const matrix polar = matrix_product(input.left, input.right);
  cr_expect(matrix_spectral_norm(matrix_sum(1, update, -1, polar)) < 0.001);
}

ON_EACH_DEVICE(streaming_power_converges_to_each_spectral_function) {
  const int64_t n = 12;
  double spectrum[12];
  for (int i = 0; i < n; i++) spectrum[i] = pow(0.7, i);
  const matrix x = with_spectrum(40, n, spectrum, n);
  const svd input = matrix_svd(x);
  const float arguments[] = {0, 0.1F, 0.5F};
  for (muon_spectral f = MUON_SPECTRAL_SIGN; f <= MUON_SPECTRAL_POWER; f++) {
    const muon_method_options options = {
        .method = MUON_METHOD_STREAMING_POWER, .spectral = f, .spectral_argument = arguments[f]};
    const muon_recipe recipe = recipe_for(device, options, 40, n);
    muon_job job = job_for(device, x);
    job.state = zero_floats(device, muon_recipe_state_floats(&recipe));
    for (int step = 0; step < 10; step++) cr_assert(run_jobs(device, &recipe, &job, 1).redone == 0);

    double values[12];
    for (int i = 0; i < n; i++) {
      const double s = input.values[i];
      values[i] = f == MUON_SPECTRAL_SIGN   ? 1
                  : f == MUON_SPECTRAL_CLIP ? fmin(s / 0.1, 1)
                                            : sqrt(s);
    }
    const matrix expected = matrix_compose(input.left, values, input.right);
    cr_expect(matrix_distance(update_of(device, &recipe, &job), expected) < 2e-3, "function %d", f);
    const matrix found = matrix_read(device, 1, n, job.state + n * n, MUON_F32, n);
    cr_expect(matrix_distance(found, (matrix){1, n, input.values}) < 1e-3);
    const matrix cosines =
        matrix_product(input.right, matrix_read(device, n, n, job.state, MUON_F32, n));
    for (int i = 0; i < n; i++) cr_expect(fabs(AT(cosines, i, i)) > 0.999, "column %d", i);
  }
}
