/* The GPU's side of device/normalize.h. One kernel advances the moments, one adds up each matrix's
 * sums, and one scales. No line is shared between blocks, so there are no atomics. */
#include "device/cuda/kernel.cuh"
#include "device/normalize.h"

namespace {

constexpr int MATRICES = 96;
constexpr int WARPS = THREADS / 32;
constexpr int STRIP = 64; /* columns that a block sums together: 128 bytes of each row */

struct notebook {
  float restoring[MATRICES];
  muon_line_sums partials[MATRICES * MUON_CUDA_PARTS]; /* one for each block */
};

static_assert(sizeof(notebook) <= MUON_CUDA_WORKSPACE_BYTES);

struct matrix_list {
  muon_normalization matrices[MATRICES];
  int32_t first_block[MATRICES + 1];
  int32_t count;
  notebook *notes;
};

/* A block's share of its matrix. */
struct share {
  int index;
  int part;
  int parts;
};

MUON_DEVICE share share_of(const matrix_list &list) {
  const int block = static_cast<int>(blockIdx.x);
  const int index = find_region(list.first_block, list.count, block);
  return {index, block - list.first_block[index],
          list.first_block[index + 1] - list.first_block[index]};
}

MUON_DEVICE octet update_at(const muon_normalization &n, int64_t row, int64_t col) {
  return load(span_of(n.update, row, col, row < n.rows ? octet_count(col, n.cols) : 0));
}

/* A warp takes a row. */
MUON_DEVICE void advance_rows(const muon_normalization &n, share own, muon_line_sums &sums) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int64_t first = own.part * WARPS; first < n.rows; first += own.parts * WARPS) {
    const int64_t row = first + threadIdx.x / 32;
    float squares = 0;
    for (int64_t col = 8 * lane; col < n.cols; col += 8 * 32) {
#pragma unroll
      for (const float value : update_at(n, row, col).at) squares += value * value;
    }
    const double total = warp_reduce<double>(squares, [](double a, double b) { return a + b; });
    if (lane == 0 && row < n.rows) muon_line_advance(&n, row, total, &sums);
  }
}

/* Eight threads lie across a strip, and the block goes down it. */
MUON_DEVICE void advance_columns(const muon_normalization &n, share own, muon_line_sums &sums) {
  constexpr int DOWN = THREADS / (STRIP / 8);
  __shared__ float squares[DOWN][STRIP + 1];
  const int thread = static_cast<int>(threadIdx.x);
  const int across = thread % (STRIP / 8) * 8;
  for (int64_t first = own.part * STRIP; first < n.cols; first += own.parts * STRIP) {
    octet mine = {};
    for (int64_t row = thread / (STRIP / 8); row < n.rows; row += DOWN) {
      const octet values = update_at(n, row, first + across);
#pragma unroll
      for (int i = 0; i < 8; i++) mine.at[i] += values.at[i] * values.at[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) squares[thread / (STRIP / 8)][across + i] = mine.at[i];
    __syncthreads();
    if (thread < STRIP && first + thread < n.cols) {
      double total = 0;
      for (const auto &partial : squares) total += partial[thread];
      muon_line_advance(&n, first + thread, total, &sums);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(THREADS) lines_kernel(const __grid_constant__ matrix_list list) {
  const share own = share_of(list);
  const muon_normalization &n = list.matrices[own.index];
  muon_line_sums sums = {};
  if (n.by_columns)
    advance_columns(n, own, sums);
  else
    advance_rows(n, own, sums);
  sums = {block_sum(sums.before), block_sum(sums.after)};
  if (threadIdx.x == 0) list.notes->partials[blockIdx.x] = sums;
}

/* One block for each matrix. */
__global__ void __launch_bounds__(THREADS) total_kernel(const __grid_constant__ matrix_list list) {
  muon_line_sums sums = {};
  for (int block = list.first_block[blockIdx.x] + static_cast<int>(threadIdx.x);
       block < list.first_block[blockIdx.x + 1]; block += THREADS) {
    sums.before += list.notes->partials[block].before;
    sums.after += list.notes->partials[block].after;
  }
  sums = {block_sum(sums.before), block_sum(sums.after)};
  if (threadIdx.x == 0) list.notes->restoring[blockIdx.x] = muon_restoring_factor(sums);
}

__global__ void __launch_bounds__(THREADS) scale_kernel(const __grid_constant__ matrix_list list) {
  const share own = share_of(list);
  const muon_normalization &n = list.matrices[own.index];
  const float restoring = list.notes->restoring[own.index];
  for_each_octet(n.rows, n.cols, own.part, own.parts, [&](int64_t row, int64_t col, int count) {
    octet values = update_at(n, row, col);
    float factor = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (n.by_columns ? i < count : i == 0)
        factor = restoring * muon_line_factor(n.moments[n.by_columns ? col + i : row]);
      values.at[i] *= factor;
    }
    if (!n.weight.data) return store(span_of(n.update, row, col, count), values);
    const span weight = span_of(n.weight, row, col, count);
    const octet old = load(weight);
#pragma unroll
    for (int i = 0; i < 8; i++)
      values.at[i] =
          muon_blend(n.decay, old.at[i], n.rate, muon_from_f16(muon_to_f16(values.at[i])));
    store(weight, values);
  });
}

/* Gives each matrix its blocks, and returns their number. */
template <typename Parts> int32_t divide(matrix_list &list, Parts parts) {
  for (int i = 0; i < list.count; i++)
    list.first_block[i + 1] = list.first_block[i] + parts(list.matrices[i]);
  return list.first_block[list.count];
}

int32_t parts_for_lines(const muon_normalization &n) {
  const int64_t parts = n.by_columns ? muon_ceil_div(n.cols, STRIP) : muon_ceil_div(n.rows, WARPS);
  return static_cast<int32_t>(muon_min(parts, MUON_CUDA_PARTS));
}

int32_t parts_for_scaling(const muon_normalization &n) { return count_parts(n.rows, n.cols); }

} // namespace

muon_status muon_cuda_normalize(muon_device *device, const muon_normalization *matrices,
                                int64_t count) {
  matrix_list list = {};
  list.notes = static_cast<notebook *>(muon_cuda_of(device)->workspace);
  for (int64_t next = 0; next < count;) {
    double read = 0;
    double moved = 0;
    for (list.count = 0; list.count < MATRICES && next < count; list.count++) {
      const muon_normalization &n = list.matrices[list.count] = matrices[next++];
      read += static_cast<double>(2 * n.rows * n.cols);
      moved += static_cast<double>((n.weight.data ? 8 : 2) * n.rows * n.cols);
    }
    MUON_TRY(
        launch(device, {"lines", read, false}, lines_kernel, divide(list, parts_for_lines), list));
    MUON_TRY(launch(device, {"line totals", 0, false}, total_kernel, list.count, list));
    MUON_TRY(launch(device, {"line scales", read + moved, false}, scale_kernel,
                    divide(list, parts_for_scaling), list));
  }
  return MUON_OK;
}
