/* See stopwatch.h. */
#include "step/stopwatch.h"

#include <stdlib.h>
#include <string.h>

/* A batch is a run of one recipe within a round. */
static int64_t most_batches(const muon_route *route) {
  int64_t count = 0;
  for (int32_t round = 0; round < route->rounds; round++) {
    const muon_recipe *last = NULL;
    for (int64_t i = route->order_start[round]; i < route->order_start[round + 1]; i++) {
      const muon_recipe *recipe = muon_unit_recipe(route, &route->units[route->order[i]]);
      count += recipe != last;
      last = recipe;
    }
  }
  return count;
}

muon_status muon_stopwatch_create(muon_device *device, const muon_route *route, muon_stopwatch *w) {
  const int64_t batches = most_batches(route);
  *w = (muon_stopwatch){device, route->layout};
  MUON_NEW(w->times, batches > 0 ? MUON_TIMED_STEPS * w->layout->recipe_count : 0);
  MUON_NEW(w->batches, batches);
  for (; device->table->timer_create && w->timers < batches; w->timers++)
    MUON_TRY(device->table->timer_create(device, &w->batches[w->timers].timer));
  return MUON_OK;
}

void muon_stopwatch_destroy(muon_stopwatch *w) {
  for (int64_t i = 0; i < w->timers; i++)
    w->device->table->timer_destroy(w->device, w->batches[i].timer);
  free(w->batches);
  free(w->times);
}

muon_status muon_stopwatch_run(muon_stopwatch *w, const muon_batch *batch) {
  muon_timed_batch *timed = &w->batches[w->count];
  timed->recipe = (int32_t)(batch->recipe - w->layout->recipes);
  timed->matrices = (int32_t)batch->count;
  const muon_device_table *table = w->device->table;
  const double start = muon_seconds();
  if (timed->timer) MUON_TRY(table->timer_mark(w->device, timed->timer, MUON_TIMER_START));
  MUON_TRY(muon_batch_start(w->device, batch));
  if (timed->timer) MUON_TRY(table->timer_mark(w->device, timed->timer, MUON_TIMER_STOP));
  timed->seconds = muon_seconds() - start;
  w->count++;
  return MUON_OK;
}

muon_status muon_stopwatch_read(muon_stopwatch *w) {
  const int64_t count = w->count, recipes = w->layout->recipe_count;
  w->count = 0;
  if (count == 0) return MUON_OK;
  for (muon_timed_batch *b = w->batches; b < w->batches + count; b++) {
    if (b->timer) MUON_TRY(w->device->table->timer_read(w->device, b->timer, &b->seconds));
    if (b->seconds < 0) return MUON_OK;
  }
  muon_recipe_time *times = w->times + w->steps++ % MUON_TIMED_STEPS * recipes;
  memset(times, 0, (size_t)recipes * sizeof *times);
  for (const muon_timed_batch *b = w->batches; b < w->batches + count; b++) {
    times[b->recipe].seconds += b->seconds;
    times[b->recipe].matrices += b->matrices;
    times[b->recipe].batches++;
  }
  return MUON_OK;
}
