/* How ranks decide on a step before anything changes: whether to take it, the global norm, which
 * parameters have gradients, and their hyperparameters. */
#ifndef MUON_DECISION_H
#define MUON_DECISION_H

#include "rule/rule.h"
#include "state/state.h"
#include "step/timeline.h"

/* What a trainer has passed for a piece in the open step. */
typedef struct muon_piece_input {
  muon_gradient gradient; /* `absent` whenever there is none */
  muon_group group;       /* zeros unless `has_group` */
  bool has_group;
  bool handed_over;
  bool changed_early; /* the gradient is not the one that was handed over */
} muon_piece_input;

/* What every rank knows of a parameter. It lasts between steps, so that only changes are sent. */
typedef struct muon_parameter_status {
  muon_group
      group; /* weight_decay is up to date only on its holders, and so is lr without a look-ahead */
  bool active; /* it has a gradient */
  bool uneven; /* its reduced replicas' gradients are not the same bits */
} muon_parameter_status;

typedef struct muon_decision {
  const muon_state *state;
  muon_timeline *timeline;
  muon_piece_input *pieces;
  muon_parameter_status *parameters;
  muon_bytes payload; /* of the step's agreements; it never has to grow */
  muon_verdict verdict;
  bool told_to_skip;
  bool uneven; /* some parameter is */
  bool delays; /* the step applies the updates that wait, and leaves its own waiting */
  double loss_scale;
  double squares; /* of the gradients that need no averaging */
} muon_decision;

/* The first two members are set. */
muon_status muon_decision_create(muon_decision *d);
void muon_decision_destroy(muon_decision *d);

/* A step goes through these in order. Only trainers make the first two calls. */

/* Checks the arguments and takes the gradients. `group_bytes` is the caller's size of a group. */
muon_status muon_decision_open(muon_decision *d, const muon_step_args *args, size_t group_bytes);
/* Measures the gradients, and puts this rank's summary into `payload`. */
muon_status muon_decision_summarize(muon_decision *d);
/* Collective. Replaces `payload` by the summary of all ranks. */
muon_status muon_decision_agree(muon_decision *d, muon_status status);
/* Collective. Sets the verdict and the statuses from that. Every rank gets the same error. */
muon_status muon_decision_reach(muon_decision *d, const muon_bytes *summary);
/* Whether the norm still needs the owners' sums of averaged gradients, which are to be measured
 * into the tally after the pieces'. */
bool muon_decision_pending(const muon_decision *d);
/* Collective. Completes the verdict with that tally. */
muon_status muon_decision_complete(muon_decision *d);

/* Fills the queue's host tallies for this rank's pieces: all, or with projections the uneven. */
muon_status muon_gradients_measure(const muon_decision *d, bool project);
muon_status muon_gradient_check(const muon_plan *plan, int64_t piece, const muon_tensor *gradient);

static inline muon_storage muon_decision_gradient(const muon_decision *d, int64_t piece) {
  const muon_plan *plan = d->state->plan;
  const muon_tensor *tensor = &d->pieces[piece].gradient.tensor;
  return (muon_storage){tensor->data, muon_plan_entry(plan, piece)->parameter.gradient_type,
                        &plan->pieces[piece].box, tensor->strides};
}

/* Whether the step moves a parameter's weight. */
static inline bool muon_decision_applies(const muon_decision *d, int32_t parameter) {
  return d->delays ? d->state->delayed[parameter].waits : d->parameters[parameter].active;
}

/* What the rules make of the decision, for one matrix. */
muon_matrix_step muon_decision_step(const muon_decision *d, int64_t matrix);
/* The move, less its source, by which one of this rank's segments takes that step. */
muon_move muon_decision_weight_move(const muon_decision *d, const muon_segment *segment,
                                    const muon_matrix_step *step);

#endif
