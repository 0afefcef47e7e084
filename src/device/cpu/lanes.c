/* muon_lanes on AVX-512. An element of 16 matrices is one vector, so the arithmetic is that of
 * plain loops over one matrix, and no lane is idle however small the matrices are. A lane never
 * meets another, so a matrix has the same bits in any company.
 *
 * A thin and long x fills vectors by itself, and turning it into the lanes would cost more than its
 * products. It stays "apart", as an ordinary stack, and only the squares are interleaved. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

_Static_assert(MUON_LANE_COUNT == MUON_VECTOR, "a group of matrices fills a vector");

/* Past these, the kernels that take one matrix are nearly as fast. A matrix without company takes
 * as long as a whole group, which the last limit keeps to about 10 us. */
#define MOST_SIDE 24
#define MOST_ELEMENTS 1024
#define MOST_TERMS 14000 /* of q x */

/* Enough to hide the cost of the calls, and few enough for the L1 cache. */
#define ELEMENTS_AT_A_TIME 4096

/* Between these sizes, an x that thin.c can take stays apart. */
#define LEAST_APART_ELEMENTS 512
#define MOST_APART_ELEMENTS 8192

static bool is_apart(int64_t rows, int64_t cols) {
  return muon_min(rows, cols) <= MUON_THIN_SIDE && rows * cols >= LEAST_APART_ELEMENTS;
}

/* Products keep a block of this side in registers. */
#define BLOCK 4

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument */
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; (i) < (count); (i)++)

/* Calls `function` with one more argument: a constant that is the lesser of `count` and BLOCK. */
#define UP_TO_BLOCK(count, function, ...)                                                          \
  ((count) == 1   ? function(__VA_ARGS__, 1)                                                       \
   : (count) == 2 ? function(__VA_ARGS__, 2)                                                       \
   : (count) == 3 ? function(__VA_ARGS__, 3)                                                       \
                  : function(__VA_ARGS__, BLOCK))

/* The same matrix of each lane. */
typedef struct group {
  __m512 *data;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
} group;

static group transposed(group a) {
  return (group){a.data, a.cols, a.rows, a.col_stride, a.row_stride};
}

/* `first` is the matrix in lane 0. */
static group group_of(const muon_stack *s, int64_t first) {
  __m512 *data = (__m512 *)muon_stack_floats(s, first);
  return s->transposed ? (group){data, s->rows, s->cols, 1, s->rows}
                       : (group){data, s->rows, s->cols, s->cols, 1};
}

static inline __m512 *at(group a, int64_t row, int64_t col) {
  return a.data + row * a.row_stride + col * a.col_stride;
}

MUON_UNROLLED void flag_unless(const muon_work *work, int64_t first, __mmask16 sound,
                               int32_t flag) {
  const __m512i flags = _mm512_loadu_si512(work->flags + first);
  _mm512_storeu_si512(work->flags + first,
                      _mm512_mask_or_epi32(flags, ~sound, flags, _mm512_set1_epi32(flag)));
}

MUON_UNROLLED __mmask16 is_within(__m512 least, __m512 x, float most) {
  return _mm512_cmp_ps_mask(least, x, _CMP_LE_OQ) &
         _mm512_cmp_ps_mask(x, _mm512_set1_ps(most), _CMP_LE_OQ);
}

/* ---- Into the lanes, and out of them ---- */

/* Each way asks for half of what is foreseen, as it moves up to a vector of each matrix. */
MUON_UNROLLED void fetch_foreseen(const muon_work *work, int64_t elements_left) {
  muon_fetch_foreseen((muon_cpu *)work->device,
                      (MUON_FORESEEN * muon_min(elements_left, MUON_VECTOR) + 1) / 2);
}

/* Between these, a norm is found in fp32 with no overflow, and no underflow that matters. */
#define LEAST_NORM 0x1p-40F
#define MOST_NORM 0x1p40F

/* What takes a group's matrices to that norm, from their sums of squares. */
MUON_UNROLLED __m512 find_factors(const muon_work *work, int64_t first, __m512 squares, float norm,
                                  const float *eps) {
  const __m512 size = _mm512_sqrt_ps(squares);
  const __m512 least = _mm512_max_ps(2 * _mm512_loadu_ps(eps + first), _mm512_set1_ps(LEAST_NORM));
  _mm512_storeu_si512(work->flags + first, _mm512_setzero_si512());
  flag_unless(work, first, is_within(least, size, MOST_NORM), MUON_FLAG_INEXACT);
  return norm / size;
}

MUON_UNROLLED float sum_of_squares(const float *from, int64_t count) {
  __m512 squares[BLOCK] = {0};
  int64_t e = 0;
  for (; e + BLOCK * MUON_VECTOR <= count; e += BLOCK * MUON_VECTOR) {
    EACH(i, BLOCK) {
      const __m512 v = _mm512_loadu_ps(from + e + i * MUON_VECTOR);
      squares[i] = _mm512_fmadd_ps(v, v, squares[i]);
    }
  }
  for (; e < count; e += MUON_VECTOR) {
    const __m512 v = _mm512_maskz_loadu_ps(muon_first_lanes(count - e), from + e);
    squares[0] = _mm512_fmadd_ps(v, v, squares[0]);
  }
  return _mm512_reduce_add_ps((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

/* The work is one group at most. */
MUON_UNROLLED void load_apart(const muon_work *work, const muon_stack *x, float norm,
                              const float *eps) {
  const int64_t elements = x->rows * x->cols, lines = x->transposed ? 1 : x->rows;
  const int64_t length = elements / lines;
  const float *restrict from = work->jobs->gradient.data;
  __m512 squares = _mm512_setzero_ps();
  for (int64_t i = 0; i < work->count; i++)
    squares[i] = sum_of_squares(from + i * elements, elements);
  const __m512 factors = find_factors(work, 0, squares, norm, eps);
  for (int64_t i = 0; i < work->count; i++) {
    const float factor = factors[i];
    for (int64_t line = 0; line < lines; line++, from += length) {
      float *restrict to = muon_stack_floats(x, i) + line * x->ld;
      for (int64_t e = 0; e < length; e++) to[e] = factor * from[e];
    }
  }
}

MUON_UNROLLED void interleave(const muon_work *work, const muon_stack *x, float norm,
                              const float *eps) {
  const int64_t elements = x->rows * x->cols;
  for (int64_t first = 0; first < work->count; first += MUON_VECTOR) {
    const float *from = (const float *)work->jobs->gradient.data + first * elements;
    __m512 *to = group_of(x, first).data, squares[BLOCK] = {0};
    for (int64_t e = 0; e < elements; e += MUON_VECTOR) {
      const __mmask16 used = muon_first_lanes(elements - e);
      __m512 v[MUON_VECTOR];
      fetch_foreseen(work, elements - e);
      EACH(i, MUON_VECTOR) { v[i] = _mm512_maskz_loadu_ps(used, from + i * elements + e); }
      muon_transpose_vectors(v);
      EACH(i, MUON_VECTOR) {
        if (e + i >= elements) break;
        to[e + i] = v[i];
        squares[i % BLOCK] = _mm512_fmadd_ps(v[i], v[i], squares[i % BLOCK]);
      }
    }
    const __m512 total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    const __m512 factors = find_factors(work, first, total, norm, eps);
    for (int64_t e = 0; e < elements; e++) to[e] *= factors;
  }
}

MUON_AVX512 static void load(const muon_work *work, const muon_stack *x, float norm,
                             const float *eps) {
  if (is_apart(x->rows, x->cols)) {
    load_apart(work, x, norm, eps);
  } else {
    interleave(work, x, norm, eps);
  }
}

MUON_UNROLLED void deliver(const muon_work *work, int64_t first, const __m512 *from,
                           const muon_delivery *delivery) {
  const int64_t elements = delivery->rows * delivery->cols;
  const muon_view *to = &work->jobs->update;
  void *const data = to->data;
  const bool halves = to->type == MUON_F16;
  __m512 squares[BLOCK] = {0};
  for (int64_t e = 0; e < elements; e += MUON_VECTOR) {
    const __mmask16 used = muon_first_lanes(elements - e);
    __m512 v[MUON_VECTOR];
    fetch_foreseen(work, elements - e);
    EACH(i, MUON_VECTOR) {
      v[i] = e + i < elements ? from[e + i] : _mm512_setzero_ps();
      squares[i % BLOCK] = _mm512_fmadd_ps(v[i], v[i], squares[i % BLOCK]);
    }
    muon_transpose_vectors(v);
    EACH(i, MUON_VECTOR) {
      const int64_t place = (first + i) * elements + e;
      if (halves) {
        _mm256_mask_storeu_epi16((uint16_t *)data + place, used,
                                 _mm512_cvtps_ph(v[i], _MM_FROUND_TO_NEAREST_INT));
      } else {
        _mm512_mask_storeu_ps((float *)data + place, used, v[i]);
      }
    }
  }
  const __m512 size = _mm512_sqrt_ps((squares[0] + squares[1]) + (squares[2] + squares[3]));
  flag_unless(work, first,
              is_within(_mm512_set1_ps(delivery->least_norm), size, delivery->most_norm),
              MUON_FLAG_BAD_UPDATE);
}

/* ---- g = alpha x x^T, summed in fp64 ---- */

/* The block at (row, col), or its lower triangle if it is `diagonal`. A vector of doubles has half
 * of the lanes, and the block takes `halves` of those, from `half` on. */
MUON_UNROLLED void gram_block(group g, double alpha, group x, int64_t row, int64_t col,
                              bool diagonal, int half, int halves, int rows) {
  const int cols = diagonal ? rows : BLOCK;
  __m512d sums[2][BLOCK][BLOCK] = {0};
  for (int64_t k = 0; k < x.cols; k++) {
    EACH(h, halves) {
      __m512d left[BLOCK], right[BLOCK];
      EACH(i, rows) { left[i] = _mm512_cvtps_pd(((const __m256 *)at(x, row + i, k))[half + h]); }
      EACH(j, cols) {
        right[j] =
            diagonal ? left[j] : _mm512_cvtps_pd(((const __m256 *)at(x, col + j, k))[half + h]);
        EACH(i, rows) {
          if (!diagonal || j <= i)
            sums[h][i][j] = _mm512_fmadd_pd(left[i], right[j], sums[h][i][j]);
        }
      }
    }
  }
  EACH(i, rows) {
    EACH(j, cols) {
      if (diagonal && j > i) break;
      EACH(h, halves) {
        ((__m256 *)at(g, row + i, col + j))[half + h] = _mm512_cvtpd_ps(alpha * sums[h][i][j]);
      }
    }
  }
}

MUON_UNROLLED void gram_rows(group g, double alpha, group x, int64_t row, int rows) {
  for (int64_t col = 0; col < row; col += BLOCK) {
    for (int half = 0; half < 2; half++) gram_block(g, alpha, x, row, col, false, half, 1, rows);
  }
  gram_block(g, alpha, x, row, row, true, 0, 2, rows);
}

/* ---- d = alpha a b ---- */

/* The last block of columns may repeat its last. */
MUON_UNROLLED void multiply_rows(group d, float alpha, group a, group b, int64_t row, int rows) {
  for (int64_t col = 0; col < d.cols; col += BLOCK) {
    __m512 sums[BLOCK][BLOCK] = {0};
    int64_t cols[BLOCK];
    EACH(j, BLOCK) { cols[j] = muon_min(col + j, d.cols - 1); }
    for (int64_t k = 0; k < a.cols; k++) {
      EACH(j, BLOCK) {
        const __m512 right = *at(b, k, cols[j]);
        EACH(i, rows) { sums[i][j] = _mm512_fmadd_ps(*at(a, row + i, k), right, sums[i][j]); }
      }
    }
    EACH(i, rows) {
      EACH(j, BLOCK) { *at(d, row + i, cols[j]) = alpha * sums[i][j]; }
    }
  }
}

/* One matrix of a stack of squares, in its lane. */
static muon_view lane_of(const muon_stack *square, int64_t lane) {
  const group all = group_of(square, 0);
  return (muon_view){(float *)all.data + lane, MUON_F32, all.row_stride * MUON_VECTOR,
                     all.col_stride * MUON_VECTOR};
}

static muon_status multiply_apart(const muon_work *work, const muon_product *p, int64_t matrix) {
  const bool wide = p->d.rows <= p->d.cols;
  muon_epilogue out; /* an initializer would clear it by a slow string instruction */
  out.rows = p->d.rows, out.cols = p->d.cols, out.alpha = p->alpha;
  out.is_update = p->delivery.target == MUON_TO_UPDATES, out.mirrored = false, out.squares = 0;
  const muon_view x = muon_stack_view(muon_is_gram(p) || !wide ? &p->a : &p->b, matrix);
  if (muon_is_gram(p)) {
    out.to = lane_of(&p->d, matrix);
    muon_thin_gram(p, &x, &out);
    return MUON_OK;
  }
  const muon_view q = lane_of(wide ? &p->a : &p->b, matrix);
  out.to = out.is_update ? work->jobs->update : muon_stack_view(&p->d, matrix);
  if (out.is_update) out.to.data = muon_view_at(&out.to, matrix * out.rows, 0);
  MUON_TRY(muon_thin_product(work, p, wide ? &q : &x, wide ? &x : &q, &out));
  if (out.is_update) work->flags[matrix] |= muon_judge_update(out.squares, &p->delivery);
  return MUON_OK;
}

MUON_AVX512 static muon_status product(const muon_work *work, const muon_product *p) {
  const muon_stack *like_x = muon_is_gram(p) ? &p->a : &p->d;
  if (is_apart(like_x->rows, like_x->cols)) {
    for (int64_t i = 0; i < work->count; i++) MUON_TRY(multiply_apart(work, p, i));
    return MUON_OK;
  }
  const bool delivers = p->delivery.target == MUON_TO_UPDATES;
  muon_stack to = p->d;
  if (delivers) to.data = work->spare;
  for (int64_t first = 0; first < work->count; first += MUON_VECTOR) {
    group d = group_of(&to, delivers ? 0 : first);
    group a = group_of(&p->a, first), b = group_of(&p->b, first);
    if (d.rows > d.cols) { /* d^T = b^T a^T, so that no block of columns is mostly repeats */
      const group left = a;
      d = transposed(d), a = transposed(b), b = transposed(left);
    }
    for (int64_t row = 0; row < d.rows; row += BLOCK) {
      if (muon_is_gram(p)) {
        UP_TO_BLOCK(d.rows - row, gram_rows, d, p->alpha, a, row);
      } else {
        UP_TO_BLOCK(d.rows - row, multiply_rows, d, p->alpha, a, b, row);
      }
    }
    if (delivers) deliver(work, first, d.data, &p->delivery);
  }
  return MUON_OK;
}

/* ---- Inverses ---- */

/* Where element (i, j) of a symmetric matrix is in its lower triangle, stored row after row. */
static inline int64_t packed(int64_t i, int64_t j) {
  return i >= j ? i * (i + 1) / 2 + j : j * (j + 1) / 2 + i;
}

/* Turns a into minus its inverse, by the sweep operator of statistics. That does the arithmetic of
 * inverses.c but for the roots: the rows that have been swept gather t^T t while the others are
 * eliminated. Returns the lanes whose pivots were positive. */
MUON_UNROLLED __mmask16 sweep(__m512 *restrict a, int64_t n) {
  __mmask16 positive = 0xFFFF;
  for (int64_t k = 0; k < n; k++) {
    __m512 column[MOST_SIDE];
    for (int64_t i = 0; i < n; i++) column[i] = a[packed(i, k)];
    positive &= _mm512_cmp_ps_mask(column[k], _mm512_setzero_ps(), _CMP_GT_OQ);
    const __m512 reciprocal = 1 / column[k];
    for (int64_t i = 0; i < n; i++) {
      const __m512 factor = column[i] * reciprocal;
      __m512 *row = a + packed(i, 0);
      for (int64_t j = 0; j <= i; j++) row[j] = _mm512_fnmadd_ps(factor, column[j], row[j]);
    }
    for (int64_t i = 0; i < n; i++) a[packed(i, k)] = column[i] * reciprocal;
    a[packed(k, k)] = -reciprocal;
  }
  return positive;
}

MUON_UNROLLED void sum_group(const muon_work *work, const muon_inverses *v, int64_t first,
                             int64_t n) {
  const __m512 *g = group_of(&v->g, first).data;
  __m512 *q = group_of(&v->q, first).data;
  __m512 a[MOST_SIDE * (MOST_SIDE + 1) / 2];
  __mmask16 positive = 0xFFFF;
  for (int64_t i = 0; i < n; i++) {
    for (int64_t j = 0; j <= i; j++) q[i * n + j] = v->slope * g[i * n + j];
    q[i * n + i] += v->constant;
  }
  /* The largest term comes last, so that it is rounded once. */
  for (int32_t pole = v->count - 1; pole >= 0; pole--) {
    for (int64_t i = 0; i < n; i++) {
      for (int64_t j = 0; j < i; j++) a[packed(i, j)] = g[i * n + j];
      a[packed(i, i)] = g[i * n + i] + v->shifts[pole];
    }
    positive &= sweep(a, n);
    const __m512 weight = _mm512_set1_ps(v->weights[pole]);
    for (int64_t i = 0; i < n; i++) {
      for (int64_t j = 0; j <= i; j++)
        q[i * n + j] = _mm512_fnmadd_ps(weight, a[packed(i, j)], q[i * n + j]);
    }
  }
  for (int64_t i = 0; i < n; i++) {
    for (int64_t j = 0; j < i; j++) q[j * n + i] = q[i * n + j];
  }
  flag_unless(work, first, positive, MUON_FLAG_INDEFINITE);
}

MUON_AVX512 static muon_status sum_inverses(const muon_work *work, const muon_inverses *v) {
  for (int64_t first = 0; first < work->count; first += MUON_VECTOR) {
    if (v->g.rows <= BLOCK) { /* the loops unroll, and the matrix stays in registers */
      UP_TO_BLOCK(v->g.rows, sum_group, work, v, first);
    } else {
      sum_group(work, v, first, v->g.rows);
    }
  }
  return MUON_OK;
}

/* ---- The table ---- */

static int64_t summed_side(const muon_device *device) {
  (void)device;
  return MOST_SIDE;
}

static muon_status audit(const muon_work *work, const muon_stack *x, const muon_stack *g,
                         float alpha) {
  (void)work, (void)x, (void)g, (void)alpha; /* sums in fp64 need none */
  return MUON_OK;
}

static int64_t width(const muon_device *device, int64_t rows, int64_t cols) {
  const int64_t side = muon_min(rows, cols), elements = rows * cols;
  if (!((const muon_cpu *)device)->has_kernels) return 0;
  if (is_apart(rows, cols)) return muon_min(MOST_APART_ELEMENTS / elements, MUON_VECTOR);
  if (side > MOST_SIDE || elements > MOST_ELEMENTS || side * elements > MOST_TERMS) return 0;
  const int64_t groups = muon_max(ELEMENTS_AT_A_TIME / (MUON_VECTOR * elements), 1);
  return muon_min(groups * MUON_VECTOR, MUON_MOST_IN_LANES);
}

static void *memory(muon_device *device) {
  const muon_cpu *cpu = (const muon_cpu *)device;
  return cpu->workers ? cpu->workers[0].tiles : cpu->tiles;
}

const muon_lanes muon_cpu_lanes = {
    {.product = product, .audit = audit, .sum_inverses = sum_inverses, .summed_side = summed_side},
    width,
    memory,
    MUON_WORKER_BYTES,
    load};
#endif
