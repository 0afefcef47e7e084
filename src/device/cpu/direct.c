/* fp32 products that read their operands where they lie. A call costs tens of nanoseconds where one
 * to oneDNN costs hundreds, and it follows a triangle to within 8 rows, so it suits the many small
 * and triangular products of a factorization. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

/* A block's operands, from its first row and column on. */
typedef struct operands {
  const float *a;
  int64_t row_stride;
  int64_t term_stride;
  const float *b;
  int64_t ldb;
} operands;

/* Adds terms [from, to) to the first `used` of a block's vectors. */
MUON_UNROLLED void add_terms(operands o, muon_corner at, int used, int vectors, muon_span terms,
                             muon_sums sums) {
  const float *upper = o.a + terms.from * o.term_stride, *lower = upper + 4 * o.row_stride;
  const float *b = o.b + terms.from * o.ldb;
  for (int64_t left = terms.to - terms.from; left > 0; left--) {
    /* Without this, GCC makes a pointer for each row, and runs out of registers. */
    __asm__("" : "+r"(upper), "+r"(lower));
    __builtin_prefetch(upper + MUON_VECTOR, 0, 2); /* for later blocks, if a is transposed */
    __m512 right[MUON_BLOCK_VECTORS];
    MUON_EACH_VECTOR(v, used) { right[v] = muon_block_load(b, at, v, vectors); }
    MUON_EACH_ROW(i) {
      const __m512 factor = _mm512_set1_ps((i < 4 ? upper : lower)[i % 4 * o.row_stride]);
      MUON_EACH_VECTOR(v, used) { sums[i][v] = _mm512_fmadd_ps(factor, right[v], sums[i][v]); }
    }
    upper += o.term_stride, lower += o.term_stride, b += o.ldb;
  }
}

MUON_UNROLLED void multiply_block(const muon_product *p, operands o, const muon_epilogue *out,
                                  int64_t row, int64_t col, int vectors, __m512 *squares) {
  const muon_corner at = muon_corner_at(out, row, col, vectors);
  muon_span terms =
      muon_terms_for(p, row, col, row + at.rows, muon_min(col + vectors * MUON_VECTOR, out->cols));
  muon_sums sums;
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) { sums[i][v] = _mm512_setzero_ps(); }
  }
  muon_block_fetch_epilogue(out, at, vectors);
  /* The vectors of a lower triangular b begin one after another. */
  MUON_EACH_VECTOR(v, vectors) {
    const bool last = v + 1 == vectors;
    if (!last && p->b_fill != MUON_FILL_LOWER) continue;
    const int64_t end = last ? terms.to : muon_min(terms.to, col + (v + 1) * MUON_VECTOR);
    add_terms(o, at, v + 1, vectors, (muon_span){terms.from, end}, sums);
    terms.from = muon_max(terms.from, end);
  }
  muon_block_finish(out, at, vectors, sums, squares);
}

MUON_AVX512 void muon_direct_product(muon_cpu *worker, const muon_product *p, const muon_view *a,
                                     const muon_view *b, muon_epilogue *out, muon_rectangle area) {
  /* A block always reads all its rows of a. If the last one has fewer, it gets a padded copy. */
  const int64_t bottom = area.row + area.rows, edge = bottom - area.rows % MUON_BLOCK_ROWS;
  float padded[MUON_DIRECT_TERMS][MUON_BLOCK_ROWS];
  for (int64_t k = 0; edge < bottom && k < p->a.cols; k++) {
    MUON_EACH_ROW(i) {
      padded[k][i] = *(const float *)muon_view_at(a, muon_min(edge + i, bottom - 1), k);
    }
  }
  __m512 squares = _mm512_setzero_ps();
  for (int64_t col = area.col; col < area.col + area.cols; col += MUON_BLOCK_COLS) {
    const float *right = (const float *)b->data + (col - area.col);
    for (int64_t row = area.row; row < bottom; row += MUON_BLOCK_ROWS) {
      const operands o = row < edge
                             ? (operands){(const float *)a->data + row * a->row_stride,
                                          a->row_stride, a->col_stride, right, b->row_stride}
                             : (operands){padded[0], 1, MUON_BLOCK_ROWS, right, b->row_stride};
      const int64_t vectors = muon_block_vectors(out, row, col);
      if (out->is_update) muon_fetch_foreseen(worker, 2 * vectors * MUON_BLOCK_ROWS);
      if (vectors == 3) multiply_block(p, o, out, row, col, 3, &squares);
      if (vectors == 2) multiply_block(p, o, out, row, col, 2, &squares);
      if (vectors == 1) multiply_block(p, o, out, row, col, 1, &squares);
    }
  }
  muon_epilogue_complete(out, area, _mm512_reduce_add_ps(squares));
}
#endif
