/* Muon's arithmetic for one matrix, or for a batch of one shape, on any device: it advances the
 * momentum, and turns it into an update whose singular values are all near 1. docs/methods.md
 * describes the methods. This is the folder's only header for others.
 *
 * A caller resolves its options into a recipe, asks what memory a batch of that recipe needs, and
 * then starts and finishes batches. Inside, recipe.c has the table of methods, batch.c runs them,
 * frame.h has what they share, and each has a file of its own. */
#ifndef MUON_METHOD_H
#define MUON_METHOD_H

#include "device/algebra.h"
#include "method/forms.h"

/* A method, resolved for one shape and one kind of device. It is plain data with zeroed padding:
 * matrices whose recipes have equal bytes may share a batch. */
typedef struct muon_recipe {
  int64_t rows; /* as stored; either side may be the short one */
  int64_t cols;
  muon_method method; /* never MUON_METHOD_AUTO */
  muon_device_kind device;
  muon_dtype type; /* of X: the device's 16-bit type where the accuracy band allows it */
  int32_t steps;   /* of Newton-Schulz, which is also gram_rational's fallback */
  float coefficients[MUON_MAX_STEPS][3];
  bool restart_after[MUON_MAX_STEPS];
  muon_rational_form form;
  muon_passes passes; /* of MUON_FORM_FITTED */
  float tolerance;    /* that the form reaches */
  muon_spectral spectral;
  float spectral_argument;
  /* What a sound update keeps to. One that does not is redone. */
  float least_frobenius_norm;
  float most_spectral_norm;
} muon_recipe;

/* A pure function, which refuses bad options. It is cheap enough to call once per parameter. */
muon_status muon_recipe_resolve(const muon_method_options *options, muon_device_kind device,
                                int64_t rows, int64_t cols, muon_recipe *recipe);

/* muon_recipe_resolve() takes for granted that a GPU has many matrices of a shape. With only
 * `count` of them, `auto` may have a faster choice, which this returns. Otherwise,
 * MUON_METHOD_AUTO. */
muon_method muon_method_for_few(const muon_method_options *options, const muon_recipe *resolved,
                                int64_t count);

/* Both in one. */
muon_status muon_recipe_resolve_for(const muon_method_options *options, muon_device_kind device,
                                    int64_t rows, int64_t cols, int64_t count, muon_recipe *recipe);

/* Whether the method's last product can move the weights itself; see muon_job. */
bool muon_recipe_can_apply(const muon_recipe *recipe);

/* The arithmetic that one matrix needs. Symmetric and triangular products count their nonzero
 * half, and `half` is the part that the device runs on 16-bit inputs. */
typedef struct muon_flops {
  double total;
  double half;
} muon_flops;

muon_flops muon_recipe_flops(const muon_recipe *recipe);

/* What a method keeps from step to step beside the momentum. Its fields are fp32, start as zeros,
 * and follow each other densely in muon_job.state, in the order of muon_field. With a short side of
 * n, this returns 2 for a field that is n x n, 1 for one of n, and 0 for one that is not kept. */
int32_t muon_method_field_dims(muon_method method, muon_field field);

/* Of all those fields together. */
int64_t muon_recipe_state_floats(const muon_recipe *recipe);

/* Device memory for a batch, in multiples of MUON_ALIGNMENT. Neither shrinks as `count` grows. */
typedef struct muon_footprint {
  int64_t kept_bytes;    /* untouched by others from start to finish */
  int64_t scratch_bytes; /* shared by all batches: its contents last for one call */
} muon_footprint;

muon_footprint muon_recipe_footprint(const muon_device *device, const muon_recipe *recipe,
                                     int64_t count);

/* All that it points to stays valid and unchanged from start to finish. */
typedef struct muon_batch {
  const muon_recipe *recipe;
  const muon_job *jobs;
  int64_t count; /* of matrices */
  /* On the CPU, a series of matrices needs only its first and last job, if the jobs differ in
   * nothing but their addresses and those are evenly spaced. This counts the matrices between. */
  int64_t unlisted;
  void *kept;
  void *scratch;
  int32_t *flags; /* `count` entries of pinned memory, for the method's own use */
  muon_event *event;
} muon_batch;

typedef struct muon_outcome {
  int64_t redone;  /* matrices that took the method's fallback */
  int64_t dropped; /* matrices whose update was still not finite or too large, and is now zero */
} muon_outcome;

/* Queues the batch without waiting for the device. Other batches may start before it finishes. */
muon_status muon_batch_start(muon_device *device, const muon_batch *batch);

/* Waits for the batch's failure flags, redoes flagged matrices, and adds to `outcome`. Work that is
 * queued afterwards sees finite updates. */
muon_status muon_batch_finish(muon_device *device, const muon_batch *batch, int64_t timeout_ms,
                              muon_outcome *outcome);

#endif
