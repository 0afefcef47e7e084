/* The CPU's side of device/update.h. A task runs it on the matrix that it has just finished, so the
 * passes find the update in the cache. NorMuon cuts a matrix into bands by its shape alone, so the
 * number of threads changes no bit. */
#include "device/cpu/cpu.h"

#define MAX_BANDS 256
#define BAND_ELEMENTS 32768
#define LANES 16

typedef struct pass {
  const muon_job *job;
  int64_t rows;
  int64_t cols;
  int64_t band_lines;
  float restoring;
  muon_line_sums sums[MAX_BANDS];
} pass;

/* Adds each row's squares to its entry of `sums`, in the same order at every vector width. */
MUON_VECTORIZED static void add_row_squares(const float *restrict values, int64_t rows,
                                            int64_t cols, float *restrict sums) {
  typedef float sixteen __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
  typedef float four __attribute__((vector_size(16), may_alias));
  for (int64_t row = 0; row < rows; row++, values += cols) {
    sixteen even = {0}, odd = {0};
    const sixteen *at = (const sixteen *)values;
    int64_t left = cols;
    for (; left >= INT64_C(2) * LANES; left -= INT64_C(2) * LANES, at += 2) {
      even += at[0] * at[0];
      odd += at[1] * at[1];
    }
    if (left >= LANES) even += *at * *at;
    even += odd;
    const four *quarters = (const four *)&even;
    const four last = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
    float sum = (last[0] + last[2]) + (last[1] + last[3]);
    for (int64_t i = cols - cols % LANES; i < cols; i++) sum += values[i] * values[i];
    sums[row] += sum;
  }
}

MUON_VECTORIZED static void add_column_squares(const float *restrict values, int64_t rows,
                                               int64_t cols, float *restrict sums) {
  for (int64_t row = 0; row < rows; row++, values += cols) {
    for (int64_t i = 0; i < cols; i++) sums[i] += values[i] * values[i];
  }
}

MUON_VECTORIZED static void advance_lines(muon_update_rules rules, const float *restrict squares,
                                          int64_t count, float length, float *restrict moments,
                                          muon_line_sums *sums) {
  _Alignas(64) double before[MUON_RUN], after[MUON_RUN];
  for (int64_t i = 0; i < count; i++) {
    moments[i] = muon_line_moment(rules, moments[i], squares[i], length);
    const muon_line_sums share = muon_line_share(moments[i], squares[i]);
    before[i] = share.before;
    after[i] = share.after;
  }
  muon_line_sums total = *sums;
  for (int64_t i = 0; i < count; i++) {
    total.before += before[i];
    total.after += after[i];
  }
  *sums = total;
}

MUON_VECTORIZED static void find_factors(const float *restrict moments, int64_t count,
                                         float restoring, float *restrict factors) {
  for (int64_t i = 0; i < count; i++) factors[i] = restoring * muon_line_factor(moments[i]);
}

MUON_VECTORIZED static void scale_lines(float *restrict values, int64_t rows, int64_t cols,
                                        bool by_columns, const float *restrict factors) {
  for (int64_t row = 0; row < rows; row++, values += cols) {
    for (int64_t i = 0; by_columns && i < cols; i++) values[i] *= factors[i];
    for (int64_t i = 0; !by_columns && i < cols; i++) values[i] *= factors[row];
  }
}

/* Goes through up to MUON_RUN lines. It scales them by `each` of their entries, or else adds their
 * squares to those. */
static void visit_lines(const pass *p, int64_t first, int64_t count, bool scales, float *each) {
  _Alignas(64) float values[MUON_RUN];
  const muon_view *update = &p->job->update;
  const bool by_columns = p->job->rules.by_columns;
  const muon_rectangle area = by_columns ? (muon_rectangle){0, first, p->rows, count}
                                         : (muon_rectangle){first, 0, count, p->cols};
  const int64_t run_rows = muon_max(MUON_RUN / area.cols, 1);
  for (int64_t row = 0; row < area.rows; row += run_rows) {
    for (int64_t col = 0; col < area.cols; col += MUON_RUN) {
      const muon_rectangle run = {area.row + row, area.col + col,
                                  muon_min(run_rows, area.rows - row),
                                  muon_min(MUON_RUN, area.cols - col)};
      float *own = by_columns ? each : each + row;
      muon_rows_load(update, run, values);
      if (scales) {
        scale_lines(values, run.rows, run.cols, by_columns, own);
        muon_rows_store(update, run, values);
      } else {
        (by_columns ? add_column_squares : add_row_squares)(values, run.rows, run.cols, own);
      }
    }
  }
}

static int64_t count_lines(const pass *p) { return p->job->rules.by_columns ? p->cols : p->rows; }

static muon_status advance_band(muon_cpu *worker, int64_t band, void *context) {
  (void)worker;
  pass *p = context;
  const muon_update_rules *rules = &p->job->rules;
  const float length = (float)(rules->by_columns ? p->rows : p->cols);
  const int64_t end = muon_min(count_lines(p), (band + 1) * p->band_lines);
  muon_line_sums sums = {0};
  for (int64_t line = band * p->band_lines; line < end; line += MUON_RUN) {
    _Alignas(64) float squares[MUON_RUN] = {0};
    const int64_t count = muon_min(MUON_RUN, end - line);
    visit_lines(p, line, count, false, squares);
    advance_lines(*rules, squares, count, length, rules->moments + line, &sums);
  }
  p->sums[band] = sums;
  return MUON_OK;
}

static muon_status scale_band(muon_cpu *worker, int64_t band, void *context) {
  (void)worker;
  const pass *p = context;
  const int64_t end = muon_min(count_lines(p), (band + 1) * p->band_lines);
  for (int64_t line = band * p->band_lines; line < end; line += MUON_RUN) {
    _Alignas(64) float factors[MUON_RUN];
    const int64_t count = muon_min(MUON_RUN, end - line);
    find_factors(p->job->rules.moments + line, count, p->restoring, factors);
    visit_lines(p, line, count, true, factors);
  }
  return MUON_OK;
}

static muon_status normalize(muon_device *device, const muon_job *job, int64_t rows, int64_t cols) {
  pass p;
  p.job = job;
  p.rows = rows;
  p.cols = cols;
  p.band_lines = muon_max(job->rules.by_columns ? MUON_RUN : BAND_ELEMENTS / cols,
                          muon_ceil_div(count_lines(&p), MAX_BANDS));
  muon_loop loop = {muon_ceil_div(count_lines(&p), p.band_lines),
                    MUON_FLOPS_PER_ELEMENT * (double)(rows * cols), false, advance_band, &p};
  MUON_TRY(muon_cpu_for(device, &loop));
  muon_line_sums total = {0};
  for (int64_t band = 0; band < loop.count; band++) {
    total.before += p.sums[band].before;
    total.after += p.sums[band].after;
  }
  p.restoring = muon_restoring_factor(total);
  loop.body = scale_band;
  return muon_cpu_for(device, &loop);
}

muon_status muon_cpu_apply_update(muon_device *device, const muon_job *job, int64_t rows,
                                  int64_t cols) {
  if (job->rules.moments) MUON_TRY(normalize(device, job, rows, cols));
  muon_weight_step step = {job->decay, job->rate};
  muon_tally tally = {0};
  if (muon_job_keeps_norm(job)) {
    MUON_TRY(
        muon_cpu_measure(device, &(muon_region){rows, cols, job->weight, job->update}, 1, &tally));
    step = muon_ball_step(muon_ball_sums_of(&tally), sqrt(tally.squares), -job->rate);
    if (job->update_squares) *job->update_squares = tally.projections[MUON_PAIR_SQUARES];
  } else if (job->update_squares) {
    MUON_TRY(muon_cpu_measure(device, &(muon_region){rows, cols, job->update}, 1, &tally));
    *job->update_squares = tally.squares;
  }
  const muon_region move = {
      rows, cols, job->update, job->weight, step.rate, step.decay, .cautious = job->rules.cautious};
  return job->weight.data ? muon_cpu_blend(device, &move, 1) : MUON_OK;
}

muon_status muon_cpu_apply_updates(const muon_work *work, int64_t rows, int64_t cols) {
  for (int64_t i = 0; i < work->count; i++)
    MUON_TRY(muon_cpu_apply_update(work->device, &work->jobs[i], rows, cols));
  return MUON_OK;
}
