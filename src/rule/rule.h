/* The update rules: what is done before a matrix is orthogonalized, and what is done at the weight
 * with the result. docs/recipes.md has their mathematics. They are a table of small functions
 * (rule.c), each of which fills in some factors of a matrix's step. The step's passes apply those.
 *
 * A new rule is a function and a row of the table, with any state of its own in plan/schema.c. One
 * that needs new arithmetic adds a member to muon_matrix_step and the device operation for it. */
#ifndef MUON_RULE_H
#define MUON_RULE_H

#include "device/momentum.h"
#include "device/update.h"

/* What a rule may depend on. Only a matrix's holders have this step's lr and weight_decay. */
typedef struct muon_rule_input {
  const muon_parameter *parameter;
  const muon_group *group;
  int64_t rows; /* of the matrix as stored */
  int64_t cols;
  double gradient_scale;
  double delayed_rate; /* of a delayed update that has its own; otherwise 0 */
} muon_rule_input;

/* x is as in muon_job, and then weight = decay weight - rate scale orthogonalize(x). */
typedef struct muon_matrix_step {
  muon_momentum_rates momentum;
  float eps;
  double decay;
  double rate;
  double scale;
  bool cautious;         /* as in muon_region */
  double normalize_beta; /* as in device/update.h; 0: the update is not normalized */
} muon_matrix_step;

muon_matrix_step muon_rules_apply(const muon_rule_input *input);

/* What the update is multiplied by as it joins the weight. */
static inline float muon_update_factor(const muon_matrix_step *step) {
  return (float)(-step->rate * step->scale);
}

/* Whether NorMuon's lines are the columns of the matrix as stored, and not its rows. */
bool muon_normalizes_columns(const muon_parameter *parameter, int64_t rows, int64_t cols);

/* What a step asks of a device. `moments` is NorMuon's state, or NULL without that rule. */
muon_update_rules muon_rules_for_device(const muon_parameter *parameter, int64_t rows, int64_t cols,
                                        const muon_matrix_step *step, float *moments);

/* Completes a step under hyperball, whose factors depend on these sums. */
void muon_hyperball_apply(const muon_parameter *parameter, muon_ball_sums sums,
                          muon_matrix_step *step);

/* The look-ahead. With D the step's rate times its update, and A = look_ahead D, the holders get
 * D + A less the A before. Both are kept as fp16, in units of `rate`. */
typedef struct muon_ahead {
  double rate;
  float update;  /* the factors of what waits: for the new update, */
  float before;  /* and for the A before */
  float portion; /* A's share of D + A */
} muon_ahead;

/* `last_rate` is that of the A before, or 0 if there is none. */
muon_ahead muon_look_ahead(double look_ahead, double lr, double last_rate);

/* Refuse what is out of range or does not go together. The second names group `index`. */
muon_status muon_rules_check(const muon_parameter *parameter);
muon_status muon_group_check(const muon_group *group, int32_t index);
/* Equal for equal hyperparameters. */
uint64_t muon_group_hash(const muon_group *group);
/* Whether the two agree in all that an owner needs, which is less than a holder does. */
bool muon_groups_same_for_owners(const muon_group *a, const muon_group *b);

#endif
