/* blend and measure on random regions, against element.h one element at a time. */
#include "device/momentum.h"
#include "support/fixture.h"

#define REGIONS 5

/* The same bytes on the host and on the device, and a view of each. */
typedef struct twin {
  muon_view host;
  muon_view device;
  char *host_base;
  char *device_base;
  int64_t bytes;
} twin;

static twin random_twin(muon_device *device, int64_t rows, int64_t cols) {
  const muon_dtype type = (muon_dtype)random_below(3);
  const int64_t step = 1 + random_below(4) / 3;
  const int64_t gap = random_below(2) * 3;
  const bool transposed = random_below(4) == 0;
  const int64_t ld = (transposed ? rows : cols) * step + gap;
  const int64_t offset = random_below(2);
  const int64_t elements = (transposed ? cols : rows) * ld + offset + 1;
  twin t = {.bytes = elements * muon_dtype_bytes(type)};
  t.host_base = host_memory(t.bytes);
  for (int64_t i = 0; i < elements; i++) {
    muon_store(t.host_base, type, i, ldexpf((float)random_uniform(-1, 1), 4 - (int)(i % 24)));
  }
  t.device_base = uploaded(device, t.host_base, t.bytes);
  t.host = t.device = (muon_view){NULL, type, transposed ? step : ld, transposed ? ld : step};
  t.host.data = t.host_base + offset * muon_dtype_bytes(type);
  t.device.data = t.device_base + offset * muon_dtype_bytes(type);
  return t;
}

static muon_region random_region(void) {
  static const int64_t shapes[][2] = {{1, 1},   {0, 5},    {7, 1},     {3, 17},
                                      {40, 33}, {2, 1100}, {300, 130}, {1, 70001}};
  const int64_t *shape = RANDOM_OF(shapes);
  return (muon_region){.rows = shape[0],
                       .cols = shape[1],
                       .from_scale = random_below(2) ? 1 : -0.37F,
                       .to_scale = random_below(2) ? 0 : 0.99F,
                       .index = random_below(2) * (INT64_C(0xFFFFFFF0) << random_below(2)),
                       .index_row_stride = shape[1] + random_below(2),
                       .index_col_stride = 1 + random_below(4) / 3,
                       .keyed = random_below(2),
                       .key = (uint64_t)random_below(INT64_C(1) << 46),
                       .tally = random_below(2)};
}

static int64_t offset_of(const muon_view *view, const muon_region *r, int64_t i) {
  return i / r->cols * view->row_stride + i % r->cols * view->col_stride;
}

static int64_t index_of(const muon_region *r, int64_t i) {
  return r->index + i / r->cols * r->index_row_stride + i % r->cols * r->index_col_stride;
}

static void blend_on_host(const muon_region *r, const muon_view *from, const muon_view *to) {
  for (int64_t i = 0; i < r->rows * r->cols; i++) {
    const int64_t at = offset_of(to, r, i);
    const float x = r->from.data ? muon_load(from->data, from->type, offset_of(from, r, i)) : 0;
    const float value =
        r->to_scale == 0
            ? r->from_scale * x
            : muon_blend(r->to_scale, muon_load(to->data, to->type, at), r->from_scale, x);
    if (r->keyed) {
      muon_store_stochastic(to->data, to->type, at, value, muon_random(r->key, index_of(r, i)));
    } else {
      muon_store(to->data, to->type, at, value);
    }
  }
}

ON_EACH_DEVICE(blend_gives_the_defined_bits_and_touches_nothing_else) {
  for (int seed = 0; seed < 40; seed++) {
    random_seed(seed);
    muon_region regions[REGIONS];
    twin to[REGIONS];
    for (int i = 0; i < REGIONS; i++) {
      muon_region *r = &regions[i];
      *r = random_region();
      const twin from = random_twin(device, r->rows, r->cols);
      to[i] = random_twin(device, r->rows, r->cols);
      if (random_below(8)) r->from = from.device;
      r->to = to[i].device;
      blend_on_host(r, &from.host, &to[i].host);
    }
    OK(device->table->blend(device, regions, REGIONS));
    for (int i = 0; i < REGIONS; i++) {
      const void *actual = downloaded(device, to[i].device_base, to[i].bytes);
      cr_assert(!memcmp(actual, to[i].host_base, (size_t)to[i].bytes), "seed %d, region %d", seed,
                i);
    }
    fixture_release();
  }
}

/* Its high half alone would be infinity. */
ON_EACH_DEVICE(a_signalling_nan_is_still_a_nan_in_a_bf16_weight_or_momentum) {
  enum { COUNT = 83 };
  uint32_t nans[COUNT];
  for (int i = 0; i < COUNT; i++) nans[i] = 0x7F800001U | (uint32_t)i << 31;
  const muon_view from = {uploaded(device, nans, sizeof nans), MUON_F32, COUNT, 1};
  for (int use = 0; use < 3; use++) {
    const uint16_t zeros[COUNT] = {0};
    const muon_view to = {uploaded(device, zeros, sizeof zeros), MUON_BF16, COUNT, 1};
    const muon_region move = {1, COUNT, from, to, 1, (float)use, .keyed = true};
    const muon_momentum_region advance = {
        MUON_MOMENTUM_ADVANCE, {1, 0, 1, .in_bf16 = true}, 1, COUNT, from, to};
    OK(use < 2 ? device->table->blend(device, &move, 1)
               : device->table->momentum(device, &advance, 1));
    const uint16_t *stored = downloaded(device, to.data, sizeof zeros);
    for (int i = 0; i < COUNT; i++)
      cr_assert(isnan(muon_from_bf16(stored[i])), "use %d, element %d", use, i);
  }
}

ON_EACH_DEVICE(measure_adds_squares_and_checksums) {
  for (int seed = 0; seed < 20; seed++) {
    random_seed(seed);
    muon_region regions[REGIONS];
    muon_tally expected[2] = {{1, 2, {5}}, {3, 4, {6}}};
    muon_tally *tallies = uploaded(device, expected, sizeof expected);
    for (muon_region *r = regions; r < regions + REGIONS; r++) {
      *r = random_region();
      const twin from = random_twin(device, r->rows, r->cols);
      r->from = from.device;
      for (int64_t i = 0; i < r->rows * r->cols; i++) {
        const float x = muon_load(from.host.data, from.host.type, offset_of(&from.host, r, i));
        expected[r->tally].squares += (double)x * x;
        if (r->keyed) expected[r->tally].checksum += muon_checksum(x, index_of(r, i));
        for (int k = 0; r->keyed && r->key && k < MUON_PROJECTIONS; k++) {
          expected[r->tally].projections[k] +=
              x * muon_projection_weight(muon_random(r->key, index_of(r, i)), k);
        }
      }
    }
    OK(device->table->measure(device, regions, REGIONS, tallies));
    const muon_tally *actual = downloaded(device, tallies, sizeof expected);
    for (int i = 0; i < 2; i++) {
      cr_assert(fabs(actual[i].squares / expected[i].squares - 1) < 1e-11, "seed %d", seed);
      cr_assert(actual[i].checksum == expected[i].checksum, "seed %d", seed);
      for (int k = 0; k < MUON_PROJECTIONS; k++) {
        const double error = actual[i].projections[k] - expected[i].projections[k];
        cr_assert(fabs(error) < 1e-10 * sqrt(expected[i].squares), "seed %d", seed);
      }
    }
    fixture_release();
  }
}

ON_EACH_DEVICE(measure_is_finite_exactly_when_the_elements_are) {
  float values[] = {3e38F, -3e38F, INFINITY, NAN};
  float *data = uploaded(device, values, sizeof values);
  muon_tally *tallies = uploaded(device, (muon_tally[3]){{0}}, 3 * sizeof(muon_tally));
  const muon_region regions[] = {
      {.rows = 1, .cols = 2, .from = {data, MUON_F32, 2, 1}},
      {.rows = 1, .cols = 1, .from = {data + 2, MUON_F32, 1, 1}, .tally = 1},
      {.rows = 1, .cols = 1, .from = {data + 3, MUON_F32, 1, 1}, .tally = 2}};
  OK(device->table->measure(device, regions, 3, tallies));
  const muon_tally *actual = downloaded(device, tallies, 3 * sizeof(muon_tally));
  cr_expect(actual[0].squares == 2.0 * values[0] * values[0]);
  cr_expect(!isfinite(actual[1].squares) && !isfinite(actual[2].squares));
}

ON_HOST(cpu, threads_share_regions) {
  muon_device *device = fixture_device(MUON_DEVICE_CPU, 3);
  blend_gives_the_defined_bits_and_touches_nothing_else(device);
  measure_adds_squares_and_checksums(device);
}
