/* The table of methods, and the way from a caller's options to a recipe: they are checked, a method
 * is chosen, and that method completes the recipe. A new method is a value of muon_method, a file
 * that defines its muon_method_entry, and a row here. */
#include "method/rational.h"

#include <math.h>
#include <string.h>

const muon_method_entry *const muon_methods[] = {[MUON_METHOD_AUTO] = &(muon_method_entry){"auto"},
                                                 [MUON_METHOD_GRAM_NS] = &muon_gram_ns,
                                                 [MUON_METHOD_GRAM_RATIONAL] = &muon_gram_rational,
                                                 [MUON_METHOD_STREAMING_POWER] =
                                                     &muon_streaming_power,
                                                 [MUON_METHOD_NEWTON_SCHULZ] = &muon_newton_schulz};
#define METHODS (sizeof muon_methods / sizeof muon_methods[0])

const char *muon_method_name(muon_method method) {
  return (size_t)method < METHODS ? muon_methods[method]->name : NULL;
}

muon_status muon_method_parse(const char *name, muon_method *method) {
  MUON_REQUIRE(name && method, "the method's name or its output is NULL");
  for (size_t i = 0; i < METHODS; i++) {
    if (strcmp(name, muon_methods[i]->name) != 0) continue;
    *method = (muon_method)i;
    return MUON_OK;
  }
  _Static_assert(METHODS == 5, "the message lists them all");
  return MUON_FAIL(MUON_ERROR_ARGUMENT, "the method is '%.100s'; it must be %s, %s, %s, %s or %s",
                   name, muon_methods[0]->name, muon_methods[1]->name, muon_methods[2]->name,
                   muon_methods[3]->name, muon_methods[4]->name);
}

static muon_status check_options(const muon_method_options *o) {
  MUON_REQUIRE(muon_method_name(o->method), "the method is %d, which does not exist",
               (int)o->method);
  MUON_REQUIRE(o->steps >= 0 && o->steps <= MUON_MAX_STEPS,
               "the number of Newton-Schulz steps is %d; it must be in [0, %d]", o->steps,
               MUON_MAX_STEPS);
  MUON_REQUIRE(o->coefficient_count >= 0 && o->coefficient_count <= MUON_MAX_STEPS,
               "there are %d triples of coefficients; the limit is %d", o->coefficient_count,
               MUON_MAX_STEPS);
  MUON_REQUIRE(o->coefficients || o->coefficient_count == 0, "the coefficients are NULL");
  for (int32_t i = 0; i < 3 * o->coefficient_count; i++) {
    MUON_REQUIRE(isfinite(o->coefficients[i]), "a coefficient of Newton-Schulz step %d is %g",
                 i / 3 + 1, o->coefficients[i]);
  }
  MUON_REQUIRE(o->tolerance == 0 || (o->tolerance >= MUON_LEAST_TOLERANCE && o->tolerance < 1),
               "the tolerance is %g; it must be in [%g, 1)", o->tolerance, MUON_LEAST_TOLERANCE);
  MUON_REQUIRE(o->floor == 0 || (o->floor >= MUON_LEAST_FLOOR && o->floor < 1),
               "the floor is %g; it must be in [%g, 1)", o->floor, MUON_LEAST_FLOOR);
  const float argument = o->spectral_argument;
  switch (o->spectral) {
  case MUON_SPECTRAL_SIGN:
    MUON_REQUIRE(argument == 0, "the spectral function sign takes no argument, but got %g",
                 argument);
    return MUON_OK;
  case MUON_SPECTRAL_CLIP:
    MUON_REQUIRE(argument > 0 && argument <= 1,
                 "the spectral argument of clip is %g; it must be in (0, 1]", argument);
    return MUON_OK;
  case MUON_SPECTRAL_POWER:
    MUON_REQUIRE(argument >= -1 && argument <= 1,
                 "the spectral argument of power is %g; it must be in [-1, 1]", argument);
    return MUON_OK;
  }
  return MUON_FAIL(MUON_ERROR_ARGUMENT, "the spectral function is %d, which does not exist",
                   (int)o->spectral);
}

/* An option that belongs to one method selects it. */
static muon_status choose_method(const muon_method_options *o, muon_method *method) {
  const bool iterated = o->coefficient_count || (o->steps && o->steps != MUON_DEFAULT_STEPS);
  const bool spectral = o->spectral != MUON_SPECTRAL_SIGN;
  *method = o->method != MUON_METHOD_AUTO ? o->method
            : iterated                    ? MUON_METHOD_GRAM_NS
            : spectral                    ? MUON_METHOD_STREAMING_POWER
                                          : MUON_METHOD_GRAM_RATIONAL;
  const muon_method_entry *m = muon_methods[*method];
  MUON_REQUIRE(!iterated || m->takes_steps, "%s takes no Newton-Schulz steps or coefficients",
               m->name);
  MUON_REQUIRE((o->tolerance == 0 && o->floor == 0) || m->takes_tolerance,
               "%s%s takes no %s; only gram_rational does", m->name,
               o->method != MUON_METHOD_AUTO ? ""
               : iterated                    ? ", which the steps or coefficients select,"
                                             : ", which the spectral function selects,",
               o->tolerance != 0 ? "tolerance" : "floor");
  MUON_REQUIRE(!spectral || m->takes_spectral,
               "%s takes no spectral function; only streaming_power does", m->name);
  return MUON_OK;
}

muon_status muon_recipe_resolve(const muon_method_options *options, muon_device_kind device,
                                int64_t rows, int64_t cols, muon_recipe *recipe) {
  memset(recipe, 0, sizeof *recipe);
  MUON_REQUIRE(
      muon_min(rows, cols) > 0 && muon_min(rows, cols) <= MUON_MAX_SHORT_SIDE &&
          muon_max(rows, cols) <= MUON_MAX_LONG_SIDE,
      "a matrix is %ld x %ld; its short side must be in [1, %d] and its long side at most %d", rows,
      cols, MUON_MAX_SHORT_SIDE, MUON_MAX_LONG_SIDE);
  MUON_TRY(check_options(options));
  MUON_TRY(choose_method(options, &recipe->method));
  recipe->rows = rows;
  recipe->cols = cols;
  recipe->device = device;
  recipe->spectral = options->spectral;
  recipe->spectral_argument = options->spectral_argument;
  const bool in_band = options->spectral == MUON_SPECTRAL_SIGN && options->coefficient_count == 0 &&
                       (options->steps == 0 || options->steps >= MUON_DEFAULT_STEPS);
  recipe->least_frobenius_norm = in_band ? MUON_LEAST_BAND_NORM : 0;
  return muon_methods[recipe->method]->resolve(options, recipe);
}

/* What the factorization costs a GPU beyond its FLOPs: a chain of small launches, however few
 * matrices there are, and products that take three passes on small tiles. Newton-Schulz in turn
 * waits for one more sum over the long side. The constants are fitted to tests/gpu/predict, for an
 * H100. */
#define CHAIN_SECONDS_PER_ROW 0.34e-6
#define FREE_ROWS 64 /* that take no longer than the launches which the factorization saves */
#define EXTRA_FLOPS_PER_CUBE 4
#define SUM_SECONDS_PER_TERM 3e-9
#define FLOPS_PER_SECOND 500e12

/* Of the same steps as a recipe of gram_rational has for its fallback. */
static double iterated_flops(muon_recipe recipe, muon_method method) {
  recipe.method = method;
  for (int32_t i = 0; i + 1 < recipe.steps && method == MUON_METHOD_NEWTON_SCHULZ; i++)
    recipe.restart_after[i] = true;
  return muon_recipe_flops(&recipe).total;
}

muon_method muon_method_for_few(const muon_method_options *options, const muon_recipe *resolved,
                                int64_t count) {
  if (options->method != MUON_METHOD_AUTO || options->tolerance != 0 || options->floor != 0 ||
      !muon_halley_form(resolved))
    return MUON_METHOD_AUTO;
  const double n = (double)muon_min(resolved->rows, resolved->cols);
  const double m = (double)muon_max(resolved->rows, resolved->cols);
  const double plain = iterated_flops(*resolved, MUON_METHOD_NEWTON_SCHULZ);
  const double gram = iterated_flops(*resolved, MUON_METHOD_GRAM_NS);
  const double saved =
      fmin(plain, gram) - EXTRA_FLOPS_PER_CUBE * n * n * n - muon_recipe_flops(resolved).total;
  if ((double)count * saved / FLOPS_PER_SECOND + SUM_SECONDS_PER_TERM * m >=
      CHAIN_SECONDS_PER_ROW * (n - FREE_ROWS))
    return MUON_METHOD_AUTO;
  return plain < gram ? MUON_METHOD_NEWTON_SCHULZ : MUON_METHOD_GRAM_NS;
}

muon_status muon_recipe_resolve_for(const muon_method_options *options, muon_device_kind device,
                                    int64_t rows, int64_t cols, int64_t count,
                                    muon_recipe *recipe) {
  MUON_TRY(muon_recipe_resolve(options, device, rows, cols, recipe));
  muon_method_options few = *options;
  few.method = muon_method_for_few(options, recipe, count);
  return few.method == MUON_METHOD_AUTO ? MUON_OK
                                        : muon_recipe_resolve(&few, device, rows, cols, recipe);
}

bool muon_recipe_can_apply(const muon_recipe *recipe) {
  return muon_halley_form(recipe) && recipe->rows % 8 == 0 && recipe->cols % 8 == 0;
}

muon_flops muon_recipe_flops(const muon_recipe *recipe) {
  const double n = (double)muon_min(recipe->rows, recipe->cols);
  return muon_methods[recipe->method]->cost(recipe, 3 * n * (double)(recipe->rows * recipe->cols),
                                            n * n * n);
}

int32_t muon_method_field_dims(muon_method method, muon_field field) {
  return (unsigned)field < MUON_METHOD_FIELDS ? muon_methods[method]->field_dims[field] : 0;
}

int64_t muon_recipe_state_floats(const muon_recipe *recipe) {
  const int64_t n = muon_min(recipe->rows, recipe->cols);
  int64_t floats = 0;
  for (muon_field field = 0; field < MUON_METHOD_FIELDS; field++)
    floats += (const int64_t[]){0, n, n * n}[muon_method_field_dims(recipe->method, field)];
  return floats;
}
