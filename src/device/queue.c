/* See queue.h. A patch has up to six dimensions. Those that all its memories allow are merged, and
 * loops take the rest down to two. */
#include "device/queue.h"

enum { FROM, TO, INDEX, MOMENTUM, WALKS };

typedef struct dimension {
  int64_t extent;
  int64_t strides[WALKS];
} dimension;

static void run(muon_queue *queue) {
  muon_device *device = queue->device;
  if (queue->status == MUON_OK && queue->count > 0) {
    queue->status = queue->measures ? device->table->measure(device, queue->regions, queue->count,
                                                             queue->measures)
                                    : device->table->blend(device, queue->regions, queue->count);
  }
  if (queue->status == MUON_OK && queue->momentum_count > 0)
    queue->status = device->table->momentum(device, queue->momentum_regions, queue->momentum_count);
  queue->count = queue->momentum_count = 0;
}

muon_status muon_queue_flush(muon_queue *queue) {
  run(queue);
  const muon_status status = queue->status;
  queue->status = MUON_OK;
  queue->measures = NULL;
  return status;
}

static bool continues(const dimension *outer, const dimension *inner) {
  for (int w = 0; w < WALKS; w++) {
    if (outer->strides[w] != inner->strides[w] * inner->extent) return false;
  }
  return true;
}

/* The patch's dimensions, innermost first for walk `lead`, merged wherever all walks allow it. */
static int simplify(const muon_patch *patch, const muon_walk walks[WALKS], int lead,
                    dimension dims[MUON_PATCH_DIMS]) {
  int count = 0;
  for (int32_t d = 0; d <= patch->dims; d++) {
    if (patch->extent[d] == 1) continue;
    const dimension next = {patch->extent[d],
                            {walks[FROM].strides[d], walks[TO].strides[d], walks[INDEX].strides[d],
                             walks[MOMENTUM].strides[d]}};
    int i = count++;
    for (; i > 0 && dims[i - 1].strides[lead] > next.strides[lead]; i--) dims[i] = dims[i - 1];
    dims[i] = next;
  }
  int merged = 0;
  for (int i = 0; i < count; i++) {
    if (merged > 0 && continues(&dims[i], &dims[merged - 1])) {
      dims[merged - 1].extent *= dims[i].extent;
    } else {
      dims[merged++] = dims[i];
    }
  }
  while (merged < 2) dims[merged++] = (dimension){1, {1, 1, 1, 1}};
  return merged;
}

static muon_view view_at(const muon_storage *store, int64_t offset, const dimension dims[2],
                         int walk) {
  char *data = store->data ? (char *)store->data + offset * muon_dtype_bytes(store->type) : NULL;
  return (muon_view){data, store->type, dims[1].strides[walk], dims[0].strides[walk]};
}

/* Loops over the shortest dimension until a rectangle is left. */
static void emit(muon_queue *queue, const muon_move *move, const dimension *dims, int count,
                 const int64_t offsets[WALKS]) {
  if (count == 2 && move->stage) {
    if (queue->momentum_count == MUON_QUEUE_REGIONS) run(queue);
    muon_momentum_region *region = &queue->momentum_regions[queue->momentum_count++];
    *region = *move->stage;
    region->rows = dims[1].extent;
    region->cols = dims[0].extent;
    region->gradient = view_at(&move->from, offsets[FROM], dims, FROM);
    region->momentum = view_at(&move->momentum, offsets[MOMENTUM], dims, MOMENTUM);
    region->x = view_at(&move->to, offsets[TO], dims, TO);
    region->index = offsets[INDEX];
    region->index_row_stride = dims[1].strides[INDEX];
    region->index_col_stride = dims[0].strides[INDEX];
    return;
  }
  if (count == 2) {
    if (queue->count == MUON_QUEUE_REGIONS) run(queue);
    queue->regions[queue->count++] =
        (muon_region){.rows = dims[1].extent,
                      .cols = dims[0].extent,
                      .from = view_at(&move->from, offsets[FROM], dims, FROM),
                      .to = view_at(&move->to, offsets[TO], dims, TO),
                      .from_scale = move->from_scale,
                      .to_scale = move->to_scale,
                      .index = offsets[INDEX],
                      .index_row_stride = dims[1].strides[INDEX],
                      .index_col_stride = dims[0].strides[INDEX],
                      .keyed = move->keyed_shape != NULL,
                      .cautious = move->cautious,
                      .key = move->key,
                      .tally = move->tally};
    return;
  }
  int shortest = 0;
  for (int i = 1; i < count; i++) {
    if (dims[i].extent <= dims[shortest].extent) shortest = i;
  }
  dimension rest[MUON_PATCH_DIMS] = {0};
  for (int i = 0; i < count - 1; i++) rest[i] = dims[i + (i >= shortest)];
  for (int64_t i = 0; i < dims[shortest].extent; i++) {
    int64_t moved[WALKS];
    for (int w = 0; w < WALKS; w++) moved[w] = offsets[w] + i * dims[shortest].strides[w];
    emit(queue, move, rest, count - 1, moved);
  }
}

static muon_walk walk_of(const muon_storage *store, const muon_patch *patch, int64_t packed) {
  if (!store->data) return (muon_walk){0};
  if (store->box) return muon_patch_in_box(patch, store->box, store->strides);
  if (store->area) return muon_patch_in_area(patch, store->area);
  muon_walk walk = muon_patch_packed(patch);
  walk.offset = packed;
  return walk;
}

int64_t muon_queue_add(muon_queue *queue, const muon_area *area, const muon_box *box,
                       const muon_move *move) {
  muon_patch patches[MUON_MAX_PATCHES];
  const int32_t count = muon_area_patches(area, box, patches);
  int64_t elements = 0;
  for (const muon_patch *patch = patches; patch < patches + count; patch++) {
    muon_walk walks[WALKS] = {walk_of(&move->from, patch, elements),
                              walk_of(&move->to, patch, elements)};
    walks[MOMENTUM] = walk_of(&move->momentum, patch, elements);
    if (move->keyed_shape) {
      const muon_box whole = muon_box_whole(area->dims, move->keyed_shape);
      walks[INDEX] = muon_patch_in_box(patch, &whole, NULL);
    }
    if (move->stage && move->stage->rates.in_bf16) walks[INDEX] = muon_patch_in_area(patch, area);
    dimension dims[MUON_PATCH_DIMS];
    const int dim_count = simplify(patch, walks,
                                   move->momentum.data ? MOMENTUM
                                   : move->to.data     ? TO
                                                       : FROM,
                                   dims);
    const int64_t offsets[WALKS] = {walks[FROM].offset, walks[TO].offset, walks[INDEX].offset,
                                    walks[MOMENTUM].offset};
    emit(queue, move, dims, dim_count, offsets);
    elements += muon_patch_elements(patch);
  }
  return elements;
}

void muon_queue_zero(muon_queue *queue, void *floats, int64_t count) {
  if (queue->count == MUON_QUEUE_REGIONS) run(queue);
  queue->regions[queue->count++] =
      (muon_region){.rows = 1, .cols = count, .to = {floats, MUON_F32, count, 1}};
}

muon_status muon_queue_wait(muon_queue *queue) {
  muon_device *device = queue->device;
  MUON_TRY(device->table->event_record(device, queue->event));
  return device->table->event_wait(device, queue->event, queue->timeout_ms);
}

muon_status muon_queue_resume(const muon_queue *queue) {
  return queue->device->table->use_stream(queue->device, queue->device->stream);
}

muon_status muon_queue_allocate(const muon_queue *queue, muon_space space, int64_t bytes,
                                void *pointer) {
  return bytes > 0 ? queue->device->table->allocate(queue->device, space, bytes, pointer) : MUON_OK;
}

void muon_queue_release(const muon_queue *queue, muon_space space, void *memory) {
  if (memory) queue->device->table->release(queue->device, space, memory);
}

muon_status muon_queue_clear(const muon_queue *queue, void *memory, int64_t bytes) {
  return memory && bytes > 0 ? queue->device->table->zero(queue->device, memory, bytes) : MUON_OK;
}

muon_status muon_queue_download(muon_queue *queue, muon_tally *to, const muon_tally *from,
                                int64_t count) {
  if (count == 0) return MUON_OK;
  MUON_TRY(queue->device->table->transfer(queue->device, to, from, count * (int64_t)sizeof *to));
  return muon_queue_wait(queue);
}

muon_status muon_queue_fetch(muon_queue *queue, int64_t first, int64_t count) {
  return muon_queue_download(queue, queue->host_tallies + first, queue->tallies + first, count);
}

muon_status muon_queue_open(muon_device *device, int64_t tallies, int64_t timeout_ms,
                            muon_queue *queue) {
  const int64_t bytes = (tallies + 1) * (int64_t)sizeof(muon_tally);
  queue->device = device;
  queue->timeout_ms = timeout_ms;
  MUON_TRY(device->table->use_stream(device, NULL));
  MUON_TRY(device->table->event_create(device, &queue->event));
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_DEVICE, bytes, &queue->tallies));
  MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_PINNED, bytes, &queue->host_tallies));
  return muon_queue_clear(queue, queue->tallies, bytes);
}

void muon_queue_close(muon_queue *queue) {
  if (!queue->device) return;
  muon_queue_release(queue, MUON_SPACE_DEVICE, queue->tallies);
  muon_queue_release(queue, MUON_SPACE_PINNED, queue->host_tallies);
  queue->device->table->event_destroy(queue->device, queue->event);
  queue->device->table->close(queue->device);
}
