/* The workspace cap of a caller who states none. */
#ifndef MUON_CAP_H
#define MUON_CAP_H

#include "base/base.h"

/* Threads scale best with a matrix each, so the CPU's cap grows towards `wanted_bytes`, which gives
 * them one. Callers raise the result if a single matrix needs more. */
static inline int64_t muon_default_cap(muon_device_kind device, int64_t wanted_bytes) {
  const int64_t small = INT64_C(256) << 20;
  const int64_t large = INT64_C(4) << 30;
  return device == MUON_DEVICE_CUDA ? large : muon_min(muon_max(small, wanted_bytes), large);
}

#endif
