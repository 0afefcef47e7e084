/* The figures of muon_metrics_gather(). Gradients and updates are gone soon after a step, so a step
 * that is recorded measures them, each where it lies. The sums stay on the device until they are
 * asked for. */
#ifndef MUON_RECORDER_H
#define MUON_RECORDER_H

#include "step/decision.h"
#include "step/workspace.h"

typedef struct muon_recorder {
  const muon_decision *decision;
  const muon_workspace *workspace;
  struct {
    int64_t every; /* as in the latest muon_metrics_gather(), and 0 before the first */
    int64_t steps; /* since that call, skipped ones too */
  } period;
  bool stepped;      /* a plan's first step is always recorded */
  bool on;           /* for the open step, and afterwards for the latest */
  double loss_scale; /* of that step */
  muon_tally *tallies;
  muon_metrics *metrics; /* one per matrix of the job, once asked for */
} muon_recorder;

/* The first two members are set. */
muon_status muon_recorder_create(muon_recorder *r);
void muon_recorder_destroy(muon_recorder *r);

/* After a verdict to step: sets `on`, and measures the gradients that no job will. */
muon_status muon_recorder_begin(muon_recorder *r);
/* Has an owned matrix's job measure its update, and its gradient if that was left to it. */
void muon_recorder_attach(const muon_recorder *r, int32_t unit, muon_job *job);
/* Collective, service ranks included. Fills `metrics`, and starts a new period. */
muon_status muon_recorder_share(muon_recorder *r, int64_t every);

#endif
