/* The inverse Cholesky factor T of a definite matrix A, so that A^-1 = T^T T. gram_rational and
 * streaming_power do all their dividing with it. It halves A until the device can factor a block,
 * or leaf, by itself, and spends 2/3 n^3 FLOPs on the products between:
 *
 *   T11 = factor(A11)     P = T11 A12     T22 = factor(A22 - P^T P)     T21 = -T22 (P^T T11)
 *
 * The shift joins each diagonal block at its leaf. A GPU works on lower triangles alone, which
 * saves it the passes that mirror them. The CPU keeps both, so that no product transposes its right
 * operand, which oneDNN would have to copy. */
#include "method/frame.h"

#include <math.h>

/* A diagonal block of the inversion. `t` and `copy` reach to the right as far as they need zeros.
 */
typedef struct node {
  muon_stack s, scratch, t, copy;
} node;

/* Of rows and columns from `first` on, keeps `n` rows and all the columns. */
static muon_stack band_of(muon_stack stack, int64_t first, int64_t n) {
  return stack.data ? muon_block(stack, first, first, n, stack.cols - first) : stack;
}

static muon_status factor_leaf(const muon_frame *frame, const muon_inversion *v, node at) {
  const muon_leaf leaf = {at.s,     v->fill,
                          v->shift, v->zeroed ? muon_columns(at.t, 0, at.t.rows) : at.t,
                          at.copy,  v->copy_scale};
  return muon_frame_algebra(frame)->inverse_cholesky(&frame->work, &leaf);
}

/* What no element of T, and none of S or P, exceeds; 0 asks for true fp32. */
static float t_bound(const muon_frame *frame, const muon_inversion *v) {
  const float most = frame->work.owed ? 2 * MUON_MOST_OWED : 2;
  return v->shift > 0 ? muon_frame_bound(frame, most / sqrtf(v->shift)) : 0;
}

static float s_bound(const muon_frame *frame, const muon_inversion *v) {
  const float most = frame->work.owed ? 2 / (MUON_LEAST_OWED * MUON_LEAST_OWED) : 2;
  return t_bound(frame, v) > 0 ? most : 0;
}

/* A product of a smaller side gains less from fixed point than it spends on packing. */
#define LEAST_FIXED_SIDE 96

static muon_status factor(const muon_frame *frame, const muon_inversion *v, node at) {
  const int64_t n = at.s.rows;
  if (n <= muon_frame_algebra(frame)->leaf) return factor_leaf(frame, v, at);
  const int64_t k = muon_first_half(frame, n);
  const int64_t rest = n - k;
  /* If only the copy is wanted, no product reads the outermost T12 and T21, so they are scratch. */
  const bool outermost = v->copy.data && n == v->s.rows;
  const muon_stack p =
      outermost ? muon_block(at.t, 0, k, k, rest) : muon_block(at.scratch, 0, 0, k, rest);
  const muon_stack pt11 = muon_block(outermost ? at.t : at.scratch, k, 0, rest, k);
  const muon_stack schur = muon_block(at.scratch, outermost ? 0 : k, outermost ? 0 : k, rest, rest);
  const muon_stack t11 = muon_block(at.t, 0, 0, k, k);
  const muon_stack a12 = v->fill == MUON_FILL_SYMMETRIC
                             ? muon_block(at.s, 0, k, k, rest)
                             : muon_transposed(muon_block(at.s, k, 0, rest, k));
  const muon_stack pt = muon_transposed(p);
  const muon_sum a22 = muon_times(1, muon_block(at.s, k, k, rest, rest));
  const float large = t_bound(frame, v);
  const float small = s_bound(frame, v);
  const bool fixed = v->fixed_point && rest >= LEAST_FIXED_SIDE;

  MUON_TRY(factor(frame, v,
                  (node){muon_block(at.s, 0, 0, k, k), at.scratch,
                         outermost ? t11 : band_of(at.t, 0, k), band_of(at.copy, 0, k)}));
  MUON_TRY(muon_multiply(frame,
                         (muon_product){p, 1, t11, a12, .a_fill = MUON_FILL_LOWER, .a_bound = large,
                                        .b_bound = small, .fixed_point = fixed}));
  const muon_product both[2] = {
      {schur, -1, pt, p, a22, v->fill, .a_bound = small, .b_bound = small, .fixed_point = fixed},
      {pt11, 1, pt, t11, .b_fill = MUON_FILL_LOWER, .a_bound = small, .b_bound = large,
       .fixed_point = fixed}};
  MUON_TRY(muon_multiply_both(frame, both));
  MUON_TRY(
      factor(frame, v, (node){schur, schur, band_of(at.t, k, rest), band_of(at.copy, k, rest)}));

  muon_product t21 = {muon_block(at.t, k, 0, rest, k), -1, muon_block(at.t, k, k, rest, rest),
                      pt11};
  t21.a_fill = MUON_FILL_LOWER;
  t21.fixed_point = fixed;
  t21.a_bound = t21.b_bound = large;
  if (!v->copy.data) return muon_multiply(frame, t21);
  const muon_twin copy = {muon_block(at.copy, k, 0, rest, k), -v->copy_scale, {.owed_power = -1}};
  if (outermost)
    t21.d = copy.d, t21.alpha = copy.alpha, t21.sum = copy.sum;
  else
    t21.twin = copy;
  return muon_multiply(frame, t21);
}

muon_status muon_inverse_cholesky(const muon_frame *frame, muon_inversion v) {
  return factor(frame, &v, (node){v.s, v.scratch, v.t, v.copy});
}

/* Whether a pole can bear fixed point, whose noise of 1e-4 reaches the update `gain` times as
 * large. That is weight / shift for noise in T, and weight / shift^1.5 for noise in G. The norm of
 * all the noise then stays under about a third of the tolerance. */
static bool bears_fixed_point(const muon_frame *frame, float gain) {
  return frame->fixed_point && fabsf(gain) <= 2500 * frame->recipe->tolerance;
}

muon_status muon_sum_inverses(const muon_frame *frame, const muon_inverses *v) {
  const muon_algebra *algebra = muon_frame_algebra(frame);
  if (algebra->sum_inverses && frame->n <= algebra->summed_side(frame->work.device))
    return algebra->sum_inverses(&frame->work, v);
  const muon_stack t = frame->rational.inverse_factor;
  muon_sum sum = {.terms = {{v->slope, v->g}}, .identity = v->constant};
  /* The largest term comes last, so that it is rounded once. */
  for (int i = v->count - 1; i >= 0; i--) {
    const float bound = muon_frame_bound(frame, 2 / sqrtf(v->shifts[i]));
    const float gain = v->weights[i] / v->shifts[i];
    const bool fixed = bears_fixed_point(frame, gain / sqrtf(v->shifts[i]));
    MUON_TRY(muon_inverse_cholesky(
        frame, (muon_inversion){v->g, MUON_FILL_SYMMETRIC, v->shifts[i], frame->rational.schur, t,
                                .zeroed = i < v->count - 1, .fixed_point = fixed}));
    MUON_TRY(muon_multiply(
        frame, (muon_product){v->q, v->weights[i], muon_transposed(t), t, sum,
                              i ? MUON_FILL_LOWER : MUON_FILL_SYMMETRIC, .a_fill = MUON_FILL_UPPER,
                              .b_fill = MUON_FILL_LOWER, .a_bound = bound, .b_bound = bound,
                              .fixed_point = bears_fixed_point(frame, gain)}));
    sum = muon_times(1, v->q);
  }
  return MUON_OK;
}
