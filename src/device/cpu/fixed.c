/* Products of fp32 operands in 16-bit fixed point (muon_product.fixed_point). VNNI multiplies such
 * numbers as fast as bf16, which is twice as fast as fp32, but they have 4 more useful bits, and
 * their sums are exact.
 *
 * A "line" is a row of a or a column of b. Lines are cut into chunks of CHUNK terms, and each chunk
 * is scaled to integers whose norm is under 2^15.5, so that by Cauchy-Schwarz no dot product of two
 * chunks overflows 32 bits. The chunks' dot products are then scaled back and added in fp32.
 *
 * Rounding is stochastic, by a fixed function of an element's position. The errors are then
 * unbiased and uncorrelated, however the matrix is structured: equal elements do not all round the
 * same way. That is what lets docs/methods.md bound their effect for any input, with no check. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

#define CHUNK INT64_C(256)
/* Both leave room for every element to round up. */
#define LARGEST_NORM 46000.0F
#define LARGEST_ELEMENT 32760.0F

/* x x^T takes this many terms at a time, so that a block's columns stay in the L2 cache. The slabs
 * are added in fp64, so no fp32 sum has more than 8 parts. */
#define SLAB (8 * CHUNK)
/* Any other product packs its long operand in strips of about this size, for the same reason. */
#define STRIP_BYTES (INT64_C(192) << 10)
/* A task of a loop takes this many lines. */
#define TASK_LINES (4 * MUON_BLOCK_COLS)

/* ---- Packing ---- */

/* A panel is 16 lines, one in each lane. For each chunk it has a vector of the lines' units, as
 * floats, and then a vector for each pair of terms. */
#define CHUNK_VECTORS (1 + CHUNK / 2)

static int64_t panel_vectors(int64_t terms) {
  return muon_ceil_div(terms, CHUNK) + muon_ceil_div(terms, 2);
}

static int64_t packed_bytes(int64_t lines, int64_t terms) {
  return muon_ceil_div(lines, MUON_VECTOR) * panel_vectors(terms) * (int64_t)sizeof(__m512i);
}

/* An operand's lines [first_line, ...) and terms [terms.from, terms.to), and their packed copy. */
typedef struct packing {
  const float *data;
  int64_t line_stride;
  int64_t term_stride;
  int64_t lines; /* of the whole operand */
  int64_t first_line;
  muon_span terms;
  __m512i *panels;
  float *diagonal; /* NULL, or where the diagonal goes. It is then packed as zeros. */
} packing;

static __m512i *panel_of(const packing *p, int64_t line) {
  return p->panels +
         (line - p->first_line) / MUON_VECTOR * panel_vectors(p->terms.to - p->terms.from);
}

typedef uint32_t lanes __attribute__((vector_size(64)));

MUON_UNROLLED __m512i hashed(__m512i seeds) {
  lanes x = (lanes)seeds;
  for (int i = 0; i < MUON_VECTOR; i++) x[i] = muon_mix(x[i]);
  return (__m512i)x;
}

/* What 1 stands for in each line of a chunk, whose terms lie `ld` apart. It is NaN if one is. */
MUON_UNROLLED __m512 find_units(const float *from, int64_t ld, __mmask16 used, int64_t terms) {
  enum { WAYS = 4, LARGER_MAGNITUDE = 0xB };
  __m512 squares[WAYS] = {0}, largest[WAYS] = {0};
  for (int64_t k = 0; k < terms; k += WAYS) {
#pragma GCC unroll 4
    for (int w = 0; w < WAYS; w++) {
      if (k + w >= terms) break;
      const __m512 x = _mm512_maskz_loadu_ps(used, from + (k + w) * ld);
      __builtin_prefetch(from + (k + w) * ld + 2 * MUON_VECTOR, 0, 2); /* a later panel's */
      squares[w] = _mm512_fmadd_ps(x, x, squares[w]);
      largest[w] = _mm512_range_ps(largest[w], x, LARGER_MAGNITUDE);
    }
  }
  const __m512 norm = _mm512_sqrt_ps((squares[0] + squares[1]) + (squares[2] + squares[3]));
  const __m512 top =
      _mm512_max_ps(_mm512_max_ps(largest[0], largest[1]), _mm512_max_ps(largest[2], largest[3]));
  const __m512 least = _mm512_max_ps(top * (1 / LARGEST_ELEMENT), _mm512_set1_ps(0x1p-64F));
  return _mm512_max_ps(least, norm * (1 / LARGEST_NORM));
}

/* Each value gets 16 bits of fraction, to which 16 random bits are added before they are cut off.
 * Those are a quadratic in the term's number, with coefficients that are hashed from the place. */
MUON_UNROLLED void round_chunk(const float *from, int64_t ld, __mmask16 used, int64_t terms,
                               int64_t line, int64_t first_term, __m512i *to) {
  const lanes place = (lanes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} +
                      ((uint32_t)line + muon_mix((uint32_t)first_term + 1));
  __m512i random = hashed((__m512i)place);
  __m512i slope = hashed((__m512i)(place + 0x55555555U));
  const __m512i curve = hashed((__m512i)(place + 0xAAAAAAAAU));
  const __m512 units = find_units(from, ld, used, terms);
  const __m512 scale = 0x1p16F / units;
  *to++ = _mm512_castps_si512(units);
  for (int64_t k = 0; k < terms; k += 2, from += 2 * ld) {
    const __m512 even = _mm512_maskz_loadu_ps(used, from);
    const __m512 odd = k + 1 < terms ? _mm512_maskz_loadu_ps(used, from + ld) : _mm512_setzero_ps();
    const lanes low = (lanes)_mm512_cvtps_epi32(even * scale) + ((lanes)random >> 16);
    const lanes high = (lanes)_mm512_cvtps_epi32(odd * scale) + ((lanes)random & 0xFFFFU);
    *to++ = (__m512i)((low >> 16) | (high & 0xFFFF0000U));
    random = _mm512_add_epi16(random, slope);
    slope = _mm512_add_epi16(slope, curve);
  }
}

/* Copies a chunk of lines that each lie in a row, so that each lies in a lane. */
MUON_UNROLLED void turn_chunk(const float *from, int64_t ld, int64_t lines, int64_t terms,
                              __m512 *to) {
  for (int64_t k = 0; k < terms; k += MUON_VECTOR) {
    const __mmask16 used = muon_first_lanes(terms - k);
    const float *row = from + k;
    __m512 x[MUON_VECTOR];
#pragma GCC unroll 16
    for (int i = 0; i < MUON_VECTOR; i++) {
      x[i] = _mm512_maskz_loadu_ps(used, row);
      __builtin_prefetch(row + CHUNK, 0, 2);
      row += i + 1 < lines ? ld : 0;
    }
    muon_transpose_vectors(x);
#pragma GCC unroll 16
    for (int i = 0; i < MUON_VECTOR; i++) to[k + i] = x[i];
  }
}

MUON_AVX512 static void pack_chunk(const packing *p, int64_t line, int64_t term) {
  const int64_t lines = muon_min(MUON_VECTOR, p->lines - line);
  const int64_t terms = muon_min(CHUNK, p->terms.to - term);
  const __mmask16 used = muon_first_lanes(lines);
  const float *from = p->data + line * p->line_stride + term * p->term_stride;
  const bool has_diagonal = p->diagonal && line >= term && line < term + terms;
  int64_t ld = p->term_stride;
  union {
    __m512 vectors[CHUNK];
    float at[CHUNK][MUON_VECTOR];
  } copy;
  if (p->line_stride != 1) {
    turn_chunk(from, p->line_stride, lines, terms, copy.vectors);
  } else if (has_diagonal) {
    for (int64_t k = 0; k < terms; k++)
      copy.vectors[k] = _mm512_maskz_loadu_ps(used, from + k * ld);
  }
  if (p->line_stride != 1 || has_diagonal) from = copy.at[0], ld = MUON_VECTOR;
  for (int64_t i = 0; has_diagonal && i < lines; i++) {
    p->diagonal[line + i] = copy.at[line - term + i][i];
    copy.at[line - term + i][i] = 0;
  }
  round_chunk(from, ld, used, terms, line, term,
              panel_of(p, line) + (term - p->terms.from) / CHUNK * CHUNK_VECTORS);
}

/* Goes through `count` lines in the order of their memory. */
static void pack_lines(const packing *p, int64_t first, int64_t count) {
  const int64_t end = muon_min(first + count, p->lines);
  const int64_t outer = p->line_stride == 1 ? count : MUON_VECTOR;
  for (int64_t group = first; group < end; group += outer) {
    for (int64_t term = p->terms.from; term < p->terms.to; term += CHUNK) {
      for (int64_t line = group; line < muon_min(group + outer, end); line += MUON_VECTOR)
        pack_chunk(p, line, term);
    }
  }
}

static muon_status pack_task(muon_cpu *worker, int64_t index, void *context) {
  (void)worker;
  pack_lines(context, index * TASK_LINES, TASK_LINES);
  return MUON_OK;
}

static muon_status pack_all(muon_device *device, packing *p) {
  const double elements = (double)(p->lines * (p->terms.to - p->terms.from));
  const muon_loop loop = {.count = muon_ceil_div(p->lines, TASK_LINES),
                          .flops = MUON_FLOPS_PER_ELEMENT * elements,
                          .body = pack_task,
                          .context = p};
  return muon_cpu_for(device, &loop);
}

/* ---- Blocks ---- */

typedef struct fixed_job {
  const muon_product *product;
  muon_epilogue *out;
  muon_cpu *worker;
  packing a;
  packing b;
  /* For x x^T of several slabs: the earlier ones' sums, by block. Otherwise NULL. */
  __m512d *totals;
  int64_t strip_lines; /* for any other product: those of the long operand that a task takes */
  bool a_is_long;
} fixed_job;

/* GCC moves accumulators from register to register around the intrinsic. */
MUON_UNROLLED __m512i add_pairs(__m512i sums, __m512i a, __m512i b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

/* `a` is a chunk's lanes for the block's rows, and `b` the chunk of its first vector. With each
 * pair, a cache line from `later` on is fetched. */
MUON_UNROLLED void add_chunk(const int32_t *a, const __m512i *b, int64_t b_step, muon_span pairs,
                             const char *later, int vectors, muon_sums sums) {
  __m512i exact[MUON_BLOCK_ROWS][MUON_BLOCK_VECTORS];
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) { exact[i][v] = _mm512_setzero_si512(); }
  }
  for (int64_t k = 1 + pairs.from; k <= pairs.to; k++) {
    __builtin_prefetch(later, 0, 2);
    later += MUON_LINE_BYTES;
    __m512i right[MUON_BLOCK_VECTORS];
    MUON_EACH_VECTOR(v, vectors) { right[v] = b[v * b_step + k]; }
    MUON_EACH_ROW(i) {
      const __m512i left = _mm512_set1_epi32(a[k * MUON_VECTOR + i]);
      MUON_EACH_VECTOR(v, vectors) { exact[i][v] = add_pairs(exact[i][v], left, right[v]); }
    }
  }
  MUON_EACH_ROW(i) {
    const __m512 row_unit = _mm512_castsi512_ps(_mm512_set1_epi32(a[i]));
    MUON_EACH_VECTOR(v, vectors) {
      const __m512 part = _mm512_cvtepi32_ps(exact[i][v]) * _mm512_castsi512_ps(b[v * b_step]);
      sums[i][v] = _mm512_fmadd_ps(part, row_unit, sums[i][v]);
    }
  }
}

/* Adds what the square operand's diagonal makes of the other one, in fp32. */
MUON_UNROLLED void add_diagonal(const fixed_job *job, muon_corner at, int vectors, muon_sums sums) {
  const packing *other = job->a.diagonal ? &job->b : &job->a;
  const int64_t ld = other->line_stride * other->term_stride;
  const float *from = other->data + at.row * ld + at.col;
  MUON_EACH_ROW(i) {
    if (i >= at.rows) break;
    MUON_EACH_VECTOR(v, vectors) {
      const __m512 factor = job->a.diagonal
                                ? _mm512_set1_ps(job->a.diagonal[at.row + i])
                                : muon_block_load(job->b.diagonal + at.col, at, v, vectors);
      sums[i][v] =
          _mm512_fmadd_ps(factor, muon_block_load(from + i * ld, at, v, vectors), sums[i][v]);
    }
  }
}

/* The vectors of fp64 totals that lie before row `row`'s, which is a multiple of MUON_BLOCK_ROWS.
 * Rows reach to the end of the panel that has their diagonal element. */
static int64_t totals_before(int64_t row) {
  const int64_t panels = row / MUON_VECTOR;
  return (panels * MUON_VECTOR + 2 * (row % MUON_VECTOR)) * (panels + 1);
}

/* Adds the earlier slabs to the sums, and keeps the result for the next one. */
MUON_UNROLLED void add_totals(const fixed_job *job, muon_corner at, int vectors, muon_sums sums) {
  __m512d *total = job->totals + totals_before(at.row) + at.col / MUON_VECTOR * 2 * MUON_BLOCK_ROWS;
  const __mmask8 earlier = job->a.terms.from > 0 ? 0xFF : 0;
  MUON_EACH_VECTOR(v, vectors) {
    MUON_EACH_ROW(i) {
      const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(sums[i][v]));
      const __m512d high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(sums[i][v], 1));
      total[0] = _mm512_mask_add_pd(low, earlier, low, total[0]);
      total[1] = _mm512_mask_add_pd(high, earlier, high, total[1]);
      sums[i][v] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(total[0])),
                                      _mm512_cvtpd_ps(total[1]), 1);
      total += 2;
    }
  }
}

MUON_UNROLLED void multiply_block(const fixed_job *job, int64_t row, int64_t col, int vectors,
                                  __m512 *squares) {
  const muon_corner at = muon_corner_at(job->out, row, col, vectors);
  const muon_span packed = job->a.terms;
  const muon_span needed =
      muon_terms_for(job->product, row, col, row + at.rows, col + vectors * MUON_VECTOR);
  const int64_t b_step = panel_vectors(packed.to - packed.from);
  const int32_t *a = (const int32_t *)panel_of(&job->a, row) + row % MUON_VECTOR;
  const __m512i *b = panel_of(&job->b, col);
  muon_sums sums;
  MUON_EACH_ROW(i) {
    MUON_EACH_VECTOR(v, vectors) { sums[i][v] = _mm512_setzero_ps(); }
  }
  const packing *other = job->a.diagonal ? &job->b : &job->a;
  if (job->out->is_large && (job->a.diagonal || job->b.diagonal))
    muon_block_fetch(other->data, other->line_stride * other->term_stride, MUON_F32, at, vectors);
  muon_block_fetch_epilogue(job->out, at, vectors);
  /* The blocks that share panels of the operand that streams by fetch its next ones. */
  const int64_t ahead = (3 + (job->a_is_long ? row / MUON_BLOCK_ROWS % 3 : 0)) * b_step;
  for (int64_t term = packed.from; term < packed.to; term += CHUNK) {
    const muon_span pairs = {muon_max(needed.from - term, 0) / 2,
                             (muon_min(muon_min(needed.to, packed.to) - term, CHUNK) + 1) / 2};
    if (pairs.from < pairs.to) {
      const void *later = muon_take_foreseen(job->worker, pairs.to - pairs.from);
      if (!later) later = (job->a_is_long ? b : (const __m512i *)a) + ahead + pairs.from;
      add_chunk(a, b, b_step, pairs, later, vectors, sums);
    }
    a += CHUNK_VECTORS * MUON_VECTOR;
    b += CHUNK_VECTORS;
  }
  if (job->a.diagonal || job->b.diagonal) add_diagonal(job, at, vectors, sums);
  if (job->totals) add_totals(job, at, vectors, sums);
  if (packed.to == job->product->a.cols) muon_block_finish(job->out, at, vectors, sums, squares);
}

/* Goes through an area in bands of rows, whose panels stay in the cache while the columns' pass. */
MUON_AVX512 static void multiply_area(const fixed_job *job, muon_rectangle area, int64_t band) {
  const int64_t bottom = muon_min(area.row + area.rows, job->out->rows);
  __m512 squares = _mm512_setzero_ps();
  for (int64_t top = area.row; top < bottom; top += band) {
    for (int64_t col = area.col; col < area.col + area.cols; col += MUON_BLOCK_COLS) {
      for (int64_t row = top; row < muon_min(top + band, bottom); row += MUON_BLOCK_ROWS) {
        const int64_t vectors = muon_block_vectors(job->out, row, col);
        if (vectors == 3) multiply_block(job, row, col, 3, &squares);
        if (vectors == 2) multiply_block(job, row, col, 2, &squares);
        if (vectors == 1) multiply_block(job, row, col, 1, &squares);
      }
    }
  }
  if (job->a.terms.to == job->product->a.cols)
    muon_epilogue_complete(job->out, area, _mm512_reduce_add_ps(squares));
}

/* ---- Products ---- */

/* The longest columns come first. */
static muon_status gram_task(muon_cpu *worker, int64_t index, void *context) {
  fixed_job own = *(const fixed_job *)context, *job = &own;
  own.worker = worker;
  const int64_t col = index * MUON_BLOCK_COLS;
  const muon_rectangle area = {col, col, job->out->rows - col, MUON_BLOCK_COLS};
  multiply_area(job, area, area.rows);
  return MUON_OK;
}

/* The lower triangle of x x^T. Both operands are one packed copy, so the result is the Gram matrix
 * of the rounded x, but for the rounding of a few fp32 sums. */
static muon_status multiply_gram(const muon_work *work, fixed_job *job) {
  const int64_t n = job->a.lines, terms = job->product->a.cols;
  job->a.panels = work->spare;
  if (terms > SLAB) job->totals = (__m512d *)((char *)work->spare + packed_bytes(n, SLAB));
  for (int64_t from = 0; from < terms; from += SLAB) {
    job->a.terms = (muon_span){from, muon_min(from + SLAB, terms)};
    job->b = job->a;
    const muon_loop loop = {.count = muon_ceil_div(n, MUON_BLOCK_COLS),
                            .flops = (double)(n * n * (job->a.terms.to - from)) / 2,
                            .body = gram_task,
                            .context = job};
    MUON_TRY(pack_all(work->device, &job->a));
    MUON_TRY(muon_cpu_for(work->device, &loop));
  }
  return MUON_OK;
}

static muon_status strip_task(muon_cpu *worker, int64_t index, void *context) {
  fixed_job job = *(const fixed_job *)context;
  job.worker = worker;
  packing *strip = job.a_is_long ? &job.a : &job.b;
  const int64_t first = index * job.strip_lines;
  strip->first_line = first;
  strip->panels = (__m512i *)worker->tiles;
  pack_lines(strip, first, job.strip_lines);
  if (job.a_is_long) {
    multiply_area(&job, (muon_rectangle){first, 0, job.strip_lines, job.b.lines}, job.strip_lines);
  } else {
    multiply_area(&job, (muon_rectangle){0, first, job.a.lines, job.strip_lines}, MUON_BLOCK_COLS);
  }
  return MUON_OK;
}

/* The operand with fewer lines is packed whole, and each task packs a strip of the other. */
static muon_status multiply_strips(const muon_work *work, fixed_job *job) {
  const muon_product *p = job->product;
  const int64_t terms = p->a.cols;
  job->a_is_long = job->a.lines > job->b.lines;
  packing *whole = job->a_is_long ? &job->b : &job->a;
  const int64_t lines = muon_max(job->a.lines, job->b.lines);
  whole->panels = work->spare;
  if (whole->lines == terms && !(job->a_is_long ? p->a : p->b).transposed)
    whole->diagonal = (float *)((char *)work->spare + packed_bytes(terms, terms));
  const int64_t blocks = STRIP_BYTES / packed_bytes(MUON_BLOCK_COLS, terms);
  job->strip_lines = muon_min(muon_max(blocks, 1) * MUON_BLOCK_COLS, TASK_LINES);
  const muon_loop loop = {.count = muon_ceil_div(lines, job->strip_lines),
                          .flops = (double)(lines * terms) *
                                   ((double)whole->lines + MUON_FLOPS_PER_ELEMENT),
                          .body = strip_task,
                          .context = job};
  MUON_TRY(pack_all(work->device, whole));
  return muon_cpu_for(work->device, &loop);
}

int64_t muon_fixed_spare_bytes(int64_t side, int64_t length) {
  const int64_t totals = length > SLAB ? totals_before(muon_round_up(side, MUON_VECTOR)) : 0;
  return muon_max(packed_bytes(side, muon_min(length, SLAB)) + totals * (int64_t)sizeof(__m512d),
                  packed_bytes(side, side) + side * (int64_t)sizeof(float));
}

bool muon_fixed_suits(const muon_product *p) {
  /* With fewer terms, packing costs more than it saves. A strip must fit a worker's tiles. */
  return muon_is_gram(p) ||
         (p->a.cols > 32 && packed_bytes(MUON_BLOCK_COLS, p->a.cols) <= MUON_WORKER_BYTES);
}

muon_status muon_fixed_product(const muon_work *work, const muon_product *p, const muon_view *a,
                               const muon_view *b, muon_epilogue *out) {
  const muon_span terms = {0, p->a.cols};
  fixed_job job = {p,
                   out,
                   NULL,
                   {a->data, a->row_stride, a->col_stride, out->rows, .terms = terms},
                   {b->data, b->col_stride, b->row_stride, out->cols, .terms = terms}};
  return muon_is_gram(p) ? multiply_gram(work, &job) : multiply_strips(work, &job);
}
#endif
