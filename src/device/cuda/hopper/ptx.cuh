/* The PTX of sm_90a that the kernels use, one instruction to a function. Addresses are offsets in
 * shared memory. */
#ifndef MUON_HOPPER_PTX_CUH
#define MUON_HOPPER_PTX_CUH

#include "device/cuda/kernel.cuh"

#include <cuda.h>

MUON_DEVICE char *dynamic_shared() {
  extern __shared__ char memory[];
  return memory;
}

MUON_DEVICE uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Joins the 128 threads that name barrier `id`. __syncthreads() has 0. */
MUON_DEVICE void warpgroup_barrier(int id) {
  asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory");
}

template <int Count> MUON_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> MUON_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

MUON_DEVICE void prefetch(const void *global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

/* Shows this thread's stores in shared memory to the copy engine and the tensor cores. */
MUON_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* ---- Barriers in shared memory, and the copy engine ---- */

MUON_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

MUON_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

MUON_DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/* Whether the latest phase of this parity is over. A new barrier counts as past an odd one. */
MUON_DEVICE bool barrier_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed = 0;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
               " selp.b32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed;
}

/* Elements outside the tensor arrive as zeros, and count among the barrier's bytes. */
MUON_DEVICE void copy_box(uint32_t to, const CUtensorMap *map, int x, int y, int z,
                          uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
               "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z)
               : "memory");
}

/* ---- Tensor cores ---- */

/* Keeps the compiler from moving a use of an accumulator across the instructions below. */
MUON_DEVICE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }

MUON_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MUON_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> MUON_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define MUON_FLOATS_4(d, i) "+f"((d)[i]), "+f"((d)[(i) + 1]), "+f"((d)[(i) + 2]), "+f"((d)[(i) + 3])
#define MUON_FLOATS_16(d, i)                                                                       \
  MUON_FLOATS_4(d, i), MUON_FLOATS_4(d, (i) + 4), MUON_FLOATS_4(d, (i) + 8),                       \
      MUON_FLOATS_4(d, (i) + 12)
#define MUON_FLOATS_64(d, i)                                                                       \
  MUON_FLOATS_16(d, i), MUON_FLOATS_16(d, (i) + 16), MUON_FLOATS_16(d, (i) + 32),                  \
      MUON_FLOATS_16(d, (i) + 48)
#define MUON_OPERANDS_TO_63                                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"                           \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"               \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MUON_OPERANDS_TO_127                                                                       \
  MUON_OPERANDS_TO_63                                                                              \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"               \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"               \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"   \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, "   \
  "%127"

/* Starts d += a b for a 64 x Width tile and 16 terms. Each thread has Width / 2 accumulators. */
template <int Width, bool AcrossA, bool AcrossB>
MUON_DEVICE void wgmma(float *d, uint64_t a, uint64_t b) {
  if constexpr (Width == 128) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" MUON_OPERANDS_TO_63
                 "}, %64, %65, 1, 1, 1, %66, %67;"
                 : MUON_FLOATS_64(d, 0)
                 : "l"(a), "l"(b), "n"(int{AcrossA}), "n"(int{AcrossB}));
  } else {
    static_assert(Width == 256);
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" MUON_OPERANDS_TO_127
                 "}, %128, %129, 1, 1, 1, %130, %131;"
                 : MUON_FLOATS_64(d, 0), MUON_FLOATS_64(d, 64)
                 : "l"(a), "l"(b), "n"(int{AcrossA}), "n"(int{AcrossB}));
  }
}

#endif
