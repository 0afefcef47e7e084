/* A wave is a round with transfers. Ranks meet only there, and it lasts as long as its busiest link
 * and its busiest owner take, so exchanged matrices are dealt into waves that ask about the same of
 * all. simulate.c tries several such cuts, and fills the gaps between waves with local matrices. */
#ifndef MUON_WAVES_H
#define MUON_WAVES_H

#include "plan/backlog.h"

/* What one wave asks of one rank. */
typedef struct muon_wave_load {
  float wire_seconds[2]; /* by direction */
  float held_share;      /* of the rank's elements, which it advances and updates */
} muon_wave_load;

typedef struct muon_wave {
  int64_t first_run; /* the next wave's is the end */
  int32_t slices[2]; /* by direction */
} muon_wave;

/* The most that a wave should ask of any rank. */
typedef struct muon_quota {
  double seconds;
  double wire_seconds;
} muon_quota;

/* One way to cut. The first waves are the lead: they have only small matrices, whose updates can
 * then travel while the large ones are computed. */
typedef struct muon_wave_shape {
  int32_t lead;
  muon_quota lead_quota;
  muon_quota quota; /* of the later waves */
  bool peers_only;  /* a matrix past the quota raises it for its owner and holders, not for all */
  bool short_tail;  /* each owner keeps one small matrix for a last wave, which is soon applied */
} muon_wave_shape;

typedef struct muon_waves {
  muon_backlog *backlog;
  int32_t count;
  muon_bytes waves; /* one more than `count` */
  muon_bytes runs;  /* a muon_change for each owner and class of each wave */
  muon_bytes loads; /* [wave][rank] */

  muon_quota whole; /* for one wave that has everything */
  /* Scratch, for the wave that is being cut: */
  muon_cost_model model;
  muon_rank_cost *costs;
  bool keeps_tail;
  muon_quota *quotas; /* of each rank */
  int64_t *class_counts;
  double *lent_seconds; /* of each rank's link, for matrices that it alone holds and others own */
} muon_waves;

/* `costs` are the balancer's. */
muon_status muon_waves_create(muon_backlog *backlog, const muon_rank_cost *costs,
                              muon_waves *waves);
void muon_waves_destroy(muon_waves *waves);

/* Rewinds the backlog, and gives each exchanged matrix its wave. A wave stays below its quota if
 * memory demands, and exceeds it for a matrix that is larger. */
muon_status muon_waves_cut(muon_waves *waves, const muon_wave_shape *shape);

static inline const muon_wave *muon_wave_at(const muon_waves *waves, int32_t index) {
  return (const muon_wave *)waves->waves.data + index;
}

static inline const muon_change *muon_wave_runs(const muon_waves *waves, int32_t index) {
  return (const muon_change *)waves->runs.data + muon_wave_at(waves, index)->first_run;
}

static inline muon_wave_load *muon_wave_loads(const muon_waves *waves, int32_t index) {
  return (muon_wave_load *)waves->loads.data +
         (int64_t)index * waves->backlog->problem->args.member_count;
}

#endif
