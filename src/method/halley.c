/* gram_rational on tensor cores: one weighted Halley step, as in QDWH (Nakatsukasa, Bai and Gygi),
 * and a polynomial finish in fp16.
 *
 *   W = shift (G + shift I)^-1      H = u I + v W      R = G H^2      Q = p(R) H
 *
 * Errors in p(R) are harmless, since H X has no singular value above 1. The sketch removes those
 * of H and of the last product, because H P can be had from the fp32 factor of W. */
#include "method/rational.h"

#include <math.h>

/* One of the two halves that an fp32 square has room for. */
static muon_stack half_of(const muon_frame *frame, int square, int which) {
  const muon_stack both = muon_retyped(frame->squares[square], frame->x.type);
  return muon_columns(both, which * both.ld / 2, frame->n);
}

/* w = shift t^T t */
static muon_status form_w(const muon_frame *frame, muon_stack t, muon_stack w, muon_stack scratch) {
  const float root = sqrtf(muon_halley_constants.shift);
  MUON_TRY(muon_combine(frame, scratch, (muon_sum){.terms = {{root, t}}}));
  return muon_multiply(frame, (muon_product){.d = w,
                                             .alpha = 1,
                                             .a = muon_transposed(scratch),
                                             .b = scratch,
                                             .d_fill = MUON_FILL_SYMMETRIC,
                                             .a_fill = MUON_FILL_UPPER,
                                             .b_fill = MUON_FILL_LOWER});
}

/* z = p(R) - p[0] I. G W = shift (I - W) turns R into terms that are each of order 1. */
static muon_status form_z(const muon_frame *frame, muon_stack w, muon_stack z) {
  const muon_halley k = muon_halley_constants;
  const muon_stack r = half_of(frame, 2, 0);
  const muon_stack y = half_of(frame, 2, 1);
  const float cross = 2 * k.u * k.v * k.shift;
  const float square = k.v * k.v * k.shift;
  const muon_sum rest = {.terms = {{k.u * k.u, frame->squares[0]}, {square - cross, w}},
                         .identity = cross};
  MUON_TRY(muon_symmetric(frame, r, -square, w, w, rest));
  MUON_TRY(muon_symmetric(frame, y, k.p[3], r, r, (muon_sum){.terms = {{k.p[2], r}}}));
  return muon_symmetric(frame, z, 1, r, y, (muon_sum){.terms = {{k.p[1], r}}});
}

/* hp = H P, in fp32. */
static muon_status apply_h(const muon_frame *frame, muon_stack t, muon_stack hp,
                           muon_stack scratch) {
  const muon_halley k = muon_halley_constants;
  const float large = 2 / sqrtf(k.shift);
  MUON_TRY(muon_combine(frame, hp, (muon_sum){.terms = {{1, muon_sketch_basis(frame)}}}));
  MUON_TRY(muon_multiply(frame, (muon_product){.d = scratch,
                                               .alpha = 1,
                                               .a = t,
                                               .b = hp,
                                               .a_fill = MUON_FILL_LOWER,
                                               .a_bound = large,
                                               .b_bound = 2}));
  return muon_multiply(frame, (muon_product){.d = hp,
                                             .alpha = k.v * k.shift,
                                             .a = muon_transposed(t),
                                             .b = scratch,
                                             .sum.terms = {{k.u, hp}},
                                             .a_fill = MUON_FILL_UPPER,
                                             .a_bound = large,
                                             .b_bound = large});
}

/* ep = p(R) H P - q P */
static muon_status form_correction(const muon_frame *frame, muon_stack t, muon_stack z,
                                   muon_stack q, muon_stack ep) {
  const muon_stack exact = muon_columns(frame->thins[0], 0, MUON_RANK);
  const muon_stack scratch = muon_columns(frame->thins[1], 0, MUON_RANK);
  const muon_stack hp = muon_retyped(scratch, z.type);
  MUON_TRY(apply_h(frame, t, exact, scratch));
  MUON_TRY(muon_combine(frame, hp, (muon_sum){.terms = {{1, exact}}}));
  MUON_TRY(muon_multiply(
      frame,
      (muon_product){.d = exact,
                     .alpha = 1,
                     .a = z,
                     .b = hp,
                     .sum = {.terms = {{muon_halley_constants.p[0], exact}}, .owed_power = 1}}));
  return muon_multiply(
      frame,
      (muon_product){
          .d = ep, .alpha = -1, .a = q, .b = muon_sketch_basis(frame), .sum.terms = {{1, exact}}});
}

muon_status muon_halley_finish(const muon_frame *frame) {
  const muon_halley k = muon_halley_constants;
  const muon_stack t = frame->squares[3];
  const muon_stack z = half_of(frame, 1, 0);
  const muon_stack w = half_of(frame, 1, 1);
  const muon_stack left = muon_sketch_left(frame);
  const muon_stack q = muon_columns(left, MUON_RANK, frame->n);
  MUON_TRY(muon_sketch(frame));
  MUON_TRY(muon_clear_triangle(frame, t));
  MUON_TRY(muon_inverse_cholesky(frame, frame->squares[0], k.shift, frame->squares[2], t));
  MUON_TRY(form_w(frame, t, w, z));
  MUON_TRY(form_z(frame, w, z));
  const muon_sum rest = {
      .terms = {{k.v * k.p[0], w}, {k.u, z}}, .identity = k.u * k.p[0], .owed_power = 1};
  MUON_TRY(muon_symmetric(frame, q, k.v, z, w, rest));
  MUON_TRY(form_correction(frame, t, z, q, muon_columns(left, 0, MUON_RANK)));
  return muon_sketch_deliver(frame, 0);
}
