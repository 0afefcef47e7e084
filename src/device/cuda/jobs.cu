/* The passes between the jobs' memory and a stack: prepare, and the delivery of updates. */
#include "device/cuda/kernel.cuh"

#include <algorithm>

namespace {

constexpr int JOBS = 128;

struct partial {
  double squares;
  int32_t moving; /* the threads that saw a nonzero gradient */
};

struct job_list {
  muon_job jobs[JOBS];
  muon_stack stack;
  int64_t first; /* the matrix of jobs[0] */
  int32_t *flags;
  int32_t parts;     /* blocks for each job */
  partial *partials; /* one for each block */
  float norm;
  bool advance;
};

static_assert(sizeof(partial) * JOBS * MUON_CUDA_PARTS <= MUON_CUDA_WORKSPACE_BYTES);

/* The x of muon_job. Sets `moving` if the gradient is not zero. */
MUON_DEVICE octet direction(const muon_job &job, int64_t cols, int64_t row, int64_t col, int count,
                            bool advance, bool *moving) {
  const span kept = span_of(muon_view{job.momentum, MUON_F32, cols, 1}, row, col, count);
  octet momentum = job.momentum ? load(kept) : octet{};
  octet x = job.gradient.data ? load(span_of(job.gradient, row, col, count)) : octet{};
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float g = job.gradient_scale * x.at[i];
    *moving |= g != 0;
    if (advance) momentum.at[i] = muon_momentum(momentum.at[i], g, job.beta, job.one_minus_beta);
    x.at[i] = job.momentum
                  ? muon_direction(momentum.at[i], g, job.beta, job.one_minus_beta, job.nesterov)
                  : g;
  }
  if (advance && job.momentum) store(kept, momentum);
  return x;
}

__global__ void __launch_bounds__(THREADS) momentum_kernel(const __grid_constant__ job_list list) {
  const int block = static_cast<int>(blockIdx.x);
  const muon_job &job = list.jobs[block / list.parts];
  const int64_t cols = list.stack.cols;
  double squares = 0;
  bool moving = false;
  for_each_octet(list.stack.rows, cols, block % list.parts, list.parts,
                 [&](int64_t row, int64_t col, int count) {
                   squares +=
                       sum_of_squares(direction(job, cols, row, col, count, list.advance, &moving));
                 });
  const partial total = {block_sum(squares), block_sum<int32_t>(moving)};
  if (threadIdx.x == 0) list.partials[block] = total;
}

/* Runs backwards, to start with what the first pass left in the cache. */
__global__ void __launch_bounds__(THREADS) normalize_kernel(const __grid_constant__ job_list list) {
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int index = block / list.parts;
  const muon_job &job = list.jobs[index];
  partial own = {};
  for (int part = static_cast<int>(threadIdx.x); part < list.parts; part += THREADS) {
    own.squares += list.partials[index * list.parts + part].squares;
    own.moving += list.partials[index * list.parts + part].moving;
  }
  const double squares = block_sum(own.squares);
  const muon_factor factor =
      muon_normalizer(squares, block_sum(own.moving) == 0, job.eps, list.norm);
  const int64_t matrix = list.first + index;
  if (block % list.parts == 0 && threadIdx.x == 0 && !(squares > 0 && squares < INFINITY))
    list.flags[matrix] |= squares == 0 ? MUON_FLAG_ZERO : MUON_FLAG_BAD_INPUT;

  const int64_t cols = list.stack.cols;
  for_each_octet(list.stack.rows, cols, block % list.parts, list.parts,
                 [&](int64_t row, int64_t col, int count) {
                   bool moving = false;
                   octet x = direction(job, cols, row, col, count, false, &moving);
#pragma unroll
                   for (float &value : x.at) value = muon_scaled(value, factor);
                   store(span_of(list.stack, matrix, row, col), x);
                 });
}

__global__ void __launch_bounds__(THREADS) deliver_kernel(const __grid_constant__ job_list list) {
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const muon_view &update = list.jobs[block / list.parts].update;
  const int64_t matrix = list.first + block / list.parts;
  const bool in_place = update.data == span_of(list.stack, matrix, 0, 0).data;
  bool bad = false;
  for_each_octet(list.stack.rows, list.stack.cols, block % list.parts, list.parts,
                 [&](int64_t row, int64_t col, int count) {
                   const octet values = load(span_of(list.stack, matrix, row, col));
#pragma unroll
                   for (const float value : values.at) bad |= !(fabsf(value) <= MUON_F16_MAX);
                   if (!in_place) store(span_of(update, row, col, count), values);
                 });
  if (bad) atomicOr(&list.flags[matrix], MUON_FLAG_BAD_UPDATE);
}

/* Runs the kernels in turn on each group of jobs. */
muon_status run(const muon_work *work, job_list &list,
                std::initializer_list<void (*)(job_list)> kernels) {
  list.flags = work->flags;
  list.parts = count_parts(list.stack.rows, list.stack.cols);
  list.partials = static_cast<partial *>(muon_cuda_of(work->device)->workspace);
  for (list.first = 0; list.first < work->count; list.first += JOBS) {
    const int64_t count = muon_min(JOBS, work->count - list.first);
    std::copy_n(work->jobs + list.first, count, list.jobs);
    for (const auto kernel : kernels)
      MUON_TRY(launch(work->device, kernel, count * list.parts, list));
  }
  return MUON_OK;
}

} // namespace

muon_status muon_cuda_prepare(const muon_work *work, const muon_stack *x, float norm,
                              bool advance) {
  job_list list = {};
  list.stack = *x;
  list.norm = norm;
  list.advance = advance;
  return run(work, list, {momentum_kernel, normalize_kernel});
}

muon_status muon_cuda_deliver(const muon_work *work, const muon_stack *from) {
  job_list list = {};
  list.stack = *from;
  return run(work, list, {deliver_kernel});
}
