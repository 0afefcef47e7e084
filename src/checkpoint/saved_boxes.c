/* See saved_boxes.h. */
#include "checkpoint/saved_boxes.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static int compare_boxes(const char *a_key, const muon_box *a, const char *b_key,
                         const muon_box *b) {
  const int order = strcmp(a_key, b_key);
  for (int32_t d = 0; order == 0 && d < MUON_MAX_DIMS; d++) {
    if (a->offset[d] != b->offset[d]) return MUON_COMPARE(a->offset[d], b->offset[d]);
    if (a->extent[d] != b->extent[d]) return MUON_COMPARE(a->extent[d], b->extent[d]);
  }
  return order;
}

static int compare_items(const void *left, const void *right) {
  const muon_array *a = left, *b = right;
  return compare_boxes(a->name, &a->box, b->name, &b->box);
}

int muon_saved_boxes_compare(const void *left, const void *right) {
  const muon_saved_box *a = left, *b = right;
  return compare_boxes(a->key, &a->box, b->key, &b->box);
}

static muon_stored whole_of(const muon_saved_box *saved) {
  muon_array array = {.name = saved->key, .type = saved->type, .dims = saved->dims};
  memcpy(array.shape, saved->shape, sizeof array.shape);
  return muon_item_whole(&array);
}

muon_status muon_saved_boxes_make(muon_items *items, int32_t rank, muon_bytes *boxes) {
  if (items->count > 0) qsort(items->at, (size_t)items->count, sizeof(muon_array), compare_items);
  for (int64_t i = 0; i < items->count; i++) {
    const muon_array *item = &items->at[i];
    MUON_REQUIRE(i == 0 || compare_items(item - 1, item) != 0, "rank %d gives %s twice", rank,
                 item->name);
    const size_t length = strlen(item->name);
    const int64_t size = muon_round_up((int64_t)(sizeof(muon_saved_box) + length + 1), 8);
    MUON_TRY(muon_bytes_resize(boxes, boxes->size + size));
    muon_saved_box *saved = memset(boxes->data + boxes->size - size, 0, (size_t)size);
    *saved = (muon_saved_box){size, item->type, item->dims, .box = item->box, .writer = rank};
    memcpy(saved->shape, item->shape, sizeof saved->shape);
    memcpy(saved->key, item->name, length + 1);
    saved->draw = XXH3_64bits_withSeed(item->name, length, (uint64_t)rank);
  }
  return MUON_OK;
}

static muon_status check_alike(const muon_saved_box *a, const muon_saved_box *b) {
  const muon_stored first = whole_of(a), second = whole_of(b);
  MUON_CHECK(a->type == b->type && a->dims == b->dims &&
                 memcmp(a->shape, b->shape, sizeof a->shape) == 0,
             MUON_ERROR_MISMATCH, "%s is %s on rank %ld, but %s on rank %ld", a->key,
             muon_stored_text(&first).text, a->writer, muon_stored_text(&second).text, b->writer);
  return MUON_OK;
}

static muon_status join_replicas(void *kept, const void *other) {
  muon_saved_box *a = kept;
  const muon_saved_box *b = other;
  MUON_TRY(check_alike(a, b));
  MUON_CHECK(a->checksum == b->checksum, MUON_ERROR_MISMATCH,
             "ranks %ld and %ld hold different values in the same box of %s; save it from one "
             "rank, or under a name for each",
             a->writer, b->writer, a->key);
  if (b->draw < a->draw) *a = *b;
  return MUON_OK;
}

muon_status muon_saved_boxes_merge(muon_bytes *total, const muon_bytes *part) {
  return muon_fold_sorted(total, part, muon_saved_boxes_compare, join_replicas);
}

/* An array must be covered by the same rule as a parameter. */
static muon_status check_cover(const muon_saved_box *saved, muon_bytes *holdings) {
  muon_parameter parameter = {.name = saved->key, .dims = saved->dims, .cut = MUON_CUT_PASSIVE};
  memcpy(parameter.shape, saved->shape, sizeof parameter.shape);
  muon_layout layout;
  const muon_status status =
      muon_layout_build(&parameter, 1, (muon_holding *)holdings->data,
                        holdings->size / (int64_t)sizeof(muon_holding), MUON_DEVICE_CPU, &layout);
  muon_layout_destroy(&layout);
  holdings->size = 0;
  return status;
}

muon_status muon_saved_boxes_check(const muon_bytes *boxes) {
  MUON_AUTOFREE muon_bytes holdings = {0};
  MUON_TRY(muon_bytes_resize(&holdings, 0));
  MUON_EACH_PACKED (muon_saved_box, saved, boxes) {
    const muon_holding holding = {.rank = (int32_t)saved->writer, .box = saved->box};
    if (muon_box_elements(saved->dims, &saved->box) > 0)
      MUON_TRY(muon_bytes_append(&holdings, &holding, sizeof holding));
    const muon_saved_box *next = (const muon_saved_box *)((char *)saved + saved->size);
    const bool goes_on =
        (const char *)next < boxes->data + boxes->size && strcmp(saved->key, next->key) == 0;
    MUON_TRY(goes_on ? check_alike(saved, next) : check_cover(saved, &holdings));
  }
  return MUON_OK;
}

muon_status muon_saved_boxes_record(const muon_bytes *boxes, muon_manifest *manifest) {
  int64_t count = 0;
  MUON_EACH_PACKED (muon_saved_box, saved, boxes) count++;
  MUON_NEW(manifest->records, count);
  MUON_NEW(manifest->parts, count);
  muon_record *record = NULL;
  muon_part *part = manifest->parts;
  MUON_EACH_PACKED (muon_saved_box, saved, boxes) {
    if (!record || strcmp(record->whole.name, saved->key) != 0) {
      record = &manifest->records[manifest->record_count++];
      *record = (muon_record){.whole = whole_of(saved), .parts = part};
    }
    if (muon_box_elements(saved->dims, &saved->box) == 0) continue;
    *part++ = (muon_part){saved->writer, saved->box, saved->checksum};
    record->part_count++;
  }
  return MUON_OK;
}
