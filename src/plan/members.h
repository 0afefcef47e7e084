/* The planner's input beside the model: the ranks, their costs and the caller's options. */
#ifndef MUON_MEMBERS_H
#define MUON_MEMBERS_H

#include "plan/layout.h"
#include "plan/profile.h"

/* What the planner knows of one rank. */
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
  const muon_profile *profile; /* the owners' */
  muon_policy policy;
  bool mixed;
  bool bf16_wire;
  bool delay;
  bool looks_ahead;
  bool early;              /* matrices go in the order in which a backward pass finishes them */
  bool gather_first;       /* before any arithmetic, into memory outside the workspace */
  int64_t workspace_bytes; /* each rank's cap; 0: its device's default */
  const muon_profile *gpu_profile; /* the trainers', if they have GPUs and the owners do not */
} muon_assign_args;

#endif
