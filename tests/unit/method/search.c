/* Seeded searches for an input that takes a method out of the accuracy band. They run a few seeds
 * by default. MUON_TEST_SEEDS asks for more, and for long sides of up to a million; with --verbose,
 * each run's error and norm are logged. */
#include "device/cpu/cpu.h"
#include "harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static double log_uniform(double low, double high) {
  return exp(random_uniform(log(low), log(high)));
}

static double *random_spectrum(int64_t n) {
  static const int64_t tops[] = {1, 1, 2, 8, 40};
  const int64_t kind = random_below(5);
  const int64_t rank = (int64_t)log_uniform(1, (double)n + 1);
  const int64_t top = RANDOM_OF(tops);
  const double slope = random_uniform(0, 1);
  double *values = matrix_zeros(1, n).data;
  for (int64_t i = 0; i < n; i++) {
    const double tail = kind == 3 && i >= top + rank ? 0 : pow(10, -3.2 + 1.2 * slope);
    const double choices[] = {i < rank, pow(10, -7 * slope * (double)i / (double)n),
                              pow((double)i + 1, -0.3 - 2.2 * slope),
                              i < top ? 1 / sqrt((double)top) : tail};
    values[i] = choices[muon_min(kind, 3)];
  }
  return values;
}

/* Rounding errors average out in random bases, and line up in structured ones. */
static matrix random_basis(int64_t length, int64_t n) {
  enum { COORDINATES, HADAMARD, CONSTANT_FIRST, HEAVY_FIRST, FEW_ROWS, KINDS = FEW_ROWS + 3 };
  const int64_t kind = random_below(KINDS);
  if (kind == COORDINATES) return matrix_identity(length, n);
  const matrix a = matrix_gaussian(length, n);
  const int64_t few = 1 + random_below(muon_min(n, 8));
  const int64_t power = INT64_C(1) << ilogb((double)length);
  for (int64_t row = 0; row < length; row++) {
    if (kind == CONSTANT_FIRST) AT(a, row, 0) = 1;
    if (kind == HEAVY_FIRST) AT(a, row, 0) *= exp(3 * random_normal());
    for (int64_t col = 0; kind == FEW_ROWS && row >= few && col < few; col++) AT(a, row, col) = 0;
    for (int64_t col = 0; kind == HADAMARD && col < muon_min(n, power); col++) {
      AT(a, row, col) = row < power ? 1 - 2 * __builtin_parityl((uint64_t)(row & col)) : 0;
    }
  }
  return matrix_orthonormal(a);
}

static matrix of_random_spectrum(int64_t n, int64_t m) {
  const matrix left = random_basis(n, n);
  const matrix right = matrix_transposed(random_basis(m, n));
  return matrix_compose(left, random_spectrum(n), right);
}

/* What a sample of rows could miss: rows of very unequal size, and rows or sizes that repeat, in
 * runs or with a period. */
static matrix with_row_structure(matrix x) {
  enum { UNEQUAL, FEW_LARGE, PERIODIC_SIZES, PERIODIC_ROWS, RUNS_OF_ROWS, KINDS = 2 * 5 };
  const int64_t kind = random_below(KINDS);
  const int64_t period =
      random_below(2) ? 2 << random_below(6) : (int64_t)log_uniform(2, 2 + (double)x.rows);
  const double small = log_uniform(1e-4, 0.3);
  const double own = random_below(2) ? 0 : small; /* what a repeated row keeps of itself */
  const matrix y = matrix_zeros(x.rows, x.cols);
  for (int64_t row = 0; row < x.rows; row++) {
    const bool large = kind == FEW_LARGE ? random_below(period) == 0 : row % period == 0;
    const double size = kind == UNEQUAL                    ? pow(small, random_normal() / 2)
                        : kind <= PERIODIC_SIZES && !large ? small
                                                           : 1;
    const int64_t source = kind == PERIODIC_ROWS  ? row % period
                           : kind == RUNS_OF_ROWS ? row / period
                                                  : row;
    for (int64_t col = 0; col < x.cols; col++)
      AT(y, row, col) = size * AT(x, source, col) + (source != row ? own * AT(x, row, col) : 0);
  }
  return y;
}

/* A few columns hold nearly all of the norm, so a running sum of G's terms absorbs those of the
 * others. Those share a vector, with constant or random weights, and may have some noise. */
static matrix with_dominant_columns(int64_t n, int64_t m) {
  static const int64_t counts[] = {1, 1, 2, 2, 5, 24};
  const int64_t count = RANDOM_OF(counts);
  const int64_t spacing = random_below(3) ? 1 : 1 + random_below(m / count);
  const bool even = random_below(2);
  const bool weighted = random_below(2);
  const double share =
      random_below(2) ? log_uniform(1e-6, 1e-4) : log_uniform(3e-9, 1e-7) * (double)m;
  const double size = sqrt(share * (double)count / (double)m);
  const double noise = random_below(3) ? 0 : size * log_uniform(0.01, 3);
  const matrix common = matrix_gaussian(n, 1);
  const matrix x = matrix_zeros(n, m);
  for (int64_t col = 0; col < m; col++) {
    const bool dominant = col % spacing == 0 && col / spacing < count;
    const double weight = weighted ? size * random_normal() : size;
    for (int64_t row = 0; row < n; row++) {
      const double own = dominant ? random_normal() : noise > 0 ? noise * random_uniform(-1, 1) : 0;
      AT(x, row, col) = weight * common.data[row] + (dominant && even ? copysign(1, own) : own);
    }
  }
  /* The other rows may be ordinary, and so draw most of a sample. */
  const int64_t few = random_below(4) ? n : 1 + random_below(muon_min(n, 4));
  const double ordinary = sqrt(log_uniform(1, 30) * (double)(few * count) / (double)(n * m));
  for (int64_t i = few * m; i < n * m; i++) x.data[i] = ordinary * random_uniform(-2, 2);
  return x;
}

/* The cross-entropy's gradient for the output head of a language model, on a few tokens. Words are
 * as frequent as Zipf's law says, the head has partly learnt that, and hidden states share a mean.
 */
static matrix head_gradient(int64_t n, int64_t words) {
  const int64_t tokens = (int64_t)log_uniform(1, 2 * (double)n);
  const double learnt = random_uniform(0, 1);
  const matrix mean = matrix_scaled(random_uniform(0, 3), matrix_gaussian(n, 1));
  const matrix hidden = matrix_gaussian(n, tokens);
  for (int64_t i = 0; i < n * tokens; i++) hidden.data[i] += mean.data[i / tokens];
  const matrix head = matrix_zeros(n, words);
  for (int64_t i = 0; i < n * words; i++) head.data[i] = random_uniform(-0.035, 0.035);
  const matrix errors = matrix_product(matrix_transposed(hidden), head); /* first the logits */
  for (int64_t token = 0; token < tokens; token++) {
    double *p = &AT(errors, token, 0);
    double total = 0;
    for (int64_t i = 0; i < words; i++) total += p[i] = exp(p[i] - learnt * log((double)i + 1));
    for (int64_t i = 0; i < words; i++) p[i] /= total;
    p[(int64_t)log_uniform(1, (double)words) - 1] -= 1;
  }
  return matrix_product(hidden, errors);
}

static int64_t asked_seeds(void) {
  const char *asked = getenv("MUON_TEST_SEEDS");
  return asked ? strtol(asked, NULL, 10) : 0;
}

/* `draw` gives a wide matrix, which is then scaled and perhaps transposed. */
static void search(muon_device *device, matrix (*draw)(void), uint64_t stream, int64_t seeds) {
  for (int64_t seed = 0; seed < (asked_seeds() ? asked_seeds() : seeds); seed++) {
    random_seed((uint64_t)seed + stream * 1000000);
    const matrix x = draw();
    const matrix turned = random_below(2) ? x : matrix_transposed(x);
    char label[32];
    snprintf(label, sizeof label, "seed %ld", seed);
    expect_all_in_band(device, matrix_scaled(pow(10, random_uniform(-20, 20)), turned), label);
    fixture_release();
  }
}

static matrix of_ordinary_length(int64_t n, int64_t least_length) {
  const int64_t lengths[] = {n, n + 1, 2 * n, 4 * n, 1024};
  return with_row_structure(of_random_spectrum(n, muon_max(RANDOM_OF(lengths), least_length)));
}

static matrix small_matrix(void) {
  static const int64_t sides[] = {1, 2, 3, 8, 16, 33, 64, 65, 72, 96, 128};
  return of_ordinary_length(RANDOM_OF(sides), 1);
}

/* The CPU takes these in the lanes of its vectors. */
static matrix tiny_matrix(void) {
  const int64_t n = 1 + random_below(24);
  const double elements = n <= 8 ? 8192 : fmin(1024, 14000 / (double)n);
  const int64_t m = (int64_t)log_uniform((double)n + 0.1, elements / (double)n);
  return with_row_structure(m > 24 && random_below(3) == 0 ? with_dominant_columns(n, m)
                                                           : of_random_spectrum(n, m));
}

/* With AMX, the CPU tries bf16 on these. */
static matrix large_matrix(void) { return of_ordinary_length(random_below(2) ? 256 : 270, 1024); }

static matrix dominated_matrix(void) {
  static const int64_t sides[] = {3, 24, 40, 40, 64, 72, 72, 128, 256};
  const int64_t n = RANDOM_OF(sides);
  return with_row_structure(with_dominant_columns(n, (int64_t)log_uniform(384, 7168)));
}

static matrix long_matrix(void) {
  static const int64_t sides[] = {2, 8, 33, 40, 66};
  const int64_t n = RANDOM_OF(sides);
  const int64_t m = (int64_t)log_uniform(8192, asked_seeds() ? 1.1e6 : 40000);
  const int64_t kind = random_below(4);
  return with_row_structure(kind == 0   ? of_random_spectrum(n, m)
                            : kind == 1 ? head_gradient(n, m)
                                        : with_dominant_columns(n, m));
}

static matrix output_head(void) {
  return head_gradient(asked_seeds() && random_below(2) ? 72 : 40, VOCABULARY);
}

ON_EACH_DEVICE(a_search_over_small_matrices_stays_in_the_band) {
  search(device, small_matrix, 0, 80);
}

ON_HOST(cpu, a_search_over_tiny_matrices_stays_in_the_band) {
  search(fixture_device(MUON_DEVICE_CPU, 1), tiny_matrix, 6, 600);
}

ON_EACH_DEVICE(a_search_over_large_matrices_stays_in_the_band) {
  search(device, large_matrix, 1, 5);
}

ON_HOST(cpu, a_search_in_bf16_stays_in_the_band) {
  if (!muon_cpu_has_bf16()) cr_skip_test("this processor has no bf16 products");
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  static muon_algebra algebra;
  static muon_device_table table;
  algebra = *device->table->algebra;
  algebra.fast_half = muon_cpu_has_bf16; /* as with AMX */
  table = *device->table;
  table.algebra = &algebra;
  device->table = &table;
  search(device, large_matrix, 5, 4);
}

ON_EACH_DEVICE(a_search_over_dominant_columns_stays_in_the_band) {
  search(device, dominated_matrix, 2, 16);
}

ON_EACH_DEVICE(a_search_over_long_matrices_stays_in_the_band) { search(device, long_matrix, 3, 5); }

ON_EACH_DEVICE(a_search_over_output_heads_stays_in_the_band) { search(device, output_head, 4, 1); }
