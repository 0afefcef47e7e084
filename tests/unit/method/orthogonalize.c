/* The public orthogonalizer. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static muon_status orthogonalize_once(const muon_config *config,
                                      const muon_orthogonalize_args *args) {
  muon_orthogonalizer *orthogonalizer = NULL;
  OK(muon_orthogonalizer_create(config, &orthogonalizer));
  const muon_status status = muon_orthogonalize(orthogonalizer, args);
  muon_orthogonalizer_destroy(orthogonalizer);
  return status;
}

/* Five matrices lie side by side in one array, under a cap that holds two. */
ON_EACH_DEVICE(a_strided_stack_goes_in_batches_and_a_bad_matrix_spoils_no_other) {
  const int64_t count = 5;
  const int64_t rows = 70;
  const int64_t cols = 81;
  for (int m = 0; m < METHOD_COUNT; m++) {
    const muon_dtype type = (muon_dtype)(m % 3);
    const int64_t bytes = muon_dtype_bytes(type);
    const muon_orthogonalize_args args = {
        .count = count,
        .rows = rows,
        .cols = cols,
        .type = type,
        .input = {device_memory(device, count * rows * cols * bytes), {cols, count * cols, 1}},
        .output = {device_memory(device, count * rows * cols * bytes), {0}},
        .method.method = all_methods[m]};
    matrix inputs[5];
    for (int64_t i = 0; i < count; i++) {
      inputs[i] = matrix_rounded(matrix_gaussian(rows, cols), type);
      if (i == 3) AT(inputs[i], 69, 80) = m % 2 ? NAN : INFINITY;
      matrix_write(device, inputs[i], (char *)args.input.data + i * cols * bytes, type,
                   count * cols);
    }
    const muon_recipe recipe = recipe_for(device, args.method, rows, cols);
    const muon_footprint two = muon_recipe_footprint(device, &recipe, 2);
    const muon_config config = {.size = sizeof config,
                                .device = device->kind,
                                .workspace_bytes = two.kept_bytes + two.scratch_bytes};
    cr_expect(orthogonalize_once(&config, &args) == MUON_ERROR_ARGUMENT);
    cr_expect(strstr(muon_last_error(), "1 of 5 matrices are not finite"), "%s", muon_last_error());
    for (int64_t i = 0; i < count; i++) {
      const matrix actual = matrix_read(
          device, rows, cols, (char *)args.output.data + i * rows * cols * bytes, type, cols);
      const matrix expected =
          i == 3 ? matrix_zeros(rows, cols) : run_method(device, args.method, inputs[i]);
      cr_expect(matrix_distance(actual, expected) <= (i == 3 ? 0 : 5e-3), "method %d, matrix %ld",
                m, i);
    }
  }
}

static void *counting_allocate(void *context, int64_t bytes) {
  int64_t *largest = context;
  *largest = muon_max(*largest, bytes);
  return aligned_alloc(64, (size_t)muon_round_up(bytes, 64));
}

static void plain_release(void *context, void *memory) {
  (void)context;
  free(memory);
}

ON_HOST(orthogonalizer, the_workspace_grows_under_the_cap_and_no_further) {
  int64_t largest = 0;
  muon_config config = MUON_CONFIG_INIT;
  config.device = MUON_DEVICE_CHECKING;
  config.workspace_bytes = 1 << 17;
  config.resources.allocator = (muon_allocator){&largest, counting_allocate, plain_release};
  muon_orthogonalizer *orthogonalizer = NULL;
  OK(muon_orthogonalizer_create(&config, &orthogonalizer));
  muon_orthogonalize_args args = {.count = 1,
                                  .rows = 8,
                                  .cols = 16,
                                  .input.data = host_memory(1 << 20),
                                  .output.data = host_memory(1 << 20)};
  OK(muon_orthogonalize(orthogonalizer, &args));
  cr_expect(largest > 0 && largest < 1 << 13);
  args.count = 2000;
  OK(muon_orthogonalize(orthogonalizer, &args));
  cr_expect(largest > 1 << 16 && largest <= 1 << 17);
  args.count = 1;
  args.rows = args.cols = 200;
  cr_expect(muon_orthogonalize(orthogonalizer, &args) == MUON_ERROR_ARGUMENT);
  cr_expect(strstr(muon_last_error(), "one 200 x 200 matrix needs"));
  muon_orthogonalizer_destroy(orthogonalizer);
}

Test(orthogonalizer, bad_arguments_are_refused_by_name) {
  static float memory[32];
  const muon_tensor in = {memory, {0}};
  const muon_tensor out = {memory + 16, {0}};
  const struct {
    muon_orthogonalize_args args;
    const char *cause;
  } cases[] = {
      {{.count = 1, .rows = -2, .cols = 2, .input = in, .output = out}, "negative"},
      {{.count = INT64_MAX, .rows = 2, .cols = 2, .input = in, .output = out}, "more than"},
      {{.count = 1, .rows = 2, .cols = 2, .type = (muon_dtype)5}, "type is 5"},
      {{.count = 1, .rows = 2, .cols = 2, .input = in}, "NULL"},
      {{.count = 1, .rows = 2, .cols = 2, .input = in, .output = in}, "overlap"},
      {{.count = 2, .rows = 3, .cols = 3, .input = in, .output = out}, "overlap"},
      {{.count = 1, .rows = 2, .cols = 2, .input = in, .output = {memory + 16, {0, 0, 1}}},
       "stride of 0"},
      {{.count = 1, .rows = 2, .cols = 2, .input = {(char *)memory + 1, {0}}, .output = out},
       "aligned"}};
  for (int64_t i = 0; i < COUNT_OF(cases); i++) {
    const muon_status status = orthogonalize_once(NULL, &cases[i].args);
    cr_expect(status == MUON_ERROR_ARGUMENT && strstr(muon_last_error(), cases[i].cause),
              "wanted '%s', got '%s'", cases[i].cause, muon_last_error());
  }
  OK(orthogonalize_once(NULL, &(muon_orthogonalize_args){.count = 3, .cols = 2}));
  muon_orthogonalizer *orthogonalizer = NULL;
  cr_expect(muon_orthogonalizer_create(&(muon_config){0}, &orthogonalizer) && !orthogonalizer);
}
