/* Per-element arithmetic, which C and CUDA both compile, so that every device gives the same bits.
 * It is free of branches, so loops over it vectorize. */
#ifndef MUON_ELEMENT_H
#define MUON_ELEMENT_H

#include "base/base.h"

#include <math.h>
#include <string.h>
#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#define MUON_F16_MAX 65504.0F

MUON_INLINE uint32_t muon_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MUON_INLINE float muon_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* a x + b y with three roundings. C is built without contraction; nvcc has to be told. */
MUON_INLINE float muon_blend(float a, float x, float b, float y) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(__fmul_rn(a, x), __fmul_rn(b, y));
#else
  return a * x + b * y;
#endif
}

/* What muon_region.cautious makes of `to_scale`. */
MUON_INLINE float muon_cautious_scale(float to_scale, float to, float from) {
  return to * from >= 0 ? to_scale : 1.0F;
}

/* ---- Conversions ---- */

MUON_INLINE float muon_from_bf16(uint16_t half) { return muon_from_bits((uint32_t)half << 16); }

MUON_INLINE uint16_t muon_to_bf16(float value) {
  const uint32_t bits = muon_bits(value);
  const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
  return (uint16_t)(((bits & 0x7FFFFFFFU) > 0x7F800000U ? bits | 0x400000U : rounded) >> 16);
}

/* The host versions touch no fp32 subnormal, so flushing those to zero does not change them. */
MUON_INLINE float muon_from_f16(uint16_t half) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(half));
#else
  const uint32_t shifted = ((uint32_t)half & 0x7FFFU) << 13;
  const uint32_t normal = shifted + (shifted >= 0x0F800000U ? 0x70000000U : 0x38000000U);
  const uint32_t small = muon_bits(muon_from_bits(shifted + 0x38800000U) - 0x1p-14F);
  return muon_from_bits((shifted < 0x00800000U ? small : normal) | ((uint32_t)half & 0x8000U)
                                                                       << 16);
#endif
}

MUON_INLINE uint16_t muon_to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t size = muon_bits(value) & 0x7FFFFFFFU;
  const uint32_t normal = (size - 0x38000000U + 0xFFFU + ((size >> 13) & 1U)) >> 13;
  /* Adding 1/2 leaves a value that is rounded to the spacing of fp16's subnormals. */
  const uint32_t small = muon_bits(muon_from_bits(size) + 0.5F) - 0x3F000000U;
  const uint32_t large = size > 0x7F800000U ? 0x7E00U : 0x7C00U;
  const uint32_t half = size >= 0x47800000U ? large : size < 0x38800000U ? small : normal;
  return (uint16_t)(half | ((muon_bits(value) >> 16) & 0x8000U));
#endif
}

MUON_INLINE float muon_load(const void *data, muon_dtype type, int64_t at) {
  if (type == MUON_F32) return ((const float *)data)[at];
  const uint16_t half = ((const uint16_t *)data)[at];
  return type == MUON_BF16 ? muon_from_bf16(half) : muon_from_f16(half);
}

/* Rounds to nearest even. */
MUON_INLINE void muon_store(void *data, muon_dtype type, int64_t at, float value) {
  if (type == MUON_F32) {
    ((float *)data)[at] = value;
  } else {
    ((uint16_t *)data)[at] = type == MUON_BF16 ? muon_to_bf16(value) : muon_to_f16(value);
  }
}

/* ---- Hashes and stochastic rounding ---- */

/* A bijection: the "lowbias32" constants of Chris Wellons's hash prospector. */
MUON_INLINE uint32_t muon_mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352DU;
  x = (x ^ (x >> 15)) * 0x846CA68BU;
  return x ^ (x >> 16);
}

/* The key enters before both rounds, so that two keys do not give one sequence in two orders. */
MUON_INLINE uint32_t muon_random(uint64_t key, int64_t index) {
  const uint32_t low = muon_mix((uint32_t)index ^ (uint32_t)key);
  return muon_mix(low + (uint32_t)(key >> 32) + (uint32_t)((uint64_t)index >> 32) * 0x9E3779B9U);
}

/* These round up in magnitude with a probability equal to the remainder. A finite value past the
 * type's range becomes its largest. */
MUON_INLINE float muon_round_bf16_stochastic(float value, uint32_t random) {
  /* From the largest bf16 on, cutting the low bits off is right. That keeps a quiet NaN but not
   * every signalling one, so `value` must be the result of arithmetic, never a plain copy. */
  const uint32_t bits = muon_bits(value);
  const uint32_t noise = (bits & 0x7FFFFFFFU) < 0x7F7F0000U ? random >> 16 : 0;
  return muon_from_bits((bits + noise) & 0xFFFF0000U);
}

MUON_INLINE uint16_t muon_to_bf16_stochastic(float value, uint32_t random) {
  return (uint16_t)(muon_bits(muon_round_bf16_stochastic(value, random)) >> 16);
}

MUON_INLINE uint16_t muon_to_f16_stochastic(float value, uint32_t random) {
  const uint32_t size = muon_bits(value) & 0x7FFFFFFFU;
  /* Both are the fp16 encoding with 13 more bits. */
  const uint32_t small = muon_bits(muon_from_bits(size) + 0x1p-14F) - 0x38800000U;
  const uint32_t wide = size < 0x38800000U ? small : size - 0x38000000U;
  const uint32_t rounded = (wide + (random >> 19)) >> 13;
  const uint32_t large = size > 0x7F800000U ? 0x7E00U : 0x7C00U;
  const uint32_t half = size >= 0x7F800000U ? large : rounded < 0x7BFFU ? rounded : 0x7BFFU;
  return (uint16_t)(half | ((muon_bits(value) >> 31) << 15));
}

MUON_INLINE void muon_store_stochastic(void *data, muon_dtype type, int64_t at, float value,
                                       uint32_t random) {
  if (type == MUON_F32) {
    ((float *)data)[at] = value;
  } else {
    ((uint16_t *)data)[at] = type == MUON_BF16 ? muon_to_bf16_stochastic(value, random)
                                               : muon_to_f16_stochastic(value, random);
  }
}

/* An element's share of muon_tally.checksum. Any one changed value changes the sum, and the two
 * zeros count alike. */
MUON_INLINE uint64_t muon_checksum(float value, int64_t index) {
  const uint32_t bits = muon_bits(value) << 1 ? muon_bits(value) : 0;
  const uint32_t place =
      muon_mix((uint32_t)index + (uint32_t)((uint64_t)index >> 32) * 0x9E3779B9U);
  return (uint64_t)muon_mix(bits ^ place) * (place | 1U);
}

/* An element of one of the four vectors of muon_tally.projections, from a byte of its
 * muon_random(). It has mean 0 and variance 1. */
MUON_INLINE double muon_projection_weight(uint32_t random, int projection) {
  return ((double)(int32_t)((random >> (8 * projection)) & 0xFFU) - 127.5) * (1 / 73.9);
}

/* A fixed matrix of random signs. */
MUON_INLINE float muon_sign(int64_t row, int64_t col) {
  return muon_mix((uint32_t)(row * 65599 + col + 1)) >> 31 ? -1.0F : 1.0F;
}

/* ---- Momentum ---- */

/* `g` is the gradient times its scale. */
MUON_INLINE float muon_momentum(float momentum, float g, float beta, float one_minus_beta) {
  return muon_blend(beta, momentum, one_minus_beta, g);
}

/* The x of muon_job, from the updated momentum. */
MUON_INLINE float muon_nesterov(float momentum, float g, float beta, float one_minus_beta,
                                bool nesterov) {
  return nesterov ? muon_blend(beta, momentum, one_minus_beta, g) : momentum;
}

/* What takes x to Frobenius norm `norm`, given its sum of squares in fp64 and whether g was all
 * zeros. It is 0 if x is zero or not finite, and then x must be stored as zeros. It can exceed
 * fp32's range, so muon_scaled() applies it as two factors. */
typedef struct muon_factor {
  float first;
  float second;
} muon_factor;

MUON_INLINE muon_factor muon_normalizer(double squares, bool idle, float eps, float norm) {
  const double size = fmax(sqrt(squares), idle ? (double)eps : 0.0);
  const double factor = squares > 0 && squares < (double)INFINITY ? norm / size : 0.0;
  const float first = factor > 0x1p60 ? 0x1p60F : factor < 0x1p-60 ? 0x1p-60F : 1.0F;
  const muon_factor both = {first, (float)(factor / first)};
  return both;
}

MUON_INLINE float muon_scaled(float x, muon_factor factor) {
  return factor.second == 0 ? 0.0F : x * factor.first * factor.second;
}

/* Whether muon_normalizer() has used eps. */
MUON_INLINE bool muon_is_faded(double squares, bool idle, float eps) {
  return idle && squares > 0 && sqrt(squares) < (double)eps;
}

/* The power of two that is at most the factor. 16-bit inputs lose no bit by it. */
MUON_INLINE muon_factor muon_power_of_two(muon_factor factor) {
  factor.second = muon_from_bits(muon_bits(factor.second) & 0x7F800000U);
  return factor;
}

/* A few elements' share of an update's sum of squares: infinity if one might not fit in fp16. */
MUON_INLINE double muon_update_squares(float squares) {
  return squares <= MUON_F16_MAX * MUON_F16_MAX ? (double)squares : (double)INFINITY;
}

/* ---- streaming_power ---- */

/* Whether a column of the basis, with this sum of squares, needs a new seed. NaN does. */
MUON_INLINE bool muon_vanished(float squares) { return !(squares >= 1e-4F && squares < INFINITY); }

/* From a Rayleigh quotient of the Gram matrix, which rounding may have made negative. */
MUON_INLINE float muon_singular_value(float quotient) { return quotient < 0 ? 0 : sqrtf(quotient); }

#define MUON_LEAST_VALUE 1e-3F

/* f(s) / s. The floor keeps rounding noise from growing to full size. */
MUON_INLINE float muon_spectral_gain(float s, muon_spectral spectral, float argument) {
  const float floored = s < MUON_LEAST_VALUE ? MUON_LEAST_VALUE : s;
  if (spectral == MUON_SPECTRAL_POWER) return powf(floored, argument - 1);
  return 1 / (spectral == MUON_SPECTRAL_CLIP && floored < argument ? argument : floored);
}

#endif
