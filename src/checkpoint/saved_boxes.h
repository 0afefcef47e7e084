/* How ranks agree on what a save holds, and on who writes each box of it. */
#ifndef MUON_SAVED_BOXES_H
#define MUON_SAVED_BOXES_H

#include "checkpoint/items.h"

/* A box that some rank holds. A list of them is packed (MUON_EACH_PACKED), sorted by key and box,
 * and has each box once however many replicas there are. */
typedef struct muon_saved_box {
  int64_t size; /* to the next one */
  muon_element type;
  int32_t dims;
  int64_t shape[MUON_MAX_DIMS];
  muon_box box;
  uint64_t checksum; /* 0 until the boxes have been read */
  uint64_t draw;     /* the replica with the lowest writes the box, which spreads the work */
  int64_t writer;
  char key[];
} muon_saved_box;

/* Sorts the items, and lists one saved box for each. */
muon_status muon_saved_boxes_make(muon_items *items, int32_t rank, muon_bytes *boxes);
/* A muon_fold. It refuses ranks that differ in a tensor's type, shape or bits. */
muon_status muon_saved_boxes_merge(muon_bytes *total, const muon_bytes *part);
int muon_saved_boxes_compare(const void *left, const void *right);
/* Refuses boxes that leave a gap or partly overlap. */
muon_status muon_saved_boxes_check(const muon_bytes *boxes);
/* Sets the manifest's records and parts, whose names point into `boxes`. */
muon_status muon_saved_boxes_record(const muon_bytes *boxes, muon_manifest *manifest);

#endif
