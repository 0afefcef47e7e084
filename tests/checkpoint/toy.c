#include "toy.h"

#include "plan/geometry.h"

#include <string.h>
#include <xxhash.h>

static const muon_parameter parameters[TOY_PARAMETERS] = {
    {"attention", 2, .shape = {13, 20}},
    {"experts", 3, {3, 16, 10}, MUON_BF16, .split = {.blocks = 2, .interleaved = true}},
    {"mlp", 2, .shape = {80, 72}}};

static muon_tensor view(void *whole, int64_t element_bytes, const muon_piece *piece) {
  muon_tensor tensor = {.data = whole};
  int64_t stride = 1;
  for (int32_t d = piece->parameter.dims - 1; d >= 0; stride *= piece->parameter.shape[d--]) {
    tensor.strides[d] = stride;
    tensor.data = (char *)tensor.data + piece->box.offset[d] * stride * element_bytes;
  }
  return tensor;
}

muon_status toy_create(muon_world *world, const toy_options *options, toy *model) {
  const muon_world_info info = muon_world_describe(world);
  memset(model, 0, sizeof *model);
  model->world = world;
  model->count = TOY_PARAMETERS;
  for (int32_t p = 0; p < TOY_PARAMETERS; p++) {
    muon_piece *piece = &model->pieces[p];
    piece->parameter = parameters[p];
    piece->parameter.method.method = options->method;
    int64_t *shape = piece->parameter.shape;
    if (p == 1 && options->many_experts) shape[0] = 72, shape[1] = 8;
    piece->box = muon_box_whole(parameters[p].dims, shape);
    if (p < 2) {
      const int32_t axis = 2 * p;
      const int64_t side = shape[axis];
      piece->box.offset[axis] = side * info.rank / info.trainers;
      piece->box.extent[axis] = side * (info.rank + 1) / info.trainers - piece->box.offset[axis];
    }
    piece->weight = view(model->weights[p], muon_dtype_bytes(parameters[p].weight_type), piece);
    model->arrays[p] = (muon_array){parameters[p].name, (muon_element)parameters[p].weight_type,
                                    parameters[p].dims, .box = piece->box, .tensor = piece->weight};
    memcpy(model->arrays[p].shape, shape, sizeof parameters[p].shape);
  }
  if (options->alter) options->alter(model->pieces, &model->count);
  muon_config config = MUON_CONFIG_INIT;
  config.device = options->device;
  config.resources.threads = options->threads ? options->threads : 1;
  config.workspace_bytes = options->workspace_bytes;
  config.delay = options->delay;
  config.delay_after = 0;
  config.seed = options->seed;
  return muon_optimizer_create(world, &config, model->pieces, model->count, &model->optimizer);
}

muon_status toy_train(toy *model, int64_t until_step) {
  muon_group group = MUON_GROUP_INIT;
  group.lr = 0.05;
  for (; model->step < until_step; model->step++) {
    muon_gradient gradients[TOY_PARAMETERS] = {0};
    for (int32_t p = 0; p < model->count; p++) {
      uint64_t bits = XXH3_64bits_withSeed(&model->step, sizeof model->step, p);
      for (int32_t i = 0; i < TOY_ELEMENTS; i++) {
        bits = bits * 6364136223846793005U + 1442695040888963407U;
        model->gradients[p][i] = (float)(bits >> 40) * 0x1p-23F - 1;
      }
      gradients[p].tensor = view(model->gradients[p], sizeof(float), &model->pieces[p]);
    }
    const muon_step_args args = {.groups = &group, .group_count = 1, .gradients = gradients};
    MUON_TRY(muon_step(model->optimizer, &args, NULL));
  }
  return MUON_OK;
}

muon_status toy_save(toy *model, const char *directory, int32_t keep) {
  const muon_save_args args = {directory,    model->arrays,      model->count,
                               &model->step, sizeof model->step, .keep = keep};
  return muon_checkpoint_save_run(model->run, model->optimizer, &args);
}

muon_status toy_load(toy *model, const char *path, bool change_methods) {
  const muon_load_args args = {path,         model->arrays,      model->count,
                               &model->step, sizeof model->step, .change_methods = change_methods};
  return muon_checkpoint_load_run(model->run, model->optimizer, &args, false);
}

muon_status toy_digest(toy *model, uint64_t *digest) {
  enum { MAX_TRAINERS = 4 };
  const muon_world_info info = muon_world_describe(model->world);
  const muon_progress progress = muon_progress_get(model->optimizer);
  *digest = XXH3_64bits_withSeed(&progress, sizeof progress, (uint64_t)model->step);
  for (int32_t p = 0; p < model->count; p++) {
    /* Ranks leave zeros outside their boxes, so an OR joins shards, and shows unequal replicas. */
    uint32_t all[MAX_TRAINERS][TOY_ELEMENTS];
    MUON_TRY(muon_world_allgather(model->world, model->weights[p], sizeof *all, all));
    for (int32_t r = 1; r < info.trainers; r++)
      for (int32_t i = 0; i < TOY_ELEMENTS; i++) all[0][i] |= all[r][i];
    memset(all[1], 0, sizeof *all);
    const muon_state_box momentum = {model->pieces[p].parameter.name, .whole = true,
                                     .tensor.data = all[1]};
    MUON_TRY(muon_state_read(model->optimizer, &momentum, 1, NULL));
    *digest = XXH3_64bits_withSeed(all, 2 * sizeof *all, *digest);
  }
  return MUON_OK;
}
