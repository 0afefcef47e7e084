/* blend and measure: passes over lists of strided rectangles, many to a launch. */
#include "device/cuda/kernel.cuh"

#include <utility>

namespace {

constexpr int REGIONS = 96;

struct region_list {
  muon_region regions[REGIONS];
  int32_t first_block[REGIONS + 1];
  int32_t count;
  bool projects;        /* some region asks for projections, or has a second operand */
  muon_tally *partials; /* one for each block */
  muon_tally *tallies;
};

static_assert(sizeof(muon_tally) * REGIONS * MUON_CUDA_PARTS <= MUON_CUDA_WORKSPACE_BYTES);

/* Calls visit(region, row, col, count) on this thread's octets. */
template <typename Visit> MUON_DEVICE void walk(const region_list &list, Visit visit) {
  const int block = static_cast<int>(blockIdx.x);
  const int low = find_region(list.first_block, list.count, block);
  const muon_region &region = list.regions[low];
  for_each_octet(region.rows, region.cols, block - list.first_block[low],
                 list.first_block[low + 1] - list.first_block[low],
                 [&](int64_t row, int64_t col, int count) { visit(region, row, col, count); });
}

MUON_DEVICE int64_t index_of(const muon_region &region, int64_t row, int64_t col) {
  return region.index + row * region.index_row_stride + col * region.index_col_stride;
}

MUON_DEVICE void store_stochastic(const muon_region &region, int64_t index, const span &to,
                                  const octet &values) {
  uint16_t halves[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const uint32_t random = muon_random(region.key, index + i * region.index_col_stride);
    halves[i] = to.type == MUON_BF16 ? muon_to_bf16_stochastic(values.at[i], random)
                                     : muon_to_f16_stochastic(values.at[i], random);
  }
  if (is_vector(to)) {
    *reinterpret_cast<uint4 *>(to.data) = pack_halves([&](int i) { return halves[i]; });
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < to.count) reinterpret_cast<uint16_t *>(to.data)[i * to.step] = halves[i];
}

__global__ void __launch_bounds__(THREADS) blend_kernel(const __grid_constant__ region_list list) {
  walk(list, [](const muon_region &region, int64_t row, int64_t col, int count) {
    const span to = span_of(region.to, row, col, count);
    const bool reads = region.to_scale != 0 || region.cautious;
    const octet old = reads ? load(to) : octet{};
    octet values = region.from.data ? load(span_of(region.from, row, col, count)) : octet{};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float &value = values.at[i];
      const float keep = region.cautious ? muon_cautious_scale(region.to_scale, old.at[i], value)
                                         : region.to_scale;
      value =
          reads ? muon_blend(keep, old.at[i], region.from_scale, value) : region.from_scale * value;
    }
    if (region.keyed && to.type != MUON_F32)
      store_stochastic(region, index_of(region, row, col), to, values);
    else
      store(to, values);
  });
}

MUON_DEVICE muon_tally block_tally(const region_list &list, const muon_tally &own) {
  muon_tally total = {block_sum(own.squares), block_sum<unsigned long long>(own.checksum), {}};
  if (!list.projects) return total;
#pragma unroll
  for (int k = 0; k < MUON_PROJECTIONS; k++) total.projections[k] = block_sum(own.projections[k]);
  return total;
}

__global__ void __launch_bounds__(THREADS)
    measure_kernel(const __grid_constant__ region_list list) {
  muon_tally own = {};
  walk(list, [&](const muon_region &region, int64_t row, int64_t col, int count) {
    const octet values = region.from.data ? load(span_of(region.from, row, col, count)) : octet{};
    own.squares += sum_of_squares(values);
    if (region.to.data) {
      const octet second = load(span_of(region.to, row, col, count));
      own.projections[MUON_PAIR_SQUARES] += sum_of_squares(second);
#pragma unroll
      for (int i = 0; i < 8; i++)
        own.projections[MUON_PAIR_PRODUCT] += static_cast<double>(values.at[i]) * second.at[i];
    }
    if (!region.keyed) return;
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (i < count) own.checksum += muon_checksum(values.at[i], index_of(region, row, col + i));
    if (region.key == 0) return;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint32_t random = muon_random(region.key, index_of(region, row, col + i));
#pragma unroll
      for (int k = 0; k < MUON_PROJECTIONS; k++)
        if (i < count) own.projections[k] += values.at[i] * muon_projection_weight(random, k);
    }
  });
  const muon_tally total = block_tally(list, own);
  if (threadIdx.x == 0) list.partials[blockIdx.x] = total;
}

/* One block for each region. Of those that share a tally, the first adds for all. */
__global__ void __launch_bounds__(THREADS) tally_kernel(const __grid_constant__ region_list list) {
  const int64_t tally = list.regions[blockIdx.x].tally;
  muon_tally own = {};
  for (int i = 0; i < list.count; i++) {
    if (list.regions[i].tally != tally) continue;
    if (i < static_cast<int>(blockIdx.x)) return;
    for (int block = list.first_block[i] + static_cast<int>(threadIdx.x);
         block < list.first_block[i + 1]; block += THREADS)
      muon_tally_add(&own, &list.partials[block]);
  }
  const muon_tally total = block_tally(list, own);
  if (threadIdx.x == 0) muon_tally_add(&list.tallies[tally], &total);
}

/* Turns a region so that its rows run along the memory of `to`, and joins rows that abut. */
muon_region straightened(muon_region r) {
  if (!r.from.data) r.from = {nullptr, MUON_F32, r.to.row_stride, r.to.col_stride};
  if (r.cols == 1 || (r.rows > 1 && r.to.row_stride == 1 && r.to.col_stride != 1)) {
    std::swap(r.rows, r.cols);
    std::swap(r.from.row_stride, r.from.col_stride);
    std::swap(r.to.row_stride, r.to.col_stride);
    std::swap(r.index_row_stride, r.index_col_stride);
  }
  if (r.from.row_stride == r.cols * r.from.col_stride &&
      r.to.row_stride == r.cols * r.to.col_stride &&
      (!r.keyed || r.index_row_stride == r.cols * r.index_col_stride)) {
    r.cols *= r.rows;
    r.rows = 1;
  }
  return r;
}

muon_traffic_note note_on(const region_list &list) {
  muon_traffic_note note = {list.tallies ? "measure" : "blend", 0, false};
  for (const muon_region *r = list.regions; r < list.regions + list.count; r++) {
    const int64_t visits = list.tallies ? r->to.data != nullptr : r->to_scale != 0 ? 2 : 1;
    const int64_t read = r->from.data ? muon_dtype_bytes(r->from.type) : 0;
    note.bytes +=
        static_cast<double>(r->rows * r->cols * (read + visits * muon_dtype_bytes(r->to.type)));
    note.converts |=
        r->from.col_stride > 1 || (!list.tallies && visits == 1 && r->from.type != r->to.type);
  }
  return note;
}

/* Measures if there are `tallies`, and blends if not. */
muon_status run(muon_device *device, const muon_region *regions, int64_t count,
                muon_tally *tallies) {
  region_list list = {};
  list.partials = static_cast<muon_tally *>(muon_cuda_of(device)->workspace);
  list.tallies = tallies;
  for (int64_t next = 0; next < count;) {
    for (list.count = 0; list.count < REGIONS && next < count; next++) {
      muon_region region = regions[next];
      if (region.rows == 0 || region.cols == 0) continue;
      if (!region.to.data)
        region.to = {nullptr, MUON_F32, region.from.row_stride, region.from.col_stride};
      list.projects |= region.to.data || (region.keyed && region.key != 0);
      list.regions[list.count] = region = straightened(region);
      list.first_block[list.count + 1] =
          list.first_block[list.count] + count_parts(region.rows, region.cols);
      list.count++;
    }
    const int64_t blocks = list.first_block[list.count];
    MUON_TRY(launch(device, note_on(list), tallies ? measure_kernel : blend_kernel, blocks, list));
    if (tallies) MUON_TRY(launch(device, {"tally", 0, false}, tally_kernel, list.count, list));
  }
  return MUON_OK;
}

} // namespace

muon_status muon_cuda_blend(muon_device *device, const muon_region *regions, int64_t count) {
  return run(device, regions, count, nullptr);
}

muon_status muon_cuda_measure(muon_device *device, const muon_region *regions, int64_t count,
                              muon_tally *tallies) {
  return run(device, regions, count, tallies);
}
