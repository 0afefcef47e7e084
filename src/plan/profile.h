/* A profile says how fast some hardware is, so that the planner can turn FLOPs and bytes into time.
 * It has the constants of a formula, built in for a few devices, and may have rates that
 * `muonshard bench --write-profile` measured, which then take the formula's place. */
#ifndef MUON_PROFILE_H
#define MUON_PROFILE_H

#include "method/method.h"

#define MUON_PROFILE_METHODS 5 /* indexed by muon_method */
#define MUON_PROFILE_SIDES 10  /* short sides 16, 32, ... 8192 */
#define MUON_PROFILE_ASPECT 6  /* long side over short side of the oblong samples */

/* Plain data without padding, so that it can be sent and hashed. Rates of arithmetic and of memory
 * are those of a whole GPU, or of one CPU thread. */
typedef struct muon_profile {
  int64_t device; /* a muon_device_kind */
  double half_flops_per_second;
  double full_flops_per_second;
  double memory_bytes_per_second;
  double node_bytes_per_second;    /* one way, between two ranks of a node */
  double network_bytes_per_second; /* one way, for one rank, between nodes */
  double host_bytes_per_second;    /* one way, between a GPU and its host's pinned memory */
  double hashes_per_second;        /* of elements, for a checksum or for stochastic rounding */
  double overlap;         /* the share of the shorter of transfers and arithmetic that is hidden */
  double latency_seconds; /* of one message, or of one exchange with several peers */
  double batch_seconds;   /* of starting the matrices of one shape */
  double cholesky_seconds_per_row; /* of a factor's chain of small launches, once for a batch */
  /* Needed FLOPs over the time of momentum and method, for square and for oblong matrices. Where a
   * method has none, the formula stands in. */
  double measured_flops_per_second[MUON_PROFILE_METHODS][MUON_PROFILE_SIDES][2];
} muon_profile;

/* One core of a current server, or an H100 with NVLink and 400 Gb/s between nodes. */
muon_profile muon_profile_default(muon_device_kind device);

enum { MUON_PROFILE_CPU, MUON_PROFILE_H100 }; /* the first two that are built in */

/* The built-in profile's name, or NULL past the last one. */
const char *muon_profile_name(int32_t index);
muon_profile muon_profile_built_in(int32_t index);

static inline int64_t muon_profile_side(int32_t index) { return 16LL << index; }

/* For each element, the momentum is read and written once. */
#define MUON_MOMENTUM_PASS_BYTES 8

/* What a batch takes however few matrices it has. */
double muon_profile_batch_seconds(const muon_profile *profile, const muon_recipe *recipe);

/* An owner's time for one matrix in a full batch, with or without the pass over its momentum. */
double muon_profile_seconds(const muon_profile *profile, const muon_recipe *recipe,
                            bool with_momentum);

#endif
