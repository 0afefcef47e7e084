/* The cost model: what each rank computes, stores and moves under an assignment of owners. The
 * searches change the assignment one matrix at a time and ask for a rank's time after each change,
 * so the model keeps running totals. docs/planner.md says what it charges. */
#ifndef MUON_COST_MODEL_H
#define MUON_COST_MODEL_H

#include "plan/balance.h"
#include "plan/schedule.h"

enum { MUON_SENT, MUON_RECEIVED };

/* fmax() is a call into libm, on the planner's hottest paths. */
static inline double muon_larger(double a, double b) { return a > b ? a : b; }

/* A rank's running totals. */
typedef struct muon_rank_load {
  double work_seconds; /* at rate 1 */
  int64_t state_bytes;
  int64_t bytes[2][2][MUON_DISTANCES]; /* by phase, direction and distance */
} muon_rank_load;

/* The matrices of one class that a rank owns. */
typedef struct muon_owned_class {
  int32_t shape;
  int32_t class_id;
  int64_t count;
} muon_owned_class;

typedef struct muon_cost_model {
  const muon_problem *problem;
  double verdict_seconds; /* no rank starts before the last has measured, and all have agreed */
  /* A rank posts no transfer while it computes, so its peers' links may stand still for as long as
   * the costliest matrix takes. A plan that counts on them for that time would wait. */
  double stall_seconds;
  muon_rank_load *loads;
  muon_bytes *owned; /* for each rank a list of muon_owned_class, sorted by shape and class; no
                        count is 0 */
  /* The report's scratch: the bytes that owners gather of each class, and a copy of the loads. */
  int64_t (*gathered)[MUON_DISTANCES];
  muon_rank_load *final_loads;
} muon_cost_model;

/* `count` more matrices of the class, or fewer, belong to `owner`. */
typedef struct muon_change {
  int32_t class_id;
  int32_t owner;
  int64_t count;
} muon_change;

muon_status muon_cost_model_create(const muon_problem *problem, muon_cost_model *model);
void muon_cost_model_destroy(muon_cost_model *model);
void muon_cost_model_clear(muon_cost_model *model);

/* Call it once for a class, with the number of its matrices that get owners. It charges the holders
 * as if all owners were on other nodes. A change then corrects the ranks of one node alone, however
 * many hold the class. */
void muon_cost_model_charge_holders(muon_cost_model *model, int32_t class_id, int64_t count);
muon_status muon_cost_model_apply(muon_cost_model *model, muon_change change);

/* A rank's time for a step as it is, or after one change, the two of a move, or the four of a swap.
 * Infinite if they break its cap. */
double muon_cost_model_seconds(const muon_cost_model *model, int32_t rank,
                               const muon_change *changes, int32_t count);

/* A step's time for a rank that computes for `busy_seconds` and transfers for `wire_seconds`. */
double muon_cost_model_overlap(const muon_cost_model *model, double busy_seconds,
                               double wire_seconds);

/* What one matrix of a class adds to its owner's traffic. */
muon_rank_traffic muon_owner_traffic(const muon_problem *problem, int32_t class_id, int32_t owner);

/* Fills one cost per rank, once all matrices have owners. */
void muon_cost_model_report(muon_cost_model *model, muon_rank_cost *costs);

static inline const muon_owned_class *muon_cost_model_owned(const muon_cost_model *model,
                                                            int32_t rank, int64_t *count) {
  *count = model->owned[rank].size / (int64_t)sizeof(muon_owned_class);
  return (const muon_owned_class *)model->owned[rank].data;
}

/* A large matrix is one that may straddle two waves. `longest` is the costliest that is exchanged.
 */
static inline bool muon_is_large(double seconds, double longest) { return 3 * seconds >= longest; }

#endif
