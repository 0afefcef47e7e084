/* Live layouts and made-up clusters for the planner's tests. */
#ifndef MUON_TEST_CLUSTER_H
#define MUON_TEST_CLUSTER_H

#include "cli/mesh.h"
#include "plan/balance.h"

#include <criterion/criterion.h>

#define OK(call) cr_assert_eq((call), MUON_OK, "%s", muon_last_error())

#define MOST_RANKS 24
#define MOST_PARAMETERS 16
#define MOST_MATRICES 1024

typedef struct cluster {
  muon_profile profile;
  muon_member members[MOST_RANKS];
  muon_assign_args args;
  char names[MOST_PARAMETERS][8];
  muon_parameter parameters[MOST_PARAMETERS];
  int32_t parameter_count;
  muon_holding holdings[MOST_PARAMETERS * MOST_RANKS];
  int32_t holding_count;
  muon_layout layout;
  muon_problem problem;
  int32_t owners[MOST_MATRICES];
  muon_rank_cost costs[MOST_RANKS];
} cluster;

/* H100s of speed 1 without caps. */
void cluster_start(cluster *c, int32_t trainers, int32_t services, int32_t per_node);

/* Adds a stack that is cut along `dim` into `shards`, which the `ranks` from `first` hold in turn.
 */
muon_parameter *cluster_add(cluster *c, int64_t stack, int64_t rows, int64_t cols, int32_t dim,
                            int32_t shards, int32_t first, int32_t ranks);

/* Puts the momentum of the latest parameter on its holders. */
void cluster_hold_momentum(cluster *c);

/* Builds the layout and the problem. */
void cluster_build(cluster *c);
/* Fills owners and costs, and returns the step's time. */
double cluster_balance(cluster *c, muon_policy policy);
/* Balances a problem of its own, made and checked as the live optimizer's is. Fills the costs. */
muon_status cluster_assign(cluster *c, int32_t *owners);
int64_t cluster_sent_bytes(const cluster *c);
void cluster_destroy(cluster *c);

#endif
