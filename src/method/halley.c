/* gram_rational on tensor cores: one weighted Halley step, as in QDWH (Nakatsukasa, Bai and Gygi),
 * and a polynomial finish in fp16. forms.h has the formulas.
 *
 * Errors in Z are harmless, since H X has no singular value above about 1. Those of H and of the
 * product Z H are corrected on a sample S of X's rows. That needs Q G S without those errors, and
 * H G = u G + v shift (I - W) gives it from terms that are all small.
 *
 * G stays as X's cast left it, 1 / owed^2 times the true one. H is stored times owed, so that Q is.
 */
#include "method/rational.h"

#include <math.h>

/* Of the sample's Gram matrix, whose diagonal is about 1. A direction with a singular value s has
 * an eigenvalue of about MUON_RANK s^2 there, so those under 0.02 are left alone. */
#define CORE_SHIFT 0.01F
/* Keeps the low parts of the sampled columns clear of fp16's subnormals. */
#define COLUMN_SCALE 256.0F

/* Where H is itself Q, the correction goes to its left. */
static int64_t room_before_h(const muon_frame *frame) {
  return frame->recipe->form == MUON_FORM_FITTED ? MUON_RANK : 0;
}

/* The buffers decide how many matrices share a factorization's chain of launches, so they are kept
 * tight, and each holds several things in turn:
 *
 *   gram             G, and after the sample MUON_Z
 *   inverse_factor   T, then H and A, with the sample's images in MUON_RANK more rows below H
 *   q                T in halves, then M, then [C | Q | Z H G S], with as many more rows. In a
 *                    form without steps, T and then Q G S.
 *   schur            the factorization's scratch, then the small matrices of the correction */
void muon_halley_place(muon_frame *frame, muon_pool *scratch) {
  const int64_t n = frame->n;
  const int64_t half = muon_first_half(frame, n);
  muon_rational_buffers *b = &frame->rational;
  b->gram = muon_take(scratch, MUON_F32, n, n);
  b->inverse_factor = muon_take(scratch, MUON_F32, n + MUON_RANK, room_before_h(frame) + n);
  b->q = muon_take(scratch, MUON_F16, n + MUON_RANK, n + 2 * MUON_RANK);
  b->inverse_factor.rows = b->inverse_factor.cols = b->q.rows = n;
  b->schur = muon_take(scratch, MUON_F32, half, half);
  b->basis = muon_take(scratch, MUON_F16, n, 2 * MUON_RANK);
  b->images = muon_take(scratch, MUON_F32, n, 2 * MUON_RANK);
}

static muon_stack stack_of(const muon_frame *frame, muon_operand operand) {
  const muon_rational_buffers *b = &frame->rational;
  const muon_stack stacks[MUON_OPERANDS] = {
      [MUON_G] = b->gram,
      [MUON_H] = muon_columns(muon_half_of(b->inverse_factor, 0), room_before_h(frame), frame->n),
      [MUON_A] = muon_half_of(b->inverse_factor, 1),
      [MUON_M] = muon_columns(b->q, 0, frame->n),
      [MUON_Z] = muon_half_of(b->gram, 0)};
  return stacks[operand];
}

static muon_term term_of(const muon_frame *frame, float scale, muon_operand operand) {
  return (muon_term){scale, stack_of(frame, operand),
                     operand == MUON_G   ? 2
                     : operand == MUON_H ? -1
                                         : 0};
}

/* H and A, from W = T^T T. Without steps, Q takes the place of H. */
static muon_status invert(const muon_frame *frame, const muon_halley *k) {
  const muon_stack t = stack_of(frame, MUON_M);
  const muon_rational_buffers *b = &frame->rational;
  MUON_TRY(muon_inverse_cholesky(frame, (muon_inversion){b->gram, MUON_FILL_LOWER, k->shift,
                                                         b->schur, b->inverse_factor, .copy = t,
                                                         .copy_scale = sqrtf(k->shift)}));
  const muon_term slope = term_of(frame, k->slope, MUON_G);
  const muon_sum rest = {{k->step_count ? (muon_term){0} : slope}, k->u, .owed_power = 1};
  return muon_multiply(frame,
                       (muon_product){stack_of(frame, MUON_H), k->v, muon_transposed(t), t, rest,
                                      MUON_FILL_SYMMETRIC, .a_fill = MUON_FILL_UPPER,
                                      .b_fill = MUON_FILL_LOWER, .rounds_twice = true,
                                      .twin = {stack_of(frame, MUON_A), 1, {{slope}, k->offset}}});
}

/* Leaves Z in `z`. */
static muon_status take_steps(const muon_frame *frame, const muon_halley *form, muon_stack *z) {
  /* The terms of M = G H^2 cancel. In the other forms they are small beside the products. */
  const bool rounds_twice = frame->recipe->form == MUON_FORM_HALLEY_SQUARES || form->shift == 0;
  for (const muon_halley_step *step = form->steps; step < form->steps + form->step_count; step++) {
    muon_sum sum = {.identity = step->identity};
    for (int i = 0; i < 2; i++)
      sum.terms[i] = term_of(frame, step->terms[i].scale, step->terms[i].operand);
    *z = stack_of(frame, step->to);
    MUON_TRY(
        muon_multiply(frame, (muon_product){*z, step->alpha, stack_of(frame, step->left),
                                            stack_of(frame, step->right), sum, MUON_FILL_SYMMETRIC,
                                            .rounds_twice = rounds_twice}));
  }
  return MUON_OK;
}

/* The sample's Gram matrix (0) and its inverse factor (1). */
static muon_stack core(const muon_frame *frame, int which) {
  return muon_block(frame->rational.schur, which * MUON_RANK, 0, MUON_RANK, MUON_RANK);
}

/* The basis becomes [G S, high | G S, low], and `images` owed (H G S)^T. */
static muon_status draw_sample(const muon_frame *frame, const muon_halley *k, muon_stack images) {
  const muon_sum hg = {{term_of(frame, k->u, MUON_G), term_of(frame, -k->shift, MUON_H)},
                       k->shift * (k->u + k->v),
                       -1};
  const muon_sampling sampling = {.x = frame->x,
                                  .g = frame->rational.gram,
                                  .f = hg,
                                  .scale = COLUMN_SCALE,
                                  .rows =
                                      muon_block(frame->x, -MUON_RANK, 0, MUON_RANK, frame->x.cols),
                                  .columns = frame->rational.basis,
                                  .images = images,
                                  .core = core(frame, 0)};
  const muon_algebra *algebra = muon_frame_algebra(frame);
  MUON_TRY(algebra->sample(&frame->work, &sampling));
  /* The sample shows G's errors as X itself would, and is quicker to read. */
  return algebra->audit(&frame->work, &sampling.rows, &sampling.core, MUON_GRAM_SCALE);
}

/* Q = H Z. With the images below H, the same symmetric product gives Z H G S beside Q, and Z is not
 * read again for it. The columns past Z's reach only the last corner, which nothing uses. */
static muon_status form_q(const muon_frame *frame, muon_stack z) {
  const int64_t n = frame->n;
  const int64_t side = n + MUON_RANK;
  return muon_symmetric(frame, muon_block(frame->rational.q, 0, MUON_RANK, side, side), 1,
                        muon_block(stack_of(frame, MUON_H), 0, 0, side, n),
                        muon_columns(z, 0, side), (muon_sum){0});
}

/* C = E G S (S^T G S)^-1, where E G S = exact - Q (G S), and the inverse is T^T T.
 *
 * An update that goes straight into the weights must be judged here, before it exists. Q G S T^T is
 * the update on an orthonormal basis of the sampled rows, so the band bounds its norm both ways,
 * and any element of Q that is not finite shows in it. A matrix that fails then only decays. */
static muon_status form_correction(const muon_frame *frame, muon_stack extended_q,
                                   muon_stack exact) {
  const muon_algebra *algebra = muon_frame_algebra(frame);
  const muon_leaf leaf = {core(frame, 0), MUON_FILL_SYMMETRIC, CORE_SHIFT, core(frame, 1)};
  const float most = COLUMN_SCALE * frame->recipe->most_spectral_norm * sqrtf(MUON_RANK);
  const muon_correction correction = {.exact = exact,
                                      .rounded = frame->rational.images,
                                      .t = leaf.t,
                                      .scale = 1 / COLUMN_SCALE,
                                      .factor = extended_q,
                                      .most_norm = frame->applies ? most : 0,
                                      .least_norm =
                                          COLUMN_SCALE * frame->recipe->least_frobenius_norm};
  muon_work unscaled = frame->work;
  unscaled.owed = NULL;
  MUON_TRY(algebra->inverse_cholesky(&unscaled, &leaf));
  MUON_TRY(muon_plain(frame, correction.rounded, muon_columns(extended_q, MUON_RANK, frame->n),
                      frame->rational.basis));
  return algebra->correct(&frame->work, &correction);
}

/* [C | Z H], where Z (H G S) is exact. */
static muon_status correct_after_steps(const muon_frame *frame, const muon_halley *form,
                                       muon_stack *extended_q) {
  const int64_t n = frame->n;
  *extended_q = muon_columns(frame->rational.q, 0, MUON_RANK + n);
  MUON_TRY(draw_sample(frame, form, muon_block(stack_of(frame, MUON_H), n, 0, MUON_RANK, n)));
  muon_stack z = {0};
  MUON_TRY(take_steps(frame, form, &z));
  MUON_TRY(form_q(frame, z));
  return form_correction(frame, *extended_q, muon_columns(*extended_q, MUON_RANK + n, MUON_RANK));
}

/* [C | H + slope G], where H G S + A (G S) is exact but for terms as small as the shift. */
static muon_status correct_without_steps(const muon_frame *frame, const muon_halley *form,
                                         muon_stack *extended_q) {
  const muon_stack exact = muon_columns(frame->rational.q, 0, MUON_RANK);
  const muon_stack columns = muon_columns(frame->rational.basis, 0, MUON_RANK);
  *extended_q = muon_columns(stack_of(frame, MUON_H), -MUON_RANK, MUON_RANK + frame->n);
  MUON_TRY(draw_sample(frame, form, muon_transposed(exact)));
  MUON_TRY(muon_multiply(
      frame, (muon_product){
                 exact, 1, stack_of(frame, MUON_A), columns, {{{1, exact, -1}}, .owed_power = 1}}));
  return form_correction(frame, *extended_q, exact);
}

/* It ends two passes with a gain of about 10, so its rounding needs no correction. */
static muon_status run_polynomial(const muon_frame *frame, const muon_halley *form) {
  muon_product a = muon_gram_product(frame, stack_of(frame, MUON_A), frame->x, MUON_FILL_SYMMETRIC);
  a.alpha *= form->slope;
  a.sum.identity = form->offset;
  a.rounds_twice = true;
  muon_stack q = {0};
  MUON_TRY(muon_multiply(frame, a));
  MUON_TRY(take_steps(frame, form, &q));
  return muon_deliver(frame, q, 0, frame->x, 0);
}

muon_status muon_halley_run(const muon_frame *frame, const muon_halley *form,
                            const muon_stack *next) {
  if (form->shift == 0) return run_polynomial(frame, form);
  MUON_TRY(muon_multiply(
      frame, muon_gram_product(frame, frame->rational.gram, frame->x, MUON_FILL_LOWER)));
  MUON_TRY(invert(frame, form));
  muon_stack q;
  MUON_TRY(form->step_count > 0 ? correct_after_steps(frame, form, &q)
                                : correct_without_steps(frame, form, &q));
  return next ? muon_plain(frame, *next, q, muon_extended_x(frame))
              : muon_deliver(frame, q, 0, muon_extended_x(frame), 0);
}
