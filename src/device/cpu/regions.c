/* blend and measure. Regions are cut into parts by their shapes alone, and tallies are added in the
 * parts' order, so the number of threads changes no bit. */
#include "device/cpu/cpu.h"

#define PART_ELEMENTS 32768
#define WAVE_PARTS 256

typedef struct part {
  const muon_region *region;
  muon_rectangle area; /* of the region after tidy() */
  muon_tally tally;
} part;

#define SWAP(a, b)                                                                                 \
  do {                                                                                             \
    const int64_t swapped = (a);                                                                   \
    (a) = (b);                                                                                     \
    (b) = swapped;                                                                                 \
  } while (0)

/* The same elements, with rows as long and as dense as they can be. */
static muon_region tidy(const muon_region *region) {
  muon_region r = *region;
  const muon_view *lead = r.to.data ? &r.to : &r.from;
  if (r.cols == 1 || (r.rows > 1 && lead->row_stride == 1 && lead->col_stride != 1)) {
    SWAP(r.rows, r.cols);
    SWAP(r.from.row_stride, r.from.col_stride);
    SWAP(r.to.row_stride, r.to.col_stride);
    SWAP(r.index_row_stride, r.index_col_stride);
  }
  if ((!r.from.data || r.from.row_stride == r.cols * r.from.col_stride) &&
      (!r.to.data || r.to.row_stride == r.cols * r.to.col_stride) &&
      (!r.keyed || r.index_row_stride == r.cols * r.index_col_stride)) {
    r.cols *= r.rows;
    r.rows = 1;
  }
  return r;
}

static int64_t index_at(const muon_region *r, int64_t row, int64_t col) {
  return r->index + row * r->index_row_stride + col * r->index_col_stride;
}

/* `out` may be `to` or `from`. */
MUON_VECTORIZED static void mix(float to_scale, const float *to, float from_scale,
                                const float *from, bool cautious, int64_t count, float *out) {
  if (cautious) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
      out[i] =
          muon_blend(muon_cautious_scale(to_scale, to[i], from[i]), to[i], from_scale, from[i]);
  } else if (to) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = muon_blend(to_scale, to[i], from_scale, from[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = from_scale * from[i];
  }
}

MUON_VECTORIZED static void round_keyed(const float *restrict values, int64_t count,
                                        muon_dtype type, uint64_t key, int64_t index,
                                        int64_t index_stride, uint16_t *restrict out) {
  uint32_t random[MUON_RUN];
  for (int64_t i = 0; i < count; i++) random[i] = muon_random(key, index + i * index_stride);
  if (type == MUON_BF16) {
    for (int64_t i = 0; i < count; i++) out[i] = muon_to_bf16_stochastic(values[i], random[i]);
  } else {
    for (int64_t i = 0; i < count; i++) out[i] = muon_to_f16_stochastic(values[i], random[i]);
  }
}

static void store_keyed(const muon_region *r, int64_t row, int64_t col, int64_t count,
                        const float *values) {
  uint16_t halves[MUON_RUN];
  uint16_t *to = muon_view_at(&r->to, row, col);
  const int64_t stride = r->to.col_stride;
  round_keyed(values, count, r->to.type, r->key, index_at(r, row, col), r->index_col_stride,
              stride == 1 ? to : halves);
  for (int64_t i = 0; stride != 1 && i < count; i++) to[i * stride] = halves[i];
}

static void blend_run(const muon_region *r, int64_t row, int64_t col, int64_t count) {
  static const float zeros[MUON_RUN];
  _Alignas(64) float from_buffer[MUON_RUN];
  _Alignas(64) float to_buffer[MUON_RUN];
  const float *from = r->from.data ? muon_run_load(&r->from, row, col, count, from_buffer) : zeros;
  const float *to =
      r->to_scale != 0 || r->cautious ? muon_run_load(&r->to, row, col, count, to_buffer) : NULL;
  float *out = muon_run_target(&r->to, row, col, to_buffer);
  mix(r->to_scale, to, r->from_scale, from, r->cautious, count, out);
  if (r->keyed && r->to.type != MUON_F32) {
    store_keyed(r, row, col, count, out);
  } else {
    muon_run_store(&r->to, row, col, count, out);
  }
}

static muon_status blend_part(muon_cpu *worker, int64_t index, void *context) {
  const part *p = (part *)context + index;
  const muon_region r = tidy(p->region);
  if (muon_halves_can_move(worker, &r)) {
    muon_halves_move(&r, p->area, NULL, false);
    return MUON_OK;
  }
  const int64_t end = p->area.col + p->area.cols;
  for (int64_t row = p->area.row; row < p->area.row + p->area.rows; row++) {
    for (int64_t col = p->area.col; col < end; col += MUON_RUN) {
      blend_run(&r, row, col, muon_min(MUON_RUN, end - col));
    }
  }
  return MUON_OK;
}

MUON_VECTORIZED static uint64_t checksum(const float *values, int64_t count, int64_t index,
                                         int64_t index_stride) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; i++) sum += muon_checksum(values[i], index + i * index_stride);
  return sum;
}

MUON_VECTORIZED static void project(const float *values, int64_t count, uint64_t key, int64_t index,
                                    int64_t index_stride, double *projections) {
  uint32_t random[MUON_RUN];
  for (int64_t i = 0; i < count; i++) random[i] = muon_random(key, index + i * index_stride);
  for (int k = 0; k < MUON_PROJECTIONS; k++) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += values[i] * muon_projection_weight(random[i], k);
    projections[k] += sum;
  }
}

MUON_VECTORIZED static void add_pairs(const float *restrict from, const float *restrict to,
                                      int64_t count, double *sums) {
  double product = 0;
  double squares = 0;
#pragma omp simd simdlen(16) reduction(+ : product, squares)
  for (int64_t i = 0; i < count; i++) {
    product += (double)from[i] * to[i];
    squares += (double)to[i] * to[i];
  }
  sums[MUON_PAIR_PRODUCT] += product;
  sums[MUON_PAIR_SQUARES] += squares;
}

static muon_status measure_part(muon_cpu *worker, int64_t index, void *context) {
  static const float zeros[MUON_RUN];
  _Alignas(64) float buffer[MUON_RUN];
  _Alignas(64) float second[MUON_RUN];
  part *p = (part *)context + index;
  const muon_region r = tidy(p->region);
  const bool suits = !r.from.data || (r.from.type != MUON_F16 && r.from.col_stride == 1);
  if (muon_halves_suit(worker, &r.to) && suits && !r.keyed) {
    p->tally = muon_halves_measure(&r, p->area);
    return MUON_OK;
  }
  const int64_t end = p->area.col + p->area.cols;
  muon_squares squares = {0};
  muon_tally tally = {0};
  for (int64_t row = p->area.row; row < p->area.row + p->area.rows; row++) {
    for (int64_t col = p->area.col; col < end; col += MUON_RUN) {
      const int64_t count = muon_min(MUON_RUN, end - col);
      const float *values = r.from.data ? muon_run_load(&r.from, row, col, count, buffer) : zeros;
      muon_squares_add(&squares, values, count);
      if (r.to.data)
        add_pairs(values, muon_run_load(&r.to, row, col, count, second), count, tally.projections);
      if (!r.keyed) continue;
      const int64_t first = index_at(&r, row, col);
      tally.checksum += checksum(values, count, first, r.index_col_stride);
      if (r.key) project(values, count, r.key, first, r.index_col_stride, tally.projections);
    }
  }
  tally.squares = muon_squares_total(&squares);
  p->tally = tally;
  return MUON_OK;
}

typedef struct wave {
  muon_device *device;
  muon_tally *tallies; /* NULL: blend */
  int64_t count;
  int64_t elements;
  part parts[WAVE_PARTS];
} wave;

static muon_status run_wave(wave *w) {
  const muon_loop loop = {.count = w->count,
                          .flops = MUON_FLOPS_PER_ELEMENT * (double)w->elements,
                          .subnormals = true,
                          .body = w->tallies ? measure_part : blend_part,
                          .context = w->parts};
  MUON_TRY(muon_cpu_for(w->device, &loop));
  for (int64_t i = 0; w->tallies && i < w->count; i++) {
    muon_tally_add(&w->tallies[w->parts[i].region->tally], &w->parts[i].tally);
  }
  w->count = w->elements = 0;
  return MUON_OK;
}

static muon_status add_region(wave *w, const muon_region *region) {
  if (region->rows == 0 || region->cols == 0) return MUON_OK;
  const muon_region r = tidy(region);
  /* Narrow parts let a transposed source reuse its cache lines from row to row. */
  const bool crossed = r.rows > 1 && r.from.data && r.from.col_stride != 1;
  const int64_t cols = muon_min(r.cols, crossed ? 128 : PART_ELEMENTS);
  const int64_t rows = PART_ELEMENTS / cols;
  for (int64_t row = 0; row < r.rows; row += rows) {
    for (int64_t col = 0; col < r.cols; col += cols) {
      const muon_rectangle area = {row, col, muon_min(rows, r.rows - row),
                                   muon_min(cols, r.cols - col)};
      w->parts[w->count++] = (part){.region = region, .area = area};
      w->elements += area.rows * area.cols;
      if (w->count == WAVE_PARTS) MUON_TRY(run_wave(w));
    }
  }
  return MUON_OK;
}

static muon_status walk(muon_device *device, const muon_region *regions, int64_t count,
                        muon_tally *tallies) {
  wave w;
  w.device = device;
  w.tallies = tallies;
  w.count = w.elements = 0;
  for (int64_t i = 0; i < count; i++) MUON_TRY(add_region(&w, &regions[i]));
  return run_wave(&w);
}

muon_status muon_cpu_blend(muon_device *device, const muon_region *regions, int64_t count) {
  return walk(device, regions, count, NULL);
}

muon_status muon_cpu_measure(muon_device *device, const muon_region *regions, int64_t count,
                             muon_tally *tallies) {
  return walk(device, regions, count, tallies);
}
