/* What becomes of a job's finished update O: the arithmetic of the rules that need all of O before
 * the weight can move. C and CUDA both compile it. In this order:
 *
 * 1. NorMuon. A line is a row or a column, and each has a second moment v:
 *
 *      v = beta v + (1 - beta) mean(O^2)      N = O / (sqrt(v) + 1e-8)      O = N |O| / |N|
 *
 *    Both norms follow from the lines' sums of squares. The new O is rounded to fp16.
 * 2. The sums over the whole matrix that hyperball and the metrics need.
 * 3. The weight's step, as a blend of device.h would take it. */
#ifndef MUON_UPDATE_H
#define MUON_UPDATE_H

#include "device/device.h"
#include "device/element.h"

typedef struct muon_update_rules {
  float *moments; /* NULL, or NorMuon's, one per line. The update is then dense fp16. */
  float beta;
  float one_minus_beta;
  bool by_columns;
  /* These two act on the job's weight, if it has one. */
  bool cautious;  /* as in muon_region */
  bool hyperball; /* muon_ball_step() replaces the job's decay and rate */
} muon_update_rules;

/* ---- NorMuon ---- */

/* The squares of O and of N, over some lines. */
typedef struct muon_line_sums {
  double before;
  double after;
} muon_line_sums;

MUON_INLINE float muon_line_factor(float moment) { return 1 / (sqrtf(moment) + 1e-8F); }

/* A line's next moment, given its `length` and its sum of squares. */
MUON_INLINE float muon_line_moment(muon_update_rules rules, float moment, float squares,
                                   float length) {
  return muon_blend(rules.beta, moment > 0 ? moment : 0, rules.one_minus_beta, squares / length);
}

/* Its share of the sums, given that moment. */
MUON_INLINE muon_line_sums muon_line_share(float moment, float squares) {
  const double factor = muon_line_factor(moment);
  const muon_line_sums share = {squares, squares * factor * factor};
  return share;
}

/* |O| / |N| */
MUON_INLINE float muon_restoring_factor(muon_line_sums sums) {
  return sums.after > 0 ? (float)sqrt(sums.before / sums.after) : 0;
}

/* ---- Hyperball ---- */

/* Over a whole matrix, with W its weight and O its update. */
typedef struct muon_ball_sums {
  double weight;  /* W . W */
  double product; /* W . O */
  double update;  /* O . O */
} muon_ball_sums;

MUON_INLINE void muon_ball_add(muon_ball_sums *total, muon_ball_sums part) {
  total->weight += part.weight;
  total->product += part.product;
  total->update += part.update;
}

/* From a measure of the weight, with the update as its second operand. */
MUON_INLINE muon_ball_sums muon_ball_sums_of(const muon_tally *pair) {
  const muon_ball_sums sums = {pair->squares, pair->projections[MUON_PAIR_PRODUCT],
                               pair->projections[MUON_PAIR_SQUARES]};
  return sums;
}

/* weight = decay weight + rate update */
typedef struct muon_weight_step {
  float decay;
  float rate;
} muon_weight_step;

/* W' = W - lr R O / |O|, and W = R W' / |W'|. The sums give |W'| before W' exists. */
MUON_INLINE muon_weight_step muon_ball_step(muon_ball_sums sums, double radius, float lr) {
  const double k = sums.update > 0 ? lr * radius / sqrt(sums.update) : 0;
  const double moved = sums.weight - 2 * k * sums.product + k * k * sums.update;
  /* A step that lands on the centre has no direction to go back in. */
  const bool moves = k > 0 && moved > 1e-12 * sums.weight;
  const double decay = moves ? radius / sqrt(moved) : 1;
  const muon_weight_step step = {(float)decay, moves ? (float)(-decay * k) : 0};
  return step;
}

#endif
