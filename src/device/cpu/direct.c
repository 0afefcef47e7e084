/* fp32 products that read their operands where they lie. A call costs tens of nanoseconds where one
 * to oneDNN costs hundreds, and it follows a triangle to within 8 rows, so it suits the many small
 * and triangular products of a factorization. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

/* Adds terms [from, to) to the first `used` of a block's vectors. */
MUON_UNROLLED void add_terms(const float *const a[MUON_BLOCK_ROWS], int64_t a_step, const float *b,
                             int64_t ldb, muon_corner at, int used, int vectors, muon_span terms,
                             muon_sums sums) {
  b += terms.from * ldb;
  for (int64_t k = terms.from * a_step; k < terms.to * a_step; k += a_step, b += ldb) {
    __m512 right[MUON_BLOCK_VECTORS];
    __builtin_prefetch(a[0] + k + MUON_VECTOR, 0, 2); /* for later blocks, if a is transposed */
    MUON_EACH_VECTOR(v, used) { right[v] = muon_block_load(b, at, v, vectors); }
    MUON_EACH_ROW(i) {
      const __m512 left = _mm512_set1_ps(a[i][k]);
      MUON_EACH_VECTOR(v, used) { sums[i][v] = _mm512_fmadd_ps(left, right[v], sums[i][v]); }
    }
  }
}

MUON_UNROLLED void multiply_block(const muon_product *p, const muon_view *a, const muon_view *b,
                                  const muon_epilogue *out, int64_t row, int64_t col, int vectors,
                                  __m512 *squares) {
  const muon_corner at = muon_corner_at(out, row, col, vectors);
  muon_span terms =
      muon_terms_for(p, row, col, row + at.rows, muon_min(col + vectors * MUON_VECTOR, out->cols));
  /* Rows past the end repeat the last one, and are not stored. */
  const float *rows[MUON_BLOCK_ROWS];
  muon_sums sums;
  MUON_EACH_ROW(i) {
    rows[i] = (const float *)a->data + (row + muon_min(i, at.rows - 1)) * a->row_stride;
    MUON_EACH_VECTOR(v, vectors) { sums[i][v] = _mm512_setzero_ps(); }
  }
  const float *right = b->data;
  muon_block_fetch_epilogue(out, at, vectors);
  /* The vectors of a lower triangular b begin one after another. */
  MUON_EACH_VECTOR(v, vectors) {
    const bool last = v + 1 == vectors;
    if (!last && p->b_fill != MUON_FILL_LOWER) continue;
    const int64_t end = last ? terms.to : muon_min(terms.to, col + (v + 1) * MUON_VECTOR);
    add_terms(rows, a->col_stride, right, b->row_stride, at, v + 1, vectors,
              (muon_span){terms.from, end}, sums);
    terms.from = muon_max(terms.from, end);
  }
  muon_block_finish(out, at, vectors, sums, squares);
}

MUON_AVX512 void muon_direct_product(const muon_product *p, const muon_view *a, const muon_view *b,
                                     muon_epilogue *out, muon_rectangle area) {
  __m512 squares = _mm512_setzero_ps();
  for (int64_t col = area.col; col < area.col + area.cols; col += MUON_BLOCK_COLS) {
    const muon_view right = {(float *)b->data + (col - area.col), MUON_F32, b->row_stride, 1};
    for (int64_t row = area.row; row < area.row + area.rows; row += MUON_BLOCK_ROWS) {
      const int64_t vectors = muon_block_vectors(out, row, col);
      if (vectors == 3) multiply_block(p, a, &right, out, row, col, 3, &squares);
      if (vectors == 2) multiply_block(p, a, &right, out, row, col, 2, &squares);
      if (vectors == 1) multiply_block(p, a, &right, out, row, col, 1, &squares);
    }
  }
  muon_epilogue_complete(out, area, _mm512_reduce_add_ps(squares));
}
#endif
