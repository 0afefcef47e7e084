/* The accuracy band, on real and degenerate inputs. */
#include "harness.h"

#include <math.h>

static void expect_as_good_as_polar_express(muon_device *device, muon_method method, matrix x,
                                            const svd *input) {
  const matrix update = run_method(device, (muon_method_options){.method = method}, x);
  const accuracy a = accuracy_of(input, update);
  const double limit = method == MUON_METHOD_STREAMING_POWER ? 0.25 : a.express + 0.005;
  cr_log_info("%ld x %ld %s: error %.3f, norm %.2f", x.rows, x.cols, muon_method_name(method),
              a.error, a.norm);
  cr_expect(a.error <= limit && a.norm <= (method == MUON_METHOD_STREAMING_POWER ? 2 : 1.25),
            "%s: error %.3f (limit %.3f), norm %.2f", muon_method_name(method), a.error, limit,
            a.norm);
}

ON_EACH_DEVICE(real_momenta_are_as_accurate_as_polar_express) {
  for (int64_t i = 0; i < REAL_MOMENTA; i++) {
    const matrix x = i == 2 ? matrix_transposed(real_momentum(i)) : real_momentum(i);
    const svd input = matrix_svd(x);
    for (int m = 0; m < METHOD_COUNT; m++)
      expect_as_good_as_polar_express(device, all_methods[m], x, &input);
    fixture_release();
  }
}

ON_EACH_DEVICE(real_momenta_pass_the_audit) {
  for (int64_t i = 0; i < REAL_MOMENTA; i++) {
    const matrix x = real_momentum(i);
    const muon_recipe recipe = recipe_for(device, (muon_method_options){0}, x.rows, x.cols);
    const muon_job job = job_for(device, x);
    cr_expect(run_jobs(device, &recipe, &job, 1).redone == 0, "momentum %ld", i);
  }
}

ON_EACH_DEVICE(real_spectra_are_as_accurate_at_a_larger_size) {
  for (int64_t i = 0; i < REAL_MOMENTA; i += 2) {
    const svd real = matrix_svd(real_momentum(i));
    const matrix x = with_spectrum(i ? 400 : 700, i ? 700 : 400, real.values, real.count);
    const svd input = matrix_svd(x);
    expect_as_good_as_polar_express(device, MUON_METHOD_GRAM_RATIONAL, x, &input);
    fixture_release();
  }
}

static matrix constant(int64_t rows, int64_t cols, double value) {
  const matrix x = matrix_zeros(rows, cols);
  for (int64_t i = 0; i < rows * cols; i++) x.data[i] = value;
  return x;
}

static matrix rank_of(int64_t rank, int64_t rows, int64_t cols) {
  const matrix left = matrix_orthonormal(matrix_gaussian(rows, rank));
  return matrix_product(left, matrix_transposed(matrix_orthonormal(matrix_gaussian(cols, rank))));
}

ON_EACH_DEVICE(degenerate_inputs_stay_in_the_band) {
  static const int64_t shapes[][2] = {{9, 17}, {150, 70}, {256, 1024}};
  for (int64_t s = 0; s < COUNT_OF(shapes); s++) {
    random_seed(s);
    const int64_t rows = shapes[s][0];
    const int64_t cols = shapes[s][1];
    expect_all_in_band(device, constant(rows, cols, 60000), "a constant");
    expect_all_in_band(device, rank_of(1, rows, cols), "rank one");
    /* Rounding to bf16 would erase the second direction. */
    const matrix faint = rank_of(1, rows, cols);
    expect_all_in_band(
        device, matrix_sum(1 / sqrt((double)(rows * cols)), constant(rows, cols, 1), 2e-3, faint),
        "nearly constant");
    const matrix holed = matrix_gaussian(rows, cols);
    for (int64_t i = 0; i < rows * cols; i++) holed.data[i] *= i / cols % 3 && i % cols % 5;
    expect_all_in_band(device, holed, "zero rows and columns");
    double values[256];
    for (int i = 0; i < 256; i++) values[i] = pow(1e-6, i / 255.0);
    expect_all_in_band(device, with_spectrum(rows, cols, values, 256), "condition 1e6");
    fixture_release();
  }
}

/* At these ranks, the third Polar Express step nearly cancels. */
ON_EACH_DEVICE(flat_spectra_of_low_rank_stay_in_the_band) {
  expect_all_in_band(device, rank_of(56, 96, 192), "rank 56");
  expect_all_in_band(device, rank_of(184, 256, 512), "rank 184");
}

ON_EACH_DEVICE(one_dominant_column_of_many_stays_in_the_band) {
  const matrix x = matrix_scaled(2e-4, matrix_gaussian(80, 7168));
  for (int64_t row = 0; row < x.rows; row++) AT(x, row, 0) = random_normal();
  expect_all_in_band(device, x, "a dominant column");
}

/* Every column holds one vector, with `share` of the squared norm in all, and the first `count`
 * hold the rest. A running fp32 sum of G's terms absorbs those of all the others. */
static matrix faint_after_dominant(int64_t rows, int64_t cols, int64_t count, double share) {
  const matrix common = matrix_gaussian(rows, 1);
  const matrix x = matrix_zeros(rows, cols);
  const double size = sqrt(share * (double)count / (double)cols);
  for (int64_t i = 0; i < rows * cols; i++)
    x.data[i] = size * common.data[i / cols] + (i % cols < count ? random_normal() : 0);
  return x;
}

ON_EACH_DEVICE(a_faint_vector_after_dominant_columns_stays_in_the_band) {
  for (int i = 0; i < 12; i++) {
    const double share = 2e-6 * pow(2, i / 2.0);
    expect_all_in_band(device, faint_after_dominant(40, 384, 1 + i % 2, share), "a short side");
    expect_all_in_band(device, faint_after_dominant(72, 1024, 1 + i % 2, share), "a longer side");
    fixture_release();
  }
  expect_all_in_band(device, faint_after_dominant(33, 8192, 1, 3e-4), "a row left over");
  expect_all_in_band(device, faint_after_dominant(256, 1536, 1, 1e-5), "bf16's size");
  expect_all_in_band(device, faint_after_dominant(40, VOCABULARY, 2, 2e-6), "a vocabulary");
}

/* An fp32 sum of this many equal terms drifts by more than the small eigenvalue. */
ON_HOST(cpu, few_long_rows_of_equal_magnitudes_stay_in_the_band) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  for (int seed = 0; seed < 10; seed++) {
    random_seed(seed);
    const matrix signs = constant(2, 50000, 1);
    for (int64_t col = 0; col < signs.cols; col += 2) AT(signs, 1, col) = -1;
    const matrix left = matrix_orthonormal(matrix_gaussian(3, 2));
    expect_all_in_band(device, matrix_compose(left, (double[]){1, 1.3e-3}, signs), "two patterns");
  }
}

ON_EACH_DEVICE(the_scale_of_the_input_does_not_matter) {
  const matrix x = matrix_gaussian(70, 90);
  const double scales[] = {0x1p-100, 0x1p-66, 0x1p66, 0x1p120};
  for (int m = 0; m < METHOD_COUNT; m++) {
    const muon_method_options options = {.method = all_methods[m]};
    const matrix expected = run_method(device, options, x);
    for (int64_t i = 0; i < COUNT_OF(scales); i++) {
      const matrix actual = run_method(device, options, matrix_scaled(scales[i], x));
      cr_expect(matrix_distance(actual, expected) == 0, "%s at %g",
                muon_method_name(all_methods[m]), scales[i]);
    }
    const matrix zeros = matrix_zeros(70, 90);
    cr_expect(matrix_distance(run_method(device, options, zeros), zeros) == 0);
  }
}
