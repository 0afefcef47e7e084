/* prepare, the factorizations, streaming_power's column passes and the rules. */
#include "device/element.h"
#include "stacks.h"

static muon_job job_for(muon_device *device, matrix gradient, muon_dtype type) {
  const int64_t ld = gradient.cols + 3;
  char *memory = device_memory(device, (gradient.rows * ld + 1) * muon_dtype_bytes(type));
  const muon_view view = {memory + muon_dtype_bytes(type), type, ld, 1};
  matrix_write(device, gradient, view.data, type, ld);
  return (muon_job){.gradient = view,
                    .gradient_scale = 0.5F,
                    .beta = 0.75F,
                    .one_minus_beta = 0.25F,
                    .eps = 1e-7F};
}

static float *momentum_for(muon_device *device, matrix values) {
  float *momentum = device_memory(device, values.rows * values.cols * (int64_t)sizeof(float));
  matrix_write(device, values, momentum, MUON_F32, values.cols);
  return momentum;
}

ON_EACH_DEVICE(prepare_advances_the_momentum_and_normalizes) {
  static const int64_t shapes[][2] = {{1, 1}, {9, 17}, {70, 1030}};
  for (int seed = 0; seed < 18; seed++) {
    random_seed(seed);
    const int64_t rows = shapes[seed % 3][0];
    const int64_t cols = shapes[seed % 3][1];
    const muon_dtype type = (muon_dtype)(seed / 3 % 3);
    const double scale = type == MUON_F16 ? 100 : seed % 2 ? 1e30 : 1e-30;
    const matrix g = matrix_rounded(matrix_scaled(scale, matrix_gaussian(rows, cols)), type);
    const matrix old = matrix_rounded(matrix_scaled(scale, matrix_gaussian(rows, cols)), MUON_F32);
    muon_job jobs[STACKED] = {job_for(device, g, type), job_for(device, g, type)};
    jobs[0].momentum = momentum_for(device, old);
    jobs[0].nesterov = random_below(2);
    const matrix momentum = matrix_sum(0.75, old, 0.125, g);
    const matrix expected[STACKED] = {
        jobs[0].nesterov ? matrix_sum(0.75, momentum, 0.125, g) : momentum, g};
    muon_work work = work_for(device, cols);
    work.jobs = jobs;

    for (int pass = 0; pass < 2; pass++) {
      const muon_stack x =
          stack_new(device, pass ? MUON_F32 : muon_half_type(device->kind), rows, cols, false);
      OK(device->table->algebra->prepare(&work, &x, 256, pass == 0));
      for (int i = 0; i < STACKED; i++) {
        const matrix wanted = matrix_scaled(256 / matrix_norm(expected[i]), expected[i]);
        const double error = matrix_norm(matrix_sum(1, stack_read(device, &x, i), -1, wanted));
        cr_assert(error <= 256 * (roundoff(x.type) + 3e-7), "seed %d, pass %d: %g", seed, pass,
                  error);
        cr_assert(flags_of(&work, i) == 0);
      }
      const matrix kept = matrix_read(device, rows, cols, jobs[0].momentum, MUON_F32, cols);
      cr_assert(matrix_distance(kept, momentum) <= 1e-6 * scale, "seed %d, pass %d", seed, pass);
      cr_assert(stack_padding_intact(device, &x));
    }
    fixture_release();
  }
}

ON_EACH_DEVICE(prepare_floors_the_norm_only_without_a_gradient) {
  const matrix tiny = matrix_scaled(1e-9, matrix_identity(1, 5));
  muon_job jobs[STACKED] = {job_for(device, matrix_zeros(1, 5), MUON_F32),
                            job_for(device, tiny, MUON_F32)};
  for (int i = 0; i < STACKED; i++) jobs[i].momentum = momentum_for(device, tiny);
  muon_work work = work_for(device, 5);
  work.jobs = jobs;
  const muon_stack x = stack_new(device, MUON_F32, 1, 5, false);
  OK(device->table->algebra->prepare(&work, &x, 1, true));
  cr_expect(fabs(stack_read(device, &x, 0).data[0] - 0.0075) < 1e-8);
  cr_expect(fabs(stack_read(device, &x, 1).data[0] - 1) < 1e-6);
}

ON_EACH_DEVICE(prepare_flags_zero_and_non_finite_input) {
  const matrix bad = matrix_gaussian(3, 40);
  AT(bad, 2, 39) = INFINITY;
  const muon_job jobs[STACKED] = {job_for(device, matrix_zeros(3, 40), MUON_F32),
                                  job_for(device, bad, MUON_BF16)};
  muon_work work = work_for(device, 40);
  work.jobs = jobs;
  const muon_stack x = stack_new(device, MUON_F32, 3, 40, false);
  OK(device->table->algebra->prepare(&work, &x, 1, true));
  cr_expect(flags_of(&work, 0) == MUON_FLAG_ZERO && flags_of(&work, 1) == MUON_FLAG_BAD_INPUT);
  for (int i = 0; i < STACKED; i++) {
    cr_expect(matrix_distance(stack_read(device, &x, i), matrix_zeros(3, 40)) == 0);
  }
}

/* Prepares two like jobs, checks x times what it owes, and returns the second job's factor. */
static float owed_for(muon_device *device, matrix g, matrix old, double expected_norm) {
  muon_job jobs[STACKED];
  const matrix momenta[STACKED] = {matrix_scaled(1000, g), old};
  for (int i = 0; i < STACKED; i++) {
    jobs[i] = job_for(device, g, MUON_F32);
    jobs[i].momentum = momentum_for(device, momenta[i]);
  }
  muon_work work = work_for(device, g.cols);
  work.jobs = jobs;
  work.owed = device_memory(device, sizeof(float[STACKED]));
  const muon_stack x = stack_new(device, MUON_F16, g.rows, g.cols, false);
  OK(device->table->algebra->prepare(&work, &x, 256, true));
  const float owed = ((float *)downloaded(device, work.owed, sizeof(float[STACKED])))[1];
  const matrix momentum = matrix_sum(0.75, old, 0.125, g);
  const matrix wanted = matrix_scaled(expected_norm / matrix_norm(momentum), momentum);
  const double error = matrix_norm(matrix_sum(owed, stack_read(device, &x, 1), -1, wanted));
  cr_expect(owed >= MUON_LEAST_OWED && owed <= MUON_MOST_OWED, "%g", owed);
  cr_expect(error <= expected_norm * roundoff(MUON_F16), "%g, owing %g", error, owed);
  const matrix kept = matrix_read(device, g.rows, g.cols, jobs[1].momentum, MUON_F32, g.cols);
  cr_expect(matrix_distance(kept, momentum) <= 1e-6 * matrix_norm(momentum));
  cr_expect(flags_of(&work, 1) == (expected_norm < 256 ? MUON_FLAG_FADED : 0) &&
            stack_padding_intact(device, &x));
  return owed;
}

Test(cuda, prepare_owes_a_factor_unless_its_guess_is_far_off, .fini = fixture_end) {
  muon_device *device = fixture_device(MUON_DEVICE_CUDA, 1);
  const matrix g = matrix_gaussian(130, 2001);
  const matrix zeros = matrix_zeros(g.rows, g.cols);
  const double scales[] = {1e-30, 1, 1e30};
  for (int64_t i = 0; i < COUNT_OF(scales); i++) {
    const matrix scaled = matrix_scaled(scales[i], g);
    const float owed = owed_for(device, scaled, scaled, 256);
    cr_expect(owed != 1 && owed > 0.9 && owed < 2.2, "%g at %g", owed, scales[i]);
  }
  /* One element that the sample misses, alone and then beside the others. */
  const matrix spike = matrix_zeros(g.rows, g.cols);
  AT(spike, 77, 1234) = 1e7;
  cr_expect(owed_for(device, spike, zeros, 256) == 1);
  cr_expect(owed_for(device, g, spike, 256) == 1);
  cr_expect(owed_for(device, g, matrix_scaled(1e-4, spike), 256) < 0.25);
  /* The floor under an idle matrix's norm. */
  const matrix faint = matrix_scaled(1e-9 / matrix_norm(g), g);
  cr_expect(owed_for(device, zeros, faint, 256 * 0.0075) == 1);
}

/* The second job has one large element, which the sample misses. */
Test(cuda, prepare_has_the_same_bits_in_one_launch_as_in_three, .fini = fixture_end) {
  muon_device *device = fixture_device(MUON_DEVICE_CUDA, 1);
  const matrix inputs[STACKED] = {matrix_gaussian(130, 2001), matrix_gaussian(130, 2001)};
  AT(inputs[1], 77, 1234) = 1e7;
  muon_stack x[2];
  float *owed[2];
  for (int with_momentum = 0; with_momentum < 2; with_momentum++) {
    muon_job jobs[STACKED];
    for (int i = 0; i < STACKED; i++) {
      jobs[i] = job_for(device, inputs[i], MUON_F32);
      jobs[i].beta = 0, jobs[i].one_minus_beta = 1;
      jobs[i].momentum = with_momentum ? momentum_for(device, inputs[i]) : NULL;
    }
    muon_work work = work_for(device, 2001);
    work.jobs = jobs;
    work.owed = device_memory(device, sizeof(float[STACKED]));
    x[with_momentum] = stack_new(device, MUON_F16, 130, 2001, false);
    OK(device->table->algebra->prepare(&work, &x[with_momentum], 256, true));
    owed[with_momentum] = downloaded(device, work.owed, sizeof(float[STACKED]));
  }
  cr_expect(owed[0][0] == owed[1][0] && owed[0][0] != 1 && owed[0][1] == 1 && owed[1][1] == 1);
  for (int i = 0; i < STACKED; i++)
    cr_expect(matrix_distance(stack_read(device, &x[0], i), stack_read(device, &x[1], i)) == 0);
}

static muon_stack square_of(muon_device *device, matrix first, matrix second) {
  const muon_stack stack = stack_new(device, MUON_F32, first.rows, first.rows, false);
  stack_write(device, &stack, 0, first);
  stack_write(device, &stack, 1, second);
  return stack;
}

static double largest_above_diagonal(matrix a) {
  double largest = 0;
  for (int64_t row = 0; row < a.rows; row++) {
    for (int64_t col = row + 1; col < a.cols; col++) largest = fmax(largest, fabs(AT(a, row, col)));
  }
  return largest;
}

ON_EACH_DEVICE(inverse_cholesky_inverts_or_flags) {
  const int64_t leaf = device->table->algebra->leaf;
  const int64_t sides[] = {1, 2, 15, 16, 33, leaf - 1, leaf};
  for (int64_t s = 0; s < COUNT_OF(sides); s++) {
    const int64_t n = sides[s];
    const matrix x = matrix_gaussian(n, 2 * n);
    const matrix good = matrix_rounded(matrix_product(x, matrix_transposed(x)), MUON_F32);
    const matrix bad = matrix_scaled(1, good);
    AT(bad, n - 1, n - 1) = s % 2 ? NAN : -1e-3;
    const muon_stack a = square_of(device, bad, good);
    const muon_stack t = stack_new(device, MUON_F32, n, n, false);
    const muon_work work = work_for(device, n);
    OK(device->table->algebra->inverse_cholesky(&work, &(muon_leaf){a, MUON_FILL_SYMMETRIC, 0, t}));
    const matrix factor = stack_read(device, &t, 1);
    const matrix unit = matrix_product(matrix_product(factor, good), matrix_transposed(factor));
    cr_assert(matrix_distance(unit, matrix_identity(n, n)) < 5e-6, "n = %ld", n);
    cr_assert(largest_above_diagonal(factor) == 0 && stack_padding_intact(device, &t), "n = %ld",
              n);
    cr_assert(flags_of(&work, 0) == MUON_FLAG_INDEFINITE && flags_of(&work, 1) == 0, "n = %ld", n);
  }
}

ON_EACH_DEVICE(householder_is_orthogonal_whatever_the_rank) {
  for (int64_t n = 1; n < 100; n += 35) {
    const matrix inputs[STACKED] = {matrix_gaussian(n, n),
                                    matrix_product(matrix_gaussian(n, 1), matrix_identity(1, n))};
    const muon_stack a = square_of(device, inputs[0], inputs[1]);
    const muon_work work = work_for(device, n);
    OK(device->table->algebra->householder(&work, &a));
    for (int i = 0; i < STACKED; i++) {
      const matrix q = stack_read(device, &a, i);
      cr_assert(matrix_distance(matrix_product(matrix_transposed(q), q), matrix_identity(n, n)) <
                1e-5);
      cr_assert(largest_above_diagonal(matrix_product(matrix_transposed(inputs[i]), q)) < 1e-4);
    }
  }
}

ON_EACH_DEVICE(shift_follows_each_largest_diagonal_element) {
  const int64_t n = 70;
  matrix inputs[STACKED];
  for (int i = 0; i < STACKED; i++) {
    inputs[i] = matrix_gaussian(n, n);
    AT(inputs[i], n - 1 - i, n - 1 - i) = 10 * (i + 1);
  }
  const muon_stack a = square_of(device, inputs[0], inputs[1]);
  const muon_work work = work_for(device, n);
  OK(device->table->algebra->shift(&work, &a, 0.1F));
  for (int i = 0; i < STACKED; i++) {
    const matrix expected = matrix_sum(1, inputs[i], i + 1, matrix_identity(n, n));
    cr_expect(matrix_distance(stack_read(device, &a, i), expected) < 1e-5);
  }
}

ON_EACH_DEVICE(reseed_replaces_vanished_columns) {
  const int64_t n = 70;
  const matrix input = matrix_gaussian(n, n);
  const matrix expected = matrix_rounded(input, MUON_F32);
  for (int64_t row = 0; row < n; row++) {
    AT(input, row, 3) *= 1e-4;
    AT(expected, row, 3) = row == 3;
    AT(expected, row, 69) = row == 69;
  }
  AT(input, 5, 69) = NAN;
  const muon_stack v = square_of(device, input, matrix_zeros(n, n));
  const muon_work work = work_for(device, n);
  OK(device->table->algebra->reseed(&work, &v));
  cr_expect(matrix_distance(stack_read(device, &v, 0), expected) == 0);
  cr_expect(matrix_distance(stack_read(device, &v, 1), matrix_identity(n, n)) == 0);
  cr_expect(flags_of(&work, 0) == 0 && flags_of(&work, 1) == MUON_FLAG_NO_BASIS);
}

ON_EACH_DEVICE(weigh_scales_columns_by_their_gains) {
  const int64_t n = 70;
  const matrix basis = matrix_orthonormal(matrix_gaussian(n, n));
  const matrix unit = matrix_identity(n, n);
  const matrix values = matrix_zeros(3, n);
  for (int64_t j = 0; j < n; j++) {
    AT(values, 0, j) = pow(0.87, (double)j);
    AT(values, 1, j) = pow(AT(values, 0, j), 2);
    AT(values, 2, j) = pow(fmax(AT(values, 0, j), 1e-3), -0.5);
  }
  const muon_stack v = square_of(device, unit, basis);
  const muon_stack gv =
      square_of(device, matrix_scaled(-1, unit), matrix_compose(basis, &AT(values, 1, 0), unit));
  const muon_stack found = stack_new(device, MUON_F32, 1, n, false);
  const muon_work work = work_for(device, n);
  OK(device->table->algebra->weigh(&work, &v, &gv, &found, (muon_gain){MUON_SPECTRAL_POWER, 0.5F}));
  cr_expect(matrix_distance(stack_read(device, &found, 0), matrix_zeros(1, n)) == 0);
  cr_expect(matrix_distance(stack_read(device, &found, 1), values) < 1e-6);
  cr_expect(matrix_distance(stack_read(device, &gv, 1),
                            matrix_compose(basis, &AT(values, 2, 0), unit)) < 1e-4);
}

/* ---- apply_updates ---- */

/* Advances the moments, and returns the normalized update. Its lines are rows. */
static matrix normalized(matrix update, matrix moments) {
  const matrix even = matrix_zeros(update.rows, update.cols);
  for (int64_t row = 0; row < update.rows; row++) {
    const double norm = matrix_norm((matrix){1, update.cols, &AT(update, row, 0)});
    moments.data[row] = 0.75 * moments.data[row] + 0.25 * norm * norm / (double)update.cols;
    for (int64_t col = 0; col < update.cols; col++)
      AT(even, row, col) = AT(update, row, col) / (sqrt(moments.data[row]) + 1e-8);
  }
  return matrix_scaled(matrix_norm(update) / matrix_norm(even), even);
}

static matrix stepped(const muon_job *job, matrix weight, matrix update) {
  if (job->rules.hyperball) {
    const double radius = matrix_norm(weight);
    const matrix moved = matrix_sum(1, weight, job->rate * radius / matrix_norm(update), update);
    return matrix_scaled(radius / matrix_norm(moved), moved);
  }
  const matrix moved = matrix_scaled(job->rate, update);
  for (int64_t i = 0; i < weight.rows * weight.cols; i++) {
    const bool spared = job->rules.cautious && weight.data[i] * update.data[i] < 0;
    moved.data[i] += (spared ? 1 : job->decay) * weight.data[i];
  }
  return moved;
}

/* `lines` is 0 without NorMuon, 1 for rows and 2 for columns. */
static void check_rules(muon_device *device, int64_t rows, int64_t cols, int lines, muon_job job) {
  const matrix weight = matrix_rounded(matrix_gaussian(rows, cols), MUON_F32);
  matrix update = matrix_rounded(matrix_gaussian(rows, cols), MUON_F16);
  const matrix moments = matrix_zeros(1, lines == 2 ? cols : rows);
  for (int64_t i = 0; i < moments.cols; i++) moments.data[i] = (double)random_below(8);
  const int64_t ld = cols + 3 * random_below(2);
  job.update = (muon_view){device_memory(device, 2 * rows * cols), MUON_F16, cols, 1};
  job.weight = (muon_view){device_memory(device, 4 * rows * ld), MUON_F32, ld, 1};
  job.rules.moments = lines ? momentum_for(device, moments) : NULL;
  job.rules.by_columns = lines == 2;
  job.update_squares = random_below(2) ? device_memory(device, sizeof(double)) : NULL;
  matrix_write(device, update, job.update.data, MUON_F16, cols);
  matrix_write(device, weight, job.weight.data, MUON_F32, ld);
  const int64_t spare_bytes = 4 * muon_round_up(rows + cols, 8);
  const muon_work work = {device, 1, &job, .spare = device_memory(device, spare_bytes),
                          .spare_bytes = spare_bytes};
  OK(device->table->algebra->apply_updates(&work, rows, cols));

  if (lines == 1) update = normalized(update, moments);
  if (lines == 2) update = matrix_transposed(normalized(matrix_transposed(update), moments));
  const matrix wanted = stepped(&job, weight, update);
  const matrix got = matrix_read(device, rows, cols, job.weight.data, MUON_F32, ld);
  const double rounding = lines ? roundoff(MUON_F16) : 0;
  cr_expect(matrix_norm(matrix_sum(1, got, -1, wanted)) <=
                1e-6 * matrix_norm(weight) + (1e-6 + rounding / 4) * matrix_norm(update),
            "%ld x %ld with lines %d", rows, cols, lines);
  if (lines)
    cr_expect(matrix_distance(
                  matrix_read(device, 1, moments.cols, job.rules.moments, MUON_F32, moments.cols),
                  moments) < 1e-5);
  if (!job.update_squares) return;
  const double squares = *(double *)downloaded(device, job.update_squares, sizeof squares);
  cr_expect(fabs(sqrt(squares) / matrix_norm(update) - 1) <= 1e-9 + rounding);
}

ON_EACH_DEVICE(the_rules_follow_their_formulas_on_any_shape) {
  static const int64_t shapes[][2] = {{1, 1}, {9, 17}, {35, 1100}, {1100, 40}};
  for (int seed = 0; seed < 36; seed++) {
    random_seed(seed);
    const muon_update_rules rules = {NULL, 0.75F, 0.25F, .cautious = seed / 12 == 1,
                                     .hyperball = seed / 12 == 2};
    check_rules(device, shapes[seed % 4][0], shapes[seed % 4][1], seed % 3,
                (muon_job){.decay = 0.5F, .rate = -0.125F, .rules = rules});
    fixture_release();
  }
}
