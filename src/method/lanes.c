/* See lanes.h. The method runs as it does on a GPU's batch, on the operations of muon_lanes. Here
 * are the passes before and after it. They are the device's usual ones, but take a whole series of
 * matrices as one rectangle, and they move it to or from dense memory that stays in the cache. */
#include "method/lanes.h"

#include "method/frame.h"
#include "method/series.h"

int64_t muon_lanes_width(const muon_device *device, const muon_recipe *recipe) {
  const muon_lanes *lanes = device->table->algebra->lanes;
  const bool possible = lanes && recipe->method == MUON_METHOD_GRAM_RATIONAL;
  return possible ? lanes->width(device, recipe->rows, recipe->cols) : 0;
}

/* The matrices of a series, as one of a pass's operands. */
typedef struct operand {
  muon_view view;
  int64_t spacing_bytes;
} operand;

/* Operands that a pass takes as one rectangle. */
typedef struct rectangle {
  int64_t matrices;
  int64_t rows;
  int64_t cols;
  muon_view views[3];
} rectangle;

/* If each matrix is one line in memory, it becomes a row, and rows that adjoin become one. If not,
 * the rectangle is just the first matrix. */
static rectangle rectangle_of(const muon_recipe *recipe, int64_t matrices,
                              const operand operands[3]) {
  rectangle first = {1, recipe->rows, recipe->cols};
  rectangle all = {matrices, matrices, recipe->rows * recipe->cols};
  bool lines = true, adjoin = true;
  for (int i = 0; i < 3; i++) {
    const muon_view view = first.views[i] = operands[i].view;
    if (!view.data) continue;
    const int64_t step = recipe->cols > 1 ? view.col_stride : view.row_stride;
    const int64_t spacing = operands[i].spacing_bytes / muon_dtype_bytes(view.type);
    lines &= recipe->rows == 1 || view.row_stride == recipe->cols * step;
    adjoin &= spacing == all.cols * step;
    all.views[i] = (muon_view){view.data, view.type, spacing, step};
  }
  if (adjoin) all.cols *= all.rows, all.rows = 1;
  return lines ? all : first;
}

/* Dense matrices, one after another, from number `index` on. */
static operand staged(const muon_recipe *recipe, muon_view view, int64_t index) {
  const int64_t bytes = recipe->rows * recipe->cols * muon_dtype_bytes(view.type);
  view.data = (char *)view.data + index * bytes;
  return (operand){view, bytes};
}

/* Writes the x of muon_job for the first of `*count` matrices, or for all, and says for how many.
 */
static muon_status form_inputs(const muon_frame *frame, const muon_series *series, operand x,
                               int64_t *count) {
  muon_device *device = frame->work.device;
  const muon_job *job = &series->job;
  if (job->gradient_squares) {
    muon_tally tally = {0};
    MUON_TRY(device->table->measure(
        device, &(muon_region){frame->recipe->rows, frame->recipe->cols, job->gradient}, 1,
        &tally));
    *job->gradient_squares = tally.squares;
    *count = 1;
  }
  const operand operands[3] = {
      {job->gradient, series->gradient_bytes},
      {muon_job_momentum(job, frame->recipe->cols), series->momentum_bytes},
      x};
  const rectangle r = rectangle_of(frame->recipe, *count, operands);
  *count = r.matrices;
  if (!job->momentum)
    return device->table->blend(
        device, &(muon_region){r.rows, r.cols, r.views[0], r.views[2], job->gradient_scale}, 1);
  return device->table->momentum(device,
                                 &(muon_momentum_region){MUON_MOMENTUM_ADVANCE, muon_job_rates(job),
                                                         r.rows, r.cols, r.views[0], r.views[1],
                                                         r.views[2], .index_row_stride = r.cols,
                                                         .index_col_stride = 1},
                                 1);
}

/* Likewise moves the weights, or else writes the updates. A rule that needs sums over a matrix
 * takes one at a time. */
static muon_status deliver(const muon_frame *frame, const muon_series *series, operand update,
                           int64_t *count) {
  muon_device *device = frame->work.device;
  const muon_job *job = &series->job;
  const bool applies = job->weight.data != NULL;
  const bool sums = job->rules.moments || muon_job_keeps_norm(job) || job->update_squares;
  const operand operands[3] = {update, applies ? (operand){job->weight, series->weight_bytes}
                                               : (operand){job->update, series->update_bytes}};
  const rectangle r = rectangle_of(frame->recipe, sums ? 1 : *count, operands);
  const muon_region region = {r.rows,
                              r.cols,
                              r.views[0],
                              r.views[1],
                              applies ? job->rate : 1,
                              applies ? job->decay : 0,
                              .cautious = applies && job->rules.cautious};
  *count = r.matrices;
  if (!sums || !applies) MUON_TRY(device->table->blend(device, &region, 1));
  if (!sums) return MUON_OK;
  muon_job one = *job;
  if (applies) one.update = update.view;
  return device->table->algebra->apply_updates(&(muon_work){device, 1, &one}, frame->recipe->rows,
                                               frame->recipe->cols);
}

/* If the series goes on as one line, names these matrices' weights and the next ones' inputs. */
static void foresee(const muon_frame *frame, const muon_batch *batch, muon_series series,
                    int64_t count) {
  if (series.count < 2 * count) return;
  const operand weight = {series.job.weight, series.weight_bytes};
  muon_series_advance(batch, count, &series);
  const operand operands[MUON_FORESEEN] = {
      weight,
      {series.job.gradient, series.gradient_bytes},
      {muon_job_momentum(&series.job, frame->recipe->cols), series.momentum_bytes}};
  const rectangle r = rectangle_of(frame->recipe, count, operands);
  frame->work.device->table->algebra->foresee(frame->work.device, r.views, r.rows, r.cols);
}

/* How many of the flags are 0 before one is not. */
static int64_t sound_prefix(const int32_t *flags, int64_t count) {
  int32_t any = 0;
  for (int64_t i = 0; i < count; i++) any |= flags[i];
  int64_t sound = any ? 0 : count;
  while (sound < count && !flags[sound]) sound++;
  return sound;
}

muon_status muon_lanes_run(muon_device *worker, const muon_batch *batch, int64_t first,
                           int64_t count) {
  const muon_lanes *lanes = worker->table->algebra->lanes;
  const muon_recipe *recipe = batch->recipe;
  muon_frame frame;
  muon_job dense;
  MUON_TRY(muon_frame_place_in_lanes(worker, recipe, count, &dense, &frame));
  /* A weight takes the update that it would get by way of the job's. */
  if (batch->jobs->update.type == MUON_F16) dense.update.type = MUON_F16;
  const muon_series start = muon_series_at(batch, first);

  float eps[MUON_MOST_IN_LANES] = {0};
  muon_series series = start;
  for (int64_t i = 0, taken = 0; i < count; i += taken) {
    muon_series_advance(batch, taken, &series);
    taken = muon_min(series.count, count - i);
    MUON_TRY(form_inputs(&frame, &series, staged(recipe, dense.gradient, i), &taken));
    for (int64_t j = i; j < i + taken; j++) eps[j] = series.job.eps;
  }

  foresee(&frame, batch, start, count);
  lanes->load(&frame.work, &frame.x, MUON_X_NORM, eps);
  MUON_TRY(muon_methods[recipe->method]->run(&frame));
  int32_t *flags = memcpy(batch->flags + first, frame.work.flags, (size_t)count * sizeof *flags);

  series = start;
  for (int64_t i = 0, taken = 0; i < count; i += taken) {
    muon_series_advance(batch, taken, &series);
    taken = flags[i] ? 1 : sound_prefix(flags + i, muon_min(series.count, count - i));
    if (!flags[i]) MUON_TRY(deliver(&frame, &series, staged(recipe, dense.update, i), &taken));
  }
  return MUON_OK;
}
