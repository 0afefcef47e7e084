/* CUDA C++ for a host compiler. It is included ahead of each .cu file, and stands in for ptx.cuh.
 */
#ifndef MUON_EMULATOR_LANGUAGE_H
#define MUON_EMULATOR_LANGUAGE_H
#define MUON_HOPPER_PTX_CUH

#include "emulator.h"

#include "device/element.h"

#include <algorithm>
#include <cstring>
#include <cuda.h>
#include <utility>

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define cudaLaunchKernelEx launch_on_fibers
#define cudaFuncSetAttribute(kernel, attribute, bytes)                                             \
  ((bytes) <= emulator::SHARED_BYTES ? cudaSuccess : cudaErrorInvalidValue)

template <typename Arguments>
cudaError_t launch_on_fibers(const cudaLaunchConfig_t *config, void (*kernel)(Arguments),
                             const Arguments &arguments) {
  static_assert(sizeof(Arguments) <= 32764);
  emulator::enqueue(config->stream, [=, blocks = config->gridDim.x, threads = config->blockDim.x] {
    emulator::run_grid(blocks, threads, [&] { kernel(arguments); });
    return true;
  });
  return cudaSuccess;
}

using std::min;

void __syncthreads();
inline void __syncwarp() { emulator::exchange(0, 0); }
inline void __threadfence() {}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <typename T> T __shfl_sync(unsigned, T value, unsigned lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ distance);
}

inline int atomicOr(int *at, int bits) { return __atomic_fetch_or(at, bits, __ATOMIC_RELAXED); }
inline int atomicAdd(int *at, int more) { return __atomic_fetch_add(at, more, __ATOMIC_RELAXED); }
inline unsigned atomicMax(unsigned *at, unsigned value) {
  unsigned old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (old < value &&
         !__atomic_compare_exchange_n(at, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}
inline void atomicAdd(double *at, double more) { *at += more; }
inline unsigned atomicInc(unsigned *at, unsigned last) {
  return std::exchange(*at, *at >= last ? 0 : *at + 1);
}

char *dynamic_shared();
uint32_t shared_address(const void *pointer);
void barrier_init(uint32_t barrier, int arrivals);
void barrier_arrive_expecting(uint32_t barrier, int bytes);
bool barrier_passed(uint32_t barrier, uint32_t parity);
void copy_box(uint32_t to, const CUtensorMap *map, int x, int y, int z, uint32_t barrier);
void wgmma_issue(float *d, int width, uint64_t a, bool across_a, uint64_t b, bool across_b);
void wgmma_commit();
void wgmma_drain(size_t pending);
bool warpgroup_any(int id, bool value);
uint32_t cycles();
void stmatrix(uint32_t address, const uint32_t *pairs, bool transposed);

inline void barrier_arrive(uint32_t barrier) { barrier_arrive_expecting(barrier, 0); }
inline void prefetch(const void *global) { *static_cast<const volatile char *>(global); }
inline void fence_async_proxy() {}
inline void pin(float &) {}
inline void wgmma_fence() {}
template <bool Transposed> void store_matrices(uint32_t address, const uint32_t *pairs) {
  stmatrix(address, pairs, Transposed);
}
template <muon_dtype Type> uint32_t pack_pair(float first, float second) {
  const auto round = Type == MUON_BF16 ? muon_to_bf16 : muon_to_f16;
  return round(first) | static_cast<uint32_t>(round(second)) << 16;
}
template <int> float multiply_apart(float a, float b) { return a * b; }
inline int fresh_lane() { return static_cast<int>(threadIdx.x % 32); }
template <int> void shrink_registers() {}
template <int> void grow_registers() {}
template <int Pending> void wgmma_wait() { wgmma_drain(Pending); }
template <int Width, bool AcrossA, bool AcrossB> void wgmma(float *d, uint64_t a, uint64_t b) {
  wgmma_issue(d, Width, a, AcrossA, b, AcrossB);
}

#endif
