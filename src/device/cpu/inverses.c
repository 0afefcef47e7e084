/* muon_algebra.sum_inverses on AVX-512, for a matrix that the L2 cache holds.
 * The recursion of method/inverse.c would spend most of its time there on copies and on products
 * too small to run at speed. Here nearly all the arithmetic is one loop over a block of registers.
 *
 * The elimination is that of cholesky.c: [g + shift I | I] becomes [u | t], and the inverse is
 * t^T t. A row of the tableau has t's vectors up to the one with the diagonal, and then u's from
 * that one on. So element (i, j) of t is in column j, and that of u in column j + MUON_VECTOR. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

/* Each pivot waits for the last, so this many shifts are factored together, and fill each other's
 * waits. Past TOGETHER_SIDE the waits matter less than the cache, which holds one tableau better.
 */
#define TOGETHER 3
#define TOGETHER_SIDE 96

/* If these were inlined, GCC would keep their constants in registers that the sums need. */
#define APART MUON_AVX512 static __attribute__((noinline))

/* One shift's tableau, and the group of rows that is being worked on. */
typedef struct group {
  float *tableau;
  int64_t ld;
  int64_t row;
  int64_t rows;
} group;

/* The same rows in the tableau that lies `index` after this one, of n rows. */
MUON_UNROLLED group in_tableau(group at, int64_t n, int64_t index) {
  at.tableau += index * muon_round_up(n, MUON_BLOCK_ROWS) * at.ld;
  return at;
}

/* A matrix of the caller's, whose rows must not be touched past their ends. */
typedef struct square {
  float *data;
  int64_t ld;
  int64_t n;
} square;

MUON_UNROLLED float *element_of(group at, int64_t i, int64_t col) {
  return at.tableau + (at.row + i) * at.ld + col;
}

/* The lane of the diagonal in the vector of that row which starts at `col`, if it has one. */
MUON_UNROLLED __mmask16 diagonal_lane(int64_t row, int64_t col) {
  return (uint64_t)(row - col) < MUON_VECTOR ? (__mmask16)(1U << (row - col)) : 0;
}

MUON_UNROLLED __m512 load_row(square a, int64_t row, int64_t col) {
  return _mm512_maskz_loadu_ps(muon_first_lanes(a.n - col),
                               a.data + muon_min(row, a.n - 1) * a.ld + col);
}

/* Over the tableau's `rows`, adds or subtracts a row's element `factors` + i times its vectors from
 * column `col` on, to row i of the sums. */
MUON_UNROLLED void add_rows(group at, muon_span rows, int64_t factors, bool subtracts, int64_t col,
                            int vectors, muon_sums sums) {
  const float *row = at.tableau + rows.from * at.ld;
  const float *left = row + factors, *right = row + col;
  for (int64_t j = rows.from; j < rows.to; j++, left += at.ld, right += at.ld) {
    __m512 x[MUON_BLOCK_VECTORS];
    MUON_EACH_VECTOR(v, vectors) { x[v] = _mm512_load_ps(right + v * MUON_VECTOR); }
    MUON_EACH_ROW(i) {
      const __m512 factor = _mm512_set1_ps(left[i]);
      MUON_EACH_VECTOR(v, vectors) {
        sums[i][v] = subtracts ? _mm512_fnmadd_ps(factor, x[v], sums[i][v])
                               : _mm512_fmadd_ps(factor, x[v], sums[i][v]);
      }
    }
  }
}

/* The group's rows of g from column `col` on, less what the earlier rows take from them. */
MUON_UNROLLED void reduce_g(group at, square g, int64_t col, int vectors, muon_sums sums) {
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) { sums[i][v] = load_row(g, at.row + i, col + v * MUON_VECTOR); }
  }
  add_rows(at, (muon_span){0, at.row}, MUON_VECTOR + at.row, true, MUON_VECTOR + col, vectors,
           sums);
}

/* Leaves the group's vector with the diagonal in u's place, for find_pivots(). */
MUON_UNROLLED void reduce_diagonal(group at, square g) {
  const int64_t col = at.row / MUON_VECTOR * MUON_VECTOR;
  muon_sums sums;
  reduce_g(at, g, col, 1, sums);
  MUON_EACH_ROW(i) { _mm512_store_ps(element_of(at, i, MUON_VECTOR + col), sums[i][0]); }
}

/* Finishes that vector for each shift, and writes the reciprocal roots of its pivots. Returns
 * whether they were positive. What lies left of the diagonal is never used. */
MUON_UNROLLED bool find_pivots(group first, int64_t n, const float *shifts, int count,
                               float scales[TOGETHER][MUON_VECTOR]) {
  const int lane = (int)(first.row % MUON_VECTOR);
  const int64_t col = MUON_VECTOR + first.row - lane;
  __m512 rows[MUON_BLOCK_ROWS][TOGETHER];
  MUON_EACH_VECTOR(k, count) {
    MUON_EACH_ROW(i) { rows[i][k] = _mm512_load_ps(element_of(in_tableau(first, n, k), i, col)); }
  }
  __mmask16 positive = 0xFFFF;
  MUON_EACH_ROW(i) {
    if (i >= first.rows) break;
    __m512 divided[TOGETHER];
    MUON_EACH_VECTOR(k, count) {
      const __m512 pivot =
          _mm512_permutexvar_ps(_mm512_set1_epi32(lane + i), rows[i][k] + shifts[k]);
      divided[k] = rows[i][k] / pivot;
      const __m512 scale = 1 / _mm512_sqrt_ps(pivot);
      positive &= _mm512_cmp_ps_mask(scale * pivot, _mm512_setzero_ps(), _CMP_GT_OQ);
      scales[k][i] = scale[0];
      _mm512_store_ps(element_of(in_tableau(first, n, k), i, col), rows[i][k] * scale);
    }
    MUON_EACH_ROW(j) {
      if (j <= i) continue;
      MUON_EACH_VECTOR(k, count) {
        const __m512 factor = _mm512_permutexvar_ps(_mm512_set1_epi32(lane + j), rows[i][k]);
        rows[j][k] = _mm512_fnmadd_ps(factor, divided[k], rows[j][k]);
      }
    }
  }
  return positive;
}

/* Eliminates within the group, and stores its rows from the tableau's column `col` on. */
MUON_UNROLLED void substitute(group at, const float *scales, int64_t col, int vectors,
                              muon_sums sums) {
  MUON_EACH_ROW(i) {
    if (i >= at.rows) break;
    const float *factors = element_of(at, i, MUON_VECTOR + at.row);
    MUON_EACH_VECTOR(v, vectors) {
      sums[i][v] *= scales[i];
      _mm512_store_ps(element_of(at, i, col + v * MUON_VECTOR), sums[i][v]);
    }
    MUON_EACH_ROW(j) {
      if (j <= i) continue;
      const __m512 factor = _mm512_set1_ps(factors[j]);
      MUON_EACH_VECTOR(v, vectors) {
        sums[j][v] = _mm512_fnmadd_ps(factor, sums[i][v], sums[j][v]);
      }
    }
  }
}

MUON_UNROLLED void write_u(group at, square g, const float *scales, int64_t col, int vectors) {
  muon_sums sums;
  reduce_g(at, g, col, vectors, sums);
  substitute(at, scales, MUON_VECTOR + col, vectors, sums);
}

MUON_UNROLLED void write_t(group at, const float *scales, int64_t col, int vectors) {
  muon_sums sums;
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) {
      const __mmask16 one = v + 1 < vectors ? 0 : diagonal_lane(at.row + i, col + v * MUON_VECTOR);
      sums[i][v] = _mm512_maskz_mov_ps(one, _mm512_set1_ps(1));
    }
  }
  /* The vectors of a lower triangle begin one after another. */
  MUON_EACH_VECTOR(v, vectors) {
    const int64_t from = col + v * MUON_VECTOR;
    add_rows(at, (muon_span){from, v + 1 < vectors ? from + MUON_VECTOR : at.row},
             MUON_VECTOR + at.row, true, col, v + 1, sums);
  }
  substitute(at, scales, col, vectors, sums);
}

/* Calls `block` with its last two arguments for the blocks of columns [from, to). */
#define EACH_BLOCK(from, to, block, ...)                                                           \
  for (int64_t col = (from); col < (to); col += MUON_BLOCK_COLS) {                                 \
    if (col + 2 * MUON_VECTOR < (to)) {                                                            \
      block(__VA_ARGS__, col, 3);                                                                  \
    } else if (col + MUON_VECTOR < (to)) {                                                         \
      block(__VA_ARGS__, col, 2);                                                                  \
    } else {                                                                                       \
      block(__VA_ARGS__, col, 1);                                                                  \
    }                                                                                              \
  }

APART void finish_u(const group *at, const square *g, const float *scales){
    EACH_BLOCK(muon_round_up(at->row + 1, MUON_VECTOR), g->n, write_u, *at, *g, scales)}

APART void finish_t(const group *at,
                    const float *scales){EACH_BLOCK(0, at->row + 1, write_t, *at, scales)}

/* `count` is 1 or TOGETHER. */
APART bool factor_group(const group *first, const square *g, const float *shifts, int count) {
  float scales[TOGETHER][MUON_VECTOR];
  for (int k = 0; k < count; k++) reduce_diagonal(in_tableau(*first, g->n, k), *g);
  const bool definite = count == 1 ? find_pivots(*first, g->n, shifts, 1, scales)
                                   : find_pivots(*first, g->n, shifts, TOGETHER, scales);
  for (int k = 0; k < count; k++) {
    const group at = in_tableau(*first, g->n, k);
    if (at.row / MUON_VECTOR < (g->n - 1) / MUON_VECTOR) finish_u(&at, g, scales[k]);
    finish_t(&at, scales[k]);
  }
  return definite;
}

/* q = keep from + identity I + the sum of weights[k] t^T t over `count` tableaus */
typedef struct summands {
  square q;
  square from;
  float keep;
  float identity;
  const float *weights;
  int count;
} summands;

MUON_UNROLLED void sum_block(group first, const summands *s, int64_t col, int vectors) {
  const int64_t n = s->q.n;
  muon_sums total, sums;
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) {
      const int64_t row = first.row + i, at = col + v * MUON_VECTOR;
      const __m512 kept = s->keep * load_row(s->from, row, at);
      const __mmask16 lane = v + 1 < vectors ? 0 : diagonal_lane(row, at);
      total[i][v] = _mm512_mask_add_ps(kept, lane, kept, _mm512_set1_ps(s->identity));
    }
  }
  for (int k = s->count - 1; k >= 0; k--) {
    __asm__("" : "+m"(total) : : "memory"); /* the sums need all the registers */
    MUON_EACH_ROW(i) {
      MUON_EACH_VECTOR(v, vectors) { sums[i][v] = _mm512_setzero_ps(); }
    }
    add_rows(in_tableau(first, n, k), (muon_span){first.row, n}, first.row, false, col, vectors,
             sums);
    const __m512 weight = _mm512_set1_ps(s->weights[k]);
    MUON_EACH_ROW(i) {
      MUON_EACH_VECTOR(v, vectors) {
        total[i][v] = _mm512_fmadd_ps(weight, sums[i][v], total[i][v]);
      }
    }
  }
  const square q = s->q;
  MUON_EACH_ROW(i) {
    if (i >= first.rows) break;
    MUON_EACH_VECTOR(v, vectors) {
      const int64_t at = col + v * MUON_VECTOR;
      _mm512_mask_storeu_ps(q.data + (first.row + i) * q.ld + at,
                            v + 1 < vectors ? 0xFFFF : muon_first_lanes(n - at), total[i][v]);
    }
  }
}

APART void sum_group(const group *first, const summands *s) {
  EACH_BLOCK(0, first->row + 1, sum_block, *first, s)
}

static group group_at(const muon_cpu *worker, int64_t n, int64_t row) {
  _Static_assert(TOGETHER * MUON_INVERSES_SIDE * (MUON_INVERSES_SIDE + 2 * MUON_VECTOR) *
                         sizeof(float) <=
                     MUON_WORKER_BYTES,
                 "the tableaus fit a worker's tiles");
  /* An odd number of cache lines spreads a column over the cache's sets. */
  const int64_t ld = ((muon_ceil_div(n, MUON_VECTOR) + 1) | 1) * MUON_VECTOR;
  return (group){worker->tiles, ld, row, muon_min(MUON_BLOCK_ROWS, n - row)};
}

static square square_of(const muon_stack *stack, int64_t matrix) {
  return (square){muon_stack_floats(stack, matrix), stack->ld, stack->rows};
}

static bool factor(const muon_cpu *worker, square g, const float *shifts, int count) {
  bool definite = true;
  for (int64_t row = 0; row < g.n; row += MUON_BLOCK_ROWS) {
    const group at = group_at(worker, g.n, row);
    definite &= factor_group(&at, &g, shifts, count);
  }
  return definite;
}

bool muon_inverses_sum_lower(const muon_cpu *worker, const muon_inverses *v, int64_t matrix) {
  const square g = square_of(&v->g, matrix), q = square_of(&v->q, matrix);
  summands s = {q, g, v->slope, v->constant};
  bool definite = true;
  /* The largest term comes last, so that it is rounded once. */
  for (int left = v->count; left > 0; s = (summands){q, q, 1, 0}) {
    s.count = left >= TOGETHER && g.n <= TOGETHER_SIDE ? TOGETHER : 1;
    left -= s.count;
    s.weights = v->weights + left;
    definite &= factor(worker, g, v->shifts + left, s.count);
    for (int64_t row = 0; row < g.n; row += MUON_BLOCK_ROWS) {
      const group at = group_at(worker, g.n, row);
      sum_group(&at, &s);
    }
  }
  return definite;
}
#endif
