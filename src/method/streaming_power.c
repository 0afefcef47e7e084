/* streaming_power: streaming power iteration (Su Jianlin, 2026). A basis V of the singular vectors
 * on X's short side, which are the eigenvectors of G = X X^T, lives on from step to step, and each
 * step improves it once, by two rounds of shifted Cholesky QR:
 *
 *   A = G V      B = A chol(V^T A)^-1      V = B chol(B^T B)^-1      update = V (f(S) / S) V^T X
 *
 * S^2 is the diagonal of V^T G V, so X enters only two products. V is not exactly orthogonal, and
 * nothing here assumes that it is. */
#include "device/element.h"
#include "method/frame.h"

/* From a new basis, one iteration leaves spectral norms past 2. */
#define MOST_ITERATIONS 8
/* Of the update's squared singular values. Past it, a step iterates again: that happens in the
 * first steps of training, and when an idle expert comes back. */
#define MOST_VARIANCE 0.22F

/* Of the largest diagonal element, which a dead unit cannot make zero. With 1e-7 for the first,
 * inputs of low rank failed at every step; with more, the basis loses its weak directions. */
#define FIRST_SHIFT 5e-7F
#define SECOND_SHIFT 1e-7F
/* So that an X that has faded away gives a basis of zeros, to be seeded anew, and not a failure. */
#define LEAST_PIVOT 1e-30F

/* Columns of V are about as long as 1. A basis that breaks the bound
 * overflows, which flags it. */
#define BASIS_BOUND 4.0F

/* About half the spectral norm of the noise in a new basis, which thus stays well conditioned. */
#define SEED_NOISE 0.4F

#define REGIONS 32

/* Copies between a stack and the floats from `offset` on in each job's state. A job without state
 * reads zeros. */
static muon_status copy_state(const muon_frame *frame, muon_stack stack, int64_t offset,
                              bool store) {
  muon_device *device = frame->work.device;
  muon_region regions[REGIONS];
  int64_t used = 0;
  for (int64_t i = 0; i < frame->work.count; i++) {
    float *state = frame->work.jobs[i].state;
    const muon_view lasting = {state ? state + offset : NULL, MUON_F32, stack.cols, 1};
    const muon_view own = {(float *)stack.data + i * stack.stride, MUON_F32, stack.ld, 1};
    if (state || !store)
      regions[used++] =
          (muon_region){stack.rows, stack.cols, store ? own : lasting, store ? lasting : own, 1};
    if (used == REGIONS || (used && i + 1 == frame->work.count)) {
      MUON_TRY(device->table->blend(device, regions, used));
      used = 0;
    }
  }
  return MUON_OK;
}

/* A = G V */
static muon_status apply_gram(const muon_frame *frame) {
  const float bound = muon_frame_bound(frame, BASIS_BOUND);
  const muon_streaming_buffers *b = &frame->streaming;
  return muon_multiply(
      frame, (muon_product){b->image, 1, b->gram, b->basis, .a_bound = bound, .b_bound = bound});
}

/* to = from chol(left^T from + shift)^-1 */
static muon_status divide(const muon_frame *frame, muon_stack to, muon_stack left, muon_stack from,
                          float shift) {
  const muon_streaming_buffers *b = &frame->streaming;
  MUON_TRY(muon_symmetric(frame, b->inner, 1, muon_transposed(left), from,
                          (muon_sum){.identity = LEAST_PIVOT}));
  MUON_TRY(muon_frame_algebra(frame)->shift(&frame->work, &b->inner, shift));
  MUON_TRY(muon_inverse_cholesky(
      frame, (muon_inversion){b->inner, MUON_FILL_SYMMETRIC, 0, b->inner, b->inverse_factor}));
  return muon_multiply(frame, (muon_product){to, 1, from, muon_transposed(b->inverse_factor),
                                             .b_fill = MUON_FILL_UPPER});
}

/* Leaves the next basis in place of the old one. */
static muon_status iterate(const muon_frame *frame) {
  const muon_streaming_buffers *b = &frame->streaming;
  MUON_TRY(muon_frame_algebra(frame)->reseed(&frame->work, &b->basis));
  MUON_TRY(apply_gram(frame));
  MUON_TRY(divide(frame, b->basis, b->basis, b->image, FIRST_SHIFT));
  MUON_TRY(divide(frame, b->image, b->basis, b->basis, SECOND_SHIFT));
  return muon_combine(frame, b->basis, muon_times(1, b->image));
}

/* The elements of a dense stack, as one row. */
static muon_stack flattened(muon_stack stack) {
  stack.cols = stack.ld = stack.rows * stack.cols;
  stack.rows = 1;
  return stack;
}

/* Flags a basis that lags too far. M = Q G Q should have eigenvalues of 1, and the trace of M^2
 * over that of M is 1 plus their variance. Random probes estimate both, and the factorization of a
 * 1 x 1 matrix compares them without the host. */
static muon_status check_lag(const muon_frame *frame, muon_stack q) {
  const muon_stack *y = frame->streaming.probes;
  const muon_stack margin = muon_block(frame->streaming.image, 0, 0, 1, 1);
  const muon_stack unused = muon_block(y[0], 0, 0, 1, 1);
  MUON_TRY(muon_frame_algebra(frame)->combine(&frame->work, &y[0], &(muon_sum){0}, 1));
  MUON_TRY(muon_plain(frame, y[1], q, y[0]));
  MUON_TRY(muon_plain(frame, y[2], frame->streaming.gram, y[1]));
  MUON_TRY(muon_plain(frame, y[0], q, y[2]));
  MUON_TRY(muon_symmetric(frame, margin, 1 + MOST_VARIANCE, flattened(y[1]),
                          muon_transposed(flattened(y[2])), (muon_sum){.identity = 1}));
  MUON_TRY(muon_symmetric(frame, margin, -1, flattened(y[0]), muon_transposed(flattened(y[0])),
                          muon_times(1, margin)));
  return muon_frame_algebra(frame)->inverse_cholesky(
      &frame->work, &(muon_leaf){margin, MUON_FILL_SYMMETRIC, 0, unused});
}

static float gain_bound(const muon_recipe *recipe) {
  return BASIS_BOUND * fmaxf(1, muon_spectral_gain(0, recipe->spectral, recipe->spectral_argument));
}

/* Leaves Q = V (f(S) / S) V^T in `inner`. */
static muon_status form_q(const muon_frame *frame) {
  const muon_streaming_buffers *b = &frame->streaming;
  const muon_gain gain = {frame->recipe->spectral, frame->recipe->spectral_argument};
  MUON_TRY(apply_gram(frame));
  MUON_TRY(muon_frame_algebra(frame)->weigh(&frame->work, &b->basis, &b->image, &b->values, gain));
  MUON_TRY(muon_multiply(
      frame, (muon_product){b->inner, 1, b->image, muon_transposed(b->basis),
                            .a_bound = muon_frame_bound(frame, gain_bound(frame->recipe)),
                            .b_bound = muon_frame_bound(frame, BASIS_BOUND),
                            .d_fill = MUON_FILL_SYMMETRIC}));
  return gain.spectral == MUON_SPECTRAL_SIGN ? check_lag(frame, b->inner) : MUON_OK;
}

static muon_status conclude(const muon_frame *frame) {
  const muon_streaming_buffers *b = &frame->streaming;
  MUON_TRY(muon_deliver(frame, b->inner, gain_bound(frame->recipe), frame->x, 0));
  MUON_TRY(copy_state(frame, b->basis, 0, true));
  return copy_state(frame, b->values, frame->n * frame->n, true);
}

/* V = I would do for most inputs. But where it nearly holds two singular vectors in the wrong
 * order, they change places late, and the last iteration may find them halfway. */
static muon_status seed_basis(const muon_frame *frame) {
  return muon_frame_algebra(frame)->combine(&frame->work, &frame->streaming.basis,
                                            &(muon_sum){.identity = 1},
                                            SEED_NOISE / sqrtf((float)frame->n));
}

/* That can still happen, and among few directions one such pair takes the error out of the band. It
 * gets rarer with each iteration, and those of a small matrix cost little. */
static int fresh_iterations(const muon_frame *frame) {
  return frame->n <= MUON_SMALL_SIDE ? 2 * MOST_ITERATIONS : MOST_ITERATIONS;
}

/* Where Cholesky QR fails, a Householder QR takes the iteration. */
static muon_status iterate_safely(const muon_frame *frame) {
  const muon_streaming_buffers *b = &frame->streaming;
  int32_t flags = 0;
  MUON_TRY(muon_combine(frame, frame->old_state, muon_times(1, b->basis)));
  MUON_TRY(iterate(frame));
  MUON_TRY(muon_frame_take_flags(frame, &flags));
  if (!(flags & MUON_FLAG_INDEFINITE)) return MUON_OK;
  *frame->redone = true;
  MUON_TRY(muon_combine(frame, b->basis, muon_times(1, frame->old_state)));
  MUON_TRY(muon_frame_algebra(frame)->reseed(&frame->work, &b->basis));
  MUON_TRY(apply_gram(frame));
  MUON_TRY(muon_frame_algebra(frame)->householder(&frame->work, &b->image));
  return muon_combine(frame, b->basis, muon_times(1, b->image));
}

/* The whole step for one matrix, from the old basis, with as many iterations as it needs. A basis
 * that is missing or lags is routine, and does not count as redone. */
static muon_status repair(const muon_frame *frame, int32_t flags) {
  const muon_streaming_buffers *b = &frame->streaming;
  const int32_t routine = MUON_FLAG_NO_BASIS | MUON_FLAG_INDEFINITE;
  *frame->redone = muon_has_failed(flags) && !(flags & routine);
  MUON_TRY(muon_audited_gram(frame, b->gram));
  MUON_TRY(muon_combine(frame, b->basis, muon_times(1, frame->old_state)));
  MUON_TRY(muon_frame_algebra(frame)->reseed(&frame->work, &b->basis));
  MUON_TRY(muon_frame_take_flags(frame, &flags));
  const bool fresh = flags & MUON_FLAG_NO_BASIS;
  if (fresh) MUON_TRY(seed_basis(frame));
  const int most = fresh ? fresh_iterations(frame) : MOST_ITERATIONS;
  for (int done = 1; done <= most; done++) {
    MUON_TRY(iterate_safely(frame));
    if (fresh && done < most) continue;
    MUON_TRY(form_q(frame));
    MUON_TRY(muon_frame_take_flags(frame, &flags));
    if (!flags) break;
  }
  return conclude(frame);
}

/* A GPU queues the usual step, and leaves the rest to `repair`. The CPU need not guess. */
static muon_status run(const muon_frame *frame) {
  const muon_streaming_buffers *b = &frame->streaming;
  const bool fresh = !frame->work.jobs[0].state;
  MUON_TRY(copy_state(frame, frame->old_state, 0, false));
  if (frame->redone) return repair(frame, 0);
  MUON_TRY(muon_audited_gram(frame, b->gram));
  MUON_TRY(fresh ? seed_basis(frame)
                 : muon_combine(frame, b->basis, muon_times(1, frame->old_state)));
  for (int i = 0; i < (fresh ? fresh_iterations(frame) : 1); i++) MUON_TRY(iterate(frame));
  MUON_TRY(form_q(frame));
  return conclude(frame);
}

/* An input of zeros has singular values of zero, and leaves the basis as it was. */
static muon_status restore(const muon_frame *frame) {
  if (frame->pinned_flags) MUON_TRY(copy_state(frame, frame->old_state, 0, true));
  MUON_TRY(muon_combine(frame, frame->streaming.values, (muon_sum){0}));
  return copy_state(frame, frame->streaming.values, frame->n * frame->n, true);
}

static muon_status resolve(const muon_method_options *options, muon_recipe *recipe) {
  const float gain = muon_spectral_gain(0, options->spectral, options->spectral_argument);
  recipe->type = MUON_F32;
  recipe->most_spectral_norm = MUON_STREAMING_BAND_NORM * fmaxf(1, MUON_LEAST_VALUE * gain);
  return MUON_OK;
}

static muon_flops cost(const muon_recipe *recipe, double pass, double cube) {
  (void)recipe;
  return (muon_flops){pass + 31 * cube / 3, 0};
}

static void place(muon_frame *frame, muon_dtype type, muon_pool *kept, muon_pool *scratch) {
  muon_streaming_buffers *b = &frame->streaming;
  muon_stack *const squares[] = {&b->gram, &b->basis, &b->image, &b->inner, &b->inverse_factor};
  frame->x = muon_take_like_x(frame, kept, type, 0);
  frame->old_state = muon_take(kept, type, frame->n, frame->n);
  for (int i = 0; i < 5; i++) *squares[i] = muon_take(scratch, type, frame->n, frame->n);
  for (int i = 0; i < 3; i++) b->probes[i] = muon_take(scratch, type, frame->n, MUON_PROBES);
  b->values = muon_take(scratch, type, 1, frame->n);
}

const muon_method_entry muon_streaming_power = {
    "streaming_power",
    resolve,
    cost,
    place,
    run,
    repair,
    restore,
    .field_dims = {[MUON_FIELD_BASIS] = 2, [MUON_FIELD_SINGULAR_VALUES] = 1},
    .takes_spectral = true};
