/* Inverse Cholesky factors of small matrices: the leaves of method/inverse.c's recursion, and whole
 * sums of inverses for matrices that are no larger than a leaf. At this size LAPACK is several
 * times slower. With AVX-512, inverses.c takes the sums instead.
 *
 * Elimination on [a | I] leaves [u | t], where a = u^T u and t a t^T = I. Of row i, only u's
 * columns from i on and t's up to i matter, and they lie side by side: a window of fixed width,
 * which is held in registers. Rows go in groups, which share their loads. */
#include "device/cpu/cpu.h"

#define LANES INT64_C(16)
#define MOST_BLOCKS (MUON_CPU_LEAF / LANES)
#define GROUP 4

/* A block is LANES floats. They are plain arrays, since GCC's code for a vector type that is wider
 * than the processor's is ten times slower. */
typedef float window[GROUP][MOST_BLOCKS + 1][LANES];

/* These take their widths as constants, so that their loops unroll. */
#define UNROLLED static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int64_t i = 0; (i) < (count); (i)++)
#define EACH_LANE(l) _Pragma("omp simd") for (int64_t l = 0; (l) < LANES; (l)++)
#define EACH_ELEMENT(b, l, width) EACH(b, width) EACH_LANE(l)

/* An n x 2 n matrix [left | right]. Each half of a row has `blocks` blocks, and there are rows up
 * to a multiple of GROUP. */
typedef struct tableau {
  float *data;
  int64_t n;
  int64_t blocks;
} tableau;

static tableau tableau_in(const muon_cpu *worker, int64_t n, int64_t index) {
  _Static_assert((INT64_C(1) + MUON_MAX_INVERSES) * 2 * MUON_CPU_LEAF * MUON_CPU_LEAF <
                     MUON_TILE * MUON_TILE,
                 "they fit a worker's tile");
  const int64_t blocks = muon_ceil_div(n, LANES);
  /* A block between them keeps their rows in different sets of the cache. */
  const int64_t floats = (muon_round_up(n, GROUP) * 2 * blocks + 1) * LANES;
  return (tableau){worker->tiles + index * floats, n, blocks};
}

UNROLLED float *row_of(tableau t, int64_t row) { return t.data + row * 2 * t.blocks * LANES; }

/* `count` floats, at most `blocks` blocks of them. A call to memcpy() would take longer. */
UNROLLED void copy_row(const float *from, int64_t count, int64_t blocks, float *to) {
  if (count < LANES) {
    memcpy(to, from, (size_t)count * sizeof *to);
    return;
  }
  for (int64_t b = 0; b < blocks; b++) {
    const int64_t at = muon_min(b * LANES, count - LANES);
    EACH_LANE(l) to[at + l] = from[at + l];
  }
}

/* [a | I] */
UNROLLED void set_up(const float *a, int64_t ld, tableau start) {
  static const float unit[2 * MUON_CPU_LEAF] = {[MUON_CPU_LEAF] = 1};
  for (int64_t i = 0; i < muon_round_up(start.n, GROUP); i++) {
    float *row = row_of(start, i);
    EACH_ELEMENT(b, l, start.blocks) {
      row[b * LANES + l] = 0;
      row[(start.blocks + b) * LANES + l] = unit[MUON_CPU_LEAF - i + b * LANES + l];
    }
    if (i < start.n) copy_row(a + i * ld, start.n, start.blocks, row);
  }
}

/* Over rows [from, to), adds sign times a row's element `col + r` times its `width` blocks from
 * `first` on to sums[r]. */
UNROLLED void add_rows(tableau t, int64_t from, int64_t to, float sign, int64_t col, int64_t first,
                       int64_t width, window sums) {
  for (int64_t j = from; j < to; j++) {
    const float *row = row_of(t, j);
    EACH(r, GROUP) {
      const float factor = row[col + r];
      EACH_ELEMENT(b, l, width) sums[r][b][l] += sign * (factor * row[(first + b) * LANES + l]);
    }
  }
}

/* Writes rows i to i + GROUP of [u | t], after the earlier ones. Returns whether their pivots were
 * positive. */
UNROLLED bool eliminate_group(tableau start, float shift, int64_t i, tableau done) {
  const int64_t first = i / LANES, width = done.blocks + 1;
  window rows;
  EACH(r, GROUP)
  EACH_ELEMENT(b, l, width) rows[r][b][l] = row_of(start, i + r)[(first + b) * LANES + l];
  add_rows(done, 0, i, -1, i, first, width, rows);

  /* The group's own pivots are found apart, where no root is waited for. */
  float pivots[GROUP][GROUP], scales[GROUP];
  EACH(r, GROUP) {
    EACH_LANE(l) row_of(done, i + r)[first * LANES + l] = rows[r][0][l];
    EACH(c, GROUP) pivots[r][c] = row_of(done, i + r)[i + c];
    pivots[r][r] += i + r < done.n ? shift : 1;
  }
  bool definite = true;
  EACH(r, GROUP) {
    const bool positive = pivots[r][r] > 0 && pivots[r][r] < INFINITY;
    const float pivot = positive ? pivots[r][r] : INFINITY;
    definite &= positive;
    scales[r] = 1 / sqrtf(pivot);
    EACH(s, GROUP) {
      EACH(c, GROUP) if (s > r && c >= s) pivots[s][c] -= pivots[r][s] / pivot * pivots[r][c];
    }
  }

  EACH(r, GROUP) {
    float *to = row_of(done, i + r);
    EACH_ELEMENT(b, l, done.blocks) to[(done.blocks + b) * LANES + l] = 0;
    EACH(s, GROUP) {
      if (s >= r) break;
      const float factor = pivots[s][r] * scales[s];
      EACH_ELEMENT(b, l, width) rows[r][b][l] -= factor * rows[s][b][l];
    }
    EACH_ELEMENT(b, l, width) to[(first + b) * LANES + l] = rows[r][b][l] *= scales[r];
  }
  return definite;
}

/* Factors a + shift I for each shift, into the worker's tableaus from 1 on. They take turns, so
 * that each fills the others' waits. */
UNROLLED bool eliminate(const muon_cpu *worker, const float *a, int64_t ld, int64_t n,
                        int64_t blocks, const float *shifts, int32_t count) {
  const tableau start = {tableau_in(worker, n, 0).data, n, blocks};
  bool definite = true;
  set_up(a, ld, start);
  for (int64_t i = 0; i < n; i += GROUP) {
    for (int32_t k = 0; k < count; k++) {
      const tableau done = {tableau_in(worker, n, 1 + k).data, n, blocks};
      definite &= eliminate_group(start, shifts[k], i, done);
    }
  }
  return definite;
}

MUON_VECTORIZED static bool factor(const muon_cpu *worker, const muon_stack *a, int64_t matrix,
                                   const float *shifts, int32_t count) {
  const float *data = muon_stack_floats(a, matrix);
  _Static_assert(MOST_BLOCKS == 4, "each width has a case, here and in sum_lower()");
  if (a->rows <= LANES) return eliminate(worker, data, a->ld, a->rows, 1, shifts, count);
  if (a->rows <= 2 * LANES) return eliminate(worker, data, a->ld, a->rows, 2, shifts, count);
  if (a->rows <= 3 * LANES) return eliminate(worker, data, a->ld, a->rows, 3, shifts, count);
  return eliminate(worker, data, a->ld, a->rows, 4, shifts, count);
}

MUON_VECTORIZED static void copy_factor(tableau t, float *out, int64_t ld) {
  for (int64_t i = 0; i < t.n; i++)
    copy_row(row_of(t, i) + t.blocks * LANES, t.n, t.blocks, out + i * ld);
}

static void zero_right(const muon_stack *stack, int64_t matrix) {
  const muon_view view = muon_stack_view(stack, matrix);
  const size_t bytes = (size_t)((stack->cols - stack->rows) * muon_dtype_bytes(stack->type));
  for (int64_t row = 0; bytes > 0 && row < stack->rows; row++)
    memset(muon_view_at(&view, row, stack->rows), 0, bytes);
}

typedef struct leaf_job {
  const muon_work *work;
  const muon_leaf *leaf;
  const muon_inverses *inverses;
} leaf_job;

static muon_status invert_leaf(muon_cpu *worker, int64_t matrix, void *context) {
  const muon_work *work = ((const leaf_job *)context)->work;
  const muon_leaf *leaf = ((const leaf_job *)context)->leaf;
  const int64_t n = leaf->a.rows;
  const muon_view a = muon_stack_view(&leaf->a, matrix);
  float *t = muon_stack_floats(&leaf->t, matrix);
  if (leaf->fill == MUON_FILL_LOWER) muon_mirror(&a, (muon_rectangle){0, 0, n, n});
  const float shift = leaf->shift * muon_owed_to(work->owed, matrix, -2);
  if (!factor(worker, &leaf->a, matrix, &shift, 1))
    muon_cpu_flag(work, matrix, MUON_FLAG_INDEFINITE);
  copy_factor(tableau_in(worker, n, 1), t, leaf->t.ld);
  zero_right(&leaf->t, matrix);
  if (!leaf->copy.data) return MUON_OK;

  const muon_view copy = muon_stack_view(&leaf->copy, matrix);
  const float scale = leaf->copy_scale * muon_owed_to(work->owed, matrix, -1);
  for (int64_t i = 0; i < n * n; i++)
    muon_store(muon_view_at(&copy, i / n, i % n), copy.type, 0,
               scale * t[i / n * leaf->t.ld + i % n]);
  zero_right(&leaf->copy, matrix);
  return MUON_OK;
}

muon_status muon_cpu_inverse_cholesky(const muon_work *work, const muon_leaf *leaf) {
  leaf_job job = {work, leaf};
  return muon_cpu_for(work->device,
                      &(muon_loop){.count = work->count, .body = invert_leaf, .context = &job});
}

/* The left half of the first tableau is g. It becomes q in rows i to i + GROUP, for `width` blocks.
 * An inverse is t^T t. */
UNROLLED void sum_group(const muon_cpu *worker, const muon_inverses *v, int64_t i, int64_t width) {
  const tableau g = tableau_in(worker, v->g.rows, 0);
  const float slope = v->slope, constant = v->constant;
  EACH(r, GROUP) {
    float *row = row_of(g, i + r);
    EACH_ELEMENT(b, l, width) {
      const int64_t at = b * LANES + l;
      row[at] = slope * row[at] + constant * row[g.blocks * LANES + at];
    }
  }
  /* The largest term comes last, so that it is rounded once. */
  for (int32_t k = v->count - 1; k >= 0; k--) {
    const float weight = v->weights[k];
    window sums;
    EACH(r, GROUP) EACH_ELEMENT(b, l, width) sums[r][b][l] = 0;
    add_rows(tableau_in(worker, g.n, 1 + k), i, g.n, 1, g.blocks * LANES + i, g.blocks, width,
             sums);
    EACH(r, GROUP)
    EACH_ELEMENT(b, l, width) row_of(g, i + r)[b * LANES + l] += weight * sums[r][b][l];
  }
}

/* Writes the rows of q whose diagonal lies in the last of `width` blocks, up to its end. */
UNROLLED void sum_band(const muon_cpu *worker, const muon_inverses *v, int64_t width, float *q) {
  const tableau g = tableau_in(worker, v->g.rows, 0);
  const int64_t from = (width - 1) * LANES, to = muon_min(g.n, width * LANES);
  for (int64_t i = from; i < to; i += GROUP) sum_group(worker, v, i, width);
  for (int64_t i = from; i < to; i++) copy_row(row_of(g, i), to, width, q + i * v->q.ld);
}

MUON_VECTORIZED static void sum_lower(const muon_cpu *worker, const muon_inverses *v, float *q) {
  sum_band(worker, v, 1, q);
  sum_band(worker, v, 2, q);
  sum_band(worker, v, 3, q);
  sum_band(worker, v, 4, q);
}

int64_t muon_cpu_summed_side(const muon_device *device) {
  return ((const muon_cpu *)device)->has_kernels ? MUON_INVERSES_SIDE : MUON_CPU_LEAF;
}

/* As muon_inverses_sum_lower(), on any processor. */
static bool factor_and_sum(const muon_cpu *worker, const muon_inverses *v, int64_t matrix) {
#ifdef __x86_64__
  if (worker->has_kernels) return muon_inverses_sum_lower(worker, v, matrix);
#endif
  const bool definite = factor(worker, &v->g, matrix, v->shifts, v->count);
  sum_lower(worker, v, muon_stack_floats(&v->q, matrix));
  return definite;
}

static muon_status sum_inverses(muon_cpu *worker, int64_t matrix, void *context) {
  const leaf_job *job = context;
  const muon_inverses *v = job->inverses;
  const muon_view q = muon_stack_view(&v->q, matrix);
  if (!factor_and_sum(worker, v, matrix)) muon_cpu_flag(job->work, matrix, MUON_FLAG_INDEFINITE);
  for (int64_t row = LANES; row < v->q.rows; row += LANES)
    muon_mirror(&q, (muon_rectangle){row, 0, muon_min(LANES, v->q.rows - row), row});
  return MUON_OK;
}

muon_status muon_cpu_sum_inverses(const muon_work *work, const muon_inverses *inverses) {
  leaf_job job = {work, .inverses = inverses};
  return muon_cpu_for(work->device,
                      &(muon_loop){.count = work->count, .body = sum_inverses, .context = &job});
}
