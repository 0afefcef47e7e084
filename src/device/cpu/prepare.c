/* Momentum and normalization, in two passes: the first advances the momentum and measures x, and
 * the second stores it scaled. An fp32 x waits in its place between them; one in 16 bits is formed
 * again, mostly from cache. */
#include "device/cpu/cpu.h"
#include "device/momentum.h"

#define MAX_BANDS 256
#define BAND_ELEMENTS 32768

typedef struct pass {
  const muon_job *job;
  muon_view x;
  int64_t rows;
  int64_t cols;
  int64_t band_rows;
  bool advance;
  bool storing;
  muon_factor factor;
  double squares[MAX_BANDS];
  bool active[MAX_BANDS]; /* some g is not zero */
} pass;

/* Returns whether any g is not zero. `index` is the first element's in the matrix. */
MUON_VECTORIZED static bool form(const muon_job *job, const float *restrict gradient,
                                 float *restrict momentum, bool advance, int64_t index,
                                 int64_t count, float *restrict x) {
  const muon_momentum_rates rates = {job->gradient_scale,
                                     job->beta,
                                     job->one_minus_beta,
                                     job->nesterov,
                                     job->momentum_type == MUON_BF16,
                                     job->momentum_key};
  uint32_t any = 0;
  MUON_FOR_MOMENTA(i, count, rates, advance, {
    const float g = rates.gradient_scale * gradient[i];
    any |= muon_bits(g);
    x[i] = momentum ? muon_input_element(known, advances, g, index + i, &momentum[i]) : g;
  });
  return any << 1;
}

MUON_VECTORIZED static void scale(float *x, muon_factor factor, int64_t count) {
  for (int64_t i = 0; i < count; i++) x[i] = muon_scaled(x[i], factor);
}

static muon_status run_band(muon_cpu *worker, int64_t band, void *context) {
  (void)worker;
  static const float zeros[MUON_RUN];
  _Alignas(64) float buffer[MUON_RUN];
  _Alignas(64) float x[MUON_RUN];
  _Alignas(64) float strided[MUON_RUN];
  pass *p = context;
  const muon_job *job = p->job;
  const muon_view kept = muon_job_momentum(job, p->cols);
  muon_squares squares = {0};
  bool active = false;
  const int64_t end = muon_min(p->rows, (band + 1) * p->band_rows);
  for (int64_t row = band * p->band_rows; row < end; row++) {
    for (int64_t col = 0; col < p->cols; col += MUON_RUN) {
      const int64_t count = muon_min(MUON_RUN, p->cols - col);
      float *out = muon_run_target(&p->x, row, col, x);
      if (!p->storing || out == x) {
        const float *gradient =
            job->gradient.data ? muon_run_load(&job->gradient, row, col, count, buffer) : zeros;
        float *momentum =
            kept.data ? (float *)muon_run_load(&kept, row, col, count, strided) : NULL;
        active |= form(job, gradient, momentum, p->advance, row * p->cols + col, count, out);
        if (momentum && p->advance) muon_run_store(&kept, row, col, count, momentum);
      }
      if (p->storing) {
        scale(out, p->factor, count);
        muon_run_store(&p->x, row, col, count, out);
      } else {
        muon_squares_add(&squares, out, count);
      }
    }
  }
  p->squares[band] = muon_squares_total(&squares);
  p->active[band] = active;
  return MUON_OK;
}

static muon_status prepare_one(const muon_work *work, int64_t matrix, const muon_stack *x,
                               float norm, bool advance) {
  pass p = {.job = &work->jobs[matrix],
            .x = muon_stack_view(x, matrix),
            .rows = x->rows,
            .cols = x->cols,
            .band_rows = muon_max(BAND_ELEMENTS / x->cols, muon_ceil_div(x->rows, MAX_BANDS)),
            .advance = advance};
  /* An idle expert's momentum would otherwise decay to a subnormal and stay there. */
  const muon_loop loop = {.count = muon_ceil_div(p.rows, p.band_rows),
                          .flops = MUON_FLOPS_PER_ELEMENT * (double)(p.rows * p.cols),
                          .subnormals = !p.job->momentum && !p.job->moving,
                          .body = run_band,
                          .context = &p};
  MUON_TRY(muon_cpu_for(work->device, &loop));

  double squares = 0;
  bool active = false;
  for (int64_t band = 0; band < loop.count; band++) {
    squares += p.squares[band];
    active |= p.job->moving ? *p.job->moving : p.active[band];
  }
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
