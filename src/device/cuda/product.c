/* Decides how a product runs: on a Hopper kernel or on cuBLAS, in how many groups of matrices, and
 * how its result reaches the jobs' updates or weights. */
#include "device/cuda/backend.h"

/* Past this, spare memory does not grow with the batch, which is then taken in groups. The Hopper
 * kernels need it only for updates that are no stack. */
static int64_t ample_bytes(const muon_cuda *cuda) {
  return (cuda->encode_tensor_map ? 64 : 576) << 20;
}

static int64_t split_bytes(const muon_cuda *cuda, int64_t side, int64_t length) {
  if (side < cuda->tuning.least_split_side) return 0;
  return 2 * muon_spare_bytes_for(muon_split_depth(side), muon_round_up(length, MUON_SPLIT_RUN),
                                  MUON_F16);
}

int64_t muon_cuda_product_bytes(const muon_cuda *cuda, int64_t count, int64_t side, int64_t length,
                                bool single) {
  const int64_t half = muon_round_up(muon_ceil_div(side, 2), MUON_CUDA_LEAF);
  const int64_t square = muon_spare_bytes_for(side, side, MUON_F32);
  const int64_t oblong = muon_spare_bytes_for(side, length, MUON_F32);
  const int64_t usual =
      single ? oblong + split_bytes(cuda, side, length)
             : muon_max(muon_max(square, oblong / 2),
                        muon_spare_bytes_for(half, half, MUON_F32) + split_bytes(cuda, half, half));
  /* Any one product must fit. */
  return muon_max(muon_max(usual, oblong), muon_min(count * usual, ample_bytes(cuda)));
}

/* cuBLAS keeps what it can do in one call, and whatever is too thin for a tile. */
static bool suits_hopper(const muon_work *work, const muon_product *p) {
  const muon_cuda *cuda = muon_cuda_of(work->device);
  if (!cuda->encode_tensor_map || work->library_only ||
      muon_least_side(p) < cuda->tuning.least_hopper_side)
    return false;
  if (p->a.type == MUON_F32) return muon_is_bounded(p);
  if (p->delivery.target == MUON_TO_UPDATES && cuda->tuning.hopper_delivery) return true;
  return !muon_library_is_direct(work, p);
}

static muon_status multiply_on_hopper(const muon_work *work, const muon_product *products,
                                      int32_t count, double *squares) {
  return products->a.type == MUON_F32
             ? muon_hopper_split_products(work, products, count, squares)
             : muon_hopper_half_products(work, products, count, squares, NULL);
}

static muon_status multiply(muon_work work, const muon_product *p, double *squares) {
  if (p->exact_sum) return muon_cuda_dots(&work, &(muon_gemm){p->d, p->alpha, p->a, p->b});
  return suits_hopper(&work, p) ? multiply_on_hopper(&work, p, 1, squares)
                                : muon_library_product(work, p);
}

/* ---- Delivery ---- */

static muon_view target_of(const muon_job *job, muon_target target) {
  return target == MUON_TO_WEIGHTS ? job->weight : job->update;
}

/* The jobs' updates or weights as a stack. Its data is NULL if they do not form one. */
static muon_stack stacked(const muon_work *work, const muon_product *p) {
  const muon_view first = target_of(work->jobs, p->delivery.target);
  const int64_t size = muon_dtype_bytes(first.type);
  const int64_t dense = p->d.rows * first.row_stride * size;
  const int64_t apart =
      work->count == 1
          ? dense
          : (intptr_t)target_of(work->jobs + 1, p->delivery.target).data - (intptr_t)first.data;
  bool regular = p->d.rows == p->delivery.rows && p->d.cols == p->delivery.cols &&
                 first.row_stride >= p->d.cols && first.row_stride <= INT32_MAX && apart >= dense &&
                 apart / size <= INT32_MAX &&
                 ((intptr_t)first.data | apart | first.row_stride * size) % 16 == 0;
  for (int64_t i = 0; i < work->count && regular; i++) {
    const muon_view view = target_of(work->jobs + i, p->delivery.target);
    regular = (intptr_t)view.data == (intptr_t)first.data + i * apart && view.col_stride == 1 &&
              view.type == first.type && view.row_stride == first.row_stride;
  }
  return (muon_stack){regular ? first.data : NULL,
                      first.type,
                      false,
                      p->d.rows,
                      p->d.cols,
                      first.row_stride,
                      apart / size};
}

static bool has_sum(const muon_work *work, const muon_product *p) {
  const muon_epilogue e = muon_epilogue_of(work, &p->d, p->d_fill, p->alpha, &p->sum);
  return e.term_count > 0 || e.identity != 0;
}

/* Whether the product's own kernel writes the updates and adds up their squares. */
static bool delivers_itself(const muon_work *work, const muon_product *p) {
  return p->d.data && suits_hopper(work, p) && !has_sum(work, p);
}

/* Where the product is formed: in the updates' own memory if it can be, and else in spare memory,
 * for which the data is left NULL. cuBLAS cannot turn fp16 into bf16, which takes a pass in place.
 */
static void aim_at_updates(const muon_work *work, muon_product *p) {
  p->d = stacked(work, p);
  if (delivers_itself(work, p)) return;
  const bool fits = p->d.type == MUON_F32 || p->a.type == MUON_F16;
  if (!fits) p->d.data = NULL;
  if (!p->d.data || p->d.type == MUON_BF16) p->d.type = p->a.type;
}

static muon_status deliver(muon_work work, muon_product p) {
  if (delivers_itself(&work, &p)) {
    MUON_TRY(multiply(work, &p, muon_cuda_of(work.device)->board->squares));
    if (p.a.type == MUON_F16) return MUON_OK; /* that kernel has judged too */
  } else {
    if (!p.d.data) p.d = muon_spare_take(&work, p.d, p.d.type);
    MUON_TRY(multiply(work, &p, NULL));
    const muon_stack real = muon_block(p.d, 0, 0, p.delivery.rows, p.delivery.cols);
    MUON_TRY(muon_cuda_deliver(&work, &real));
  }
  return muon_cuda_judge(&work, &p.delivery, NULL);
}

/* One call of cuBLAS, with the weights as addend and output. */
static muon_status apply(const muon_work *work, const muon_product *p) {
  const muon_stack weights = stacked(work, p);
  const muon_gemm gemm = {weights, work->jobs->rate * p->alpha, p->a,
                          p->b,    work->jobs->decay,           weights};
  return weights.data
             ? muon_cuda_gemm(work, &gemm)
             : muon_cuda_gemm_scattered(work, &(muon_scatter){gemm, 1, .to_weights = true});
}

/* ---- Groups ---- */

/* The leading jobs that one call can take. */
static int64_t count_alike(const muon_work *work) {
  const muon_job *jobs = work->jobs;
  int64_t count = 1;
  while (count < muon_min(work->count, MUON_CUDA_WEIGHTS) && jobs[count].rate == jobs->rate &&
         jobs[count].decay == jobs->decay &&
         jobs[count].weight.row_stride == jobs->weight.row_stride)
    count++;
  return count;
}

/* The size of the next group, where all are as even as the spare memory allows. */
static muon_status size_group(const muon_work *work, const muon_product *p, int64_t *count) {
  int64_t bytes = suits_hopper(work, p) ? 0 : muon_library_spare_bytes(work, p);
  if (!p->d.data) bytes += muon_spare_bytes_for(p->d.rows, p->d.cols, p->d.type);
  const int64_t most = muon_min(bytes ? work->spare_bytes / bytes : work->count, MUON_CUDA_GROUP);
  MUON_CHECK(most > 0, MUON_ERROR_MEMORY, "a product needs %ld spare bytes, but has %ld", bytes,
             work->spare_bytes);
  *count = muon_ceil_div(work->count, muon_ceil_div(work->count, most));
  return MUON_OK;
}

static void skip_jobs(muon_work *work, int64_t count) {
  work->count -= count;
  if (work->jobs) work->jobs += count;
  if (work->flags) work->flags += count;
  if (work->owed) work->owed += count;
}

static void skip_group(muon_work *work, muon_product *p, int64_t count) {
  muon_stack *const stacks[] = {&p->d, &p->a, &p->b, &p->twin.d, NULL};
  for (int i = 0; stacks[i]; i++) muon_skip_matrices(stacks[i], count);
  for (int i = 0; i < MUON_MAX_TERMS; i++) {
    muon_skip_matrices(&p->sum.terms[i].stack, count);
    muon_skip_matrices(&p->twin.sum.terms[i].stack, count);
  }
  skip_jobs(work, count);
  if (p->delivery.report) p->delivery.report += count;
}

/* ---- What follows the updates; see device/update.h ---- */

static bool has_updates_to_apply(const muon_work *work) {
  for (const muon_job *job = work->jobs; job < work->jobs + work->count; job++)
    if (job->weight.data || job->rules.moments || job->update_squares) return true;
  return false;
}

static muon_status apply_written(muon_work work, int64_t rows, int64_t cols, bool heeds_flags) {
  for (muon_update_queue queue; has_updates_to_apply(&work); skip_jobs(&work, queue.work.count)) {
    MUON_TRY(muon_update_queue_open(&work, rows, cols, heeds_flags, &queue));
    MUON_TRY(muon_update_queue_advance(&queue, queue.work.count));
    MUON_TRY(muon_update_queue_drain(&queue));
  }
  return MUON_OK;
}

muon_status muon_cuda_apply_updates(const muon_work *work, int64_t rows, int64_t cols) {
  return apply_written(*work, rows, cols, false);
}

/* Each launch ends with multiprocessors that idle, which matters little after so many waves. */
enum { LEAST_WAVES = 4 };

/* Delivers a queue's updates in several launches, of which each carries the pass over those before.
 * Only the last passes then take time of their own. */
static muon_status deliver_and_carry(muon_work *rest, muon_product *p) {
  muon_cuda *cuda = muon_cuda_of(rest->device);
  muon_update_queue queue;
  MUON_TRY(muon_update_queue_open(rest, p->delivery.rows, p->delivery.cols, true, &queue));
  const int64_t count = queue.work.count;
  const int64_t waves = count * muon_tile_count(muon_form_of(p), 256) / muon_room_for(rest);
  const int64_t most = queue.dense ? muon_min(count, cuda->tuning.delivery_groups) : 1;
  for (int64_t left = muon_max(muon_min(waves / LEAST_WAVES, most), 1); left > 0; left--) {
    muon_work group = *rest;
    group.count = muon_ceil_div(count - queue.written, left);
    MUON_TRY(muon_hopper_half_products(&group, p, 1, cuda->board->squares, &queue.pass));
    MUON_TRY(muon_update_queue_advance(&queue, group.count));
    skip_group(rest, p, group.count);
  }
  return muon_update_queue_drain(&queue);
}

/* If it `applies`, the updates that have not failed go on through device/update.h. */
static muon_status run_groups(const muon_work *work, const muon_product *product, bool applies) {
  muon_work rest = *work;
  muon_product p = *product;
  const muon_target target = p.delivery.target;
  muon_product_log(work, product);
  if (target == MUON_TO_UPDATES && rest.count > 0) aim_at_updates(work, &p);
  const bool carries = applies && p.a.type == MUON_F16 && delivers_itself(work, &p);
  while (carries && rest.count > 0) MUON_TRY(deliver_and_carry(&rest, &p));
  while (rest.count > 0) {
    muon_work group = rest;
    if (target == MUON_TO_WEIGHTS) {
      group.count = count_alike(&rest);
      MUON_TRY(apply(&group, &p));
    } else {
      MUON_TRY(size_group(&rest, &p, &group.count));
      MUON_TRY(target == MUON_TO_UPDATES ? deliver(group, p) : multiply(group, &p, NULL));
    }
    skip_group(&rest, &p, group.count);
  }
  return applies && !carries ? apply_written(*work, p.delivery.rows, p.delivery.cols, true)
                             : MUON_OK;
}

/* A product that moves the weights leaves no update to measure, so it is formed once more. To move
 * the weights by a written update instead would be quicker, but would change their last bits. */
static muon_status measure_again(muon_work rest, muon_product p) {
  muon_job jobs[MUON_CUDA_JOBS];
  p.delivery = (muon_delivery){MUON_TO_UPDATES, p.delivery.rows, p.delivery.cols, 0, INFINITY};
  while (rest.count > 0) {
    muon_work group = rest;
    group.count = muon_ceil_div(rest.count, muon_ceil_div(rest.count, MUON_CUDA_JOBS));
    group.jobs = jobs;
    for (int64_t i = 0; i < group.count; i++)
      jobs[i] =
          (muon_job){.update = rest.jobs[i].update, .update_squares = rest.jobs[i].update_squares};
    if (has_updates_to_apply(&group)) MUON_TRY(run_groups(&group, &p, true));
    skip_group(&rest, &p, group.count);
  }
  return MUON_OK;
}

muon_status muon_cuda_product(const muon_work *work, const muon_product *product) {
  const muon_delivery *to = &product->delivery;
  MUON_TRY(run_groups(work, product, to->report && has_updates_to_apply(work)));
  return to->target == MUON_TO_WEIGHTS ? measure_again(*work, *product) : MUON_OK;
}

/* Two small products together fill more of the GPU, and save a launch. */
muon_status muon_cuda_both_products(const muon_work *work, const muon_product both[2]) {
  const bool singles = both[0].a.type == MUON_F32 && both[1].a.type == MUON_F32;
  const bool together = (singles || muon_hopper_are_alike(both)) && suits_hopper(work, &both[0]) &&
                        suits_hopper(work, &both[1]);
  if (!together) {
    MUON_TRY(muon_cuda_product(work, &both[0]));
    return muon_cuda_product(work, &both[1]);
  }
  muon_product_log(work, both);
  return multiply_on_hopper(work, both, 2, NULL);
}
