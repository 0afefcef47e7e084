/* manifest.json, which says what a save holds and where. See docs/checkpoint-format.md. */
#ifndef MUON_MANIFEST_H
#define MUON_MANIFEST_H

#include "format/safetensors.h"

#define MUON_MANIFEST_NAME "manifest.json"
/* Version 2 only adds to version 1, so one reader takes both. */
#define MUON_MANIFEST_VERSION 2

/* Room for a name with its kind, its matrix and its box. */
#define MUON_KEY_BYTES (MUON_MAX_NAME_BYTES + 256)

/* One rank's safetensors file. */
typedef struct muon_rank_file {
  int64_t rank;
  int64_t bytes;
  uint64_t header_checksum;
} muon_rank_file;

/* A nonempty box of a tensor, stored densely in one file. */
typedef struct muon_part {
  int64_t rank;
  muon_box box;
  uint64_t checksum;
} muon_part;

typedef struct muon_record {
  muon_stored whole; /* its offset is unused */
  const muon_part *parts;
  int64_t part_count;
} muon_record;

/* The founder of every save of version 0.1.0, which recorded no origin. */
#define MUON_UNKNOWN_FOUNDER 1

/* Who made a save. */
typedef struct muon_origin {
  int64_t number; /* that its folder was given; 0 if unknown */
  muon_run run;   /* `since_ns` is the time of the save, and founders[0] that of its directory */
} muon_origin;

typedef struct muon_manifest {
  muon_origin origin;
  muon_progress progress;
  const json_t *parameters; /* an object, which the optimizer interprets */
  muon_rank_file *files;    /* by rank */
  int64_t file_count;
  muon_record *records; /* by name */
  int64_t record_count;
  muon_part *parts;
  json_t *json; /* what a manifest that was read points into */
} muon_manifest;

/* Destroy the manifest even if this fails. */
muon_status muon_manifest_read(const char *save, muon_manifest *manifest);
/* Reads only the start of a manifest, and tests no checksum. `*found` is false if the file cannot
 * be read or does not start as a manifest does. */
muon_status muon_manifest_peek(const char *save, muon_origin *origin, bool *found);
/* Sorts the files. Returns when the file is on disk. */
muon_status muon_manifest_write(const char *save, muon_manifest *manifest);
void muon_manifest_destroy(muon_manifest *manifest);

/* Sets the checksum at the start of a manifest's text, if it is long enough to have one. */
void muon_manifest_seal(char *text, int64_t bytes);

/* NULL if there is none. */
const muon_record *muon_manifest_record(const muon_manifest *manifest, const char *name);
const muon_rank_file *muon_manifest_file(const muon_manifest *manifest, int64_t rank);

muon_status muon_manifest_file_path(const char *save, int64_t rank, char path[PATH_MAX]);
/* The box of `whole` as its file describes it. Its name is kept in `key`. */
muon_stored muon_manifest_stored(const muon_stored *whole, const muon_box *box,
                                 char key[MUON_KEY_BYTES]);

#endif
