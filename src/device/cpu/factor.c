/* streaming_power's passes over columns, and its Householder QR. LAPACK would bring a second thread
 * pool, and symbols that clash with a host framework's BLAS. */
#include "device/cpu/cpu.h"

typedef struct factor_args {
  const muon_work *work;
  const muon_stack *a;
  const muon_stack *b;
  const muon_stack *values;
  muon_gain gain;
  float ratio;
} factor_args;

static muon_status each_matrix(muon_status (*body)(muon_cpu *, int64_t, void *), factor_args args) {
  const muon_loop loop = {.count = args.work->count, .body = body, .context = &args};
  return muon_cpu_for(args.work->device, &loop);
}

static muon_status shift_one(muon_cpu *worker, int64_t matrix, void *context) {
  (void)worker;
  const factor_args *args = context;
  float *a = muon_stack_floats(args->a, matrix);
  const int64_t step = args->a->ld + 1;
  float largest = 0;
  for (int64_t i = 0; i < args->a->rows; i++) largest = fmaxf(largest, a[i * step]);
  for (int64_t i = 0; i < args->a->rows; i++) a[i * step] += args->ratio * largest;
  return MUON_OK;
}

muon_status muon_cpu_shift(const muon_work *work, const muon_stack *a, float ratio) {
  return each_matrix(shift_one, (factor_args){.work = work, .a = a, .ratio = ratio});
}

/* dots[j] = x[:, j] . y[:, j] */
MUON_VECTORIZED static void column_dots(const float *x, int64_t ldx, const float *y, int64_t ldy,
                                        int64_t rows, int64_t cols, float *restrict dots) {
  memset(dots, 0, (size_t)cols * sizeof(float));
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t j = 0; j < cols; j++) dots[j] += x[row * ldx + j] * y[row * ldy + j];
  }
}

static muon_status reseed_one(muon_cpu *worker, int64_t matrix, void *context) {
  const factor_args *args = context;
  float *v = muon_stack_floats(args->a, matrix);
  float *squares = worker->tiles;
  const int64_t n = args->a->rows;
  const int64_t ld = args->a->ld;
  column_dots(v, ld, v, ld, n, n, squares);
  int64_t seeded = 0;
  for (int64_t j = 0; j < n; j++) {
    if (!muon_vanished(squares[j])) continue;
    for (int64_t row = 0; row < n; row++) v[row * ld + j] = row == j ? 1 : 0;
    seeded++;
  }
  if (seeded == n) muon_cpu_flag(args->work, matrix, MUON_FLAG_NO_BASIS);
  return MUON_OK;
}

muon_status muon_cpu_reseed(const muon_work *work, const muon_stack *v) {
  return each_matrix(reseed_one, (factor_args){.work = work, .a = v});
}

MUON_VECTORIZED static void multiply_row(const float *x, const float *y, int64_t count,
                                         float *restrict out) {
  for (int64_t j = 0; j < count; j++) out[j] = x[j] * y[j];
}

static muon_status weigh_one(muon_cpu *worker, int64_t matrix, void *context) {
  const factor_args *args = context;
  const float *v = muon_stack_floats(args->a, matrix);
  float *gv = muon_stack_floats(args->b, matrix);
  float *values = muon_stack_floats(args->values, matrix);
  float *gains = worker->tiles;
  const int64_t n = args->a->rows;
  column_dots(v, args->a->ld, gv, args->b->ld, n, n, values);
  for (int64_t j = 0; j < n; j++) {
    values[j] = muon_singular_value(values[j]);
    gains[j] = muon_spectral_gain(values[j], args->gain.spectral, args->gain.argument);
  }
  for (int64_t row = 0; row < n; row++) {
    multiply_row(v + row * args->a->ld, gains, n, gv + row * args->b->ld);
  }
  return MUON_OK;
}

muon_status muon_cpu_weigh(const muon_work *work, const muon_stack *v, const muon_stack *gv,
                           const muon_stack *values, muon_gain gain) {
  return each_matrix(weigh_one,
                     (factor_args){.work = work, .a = v, .b = gv, .values = values, .gain = gain});
}

/* Applies I - tau w w^T to the columns after the first of a size x size block, where w is the
 * first column with 1 in place of its first element. */
MUON_VECTORIZED static void reflect(float *a, int64_t ld, int64_t size, float tau,
                                    float *restrict sums) {
  memset(sums, 0, (size_t)size * sizeof(float));
  for (int64_t row = 0; row < size; row++) {
    const float w = row ? a[row * ld] : 1;
    for (int64_t j = 1; j < size; j++) sums[j] += w * a[row * ld + j];
  }
  for (int64_t row = 0; row < size; row++) {
    const float w = tau * (row ? a[row * ld] : 1);
    for (int64_t j = 1; j < size; j++) a[row * ld + j] -= w * sums[j];
  }
}

/* Turns the block's first column into w, and returns tau, which is 0 if nothing is left to do. */
static float make_reflector(float *a, int64_t ld, int64_t size) {
  double below = 0;
  for (int64_t row = 1; row < size; row++) below += (double)a[row * ld] * a[row * ld];
  if (below == 0) return 0;
  const double beta = -copysign(sqrt(below + (double)a[0] * a[0]), a[0]);
  for (int64_t row = 1; row < size; row++) a[row * ld] = (float)(a[row * ld] / (a[0] - beta));
  return (float)((beta - a[0]) / beta);
}

static muon_status householder_one(muon_cpu *worker, int64_t matrix, void *context) {
  const factor_args *args = context;
  const int64_t n = args->a->rows;
  const int64_t ld = args->a->ld;
  float *sums = worker->tiles;
  float *taus = sums + n;
  for (int64_t i = 0; i < n; i++) {
    float *corner = muon_stack_floats(args->a, matrix) + i * (ld + 1);
    taus[i] = make_reflector(corner, ld, n - i);
    if (taus[i] != 0) reflect(corner, ld, n - i, taus[i], sums);
  }
  /* Q grows from the last corner, over the reflectors that it has used. */
  for (int64_t i = n - 1; i >= 0; i--) {
    float *corner = muon_stack_floats(args->a, matrix) + i * (ld + 1);
    memset(corner, 0, (size_t)(n - i) * sizeof(float));
    if (taus[i] != 0) reflect(corner, ld, n - i, taus[i], sums);
    for (int64_t row = 1; row < n - i; row++) corner[row * ld] *= -taus[i];
    corner[0] = 1 - taus[i];
  }
  return MUON_OK;
}

muon_status muon_cpu_householder(const muon_work *work, const muon_stack *a) {
  _Static_assert(MUON_MAX_SHORT_SIDE <= MUON_TILE * MUON_TILE / 2, "two rows fit a worker's tile");
  return each_matrix(householder_one, (factor_args){.work = work, .a = a});
}
