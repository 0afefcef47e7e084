/* An open GPU: the state that the CUDA module keeps for one muon_device. */
#ifndef MUON_CUDA_GPU_H
#define MUON_CUDA_GPU_H

#include "device/algebra.h"
#include "device/cuda/log.h"
#include "device/cuda/status.h"
#include "device/cuda/tuning.h"

enum { MUON_CUDA_WORKSPACE_BYTES = 32 << 20 }; /* what cuBLAS advises from Hopper on */

/* The most products in one launch: a grid's third dimension, which some of cuBLAS's kernels use. */
enum { MUON_CUDA_GROUP = 65535 };

/* The most jobs that one launch carries. */
enum { MUON_CUDA_JOBS = 128 };

/* Device memory that kernels keep between them. All members but the last start as zeros, and each
 * operation leaves them so. */
typedef struct muon_cuda_board {
  unsigned next_tile;                       /* of a Hopper product */
  unsigned next_chunk;                      /* of the pass that it carries */
  unsigned finished_warps;                  /* of a Hopper product that judges its updates */
  unsigned finished_blocks[MUON_CUDA_JOBS]; /* of each job, in prepare */
  double squares[MUON_CUDA_GROUP];          /* of each update */
  void *pointers[3][MUON_CUDA_GROUP];       /* to the operands and outputs of a batch for cuBLAS */
} muon_cuda_board;

typedef struct muon_cuda {
  muon_device device;
  int32_t gpu;
  int32_t multiprocessors;
  int32_t major; /* of the compute capability */
  muon_allocator allocator;
  muon_tuning tuning;
  struct cublasLtContext *blas;
  struct cublasContext *scattered_blas; /* for batches that are lists of pointers */
  muon_cuda_board *board;               /* it follows the workspace */
  struct cusolverDnContext *solver;     /* NULL until the first QR */
  void *workspace;                      /* its contents last for one operation */
  cudaEvent_t handover;                 /* from one stream to the next */
  void *encode_tensor_map; /* the driver's function; NULL unless the Hopper kernels are in use */
  void *get_context;       /* the driver's too */
  void *set_context;
  bool in_range; /* of NVTX */
} muon_cuda;

static inline muon_cuda *muon_cuda_of(const muon_device *device) { return (muon_cuda *)device; }

/* In householder.c, which alone loads and calls cuSOLVER. */
muon_status muon_cuda_solver_version(int *version);
void muon_cuda_solver_close(muon_cuda *cuda);

#endif
