/* Ranks agree on who writes what, write their files into a draft at once, and rank 0 publishes it.
 * Each stage ends in an agreement, so an error on one rank ends the call on all. */
#include "checkpoint/save.h"

#include "checkpoint/box_io.h"
#include "checkpoint/saved_boxes.h"
#include "format/saves.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  muon_state *state;
  int32_t rank;
  const muon_save_args *args; /* NULL on a service rank */
  muon_run *run;
  muon_reservation reservation;
  char draft[PATH_MAX];
  muon_items items;
  muon_bytes mine; /* a saved box for each item */
  muon_bytes all;
  muon_bytes files; /* of all ranks */
  muon_box_io io;
  muon_file file;
  muon_stored *tensors; /* of the file; the offset is the item's index */
  int64_t tensor_count;
  muon_bytes keys;     /* of those tensors */
  uint64_t *checksums; /* one per item */
  muon_manifest manifest;
} saving;

static muon_status compare_requests(muon_bytes *total, const muon_bytes *part) {
  MUON_CHECK(muon_fold_equal(total, part) == MUON_OK, MUON_ERROR_MISMATCH,
             "trainers pass different paths or options; a save is one folder for all ranks");
  return MUON_OK;
}

muon_status muon_checkpoint_announce(muon_channel channel, muon_call call, muon_status status,
                                     const char *path, int32_t option) {
  MUON_AUTOFREE muon_bytes request = {0};
  if (status == MUON_OK && !(path && path[0] && strlen(path) < PATH_MAX))
    status = MUON_FAIL(MUON_ERROR_ARGUMENT, "the checkpoint's path is empty or too long");
  if (status == MUON_OK) status = muon_bytes_append(&request, &option, sizeof option);
  if (status == MUON_OK) status = muon_bytes_append(&request, path, (int64_t)strlen(path));
  return muon_channel_agree(channel, call, status, &request, compare_requests);
}

muon_status muon_checkpoint_share_path(muon_channel channel, muon_call call, muon_status status,
                                       char path[PATH_MAX]) {
  MUON_AUTOFREE muon_bytes text = {0};
  if (status == MUON_OK && channel.world->info.rank == 0)
    status = muon_bytes_append(&text, path, (int64_t)strlen(path) + 1);
  MUON_TRY(muon_channel_agree(channel, call, status, &text, muon_fold_append));
  snprintf(path, PATH_MAX, "%s", text.data);
  return MUON_OK;
}

static muon_status list_items(saving *s) {
  const muon_state *state = s->state;
  const muon_route *route = &state->plan->matrices;
  MUON_TRY(muon_state_sound(state));
  MUON_TRY(muon_queue_resume(state->queue));
  for (int64_t u = 0; u < route->unit_count; u++) {
    for (muon_field field = 0; field < MUON_FIELD_COUNT; field++) {
      if (muon_field_is_live(field, state->delayed[route->units[u].parameter]))
        MUON_TRY(muon_items_add_field(&s->items, state, route->units[u].matrix, field,
                                      state->fields[u][field]));
    }
  }
  for (int64_t i = 0; i < state->plan->piece_count; i++) {
    MUON_TRY(muon_items_add_piece(&s->items, state, i));
    MUON_TRY(muon_items_add_second_moments(&s->items, state, i));
  }
  MUON_TRY(muon_items_copy(&s->items, false));
  return muon_saved_boxes_make(&s->items, s->rank, &s->mine);
}

static muon_status share_boxes(saving *s, muon_status status) {
  s->all.size = 0;
  if (status == MUON_OK) status = muon_bytes_append(&s->all, s->mine.data, s->mine.size);
  return muon_channel_agree(s->state->channel, MUON_CALL_SAVE, status, &s->all,
                            muon_saved_boxes_merge);
}

/* The widest types come first, which leaves every tensor aligned. */
static int by_width(const void *left, const void *right) {
  const muon_stored *a = left, *b = right;
  const int order = MUON_COMPARE(muon_element_bytes(b->type), muon_element_bytes(a->type));
  return order ? order : MUON_COMPARE(a->offset, b->offset);
}

/* Lists the boxes that fell to this rank, and only hashes its other replicas. */
static muon_status list_tensors(saving *s) {
  MUON_NEW(s->tensors, s->items.count);
  MUON_NEW(s->checksums, s->items.count);
  const muon_saved_box *agreed = (const muon_saved_box *)s->all.data;
  int64_t i = -1;
  MUON_EACH_PACKED (muon_saved_box, saved, &s->mine) {
    const muon_array *item = &s->items.at[++i];
    while (muon_saved_boxes_compare(agreed, saved) < 0)
      agreed = (const muon_saved_box *)((const char *)agreed + agreed->size);
    if (muon_box_elements(item->dims, &item->box) == 0) continue;
    if (agreed->writer != s->rank) {
      MUON_TRY(muon_box_io_write(&s->io, item, NULL, &s->checksums[i]));
      continue;
    }
    char key[MUON_KEY_BYTES];
    const muon_stored whole = muon_item_whole(item);
    s->tensors[s->tensor_count] = muon_manifest_stored(&whole, &item->box, key);
    s->tensors[s->tensor_count++].offset = i;
    MUON_TRY(muon_bytes_append(&s->keys, key, (int64_t)strlen(key) + 1));
  }
  const char *key = s->keys.data;
  for (int64_t t = 0; t < s->tensor_count; t++, key += strlen(key) + 1) s->tensors[t].name = key;
  qsort(s->tensors, (size_t)s->tensor_count, sizeof(muon_stored), by_width);
  return MUON_OK;
}

static muon_status write_file(saving *s) {
  char path[PATH_MAX];
  muon_rank_file rank_file = {.rank = s->rank};
  MUON_TRY(muon_manifest_file_path(s->draft, s->rank, path));
  MUON_CHECK(access(s->draft, F_OK) == 0, MUON_ERROR_FILE,
             "cannot see %s, which rank 0 made; all ranks must share that file system", s->draft);
  MUON_TRY(muon_file_create(path, &s->file));
  MUON_TRY(
      muon_safetensors_begin(&s->file, s->tensors, s->tensor_count, &rank_file.header_checksum));
  for (int64_t t = 0; t < s->tensor_count; t++) {
    const int64_t i = s->tensors[t].offset;
    MUON_TRY(muon_box_io_write(&s->io, &s->items.at[i], &s->file, &s->checksums[i]));
  }
  rank_file.bytes = s->file.bytes;
  MUON_TRY(muon_file_commit(&s->file));
  return muon_bytes_append(&s->files, &rank_file, sizeof rank_file);
}

static muon_status write_boxes(saving *s) {
  MUON_TRY(list_tensors(s));
  if (s->tensor_count > 0) MUON_TRY(write_file(s));
  int64_t i = 0;
  MUON_EACH_PACKED (muon_saved_box, saved, &s->mine) saved->checksum = s->checksums[i++];
  return MUON_OK;
}

static muon_status publish(saving *s) {
  muon_manifest *manifest = &s->manifest;
  MUON_TRY(muon_parameters_describe(s->state, &manifest->json));
  manifest->progress = s->state->progress;
  MUON_TRY(muon_saved_boxes_record(&s->all, manifest));
  manifest->parameters = manifest->json;
  manifest->origin = s->reservation.origin;
  manifest->files = (muon_rank_file *)s->files.data;
  manifest->file_count = s->files.size / (int64_t)sizeof(muon_rank_file);
  s->files = (muon_bytes){0};
  MUON_TRY(muon_manifest_write(s->draft, manifest));
  return muon_saves_publish(&s->reservation, s->draft, s->args->keep);
}

static muon_status draft(saving *s) {
  MUON_TRY(muon_saved_boxes_check(&s->all));
  MUON_TRY(muon_saves_reserve(s->args->directory, s->run, &s->reservation));
  return muon_saves_draft(s->reservation.directory, s->draft);
}

static muon_status complete_draft(saving *s) {
  MUON_TRY(share_boxes(s, write_boxes(s)));
  MUON_TRY(
      muon_channel_agree(s->state->channel, MUON_CALL_SAVE, MUON_OK, &s->files, muon_fold_append));
  const muon_status status = s->rank == 0 ? publish(s) : MUON_OK;
  if (status == MUON_OK) muon_file_unlock(&s->reservation.lock);
  return muon_channel_agree(s->state->channel, MUON_CALL_SAVE, status, NULL, NULL);
}

/* The others wait for this, or the first to exit would end the job with the disk still full. */
static muon_status discard_draft(saving *s, muon_status status) {
  char cause[MUON_ERROR_BYTES];
  snprintf(cause, sizeof cause, "%s", muon_last_error());
  muon_file_close(&s->file);
  if (s->rank == 0 && s->draft[0]) muon_saves_discard(s->draft);
  muon_file_unlock(&s->reservation.lock);
  if (!s->state->channel.world->broken)
    (void)muon_channel_agree(s->state->channel, MUON_CALL_SAVE, MUON_OK, NULL, NULL);
  return MUON_FAIL(status, "%s", cause);
}

/* All that follows the call's first agreement. */
static muon_status save(saving *s) {
  MUON_TRY(share_boxes(s, list_items(s)));
  muon_status status = muon_checkpoint_share_path(s->state->channel, MUON_CALL_SAVE,
                                                  s->rank == 0 ? draft(s) : MUON_OK, s->draft);
  if (status == MUON_OK) status = complete_draft(s);
  return status == MUON_OK ? MUON_OK : discard_draft(s, status);
}

static muon_status finish(saving *s, muon_status status) {
  muon_manifest_destroy(&s->manifest);
  muon_box_io_destroy(&s->io);
  muon_items_destroy(&s->items);
  free(s->mine.data);
  free(s->all.data);
  free(s->files.data);
  free(s->tensors);
  free(s->keys.data);
  free(s->checksums);
  return status;
}

static muon_status check_args(saving *s) {
  const muon_save_args *args = s->args;
  muon_device *device = s->state->queue->device;
  MUON_REQUIRE(args, "muon_checkpoint_save: the arguments are NULL");
  MUON_REQUIRE(args->keep >= 0, "keep is %d; it must not be negative", args->keep);
  MUON_TRY(muon_items_add_arrays(&s->items, args->arrays, args->array_count, args->blob,
                                 args->blob_bytes));
  return device->table->use_stream(device, args->stream);
}

muon_status muon_save(muon_state *state, muon_run *run, const muon_save_args *args) {
  saving s = {state, state->channel.world->info.rank, args, run, .io.queue = state->queue};
  const muon_status status =
      muon_checkpoint_announce(state->channel, MUON_CALL_SAVE, check_args(&s),
                               args ? args->directory : "", args ? args->keep : 0);
  return finish(&s, status == MUON_OK ? save(&s) : status);
}

muon_status muon_save_serve(muon_state *state) {
  saving s = {state, state->channel.world->info.rank, .io.queue = state->queue};
  return finish(&s, save(&s));
}
