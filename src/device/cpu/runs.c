/* Runs of a row, between any type and stride and dense fp32. */
#include "device/cpu/cpu.h"

MUON_VECTORIZED static void widen(const uint16_t *restrict from, muon_dtype type, int64_t count,
                                  float *restrict to) {
  if (type == MUON_BF16) {
    for (int64_t i = 0; i < count; i++) to[i] = muon_from_bf16(from[i]);
  } else {
    for (int64_t i = 0; i < count; i++) to[i] = muon_from_f16(from[i]);
  }
}

MUON_VECTORIZED static void narrow(const float *restrict from, muon_dtype type, int64_t count,
                                   uint16_t *restrict to) {
  if (type == MUON_BF16) {
    for (int64_t i = 0; i < count; i++) to[i] = muon_to_bf16(from[i]);
  } else {
    for (int64_t i = 0; i < count; i++) to[i] = muon_to_f16(from[i]);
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

MUON_VECTORIZED static void add_squares(double *restrict lanes, const float *restrict values,
                                        int64_t count) {
  int64_t at = 0;
  for (; at + MUON_LANES <= count; at += MUON_LANES) {
#pragma omp simd
    for (int i = 0; i < MUON_LANES; i++) lanes[i] += (double)values[at + i] * values[at + i];
  }
  for (int i = 0; at + i < count; i++) lanes[i] += (double)values[at + i] * values[at + i];
}

void muon_squares_add(muon_squares *squares, const float *values, int64_t count) {
  add_squares(squares->lanes, values, count);
}

double muon_squares_total(const muon_squares *squares) {
  double total = 0;
  for (int i = 0; i < MUON_LANES; i++) total += squares->lanes[i];
  return total;
}
