/* The CPU's side of device/update.h. A task runs it on the matrix that it has just finished, so the
 * passes find the update in the cache. NorMuon cuts a matrix into bands by its shape alone, so the
 * number of threads changes no bit. */
#include "device/cpu/cpu.h"

#define MAX_BANDS 256
#define BAND_ELEMENTS 32768

typedef struct pass {
  const muon_job *job;
  int64_t rows;
  int64_t cols;
  int64_t band_lines;
  float restoring;
  muon_region move; /* of the update; to the weight if scaling takes the step too, else to NULL */
  muon_line_sums sums[MAX_BANDS];
} pass;

MUON_VECTORIZED static void add_row_squares(const float *restrict values, int64_t rows,
                                            int64_t cols, float *restrict sums) {
  for (int64_t row = 0; row < rows; row++, values += cols) {
    float sum = 0;
#pragma omp simd simdlen(16) reduction(+ : sum)
    for (int64_t i = 0; i < cols; i++) sum += values[i] * values[i];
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
static void visit_lines(const muon_cpu *worker, const pass *p, int64_t first, int64_t count,
                        bool scales, float *each) {
  _Alignas(64) float values[MUON_RUN];
  const muon_view *update = &p->job->update;
  const bool by_columns = p->job->rules.by_columns;
  const muon_rectangle area = by_columns ? (muon_rectangle){0, first, p->rows, count}
                                         : (muon_rectangle){first, 0, count, p->cols};
  if (muon_halves_suit(worker, update)) {
    if (scales) muon_halves_move(&p->move, area, each, by_columns);
    if (!scales) muon_halves_add_squares(update, area, by_columns, each);
    return;
  }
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
  pass *p = context;
  const muon_update_rules *rules = &p->job->rules;
  const float length = (float)(rules->by_columns ? p->rows : p->cols);
  const int64_t end = muon_min(count_lines(p), (band + 1) * p->band_lines);
  muon_line_sums sums = {0};
  for (int64_t line = band * p->band_lines; line < end; line += MUON_RUN) {
    _Alignas(64) float squares[MUON_RUN] = {0};
    const int64_t count = muon_min(MUON_RUN, end - line);
    visit_lines(worker, p, line, count, false, squares);
    advance_lines(*rules, squares, count, length, rules->moments + line, &sums);
  }
  p->sums[band] = sums;
  return MUON_OK;
}

static muon_status scale_band(muon_cpu *worker, int64_t band, void *context) {
  const pass *p = context;
  const int64_t end = muon_min(count_lines(p), (band + 1) * p->band_lines);
  for (int64_t line = band * p->band_lines; line < end; line += MUON_RUN) {
    _Alignas(64) float factors[MUON_RUN];
    const int64_t count = muon_min(MUON_RUN, end - line);
    find_factors(p->job->rules.moments + line, count, p->restoring, factors);
    visit_lines(worker, p, line, count, true, factors);
  }
  return MUON_OK;
}

static muon_status normalize(muon_device *device, const muon_job *job, muon_region move) {
  const int64_t rows = move.rows, cols = move.cols;
  pass p;
  p.move = move;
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
  loop.subnormals = true; /* as in a blend */
  return muon_cpu_for(device, &loop);
}

muon_status muon_cpu_apply_update(muon_device *device, const muon_job *job, int64_t rows,
                                  int64_t cols) {
  muon_region move = {
      rows, cols, job->update, job->weight, job->rate, job->decay, .cautious = job->rules.cautious};
  if (job->rules.moments) {
    /* Scaling can move the weight at once, unless the sums below need the scaled update. */
    const bool moves = muon_halves_can_move((muon_cpu *)device, &move) && !job->rules.hyperball &&
                       !job->update_squares;
    MUON_TRY(normalize(device, job, moves ? move : (muon_region){rows, cols, job->update}));
    if (moves) return MUON_OK;
  }
  const bool keeps_norm = muon_job_keeps_norm(job);
  const muon_region pair = {rows, cols, keeps_norm ? job->weight : (muon_view){0}, job->update};
  muon_tally tally = {0};
  if (keeps_norm || job->update_squares) MUON_TRY(muon_cpu_measure(device, &pair, 1, &tally));
  if (job->update_squares) *job->update_squares = tally.projections[MUON_PAIR_SQUARES];
  if (keeps_norm) {
    const muon_weight_step step =
        muon_ball_step(muon_ball_sums_of(&tally), sqrt(tally.squares), -job->rate);
    move.from_scale = step.rate;
    move.to_scale = step.decay;
  }
  return job->weight.data ? muon_cpu_blend(device, &move, 1) : MUON_OK;
}

muon_status muon_cpu_apply_updates(const muon_work *work, int64_t rows, int64_t cols) {
  for (int64_t i = 0; i < work->count; i++)
    MUON_TRY(muon_cpu_apply_update(work->device, &work->jobs[i], rows, cols));
  return MUON_OK;
}
