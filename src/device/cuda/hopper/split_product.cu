/* Batched fp32 products as three products of halves, which are split on their way into shared
 * memory. A block takes one tile of 128 x 128. While the tensor cores work on one stage, its
 * threads fill the other from registers and then load the one after. */
#include "device/cuda/hopper/epilogue.cuh"

namespace {

constexpr int WIDTH = 128;
constexpr int SUMS = WIDTH / 2;
/* An operand's stage is two panels of high halves, then two of low ones. */
constexpr int LOW_AT = 2 * MUON_PANEL_BYTES;
constexpr int B_AT = 2 * LOW_AT;
constexpr int STAGE_BYTES = 2 * B_AT;
constexpr int STAGING_AT = 2 * STAGE_BYTES;
constexpr int SHARED_BYTES = STAGING_AT + STAGING_BYTES + SWIZZLE_ALIGNMENT;
static_assert(THREADS == 2 * WARPGROUP && WIDTH == MUON_TILE_ROWS);

struct split_product {
  muon_stack a; /* as stored: never transposed */
  muon_stack b;
  float a_scale;
  float b_scale;
  tiling shape;
};

/* Each matrix has the tiles of the first product, and then those of the second, if any. */
struct split_products {
  split_product each[2];
  int32_t tiles;
};

/* A thread's share of an operand's stage: an octet in each half of each panel. */
struct share {
  octet values[4];

  MUON_DEVICE int outer(int i) { return i % 2 * 32 + static_cast<int>(threadIdx.x) / 8; }
  MUON_DEVICE int inner() { return static_cast<int>(threadIdx.x) % 8 * 8; }

  /* `at` is the tile's first row of a, or its first column of b. */
  __device__ __forceinline__ void fetch(const muon_stack &stack, int matrix, bool across, int at,
                                        int k) {
    const int row = (across ? k : at) + outer(0);
    const int col = (across ? at : k) + inner();
    const float *first =
        static_cast<const float *>(stack.data) + matrix * stack.stride + row * stack.ld + col;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int down = i % 2 * 32 + (across ? 0 : i / 2 * MUON_PANEL);
      const int right = across ? i / 2 * MUON_PANEL : 0;
      const float *from = first + down * stack.ld + right;
      const int count = row + down < static_cast<int>(stack.rows)
                            ? static_cast<int>(stack.cols) - col - right
                            : 0;
      if (count >= 8) {
        values[i] = load_aligned(from, MUON_F32);
      } else {
#pragma unroll
        for (int j = 0; j < 8; j++) values[i].at[j] = j < count ? from[j] : 0;
      }
    }
  }

  __device__ __forceinline__ void deposit(char *stage, float scale) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      char *to = stage + i / 2 * MUON_PANEL_BYTES + muon_panel_offset(outer(i), inner());
      const halves both = split_octet(values[i], scale);
      *reinterpret_cast<uint4 *>(to) = both.high;
      *reinterpret_cast<uint4 *>(to + LOW_AT) = both.low;
    }
  }
};

/* The small terms have accumulators of their own, where the large ones cannot truncate them. */
template <bool AcrossA, bool AcrossB>
MUON_DEVICE void issue(uint32_t stage, int group, float *large, float *small) {
  const uint32_t a = stage + group * MUON_PANEL_BYTES;
  const uint32_t b = stage + B_AT;
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < PANEL_STEPS; step++) {
    const uint64_t a_high = muon_panel_descriptor(a, AcrossA, step);
    const uint64_t b_high = muon_panel_descriptor(b, AcrossB, step);
    wgmma<WIDTH, AcrossA, AcrossB>(small, muon_panel_descriptor(a + LOW_AT, AcrossA, step), b_high);
    wgmma<WIDTH, AcrossA, AcrossB>(large, a_high, b_high);
    wgmma<WIDTH, AcrossA, AcrossB>(small, a_high, muon_panel_descriptor(b + LOW_AT, AcrossB, step));
  }
  wgmma_commit();
}

template <bool AcrossA, bool AcrossB>
MUON_DEVICE void multiply(const split_product &p, int matrix, const muon_tile &tile, int group,
                          char *shared, float *large) {
  share a;
  share b;
  const int stages = count_panels(tile.terms);
  const auto fetch = [&](int stage) {
    if (stage >= stages) return;
    a.fetch(p.a, matrix, AcrossA, tile.row, tile.first_term + stage * MUON_PANEL);
    b.fetch(p.b, matrix, AcrossB, tile.col, tile.first_term + stage * MUON_PANEL);
  };
  const auto deposit = [&](int stage) {
    if (stage >= stages) return;
    a.deposit(shared + stage % 2 * STAGE_BYTES, p.a_scale);
    b.deposit(shared + stage % 2 * STAGE_BYTES + B_AT, p.b_scale);
    fence_async_proxy();
  };
  fetch(0);
  deposit(0);
  fetch(1);
  float small[SUMS] = {};
  uint32_t carries[SUMS / 2] = {};
#pragma unroll 1
  for (int stage = 0; stage < stages; stage++) {
    /* This stage is whole, and both warpgroups have finished with the other. */
    __syncthreads();
    pin_all<SUMS>(large);
    pin_all<SUMS>(small);
    issue<AcrossA, AcrossB>(shared_address(shared) + stage % 2 * STAGE_BYTES, group, large, small);
    deposit(stage + 1);
    fetch(stage + 2);
    wgmma_wait<0>();
    pin_all<SUMS>(large);
    pin_all<SUMS>(small);
    /* fp32 is asked for, so carrying is worth its small cost even in a short sum. */
    if (stage % 4 == 3) carry<SUMS>(large, carries);
  }
#pragma unroll
  for (int i = 0; i < SUMS; i++) large[i] = (large[i] + small[i]) + carried(carries, i);
}

__global__ void __launch_bounds__(THREADS, 1)
    split_product_kernel(const __grid_constant__ split_products all) {
  char *shared = aligned_shared();
  const int group = warpgroup_index();
  const int matrix = static_cast<int>(blockIdx.x) / all.tiles;
  const int index = static_cast<int>(blockIdx.x) % all.tiles;
  const bool second = index >= all.each[0].shape.tiles;
  const split_product &p = all.each[second];
  const muon_tile tile =
      muon_tile_at(p.shape.form, WIDTH, second ? index - all.each[0].shape.tiles : index);
  prefetch_terms(p.shape, 0, matrix, tile, group);
  float sums[SUMS] = {};
  with_orientations(p.shape, [&](auto a, auto b) {
    multiply<decltype(a)::value, decltype(b)::value>(p, matrix, tile, group, shared, sums);
  });
  finish_tile<SUMS>(p.shape, 0, matrix, tile, group, sums, shared + STAGING_AT);
}

} // namespace

muon_status muon_hopper_split_products(const muon_work *work, const muon_product *products,
                                       int32_t count, double *squares) {
  split_products all = {};
  for (int32_t i = 0; i < count; i++) {
    const muon_product *p = &products[i];
    const float a_scale = muon_split_scale(p->a_bound);
    const float b_scale = muon_split_scale(p->b_bound);
    all.each[i] = {muon_stack_stored(p->a), muon_stack_stored(p->b), a_scale, b_scale,
                   tiling_of(work, p, 1 / a_scale / b_scale, WIDTH, squares)};
    all.tiles += all.each[i].shape.tiles;
  }
  MUON_TRY(launch_unlogged(work->device, split_product_kernel, work->count * all.tiles, all,
                           THREADS, SHARED_BYTES));
  muon_hopper_log(work, "split_product", products, count, WIDTH, squares != nullptr, 0);
  return MUON_OK;
}
