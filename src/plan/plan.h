/* All that an optimizer has decided for one rank: who holds and who owns what, and what moves in
 * which round. It is host memory, is filled in by optimizer/setup.c, and never changes after that.
 */
#ifndef MUON_PLAN_H
#define MUON_PLAN_H

#include "plan/schedule.h"

/* A piece on this rank. */
typedef struct muon_local_piece {
  int32_t parameter; /* its entry in the layout */
  int32_t group;
  muon_box box;
  const muon_shard *shard; /* NULL if the piece is empty */
  int32_t replica;         /* this rank's place among the shard's holders */
} muon_local_piece;

typedef struct muon_plan {
  muon_bytes descriptions; /* what the layout's parameters point into */
  muon_layout layout;
  int32_t *owners; /* one per matrix of the layout */
  double predicted_seconds;
  muon_local_piece *pieces;
  int64_t piece_count;
  muon_route matrices; /* its units are the matrices that this rank owns */
  muon_route passive;

  double max_grad_norm;
  bool delay;
  double look_ahead; /* 0 without the delay */
  int64_t delay_after;
  bool early;         /* asked for, and there are service ranks to hand over to */
  bool gather_first;  /* owners gather every gradient before any arithmetic */
  bool averages;      /* some parameter is averaged, so its norm is known only to its owners */
  bool holds_momenta; /* some parameter's holders do */

  muon_round_memory round_memory;
  int64_t stated_cap_bytes; /* of the workspace; 0: none */
  bool fills_cap;
} muon_plan;

static inline const muon_entry *muon_plan_entry(const muon_plan *plan, int64_t piece) {
  return &plan->layout.entries[plan->pieces[piece].parameter];
}

/* Whether an owned matrix is direct, and no other rank has a replica of it. */
static inline bool muon_plan_holds_alone(const muon_plan *plan, int32_t unit) {
  const int32_t piece = plan->matrices.units[unit].direct_piece;
  return piece >= 0 && plan->pieces[piece].shard->holder_count == 1;
}

/* The same for a segment of the matrices' route that this rank holds. */
static inline bool muon_plan_is_local(const muon_plan *plan, const muon_segment *segment) {
  return segment->peer == plan->matrices.rank && muon_plan_holds_alone(plan, segment->unit);
}

/* Whether an owned matrix's batch moves its weight, so that nothing else may. */
static inline bool muon_plan_batch_moves(const muon_plan *plan, int32_t unit) {
  const muon_entry *entry = &plan->layout.entries[plan->matrices.units[unit].parameter];
  return muon_plan_holds_alone(plan, unit) && !plan->delay &&
         entry->parameter.weight_type == MUON_F32;
}

/* Whether hyperball keeps a held segment's update until the end of the step. */
static inline bool muon_plan_keeps_update(const muon_plan *plan, const muon_segment *segment) {
  return plan->layout.entries[segment->parameter].parameter.hyperball &&
         !(muon_plan_is_local(plan, segment) && muon_plan_batch_moves(plan, segment->unit));
}

#endif
