/* Errors of the CUDA runtime, for the CUDA and NCCL modules. */
#ifndef MUON_CUDA_STATUS_H
#define MUON_CUDA_STATUS_H

#include "base/base.h"

#include <cuda_runtime_api.h>

#define MUON_CUDA_TRY(call)                                                                        \
  do {                                                                                             \
    const cudaError_t error = (call);                                                              \
    MUON_CHECK(error == cudaSuccess, MUON_ERROR_DEVICE, "%s: %s", #call,                           \
               cudaGetErrorString(error));                                                         \
  } while (0)

#endif
