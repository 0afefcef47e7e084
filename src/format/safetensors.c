#include "format/safetensors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read and written as they lie");

#define LENGTH_BYTES ((int64_t)sizeof(uint64_t))

static const struct {
  const char *name;
  int64_t bytes;
} elements[] = {
    [MUON_ELEMENT_F32] = {"F32", 4},         [MUON_ELEMENT_BF16] = {"BF16", 2},
    [MUON_ELEMENT_F16] = {"F16", 2},         [MUON_ELEMENT_F64] = {"F64", 8},
    [MUON_ELEMENT_I64] = {"I64", 8},         [MUON_ELEMENT_I32] = {"I32", 4},
    [MUON_ELEMENT_I16] = {"I16", 2},         [MUON_ELEMENT_I8] = {"I8", 1},
    [MUON_ELEMENT_U64] = {"U64", 8},         [MUON_ELEMENT_U32] = {"U32", 4},
    [MUON_ELEMENT_U16] = {"U16", 2},         [MUON_ELEMENT_U8] = {"U8", 1},
    [MUON_ELEMENT_BOOL] = {"BOOL", 1},       [MUON_ELEMENT_F8_E4M3] = {"F8_E4M3", 1},
    [MUON_ELEMENT_F8_E5M2] = {"F8_E5M2", 1},
};

const char *muon_element_name(muon_element type) {
  return (size_t)type < sizeof elements / sizeof *elements ? elements[type].name : NULL;
}

int64_t muon_element_bytes(muon_element type) { return elements[type].bytes; }

int64_t muon_shape_elements(int32_t dims, const int64_t *shape) {
  /* An empty side does not excuse the others, since strides are their products. */
  int64_t product = 1;
  bool empty = false;
  for (int32_t d = 0; d < dims; d++) {
    if (shape[d] < 0 || shape[d] > MUON_MAX_ELEMENTS / product) return -1;
    product *= muon_max(shape[d], 1);
    empty |= shape[d] == 0;
  }
  return empty ? 0 : product;
}

muon_status muon_json_decode(const char *path, const char *text, int64_t bytes, json_t **json) {
  json_error_t error;
  errno = 0;
  *json = json_loadb(text, (size_t)bytes, JSON_REJECT_DUPLICATES, &error);
  /* jansson reports most failed allocations as bad syntax. */
  MUON_CHECK(*json || errno != ENOMEM, MUON_ERROR_MEMORY, "out of host memory to read %s", path);
  MUON_CHECK(*json, MUON_ERROR_FILE, "%s is damaged: %s, at byte %d of its JSON", path, error.text,
             error.position);
  return MUON_OK;
}

typedef struct {
  muon_bytes *text;
  muon_status status; /* jansson goes on after some failed writes */
} json_sink;

static int append_json(const char *data, size_t bytes, void *context) {
  json_sink *sink = context;
  if (sink->status == MUON_OK) sink->status = muon_bytes_append(sink->text, data, (int64_t)bytes);
  return sink->status == MUON_OK ? 0 : -1;
}

muon_status muon_json_encode(const json_t *json, muon_bytes *text) {
  json_sink sink = {.text = text};
  const int failed = json_dump_callback(json, append_json, &sink, JSON_COMPACT);
  MUON_CHECK(!failed && sink.status == MUON_OK, MUON_ERROR_MEMORY, "out of host memory for JSON");
  return MUON_OK;
}

void muon_json_add(json_t **container, const char *key, json_t *value) {
  if ((key ? json_object_set_new(*container, key, value)
           : json_array_append_new(*container, value)) == 0)
    return;
  json_decref(*container);
  *container = NULL;
}

json_t *muon_json_of_integers(const int64_t *values, int64_t count) {
  json_t *json = json_array();
  for (int64_t i = 0; i < count; i++) muon_json_add(&json, NULL, json_integer(values[i]));
  return json;
}

bool muon_json_to_integers(const json_t *json, int64_t count, int64_t *values) {
  if (!json_is_array(json) || json_array_size(json) != (size_t)count) return false;
  for (int64_t i = 0; i < count; i++) {
    const json_t *item = json_array_get(json, (size_t)i);
    values[i] = json_integer_value(item);
    if (!json_is_integer(item) || values[i] < 0) return false;
  }
  return true;
}

json_t *muon_stored_describe(const muon_stored *tensor) {
  json_t *json = json_object();
  muon_json_add(&json, "dtype", json_string(muon_element_name(tensor->type)));
  muon_json_add(&json, "shape", muon_json_of_integers(tensor->shape, tensor->dims));
  return json;
}

muon_status muon_stored_parse(const char *path, const json_t *json, muon_stored *tensor) {
  const char *type = json_string_value(json_object_get(json, "dtype"));
  const json_t *shape = json_object_get(json, "shape");
  MUON_CHECK(type, MUON_ERROR_FILE, "%s is damaged: %s has no dtype", path, tensor->name);
  tensor->type = 0;
  while (muon_element_name(tensor->type) && strcmp(muon_element_name(tensor->type), type) != 0)
    tensor->type++;
  MUON_CHECK(muon_element_name(tensor->type), MUON_ERROR_FILE, "%s: %s has the unknown dtype %s",
             path, tensor->name, type);

  MUON_CHECK(json_array_size(shape) <= MUON_MAX_DIMS, MUON_ERROR_FILE,
             "%s: %s has %zu dimensions; the limit is %d", path, tensor->name,
             json_array_size(shape), MUON_MAX_DIMS);
  tensor->dims = (int32_t)json_array_size(shape);
  MUON_CHECK(muon_json_to_integers(shape, tensor->dims, tensor->shape), MUON_ERROR_FILE,
             "%s is damaged: %s has no valid shape", path, tensor->name);
  const int64_t count = muon_shape_elements(tensor->dims, tensor->shape);
  MUON_CHECK(count >= 0, MUON_ERROR_FILE, "%s: %s is past the limit of %lld elements", path,
             tensor->name, MUON_MAX_ELEMENTS);
  tensor->bytes = count * muon_element_bytes(tensor->type);
  return MUON_OK;
}

static muon_status read_header(muon_safetensors *archive, int64_t *data_start) {
  const muon_file *file = &archive->file;
  uint64_t length = 0;
  MUON_TRY(muon_file_read(file, 0, LENGTH_BYTES, &length));
  MUON_CHECK(length <= MUON_MAX_HEADER_BYTES, MUON_ERROR_FILE,
             "%s claims a header of %lu bytes; the limit is %d", file->path, length,
             MUON_MAX_HEADER_BYTES);
  *data_start = LENGTH_BYTES + (int64_t)length;
  MUON_CHECK(*data_start <= file->bytes, MUON_ERROR_FILE, "%s is truncated inside its header",
             file->path);
  char *text = NULL;
  MUON_NEW(text, *data_start);
  muon_status status = muon_file_read(file, 0, *data_start, text);
  archive->header_checksum = XXH3_64bits(text, (size_t)*data_start);
  if (status == MUON_OK)
    status = muon_json_decode(file->path, text + LENGTH_BYTES, (int64_t)length, &archive->header);
  free(text);
  return status;
}

static muon_status parse_tensor(const muon_file *file, int64_t data_start, const json_t *json,
                                muon_stored *tensor) {
  int64_t range[2];
  MUON_TRY(muon_stored_parse(file->path, json, tensor));
  MUON_CHECK(muon_json_to_integers(json_object_get(json, "data_offsets"), 2, range) &&
                 range[1] - range[0] == tensor->bytes,
             MUON_ERROR_FILE, "%s is damaged: the offsets of %s do not fit its shape", file->path,
             tensor->name);
  MUON_CHECK(range[1] <= file->bytes - data_start, MUON_ERROR_FILE,
             "%s is truncated: it ends before %s does", file->path, tensor->name);
  tensor->offset = data_start + range[0];
  return MUON_OK;
}

static int by_offset(const void *left, const void *right) {
  const muon_stored *a = left, *b = right;
  return a->offset != b->offset ? MUON_COMPARE(a->offset, b->offset)
                                : MUON_COMPARE(a->bytes, b->bytes);
}

static int by_name(const void *left, const void *right) {
  return strcmp(((const muon_stored *)left)->name, ((const muon_stored *)right)->name);
}

static muon_status check_no_gaps(muon_safetensors *archive, int64_t end) {
  qsort(archive->tensors, (size_t)archive->count, sizeof(muon_stored), by_offset);
  for (int64_t i = 0; i < archive->count; i++) {
    MUON_CHECK(archive->tensors[i].offset == end, MUON_ERROR_FILE,
               "%s is damaged: %s overlaps another tensor or follows a gap", archive->file.path,
               archive->tensors[i].name);
    end += archive->tensors[i].bytes;
  }
  MUON_CHECK(end == archive->file.bytes, MUON_ERROR_FILE,
             "%s is damaged: %ld bytes follow its last tensor", archive->file.path,
             archive->file.bytes - end);
  return MUON_OK;
}

muon_status muon_safetensors_open(const char *path, muon_safetensors *archive) {
  int64_t data_start = 0;
  *archive = (muon_safetensors){0};
  MUON_TRY(muon_file_open(path, &archive->file));
  MUON_TRY(read_header(archive, &data_start));
  MUON_CHECK(json_is_object(archive->header), MUON_ERROR_FILE,
             "%s is damaged: its header is not a JSON object", path);
  MUON_NEW(archive->tensors, (int64_t)json_object_size(archive->header));
  const char *name = NULL;
  json_t *json = NULL;
  json_object_foreach(archive->header, name, json) {
    if (strcmp(name, "__metadata__") == 0) continue;
    muon_stored *tensor = &archive->tensors[archive->count++];
    tensor->name = name;
    MUON_TRY(parse_tensor(&archive->file, data_start, json, tensor));
  }
  MUON_TRY(check_no_gaps(archive, data_start));
  qsort(archive->tensors, (size_t)archive->count, sizeof(muon_stored), by_name);
  return MUON_OK;
}

void muon_safetensors_close(muon_safetensors *archive) {
  muon_file_close(&archive->file);
  json_decref(archive->header);
  free(archive->tensors);
  *archive = (muon_safetensors){0};
}

const muon_stored *muon_safetensors_find(const muon_safetensors *archive, const char *name) {
  const muon_stored key = {.name = name};
  return bsearch(&key, archive->tensors, (size_t)archive->count, sizeof key, by_name);
}

static json_t *describe_tensors(const muon_stored *tensors, int64_t count) {
  json_t *header = json_object();
  int64_t start = 0;
  for (const muon_stored *tensor = tensors; tensor < tensors + count; tensor++) {
    const int64_t range[] = {start, start + tensor->bytes};
    json_t *json = muon_stored_describe(tensor);
    muon_json_add(&json, "data_offsets", muon_json_of_integers(range, 2));
    muon_json_add(&header, tensor->name, json);
    start += tensor->bytes;
  }
  return header;
}

static muon_status encode_header(const char *path, const json_t *header, muon_bytes *text) {
  MUON_TRY(muon_bytes_resize(text, LENGTH_BYTES));
  MUON_TRY(muon_json_encode(header, text));
  /* Readers that map the file want aligned tensors. */
  while (text->size % LENGTH_BYTES != 0) MUON_TRY(muon_bytes_append(text, " ", 1));
  const int64_t length = text->size - LENGTH_BYTES;
  MUON_REQUIRE(length <= MUON_MAX_HEADER_BYTES, "%s needs a header of %ld bytes; the limit is %d",
               path, length, MUON_MAX_HEADER_BYTES);
  memcpy(text->data, &length, sizeof length);
  return MUON_OK;
}

muon_status muon_safetensors_begin(muon_file *file, const muon_stored *tensors, int64_t count,
                                   uint64_t *header_checksum) {
  muon_bytes text = {0};
  json_t *header = describe_tensors(tensors, count);
  muon_status status = encode_header(file->path, header, &text);
  if (status == MUON_OK) {
    *header_checksum = XXH3_64bits(text.data, (size_t)text.size);
    status = muon_file_append(file, text.data, text.size);
  }
  json_decref(header);
  free(text.data);
  return status;
}
