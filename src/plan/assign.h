/* Gives each matrix of a live model its owner. Deterministic, so every rank computes the same. */
#ifndef MUON_ASSIGN_H
#define MUON_ASSIGN_H

#include "plan/layout.h"
#include "plan/profile.h"

typedef struct muon_member {
  int32_t node; /* ranks of one node share it; nodes are numbered from 0 */
  bool service;
  int32_t threads;
  double speed;            /* above 0 */
  int64_t state_cap_bytes; /* 0: none */
} muon_member;

typedef struct muon_assign_args {
  const muon_layout *layout;
  const muon_member *members; /* one per rank, trainers first */
  int32_t member_count;
  const muon_profile *profile;
  muon_policy policy;
  bool mixed;
  bool bf16_wire;
} muon_assign_args;

/* Fills one owner per matrix and one predicted step time per rank. If there are service ranks they
 * own everything, except that with `mixed` a matrix that needs no traffic stays on a trainer. */
muon_status muon_plan_assign(const muon_assign_args *args, int32_t *owners, double *seconds);

#endif
