/* Products, as single-threaded oneDNN calls on tiles that depend on the shapes alone. */
#include "device/cpu/cpu.h"

#include <dnnl.h>

/* oneDNN exports this from version 1 on, with the arguments of dnnl_sgemm, but declares it only for
 * its own tests. Unlike a matmul primitive, it needs no object per shape. */
dnnl_status_t dnnl_gemm_bf16bf16f32(char transa, char transb, dnnl_dim_t m, dnnl_dim_t n,
                                    dnnl_dim_t k, float alpha, const void *a, dnnl_dim_t lda,
                                    const void *b, dnnl_dim_t ldb, float beta, float *c,
                                    dnnl_dim_t ldc);

bool muon_cpu_fast_half(void) {
  /* Each instruction set's constant has the bits of those that it contains. */
  const unsigned needed = dnnl_cpu_isa_avx512_core_bf16;
  return ((unsigned)dnnl_get_effective_cpu_isa() & needed) == needed;
}

muon_status muon_gemm(int64_t m, int64_t n, int64_t k, float alpha, const muon_view *a,
                      const muon_view *b, float beta, float *c, int64_t ldc) {
  const char transa = a->col_stride == 1 ? 'N' : 'T';
  const char transb = b->col_stride == 1 ? 'N' : 'T';
  const int64_t lda = a->row_stride * a->col_stride;
  const int64_t ldb = b->row_stride * b->col_stride;
  const dnnl_status_t status =
      a->type == MUON_F32
          ? dnnl_sgemm(transa, transb, m, n, k, alpha, a->data, lda, b->data, ldb, beta, c, ldc)
          : dnnl_gemm_bf16bf16f32(transa, transb, m, n, k, alpha, a->data, lda, b->data, ldb, beta,
                                  c, ldc);
  MUON_CHECK(status == dnnl_success,
             status == dnnl_out_of_memory ? MUON_ERROR_MEMORY : MUON_ERROR_DEVICE,
             "oneDNN failed with status %d on a %ld x %ld x %ld product", (int)status, m, n, k);
  return MUON_OK;
}

typedef struct tiling {
  const muon_work *work;
  const muon_product *product;
  bool emulated;
  int64_t height;
  int64_t width;
  int64_t down;
  int64_t across;
} tiling;

/* Equal tiles. oneDNN's kernels are 48 columns wide, with narrower ones in steps of 16. */
static int64_t tile_side(int64_t extent) {
  const int64_t even = muon_ceil_div(extent, muon_ceil_div(extent, MUON_TILE));
  return muon_round_up(even, 48);
}

/* Multiplies over the terms that no triangular operand makes zero. `c` is the area's corner. */
static muon_status multiply_area(const muon_product *p, int64_t matrix, muon_rectangle area,
                                 float beta, float *c, int64_t ldc) {
  int64_t from = 0;
  int64_t to = p->a.cols;
  if (p->a_fill == MUON_FILL_UPPER) from = area.row;
  if (p->a_fill == MUON_FILL_LOWER) to = area.row + area.rows;
  if (p->b_fill == MUON_FILL_LOWER) from = muon_max(from, area.col);
  if (p->b_fill == MUON_FILL_UPPER) to = muon_min(to, area.col + area.cols);
  /* One term of zeros, so that the output is still written. */
  if (from >= to) to = from + 1;

  muon_view a = muon_stack_view(&p->a, matrix);
  muon_view b = muon_stack_view(&p->b, matrix);
  a.data = muon_view_at(&a, area.row, from);
  b.data = muon_view_at(&b, from, area.col);
  return muon_gemm(area.rows, area.cols, to - from, p->alpha, &a, &b, beta, c, ldc);
}

/* Strips follow a diagonal more closely than the tile can. They are thin only where oneDNN reads
 * the operands in place; elsewhere it packs them anew for each strip. */
static muon_status multiply_tile(const muon_product *p, int64_t matrix, muon_rectangle tile,
                                 float beta, float *c, int64_t ldc) {
  const bool diagonal = p->d_fill != MUON_FILL_FULL && tile.row == tile.col;
  const bool packs = p->a.type != MUON_F32 || p->b.transposed;
  const bool by_rows = diagonal || p->a_fill != MUON_FILL_FULL;
  const bool by_cols = !by_rows && p->b_fill != MUON_FILL_FULL;
  const int64_t height = !by_rows ? tile.rows : packs ? 96 : 16;
  const int64_t width = !by_cols ? tile.cols : packs ? 96 : 48;
  for (int64_t row = 0; row < tile.rows; row += height) {
    const int64_t rows = muon_min(height, tile.rows - row);
    const int64_t end = diagonal ? row + rows : tile.cols;
    for (int64_t col = 0; col < end; col += width) {
      const muon_rectangle strip = {tile.row + row, tile.col + col, rows,
                                    muon_min(width, end - col)};
      MUON_TRY(multiply_area(p, matrix, strip, beta, c + row * ldc + col, ldc));
    }
  }
  return MUON_OK;
}

MUON_VECTORIZED static bool too_large(const float *values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    const uint32_t size = muon_bits(values[i]) & 0x7FFFFFFFU;
    largest = size > largest ? size : largest;
  }
  return largest > muon_bits(MUON_F16_MAX);
}

static void store_tile(const tiling *t, int64_t matrix, muon_rectangle tile, const float *c,
                       const muon_view *to) {
  bool bad = false;
  for (int64_t row = 0; row < tile.rows; row++) {
    bad |= t->product->deliver && too_large(c + row * MUON_TILE, tile.cols);
    muon_run_store(to, tile.row + row, tile.col, tile.cols, c + row * MUON_TILE);
  }
  if (bad) muon_cpu_flag(t->work, matrix, MUON_FLAG_BAD_UPDATE);
}

static muon_status run_tile(muon_cpu *worker, int64_t index, void *context) {
  const tiling *t = context;
  const muon_product *p = t->product;
  const int64_t matrix = index / (t->down * t->across);
  const int64_t row = index / t->across % t->down * t->height;
  const int64_t col = index % t->across * t->width;
  if (p->d_fill != MUON_FILL_FULL && col > row) return MUON_OK;
  const muon_rectangle tile = {row, col, muon_min(t->height, p->d.rows - row),
                               muon_min(t->width, p->d.cols - col)};

  /* The tile is summed in place if it is fp32, and otherwise in the worker's buffer. */
  const muon_view d = p->deliver ? t->work->jobs[matrix].update : muon_stack_view(&p->d, matrix);
  const bool in_place = !p->deliver && d.type == MUON_F32;
  float *c = in_place ? muon_view_at(&d, row, col) : worker->tiles;
  const int64_t ldc = in_place ? d.row_stride : MUON_TILE;
  const bool summed = !muon_sum_empty(&p->sum) || t->emulated;
  if (summed) muon_sum_write(&p->sum, matrix, tile, c, ldc);
  MUON_TRY(t->emulated ? muon_emulate_product(worker, p, matrix, tile, c, ldc)
                       : multiply_tile(p, matrix, tile, summed ? 1 : 0, c, ldc));
  if (!in_place) store_tile(t, matrix, tile, c, &d);
  if (p->d_fill == MUON_FILL_SYMMETRIC) muon_mirror(&d, tile);
  return MUON_OK;
}

muon_status muon_cpu_product(const muon_work *work, const muon_product *product) {
  const bool checking = work->device->kind == MUON_DEVICE_CHECKING;
  if (checking) MUON_TRY(muon_check_product(product));
  const muon_stack *d = &product->d;
  tiling t = {.work = work,
              .product = product,
              .emulated = checking || (product->a.type != MUON_F32 && !muon_cpu_fast_half()),
              .height = tile_side(d->rows),
              .width = tile_side(d->cols)};
  t.down = muon_ceil_div(d->rows, t.height);
  t.across = muon_ceil_div(d->cols, t.width);
  const muon_loop loop = {.count = work->count * t.down * t.across,
                          .flops = 2 * (double)(work->count * d->rows * d->cols) *
                                   (double)product->a.cols,
                          .body = run_tile,
                          .context = &t};
  MUON_TRY(muon_cpu_for(work->device, &loop));
  if (checking) muon_poison_product(work, product);
  return MUON_OK;
}
