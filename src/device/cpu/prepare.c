/* Momentum and normalization, in two passes: the first advances the momentum and measures x, and
 * the second stores it scaled. An fp32 x waits in its place between them; one in 16 bits is formed
 * again, mostly from cache. */
#include "device/cpu/cpu.h"

#define MAX_BANDS 256
#define BAND_ELEMENTS 32768

typedef struct band_result {
  double squares;
  double gradient_squares;
  bool active; /* some g is not zero */
} band_result;

typedef struct pass {
  const muon_job *job;
  muon_view x;
  int64_t rows;
  int64_t cols;
  int64_t band_rows;
  band_result *results;
  bool advance;
  bool storing;
  muon_factor factor;
} pass;

/* Returns whether any g is not zero. */
MUON_VECTORIZED static bool form(const muon_job *job, const float *restrict gradient,
                                 float *restrict momentum, bool advance, int64_t count,
                                 float *restrict x) {
  const muon_momentum_rates rates = muon_job_rates(job);
  uint32_t any = 0;
  for (int64_t i = 0; i < count; i++) {
    const float g = rates.gradient_scale * gradient[i];
    any |= muon_bits(g);
    x[i] = momentum ? muon_input_element(rates, advance, g, &momentum[i]) : g;
  }
  return any << 1;
}

MUON_VECTORIZED static void scale(float *x, int64_t rows, int64_t cols, int64_t ld,
                                  muon_factor factor) {
  if (ld == cols) cols *= rows, rows = 1;
  for (int64_t row = 0; row < rows; row++, x += ld) {
    for (int64_t i = 0; i < cols; i++) x[i] = muon_scaled(x[i], factor);
  }
}

static float *advance_in_bf16(const pass *p, const float *gradient, muon_rectangle run,
                              float *advanced) {
  const muon_momentum_region region = {MUON_MOMENTUM_ADVANCE, muon_job_rates(p->job),
                                       .momentum = muon_job_momentum(p->job, p->cols),
                                       .index_row_stride = p->cols, .index_col_stride = 1};
  return muon_cpu_advance_bf16(&region, gradient, run, advanced);
}

/* Returns whether any g is not zero. `squares` are those of x, and then of the gradient. */
static bool visit_run(const pass *p, muon_rectangle run, muon_squares squares[2]) {
  static const float zeros[MUON_RUN];
  _Alignas(64) float buffers[3][MUON_RUN];
  const muon_job *job = p->job;
  const muon_view kept = muon_job_momentum(job, p->cols);
  const int64_t count = run.rows * run.cols;
  const float *gradient =
      job->gradient.data ? muon_rows_load(&job->gradient, run, buffers[0]) : zeros;
  if (!p->storing && muon_is_one_line(&job->gradient, run))
    muon_run_fetch(&job->gradient, run.row, run.col + MUON_AHEAD, count);
  if (!p->storing && muon_is_one_line(&kept, run))
    muon_run_fetch(&kept, run.row, run.col + MUON_AHEAD, count);
  const bool rounds = kept.data && p->advance && kept.type == MUON_BF16;
  const bool advance = p->advance && !rounds;
  float *momentum = rounds      ? advance_in_bf16(p, gradient, run, buffers[1])
                    : kept.data ? (float *)muon_rows_load(&kept, run, buffers[1])
                                : NULL;
  float *x = muon_is_one_line(&p->x, run) ? muon_run_target(&p->x, run.row, run.col, buffers[2])
                                          : buffers[2];
  const bool active = form(job, gradient, momentum, advance, count, x);
  if (momentum == buffers[1] && advance) muon_rows_store(&kept, run, momentum);
  if (p->storing) {
    scale(x, 1, count, count, p->factor);
  } else {
    muon_squares_add(&squares[0], x, count);
    if (job->gradient_squares) muon_squares_add(&squares[1], gradient, count);
  }
  if (x == buffers[2] && (p->storing || p->x.type == MUON_F32)) muon_rows_store(&p->x, run, x);
  return active;
}

static muon_status run_band(muon_cpu *worker, int64_t band, void *context) {
  (void)worker;
  const pass *p = context;
  const int64_t first = band * p->band_rows, end = muon_min(p->rows, first + p->band_rows);
  if (p->storing && p->x.type == MUON_F32 && p->x.col_stride == 1) {
    scale(muon_view_at(&p->x, first, 0), end - first, p->cols, p->x.row_stride, p->factor);
    return MUON_OK;
  }
  const int64_t run_rows = muon_max(MUON_RUN / p->cols, 1);
  muon_squares squares[2] = {0};
  bool active = false;
  for (int64_t row = first; row < end; row += run_rows) {
    for (int64_t col = 0; col < p->cols; col += MUON_RUN) {
      const muon_rectangle run = {row, col, muon_min(run_rows, end - row),
                                  muon_min(MUON_RUN, p->cols - col)};
      active |= visit_run(p, run, squares);
    }
  }
  p->results[band] =
      (band_result){muon_squares_total(&squares[0]),
                    p->job->gradient_squares ? muon_squares_total(&squares[1]) : 0, active};
  return MUON_OK;
}

static muon_status prepare_one(const muon_work *work, int64_t matrix, const muon_stack *x,
                               float norm, bool advance) {
  band_result results[MAX_BANDS];
  work->flags[matrix] = 0;
  pass p = {.job = &work->jobs[matrix],
            .x = muon_stack_view(x, matrix),
            .rows = x->rows,
            .cols = x->cols,
            .band_rows = muon_max(BAND_ELEMENTS / x->cols, muon_ceil_div(x->rows, MAX_BANDS)),
            .results = results,
            .advance = advance};
  /* An idle expert's momentum would otherwise decay to a subnormal and stay there. */
  const muon_loop loop = {.count = muon_ceil_div(p.rows, p.band_rows),
                          .flops = MUON_FLOPS_PER_ELEMENT * (double)(p.rows * p.cols),
                          .subnormals = !p.job->momentum && !p.job->moving,
                          .body = run_band,
                          .context = &p};
  MUON_TRY(muon_cpu_for(work->device, &loop));

  double squares = 0, gradient_squares = 0;
  bool active = false;
  for (int64_t band = 0; band < loop.count; band++) {
    squares += results[band].squares;
    gradient_squares += results[band].gradient_squares;
    active |= p.job->moving ? *p.job->moving : results[band].active;
  }
  if (p.job->gradient_squares) *p.job->gradient_squares = gradient_squares;
  if (p.job->update_squares) *p.job->update_squares = NAN;
  if (squares == 0) muon_cpu_flag(work, matrix, MUON_FLAG_ZERO);
  if (!isfinite(squares)) muon_cpu_flag(work, matrix, MUON_FLAG_BAD_INPUT);
  if (muon_is_faded(squares, !active, p.job->eps)) muon_cpu_flag(work, matrix, MUON_FLAG_FADED);
  p.factor = muon_normalizer(squares, !active, p.job->eps, norm);
  if (work->owed) { /* on the checking device, as a GPU does with a good estimate */
    const muon_factor exact = p.factor;
    p.factor = muon_power_of_two(exact);
    work->owed[matrix] = exact.second == 0 ? 1 : exact.second / p.factor.second;
  }
  p.advance = false;
  p.storing = true;
  return muon_cpu_for(work->device, &loop);
}

muon_status muon_cpu_prepare(const muon_work *work, const muon_stack *x, float norm, bool advance) {
  for (int64_t i = 0; i < work->count; i++) MUON_TRY(prepare_one(work, i, x, norm, advance));
  return MUON_OK;
}
