/* An epilogue with no product: combine, and all that cuBLAS leaves undone. A block finishes one
 * patch of the output: it adds the terms in fp32, rounds, stores and mirrors. Its 128 threads take
 * an octet in each of four rows. */
#include "device/cuda/kernel.cuh"

namespace {

constexpr int PATCH_PASSES = 4;
constexpr int PATCH_PASS_ROWS = MUON_PATCH / PATCH_PASSES;

struct patch_place {
  float *shared;
  int64_t matrix;
  int row;
  int col;
  int thread;

  __device__ int own_row(int pass) const { return thread / 8 + pass * PATCH_PASS_ROWS; }
  __device__ int own_col() const { return thread % 8 * 8; }
  __device__ span own_span(const muon_stack &stack, int pass) const {
    return span_of(stack, matrix, row + own_row(pass), col + own_col());
  }
  __device__ float4 &quad(int pass, int half) const {
    return reinterpret_cast<float4 &>(
        shared[muon_patch_index(own_row(pass), own_col() + 4 * half)]);
  }
};

/* Has no branch between its loads, so all four are in flight together. */
template <muon_dtype Type>
MUON_DEVICE void load_interior(const muon_stack &stack, const patch_place &place,
                               octet (&values)[PATCH_PASSES]) {
#pragma unroll
  for (int pass = 0; pass < PATCH_PASSES; pass++)
    values[pass] = load_aligned(place.own_span(stack, pass).data, Type);
}

MUON_DEVICE void add_term(const muon_term &term, float scale, const patch_place &place,
                          octet (&sums)[PATCH_PASSES]) {
  const muon_stack &stack = term.stack;
  octet values[PATCH_PASSES];
  if (place.own_span(stack, PATCH_PASSES - 1).count < 8) {
#pragma unroll
    for (int pass = 0; pass < PATCH_PASSES; pass++)
      values[pass] = load(place.own_span(stack, pass));
  } else if (stack.type == MUON_F32) {
    load_interior<MUON_F32>(stack, place, values);
  } else {
    load_interior<MUON_F16>(stack, place, values);
  }
#pragma unroll
  for (int i = 0; i < 8 * PATCH_PASSES; i++)
    sums[i / 8].at[i % 8] += scale * values[i / 8].at[i % 8];
}

MUON_DEVICE void mirror_patch(const muon_stack &d, const patch_place &place,
                              const octet (&sums)[PATCH_PASSES]) {
#pragma unroll
  for (int i = 0; i < 2 * PATCH_PASSES; i++) {
    const float *v = &sums[i / 2].at[i % 2 * 4];
    place.quad(i / 2, i % 2) = {v[0], v[1], v[2], v[3]};
  }
  __syncthreads();
#pragma unroll 1
  for (int pass = 0; pass < PATCH_PASSES; pass++) {
    const int row = place.own_row(pass);
    octet values;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int col = place.own_col() + i;
      const bool lower = place.row == place.col && col < row;
      values.at[i] = place.shared[lower ? muon_patch_index(row, col) : muon_patch_index(col, row)];
    }
    store(span_of(d, place.matrix, place.col + row, place.row + place.own_col()), values);
  }
}

/* `sums` holds what comes before the terms. */
MUON_DEVICE void finish_patch(const muon_epilogue &e, const patch_place &place,
                              octet (&sums)[PATCH_PASSES]) {
#pragma unroll 1
  for (int i = 0; i < e.term_count; i++)
    add_term(e.terms[i],
             e.terms[i].scale * muon_owed_to(e.owed, place.matrix, e.terms[i].owed_power), place,
             sums);
  const bool diagonal = place.row == place.col;
  if (diagonal && e.identity != 0) {
#pragma unroll
    for (int i = 0; i < 8 * PATCH_PASSES; i++)
      if (place.own_row(i / 8) == place.own_col() + i % 8) sums[i / 8].at[i % 8] += e.identity;
  }
  if (e.owed) {
    const float owed = muon_owed_to(e.owed, place.matrix, e.owed_power);
#pragma unroll
    for (int i = 0; i < 8 * PATCH_PASSES; i++) sums[i / 8].at[i % 8] *= owed;
  }
  const bool symmetric = e.fill == MUON_FILL_SYMMETRIC;
  if (diagonal ? !symmetric : !e.mirror_only) {
#pragma unroll
    for (int pass = 0; pass < PATCH_PASSES; pass++) store(place.own_span(e.d, pass), sums[pass]);
  }
  if (symmetric) mirror_patch(e.d, place, sums);
}

struct patch_grid {
  muon_outputs outputs;
  uint32_t down;
  uint32_t across;
};

__global__ void __launch_bounds__(MUON_PATCH_THREADS)
    finish_kernel(const __grid_constant__ patch_grid grid) {
  __shared__ float4 shared[MUON_PATCH * MUON_PATCH / 4];
  const uint32_t line = blockIdx.x / grid.across;
  const patch_place place = {
      &shared[0].x, line / grid.down, static_cast<int>(line % grid.down * MUON_PATCH),
      static_cast<int>(blockIdx.x % grid.across * MUON_PATCH), static_cast<int>(threadIdx.x)};
  if (grid.outputs.each[0].fill != MUON_FILL_FULL && place.col > place.row) return;
#pragma unroll 1
  for (int output = 0; output < grid.outputs.count; output++) {
    const muon_epilogue &e = grid.outputs.each[output];
    octet sums[PATCH_PASSES];
#pragma unroll
    for (int i = 0; i < 8 * PATCH_PASSES; i++) {
      const int row = place.row + place.own_row(i / 8);
      const int col = place.col + place.own_col() + i % 8;
      /* Adding to -0 changes no bit, so a mirror image is exact even in the sign of a zero. */
      sums[i / 8].at[i % 8] = e.noise != 0 ? e.noise * muon_sign(row, col) : -0.0F;
    }
    if (output > 0) __syncthreads();
    finish_patch(e, place, sums);
  }
}

} // namespace

muon_status muon_cuda_finish(const muon_work *work, const muon_outputs *outputs) {
  const muon_epilogue *first = outputs->each;
  const patch_grid grid = {*outputs,
                           static_cast<uint32_t>(muon_ceil_div(first->d.rows, MUON_PATCH)),
                           static_cast<uint32_t>(muon_ceil_div(first->d.cols, MUON_PATCH))};
  muon_traffic_note note = {"finish", 0, first->fill == MUON_FILL_SYMMETRIC};
  for (const muon_epilogue *e = first; e < first + outputs->count; e++) {
    /* A twin's last term is the first output's too. */
    const void *const shared[2] = {e == first ? nullptr : e->terms[e->term_count - 1].stack.data};
    note.bytes += muon_epilogue_bytes(work, e, shared);
    for (int32_t i = 0; i < e->term_count; i++)
      note.converts |= e->terms[i].stack.type != e->d.type;
  }
  return launch(work->device, note, finish_kernel, work->count * grid.down * grid.across, grid,
                MUON_PATCH_THREADS);
}

muon_status muon_cuda_combine(const muon_work *work, const muon_stack *d, const muon_sum *sum,
                              float noise) {
  muon_outputs one = {1, {muon_epilogue_of(work, d, MUON_FILL_FULL, 0, sum)}};
  one.each[0].noise = noise;
  return muon_cuda_finish(work, &one);
}
