/* The constants of gram_rational's forms, as plain data without padding that a recipe can hold.
 * rational.h explains the method. */
#ifndef MUON_FORMS_H
#define MUON_FORMS_H

#include <stdint.h>

typedef enum muon_rational_form {
  MUON_FORM_FRACTION, /* also in the recipes of other methods */
  MUON_FORM_FITTED,   /* to a floor and a tolerance that no form in constants.c meets */
  MUON_FORM_HALLEY_SQUARES,
  MUON_FORM_HALLEY_CUBIC
} muon_rational_form;

#define MUON_MOST_POLES 6

/* gain(s) = constant + slope s^2 + the sum of weight / (s^2 + shift). An inverse costs n^3 FLOPs,
 * like one symmetric product, and gains far more. The shifts rise. */
typedef struct muon_fraction {
  float tolerance;
  float constant;
  float slope;
  int32_t poles;
  float weights[MUON_MOST_POLES];
  float shifts[MUON_MOST_POLES];
} muon_fraction;

/* The forms for tensor cores, where an inverse costs as much as six fp16 products. They take one:
 *
 *   W = shift (G + shift I)^-1      H = u I + v W      A = W + slope G + offset I      Q = Z H
 *
 * H is a weighted Halley step, which brings the singular values within a factor of 6 of each other.
 * Z finishes the job with a few symmetric products, of which each is one of these steps.
 *
 * Two special cases serve as one of two passes. Without steps, Q = H + slope G. Without a shift
 * there is no inverse: A = slope G + offset I, and Q = Z is a polynomial. */
typedef enum muon_operand { MUON_G, MUON_H, MUON_A, MUON_M, MUON_Z, MUON_OPERANDS } muon_operand;

/* to = alpha left right + the terms + identity I */
typedef struct muon_halley_step {
  muon_operand to;
  float alpha;
  muon_operand left;
  muon_operand right;
  struct {
    float scale;
    muon_operand operand;
  } terms[2];
  float identity;
} muon_halley_step;

typedef struct muon_halley {
  float tolerance;
  float shift;
  float u;
  float v;
  float slope;
  float offset;
  int32_t step_count;
  muon_halley_step steps[4]; /* the last one gives Z, wherever it puts it */
} muon_halley;

/* A pass replaces X by Q X. G in fp32 cannot tell singular values under about 3e-4 apart, so a low
 * floor takes two passes. The first has one pole, and only lifts those by a factor of some
 * hundreds. The second forms G anew, and finishes on a matrix that is well conditioned. */
typedef struct muon_passes {
  int32_t count;
  muon_fraction fractions[2]; /* for an X in fp32 */
  muon_halley halleys[2];     /* for an X in fp16 */
  int32_t fixed_point;        /* the tolerance allows it; see muon_product */
} muon_passes;

#endif
