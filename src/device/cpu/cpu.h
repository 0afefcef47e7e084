/* The CPU device, and the checking device, which is the same code with a GPU's rounding. */
#ifndef MUON_CPU_H
#define MUON_CPU_H

#include "device/algebra.h"
#include "device/momentum.h"

#define MUON_MAX_THREADS 4096

/* Compiles a static function for each vector width; the loader picks the processor's. Its name must
 * be unique among all files, since clang 14 makes the picker global. */
#if !defined(__x86_64__)
#define MUON_VECTORIZED
#elif __GNUC__ >= 12
#define MUON_VECTORIZED                                                                            \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define MUON_VECTORIZED __attribute__((target_clones("avx2", "default")))
#endif

/* Elementwise passes work on runs of a row that stay in the L1 cache. */
#define MUON_RUN 512

/* Products are cut into tiles of at most this side. */
#define MUON_TILE INT64_C(384)
#define MUON_WORKER_BYTES (4 * MUON_TILE * MUON_TILE * (int64_t)sizeof(float))

/* Cache lines that will be needed soon. */
typedef struct muon_lines {
  const char *next;
  int64_t count;
} muon_lines;

#define MUON_LINE_BYTES 64

typedef struct muon_cpu {
  muon_device base;
  muon_allocator allocator;
  struct muon_cpu *workers;     /* one per thread; NULL in a worker */
  float *tiles;                 /* a worker's own: for a result, two operands and a sum */
  struct muon_matmuls *matmuls; /* a worker's own, once it has multiplied bf16 */
  bool has_kernels;             /* the processor can run those of avx512.h */
  bool has_team;                /* its threads have been started */
  bool has_multiplied;          /* so oneDNN is set up */
  /* What a worker writes as it runs has cache lines of its own. */
  char before[MUON_LINE_BYTES];
  muon_lines foreseen[MUON_FORESEEN]; /* see muon_algebra.foresee */
  int64_t next_index;                 /* of its share of the running loop */
  char after[MUON_LINE_BYTES];
} muon_cpu;

muon_status muon_cpu_open(muon_device_kind kind, const muon_resources *resources,
                          muon_device **device);

/* ---- threads.c ---- */

typedef struct muon_loop {
  int64_t count;
  double flops;    /* of the whole loop, or its equal in time; a short loop wakes no thread */
  bool subnormals; /* are kept. Some processors take a hundred times as long over them. */
  muon_status (*body)(muon_cpu *worker, int64_t index, void *context);
  void *context;
} muon_loop;

/* Moving an element through memory takes about as long as this many FLOPs of a product. */
#define MUON_FLOPS_PER_ELEMENT 64.0

/* Runs the bodies in any order, whatever floating-point modes the caller has set. */
muon_status muon_cpu_for(muon_device *device, const muon_loop *loop);

/* The address space that a thread's stack takes. */
int64_t muon_cpu_stack_bytes(void);
/* Has the threads take their stacks and heaps now, and not in the middle of a step. */
void muon_cpu_start_team(const muon_device *device);

muon_status muon_cpu_spread(muon_device *device, int64_t count, double flops, muon_task task,
                            void *context);

/* ---- runs.c: `count` elements of a row, at most MUON_RUN, from (row, col) on ---- */

static inline void *muon_view_at(const muon_view *view, int64_t row, int64_t col) {
  const int64_t at = row * view->row_stride + col * view->col_stride;
  return (char *)view->data + at * muon_dtype_bytes(view->type);
}

static inline muon_view muon_stack_view(const muon_stack *stack, int64_t matrix) {
  return (muon_view){.data = (char *)stack->data +
                             matrix * stack->stride * muon_dtype_bytes(stack->type),
                     .type = stack->type,
                     .row_stride = stack->transposed ? 1 : stack->ld,
                     .col_stride = stack->transposed ? stack->ld : 1};
}

/* Returns the view's own memory if it is dense fp32, and otherwise `buffer`, filled. */
const float *muon_run_load(const muon_view *view, int64_t row, int64_t col, int64_t count,
                           float *buffer);
/* Where to compute a run that will be stored: in place if the view is dense fp32. */
static inline float *muon_run_target(const muon_view *view, int64_t row, int64_t col,
                                     float *buffer) {
  return view->type == MUON_F32 && view->col_stride == 1 ? muon_view_at(view, row, col) : buffer;
}
void muon_run_store(const muon_view *view, int64_t row, int64_t col, int64_t count,
                    const float *values);

typedef struct muon_rectangle {
  int64_t row;
  int64_t col;
  int64_t rows;
  int64_t cols;
} muon_rectangle;

/* Likewise for a run that may have several short rows, which lie side by side in the buffer. */

static inline bool muon_is_one_line(const muon_view *view, muon_rectangle run) {
  return run.rows == 1 || view->row_stride == run.cols * view->col_stride;
}

static inline const float *muon_rows_load(const muon_view *view, muon_rectangle run,
                                          float *buffer) {
  if (muon_is_one_line(view, run))
    return muon_run_load(view, run.row, run.col, run.rows * run.cols, buffer);
  for (int64_t i = 0; i < run.rows; i++) {
    float *to = buffer + i * run.cols;
    const float *values = muon_run_load(view, run.row + i, run.col, run.cols, to);
    if (values != to) memcpy(to, values, (size_t)run.cols * sizeof *to);
  }
  return buffer;
}

static inline void muon_rows_store(const muon_view *view, muon_rectangle run, const float *values) {
  if (muon_is_one_line(view, run)) run.cols *= run.rows, run.rows = 1;
  for (int64_t i = 0; i < run.rows; i++)
    muon_run_store(view, run.row + i, run.col, run.cols, values + i * run.cols);
}

/* A caller's tensors lie in small pages, at whose ends the processor's prefetcher stops. So passes
 * ask for the elements that lie this many further on. */
#define MUON_AHEAD (INT64_C(3) * MUON_RUN)

static inline void muon_run_fetch(const muon_view *view, int64_t row, int64_t col, int64_t count) {
  if (!view->data || view->col_stride != 1) return;
  const char *run = muon_view_at(view, row, col);
  for (int64_t i = 0; i < count * muon_dtype_bytes(view->type); i += MUON_LINE_BYTES)
    __builtin_prefetch(run + i, 0, 2);
}

/* A sum of squares whose order of additions is the same at every vector width. */
#define MUON_PARTIAL_SUMS 32
typedef struct muon_squares {
  double lanes[MUON_PARTIAL_SUMS];
} muon_squares;

void muon_squares_add(muon_squares *squares, const float *values, int64_t count);
double muon_squares_total(const muon_squares *squares);

/* ---- sums.c ---- */

bool muon_sum_empty(const muon_sum *sum);
/* The sum for one matrix, with what that owes multiplied into the scales. */
muon_sum muon_sum_settled(const muon_sum *sum, const float *owed, int64_t matrix);
/* Writes that rectangle of one matrix's sum to `to`, which is its corner. */
void muon_sum_write(const muon_sum *sum, int64_t matrix, muon_rectangle area, float *to,
                    int64_t ld);
void muon_transpose(const float *from, int64_t from_ld, int64_t rows, int64_t cols, float *to,
                    int64_t to_ld);
/* Copies the part of the rectangle that lies below the diagonal to its mirror image. It is a
 * tile of a square matrix that is cut at multiples of 8. */
void muon_mirror(const muon_view *view, muon_rectangle area);

/* ---- gemm.c ---- */

/* What oneDNN finds the processor to have. Its ONEDNN_MAX_CPU_ISA thus limits our kernels too. */
bool muon_cpu_has_vnni(void);
bool muon_cpu_has_bf16(void);
bool muon_cpu_has_amx(void);
/* c = alpha a b, plus c if it `adds`, for an m x k view and a k x n view that each have one stride
 * of 1. */
muon_status muon_gemm(muon_cpu *worker, int64_t m, int64_t n, int64_t k, float alpha,
                      const muon_view *a, const muon_view *b, bool adds, float *c, int64_t ldc);
void muon_matmuls_destroy(struct muon_matmuls *matmuls);

/* ---- product.c, and the kernels of direct.c, fixed.c and thin.c ---- */

typedef struct muon_span {
  int64_t from;
  int64_t to;
} muon_span;

/* The terms that a triangular operand leaves for an area, if `corner` is its first element and
 * `beyond` is past its last. With the two exchanged, the terms that all its elements need. */
static inline muon_span muon_terms_for(const muon_product *p, int64_t corner_row,
                                       int64_t corner_col, int64_t beyond_row, int64_t beyond_col) {
  muon_span terms = {0, p->a.cols};
  if (p->a_fill == MUON_FILL_UPPER) terms.from = corner_row;
  if (p->a_fill == MUON_FILL_LOWER) terms.to = beyond_row;
  if (p->b_fill == MUON_FILL_LOWER) terms.from = muon_max(terms.from, corner_col);
  if (p->b_fill == MUON_FILL_UPPER) terms.to = muon_min(terms.to, beyond_col);
  return terms;
}

/* Whether it is a triangle of x x^T. */
static inline bool muon_is_gram(const muon_product *p) {
  return p->d_fill != MUON_FILL_FULL && p->a.data == p->b.data && p->a.ld == p->b.ld &&
         p->a.transposed != p->b.transposed;
}

/* What a kernel does with one matrix's a b: to = alpha a b + the terms + identity I. */
typedef struct muon_epilogue {
  muon_view to;
  int64_t rows;
  int64_t cols;
  float alpha;
  float identity;
  int32_t term_count;
  struct {
    const float *data;
    int64_t ld;
    float scale;
  } terms[MUON_MAX_TERMS];
  bool lower;    /* blocks above the diagonal are left out */
  bool mirrored; /* and then copied from below it */
  bool is_large; /* it is unlikely to be in the L2 cache */
  bool is_update;
  double squares; /* of an update */
} muon_epilogue;

/* Completes an area that a kernel has stored, and whose sum of squares it has found. */
void muon_epilogue_complete(muon_epilogue *out, muon_rectangle area, float squares);

/* With more terms than this, oneDNN is as fast or faster. */
#define MUON_DIRECT_TERMS MUON_TILE

/* Computes an area that starts at multiples of 48. `b` has dense rows, and begins at the area's
 * first column. */
void muon_direct_product(muon_cpu *worker, const muon_product *product, const muon_view *a,
                         const muon_view *b, muon_epilogue *out, muon_rectangle area);

bool muon_fixed_suits(const muon_product *product);
int64_t muon_fixed_spare_bytes(int64_t side, int64_t length);
muon_status muon_fixed_product(const muon_work *work, const muon_product *product,
                               const muon_view *a, const muon_view *b, muon_epilogue *out);
int64_t muon_cpu_fixed_point_bytes(const muon_device *device, int64_t side, int64_t length);
/* The same for a plan, which cannot see the processor. It does not read the device. */
int64_t muon_cpu_most_fixed_point_bytes(const muon_device *device, int64_t side, int64_t length);

#define MUON_THIN_SIDE 8

bool muon_thin_gram_suits(const muon_product *product, const muon_epilogue *out);
void muon_thin_gram(const muon_product *product, const muon_view *a, const muon_epilogue *out);
bool muon_thin_product_suits(const muon_product *product, const muon_epilogue *out);
muon_status muon_thin_product(const muon_work *work, const muon_product *product,
                              const muon_view *a, const muon_view *b, muon_epilogue *out);

/* ---- halves.c ---- */

/* Whether a worker has its kernels, and they can take the view as an update. */
static inline bool muon_halves_suit(const muon_cpu *worker, const muon_view *update) {
  return worker->has_kernels && update->data && update->type == MUON_F16 && update->col_stride == 1;
}

/* Whether they can also take the step of this blend. */
static inline bool muon_halves_can_move(const muon_cpu *worker, const muon_region *move) {
  return muon_halves_suit(worker, &move->from) && move->to.data && move->to.type == MUON_F32 &&
         move->to.col_stride == 1 && move->to_scale != 0;
}

#ifdef __x86_64__
/* Adds the squares of each of the area's rows, or columns, to its entry of `sums`. */
void muon_halves_add_squares(const muon_view *update, muon_rectangle area, bool by_columns,
                             float *sums);
/* Blends an area, with the usual bits. Unless `factors` is NULL, it first scales each of the area's
 * lines and rounds it to fp16. If `to` has no data, that result replaces `from`. */
void muon_halves_move(const muon_region *region, muon_rectangle area, const float *factors,
                      bool by_columns);
/* Measures an area of an fp32 or bf16 weight, or of none, with the update as its second operand. */
muon_tally muon_halves_measure(const muon_region *region, muon_rectangle area);
#else /* no worker has kernels */
#define muon_halves_add_squares(...) __builtin_unreachable()
#define muon_halves_move(...) __builtin_unreachable()
#define muon_halves_measure(...) (__builtin_unreachable(), (muon_tally){0})
#endif

/* ---- inverses.c ---- */

/* Past this side, the recursion gains more from fixed point than it loses on its small products. */
#define MUON_INVERSES_SIDE INT64_C(208)

/* Writes each row of q up to the end of its diagonal block of 16. Returns whether all pivots were
 * positive. */
bool muon_inverses_sum_lower(const muon_cpu *worker, const muon_inverses *inverses, int64_t matrix);

/* ---- lanes.c ---- */

extern const muon_lanes muon_cpu_lanes;

/* ---- tiled.c ---- */

/* Any product of one matrix, by oneDNN. */
muon_status muon_tiled_product(const muon_work *work, int64_t matrix, const muon_product *product);

/* ---- exact.c ---- */

#define MUON_EXACT_TILE INT64_C(96)

/* Up to this side the CPU adds every long sum in fp64, which is no slower than fp32 and an audit.
 */
#define MUON_EXACT_SIDE 32

/* Adds that rectangle of alpha a b to c. `scratch` is as large as a tile of MUON_TILE. */
void muon_exact_product(const muon_product *product, int64_t matrix, muon_rectangle area,
                        void *scratch, float *c, int64_t ldc);
muon_status muon_cpu_audit(const muon_work *work, const muon_stack *x, const muon_stack *g,
                           float alpha);

/* ---- checking.c ---- */

/* Adds that rectangle of alpha a b to c, rounding as a GPU does.
 * It also serves processors that have no 16-bit products. */
muon_status muon_emulate_product(muon_cpu *worker, const muon_product *product, int64_t matrix,
                                 muon_rectangle area, float *c, int64_t ldc);
/* Refuses what a GPU could not take. */
muon_status muon_check_product(const muon_product *product);
/* Rounds a tile of a product to fp16, and adds the sum. */
void muon_emulate_second_rounding(muon_cpu *worker, const muon_sum *sum, int64_t matrix,
                                  muon_rectangle area, float *c, int64_t ldc);
/* Fills with NaN what the contract leaves undefined. */
void muon_poison_product(const muon_work *work, const muon_product *product);
/* The operations that only a GPU's methods use. */
muon_status muon_checking_sample(const muon_work *work, const muon_sampling *sampling);
muon_status muon_checking_correct(const muon_work *work, const muon_correction *correction);

/* ---- The operations ---- */

/* Advances a run of the region's bf16 momentum, and stores it unless the stage only samples. Of the
 * region's views it uses no other. Returns `advanced`, which gets the new values. */
float *muon_cpu_advance_bf16(const muon_momentum_region *region, const float *gradient,
                             muon_rectangle run, float *advanced);
muon_status muon_cpu_momentum(muon_device *device, const muon_momentum_region *regions,
                              int64_t count);
muon_status muon_cpu_blend(muon_device *device, const muon_region *regions, int64_t count);
muon_status muon_cpu_measure(muon_device *device, const muon_region *regions, int64_t count,
                             muon_tally *tallies);

#define MUON_CPU_LEAF 64

muon_status muon_cpu_prepare(const muon_work *work, const muon_stack *x, float norm, bool advance);
muon_status muon_cpu_product(const muon_work *work, const muon_product *product);
muon_status muon_cpu_apply_updates(const muon_work *work, int64_t rows, int64_t cols);
/* The same for one job. */
muon_status muon_cpu_apply_update(muon_device *device, const muon_job *job, int64_t rows,
                                  int64_t cols);
muon_status muon_cpu_combine(const muon_work *work, const muon_stack *d, const muon_sum *sum,
                             float noise);
muon_status muon_cpu_inverse_cholesky(const muon_work *work, const muon_leaf *leaf);
muon_status muon_cpu_sum_inverses(const muon_work *work, const muon_inverses *inverses);
int64_t muon_cpu_summed_side(const muon_device *device);
muon_status muon_cpu_shift(const muon_work *work, const muon_stack *a, float ratio);
muon_status muon_cpu_householder(const muon_work *work, const muon_stack *a);
muon_status muon_cpu_reseed(const muon_work *work, const muon_stack *v);
muon_status muon_cpu_weigh(const muon_work *work, const muon_stack *v, const muon_stack *gv,
                           const muon_stack *values, muon_gain gain);

static inline void muon_cpu_flag(const muon_work *work, int64_t matrix, int32_t flag) {
  if (flag) __atomic_fetch_or(&work->flags[matrix], flag, __ATOMIC_RELAXED);
}

static inline float *muon_stack_floats(const muon_stack *stack, int64_t matrix) {
  return (float *)stack->data + matrix * stack->stride;
}

#endif
