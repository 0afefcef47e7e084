/* The GPU's side of device/update.h; see muon_update_queue. NorMuon's moments and factors have
 * kernels here, and update_pass.cuh has the other stages. No sum uses atomics. */
#include "device/cuda/update_pass.cuh"

#include <algorithm>

namespace {

constexpr int WARPS = THREADS / 32;
constexpr int STRIP = 64;                 /* columns that a block sums together: 128 bytes a row */
constexpr int FACTOR_LINES = 8 * THREADS; /* of a block */

struct task_list {
  update_task tasks[MUON_CUDA_JOBS];
  muon_update_notes *notes;
};

/* One block for each task. */
__global__ void __launch_bounds__(32) tasks_kernel(const __grid_constant__ task_list list) {
  if (threadIdx.x == 0) list.notes->tasks[blockIdx.x] = list.tasks[blockIdx.x];
}

/* ---- NorMuon. No line is shared between blocks. ---- */

struct line_pass {
  muon_update_pass pass;
  int32_t parts;  /* the blocks that advance a matrix's moments */
  int32_t blocks; /* and those that find its factors */
};

/* A block's share of a matrix. */
struct lines {
  const update_task &task;
  int64_t rows;
  int64_t cols;
  int part;
  int parts;

  __device__ octet at(int64_t row, int64_t col) const {
    return load(span_of(task.update, row, col, row < rows ? octet_count(col, cols) : 0));
  }
  __device__ void advance(int64_t line, float squares, muon_line_sums &sums) const {
    float &moment = task.rules.moments[line];
    moment = muon_line_moment(task.rules, moment, squares,
                              static_cast<float>(task.rules.by_columns ? rows : cols));
    const muon_line_sums share = muon_line_share(moment, squares);
    sums = {sums.before + share.before, sums.after + share.after};
  }
};

/* A warp takes a row. */
MUON_DEVICE void advance_rows(const lines &n, muon_line_sums &sums) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int64_t first = n.part * WARPS; first < n.rows; first += n.parts * WARPS) {
    const int64_t row = first + threadIdx.x / 32;
    float squares = 0;
    for (int64_t col = 8 * lane; col < n.cols; col += 8 * 32) {
#pragma unroll
      for (const float value : n.at(row, col).at) squares += value * value;
    }
    const float total = warp_reduce(squares, [](float a, float b) { return a + b; });
    if (lane == 0 && row < n.rows) n.advance(row, total, sums);
  }
}

/* Eight threads lie across a strip, and the block goes down it. */
MUON_DEVICE void advance_columns(const lines &n, muon_line_sums &sums) {
  constexpr int DOWN = THREADS / (STRIP / 8);
  __shared__ float squares[DOWN][STRIP + 1];
  const int thread = static_cast<int>(threadIdx.x);
  const int across = thread % (STRIP / 8) * 8;
  for (int64_t first = n.part * STRIP; first < n.cols; first += n.parts * STRIP) {
    octet mine = {};
    for (int64_t row = thread / (STRIP / 8); row < n.rows; row += DOWN) {
      const octet values = n.at(row, first + across);
#pragma unroll
      for (int i = 0; i < 8; i++) mine.at[i] += values.at[i] * values.at[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) squares[thread / (STRIP / 8)][across + i] = mine.at[i];
    __syncthreads();
    if (thread < STRIP && first + thread < n.cols) {
      float total = 0;
      for (const auto &partial : squares) total += partial[thread];
      n.advance(first + thread, total, sums);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(THREADS) lines_kernel(const __grid_constant__ line_pass p) {
  const int matrix = p.pass.first + static_cast<int>(blockIdx.x) / p.parts;
  const update_task task = p.pass.notes->tasks[matrix];
  if (!task.factors || is_left_out(p.pass, matrix)) return;
  const lines own = {task, p.pass.rows, p.pass.cols, static_cast<int>(blockIdx.x) % p.parts,
                     p.parts};
  muon_line_sums sums = {};
  if (task.rules.by_columns)
    advance_columns(own, sums);
  else
    advance_rows(own, sums);
  sums = {block_sum(sums.before), block_sum(sums.after)};
  if (threadIdx.x == 0) p.pass.notes->line_sums[matrix * p.parts + own.part] = sums;
}

/* Each block adds up its matrix's sums for itself. */
__global__ void __launch_bounds__(THREADS) factors_kernel(const __grid_constant__ line_pass p) {
  const int matrix = p.pass.first + static_cast<int>(blockIdx.x) / p.blocks;
  const update_task task = p.pass.notes->tasks[matrix];
  if (!task.factors || is_left_out(p.pass, matrix)) return;
  muon_line_sums sums = {};
  for (int part = static_cast<int>(threadIdx.x); part < p.parts; part += THREADS) {
    sums.before += p.pass.notes->line_sums[matrix * p.parts + part].before;
    sums.after += p.pass.notes->line_sums[matrix * p.parts + part].after;
  }
  const float restoring = muon_restoring_factor({block_sum(sums.before), block_sum(sums.after)});
  const int64_t count = task.rules.by_columns ? p.pass.cols : p.pass.rows;
  const int64_t first = int64_t{FACTOR_LINES} * (blockIdx.x % p.blocks);
  const int64_t end = muon_min(first + FACTOR_LINES, muon_round_up(count, 8));
  for (int64_t line = first + threadIdx.x; line < end; line += THREADS)
    task.factors[line] = line < count ? restoring * muon_line_factor(task.rules.moments[line]) : 0;
}

/* ---- The sums and the move ---- */

__global__ void __launch_bounds__(THREADS)
    pass_kernel(const __grid_constant__ muon_update_pass pass) {
  const int index = static_cast<int>(blockIdx.x * WARPS + threadIdx.x / 32);
  if (index < pass.all_chunks)
    run_chunk<false>(pass, index, static_cast<int>(threadIdx.x % 32),
                     [](const update_task &, int, bool) {});
}

/* One block for each matrix that the pass has summed. */
__global__ void __launch_bounds__(THREADS)
    totals_kernel(const __grid_constant__ muon_update_pass pass) {
  const int matrix = pass.first_summed + static_cast<int>(blockIdx.x);
  update_task &task = pass.notes->tasks[matrix];
  if (!needs_sums(task) || is_left_out(pass, matrix)) return;
  muon_ball_sums sums = {};
  for (int chunk = static_cast<int>(threadIdx.x); chunk < pass.chunks; chunk += THREADS)
    muon_ball_add(&sums, pass.notes->chunk_sums[matrix * pass.chunks + chunk]);
  sums = {block_sum(sums.weight), block_sum(sums.product), block_sum(sums.update)};
  if (threadIdx.x != 0) return;
  if (task.squares) *task.squares = sums.update;
  if (task.rules.hyperball) task.step = muon_ball_step(sums, sqrt(sums.weight), -task.step.rate);
}

/* ---- The host ---- */

int64_t factor_floats(const muon_update_queue *q) {
  return muon_round_up(muon_max(q->pass.rows, q->pass.cols), 8);
}

update_task task_of(const muon_update_queue *q, int32_t matrix) {
  const muon_job &job = q->work.jobs[matrix];
  float *factors = static_cast<float *>(q->work.spare) + matrix * factor_floats(q);
  update_task task = {job.update,
                      job.weight,
                      {job.decay, job.rate},
                      job.rules,
                      job.rules.moments ? factors : nullptr,
                      job.update_squares};
  task.rules.hyperball = muon_job_keeps_norm(&job);
  return task;
}

bool is_dense(const muon_view &view, muon_dtype type, int64_t cols) {
  return view.type == type && view.col_stride == 1 && view.row_stride == cols && cols % 8 == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

/* Advances the moments of the matrices from `first` to the last that is written. */
muon_status normalize(const muon_update_queue *q, int32_t first) {
  line_pass p = {q->pass, 0, static_cast<int32_t>(muon_ceil_div(factor_floats(q), FACTOR_LINES))};
  p.pass.first = first;
  const int64_t rows = p.pass.rows, cols = p.pass.cols;
  double bytes = 0;
  for (const muon_job *job = q->work.jobs + first; job < q->work.jobs + q->written; job++) {
    if (!job->rules.moments) continue;
    const int64_t parts =
        job->rules.by_columns ? muon_ceil_div(cols, STRIP) : muon_ceil_div(rows, WARPS);
    p.parts = static_cast<int32_t>(muon_max(p.parts, muon_min(parts, MUON_CUDA_PARTS)));
    bytes += static_cast<double>(2 * rows * cols);
  }
  const int64_t count = p.parts > 0 ? q->written - first : 0;
  MUON_TRY(launch(q->work.device, {"lines", bytes, false}, lines_kernel, count * p.parts, p));
  return launch(q->work.device, {"line factors", 0, false}, factors_kernel, count * p.blocks, p);
}

/* Sets the pass that is due. */
void plan_pass(muon_update_queue *q, int32_t first, int32_t first_summed) {
  muon_update_pass &pass = q->pass;
  pass.first = first;
  pass.first_summed = first_summed;
  pass.all_chunks = (q->written - first) * pass.chunks;
  int64_t bytes = 0; /* for each element */
  for (int32_t matrix = first; matrix < q->written; matrix++) {
    const update_task t = task_of(q, matrix);
    const int64_t update = muon_dtype_bytes(t.update.type);
    if (matrix < first_summed && needs_move(t)) bytes += update + (t.weight.data ? 8 : update);
    if (matrix >= first_summed && needs_sums(t)) bytes += update + (t.rules.hyperball ? 4 : 0);
  }
  pass.bytes = static_cast<double>(bytes * pass.rows * pass.cols);
  if (bytes == 0) pass.all_chunks = 0;
}

} // namespace

muon_status muon_update_queue_open(const muon_work *work, int64_t rows, int64_t cols,
                                   bool heeds_flags, muon_update_queue *q) {
  const int64_t across = muon_ceil_div(cols, 8);
  const int64_t chunks = muon_ceil_div(rows * across, CHUNK_OCTETS);
  *q = {};
  q->work = *work;
  q->pass.notes = static_cast<muon_update_notes *>(muon_cuda_of(work->device)->workspace);
  q->pass.flags = heeds_flags ? work->flags : nullptr;
  q->pass.rows = rows;
  q->pass.cols = cols;
  q->pass.across = static_cast<uint32_t>(across);
  q->pass.octets = static_cast<uint32_t>(rows * across);
  q->pass.chunks = static_cast<int32_t>(chunks);
  const int64_t most = std::min(
      {int64_t{MUON_CUDA_JOBS}, MOST_CHUNKS / chunks, work->spare_bytes / (4 * factor_floats(q))});
  MUON_CHECK(most > 0, MUON_ERROR_MEMORY, "a GPU cannot apply an update of %ld x %ld", rows, cols);
  q->work.count = muon_ceil_div(work->count, muon_ceil_div(work->count, most));
  q->dense = true;
  task_list list = {{}, q->pass.notes};
  for (int32_t matrix = 0; matrix < q->work.count; matrix++) {
    const update_task &t = list.tasks[matrix] = task_of(q, matrix);
    q->sums |= needs_sums(t);
    q->dense &= is_dense(t.update, MUON_F16, cols) &&
                (!t.weight.data || is_dense(t.weight, MUON_F32, cols));
  }
  return launch(work->device, {"tasks", 0, false}, tasks_kernel, q->work.count, list, 32);
}

muon_status muon_update_queue_advance(muon_update_queue *q, int64_t written) {
  const int32_t before = q->written;
  MUON_TRY(launch(q->work.device, {"totals", 0, false}, totals_kernel,
                  before - q->pass.first_summed, q->pass));
  q->written += static_cast<int32_t>(written);
  plan_pass(q, q->pass.first_summed, q->sums ? before : q->written);
  return normalize(q, before);
}

muon_status muon_update_queue_drain(muon_update_queue *q) {
  while (q->pass.first < q->written) {
    MUON_TRY(launch(q->work.device, {"updates", q->pass.bytes, false}, pass_kernel,
                    muon_ceil_div(q->pass.all_chunks, WARPS), q->pass));
    MUON_TRY(muon_update_queue_advance(q, 0));
  }
  return MUON_OK;
}
