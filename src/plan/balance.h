/* Chooses owners so that the slowest rank finishes a step early. Deterministic: it uses no clock
 * and no arithmetic whose rounding could differ between machines. */
#ifndef MUON_BALANCE_H
#define MUON_BALANCE_H

#include "plan/problem.h"

enum { MUON_NEAR, MUON_FAR, MUON_REACHES }; /* inside a node, and between nodes */

/* What a plan gives one rank. Bytes and times are per step, and predicted. */
typedef struct muon_share {
  int64_t matrices;
  int64_t batches;
  int64_t state_bytes;
  double m2n;
  double flops;
  int64_t sent_bytes[MUON_REACHES];
  int64_t received_bytes[MUON_REACHES];
  double work_seconds; /* momentum and method */
  double wire_seconds;
  double seconds;
} muon_share;

/* Fills one owner per matrix, unless `owners` is NULL, and one share per rank. The balanced policy
 * keeps the caps or fails, and is never slower than another policy that keeps them. The others
 * choose among a matrix's holders and do not look at caps. */
muon_status muon_balance(const muon_problem *problem, muon_policy policy, int32_t *owners,
                         muon_share *shares);

/* Refuses a plan that gives a rank more state than its cap. */
muon_status muon_shares_check(const muon_problem *problem, const muon_share *shares);

/* The slowest rank's time. */
double muon_shares_seconds(const muon_problem *problem, const muon_share *shares);

/* The most work on a rank, over the larger of the owners' mean and the costliest matrix. */
double muon_shares_imbalance(const muon_problem *problem, const muon_share *shares);

/* The policy's name, or NULL past the last one. */
const char *muon_policy_name(muon_policy policy);

#endif
