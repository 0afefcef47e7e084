/* What the optimizer asks of a device: memory, ordering and passes over strided rectangles.
 * algebra.h has what the methods ask. Arguments are validated above this table.
 *
 * Operations are queued in order on the device's current stream; the CPU finishes them before it
 * returns. Arrays of descriptors are host memory, free for reuse when the call returns. Only
 * open, allocate and the creation of events, streams and timers allocate. */
#ifndef MUON_DEVICE_H
#define MUON_DEVICE_H

#include "base/module.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Buffers that are cut from one allocation start at multiples of this. */
#define MUON_ALIGNMENT 256

typedef struct muon_device muon_device;
typedef struct muon_event muon_event;
typedef struct muon_timer muon_timer;
typedef struct muon_algebra muon_algebra;
typedef struct muon_momentum_region muon_momentum_region;

typedef enum muon_space {
  MUON_SPACE_DEVICE, /* from the caller's allocator, if there is one */
  MUON_SPACE_PINNED  /* host memory that queued transfers may use */
} muon_space;

/* Strides count elements, and `data` need only be aligned to one. */
typedef struct muon_view {
  void *data;
  muon_dtype type;
  int64_t row_stride;
  int64_t col_stride;
} muon_view;

typedef struct muon_region {
  int64_t rows;
  int64_t cols;
  muon_view from; /* NULL data reads as zeros */
  muon_view to;   /* measure: NULL data, or a second operand, which is only read */
  float from_scale;
  float to_scale; /* 0: `to` is not read */
  /* Element (r, c) has index + r index_row_stride + c index_col_stride in its whole parameter. */
  int64_t index;
  int64_t index_row_stride;
  int64_t index_col_stride;
  /* blend: round a 16-bit `to` stochastically, by key and index; otherwise to nearest even.
   * measure: compute the checksum too, and the projections if `key` is not 0. */
  bool keyed;
  bool cautious; /* blend: `to_scale` counts as 1 where `from` and `to` have opposite signs */
  uint64_t key;
  int64_t tally; /* measure: the entry that the region adds to */
} muon_region;

#define MUON_PROJECTIONS 4

typedef struct muon_tally {
  double squares;    /* summed in fp64, so it is finite exactly when every element is */
  uint64_t checksum; /* a wrapping sum of a hash of each element's value and index */
  double projections[MUON_PROJECTIONS]; /* on random vectors that depend on key and index */
} muon_tally;

/* A region with a second operand has these in place of projections: from . to, and to . to. */
enum { MUON_PAIR_PRODUCT, MUON_PAIR_SQUARES };

MUON_INLINE void muon_tally_add(muon_tally *total, const muon_tally *part) {
  total->squares += part->squares;
  total->checksum += part->checksum;
  for (int k = 0; k < MUON_PROJECTIONS; k++) total->projections[k] += part->projections[k];
}

typedef enum muon_timer_end { MUON_TIMER_START, MUON_TIMER_STOP } muon_timer_end;

typedef struct muon_device_table {
  void (*close)(muon_device *device);

  muon_status (*allocate)(muon_device *device, muon_space space, int64_t bytes, void **memory);
  void (*release)(muon_device *device, muon_space space, void *memory); /* accepts NULL */

  /* Makes the device current on this thread, and orders later work on `stream`, after the work
   * that was queued so far. */
  muon_status (*use_stream)(muon_device *device, void *stream);
  /* Copies between any two of device, pinned and plain host memory. */
  muon_status (*transfer)(muon_device *device, void *to, const void *from, int64_t bytes);
  muon_status (*zero)(muon_device *device, void *memory, int64_t bytes);

  muon_status (*event_create)(muon_device *device, muon_event **event);
  void (*event_destroy)(muon_device *device, muon_event *event); /* accepts NULL */
  muon_status (*event_record)(muon_device *device, muon_event *event);
  /* The host waits for the work before the record; MUON_ERROR_TIMEOUT if it takes too long. */
  muon_status (*event_wait)(muon_device *device, muon_event *event, int64_t timeout_ms);

  /* The entries from here to the timers' are NULL on a device that finishes work before it returns.
   * This one says whether event_wait would be over at once. */
  muon_status (*event_query)(muon_device *device, muon_event *event, bool *reached);
  /* The current stream waits for the work before the record, and the host does not. */
  muon_status (*event_join)(muon_device *device, muon_event *event);

  /* A stream that runs beside all others while it is the device's `stream`. */
  muon_status (*stream_create)(muon_device *device, void **stream);
  void (*stream_destroy)(muon_device *device, void *stream);

  /* A timer tells how long the device took for the work that was queued between its two marks. */
  muon_status (*timer_create)(muon_device *device, muon_timer **timer);
  void (*timer_destroy)(muon_device *device, muon_timer *timer);
  muon_status (*timer_mark)(muon_device *device, muon_timer *timer, muon_timer_end end);
  /* Gives a negative time if that work is not finished. */
  muon_status (*timer_read)(muon_device *device, const muon_timer *timer, double *seconds);

  /* Ends the open profiler range, if any, and opens one unless `name` is NULL. */
  void (*mark)(muon_device *device, const char *name);

  /* to = to_scale to + from_scale from, as two fp32 products and a sum, never fused, so that every
   * device and every stride gives the same bits. The `to` views of one call do not overlap. */
  muon_status (*blend)(muon_device *device, const muon_region *regions, int64_t count);
  /* Adds each region's `from`, unscaled, to its entry of `tallies`, which is device memory. */
  muon_status (*measure)(muon_device *device, const muon_region *regions, int64_t count,
                         muon_tally *tallies);
  /* See momentum.h. No region is empty. */
  muon_status (*momentum)(muon_device *device, const muon_momentum_region *regions, int64_t count);

  const muon_algebra *algebra;
} muon_device_table;

/* The first member of each back end's own struct. */
struct muon_device {
  const muon_device_table *table;
  muon_device_kind kind;
  int32_t threads;
  void *stream;
  char name[128]; /* the processor's or the card's */
  /* If set, the calling thread runs this now and then while it computes or waits. */
  void (*interlude)(void *context);
  void *interlude_context;
};

static inline void muon_device_interlude(const muon_device *device) {
  if (device->interlude) device->interlude(device->interlude_context);
}

/* `resources->threads` 0 means OMP_NUM_THREADS, or else every processor that this process may use.
 */
muon_status muon_device_open(muon_device_kind kind, const muon_resources *resources,
                             muon_device **device);

typedef struct muon_gpu_id {
  unsigned char uuid[16];
} muon_gpu_id;

typedef struct muon_gpu_traits {
  int32_t multiprocessors;
  bool hopper; /* it can run the Hopper kernels */
} muon_gpu_traits;

typedef struct muon_cuda_module {
  muon_module header;
  /* The visible GPUs. Having none is an error that says why. */
  muon_status (*count)(int32_t *count);
  muon_status (*identify)(int32_t gpu, muon_gpu_id *id);
  /* The device is untested, and uses no Hopper kernel; see startup.h. */
  muon_status (*open)(const muon_resources *resources, muon_device **device);
  muon_gpu_traits (*traits)(const muon_device *device);
  /* Switches the Hopper kernels on or off for later operations. The device's name shows it. */
  muon_status (*use_hopper)(muon_device *device, bool on);
  /* Versions of the driver, the runtime, cuBLAS and cuSOLVER, in one line. It loads cuSOLVER. */
  void (*versions)(char *text, size_t capacity);
} muon_cuda_module;

#ifdef __cplusplus
}
#endif

#endif
