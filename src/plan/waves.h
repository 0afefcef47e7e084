/* A wave is a round with transfers. Ranks meet only there, and it lasts as long as its busiest link
 * and its busiest owner take, so exchanged matrices are dealt into waves that ask about the same of
 * all. simulate.c tries several such cuts, and fills the gaps between waves with local matrices.
 *
 * The owner of a large matrix posts no transfer while it computes, so the links need work that was
 * posted before. One way is a lead: waves of small matrices, whose updates then travel. That starts
 * the large matrix late. The other is to let it straddle two waves: the first gathers it, its owner
 * posts that wave's updates and then computes it, and the second scatters it. */
#ifndef MUON_WAVES_H
#define MUON_WAVES_H

#include "plan/backlog.h"

/* What one wave asks of one rank. */
typedef struct muon_wave_load {
  float wire_seconds[2]; /* by direction */
  float held_share[2];   /* of the rank's elements, which it advances and updates */
} muon_wave_load;

/* An owner's matrices of one class that travel together. */
typedef struct muon_wave_run {
  muon_change change;
  int32_t waves[2]; /* by direction */
} muon_wave_run;

typedef struct muon_wave {
  int64_t first_run; /* the next wave's is the end */
  int32_t slices[2]; /* by direction */
} muon_wave;

/* What a wave asks of a rank: seconds of its link in each muon_direction, and of arithmetic. */
enum { MUON_ARITHMETIC = 2, MUON_RESOURCES };
typedef struct muon_quota {
  double seconds[MUON_RESOURCES];
} muon_quota;

/* One way to cut. */
typedef struct muon_wave_shape {
  int32_t parts;      /* waves, unless memory demands more; the last takes all that is left */
  double first_share; /* the first wave's quota, over the mean */
  int32_t lead;       /* the waves before any large matrix is gathered */
  bool straddles;
  bool strict; /* a matrix must be within the quota, not only half of it */
} muon_wave_shape;

typedef struct muon_waves {
  muon_backlog *backlog;
  muon_wave_shape shape;
  int32_t count;
  muon_bytes waves; /* one more than `count` */
  muon_bytes runs;  /* of muon_wave_run, in the order of their gathers */
  muon_bytes loads; /* [wave][rank] */

  muon_quota whole; /* for one wave that has everything */
  /* Scratch, for the wave that is being cut: */
  muon_cost_model model;
  muon_rank_cost *costs;
  int32_t straddled_until; /* waves from here on scatter what they gather */
  muon_quota *quotas;      /* of each rank */
  muon_quota *carried;     /* what the wave before has left each owner to do */
  int64_t *class_counts;
  muon_quota *lent; /* of each rank's link, for matrices that it alone holds and others own */
} muon_waves;

/* `costs` are the balancer's. */
muon_status muon_waves_create(muon_backlog *backlog, const muon_rank_cost *costs,
                              muon_waves *waves);
void muon_waves_destroy(muon_waves *waves);

/* Rewinds the backlog, and gives each exchanged matrix its wave. A wave stays below its quota if
 * memory demands, and exceeds it for a matrix that is larger. */
muon_status muon_waves_cut(muon_waves *waves, const muon_wave_shape *shape);

static inline bool muon_straddles(const muon_waves *waves, const muon_queued *matrix) {
  return waves->shape.straddles && matrix->queue == MUON_LARGE;
}

static inline const muon_wave *muon_wave_at(const muon_waves *waves, int32_t index) {
  return (const muon_wave *)waves->waves.data + index;
}

/* Where those that the wave gathers begin. The index may be -1. */
static inline const muon_wave_run *muon_wave_runs(const muon_waves *waves, int32_t index) {
  return (const muon_wave_run *)waves->runs.data +
         (index < 0 ? 0 : muon_wave_at(waves, index)->first_run);
}

static inline muon_wave_load *muon_wave_loads(const muon_waves *waves, int32_t index) {
  return (muon_wave_load *)waves->loads.data +
         (int64_t)index * waves->backlog->problem->args.member_count;
}

#endif
