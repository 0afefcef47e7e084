/* Computes gram_rational's constants for a floor and a tolerance that no form in constants.c meets.
 * Candidates are tried from the cheapest on. forms.h has their formulas. */
#include "method/rational.h"
#include "method/remez.h"

#include <math.h>

/* A looser form would leave the accuracy band. */
#define MOST_TOLERANCE 0.1F
/* Below this tolerance, rounding to 16 bits would be most of the error. */
#define LEAST_HALF_TOLERANCE 0.005F
/* Of a tolerance, this much is left for the rounding of fp32. */
#define SINGLE_ROUNDING 3e-4

/* One pass does if G's rounding matters no more than to the default fraction: it moves a singular
 * value s by a multiple of 1 / s^2, and must stay well below the least shift. */
#define ONE_PASS_NOISE 6e-8 /* tolerance floor^2 */
#define ONE_PASS_SHIFT 2.4e-6
#define ONE_PASS_HIGH 1.001

/* The first of two passes is fitted to this interval at most. A lower floor would give it a shift
 * that G's rounding disturbs. Its function falls steeply at the high end, and the room there keeps
 * it near 0.5 for a matrix of rank one. */
#define FIRST_LOW 3.3e-4
#define FIRST_HIGH 1.08
/* Its peak stays this far under 1, since an error in G that passes the audit can raise it as much.
 */
#define FIRST_ROOM 1.03

/* No interval starts higher. A narrower one would save nothing, and make Remez's equations
 * singular. */
#define HIGHEST_LOW 0.25
/* That is for up to two poles. Remez's algorithm diverges where the error would be under about
 * 5e-5, so each further pole gets an interval that starts at least this many times lower. On such
 * an interval the error is 1e-4 to 3e-4, which meets any tolerance. */
#define LOWER_PER_POLE 3

/* Room for fp16's errors in M, past which the polynomial of a finish falls or rises steeply. */
#define FINISH_HIGH 1.02

/* A polynomial in G falls steeply past its interval, so that has room for an error in the first G
 * of four times what the audit allows. */
#define POLYNOMIAL_HIGH 1.1
#define POLYNOMIAL_DEGREE 9

/* The fallback's steps are fitted as Polar Express's are (arXiv 2505.16932): with room above the
 * interval, and to no lower share of it than this, so that no step takes a value near 0. */
#define STEP_ROOM 1.05
#define STEP_CUSHION 0.024
#define MOST_FALLBACK_STEPS 16

typedef struct request {
  double floor;
  float tolerance;
  bool halves; /* X may be fp16 */
} request;

typedef struct fit {
  request asked;
  muon_dtype type;
  float tolerance; /* that is reached */
  muon_passes passes;
  int32_t steps; /* of the fallback */
  float coefficients[MOST_FALLBACK_STEPS][3];
} fit;

static muon_fraction best_fraction(int32_t poles, double low, double high) {
  const muon_odd_function f = muon_remez(2, poles, low, high);
  muon_fraction fraction = {(float)f.error, (float)f.weights[0], (float)f.weights[1], poles};
  for (int32_t i = 0; i < poles; i++) {
    fraction.weights[i] = (float)f.weights[f.powers + i];
    fraction.shifts[i] = (float)f.shifts[i];
  }
  return fraction;
}

static muon_fraction fewest_poles(double low, double high, double tolerance) {
  for (int32_t poles = 1;; poles++) {
    const double highest = HIGHEST_LOW / pow(LOWER_PER_POLE, fmax(poles - 2, 0));
    const muon_fraction f = best_fraction(poles, fmin(low, highest), high);
    if (f.tolerance <= tolerance || poles == MUON_MOST_POLES) return f;
  }
}

/* It takes the singular values from the floor up into [*low, 1]. */
static muon_fraction first_pass(double floor, double *low) {
  muon_fraction f = best_fraction(1, fmin(fmax(floor, FIRST_LOW), HIGHEST_LOW), FIRST_HIGH);
  const float scale = (float)(1 / (FIRST_ROOM * (1 + f.tolerance)));
  f.constant *= scale;
  f.slope *= scale;
  f.weights[0] *= scale;
  *low = fmin(floor * muon_gain_of(&f, floor), fmin(scale * (1 - f.tolerance), HIGHEST_LOW));
  return f;
}

/* A fraction with one pole. */
static muon_halley without_steps(const muon_fraction *f) {
  return (muon_halley){f->tolerance, f->shifts[0], f->constant, f->weights[0] / f->shifts[0],
                       f->slope};
}

/* A weighted Halley step, then Z = a quadratic or a cubic in M = G H^2. With A = W and
 * G W = shift (I - W), M is a sum of terms that are each of order 1. */
static muon_halley with_finish(double low, int32_t degree) {
  const muon_odd_function step = muon_remez(1, 1, low, 1);
  const double peak = 1 + step.error;
  const muon_odd_function finish = muon_remez(degree + 1, 0, (1 - step.error) / peak, FINISH_HIGH);
  const float shift = (float)step.shifts[0];
  const float u = (float)(step.weights[0] / peak);
  const float v = (float)(step.weights[1] / peak / shift);
  const float cross = 2 * u * v * shift, square = v * v * shift;
  float p[4];
  for (int i = 0; i < 4; i++) p[i] = (float)finish.weights[i];
  muon_halley form = {(float)finish.error, shift, u, v, .step_count = degree};
  form.steps[0] = (muon_halley_step){
      MUON_M, -square, MUON_A, MUON_A, {{u * u, MUON_G}, {square - cross, MUON_A}}, cross};
  if (degree == 3)
    form.steps[1] = (muon_halley_step){MUON_A, p[3], MUON_M, MUON_M, {{p[2], MUON_M}}};
  form.steps[degree - 1] = (muon_halley_step){MUON_Z,           degree == 3 ? 1 : p[2],
                                              MUON_M,           degree == 3 ? MUON_A : MUON_M,
                                              {{p[1], MUON_M}}, p[0]};
  return form;
}

/* Divides p, of that degree, by the cubic x^3 + m[2] x^2 + m[1] x + m[0]. The remainder stays in
 * p[0..2], and the quotient follows it. */
static void divide_by_cubic(double *p, int degree, const double m[3]) {
  for (int i = degree; i >= 3; i--)
    for (int j = 0; j < 3; j++) p[i - 3 + j] -= p[i] * m[j];
}

/* Q = p(A) of degree 9 in four products, as Paterson and Stockmeyer evaluate it: with H = A^2 and a
 * cubic M, p = (p9 M^2 + a quadratic) M + a quadratic. A's eigenvalues lie in [-1, 1]. */
static muon_halley polynomial(double low) {
  const double slope = 2 / (POLYNOMIAL_HIGH * POLYNOMIAL_HIGH);
  const muon_odd_function f = muon_remez(POLYNOMIAL_DEGREE + 1, 0, low, POLYNOMIAL_HIGH);
  double p[POLYNOMIAL_DEGREE + 1] = {0};
  for (int i = POLYNOMIAL_DEGREE; i >= 0; i--) { /* Horner's rule, with G = (A + 1) / slope */
    for (int j = POLYNOMIAL_DEGREE; j > 0; j--) p[j] = (p[j] + p[j - 1]) / slope;
    p[0] = p[0] / slope + f.weights[i];
  }
  /* p9 M^3 has p's four leading coefficients. */
  double m[3];
  m[2] = p[8] / p[9] / 3;
  m[1] = p[7] / p[9] / 3 - m[2] * m[2];
  m[0] = p[6] / p[9] / 3 - m[2] * (2 * m[1] + m[2] * m[2] / 3);
  divide_by_cubic(p, POLYNOMIAL_DEGREE, m);
  divide_by_cubic(p + 3, POLYNOMIAL_DEGREE - 3, m);
  muon_halley form = {(float)f.error, .slope = (float)slope, .offset = -1, .step_count = 4,
                      .steps = {{MUON_H, 1, MUON_A, MUON_A},
                                {MUON_M, 1, MUON_H, MUON_A},
                                {MUON_Z, (float)p[9], MUON_M, MUON_M},
                                {MUON_H, 1, MUON_Z, MUON_M}}};
  const double *const quadratics[] = {m, p + 3, p};
  for (int i = 0; i < 3; i++) {
    muon_halley_step *step = &form.steps[i + 1];
    step->identity = (float)quadratics[i][0];
    for (int j = 0; j < 2; j++) {
      step->terms[j].scale = (float)quadratics[i][j + 1];
      step->terms[j].operand = j ? MUON_H : MUON_A;
    }
  }
  return form;
}

/* ---- The candidates. Each says whether it meets the request. ---- */

/* On tensor cores a pole costs more than four products. */
static bool two_passes_in_halves(fit *f) {
  if (!f->asked.halves || f->asked.tolerance < LEAST_HALF_TOLERANCE) return false;
  double low = 0;
  const muon_fraction first = first_pass(f->asked.floor, &low);
  muon_halley form = polynomial(low);
  for (int32_t degree = 2; degree <= 3 && form.tolerance > f->asked.tolerance; degree++)
    form = with_finish(low, degree);
  f->type = MUON_F16;
  f->tolerance = form.tolerance;
  f->passes = (muon_passes){2, .halleys = {without_steps(&first), form}};
  return f->tolerance <= f->asked.tolerance;
}

static bool one_pass(fit *f) {
  const double low = fmin(f->asked.floor, HIGHEST_LOW);
  const double noise = ONE_PASS_NOISE / (low * low);
  if (noise > f->asked.tolerance) return false;
  const muon_fraction only = fewest_poles(low, ONE_PASS_HIGH, f->asked.tolerance - SINGLE_ROUNDING);
  f->type = MUON_F32;
  f->tolerance = only.tolerance;
  f->passes = (muon_passes){1, {only}};
  return only.tolerance <= f->asked.tolerance && only.shifts[0] >= ONE_PASS_SHIFT;
}

/* It meets every request that the options allow. */
static void two_passes(fit *f) {
  double low = 0;
  const muon_fraction first = first_pass(f->asked.floor, &low);
  const muon_fraction last = fewest_poles(low, 1, f->asked.tolerance - SINGLE_ROUNDING);
  f->type = MUON_F32;
  f->tolerance = last.tolerance;
  f->passes = (muon_passes){2, {first, last}};
}

static void fit_fallback(fit *f) {
  double low = fmin(f->asked.floor, MUON_RATIONAL_LOW), high = 1;
  const double tolerance = fminf(f->asked.tolerance, MUON_LOW_FLOOR_TOLERANCE) - SINGLE_ROUNDING;
  for (; 1 - low > tolerance && f->steps < MOST_FALLBACK_STEPS; f->steps++) {
    const muon_odd_function step =
        muon_remez(3, 0, fmax(low, STEP_CUSHION * high), STEP_ROOM * high);
    for (int i = 0; i < 3; i++) f->coefficients[f->steps][i] = (float)step.weights[i];
    low = fmin(muon_odd_value(&step, low), 1 - step.error);
    high = 1 + step.error;
  }
}

/* A fit takes about a millisecond, and a model's parameters share a few requests. */
static const fit *fit_for(request asked) {
  enum { REMEMBERED = 4 };
  static _Thread_local fit fits[REMEMBERED];
  static _Thread_local unsigned oldest;
  for (const fit *f = fits; f < fits + REMEMBERED; f++) {
    if (f->asked.floor == asked.floor && f->asked.tolerance == asked.tolerance &&
        f->asked.halves == asked.halves)
      return f;
  }
  fit *f = &fits[oldest++ % REMEMBERED];
  *f = (fit){asked};
  if (!two_passes_in_halves(f) && !one_pass(f)) two_passes(f);
  f->passes.fixed_point = asked.tolerance >= LEAST_HALF_TOLERANCE;
  fit_fallback(f);
  return f;
}

muon_status muon_fit_recipe(double floor, float tolerance, muon_recipe *recipe) {
  const fit *f =
      fit_for((request){floor, fminf(tolerance, MOST_TOLERANCE), muon_suits_fp16(recipe)});
  MUON_REQUIRE(f->tolerance <= tolerance,
               "no rational form was found for a floor of %g and a tolerance of %g; raise either",
               floor, tolerance);
  recipe->form = MUON_FORM_FITTED;
  recipe->type = f->type;
  recipe->tolerance = f->tolerance;
  recipe->passes = f->passes;
  const muon_method_options steps = {.coefficient_count = f->steps,
                                     .coefficients = f->coefficients[0]};
  MUON_TRY(muon_ns_set_steps(&steps, f->steps, recipe));
  /* The last step then corrects the rounding of all the others. */
  recipe->restart_after[f->steps - 2] = true;
  return MUON_OK;
}
