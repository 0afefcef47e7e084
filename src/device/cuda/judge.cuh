/* Decides from its Frobenius norm whether an update can be sound.
 *
 * The kernels that write updates add their squares up with atomics, the only sums here whose order
 * varies. It moves the last bits of a double, which is then compared with a limit far away. */
#ifndef MUON_CUDA_JUDGE_CUH
#define MUON_CUDA_JUDGE_CUH

#include "device/cuda/kernel.cuh"

/* One thread turns a matrix's squares into flags, and clears them. Returns all the matrix's flags.
 */
MUON_DEVICE int32_t judge_matrix(const muon_delivery &delivery, volatile double *squares,
                                 int32_t *flags, int64_t matrix) {
  const int32_t verdict = muon_judge_update(squares[matrix], &delivery);
  const int32_t all = atomicOr(&flags[matrix], verdict) | verdict;
  squares[matrix] = 0;
  if (delivery.report) delivery.report[matrix] = all;
  return all;
}

#endif
