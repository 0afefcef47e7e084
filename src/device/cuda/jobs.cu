/* The passes between the jobs' memory and a stack: prepare, and the delivery of updates.
 *
 * Where prepare may owe a factor, it guesses each scale from a sample and stores x along with the
 * momentum. Only a matrix whose guess was far off is read again. That takes three launches, or one
 * for a few small matrices, whose time is mostly that of launches. */
#include "device/cuda/kernel.cuh"
#include "device/momentum.h"

#include <algorithm>

namespace {

constexpr int JOBS = MUON_CUDA_JOBS;
constexpr int SAMPLES = 4 * THREADS; /* octets */
/* The limits of prepare in one launch. A single block then reads a matrix again, if need be. */
constexpr int64_t SMALL_MATRIX = 2 << 20; /* elements */
constexpr int64_t SMALL_BATCH = 16 << 20;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 4; /* that fill the GPU, and each draw the same sample */

struct partial {
  double squares;
  double gradient_squares;
  int32_t moving; /* the threads that saw a nonzero gradient */
};

struct scaling {
  muon_factor exact;
  bool stored; /* the stack has x already */
};

/* What one kernel leaves for the next. */
struct notebook {
  muon_factor guesses[JOBS];
  scaling scalings[JOBS];
  partial partials[JOBS * MUON_CUDA_PARTS]; /* one for each part */
};

struct job_list {
  muon_job jobs[JOBS];
  muon_stack stack;
  int64_t first; /* the matrix of jobs[0] */
  int32_t *flags;
  double *squares;    /* of the updates */
  int32_t parts;      /* of each job */
  int32_t blocks;     /* for each job, in one launch. Otherwise a block has one part. */
  unsigned *finished; /* how many of each job's blocks are */
  float *owed;
  notebook *notes;
  float norm;
  bool advance;
};

static_assert(sizeof(notebook) <= MUON_CUDA_WORKSPACE_BYTES);

MUON_DEVICE span momentum_at(const muon_job &job, int64_t cols, int64_t row, int64_t col) {
  return span_of(muon_job_momentum(&job, cols), row, col, octet_count(col, cols));
}

/* An octet of muon_job's formulas. */
struct step {
  octet momentum;
  octet x;
  double gradient_squares; /* if the job wants them */
  bool moving;             /* the gradient is not zero */
};

MUON_DEVICE step step_at(const muon_job &job, int64_t cols, int64_t row, int64_t col,
                         bool advance) {
  const int count = octet_count(col, cols);
  const muon_momentum_rates rates = muon_job_rates(&job);
  step s = {job.momentum ? load(momentum_at(job, cols, row, col)) : octet{},
            job.gradient.data ? load(span_of(job.gradient, row, col, count)) : octet{}, 0, false};
  if (job.gradient_squares) s.gradient_squares = sum_of_squares(s.x);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float g = job.gradient_scale * s.x.at[i];
    float &momentum = s.momentum.at[i];
    s.moving |= g != 0;
    if (advance && rates.in_bf16)
      momentum = muon_advance_bf16(rates, g, momentum, row * cols + col + i);
    s.x.at[i] =
        job.momentum ? muon_input_element(rates, advance && !rates.in_bf16, g, &momentum) : g;
  }
  return s;
}

MUON_DEVICE void store_scaled(const job_list &list, int index, int64_t row, int64_t col, octet x,
                              muon_factor factor) {
#pragma unroll
  for (float &value : x.at) value = muon_scaled(value, factor);
  store(span_of(list.stack, list.first + index, row, col), x);
}

/* ---- The stages of prepare, each for a whole block ---- */

MUON_DEVICE muon_factor guess_scale(const job_list &list, int index) {
  const int64_t cols = list.stack.cols;
  const int64_t across = muon_ceil_div(cols, 8);
  double squares = 0;
  for (int64_t sample = threadIdx.x; sample < SAMPLES; sample += THREADS) {
    const int64_t row = muon_sample_row(sample, list.stack.rows);
    const int64_t col = muon_sample_col(sample, cols);
    const step next = step_at(list.jobs[index], cols, row, col, list.advance);
    squares += sum_of_squares(next.x);
  }
  const double estimate =
      block_sum(squares) * static_cast<double>(list.stack.rows * across) / SAMPLES;
  return muon_power_of_two(muon_normalizer(estimate, false, 0, list.norm));
}

MUON_DEVICE void measure_part(const job_list &list, int index, int part, muon_factor guess) {
  const muon_job &job = list.jobs[index];
  const int64_t cols = list.stack.cols;
  double squares = 0;
  double gradient_squares = 0;
  bool moving = false;
  for_each_octet(list.stack.rows, cols, part, list.parts, [&](int64_t row, int64_t col, int) {
    const step next = step_at(job, cols, row, col, list.advance);
    if (list.advance && job.momentum) store(momentum_at(job, cols, row, col), next.momentum);
    if (list.owed) store_scaled(list, index, row, col, next.x, guess);
    squares += sum_of_squares(next.x);
    gradient_squares += next.gradient_squares;
    moving |= next.moving;
  });
  const partial total = {block_sum(squares), job.gradient_squares ? block_sum(gradient_squares) : 0,
                         block_sum<int32_t>(moving)};
  if (threadIdx.x == 0) list.notes->partials[index * list.parts + part] = total;
}

MUON_DEVICE double value_of(muon_factor factor) {
  return static_cast<double>(factor.first) * factor.second;
}

/* From all of a job's parts, which other blocks have measured. It also writes the job's flags, what
 * it owes, and its gradient's squares. */
MUON_DEVICE scaling find_scale(const job_list &list, int index, muon_factor guess) {
  const volatile partial *partials = list.notes->partials + index * list.parts;
  partial own = {};
  for (int part = static_cast<int>(threadIdx.x); part < list.parts; part += THREADS) {
    own.squares += partials[part].squares;
    own.gradient_squares += partials[part].gradient_squares;
    own.moving += partials[part].moving;
  }
  const muon_job &job = list.jobs[index];
  const double squares = block_sum(own.squares);
  const double gradient_squares = job.gradient_squares ? block_sum(own.gradient_squares) : 0;
  const bool idle = block_sum(job.moving ? *job.moving : own.moving) == 0;
  const muon_factor exact = muon_normalizer(squares, idle, job.eps, list.norm);
  const double owed = squares == 0 ? 1 : value_of(exact) / value_of(guess);
  const bool stored = list.owed && owed >= MUON_LEAST_OWED && owed <= MUON_MOST_OWED;
  if (threadIdx.x == 0) {
    const int64_t matrix = list.first + index;
    list.flags[matrix] = (squares == 0 ? MUON_FLAG_ZERO : 0) |
                         (squares < INFINITY ? 0 : MUON_FLAG_BAD_INPUT) |
                         (muon_is_faded(squares, idle, job.eps) ? MUON_FLAG_FADED : 0);
    if (list.owed) list.owed[matrix] = stored ? static_cast<float>(owed) : 1;
    if (job.gradient_squares) *job.gradient_squares = gradient_squares;
    if (job.update_squares) *job.update_squares = NAN;
  }
  return {exact, stored};
}

MUON_DEVICE void store_again(const job_list &list, int index, int part, int parts,
                             muon_factor exact) {
  const int64_t cols = list.stack.cols;
  for_each_octet(list.stack.rows, cols, part, parts, [&](int64_t row, int64_t col, int) {
    store_scaled(list, index, row, col, step_at(list.jobs[index], cols, row, col, false).x, exact);
  });
}

/* Whether a job's other blocks have all come here, and their writes can be read. */
MUON_DEVICE bool is_last_block(const job_list &list, int index, int blocks) {
  __threadfence();
  __syncthreads();
  const auto others = static_cast<unsigned>(blocks - 1);
  const bool last = threadIdx.x == 0 && atomicInc(&list.finished[index], others) == others;
  __threadfence();
  return block_sum<int32_t>(last) > 0;
}

/* ---- Kernels ---- */

/* One block for each job. */
__global__ void __launch_bounds__(THREADS) guess_kernel(const __grid_constant__ job_list list) {
  const muon_factor guess = guess_scale(list, static_cast<int>(blockIdx.x));
  if (threadIdx.x == 0) list.notes->guesses[blockIdx.x] = guess;
}

__global__ void __launch_bounds__(THREADS) momentum_kernel(const __grid_constant__ job_list list) {
  const int index = static_cast<int>(blockIdx.x) / list.parts;
  const muon_factor guess = list.owed ? list.notes->guesses[index] : muon_factor{};
  measure_part(list, index, static_cast<int>(blockIdx.x) % list.parts, guess);
  if (!is_last_block(list, index, list.parts)) return;
  const scaling found = find_scale(list, index, guess);
  if (threadIdx.x == 0) list.notes->scalings[index] = found;
}

/* Runs backwards, to start with what the first pass left in the cache. */
__global__ void __launch_bounds__(THREADS) normalize_kernel(const __grid_constant__ job_list list) {
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const scaling found = list.notes->scalings[block / list.parts];
  if (!found.stored)
    store_again(list, block / list.parts, block % list.parts, list.parts, found.exact);
}

/* All three, with the same bits. No job has a momentum, which would change under the sample. */
__global__ void __launch_bounds__(THREADS) prepare_kernel(const __grid_constant__ job_list list) {
  const int index = static_cast<int>(blockIdx.x) / list.blocks;
  const muon_factor guess = guess_scale(list, index);
  for (int part = static_cast<int>(blockIdx.x) % list.blocks; part < list.parts;
       part += list.blocks)
    measure_part(list, index, part, guess);
  if (!is_last_block(list, index, list.blocks)) return;
  const scaling found = find_scale(list, index, guess);
  if (!found.stored) store_again(list, index, 0, 1, found.exact);
}

__global__ void __launch_bounds__(THREADS) deliver_kernel(const __grid_constant__ job_list list) {
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const muon_view &update = list.jobs[block / list.parts].update;
  const int64_t matrix = list.first + block / list.parts;
  const bool there =
      update.data == span_of(list.stack, matrix, 0, 0).data && update.type == list.stack.type;
  double squares = 0;
  for_each_octet(list.stack.rows, list.stack.cols, block % list.parts, list.parts,
                 [&](int64_t row, int64_t col, int count) {
                   const octet values = load(span_of(list.stack, matrix, row, col));
                   float own = 0;
#pragma unroll
                   for (const float value : values.at) own += value * value;
                   squares += muon_update_squares(own);
                   if (!there) store(span_of(update, row, col, count), values);
                 });
  squares = block_sum(squares);
  if (threadIdx.x == 0) atomicAdd(&list.squares[matrix], squares);
}

struct pass {
  muon_traffic_note note; /* for one job */
  void (*kernel)(job_list);
  int32_t blocks; /* for each job */
};

job_list list_for(const muon_work *work, const muon_stack *stack) {
  job_list list = {};
  list.stack = *stack;
  list.flags = work->flags;
  list.parts = count_parts(stack->rows, stack->cols);
  list.owed = work->owed;
  list.squares = muon_cuda_of(work->device)->board->squares;
  list.finished = muon_cuda_of(work->device)->board->finished_blocks;
  list.notes = static_cast<notebook *>(muon_cuda_of(work->device)->workspace);
  return list;
}

/* Runs the passes in turn on each group of jobs. */
muon_status run(const muon_work *work, job_list &list, std::initializer_list<pass> passes) {
  for (list.first = 0; list.first < work->count; list.first += JOBS) {
    const int64_t count = muon_min(JOBS, work->count - list.first);
    std::copy_n(work->jobs + list.first, count, list.jobs);
    for (pass p : passes) {
      p.note.bytes *= static_cast<double>(count);
      MUON_TRY(launch(work->device, p.note, p.kernel, count * p.blocks, list));
    }
  }
  return MUON_OK;
}

} // namespace

muon_status muon_cuda_prepare(const muon_work *work, const muon_stack *x, float norm,
                              bool advance) {
  job_list list = list_for(work, x);
  list.norm = norm;
  list.advance = advance;
  const muon_job &job = work->jobs[0];
  const auto elements = static_cast<double>(x->rows * x->cols);
  const double kept =
      job.momentum ? elements * static_cast<double>(muon_dtype_bytes(job.momentum_type)) : 0;
  const double read = elements * static_cast<double>(muon_dtype_bytes(job.gradient.type)) + kept;
  const double advanced = advance ? kept : 0;
  const double stored = elements * static_cast<double>(muon_dtype_bytes(x->type));
  const double sampled = 64.0 * SAMPLES;
  if (work->owed && x->rows * x->cols <= SMALL_MATRIX &&
      work->count * x->rows * x->cols <= SMALL_BATCH &&
      std::none_of(work->jobs, work->jobs + work->count,
                   [](const muon_job &j) { return j.momentum; })) {
    const int64_t room =
        BLOCKS_PER_MULTIPROCESSOR * int64_t{muon_cuda_of(work->device)->multiprocessors};
    list.blocks = static_cast<int32_t>(muon_min(list.parts, muon_ceil_div(room, work->count)));
    return run(work, list,
               {{{"momentum", sampled + read + stored, true}, prepare_kernel, list.blocks}});
  }
  /* Where a guess stands, which is nearly always, the last kernel moves nothing. */
  return run(
      work, list,
      {{{"guess", sampled, false}, guess_kernel, work->owed ? 1 : 0},
       {{"momentum", read + advanced + (work->owed ? stored : 0), work->owed != nullptr},
        momentum_kernel,
        list.parts},
       {{"normalize", work->owed ? 0 : read + stored, false}, normalize_kernel, list.parts}});
}

muon_status muon_cuda_deliver(const muon_work *work, const muon_stack *from) {
  job_list list = list_for(work, from);
  const muon_view &update = work->jobs[0].update;
  const bool copies = update.data != from->data || update.type != from->type;
  const int64_t bytes = muon_dtype_bytes(from->type) + (copies ? muon_dtype_bytes(update.type) : 0);
  const muon_traffic_note note = {"deliver", static_cast<double>(bytes * from->rows * from->cols),
                                  update.type != from->type};
  return run(work, list, {{note, deliver_kernel, list.parts}});
}
