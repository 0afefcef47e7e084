/* The polar factor as one rational function of G = X X^T, in partial fractions:
 *
 *   Q = c0 I + c1 G + c2 G^2 + sum of weight (G + root^2 I)^-1        update = Q X
 *
 * An inverse costs n^3, like one symmetric product, and nothing is iterated, so no error grows and
 * X enters only two products. G and the inverses need fp32: Q's gain is about 1000 on the smallest
 * singular values, and has to be right to a few hundredths on the largest. */
#include "method/fractions.h"
#include "method/frame.h"

static const muon_fraction fractions[] = {
#include "method/fractions.inc"
};

const muon_fraction *muon_fraction_find(float tolerance) {
  return fractions[0].tolerance <= tolerance ? &fractions[0] : &fractions[1];
}

bool muon_recipe_polishes(const muon_recipe *recipe) {
  return recipe->method == MUON_METHOD_GRAM_RATIONAL &&
         recipe->tolerance < muon_fraction_find(0)->tolerance;
}

double muon_fraction_gain(const muon_fraction *f, double s) {
  const double r = s * s;
  double gain = f->polynomial[0] + r * (f->polynomial[1] + r * f->polynomial[2]);
  for (int32_t i = 0; i < f->pole_count; i++) {
    gain += f->poles[i].weight / (r + (double)f->poles[i].root * f->poles[i].root);
  }
  return gain;
}

/* Keeps G's small elements clear of fp16's subnormals. */
#define G_SCALE 4096.0F

static muon_status evaluate(const muon_frame *frame, const muon_fraction *f, muon_stack g,
                            muon_stack q) {
  const muon_stack a = frame->squares[2];
  const muon_stack t = frame->squares[3];
  muon_sum sum = {.terms = {{f->polynomial[1], g}}, .identity = f->polynomial[0]};
  if (f->polynomial[2] != 0) {
    const muon_stack scaled = muon_retyped(a, frame->x.type);
    MUON_TRY(muon_combine(frame, scaled, (muon_sum){.terms = {{G_SCALE, g}}}));
    MUON_TRY(muon_multiply(frame, (muon_product){.d = q,
                                                 .alpha = f->polynomial[2] / (G_SCALE * G_SCALE),
                                                 .a = scaled,
                                                 .b = scaled,
                                                 .sum = sum,
                                                 .d_fill = MUON_FILL_LOWER}));
    sum = (muon_sum){.terms = {{1, q}}};
  }
  MUON_TRY(muon_clear_triangle(frame, t));
  /* The largest term comes last, so that it is rounded once. */
  for (int32_t i = f->pole_count - 1; i >= 0; i--) {
    const muon_pole pole = f->poles[i];
    MUON_TRY(muon_inverse_cholesky(frame, g, pole.root * pole.root, a, t));
    MUON_TRY(
        muon_multiply(frame, (muon_product){.d = q,
                                            .alpha = pole.weight,
                                            .a = muon_transposed(t),
                                            .b = t,
                                            .sum = sum,
                                            .d_fill = i ? MUON_FILL_LOWER : MUON_FILL_SYMMETRIC,
                                            .a_fill = MUON_FILL_UPPER,
                                            .b_fill = MUON_FILL_LOWER,
                                            .a_bound = 2 / pole.root,
                                            .b_bound = 2 / pole.root}));
    sum = (muon_sum){.terms = {{1, q}}};
  }
  return MUON_OK;
}

muon_status muon_rational_run(const muon_frame *frame, bool *rejected) {
  const muon_stack g = frame->squares[0];
  const muon_stack q = frame->squares[1];
  MUON_TRY(muon_gram(frame, g, frame->x));
  MUON_TRY(evaluate(frame, muon_fraction_find(frame->recipe->tolerance), g, q));
  if (muon_recipe_polishes(frame->recipe)) {
    MUON_TRY(
        muon_multiply(frame, (muon_product){.d = frame->y, .alpha = 1, .a = q, .b = frame->x}));
    return muon_ns_polish(frame, frame->y, frame->z);
  }
  if (frame->x.type == MUON_F32) return muon_deliver(frame, q, 0, frame->x, frame->y);
  return muon_corrected_deliver(frame, g, q, rejected);
}
