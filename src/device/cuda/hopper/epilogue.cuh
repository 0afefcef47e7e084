/* Takes a tile from the accumulators to memory, while the tensor cores idle. So it is kept short.
 *
 * Each warp finishes its own 16 rows, 64 columns at a time, and meets no other warp. Terms are
 * added in the accumulators' own layout. Floats go straight from there to memory. Halves pass
 * through stmatrix, which gathers them into 16-byte runs and also makes the mirror image. A patch
 * on an edge is stored element by element.
 *
 * tests/gpu/prediction/sass.py prices the epilogue by the names of these functions. */
#ifndef MUON_HOPPER_EPILOGUE_CUH
#define MUON_HOPPER_EPILOGUE_CUH

#include "device/cuda/hopper/warpgroup.cuh"

constexpr int WARP_ROWS = MUON_WARP_ROWS;
constexpr int PATCH_VALUES = WARP_ROWS * MUON_PATCH / 32; /* of one thread */
constexpr int STAGED_BYTES = 2 * WARP_ROWS * MUON_PATCH;  /* of one warp's patch, or of its image */
constexpr int STAGING_BYTES = 2 * STAGED_BYTES * (2 * WARPGROUP / 32);

/* A warp's patch. Value i of a thread is at row muon_fragment_row(lane, i) of it, and so on. */
struct patch {
  float values[PATCH_VALUES];
  int matrix;
  int row;
  int col;
  int lane;
};

/* The epilogue would otherwise wait for memory. */
MUON_DEVICE void prefetch_terms(const tiling &shape, int product, int64_t matrix,
                                const muon_tile &tile, int group) {
  const int thread = static_cast<int>(threadIdx.x) % WARPGROUP;
  const int row = MUON_PATCH * group + thread / 2;
  if (row >= tile.rows) return;
#pragma unroll 1
  for (int output = product; output < shape.outputs.count; output += shape.products) {
    const muon_epilogue *e = &shape.outputs.each[output];
#pragma unroll 1
    for (int i = 0; i < e->term_count; i++) {
      const int line = e->terms[i].stack.type == MUON_F32 ? 32 : 64;
#pragma unroll 1
      for (int col = thread % 2 * line; col < tile.cols; col += 2 * line)
        prefetch(span_of(e->terms[i].stack, matrix, tile.row + row, tile.col + col).data);
    }
  }
}

template <typename T> MUON_DEVICE T *address_of(const muon_stack &s, int matrix, int row, int col) {
  return static_cast<T *>(s.data) + matrix * s.stride +
         (int64_t{row} * static_cast<int>(s.ld) + col);
}

template <int First> MUON_DEVICE void scale_patch(const float *sums, float alpha, patch &p) {
#pragma unroll
  for (int i = 0; i < PATCH_VALUES; i++)
    p.values[i] = multiply_apart<First>(alpha, sums[First + i]);
}

/* Registers cannot be indexed, so each patch has code of its own, of which one runs. */
template <int Count, int First = 0>
MUON_DEVICE void take_patch(const float *sums, int index, float alpha, patch &p) {
  if constexpr (First + PATCH_VALUES < Count) {
    if (index != First / PATCH_VALUES)
      return take_patch<Count, First + PATCH_VALUES>(sums, index, alpha, p);
  }
  scale_patch<First>(sums, alpha, p);
}

MUON_DEVICE float2 widened(float2 pair) { return pair; }
MUON_DEVICE float2 widened(uint32_t pair) {
  return {muon_from_f16(static_cast<uint16_t>(pair)),
          muon_from_f16(static_cast<uint16_t>(pair >> 16))};
}

/* Past an edge it reads the last row again, or nothing. Those values are never stored. */
template <bool Whole, typename Element, typename Pair>
MUON_DEVICE void add_pairs(const muon_stack &stack, float scale, patch &p) {
  const int col = p.col + muon_fragment_col(p.lane, 0);
  const int room = static_cast<int>(stack.cols) - col;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = p.row + muon_fragment_row(p.lane, 2 * half);
    const Element *from = address_of<Element>(
        stack, p.matrix, Whole ? row : min(row, static_cast<int>(stack.rows) - 1), col);
#pragma unroll
    for (int i = 2 * half; i < PATCH_VALUES; i += 4) {
      const int right = muon_fragment_col(0, i);
      const float2 term =
          widened(Whole || right < room ? *reinterpret_cast<const Pair *>(from + right) : Pair{});
      p.values[i] += scale * term.x;
      p.values[i + 1] += scale * term.y;
    }
    /* There are registers for only one row of floats in flight. */
    if (sizeof(Pair) > 4 && half == 0) pin_all<PATCH_VALUES>(p.values);
  }
}

template <bool Whole>
MUON_DEVICE void add_single_term(const muon_stack &stack, float scale, patch &p) {
  add_pairs<Whole, float, float2>(stack, scale, p);
}

template <bool Whole>
MUON_DEVICE void add_half_term(const muon_stack &stack, float scale, patch &p) {
  add_pairs<Whole, uint16_t, uint32_t>(stack, scale, p);
}

/* `factor` multiplies the whole sum, and `owed` is what the matrix owes. */
template <bool Whole>
MUON_DEVICE void add_terms(const muon_epilogue &e, float factor, float owed, patch &p) {
#pragma unroll 1
  for (int i = 0; i < e.term_count; i++) {
    const muon_term &term = e.terms[i];
    const float scale = factor * term.scale * muon_owed_to(&owed, 0, term.owed_power);
    if (term.stack.type == MUON_F32)
      add_single_term<Whole>(term.stack, scale, p);
    else
      add_half_term<Whole>(term.stack, scale, p);
  }
}

MUON_DEVICE void add_identity(float identity, patch &p) {
  const int gap = p.row + muon_fragment_row(p.lane, 0) - p.col - muon_fragment_col(p.lane, 0);
#pragma unroll
  for (int i = 0; i < PATCH_VALUES; i++)
    if (gap == muon_fragment_col(0, i) - muon_fragment_row(0, i)) p.values[i] += identity;
}

MUON_DEVICE float add_squares(float sum, const patch &p) {
#pragma unroll
  for (const float value : p.values) sum += value * value;
  return sum;
}

/* `value(i)` gives the bits of value i. */
template <typename T, typename Value>
MUON_DEVICE void store_elements(const muon_stack &d, bool symmetric, const patch &p, Value value) {
  const int row = p.row + muon_fragment_row(p.lane, 0);
  const int col = p.col + muon_fragment_col(p.lane, 0);
  const int ld = static_cast<int>(d.ld);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int own = row + 8 * half;
    const int room = own >= d.rows ? 0 : (symmetric ? own + 1 : static_cast<int>(d.cols)) - col;
    T *to = address_of<T>(d, p.matrix, own, col);
    T *image = address_of<T>(d, p.matrix, col, own);
#pragma unroll
    for (int i = 2 * half; i < PATCH_VALUES; i += i % 2 ? 3 : 1) {
      const int right = muon_fragment_col(0, i);
      if (right < room) to[right] = value(i);
      if (right < room && symmetric) image[int64_t{right} * ld] = value(i);
    }
  }
}

MUON_DEVICE void store_single_elements(const muon_stack &d, bool symmetric, const patch &p) {
  store_elements<float>(d, symmetric, p, [&](int i) { return p.values[i]; });
}

MUON_DEVICE void store_half_elements(const muon_stack &d, bool symmetric, const patch &p,
                                     const uint32_t *pairs) {
  store_elements<uint16_t>(
      d, symmetric, p, [&](int i) { return static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16); });
}

template <muon_dtype Type> MUON_DEVICE void pack_as(const patch &p, uint32_t *pairs) {
#pragma unroll
  for (int i = 0; i < PATCH_VALUES / 2; i++)
    pairs[i] = pack_pair<Type>(p.values[2 * i], p.values[2 * i + 1]);
}

MUON_DEVICE void pack_patch(muon_dtype type, const patch &p, uint32_t *pairs) {
  if (type == MUON_BF16) return pack_as<MUON_BF16>(p, pairs);
  pack_as<MUON_F16>(p, pairs);
}

/* Where a thread stores its share of a patch, and of its image. The next patches lie at
 * fixed distances from these. */
struct outlet {
  char *to;
  char *image;
  int64_t row_bytes;
  char *staging;
};

MUON_DEVICE outlet outlet_of(const muon_stack &d, const patch &p, char *staging) {
  const bool single = d.type == MUON_F32;
  const int row = p.row + (single ? muon_fragment_row(p.lane, 0) : p.lane / 8);
  const int col = p.col + (single ? muon_fragment_col(p.lane, 0) : p.lane % 8 * 8);
  const int64_t size = single ? 4 : 2;
  const int64_t row_bytes = size * d.ld;
  char *first = static_cast<char *>(d.data) + size * p.matrix * d.stride;
  return {first + row * row_bytes + col * size,
          first + (p.col + p.lane / 2) * row_bytes + 2 * (p.row + p.lane % 2 * 8), row_bytes,
          staging};
}

/* Four neighbouring lanes fill a sector of 32 bytes. */
MUON_DEVICE void store_singles(const outlet &o, int index, const patch &p) {
#pragma unroll
  for (int i = 0; i < PATCH_VALUES; i += 2) {
    char *to = o.to + muon_fragment_row(0, i) * o.row_bytes +
               4 * (MUON_PATCH * index + muon_fragment_col(0, i));
    *reinterpret_cast<float2 *>(to) = {p.values[i], p.values[i + 1]};
  }
}

/* Each stmatrix takes a group of 16 columns. Eight lanes then write the 128 bytes of a row, or its
 * first `groups`. */
MUON_DEVICE void store_halves(const outlet &o, int index, int groups, int lane,
                              const uint32_t *pairs) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++)
    store_matrices<false>(shared_address(o.staging) +
                              muon_panel_offset(lane % 16, 16 * i + lane / 16 * 8),
                          pairs + 4 * i);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (groups == 4 || lane % 8 / 2 < groups)
      *reinterpret_cast<uint4 *>(o.to + 4 * i * o.row_bytes + 2 * MUON_PATCH * index) =
          *reinterpret_cast<const uint4 *>(o.staging +
                                           muon_panel_offset(4 * i + lane / 8, lane % 8 * 8));
}

MUON_DEVICE uint4 staged_image(const outlet &o, int group, int lane) {
  return *reinterpret_cast<const uint4 *>(o.staging + STAGED_BYTES + 512 * group +
                                          muon_mirror_offset(lane));
}

MUON_DEVICE uint4 &image_of(const outlet &o, int index, int group) {
  return *reinterpret_cast<uint4 *>(o.image + (MUON_PATCH * index + 16 * group) * o.row_bytes);
}

/* A column of the patch becomes a sector of 32 bytes, which two lanes write. */
MUON_DEVICE void store_image(const outlet &o, int index, int groups, int lane,
                             const uint32_t *pairs) {
  const int run = 2 * (lane / 16 * 8 + lane % 8) + lane / 8 % 2;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++)
    store_matrices<true>(shared_address(o.staging) + STAGED_BYTES + 512 * i +
                             muon_mirror_offset(run),
                         pairs + 4 * i);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < groups) image_of(o, index, i) = staged_image(o, i, lane);
}

/* A symmetric output's patch on the diagonal. The groups left of the warp's own square are stored
 * as usual. That square takes its lower triangle from the patch, and the rest from the image. */
MUON_DEVICE void store_diagonal(const outlet &o, int group, int lane, const uint32_t *pairs) {
  store_halves(o, 0, group, lane, pairs);
  store_image(o, 0, group, lane, pairs);
  const uint4 lower = *reinterpret_cast<const uint4 *>(
      o.staging + muon_panel_offset(lane / 2, 16 * group + lane % 2 * 8));
  const uint4 upper = staged_image(o, group, lane);
  const auto merged = [kept = lane / 2 + 1 - lane % 2 * 8](int pair, uint32_t below,
                                                           uint32_t above) {
    const uint32_t mask = kept > 2 * pair + 1 ? ~0U : kept > 2 * pair ? 0xFFFFU : 0;
    return (below & mask) | (above & ~mask);
  };
  image_of(o, 0, group) = {merged(0, lower.x, upper.x), merged(1, lower.y, upper.y),
                           merged(2, lower.z, upper.z), merged(3, lower.w, upper.w)};
}

/* What all of one output's patches share. */
struct output {
  const muon_epilogue &e;
  float owed;
  float factor;
  bool symmetric;
  bool squared;
};

/* The first `count` patches, from `Index` on. They are whole, and need no mask and no identity. */
template <int Count, int Index = 0>
MUON_DEVICE void finish_whole(const output &out, const outlet &o, const float *sums, int count,
                              patch &p, float &squares) {
  if (Index >= count) return;
  scale_patch<Index * PATCH_VALUES>(sums, out.factor * out.e.alpha, p);
  add_terms<true>(out.e, out.factor, out.owed, p);
  if (out.squared) squares = add_squares(squares, p);
  if (out.e.d.type == MUON_F32) {
    store_singles(o, Index, p);
  } else {
    uint32_t pairs[PATCH_VALUES / 2];
    pack_patch(out.e.d.type, p, pairs);
    store_halves(o, Index, 4, p.lane, pairs);
    if (out.symmetric) store_image(o, Index, 4, p.lane, pairs);
  }
  p.col += MUON_PATCH;
  if constexpr ((Index + 1) * PATCH_VALUES < Count)
    finish_whole<Count, Index + 1>(out, o, sums, count, p, squares);
}

/* Any patch. */
template <int Count>
MUON_DEVICE void finish_any(const output &out, char *staging, const float *sums, int index,
                            patch &p, float &squares) {
  const muon_epilogue &e = out.e;
  take_patch<Count>(sums, index, out.factor * e.alpha, p);
  add_terms<false>(e, out.factor, out.owed, p);
  if (e.identity != 0) add_identity(out.factor * e.identity, p);
  if (out.squared) squares = add_squares(squares, p);
  if (e.d.type == MUON_F32) return store_single_elements(e.d, out.symmetric, p);
  uint32_t pairs[PATCH_VALUES / 2];
  pack_patch(e.d.type, p, pairs);
  if (out.symmetric && p.row + WARP_ROWS <= static_cast<int>(e.d.rows))
    return store_diagonal(outlet_of(e.d, p, staging), (p.row - p.col) / WARP_ROWS, p.lane, pairs);
  store_half_elements(e.d, out.symmetric, p, pairs);
}

MUON_DEVICE void report_squares(double *total, float own, int lane) {
  const float sum = warp_reduce(own, [](float a, float b) { return a + b; });
  if (lane == 0) atomicAdd(total, muon_update_squares(sum));
}

/* `sums` are a thread's Count accumulators, and `group` says which 64 rows its warpgroup has. */
template <int Count>
MUON_DEVICE void finish_tile(const tiling &shape, int product, int matrix, const muon_tile &tile,
                             int group, const float *sums, char *staging) {
  /* The shuffle tells the compiler that the lanes agree on every branch below. */
  const int warp = __shfl_sync(0xFFFFFFFFU, 4 * group + static_cast<int>(threadIdx.x) / 32 % 4, 0);
  if (WARP_ROWS * warp >= tile.rows) return;
  patch p = {{}, matrix, tile.row + WARP_ROWS * warp, 0, fresh_lane()};
  const int end =
      shape.form.d_fill == MUON_FILL_FULL ? tile.cols : min(tile.cols, p.row + 1 - tile.col);
  float squares = 0;
  staging += 2 * STAGED_BYTES * warp;
#pragma unroll 1
  for (int i = product; i < shape.outputs.count; i += shape.products) {
    const muon_epilogue &e = shape.outputs.each[i];
    const float owed = e.owed ? e.owed[matrix] : 1;
    const output out = {e, owed, muon_owed_to(&owed, 0, e.owed_power),
                        e.fill == MUON_FILL_SYMMETRIC, shape.squares != nullptr};
    const int whole = muon_whole_patches(tile, p.row - tile.row, e.fill, e.d.type, e.identity != 0);
    p.col = tile.col;
    finish_whole<Count>(out, outlet_of(e.d, p, staging), sums, whole, p, squares);
#pragma unroll 1
    for (int index = whole; MUON_PATCH * index < end; index++) {
      patch any = {{}, matrix, p.row, tile.col + MUON_PATCH * index, fresh_lane()};
      finish_any<Count>(out, staging, sums, index, any, squares);
    }
  }
  if (shape.squares) report_squares(shape.squares + matrix, squares, p.lane);
}

#endif
