/* Finishes one patch of an output: adds the terms in fp32, rounds, stores and mirrors. 128 threads
 * take an octet in each of four rows. */
#ifndef MUON_CUDA_EPILOGUE_CUH
#define MUON_CUDA_EPILOGUE_CUH

#include "device/cuda/kernel.cuh"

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

MUON_DEVICE void add_term(const muon_term &term, const patch_place &place,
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
    sums[i / 8].at[i % 8] += term.scale * values[i / 8].at[i % 8];
}

template <typename Barrier>
MUON_DEVICE void mirror_patch(const muon_stack &d, const patch_place &place,
                              const octet (&sums)[PATCH_PASSES], Barrier barrier) {
#pragma unroll
  for (int i = 0; i < 2 * PATCH_PASSES; i++) {
    const float *v = &sums[i / 2].at[i % 2 * 4];
    place.quad(i / 2, i % 2) = {v[0], v[1], v[2], v[3]};
  }
  barrier();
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

/* `sums` holds what comes before the terms. `barrier` joins the patch's threads, which must pass
 * another one before its shared memory is reused. */
template <typename Barrier>
MUON_DEVICE void finish_patch(const muon_epilogue &e, const patch_place &place,
                              octet (&sums)[PATCH_PASSES], Barrier barrier) {
#pragma unroll 1
  for (int i = 0; i < e.term_count; i++) add_term(e.terms[i], place, sums);
  const bool diagonal = place.row == place.col;
  if (diagonal && e.identity != 0) {
#pragma unroll
    for (int i = 0; i < 8 * PATCH_PASSES; i++)
      if (place.own_row(i / 8) == place.own_col() + i % 8) sums[i / 8].at[i % 8] += e.identity;
  }
#pragma unroll 1
  for (int times = 0; times < e.owed_power; times++) {
    const float owed = e.owed[place.matrix];
#pragma unroll
    for (int i = 0; i < 8 * PATCH_PASSES; i++) sums[i / 8].at[i % 8] *= owed;
  }
  const bool symmetric = e.fill == MUON_FILL_SYMMETRIC;
  if (!(symmetric && diagonal) && !e.mirror_only) {
#pragma unroll
    for (int pass = 0; pass < PATCH_PASSES; pass++) store(place.own_span(e.d, pass), sums[pass]);
  }
  if (symmetric) mirror_patch(e.d, place, sums, barrier);
}

#endif
