/* What the start-up test runs: each operation of device.h and algebra.h, and each form of product.
 * The table is at the end. The Householder QR is not in it, because it would load cuSOLVER, which
 * most processes never need. */
#include "device/momentum.h"
#include "device/startup_trial.h"

#include <math.h>

/* For sums in fp32. In a product of these sizes, a tensor core's truncation stays several times
 * below it, and operands of 11 bits, as TF32 has, go several times above it. */
#define TOLERANCE 5e-5F

static muon_view view_of(const muon_stack *s, int64_t matrix) {
  return (muon_view){(char *)s->data + matrix * s->stride * muon_dtype_bytes(s->type), s->type,
                     s->transposed ? 1 : s->ld, s->transposed ? s->ld : 1};
}

/* A stack of the case's shape. */
static muon_stack matrices(muon_trial *t, const muon_case *c, muon_dtype type, muon_sample sample) {
  sample.type = type;
  sample.rows = c->rows;
  sample.cols = c->cols;
  return muon_trial_stack(t, sample);
}

static muon_stack expected(muon_trial *t, muon_stack stack, float tolerance) {
  muon_trial_expect(t, (muon_output){.stack = stack, .tolerance = tolerance});
  return stack;
}

/* ---- device.h: these must give the CPU's bits ---- */

/* The second region is transposed, starts between two vectors, is cautious and is rounded
 * stochastically. */
static muon_status blend(muon_trial *t, const muon_case *c) {
  const muon_stack from = matrices(t, c, c->from, (muon_sample){0});
  const muon_stack turned = matrices(t, c, c->from, (muon_sample){.transposed = true});
  const muon_stack to = expected(t, matrices(t, c, c->to, (muon_sample){0}), 0);
  muon_region regions[2] = {{.rows = c->rows,
                             .cols = c->cols,
                             .from = view_of(&from, 0),
                             .to = view_of(&to, 0),
                             .from_scale = -0.3F,
                             .to_scale = 0.9F,
                             .index_row_stride = c->cols,
                             .index_col_stride = 1,
                             .key = 1}};
  regions[1] = regions[0];
  regions[1].from = view_of(&turned, 1);
  regions[1].to = view_of(&to, 1);
  regions[1].to.data = (char *)regions[1].to.data + muon_dtype_bytes(c->to);
  regions[1].cols--;
  regions[1].keyed = regions[1].cautious = true;
  MUON_TRY(muon_trial_start(t));
  return t->work.device->table->blend(t->work.device, regions, 2);
}

/* Through all stages. The second matrix has an element that its sample does not foresee. */
static muon_status momentum(muon_trial *t, const muon_case *c) {
  muon_device *device = t->work.device;
  const muon_stack notes = muon_trial_stack(t, (muon_sample){MUON_F32, 1, 8, .blank = true});
  const muon_stack gradient = matrices(t, c, c->from, (muon_sample){0});
  const muon_stack kept = expected(t, matrices(t, c, MUON_F32, (muon_sample){0}), 0);
  const muon_stack wire = expected(t, matrices(t, c, c->to, (muon_sample){.blank = true}), 0);
  const muon_stack x = expected(t, matrices(t, c, MUON_F32, (muon_sample){.blank = true}), 0);
  muon_trial_set(t, &kept, 1, 1, 1, 1e6F);
  MUON_TRY(muon_trial_start(t));
  const muon_momentum_stage stages[] = {MUON_MOMENTUM_SAMPLE, MUON_MOMENTUM_ADVANCE,
                                        MUON_MOMENTUM_RESCALE, MUON_MOMENTUM_RECEIVE};
  MUON_TRY(device->table->zero(device, notes.data, 2 * sizeof(muon_input_note)));
  for (int s = 0; s < 4; s++) {
    const bool receives = stages[s] == MUON_MOMENTUM_RECEIVE;
    muon_momentum_region regions[2];
    for (int64_t i = 0; i < 2; i++) {
      muon_input_note *note = (muon_input_note *)notes.data + i;
      regions[i] = (muon_momentum_region){stages[s],
                                          {0.5F, 0.9F, 0.1F, true},
                                          c->rows,
                                          c->cols,
                                          view_of(receives ? &wire : &gradient, i),
                                          view_of(&kept, i),
                                          view_of(receives ? &x : &wire, i),
                                          note,
                                          receives ? &note->padding : &note->moving};
    }
    MUON_TRY(device->table->momentum(device, regions, 2));
  }
  return MUON_OK;
}

/* The first region has a second operand. */
static muon_status measure(muon_trial *t, const muon_case *c) {
  muon_device *device = t->work.device;
  const muon_stack room = muon_trial_stack(
      t, (muon_sample){MUON_F32, 1, 2 * sizeof(muon_tally) / sizeof(float), .blank = true});
  muon_region regions[2];
  for (int64_t i = 0; i < 2; i++) {
    const muon_stack from = matrices(t, c, c->from, (muon_sample){.transposed = i, .coarse = true});
    regions[i] = (muon_region){.rows = c->rows,
                               .cols = c->cols,
                               .from = view_of(&from, 0),
                               .index_row_stride = c->cols,
                               .index_col_stride = 1,
                               .keyed = true,
                               .tally = i};
  }
  const muon_stack second = matrices(t, c, MUON_F32, (muon_sample){.coarse = true});
  regions[0].to = view_of(&second, 0);
  MUON_TRY(muon_trial_start(t));
  MUON_TRY(device->table->zero(device, room.data, 2 * sizeof(muon_tally)));
  return device->table->measure(device, regions, 2, room.data);
}

/* ---- algebra.h ---- */

/* The second matrix has no momentum and a gradient of zeros, which must be flagged. A bf16 gradient
 * comes with a bf16 momentum. */
static muon_status prepare(muon_trial *t, const muon_case *c) {
  const muon_dtype kept = c->from == MUON_BF16 ? MUON_BF16 : MUON_F32;
  const muon_stack gradient = matrices(t, c, c->from, (muon_sample){.coarse = true});
  const muon_stack squares = muon_trial_stack(t, (muon_sample){MUON_F32, 1, 2, .blank = true});
  const muon_stack momentum = muon_trial_stack(t, (muon_sample){kept, 1, c->rows * c->cols});
  const muon_stack x = matrices(t, c, c->to, (muon_sample){.blank = true});
  muon_trial_expect(t, (muon_output){.stack = momentum});
  muon_trial_expect(t, (muon_output){.stack = x, .tolerance = TOLERANCE, .owes = c->owed});
  for (int64_t i = 0; i < t->work.count; i++)
    t->jobs[i] = (muon_job){.gradient = view_of(&gradient, i),
                            .gradient_scale = i == 1 ? 0 : 0.5F,
                            .beta = 0.75F,
                            .one_minus_beta = 0.25F,
                            .eps = 1e-7F,
                            .nesterov = true,
                            .momentum = i == 1 ? NULL : view_of(&momentum, i).data,
                            .momentum_type = kept,
                            .momentum_key = 1,
                            .gradient_squares = view_of(&squares, i).data};
  MUON_TRY(muon_trial_start(t));
  return t->algebra->prepare(&t->work, &x, 64, true);
}

/* Gives a sum its stacks, and returns the output. */
static muon_stack output_and_terms(muon_trial *t, const muon_case *c, muon_dtype type,
                                   muon_sum *sum) {
  const muon_stack d = matrices(t, c, type, (muon_sample){.blank = !c->in_place});
  for (int i = 0; i < MUON_MAX_TERMS; i++) {
    muon_term *term = &sum->terms[i];
    if (term->scale == 0) continue;
    term->stack = i == 0 && c->in_place ? d : matrices(t, c, term->stack.type, (muon_sample){0});
  }
  /* A product that is rounded before its terms join is off by a step of its own size. */
  const float tolerance = c->product.rounds_twice ? 0x1p-10F : TOLERANCE;
  muon_trial_expect(t,
                    (muon_output){.stack = d, .fill = c->product.d_fill, .tolerance = tolerance});
  return d;
}

static muon_status combine(muon_trial *t, const muon_case *c) {
  muon_sum sum = c->product.sum;
  const muon_stack d = output_and_terms(t, c, c->to, &sum);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->combine(&t->work, &d, &sum, sum.owed_power ? 0 : 0.5F);
}

/* Gives the jobs dense updates and weights, and the rules of update.h. An element of an update may
 * round the other way than on the CPU, which shows in its weight. */
static void give_rules(muon_trial *t, const muon_case *c) {
  enum { UNMOVED = 3 }; /* the job without a weight; the others' updates are scratch */
  const muon_update_rules rules[MUON_TRIAL_RULES] = {{.by_columns = true, .hyperball = true},
                                                     {0},
                                                     {.cautious = true},
                                                     {.by_columns = true},
                                                     {.hyperball = true}};
  const muon_stack updates = muon_trial_stack(t, (muon_sample){MUON_F16, 1, c->rows * c->cols});
  const muon_stack weights = muon_trial_stack(t, (muon_sample){MUON_F32, 1, c->rows * c->cols});
  const muon_stack moments =
      muon_trial_stack(t, (muon_sample){MUON_F32, 1, muon_max(c->rows, c->cols)});
  for (int64_t i = 0; i < MUON_TRIAL_RULES; i++) {
    muon_job *job = &t->jobs[i];
    *job = (muon_job){
        .update = {view_of(&updates, i).data, MUON_F16, c->cols, 1},
        .weight = {i == UNMOVED ? NULL : view_of(&weights, i).data, MUON_F32, c->cols, 1},
        .decay = 0.9F,
        .rate = -0.03F,
        .rules = rules[i]};
    job->rules.moments = i <= UNMOVED ? view_of(&moments, i).data : NULL;
    job->rules.beta = 0.75F;
    job->rules.one_minus_beta = 0.25F;
  }
  muon_stack unmoved = updates;
  muon_skip_matrices(&unmoved, UNMOVED);
  unmoved.stride = 0;
  expected(t, unmoved, TOLERANCE);
  expected(t, updates, INFINITY);
  muon_trial_expect(t, (muon_output){.stack = weights, .tolerance = 0x1p-10F, .binding = true});
  muon_trial_expect(t, (muon_output){.stack = moments, .tolerance = TOLERANCE, .binding = true});
}

static muon_status apply_updates(muon_trial *t, const muon_case *c) {
  give_rules(t, c);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->apply_updates(&t->work, c->rows, c->cols);
}

/* Jobs in reverse order are no stack. */
static void give_targets(muon_trial *t, const muon_case *c, bool weights) {
  const muon_stack all =
      expected(t, matrices(t, c, c->to, (muon_sample){.blank = !weights}), TOLERANCE);
  for (int64_t i = 0; i < t->work.count; i++) {
    const muon_view view = view_of(&all, c->scattered ? t->work.count - 1 - i : i);
    t->jobs[i] = (muon_job){
        .update = view, .weight = weights ? view : (muon_view){0}, .decay = 0.9F, .rate = -0.3F};
  }
}

/* The second matrix's update is too large, which must be flagged. */
static void deliver_to_jobs(muon_trial *t, const muon_case *c, muon_product *p) {
  const bool weights = p->delivery.target == MUON_TO_WEIGHTS;
  if (c->rules)
    give_rules(t, c);
  else
    give_targets(t, c, weights);
  p->d = (muon_stack){.type = c->from, .rows = c->rows, .cols = c->cols};
  /* An element's root mean square is that of the depth, over 4. */
  const float norm = sqrtf((float)(c->rows * c->cols * c->depth)) / 4;
  p->delivery = (muon_delivery){p->delivery.target, c->rows, c->cols, 0.9F * norm, 1.1F * norm};
  if (weights) return;
  p->delivery.report =
      muon_trial_stack(t, (muon_sample){MUON_F32, 1, t->work.count, .blank = true}).data;
  muon_trial_set(t, &p->a, 1, c->rows - 1, 0, 50);
  muon_trial_set(t, &p->b, 1, 0, c->cols - 1, 50);
}

static muon_product product_of(muon_trial *t, const muon_case *c) {
  muon_product p = c->product;
  p.alpha = -0.75F;
  /* Cautious decay looks at signs, which exact sums leave in no doubt. */
  p.a = muon_trial_stack(
      t, (muon_sample){c->from, c->rows, c->depth, p.a.transposed, p.a_fill, .coarse = c->rules});
  p.b = muon_trial_stack(
      t, (muon_sample){c->from, c->depth, c->cols, p.b.transposed, p.b_fill, .coarse = c->rules});
  if (p.delivery.target == MUON_TO_STACK)
    p.d = output_and_terms(t, c, c->to, &p.sum);
  else
    deliver_to_jobs(t, c, &p);
  if (p.twin.alpha != 0) p.twin.d = output_and_terms(t, c, MUON_F16, &p.twin.sum);
  return p;
}

static muon_status product(muon_trial *t, const muon_case *c) {
  const muon_product p = product_of(t, c);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->product(&t->work, &p);
}

/* Of fp32 operands, the second is the first with a full output and a triangular operand. */
static muon_status both_products(muon_trial *t, const muon_case *c) {
  muon_case other = *c;
  if (c->from == MUON_F32) {
    other.product.d_fill = MUON_FILL_FULL;
    other.product.b_fill = MUON_FILL_LOWER;
  }
  muon_product both[2] = {product_of(t, c)};
  both[1] = product_of(t, &other);
  MUON_TRY(muon_trial_start(t));
  if (!t->on_cpu) return t->algebra->both_products(&t->work, both);
  MUON_TRY(t->algebra->product(&t->work, &both[0]));
  return t->algebra->product(&t->work, &both[1]);
}

/* Half of the diagonal is negative, and so is never drawn. */
static muon_status sample(muon_trial *t, const muon_case *c) {
  const int64_t n = c->rows;
  const bool tall = c->product.b.transposed;
  muon_sampling s = {
      .x = matrices(t, c, MUON_F16, (muon_sample){.transposed = tall}),
      .g = muon_trial_stack(t, (muon_sample){MUON_F32, n, n, .fill = MUON_FILL_LOWER}),
      .scale = 3};
  const muon_stack h =
      muon_trial_stack(t, (muon_sample){MUON_F16, n, n, .fill = MUON_FILL_SYMMETRIC});
  s.f = (muon_sum){{{1.5F, s.g, 2}, {-1, h, -1}}, 2, -1};
  s.rows = expected(t, muon_trial_stack(t, (muon_sample){MUON_F16, MUON_SAMPLES, c->cols, tall}),
                    TOLERANCE);
  s.columns =
      expected(t, muon_trial_stack(t, (muon_sample){MUON_F16, n, 2 * MUON_SAMPLES}), TOLERANCE);
  s.images = expected(t, muon_trial_stack(t, (muon_sample){MUON_F16, MUON_SAMPLES, n}), TOLERANCE);
  s.core = expected(t, muon_trial_stack(t, (muon_sample){MUON_F32, MUON_SAMPLES, MUON_SAMPLES}),
                    TOLERANCE);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->sample(&t->work, &s);
}

/* The second matrix's Y is too large, so its factor must be zeroed. The others' norm is near
 * 10 times the root of their rows. */
static muon_status correct(muon_trial *t, const muon_case *c) {
  const muon_correction correction = {
      muon_trial_stack(t, (muon_sample){MUON_F16, c->rows, MUON_SAMPLES}),
      muon_trial_stack(t, (muon_sample){MUON_F32, c->rows, 2 * MUON_SAMPLES}),
      muon_trial_stack(t, (muon_sample){MUON_F32, MUON_SAMPLES, MUON_SAMPLES}),
      0.01F,
      matrices(t, c, MUON_F16, (muon_sample){0}),
      15 * sqrtf((float)c->rows)};
  muon_trial_expect(
      t, (muon_output){.stack = correction.factor, .tolerance = TOLERANCE, .binding = true});
  muon_trial_set(t, &correction.rounded, 1, c->rows - 1, 0, (float)c->rows);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->correct(&t->work, &correction);
}

/* G is formed without X's last column, which is zero in the first matrix alone. */
static muon_status audit(muon_trial *t, const muon_case *c) {
  const muon_stack x =
      matrices(t, c, c->from, (muon_sample){.transposed = c->product.b.transposed});
  const muon_stack g = expected(
      t, muon_trial_stack(t, (muon_sample){MUON_F32, c->rows, c->rows, .blank = true}), TOLERANCE);
  muon_product p = {g, 0.25F, muon_block(x, 0, 0, x.rows, x.cols - 1),
                    .d_fill = MUON_FILL_SYMMETRIC, .exact_sum = true};
  p.b = (muon_stack){x.data, x.type, !x.transposed, p.a.cols, p.a.rows, x.ld, x.stride};
  for (int64_t row = 0; row < x.rows; row++) muon_trial_set(t, &x, 0, row, x.cols - 1, 0);
  MUON_TRY(muon_trial_start(t));
  MUON_TRY(t->algebra->product(&t->work, &p));
  return t->algebra->audit(&t->work, &x, &g, p.alpha);
}

/* The CPU's own leaf is smaller than a GPU's, so here t grows a row at a time: with p = t a[:i, i]
 * and d = sqrt(a[i, i] - p . p), row i is [-p^T t, 1] / d. Returns whether `a` is definite. */
static bool invert_by_rows(const float *a, int64_t lda, float shift, const muon_stack *inverse,
                           float *t) {
  const int64_t ld = inverse->ld;
  for (int64_t i = 0; i < inverse->rows; i++) {
    float *row = t + i * ld;
    for (int64_t j = 0; j < inverse->cols; j++) row[j] = j == i ? 1 : 0;
    float pivot = a[i * lda + i] + shift;
    for (int64_t k = 0; k < i; k++) {
      float p = 0;
      for (int64_t j = 0; j <= k; j++) p += t[k * ld + j] * a[i * lda + j];
      for (int64_t j = 0; j <= k; j++) row[j] -= p * t[k * ld + j];
      pivot -= p * p;
    }
    if (!(pivot > 0)) return false;
    for (int64_t j = 0; j <= i; j++) row[j] /= sqrtf(pivot);
  }
  return true;
}

/* The random part has a norm near 13. The second matrix is indefinite, which must be flagged. */
static muon_status inverse_cholesky(muon_trial *t, const muon_case *c) {
  const muon_sample definite = {MUON_F32, c->rows, c->rows, .fill = MUON_FILL_LOWER,
                                .diagonal = 20};
  const muon_leaf leaf = {
      expected(t, muon_trial_stack(t, definite), INFINITY),
      MUON_FILL_LOWER,
      2,
      expected(t, matrices(t, c, MUON_F32, (muon_sample){.blank = true}), TOLERANCE),
      expected(t, matrices(t, c, MUON_F16, (muon_sample){.blank = true}), TOLERANCE),
      3};
  muon_trial_set(t, &leaf.a, 1, c->rows - 2, c->rows - 2, -10);
  MUON_TRY(muon_trial_start(t));
  if (!t->on_cpu) return t->algebra->inverse_cholesky(&t->work, &leaf);
  for (int64_t i = 0; i < t->work.count; i++) {
    const float shift = leaf.shift * muon_owed_to(t->work.owed, i, -2);
    if (!invert_by_rows(view_of(&leaf.a, i).data, leaf.a.ld, shift, &leaf.t,
                        view_of(&leaf.t, i).data))
      t->work.flags[i] |= MUON_FLAG_INDEFINITE;
  }
  return t->algebra->combine(&t->work, &leaf.copy, &(muon_sum){{{leaf.copy_scale, leaf.t, -1}}}, 0);
}

static muon_status shift(muon_trial *t, const muon_case *c) {
  const muon_stack a =
      expected(t, matrices(t, c, MUON_F32, (muon_sample){.diagonal = 2}), TOLERANCE);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->shift(&t->work, &a, 0.25F);
}

static muon_status reseed(muon_trial *t, const muon_case *c) {
  const muon_stack v = expected(t, matrices(t, c, MUON_F32, (muon_sample){0}), 0);
  for (int64_t row = 0; row < c->rows; row++) muon_trial_set(t, &v, 0, row, c->cols - 1, 0);
  muon_trial_set(t, &v, 1, c->rows - 1, 1, NAN);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->reseed(&t->work, &v);
}

/* The diagonals keep the columns' products far from zero, where their roots would be sensitive. */
static muon_status weigh(muon_trial *t, const muon_case *c) {
  const muon_sample heavy = {.diagonal = 10};
  const muon_stack v = matrices(t, c, MUON_F32, heavy);
  const muon_stack gv = expected(t, matrices(t, c, MUON_F32, heavy), TOLERANCE);
  const muon_stack values = expected(
      t, muon_trial_stack(t, (muon_sample){MUON_F32, 1, c->cols, .blank = true}), TOLERANCE);
  MUON_TRY(muon_trial_start(t));
  return t->algebra->weigh(&t->work, &v, &gv, &values, (muon_gain){MUON_SPECTRAL_POWER, 0.25F});
}

/* ---- The table ---- */

#define HALF MUON_F16
#define SINGLE MUON_F32
#define TERM(scale, dtype)                                                                         \
  {                                                                                                \
    scale, { .type = (dtype) }                                                                     \
  }
#define BOUNDED .a_bound = 1600, .b_bound = 2
#define TURN_A .a.transposed = true
#define TURN_B .b.transposed = true
#define UPDATES .delivery.target = MUON_TO_UPDATES
#define WEIGHTS .delivery.target = MUON_TO_WEIGHTS
#define SYMMETRIC .d_fill = MUON_FILL_SYMMETRIC

/* No side is a multiple of 8, but one that a Hopper product needs to carry the rules. One of 261
 * spans two tiles of 256 or three of 128, and one of 389 is long enough for cuBLAS to multiply
 * split operands. Each kernel meets all four orientations, and a triangle of 261 has tiles of all
 * four widths. */
// clang-format off
const muon_case muon_startup_cases[] = {
  /* name, run, rows, cols, depth, from, to */
  {"blend to bf16", blend, 133, 261, 0, HALF, MUON_BF16},
  {"blend to fp16", blend, 133, 261, 0, SINGLE, HALF},
  {"blend to fp32", blend, 133, 261, 0, MUON_BF16, SINGLE},
  {"momentum of a holder", momentum, 133, 261, 0, SINGLE, HALF},
  {"measure of fp32", measure, 133, 261, 0, SINGLE},
  {"measure of bf16", measure, 133, 261, 0, MUON_BF16},
  {"rules on finished updates", apply_updates, 133, 261, .rules = true},
  {"prepare in one pass", prepare, 133, 261, 0, SINGLE, HALF, .owed = true},
  {"prepare in two passes", prepare, 133, 261, 0, MUON_BF16, SINGLE},
  {"combine with noise", combine, 133, 261, 0, .to = SINGLE, .in_place = true,
   .product.sum.terms = {TERM(1.5F, SINGLE), TERM(-1, HALF)}},
  {"combine to fp16", combine, 133, 133, 0, .to = HALF, .owed = true,
   .product.sum = {{TERM(1.5F, SINGLE)}, .identity = 3, .owed_power = 1}},
  {"inverse Cholesky factor", inverse_cholesky, 125, 261, .owed = true},
  {"sample of a wide matrix", sample, 261, 389, .owed = true},
  {"sample of a tall matrix", sample, 133, 261, .product = {TURN_B}, .owed = true},
  {"correction", correct, 261, 69},
  {"exact sum and audit in fp16", audit, 37, 389, .from = HALF},
  {"exact sum and audit of a tall matrix", audit, 37, 389, .from = SINGLE, .product = {TURN_B}},
  {"shift of the diagonal", shift, 261, 261},
  {"reseed", reseed, 133, 133},
  {"weigh", weigh, 133, 133},

  {"full fp16 product", product, 133, 261, 141, HALF, HALF, {.sum.terms = {TERM(1.5F, HALF)}}},
  {"fp16 product, delivered", product, 133, 261, 141, HALF, HALF, {UPDATES}},
  {"fp16 product, delivered as bf16", product, 133, 261, 141, HALF, MUON_BF16, {UPDATES, TURN_B}},
  {"fp16 product, delivered as fp32", product, 133, 261, 141, HALF, SINGLE, {UPDATES, TURN_A}},
  {"fp16 product, followed by the rules", product, 133, 264, 141, HALF, HALF, {UPDATES},
   .rules = true},
  {"fp16 product into stacked weights", product, 133, 261, 141, HALF, SINGLE, {WEIGHTS}},
  {"fp16 product into scattered weights", product, 133, 261, 141, HALF, SINGLE, {WEIGHTS},
   .scattered = true},
  {"thin fp16 product", product, 261, 17, 261, HALF, SINGLE, {TURN_A}},
  {"fp16 product with one row", product, 1, 133, 133, HALF, SINGLE, {TURN_B}},
  {"symmetric fp16 product", product, 261, 261, 141, HALF, HALF,
   {SYMMETRIC, TURN_B, .sum.owed_power = 2}, .owed = true},
  {"symmetric fp16 product with terms", product, 261, 261, 133, HALF, HALF,
   {SYMMETRIC, .sum = {{TERM(1.5F, HALF), TERM(-1, SINGLE), TERM(2, HALF)}, .identity = 3}},
   .in_place = true},
  {"symmetric fp16 product, rounded twice", product, 133, 133, 133, HALF, HALF,
   {SYMMETRIC, .sum = {{TERM(1.5F, HALF), {-1, {.type = HALF}, -1}}, 3}, .rounds_twice = true},
   .owed = true},
  {"symmetric fp16 product with a twin", product, 261, 261, 133, HALF, HALF,
   {SYMMETRIC, .sum = {.identity = 3, .owed_power = 1},
    .twin = {.alpha = 0.5F, .sum.terms = {{2, {.type = SINGLE}, 2}}}}, .owed = true},
  {"fp16 product with a twin, rounded twice", product, 133, 133, 133, HALF, HALF,
   {SYMMETRIC, .sum = {.identity = 3, .owed_power = 1}, .rounds_twice = true,
    .twin = {.alpha = 0.5F, .sum.terms = {{2, {.type = SINGLE}, 2}}}}, .owed = true},
  {"fp16 product in blocks", product, 523, 523, 69, HALF, SINGLE,
   {TURN_B, .d_fill = MUON_FILL_LOWER}},
  {"fp16 product of triangles", product, 261, 261, 261, HALF, SINGLE,
   {TURN_A, .d_fill = MUON_FILL_LOWER, .a_fill = MUON_FILL_UPPER, .b_fill = MUON_FILL_LOWER}},
  {"symmetric fp16 product of transposes", product, 261, 261, 69, HALF, HALF,
   {SYMMETRIC, TURN_A, TURN_B}},
  {"fp16 product on narrow tiles", product, 261, 261, 69, HALF, HALF, {SYMMETRIC}, .small = true},
  {"fp16 product by a triangle", product, 133, 261, 261, HALF, HALF,
   {TURN_A, TURN_B, .b_fill = MUON_FILL_UPPER, .sum.terms = {TERM(1.5F, SINGLE)}}},
  {"long sum of fp16 products", product, 261, 261, 1101, HALF, SINGLE,
   {SYMMETRIC, TURN_B, .long_sum = true}},
  {"two fp16 products together", both_products, 133, 133, 133, HALF, HALF,
   {SYMMETRIC, .sum = {{TERM(1.5F, HALF)}, .identity = 3}}},
  {"large batch of fp16 products", product, 133, 133, 133, HALF, HALF, {SYMMETRIC, TURN_B},
   .crowded = true},

  {"true fp32 product", product, 133, 133, 141, SINGLE, SINGLE, {SYMMETRIC, TURN_A}},
  {"thin fp32 product", product, 261, 17, 261, SINGLE, SINGLE,
   {BOUNDED, .a_fill = MUON_FILL_LOWER, .sum.terms = {TERM(1.5F, SINGLE)}}, .in_place = true},
  {"split product of triangles", product, 389, 389, 389, SINGLE, SINGLE,
   {BOUNDED, SYMMETRIC, TURN_A, .a_fill = MUON_FILL_UPPER, .b_fill = MUON_FILL_LOWER,
    .sum = {{TERM(1.5F, SINGLE)}, .identity = 3}}, .in_place = true},
  {"split product by a triangle", product, 133, 141, 133, SINGLE, SINGLE,
   {BOUNDED, .a_fill = MUON_FILL_LOWER, .twin = {.alpha = 0.5F, .sum.owed_power = -1}}, .owed = true},
  {"two split products together", both_products, 133, 133, 133, SINGLE, SINGLE,
   {BOUNDED, TURN_A, .d_fill = MUON_FILL_LOWER, .sum.terms = {TERM(1, SINGLE)}}},
  {"split product, delivered", product, 389, 397, 389, SINGLE, HALF,
   {.a_bound = 1600, .b_bound = 1600, TURN_A, TURN_B, UPDATES}},
  {"long sum of split products", product, 133, 133, 1101, SINGLE, SINGLE,
   {BOUNDED, SYMMETRIC, TURN_B, .long_sum = true}},
};
// clang-format on

const int64_t muon_startup_case_count = sizeof muon_startup_cases / sizeof *muon_startup_cases;
