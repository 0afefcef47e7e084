/* See waves.h. */
#include "plan/waves.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SLICES 256 /* that are simulated for one transfer */

static muon_quota at_least(muon_quota quota, double seconds, double wire_seconds) {
  return (muon_quota){muon_larger(quota.seconds, seconds),
                      muon_larger(quota.wire_seconds, wire_seconds)};
}

muon_status muon_waves_create(muon_backlog *backlog, const muon_rank_cost *costs, muon_waves *w) {
  const muon_problem *problem = backlog->problem;
  *w = (muon_waves){backlog};
  MUON_NEW(w->costs, problem->args.member_count);
  MUON_NEW(w->class_counts, problem->class_ids.count);
  MUON_NEW(w->lent_seconds, problem->args.member_count);
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const muon_queues *queues = &backlog->ranks[rank];
    double seconds = 0;
    for (const muon_queued *matrix = queues->start[0]; matrix < queues->start[MUON_LOCAL]; matrix++)
      seconds += matrix->seconds;
    w->whole = at_least(w->whole, seconds, costs[rank].wire_seconds);
  }
  return muon_cost_model_create(problem, &w->model);
}

void muon_waves_destroy(muon_waves *w) {
  muon_cost_model_destroy(&w->model);
  void *arrays[] = {w->waves.data, w->runs.data,    w->loads.data,
                    w->costs,      w->class_counts, w->lent_seconds};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
}

/* A rank's part of the wave that is being cut. */
typedef struct share {
  muon_open_round round;
  muon_quota used;
  int32_t latest_class;
} share;

/* A matrix joins if half of it is within the quota: that of its owner, and that of its holder if it
 * has only one, since many owners may take from the same. */
static muon_status take(muon_waves *w, int queue, muon_quota quota, share *own) {
  const muon_problem *problem = w->backlog->problem;
  muon_queues *queues = &w->backlog->ranks[own->round.rank];
  for (; muon_queues_have(queues, queue); queues->next[queue]++) {
    muon_queued *matrix = queues->next[queue];
    const muon_sharding *sharding = muon_class_sharding(problem, matrix->class_id);
    double *lent = sharding->overlap_count == 1
                       ? &w->lent_seconds[muon_sharding_overlaps(problem, sharding)->rank]
                       : &(double){0};
    if (own->used.seconds + matrix->seconds / 2 > quota.seconds ||
        muon_larger(own->used.wire_seconds, *lent) + matrix->wire_seconds / 2 >
            quota.wire_seconds ||
        !muon_round_add(w->backlog, &own->round, matrix))
      break;
    own->used.seconds += matrix->seconds;
    own->used.wire_seconds += matrix->wire_seconds;
    *lent += matrix->wire_seconds;
    matrix->wave = w->count;
    if (matrix->class_id != own->latest_class) {
      const muon_change run = {own->latest_class = matrix->class_id, matrix->owner};
      MUON_TRY(muon_bytes_append(&w->runs, &run, sizeof run));
    }
    ((muon_change *)(w->runs.data + w->runs.size))[-1].count++;
    w->class_counts[matrix->class_id]++;
  }
  return MUON_OK;
}

/* The cost model counts the wave's traffic as if it were a whole step. */
static muon_status price(muon_waves *w, muon_wave *wave) {
  const muon_problem *problem = w->backlog->problem;
  const int64_t bytes = problem->args.member_count * (int64_t)sizeof(muon_wave_load);
  MUON_TRY(muon_bytes_resize(&w->loads, w->loads.size + bytes));
  muon_wave_load *loads = memset(muon_wave_loads(w, w->count), 0, (size_t)bytes);
  muon_cost_model_clear(&w->model);
  for (int64_t i = wave->first_run; i < w->runs.size / (int64_t)sizeof(muon_change); i++) {
    const muon_change run = ((const muon_change *)w->runs.data)[i];
    MUON_TRY(muon_cost_model_apply(&w->model, run));
    const int64_t count = w->class_counts[run.class_id];
    if (count == 0) continue;
    w->class_counts[run.class_id] = 0;
    muon_cost_model_charge_holders(&w->model, run.class_id, count);
    const muon_sharding *sharding = muon_class_sharding(problem, run.class_id);
    const muon_rank_overlap *holders = muon_sharding_overlaps(problem, sharding);
    for (const muon_rank_overlap *h = holders; h < holders + sharding->overlap_count; h++)
      loads[h->rank].held_share +=
          (float)(count * h->elements) / (float)problem->fixed_work[h->rank].elements;
  }
  muon_cost_model_report(&w->model, w->costs);
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const muon_rank_traffic *traffic = &w->costs[rank].traffic;
    for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER; d++) {
      const int64_t room = muon_max(w->backlog->ranks[rank].memory.slot_bytes[d], 1);
      loads[rank].wire_seconds[d] = (float)traffic->seconds[d];
      if (traffic->bytes[d] / wave->slices[d] > room)
        wave->slices[d] = (int32_t)muon_min(muon_ceil_div(traffic->bytes[d], room), MOST_SLICES);
    }
  }
  return MUON_OK;
}

/* Raises the quota to the largest matrix that is due, since all ranks wait for that one anyway.
 * Returns whether there is any. */
static bool fit_largest(const muon_backlog *backlog, int first_queue, muon_quota *quota) {
  bool any = false;
  for (int32_t rank = 0; rank < backlog->problem->args.member_count; rank++) {
    const muon_queues *queues = &backlog->ranks[rank];
    for (int queue = first_queue; queue < MUON_LOCAL; queue++) {
      if (!muon_queues_have(queues, queue)) continue;
      *quota = at_least(*quota, queues->next[queue]->seconds, queues->next[queue]->wire_seconds);
      any = true;
    }
  }
  return any;
}

muon_status muon_waves_cut(muon_waves *w, int32_t parts, int32_t lead) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  muon_backlog_rewind(w->backlog);
  w->waves.size = w->runs.size = w->loads.size = 0;
  for (w->count = 0;; w->count++) {
    muon_wave wave = {w->runs.size / (int64_t)sizeof(muon_change), .slices = {1, 1}};
    muon_quota quota = {w->whole.seconds / parts, w->whole.wire_seconds / parts};
    const bool leads = w->count < lead && fit_largest(w->backlog, MUON_SMALL, &quota);
    const bool any = leads || fit_largest(w->backlog, MUON_LARGE, &quota);
    memset(w->lent_seconds, 0, (size_t)ranks * sizeof *w->lent_seconds);
    for (int32_t rank = 0; any && rank < ranks; rank++) {
      share own = {muon_round_open(w->backlog, rank), .latest_class = -1};
      if (!leads) MUON_TRY(take(w, MUON_LARGE, quota, &own));
      MUON_TRY(take(w, MUON_SMALL, quota, &own));
    }
    if (any) MUON_TRY(price(w, &wave));
    MUON_TRY(muon_bytes_append(&w->waves, &wave, sizeof wave));
    if (!any) return MUON_OK;
  }
}
