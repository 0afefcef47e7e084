/* See series.h. */
#include "method/series.h"

static int64_t matrix_of(const muon_batch *batch, int64_t job) {
  return job + batch->jobs[job].unlisted_before;
}

static int64_t spacing(const void *first, const void *last, int64_t steps) {
  return ((intptr_t)last - (intptr_t)first) / steps;
}

static void *moved(void *address, int64_t bytes) {
  return address ? (char *)address + bytes : NULL;
}

static void drop_first(int64_t count, muon_series *series) {
  muon_job *job = &series->job;
  job->gradient.data = moved(job->gradient.data, count * series->gradient_bytes);
  job->momentum = moved(job->momentum, count * series->momentum_bytes);
  job->state = moved(job->state, count * series->state_bytes);
  job->update.data = moved(job->update.data, count * series->update_bytes);
  job->weight.data = moved(job->weight.data, count * series->weight_bytes);
  job->gradient_squares = moved(job->gradient_squares, count * series->squares_bytes);
  job->update_squares = moved(job->update_squares, count * series->squares_bytes);
  series->first += count;
  series->count -= count;
}

muon_series muon_series_at(const muon_batch *batch, int64_t matrix) {
  const int64_t listed = batch->count - batch->unlisted;
  /* Finds the last job that is not past the matrix. */
  int64_t low = muon_max(matrix - batch->unlisted, 0), high = muon_min(matrix, listed - 1);
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (matrix_of(batch, middle) <= matrix) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const muon_job *first = &batch->jobs[low], *last = first + 1;
  const int64_t steps = low + 1 < listed ? matrix_of(batch, low + 1) - matrix_of(batch, low) : 1;
  if (steps == 1) return (muon_series){matrix, 1, *first};
  muon_series series = {matrix_of(batch, low),
                        steps + 1,
                        *first,
                        spacing(first->gradient.data, last->gradient.data, steps),
                        spacing(first->momentum, last->momentum, steps),
                        spacing(first->state, last->state, steps),
                        spacing(first->update.data, last->update.data, steps),
                        spacing(first->weight.data, last->weight.data, steps),
                        spacing(first->update_squares, last->update_squares, steps)};
  drop_first(matrix - series.first, &series);
  return series;
}

void muon_series_advance(const muon_batch *batch, int64_t count, muon_series *series) {
  if (count < series->count) {
    drop_first(count, series);
  } else {
    *series = muon_series_at(batch, series->first + count);
  }
}
