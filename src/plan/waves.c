/* See waves.h. */
#include "plan/waves.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SLICES 256 /* that are simulated for one transfer */

static void raise_to(muon_quota *quota, muon_quota least) {
  for (int r = 0; r < MUON_RESOURCES; r++)
    quota->seconds[r] = muon_larger(quota->seconds[r], least.seconds[r]);
}

muon_status muon_waves_create(muon_backlog *backlog, const muon_rank_cost *costs, muon_waves *w) {
  const muon_problem *problem = backlog->problem;
  *w = (muon_waves){backlog};
  MUON_NEW(w->costs, problem->args.member_count);
  MUON_NEW(w->quotas, problem->args.member_count);
  MUON_NEW(w->carried, problem->args.member_count);
  MUON_NEW(w->class_counts, problem->class_ids.count);
  MUON_NEW(w->lent, problem->args.member_count);
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const muon_queues *queues = &backlog->ranks[rank];
    muon_quota all = {{costs[rank].traffic.seconds[0], costs[rank].traffic.seconds[1]}};
    for (const muon_queued *matrix = queues->start[0]; matrix < queues->start[MUON_LOCAL]; matrix++)
      all.seconds[MUON_ARITHMETIC] += matrix->seconds;
    raise_to(&w->whole, all);
  }
  return muon_cost_model_create(problem, &w->model);
}

void muon_waves_destroy(muon_waves *w) {
  muon_cost_model_destroy(&w->model);
  void *arrays[] = {w->waves.data, w->runs.data, w->loads.data,   w->costs,
                    w->quotas,     w->carried,   w->class_counts, w->lent};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
}

/* What a matrix asks of the wave that gathers it, or of the `next`. */
static muon_quota demand(const muon_waves *w, const muon_queued *matrix, bool next) {
  const bool scatters = muon_straddles(w, matrix) == next;
  return (muon_quota){{next ? 0 : matrix->wire_seconds[MUON_GATHER],
                       scatters ? matrix->wire_seconds[MUON_SCATTER] : 0,
                       scatters ? matrix->seconds : 0}};
}

static void add(muon_quota *sum, muon_quota part) {
  for (int r = 0; r < MUON_RESOURCES; r++) sum->seconds[r] += part.seconds[r];
}

static bool is_within(const muon_waves *w, int32_t rank, const muon_quota *used, muon_quota more) {
  for (int r = 0; r < MUON_RESOURCES; r++) {
    const double counted = more.seconds[r] / (w->shape.strict ? 1 : 2);
    if (counted > 0 && used->seconds[r] + counted > w->quotas[rank].seconds[r]) return false;
  }
  return true;
}

/* A matrix must be within the quota of its owner, and that of its holder if it has only one, since
 * many owners may take from the same. */
static muon_status take(muon_waves *w, int32_t rank, int first_queue) {
  const muon_problem *problem = w->backlog->problem;
  muon_queues *queues = &w->backlog->ranks[rank];
  muon_open_round round = muon_round_open(w->backlog, rank);
  muon_quota used = w->carried[rank];
  w->carried[rank] = (muon_quota){0};
  for (int queue = first_queue; queue < MUON_LOCAL; queue++) {
    for (int32_t class_id = -1; muon_queues_have(queues, queue); queues->next[queue]++) {
      muon_queued *matrix = queues->next[queue];
      const muon_sharding *sharding = muon_class_sharding(problem, matrix->class_id);
      muon_quota *lent = sharding->overlap_count == 1
                             ? &w->lent[muon_sharding_overlaps(problem, sharding)->rank]
                             : &(muon_quota){0};
      const muon_quota asked = demand(w, matrix, false);
      if (!is_within(w, rank, &used, asked) || !is_within(w, rank, lent, asked) ||
          !muon_round_add(w->backlog, &round, matrix))
        break;
      add(&used, asked);
      add(lent, (muon_quota){{asked.seconds[0], asked.seconds[1]}});
      add(&w->carried[rank], demand(w, matrix, true));
      matrix->wave = w->count;
      if (muon_straddles(w, matrix)) w->straddled_until = w->count + 2;
      if (matrix->class_id != class_id) {
        const muon_wave_run run = {{class_id = matrix->class_id, rank},
                                   {w->count, w->count + muon_straddles(w, matrix)}};
        MUON_TRY(muon_bytes_append(&w->runs, &run, sizeof run));
      }
      ((muon_wave_run *)(w->runs.data + w->runs.size))[-1].change.count++;
    }
    if (queue == MUON_LARGE && w->shape.straddles) muon_round_part(w->backlog, &round);
  }
  return MUON_OK;
}

/* The cost model counts the traffic of the wave's gather or scatter as if it were a whole step. */
static muon_status count_traffic(muon_waves *w, muon_direction d) {
  const muon_problem *problem = w->backlog->problem;
  muon_wave_load *loads = muon_wave_loads(w, w->count);
  muon_cost_model_clear(&w->model);
  const muon_wave_run *end = (const muon_wave_run *)(w->runs.data + w->runs.size);
  for (const muon_wave_run *run = muon_wave_runs(w, w->count - 1); run < end; run++) {
    if (run->waves[d] != w->count) continue;
    MUON_TRY(muon_cost_model_apply(&w->model, run->change));
    w->class_counts[run->change.class_id] += run->change.count;
  }
  for (int32_t class_id = 0; class_id < problem->class_ids.count; class_id++) {
    const int64_t count = w->class_counts[class_id];
    if (count == 0) continue;
    w->class_counts[class_id] = 0;
    muon_cost_model_charge_holders(&w->model, class_id, count);
    const muon_sharding *sharding = muon_class_sharding(problem, class_id);
    const muon_rank_overlap *holders = muon_sharding_overlaps(problem, sharding);
    for (const muon_rank_overlap *h = holders; h < holders + sharding->overlap_count; h++)
      loads[h->rank].held_share[d] +=
          (float)(count * h->elements) / (float)problem->fixed_work[h->rank].elements;
  }
  muon_cost_model_report(&w->model, w->costs);
  return MUON_OK;
}

static muon_status price(muon_waves *w, muon_wave *wave) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  const int64_t bytes = ranks * (int64_t)sizeof(muon_wave_load);
  MUON_TRY(muon_bytes_resize(&w->loads, w->loads.size + bytes));
  muon_wave_load *loads = memset(muon_wave_loads(w, w->count), 0, (size_t)bytes);
  for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER; d++) {
    const bool differs = d == MUON_GATHER || w->straddled_until > w->count;
    if (differs) MUON_TRY(count_traffic(w, d));
    for (int32_t rank = 0; rank < ranks; rank++) {
      const muon_rank_traffic *traffic = &w->costs[rank].traffic;
      const int64_t room = muon_max(w->backlog->ranks[rank].memory.slot_bytes[d], 1);
      if (!differs) loads[rank].held_share[d] = loads[rank].held_share[MUON_GATHER];
      loads[rank].wire_seconds[d] = (float)traffic->seconds[d];
      if (traffic->bytes[d] / wave->slices[d] > room)
        wave->slices[d] = (int32_t)muon_min(muon_ceil_div(traffic->bytes[d], room), MOST_SLICES);
    }
  }
  return MUON_OK;
}

/* Those who wait for a matrix anyway may as well move as much. */
static void raise_peers(muon_waves *w, const muon_queued *matrix, muon_quota asked, bool next) {
  const muon_sharding *sharding = muon_class_sharding(w->backlog->problem, matrix->class_id);
  const muon_rank_overlap *holders = muon_sharding_overlaps(w->backlog->problem, sharding);
  const muon_quota needed = demand(w, matrix, next);
  raise_to(&w->quotas[matrix->owner], needed);
  if (matrix->queue == MUON_SMALL ||
      (needed.seconds[0] <= asked.seconds[0] && needed.seconds[1] <= asked.seconds[1]))
    return;
  for (const muon_rank_overlap *h = holders; h < holders + sharding->overlap_count; h++)
    raise_to(&w->quotas[h->rank], needed);
}

/* Sets the ranks' quotas, raised to the largest matrices that are due, if there are any. */
static bool set_quotas(muon_waves *w, int first_queue) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  muon_quota asked = w->whole;
  const int32_t later = w->shape.parts - 1;
  const double first = w->shape.first_share / w->shape.parts;
  for (int r = 0; w->count < later && r < MUON_RESOURCES; r++)
    asked.seconds[r] *= w->count == 0 ? first : (1 - first) / later;
  bool any = false;
  for (int32_t rank = 0; rank < ranks; rank++) w->quotas[rank] = asked;
  for (int32_t rank = 0; rank < ranks; rank++) {
    const muon_queues *queues = &w->backlog->ranks[rank];
    if (w->carried[rank].seconds[MUON_ARITHMETIC] > 0) {
      any = true;
      raise_peers(w, queues->next[MUON_LARGE] - 1, asked, true);
    }
    for (int queue = first_queue; queue < MUON_LOCAL; queue++) {
      if (!muon_queues_have(queues, queue)) continue;
      any = true;
      raise_peers(w, queues->next[queue], asked, false);
    }
  }
  return any;
}

muon_status muon_waves_cut(muon_waves *w, const muon_wave_shape *shape) {
  const int32_t ranks = w->backlog->problem->args.member_count;
  muon_backlog_rewind(w->backlog);
  w->waves.size = w->runs.size = w->loads.size = 0;
  w->shape = *shape;
  w->straddled_until = 0;
  for (w->count = 0;; w->count++) {
    muon_wave wave = {w->runs.size / (int64_t)sizeof(muon_wave_run), .slices = {1, 1}};
    const bool leads = w->count < shape->lead && set_quotas(w, MUON_SMALL);
    if (!leads && !set_quotas(w, MUON_LARGE))
      return muon_bytes_append(&w->waves, &wave, sizeof wave);
    memset(w->lent, 0, (size_t)ranks * sizeof *w->lent);
    for (int32_t rank = 0; rank < ranks; rank++)
      MUON_TRY(take(w, rank, leads ? MUON_SMALL : MUON_LARGE));
    MUON_TRY(price(w, &wave));
    MUON_TRY(muon_bytes_append(&w->waves, &wave, sizeof wave));
  }
}
