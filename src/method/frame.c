/* A frame's memory, its flags, and the products that every method is written in; see frame.h. */
#include "method/frame.h"

#include <math.h>

static void *take_bytes(muon_pool *from, int64_t bytes) {
  void *memory = from->base ? from->base + from->used : NULL;
  from->used += muon_round_up(bytes, MUON_ALIGNMENT);
  return memory;
}

/* Rows start on cache lines. On the CPU they lie an odd number of lines apart, or a column would
 * fall into a few sets of the cache. Short rows have the least padding that a device allows, which
 * on the CPU is none. */
static int64_t leading_dimension(muon_device_kind device, muon_dtype type, int64_t cols) {
  const int64_t line = 64 / muon_dtype_bytes(type);
  if (cols <= 64)
    return device == MUON_DEVICE_CPU && type == MUON_F32 ? cols : muon_round_up(cols, 8);
  return device == MUON_DEVICE_CPU ? (muon_ceil_div(cols, line) | 1) * line
                                   : muon_round_up(cols, 2 * line);
}

muon_stack muon_take(muon_pool *from, muon_dtype type, int64_t rows, int64_t cols) {
  const int64_t ld = leading_dimension(from->device, type, cols);
  void *data = take_bytes(from, from->count * rows * ld * muon_dtype_bytes(type));
  return (muon_stack){data, type, false, rows, cols, ld, rows * ld};
}

static int64_t padded(muon_dtype type, int64_t side) {
  return type == MUON_F16 ? muon_round_up(side, 8) : side;
}

muon_stack muon_take_like_x(const muon_frame *frame, muon_pool *from, muon_dtype type,
                            int64_t extra) {
  const int64_t rows = padded(type, frame->recipe->rows);
  const int64_t cols = padded(type, frame->recipe->cols);
  const muon_stack whole = frame->recipe->rows <= frame->recipe->cols
                               ? muon_take(from, type, extra + rows, cols)
                               : muon_transposed(muon_take(from, type, rows, extra + cols));
  return whole.data ? muon_block(whole, extra, 0, frame->n, whole.cols) : whole;
}

muon_footprint muon_frame_place(muon_device *device, const muon_recipe *recipe, muon_dtype type,
                                int64_t count, void *kept, void *scratch, muon_frame *frame) {
  const int64_t n = padded(type, muon_min(recipe->rows, recipe->cols));
  const muon_algebra *algebra = device->table->algebra;
  *frame = (muon_frame){{.device = device, .count = count}, recipe, algebra, n};
  muon_pool lasting = {kept, count, recipe->device};
  muon_pool passing = {scratch, count, recipe->device};
  /* The CPU repairs a matrix at once, so it keeps nothing. */
  muon_pool *inputs = algebra->spread ? &passing : &lasting;
  frame->work.flags = take_bytes(&passing, count * (int64_t)sizeof(int32_t));
  if (type == MUON_F16) frame->work.owed = take_bytes(inputs, count * (int64_t)sizeof(float));
  muon_methods[recipe->method]->place(frame, type, inputs, &passing);
  frame->work.spare_bytes = algebra->spare_bytes(device, count, n, frame->x.cols, type == MUON_F32);
  if (type == MUON_F32 && recipe->method == MUON_METHOD_GRAM_RATIONAL &&
      algebra->fixed_point_bytes) {
    const int64_t bytes = algebra->fixed_point_bytes(device, n, frame->x.cols);
    frame->work.spare_bytes = muon_max(frame->work.spare_bytes, bytes);
    frame->has_fixed_point = bytes > 0;
    frame->fixed_point = bytes > 0 && recipe->form == MUON_FORM_FRACTION;
  }
  frame->work.spare = take_bytes(&passing, frame->work.spare_bytes);
  return (muon_footprint){lasting.used, passing.used};
}

muon_status muon_frame_place_in_lanes(muon_device *worker, const muon_recipe *recipe, int64_t count,
                                      muon_job *dense, muon_frame *frame) {
  const muon_lanes *lanes = worker->table->algebra->lanes;
  const int64_t bytes = recipe->rows * recipe->cols * (int64_t)sizeof(float);
  muon_pool pool = {lanes->memory(worker), muon_round_up(count, MUON_LANE_COUNT), recipe->device};
  *frame = (muon_frame){
      {worker, count, dense}, recipe, &lanes->algebra, muon_min(recipe->rows, recipe->cols)};
  frame->work.flags = take_bytes(&pool, pool.count * (int64_t)sizeof(int32_t));
  frame->work.spare = take_bytes(&pool, MUON_LANE_COUNT * bytes);
  /* The inputs are done with before the updates arrive. */
  const muon_view view = {take_bytes(&pool, pool.count * bytes), MUON_F32, recipe->cols, 1};
  *dense = (muon_job){.gradient = view, .update = view};
  muon_methods[recipe->method]->place(frame, MUON_F32, &pool, &pool);
  MUON_CHECK(pool.used <= lanes->memory_bytes, MUON_ERROR_MEMORY,
             "matrices of %ld x %ld need %ld bytes in the lanes, which have %ld", recipe->rows,
             recipe->cols, pool.used, lanes->memory_bytes);
  return MUON_OK;
}

muon_frame muon_frame_select(const muon_frame *frame, int64_t matrix) {
  muon_frame one = *frame;
  one.work.count = 1;
  one.applies = false;
  one.work.jobs += matrix;
  if (one.work.owed) one.work.owed += matrix;
  muon_skip_matrices(&one.x, matrix);
  muon_skip_matrices(&one.old_state, matrix);
  return one;
}

muon_status muon_frame_send_flags(const muon_frame *frame) {
  muon_device *device = frame->work.device;
  MUON_TRY(device->table->transfer(device, frame->pinned_flags, frame->work.flags,
                                   frame->work.count * (int64_t)sizeof(int32_t)));
  return device->table->event_record(device, frame->event);
}

muon_status muon_frame_take_flags(const muon_frame *frame, int32_t *flags) {
  muon_device *device = frame->work.device;
  if (frame->pinned_flags) {
    MUON_TRY(muon_frame_send_flags(frame));
    MUON_TRY(device->table->event_wait(device, frame->event, frame->timeout_ms));
  }
  *flags = frame->pinned_flags ? *frame->pinned_flags : *frame->work.flags;
  return device->table->zero(device, frame->work.flags, sizeof *flags);
}

/* A small matrix would spend as long on copies of its products as on their arithmetic. */
static muon_status multiply_in_place(const muon_frame *frame, muon_product *p) {
  p->fixed_point |=
      frame->fixed_point && (p->a.data == frame->x.data || p->b.data == frame->x.data);
  if (p->d.transposed) {
    const muon_stack a = p->a;
    const float a_bound = p->a_bound;
    p->d = muon_transposed(p->d);
    p->a = muon_transposed(p->b);
    p->b = muon_transposed(a);
    p->a_bound = p->b_bound;
    p->b_bound = a_bound;
    for (int i = 0; i < MUON_MAX_TERMS; i++)
      p->sum.terms[i].stack = muon_transposed(p->sum.terms[i].stack);
  }
  return muon_frame_algebra(frame)->product(&frame->work, p);
}

muon_status muon_multiply(const muon_frame *frame, muon_product product) {
  return multiply_in_place(frame, &product);
}

muon_status muon_multiply_both(const muon_frame *frame, const muon_product both[2]) {
  const muon_algebra *algebra = muon_frame_algebra(frame);
  if (algebra->both_products) return algebra->both_products(&frame->work, both);
  MUON_TRY(algebra->product(&frame->work, &both[0]));
  return algebra->product(&frame->work, &both[1]);
}

muon_status muon_plain(const muon_frame *frame, muon_stack d, muon_stack a, muon_stack b) {
  return muon_multiply(frame, (muon_product){d, 1, a, b});
}

muon_status muon_symmetric(const muon_frame *frame, muon_stack d, float alpha, muon_stack a,
                           muon_stack b, muon_sum sum) {
  return muon_multiply(frame, (muon_product){d, alpha, a, b, sum, MUON_FILL_SYMMETRIC});
}

muon_status muon_combine(const muon_frame *frame, muon_stack d, muon_sum sum) {
  return muon_frame_algebra(frame)->combine(&frame->work, &d, &sum, 0);
}

/* No element passes the spectral norm, which Newton-Schulz steps keep under 2. */
#define X_BOUND (2 * MUON_X_NORM)

/* Even a G in fp16 notices what an accumulator loses over more terms than this. */
#define LONGEST_PLAIN_SUM 16384

muon_product muon_gram_product(const muon_frame *frame, muon_stack g, muon_stack x,
                               muon_fill fill) {
  muon_product gram = {g, MUON_GRAM_SCALE, x, muon_transposed(x), .d_fill = fill};
  gram.a_bound = gram.b_bound = muon_frame_bound(frame, X_BOUND);
  gram.long_sum = g.type == MUON_F32 || x.cols > LONGEST_PLAIN_SUM;
  return gram;
}

muon_status muon_audited_gram(const muon_frame *frame, muon_stack g) {
  muon_product gram = muon_gram_product(frame, g, frame->x, MUON_FILL_SYMMETRIC);
  MUON_TRY(multiply_in_place(frame, &gram));
  if (frame->fixed_point) return MUON_OK;
  MUON_TRY(muon_frame_algebra(frame)->audit(&frame->work, &frame->x, &g, gram.alpha));
  if (!frame->redone) return MUON_OK;
  int32_t flags = 0;
  MUON_TRY(muon_frame_take_flags(frame, &flags));
  gram.exact_sum = true;
  return flags & MUON_FLAG_INEXACT ? muon_multiply(frame, gram) : MUON_OK;
}

muon_status muon_deliver(const muon_frame *frame, muon_stack q, float q_bound, muon_stack x,
                         float diagonal) {
  const muon_recipe *recipe = frame->recipe;
  /* The host can then go on while the weights move, which no flag comes after. */
  if (frame->applies) MUON_TRY(muon_frame_send_flags(frame));
  muon_stack shape = frame->x;
  shape.data = NULL;
  const float most =
      recipe->most_spectral_norm * sqrtf((float)muon_min(recipe->rows, recipe->cols));
  return multiply_in_place(
      frame,
      &(muon_product){shape, 1 / MUON_X_NORM, q, x, muon_times(diagonal / MUON_X_NORM, frame->x),
                      .a_bound = muon_frame_bound(frame, q_bound),
                      .b_bound = muon_frame_bound(frame, q_bound ? X_BOUND : 0),
                      .delivery = {frame->applies ? MUON_TO_WEIGHTS : MUON_TO_UPDATES, recipe->rows,
                                   recipe->cols, recipe->least_frobenius_norm, most,
                                   frame->applies || frame->redone ? NULL : frame->pinned_flags}});
}
