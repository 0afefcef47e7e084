/* product and combine, in random variations, against float64. */
#include "device/element.h"
#include "stacks.h"

static muon_dtype random_type(const muon_device *device) {
  return random_below(2) ? MUON_F32 : muon_half_type(device->kind);
}

static int64_t random_side(void) {
  static const int64_t sides[] = {1, 5, 16, 33, 64, 100, 129, 200, 401};
  return RANDOM_OF(sides);
}

static matrix random_operand(const muon_stack *stack, muon_fill fill, double scale) {
  const matrix a = matrix_zeros(stack->rows, stack->cols);
  for (int64_t row = 0; row < a.rows; row++) {
    for (int64_t col = 0; col < a.cols; col++) {
      const bool zero = fill == MUON_FILL_LOWER ? col > row : fill == MUON_FILL_UPPER && col < row;
      AT(a, row, col) = zero ? 0 : random_uniform(-scale, scale);
    }
  }
  return a;
}

/* The first term is sometimes the output itself. */
static muon_sum random_sum(muon_device *device, const muon_stack *d, bool may_alias) {
  muon_sum sum = {.identity = random_below(2) ? 0 : 1.5F};
  for (int i = 0; i < MUON_MAX_TERMS; i++) {
    if (random_below(2)) continue;
    sum.terms[i].scale = (float)random_uniform(0.25, 1);
    sum.terms[i].stack = i == 0 && may_alias && random_below(2)
                             ? *d
                             : stack_new(device, random_type(device), d->rows, d->cols, false);
  }
  return sum;
}

/* Fills the terms of one matrix and returns their sum. */
static matrix fill_sum(muon_device *device, const muon_sum *sum, const muon_stack *d,
                       int64_t index) {
  matrix total = matrix_scaled(sum->identity, matrix_identity(d->rows, d->cols));
  for (const muon_term *term = sum->terms; term < sum->terms + MUON_MAX_TERMS; term++) {
    if (term->scale == 0) continue;
    const matrix values = random_operand(d, MUON_FILL_FULL, 1);
    total = matrix_sum(1, total, term->scale, stack_write(device, &term->stack, index, values));
  }
  return total;
}

static muon_product random_product(muon_device *device) {
  static const muon_fill operands[] = {MUON_FILL_FULL, MUON_FILL_FULL, MUON_FILL_LOWER,
                                       MUON_FILL_UPPER};
  static const muon_fill outputs[] = {MUON_FILL_FULL, MUON_FILL_FULL, MUON_FILL_LOWER,
                                      MUON_FILL_SYMMETRIC};
  muon_product p = {0};
  p.d_fill = RANDOM_OF(outputs);
  p.a_fill = RANDOM_OF(operands);
  p.b_fill = RANDOM_OF(operands);
  const int64_t rows = random_side();
  const int64_t terms =
      p.a_fill || (p.b_fill && p.d_fill) ? rows : random_side() * (1 + random_below(3));
  const int64_t cols = p.d_fill ? rows : p.b_fill ? terms : random_side();
  const muon_dtype type = random_type(device);
  p.a = stack_new(device, type, rows, terms, random_below(2));
  p.b = stack_new(device, type, terms, cols, random_below(2));
  p.d = stack_new(device, random_type(device), rows, cols, false);
  p.sum = random_sum(device, &p.d, true);
  p.alpha = 0.25F / sqrtf((float)terms);
  if (random_below(2)) p.a_bound = 8, p.b_bound = 0.5F;
  p.long_sum = p.d.type == MUON_F32 && random_below(2);
  return p;
}

static void keep_lower(matrix a, bool mirror) {
  for (int64_t row = 0; row < a.rows; row++) {
    for (int64_t col = 0; col < row; col++) AT(a, col, row) = mirror ? AT(a, row, col) : 0;
  }
}

static matrix fill_product(muon_device *device, const muon_product *p, int64_t index) {
  const matrix a = stack_write(device, &p->a, index, random_operand(&p->a, p->a_fill, 8));
  const matrix b = stack_write(device, &p->b, index, random_operand(&p->b, p->b_fill, 0.5));
  const matrix d =
      matrix_sum(p->alpha, matrix_product(a, b), 1, fill_sum(device, &p->sum, &p->d, index));
  if (p->d_fill != MUON_FILL_FULL) keep_lower(d, p->d_fill == MUON_FILL_SYMMETRIC);
  return d;
}

/* Results stay under 6. Operands in TF32 would be a hundred times past the allowance for sums. */
static double allowance(muon_dtype type) { return 4e-6 + 6 * roundoff(type); }

ON_EACH_DEVICE(products_match_float64) {
  for (int seed = 0; seed < 120; seed++) {
    random_seed(seed);
    const muon_product p = random_product(device);
    const muon_work work = work_for(device, muon_max(p.a.cols, muon_max(p.d.rows, p.d.cols)));
    matrix expected[STACKED];
    for (int i = 0; i < STACKED; i++) expected[i] = fill_product(device, &p, i);
    OK(device->table->algebra->product(&work, &p));
    for (int i = 0; i < STACKED; i++) {
      const matrix actual = stack_read(device, &p.d, i);
      if (p.d_fill == MUON_FILL_LOWER) keep_lower(actual, false);
      const double distance = matrix_distance(actual, expected[i]);
      cr_assert(distance <= allowance(p.d.type), "seed %d: %ld x %ld x %ld is off by %g", seed,
                p.d.rows, p.d.cols, p.a.cols, distance);
      cr_assert(p.d_fill != MUON_FILL_SYMMETRIC ||
                    matrix_distance(actual, matrix_transposed(actual)) == 0,
                "seed %d", seed);
    }
    cr_assert(stack_padding_intact(device, &p.d), "seed %d", seed);
    fixture_release();
  }
}

ON_EACH_DEVICE(a_delivered_product_reaches_any_view_and_flags_overflow) {
  const int64_t rows = 37;
  const int64_t cols = 402;
  for (int seed = 0; seed < 12; seed++) {
    random_seed(seed);
    const muon_dtype out = (muon_dtype)(seed % 3);
    const muon_dtype type = seed % 2 ? MUON_F32 : muon_half_type(device->kind);
    const bool transposed = seed >= 6;
    const muon_product p = {.d = stack_new(device, type, rows, cols, false),
                            .alpha = 0.04F,
                            .a = stack_new(device, type, rows, rows, false),
                            .b = stack_new(device, type, rows, cols, false),
                            .delivery = {MUON_TO_UPDATES, rows, cols, 0, 1e9F}};
    muon_job jobs[STACKED] = {0};
    matrix expected[STACKED];
    for (int i = 0; i < STACKED; i++) {
      char *memory = device_memory(device, (rows * cols + 1) * muon_dtype_bytes(out));
      jobs[i].update = (muon_view){memory + muon_dtype_bytes(out), out, transposed ? 1 : cols,
                                   transposed ? rows : 1};
      expected[i] = fill_product(device, &p, i);
    }
    stack_write(device, &p.a, 0, matrix_scaled(seed % 4 ? 6e4 : NAN, matrix_identity(rows, rows)));
    stack_write(device, &p.b, 0, matrix_scaled(100, matrix_identity(rows, cols)));
    muon_work work = work_for(device, cols);
    work.jobs = jobs;
    OK(device->table->algebra->product(&work, &p));

    const matrix wanted = transposed ? matrix_transposed(expected[1]) : expected[1];
    const matrix actual =
        matrix_read(device, wanted.rows, wanted.cols, jobs[1].update.data, out, wanted.cols);
    cr_assert(matrix_distance(actual, wanted) <= allowance(out) + allowance(type), "seed %d", seed);
    cr_assert(flags_of(&work, 0) == MUON_FLAG_BAD_UPDATE && flags_of(&work, 1) == 0, "seed %d",
              seed);
  }
}

/* After one large term, an accumulator that truncates loses each later one in full. */
ON_EACH_DEVICE(a_long_sum_keeps_small_terms) {
  const int64_t n = 40;
  const int64_t terms = 16384;
  const muon_dtype half = muon_half_type(device->kind);
  const muon_product p = {.d = stack_new(device, MUON_F32, n, n, false),
                          .alpha = 1,
                          .a = stack_new(device, half, n, terms, false),
                          .b = stack_new(device, half, terms, n, true),
                          .d_fill = MUON_FILL_SYMMETRIC,
                          .long_sum = true};
  const matrix x = matrix_zeros(n, terms);
  for (int64_t i = 0; i < n * terms; i++) x.data[i] = i % terms ? 0x1p-6 : 256;
  for (int i = 0; i < STACKED; i++) {
    stack_write(device, &p.a, i, x);
    stack_write(device, &p.b, i, matrix_transposed(x));
  }
  muon_work work = work_for(device, n);
  work.spare_bytes = device->table->algebra->spare_bytes(device, STACKED, n, terms, false);
  work.spare = device_memory(device, work.spare_bytes);
  OK(device->table->algebra->product(&work, &p));
  const matrix expected = matrix_product(x, matrix_transposed(x));
  cr_expect(matrix_distance(stack_read(device, &p.d, 1), expected) < 0.5, "of the small terms' 4");
}

ON_HOST(cpu, a_sum_of_inverses_matches_float64_from_the_largest_side_down) {
  static const float weights[] = {0.02F, 0.3F, 1.1F}, shifts[] = {0.01F, 0.2F, 0.9F};
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  const int64_t largest = device->table->algebra->summed_side(device);
  for (int64_t n = largest; n > 0; n -= n > device->table->algebra->leaf + 2 ? 19 : 1) {
    random_seed(n);
    const muon_inverses v = {stack_new(device, MUON_F32, n, n, false),
                             stack_new(device, MUON_F32, n, n, false),
                             (int32_t)(1 + n % 3),
                             weights,
                             shifts,
                             -0.6F,
                             1.4F};
    const matrix basis = matrix_orthonormal(matrix_gaussian(n, n));
    double *values = matrix_zeros(1, n).data, *gains = matrix_zeros(1, n).data;
    for (int64_t i = 0; i < n; i++) {
      values[i] = i % 3 ? random_uniform(0, 1) : 0;
      gains[i] = v.constant + v.slope * values[i];
      for (int k = 0; k < v.count; k++) gains[i] += weights[k] / (values[i] + shifts[k]);
    }
    const matrix turned = matrix_transposed(basis);
    stack_write(device, &v.g, 0, matrix_compose(basis, values, turned));
    stack_write(device, &v.g, 1, matrix_scaled(-1, matrix_identity(n, n)));
    const muon_work work = work_for(device, n);
    OK(device->table->algebra->sum_inverses(&work, &v));
    const double distance =
        matrix_distance(stack_read(device, &v.q, 0), matrix_compose(basis, gains, turned));
    cr_assert(distance < 5e-5, "side %ld is off by %g", n, distance);
    cr_assert(flags_of(&work, 0) == 0 && flags_of(&work, 1) == MUON_FLAG_INDEFINITE, "side %ld", n);
    cr_assert(stack_padding_intact(device, &v.q), "side %ld", n);
    fixture_release();
  }
}

/* ---- Fixed point ---- */

static muon_work fixed_point_work(muon_device *device, int64_t side, int64_t length) {
  muon_work work = work_for(device, 1);
  work.spare_bytes = device->table->algebra->fixed_point_bytes(device, side, length);
  if (work.spare_bytes == 0) cr_skip_test("this processor has no products in fixed point");
  work.spare = device_memory(device, work.spare_bytes);
  return work;
}

static muon_product gram_of(muon_device *device, int64_t n, int64_t terms, bool transposed) {
  const muon_stack x = stack_new(device, MUON_F32, n, terms, transposed);
  return (muon_product){stack_new(device, MUON_F32, n, n, false),
                        1,
                        x,
                        {x.data, x.type, !transposed, terms, n, x.ld, x.stride},
                        .d_fill = MUON_FILL_SYMMETRIC,
                        .fixed_point = true};
}

ON_HOST(cpu, products_in_fixed_point_match_float64) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 2);
  int rounded = 0;
  for (int seed = 0; seed < 120; seed++) {
    random_seed(seed);
    muon_product p = random_product(device);
    if (p.a.type != MUON_F32) continue;
    const int64_t side = muon_max(muon_min(p.d.rows, p.d.cols), p.a.cols);
    const muon_work work = fixed_point_work(device, side, side);
    for (int i = 0; i < MUON_MAX_TERMS; i++)
      if (p.sum.terms[i].stack.type != MUON_F32) p.sum.terms[i].scale = 0;
    p.fixed_point = true;
    const matrix expected = fill_product(device, &p, 0);
    OK(device->table->algebra->product(&work, &p));
    const matrix actual = stack_read(device, &p.d, 0);
    if (p.d_fill == MUON_FILL_LOWER) keep_lower(actual, false);
    /* An element's error has a standard deviation of about 7e-5 at most. */
    const double distance = matrix_distance(actual, expected);
    cr_assert(distance <= 4e-4 + allowance(p.d.type), "seed %d: %ld x %ld x %ld is off by %g", seed,
              p.d.rows, p.d.cols, p.a.cols, distance);
    cr_assert(stack_padding_intact(device, &p.d), "seed %d", seed);
    rounded += p.d.type == MUON_F32 && distance > allowance(MUON_F32);
    fixture_release();
  }
  cr_expect(rounded > 0, "no product ran in fixed point");
}

/* A tall x has no padding here, as in a frame, so that several rows share a vector. */
ON_HOST(cpu, products_with_a_few_long_lines_match_float64) {
  static const int64_t lengths[] = {9, 38, 4111};
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 2);
  for (int seed = 0; seed < 9 * 6; seed++) {
    random_seed(seed);
    const int64_t n = 1 + seed / 6, length = lengths[seed % 3];
    const bool tall = seed % 2;
    const muon_work work = fixed_point_work(device, n, length);
    muon_product gram = gram_of(device, n, length, tall);
    if (tall) gram.a.ld = gram.b.ld = n;
    const matrix given = random_operand(&gram.a, MUON_FILL_FULL, 1 / sqrt((double)length));
    const matrix x = stack_write(device, &gram.a, 0, given);
    OK(device->table->algebra->product(&work, &gram));
    const matrix g = matrix_product(x, matrix_transposed(x));
    cr_assert(matrix_distance(stack_read(device, &gram.d, 0), g) < (n > 8 ? 1e-4 : 1e-7), "seed %d",
              seed);

    const muon_stack q = stack_new(device, MUON_F32, n, n, random_below(2));
    const matrix factor = stack_write(device, &q, 0, random_operand(&q, MUON_FILL_FULL, 1));
    const muon_product p = {
        stack_new(device, MUON_F32, tall ? length : n, tall ? n : length, false), 0.5F,
        tall ? gram.b : q, tall ? q : gram.a};
    OK(device->table->algebra->product(&work, &p));
    const matrix expected =
        tall ? matrix_product(matrix_transposed(x), factor) : matrix_product(factor, x);
    cr_assert(matrix_distance(stack_read(device, &p.d, 0), matrix_scaled(0.5, expected)) < 1e-6,
              "seed %d", seed);
    cr_assert(stack_padding_intact(device, &gram.d) && stack_padding_intact(device, &p.d),
              "seed %d", seed);
    fixture_release();
  }
}

/* Rows come in equal pairs, which take a dot product to the edge of overflow, and whose difference
 * is a direction that G must leave at zero. Rows of one value would all round the same way, and a
 * dominant first column would hide the others from an fp32 sum. */
ON_HOST(cpu, a_gram_matrix_in_fixed_point_is_unbiased_and_keeps_its_null_space) {
  static const int64_t shapes[][2] = {{2, 1}, {6, 255}, {18, 2049}, {50, 4500}, {34, 40001}};
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 2);
  for (int64_t s = 0; s < 6 * COUNT_OF(shapes); s++) {
    random_seed(s);
    const int64_t n = shapes[s / 6][0], terms = shapes[s / 6][1], kind = s % 3;
    const muon_work work = fixed_point_work(device, n, muon_max(n, terms));
    const muon_product p = gram_of(device, n, terms, s % 2);
    matrix x = matrix_gaussian(n, terms);
    for (int64_t i = 0; i < n * terms; i++) {
      if (kind > 0) x.data[i] = kind == 1 || i % terms == 0 ? 0.7 : 1.1e-5;
      if (i / terms % 2) x.data[i] = x.data[i - terms];
    }
    x = stack_write(device, &p.a, 0, matrix_scaled(1 / matrix_norm(x), x));
    OK(device->table->algebra->product(&work, &p));
    const matrix g = stack_read(device, &p.d, 0);
    const matrix error = matrix_sum(1, g, -1, matrix_product(x, matrix_transposed(x)));
    cr_assert(matrix_spectral_norm(error) < 6e-5, "case %ld: %g", s, matrix_spectral_norm(error));
    for (int64_t i = 0; i < n; i += 2) {
      const double null = AT(g, i, i) + AT(g, i + 1, i + 1) - 2 * AT(g, i, i + 1);
      cr_assert(fabs(null) < 1e-6 * AT(g, i, i), "case %ld, row %ld: %g", s, i, null / AT(g, i, i));
    }
    cr_assert(isnan(AT(stack_read(device, &p.d, 1), n - 1, 0)), "the other x is NaN");
    cr_assert(stack_padding_intact(device, &p.d), "case %ld", s);
    fixture_release();
  }
}

/* The first matrix's G is off along a weak direction, by 2e-6 of its trace one way or the other. */
ON_EACH_DEVICE(an_audit_tells_an_exact_gram_matrix_from_one_that_is_slightly_off) {
  for (int seed = 0; seed < 12; seed++) {
    random_seed(seed);
    const int64_t n = 33 + random_below(80);
    const int64_t terms = 1 + random_below(700);
    muon_product p = {.d = stack_new(device, MUON_F32, n, n, false),
                      .alpha = 0.5F,
                      .a = stack_new(device, random_type(device), n, terms, seed % 2),
                      .d_fill = MUON_FILL_SYMMETRIC,
                      .exact_sum = true};
    p.b = (muon_stack){p.a.data, p.a.type, !p.a.transposed, terms, n, p.a.ld, p.a.stride};
    matrix x = matrix_product(matrix_gaussian(n, 3), matrix_gaussian(3, terms));
    x = matrix_rounded(matrix_scaled(1 / matrix_norm(x), x), p.a.type);
    for (int i = 0; i < STACKED; i++) stack_write(device, &p.a, i, x);
    const muon_work work = work_for(device, muon_max(n, terms));
    OK(device->table->algebra->product(&work, &p));
    const matrix g = matrix_scaled(p.alpha, matrix_product(x, matrix_transposed(x)));
    cr_assert(matrix_distance(stack_read(device, &p.d, 1), matrix_rounded(g, MUON_F32)) < 1e-12,
              "seed %d", seed);

    const matrix weak = matrix_orthonormal(matrix_gaussian(n, 1));
    const matrix error = matrix_product(weak, matrix_transposed(weak));
    stack_write(device, &p.d, 0, matrix_sum(1, g, (seed % 4 < 2 ? 2e-6 : -2e-6) * p.alpha, error));
    OK(device->table->algebra->audit(&work, &p.a, &p.d, p.alpha));
    cr_expect(flags_of(&work, 0) == MUON_FLAG_INEXACT && flags_of(&work, 1) == 0, "seed %d", seed);
    fixture_release();
  }
}

ON_EACH_DEVICE(combine_matches_float64) {
  for (int seed = 0; seed < 40; seed++) {
    random_seed(seed);
    const int64_t rows = random_side();
    const int64_t cols = seed ? random_side() : 1100;
    const muon_stack d = stack_new(device, random_type(device), rows, cols, false);
    const muon_sum sum = random_sum(device, &d, true);
    const float noise = random_below(2) ? 0 : 0.5F;
    const muon_work work = work_for(device, muon_max(rows, cols));
    matrix expected[STACKED];
    for (int i = 0; i < STACKED; i++) expected[i] = fill_sum(device, &sum, &d, i);
    OK(device->table->algebra->combine(&work, &d, &sum, noise));
    for (int i = 0; i < STACKED; i++) {
      for (int64_t at = 0; at < rows * cols; at++) {
        expected[i].data[at] += noise * muon_sign(at / cols, at % cols);
      }
      cr_assert(matrix_distance(stack_read(device, &d, i), expected[i]) <= allowance(d.type),
                "seed %d", seed);
    }
    cr_assert(stack_padding_intact(device, &d), "seed %d", seed);
    fixture_release();
  }
}
