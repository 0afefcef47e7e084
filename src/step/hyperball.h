/* The end of a step under hyperball, for the weights that no batch has moved. A matrix's factors
 * depend on sums over its whole weight and update (muon_ball_sums), so holders keep their updates
 * until all have arrived, add up those sums in one agreement, and only then move their weights. */
#ifndef MUON_HYPERBALL_H
#define MUON_HYPERBALL_H

#include "step/decision.h"
#include "step/workspace.h"

typedef struct muon_hyperball {
  const muon_decision *decision;
  const muon_workspace *workspace;
  /* Per matrix of the job: its entry of `sums`, or -1. NULL if no matrix has the rule. A matrix
   * that one rank holds alone needs no agreement; the others come first. */
  int64_t *places;
  int64_t shared_count;
  muon_ball_sums *sums;
  int64_t count;
  muon_bytes payload;
  muon_tally *tallies; /* one for each of the workspace's held segments */
  muon_tally *host_tallies;
  bool checked;
} muon_hyperball;

/* The first two members are set. */
muon_status muon_hyperball_create(muon_hyperball *h);
void muon_hyperball_destroy(muon_hyperball *h);

/* Collective, before a plan's first step changes anything. Refuses a matrix that is all zeros. */
muon_status muon_hyperball_check(muon_hyperball *h);
/* Collective, after the scatter. */
muon_status muon_hyperball_finish(muon_hyperball *h);

#endif
