/* NorMuon's pass over a finished update O. A line is a row or a column, and each has a second
 * moment v:
 *
 *   v = beta v + (1 - beta) mean(O^2)      N = O / (sqrt(v) + 1e-8)      O = N |O| / |N|
 *
 * Both norms follow from the lines' sums of squares, so one pass reads O and a second scales it. C
 * and CUDA both compile the arithmetic. */
#ifndef MUON_NORMALIZE_H
#define MUON_NORMALIZE_H

#include "device/device.h"
#include "device/element.h"

struct muon_normalization {
  int64_t rows;
  int64_t cols;
  muon_view update; /* dense fp16 */
  bool by_columns;
  float beta;
  float one_minus_beta;
  float *moments; /* one per line */
  /* As in muon_job: unless its data is NULL, it takes the step, and `update` is only scratch. */
  muon_view weight;
  float decay;
  float rate;
};

/* The squares of O and of N, over some lines. */
typedef struct muon_line_sums {
  double before;
  double after;
} muon_line_sums;

MUON_INLINE float muon_line_factor(float moment) { return 1 / (sqrtf(moment) + 1e-8F); }

/* Advances a line's moment, given its sum of squares. */
MUON_INLINE void muon_line_advance(const muon_normalization *n, int64_t line, double squares,
                                   muon_line_sums *sums) {
  const float mean = (float)(squares / (double)(n->by_columns ? n->rows : n->cols));
  const float moment = muon_blend(n->beta, fmaxf(n->moments[line], 0), n->one_minus_beta, mean);
  const double factor = muon_line_factor(moment);
  n->moments[line] = moment;
  sums->before += squares;
  sums->after += squares * factor * factor;
}

/* |O| / |N| */
MUON_INLINE float muon_restoring_factor(muon_line_sums sums) {
  return sums.after > 0 ? (float)sqrt(sums.before / sums.after) : 0;
}

#endif
