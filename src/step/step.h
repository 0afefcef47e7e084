/* The step, which trainers and service ranks go through alike:
 *
 *   decision -> gather -> momentum and method -> scatter -> apply
 *
 * Rounds overlap in a pipeline. With `early` the gather comes before the decision, and with `delay`
 * the scatter of the last step's updates comes before the arithmetic. A fault past the decision
 * breaks a world of several ranks. */
#ifndef MUON_STEP_H
#define MUON_STEP_H

#include "step/exchange.h"
#include "step/hyperball.h"
#include "step/prefetch.h"
#include "step/replicas.h"
#include "step/rounds.h"

typedef struct muon_stepper {
  muon_state *state;
  muon_timeline *timeline;
  muon_decision decision;
  muon_workspace workspace;
  muon_exchange matrices;
  muon_exchange passive;
  muon_rounds rounds;
  muon_recorder recorder;
  muon_hyperball hyperball;
  muon_relay relay;
  muon_prefetch prefetch; /* opened with the link, if at all */
  enum { MUON_STEP_NONE, MUON_STEP_ANNOUNCED, MUON_STEP_GATHERING, MUON_STEP_OPEN } stage;
} muon_stepper;

/* Allocates all that steps need. `link` moves device memory, and need not be open yet. */
muon_status muon_stepper_create(muon_state *state, const muon_link *link, muon_timeline *timeline,
                                muon_stepper *s);
void muon_stepper_destroy(muon_stepper *s);

/* A trainer's calls, as in muonshard.h. `group_bytes` is the caller's size of a group. */
muon_status muon_stepper_hand_over(muon_stepper *s, int64_t piece, const muon_tensor *gradient,
                                   void *stream);
muon_status muon_stepper_begin(muon_stepper *s, const muon_step_args *args, size_t group_bytes);
muon_status muon_stepper_end(muon_stepper *s);
/* A service rank's whole step. `request` is the payload of the step's first agreement. */
muon_status muon_stepper_serve(muon_stepper *s, const muon_bytes *request);

#endif
