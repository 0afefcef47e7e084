/* Runs all ranks through the waves (waves.h) as step/step.c and step/exchange.c would. Wherever a
 * rank would wait, it gets a round of its local matrices instead, and those that are left at the
 * end hide the last scatter. So one run both cuts the rounds and times them. Several cuts into
 * waves are tried, and the shortest step is kept. */
#include "plan/simulate.h"

#include "plan/waves.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_GAIN 0.003 /* of the step, for which a later trial is preferred */
#define NEAR_BOUND 1.01  /* no trial follows such a one */
#define MOST_LEAD 2
#define EARLY_WAVES 4 /* at least, so that some can leave while the backward pass goes on */
/* Ranks times transfers. No trial starts once they have taken this many, in about 0.1 s. */
#define MOST_EFFORT 400000

/* As in step/exchange.h. */
typedef struct cursor {
  int32_t wave;
  int32_t slice;
  int64_t count;
} cursor;

/* Where local matrices stop when they fill a wait. Stopping short wastes a moment of the rank's
 * own. Going past the wait's end holds up its peers, and whole rounds more so, but start fewer
 * batches. */
typedef enum filling { PAST_THE_END, SHORT_OF_THE_END, WHOLE_ROUNDS, FILLINGS } filling;

typedef struct simulator {
  const muon_problem *problem;
  const muon_rank_cost *costs; /* the balancer's */
  int32_t ranks;
  muon_backlog backlog;
  muon_waves waves;
  muon_simulation *best;
  int64_t effort;

  filling filling;
  int32_t round;
  int32_t busy_rounds;
  cursor posted[2], finished[2]; /* by direction */
  /* Times, of each rank: */
  double *now, *waited, *busy, *early, *link_free, *scratch;
  double *ends[2][2]; /* of the transfers under way, by direction and slot */
  struct latest {
    int64_t stamp;
    double holder, owner;
  } * latest; /* of each sharding */
  int64_t stamp;
} simulator;

/* ---- Transfers ---- */

/* Raises each rank's time to the latest among the ranks that it exchanges with in the wave. The
 * first pass finds the latest holder and owner of each sharding, and the second tells them of each
 * other. */
static void meet_peers(simulator *s, muon_direction direction, int32_t index, double *times) {
  const muon_problem *problem = s->problem;
  const double *own = memcpy(s->scratch, times, (size_t)s->ranks * sizeof *times);
  const muon_wave_run *end = muon_wave_runs(&s->waves, index + 1);
  for (int pass = 0; pass < 2; pass++) {
    s->stamp++;
    for (const muon_wave_run *each = muon_wave_runs(&s->waves, index - 1); each < end; each++) {
      if (each->waves[direction] != index) continue;
      const muon_change *run = &each->change;
      struct latest *latest = &s->latest[muon_problem_class(problem, run->class_id)->sharding];
      const muon_sharding *sharding = muon_class_sharding(problem, run->class_id);
      const muon_rank_overlap *holders = muon_sharding_overlaps(problem, sharding);
      const int32_t unseen = latest->stamp == s->stamp ? 0 : sharding->overlap_count;
      if (pass == 0 && unseen) *latest = (struct latest){0};
      latest->stamp = s->stamp;
      for (const muon_rank_overlap *h = holders; h < holders + unseen; h++) {
        if (pass == 0) latest->holder = muon_larger(latest->holder, own[h->rank]);
        if (pass == 1 && own[h->rank] > 0)
          times[h->rank] = muon_larger(times[h->rank], latest->owner);
      }
      latest->owner = muon_larger(latest->owner, own[run->owner]);
      if (own[run->owner] > 0) times[run->owner] = muon_larger(times[run->owner], latest->holder);
    }
  }
}

static cursor advance(const simulator *s, muon_direction direction, cursor *at) {
  const cursor before = *at;
  const bool last = at->slice + 1 == muon_wave_at(&s->waves, at->wave)->slices[direction];
  *at = (cursor){at->wave + last, last ? 0 : at->slice + 1, at->count + 1};
  return before;
}

static void work(simulator *s, int32_t rank, double seconds) {
  s->now[rank] += seconds;
  s->busy[rank] += seconds;
}

/* Between GPUs a transfer starts when all of a rank's peers have posted it and their links are
 * free, and ends when the last of them has moved its bytes. Between CPUs each end copies, half of
 * it here and half in finish(). A rank with nothing to move has the time 0, and meets nobody. */
static void post(simulator *s, muon_direction direction) {
  const muon_profile *profile = s->problem->args.profile;
  const bool gpus = profile->device == MUON_DEVICE_CUDA;
  const cursor at = advance(s, direction, &s->posted[direction]);
  const double part = 1.0 / muon_wave_at(&s->waves, at.wave)->slices[direction];
  const muon_wave_load *loads = muon_wave_loads(&s->waves, at.wave);
  s->effort += s->ranks;
  double *ends = s->ends[direction][at.count % 2];
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const double wire = part * loads[rank].wire_seconds[direction];
    if (direction == MUON_GATHER)
      work(s, rank,
           part * loads[rank].held_share[direction] * s->problem->fixed_work[rank].advance_seconds);
    ends[rank] = 0;
    if (wire == 0) continue;
    const double posted = s->now[rank];
    s->now[rank] += (1 - profile->overlap) * (gpus ? wire : wire / 2) + profile->latency_seconds;
    ends[rank] =
        gpus ? muon_larger(posted, s->link_free[rank]) + profile->latency_seconds : s->now[rank];
  }
  meet_peers(s, direction, at.wave, ends);
  if (!gpus) return;
  for (int32_t rank = 0; rank < s->ranks; rank++)
    ends[rank] += part * loads[rank].wire_seconds[direction];
  meet_peers(s, direction, at.wave, ends);
  for (int32_t rank = 0; rank < s->ranks; rank++)
    s->link_free[rank] = muon_larger(s->link_free[rank], ends[rank]);
}

static void finish(simulator *s, muon_direction direction) {
  const muon_profile *profile = s->problem->args.profile;
  const double copied = profile->device == MUON_DEVICE_CUDA ? 0 : (1 - profile->overlap) / 2;
  const cursor at = advance(s, direction, &s->finished[direction]);
  const double part = 1.0 / muon_wave_at(&s->waves, at.wave)->slices[direction];
  const muon_wave_load *loads = muon_wave_loads(&s->waves, at.wave);
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const double wait = muon_larger(0, s->ends[direction][at.count % 2][rank] - s->now[rank]);
    s->waited[rank] += wait;
    s->now[rank] += wait + copied * part * loads[rank].wire_seconds[direction];
    if (direction == MUON_SCATTER)
      work(s, rank,
           part * loads[rank].held_share[direction] * s->problem->fixed_work[rank].apply_seconds);
  }
}

/* Has the transfers of `posted` waves posted, and those of `finished` waves finished. */
static void transfer(simulator *s, muon_direction d, int32_t posted, int32_t finished) {
  for (;;) {
    const bool due = s->posted[d].wave < muon_min(posted, s->waves.count);
    if (due && s->posted[d].count < s->finished[d].count + 2) {
      post(s, d);
    } else if (s->finished[d].wave < finished || (due && d == MUON_SCATTER)) {
      finish(s, d);
    } else {
      return;
    }
  }
}

/* ---- Arithmetic ---- */

/* Adds matrices to a round until it takes `seconds`, or is full. */
static void take(simulator *s, muon_open_round *round, int queue, int32_t number, double seconds) {
  muon_queues *queues = &s->backlog.ranks[round->rank];
  for (; muon_queues_have(queues, queue); queues->next[queue]++) {
    muon_queued *next = queues->next[queue];
    const double added = next->seconds + (round->matrices == 0 ? next->batch_seconds : 0);
    if (round->seconds + (s->filling == SHORT_OF_THE_END ? added : 0) >= seconds ||
        !muon_round_add(&s->backlog, round, next))
      return;
    next->timing = (muon_unit_timing){number, {number, number}};
  }
}

/* Full rounds may leave a short last one, which would not fill a GPU. This is the length of even
 * ones. */
static double even_seconds(simulator *s, int32_t rank, int queue) {
  muon_queues *queues = &s->backlog.ranks[rank];
  const muon_queues before = *queues;
  double seconds = 0;
  int32_t rounds = 0;
  for (; muon_queues_have(queues, queue); rounds++) {
    muon_open_round round = muon_round_open(&s->backlog, rank);
    take(s, &round, queue, 0, INFINITY);
    seconds += round.seconds;
  }
  queues->next[queue] = before.next[queue];
  queues->memory.peak = before.memory.peak;
  /* The nudge keeps equal matrices in equal rounds despite the rounding of their sum. */
  return rounds > 1 ? seconds / rounds * (1 - 1e-9) : INFINITY;
}

/* Keeps each rank busy with a queue until its time in `until`, or with NULL to the queue's end. */
static void fill(simulator *s, int queue, const double *until) {
  const bool evenly = !until && s->problem->device != MUON_DEVICE_CPU && s->waves.count == 0;
  int32_t end = s->round;
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const double stop = until ? until[rank] : INFINITY;
    const double longest = evenly ? even_seconds(s, rank, queue) : INFINITY;
    int32_t number = s->round;
    while (muon_queues_have(&s->backlog.ranks[rank], queue) && s->now[rank] < stop) {
      muon_open_round round = muon_round_open(&s->backlog, rank);
      const bool timed = until && s->filling != WHOLE_ROUNDS;
      take(s, &round, queue, number, timed ? stop - s->now[rank] : longest);
      if (round.matrices == 0) break;
      number++;
      work(s, rank, round.seconds);
    }
    end = (int32_t)muon_max(end, number);
  }
  s->busy_rounds += end - s->round;
  s->round = end;
}

/* Computes, in one round, the matrices of some queues that a wave has gathered in round `gathered`.
 * No local matrix joins them. A GPU's batch moves all of its weights itself or none, so that would
 * cost the matrix a pass, and make its last bits depend on its round. */
static void compute(simulator *s, int32_t index, int first_queue, int end_queue, int32_t gathered) {
  bool any = false;
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    muon_queues *queues = &s->backlog.ranks[rank];
    muon_open_round round = muon_round_open(&s->backlog, rank);
    for (int queue = first_queue; queue < end_queue; queue++) {
      while (muon_queues_have(queues, queue) && queues->next[queue]->wave == index) {
        muon_queued *matrix = queues->next[queue]++;
        muon_round_add(&s->backlog, &round, matrix); /* the peak has grown for it, so it fits */
        matrix->timing =
            (muon_unit_timing){s->round, {gathered, s->round + (s->round != gathered)}};
        any = true;
      }
    }
    work(s, rank, round.seconds);
  }
  s->busy_rounds += any;
  s->round++;
}

/* When each rank could go through a wave without waiting: its gather has arrived, and so have the
 * scatters whose slots it needs. */
static const double *blocked_until(simulator *s, int32_t index) {
  double *until = memset(s->scratch, 0, (size_t)s->ranks * sizeof *until);
  for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER; d++) {
    const bool spares_one = d == MUON_SCATTER && muon_wave_at(&s->waves, index)->slices[d] == 1;
    const int64_t needed = s->posted[d].count - spares_one;
    for (int32_t rank = 0; needed > s->finished[d].count && rank < s->ranks; rank++)
      until[rank] = muon_larger(until[rank], s->ends[d][(needed - 1) % 2][rank]);
  }
  /* A straddling matrix fills its owner's wait. */
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const muon_queues *queues = &s->backlog.ranks[rank];
    if (muon_queues_have(queues, MUON_LARGE) && queues->next[MUON_LARGE]->wave < index)
      until[rank] = 0;
  }
  return until;
}

static void start_step(simulator *s) {
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    s->waited[rank] = s->link_free[rank] = s->busy[rank] = 0;
    s->now[rank] = s->waves.model.verdict_seconds;
    work(s, rank, s->problem->fixed_work[rank].averaging_seconds);
    muon_queues *queues = &s->backlog.ranks[rank];
    memcpy(queues->next, queues->start, sizeof queues->next);
  }
  s->round = s->busy_rounds = 0;
  s->posted[0] = s->posted[1] = s->finished[0] = s->finished[1] = (cursor){0};
}

/* What may travel during the backward pass: delayed updates (step/prefetch.h), which still have to
 * reach the GPU and be applied, and then all gradients but one wave's. That is the mean wave, since
 * a short last one does not make the first layer's gradients arrive sooner. */
static void hand_over(simulator *s) {
  const muon_assign_args *args = &s->problem->args;
  const bool prefetches = args->delay && !args->mixed;
  if (prefetches) transfer(s, MUON_SCATTER, s->waves.count, s->waves.count);
  memcpy(s->early, s->now, (size_t)s->problem->first_owner * sizeof *s->now);
  transfer(s, MUON_GATHER, s->waves.count, s->waves.count);
  for (int32_t rank = 0; rank < s->problem->first_owner; rank++) {
    const double last = (s->now[rank] - s->early[rank]) / (double)muon_max(s->waves.count, 1);
    s->early[rank] = s->now[rank] - last - s->waves.model.verdict_seconds - s->busy[rank];
    if (prefetches && args->gpu_profile)
      s->early[rank] -=
          (double)s->costs[rank].traffic.bytes[MUON_SCATTER] / args->profile->host_bytes_per_second;
  }
}

/* The order of set_out() and run_rounds() in step/step.c. */
static void run_step(simulator *s) {
  const muon_assign_args *args = &s->problem->args;
  const int32_t waves = s->waves.count;
  start_step(s);
  if (args->early) hand_over(s);
  if (args->gather_first && !args->delay) transfer(s, MUON_GATHER, waves, waves);
  transfer(s, MUON_GATHER, 1, 0);
  for (int32_t w = 0; args->delay && w < waves; w++) {
    transfer(s, MUON_SCATTER, w + 1, 0);
    transfer(s, MUON_GATHER, w + 2, w + 1);
  }
  if (args->delay) transfer(s, MUON_SCATTER, waves, waves);
  const bool straddles = s->waves.shape.straddles;
  for (int32_t w = 0, gathered = 0; w < waves; w++) {
    fill(s, MUON_LOCAL, blocked_until(s, w));
    if (straddles && w > 0) compute(s, w - 1, MUON_LARGE, MUON_LARGE + 1, gathered);
    transfer(s, MUON_GATHER, w + 2, w + 1);
    compute(s, w, MUON_LARGE + straddles, MUON_LOCAL, gathered = s->round);
    /* A round's updates leave once the next round is queued, so that one is left empty. That also
     * keeps a straddling matrix's round from overwriting updates that have not left; see
     * divide_rounds() in step/workspace.c. */
    s->round += !args->delay && s->ranks > 1;
    transfer(s, MUON_SCATTER, w + 1, 0);
  }
  fill(s, MUON_LOCAL, NULL);
  transfer(s, MUON_SCATTER, waves, waves);
}

/* ---- The search ---- */

static double busiest_link(const simulator *s) {
  return s->waves.whole.seconds[MUON_GATHER] + s->waves.whole.seconds[MUON_SCATTER];
}

/* No order of the rounds beats a rank's own work with its transfers hidden as far as they can be,
 * nor the way of one matrix to its owner, through the method and back. */
static void keep(const simulator *s, double seconds) {
  const muon_cost_model *model = &s->waves.model;
  double bound = 0;
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const muon_queues *queues = &s->backlog.ranks[rank];
    s->best->ranks[rank] = (muon_rank_step){
        s->now[rank], fmax(0, s->busy[rank] - muon_fixed_seconds(&s->problem->fixed_work[rank])),
        s->waited[rank], s->early[rank], queues->memory};
    bound = muon_larger(bound,
                        muon_cost_model_overlap(model, s->busy[rank], s->costs[rank].wire_seconds));
    for (const muon_queued *m = queues->start[0]; m < queues->start[MUON_QUEUES]; m++) {
      s->best->timings[m->matrix] = m->timing;
      bound = muon_larger(bound, model->verdict_seconds + m->batch_seconds + m->seconds +
                                     muon_queued_wire(m));
    }
  }
  s->best->seconds = seconds;
  s->best->bound_seconds = fmin(bound, seconds);
  s->best->rounds = s->busy_rounds;
  s->best->waves = s->waves.count;
  s->best->links_set_pace = model->stall_seconds > 0 && 2 * busiest_link(s) > bound;
}

static double slowest(const simulator *s) {
  double seconds = 0;
  for (int32_t rank = 0; rank < s->ranks; rank++) seconds = muon_larger(seconds, s->now[rank]);
  return seconds;
}

static bool is_settled(const simulator *s) {
  return s->effort > MOST_EFFORT || s->best->seconds <= NEAR_BOUND * s->best->bound_seconds;
}

static muon_status try_shape(simulator *s, const muon_wave_shape *shape, double *seconds) {
  MUON_TRY(muon_waves_cut(&s->waves, shape));
  run_step(s);
  s->effort += s->problem->args.layout->matrix_count / 8;
  *seconds = slowest(s);
  if (*seconds < s->best->seconds * (1 - LEAST_GAIN)) keep(s, *seconds);
  return MUON_OK;
}

/* A step from one shape to another. The flags toggle. */
typedef struct variation {
  double first_factor;
  int32_t parts, lead;
  bool straddles, strict;
} variation;

static muon_wave_shape vary(muon_wave_shape shape, variation by) {
  return (muon_wave_shape){shape.parts + by.parts * (1 + shape.parts / 16),
                           shape.first_share * by.first_factor, shape.lead + by.lead,
                           shape.straddles != by.straddles, shape.strict != by.strict};
}

/* With the delay, no update is there to travel while a large matrix is computed. */
static bool is_of_use(const simulator *s, const muon_wave_shape *shape) {
  const muon_assign_args *args = &s->problem->args;
  return shape->parts >= 2 && shape->first_share < shape->parts &&
         shape->lead <= (args->delay ? 0 : MOST_LEAD) &&
         (!shape->straddles || (!args->delay && s->waves.model.stall_seconds > 0));
}

/* Repeats each move for as long as it gains. `shortest` is the time of `best`. */
static muon_status climb(simulator *s, muon_wave_shape best, double shortest) {
  static const variation moves[] = {{1, .parts = 1},  {1, .strict = true},    {1.2},
                                    {0.75},           {1, .straddles = true}, {1, .lead = 1},
                                    {1, .parts = -1}, {1, .parts = 2},        {1, .parts = 3}};
  const int count = sizeof moves / sizeof *moves;
  for (int i = 0, failures = 0; failures < count && !is_settled(s);) {
    const variation by = moves[i % count];
    const muon_wave_shape shape = vary(best, by);
    double seconds = INFINITY;
    if (is_of_use(s, &shape)) MUON_TRY(try_shape(s, &shape, &seconds));
    const bool gains = seconds < shortest * (1 - LEAST_GAIN);
    failures = gains ? 0 : failures + 1;
    i += !gains || by.straddles || by.strict;
    if (seconds < shortest) best = shape;
    shortest = fmin(shortest, seconds);
  }
  return MUON_OK;
}

/* Tries a few kinds of cut: even; with a lead; straddling from the first wave, after a short lead,
 * and after a full one. Climbs from the best and, if effort is left, from the even one. */
static muon_status try_shapes(simulator *s, muon_wave_shape even) {
  static const variation kinds[] = {
      {1}, {0.85, 1, 1}, {0.9, -1, 0, true}, {0.35, 0, 1, true}, {1, 1, 1, true}};
  double seconds[sizeof kinds / sizeof *kinds] = {0};
  size_t best = 0;
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds && !is_settled(s); i++) {
    const muon_wave_shape shape = vary(even, kinds[i]);
    if (!is_of_use(s, &shape)) continue;
    MUON_TRY(try_shape(s, &shape, &seconds[i]));
    if (seconds[i] < seconds[best]) best = i;
  }
  if (best > 0) MUON_TRY(climb(s, vary(even, kinds[best]), seconds[best]));
  return climb(s, even, seconds[0]);
}

/* Fills each round as far as memory allows, and takes the balancer's word for the times, but that
 * none with traffic ends before the busiest link. This is the result only where there are too many
 * rounds to simulate. Returns how many have transfers. */
static int32_t cut_by_memory(simulator *s) {
  muon_backlog_rewind(&s->backlog);
  start_step(s);
  for (int queue = 0; queue < MUON_LOCAL; queue++) fill(s, queue, NULL);
  const int32_t waves = s->round;
  fill(s, MUON_LOCAL, NULL);
  for (int32_t rank = 0; rank < s->ranks; rank++) {
    const double linked = s->costs[rank].wire_seconds > 0 ? busiest_link(s) : 0;
    s->now[rank] = muon_larger(s->costs[rank].seconds, linked);
    s->busy[rank] = s->costs[rank].work_seconds + muon_fixed_seconds(&s->problem->fixed_work[rank]);
  }
  return waves;
}

static muon_status search(simulator *s) {
  const int64_t transfers = 2LL * cut_by_memory(s);
  const bool has_local = 2LL * s->round > transfers;
  if (transfers * s->ranks > MOST_EFFORT) {
    keep(s, slowest(s));
    return MUON_OK;
  }
  const muon_wave_shape shape = {s->problem->args.early ? EARLY_WAVES : 1, 1};
  double seconds;
  MUON_TRY(try_shape(s, &shape, &seconds));
  if (s->waves.count == 0) return MUON_OK;
  filling best = s->filling;
  while (has_local && ++s->filling < FILLINGS && s->effort < MOST_EFFORT / 2) {
    const double before = s->best->seconds;
    MUON_TRY(try_shape(s, &shape, &seconds));
    if (s->best->seconds < before) best = s->filling;
  }
  s->filling = best;
  /* A search would go by the service's time, and not by what is left for the trainers to wait. */
  if (s->problem->args.early) return MUON_OK;
  return try_shapes(s, (muon_wave_shape){(int32_t)muon_max(s->waves.count, 3), 1});
}

static muon_status prepare(simulator *s, const int32_t *owners, const muon_own_rank *own) {
  double **times[] = {&s->now,     &s->waited,     &s->busy,       &s->early,      &s->link_free,
                      &s->scratch, &s->ends[0][0], &s->ends[0][1], &s->ends[1][0], &s->ends[1][1]};
  const int64_t count = sizeof times / sizeof *times;
  MUON_NEW(s->now, count * s->ranks);
  for (int64_t i = 1; i < count; i++) *times[i] = s->now + i * s->ranks;
  MUON_NEW(s->latest, s->problem->sharding_ids.count);
  MUON_NEW(s->best->ranks, s->ranks);
  MUON_NEW(s->best->timings, s->problem->args.layout->matrix_count);
  MUON_TRY(muon_backlog_create(s->problem, owners, s->costs, own, &s->backlog));
  return muon_waves_create(&s->backlog, s->costs, &s->waves);
}

muon_status muon_simulate(const muon_problem *problem, const int32_t *owners,
                          const muon_rank_cost *costs, const muon_own_rank *own,
                          muon_simulation *result) {
  *result = (muon_simulation){.seconds = INFINITY};
  simulator s = {problem, costs, problem->args.member_count, .best = result};
  muon_status status = prepare(&s, owners, own);
  if (status == MUON_OK) status = search(&s);

  muon_waves_destroy(&s.waves);
  muon_backlog_destroy(&s.backlog);
  free(s.now);
  free(s.latest);
  return status;
}

void muon_simulation_destroy(muon_simulation *result) {
  free(result->ranks);
  free(result->timings);
  *result = (muon_simulation){0};
}
