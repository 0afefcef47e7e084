/* Batched products of halves that compute one triangle and skip triangular zeros.
 *
 * A persistent block takes tiles of 128 x 256, or narrower, from a common counter. So a block
 * that starts late, because NCCL or the trainer holds its multiprocessor, leaves its share to the
 * others. One thread keeps a ring of four stages full through the copy engine, and runs ahead into
 * the next tile while two warpgroups multiply and finish this one.
 *
 * The three warps beside that thread's would idle. They can carry a pass over earlier updates,
 * which needs the memory's bandwidth while the product needs the tensor cores. The other warps join
 * in when the tiles run out.
 *
 * No wait is endless. A thread that gives up flags every matrix, and the kernel then runs out. */
#include "device/cuda/hopper/epilogue.cuh"
#include "device/cuda/judge.cuh"
#include "device/cuda/update_pass.cuh"

#include <cstring>

namespace {

/* A tile, as the thread that drew it tells the others. It has no rows if none was left. */
struct assignment {
  muon_tile tile;
  int32_t product; /* twice the matrix, plus 1 in a launch's second product */
};

constexpr int WIDTH = 256;
constexpr int STAGES = 4;
constexpr int A_PANELS = MUON_TILE_ROWS / MUON_PANEL;
constexpr int STAGE_BYTES = (A_PANELS + WIDTH / MUON_PANEL) * MUON_PANEL_BYTES;
constexpr int STAGING_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = STAGING_AT + STAGING_BYTES;
constexpr int TILES_AT = BARRIERS_AT + 2 * STAGES * 8;
constexpr int SHARED_BYTES = TILES_AT + STAGES * sizeof(assignment) + SWIZZLE_ALIGNMENT;
static_assert(SHARED_BYTES <= 227 << 10);

/* A wait lasts some seconds at most. One look counts for no more than a hundredth of that, so that
 * a kernel which was only suspended, for another process or a debugger, goes on. */
constexpr uint64_t PATIENCE_CYCLES = 1ULL << 33;
constexpr uint32_t LONGEST_LOOK_CYCLES = PATIENCE_CYCLES / 128;

/* Each matrix has the tiles of the first product, and then those of the second, if any. */
struct half_product {
  CUtensorMap a[2];
  CUtensorMap b[2];
  tiling shape;
  int32_t width;
  int32_t count;
  int32_t all_tiles;
  unsigned *next_tile;
  int32_t *flags;
  unsigned *finished_warps;
  muon_delivery delivery;
  muon_update_pass carried;
  unsigned *next_chunk;
  unsigned last_draw; /* of a chunk */
};

/* Both sides count the stages that they have used. */
struct ring {
  char *shared;
  uint32_t turn;
  bool stalled;

  __device__ uint32_t base() const { return shared_address(shared); }
  __device__ uint32_t panel(int i) const {
    return base() + turn % STAGES * STAGE_BYTES + i * MUON_PANEL_BYTES;
  }
  __device__ uint32_t filled(uint32_t of) const { return base() + BARRIERS_AT + of % STAGES * 16; }
  __device__ uint32_t emptied(uint32_t of) const { return filled(of) + 8; }
  __device__ uint32_t parity() const { return turn / STAGES % 2; }
  /* It is set in a tile's first stage. */
  __device__ assignment &next() const {
    return reinterpret_cast<assignment *>(shared + TILES_AT)[turn % STAGES];
  }

  __device__ void wait_for(uint32_t barrier, uint32_t phase) {
    if (barrier_passed(barrier, phase)) return;
    uint32_t last = cycles();
    for (uint64_t waited = 0; !stalled && !barrier_passed(barrier, phase);) {
      const uint32_t now = cycles();
      waited += min(now - last, LONGEST_LOOK_CYCLES);
      last = now;
      stalled = waited > PATIENCE_CYCLES;
    }
  }
};

MUON_DEVICE void report_stall(const half_product &p) {
  for (int matrix = 0; matrix < p.count; matrix++) atomicOr(&p.flags[matrix], MUON_FLAG_STALLED);
}

MUON_DEVICE void load_tile(const half_product &p, int index, ring &r) {
  const tiling &shape = p.shape;
  const muon_tile tile = muon_tile_at(shape.form, p.width, index % shape.tiles);
  const int matrix = index / shape.tiles >> (shape.products - 1);
  const int product = index / shape.tiles & (shape.products - 1);
  const int panels = A_PANELS + count_panels(tile.cols);
#pragma unroll 1
  for (int k = tile.first_term; k < tile.first_term + tile.terms; k += MUON_PANEL, r.turn++) {
    r.wait_for(r.emptied(r.turn), r.parity() ^ 1);
    if (r.stalled) return;
    if (k == tile.first_term) r.next() = {tile, 2 * matrix + product};
    barrier_arrive_expecting(r.filled(r.turn), panels * MUON_PANEL_BYTES);
#pragma unroll
    for (int i = 0; i < STAGE_BYTES / MUON_PANEL_BYTES; i++) {
      const bool of_a = i < A_PANELS;
      const bool across = of_a ? shape.across_a : shape.across_b;
      const int at = (of_a ? tile.row : tile.col - MUON_TILE_ROWS) + i * MUON_PANEL;
      if (i < panels)
        copy_box(r.panel(i), of_a ? &p.a[product] : &p.b[product], across ? at : k, across ? k : at,
                 matrix, r.filled(r.turn));
    }
  }
}

/* Each block draws one number past the last tile, and the last such draw takes the counter back to
 * 0. An empty stage then ends the block. */
MUON_DEVICE void produce(const half_product &p, ring &r) {
  const auto draw = [&] {
    return static_cast<int>(atomicInc(p.next_tile, p.all_tiles + gridDim.x - 1));
  };
#pragma unroll 1
  for (int index = draw(); index < p.all_tiles; index = draw()) load_tile(p, index, r);
  r.wait_for(r.emptied(r.turn), r.parity() ^ 1);
  if (r.stalled) return;
  r.next() = {};
  barrier_arrive(r.filled(r.turn));
}

MUON_DEVICE void hand_back(const ring &r) {
  if (threadIdx.x % 32 == 0 && !r.stalled) barrier_arrive(r.emptied(r.turn - 1));
}

/* A stage's products are still running when the next stage's are issued. */
template <int Width, bool AcrossA, bool AcrossB>
MUON_DEVICE void accumulate(float *sums, ring &r, int group, int stages) {
  pin_all<Width / 2>(sums);
  int stage = 0;
  /* If the loop could be skipped, ptxas would serialize every wgmma (its message C7515). */
#pragma unroll 1
  do {
    r.wait_for(r.filled(r.turn), r.parity());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < PANEL_STEPS; step++)
      wgmma<Width, AcrossA, AcrossB>(sums, muon_panel_descriptor(r.panel(group), AcrossA, step),
                                     muon_panel_descriptor(r.panel(A_PANELS), AcrossB, step));
    wgmma_commit();
    wgmma_wait<1>();
    if (stage > 0) hand_back(r);
    r.turn++;
  } while (++stage < stages);
  wgmma_wait<0>();
  pin_all<Width / 2>(sums);
  hand_back(r);
}

template <int Width>
MUON_DEVICE void multiply(const tiling &shape, const muon_tile &tile, float *sums, ring &r,
                          int group) {
  uint32_t carries[Width / 4] = {};
  int left = count_panels(tile.terms);
#pragma unroll 1
  for (;;) {
    const int stages = shape.long_sum && left > LONG_SUM_PANELS ? LONG_SUM_PANELS : left;
    with_orientations(shape, [&](auto a, auto b) {
      accumulate<Width, decltype(a)::value, decltype(b)::value>(sums, r, group, stages);
    });
    left -= stages;
    if (left == 0) break;
    carry<Width / 2>(sums, carries);
  }
  if (!shape.long_sum) return;
#pragma unroll
  for (int i = 0; i < Width / 2; i++) sums[i] += carried(carries, i);
}

/* The shuffles tell the compiler that a warp agrees on it, as wgmma requires of its branches. */
MUON_DEVICE assignment agreed(const assignment &a) {
  const auto all = [](int value) { return __shfl_sync(0xFFFFFFFFU, value, 0); };
  const muon_tile &t = a.tile;
  return {{all(t.row), all(t.rows), all(t.col), all(t.cols), all(t.first_term), all(t.terms)},
          all(a.product)};
}

/* wgmma needs all four warps, so they agree on whether to give up. */
MUON_DEVICE void consume(const half_product &p, ring &r, int group) {
#pragma unroll 1
  for (;;) {
    r.wait_for(r.filled(r.turn), r.parity());
    r.stalled = warpgroup_any(1 + group, r.stalled);
    const assignment own = r.stalled ? assignment{} : agreed(r.next());
    const muon_tile &tile = own.tile;
    if (tile.rows == 0) return;
    prefetch_terms(p.shape, own.product & 1, own.product >> 1, tile, group);
    const int cols = muon_warpgroup_cols(p.shape.form, tile, group);
    float sums[WIDTH / 2] = {};
    if (cols > 192)
      multiply<256>(p.shape, tile, sums, r, group);
    else if (cols > 128)
      multiply<192>(p.shape, tile, sums, r, group);
    else if (cols > 64)
      multiply<128>(p.shape, tile, sums, r, group);
    else
      multiply<64>(p.shape, tile, sums, r, group);
    finish_tile<WIDTH / 2>(p.shape, own.product & 1, own.product >> 1, tile, group, sums,
                           r.shared + STAGING_AT);
  }
}

/* The last warp to come here sees the squares and the flags of all the others. */
MUON_DEVICE void judge_if_last(const half_product &p) {
  const int lane = fresh_lane();
  const unsigned others = 2 * WARPGROUP / 32 * gridDim.x - 1;
  __threadfence();
  __syncwarp();
  const int last = lane == 0 && atomicInc(p.finished_warps, others) == others;
  __threadfence();
  if (!__shfl_sync(0xFFFFFFFFU, last, 0)) return;
  for (int matrix = lane; matrix < p.count; matrix += 32)
    judge_matrix(p.delivery, p.shape.squares, p.flags, matrix);
}

/* Every warp but the first draws chunks, as blocks draw tiles. A few warps have too few registers
 * to keep many loads in flight, so each first asks the L2 cache for its whole chunk. */
MUON_DEVICE void carry_pass(const half_product &p) {
  const muon_update_pass &pass = p.carried;
  if (pass.all_chunks == 0) return;
  const int lane = fresh_lane();
  const auto fetch = [&](const update_task &t, int chunk, bool reads_weight) {
    walk_chunk<true>(pass, chunk, lane, [&](position<true> at) {
      prefetch(at.address(t.update, MUON_F16));
      if (reads_weight) prefetch(at.address(t.weight, MUON_F32));
    });
  };
#pragma unroll 1
  for (;;) {
    const int drawn = lane == 0 ? static_cast<int>(atomicInc(p.next_chunk, p.last_draw)) : 0;
    const int index = __shfl_sync(0xFFFFFFFFU, drawn, 0);
    if (index >= pass.all_chunks) return;
    run_chunk<true>(pass, index, lane, fetch);
  }
}

__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    half_product_kernel(const __grid_constant__ half_product p) {
  ring r = {aligned_shared(), 0, false};
  if (threadIdx.x == 0) {
    for (uint32_t stage = 0; stage < STAGES; stage++) {
      barrier_init(r.filled(stage), 1);
      barrier_init(r.emptied(stage), 2 * WARPGROUP / 32);
    }
    fence_async_proxy();
  }
  __syncthreads();
  /* The block starts with 3 x 168 registers for each thread of a warpgroup. */
  const int group = warpgroup_index();
  if (group == 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce(p, r);
    if (r.stalled) report_stall(p);
    if (threadIdx.x >= 32) carry_pass(p);
  } else {
    grow_registers<232>();
    consume(p, r, group - 1);
    if (r.stalled && threadIdx.x % WARPGROUP == 0) report_stall(p);
    if (p.shape.squares) judge_if_last(p);
    carry_pass(p);
  }
}

muon_status map_stack(const muon_work *work, const muon_stack &stack, CUtensorMap *map) {
  const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      muon_cuda_of(work->device)->encode_tensor_map);
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const int64_t lines = stack.transposed ? stack.cols : stack.rows;
  const cuuint64_t extents[3] = {size(stack.transposed ? stack.rows : stack.cols), size(lines),
                                 size(work->count)};
  const cuuint64_t stride_bytes[2] = {
      size(2 * stack.ld), size(2 * (work->count > 1 ? stack.stride : lines * stack.ld))};
  const cuuint32_t box[3] = {MUON_PANEL, MUON_PANEL, 1};
  const cuuint32_t steps[3] = {1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, stack.data, extents, stride_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  MUON_CHECK(result == CUDA_SUCCESS, MUON_ERROR_DEVICE,
             "cuTensorMapEncodeTiled gave error %d for %ld matrices of %ld x %ld", result,
             work->count, stack.rows, stack.cols);
  return MUON_OK;
}

} // namespace

bool muon_hopper_are_alike(const muon_product both[2]) {
  const muon_form forms[2] = {muon_form_of(&both[0]), muon_form_of(&both[1])};
  return memcmp(&forms[0], &forms[1], sizeof forms[0]) == 0 && both[0].a.type == both[1].a.type &&
         both[0].a.transposed == both[1].a.transposed &&
         both[0].b.transposed == both[1].b.transposed && both[0].long_sum == both[1].long_sum &&
         !both[0].twin.d.data && !both[1].twin.d.data;
}

muon_status muon_hopper_half_products(const muon_work *work, const muon_product *products,
                                      int32_t count, double *squares,
                                      const muon_update_pass *carried) {
  const muon_cuda *cuda = muon_cuda_of(work->device);
  half_product p = {};
  p.width = cuda->tuning.tile_width
                ? cuda->tuning.tile_width
                : muon_tile_width(muon_form_of(products), count * work->count, muon_room_for(work));
  for (int32_t i = 0; i < count; i++) {
    MUON_TRY(map_stack(work, products[i].a, &p.a[i]));
    MUON_TRY(map_stack(work, products[i].b, &p.b[i]));
  }
  p.shape = tiling_of(work, products, 1, p.width, squares);
  p.shape.products = count;
  if (count == 2) {
    const muon_epilogue second = muon_outputs_of(work, &products[1], 1).each[0];
    p.shape.outputs = {2, {p.shape.outputs.each[0], second}};
  }
  p.count = static_cast<int32_t>(work->count);
  p.all_tiles = count * p.count * p.shape.tiles; /* no GPU has the memory for 2^31 tiles */
  p.next_tile = &cuda->board->next_tile;
  p.flags = work->flags;
  p.finished_warps = &cuda->board->finished_warps;
  p.delivery = products->delivery;
  if (carried) p.carried = *carried;
  p.next_chunk = &cuda->board->next_chunk;
  const int64_t blocks = muon_min(p.all_tiles, cuda->multiprocessors);
  p.last_draw = static_cast<unsigned>(p.carried.all_chunks + (3 * WARPGROUP / 32 - 1) * blocks - 1);
  MUON_TRY(
      launch_unlogged(work->device, half_product_kernel, blocks, p, 3 * WARPGROUP, SHARED_BYTES));
  muon_hopper_log(work, "half_product", products, count, p.width, squares != nullptr,
                  p.carried.bytes);
  return MUON_OK;
}
