/* Products of any type on any processor, as single-threaded oneDNN calls on tiles that depend on
 * the shapes alone. */
#include "device/cpu/cpu.h"

typedef struct tiling {
  const muon_work *work;
  const muon_product *product;
  int64_t matrix;
  double squares; /* of an update */
  bool emulated;
  int64_t height;
  int64_t width;
  int64_t across;
} tiling;

/* The length of the fewest equal parts, rounded up to a multiple of `step`, which divides `most`.
 */
static int64_t even_part(int64_t extent, int64_t most, int64_t step) {
  return muon_round_up(muon_ceil_div(extent, muon_ceil_div(extent, most)), step);
}

/* One tile of one product. `c` is its corner. */
typedef struct tile_job {
  muon_cpu *worker;
  const muon_product *product;
  int64_t matrix;
  muon_rectangle tile;
  float *c;
  int64_t ldc;
  float *buffer; /* for a part of b */
  muon_view b;   /* from row `b_row` and the tile's first column on */
  int64_t b_row;
} tile_job;

static muon_status multiply_area(const tile_job *job, muon_rectangle area, muon_span terms,
                                 bool adds) {
  const muon_product *p = job->product;
  muon_view a = muon_stack_view(&p->a, job->matrix);
  muon_view b = job->b;
  a.data = muon_view_at(&a, area.row, terms.from);
  b.data = muon_view_at(&b, terms.from - job->b_row, area.col - job->tile.col);
  float *c = job->c + (area.row - job->tile.row) * job->ldc + area.col - job->tile.col;
  return muon_gemm(job->worker, area.rows, area.cols, terms.to - terms.from, p->alpha, &a, &b, adds,
                   c, job->ldc);
}

/* Strips follow a diagonal more closely than the tile can. They are thin only where oneDNN reads
 * the operands in place; elsewhere it packs them anew for each strip. */
static muon_status multiply_strips(const tile_job *job, bool diagonal, muon_span part, bool adds) {
  const muon_product *p = job->product;
  const muon_rectangle tile = job->tile;
  const bool packs = p->a.type != MUON_F32;
  const bool by_rows = diagonal || p->a_fill != MUON_FILL_FULL;
  const int64_t height = !by_rows ? tile.rows : packs ? 48 : 16;
  const int64_t width = by_rows ? tile.cols : 48;
  const int64_t bottom = tile.row + tile.rows;
  for (int64_t row = tile.row, last_row; row < bottom; row = last_row) {
    /* No strip is one row: oneDNN would add each of its terms straight into the output. */
    last_row = row + height + 1 < bottom ? row + height : bottom;
    const int64_t end = diagonal ? last_row : tile.col + tile.cols;
    for (int64_t col = tile.col; col < end; col += width) {
      const int64_t last_col = muon_min(col + width, end);
      const muon_span needed = muon_terms_for(p, row, col, last_row, last_col);
      muon_span terms = {muon_max(needed.from, part.from), muon_min(needed.to, part.to)};
      if (terms.from >= terms.to && adds) continue;
      /* With nothing to add, a term of zeros still writes the output. */
      if (terms.from >= terms.to) terms = (muon_span){part.from, part.from + 1};
      MUON_TRY(multiply_area(job, (muon_rectangle){row, col, last_row - row, last_col - col}, terms,
                             adds));
    }
  }
  return MUON_OK;
}

/* An odd number of cache lines, so that a column spreads over the cache's sets. */
static int64_t buffer_ld(int64_t cols) {
  return muon_min((muon_ceil_div(cols, 16) | 1) * 16, MUON_TILE);
}

/* oneDNN reads an fp32 b in place only if it is not transposed. */
static tile_job with_b_copied(const tile_job *job, muon_span part) {
  tile_job copy = *job;
  copy.b = (muon_view){job->buffer, MUON_F32, buffer_ld(job->tile.cols), 1};
  copy.b_row = part.from;
  muon_transpose(muon_view_at(&job->b, part.from, 0), job->b.col_stride, job->tile.cols,
                 part.to - part.from, job->buffer, copy.b.row_stride);
  return copy;
}

/* Goes through the terms in parts that stay in the cache. A part that the whole tile needs takes
 * one call. oneDNN cuts up a bf16 call by itself, and each one costs it a pass over the tile. */
static muon_status multiply_tile(const tile_job *job, muon_span any, bool adds) {
  const muon_product *p = job->product;
  const muon_rectangle t = job->tile;
  const bool diagonal = p->d_fill != MUON_FILL_FULL && t.row == t.col;
  const muon_span all = muon_terms_for(p, t.row + t.rows, t.col + t.cols, t.row, t.col);
  const bool copies = p->b.type == MUON_F32 && p->b.transposed;
  const int64_t longest = p->a.type == MUON_F32 ? MUON_TILE : diagonal ? 3 * MUON_TILE : p->a.cols;
  if (any.from >= any.to) return multiply_area(job, t, (muon_span){0, 1}, adds);
  for (int64_t from = any.from; from < any.to; adds = true) {
    const bool whole = !diagonal && from >= all.from && from < all.to;
    const int64_t limit = whole                          ? muon_min(all.to, any.to)
                          : !diagonal && from < all.from ? muon_min(all.from, any.to)
                                                         : any.to;
    const muon_span part = {from, muon_min(from + even_part(limit - from, longest, 16), limit)};
    const tile_job ready = copies ? with_b_copied(job, part) : *job;
    MUON_TRY(whole ? multiply_area(&ready, t, part, adds)
                   : multiply_strips(&ready, diagonal, part, adds));
    from = part.to;
  }
  return MUON_OK;
}

/* A long sum of more than twice this many terms is cut up, and the parts are added in fp64. */
#define LONG_PART (12 * MUON_TILE)

MUON_VECTORIZED static void add_part(const float *part, int64_t count, double *sums) {
  for (int64_t i = 0; i < count; i++) sums[i] += part[i];
}

static muon_status multiply_long_tile(const tile_job *job, muon_span any, bool adds) {
  const muon_rectangle t = job->tile;
  tile_job part = *job;
  part.c = job->worker->tiles;
  part.ldc = buffer_ld(t.cols);
  double *sums = (double *)(job->buffer + MUON_TILE * MUON_TILE);
  memset(part.c, 0, (size_t)(t.rows * part.ldc) * sizeof(float));
  memset(sums, 0, (size_t)(t.rows * part.ldc) * sizeof(double));
  for (int64_t from = any.from; from < any.to; from += LONG_PART) {
    MUON_TRY(multiply_tile(&part, (muon_span){from, muon_min(from + LONG_PART, any.to)}, false));
    add_part(part.c, t.rows * part.ldc, sums);
  }
  for (int64_t row = 0; row < t.rows; row++, sums += part.ldc) {
    float *c = job->c + row * job->ldc;
    for (int64_t col = 0; col < t.cols; col++) c[col] = (float)(sums[col] + (adds ? c[col] : 0));
  }
  return MUON_OK;
}

/* Of a tile in a worker's buffer. */
MUON_VECTORIZED static float sum_of_squares(const float *c, int64_t rows, int64_t cols) {
  float lanes[MUON_TILE] = {0};
  for (int64_t row = 0; row < rows; row++, c += buffer_ld(cols))
    for (int64_t i = 0; i < cols; i++) lanes[i] += c[i] * c[i];
  float sum = 0;
  /* No weight depends on the order of these additions. */
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < cols; i++) sum += lanes[i];
  return sum;
}

static void store_tile(tiling *t, muon_rectangle tile, float *c, const muon_view *to) {
  const muon_target target = t->product->delivery.target;
  const muon_job *job = target == MUON_TO_WEIGHTS ? &t->work->jobs[t->matrix] : NULL;
  if (target != MUON_TO_STACK) {
    const double squares = muon_update_squares(sum_of_squares(c, tile.rows, tile.cols));
#pragma omp atomic
    t->squares += squares;
  }
  for (int64_t row = tile.row; row < tile.row + tile.rows; row++, c += buffer_ld(tile.cols)) {
    const float *old = muon_view_at(to, row, tile.col);
    for (int64_t i = 0; job && i < tile.cols; i++)
      c[i] = muon_blend(job->decay, old[i], job->rate, c[i]);
    muon_run_store(to, row, tile.col, tile.cols, c);
  }
}

static muon_view output_of(const tiling *t) {
  const muon_target target = t->product->delivery.target;
  if (target == MUON_TO_STACK) return muon_stack_view(&t->product->d, t->matrix);
  const muon_job *job = &t->work->jobs[t->matrix];
  return target == MUON_TO_UPDATES ? job->update : job->weight;
}

static muon_status run_tile(muon_cpu *worker, int64_t index, void *context) {
  tiling *t = context;
  const muon_product *p = t->product;
  const int64_t matrix = t->matrix;
  const int64_t row = index / t->across * t->height;
  const int64_t col = index % t->across * t->width;
  if (p->d_fill != MUON_FILL_FULL && col > row) return MUON_OK;
  const muon_rectangle tile = {row, col, muon_min(t->height, p->d.rows - row),
                               muon_min(t->width, p->d.cols - col)};

  /* The tile is summed in place if it is fp32, and otherwise in the worker's buffer. */
  const muon_view d = output_of(t);
  const bool in_place = p->delivery.target == MUON_TO_STACK && d.type == MUON_F32;
  float *c = in_place ? muon_view_at(&d, row, col) : worker->tiles;
  const int64_t ldc = in_place ? d.row_stride : buffer_ld(tile.cols);
  const bool summed = !muon_sum_empty(&p->sum) || t->emulated || p->exact_sum;
  const bool twice = p->rounds_twice && d.type == MUON_F16;
  if (summed) muon_sum_write(twice ? &(muon_sum){0} : &p->sum, matrix, tile, c, ldc);
  tile_job job = {worker,
                  p,
                  matrix,
                  tile,
                  c,
                  ldc,
                  worker->tiles + (int64_t)MUON_TILE * MUON_TILE,
                  muon_stack_view(&p->b, matrix),
                  0};
  job.b.data = muon_view_at(&job.b, 0, col);
  const muon_span terms = muon_terms_for(p, row, col, row + tile.rows, col + tile.cols);
  if (p->exact_sum) {
    muon_exact_product(p, matrix, tile, job.buffer, c, ldc);
  } else if (t->emulated) {
    MUON_TRY(muon_emulate_product(worker, p, matrix, tile, c, ldc));
  } else if (p->long_sum && in_place && p->a.cols > 2 * LONG_PART) {
    MUON_TRY(multiply_long_tile(&job, terms, summed));
  } else {
    MUON_TRY(multiply_tile(&job, terms, summed));
  }
  if (twice) muon_emulate_second_rounding(worker, &p->sum, matrix, tile, c, ldc);
  if (!in_place) store_tile(t, tile, c, &d);
  if (p->d_fill == MUON_FILL_SYMMETRIC) muon_mirror(&d, tile);
  return MUON_OK;
}

muon_status muon_tiled_product(const muon_work *work, int64_t matrix, const muon_product *product) {
  muon_product p = *product;
  p.alpha *= muon_owed_to(work->owed, matrix, p.sum.owed_power);
  p.sum = muon_sum_settled(&p.sum, work->owed, matrix);
  if (p.delivery.target != MUON_TO_STACK) p.d.rows = p.delivery.rows, p.d.cols = p.delivery.cols;
  /* oneDNN's kernels are 48 columns wide. Where it does not pack, small tiles cost nothing, and
   * they let threads share the products inside an inverse. */
  const bool small = p.a.type == MUON_F32 && muon_max(p.d.rows, p.d.cols) <= 2 * MUON_TILE;
  p.exact_sum |= p.long_sum && work->device->kind == MUON_DEVICE_CPU &&
                 muon_max(p.d.rows, p.d.cols) <= MUON_EXACT_SIDE;
  const int64_t most = p.exact_sum ? MUON_EXACT_TILE : small ? MUON_TILE / 2 : MUON_TILE;
  tiling t = {.work = work,
              .product = &p,
              .matrix = matrix,
              .emulated = work->device->kind == MUON_DEVICE_CHECKING ||
                          (p.a.type != MUON_F32 && !muon_cpu_has_bf16()),
              .height = even_part(p.d.rows, most, 48),
              .width = even_part(p.d.cols, most, 48)};
  t.across = muon_ceil_div(p.d.cols, t.width);
  const muon_loop loop = {.count = muon_ceil_div(p.d.rows, t.height) * t.across,
                          .flops = 2 * (double)(p.d.rows * p.d.cols) * (double)p.a.cols,
                          .body = run_tile,
                          .context = &t};
  MUON_TRY(muon_cpu_for(work->device, &loop));
  if (p.delivery.target == MUON_TO_UPDATES)
    muon_cpu_flag(work, matrix, muon_judge_update(t.squares, &p.delivery));
  if (p.delivery.target == MUON_TO_WEIGHTS && work->jobs[matrix].update_squares)
    *work->jobs[matrix].update_squares = t.squares;
  return MUON_OK;
}
