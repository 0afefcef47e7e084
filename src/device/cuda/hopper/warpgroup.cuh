/* What both Hopper kernels do with a tile. Each of two warpgroups accumulates 64 of its rows. */
#ifndef MUON_HOPPER_WARPGROUP_CUH
#define MUON_HOPPER_WARPGROUP_CUH

#include "device/cuda/hopper/ptx.cuh"
#include "device/cuda/kernel.cuh"

#include <type_traits>

constexpr int WARPGROUP = 128;
constexpr int PANEL_STEPS = MUON_PANEL / 16;
constexpr int SWIZZLE_ALIGNMENT = 1024;
constexpr int LONG_SUM_PANELS = MUON_CUDA_LONG_SUM / MUON_PANEL;

struct tiling {
  muon_outputs outputs;
  double *squares; /* NULL, or where the first output's squares are added up */
  muon_form form;
  int32_t tiles; /* of one matrix */
  bool across_a; /* see muon_panel_descriptor() */
  bool across_b;
  bool long_sum;
  int32_t products; /* 2: the second output is no twin, but that of another product of this form */
};

static inline tiling tiling_of(const muon_work *work, const muon_product *p, float scale,
                               int32_t width, double *squares) {
  const muon_form form = muon_form_of(p);
  return {muon_outputs_of(work, p, scale),
          squares,
          form,
          muon_tile_count(form, width),
          p->a.transposed,
          !p->b.transposed,
          p->long_sum,
          1};
}

MUON_DEVICE char *aligned_shared() {
  char *memory = dynamic_shared();
  return memory + (-shared_address(memory) & (SWIZZLE_ALIGNMENT - 1));
}

/* The shuffle tells the compiler that a warp agrees on it, as wgmma's descriptors require. */
MUON_DEVICE int warpgroup_index() {
  return __shfl_sync(0xFFFFFFFFU, static_cast<int>(threadIdx.x) / WARPGROUP, 0);
}

MUON_DEVICE int count_panels(int extent) { return (extent + MUON_PANEL - 1) / MUON_PANEL; }

/* Calls run(across_a, across_b) with constants, which wgmma needs. */
template <typename Run> MUON_DEVICE void with_orientations(const tiling &t, Run run) {
  if (t.across_a && t.across_b)
    run(std::true_type{}, std::true_type{});
  else if (t.across_a)
    run(std::true_type{}, std::false_type{});
  else if (t.across_b)
    run(std::false_type{}, std::true_type{});
  else
    run(std::false_type{}, std::false_type{});
}

template <int Count> MUON_DEVICE void pin_all(float *sums) {
#pragma unroll
  for (int i = 0; i < Count; i++) pin(sums[i]);
}

/* Tensor cores truncate each sum to the accumulator's precision. Moving its leading eight bits into
 * `carries` keeps it small, as a second accumulator would, in half the registers. The sum of the
 * two is rounded to nearest, and the new split of it is exact. */
MUON_DEVICE float carried(const uint32_t *carries, int i) {
  return muon_from_bits(i % 2 ? carries[i / 2] & 0xFFFF0000U : carries[i / 2] << 16);
}

template <int Count> MUON_DEVICE void carry(float *sums, uint32_t *carries) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float even = sums[i] + carried(carries, i);
    const float odd = sums[i + 1] + carried(carries, i + 1);
    carries[i / 2] = muon_bits(even) >> 16 | (muon_bits(odd) & 0xFFFF0000U);
    sums[i] = even - carried(carries, i);
    sums[i + 1] = odd - carried(carries, i + 1);
  }
}

#endif
