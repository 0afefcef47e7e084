/* The end of gram_rational's fraction on a CPU with AMX, where bf16 is by far the fastest type: Q
 * is rounded to bf16, corrected as rational.h describes, and applied to an X in bf16. Eight bits
 * are not enough for every X, so this looks at G and Q first, which only a CPU can do without
 * waiting.
 */
#include "method/rational.h"

#include <math.h>

/* Rounding X adds noise of this norm, which Q multiplies by up to 850 on the directions that the
 * band counts. However the noise is laid out, MANY directions dilute it to an error of 0.15. FEW do
 * if the rows that hold most of it pass little on. */
#define X_NOISE 1.7e-3
#define MANY 96
#define FEW 40
#define MOST_X_NOISE 0.15
#define MOST_Q_NOISE 0.08

/* A singular value above 1e-3 makes u = 1 - gain / gain(0) exceed u0, and the others add nothing
 * positive to the trace of u (u - u0) / (1 - u0), so that is a lower bound on their number. */
static bool x_may_be_rounded(muon_stack g, muon_stack q) {
  double trace = 0, squares = 0; /* of Q */
  double worst = 0, total = 0;   /* of the noise that each row passes on */
  const double top = muon_fraction_gain(0);
  const double u0 = 1 - muon_fraction_gain(1e-3) / top;
  for (int64_t i = 0; i < q.rows; i++) {
    const float *row = (const float *)q.data + i * q.ld;
    float sums[32] = {0};
    const int64_t whole = q.cols / 32 * 32;
    for (int64_t j = 0; j < whole; j += 32)
      for (int k = 0; k < 32; k++) sums[k] += row[j + k] * row[j + k];
    double sum = 0;
    for (int64_t j = whole; j < q.cols; j++) sum += row[j] * row[j];
    for (int k = 0; k < 32; k++) sum += sums[k];
    trace += row[i];
    squares += sum;
    /* On those directions, gain^2 is at most gain (gain(0) - gain) (1 - u0) / u0. */
    const double counted = fmin(sum, (top * row[i] - sum) * (1 - u0) / u0);
    const double noise = counted * ((const float *)g.data)[i * (g.ld + 1)];
    worst = fmax(worst, noise);
    total += noise;
  }
  const double u = (double)q.rows - trace / top;
  const double uu = (double)q.rows - 2 * trace / top + squares / (top * top);
  const double directions = (uu - u0 * u) / (1 - u0);
  return directions >= MANY ||
         (directions >= FEW && X_NOISE * sqrt(fmin(worst, total / directions)) <= MOST_X_NOISE);
}

/* Q's largest elements lie on its diagonal, and can all round the same way. Returns their mean,
 * weighted by X's rows, if it is large enough to be worth another pass over X. */
static float common_diagonal(muon_stack g, muon_stack q) {
  float mean = 0;
  for (int64_t i = 0; i < q.rows; i++) {
    mean += ((const float *)g.data)[i * (g.ld + 1)] * ((const float *)q.data)[i * (q.ld + 1)];
  }
  return mean > 128 ? mean : 0;
}

/* Above the rounding of P^T P, whose norm is up to about MUON_RANK. Directions far below its root
 * are left to the second round. */
#define SKETCH_SHIFT 5e-4F

/* One round of Cholesky QR. */
static muon_status orthonormalize(const muon_frame *frame, muon_stack to, muon_stack from) {
  const muon_leaf leaf = {
      muon_block(frame->rational.inverse_factor, 0, 0, MUON_RANK, MUON_RANK), MUON_FILL_SYMMETRIC,
      SKETCH_SHIFT, muon_block(frame->rational.inverse_factor, MUON_RANK, 0, MUON_RANK, MUON_RANK)};
  MUON_TRY(muon_symmetric(frame, leaf.a, 1, muon_transposed(from), from, (muon_sum){0}));
  MUON_TRY(muon_frame_algebra(frame)->inverse_cholesky(&frame->work, &leaf));
  return muon_plain(frame, to, from, muon_transposed(leaf.t));
}

/* An orthonormal P that spans G times random signs, so that B = P^T X and C = E P in rational.h. It
 * overwrites the probes, the images and the inverse factor. */
static muon_status sketch(const muon_frame *frame, muon_stack g, muon_stack p) {
  const muon_stack first = muon_columns(frame->rational.probes, 0, MUON_RANK);
  const muon_stack second = muon_columns(frame->rational.images, 0, MUON_RANK);
  MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &first, &(muon_sum){0}, 1));
  MUON_TRY(muon_plain(frame, second, g, first));
  MUON_TRY(orthonormalize(frame, first, second));
  return orthonormalize(frame, p, first);
}

/* Estimates the typical singular value of F = E (I - P P^T) X: the root of the sum of their fourth
 * powers over the sum of their squares. For random signs Z, those sums are the mean square of
 * Z^T F F^T Z off its diagonal and the mean on it. `pz` is [P | Z], and `e_pz` is E times that. */
static muon_status noise_from_q(const muon_frame *frame, muon_stack g, muon_stack pz,
                                muon_stack e_pz, double *noise) {
  const muon_stack p = muon_columns(pz, 0, MUON_RANK);
  const muon_stack ez = muon_columns(e_pz, MUON_RANK, MUON_PROBES);
  const muon_stack a = muon_columns(frame->rational.probes, 0, MUON_PROBES);
  const muon_stack ga = muon_columns(frame->rational.probes, MUON_PROBES, MUON_PROBES);
  const muon_stack pez = muon_retyped(
      muon_block(frame->rational.probes, 0, 2 * MUON_PROBES, MUON_RANK, MUON_PROBES), p.type);
  const muon_stack k =
      muon_block(frame->rational.probes, 0, 2 * MUON_PROBES, MUON_PROBES, MUON_PROBES);
  MUON_TRY(muon_plain(frame, pez, muon_transposed(p), ez));
  MUON_TRY(muon_multiply(frame, (muon_product){a, -1, p, pez, muon_times(1, ez)}));
  MUON_TRY(muon_plain(frame, ga, g, a));
  MUON_TRY(muon_plain(frame, k, muon_transposed(a), ga));
  double squares = 0;
  double trace = 0;
  for (int64_t i = 0; i < MUON_PROBES; i++) {
    const float *row = (const float *)k.data + i * k.ld;
    for (int64_t j = 0; j < i; j++) squares += (double)row[j] * row[j];
    trace += row[i];
  }
  *noise = trace > 0 ? sqrt(2 * squares / (MUON_PROBES - 1) / trace) : 0;
  return MUON_OK;
}

static muon_status reject(const muon_frame *frame) {
  *frame->work.flags |= MUON_FLAG_INEXACT;
  return MUON_OK;
}

muon_status muon_bf16_finish(const muon_frame *frame) {
  const muon_stack g = frame->rational.gram;
  const muon_stack q = frame->rational.q;
  const muon_stack left =
      muon_columns(muon_retyped(frame->rational.schur, MUON_BF16), 0, MUON_RANK + frame->n);
  const muon_stack rounded = muon_columns(left, MUON_RANK, frame->n);
  const muon_stack e = muon_retyped(frame->rational.inverse_factor, MUON_BF16);
  const muon_stack pz = muon_retyped(frame->rational.basis, MUON_BF16);
  const muon_stack p = muon_columns(pz, 0, MUON_RANK);
  const muon_stack e_pz = muon_retyped(frame->rational.images, MUON_BF16);
  if (!x_may_be_rounded(g, q)) return reject(frame);

  const float diagonal = common_diagonal(g, q);
  double noise = 0;
  MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &pz, &(muon_sum){0}, 1));
  MUON_TRY(sketch(frame, g, p));
  MUON_TRY(muon_combine(frame, rounded, (muon_sum){.terms = {{1, q}}, .identity = -diagonal}));
  MUON_TRY(
      muon_combine(frame, e, (muon_sum){.terms = {{1, q}, {-1, rounded}}, .identity = -diagonal}));
  MUON_TRY(muon_plain(frame, e_pz, e, pz));
  MUON_TRY(noise_from_q(frame, g, pz, e_pz, &noise));
  if (!(noise <= MOST_Q_NOISE)) return reject(frame);

  MUON_TRY(muon_combine(frame, muon_columns(left, 0, MUON_RANK),
                        muon_times(1, muon_columns(e_pz, 0, MUON_RANK))));
  const muon_stack right = muon_extended_x(frame);
  MUON_TRY(muon_plain(frame, muon_block(right, 0, 0, MUON_RANK, right.cols), muon_transposed(p),
                      frame->x));
  return muon_deliver(frame, left, 0, right, diagonal);
}
