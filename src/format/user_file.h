/* Small text files that people write or edit: model configs, lists of shapes and profiles. */
#ifndef MUON_USER_FILE_H
#define MUON_USER_FILE_H

#include "base/base.h"

#include <jansson.h>

#define MUON_MAX_USER_FILE_BYTES (4 << 20)

/* Reads a file or a pipe, without a byte order mark. The caller frees `text->data`, even after an
 * error. Messages of these functions leave the path to the caller. */
muon_status muon_user_file_read(const char *path, muon_bytes *text);

/* Refuses repeated keys, and anything but an object. */
muon_status muon_user_json_parse(const char *text, int64_t size, json_t **object);

#endif
