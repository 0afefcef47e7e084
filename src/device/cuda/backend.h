/* What the files of the CUDA module share. Host logic is C; a .cu file holds kernels and their
 * launchers. */
#ifndef MUON_CUDA_BACKEND_H
#define MUON_CUDA_BACKEND_H

#include "device/cuda/gpu.h"
#include "device/cuda/tiles.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  MUON_CUDA_LEAF = 128,
  MUON_CUDA_LONG_SUM = 1024,
  MUON_CUDA_WEIGHTS = 1024, /* whose addresses one launch carries */
  MUON_CUDA_PARTS = 1024    /* the most blocks that share one region or one matrix's sum */
};

/* A stack as it lies in memory. */
static inline muon_stack muon_stack_stored(muon_stack s) {
  const muon_stack turned = {s.data, s.type, false, s.cols, s.rows, s.ld, s.stride};
  return s.transposed ? turned : s;
}

/* The multiprocessors that a product's tiles should fill. */
static inline int32_t muon_room_for(const muon_work *work) {
  return work->as_if_large ? 1 : muon_cuda_of(work->device)->multiprocessors;
}

/* The bytes of a work's stack, or of its triangle. */
static inline double muon_stack_bytes(const muon_work *work, const muon_stack *s, muon_fill fill) {
  const double bytes = (double)(work->count * s->rows * s->cols * muon_dtype_bytes(s->type));
  return fill == MUON_FILL_FULL ? bytes : bytes / 2;
}

/* What becomes of a product, or stands in for one:
 *   d = owed^owed_power (alpha product + terms + identity I + noise S) */
typedef struct muon_epilogue {
  muon_stack d;
  muon_fill fill;
  float alpha;
  int32_t term_count;
  muon_term terms[MUON_MAX_TERMS + 1];
  float identity;
  float noise;
  const float *owed; /* NULL if no power of it is wanted */
  int32_t owed_power;
  bool mirror_only; /* the only term is d itself, unscaled, so only the diagonal changes */
} muon_epilogue;

static inline muon_epilogue muon_epilogue_of(const muon_work *work, const muon_stack *d,
                                             muon_fill fill, float alpha, const muon_sum *sum) {
  muon_epilogue e = {*d, fill, alpha,           0,    {{0, *d, 0}}, sum->identity,
                     0,  NULL, sum->owed_power, false};
  if (sum->owed_power != 0) e.owed = work->owed;
  for (const muon_term *term = sum->terms; term < sum->terms + MUON_MAX_TERMS; term++) {
    if (term->scale == 0) continue;
    e.terms[e.term_count++] = *term;
    if (term->owed_power != 0) e.owed = work->owed;
  }
  return e;
}

/* A product's own epilogue, and its twin's. */
typedef struct muon_outputs {
  int32_t count;
  muon_epilogue each[2];
} muon_outputs;

static inline muon_outputs muon_outputs_of(const muon_work *work, const muon_product *p,
                                           float scale) {
  const muon_outputs outputs = {
      p->twin.d.data ? 2 : 1,
      {muon_epilogue_of(work, &p->d, p->d_fill, scale * p->alpha, &p->sum),
       muon_epilogue_of(work, &p->twin.d, p->d_fill, scale * p->twin.alpha, &p->twin.sum)}};
  return outputs;
}

/* ---- The entries of the device's tables ---- */

extern const muon_algebra muon_cuda_algebra;

muon_status muon_cuda_momentum(muon_device *device, const muon_momentum_region *regions,
                               int64_t count);
muon_status muon_cuda_blend(muon_device *device, const muon_region *regions, int64_t count);
muon_status muon_cuda_measure(muon_device *device, const muon_region *regions, int64_t count,
                              muon_tally *tallies);
muon_status muon_cuda_prepare(const muon_work *work, const muon_stack *x, float norm, bool advance);
muon_status muon_cuda_product(const muon_work *work, const muon_product *product);
muon_status muon_cuda_apply_updates(const muon_work *work, int64_t rows, int64_t cols);
muon_status muon_cuda_both_products(const muon_work *work, const muon_product both[2]);
muon_status muon_cuda_combine(const muon_work *work, const muon_stack *d, const muon_sum *sum,
                              float noise);
muon_status muon_cuda_audit(const muon_work *work, const muon_stack *x, const muon_stack *g,
                            float alpha);
muon_status muon_cuda_sample(const muon_work *work, const muon_sampling *sampling);
muon_status muon_cuda_correct(const muon_work *work, const muon_correction *correction);
muon_status muon_cuda_inverse_cholesky(const muon_work *work, const muon_leaf *leaf);
muon_status muon_cuda_shift(const muon_work *work, const muon_stack *a, float ratio);
muon_status muon_cuda_householder(const muon_work *work, const muon_stack *a);
muon_status muon_cuda_reseed(const muon_work *work, const muon_stack *v);
muon_status muon_cuda_weigh(const muon_work *work, const muon_stack *v, const muon_stack *gv,
                            const muon_stack *values, muon_gain gain);

/* Their shares of spare_bytes(). */
int64_t muon_cuda_product_bytes(const muon_cuda *cuda, int64_t count, int64_t side, int64_t length,
                                bool single);
int64_t muon_cuda_householder_bytes(int64_t side);

/* ---- Products on cuBLAS. Their works have at most MUON_CUDA_GROUP matrices. ---- */

/* Cuts a stack of `like`'s shape and orientation from the work's spare memory. */
muon_stack muon_spare_take(muon_work *work, muon_stack like, muon_dtype type);
/* What that takes for each matrix. */
int64_t muon_spare_bytes_for(int64_t rows, int64_t cols, muon_dtype type);

/* A whole product, short of delivery, and each matrix's share of the spare memory that it takes. */
muon_status muon_library_product(muon_work work, const muon_product *product);
int64_t muon_library_spare_bytes(const muon_work *work, const muon_product *product);
/* Whether that is one call of cuBLAS. */
bool muon_library_is_direct(const muon_work *work, const muon_product *product);

/* d = alpha a b + beta c, where c has the type of d and may be d. */
typedef struct muon_gemm {
  muon_stack d;
  float alpha;
  muon_stack a;
  muon_stack b;
  float beta;
  muon_stack c;
} muon_gemm;

/* One product for each matrix. */
muon_status muon_cuda_gemm(const muon_work *work, const muon_gemm *gemm);
/* The same without cuBLAS, in fp64: for a product with a side of 1, or an exact sum. */
muon_status muon_cuda_dots(const muon_work *work, const muon_gemm *gemm);

/* Products at addresses that no one stride gives. They are in place: `c` is not used. */
typedef struct muon_scatter {
  muon_gemm gemm;  /* the first of them */
  int32_t parts;   /* each matrix has a lower triangle of parts x parts such blocks */
  bool to_weights; /* the outputs are the jobs' weights; the work has at most MUON_CUDA_WEIGHTS */
} muon_scatter;

muon_status muon_cuda_gemm_scattered(const muon_work *work, const muon_scatter *scatter);
/* Fills in the board's pointers. */
muon_status muon_cuda_point(const muon_work *work, const muon_scatter *scatter);

/* Splits both fp32 operands, and lays the halves out in `a` and `b` for strips of `width`. */
muon_status muon_cuda_split(const muon_work *work, const muon_product *product, int32_t width,
                            const muon_stack *a, const muon_stack *b);
/* Runs epilogues of one shape that have no product, in turn on each patch. */
muon_status muon_cuda_finish(const muon_work *work, const muon_outputs *outputs);

/* ---- Updates ---- */

/* Copies a stack to the jobs' updates, which may lie in its own memory, and adds their squares to
 * the board. */
muon_status muon_cuda_deliver(const muon_work *work, const muon_stack *from);
/* Turns the board's squares into flags. Then zeroes `factor`, unless it is NULL, for each matrix
 * that has failed. */
muon_status muon_cuda_judge(const muon_work *work, const muon_delivery *delivery,
                            const muon_stack *factor);

/* One pass over the updates of consecutive jobs (update_pass.cuh). It moves those from `first` on,
 * and sums those from `first_summed` on. */
typedef struct muon_update_pass {
  struct muon_update_notes *notes;
  const int32_t *flags; /* NULL, or those by which a matrix that has failed is left out */
  int64_t rows;
  int64_t cols;
  uint32_t across; /* the octets of a row, */
  uint32_t octets; /* and of a matrix */
  int32_t chunks;  /* of a matrix */
  int32_t first;
  int32_t first_summed;
  int32_t all_chunks; /* 0: there is nothing to do */
  double bytes;       /* for the launch log */
} muon_update_pass;

/* Takes jobs through device/update.h while their updates are still being written, a few at a time.
 * An update is summed in the pass after that, if any job needs sums, and moved in the next. The
 * queue has the device's workspace and the work's spare memory until it is drained. */
typedef struct muon_update_queue {
  muon_work work;        /* the leading jobs, as many as it has room for */
  muon_update_pass pass; /* the one that is due */
  int32_t written;
  bool sums;
  bool dense; /* all updates are fp16, and they and the weights are whole octets without gaps */
} muon_update_queue;

muon_status muon_update_queue_open(const muon_work *work, int64_t rows, int64_t cols,
                                   bool heeds_flags, muon_update_queue *queue);
/* Call it once the pass that was due is queued, and so many more updates too. */
muon_status muon_update_queue_advance(muon_update_queue *queue, int64_t written);
/* Runs the remaining passes as kernels of their own. */
muon_status muon_update_queue_drain(muon_update_queue *queue);

/* ---- Whole products on the Hopper kernels, of halves and of bounded fp32 operands ----
 *
 * One launch takes one product, or two to stacks. `d` may be bf16. A product that has no sum may
 * add d's squares to `squares`, unless that is NULL. */

/* Two products must be alike. With `squares`, it also does what muon_cuda_judge() would. Its spare
 * warps run `carried`, which is NULL or the pass of a dense queue over other matrices. */
muon_status muon_hopper_half_products(const muon_work *work, const muon_product *products,
                                      int32_t count, double *squares,
                                      const muon_update_pass *carried);
/* Whether they have no twins, and differ only in their data, their factors and their sums. */
bool muon_hopper_are_alike(const muon_product both[2]);
muon_status muon_hopper_split_products(const muon_work *work, const muon_product *products,
                                       int32_t count, double *squares);

/* ---- For the launch log ---- */

/* What an epilogue reads and writes. A term that lies at one of `read_anyway` costs nothing more.
 */
double muon_epilogue_bytes(const muon_work *work, const muon_epilogue *epilogue,
                           const void *const read_anyway[2]);
/* A line that launches nothing, but says what the next ones are for. */
void muon_product_log(const muon_work *work, const muon_product *product);
/* `parts` is that of muon_scatter. */
void muon_library_log(const muon_work *work, const muon_gemm *gemm, int32_t parts);
void muon_hopper_log(const muon_work *work, const char *name, const muon_product *products,
                     int32_t count, int32_t width, bool squares, double carried_bytes);

#ifdef __cplusplus
}
#endif

#endif
