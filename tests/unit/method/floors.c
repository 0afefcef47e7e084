/* `floor` and `tolerance`: the constants fitted to them, and what they make of hard inputs. */
#include "harness.h"
#include "method/rational.h"

#include <math.h>
#include <string.h>

/* The floors of eight Polar Express steps, and of DeepSeek-V4's ten steps. */
static const double floors[] = {3.3e-4, 2.3e-5};

static void published_step(int which, int step, double k[3]) {
  static const double eight[8][3] = {{8.2051, -22.9019, 16.4607}, {4.0664, -2.8612, 0.5184},
                                     {3.9096, -2.8234, 0.5250},   {3.2856, -2.4153, 0.4853},
                                     {2.2779, -1.6198, 0.3985},   {1.8726, -1.2307, 0.3585},
                                     {1.8564, -1.2132, 0.3568},   {1.8750, -1.2500, 0.3750}};
  static const double last[3] = {2, -1.5, 0.5};
  for (int i = 0; i < 3; i++) k[i] = which == 0 ? eight[step][i] : step < 8 ? jordan[i] : last[i];
}

/* As PyTorch runs them, on a wide matrix. */
static matrix published_steps_in_bf16(int which, matrix x) {
  x = matrix_rounded(matrix_scaled(1 / matrix_norm(x), x), MUON_BF16);
  for (int step = 0; step < 8 + 2 * which; step++) {
    double k[3];
    published_step(which, step, k);
    const matrix g = matrix_rounded(matrix_product(x, matrix_transposed(x)), MUON_BF16);
    const matrix z = matrix_rounded(matrix_sum(k[1], g, k[2], matrix_product(g, g)), MUON_BF16);
    x = matrix_rounded(matrix_sum(k[0], x, 1, matrix_product(z, x)), MUON_BF16);
  }
  return x;
}

static void expect_request_met(muon_device_kind device, int64_t n, muon_method_options options) {
  muon_recipe recipe;
  OK(muon_recipe_resolve(&options, device, n, 2 * n, &recipe));
  double form = 0, fallback = 0, largest = 0;
  for (int step = -300; step <= 2000; step++) {
    const double s = pow(options.floor, 1 - step / 2000.0);
    largest = fmax(largest, rational_value(&recipe, s));
    if (step < 0) continue;
    form = fmax(form, fabs(rational_value(&recipe, s) - 1));
    fallback = fmax(fallback, fabs(newton_schulz_value(&recipe, s) - 1));
  }
  cr_log_info("floor %g, tolerance %g, device %d: reaches %.4f with %ld FLOPs / n^3, %d steps",
              options.floor, options.tolerance, device, form,
              lround(muon_recipe_flops(&recipe).total / pow((double)n, 3)), recipe.steps);
  cr_expect(form <= recipe.tolerance + 1e-5 && recipe.tolerance <= options.tolerance &&
                largest <= 1 + options.tolerance &&
                (recipe.form != MUON_FORM_FITTED || fallback <= options.tolerance),
            "floor %g, tolerance %g, device %d: %g (%g stated), largest %g, fallback %g",
            options.floor, options.tolerance, device, form, recipe.tolerance, largest, fallback);
}

Test(floors, every_request_is_met_by_its_form_and_by_its_fallback) {
  const double lows[] = {2e-5, 2.3e-5, 1e-4, 3.3e-4, 1e-3, 1.25e-3, 3e-3, 0.01, 0.1, 0.3, 0.99};
  const float tolerances[] = {0.001F, 0.002F, 0.005F, 0.01F, 0.02F, 0.05F, 0.2F, 0.99F};
  for (int64_t i = 0; i < COUNT_OF(lows) * COUNT_OF(tolerances); i++) {
    const muon_method_options options = {.floor = lows[i / COUNT_OF(tolerances)],
                                         .tolerance = tolerances[i % COUNT_OF(tolerances)]};
    expect_request_met(MUON_DEVICE_CPU, 100, options);
    expect_request_met(MUON_DEVICE_CUDA, 100, options);
  }
}

/* Just under each floor at which one more pole is needed, that pole has the least left to do, and
 * is hardest to fit. Those stretches are narrow, and so are the steps here. */
Test(floors, the_tightest_tolerance_is_met_at_every_floor) {
  for (int step = 0; step < 200; step++) {
    const muon_method_options options = {.floor = MUON_LEAST_FLOOR * pow(1.05, step),
                                         .tolerance = MUON_LEAST_TOLERANCE};
    expect_request_met(MUON_DEVICE_CPU, 100, options);
    muon_recipe recipe;
    OK(muon_recipe_resolve(&options, MUON_DEVICE_CPU, 100, 200, &recipe));
    cr_expect(options.floor < 0.01 || recipe.passes.count == 1, "floor %g takes two passes",
              options.floor);
  }
}

Test(floors, a_request_has_the_same_recipe_whatever_was_resolved_before) {
  muon_recipe first, again;
  const muon_method_options options = {.floor = 3.3e-4};
  OK(muon_recipe_resolve(&options, MUON_DEVICE_CUDA, 100, 200, &first));
  for (int others = 0; others < 8; others++) {
    for (int i = 0; i < others; i++) {
      OK(muon_recipe_resolve(&(muon_method_options){.floor = 1e-4 * (i + 1)}, MUON_DEVICE_CUDA, 100,
                             200, &again));
    }
    OK(muon_recipe_resolve(&options, MUON_DEVICE_CUDA, 8, 200, &again));
    OK(muon_recipe_resolve(&options, MUON_DEVICE_CUDA, 100, 200, &again));
    cr_expect(memcmp((char *)&first, (char *)&again, sizeof first) == 0, "after %d others", others);
  }
}

ON_EACH_DEVICE(low_floors_are_as_accurate_on_real_momenta_as_their_steps) {
  for (int64_t i = 0; i < REAL_MOMENTA; i++) {
    const matrix x = real_momentum(i);
    const svd input = matrix_svd(x);
    for (int which = 0; which < 2; which++) {
      const muon_method_options options = {.floor = floors[which]};
      const matrix update =
          i == 2 ? matrix_transposed(run_method(device, options, matrix_transposed(x)))
                 : run_method(device, options, x);
      const double error = error_above(&input, update, floors[which]);
      const double norm = matrix_spectral_norm(update);
      /* The steps are slow in fp64, and only matter past 0.02. */
      const double limit =
          error <= 0.02 ? 0.02
                        : error_above(&input, published_steps_in_bf16(which, x), floors[which]);
      cr_log_info("momentum %ld, floor %g: error %.4f (limit %.3f), norm %.3f", i, floors[which],
                  error, limit, norm);
      cr_expect(error <= limit && norm <= 1.05, "momentum %ld, floor %g: error %.3f, norm %.3f", i,
                floors[which], error, norm);
    }
    fixture_release();
  }
}

/* Rounding X moves the directions near the floor, but no singular value of the update. */
static void expect_values_within(muon_device *device, muon_method_options options, int64_t n,
                                 bool by_fallback) {
  double *values = matrix_zeros(1, n).data;
  for (int64_t i = 0; i < n; i++)
    values[i] = i ? 0.1 * pow(15 * options.floor, (double)i / (double)n) : 1;
  const matrix x = with_spectrum(3 * n + 1, n, values, n);
  cr_assert(matrix_svd(x).values[n - 1] > options.floor);
  muon_recipe recipe = recipe_for(device, options, x.rows, x.cols);
  /* No factorization survives this. */
  if (by_fallback) recipe.passes.fractions[0].shifts[0] = recipe.passes.halleys[0].shift = -1;
  const muon_job job = job_for(device, x);
  const muon_outcome outcome = run_jobs(device, &recipe, &job, 1);
  const matrix update = update_of(device, &recipe, &job);
  const double *found = matrix_svd(update).values, norm = matrix_norm(update);
  const double distance = fmax(norm * found[0] - 1, 1 - norm * found[n - 1]);
  const double rounding = muon_recipe_flops(&recipe).half > 0 ? 0.02 : 0;
  cr_log_info("floor %g, tolerance %g, n %ld, fallback %d: %.4f", options.floor, options.tolerance,
              n, by_fallback, distance);
  cr_expect(distance <= options.tolerance + rounding && outcome.redone == by_fallback &&
                outcome.dropped == 0,
            "floor %g, tolerance %g, n %ld: %g, %ld redone", options.floor, options.tolerance, n,
            distance, outcome.redone);
  fixture_release();
}

ON_EACH_DEVICE(singular_values_from_the_floor_up_end_within_the_tolerance) {
  const muon_method_options requests[] = {
      {.floor = 3.3e-4, .tolerance = 0.01F}, {.floor = 2.3e-5, .tolerance = 0.01F},
      {.floor = 1e-4, .tolerance = 0.02F},   {.floor = 1e-4, .tolerance = 0.1F},
      {.floor = 2e-5, .tolerance = 0.001F},  {.floor = 0.01, .tolerance = 0.002F}};
  for (int64_t i = 0; i < 2 * COUNT_OF(requests); i++) {
    expect_values_within(device, requests[i / 2], 30, i % 2);
    expect_values_within(device, requests[i / 2], 139, i % 2);
  }
}
