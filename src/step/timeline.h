/* What steps record: counters, the time of each phase, profiler ranges and a trace for Perfetto. */
#ifndef MUON_TIMELINE_H
#define MUON_TIMELINE_H

#include "device/device.h"

#include <math.h>
#include <stdio.h>

#define MUON_PATH_BYTES 1024

typedef struct muon_timeline {
  muon_stats counters; /* those from `steps` on */
  muon_device *device;
  int32_t rank;
  muon_phase phase; /* MUON_PHASE_COUNT outside a step */
  double phase_start;
  FILE *trace;
  int64_t trace_offset_us;
  double measured_speed; /* over the stated one, as the latest rebalancing found it; 0: 1 */
} muon_timeline;

/* The speed that plans assume for this rank. The bounds keep every predicted time finite and
 * positive, which the cutting of rounds relies on. */
static inline double muon_planned_speed(const muon_timeline *timeline,
                                        const muon_resources *resources) {
  const double speed = (resources->speed > 0 ? resources->speed : 1) *
                       (timeline->measured_speed > 0 ? timeline->measured_speed : 1);
  return fmin(fmax(speed, 1e-12), 1e12);
}

/* Ends the current phase and starts the next. */
void muon_phase_enter(muon_timeline *timeline, muon_phase phase);
/* Does nothing if `prefix` is empty. `id` tells a world's optimizers apart. */
muon_status muon_trace_open(muon_timeline *timeline, const char *prefix,
                            const muon_world_info *info, int32_t id);
void muon_trace_close(muon_timeline *timeline);

#endif
