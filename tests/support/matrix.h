/* Dense float64 matrices for references. They live until the fixture releases them. */
#ifndef MUON_TESTS_MATRIX_H
#define MUON_TESTS_MATRIX_H

#include "support/fixture.h"

typedef struct matrix {
  int64_t rows;
  int64_t cols;
  double *data;
} matrix;

#define AT(m, row, col) ((m).data[(row) * (m).cols + (col)])

matrix matrix_zeros(int64_t rows, int64_t cols);
matrix matrix_identity(int64_t rows, int64_t cols);
matrix matrix_gaussian(int64_t rows, int64_t cols);
matrix matrix_transposed(matrix a);
/* alpha a + beta b */
matrix matrix_sum(double alpha, matrix a, double beta, matrix b);
matrix matrix_scaled(double alpha, matrix a);
matrix matrix_rounded(matrix a, muon_dtype type);
matrix matrix_product(matrix a, matrix b);
/* left diag(values) right */
matrix matrix_compose(matrix left, const double *values, matrix right);
/* The Q of a matrix with at least as many rows as columns. */
matrix matrix_orthonormal(matrix a);

double matrix_norm(matrix a);
double matrix_spectral_norm(matrix a);
/* The largest difference of two elements; NaN if there is any. */
double matrix_distance(matrix a, matrix b);

/* a / |a| = left diag(values) right, with the values in falling order. */
typedef struct svd {
  matrix left;
  double *values;
  matrix right;
  int64_t count;
} svd;

svd matrix_svd(matrix a);

/* To and from device memory, where rows lie `ld` elements apart. */
void matrix_write(muon_device *device, matrix a, void *data, muon_dtype type, int64_t ld);
matrix matrix_read(muon_device *device, int64_t rows, int64_t cols, const void *data,
                   muon_dtype type, int64_t ld);

#endif
