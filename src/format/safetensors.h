/* The safetensors format: a little-endian length, a JSON header, then the tensors with no gaps. */
#ifndef MUON_SAFETENSORS_H
#define MUON_SAFETENSORS_H

#include "format/file.h"

#include <jansson.h>
#include <muonshard/checkpoint.h>

/* A dense, row-major tensor in a file. */
typedef struct muon_stored {
  const char *name;
  muon_element type;
  int32_t dims;
  int64_t shape[MUON_MAX_DIMS];
  int64_t offset; /* from the start of the file */
  int64_t bytes;
} muon_stored;

typedef struct muon_safetensors {
  muon_file file;       /* muon_file_read(&file, tensor->offset, tensor->bytes, data) reads one */
  muon_stored *tensors; /* sorted by name */
  int64_t count;
  uint64_t header_checksum; /* of all that precedes the tensors */
  json_t *header;
} muon_safetensors;

/* Reads and checks the header. Close `archive` even if this fails. */
muon_status muon_safetensors_open(const char *path, muon_safetensors *archive);
void muon_safetensors_close(muon_safetensors *archive);
/* NULL if there is none of that name. */
const muon_stored *muon_safetensors_find(const muon_safetensors *archive, const char *name);

/* Writes the header to a new file. The caller then appends the tensors, in this order. Their
 * offsets are ignored. */
muon_status muon_safetensors_begin(muon_file *file, const muon_stored *tensors, int64_t count,
                                   uint64_t *header_checksum);

/* ---- The notation of types and shapes, which manifests share ---- */

int64_t muon_element_bytes(muon_element type);
/* -1 if a side is negative or the tensor is past MUON_MAX_ELEMENTS. */
int64_t muon_shape_elements(int32_t dims, const int64_t *shape);

/* Parses JSON, with no repeated keys. Errors name `path`. */
muon_status muon_json_decode(const char *path, const char *text, int64_t bytes, json_t **json);
/* Appends compact JSON. NULL stands for a document that there was no memory to build. */
muon_status muon_json_encode(const json_t *json, muon_bytes *text);

/* Gives `value` to an object under `key`, or to an array if `key` is NULL. If memory runs out, or
 * either is NULL because it ran out before, both are released and the container becomes NULL. */
void muon_json_add(json_t **container, const char *key, json_t *value);
json_t *muon_json_of_integers(const int64_t *values, int64_t count);
/* Whether `json` is an array of exactly `count` integers, none negative. */
bool muon_json_to_integers(const json_t *json, int64_t count, int64_t *values);

/* An object with "dtype" and "shape". */
json_t *muon_stored_describe(const muon_stored *tensor);
/* Reads "dtype" and "shape" into the type, dims, shape and bytes of `tensor`, which has its name.
 */
muon_status muon_stored_parse(const char *path, const json_t *json, muon_stored *tensor);

#endif
