/* Tiny matrices, which the CPU takes many at a time. Their names start with `bits_depend` or
 * `singular_values`, so these tests also run as on a processor without our kernels. */
#include "harness.h"

#include <math.h>

enum { COUNT = 37 }; /* two groups of lanes and part of a third */

static const int64_t shapes[][2] = {{1, 1},   {1, 19},  {40, 1},  {2, 2},   {3, 4},  {4, 4},
                                    {7, 3},   {5, 5},   {6, 129}, {11, 10}, {9, 17}, {24, 24},
                                    {25, 23}, {1, 700}, {555, 3}, {2, 2100}};
static const muon_method_options forms[] = {{0}, {.floor = 2.3e-5}, {.tolerance = 0.001F}};

static matrix steep(int64_t rows, int64_t cols) {
  const double last = pow(10, random_uniform(-4, 0));
  return with_spectrum(rows, cols, (double[]){1, sqrt(last), last}, 3);
}

ON_HOST(cpu, singular_values_of_tiny_matrices_follow_the_fraction) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 1);
  for (int64_t s = 0; s < COUNT_OF(shapes) * COUNT_OF(forms); s++) {
    const int64_t *shape = shapes[s / COUNT_OF(forms)];
    const muon_recipe recipe = recipe_for(device, forms[s % COUNT_OF(forms)], shape[0], shape[1]);
    matrix inputs[COUNT];
    muon_job jobs[COUNT];
    for (int i = 0; i < COUNT; i++) {
      inputs[i] = matrix_rounded(steep(shape[0], shape[1]), MUON_F32);
      jobs[i] = job_for(device, inputs[i]);
    }
    const muon_outcome outcome = run_jobs(device, &recipe, jobs, COUNT);
    cr_expect(outcome.redone == 0 && outcome.dropped == 0, "case %ld", s);
    for (int i = 0; i < COUNT; i++) {
      const svd input = matrix_svd(inputs[i]);
      for (int64_t k = 0; k < input.count; k++)
        input.values[k] = rational_value(&recipe, input.values[k]);
      const matrix error = matrix_sum(1, update_of(device, &recipe, &jobs[i]), -1,
                                      matrix_compose(input.left, input.values, input.right));
      cr_expect(matrix_spectral_norm(error) < 0.02, "case %ld, matrix %d is off by %g", s, i,
                matrix_spectral_norm(error));
    }
    fixture_release();
  }
}

/* The matrices follow each other in memory, and some are too unusual for the lanes. */
static matrix mixed_stack(int64_t rows, int64_t cols) {
  static const double scales[COUNT] = {[2] = 1e-30, [15] = 1e30, [16] = NAN, [20] = 1e-41};
  const matrix stack = matrix_gaussian(COUNT * rows, cols);
  for (int64_t i = 0; i < stack.rows * cols; i++) {
    const int64_t index = i / (rows * cols);
    stack.data[i] *= index == COUNT - 1 ? 0 : scales[index] != 0 ? scales[index] : 1;
  }
  return stack;
}

static muon_job job_in(muon_job stack, int64_t index, int64_t elements) {
  stack.gradient.data = (float *)stack.gradient.data + index * elements;
  stack.update.data = (float *)stack.update.data + index * elements;
  return stack;
}

ON_HOST(cpu, bits_depend_on_no_other_matrix_of_a_tiny_batch) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 2);
  for (int64_t s = 0; s < COUNT_OF(shapes) * COUNT_OF(forms); s++) {
    const int64_t rows = shapes[s / COUNT_OF(forms)][0], cols = shapes[s / COUNT_OF(forms)][1];
    const muon_recipe recipe = recipe_for(device, forms[s % COUNT_OF(forms)], rows, cols);
    const matrix x = mixed_stack(rows, cols);
    const muon_job alone = job_for(device, x), together = job_for(device, x);
    for (int i = 0; i < COUNT; i++) {
      const muon_job job = job_in(alone, i, rows * cols);
      cr_expect(run_jobs(device, &recipe, &job, 1).dropped == (i == 16), "case %ld", s);
    }
    /* A matrix by itself, and two series. */
    static const int32_t listed[] = {0, 1, 21, 22, COUNT - 1};
    muon_job jobs[COUNT_OF(listed)];
    for (int i = 0; i < COUNT_OF(listed); i++) {
      jobs[i] = job_in(together, listed[i], rows * cols);
      jobs[i].unlisted_before = listed[i] - i;
    }
    muon_batch batch = batch_for(device, &recipe, jobs, COUNT);
    batch.unlisted = COUNT - COUNT_OF(listed);
    muon_outcome outcome = {0};
    OK(muon_batch_start(device, &batch));
    OK(muon_batch_finish(device, &batch, 60000, &outcome));
    cr_expect(outcome.dropped == 1, "case %ld", s);
    const matrix expected = matrix_read(device, x.rows, cols, alone.update.data, MUON_F32, cols);
    const matrix actual = matrix_read(device, x.rows, cols, together.update.data, MUON_F32, cols);
    cr_expect(matrix_distance(actual, expected) == 0, "case %ld", s);
    fixture_release();
  }
}
