/* The CPU's products. Where the processor can run our own kernels, they take the products in fixed
 * point (fixed.c) and most of those in fp32 (direct.c), or thin.c does if a side is very short.
 * oneDNN takes the rest (tiled.c). The choice depends on the product's shapes and types, and never
 * on where its result goes. */
#include "device/cpu/cpu.h"

#ifdef __x86_64__
#define DIRECT_TILE (MUON_TILE / 2)

/* Whether the kernels can take its operands and its sum. */
static bool is_single(const muon_work *work, const muon_product *p) {
  bool single = p->a.type == MUON_F32 && !p->exact_sum && !work->owed &&
                p->delivery.target != MUON_TO_WEIGHTS;
  for (const muon_term *term = p->sum.terms; term < p->sum.terms + MUON_MAX_TERMS; term++)
    single &= term->scale == 0 || term->stack.type == MUON_F32;
  return single;
}

static bool suits_direct(const muon_product *p) {
  return !p->long_sum && p->a.cols <= MUON_DIRECT_TERMS;
}

static void describe_output(const muon_work *work, int64_t matrix, const muon_product *p,
                            muon_epilogue *out) {
  out->is_update = p->delivery.target == MUON_TO_UPDATES;
  out->to = out->is_update ? work->jobs[matrix].update : muon_stack_view(&p->d, matrix);
  out->rows = out->is_update ? p->delivery.rows : p->d.rows;
  out->cols = out->is_update ? p->delivery.cols : p->d.cols;
  out->alpha = p->alpha;
  out->identity = p->sum.identity;
  out->lower = p->d_fill != MUON_FILL_FULL;
  out->mirrored = p->d_fill == MUON_FILL_SYMMETRIC;
  out->is_large = out->rows * out->cols >= MUON_TILE * MUON_TILE;
  out->squares = 0;
  out->term_count = 0;
  for (const muon_term *term = p->sum.terms; term < p->sum.terms + MUON_MAX_TERMS; term++) {
    if (term->scale == 0) continue;
    out->terms[out->term_count].data = muon_stack_floats(&term->stack, matrix);
    out->terms[out->term_count].ld = term->stack.ld;
    out->terms[out->term_count++].scale = term->scale;
  }
}

void muon_epilogue_complete(muon_epilogue *out, muon_rectangle area, float squares) {
  if (out->is_update) {
#pragma omp atomic
    out->squares += muon_update_squares(squares);
  }
  if (!out->mirrored) return;
  const int64_t top = muon_max(area.row, area.col);
  const int64_t bottom = muon_min(area.row + area.rows, out->rows);
  muon_mirror(&out->to, (muon_rectangle){top, area.col, bottom - top, area.cols});
}

typedef struct direct_job {
  const muon_product *product;
  muon_view a;
  muon_view b;
  muon_epilogue out;
  int64_t across; /* tiles */
} direct_job;

static muon_status direct_task(muon_cpu *worker, int64_t index, void *context) {
  direct_job *job = context;
  const int64_t row = index / job->across * DIRECT_TILE, col = index % job->across * DIRECT_TILE;
  const muon_rectangle tile = {row, col, muon_min(DIRECT_TILE, job->out.rows - row),
                               muon_min(DIRECT_TILE, job->out.cols - col)};
  if (job->out.lower && col > row) return MUON_OK;
  muon_view b = job->b;
  b.data = muon_view_at(&b, 0, col);
  if (b.col_stride != 1) {
    _Static_assert(MUON_DIRECT_TERMS * (DIRECT_TILE + 16) <= 2 * MUON_TILE * MUON_TILE, "it fits");
    const int64_t ld = (muon_ceil_div(tile.cols, 16) | 1) * 16;
    muon_transpose(b.data, b.col_stride, tile.cols, job->product->a.cols, worker->tiles, ld);
    b = (muon_view){worker->tiles, MUON_F32, ld, 1};
  }
  muon_direct_product(worker, job->product, &job->a, &b, &job->out, tile);
  return MUON_OK;
}

static muon_status multiply_direct(const muon_work *work, direct_job *job) {
  job->across = muon_ceil_div(job->out.cols, DIRECT_TILE);
  const muon_loop loop = {.count = muon_ceil_div(job->out.rows, DIRECT_TILE) * job->across,
                          .flops = 2 * (double)(job->out.rows * job->out.cols) *
                                   (double)job->product->a.cols,
                          .body = direct_task,
                          .context = job};
  return muon_cpu_for(work->device, &loop);
}

static muon_status multiply_matrix(const muon_work *work, int64_t matrix, const muon_product *p) {
  const bool own = ((const muon_cpu *)work->device)->has_kernels && is_single(work, p);
  const bool fixed = own && p->fixed_point && muon_fixed_suits(p);
  if (!fixed && !(own && suits_direct(p))) return muon_tiled_product(work, matrix, p);
  direct_job job;
  job.product = p;
  job.a = muon_stack_view(&p->a, matrix);
  job.b = muon_stack_view(&p->b, matrix);
  describe_output(work, matrix, p, &job.out);
  if (muon_thin_gram_suits(p, &job.out)) {
    muon_thin_gram(p, &job.a, &job.out);
  } else if (muon_thin_product_suits(p, &job.out)) {
    MUON_TRY(muon_thin_product(work, p, &job.a, &job.b, &job.out));
  } else {
    MUON_TRY(fixed ? muon_fixed_product(work, p, &job.a, &job.b, &job.out)
                   : multiply_direct(work, &job));
  }
  if (job.out.is_update)
    muon_cpu_flag(work, matrix, muon_judge_update(job.out.squares, &p->delivery));
  return MUON_OK;
}
#else
#define multiply_matrix muon_tiled_product
#define muon_fixed_spare_bytes(side, length) ((void)(side), (void)(length), 0)
#endif

int64_t muon_cpu_most_fixed_point_bytes(const muon_device *device, int64_t side, int64_t length) {
  (void)device;
  return muon_fixed_spare_bytes(side, length);
}

int64_t muon_cpu_fixed_point_bytes(const muon_device *device, int64_t side, int64_t length) {
  return ((const muon_cpu *)device)->has_kernels ? muon_fixed_spare_bytes(side, length) : 0;
}

muon_status muon_cpu_product(const muon_work *work, const muon_product *product) {
  const bool checking = work->device->kind == MUON_DEVICE_CHECKING;
  if (checking) MUON_TRY(muon_check_product(product));
  for (int64_t i = 0; i < work->count; i++) MUON_TRY(multiply_matrix(work, i, product));
  if (checking) muon_poison_product(work, product);
  const muon_delivery *to = &product->delivery;
  for (int64_t i = 0; to->report && i < work->count; i++) {
    to->report[i] = work->flags[i];
    if (!muon_has_failed(work->flags[i]))
      MUON_TRY(muon_cpu_apply_update(work->device, &work->jobs[i], to->rows, to->cols));
  }
  if (!product->twin.d.data) return MUON_OK;
  /* Only a GPU's methods ask for one, so it is simply computed again. */
  muon_product second = *product;
  second.d = product->twin.d;
  second.alpha = product->twin.alpha;
  second.sum = product->twin.sum;
  second.twin.d.data = NULL;
  return muon_cpu_product(work, &second);
}
