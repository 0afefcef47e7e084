/* Options, their errors, restarts and costs. */
#include "harness.h"

#include <math.h>
#include <string.h>

static muon_recipe resolved(muon_method_options options, muon_device_kind device) {
  muon_recipe recipe;
  OK(muon_recipe_resolve(&options, device, 1000, 3500, &recipe));
  return recipe;
}

static uint64_t restarts(muon_method_options options) {
  const muon_recipe recipe = resolved(options, MUON_DEVICE_CUDA);
  uint64_t bits = 0;
  for (int32_t i = 0; i < recipe.steps; i++) bits |= (uint64_t)recipe.restart_after[i] << (i + 1);
  return bits;
}

Test(recipe, restarts_fall_where_they_were_published) {
  cr_expect(restarts((muon_method_options){.method = MUON_METHOD_GRAM_NS}) == 1 << 2);
  cr_expect(restarts((muon_method_options){
                .steps = 5, .coefficient_count = 1, .coefficients = jordan}) == 1 << 3);
  cr_expect(restarts((muon_method_options){.method = MUON_METHOD_NEWTON_SCHULZ}) == 0x1E);
  cr_expect(restarts((muon_method_options){.steps = 2}) == 0);
}

Test(recipe, auto_follows_the_device_and_the_options) {
  cr_expect(resolved((muon_method_options){0}, MUON_DEVICE_CPU).method ==
            MUON_METHOD_GRAM_RATIONAL);
  cr_expect(resolved((muon_method_options){0}, MUON_DEVICE_CUDA).method ==
            MUON_METHOD_GRAM_RATIONAL);
  cr_expect(resolved((muon_method_options){0}, MUON_DEVICE_CHECKING).method ==
            MUON_METHOD_GRAM_RATIONAL);
  const muon_method_options given = {.coefficient_count = 1, .coefficients = jordan};
  cr_expect(resolved(given, MUON_DEVICE_CPU).method == MUON_METHOD_GRAM_NS);
  const muon_method_options clip = {.spectral = MUON_SPECTRAL_CLIP, .spectral_argument = 0.1F};
  cr_expect(resolved(clip, MUON_DEVICE_CPU).method == MUON_METHOD_STREAMING_POWER);
}

static muon_method method_for(muon_method_options options, muon_device_kind device, int64_t count) {
  muon_recipe recipe;
  OK(muon_recipe_resolve_for(&options, device, 768, 2048, count, &recipe));
  return recipe.method;
}

Test(recipe, auto_iterates_where_a_gpu_has_too_few_matrices_to_factor) {
  const muon_method rational = MUON_METHOD_GRAM_RATIONAL;
  cr_expect(method_for((muon_method_options){0}, MUON_DEVICE_CUDA, 1) == MUON_METHOD_GRAM_NS);
  cr_expect(method_for((muon_method_options){0}, MUON_DEVICE_CUDA, 128) == rational);
  cr_expect(method_for((muon_method_options){0}, MUON_DEVICE_CPU, 1) == rational);
  cr_expect(method_for((muon_method_options){.method = rational}, MUON_DEVICE_CUDA, 1) == rational);
  cr_expect(method_for((muon_method_options){.tolerance = 0.1F}, MUON_DEVICE_CUDA, 1) == rational);
  cr_expect(method_for((muon_method_options){.floor = 0.01}, MUON_DEVICE_CUDA, 1) == rational);
}

Test(recipe, costs_follow_the_formulas) {
  const double alpha = 3.5;
  const struct {
    muon_method_options options;
    muon_device_kind device;
    double total;
    double half;
  } costs[] = {{{.method = MUON_METHOD_NEWTON_SCHULZ}, MUON_DEVICE_CPU, 15 * alpha + 5, 0},
               {{.method = MUON_METHOD_GRAM_NS}, MUON_DEVICE_CPU, 6 * alpha + 14, 0},
               {{.method = MUON_METHOD_GRAM_NS}, MUON_DEVICE_CUDA, 6 * alpha + 15, 6 * alpha + 15},
               {{.method = MUON_METHOD_GRAM_RATIONAL}, MUON_DEVICE_CPU, 3 * alpha + 3, 3 * alpha},
               {{.method = MUON_METHOD_GRAM_RATIONAL},
                MUON_DEVICE_CUDA,
                3 * alpha + 4,
                3 * alpha + 10 / 3.0},
               {{.tolerance = 0.075F}, MUON_DEVICE_CUDA, 3 * alpha + 5, 3 * alpha + 13 / 3.0},
               {{.floor = 0.01, .tolerance = 0.01F}, MUON_DEVICE_CPU, 3 * alpha + 3, 3 * alpha},
               {{.tolerance = 0.01F}, MUON_DEVICE_CPU, 6 * alpha + 2, 6 * alpha},
               {{.floor = 3.3e-4}, MUON_DEVICE_CPU, 6 * alpha + 2, 6 * alpha},
               {{.floor = 2.3e-5}, MUON_DEVICE_CPU, 6 * alpha + 4, 6 * alpha},
               {{.tolerance = 0.001F}, MUON_DEVICE_CPU, 6 * alpha + 3, 0},
               {{.floor = 3.3e-4}, MUON_DEVICE_CUDA, 6 * alpha + 5, 6 * alpha + 13 / 3.0},
               {{.floor = 2.3e-5}, MUON_DEVICE_CUDA, 6 * alpha + 6, 6 * alpha + 14 / 3.0}};
  for (int64_t i = 0; i < COUNT_OF(costs); i++) {
    const muon_recipe recipe = resolved(costs[i].options, costs[i].device);
    const muon_flops flops = muon_recipe_flops(&recipe);
    cr_expect(flops.total == 1e9 * costs[i].total && fabs(flops.half - 1e9 * costs[i].half) < 1,
              "row %ld", i);
  }
}

Test(recipe, bad_options_are_refused_by_name) {
  const struct {
    muon_method_options options;
    const char *cause;
  } cases[] = {
      {{.method = (muon_method)9}, "method is 9"},
      {{.steps = 100}, "steps is 100"},
      {{.coefficient_count = -1}, "-1 triples"},
      {{.coefficient_count = 1}, "NULL"},
      {{.coefficient_count = 1, .coefficients = (float[]){1, NAN, 0}}, "step 1 is nan"},
      {{.steps = 5, .coefficient_count = 1, .coefficients = (float[]){3.4445F, 4.775F, 2.0315F}},
       "diverge"},
      {{.steps = 5,
        .coefficient_count = 1,
        .coefficients = (float[]){8.2872F, -23.5959F, 17.3004F}},
       "diverge"},
      {{.tolerance = 1e-4F}, "tolerance is 0.0001"},
      {{.tolerance = NAN}, "tolerance is nan"},
      {{.floor = 1e-5}, "floor is 1e-05"},
      {{.floor = 1}, "floor is 1;"},
      {{.floor = NAN}, "floor is nan"},
      {{.steps = 8, .floor = 3.3e-4},
       "gram_ns, which the steps or coefficients select, takes no floor"},
      {{.spectral = MUON_SPECTRAL_CLIP}, "clip is 0"},
      {{.spectral = MUON_SPECTRAL_POWER, .spectral_argument = -3}, "power is -3"},
      {{.spectral = (muon_spectral)7}, "function is 7"},
      {{.method = MUON_METHOD_GRAM_RATIONAL, .steps = 3}, "gram_rational takes no Newton-Schulz"},
      {{.method = MUON_METHOD_GRAM_NS, .tolerance = 0.1F}, "gram_ns takes no tolerance"},
      {{.method = MUON_METHOD_GRAM_NS, .spectral = MUON_SPECTRAL_POWER},
       "gram_ns takes no spectral"}};
  muon_recipe recipe;
  for (int64_t i = 0; i < COUNT_OF(cases); i++) {
    const muon_status status =
        muon_recipe_resolve(&cases[i].options, MUON_DEVICE_CPU, 4, 4, &recipe);
    cr_expect(status == MUON_ERROR_ARGUMENT && strstr(muon_last_error(), cases[i].cause),
              "wanted '%s', got '%s'", cases[i].cause, muon_last_error());
  }
  cr_expect(muon_recipe_resolve(&(muon_method_options){0}, MUON_DEVICE_CPU, 70000, 70000, &recipe));
  cr_expect(strstr(muon_last_error(), "70000 x 70000"));
}

Test(recipe, names_round_trip) {
  muon_method parsed = MUON_METHOD_AUTO;
  muon_method method = MUON_METHOD_AUTO;
  for (; muon_method_name(method); method++) {
    cr_expect(muon_method_parse(muon_method_name(method), &parsed) == MUON_OK && parsed == method);
  }
  cr_expect(method == METHOD_COUNT + 1);
  cr_expect(muon_method_parse("svd", &parsed) && strstr(muon_last_error(), "'svd'"));
}
