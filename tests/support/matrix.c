#include "support/matrix.h"

#include "device/element.h"

#include <cblas.h>
#include <lapacke.h>

matrix matrix_zeros(int64_t rows, int64_t cols) {
  return (matrix){rows, cols, host_memory(rows * cols * (int64_t)sizeof(double))};
}

matrix matrix_identity(int64_t rows, int64_t cols) {
  const matrix a = matrix_zeros(rows, cols);
  for (int64_t i = 0; i < muon_min(rows, cols); i++) AT(a, i, i) = 1;
  return a;
}

matrix matrix_gaussian(int64_t rows, int64_t cols) {
  const matrix a = matrix_zeros(rows, cols);
  for (int64_t i = 0; i < rows * cols; i++) a.data[i] = random_normal();
  return a;
}

matrix matrix_transposed(matrix a) {
  const matrix t = matrix_zeros(a.cols, a.rows);
  for (int64_t row = 0; row < a.rows; row++) {
    for (int64_t col = 0; col < a.cols; col++) AT(t, col, row) = AT(a, row, col);
  }
  return t;
}

matrix matrix_sum(double alpha, matrix a, double beta, matrix b) {
  const matrix sum = matrix_zeros(a.rows, a.cols);
  for (int64_t i = 0; i < a.rows * a.cols; i++) sum.data[i] = alpha * a.data[i] + beta * b.data[i];
  return sum;
}

matrix matrix_scaled(double alpha, matrix a) { return matrix_sum(alpha, a, 0, a); }

matrix matrix_rounded(matrix a, muon_dtype type) {
  const matrix rounded = matrix_zeros(a.rows, a.cols);
  void *slot = host_memory(sizeof(float));
  for (int64_t i = 0; i < a.rows * a.cols; i++) {
    muon_store(slot, type, 0, (float)a.data[i]);
    rounded.data[i] = muon_load(slot, type, 0);
  }
  return rounded;
}

matrix matrix_product(matrix a, matrix b) {
  const matrix c = matrix_zeros(a.rows, b.cols);
  cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)a.rows, (int)b.cols, (int)a.cols, 1,
              a.data, (int)a.cols, b.data, (int)b.cols, 0, c.data, (int)c.cols);
  return c;
}

matrix matrix_compose(matrix left, const double *values, matrix right) {
  const matrix scaled = matrix_scaled(1, left);
  for (int64_t i = 0; i < left.rows * left.cols; i++) scaled.data[i] *= values[i % left.cols];
  return matrix_product(scaled, right);
}

matrix matrix_orthonormal(matrix a) {
  const matrix q = matrix_scaled(1, a);
  double *taus = matrix_zeros(1, a.cols).data;
  const int rows = (int)a.rows;
  const int cols = (int)a.cols;
  cr_assert(LAPACKE_dgeqrf(LAPACK_ROW_MAJOR, rows, cols, q.data, cols, taus) == 0);
  cr_assert(LAPACKE_dorgqr(LAPACK_ROW_MAJOR, rows, cols, cols, q.data, cols, taus) == 0);
  return q;
}

double matrix_norm(matrix a) { return cblas_dnrm2((int)(a.rows * a.cols), a.data, 1); }

double matrix_spectral_norm(matrix a) {
  if (!isfinite(matrix_distance(a, a))) return NAN;
  const matrix t = matrix_transposed(a);
  const matrix gram = a.rows <= a.cols ? matrix_product(a, t) : matrix_product(t, a);
  const int n = (int)gram.rows;
  double *values = matrix_zeros(1, n).data;
  cr_assert(LAPACKE_dsyev(LAPACK_COL_MAJOR, 'N', 'L', n, gram.data, n, values) == 0);
  return sqrt(values[n - 1]);
}

double matrix_distance(matrix a, matrix b) {
  double largest = 0;
  for (int64_t i = 0; i < a.rows * a.cols; i++) {
    const double difference = fabs(a.data[i] - b.data[i]);
    if (isnan(difference)) return NAN;
    largest = fmax(largest, difference);
  }
  return largest;
}

svd matrix_svd(matrix a) {
  const int64_t n = muon_min(a.rows, a.cols);
  const svd s = {matrix_zeros(a.rows, n), matrix_zeros(1, n).data, matrix_zeros(n, a.cols), n};
  const matrix unit = matrix_scaled(1 / matrix_norm(a), a);
  cr_assert(LAPACKE_dgesdd(LAPACK_ROW_MAJOR, 'S', (int)a.rows, (int)a.cols, unit.data, (int)a.cols,
                           s.values, s.left.data, (int)n, s.right.data, (int)a.cols) == 0);
  return s;
}

static int64_t span_bytes(int64_t rows, int64_t cols, muon_dtype type, int64_t ld) {
  return ((rows - 1) * ld + cols) * muon_dtype_bytes(type);
}

void matrix_write(muon_device *device, matrix a, void *data, muon_dtype type, int64_t ld) {
  const int64_t bytes = span_bytes(a.rows, a.cols, type, ld);
  void *copy = downloaded(device, data, bytes);
  for (int64_t row = 0; row < a.rows; row++) {
    for (int64_t col = 0; col < a.cols; col++) {
      muon_store(copy, type, row * ld + col, (float)AT(a, row, col));
    }
  }
  copy_and_wait(device, data, copy, bytes);
}

matrix matrix_read(muon_device *device, int64_t rows, int64_t cols, const void *data,
                   muon_dtype type, int64_t ld) {
  const void *copy = downloaded(device, data, span_bytes(rows, cols, type, ld));
  const matrix a = matrix_zeros(rows, cols);
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t col = 0; col < cols; col++)
      AT(a, row, col) = muon_load(copy, type, row * ld + col);
  }
  return a;
}
