/* Passes over an fp16 update on AVX-512, which convert it in registers. They stand in for the
 * portable loops of update.c and regions.c, whose conversions through a buffer take as long again.
 * That shows beside the method's arithmetic when a matrix's short side is about 100. */
#ifdef __x86_64__
#include "device/cpu/avx512.h"

MUON_UNROLLED __m512 load_halves(const uint16_t *from, __mmask16 used) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(used, from));
}

/* Runs `statement` for each vector of `count` elements, with its offset `at` and its lanes `used`.
 * Whole vectors need no mask. */
#define EACH_VECTOR(count, statement)                                                              \
  do {                                                                                             \
    int64_t at = 0;                                                                                \
    for (const __mmask16 used = 0xFFFF; at + MUON_VECTOR <= (count); at += MUON_VECTOR)            \
      (statement);                                                                                 \
    for (const __mmask16 used = muon_first_lanes((count)-at); at < (count); at = (count))          \
      (statement);                                                                                 \
  } while (0)

/* The sums take turns, so that an addition does not wait for the one before it. */
MUON_UNROLLED void add_in_turn(__m512 values, __m512 sums[2]) {
  const __m512 sum = _mm512_fmadd_ps(values, values, sums[0]);
  sums[0] = sums[1];
  sums[1] = sum;
}

/* A strip of columns jumps from row to row, which the processor's prefetcher does not follow. */
#define ROWS_AHEAD 4

MUON_UNROLLED void add_to_columns(const uint16_t *from, int64_t stride, __mmask16 used,
                                  float *sums) {
  __builtin_prefetch(from + ROWS_AHEAD * stride);
  const __m512 values = load_halves(from, used);
  _mm512_mask_storeu_ps(sums, used,
                        _mm512_fmadd_ps(values, values, _mm512_maskz_loadu_ps(used, sums)));
}

MUON_AVX512 void muon_halves_add_squares(const muon_view *update, muon_rectangle area,
                                         bool by_columns, float *sums) {
  const int64_t stride = update->row_stride;
  const uint16_t *from = muon_view_at(update, area.row, area.col);
  for (int64_t row = 0; row < area.rows; row++, from += stride) {
    if (by_columns) {
      EACH_VECTOR(area.cols, add_to_columns(from + at, stride, used, sums + at));
    } else {
      __m512 own[2] = {0};
      EACH_VECTOR(area.cols, add_in_turn(load_halves(from + at, used), own));
      sums[row] += _mm512_reduce_add_ps(own[0] + own[1]);
    }
  }
}

/* A row of muon_halves_move(). */
typedef struct moving_row {
  uint16_t *update;
  int64_t update_stride;
  float *weight;
  const float *column_factors;
  float row_factor;
  float decay;
  float rate;
  int64_t ahead; /* from an element of the weight to the one that is fetched meanwhile */
} moving_row;

typedef enum scaling { UNSCALED, BY_ROWS, BY_COLUMNS } scaling;

MUON_UNROLLED void move_vector(const moving_row *r, scaling lines, bool moves, bool cautious,
                               int64_t at, __mmask16 used) {
  if (lines == BY_COLUMNS) __builtin_prefetch(r->update + at + ROWS_AHEAD * r->update_stride);
  __m512 update = load_halves(r->update + at, used);
  if (lines != UNSCALED) {
    update *= lines == BY_ROWS ? _mm512_set1_ps(r->row_factor)
                               : _mm512_maskz_loadu_ps(used, r->column_factors + at);
    const __m256i rounded = _mm512_cvtps_ph(update, _MM_FROUND_TO_NEAREST_INT);
    if (!moves) _mm256_mask_storeu_epi16(r->update + at, used, rounded);
    update = _mm512_cvtph_ps(rounded);
  }
  if (!moves) return;
  __builtin_prefetch(r->weight + at + r->ahead, 0, 2);
  const __m512 weight = _mm512_maskz_loadu_ps(used, r->weight + at);
  /* As muon_cautious_scale() and muon_blend(). */
  const __mmask16 decays =
      cautious ? _mm512_cmp_ps_mask(weight * update, _mm512_setzero_ps(), _CMP_GE_OQ) : 0xFFFF;
  const __m512 kept = _mm512_mask_mul_ps(weight, decays, weight, _mm512_set1_ps(r->decay));
  _mm512_mask_storeu_ps(r->weight + at, used, kept + r->rate * update);
}

MUON_UNROLLED void move_rows(const muon_region *region, muon_rectangle area, const float *factors,
                             scaling lines, bool moves, bool cautious) {
  const int64_t update_stride = region->from.row_stride, weight_stride = region->to.row_stride;
  moving_row r = {muon_view_at(&region->from, area.row, area.col),
                  update_stride,
                  moves ? muon_view_at(&region->to, area.row, area.col) : NULL,
                  factors,
                  .decay = region->to_scale,
                  .rate = region->from_scale,
                  .ahead = area.cols > MUON_AHEAD || area.rows == 1
                               ? MUON_AHEAD
                               : MUON_AHEAD / area.cols * weight_stride};
  for (int64_t row = 0; row < area.rows; row++) {
    if (lines == BY_ROWS) r.row_factor = factors[row];
    EACH_VECTOR(area.cols, move_vector(&r, lines, moves, cautious, at, used));
    r.update += update_stride;
    if (moves) r.weight += weight_stride;
  }
}

MUON_UNROLLED void move_scaled(const muon_region *region, muon_rectangle area, const float *factors,
                               scaling lines) {
  if (!region->to.data) {
    move_rows(region, area, factors, lines, false, false);
  } else if (region->cautious) {
    move_rows(region, area, factors, lines, true, true);
  } else {
    move_rows(region, area, factors, lines, true, false);
  }
}

MUON_AVX512 void muon_halves_move(const muon_region *region, muon_rectangle area,
                                  const float *factors, bool by_columns) {
  if (!factors) {
    move_scaled(region, area, NULL, UNSCALED);
  } else if (by_columns) {
    move_scaled(region, area, factors, BY_COLUMNS);
  } else {
    move_scaled(region, area, factors, BY_ROWS);
  }
}

MUON_UNROLLED __m512d widened(__m512 values, int half) {
  return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(values, 1) : _mm512_castps512_ps256(values));
}

/* Each kind of sum has a vector for each half of the floats. */
MUON_UNROLLED void add_products(__m512 a, __m512 b, __m512d sums[2]) {
  for (int half = 0; half < 2; half++)
    sums[half] = _mm512_fmadd_pd(widened(a, half), widened(b, half), sums[half]);
}

MUON_UNROLLED void add_squares(__m512 a, __m512d sums[2]) { add_products(a, a, sums); }

MUON_UNROLLED void add_pair(const void *weights, muon_dtype type, const uint16_t *updates,
                            int64_t at, __mmask16 used, __m512d sums[3][2]) {
  const char *from = (const char *)weights + at * muon_dtype_bytes(type);
  __builtin_prefetch(from + MUON_AHEAD * muon_dtype_bytes(type), 0, 2);
  const __m512 weight = type == MUON_F32
                            ? _mm512_maskz_loadu_ps(used, from)
                            : (__m512)_mm512_slli_epi32(
                                  _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(used, from)), 16);
  const __m512 update = load_halves(updates + at, used);
  add_squares(weight, sums[0]);
  add_products(weight, update, sums[1]);
  add_squares(update, sums[2]);
}

MUON_AVX512 muon_tally muon_halves_measure(const muon_region *region, muon_rectangle area) {
  __m512d sums[3][2] = {0};
  for (int64_t row = area.row; row < area.row + area.rows; row++) {
    const void *weight = region->from.data ? muon_view_at(&region->from, row, area.col) : NULL;
    const uint16_t *update = muon_view_at(&region->to, row, area.col);
    if (!weight) {
      EACH_VECTOR(area.cols, add_squares(load_halves(update + at, used), sums[2]));
    } else if (region->from.type == MUON_F32) {
      EACH_VECTOR(area.cols, add_pair(weight, MUON_F32, update, at, used, sums));
    } else {
      EACH_VECTOR(area.cols, add_pair(weight, MUON_BF16, update, at, used, sums));
    }
  }
  muon_tally tally = {_mm512_reduce_add_pd(sums[0][0] + sums[0][1])};
  tally.projections[MUON_PAIR_PRODUCT] = _mm512_reduce_add_pd(sums[1][0] + sums[1][1]);
  tally.projections[MUON_PAIR_SQUARES] = _mm512_reduce_add_pd(sums[2][0] + sums[2][1]);
  return tally;
}
#endif
