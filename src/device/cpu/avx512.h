/* What the CPU's own kernels (direct.c, fixed.c, thin.c, inverses.c and lanes.c) share. They need
 * AVX-512 with VNNI, and other processors multiply with oneDNN instead (product.c).
 *
 * A kernel holds a block of the result in registers: MUON_BLOCK_ROWS rows of up to
 * MUON_BLOCK_VECTORS vectors. When its terms are summed, muon_block_finish() adds the rest of the
 * product's formula and stores it. No element depends on which block or thread it falls to. */
#ifndef MUON_AVX512_H
#define MUON_AVX512_H

#include "device/cpu/cpu.h"

#include <immintrin.h>

#define MUON_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
/* For functions whose loops unroll, and whose arrays become registers, once they are inlined. */
#define MUON_UNROLLED MUON_AVX512 static inline __attribute__((always_inline))

#define MUON_VECTOR INT64_C(16)
#define MUON_BLOCK_ROWS 8
#define MUON_BLOCK_VECTORS 3
#define MUON_BLOCK_COLS (MUON_BLOCK_VECTORS * MUON_VECTOR)

/* NOLINTBEGIN(bugprone-macro-parentheses): they declare their arguments */
#define MUON_EACH_ROW(i) _Pragma("GCC unroll 8") for (int i = 0; (i) < MUON_BLOCK_ROWS; (i)++)
#define MUON_EACH_VECTOR(v, vectors) _Pragma("GCC unroll 3") for (int v = 0; (v) < (vectors); (v)++)
/* NOLINTEND(bugprone-macro-parentheses) */

typedef __m512 muon_sums[MUON_BLOCK_ROWS][MUON_BLOCK_VECTORS];

/* A block's place in the result. Its last vector may be cut short. */
typedef struct muon_corner {
  int64_t row;
  int64_t col;
  int64_t rows;
  __mmask16 last;
} muon_corner;

static inline __mmask16 muon_first_lanes(int64_t count) {
  return count >= MUON_VECTOR ? 0xFFFF : (__mmask16)((1U << count) - 1);
}

MUON_UNROLLED void muon_transpose_vectors(__m512 x[MUON_VECTOR]) {
  __m512 y[MUON_VECTOR];
#pragma GCC unroll 4
  for (int i = 0; i < MUON_VECTOR; i += 4) {
    const __m512 low01 = _mm512_unpacklo_ps(x[i], x[i + 1]);
    const __m512 high01 = _mm512_unpackhi_ps(x[i], x[i + 1]);
    const __m512 low23 = _mm512_unpacklo_ps(x[i + 2], x[i + 3]);
    const __m512 high23 = _mm512_unpackhi_ps(x[i + 2], x[i + 3]);
    y[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    y[i + 1] = _mm512_shuffle_ps(low01, low23, 0xEE);
    y[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    y[i + 3] = _mm512_shuffle_ps(high01, high23, 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    const __m512 even_top = _mm512_shuffle_f32x4(y[i], y[i + 4], 0x88);
    const __m512 odd_top = _mm512_shuffle_f32x4(y[i], y[i + 4], 0xDD);
    const __m512 even_bottom = _mm512_shuffle_f32x4(y[i + 8], y[i + 12], 0x88);
    const __m512 odd_bottom = _mm512_shuffle_f32x4(y[i + 8], y[i + 12], 0xDD);
    x[i] = _mm512_shuffle_f32x4(even_top, even_bottom, 0x88);
    x[i + 4] = _mm512_shuffle_f32x4(odd_top, odd_bottom, 0x88);
    x[i + 8] = _mm512_shuffle_f32x4(even_top, even_bottom, 0xDD);
    x[i + 12] = _mm512_shuffle_f32x4(odd_top, odd_bottom, 0xDD);
  }
}

static inline muon_corner muon_corner_at(const muon_epilogue *out, int64_t row, int64_t col,
                                         int vectors) {
  return (muon_corner){row, col, muon_min(MUON_BLOCK_ROWS, out->rows - row),
                       muon_first_lanes(out->cols - col - (vectors - 1) * MUON_VECTOR)};
}

/* How many vectors the block at (row, col) needs, or 0 or less if it is not wanted. */
static inline int64_t muon_block_vectors(const muon_epilogue *out, int64_t row, int64_t col) {
  const int64_t end = out->lower ? muon_min(row + MUON_BLOCK_ROWS, out->cols) : out->cols;
  return muon_min((end - col + MUON_VECTOR - 1) / MUON_VECTOR, MUON_BLOCK_VECTORS);
}

/* Takes `count` of the cache lines that the worker has foreseen, or returns NULL. */
static inline const char *muon_take_foreseen(muon_cpu *worker, int64_t count) {
  for (muon_lines *lines = worker->foreseen; lines < worker->foreseen + MUON_FORESEEN; lines++) {
    if (lines->count <= 0) continue;
    const char *first = lines->next;
    lines->next += count * MUON_LINE_BYTES;
    lines->count -= count;
    return first;
  }
  return NULL;
}

/* Asks the L2 cache for them. A kernel that does so as it goes keeps the memory busy meanwhile. */
MUON_UNROLLED void muon_fetch_foreseen(muon_cpu *worker, int64_t count) {
  const char *first = muon_take_foreseen(worker, count);
#pragma GCC unroll 4
  for (int64_t i = 0; first && i < count; i++)
    __builtin_prefetch(first + i * MUON_LINE_BYTES, 0, 2);
}

/* Asks the L2 cache for a block's part of a matrix, which the block will need when it finishes. */
MUON_UNROLLED void muon_block_fetch(const void *data, int64_t ld, muon_dtype type, muon_corner at,
                                    int vectors) {
  const int64_t bytes = muon_dtype_bytes(type);
  const char *row = (const char *)data + (at.row * ld + at.col) * bytes;
  for (int64_t i = 0; i < at.rows; i++, row += ld * bytes) {
    MUON_EACH_VECTOR(v, vectors) { __builtin_prefetch(row + v * MUON_VECTOR * bytes, 0, 2); }
  }
}

/* Likewise for the result and the terms of the sum, if the matrices are too large for that cache.
 */
MUON_UNROLLED void muon_block_fetch_epilogue(const muon_epilogue *out, muon_corner at,
                                             int vectors) {
  if (!out->is_large) return;
  if (out->to.col_stride == 1)
    muon_block_fetch(out->to.data, out->to.row_stride, out->to.type, at, vectors);
  for (int t = 0; t < out->term_count; t++) {
    if (out->terms[t].data != out->to.data)
      muon_block_fetch(out->terms[t].data, out->terms[t].ld, MUON_F32, at, vectors);
  }
}

MUON_UNROLLED __m512 muon_block_load(const float *row, muon_corner at, int v, int vectors) {
  return v + 1 < vectors ? _mm512_loadu_ps(row + v * MUON_VECTOR)
                         : _mm512_maskz_loadu_ps(at.last, row + v * MUON_VECTOR);
}

MUON_UNROLLED void muon_block_add_sum(const muon_epilogue *out, muon_corner at, int vectors,
                                      muon_sums sums) {
  for (int t = 0; t < out->term_count; t++) {
    const int64_t ld = out->terms[t].ld;
    const float *from = out->terms[t].data + at.row * ld + at.col;
    const __m512 scale = _mm512_set1_ps(out->terms[t].scale);
    MUON_EACH_ROW(i) {
      MUON_EACH_VECTOR(v, vectors) {
        sums[i][v] = _mm512_fmadd_ps(scale, muon_block_load(from, at, v, vectors), sums[i][v]);
      }
      from += i + 1 < at.rows ? ld : 0;
    }
  }
  if (out->identity == 0 || at.row < at.col || at.row >= at.col + MUON_BLOCK_COLS) return;
  const __m512 identity = _mm512_set1_ps(out->identity);
  MUON_EACH_ROW(i) {
    const uint64_t diagonal = UINT64_C(1) << (at.row - at.col + i);
    MUON_EACH_VECTOR(v, vectors) {
      const __mmask16 lane = (__mmask16)(diagonal >> (v * MUON_VECTOR));
      sums[i][v] = _mm512_mask_add_ps(sums[i][v], lane, sums[i][v], identity);
    }
  }
}

/* Stores alpha sums + the product's sum. An update's squares are added to `squares`. */
MUON_UNROLLED void muon_block_finish(const muon_epilogue *out, muon_corner at, int vectors,
                                     muon_sums sums, __m512 *squares) {
  const __m512 alpha = _mm512_set1_ps(out->alpha);
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) { sums[i][v] = _mm512_mul_ps(alpha, sums[i][v]); }
  }
  muon_block_add_sum(out, at, vectors, sums);
  if (out->is_update) {
    __m512 own[MUON_BLOCK_VECTORS] = {0};
    MUON_EACH_ROW(i) {
      if (i >= at.rows) break;
      MUON_EACH_VECTOR(v, vectors) { own[v] = _mm512_fmadd_ps(sums[i][v], sums[i][v], own[v]); }
    }
    MUON_EACH_VECTOR(v, vectors) {
      *squares = _mm512_mask_add_ps(*squares, v + 1 < vectors ? 0xFFFF : at.last, *squares, own[v]);
    }
  }
  const muon_view to = out->to;
  const bool halves = to.col_stride == 1 && to.type == MUON_F16;
  const bool singles = to.col_stride == 1 && to.type == MUON_F32;
  _Alignas(64) float buffer[MUON_BLOCK_ROWS][MUON_BLOCK_COLS];
  char *row = halves || singles ? muon_view_at(&to, at.row, at.col) : (char *)buffer;
  const int64_t step_bytes =
      halves || singles ? to.row_stride * muon_dtype_bytes(to.type) : (int64_t)sizeof *buffer;
  MUON_EACH_ROW(i) {
    if (i >= at.rows) break;
    MUON_EACH_VECTOR(v, vectors) {
      const __mmask16 lanes = v + 1 < vectors ? 0xFFFF : at.last;
      if (halves) {
        _mm256_mask_storeu_epi16((uint16_t *)row + v * MUON_VECTOR, lanes,
                                 _mm512_cvtps_ph(sums[i][v], _MM_FROUND_TO_NEAREST_INT));
      } else {
        _mm512_mask_storeu_ps((float *)row + v * MUON_VECTOR, lanes, sums[i][v]);
      }
    }
    row += step_bytes;
  }
  for (int64_t i = 0; !halves && !singles && i < at.rows; i++) {
    muon_run_store(&out->to, at.row + i, at.col,
                   muon_min(vectors * MUON_VECTOR, out->cols - at.col), buffer[i]);
  }
}

#endif
