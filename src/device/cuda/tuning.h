/* The constants that only a GPU can settle. MUONSHARD_CUDA_TUNING=name=value,... changes them for a
 * process, so that a sweep needs no rebuild. tuning.c has their defaults and ranges. */
#ifndef MUON_CUDA_TUNING_H
#define MUON_CUDA_TUNING_H

#include "base/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct muon_tuning {
  int32_t least_split_side;  /* from which cuBLAS takes bounded fp32 operands as halves */
  int32_t block_side;        /* of the blocks in which cuBLAS computes a triangle of the output */
  int32_t most_strips;       /* in which cuBLAS takes a triangular operand */
  int32_t least_hopper_side; /* from which a product may take the Hopper kernels */
  int32_t tile_width;        /* of the Hopper product of halves; 0: by the number of tiles */
  int32_t hopper_delivery;   /* 1: the last product takes the Hopper kernel, which checks it too */
  int32_t delivery_groups;   /* its most launches, each carrying the pass over earlier updates */
} muon_tuning;

/* Refuses a name or a value that does not exist. */
muon_status muon_tuning_read(muon_tuning *tuning);

#ifdef __cplusplus
}
#endif

#endif
