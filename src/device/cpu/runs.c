/* Runs of a row, between any type and stride and dense fp32. */
#include "device/cpu/cpu.h"

/* Compilers do not turn the portable fp16 conversions into the processor's own, which are several
 * times faster. These return how many elements they converted. */
#ifdef __x86_64__
#include <immintrin.h>
#define HAS_F16 __builtin_cpu_supports("avx2") /* which came after F16C */
#define HAS_WIDE_F16 __builtin_cpu_supports("avx512f")

__attribute__((target("avx512f"))) static int64_t widen_sixteens(const uint16_t *from,
                                                                 int64_t count, float *to) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16)
    _mm512_storeu_ps(to + i, _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from + i))));
  return i;
}

__attribute__((target("avx512f"))) static int64_t narrow_sixteens(const float *from, int64_t count,
                                                                  uint16_t *to) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16)
    _mm256_storeu_si256((__m256i *)(to + i),
                        _mm512_cvtps_ph(_mm512_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  return i;
}

__attribute__((target("f16c"))) static int64_t widen_f16(const uint16_t *from, int64_t count,
                                                         float *to) {
  int64_t i = HAS_WIDE_F16 ? widen_sixteens(from, count, to) : 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
  }
  return i;
}

__attribute__((target("f16c"))) static int64_t narrow_f16(const float *from, int64_t count,
                                                          uint16_t *to) {
  int64_t i = HAS_WIDE_F16 ? narrow_sixteens(from, count, to) : 0;
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128((__m128i *)(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}
#else
#define HAS_F16 true

static int64_t widen_f16(const uint16_t *from, int64_t count, float *to) {
  for (int64_t i = 0; i < count; i++) to[i] = ((const __fp16 *)from)[i];
  return count;
}

static int64_t narrow_f16(const float *from, int64_t count, uint16_t *to) {
  for (int64_t i = 0; i < count; i++) ((__fp16 *)to)[i] = (__fp16)from[i];
  return count;
}
#endif

MUON_VECTORIZED static void widen(const uint16_t *restrict from, muon_dtype type, int64_t count,
                                  float *restrict to) {
  if (type == MUON_BF16) {
    for (int64_t i = 0; i < count; i++) to[i] = muon_from_bf16(from[i]);
  } else {
    for (int64_t i = HAS_F16 ? widen_f16(from, count, to) : 0; i < count; i++)
      to[i] = muon_from_f16(from[i]);
  }
}

MUON_VECTORIZED static void narrow(const float *restrict from, muon_dtype type, int64_t count,
                                   uint16_t *restrict to) {
  if (type == MUON_BF16) {
    for (int64_t i = 0; i < count; i++) to[i] = muon_to_bf16(from[i]);
  } else {
    for (int64_t i = HAS_F16 ? narrow_f16(from, count, to) : 0; i < count; i++)
      to[i] = muon_to_f16(from[i]);
  }
}

const float *muon_run_load(const muon_view *view, int64_t row, int64_t col, int64_t count,
                           float *buffer) {
  const void *data = muon_view_at(view, row, col);
  const int64_t stride = view->col_stride;
  if (view->type == MUON_F32) {
    if (stride == 1) return data;
    for (int64_t i = 0; i < count; i++) buffer[i] = ((const float *)data)[i * stride];
    return buffer;
  }
  uint16_t halves[MUON_RUN];
  if (stride != 1) {
    for (int64_t i = 0; i < count; i++) halves[i] = ((const uint16_t *)data)[i * stride];
  }
  widen(stride == 1 ? data : halves, view->type, count, buffer);
  return buffer;
}

void muon_run_store(const muon_view *view, int64_t row, int64_t col, int64_t count,
                    const float *values) {
  void *data = muon_view_at(view, row, col);
  const int64_t stride = view->col_stride;
  if (view->type == MUON_F32 && stride == 1) {
    if (data != values) memcpy(data, values, (size_t)count * sizeof(float));
  } else if (view->type == MUON_F32) {
    for (int64_t i = 0; i < count; i++) ((float *)data)[i * stride] = values[i];
  } else if (stride == 1) {
    narrow(values, view->type, count, data);
  } else {
    uint16_t halves[MUON_RUN];
    narrow(values, view->type, count, halves);
    for (int64_t i = 0; i < count; i++) ((uint16_t *)data)[i * stride] = halves[i];
  }
}

/* Gradients come from main memory in small pages, at whose ends the processor's prefetcher stops.
 */
enum { PREFETCH_FLOATS = 2048, LINE_FLOATS = 16 };

MUON_VECTORIZED static void add_squares(double *restrict lanes, const float *restrict values,
                                        int64_t count) {
  double sums[MUON_PARTIAL_SUMS];
  memcpy(sums, lanes, sizeof sums);
  int64_t at = 0;
  for (; at + MUON_PARTIAL_SUMS <= count; at += MUON_PARTIAL_SUMS) {
    for (int i = 0; i < MUON_PARTIAL_SUMS; i += LINE_FLOATS)
      __builtin_prefetch(values + at + i + PREFETCH_FLOATS, 0, 2);
    for (int i = 0; i < MUON_PARTIAL_SUMS; i++) sums[i] += (double)values[at + i] * values[at + i];
  }
  memcpy(lanes, sums, sizeof sums);
  for (int i = 0; at + i < count; i++) lanes[i] += (double)values[at + i] * values[at + i];
}

void muon_squares_add(muon_squares *squares, const float *values, int64_t count) {
  add_squares(squares->lanes, values, count);
}

double muon_squares_total(const muon_squares *squares) {
  enum { WAYS = 8 }; /* sums that do not wait for each other */
  double s[WAYS] = {0};
  for (int i = 0; i < MUON_PARTIAL_SUMS; i += WAYS) {
    for (int way = 0; way < WAYS; way++) s[way] += squares->lanes[i + way];
  }
  return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}
