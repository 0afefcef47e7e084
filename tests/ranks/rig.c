#include "ranks/rig.h"

#include "device/element.h"

#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Thread_local char rig_context[256];

void rig_fail(const char *file, int line, const char *format, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "FAILED %s:%d: %s: %s\n", file, line, rig_context, text);
  _Exit(1);
}

void *rig_allocate(int64_t count, size_t size) {
  void *memory = muon_allocate(count, size);
  EXPECT(memory, "out of memory");
  return memory;
}

uint64_t random_next(uint64_t *state) { /* SplitMix64 */
  uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
  z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
  return z ^ z >> 31;
}

int64_t random_below(uint64_t *state, int64_t bound) {
  return (int64_t)(random_next(state) % (uint64_t)bound);
}

float *random_values(uint64_t seed, int64_t count, muon_dtype type) {
  float *values = rig_allocate(count, sizeof *values);
  for (int64_t i = 0; i < count; i++) {
    union {
      float single;
      uint16_t half;
    } stored;
    muon_store(&stored, type, 0, (float)random_below(&seed, 1 << 24) / (1 << 23) - 1);
    values[i] = muon_load(&stored, type, 0);
  }
  return values;
}

buffer buffer_create(const test_rig *rig, muon_dtype type, int32_t dims, muon_box box,
                     uint64_t arrangement) {
  buffer b = {.type = type, .dims = dims, .box = box};
  if (muon_box_elements(dims, &box) == 0) return b;
  const bool dense = arrangement == 0;
  int32_t order[MUON_MAX_DIMS] = {0};
  for (int32_t d = 0; d < dims; d++) {
    const int64_t other = dense ? d : random_below(&arrangement, d + 1);
    order[d] = order[other];
    order[other] = d;
  }
  int64_t stride = dense ? 1 : 1 + (random_below(&arrangement, 4) == 0);
  for (int32_t i = dims - 1; i >= 0; i--) {
    b.tensor.strides[order[i]] = stride;
    stride *= box.extent[order[i]] + (dense ? 0 : random_below(&arrangement, 2));
  }
  b.span = stride + 1;
  const int64_t size = muon_dtype_bytes(type);
  OK(rig->device->table->allocate(rig->device, MUON_SPACE_DEVICE, b.span * size, &b.memory));
  b.tensor.data = (char *)b.memory + size;
  return b;
}

void buffer_destroy(const test_rig *rig, buffer *b) {
  rig->device->table->release(rig->device, MUON_SPACE_DEVICE, b->memory);
}

static void transfer(const test_rig *rig, void *to, const void *from, int64_t bytes) {
  const muon_device_table *table = rig->device->table;
  muon_event *event = NULL;
  OK(table->event_create(rig->device, &event));
  OK(table->transfer(rig->device, to, from, bytes));
  OK(table->event_record(rig->device, event));
  OK(table->event_wait(rig->device, event, 60000));
  table->event_destroy(rig->device, event);
}

/* Where the box's element `i` lies in the buffer, and in the whole array. */
static void locate(const buffer *b, const int64_t *shape, int64_t i, int64_t *own,
                   int64_t *global) {
  *own = 1;
  *global = 0;
  int64_t stride = 1;
  for (int32_t d = b->dims - 1; d >= 0; stride *= shape[d--]) {
    *own += i % b->box.extent[d] * b->tensor.strides[d];
    *global += (i % b->box.extent[d] + b->box.offset[d]) * stride;
    i /= b->box.extent[d];
  }
}

void buffer_write(const test_rig *rig, const buffer *b, const int64_t *shape, const float *whole) {
  if (!b->memory) return;
  void *host = rig_allocate(b->span, sizeof(float));
  for (int64_t i = 0; i < b->span; i++) muon_store(host, b->type, i, NAN);
  for (int64_t i = 0, own = 0, global = 0; whole && i < muon_box_elements(b->dims, &b->box); i++) {
    locate(b, shape, i, &own, &global);
    muon_store(host, b->type, own, whole[global]);
  }
  transfer(rig, b->memory, host, b->span * muon_dtype_bytes(b->type));
  free(host);
}

void buffer_read(const test_rig *rig, const buffer *b, const int64_t *shape, float *whole) {
  if (!b->memory) return;
  void *host = rig_allocate(b->span, sizeof(float));
  transfer(rig, host, b->memory, b->span * muon_dtype_bytes(b->type));
  for (int64_t i = 0, own = 0, global = 0; i < muon_box_elements(b->dims, &b->box); i++) {
    locate(b, shape, i, &own, &global);
    whole[global] = muon_load(host, b->type, own);
    muon_store(host, b->type, own, NAN);
  }
  for (int64_t i = 0; i < b->span; i++) {
    EXPECT(isnan(muon_load(host, b->type, i)), "memory between the elements was written");
  }
  free(host);
}

int64_t parameter_elements(const muon_parameter *parameter) {
  const muon_box whole = muon_box_whole(parameter->dims, parameter->shape);
  return muon_box_elements(parameter->dims, &whole);
}

static const float JORDAN[3] = {3.4445F, -4.7750F, 2.0315F};

muon_parameter jordan_matrix(const char *name, int64_t rows, int64_t cols) {
  return (muon_parameter){.name = name,
                          .dims = 2,
                          .shape = {rows, cols},
                          .method = {.steps = 5, .coefficient_count = 1, .coefficients = JORDAN}};
}

double jordan_gain(double sigma) {
  for (int i = 0; i < 5; i++)
    sigma *= JORDAN[0] + sigma * sigma * (JORDAN[1] + sigma * sigma * JORDAN[2]);
  return sigma;
}

model *model_create(const test_rig *rig) {
  model *m = rig_allocate(1, sizeof *m);
  m->rig = rig;
  m->world = rig->world;
  m->config = rig->config;
  m->groups[0] = m->groups[1] = (muon_group){.lr = 1, .eps = 1e-7};
  return m;
}

void model_destroy(model *m) {
  OK(muon_optimizer_destroy(m->optimizer));
  for (int32_t i = 0; i < m->count; i++) {
    buffer_destroy(m->rig, &m->weights[i]);
    buffer_destroy(m->rig, &m->momenta[i]);
    buffer_destroy(m->rig, &m->second_moments[i]);
    buffer_destroy(m->rig, &m->gradient_buffers[i]);
  }
  free(m);
}

int32_t model_add(model *m, muon_parameter parameter, muon_box box, uint64_t arrangement) {
  EXPECT(m->count < MOST_PIECES, "too many pieces");
  const int32_t i = m->count++;
  m->weights[i] = buffer_create(m->rig, parameter.weight_type, parameter.dims, box, arrangement);
  m->gradient_buffers[i] =
      buffer_create(m->rig, parameter.gradient_type, parameter.dims, box, 3 * arrangement);
  m->pieces[i] = (muon_piece){.parameter = parameter, .box = box, .weight = m->weights[i].tensor};
  float *zeros = rig_allocate(parameter_elements(&parameter), sizeof *zeros);
  buffer_write(m->rig, &m->weights[i], parameter.shape, zeros);
  if (m->holders) {
    m->momenta[i] =
        buffer_create(m->rig, parameter.momentum_type, parameter.dims, box, 5 * arrangement);
    m->pieces[i].momentum = m->momenta[i].tensor;
    buffer_write(m->rig, &m->momenta[i], parameter.shape, zeros);
    const int64_t room = parameter.normalize ? muon_box_elements(parameter.dims, &box) : 0;
    m->second_moments[i] = buffer_create(m->rig, MUON_F32, 1, muon_box_whole(1, &room), 0);
    buffer_write(m->rig, &m->second_moments[i], &room, zeros);
  }
  free(zeros);
  return i;
}

int32_t model_add_chunk(model *m, muon_parameter parameter, int32_t axis) {
  muon_box box = muon_box_whole(parameter.dims, parameter.shape);
  if (axis >= 0) {
    const int64_t chunk = muon_ceil_div(parameter.shape[axis], m->rig->trainers);
    box.offset[axis] = muon_min(chunk * m->rig->rank, parameter.shape[axis]);
    box.extent[axis] = muon_min(chunk, parameter.shape[axis] - box.offset[axis]);
  }
  return model_add(m, parameter, box, 0);
}

muon_config model_config(const model *m) {
  muon_config config = m->config;
  if (config.early && config.device == MUON_DEVICE_CUDA) config.transport = MUON_TRANSPORT_STAGED;
  return config;
}

muon_status model_start(model *m) {
  const muon_config config = model_config(m);
  return muon_optimizer_create(m->world, &config, m->pieces, m->count, &m->optimizer);
}

void model_set_gradient(model *m, int32_t piece, const float *whole) {
  const muon_parameter *p = &m->pieces[piece].parameter;
  buffer_write(m->rig, &m->gradient_buffers[piece], p->shape, whole);
  m->gradients[piece] = (muon_gradient){m->gradient_buffers[piece].tensor, !whole};
  if (!whole && p->cut != MUON_CUT_PASSIVE) m->gradients[piece] = (muon_gradient){0};
}

muon_step_args model_args(model *m) {
  return (muon_step_args){.groups = m->groups,
                          .group_count = 2,
                          .gradients = m->gradients,
                          .loss_scale = m->loss_scale,
                          .active = m->active};
}

muon_status model_step(model *m) {
  const muon_step_args args = model_args(m);
  return muon_step(m->optimizer, &args, &m->verdict);
}

void model_expect(const model *m, int32_t piece, const buffer *b, const float *whole,
                  double tolerance, const char *file, int line) {
  const muon_parameter *p = &m->pieces[piece].parameter;
  const int64_t count = parameter_elements(p);
  float *actual =
      memcpy(rig_allocate(count, sizeof *actual), whole, (size_t)count * sizeof *actual);
  buffer_read(m->rig, b, p->shape, actual);
  for (int64_t i = 0; i < count; i++) {
    if (muon_bits(actual[i]) == muon_bits(whole[i])) continue;
    if (tolerance > 0 && fabsf(actual[i] - whole[i]) <= tolerance) continue;
    rig_fail(file, line, "'%s'[%ld] is %.9g, not %.9g", p->name, i, actual[i], whole[i]);
  }
  free(actual);
}

void model_read_state(model *m, const char *name, muon_field field, int32_t dims,
                      const int64_t *shape, float *whole) {
  buffer b = buffer_create(m->rig, MUON_F32, dims, muon_box_whole(dims, shape),
                           1 + (uint64_t)m->rig->rank);
  buffer_write(m->rig, &b, shape, NULL);
  const muon_state_box box = {.name = name, .field = field, .whole = true, .tensor = b.tensor};
  OK(muon_state_read(m->optimizer, &box, 1, NULL));
  buffer_read(m->rig, &b, shape, whole);
  buffer_destroy(m->rig, &b);
}

muon_stats model_totals(model *m) {
  const int32_t ranks = m->rig->trainers + m->rig->services;
  muon_stats *all = rig_allocate(ranks, sizeof *all);
  muon_stats total = {0};
  OK(muon_stats_gather(m->optimizer, all));
  for (const muon_stats *s = all; s < all + ranks; s++) {
    total.owned_matrices += s->owned_matrices;
    total.state_bytes += s->state_bytes;
    total.orthogonalized += s->orthogonalized;
    total.sent_bytes += s->sent_bytes;
    total.received_bytes += s->received_bytes;
    total.workspace_bytes = muon_max(total.workspace_bytes, s->workspace_bytes);
  }
  free(all);
  return total;
}

folder folder_create(const test_rig *rig) {
  folder own = {"saves-XXXXXX"};
  folder *all = rig_allocate(rig->trainers, sizeof *all);
  EXPECT(rig->rank > 0 || mkdtemp(own.path), "cannot make a folder");
  OK(muon_world_allgather(rig->world, &own, sizeof own, all));
  own = all[0];
  free(all);
  return own;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
  (void)status, (void)type, (void)place;
  return remove(path);
}

void folder_destroy(const test_rig *rig, const folder *f) {
  EXPECT(rig->rank > 0 || nftw(f->path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0,
         "cannot remove %s", f->path);
}
