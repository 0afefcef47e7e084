/* What the methods ask of a device: operations on stacks of same-shape matrices.
 *
 * Like those of device.h, they are queued in order, never wait and, but for a large QR, never
 * allocate. Each acts on
 * every matrix of a muon_work alone. Non-finite values may flow through any of them. */
#ifndef MUON_ALGEBRA_H
#define MUON_ALGEBRA_H

#include "device/momentum.h"
#include "device/update.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One matrix. With g = gradient_scale gradient:
 *   momentum = beta momentum + (1 - beta) g
 *   x = nesterov ? (1 - beta) g + beta momentum : momentum
 *   update = method(x / |x|), with |x| floored at eps if g is all zeros
 * On the CPU the bits depend on the values and the recipe alone: not on strides, types, alignment,
 * the number of threads or the rest of the batch. */
typedef struct muon_job {
  muon_view gradient; /* finite. Only muon_batch_start() reads it. */
  float gradient_scale;
  float beta;
  float one_minus_beta; /* rounded from the fp64 difference */
  float eps;
  bool nesterov;
  int32_t unlisted_before; /* on the CPU: how many of muon_batch.unlisted come before this job */
  /* NULL, or device memory that says whether g is not all zeros, if `gradient` is x already. */
  const int32_t *moving;
  int64_t momentum_row_stride; /* both 0: dense */
  int64_t momentum_col_stride;
  void *momentum;           /* rows x cols; NULL: x = g */
  muon_dtype momentum_type; /* fp32, or bf16 as muon_advance_bf16() rounds it with this key */
  uint64_t momentum_key;
  float *state;     /* muon_recipe_state_floats() of them; NULL: start afresh and keep nothing */
  muon_view update; /* output; the optimizer passes dense fp16 */
  /* NULL data, or fp32. The batch then takes the step itself, weight = decay weight + rate update,
   * and `update` is only scratch. */
  muon_view weight;
  float decay;
  float rate;
  muon_update_rules rules;
  /* NULL, or device memory for the sums of squares of `gradient` and of the final update.
   * Asking for them changes no other result. */
  double *gradient_squares;
  double *update_squares;
} muon_job;

MUON_INLINE bool muon_job_keeps_norm(const muon_job *job) {
  return job->rules.hyperball && job->weight.data;
}

MUON_INLINE muon_momentum_rates muon_job_rates(const muon_job *job) {
  const muon_momentum_rates rates = {job->gradient_scale,
                                     job->beta,
                                     job->one_minus_beta,
                                     job->nesterov,
                                     job->momentum_type == MUON_BF16,
                                     job->momentum_key};
  return rates;
}

MUON_INLINE muon_view muon_job_momentum(const muon_job *job, int64_t cols) {
  const bool dense = job->momentum_row_stride == 0 && job->momentum_col_stride == 0;
  const muon_view view = {job->momentum, job->momentum_type,
                          dense ? cols : job->momentum_row_stride,
                          dense ? 1 : job->momentum_col_stride};
  return view;
}

/* prepare starts a matrix's flags afresh, and other operations only ever set bits. */
enum {
  MUON_FLAG_ZERO = 1,       /* prepare: x is all zeros */
  MUON_FLAG_BAD_INPUT = 2,  /* prepare: x is not finite, and was replaced by zeros */
  MUON_FLAG_INDEFINITE = 4, /* inverse_cholesky: a pivot was not positive and finite */
  MUON_FLAG_BAD_UPDATE = 8, /* product, correct: the update is not finite, or its norm too large */
  MUON_FLAG_NO_BASIS = 16,  /* reseed: every column had vanished */
  MUON_FLAG_FADED = 32,     /* prepare: eps floored the norm, so the update may be small */
  MUON_FLAG_SMALL_UPDATE = 64, /* product: the update's norm is too small */
  MUON_FLAG_STALLED = 128,     /* product: a hand-written kernel gave up waiting for a barrier */
  MUON_FLAG_INEXACT = 256      /* audit: G has lost too much to rounding */
};

/* Whether the flags, which prepare and then a whole method have left, call for a repair. */
MUON_INLINE bool muon_has_failed(int32_t flags) {
  const int32_t excuses = MUON_FLAG_ZERO | MUON_FLAG_FADED;
  return flags & ~(excuses | (flags & excuses ? MUON_FLAG_SMALL_UPDATE : 0));
}

typedef struct muon_work {
  muon_device *device;
  int64_t count;
  const muon_job *jobs; /* host memory, free for reuse when an operation returns */
  int32_t *flags;       /* device memory, one per matrix */
  void *spare;          /* the device's own scratch; its contents last for one operation */
  int64_t spare_bytes;  /* at least what spare_bytes() asked for */
  /* NULL, or device memory for one float per matrix. It lets prepare cast x before it knows |x|,
   * with an estimate. The factor that x still lacks, or "owes", is kept here, and later sums
   * multiply powers of it in. It lies in [MUON_LEAST_OWED, MUON_MOST_OWED]. */
  float *owed;
  bool library_only; /* no hand-written tensor-core kernel is used */
  bool as_if_large;  /* for tests: small products take the tiles, strips and blocks of large ones */
} muon_work;

/* Within these, fp16 has the range for x and for what takes up the factor. */
#define MUON_LEAST_OWED 0x1p-5F
#define MUON_MOST_OWED 8.0F

/* 1 / x for a normal x, to an ulp, in one instruction of a GPU. */
MUON_INLINE float muon_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

/* A small power, which may be negative, of what a matrix owes. */
MUON_INLINE float muon_owed_to(const float *owed, int64_t matrix, int32_t power) {
  if (!owed || power == 0) return 1;
  const float factor = power < 0 ? muon_reciprocal(owed[matrix]) : owed[matrix];
  return power == 1 || power == -1 ? factor : factor * factor;
}

/* Element (r, c) of matrix i is data[i stride + r ld + c], or data[i stride + c ld + r] if the
 * stack is transposed. `data`, `ld` and `stride` are multiples of 16 bytes, except for fp32 on the
 * CPU, while `rows` and `cols` are arbitrary. A stack may be a block of a larger one, so what lies
 * between its rows is never used or written. Only a product's `a` and `b` are ever transposed. */
typedef struct muon_stack {
  void *data;
  muon_dtype type; /* MUON_F32 or muon_half_type() */
  bool transposed;
  int64_t rows;
  int64_t cols;
  int64_t ld;
  int64_t stride;
} muon_stack;

MUON_INLINE int64_t muon_stack_index(const muon_stack *s, int64_t matrix, int64_t row,
                                     int64_t col) {
  return matrix * s->stride + (s->transposed ? col * s->ld + row : row * s->ld + col);
}

/* A block of a stack. Offsets may be negative where its owner has left room. */
MUON_INLINE muon_stack muon_block(muon_stack stack, int64_t row, int64_t col, int64_t rows,
                                  int64_t cols) {
  stack.data =
      (char *)stack.data + muon_stack_index(&stack, 0, row, col) * muon_dtype_bytes(stack.type);
  stack.rows = rows;
  stack.cols = cols;
  return stack;
}

#define MUON_MAX_TERMS 3

typedef struct muon_term {
  float scale; /* 0: the term is absent */
  muon_stack stack;
  int32_t owed_power; /* from -2 to 2: the scale is multiplied by this power of muon_work.owed */
} muon_term;

/* The terms, plus identity I, added in fp32. A term may be the output itself. */
typedef struct muon_sum {
  muon_term terms[MUON_MAX_TERMS];
  float identity;
  int32_t owed_power; /* likewise, for the whole result */
} muon_sum;

typedef enum muon_fill {
  MUON_FILL_FULL,
  /* An operand is square, with stored zeros above its diagonal (after any transposition), which a
   * device may skip. Of an output, only the lower triangle is wanted, and the rest of it and of
   * the terms may hold anything, before and after. */
  MUON_FILL_LOWER,
  MUON_FILL_UPPER,    /* operands only */
  MUON_FILL_SYMMETRIC /* outputs only: as MUON_FILL_LOWER, and then mirrored exactly */
} muon_fill;

static inline void muon_skip_matrices(muon_stack *stack, int64_t count) {
  if (stack->data)
    stack->data = (char *)stack->data + count * stack->stride * muon_dtype_bytes(stack->type);
}

/* A second output of a product, d = alpha a b + sum, with the first one's fill. No term is either
 * output. */
typedef struct muon_twin {
  muon_stack d; /* NULL data: there is none */
  float alpha;
  muon_sum sum;
} muon_twin;

typedef enum muon_target {
  MUON_TO_STACK,   /* the product's `d` */
  MUON_TO_UPDATES, /* the jobs' `update` views, rounded to nearest */
  MUON_TO_WEIGHTS  /* the jobs' weights, whose rows start at multiples of 16 bytes, take a plain
                      step, and their `update_squares` are set; the product has no sum */
} muon_target;

/* Where the last product of a method goes. Of its `d`, only the shape is used then. */
typedef struct muon_delivery {
  muon_target target;
  int64_t rows; /* the jobs' shape; updates may be smaller than a padded product */
  int64_t cols;
  /* An update whose Frobenius norm lies outside these is flagged, as is one that fp16 cannot hold.
   */
  float least_norm;
  float most_norm;
  /* NULL, or pinned memory to which a product to the updates then copies each matrix's flags. Such
   * a product also does apply_updates for each matrix that has not failed. */
  int32_t *report;
} muon_delivery;

/* `squares` is the sum over an update's elements. */
MUON_INLINE int32_t muon_judge_update(double squares, const muon_delivery *delivery) {
  if (!(squares <= (double)delivery->most_norm * delivery->most_norm)) return MUON_FLAG_BAD_UPDATE;
  return squares < (double)delivery->least_norm * delivery->least_norm ? MUON_FLAG_SMALL_UPDATE : 0;
}

/* d = alpha a b + sum. `a` and `b` share a type, which is the request for precision, and neither
 * overlaps `d`. Halves accumulate in fp32. For fp32 operands, products need 21 bits, so three
 * products of high and low halves will do, but TF32 will not. */
typedef struct muon_product {
  muon_stack d;
  float alpha;
  muon_stack a;
  muon_stack b;
  muon_sum sum;
  muon_fill d_fill;
  muon_fill a_fill;
  muon_fill b_fill;
  /* No element of fp32 operands exceeds this in magnitude unless the matrix has failed anyway, so
   * a device can scale them into halves unseen. 0: unknown; multiply them in true fp32. */
  float a_bound;
  float b_bound;
  /* A truncating accumulator must be added into a rounded fp32 sum every 1024 terms or sooner. */
  bool long_sum;
  /* The terms are added in fp64, which may be slow. `d` is fp32, and there is no sum or twin. */
  bool exact_sum;
  /* fp32 operands may be rounded, without bias, by about 1e-4 of the norm of each row of `a` and
   * column of `b`. x x^T is then still a Gram matrix to fp32's precision, and needs no audit. Only
   * for a device with fixed_point_bytes(). No element may pass 1e18, and only x x^T may have
   * more terms than the `side` given there. */
  bool fixed_point;
  /* alpha a b may be rounded to d's type before the sum is added, since the two do not cancel. */
  bool rounds_twice;
  muon_twin twin;
  muon_delivery delivery;
} muon_product;

/* The lower triangular t with t (a + shift / owed^2 I) t^T = I, in true fp32. */
typedef struct muon_leaf {
  muon_stack a;
  muon_fill fill; /* of `a`. With MUON_FILL_LOWER, its other triangle may be overwritten. */
  float shift;
  muon_stack t; /* it may have more columns than rows, which are zeroed like its upper triangle */
  muon_stack copy; /* NULL data, or halves for copy_scale / owed t; it may be wider too */
  float copy_scale;
} muon_leaf;

/* q = constant I + slope g + the sum of weights[i] (g + shifts[i] I)^-1, in fp32. Both triangles of
 * g and q are stored. The largest term comes first in the arrays. */
#define MUON_MAX_INVERSES 8

typedef struct muon_inverses {
  muon_stack g;
  muon_stack q;
  int32_t count;
  const float *weights;
  const float *shifts;
  float slope;
  float constant;
} muon_inverses;

/* A sample of MUON_SAMPLES rows of X, each drawn with a probability in proportion to its squared
 * norm (see sample.h). With G = X X^T, S is the n x MUON_SAMPLES matrix that picks those rows and
 * divides each by the power of two nearest to its norm. */
#define MUON_SAMPLES INT64_C(32)

typedef struct muon_sampling {
  muon_stack x;
  muon_stack g; /* fp32; only its lower triangle is read */
  muon_sum f;   /* its terms are `g`, or symmetric halves */
  float scale;
  /* The outputs. */
  muon_stack rows;    /* S^T X, in X's type and orientation */
  muon_stack columns; /* halves: scale G S as a high and a low part, side by side */
  muon_stack images;  /* halves: scale S^T F */
  muon_stack core;    /* S^T G S, in fp32 */
} muon_sampling;

/* The end of the correction that a sample gives (see method/halley.c). It writes
 * scale (exact - Y - Y') t^T t to the first MUON_SAMPLES columns of `factor`. */
typedef struct muon_correction {
  muon_stack exact;   /* halves */
  muon_stack rounded; /* [Y | Y'], in fp32 */
  muon_stack t;
  float scale;
  muon_stack factor; /* halves */
  /* Unless this is 0, it flags a bad update where Y t^T and the result together have a Frobenius
   * norm that is not at most this, and a small one where it is under `least_norm`. It then zeroes
   * all of `factor` for each matrix that muon_has_failed(). */
  float most_norm;
  float least_norm;
} muon_correction;

typedef struct muon_gain {
  muon_spectral spectral;
  float argument;
} muon_gain;

#define MUON_FORESEEN 3

typedef muon_status (*muon_task)(muon_device *worker, int32_t slot, int64_t index, void *context);

typedef struct muon_lanes muon_lanes;

struct muon_algebra {
  int64_t leaf; /* the largest side that inverse_cholesky takes; a multiple of 16 */

  /* The spare memory that operations need on `count` stacks of at most side x length elements,
   * either way round, where side <= length. `single` says whether products of that size have fp32
   * operands; those of half the side always may. It does not shrink as an argument grows. */
  int64_t (*spare_bytes)(const muon_device *device, int64_t count, int64_t side, int64_t length,
                         bool single);

  /* Forms each job's x, of the stack's shape, and stores x norm / |x| (see muon_job and
   * element.h), divided by what it owes. Unless `advance`, the momentum has been updated already
   * and is only read. */
  muon_status (*prepare)(const muon_work *work, const muon_stack *x, float norm, bool advance);

  muon_status (*product)(const muon_work *work, const muon_product *product);

  /* Takes the jobs' finished updates, of this shape, through update.h. It ignores the flags. */
  muon_status (*apply_updates)(const muon_work *work, int64_t rows, int64_t cols);

  /* NULL, or two products to stacks, of which neither reads what the other writes, in any order. */
  muon_status (*both_products)(const muon_work *work, const muon_product both[2]);

  /* d = sum + noise S, where S[r][c] = muon_sign(r, c). */
  muon_status (*combine)(const muon_work *work, const muon_stack *d, const muon_sum *sum,
                         float noise);

  /* Flags the matrices whose fp32 `g`, of which only the lower triangle is read, is not close
   * enough to alpha x x^T; see audit.h. `g` comes from a product with `long_sum`. */
  muon_status (*audit)(const muon_work *work, const muon_stack *x, const muon_stack *g,
                       float alpha);

  /* These two are NULL on the CPU, whose methods can look at their matrices instead. */
  muon_status (*sample)(const muon_work *work, const muon_sampling *sampling);
  muon_status (*correct)(const muon_work *work, const muon_correction *correction);

  /* The rest take fp32 stacks. */

  muon_status (*inverse_cholesky)(const muon_work *work, const muon_leaf *leaf);

  /* NULL, or a faster way than inverse_cholesky and products, for sides up to summed_side(). */
  muon_status (*sum_inverses)(const muon_work *work, const muon_inverses *inverses);
  int64_t (*summed_side)(const muon_device *device);

  /* Adds `ratio` times the largest diagonal element to the diagonal. */
  muon_status (*shift)(const muon_work *work, const muon_stack *a, float ratio);

  /* Replaces a square matrix by the Q of its Householder QR. It is a rare path, and may be slow. */
  muon_status (*householder)(const muon_work *work, const muon_stack *a);

  /* Replaces each column for which muon_vanished() holds by that column of I. */
  muon_status (*reseed)(const muon_work *work, const muon_stack *v);

  /* With s[j] = muon_singular_value(v[:, j] . gv[:, j]), writes s to the 1 x n `values` and
   * overwrites gv[:, j] with v[:, j] muon_spectral_gain(s[j]). */
  muon_status (*weigh)(const muon_work *work, const muon_stack *v, const muon_stack *gv,
                       const muon_stack *values, muon_gain gain);

  /* Whether halves multiply faster than fp32 and fixed point on this processor. NULL: they do. */
  bool (*fast_half)(void);

  /* NULL except on the CPU. The spare memory that muon_product.fixed_point needs on stacks of at
   * most side x length elements, or 0 if this processor has no such products. */
  int64_t (*fixed_point_bytes)(const muon_device *device, int64_t side, int64_t length);

  /* NULL except on the CPU. A hint that a task will read these matrices next, in this order. Its
   * products may then fetch them from memory while they compute. It replaces the last hint. */
  void (*foresee)(muon_device *worker, const muon_view views[MUON_FORESEEN], int64_t rows,
                  int64_t cols);

  /* NULL except on the CPU. Runs the tasks, each of about `flops`, and returns when all are done.
   * Tasks that run together have different slots, below the lesser of `count` and the threads. A
   * worker's operations finish before they return, and its memory is the host's. */
  muon_status (*spread)(muon_device *device, int64_t count, double flops, muon_task task,
                        void *context);

  const muon_lanes *lanes; /* NULL except on the CPU */
};

#define MUON_LANE_COUNT INT64_C(16)
#define MUON_MOST_IN_LANES INT64_C(256)

/* A task's operations on tiny matrices, with one in each lane of the CPU's vectors.
 *
 * They arrange the matrices within a stack as they like. So stacks, flags and a work's single job
 * have room for whole groups of MUON_LANE_COUNT, and its spare memory for one group. That job's
 * gradient and update are dense matrices that follow each other, in fp32 or, for the update, fp16.
 * Any flag only means that the matrix has to be run alone. */
struct muon_lanes {
  /* Only what gram_rational's fractions need: products without sums, an audit and sum_inverses. */
  muon_algebra algebra;
  /* How many matrices of a shape a work may have, up to MUON_MOST_IN_LANES; 0 if it does not suit.
   */
  int64_t (*width)(const muon_device *device, int64_t rows, int64_t cols);
  /* Room for such a work. It lasts until the task calls a product or a factorization of the
   * device's own algebra. */
  void *(*memory)(muon_device *worker);
  int64_t memory_bytes;
  /* In place of prepare: scales the job's gradients to that norm. It flags those whose own norm is
   * extreme, or not well above their `eps`. */
  void (*load)(const muon_work *work, const muon_stack *x, float norm, const float *eps);
};

/* The 16-bit type of a kind of device's stacks. */
MUON_INLINE muon_dtype muon_half_type(muon_device_kind kind) {
  return kind == MUON_DEVICE_CPU ? MUON_BF16 : MUON_F16;
}

#ifdef __cplusplus
}
#endif

#endif
