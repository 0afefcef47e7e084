/* See box_io.h. No copy of a whole box is ever made. */
#include "checkpoint/box_io.h"

#include "device/element.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef MUON_XXH_DISPATCH
#include <xxh_x86dispatch.h> /* the same hash, with AVX2 or AVX-512 */
#endif

/* On the host, what is read stays in a core's own cache until it is hashed, and a write is long
 * enough to keep a disk busy. From a GPU each chunk costs a wait, and all that it spans must
 * travel. */
enum { READ_BYTES = 512 << 10, WRITE_BYTES = 2 << 20, DEVICE_CHUNK_BYTES = 64 << 20 };

/* Some elements in memory or in a file. Offsets and strides count bytes. */
typedef struct {
  int32_t dims;
  muon_element type;
  int64_t element_bytes;
  int64_t offset;
  int64_t extent[MUON_MAX_DIMS];
  int64_t strides[MUON_MAX_DIMS];
} lattice;

/* `part`, in storage that holds `box` with the given strides, or densely if they are NULL. */
static lattice lattice_of(const muon_array *item, const muon_box *box, const int64_t *strides,
                          const muon_box *part) {
  lattice l = {
      .dims = item->dims, .type = item->type, .element_bytes = muon_element_bytes(item->type)};
  for (int64_t d = l.dims - 1, dense = 1; d >= 0; dense *= box->extent[d--]) {
    l.extent[d] = part->extent[d];
    l.strides[d] = (strides ? strides[d] : dense) * l.element_bytes;
    l.offset += (part->offset[d] - box->offset[d]) * l.strides[d];
  }
  return l;
}

static int64_t span_bytes(const lattice *l) {
  int64_t bytes = l->element_bytes;
  for (int32_t d = 0; d < l->dims; d++) bytes += (l->extent[d] - 1) * l->strides[d];
  return bytes;
}

/* Whether the dimensions from `first` on are one run of memory. */
static bool is_dense(const lattice *l, int32_t first) {
  int64_t bytes = l->element_bytes;
  for (int32_t d = l->dims - 1; d >= first; bytes *= l->extent[d--]) {
    if (l->extent[d] > 1 && l->strides[d] != bytes) return false;
  }
  return true;
}

static bool is_float(muon_element type) { return type <= MUON_ELEMENT_F64; }

bool muon_elements_convert(muon_element from, muon_element to) {
  return is_float(from) && is_float(to);
}

static double value_at(const char *data, muon_element type) {
  return type == MUON_ELEMENT_F64 ? *(const double *)data : muon_load(data, (muon_dtype)type, 0);
}

/* Rounds to nearest, by way of fp32 as PyTorch does. */
static void set_value(char *data, muon_element type, double value) {
  if (type == MUON_ELEMENT_F64) {
    *(double *)data = value;
  } else {
    muon_store(data, (muon_dtype)type, 0, (float)value);
  }
}

static muon_status check_range(const muon_bytes *chunk, const muon_stored *stored,
                               muon_element wanted) {
  for (int64_t at = 0; at < chunk->size; at += muon_element_bytes(stored->type)) {
    _Alignas(double) char converted[sizeof(double)];
    const double value = value_at(chunk->data + at, stored->type);
    set_value(converted, wanted, value);
    MUON_CHECK(!isfinite(value) || isfinite(value_at(converted, wanted)), MUON_ERROR_MISMATCH,
               "%s has the value %g, which %s cannot hold", stored->name, value,
               muon_element_name(wanted));
  }
  return MUON_OK;
}

static void copy(char *to, const lattice *target, const char *from, const lattice *source,
                 int32_t d) {
  if (target->type != source->type && d == target->dims) {
    _Alignas(double) char converted[sizeof(double)];
    set_value(converted, target->type, value_at(from, source->type));
    memcpy(to, converted, (size_t)target->element_bytes);
    return;
  }
  if (target->type == source->type && is_dense(target, d) && is_dense(source, d)) {
    int64_t bytes = target->element_bytes;
    while (d < target->dims) bytes *= target->extent[d++];
    memcpy(to, from, (size_t)bytes);
    return;
  }
  const int64_t to_stride = target->strides[d], from_stride = source->strides[d];
  const bool last = d + 1 == target->dims && target->type == source->type;
  for (int64_t i = 0; i < target->extent[d]; i++, to += to_stride, from += from_stride) {
    if (last) {
      memcpy(to, from, (size_t)target->element_bytes);
    } else {
      copy(to, target, from, source, d + 1);
    }
  }
}

static bool on_host(const muon_box_io *io, const muon_array *item) {
  return item->host || io->queue->device->kind == MUON_DEVICE_CPU;
}

/* Steps through `box` in row-major order, in chunks that each are one stretch of a dense array of
 * it. `*done` counts elements, from 0. */
static bool next_chunk(const muon_box_io *io, const muon_array *item, const muon_box *box,
                       int64_t host_bytes, int64_t *done, muon_box *chunk) {
  if (*done == muon_box_elements(item->dims, box)) return false;
  int64_t room =
      (on_host(io, item) ? host_bytes : DEVICE_CHUNK_BYTES) / muon_element_bytes(item->type);
  *chunk = *box;
  for (int64_t d = item->dims - 1, rest = *done; d >= 0; rest /= box->extent[d--]) {
    const int64_t start = rest % box->extent[d];
    chunk->offset[d] += start;
    chunk->extent[d] = muon_min(box->extent[d] - start, muon_max(room, 1));
    room /= box->extent[d];
  }
  *done += muon_box_elements(item->dims, chunk);
  return true;
}

static muon_status transfer(muon_box_io *io, void *to, const void *from, int64_t bytes) {
  muon_device *device = io->queue->device;
  MUON_TRY(device->table->transfer(device, to, from, bytes));
  return muon_queue_wait(io->queue);
}

/* Points to a host copy of the chunk's elements, dense. */
static muon_status gather(muon_box_io *io, const muon_array *item, const muon_box *chunk,
                          const char **data, int64_t *bytes) {
  const lattice held = lattice_of(item, &item->box, item->tensor.strides, chunk);
  const lattice dense = lattice_of(item, chunk, NULL, chunk);
  *data = (const char *)item->tensor.data + held.offset;
  *bytes = span_bytes(&dense);
  if (!on_host(io, item)) {
    MUON_TRY(muon_bytes_resize(&io->mirror, span_bytes(&held)));
    MUON_TRY(transfer(io, io->mirror.data, *data, io->mirror.size));
    *data = io->mirror.data;
  }
  if (is_dense(&held, 0)) return MUON_OK;
  MUON_TRY(muon_bytes_resize(&io->chunk, *bytes));
  copy(io->chunk.data, &dense, *data, &held, 0);
  *data = io->chunk.data;
  return MUON_OK;
}

static muon_status hash_start(muon_box_io *io) {
  if (!io->hash) io->hash = XXH3_createState();
  MUON_CHECK(io->hash, MUON_ERROR_MEMORY, "out of host memory for a checksum");
  XXH3_64bits_reset(io->hash);
  return MUON_OK;
}

muon_status muon_box_io_write(muon_box_io *io, const muon_array *item, muon_file *file,
                              uint64_t *checksum) {
  muon_box chunk;
  MUON_TRY(hash_start(io));
  for (int64_t done = 0; next_chunk(io, item, &item->box, WRITE_BYTES, &done, &chunk);) {
    const char *data = NULL;
    int64_t bytes = 0;
    MUON_TRY(gather(io, item, &chunk, &data, &bytes));
    XXH3_64bits_update(io->hash, data, (size_t)bytes);
    if (file) MUON_TRY(muon_file_append(file, data, bytes));
  }
  *checksum = XXH3_64bits_digest(io->hash);
  return MUON_OK;
}

muon_status muon_box_io_hash(muon_box_io *io, const muon_file *file, const muon_stored *stored,
                             muon_element wanted, uint64_t *checksum) {
  MUON_TRY(hash_start(io));
  for (int64_t done = 0; done < stored->bytes; done += READ_BYTES) {
    MUON_TRY(muon_bytes_resize(&io->chunk, muon_min(READ_BYTES, stored->bytes - done)));
    MUON_TRY(muon_file_read(file, stored->offset + done, io->chunk.size, io->chunk.data));
    XXH3_64bits_update(io->hash, io->chunk.data, (size_t)io->chunk.size);
    if (wanted != stored->type) MUON_TRY(check_range(&io->chunk, stored, wanted));
  }
  *checksum = XXH3_64bits_digest(io->hash);
  return MUON_OK;
}

static muon_status read_to_host(muon_box_io *io, const muon_file *file, const lattice *stored,
                                char *data, const lattice *held) {
  const bool direct = stored->type == held->type && is_dense(stored, 0) && is_dense(held, 0);
  const int64_t bytes = span_bytes(stored);
  if (!direct) MUON_TRY(muon_bytes_resize(&io->chunk, bytes));
  char *landing = direct ? data : io->chunk.data;
  MUON_TRY(muon_file_read(file, stored->offset, bytes, landing));
  if (io->hashes_reads) XXH3_64bits_update(io->hash, landing, (size_t)bytes);
  if (!direct) copy(data, held, landing, stored, 0);
  return MUON_OK;
}

static muon_status read_to_device(muon_box_io *io, const muon_file *file, const lattice *stored,
                                  char *data, const lattice *held) {
  muon_bytes *mirror = &io->mirror;
  MUON_TRY(muon_bytes_resize(mirror, span_bytes(held)));
  /* What lies between strided elements must go back as it was. */
  if (!is_dense(held, 0)) MUON_TRY(transfer(io, mirror->data, data, mirror->size));
  MUON_TRY(read_to_host(io, file, stored, mirror->data, held));
  return transfer(io, data, mirror->data, mirror->size);
}

muon_status muon_box_io_read(muon_box_io *io, const muon_file *file, const muon_stored *stored,
                             const muon_box *box, const muon_array *item, uint64_t *checksum) {
  muon_box chunk;
  const muon_array saved = {.type = stored->type, .dims = item->dims};
  io->hashes_reads = checksum;
  if (checksum) MUON_TRY(hash_start(io));
  for (int64_t done = 0; next_chunk(io, item, box, READ_BYTES, &done, &chunk);) {
    muon_box common;
    if (!muon_box_intersect(item->dims, &chunk, &item->box, &common)) continue;
    lattice in_file = lattice_of(&saved, box, NULL, &common);
    in_file.offset += stored->offset;
    const lattice held = lattice_of(item, &item->box, item->tensor.strides, &common);
    char *data = (char *)item->tensor.data + held.offset;
    MUON_TRY(on_host(io, item) ? read_to_host(io, file, &in_file, data, &held)
                               : read_to_device(io, file, &in_file, data, &held));
  }
  if (checksum) *checksum = XXH3_64bits_digest(io->hash);
  return MUON_OK;
}

void muon_box_io_destroy(muon_box_io *io) {
  free(io->chunk.data);
  free(io->mirror.data);
  XXH3_freeState(io->hash);
}
