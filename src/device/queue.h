/* A device, with the means to queue elementwise work on it in bulk and to wait for that. Callers
 * say which elements of a parameter move between which memory, and the queue turns that into the
 * device's rectangles. */
#ifndef MUON_QUEUE_H
#define MUON_QUEUE_H

#include "base/box.h"
#include "device/momentum.h"

#define MUON_QUEUE_REGIONS 512

typedef struct muon_queue {
  muon_device *device;
  muon_event *event;
  int64_t timeout_ms;
  muon_tally *tallies;      /* on the device; the one past those that were asked for stays 0 */
  muon_tally *host_tallies; /* pinned */
  muon_tally *measures;     /* until the next flush, moves are measured into these, not blended */
  muon_status status;       /* the first error since the last flush */
  int32_t count;
  muon_region regions[MUON_QUEUE_REGIONS];
  int32_t momentum_count;
  muon_momentum_region momentum_regions[MUON_QUEUE_REGIONS];
} muon_queue;

/* Device memory that holds some elements of a parameter: a strided box, a dense area, or, with
 * neither, just the elements that are moved, patch after patch. NULL data reads as zeros. */
typedef struct muon_storage {
  void *data;
  muon_dtype type;
  const muon_box *box;
  const int64_t *strides;
  const muon_area *area;
} muon_storage;

/* The scalars are those of muon_region. */
typedef struct muon_move {
  muon_storage from;
  muon_storage to;
  float from_scale;
  float to_scale;
  const int64_t *keyed_shape; /* the whole parameter's, if the regions are keyed */
  uint64_t key;
  bool cautious;
  int64_t tally;
  /* If set, the move is this momentum stage instead, with `from` the gradient, `to` its x and the
   * area its matrix. */
  const muon_momentum_region *stage;
  muon_storage momentum;
} muon_move;

/* Adds the area's elements that lie in `box`, and returns their number. What is added between two
 * flushes may run in any order, but no momentum stage runs before a blend that was added earlier.
 */
int64_t muon_queue_add(muon_queue *queue, const muon_area *area, const muon_box *box,
                       const muon_move *move);
void muon_queue_zero(muon_queue *queue, void *floats, int64_t count);
muon_status muon_queue_flush(muon_queue *queue);
/* The host waits for all that has been flushed. */
muon_status muon_queue_wait(muon_queue *queue);

/* Takes over the device, even if it fails. */
muon_status muon_queue_open(muon_device *device, int64_t tallies, int64_t timeout_ms,
                            muon_queue *queue);
void muon_queue_close(muon_queue *queue);
/* Makes the device current on this thread, on the stream that it had. */
muon_status muon_queue_resume(const muon_queue *queue);
/* These do nothing for 0 bytes or NULL. `pointer` is the address of a pointer. */
muon_status muon_queue_allocate(const muon_queue *queue, muon_space space, int64_t bytes,
                                void *pointer);
void muon_queue_release(const muon_queue *queue, muon_space space, void *memory);
muon_status muon_queue_clear(const muon_queue *queue, void *memory, int64_t bytes);
/* Brings tallies to pinned memory, and waits for them. */
muon_status muon_queue_download(muon_queue *queue, muon_tally *to, const muon_tally *from,
                                int64_t count);
/* The same from `tallies` to `host_tallies`. */
muon_status muon_queue_fetch(muon_queue *queue, int64_t first, int64_t count);

#endif
