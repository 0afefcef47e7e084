/* Times this rank's arithmetic, so that a later plan can go by its real speed. Each batch is timed
 * by the device's own clock: on a GPU the host's would show only how long it took to queue. The
 * latest steps are kept, summed by recipe. */
#ifndef MUON_STOPWATCH_H
#define MUON_STOPWATCH_H

#include "device/device.h"
#include "plan/schedule.h"

#define MUON_TIMED_STEPS 16

/* What one step spent on the matrices of one recipe. */
typedef struct muon_recipe_time {
  double seconds;
  int32_t matrices;
  int32_t batches;
} muon_recipe_time;

typedef struct muon_timed_batch {
  muon_timer *timer; /* NULL where the host's clock is right, and gives `seconds` */
  double seconds;
  int32_t recipe;
  int32_t matrices;
} muon_timed_batch;

typedef struct muon_stopwatch {
  muon_device *device;
  const muon_layout *layout;
  muon_timed_batch *batches; /* as many as a step can have */
  int64_t timers;
  int64_t count;           /* of the latest step, until they are read */
  muon_recipe_time *times; /* [MUON_TIMED_STEPS][recipes], a ring */
  int64_t steps;           /* that have gone into the ring */
} muon_stopwatch;

muon_status muon_stopwatch_create(muon_device *device, const muon_route *route, muon_stopwatch *w);
void muon_stopwatch_destroy(muon_stopwatch *w);

/* muon_batch_start(), timed. */
muon_status muon_stopwatch_run(muon_stopwatch *w, const muon_batch *batch);
/* Between steps. Moves the latest step into the ring. It never waits: a step that the device is
 * still working on is left out. */
muon_status muon_stopwatch_read(muon_stopwatch *w);

#endif
