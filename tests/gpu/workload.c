/* Runs workloads on the CUDA device through the public calls, for tests/gpu/predict.
 *
 *   gpu-workload CALL:METHOD[@FLOOR]:COUNTxROWSxCOLS...
 *   gpu-workload --shapes CONFIG.json       lists the ROWS COLS of a model's matrices instead
 *   gpu-workload                            prints the device's name
 *
 * CALL is `orthogonalize`, on bf16, or `step`, on one fp32 parameter, or the name of a rule or
 * `metrics` for a step with that. With `@bf16` after it, the parameter is bf16. Each workload runs
 * twice, and one line gives the times at which the second run began and ended, by the launch log's
 * clock. */
#include "device/algebra.h"
#include "device/startup.h"
#include "format/model_file.h"
#include "optimizer/optimizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct workload {
  muon_method_options method;
  int64_t shape[3];
  muon_device *device; /* for the tensors */
  muon_event *event;
  void *tensors[2]; /* input and output, or gradient and weight */
} workload;

static muon_status drain(const workload *w) {
  MUON_TRY(w->device->table->event_record(w->device, w->event));
  return w->device->table->event_wait(w->device, w->event, 60000);
}

/* Random signs, since a GPU multiplies regular data with less power, and so at a higher clock. */
static muon_status make_tensors(workload *w, muon_dtype type) {
  const int64_t area = w->shape[1] * w->shape[2];
  const muon_work work = {.device = w->device, .count = w->shape[0]};
  for (int i = 0; i < 2; i++) {
    MUON_TRY(w->device->table->allocate(
        w->device, MUON_SPACE_DEVICE, work.count * area * muon_dtype_bytes(type), &w->tensors[i]));
    const muon_stack stack = {w->tensors[i], type,        false, w->shape[1],
                              w->shape[2],   w->shape[2], area};
    MUON_TRY(w->device->table->algebra->combine(&work, &stack, &(muon_sum){0}, 1));
  }
  return drain(w);
}

static muon_status run_twice(const workload *w, muon_status (*call)(void *, const void *),
                             void *object, const void *args) {
  MUON_TRY(call(object, args));
  MUON_TRY(drain(w));
  const double start = muon_seconds();
  MUON_TRY(call(object, args));
  const double queued = muon_seconds();
  MUON_TRY(drain(w));
  printf("{\"start\": %.9f, \"queued\": %.9f, \"end\": %.9f, \"device\": \"%s\"}\n", start, queued,
         muon_seconds(), w->device->name);
  return MUON_OK;
}

static muon_status orthogonalize_once(void *object, const void *args) {
  return muon_orthogonalize(object, args);
}

static muon_status step_once(void *object, const void *args) {
  return muon_step(object, args, NULL);
}

static muon_status orthogonalize(workload *w, const muon_config *config) {
  MUON_TRY(make_tensors(w, MUON_BF16));
  const muon_orthogonalize_args args = {.count = w->shape[0],
                                        .rows = w->shape[1],
                                        .cols = w->shape[2],
                                        .type = MUON_BF16,
                                        .input.data = w->tensors[0],
                                        .output.data = w->tensors[1],
                                        .method = w->method};
  muon_orthogonalizer *orthogonalizer = NULL;
  MUON_TRY(muon_orthogonalizer_create(config, &orthogonalizer));
  const muon_status status = run_twice(w, orthogonalize_once, orthogonalizer, &args);
  muon_orthogonalizer_destroy(orthogonalizer);
  return status;
}

typedef struct step_kind {
  const char *call;
  muon_parameter rules;
  bool metrics; /* they have been asked for */
} step_kind;

static const step_kind STEPS[] = {{"step"},
                                  {"metrics", .metrics = true},
                                  {"normuon_rows", {.normalize = MUON_NORMALIZE_ROWS}},
                                  {"normuon", {.normalize = MUON_NORMALIZE_LONG_SIDE}},
                                  {"cautious", {.cautious = true}},
                                  {"hyperball", {.hyperball = true}},
                                  {"bf16_momentum", {.momentum_type = MUON_BF16}}};

static muon_status step(workload *w, const muon_config *config, const step_kind *kind,
                        muon_dtype type) {
  MUON_TRY(make_tensors(w, type));
  muon_piece piece = {kind->rules, .whole = true, .weight.data = w->tensors[1]};
  piece.parameter.weight_type = piece.parameter.gradient_type = type;
  piece.parameter.name = "experts";
  piece.parameter.dims = 3;
  memcpy(piece.parameter.shape, w->shape, sizeof w->shape);
  piece.parameter.method = w->method;
  const muon_step_args args = {.groups = &(muon_group)MUON_GROUP_INIT,
                               .group_count = 1,
                               .gradients = &(muon_gradient){.tensor.data = w->tensors[0]}};
  muon_world *world = NULL;
  muon_optimizer *optimizer = NULL;
  MUON_TRY(muon_world_create_linked(NULL, NULL, &world));
  MUON_TRY(muon_optimizer_create(world, config, &piece, 1, &optimizer));
  optimizer->engine->stepper.hyperball.checked =
      true; /* in a dry run every weight reads as zeros */
  const muon_metrics *metrics = NULL;
  int64_t count = 0;
  if (kind->metrics) MUON_TRY(muon_metrics_gather(optimizer, 1, NULL, &metrics, &count));
  MUON_TRY(run_twice(w, step_once, optimizer, &args));
  return muon_world_destroy(world);
}

static muon_status run(workload *w, char *text) {
  char *type = strsep(&text, ":");
  const char *call = strsep(&type, "@");
  char *floor = strsep(&text, ":");
  const char *method = strsep(&floor, "@");
  for (int i = 0; i < 3; i++) w->shape[i] = text ? strtol(strsep(&text, "x"), NULL, 10) : 0;
  const step_kind *steps = NULL;
  for (size_t i = 0; i < sizeof STEPS / sizeof *STEPS; i++)
    if (strcmp(call, STEPS[i].call) == 0) steps = &STEPS[i];
  MUON_REQUIRE((steps || strcmp(call, "orthogonalize") == 0) && w->shape[0] > 0 &&
                   w->shape[1] > 0 && w->shape[2] > 0 && w->shape[2] % 8 == 0,
               "a workload is CALL:METHOD[@FLOOR]:COUNTxROWSxCOLS, with COLS a multiple of 8");
  MUON_TRY(muon_method_parse(method, &w->method.method));
  w->method.floor = floor ? strtod(floor, NULL) : 0;
  const muon_config config = {.size = sizeof config, .device = MUON_DEVICE_CUDA};
  MUON_TRY(steps ? step(w, &config, steps, type ? MUON_BF16 : MUON_F32)
                 : orthogonalize(w, &config));
  for (int i = 0; i < 2; i++)
    w->device->table->release(w->device, MUON_SPACE_DEVICE, w->tensors[i]);
  return MUON_OK;
}

/* A failure ends the process, which releases the GPU. */
static muon_status run_all(char **words) {
  workload w = {0};
  muon_startup_may_trust = true; /* a dry run computes nothing, so it could pass no test */
  MUON_TRY(muon_device_open(MUON_DEVICE_CUDA, &(muon_resources){0}, &w.device));
  MUON_TRY(w.device->table->event_create(w.device, &w.event));
  if (!*words) puts(w.device->name);
  while (*words) MUON_TRY(run(&w, *words++));
  return MUON_OK;
}

static muon_status list_shapes(const char *path) {
  muon_model model;
  MUON_TRY(muon_model_read(path, 0, &model));
  for (int64_t i = 0; i < model.weight_count; i++) {
    const muon_parameter p = muon_weight_parameter(&model.weights[i], &(muon_parameter){0});
    for (int32_t block = 0; block < muon_parameter_blocks(&p); block++) {
      int64_t rows = 0;
      int64_t cols = 0;
      muon_parameter_block_shape(&p, block, &rows, &cols);
      printf("%ld %ld\n", rows, cols);
    }
  }
  muon_model_destroy(&model);
  return MUON_OK;
}

int main(int argc, char **argv) {
  const bool lists = argc == 3 && strcmp(argv[1], "--shapes") == 0;
  const muon_status status = lists ? list_shapes(argv[2]) : run_all(argv + 1);
  if (status != MUON_OK) fprintf(stderr, "gpu-workload: %s\n", muon_last_error());
  return status != MUON_OK;
}
