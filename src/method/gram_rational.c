/* gram_rational's entry in the table of methods, which chooses among its forms (see rational.h),
 * and the form in partial fractions. A matrix that fails is redone by gram_ns. */
#include "method/rational.h"

#include <math.h>

double muon_gain_of(const muon_fraction *f, double s) {
  double gain = f->constant + f->slope * s * s;
  for (int i = 0; i < f->poles; i++) gain += f->weights[i] / (s * s + f->shifts[i]);
  return gain;
}

double muon_fraction_gain(double s) { return muon_gain_of(&muon_fraction_constants, s); }

/* Forms G, and from it Q. */
static muon_status sum_fractions(const muon_frame *frame, const muon_fraction *f) {
  const muon_inverses inverses = {frame->rational.gram, frame->rational.q, f->poles,
                                  f->weights,           f->shifts,         f->slope,
                                  f->constant};
  _Static_assert(MUON_MOST_POLES <= MUON_MAX_INVERSES, "a device takes them all at once");
  MUON_TRY(muon_audited_gram(frame, inverses.g));
  return muon_sum_inverses(frame, &inverses);
}

/* The same frame, with Newton-Schulz's four buffers in the memory of this method's. */
static muon_frame for_newton_schulz(const muon_frame *frame) {
  const muon_rational_buffers *b = &frame->rational;
  muon_frame other = *frame;
  other.ns = frame->x.type == MUON_F32
                 ? (muon_ns_buffers){b->gram, b->q, b->schur, b->inverse_factor}
                 : (muon_ns_buffers){muon_half_of(b->gram, 0), muon_half_of(b->gram, 1),
                                     muon_half_of(b->inverse_factor, 0),
                                     muon_half_of(b->inverse_factor, 1)};
  return other;
}

/* One pass. Q X goes to `next`, or with NULL to the jobs. */
static muon_status run_fraction(const muon_frame *frame, const muon_fraction *f,
                                const muon_stack *next) {
  const muon_stack q = frame->rational.q;
  const float bound = 2 * (float)muon_gain_of(f, 0);
  MUON_TRY(sum_fractions(frame, f));
  if (frame->x.type == MUON_BF16) return muon_bf16_finish(frame);
  if (!next) return muon_deliver(frame, q, bound, frame->x, 0);
  return muon_multiply(frame, (muon_product){*next, 1, q, frame->x,
                                             .a_bound = muon_frame_bound(frame, bound),
                                             .b_bound = muon_frame_bound(frame, 2 * MUON_X_NORM)});
}

static muon_status run_passes(muon_frame frame) {
  const muon_passes *passes = &frame.recipe->passes;
  frame.fixed_point = frame.has_fixed_point && passes->fixed_point;
  for (int32_t i = 0; i < passes->count; i++) {
    const muon_stack *next = i + 1 < passes->count ? &frame.iterates[0] : NULL;
    MUON_TRY(frame.x.type == MUON_F16 ? muon_halley_run(&frame, &passes->halleys[i], next)
                                      : run_fraction(&frame, &passes->fractions[i], next));
    /* The CPU's next audit would clear the flags of a pass that has failed. */
    if (muon_frame_algebra(&frame)->spread && *frame.work.flags) break;
    frame.x = frame.iterates[0];
    frame.work.owed = NULL; /* the first Q has taken it up */
  }
  return MUON_OK;
}

static muon_status run(const muon_frame *frame) {
  if (frame->recipe->form == MUON_FORM_FITTED) return run_passes(*frame);
  const muon_halley *halley = muon_halley_form(frame->recipe);
  return halley ? muon_halley_run(frame, halley, NULL)
                : run_fraction(frame, &muon_fraction_constants, NULL);
}

static muon_status repair(const muon_frame *frame, int32_t flags) {
  const muon_frame fallback = for_newton_schulz(frame);
  return muon_ns_redo(&fallback, flags);
}

/* Takes the fastest form that meets the floor and the tolerance. */
static muon_status resolve(const muon_method_options *options, muon_recipe *recipe) {
  /* Below this size, bf16 saves no more than its correction costs. */
  const bool bf16 = recipe->device == MUON_DEVICE_CPU &&
                    muon_min(recipe->rows, recipe->cols) >= 256 &&
                    recipe->rows * recipe->cols >= INT64_C(256) * 1024;
  const struct {
    muon_rational_form form;
    float tolerance;
    muon_dtype type;
  } forms[] = {
      {MUON_FORM_HALLEY_SQUARES, muon_halley_forms[0].tolerance, MUON_F16},
      {MUON_FORM_HALLEY_CUBIC, muon_halley_forms[1].tolerance, MUON_F16},
      {MUON_FORM_FRACTION, muon_fraction_constants.tolerance, bf16 ? MUON_BF16 : MUON_F32}};
  const double floor = options->floor != 0 ? options->floor : MUON_RATIONAL_LOW;
  const bool low = floor < MUON_RATIONAL_LOW;
  const float usual = low ? MUON_LOW_FLOOR_TOLERANCE : 1;
  const float asked = options->tolerance != 0 ? options->tolerance : usual;
  const size_t count = low ? 0 : sizeof forms / sizeof *forms;
  for (size_t i = muon_suits_fp16(recipe) ? 0 : MUON_HALLEY_FORMS; i < count; i++) {
    if (forms[i].tolerance > asked) continue;
    if (forms[i].type != MUON_F16 && muon_suits_fp16(recipe)) break; /* two in fp16 are faster */
    recipe->form = forms[i].form;
    recipe->tolerance = forms[i].tolerance;
    recipe->type = forms[i].type;
    return muon_ns_set_steps(options, MUON_DEFAULT_STEPS, recipe);
  }
  return muon_fit_recipe(floor, asked, recipe);
}

/* Two thirds of the inverse are its factorization, which needs more than halves. */
static muon_flops halley_cost(const muon_halley *form, double pass, double cube) {
  double total = pass + form->step_count * cube;
  if (form->shift == 0) return (muon_flops){total, total};
  total += form->step_count ? 2 * cube : cube; /* the inverse, and Z H */
  return (muon_flops){total, total - 2 * cube / 3};
}

static muon_flops cost(const muon_recipe *recipe, double pass, double cube) {
  const muon_passes *passes = &recipe->passes;
  if (muon_halley_form(recipe)) return halley_cost(muon_halley_form(recipe), pass, cube);
  if (recipe->form == MUON_FORM_FRACTION)
    return (muon_flops){pass + MUON_POLES * cube, recipe->type == MUON_F32 ? 0 : pass};
  const double half = recipe->device == MUON_DEVICE_CPU && passes->fixed_point ? pass : 0;
  muon_flops sum = {0};
  for (int32_t i = 0; i < passes->count; i++) {
    const muon_flops one = recipe->type == MUON_F16
                               ? halley_cost(&passes->halleys[i], pass, cube)
                               : (muon_flops){pass + passes->fractions[i].poles * cube, half};
    sum.total += one.total;
    sum.half += one.half;
  }
  return sum;
}

static void place(muon_frame *frame, muon_dtype type, muon_pool *kept, muon_pool *scratch) {
  muon_rational_buffers *b = &frame->rational;
  muon_stack *const squares[] = {&b->gram, &b->q, &b->schur, &b->inverse_factor};
  muon_stack *const thin[] = {&b->probes, &b->images, &b->basis};
  const int64_t extra = type == MUON_F32 ? 0 : MUON_RANK;
  frame->x = muon_take_like_x(frame, kept, type, extra);
  if (type == MUON_F16) muon_halley_place(frame, scratch);
  for (int i = 0; i < 4 && type != MUON_F16; i++)
    *squares[i] = muon_take(scratch, MUON_F32, frame->n, frame->n);
  for (int i = 0; i < 3 && type == MUON_BF16; i++)
    *thin[i] = muon_take(scratch, MUON_F32, frame->n, MUON_RANK + MUON_PROBES);
  if (frame->recipe->passes.count < 2) {
    muon_ns_place_iterates(frame, scratch, 1, 1);
    return;
  }
  /* The first pass's result also serves the fallback as its first iterate. */
  const muon_stack between = muon_take_like_x(frame, scratch, type, extra);
  muon_ns_place_iterates(frame, scratch, 0, 1);
  frame->iterates[0] = between;
}

const muon_method_entry muon_gram_rational = {
    "gram_rational",         resolve,           cost, place, run, repair,
    .takes_tolerance = true, .falls_back = true};
