/* What one rank moves and computes, and when. A route is built once, and run forwards for gradients
 * and backwards for updates. It holds only this rank's part.
 *
 * All ranks go through the same rounds. A unit is gathered, computed and scattered in one round,
 * unless it straddles two waves (waves.h). A round's transfer is cut into slices that fit every
 * rank's buffers: slice s carries part s of every segment, so each link stays busy and an element's
 * replicas still arrive together, to be summed in rank order. */
#ifndef MUON_SCHEDULE_H
#define MUON_SCHEDULE_H

#include "plan/members.h"

typedef enum muon_direction { MUON_GATHER, MUON_SCATTER } muon_direction;
typedef enum muon_side { MUON_HOLDER, MUON_OWNER } muon_side;

/* The rounds of a unit. */
typedef struct muon_unit_timing {
  int32_t compute;
  int32_t transfer[2]; /* by direction */
} muon_unit_timing;

/* What this rank owns: a matrix, or a chunk of a passive gradient that it averages. */
typedef struct muon_unit {
  muon_area area;
  int64_t matrix; /* -1 for a chunk */
  int32_t parameter;
  muon_unit_timing timing;
  int32_t direct_piece; /* the local piece whose gradient is used where it lies, or -1 */
  /* If it starts a series (see muon_batch.unlisted), the units between it and the series' last.
   * They follow it both in `units` and in `order`. Otherwise 0. */
  int32_t unlisted;
} muon_unit;

/* Where a unit meets one replica of a shard. The owner lists those that it holds itself. */
typedef struct muon_segment {
  muon_area area;
  const muon_shard *shard;
  int64_t serial; /* of the unit, among those of all ranks */
  int32_t unit;   /* on the owner's side */
  int32_t piece;  /* on the holder */
  int32_t parameter;
  muon_unit_timing timing;
  int32_t peer;
  bool source; /* this replica's gradient is gathered */
  bool adds;   /* to the gradient of an earlier replica */
} muon_segment;

typedef struct muon_route {
  const muon_layout *layout;
  int32_t rank;
  bool passive;
  bool bf16_wire;
  bool from_gpus;
  bool has_traffic;
  muon_unit *units; /* in the order of the layout's matrices */
  int64_t unit_count;
  muon_segment *segments[2]; /* by side */
  int64_t segment_count[2];

  int32_t rounds;
  int32_t *order;       /* of the units, by round and recipe */
  int64_t *order_start; /* rounds + 1 */
  struct muon_moves {
    const muon_segment **segments; /* by round, peer, unit and shard */
    int64_t *start;                /* rounds + 1 */
  } moves[2][2];                   /* by direction and side */
  int32_t *slices;                 /* [rounds][direction]; 0: no rank has anything to move */
} muon_route;

/* Goes through a round's order, but for the units that need no job. */
#define MUON_FOR_LISTED(i, route, round)                                                           \
  for (int64_t(i) = (route)->order_start[round]; (i) < (route)->order_start[(round) + 1];          \
       (i) += 1 + (route)->units[(route)->order[i]].unlisted)

/* Visits the segments on one side of a round's gather or scatter. `at` is the place in the list. */
#define MUON_FOR_SEGMENTS(segment, route, direction, side, round)                                  \
  for (const muon_segment *const *                                                                 \
           at = muon_round_segments(route, direction, side, round),                                \
          *const *end = muon_round_segments(route, direction, side, (round) + 1), *(segment);      \
       at != end && ((segment) = *at); at++)

static inline const muon_segment *const *muon_round_segments(const muon_route *route,
                                                             muon_direction direction,
                                                             muon_side side, int32_t round) {
  return route->moves[direction][side].segments + route->moves[direction][side].start[round];
}

typedef struct muon_route_args {
  const muon_layout *layout;
  const muon_member *members;
  int32_t member_count;
  int32_t rank;
  bool bf16_wire;
  bool from_gpus; /* the trainers have GPUs */
} muon_route_args;

/* Lists this rank's units and segments. Their rounds come later, from the owners. */
muon_status muon_route_matrices(const muon_route_args *args, const int32_t *owners,
                                muon_route *route);
/* Spreads passive partial gradients over their replicas, and orders the route. A round gives an
 * owner about `round_elements`. */
muon_status muon_route_passive(const muon_route_args *args, int64_t round_elements,
                               muon_route *route);
/* `timings` has every matrix's. */
muon_status muon_route_order(muon_route *route, const muon_unit_timing *timings);
void muon_route_destroy(muon_route *route);

const muon_recipe *muon_unit_recipe(const muon_route *route, const muon_unit *unit);
muon_dtype muon_route_wire_type(const muon_route *route, int32_t parameter,
                                muon_direction direction);
/* Whether the segment has anything to move in that direction. */
bool muon_segment_moves(const muon_segment *segment, muon_direction direction);
muon_box muon_segment_slice(const muon_segment *segment, int64_t slice, int64_t slices);

/* Segments start at multiples of this in a message. */
#define MUON_WIRE_ALIGNMENT 16

/* The room for a second moment that holders keep. It ends each part of a segment in a message. */
int64_t muon_route_moment_bytes(const muon_route *route, int32_t parameter);
/* What `elements` of a segment take in a message. A Nesterov input follows a muon_input_note. */
int64_t muon_route_wire_bytes(const muon_route *route, int32_t parameter, muon_direction direction,
                              int64_t elements);

/* A bound on the bytes sent and received in one of `slices` slices. More slices never raise it. */
int64_t muon_route_slice_bytes(const muon_route *route, int32_t round, muon_direction direction,
                               int64_t slices);
/* Sets each round's slices to as few as fit `slot_bytes`, or as come closest. */
void muon_route_slice(muon_route *route, const int64_t slot_bytes[2]);

/* An owner's memory for arithmetic. Two rounds' `kept_bytes` are live at once. */
typedef struct muon_round_memory {
  int64_t kept_bytes; /* the batches' own, and their updates */
  int64_t sum_bytes;  /* gathered gradients */
  int64_t scratch_bytes;
} muon_round_memory;

/* Threads scale best with a matrix each, so the CPU's cap grows towards `wanted_bytes`, which gives
 * them one. Callers raise the result if a single matrix needs more. */
static inline int64_t muon_default_cap(muon_device_kind device, int64_t wanted_bytes) {
  const int64_t small = INT64_C(256) << 20;
  const int64_t large = INT64_C(4) << 30;
  return device == MUON_DEVICE_CUDA ? large : muon_min(muon_max(small, wanted_bytes), large);
}

#endif
