/* What the methods share. A frame is one batch's working set: its matrices X, scaled to a fixed
 * norm, and the buffers that its method needs, each a stack with one matrix for each X. The calls
 * below queue products on them, and read like formulas.
 *
 * X is n x m with n <= m. A tall matrix is seen through a transposed stack, never copied. An X in
 * fp16 is padded with zeros to multiples of 8, which cuBLAS needs for full speed and which change
 * no polar factor. It is cast before its norm is known, using an estimate. The ratio of the two is
 * the factor that X "owes". It is kept per matrix (muon_work.owed) and multiplied in later: squared
 * into G = X X^T, and once into the Q of update = Q X. */
#ifndef MUON_FRAME_H
#define MUON_FRAME_H

#include "method/method.h"

/* X is stored with this Frobenius norm, clear of fp16's subnormals. */
#define MUON_X_NORM 256.0F
#define MUON_GRAM_SCALE (1 / (MUON_X_NORM * MUON_X_NORM))

/* The accuracy band's limits on the spectral norm. With its limit on the error, no update is
 * smaller than the third either. */
#define MUON_BAND_NORM 1.25F
#define MUON_STREAMING_BAND_NORM 2.0F
#define MUON_LEAST_BAND_NORM 0.5F

/* Newton-Schulz's steps by default, and those after which Polar Express is the classical iteration.
 */
#define MUON_DEFAULT_STEPS 5
#define MUON_EXPRESS_STEPS 7

/* The rank of gram_rational's correction, and the number of random probes in a check. */
#define MUON_RANK MUON_SAMPLES
#define MUON_PROBES INT64_C(16)

/* Rounding errors average out over n directions, so up to this n everything is true fp32. */
#define MUON_SMALL_SIDE 64

/* Buffers are n x n unless a comment says otherwise. */

typedef struct muon_ns_buffers {
  muon_stack r, z, q; /* as in gram_ns.c's formulas, in X's type */
  muon_stack other;   /* R Z, or the next Q */
  muon_stack next_q;  /* NULL data, or room to form both of those at once */
} muon_ns_buffers;

/* In fp32, unless a comment says otherwise. One that is done with may hold 16-bit matrices next. */
typedef struct muon_rational_buffers {
  muon_stack gram;
  muon_stack inverse_factor; /* T */
  muon_stack schur;          /* the factorization's scratch */
  muon_stack q;              /* in fp16 for the Halley forms */
  /* For the correction of a Q in 16 bits: n rows, and one or two times MUON_RANK columns. */
  muon_stack basis;  /* the directions that it corrects, in 16 bits */
  muon_stack images; /* what Q or its error makes of them */
  muon_stack probes; /* bf16.c's scratch */
} muon_rational_buffers;

typedef struct muon_streaming_buffers {
  muon_stack gram, basis, inverse_factor;
  muon_stack image;     /* A = G V, and other forms of the basis on its way */
  muon_stack inner;     /* the inner products that Cholesky QR factors, and in the end Q */
  muon_stack values;    /* 1 x n */
  muon_stack probes[3]; /* n x MUON_PROBES, dense */
} muon_streaming_buffers;

typedef struct muon_frame {
  muon_work work;
  const muon_recipe *recipe;
  const muon_algebra *algebra; /* the device's, or that of its lanes */
  int64_t n;
  /* These outlast other batches, so that a repair can start from them. */
  muon_stack x;
  muon_stack old_state; /* streaming_power's basis before this step */
  /* Like x, for Newton-Schulz's restarts. Where only a repair needs them, they hold one matrix. */
  muon_stack iterates[2];
  union {
    muon_ns_buffers ns;
    muon_rational_buffers rational;
    muon_streaming_buffers streaming;
  };
  /* The device can multiply an fp32 X in fixed point (muon_product.fixed_point), and whether the
   * products with X do. That puts noise of up to about 1e-5 |X| on each of its directions. */
  bool has_fixed_point;
  bool fixed_point;
  bool applies; /* the last product moves the jobs' weights */
  /* NULL while a GPU's batch is queued. Otherwise the frame has one matrix, the method may wait for
   * its flags, and it says here whether it took its fallback. */
  bool *redone;
  /* How the host reads the flags; NULL if it can read them in place. */
  int32_t *pinned_flags;
  muon_event *event;
  int64_t timeout_ms;
} muon_frame;

/* Memory that stacks of `count` matrices are cut from. A NULL base only measures. */
typedef struct muon_pool {
  char *base;
  int64_t count;
  muon_device_kind device;
  int64_t used;
} muon_pool;

/* ---- The table of methods, in recipe.c ---- */

#define MUON_METHOD_FIELDS (MUON_FIELD_SINGULAR_VALUES + 1)

typedef struct muon_method_entry {
  const char *name;
  /* Completes a recipe that has its shape and device, from options that have been checked. */
  muon_status (*resolve)(const muon_method_options *options, muon_recipe *recipe);
  /* `pass` is the FLOPs of X X^T and Q X together, and `cube` is n^3. */
  muon_flops (*cost)(const muon_recipe *recipe, double pass, double cube);
  /* Cuts X, of that type, and the method's buffers from the pools. */
  void (*place)(muon_frame *frame, muon_dtype type, muon_pool *kept, muon_pool *scratch);
  /* Queues the batch, whose X is prepared. What goes wrong shows in the flags. */
  muon_status (*run)(const muon_frame *frame);
  /* Redoes one matrix, for which `run` left these flags. */
  muon_status (*repair)(const muon_frame *frame, int32_t flags);
  /* NULL, or what undoes `run`'s changes to the state of a matrix that had no input. */
  muon_status (*restore)(const muon_frame *frame);
  int32_t field_dims[MUON_METHOD_FIELDS]; /* see muon_method_field_dims() */
  bool takes_steps, takes_tolerance, takes_spectral;
  bool falls_back; /* `repair` is another method, and so is worth a try on the CPU too */
} muon_method_entry;

extern const muon_method_entry muon_gram_ns, muon_newton_schulz, muon_gram_rational,
    muon_streaming_power;

extern const muon_method_entry *const muon_methods[]; /* by muon_method */

/* ---- frame.c ---- */

muon_stack muon_take(muon_pool *from, muon_dtype type, int64_t rows, int64_t cols);
/* Of X's shape and orientation, with room for `extra` rows before the first. */
muon_stack muon_take_like_x(const muon_frame *frame, muon_pool *from, muon_dtype type,
                            int64_t extra);

/* Lays `count` matrices out in `kept` and `scratch`, and returns the bytes that they take. NULL
 * memory only measures. `type` is that of X. */
muon_footprint muon_frame_place(muon_device *device, const muon_recipe *recipe, muon_dtype type,
                                int64_t count, void *kept, void *scratch, muon_frame *frame);

/* The same for the device's lanes, in their own memory. `dense` becomes the frame's job. */
muon_status muon_frame_place_in_lanes(muon_device *worker, const muon_recipe *recipe, int64_t count,
                                      muon_job *dense, muon_frame *frame);

/* Narrows the frame to one matrix. */
muon_frame muon_frame_select(const muon_frame *frame, int64_t matrix);

/* Queues a copy of the flags for the host, and records the event after it. */
muon_status muon_frame_send_flags(const muon_frame *frame);
/* Waits for the flags of a frame of one matrix, and clears them. */
muon_status muon_frame_take_flags(const muon_frame *frame, int32_t *flags);

static inline const muon_algebra *muon_frame_algebra(const muon_frame *frame) {
  return frame->algebra;
}

/* Whether a GPU may hold this recipe's X in fp16. */
static inline bool muon_suits_fp16(const muon_recipe *recipe) {
  return recipe->device != MUON_DEVICE_CPU &&
         muon_min(recipe->rows, recipe->cols) > MUON_SMALL_SIDE;
}

/* A bound lets a GPU split an fp32 operand into halves. Small matrices need the last bits more. */
static inline float muon_frame_bound(const muon_frame *frame, float bound) {
  return frame->n > MUON_SMALL_SIDE ? bound : 0;
}

static inline muon_stack muon_transposed(muon_stack stack) {
  const int64_t rows = stack.rows;
  stack.rows = stack.cols;
  stack.cols = rows;
  stack.transposed = !stack.transposed;
  return stack;
}

static inline muon_stack muon_columns(muon_stack stack, int64_t first, int64_t count) {
  return muon_block(stack, 0, first, stack.rows, count);
}

/* The same memory, holding a type that is no wider. */
static inline muon_stack muon_retyped(muon_stack stack, muon_dtype type) {
  const int64_t ratio = muon_dtype_bytes(stack.type) / muon_dtype_bytes(type);
  stack.type = type;
  stack.ld *= ratio;
  stack.stride *= ratio;
  return stack;
}

/* Also takes a transposed output, with terms that are transposed too. */
muon_status muon_multiply(const muon_frame *frame, muon_product product);
/* Two products of which neither reads what the other writes. No output is transposed. */
muon_status muon_multiply_both(const muon_frame *frame, const muon_product both[2]);
/* d = a b */
muon_status muon_plain(const muon_frame *frame, muon_stack d, muon_stack a, muon_stack b);
/* d = alpha a b + sum, where that is symmetric */
muon_status muon_symmetric(const muon_frame *frame, muon_stack d, float alpha, muon_stack a,
                           muon_stack b, muon_sum sum);
/* d = sum; the second is a sum of one term. */
muon_status muon_combine(const muon_frame *frame, muon_stack d, muon_sum sum);
static inline muon_sum muon_times(float scale, muon_stack a) { return (muon_sum){{{scale, a}}}; }

/* The product g = x x^T, for x of norm 1. If X owes, the true G is owed^2 times that. */
muon_product muon_gram_product(const muon_frame *frame, muon_stack g, muon_stack x, muon_fill fill);
/* G for an X that owes nothing, right on its weakest directions too (device/audit.h). A G that is
 * not is formed again in fp64 if the method may wait, and is otherwise flagged. */
muon_status muon_audited_gram(const muon_frame *frame, muon_stack g);
/* The jobs' updates = (q x + diagonal X) / MUON_X_NORM. */
muon_status muon_deliver(const muon_frame *frame, muon_stack q, float q_bound, muon_stack x,
                         float diagonal);

/* ---- inverse.c ---- */

/* The lower triangular t with t (s + shift / owed^2 I) t^T = I. */
typedef struct muon_inversion {
  muon_stack s;   /* symmetric, with eigenvalues of at most about 1 / owed^2 */
  muon_fill fill; /* of s: MUON_FILL_SYMMETRIC or MUON_FILL_LOWER */
  float shift;
  muon_stack scratch; /* it may be `s` itself */
  muon_stack t;
  bool zeroed; /* an earlier inversion has left the zeros above t's diagonal */
  /* If this has data, the result is wanted only here: copy_scale / owed t, in halves. The scratch
   * then need only have the side of muon_first_half(). */
  muon_stack copy;
  float copy_scale;
  bool fixed_point; /* the large products may be, as in muon_product */
} muon_inversion;

/* Where the recursion cuts a side of n. */
static inline int64_t muon_first_half(const muon_frame *frame, int64_t n) {
  const int64_t leaf = muon_frame_algebra(frame)->leaf;
  return muon_ceil_div(n, 2 * leaf) * leaf;
}

muon_status muon_inverse_cholesky(const muon_frame *frame, muon_inversion inversion);
/* It overwrites gram_rational's inverse factor and Schur complement. */
muon_status muon_sum_inverses(const muon_frame *frame, const muon_inverses *inverses);

/* ---- gram_ns.c, for gram_rational too ---- */

/* Gives the recipe `steps` steps, with the options' coefficients or Polar Express's, and places its
 * restarts. It also finds how large a singular value can get, and refuses steps that diverge. */
muon_status muon_ns_set_steps(const muon_method_options *options, int32_t steps,
                              muon_recipe *recipe);
/* Takes the iterates that the restarts need, for so many matrices each. They come last. */
void muon_ns_place_iterates(muon_frame *frame, muon_pool *scratch, int64_t first, int64_t second);
muon_status muon_ns_redo(const muon_frame *frame, int32_t flags);

#endif
