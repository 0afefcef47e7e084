/* The two products with a matrix x of at most MUON_THIN_SIDE lines, as in a LoRA adapter. The other
 * kernels give each line a lane, and would leave most lanes idle. Here the lanes run along x's
 * memory: along one line if x is wide, and over several short rows at once if it is tall.
 *
 * x x^T is summed in fp64, which needs no packing and no audit. Products with a small square factor
 * have the bits of direct.c's. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

/* Lines are taken in fours. */
#define QUAD 4
#define DOUBLES INT64_C(8) /* in a vector */
/* A task of a loop takes this much of the long side. */
#define STRIP INT64_C(4096)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument */
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; (i) < (count); (i)++)

/* Element k of line i is data[i ld + k] if it is wide, and otherwise data[k ld + i]. */
typedef struct thin {
  const float *data;
  int64_t ld;
  int64_t lines;
  int64_t length;
} thin;

/* In a vector of a tall x's rows: the lane where each lane's row starts, and each lane's line. */
typedef struct places {
  __m512i starts;
  __m512i lines;
} places;

MUON_UNROLLED places places_in(thin x) {
  const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i rows = _mm512_cvttps_epi32(_mm512_cvtepi32_ps(lane) / (float)x.lines);
  const __m512i starts = _mm512_mullo_epi32(rows, _mm512_set1_epi32((int)x.lines));
  return (places){starts, _mm512_sub_epi32(lane, starts)};
}

/* ---- x x^T ---- */

typedef double gram[MUON_THIN_SIDE][MUON_THIN_SIDE];

/* The sums of the lanes of four vectors. */
MUON_UNROLLED __m256d totals_of(const __m512d x[QUAD]) {
  const __m512d first = _mm512_unpacklo_pd(x[0], x[1]) + _mm512_unpackhi_pd(x[0], x[1]);
  const __m512d second = _mm512_unpacklo_pd(x[2], x[3]) + _mm512_unpackhi_pd(x[2], x[3]);
  const __m512d both =
      _mm512_permutex2var_pd(first, _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13), second) +
      _mm512_permutex2var_pd(first, _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15), second);
  return _mm512_castpd512_pd256(both) + _mm512_extractf64x4_pd(both, 1);
}

/* The block of g of that side at (row, col), or its lower triangle if those are equal. */
MUON_UNROLLED void wide_gram_block(thin x, int row, int col, int side, gram g) {
  __m512d sums[QUAD][QUAD] = {0};
  const __mmask8 last = (__mmask8)muon_first_lanes(x.length % DOUBLES);
  for (int64_t k = 0; k < x.length; k += DOUBLES) {
    const __mmask8 used = k + DOUBLES <= x.length ? 0xFF : last;
    __m512d terms[MUON_THIN_SIDE];
    EACH(i, MUON_THIN_SIDE) {
      const float *line = x.data + muon_min(i, x.lines - 1) * x.ld;
      terms[i] = _mm512_cvtps_pd(_mm256_maskz_loadu_ps(used, line + k));
    }
    EACH(i, side) {
      EACH(j, side) {
        if (col + j <= row + i)
          sums[i][j] = _mm512_fmadd_pd(terms[row + i], terms[col + j], sums[i][j]);
      }
    }
  }
  EACH(i, QUAD) { _mm256_storeu_pd(&g[row + i][col], totals_of(sums[i])); }
}

MUON_UNROLLED void add_turns(const float *from, int64_t count, const __m512i *sources, int side,
                             __m512d *sums) {
  const __m512d rows =
      _mm512_cvtps_pd(_mm256_maskz_loadu_ps((__mmask8)muon_first_lanes(count), from));
  EACH(turn, side / 2 + 1) {
    sums[turn] =
        _mm512_fmadd_pd(turn ? _mm512_permutexvar_pd(sources[turn], rows) : rows, rows, sums[turn]);
  }
}

/* A row meets each of its rotations up to half a turn, which pairs all its elements. `side` is at
 * least the number of lines. */
MUON_UNROLLED void tall_gram(thin x, int side, gram g) {
  enum { MOST_WAYS = 4 };
  const int ways = side > 2 ? 2 : MOST_WAYS; /* sums that do not wait for each other */
  const places at = places_in(x);
  const __m512i starts = _mm512_cvtepi32_epi64(_mm512_castsi512_si256(at.starts));
  const __m512i lines = _mm512_cvtepi32_epi64(_mm512_castsi512_si256(at.lines));
  const int64_t step = DOUBLES / x.lines * x.lines, end = x.length * x.lines;
  __m512i sources[QUAD + 1];
  EACH(turn, side / 2 + 1) {
    const __m512i turned = lines + turn;
    sources[turn] = starts + _mm512_min_epu64(turned, turned - x.lines);
  }
  __m512d sums[MOST_WAYS][QUAD + 1] = {0};
  int64_t from = 0;
  for (; from + ways * step <= end; from += ways * step) {
    EACH(way, ways) { add_turns(x.data + from + way * step, step, sources, side, sums[way]); }
  }
  for (; from < end; from += step)
    add_turns(x.data + from, muon_min(step, end - from), sources, side, sums[0]);
  EACH(turn, side / 2 + 1) {
    const __m512d all = (sums[0][turn] + sums[1][turn]) + (sums[2][turn] + sums[3][turn]);
    for (int64_t i = 0; turn <= x.lines / 2 && i < x.lines; i++) {
      const int64_t j = i + turn < x.lines ? i + turn : i + turn - x.lines;
      double sum = 0;
      for (int64_t lane = i; lane < step; lane += x.lines) sum += all[lane];
      g[i][j] = g[j][i] = sum;
    }
  }
}

bool muon_thin_gram_suits(const muon_product *p, const muon_epilogue *out) {
  return muon_is_gram(p) && p->a.rows <= MUON_THIN_SIDE && !out->is_update &&
         out->to.type == MUON_F32 && out->term_count == 0 && out->identity == 0 &&
         (!p->a.transposed || p->a.ld == p->a.rows);
}

MUON_AVX512 void muon_thin_gram(const muon_product *p, const muon_view *a,
                                const muon_epilogue *out) {
  const thin x = {a->data, p->a.ld, p->a.rows, p->a.cols};
  gram g;
  EACH(i, MUON_THIN_SIDE) { _mm512_storeu_pd(g[i], _mm512_setzero_pd()); }
  if (!p->a.transposed && x.lines == 2) {
    wide_gram_block(x, 0, 0, 2, g);
  } else if (!p->a.transposed && x.lines > 2) { /* one line is as tall as it is wide */
    wide_gram_block(x, 0, 0, QUAD, g);
    if (x.lines > QUAD) wide_gram_block(x, QUAD, 0, QUAD, g);
    if (x.lines > QUAD) wide_gram_block(x, QUAD, QUAD, QUAD, g);
  } else if (x.lines > QUAD) {
    tall_gram(x, 2 * QUAD, g);
  } else if (x.lines > 2) {
    tall_gram(x, QUAD, g);
  } else if (x.lines == 2) {
    tall_gram(x, 2, g);
  } else {
    tall_gram(x, 1, g);
  }
  float *to = out->to.data;
  const int64_t ld = out->to.row_stride, step = out->to.col_stride;
  EACH(i, MUON_THIN_SIDE) {
    if (i >= x.lines) break;
    EACH(j, i + 1) {
      to[i * ld + j * step] = to[j * ld + i * step] = (float)(out->alpha * g[i][j]);
    }
  }
}

/* ---- q x, and x q if x is tall ---- */

typedef struct thin_job {
  thin x;
  bool tall;
  muon_epilogue *out;
  float q[MUON_THIN_SIDE][MUON_THIN_SIDE]; /* row k has the factors of x's line k, or zeros */
} thin_job;

static inline bool is_halves(const muon_view *to) {
  return to->type == MUON_F16 && to->col_stride == 1;
}

/* Stores `count` lanes as a run of a row. */
MUON_UNROLLED void store_run(const muon_view *to, int64_t row, int64_t col, int64_t count,
                             __m512 values) {
  if (is_halves(to)) {
    _mm256_mask_storeu_epi16((uint16_t *)to->data + row * to->row_stride + col,
                             muon_first_lanes(count),
                             _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    _Alignas(64) float run[MUON_VECTOR];
    _mm512_store_ps(run, values);
    const muon_view view = *to; /* so that the caller's can stay in registers */
    muon_run_store(&view, row, col, count, run);
  }
}

/* Returns the sums of the squares of `count` columns of the result. */
MUON_UNROLLED __m512 multiply_columns(const thin_job *job, thin x, const muon_view *to, int64_t col,
                                      int64_t count, int side) {
  __m512 sums[MUON_THIN_SIDE] = {0}, squares = _mm512_setzero_ps();
  EACH(k, side) {
    if (k >= x.lines) break;
    const __m512 line = _mm512_maskz_loadu_ps(muon_first_lanes(count), x.data + k * x.ld + col);
    EACH(i, side) { sums[i] = _mm512_fmadd_ps(_mm512_set1_ps(job->q[k][i]), line, sums[i]); }
  }
  const float alpha = job->out->alpha;
  EACH(i, side) {
    if (i >= x.lines) break;
    sums[i] *= alpha;
    squares = _mm512_fmadd_ps(sums[i], sums[i], squares);
    store_run(to, i, col, count, sums[i]);
  }
  return squares;
}

/* For each line k of a tall x: where each lane finds that element of its row, and its factor. */
typedef struct row_terms {
  __m512i sources[MUON_THIN_SIDE];
  __m512 factors[MUON_THIN_SIDE];
} row_terms;

/* Likewise for `count` rows, which fit a vector. */
MUON_UNROLLED __m512 multiply_rows(const row_terms *terms, float alpha, thin x, const muon_view *to,
                                   int64_t row, int64_t count, int side) {
  const __mmask16 used = muon_first_lanes(count * x.lines);
  const __m512 rows = _mm512_maskz_loadu_ps(used, x.data + row * x.lines);
  __m512 sum = _mm512_setzero_ps();
  EACH(k, side) {
    if (k >= x.lines) break;
    sum = _mm512_fmadd_ps(_mm512_permutexvar_ps(terms->sources[k], rows), terms->factors[k], sum);
  }
  sum = _mm512_maskz_mul_ps(used, sum, _mm512_set1_ps(alpha));
  const bool one_line = to->row_stride == x.lines * to->col_stride;
  if (one_line) store_run(to, row, 0, count * x.lines, sum);
  for (int64_t i = 0; !one_line && i < count; i++) {
    const __mmask16 from_row = (__mmask16)(0xFFFFU << (i * x.lines));
    store_run(to, row + i, 0, x.lines, _mm512_maskz_compress_ps(from_row, sum));
  }
  return sum * sum;
}

MUON_UNROLLED void multiply_into(muon_cpu *worker, const thin_job *job, muon_view to,
                                 muon_span span, bool tall, int side) {
  const thin x = job->x;
  const float alpha = job->out->alpha;
  const int64_t step = tall ? MUON_VECTOR / x.lines : MUON_VECTOR;
  const places place = places_in(x);
  row_terms terms;
  EACH(k, side) {
    terms.sources[k] = _mm512_add_epi32(place.starts, _mm512_set1_epi32(k));
    terms.factors[k] =
        _mm512_permutexvar_ps(place.lines, _mm512_zextps256_ps512(_mm256_loadu_ps(job->q[k])));
  }
  __m512 squares = _mm512_setzero_ps();
  /* Each foreseen matrix is fetched as fast as x is read, with a dozen lines or so at a time. */
  const int64_t period = tall || side < QUAD ? 4 : 1;
  int64_t at = span.from;
  for (int64_t i = 0; at + step <= span.to; at += step, i++) {
    if (i % period == 0) muon_fetch_foreseen(worker, period * MUON_FORESEEN * (tall ? 1 : x.lines));
    squares += tall ? multiply_rows(&terms, alpha, x, &to, at, step, side)
                    : multiply_columns(job, x, &to, at, step, side);
  }
  if (at < span.to) {
    squares += tall ? multiply_rows(&terms, alpha, x, &to, at, span.to - at, side)
                    : multiply_columns(job, x, &to, at, span.to - at, side);
  }
  muon_epilogue_complete(job->out, (muon_rectangle){0}, _mm512_reduce_add_ps(squares));
}

/* The usual update gets a loop of its own. With no calls in it, its sums stay in registers. */
MUON_UNROLLED void multiply_span(muon_cpu *worker, const thin_job *job, muon_span span, bool tall,
                                 int side) {
  const muon_view to = job->out->to;
  const int64_t ld = tall ? job->x.lines : to.row_stride;
  if (is_halves(&to) && to.row_stride == ld) {
    multiply_into(worker, job, (muon_view){to.data, MUON_F16, ld, 1}, span, tall, side);
  } else {
    multiply_into(worker, job, to, span, tall, side);
  }
}

MUON_AVX512 static muon_status multiply_strip(muon_cpu *worker, int64_t index, void *context) {
  const thin_job *job = context;
  const muon_span strip = {index * STRIP, muon_min((index + 1) * STRIP, job->x.length)};
  const int64_t lines = job->x.lines;
  if (job->tall) {
    multiply_span(worker, job, strip, true, MUON_THIN_SIDE);
  } else if (lines <= 2) {
    multiply_span(worker, job, strip, false, 2);
  } else if (lines <= QUAD) {
    multiply_span(worker, job, strip, false, QUAD);
  } else {
    multiply_span(worker, job, strip, false, 2 * QUAD);
  }
  return MUON_OK;
}

static bool is_wide(const muon_product *p, const muon_epilogue *out) {
  return out->rows == p->a.cols && !p->b.transposed;
}

bool muon_thin_product_suits(const muon_product *p, const muon_epilogue *out) {
  const int64_t n = p->a.cols;
  if (n > MUON_THIN_SIDE || out->lower || out->term_count > 0 || out->identity != 0) return false;
  return is_wide(p, out) || (out->cols == n && !p->a.transposed && p->a.ld == n);
}

MUON_AVX512 muon_status muon_thin_product(const muon_work *work, const muon_product *p,
                                          const muon_view *a, const muon_view *b,
                                          muon_epilogue *out) {
  const int64_t n = p->a.cols;
  const bool tall = !is_wide(p, out);
  const thin x =
      tall ? (thin){a->data, p->a.ld, n, out->rows} : (thin){b->data, p->b.ld, n, out->cols};
  const muon_view q = tall ? *b : (muon_view){a->data, a->type, a->col_stride, a->row_stride};
  thin_job job; /* an initializer would clear it by a slow string instruction */
  job.x = x, job.tall = tall, job.out = out;
  EACH(k, MUON_THIN_SIDE) { _mm256_storeu_ps(job.q[k], _mm256_setzero_ps()); }
  for (int64_t k = 0; k < n; k++) {
    for (int64_t i = 0; i < n; i++)
      job.q[k][i] = ((const float *)q.data)[k * q.row_stride + i * q.col_stride];
  }
  const muon_loop loop = {.count = muon_ceil_div(job.x.length, STRIP),
                          .flops = MUON_FLOPS_PER_ELEMENT * (double)(n * job.x.length),
                          .body = multiply_strip,
                          .context = &job};
  return muon_cpu_for(work->device, &loop);
}
#endif
