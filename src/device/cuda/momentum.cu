/* The GPU's side of device/momentum.h: one kernel over a list of regions, whatever their stages.
 * Its atomics take maxima and set bits, so their order changes no result. */
#include "device/cuda/kernel.cuh"
#include "device/momentum.h"

namespace {

constexpr int REGIONS = 96;
static_assert(MUON_MOMENTUM_SAMPLES == THREADS);

struct region_list {
  muon_momentum_region regions[REGIONS];
  int32_t first_block[REGIONS + 1];
  int32_t count;
};

struct findings {
  uint32_t largest;
  uint32_t moving;
};

MUON_DEVICE void visit(const muon_momentum_region &r, float scale, int64_t row, int64_t col,
                       int count, findings &found) {
  octet x = r.gradient.data ? load(span_of(r.gradient, row, col, count)) : octet{};
  if (r.stage != MUON_MOMENTUM_RECEIVE) {
    octet momentum = load(span_of(r.momentum, row, col, count));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float g = r.rates.gradient_scale * x.at[i];
      const bool advance = r.stage != MUON_MOMENTUM_RESCALE;
      if (advance && r.rates.in_bf16)
        momentum.at[i] =
            muon_advance_bf16(r.rates, g, momentum.at[i], muon_momentum_index(&r, row, col + i));
      x.at[i] = muon_input_element(r.rates, advance && !r.rates.in_bf16, g, &momentum.at[i]);
      const uint32_t size = muon_magnitude_bits(x.at[i]);
      found.moving |= muon_magnitude_bits(g);
      found.largest = size > found.largest ? size : found.largest;
    }
    if (r.stage == MUON_MOMENTUM_ADVANCE) store(span_of(r.momentum, row, col, count), momentum);
  }
  if (!r.x.data || r.stage == MUON_MOMENTUM_SAMPLE) return;
#pragma unroll
  for (float &value : x.at) value *= scale;
  store(span_of(r.x, row, col, count), x);
}

__global__ void __launch_bounds__(THREADS) input_kernel(const __grid_constant__ region_list list) {
  const int block = static_cast<int>(blockIdx.x);
  const int index = find_region(list.first_block, list.count, block);
  const muon_momentum_region &r = list.regions[index];
  if (r.stage == MUON_MOMENTUM_RESCALE && muon_input_guess_stands(r.note)) return;
  findings found = {};
  if (r.stage == MUON_MOMENTUM_SAMPLE) {
    const int64_t col = muon_sample_col(threadIdx.x, r.cols);
    visit(r, 1, muon_sample_row(threadIdx.x, r.rows), col, octet_count(col, r.cols), found);
  } else {
    const float scale = muon_input_scale(&r);
    for_each_octet(
        r.rows, r.cols, block - list.first_block[index],
        list.first_block[index + 1] - list.first_block[index],
        [&](int64_t row, int64_t col, int count) { visit(r, scale, row, col, count, found); });
  }
  const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
  found = {block_reduce(found.largest, larger), block_reduce(found.moving, larger)};
  if (threadIdx.x != 0 || r.stage == MUON_MOMENTUM_RESCALE) return;
  if (r.stage == MUON_MOMENTUM_RECEIVE) {
    found.moving = r.note->moving;
  } else if (r.note) {
    atomicMax(r.stage == MUON_MOMENTUM_SAMPLE ? &r.note->sampled : &r.note->largest, found.largest);
  }
  if (r.moving && found.moving) atomicOr(r.moving, 1);
}

/* Where a guess stands, which is nearly always, rescaling moves nothing. */
double bytes_moved(const muon_momentum_region &r) {
  if (r.stage == MUON_MOMENTUM_SAMPLE) return 64.0 * MUON_MOMENTUM_SAMPLES;
  if (r.stage == MUON_MOMENTUM_RESCALE) return 0;
  const auto bytes = [](const muon_view &v) { return v.data ? muon_dtype_bytes(v.type) : 0; };
  return static_cast<double>(r.rows * r.cols *
                             (bytes(r.gradient) + 2 * bytes(r.momentum) + bytes(r.x)));
}

} // namespace

muon_status muon_cuda_momentum(muon_device *device, const muon_momentum_region *regions,
                               int64_t count) {
  region_list list = {};
  for (int64_t next = 0; next < count;) {
    muon_traffic_note note = {"momentum", 0, true};
    for (list.count = 0; list.count < REGIONS && next < count; list.count++) {
      const muon_momentum_region &r = list.regions[list.count] = regions[next++];
      const int32_t blocks = r.stage == MUON_MOMENTUM_SAMPLE ? 1 : count_parts(r.rows, r.cols);
      list.first_block[list.count + 1] = list.first_block[list.count] + blocks;
      note.bytes += bytes_moved(r);
    }
    MUON_TRY(launch(device, note, input_kernel, list.first_block[list.count], list));
  }
  return MUON_OK;
}
