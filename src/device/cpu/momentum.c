/* The CPU's side of device/momentum.h. */
#include "device/cpu/cpu.h"

#define PART_ELEMENTS 32768
#define WAVE_PARTS 256

typedef struct part {
  const muon_momentum_region *region;
  muon_rectangle area;
} part;

typedef struct findings {
  uint32_t largest;
  uint32_t moving;
} findings;

/* `to` may be `from`. */
MUON_VECTORIZED static void advance_bf16(muon_momentum_rates rates, const float *restrict gradient,
                                         const uint16_t *from, uint32_t index, uint32_t step,
                                         int64_t count, uint16_t *to, float *restrict advanced) {
#pragma omp simd linear(index : step)
  for (int32_t i = 0; i < (int32_t)count; i++) {
    advanced[i] = muon_advance_bf16(rates, rates.gradient_scale * gradient[i],
                                    muon_from_bf16(from[i]), index);
    index += step;
    to[i] = (uint16_t)(muon_bits(advanced[i]) >> 16);
  }
}

float *muon_cpu_advance_bf16(const muon_momentum_region *r, const float *gradient,
                             muon_rectangle run, float *advanced) {
  uint16_t halves[MUON_RUN];
  const int64_t stride = r->momentum.col_stride;
  const bool stores = r->stage == MUON_MOMENTUM_ADVANCE;
  if (muon_is_one_line(&r->momentum, run) && r->index_row_stride == run.cols * r->index_col_stride)
    run.cols *= run.rows, run.rows = 1;
  for (int64_t row = 0; row < run.rows; row++) {
    uint16_t *kept = muon_view_at(&r->momentum, run.row + row, run.col);
    for (int64_t i = 0; stride != 1 && i < run.cols; i++) halves[i] = kept[i * stride];
    advance_bf16(r->rates, gradient + row * run.cols, stride == 1 ? kept : halves,
                 (uint32_t)muon_momentum_index(r, run.row + row, run.col),
                 (uint32_t)r->index_col_stride, run.cols, stride == 1 && stores ? kept : halves,
                 advanced + row * run.cols);
    for (int64_t i = 0; stride != 1 && stores && i < run.cols; i++) kept[i * stride] = halves[i];
  }
  return advanced;
}

MUON_VECTORIZED static void form_run(muon_momentum_rates rates, bool advance, float scale,
                                     const float *restrict gradient, float *restrict momentum,
                                     int64_t count, float *restrict x, findings *found) {
  uint32_t largest = found->largest, moving = found->moving;
  for (int64_t i = 0; i < count; i++) {
    const float g = rates.gradient_scale * gradient[i];
    const float value = muon_input_element(rates, advance, g, &momentum[i]);
    moving |= muon_magnitude_bits(g);
    largest = muon_magnitude_bits(value) > largest ? muon_magnitude_bits(value) : largest;
    x[i] = scale * value;
  }
  *found = (findings){largest, moving};
}

MUON_VECTORIZED static void unscale(const float *from, float scale, int64_t count, float *to) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) to[i] = scale * from[i];
}

static void visit_run(const muon_momentum_region *r, float scale, int64_t row, int64_t col,
                      int64_t count, findings *found) {
  static const float zeros[MUON_RUN];
  _Alignas(64) float buffers[3][MUON_RUN];
  const bool samples = r->stage == MUON_MOMENTUM_SAMPLE;
  const bool stores = r->x.data && !samples;
  const float *g =
      r->gradient.data ? muon_run_load(&r->gradient, row, col, count, buffers[0]) : zeros;
  float *x = stores ? muon_run_target(&r->x, row, col, buffers[1]) : buffers[1];
  if (r->stage == MUON_MOMENTUM_RECEIVE) {
    unscale(g, scale, count, x);
  } else {
    const bool advance = r->stage != MUON_MOMENTUM_RESCALE;
    const bool rounds = advance && r->rates.in_bf16;
    float *momentum =
        rounds ? muon_cpu_advance_bf16(r, g, (muon_rectangle){row, col, 1, count}, buffers[2])
               : (float *)muon_run_load(&r->momentum, row, col, count, buffers[2]);
    if (samples) momentum = memmove(buffers[2], momentum, (size_t)count * sizeof *momentum);
    form_run(r->rates, advance && !rounds, scale, g, momentum, count, x, found);
    if (r->stage == MUON_MOMENTUM_ADVANCE && !rounds)
      muon_run_store(&r->momentum, row, col, count, momentum);
  }
  if (stores) muon_run_store(&r->x, row, col, count, x);
}

static void raise_to(uint32_t *largest, uint32_t value) {
#pragma omp critical(muon_input_note)
  *largest = value > *largest ? value : *largest;
}

static muon_status visit_part(muon_cpu *worker, int64_t index, void *context) {
  (void)worker;
  const part *p = (const part *)context + index;
  const muon_momentum_region *r = p->region;
  findings found = {0};
  if (r->stage == MUON_MOMENTUM_SAMPLE) {
    for (int64_t s = 0; s < MUON_MOMENTUM_SAMPLES; s++) {
      const int64_t col = muon_sample_col(s, r->cols);
      visit_run(r, 1, muon_sample_row(s, r->rows), col, muon_min(8, r->cols - col), &found);
    }
    raise_to(&r->note->sampled, found.largest);
    return MUON_OK;
  }
  const float scale = muon_input_scale(r);
  const int64_t end = p->area.col + p->area.cols;
  for (int64_t row = p->area.row; row < p->area.row + p->area.rows; row++) {
    for (int64_t col = p->area.col; col < end; col += MUON_RUN)
      visit_run(r, scale, row, col, muon_min(MUON_RUN, end - col), &found);
  }
  if (r->stage == MUON_MOMENTUM_RECEIVE) found.moving = (uint32_t)r->note->moving;
  if (r->stage == MUON_MOMENTUM_ADVANCE && r->note) raise_to(&r->note->largest, found.largest);
  if (r->moving && found.moving) __atomic_store_n(r->moving, 1, __ATOMIC_RELAXED);
  return MUON_OK;
}

muon_status muon_cpu_momentum(muon_device *device, const muon_momentum_region *regions,
                              int64_t count) {
  part parts[WAVE_PARTS];
  /* Subnormals are flushed, as in muon_cpu_prepare(), whose bits these must be. */
  muon_loop loop = {.body = visit_part, .context = parts};
  for (const muon_momentum_region *r = regions; r < regions + count; r++) {
    if (r->stage == MUON_MOMENTUM_RESCALE && muon_input_guess_stands(r->note)) continue;
    const bool whole = r->stage == MUON_MOMENTUM_SAMPLE;
    const int64_t cols = whole ? r->cols : muon_min(r->cols, PART_ELEMENTS);
    const int64_t rows = whole ? r->rows : PART_ELEMENTS / cols;
    for (int64_t row = 0; row < r->rows; row += rows) {
      for (int64_t col = 0; col < r->cols; col += cols) {
        const muon_rectangle area = {row, col, muon_min(rows, r->rows - row),
                                     muon_min(cols, r->cols - col)};
        parts[loop.count++] = (part){r, area};
        loop.flops += MUON_FLOPS_PER_ELEMENT * (double)(area.rows * area.cols);
        if (loop.count < WAVE_PARTS) continue;
        MUON_TRY(muon_cpu_for(device, &loop));
        loop = (muon_loop){.body = visit_part, .context = parts};
      }
    }
  }
  return muon_cpu_for(device, &loop);
}
