/* Q X with Q in 16 bits. Rounding changes Q by E, and E X is as large as the update itself along
 * the few directions that hold most of X. With P an orthonormal sketch of those directions,
 *
 *   update = [E P | Q - E] [P^T X ; X]
 *
 * is one product with MUON_RANK more terms, and its error is only E (I - P P^T) X. */
#include "method/fractions.h"
#include "method/frame.h"

#include <math.h>

/* Above the rounding of P^T P. Directions far below its root are left out of the first round. */
#define SKETCH_SHIFT 2e-5F

static muon_stack columns(muon_stack stack, int64_t first, int64_t count) {
  return muon_block(stack, 0, first, stack.rows, count);
}

static muon_status plain(const muon_frame *frame, muon_stack d, muon_stack a, muon_stack b) {
  return muon_multiply(frame, (muon_product){.d = d, .alpha = 1, .a = a, .b = b});
}

/* One round of Cholesky QR. The last square is free for the small matrices. */
static muon_status orthonormalize(const muon_frame *frame, muon_stack to, muon_stack from) {
  const muon_stack s = muon_block(frame->squares[3], 0, 0, MUON_RANK, MUON_RANK);
  const muon_stack t = muon_block(frame->squares[3], MUON_RANK, 0, MUON_RANK, MUON_RANK);
  MUON_TRY(muon_multiply(frame, (muon_product){.d = s,
                                               .alpha = 1,
                                               .a = muon_transposed(from),
                                               .b = from,
                                               .sum.identity = SKETCH_SHIFT,
                                               .d_fill = MUON_FILL_SYMMETRIC}));
  MUON_TRY(muon_frame_algebra(frame)->inverse_cholesky(&frame->work, &s, &t));
  return plain(frame, to, from, muon_transposed(t));
}

/* p = the orthonormal basis of G times random signs. It uses the first two thin stacks. */
static muon_status sketch(const muon_frame *frame, muon_stack g, muon_stack p) {
  const muon_stack first = columns(frame->thins[0], 0, MUON_RANK);
  const muon_stack second = columns(frame->thins[1], 0, MUON_RANK);
  MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &first, &(muon_sum){0}, 1));
  MUON_TRY(plain(frame, second, g, first));
  MUON_TRY(orthonormalize(frame, first, second));
  return orthonormalize(frame, p, first);
}

/* ---- Whether bf16 will do. fp16, with three more bits, always does. ---- */

/* Rounding X adds noise of this norm, which Q multiplies by up to 850 on the directions that the
 * band counts. However the noise is laid out, MANY directions dilute it to an error of 0.15. FEW do
 * if the rows that hold most of it pass little on. */
#define X_NOISE 1.7e-3
#define MANY 96
#define FEW 40
#define MOST_X_NOISE 0.15
#define MOST_Q_NOISE 0.125

/* A singular value above 1e-3 makes u = 1 - gain / gain(0) exceed u0, and the others add nothing
 * positive to the trace of u (u - u0) / (1 - u0), so that is a lower bound on their number. */
static bool x_may_be_rounded(const muon_fraction *f, muon_stack g, muon_stack q) {
  double trace = 0;
  double squares = 0;
  double worst = 0;
  double total = 0;
  const double top = muon_fraction_gain(f, 0);
  const double u0 = 1 - muon_fraction_gain(f, 1e-3) / top;
  for (int64_t i = 0; i < q.rows; i++) {
    const float *row = (const float *)q.data + i * q.ld;
    float sums[32] = {0};
    for (int64_t j = 0; j < q.cols; j += 32) {
      for (int64_t k = 0; k < muon_min(32, q.cols - j); k++) sums[k] += row[j + k] * row[j + k];
    }
    double sum = 0;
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

/* Estimates the typical singular value of F = E (I - P P^T) X: the root of the sum of their fourth
 * powers over the sum of their squares. For random signs Z, those sums are the mean square of
 * Z^T F F^T Z off its diagonal and the mean on it. `pz` is [P | Z], and `e_pz` is E times that. */
static muon_status noise_from_q(const muon_frame *frame, muon_stack g, muon_stack pz,
                                muon_stack e_pz, double *noise) {
  const muon_stack p = columns(pz, 0, MUON_RANK);
  const muon_stack ez = columns(e_pz, MUON_RANK, MUON_PROBES);
  const muon_stack a = columns(frame->thins[0], 0, MUON_PROBES);
  const muon_stack ga = columns(frame->thins[0], MUON_PROBES, MUON_PROBES);
  const muon_stack pez =
      muon_retyped(muon_block(frame->thins[0], 0, 2 * MUON_PROBES, MUON_RANK, MUON_PROBES), p.type);
  const muon_stack k = muon_block(frame->thins[0], 0, 2 * MUON_PROBES, MUON_PROBES, MUON_PROBES);
  MUON_TRY(plain(frame, pez, muon_transposed(p), ez));
  MUON_TRY(muon_multiply(
      frame, (muon_product){.d = a, .alpha = -1, .a = p, .b = pez, .sum.terms = {{1, ez}}}));
  MUON_TRY(plain(frame, ga, g, a));
  MUON_TRY(plain(frame, k, muon_transposed(a), ga));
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

muon_status muon_corrected_deliver(const muon_frame *frame, muon_stack g, muon_stack q,
                                   bool *rejected) {
  const muon_dtype half = frame->x.type;
  const int64_t n = frame->n;
  const int64_t probes = half == MUON_BF16 ? MUON_PROBES : 0;
  const muon_stack left = columns(muon_retyped(frame->squares[2], half), 0, MUON_RANK + n);
  const muon_stack right = muon_block(frame->x, -MUON_RANK, 0, MUON_RANK + n, frame->x.cols);
  const muon_stack rounded = columns(left, MUON_RANK, n);
  const muon_stack e = muon_retyped(frame->squares[3], half);
  const muon_stack pz = columns(muon_retyped(frame->thins[2], half), 0, MUON_RANK + probes);
  const muon_stack e_pz = columns(muon_retyped(frame->thins[1], half), 0, MUON_RANK + probes);
  const muon_stack p = columns(pz, 0, MUON_RANK);

  if (probes) {
    *rejected = !x_may_be_rounded(muon_fraction_find(frame->recipe->tolerance), g, q);
    if (*rejected) return MUON_OK;
    MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &pz, &(muon_sum){0}, 1));
  }
  MUON_TRY(sketch(frame, g, p));
  MUON_TRY(muon_combine(frame, rounded, (muon_sum){.terms = {{1, q}}}));
  MUON_TRY(muon_combine(frame, e, (muon_sum){.terms = {{1, q}, {-1, rounded}}}));
  MUON_TRY(plain(frame, e_pz, e, pz));
  if (probes) {
    double noise = 0;
    MUON_TRY(noise_from_q(frame, g, pz, e_pz, &noise));
    *rejected = !(noise <= MOST_Q_NOISE);
    if (*rejected) return MUON_OK;
  }
  MUON_TRY(muon_combine(frame, columns(left, 0, MUON_RANK),
                        (muon_sum){.terms = {{1, columns(e_pz, 0, MUON_RANK)}}}));
  MUON_TRY(
      plain(frame, muon_block(right, 0, 0, MUON_RANK, right.cols), muon_transposed(p), frame->x));
  return muon_deliver(frame, left, 0, right, frame->y);
}
