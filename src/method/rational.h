/* gram_rational: update = Q X, where Q is one rational function of G = X X^T. Nothing is iterated,
 * so no error grows, and X enters only two products. The function comes in two kinds of form:
 * partial fractions (gram_rational.c, with bf16.c) and a Halley step (halley.c). forms.h has their
 * formulas. The default constants are in constants.c, and fit.c computes those for other requests.
 *
 * The gain is what Q multiplies a singular value s by, ideally 1 / s. It is about 1000 on the
 * smallest ones and has to be right to a few hundredths on the largest, so G and its inverses need
 * fp32. */
#ifndef MUON_RATIONAL_H
#define MUON_RATIONAL_H

#include "method/frame.h"

/* Tolerances are distances from 1 of the singular values from a floor up, for X of norm 1. This is
 * the default floor, and that of the forms in constants.c. */
#define MUON_RATIONAL_LOW 1.25e-3
#define MUON_LEAST_FLOOR 2e-5
#define MUON_LEAST_TOLERANCE 0.001F
/* The default under a lower floor. The published schedules of eight and ten steps reach as much. */
#define MUON_LOW_FLOOR_TOLERANCE 0.01F

#define MUON_POLES 3 /* of the default fraction */

/* One of the two squares of halves that a square of floats has room for. */
static inline muon_stack muon_half_of(muon_stack singles, int which) {
  const muon_stack both = muon_retyped(singles, MUON_F16);
  return muon_columns(both, which * both.ld / 2, singles.cols);
}

#define MUON_HALLEY_FORMS 2

extern const muon_fraction muon_fraction_constants;
extern const muon_halley muon_halley_forms[MUON_HALLEY_FORMS]; /* as in muon_rational_form */

/* The recipe's form in that table; NULL for any other form or method. */
static inline const muon_halley *muon_halley_form(const muon_recipe *recipe) {
  const int index = (int)recipe->form - MUON_FORM_HALLEY_SQUARES;
  return index < 0 ? NULL : &muon_halley_forms[index];
}

double muon_gain_of(const muon_fraction *fraction, double s);
/* That of the default fraction. */
double muon_fraction_gain(double s);

/* Gives a recipe that has its shape and device the cheapest MUON_FORM_FITTED for a request, with
 * its type, and a Newton-Schulz fallback that meets the request too. */
muon_status muon_fit_recipe(double floor, float tolerance, muon_recipe *recipe);

void muon_halley_place(muon_frame *frame, muon_pool *scratch);
/* One pass. Q X goes to `next`, or with NULL to the jobs. */
muon_status muon_halley_run(const muon_frame *frame, const muon_halley *form,
                            const muon_stack *next);
/* Finishes from G and the fraction's Q. If bf16 has too few bits for this X, it delivers nothing
 * and flags the matrix as MUON_FLAG_INEXACT. */
muon_status muon_bf16_finish(const muon_frame *frame);

/* Q in 16 bits is off by some E, and E X is as large as the update itself along the few directions
 * that hold most of X. If MUON_RANK rows B, kept just above X, span those directions and E X is
 * about C B, then
 *
 *   update = [C | Q - E] [B ; X]
 *
 * is one product with MUON_RANK more terms. The CPU takes B from a random sketch (bf16.c), and a
 * GPU takes a sample of X's own rows (halley.c), which costs it no pass over X. */
static inline muon_stack muon_extended_x(const muon_frame *frame) {
  return muon_block(frame->x, -MUON_RANK, 0, MUON_RANK + frame->n, frame->x.cols);
}

#endif
