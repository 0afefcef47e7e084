/* See read.h. The parts of the save that some items touch become a list of tasks, which is sorted
 * by file and shared among threads. */
#include "checkpoint/read.h"

#include "checkpoint/box_io.h"
#include "format/saves.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A part that is to be tested, or read into an item. */
typedef struct {
  const muon_record *record;
  const muon_part *part;
  const muon_array *item;
} read_task;

muon_status muon_checkpoint_open(const char *path, muon_checkpoint **checkpoint) {
  char save[PATH_MAX];
  MUON_REQUIRE(checkpoint, "muon_checkpoint_open: the output is NULL");
  *checkpoint = NULL;
  MUON_REQUIRE(path && path[0], "the checkpoint's path is empty");
  MUON_TRY(muon_saves_find(path, save));
  if (!save[0]) return MUON_OK;
  muon_checkpoint *opened = NULL;
  MUON_NEW(opened, 1);
  memcpy(opened->path, save, sizeof save);
  const muon_status status = muon_manifest_read(save, &opened->manifest);
  if (status == MUON_OK) {
    *checkpoint = opened;
  } else {
    muon_checkpoint_close(opened);
  }
  return status;
}

void muon_checkpoint_close(muon_checkpoint *checkpoint) {
  if (checkpoint) muon_manifest_destroy(&checkpoint->manifest);
  free(checkpoint);
}

/* The first record whose name is not below `prefix`, or above all that start with it. */
static int64_t bound(const muon_manifest *manifest, const char *prefix, bool above) {
  int64_t low = 0, high = manifest->record_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    const int order = strncmp(manifest->records[middle].whole.name, prefix, strlen(prefix));
    if (order < 0 || (above && order == 0)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static int64_t count_of(const muon_manifest *manifest, const char *prefix) {
  return bound(manifest, prefix, true) - bound(manifest, prefix, false);
}

static int64_t count_matrices(const muon_manifest *manifest) {
  char prefix[MUON_KEY_BYTES];
  snprintf(prefix, sizeof prefix, "%s/", muon_field_name(MUON_FIELD_MOMENTUM));
  const int64_t end = bound(manifest, prefix, true);
  uint64_t count = 0; /* a forged manifest may overflow it */
  for (int64_t r = bound(manifest, prefix, false); r < end; r++)
    count += (uint64_t)manifest->records[r].whole.shape[0];
  return (int64_t)count;
}

muon_checkpoint_info muon_checkpoint_describe(const muon_checkpoint *checkpoint) {
  if (!checkpoint) return (muon_checkpoint_info){0};
  const muon_manifest *manifest = &checkpoint->manifest;
  const muon_record *blob = muon_manifest_record(manifest, MUON_BLOB_KEY);
  muon_checkpoint_info info = {.path = checkpoint->path,
                               .progress = manifest->progress,
                               .matrices = count_matrices(manifest),
                               .arrays = count_of(manifest, MUON_ARRAY_PREFIX),
                               .blob_bytes = blob ? blob->whole.bytes : 0,
                               .files = manifest->file_count};
  for (int64_t i = 0; i < manifest->file_count; i++) info.bytes += manifest->files[i].bytes;
  return info;
}

muon_status muon_checkpoint_array(const muon_checkpoint *checkpoint, int64_t index,
                                  muon_array *array) {
  MUON_REQUIRE(checkpoint && array, "muon_checkpoint_array: an argument is NULL");
  const muon_manifest *manifest = &checkpoint->manifest;
  const int64_t count = count_of(manifest, MUON_ARRAY_PREFIX);
  MUON_REQUIRE(index >= 0 && index < count, "%s has %ld arrays, and none is number %ld",
               checkpoint->path, count, index);
  const muon_stored *whole =
      &manifest->records[bound(manifest, MUON_ARRAY_PREFIX, false) + index].whole;
  *array = (muon_array){whole->name + strlen(MUON_ARRAY_PREFIX), whole->type, whole->dims,
                        .whole = true, .host = true};
  memcpy(array->shape, whole->shape, sizeof array->shape);
  return MUON_OK;
}

static bool same_form(const muon_stored *a, const muon_stored *b) {
  return a->type == b->type && a->dims == b->dims &&
         memcmp(a->shape, b->shape, sizeof a->shape) == 0;
}

static muon_status list_tasks(const muon_checkpoint *checkpoint, const muon_array *item,
                              muon_bytes *tasks) {
  muon_stored wanted = muon_item_whole(item);
  const muon_record *record = muon_manifest_record(&checkpoint->manifest, item->name);
  if (!record && wanted.bytes == 0 && strcmp(item->name, MUON_BLOB_KEY) == 0) return MUON_OK;
  MUON_CHECK(record, MUON_ERROR_MISMATCH, "%s has no %s", checkpoint->path, item->name);
  const bool converts = strncmp(item->name, MUON_ARRAY_PREFIX, strlen(MUON_ARRAY_PREFIX)) == 0 ||
                        strncmp(item->name, "momentum/", strlen("momentum/")) == 0;
  const muon_shape_text asked = muon_stored_text(&wanted);
  if (converts && muon_elements_convert(record->whole.type, wanted.type))
    wanted.type = record->whole.type;
  MUON_CHECK(same_form(&record->whole, &wanted), MUON_ERROR_MISMATCH, "%s has %s as %s, not %s",
             checkpoint->path, item->name, muon_stored_text(&record->whole).text, asked.text);
  int64_t missing = muon_box_elements(item->dims, &item->box);
  for (int64_t i = 0; i < record->part_count; i++) {
    muon_box common;
    if (!muon_box_intersect(item->dims, &record->parts[i].box, &item->box, &common)) continue;
    const read_task next = {record, &record->parts[i], item};
    MUON_TRY(muon_bytes_append(tasks, &next, sizeof next));
    missing -= muon_box_elements(item->dims, &common);
  }
  MUON_CHECK(missing == 0, MUON_ERROR_FILE, "%s/%s is damaged: the parts of %s overlap",
             checkpoint->path, MUON_MANIFEST_NAME, item->name);
  return MUON_OK;
}

/* The order in which the parts were written. */
static int by_place(const void *left, const void *right) {
  const read_task *a = left, *b = right;
  if (a->part->rank != b->part->rank) return MUON_COMPARE(a->part->rank, b->part->rank);
  const int order = MUON_COMPARE(muon_element_bytes(b->record->whole.type),
                                 muon_element_bytes(a->record->whole.type));
  return order ? order : MUON_COMPARE(a->part, b->part);
}

static muon_status open_rank_file(const muon_checkpoint *checkpoint, int64_t rank,
                                  muon_safetensors *archive) {
  char path[PATH_MAX];
  const muon_rank_file *rank_file = muon_manifest_file(&checkpoint->manifest, rank);
  muon_safetensors_close(archive);
  MUON_TRY(muon_manifest_file_path(checkpoint->path, rank, path));
  MUON_TRY(muon_safetensors_open(path, archive));
  MUON_CHECK(archive->file.bytes == rank_file->bytes &&
                 archive->header_checksum == rank_file->header_checksum,
             MUON_ERROR_FILE, "%s is damaged or from another save: its header's checksum is wrong",
             path);
  return MUON_OK;
}

static bool fills_whole_part(const read_task *e) {
  muon_box common;
  return muon_box_intersect(e->item->dims, &e->part->box, &e->item->box, &common) &&
         muon_box_elements(e->item->dims, &common) ==
             muon_box_elements(e->item->dims, &e->part->box);
}

static muon_status run_task(const muon_safetensors *archive, const read_task *e, muon_visit visit,
                            muon_box_io *io) {
  char key[MUON_KEY_BYTES];
  uint64_t checksum = 0;
  const muon_stored expected = muon_manifest_stored(&e->record->whole, &e->part->box, key);
  const muon_stored *stored = muon_safetensors_find(archive, key);
  MUON_CHECK(stored && same_form(stored, &expected), MUON_ERROR_FILE,
             "%s lacks %s as the manifest describes it", archive->file.path, key);
  const bool at_once = visit == MUON_VISIT_BOTH && fills_whole_part(e);
  if (visit != MUON_VISIT_FILL && !at_once)
    MUON_TRY(muon_box_io_hash(io, &archive->file, stored, e->item ? e->item->type : stored->type,
                              &checksum));
  if (visit != MUON_VISIT_TEST)
    MUON_TRY(muon_box_io_read(io, &archive->file, stored, &e->part->box, e->item,
                              at_once ? &checksum : NULL));
  MUON_CHECK(visit == MUON_VISIT_FILL || checksum == e->part->checksum, MUON_ERROR_FILE,
             "%s is damaged or from another save: the checksum of %s is wrong", archive->file.path,
             key);
  return MUON_OK;
}

static int64_t bytes_of(const read_task *e) {
  const muon_stored *whole = &e->record->whole;
  return muon_box_elements(whole->dims, &e->part->box) * muon_element_bytes(whole->type);
}

/* Runs the tasks that start in one of `shares` equal stretches of the list's bytes. The kernel
 * prefetches well for a thread that keeps to its stretch, and badly for threads that take turns. */
static muon_status run_share(const muon_safetensors *archive, const read_task *list, int64_t count,
                             muon_visit visit, muon_box_io *io, int share, int shares) {
  double total = 0, before = 0;
  for (int64_t i = 0; i < count; i++) total += (double)bytes_of(&list[i]);
  for (int64_t i = 0; i < count; before += (double)bytes_of(&list[i++])) {
    const bool repeats =
        i > 0 && list[i].part == list[i - 1].part && list[i].item->type == list[i - 1].item->type;
    if (muon_min((int64_t)(before / total * shares), shares - 1) != share) continue;
    if (repeats && visit == MUON_VISIT_TEST) continue;
    MUON_TRY(run_task(archive, &list[i], repeats ? MUON_VISIT_FILL : visit, io));
  }
  return MUON_OK;
}

/* Only the calling thread talks to a GPU. */
static int count_threads(const muon_queue *queue, int64_t tasks) {
  if (!queue || queue->device->kind != MUON_DEVICE_CPU) return 1;
  return (int)muon_min(queue->device->threads, tasks);
}

static muon_status run_in_file(const muon_safetensors *archive, const read_task *list,
                               int64_t count, muon_visit visit, muon_queue *queue) {
  const int shares = count_threads(queue, count);
  char cause[MUON_ERROR_BYTES];
  _Atomic muon_status status = MUON_OK;
#pragma omp parallel for num_threads(shares)
  for (int share = 0; share < shares; share++) {
    muon_box_io io = {.queue = queue};
    const muon_status mine = run_share(archive, list, count, visit, &io, share, shares);
    muon_status none = MUON_OK;
    if (mine != MUON_OK && atomic_compare_exchange_strong(&status, &none, mine))
      snprintf(cause, sizeof cause, "%s", muon_last_error());
    muon_box_io_destroy(&io);
  }
  return status == MUON_OK ? MUON_OK : MUON_FAIL(status, "%s", cause);
}

/* One file is open at a time, since a save may have thousands. */
static muon_status run_tasks(const muon_checkpoint *checkpoint, muon_bytes *tasks, muon_visit visit,
                             muon_queue *queue) {
  read_task *list = (read_task *)tasks->data;
  const int64_t count = tasks->size / (int64_t)sizeof *list;
  muon_safetensors archive = {0};
  muon_status status = MUON_OK;
  if (count > 0) qsort(list, (size_t)count, sizeof *list, by_place);
  for (int64_t first = 0, end = 0; status == MUON_OK && first < count; first = end) {
    while (end < count && list[end].part->rank == list[first].part->rank) end++;
    status = open_rank_file(checkpoint, list[first].part->rank, &archive);
    if (status == MUON_OK) status = run_in_file(&archive, list + first, end - first, visit, queue);
  }
  muon_safetensors_close(&archive);
  return status;
}

muon_status muon_checkpoint_visit(const muon_checkpoint *checkpoint, const muon_items *items,
                                  muon_visit visit, muon_queue *queue) {
  MUON_AUTOFREE muon_bytes tasks = {0};
  for (int64_t i = 0; i < items->count; i++)
    MUON_TRY(list_tasks(checkpoint, &items->at[i], &tasks));
  return run_tasks(checkpoint, &tasks, visit, queue);
}

muon_status muon_checkpoint_read(const muon_checkpoint *checkpoint, const muon_array *arrays,
                                 int64_t array_count, void *blob, int64_t blob_bytes) {
  MUON_REQUIRE(checkpoint, "muon_checkpoint_read: the checkpoint is NULL");
  muon_items items = {0};
  muon_status status = muon_items_add_arrays(&items, arrays, array_count, blob, blob_bytes);
  for (int64_t i = 0; i < items.count; i++) items.at[i].host = true;
  if (status == MUON_OK) status = muon_checkpoint_visit(checkpoint, &items, MUON_VISIT_TEST, NULL);
  if (status == MUON_OK) status = muon_checkpoint_visit(checkpoint, &items, MUON_VISIT_FILL, NULL);
  muon_items_destroy(&items);
  return status;
}

muon_status muon_checkpoint_verify(const muon_checkpoint *checkpoint) {
  MUON_REQUIRE(checkpoint, "muon_checkpoint_verify: the checkpoint is NULL");
  const muon_manifest *manifest = &checkpoint->manifest;
  MUON_AUTOFREE muon_bytes tasks = {0};
  for (int64_t i = 0; i < manifest->record_count; i++) {
    const muon_record *r = &manifest->records[i];
    for (int64_t p = 0; p < r->part_count; p++)
      MUON_TRY(muon_bytes_append(&tasks, &(read_task){r, &r->parts[p]}, sizeof(read_task)));
  }
  return run_tasks(checkpoint, &tasks, MUON_VISIT_TEST, NULL);
}
