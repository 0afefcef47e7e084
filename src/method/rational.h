/* gram_rational: update = Q X, where Q is one rational function of G = X X^T. Nothing is iterated,
 * so no error grows, and X enters only two products.
 *
 * G and its inverses need fp32. Q's gain is about 1000 on the smallest singular values, and has to
 * be right to a few hundredths on the largest. */
#ifndef MUON_RATIONAL_H
#define MUON_RATIONAL_H

#include "method/frame.h"

/* Tolerances are distances from 1 of the singular values from this one up, for X of norm 1. */
#define MUON_RATIONAL_LOW 1.25e-3

#define MUON_POLES 3

/* gain(s) = constant + slope s^2 + the sum of weight / (s^2 + shift). An inverse costs n^3 FLOPs,
 * like one symmetric product, and gains far more. */
typedef struct muon_fraction {
  float tolerance;
  float constant;
  float slope;
  float weights[MUON_POLES];
  float shifts[MUON_POLES];
} muon_fraction;

/* gain(s) = h p(s^2 h^2), where h = u + v shift / (s^2 + shift) is a weighted Halley step. This
 * form suits tensor cores, where an inverse costs as much as six fp16 products. */
typedef struct muon_halley {
  float tolerance;
  float u;
  float v;
  float shift;
  float p[4];
} muon_halley;

extern const muon_fraction muon_fraction_constants;
extern const muon_halley muon_halley_constants;

/* A classical Newton-Schulz step takes a distance d from 1 to 2.5 d^3. More poles would be cheaper,
 * but they only fit the rounded G more closely, while this step corrects G's errors too. */
#define MUON_POLISHED_TOLERANCE 0.001F

/* A recipe's tolerance is that of its form. */
static inline bool muon_is_halley(const muon_recipe *recipe) {
  return recipe->tolerance == muon_halley_constants.tolerance;
}

static inline bool muon_is_polished(const muon_recipe *recipe) {
  return recipe->tolerance == MUON_POLISHED_TOLERANCE;
}

double muon_fraction_gain(double s);

/* Sets `rejected`, and delivers nothing, if bf16 has too few bits for this X. */
muon_status muon_rational_run(const muon_frame *frame, bool *rejected);

/* These two finish from G in the first square, and from the fraction's Q in the second. */
muon_status muon_halley_finish(const muon_frame *frame);
muon_status muon_bf16_finish(const muon_frame *frame, bool *rejected);

/* ---- sketch.c ----
 *
 * Q in 16 bits is off by some E, and E X is as large as the update itself along the few directions
 * that hold most of X. With P an orthonormal sketch of those directions,
 *
 *   update = [E P | Q - E] [P^T X ; X]
 *
 * is one product with MUON_RANK more terms, and its error is only E (I - P P^T) X. */

/* P, in the last thin stack, and [E P | Q - E], in the third square. Both have X's type. */
muon_stack muon_sketch_basis(const muon_frame *frame);
muon_stack muon_sketch_left(const muon_frame *frame);

/* Finds P from G. It overwrites the other thin stacks and the fourth square. */
muon_status muon_sketch(const muon_frame *frame);
/* `diagonal` I is a part of Q that was kept out of the rounding. */
muon_status muon_sketch_deliver(const muon_frame *frame, float diagonal);

#endif
