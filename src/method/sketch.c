/* The low-rank correction that lets Q be stored in 16 bits; see rational.h. */
#include "method/rational.h"

/* Above the rounding of P^T P, whose norm is up to about MUON_RANK. Directions far below its root
 * are left to the second round. */
#define SKETCH_SHIFT 5e-4F

/* One round of Cholesky QR. */
static muon_status orthonormalize(const muon_frame *frame, muon_stack to, muon_stack from) {
  const muon_stack s = muon_block(frame->squares[3], 0, 0, MUON_RANK, MUON_RANK);
  const muon_stack t = muon_block(frame->squares[3], MUON_RANK, 0, MUON_RANK, MUON_RANK);
  MUON_TRY(muon_symmetric(frame, s, 1, muon_transposed(from), from,
                          (muon_sum){.identity = SKETCH_SHIFT}));
  MUON_TRY(muon_frame_algebra(frame)->inverse_cholesky(&frame->work, &s, &t));
  return muon_plain(frame, to, from, muon_transposed(t));
}

muon_stack muon_sketch_basis(const muon_frame *frame) {
  return muon_columns(muon_retyped(frame->thins[MUON_THINS - 1], frame->x.type), 0, MUON_RANK);
}

muon_stack muon_sketch_left(const muon_frame *frame) {
  return muon_columns(muon_retyped(frame->squares[2], frame->x.type), 0, MUON_RANK + frame->n);
}

/* P spans G times random signs. */
muon_status muon_sketch(const muon_frame *frame) {
  const muon_stack first = muon_columns(frame->thins[0], 0, MUON_RANK);
  const muon_stack second = muon_columns(frame->thins[1], 0, MUON_RANK);
  MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &first, &(muon_sum){0}, 1));
  MUON_TRY(muon_plain(frame, second, frame->squares[0], first));
  MUON_TRY(orthonormalize(frame, first, second));
  return orthonormalize(frame, muon_sketch_basis(frame), first);
}

muon_status muon_sketch_deliver(const muon_frame *frame, float diagonal) {
  const muon_stack right = muon_block(frame->x, -MUON_RANK, 0, MUON_RANK + frame->n, frame->x.cols);
  const muon_stack head = muon_block(right, 0, 0, MUON_RANK, right.cols);
  MUON_TRY(muon_plain(frame, head, muon_transposed(muon_sketch_basis(frame)), frame->x));
  return muon_multiply(frame, (muon_product){.d = frame->y,
                                             .alpha = 1 / MUON_X_NORM,
                                             .a = muon_sketch_left(frame),
                                             .b = right,
                                             .sum.terms = {{diagonal / MUON_X_NORM, frame->x}},
                                             .deliver = true});
}
