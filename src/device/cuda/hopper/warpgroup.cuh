/* What both Hopper kernels do with a tile. Each of two warpgroups accumulates 64 of its rows. */
#ifndef MUON_HOPPER_WARPGROUP_CUH
#define MUON_HOPPER_WARPGROUP_CUH

#include "device/cuda/epilogue.cuh"
#include "device/cuda/hopper/ptx.cuh"

#include <type_traits>

constexpr int WARPGROUP = 128;
constexpr int PANEL_STEPS = MUON_PANEL / 16;
constexpr int PATCH_BYTES = 4 * MUON_PATCH * MUON_PATCH;
constexpr int SWIZZLE_ALIGNMENT = 1024;
constexpr int LONG_SUM_PANELS = MUON_CUDA_LONG_SUM / MUON_PANEL;

struct tiling {
  muon_epilogue epilogue;
  muon_form form;
  int32_t tiles; /* of one matrix */
  bool across_a; /* see muon_panel_descriptor() */
  bool across_b;
  bool long_sum;
};

static inline tiling tiling_of(const muon_work *work, const muon_product *p, float alpha,
                               int32_t width) {
  const muon_form form = muon_form_of(p);
  return {muon_epilogue_of(work, &p->d, p->d_fill, alpha, &p->sum),
          form,
          muon_tile_count(form, width),
          p->a.transposed,
          !p->b.transposed,
          p->long_sum};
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

/* The epilogue would otherwise wait for memory while the tensor cores idle. */
MUON_DEVICE void prefetch_terms(const muon_epilogue &e, int64_t matrix, const muon_tile &tile,
                                int group) {
  const int thread = static_cast<int>(threadIdx.x) % WARPGROUP;
  const int row = MUON_PATCH * group + thread / 2;
  if (row >= tile.rows) return;
#pragma unroll 1
  for (int i = 0; i < e.term_count; i++) {
    const int line = e.terms[i].stack.type == MUON_F32 ? 32 : 64;
#pragma unroll 1
    for (int col = thread % 2 * line; col < tile.cols; col += 2 * line)
      prefetch(span_of(e.terms[i].stack, matrix, tile.row + row, tile.col + col).data);
  }
}

/* Sends a warpgroup's Count accumulators per thread through the epilogue, 64 columns at a time. */
template <int Count>
MUON_DEVICE void finish_tile(const muon_epilogue &e, int64_t matrix, const muon_tile &tile,
                             int group, float *sums, char *patches) {
  constexpr int PER_PATCH = MUON_PATCH * MUON_PATCH / WARPGROUP;
  if (MUON_PATCH * group >= tile.rows) return;
  const auto barrier = [group] { warpgroup_barrier(1 + group); };
  patch_place place = {reinterpret_cast<float *>(patches + group * PATCH_BYTES), matrix,
                       tile.row + MUON_PATCH * group, tile.col,
                       static_cast<int>(threadIdx.x) % WARPGROUP};
#pragma unroll 1
  for (; place.col < tile.col + tile.cols; place.col += MUON_PATCH) {
    if (e.fill != MUON_FILL_FULL && place.col > place.row) break;
#pragma unroll
    for (int i = 0; i < PER_PATCH; i += 2) {
      const int at =
          muon_patch_index(muon_fragment_row(place.thread, i), muon_fragment_col(place.thread, i));
      reinterpret_cast<float2 &>(place.shared[at]) = {e.alpha * sums[i], e.alpha * sums[i + 1]};
    }
    /* Registers cannot be indexed, so the next patch moves to the front. */
#pragma unroll
    for (int i = PER_PATCH; i < Count; i++) sums[i - PER_PATCH] = sums[i];
    barrier();
    octet values[PATCH_PASSES];
#pragma unroll
    for (int pass = 0; pass < PATCH_PASSES; pass++) {
      const float4 a = place.quad(pass, 0);
      const float4 b = place.quad(pass, 1);
      values[pass] = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    finish_patch(e, place, values, barrier);
    barrier();
  }
}

#endif
