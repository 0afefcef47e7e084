/* The CPU's side of device/normalize.h. A matrix is cut into bands of whole lines by its shape
 * alone, so the number of threads changes no bit. */
#include "device/normalize.h"
#include "device/cpu/cpu.h"

#define MAX_BANDS 256
#define BAND_ELEMENTS 32768

typedef struct pass {
  const muon_normalization *n;
  int64_t lines;
  int64_t band_lines;
  bool scaling;
  float restoring;
  muon_line_sums sums[MAX_BANDS];
} pass;

MUON_VECTORIZED static void add_column_squares(const float *restrict values, int64_t count,
                                               double *restrict sums) {
  for (int64_t i = 0; i < count; i++) sums[i] += (double)values[i] * values[i];
}

/* `step` is 0 for one factor, and 1 for a factor each. */
MUON_VECTORIZED static void scale_run(float *restrict values, int64_t count,
                                      const float *restrict factors, int step) {
  for (int64_t i = 0; step && i < count; i++) values[i] *= factors[i];
  for (int64_t i = 0; !step && i < count; i++) values[i] *= factors[0];
}

static void visit_row(const pass *p, int64_t row, muon_line_sums *sums) {
  _Alignas(64) float run[MUON_RUN];
  const muon_normalization *n = p->n;
  const float factor = p->restoring * muon_line_factor(n->moments[row]);
  muon_squares squares = {0};
  for (int64_t col = 0; col < n->cols; col += MUON_RUN) {
    const int64_t count = muon_min(MUON_RUN, n->cols - col);
    muon_run_load(&n->update, row, col, count, run);
    if (p->scaling) {
      scale_run(run, count, &factor, 0);
      muon_run_store(&n->update, row, col, count, run);
    } else {
      muon_squares_add(&squares, run, count);
    }
  }
  if (!p->scaling) muon_line_advance(n, row, muon_squares_total(&squares), sums);
}

static void visit_columns(const pass *p, int64_t col, int64_t count, muon_line_sums *sums) {
  _Alignas(64) float run[MUON_RUN];
  _Alignas(64) float factors[MUON_RUN];
  _Alignas(64) double squares[MUON_RUN] = {0};
  const muon_normalization *n = p->n;
  for (int64_t i = 0; p->scaling && i < count; i++)
    factors[i] = p->restoring * muon_line_factor(n->moments[col + i]);
  for (int64_t row = 0; row < n->rows; row++) {
    muon_run_load(&n->update, row, col, count, run);
    if (p->scaling) {
      scale_run(run, count, factors, 1);
      muon_run_store(&n->update, row, col, count, run);
    } else {
      add_column_squares(run, count, squares);
    }
  }
  for (int64_t i = 0; !p->scaling && i < count; i++)
    muon_line_advance(n, col + i, squares[i], sums);
}

static muon_status visit_band(muon_cpu *worker, int64_t band, void *context) {
  (void)worker;
  pass *p = context;
  muon_line_sums sums = {0};
  const int64_t end = muon_min(p->lines, (band + 1) * p->band_lines);
  for (int64_t line = band * p->band_lines; line < end; line += p->n->by_columns ? MUON_RUN : 1) {
    if (p->n->by_columns) {
      visit_columns(p, line, muon_min(MUON_RUN, end - line), &sums);
    } else {
      visit_row(p, line, &sums);
    }
  }
  p->sums[band] = sums;
  return MUON_OK;
}

static double cost(const muon_normalization *n) {
  return MUON_FLOPS_PER_ELEMENT * (double)(n->rows * n->cols);
}

static muon_status normalize_one(muon_device *device, int32_t slot, int64_t index, void *context) {
  (void)slot;
  const muon_normalization *n = (const muon_normalization *)context + index;
  pass p;
  p.n = n;
  p.lines = n->by_columns ? n->cols : n->rows;
  p.band_lines = muon_max(n->by_columns ? MUON_RUN : BAND_ELEMENTS / n->cols,
                          muon_ceil_div(p.lines, MAX_BANDS));
  p.scaling = false;
  p.restoring = 0;
  const muon_loop loop = {muon_ceil_div(p.lines, p.band_lines), cost(n), false, visit_band, &p};
  MUON_TRY(muon_cpu_for(device, &loop));
  muon_line_sums total = {0};
  for (int64_t band = 0; band < loop.count; band++) {
    total.before += p.sums[band].before;
    total.after += p.sums[band].after;
  }
  p.scaling = true;
  p.restoring = muon_restoring_factor(total);
  MUON_TRY(muon_cpu_for(device, &loop));
  const muon_region step = {n->rows, n->cols, n->update, n->weight, n->rate, n->decay};
  return n->weight.data ? muon_cpu_blend(device, &step, 1) : MUON_OK;
}

muon_status muon_cpu_normalize(muon_device *device, const muon_normalization *matrices,
                               int64_t count) {
  return count ? muon_cpu_spread(device, count, cost(matrices), normalize_one, (void *)matrices)
               : MUON_OK;
}
