/* The momentum step of a rank that holds part of a matrix, and the Nesterov input x that it sends
 * to the matrix's owner. C and CUDA both compile the arithmetic.
 *
 * x may travel as fp16, whose range is small. It is then multiplied by a power of two, which a note
 * beside it tells the owner, so that what is lost does not depend on the gradient's scale. The
 * power is guessed from a sample, which lets one pass advance the momentum and store x. Only where
 * the guess would overflow is x stored a second time. */
#ifndef MUON_MOMENTUM_H
#define MUON_MOMENTUM_H

#include "device/device.h"
#include "device/element.h"

/* It starts as zeros, in device memory. Magnitudes are kept as their bits, which order alike. */
typedef struct muon_input_note {
  uint32_t sampled; /* the largest |x| of the sample */
  uint32_t largest; /* and of all */
  int32_t moving;   /* some gradient is not zero, so eps does not floor the norm */
  int32_t padding;
} muon_input_note;

/* All regions that share a note go through one stage before any goes through the next. */
typedef enum muon_momentum_stage {
  MUON_MOMENTUM_ADVANCE, /* updates the momentum, and stores x if there is a place for it */
  MUON_MOMENTUM_SAMPLE,  /* before that, for fp16: only sets the note's `sampled` */
  MUON_MOMENTUM_RESCALE, /* after it, for fp16: stores x again if the guess was too far off */
  MUON_MOMENTUM_RECEIVE  /* on the owner: `gradient` is an x that was sent; stores it unscaled */
} muon_momentum_stage;

/* As in muon_job. */
typedef struct muon_momentum_rates {
  float gradient_scale;
  float beta;
  float one_minus_beta;
  bool nesterov;
  bool in_bf16; /* the momentum is, and this is its key */
  uint64_t key;
} muon_momentum_rates;

struct muon_momentum_region {
  muon_momentum_stage stage;
  muon_momentum_rates rates;
  int64_t rows;
  int64_t cols;
  muon_view gradient; /* NULL data reads as zeros */
  muon_view momentum;
  muon_view x;           /* fp32, fp16, or NULL data */
  muon_input_note *note; /* of an x that travels; otherwise NULL */
  int32_t *moving;       /* NULL, or a flag to set if some gradient is not zero */
  /* With `in_bf16`, as in muon_region, but within the dense matrix. */
  int64_t index;
  int64_t index_row_stride;
  int64_t index_col_stride;
};

MUON_INLINE int64_t muon_momentum_index(const muon_momentum_region *r, int64_t row, int64_t col) {
  return r->index + row * r->index_row_stride + col * r->index_col_stride;
}

/* The sample is this many runs of up to eight neighbours in a row. */
#define MUON_MOMENTUM_SAMPLES 256

MUON_INLINE int64_t muon_sample_row(int64_t sample, int64_t rows) {
  return muon_random(1, sample) % rows;
}

MUON_INLINE int64_t muon_sample_col(int64_t sample, int64_t cols) {
  return muon_random(2, sample) % muon_ceil_div(cols, 8) * 8;
}

MUON_INLINE uint32_t muon_magnitude_bits(float value) { return muon_bits(value) & 0x7FFFFFFFU; }

/* The power of two that takes a magnitude to [16, 32), as far as fp32 has one. That leaves fp16 a
 * factor of 2^10 above it, and all 11 bits down to 2^-18 of it. */
MUON_INLINE float muon_input_scale_for(uint32_t magnitude) {
  return muon_from_bits((uint32_t)muon_min(258 - (int64_t)(magnitude >> 23), 253) << 23);
}

MUON_INLINE bool muon_input_guess_stands(const muon_input_note *note) {
  return note->largest >> 23 <= (note->sampled >> 23) + 10;
}

/* What a stage multiplies x by. */
MUON_INLINE float muon_input_scale(const muon_momentum_region *r) {
  const bool receives = r->stage == MUON_MOMENTUM_RECEIVE;
  if ((receives ? r->gradient.type : r->x.type) != MUON_F16) return 1;
  const bool guessed = r->stage == MUON_MOMENTUM_ADVANCE || muon_input_guess_stands(r->note);
  const float scale = muon_input_scale_for(guessed ? r->note->sampled : r->note->largest);
  return receives ? 1 / scale : scale;
}

/* Advances an element of a bf16 momentum. Rounding to nearest would lose any gradient below 2^-9 of
 * it, and never let it decay with a beta above 0.998. `index` is the element's in its dense matrix.
 */
MUON_INLINE float muon_advance_bf16(muon_momentum_rates k, float g, float momentum,
                                    uint32_t index) {
  const float exact = muon_momentum(momentum, g, k.beta, k.one_minus_beta);
  /* Half the work of muon_random(), for which an index of 32 bits leaves room: the key chooses both
   * where the hash's inputs start and how far apart they lie. */
  const uint32_t random = muon_mix(index * ((uint32_t)(k.key >> 32) | 1U) + (uint32_t)k.key);
  return muon_round_bf16_stochastic(exact, random);
}

/* Returns an element of x. Without `advance`, as for bf16, `*momentum` has been advanced already.
 */
MUON_INLINE float muon_input_element(muon_momentum_rates k, bool advance, float g,
                                     float *momentum) {
  if (advance) *momentum = muon_momentum(*momentum, g, k.beta, k.one_minus_beta);
  return muon_nesterov(*momentum, g, k.beta, k.one_minus_beta, k.nesterov);
}

#endif
