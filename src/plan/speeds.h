/* Finds each rank's speed from the times of its arithmetic, and whether a new plan is worth making.
 *
 * The cost model errs by different amounts for different shapes, and ranks own different shapes. So
 * a rank is compared with the other ranks that own the same recipe, and with the model alone only
 * where there are none. Every rank runs this on the same samples, and gets the same result. */
#ifndef MUON_SPEEDS_H
#define MUON_SPEEDS_H

#include "base/base.h"

/* A rank's time per step for the matrices of one recipe. Both times are above 0. */
typedef struct muon_speed_sample {
  int32_t rank;
  int32_t recipe;
  double seconds;
  double modelled_seconds; /* at the speed that the plan assumed */
  double noise;            /* of the rank's whole time, as a share of it */
} muon_speed_sample;

/* Speeds are relative to those that the ranks stated. `planned` has those that the plan assumed,
 * one per rank. If `*replan` is set, it now has those for the next plan. The samples are reordered.
 */
muon_status muon_speeds_estimate(muon_speed_sample *samples, int64_t count, int32_t ranks,
                                 double *planned, muon_rank_speed *speeds, bool *replan);

#endif
