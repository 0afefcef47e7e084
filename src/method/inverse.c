/* The inverse Cholesky factor by block recursion, in 2/3 n^3 FLOPs of products:
 *
 *   T11 = factor(A11)     P = T11 A12     T22 = factor(A22 - P^T P)     T21 = -T22 (P^T T11)
 *
 * No product transposes its right operand, which oneDNN would have to copy. */
#include "method/frame.h"

#include <math.h>

/* `large` bounds T's elements, or is 0. */
static muon_status factor(const muon_frame *frame, muon_stack s, float shift, muon_stack a,
                          muon_stack t, float large) {
  const muon_algebra *algebra = muon_frame_algebra(frame);
  if (a.rows <= algebra->leaf) {
    if (s.data != a.data || shift != 0) {
      MUON_TRY(muon_combine(frame, a, (muon_sum){.terms = {{1, s}}, .identity = shift}));
    }
    return algebra->inverse_cholesky(&frame->work, &a, &t);
  }
  const int64_t k = muon_ceil_div(a.rows, 2 * algebra->leaf) * algebra->leaf;
  const int64_t rest = a.rows - k;
  const muon_stack t11 = muon_block(t, 0, 0, k, k);
  const muon_stack t22 = muon_block(t, k, k, rest, rest);
  const muon_stack a22 = muon_block(a, k, k, rest, rest);
  const muon_stack p = muon_block(a, 0, 0, k, rest);
  const muon_stack pt11 = muon_block(a, k, 0, rest, k);
  const float small = large ? 2 : 0;

  MUON_TRY(factor(frame, muon_block(s, 0, 0, k, k), shift, muon_block(a, 0, 0, k, k), t11, large));
  MUON_TRY(muon_multiply(frame, (muon_product){.d = p,
                                               .alpha = 1,
                                               .a = t11,
                                               .b = muon_block(s, 0, k, k, rest),
                                               .a_fill = MUON_FILL_LOWER,
                                               .a_bound = large,
                                               .b_bound = small}));
  MUON_TRY(muon_multiply(
      frame,
      (muon_product){.d = a22,
                     .alpha = -1,
                     .a = muon_transposed(p),
                     .b = p,
                     .sum = {.terms = {{1, muon_block(s, k, k, rest, rest)}}, .identity = shift},
                     .d_fill = MUON_FILL_SYMMETRIC,
                     .a_bound = small,
                     .b_bound = small}));
  MUON_TRY(muon_multiply(frame, (muon_product){.d = pt11,
                                               .alpha = 1,
                                               .a = muon_transposed(p),
                                               .b = t11,
                                               .b_fill = MUON_FILL_LOWER,
                                               .a_bound = small,
                                               .b_bound = large}));
  MUON_TRY(factor(frame, a22, 0, a22, t22, large));
  return muon_multiply(frame, (muon_product){.d = muon_block(t, k, 0, rest, k),
                                             .alpha = -1,
                                             .a = t22,
                                             .b = pt11,
                                             .a_fill = MUON_FILL_LOWER,
                                             .a_bound = large,
                                             .b_bound = large});
}

muon_status muon_inverse_cholesky(const muon_frame *frame, muon_stack s, float shift, muon_stack a,
                                  muon_stack t) {
  return factor(frame, s, shift, a, t, shift > 0 ? muon_frame_bound(frame, 2 / sqrtf(shift)) : 0);
}

muon_status muon_clear_triangle(const muon_frame *frame, muon_stack t) {
  const int64_t leaf = muon_frame_algebra(frame)->leaf;
  if (t.rows <= leaf) return MUON_OK;
  return muon_combine(frame, muon_block(t, 0, leaf, t.rows, t.cols - leaf), (muon_sum){0});
}
