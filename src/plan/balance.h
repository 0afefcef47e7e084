/* The balancer chooses an owner for each matrix of a problem, so that the slowest rank finishes a
 * step early, and predicts what the step costs each rank. Every rank runs it for itself, so it uses
 * no clock and no arithmetic whose rounding could differ between machines. */
#ifndef MUON_BALANCE_H
#define MUON_BALANCE_H

#include "plan/problem.h"

enum { MUON_INTRA_NODE, MUON_INTER_NODE, MUON_DISTANCES }; /* of two ranks */

/* A rank's part in the gather and in the scatter, by muon_direction. */
typedef struct muon_rank_traffic {
  int64_t bytes[2];  /* sent and received */
  double seconds[2]; /* latency aside */
} muon_rank_traffic;

/* What a plan costs one rank. Bytes and times are per step, and predicted. */
typedef struct muon_rank_cost {
  int64_t matrices;
  int64_t batches;
  int64_t state_bytes;         /* as an owner, which is what a cap limits */
  int64_t held_momentum_bytes; /* as a holder */
  double m2n;                  /* the sum of short side^2 x long side */
  double flops;
  int64_t sent_bytes[MUON_DISTANCES];
  int64_t received_bytes[MUON_DISTANCES];
  double work_seconds; /* as an owner: the method, and momentum that it keeps */
  muon_rank_traffic traffic;
  double wire_seconds;
  double seconds; /* what the balancer goes by; simulate.h has the prediction */
} muon_rank_cost;

/* Two more policies, which only the planner chooses (assign.c). They even out the time of the
 * owners' links. The second also keeps the owner of a large matrix free in both of the waves that
 * the matrix straddles (waves.h). */
enum { MUON_POLICY_EVEN_LINKS = MUON_POLICY_EQUAL_COUNTS + 1, MUON_POLICY_FREE_LINKS };

/* Fills one owner per matrix, unless `owners` is NULL, and one cost per rank. The balanced policy
 * keeps the caps or fails, and is never slower than another policy that keeps them. The others
 * choose among a matrix's holders and do not look at caps. */
muon_status muon_balance(const muon_problem *problem, muon_policy policy, int32_t *owners,
                         muon_rank_cost *costs);

/* Refuses a plan that gives a rank more state than its cap. */
muon_status muon_costs_check_caps(const muon_problem *problem, const muon_rank_cost *costs);

/* The slowest rank's time. */
double muon_costs_seconds(const muon_problem *problem, const muon_rank_cost *costs);

/* The most work on a rank, over the larger of the owners' mean and the costliest matrix. */
double muon_costs_imbalance(const muon_problem *problem, const muon_rank_cost *costs);

/* The policy's name, or NULL past the last one. */
const char *muon_policy_name(muon_policy policy);

#endif
