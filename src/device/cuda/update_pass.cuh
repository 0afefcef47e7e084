/* The two stages of device/update.h that touch weights: the sums, and the move. A warp does one
 * chunk of a matrix at a time, and meets no other warp. So the work can be a kernel of its own
 * (update.cu), or be done by the spare warps of a Hopper product, with the same bits. */
#ifndef MUON_CUDA_UPDATE_PASS_CUH
#define MUON_CUDA_UPDATE_PASS_CUH

#include "device/cuda/kernel.cuh"

constexpr int CHUNK_OCTETS = 512;
constexpr int MOST_CHUNKS = 1 << 20; /* of all the matrices that are in progress */

/* What is to be done for one job. */
struct update_task {
  muon_view update;
  muon_view weight;
  muon_weight_step step;
  muon_update_rules rules;
  float *factors; /* NULL, or NorMuon's for each line, padded to whole octets */
  double *squares;
};

/* It lies in the device's workspace. */
struct muon_update_notes {
  update_task tasks[MUON_CUDA_JOBS];
  muon_line_sums line_sums[MUON_CUDA_JOBS * MUON_CUDA_PARTS]; /* one for each block */
  muon_ball_sums chunk_sums[MOST_CHUNKS];
};

static_assert(sizeof(muon_update_notes) <= MUON_CUDA_WORKSPACE_BYTES);

/* Whether the task needs the sums, and whether it needs the move. */
MUON_INLINE bool needs_sums(const update_task &t) { return t.rules.hyperball || t.squares; }
MUON_INLINE bool needs_move(const update_task &t) { return t.weight.data || t.factors; }

MUON_DEVICE bool is_left_out(const muon_update_pass &pass, int matrix) {
  return pass.flags && muon_has_failed(pass.flags[matrix]);
}

/* One octet of a matrix. `Dense` is muon_update_queue.dense, which spares most of the arithmetic
 * and the registers of an address. */
template <bool Dense> struct position {
  const muon_update_pass &pass;
  uint32_t index;

  __device__ uint32_t row() const { return index / pass.across; }
  __device__ int64_t col() const { return int64_t{8} * (index % pass.across); }
  __device__ char *address(const muon_view &view, muon_dtype type) const {
    return element_at(view.data, type, int64_t{8} * index);
  }
  __device__ span within(const muon_view &view) const {
    return span_of(view, row(), col(), octet_count(col(), pass.cols));
  }
  /* `type` is the view's if it is dense. */
  __device__ octet read(const muon_view &view, muon_dtype type) const {
    return Dense ? load_aligned(address(view, type), type) : load(within(view));
  }
  __device__ void write(const muon_view &view, muon_dtype type, const octet &values) const {
    if (Dense) return store_aligned(address(view, type), type, values);
    store(within(view), values);
  }
};

/* After NorMuon, if the task has that rule. */
template <bool Dense> MUON_DEVICE octet final_update(const update_task &t, position<Dense> at) {
  octet values = at.read(t.update, MUON_F16);
  if (!t.factors) return values;
  if (t.rules.by_columns) {
    const octet factors = load_aligned(t.factors + at.col(), MUON_F32);
#pragma unroll
    for (int i = 0; i < 8; i++) values.at[i] *= factors.at[i];
  } else {
    const float factor = t.factors[at.row()];
#pragma unroll
    for (float &value : values.at) value *= factor;
  }
#pragma unroll
  for (float &value : values.at) value = muon_from_f16(muon_to_f16(value));
  return values;
}

/* Calls visit(position) on this lane's octets of a chunk. */
template <bool Dense, typename Visit>
MUON_DEVICE void walk_chunk(const muon_update_pass &pass, int chunk, int lane, Visit visit) {
  const uint32_t end = min(pass.octets, (chunk + 1U) * CHUNK_OCTETS);
#pragma unroll 1
  for (uint32_t index = chunk * CHUNK_OCTETS + lane; index < end; index += 32)
    visit(position<Dense>{pass, index});
}

template <bool Dense>
MUON_DEVICE muon_ball_sums sum_chunk(const muon_update_pass &pass, const update_task &t, int chunk,
                                     int lane) {
  muon_ball_sums sums = {};
  walk_chunk<Dense>(pass, chunk, lane, [&](position<Dense> at) {
    const octet update = final_update(t, at);
    const octet weight = t.rules.hyperball ? at.read(t.weight, MUON_F32) : octet{};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const double w = weight.at[i];
      const double o = update.at[i];
      muon_ball_add(&sums, {w * w, w * o, o * o});
    }
  });
  const auto total = [](double own) {
    return warp_reduce(own, [](double a, double b) { return a + b; });
  };
  return {total(sums.weight), total(sums.product), total(sums.update)};
}

template <bool Dense>
MUON_DEVICE void move_chunk(const muon_update_pass &pass, const update_task &t, int chunk,
                            int lane) {
  walk_chunk<Dense>(pass, chunk, lane, [&](position<Dense> at) {
    const octet update = final_update(t, at);
    if (!t.weight.data) return at.write(t.update, MUON_F16, update);
    octet weight = at.read(t.weight, MUON_F32);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float keep = t.rules.cautious
                             ? muon_cautious_scale(t.step.decay, weight.at[i], update.at[i])
                             : t.step.decay;
      weight.at[i] = muon_blend(keep, weight.at[i], t.step.rate, update.at[i]);
    }
    at.write(t.weight, MUON_F32, weight);
  });
}

/* A whole warp does chunk `index` of the pass. `ahead(task, chunk, reads_weight)` comes first. */
template <bool Dense, typename Ahead>
MUON_DEVICE void run_chunk(const muon_update_pass &pass, int index, int lane, Ahead ahead) {
  const int matrix = pass.first + index / pass.chunks;
  const int chunk = index % pass.chunks;
  const bool moves = matrix < pass.first_summed;
  const update_task t = pass.notes->tasks[matrix];
  if (is_left_out(pass, matrix) || !(moves ? needs_move(t) : needs_sums(t))) return;
  ahead(t, chunk, moves ? t.weight.data != nullptr : t.rules.hyperball);
  if (moves) return move_chunk<Dense>(pass, t, chunk, lane);
  const muon_ball_sums sums = sum_chunk<Dense>(pass, t, chunk, lane);
  if (lane == 0) pass.notes->chunk_sums[pass.first * pass.chunks + index] = sums;
}

#endif
