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
  MUON_NEW(w->quotas, problem->args.member_count);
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
  void *arrays[] = {w->waves.data, w->runs.data,    w->loads.data,  w->costs,
                    w->quotas,     w->class_counts, w->lent_seconds};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
}

/* A rank's part of the wave that is being cut. */
typedef struct share {
  muon_open_round round;
  muon_quota used;
  int32_t latest_class;
} share;

static bool is_due(const muon_waves *w, const muon_queues *queues, int queue) {
  return queues->start[queue + 1] - queues->next[queue] > (w->keeps_tail && queue == MUON_SMALL);
}

/* A matrix joins if half of it is within the quota: that of its owner, and that of its holder if it
 * has only one, since many owners may take from the same. */
static muon_status take(muon_waves *w, int queue, muon_quota quota, share *own) {
  const muon_problem *problem = w->backlog->problem;
  muon_queues *queues = &w->backlog->ranks[own->round.rank];
  for (; is_due(w, queues, queue); queues->next[queue]++) {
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

static void raise_holders(muon_waves *w, const muon_queued *matrix) {
  const muon_sharding *sharding = muon_class_sharding(w->backlog->problem, matrix->class_id);
  const muon_rank_overlap *holders = muon_sharding_overlaps(w->backlog->problem, sharding);
  for (const muon_rank_overlap *h = holders; h < holders + sharding->overlap_count; h++)
    w->quotas[h->rank] = at_least(w->quotas[h->rank], matrix->seconds, matrix->wire_seconds);
}

/* Sets the ranks' quotas, raised to the largest matrix that is due, since they wait for that one
 * anyway. Returns whether there is any. */
static bool set_quotas(muon_waves *w, const muon_wave_shape *shape, bool leads) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  const muon_quota asked = leads ? shape->lead_quota : shape->quota;
  muon_quota largest = asked;
  bool any = false;
  for (int32_t rank = 0; rank < ranks; rank++) w->quotas[rank] = asked;
  for (int32_t rank = 0; rank < ranks; rank++) {
    const muon_queues *queues = &w->backlog->ranks[rank];
    for (int queue = leads ? MUON_SMALL : MUON_LARGE; queue < MUON_LOCAL; queue++) {
      if (!is_due(w, queues, queue)) continue;
      const muon_queued *next = queues->next[queue];
      any = true;
      largest = at_least(largest, next->seconds, next->wire_seconds);
      w->quotas[rank] = at_least(w->quotas[rank], next->seconds, next->wire_seconds);
      if (shape->peers_only && queue != MUON_SMALL && next->wire_seconds > asked.wire_seconds)
        raise_holders(w, next);
    }
  }
  for (int32_t rank = 0; !shape->peers_only && rank < ranks; rank++) w->quotas[rank] = largest;
  return any;
}

muon_status muon_waves_cut(muon_waves *w, const muon_wave_shape *shape) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  muon_backlog_rewind(w->backlog);
  w->waves.size = w->runs.size = w->loads.size = 0;
  w->keeps_tail = shape->short_tail;
  for (w->count = 0;; w->count++) {
    muon_wave wave = {w->runs.size / (int64_t)sizeof(muon_change), .slices = {1, 1}};
    const bool leads = w->count < shape->lead && set_quotas(w, shape, true);
    bool any = leads || set_quotas(w, shape, false);
    if (!any && w->keeps_tail) {
      w->keeps_tail = false;
      any = set_quotas(w, shape, false);
    }
    memset(w->lent_seconds, 0, (size_t)ranks * sizeof *w->lent_seconds);
    for (int32_t rank = 0; any && rank < ranks; rank++) {
      share own = {muon_round_open(w->backlog, rank), .latest_class = -1};
      for (int queue = leads ? MUON_SMALL : MUON_LARGE; queue < MUON_LOCAL; queue++)
        MUON_TRY(take(w, queue, w->quotas[rank], &own));
    }
    if (any) MUON_TRY(price(w, &wave));
    MUON_TRY(muon_bytes_append(&w->waves, &wave, sizeof wave));
    if (!any) return MUON_OK;
  }
}
