/* gram_ns and newton_schulz. A Newton-Schulz step is X <- (a + b R + c R^2) X with R = X X^T, and a
 * few of them take every singular value near 1. These factors commute, so Gram Newton-Schulz (Dao
 * AI Lab, 2026) iterates only on the n x n matrices R and Q, the factors' product, for a segment of
 * steps. It then applies Q to X and restarts. newton_schulz is the same with segments of one step.
 */
#include "method/frame.h"

#include <math.h>
#include <string.h>

/* Polar Express (arXiv 2505.16932), with x / 1.05 for x as a margin against rounding. Past the
 * sixth step it is the classical iteration, which converges to 1. */
#define SAFE(a, b, c)                                                                              \
  { (float)((a) / 1.05), (float)((b) / 1.157625), (float)((c) / 1.2762815625) }
static const float polar_express[MUON_EXPRESS_STEPS][3] = {
    SAFE(8.28721201814563, -23.595886519098837, 17.300387312530933),
    SAFE(4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    SAFE(3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    SAFE(3.3184196573706015, -2.488488024314874, 0.51004894012372),
    SAFE(2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    SAFE(1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    {1.875F, -1.25F, 0.375F}};

/* R = X X^T. To multiply in what X owes, a device may form R in fp32 first. Z and Q are idle, and
 * hold that for a whole batch, where the spare memory would cut it into slower groups. */
static muon_status form_r(const muon_frame *frame, muon_stack x) {
  const int64_t idle_bytes = 2 * ((char *)frame->ns.q.data - (char *)frame->ns.z.data);
  muon_frame roomy = *frame;
  if (frame->work.owed && frame->work.count > 1 && idle_bytes > frame->work.spare_bytes) {
    roomy.work.spare = frame->ns.z.data;
    roomy.work.spare_bytes = idle_bytes;
  }
  muon_product gram = muon_gram_product(frame, frame->ns.r, x, MUON_FILL_SYMMETRIC);
  gram.sum.owed_power = frame->work.owed ? 2 : 0;
  return muon_multiply(&roomy, gram);
}

/* to = Q (Z + a I). With `first`, the coefficients of a segment's first step, `q` is only that
 * step's Z: it lacks the step's own a I, and what X owes. */
static muon_product advance_q(muon_stack to, muon_stack q, muon_stack z, float a,
                              const float *first) {
  const muon_sum sum =
      first ? (muon_sum){{{a, q}, {first[0], z}}, first[0] * a, .owed_power = 1} : muon_times(a, q);
  return (muon_product){to, 1, q, z, sum, MUON_FILL_SYMMETRIC};
}

static void swap(muon_stack *a, muon_stack *b) {
  const muon_stack old = *a;
  *a = *b;
  *b = old;
}

/* Steps [first, end). `a` stays out of Z, where rounding would lose the rest against it. */
static muon_status run_segment(const muon_frame *frame, muon_stack x, int32_t first, int32_t end,
                               muon_stack *result) {
  muon_ns_buffers b = frame->ns;
  const bool halves = x.type != MUON_F32;
  MUON_TRY(form_r(frame, x));
  for (int32_t step = first; step < end; step++) {
    const float *k = frame->recipe->coefficients[step];
    if (end - first == 1) {
      const muon_sum rest = {.terms = {{k[1], b.r}}, .identity = k[0], .owed_power = 1};
      MUON_TRY(muon_symmetric(frame, b.q, k[2], b.r, b.r, rest)); /* Q = c R R + b R + a I */
      break;
    }
    /* The first Q is Z + a I. In halves it is not stored: Z stands in for it. */
    const muon_stack z = halves && step == first ? b.q : b.z;
    MUON_TRY(muon_symmetric(frame, z, k[2], b.r, b.r, muon_times(k[1], b.r))); /* Z = c R R + b R */
    if (!halves && step == first) MUON_TRY(muon_combine(frame, b.q, (muon_sum){{{1, z}}, k[0]}));
    const bool together = b.next_q.data && step > first && step + 1 < end;
    muon_product both[2];
    if (step > first) {
      muon_stack *to = together ? &b.next_q : &b.other;
      both[0] = advance_q(*to, b.q, z, k[0],
                          halves && step == first + 1 ? frame->recipe->coefficients[first] : NULL);
      swap(&b.q, to);
      if (!together) MUON_TRY(muon_multiply(frame, both[0]));
    }
    if (step + 1 == end) break;
    /* R = (Z + a) R (Z + a). After a restart R is large and Z + a nearly singular, and mirroring
     * the inner product in 16 bits gave spectral norms of 1.5 on flat spectra of low rank. */
    const bool whole = halves && first > 0 && step == first;
    both[1] = (muon_product){b.other,
                             1,
                             b.r,
                             z,
                             muon_times(k[0], b.r),
                             .d_fill = whole ? MUON_FILL_FULL : MUON_FILL_SYMMETRIC};
    MUON_TRY(together ? muon_multiply_both(frame, both) : muon_multiply(frame, both[1]));
    MUON_TRY(muon_symmetric(frame, b.r, 1, z, b.other, muon_times(k[0], b.other)));
  }
  *result = b.q;
  return MUON_OK;
}

static muon_status run(const muon_frame *frame) {
  const muon_recipe *recipe = frame->recipe;
  muon_frame restarted = *frame; /* only the first segment's X owes anything */
  restarted.work.owed = NULL;
  muon_stack x = frame->x;
  for (int32_t first = 0;;) {
    int32_t end = first + 1;
    while (end < recipe->steps && !recipe->restart_after[end - 1]) end++;
    muon_stack q;
    MUON_TRY(run_segment(first == 0 ? frame : &restarted, x, first, end, &q));
    if (end == recipe->steps) return muon_deliver(frame, q, 0, x, 0);
    const muon_stack next = frame->iterates[x.data == frame->iterates[0].data];
    MUON_TRY(muon_plain(frame, next, q, x));
    x = next;
    first = end;
  }
}

muon_status muon_ns_redo(const muon_frame *frame, int32_t flags) {
  (void)flags;
  muon_frame unrounded = *frame;
  unrounded.fixed_point = false;
  *frame->redone = true;
  return run(&unrounded);
}

/* ---- Where to restart ----
 *
 * Rounding gives R eigenvalues down to about -NOISE, and every step multiplies those by a^2 or
 * more, until a restart forms R again. */

#define NOISE 4e-4
#define SAMPLES 96
#define LONGEST_SEGMENT 4
#define LARGEST_GAIN 64.0 /* of a segment. Polar Express's two have 31 and 26, and Jordan's 41. */
#define ROUNDING_ROOM 1.1 /* over the largest singular value in exact arithmetic */
#define LARGEST_VALUE 8.0 /* of a singular value along the way; good lists stay under 2 */

static double factor(const float k[3], double r) { return k[0] + r * (k[1] + r * k[2]); }

/* Q's condition number after each number of steps from `first`; infinity if its gain is too large.
 */
static void rate_segments(const muon_recipe *recipe, int32_t first, const double *x,
                          double conditions[LONGEST_SEGMENT]) {
  double r[SAMPLES], q[SAMPLES];
  for (int i = 0; i < SAMPLES; i++) r[i] = x[i] * x[i] - NOISE, q[i] = 1;
  bool allowed = true;
  for (int32_t length = 0; length < LONGEST_SEGMENT && first + length < recipe->steps; length++) {
    double least = INFINITY;
    double most = 0;
    for (int i = 0; i < SAMPLES; i++) {
      const double z = factor(recipe->coefficients[first + length], r[i]);
      r[i] *= z * z;
      q[i] *= fabs(z);
      least = q[i] < least ? q[i] : least;
      most = q[i] > most ? q[i] : most;
    }
    allowed = length == 0 || (allowed && most <= LARGEST_GAIN);
    conditions[length] = allowed ? most / fmax(least, 1e-6) : INFINITY;
  }
}

static muon_status advance(const muon_recipe *recipe, int32_t step, double *x) {
  for (int i = 0; i < SAMPLES; i++) {
    x[i] *= factor(recipe->coefficients[step], x[i] * x[i]);
    MUON_REQUIRE(fabs(x[i]) <= LARGEST_VALUE,
                 "the Newton-Schulz coefficients diverge: step %d takes a singular value to %g",
                 step + 1, fabs(x[i]));
  }
  return MUON_OK;
}

/* Each step maps the interval of singular values onto one that ends at its polynomial's peak. */
static double largest_value(const muon_recipe *recipe) {
  double top = 1;
  for (int32_t step = 0; step < recipe->steps; step++) {
    const double end = top;
    top = 0;
    for (int i = 1; i <= SAMPLES; i++) {
      const double x = end * i / SAMPLES;
      top = fmax(top, fabs(x * factor(recipe->coefficients[step], x * x)));
    }
  }
  return top;
}

/* The fewest segments, and among those the lowest worst condition number. */
static muon_status place_restarts(muon_recipe *recipe) {
  struct {
    int32_t segments;
    int32_t first; /* of the last segment */
    double worst;
  } best[MUON_MAX_STEPS + 1] = {{0}};
  double x[SAMPLES];
  for (int i = 0; i < SAMPLES; i++) x[i] = (i / (SAMPLES - 1.0)) * (i / (SAMPLES - 1.0));
  const int32_t longest = recipe->method == MUON_METHOD_NEWTON_SCHULZ ? 1 : LONGEST_SEGMENT;

  for (int32_t first = 0; first < recipe->steps; first++) {
    double conditions[LONGEST_SEGMENT] = {0};
    rate_segments(recipe, first, x, conditions);
    for (int32_t end = first + 1; end <= muon_min(first + longest, recipe->steps); end++) {
      const int32_t segments = best[first].segments + 1;
      const double worst = fmax(best[first].worst, conditions[end - first - 1]);
      if (end > first + 1 && isinf(conditions[end - first - 1])) break;
      if (best[end].segments == 0 || segments < best[end].segments ||
          (segments == best[end].segments && worst < best[end].worst)) {
        best[end].segments = segments;
        best[end].first = first;
        best[end].worst = worst;
      }
    }
    MUON_TRY(advance(recipe, first, x));
  }
  for (int32_t first = best[recipe->steps].first; first > 0; first = best[first].first) {
    recipe->restart_after[first - 1] = true;
  }
  recipe->most_spectral_norm =
      fmaxf(MUON_BAND_NORM, (float)(ROUNDING_ROOM * largest_value(recipe)));
  return MUON_OK;
}

/* ---- The table's entries ---- */

muon_status muon_ns_set_steps(const muon_method_options *o, int32_t steps, muon_recipe *recipe) {
  const int32_t count = o->coefficient_count ? o->coefficient_count : MUON_EXPRESS_STEPS;
  recipe->steps = steps;
  for (int64_t i = 0; i < steps; i++) {
    const int64_t at = muon_min(i, count - 1);
    memcpy(recipe->coefficients[i],
           o->coefficient_count ? o->coefficients + 3 * at : polar_express[at],
           sizeof recipe->coefficients[i]);
  }
  return place_restarts(recipe);
}

static muon_status resolve(const muon_method_options *o, muon_recipe *recipe) {
  const int32_t steps = o->steps ? o->steps : o->coefficient_count;
  recipe->type = muon_suits_fp16(recipe) ? MUON_F16 : MUON_F32;
  return muon_ns_set_steps(o, steps ? steps : MUON_DEFAULT_STEPS, recipe);
}

static muon_flops cost(const muon_recipe *recipe, double pass, double cube) {
  const bool half = recipe->type != MUON_F32;
  double total = 0;
  for (int32_t i = 0; i < recipe->steps; i++) {
    const bool first = i == 0 || recipe->restart_after[i - 1];
    const bool last = i + 1 == recipe->steps || recipe->restart_after[i];
    total += first ? pass + cube : 4 * cube;
    if (half && first && i > 0 && !last) total += cube; /* the product that is not mirrored */
  }
  return (muon_flops){total, half ? total : 0};
}

/* Segments write the two in turn. The second may be X itself, unless a GPU keeps X for a repair. */
void muon_ns_place_iterates(muon_frame *frame, muon_pool *scratch, int64_t first, int64_t second) {
  int32_t restarts = 0;
  for (int32_t i = 0; i < frame->recipe->steps; i++) restarts += frame->recipe->restart_after[i];
  scratch->count = first;
  if (restarts > 0) frame->iterates[0] = muon_take_like_x(frame, scratch, frame->x.type, 0);
  const bool own = restarts > 1 && !muon_frame_algebra(frame)->spread;
  scratch->count = second;
  frame->iterates[1] = own ? muon_take_like_x(frame, scratch, frame->x.type, 0) : frame->x;
}

static void place(muon_frame *frame, muon_dtype type, muon_pool *kept, muon_pool *scratch) {
  muon_stack *const squares[] = {&frame->ns.r, &frame->ns.z, &frame->ns.q, &frame->ns.other};
  frame->x = muon_take_like_x(frame, kept, type, 0);
  for (int i = 0; i < 4; i++) *squares[i] = muon_take(scratch, type, frame->n, frame->n);
  if (type == MUON_F16 && frame->recipe->method == MUON_METHOD_GRAM_NS)
    frame->ns.next_q = muon_take(scratch, type, frame->n, frame->n);
  muon_ns_place_iterates(frame, scratch, scratch->count, scratch->count);
}

const muon_method_entry muon_gram_ns = {"gram_ns",          resolve, cost, place, run, muon_ns_redo,
                                        .takes_steps = true};
const muon_method_entry muon_newton_schulz = {
    "newton_schulz", resolve, cost, place, run, muon_ns_redo, .takes_steps = true};
