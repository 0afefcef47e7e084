/* The methods alone: muon_orthogonalize(). */
#include "base/box.h"
#include "method/method.h"
#include "optimizer/config.h"
#include "optimizer/sizes.h"
#include "plan/schedule.h"

#include <stdlib.h>

#define MAX_BATCH 1024
#define WAIT_MS (INT64_C(30) * 60 * 1000)

struct muon_orthogonalizer {
  muon_device *device;
  int64_t cap_bytes; /* 0: the default, raised for a matrix that needs more */
  void *workspace;
  int64_t workspace_bytes;
  int32_t *flags;
  muon_event *event;
  muon_job jobs[MAX_BATCH];
};

void muon_orthogonalizer_destroy(muon_orthogonalizer *orthogonalizer) {
  if (!orthogonalizer) return;
  muon_device *device = orthogonalizer->device;
  if (device) {
    device->table->release(device, MUON_SPACE_DEVICE, orthogonalizer->workspace);
    device->table->release(device, MUON_SPACE_PINNED, orthogonalizer->flags);
    device->table->event_destroy(device, orthogonalizer->event);
    device->table->close(device);
  }
  free(orthogonalizer);
}

static muon_status set_up(muon_orthogonalizer *self, const muon_config *config) {
  self->cap_bytes = config->workspace_bytes;
  MUON_TRY(muon_device_open(config->device, &config->resources, &self->device));
  const muon_device_table *table = self->device->table;
  void *flags = NULL;
  MUON_TRY(table->allocate(self->device, MUON_SPACE_PINNED, MAX_BATCH * sizeof(int32_t), &flags));
  self->flags = flags;
  return table->event_create(self->device, &self->event);
}

muon_status muon_orthogonalizer_create(const muon_config *config,
                                       muon_orthogonalizer **orthogonalizer) {
  MUON_REQUIRE(orthogonalizer, "the orthogonalizer's output pointer is NULL");
  *orthogonalizer = NULL;
  muon_config own;
  MUON_TRY(muon_config_read(config, &own));
  config = &own;
  MUON_REQUIRE(config->workspace_bytes >= 0, "workspace_bytes is %ld; it must not be negative",
               config->workspace_bytes);
  muon_orthogonalizer *self = NULL;
  MUON_NEW(self, 1);
  const muon_status status = set_up(self, config);
  if (status == MUON_OK) {
    *orthogonalizer = self;
  } else {
    muon_orthogonalizer_destroy(self);
  }
  return status;
}

static int64_t bytes_for(const muon_device *device, const muon_recipe *recipe, int64_t count) {
  const muon_footprint footprint = muon_recipe_footprint(device, recipe, count);
  return footprint.kept_bytes + footprint.scratch_bytes;
}

/* Finds the fewest batches under the cap, makes them even, and grows the workspace to hold it. */
static muon_status make_room(muon_orthogonalizer *self, const muon_recipe *recipe, int64_t count,
                             int64_t *batch) {
  muon_device *device = self->device;
  const int64_t one = bytes_for(device, recipe, 1);
  const int64_t per_thread = bytes_for(device, recipe, device->threads);
  const int64_t usual = muon_default_cap(device->kind, per_thread);
  const int64_t cap = self->cap_bytes ? self->cap_bytes : muon_max(usual, one);
  MUON_REQUIRE(one <= cap, "workspace_bytes is %ld, but one %ld x %ld matrix needs %ld", cap,
               recipe->rows, recipe->cols, one);
  *batch = muon_min(count, MAX_BATCH);
  while (bytes_for(device, recipe, *batch) > cap) --*batch;
  *batch = muon_ceil_div(count, muon_max(muon_ceil_div(count, muon_max(*batch, 1)), 1));

  const int64_t bytes = bytes_for(device, recipe, *batch);
  if (bytes <= self->workspace_bytes) return MUON_OK;
  device->table->release(device, MUON_SPACE_DEVICE, self->workspace);
  self->workspace = NULL;
  self->workspace_bytes = 0;
  MUON_TRY(device->table->allocate(device, MUON_SPACE_DEVICE, bytes, &self->workspace));
  self->workspace_bytes = bytes;
  return MUON_OK;
}

static bool is_dense(const muon_tensor *tensor) { return muon_strides_dense(3, tensor->strides); }

static muon_view matrix_view(const muon_orthogonalize_args *args, const muon_tensor *tensor,
                             int64_t matrix) {
  const int64_t dense[3] = {args->rows * args->cols, args->cols, 1};
  const int64_t *strides = is_dense(tensor) ? dense : tensor->strides;
  return (muon_view){(char *)tensor->data + matrix * strides[0] * muon_dtype_bytes(args->type),
                     args->type, strides[1], strides[2]};
}

static muon_status run_batch(muon_orthogonalizer *self, const muon_orthogonalize_args *args,
                             const muon_recipe *recipe, int64_t first, int64_t count,
                             muon_outcome *outcome) {
  for (int64_t i = 0; i < count; i++) {
    self->jobs[i] = (muon_job){.gradient = matrix_view(args, &args->input, first + i),
                               .gradient_scale = 1,
                               .update = matrix_view(args, &args->output, first + i)};
  }
  const int64_t kept_bytes = muon_recipe_footprint(self->device, recipe, count).kept_bytes;
  const muon_batch batch = {.recipe = recipe,
                            .jobs = self->jobs,
                            .count = count,
                            .kept = self->workspace,
                            .scratch = (char *)self->workspace + kept_bytes,
                            .flags = self->flags,
                            .event = self->event};
  MUON_TRY(muon_batch_start(self->device, &batch));
  return muon_batch_finish(self->device, &batch, WAIT_MS, outcome);
}

static muon_status check_arguments(const muon_orthogonalize_args *args) {
  const int64_t bytes = muon_dtype_bytes(args->type);
  MUON_REQUIRE(args->count <= MUON_MAX_ELEMENTS / (args->rows * args->cols),
               "%ld matrices of %ld x %ld have more than %lld elements", args->count, args->rows,
               args->cols, MUON_MAX_ELEMENTS);
  MUON_REQUIRE(args->input.data && args->output.data, "the input or the output is NULL");
  /* Tensors with gaps may interleave, so only their first elements can be compared. */
  const int64_t span =
      is_dense(&args->input) && is_dense(&args->output) ? args->count * args->rows * args->cols : 1;
  MUON_REQUIRE(labs((intptr_t)args->input.data - (intptr_t)args->output.data) >= span * bytes,
               "the output must not overlap the input");
  MUON_REQUIRE(((uintptr_t)args->input.data | (uintptr_t)args->output.data) % (size_t)bytes == 0,
               "the input and the output must be aligned to their %ld-byte elements", bytes);
  const muon_view first = matrix_view(args, &args->output, 0);
  MUON_REQUIRE((args->count == 1 || matrix_view(args, &args->output, 1).data != first.data) &&
                   (args->rows == 1 || first.row_stride) && (args->cols == 1 || first.col_stride),
               "the output has a stride of 0, so its elements overlap");
  return MUON_OK;
}

static muon_status orthogonalize(muon_orthogonalizer *orthogonalizer,
                                 const muon_orthogonalize_args *args) {
  MUON_REQUIRE(args->type == MUON_F32 || args->type == MUON_BF16 || args->type == MUON_F16,
               "the type is %d, which does not exist", (int)args->type);
  MUON_REQUIRE(args->count >= 0 && args->rows >= 0 && args->cols >= 0,
               "the shape is [%ld, %ld, %ld]; no size may be negative", args->count, args->rows,
               args->cols);
  muon_device *device = orthogonalizer->device;
  muon_recipe recipe;
  MUON_TRY(muon_recipe_resolve_for(&args->method, device->kind, muon_max(args->rows, 1),
                                   muon_max(args->cols, 1), args->count, &recipe));
  if (args->count == 0 || args->rows == 0 || args->cols == 0) return MUON_OK;
  MUON_TRY(check_arguments(args));

  int64_t batch = 0;
  muon_outcome outcome = {0};
  MUON_TRY(device->table->use_stream(device, args->stream));
  MUON_TRY(make_room(orthogonalizer, &recipe, args->count, &batch));
  for (int64_t first = 0; first < args->count; first += batch) {
    MUON_TRY(run_batch(orthogonalizer, args, &recipe, first, muon_min(batch, args->count - first),
                       &outcome));
  }
  MUON_REQUIRE(outcome.dropped == 0,
               "%ld of %ld matrices are not finite or gave a result that is not; their outputs are "
               "zero, and the others are correct",
               outcome.dropped, args->count);
  return MUON_OK;
}

muon_status muon_orthogonalize_sized(muon_orthogonalizer *orthogonalizer,
                                     const muon_orthogonalize_args *args, const muon_sizes *sizes) {
  MUON_REQUIRE(orthogonalizer && args, "the orthogonalizer or its arguments are NULL");
  MUON_TRY(muon_sizes_check(sizes));
  muon_orthogonalize_args own;
  muon_orthogonalize_args_read(args, sizes, &own);
  return orthogonalize(orthogonalizer, &own);
}

#undef muon_orthogonalize
muon_status muon_orthogonalize(muon_orthogonalizer *orthogonalizer,
                               const muon_orthogonalize_args *args) {
  return muon_orthogonalize_sized(orthogonalizer, args, &muon_first_sizes);
}
