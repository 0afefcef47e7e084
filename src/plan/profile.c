/* The built-in profiles, and the time of one matrix by the formula or from measured samples. */
#include "plan/profile.h"

#include <math.h>

/* For each element: reading the gradient, and writing the method's input and the update. */
#define INPUT_AND_UPDATE_BYTES 8

#define PCIE_BYTES 50e9 /* four fifths of the peak of 16 lanes of PCIe 5 */

/* The GPUs' figures are estimates: two thirds of the vendor's dense peak, four fifths of the peak
 * of memory and links. Products at about fp32 take three 16-bit ones. The Cholesky factor's time
 * is what tests/gpu/predict gives for an H100. */
#define GPU(half_flops, memory_bytes, node_bytes, network_bytes)                                   \
  {                                                                                                \
    .device = MUON_DEVICE_CUDA, .half_flops_per_second = (half_flops),                             \
    .full_flops_per_second = (half_flops) / 3, .memory_bytes_per_second = (memory_bytes),          \
    .node_bytes_per_second = (node_bytes), .network_bytes_per_second = (network_bytes),            \
    .host_bytes_per_second = PCIE_BYTES, .hashes_per_second = 1e12, .overlap = 0.9,                \
    .latency_seconds = 30e-6, .batch_seconds = 50e-6, .cholesky_seconds_per_row = 0.22e-6          \
  }

static const struct {
  const char *name;
  muon_profile profile;
} built_in[] = {
    {"cpu",
     {.device = MUON_DEVICE_CPU,
      .half_flops_per_second = 400e9,
      .full_flops_per_second = 200e9,
      .memory_bytes_per_second = 40e9,
      .node_bytes_per_second = 4e9,
      .network_bytes_per_second = 1.2e9,
      .host_bytes_per_second = PCIE_BYTES,
      .hashes_per_second = 2e9,
      .overlap = 0, /* MPI moves data only inside its calls, on the core that computes */
      .latency_seconds = 10e-6,
      .batch_seconds = 2e-6}},
    {"h100", GPU(650e12, 2.7e12, 360e9, 40e9)},
    {"a100", GPU(210e12, 1.6e12, 240e9, 20e9)},
    {"h200", GPU(650e12, 3.8e12, 360e9, 40e9)},
    {"b200", GPU(1500e12, 6.2e12, 720e9, 40e9)},
};

muon_profile muon_profile_default(muon_device_kind device) {
  muon_profile profile =
      muon_profile_built_in(device == MUON_DEVICE_CUDA ? MUON_PROFILE_H100 : MUON_PROFILE_CPU);
  profile.device = device;
  return profile;
}

const char *muon_profile_name(int32_t index) {
  return index < (int32_t)(sizeof built_in / sizeof *built_in) ? built_in[index].name : NULL;
}

muon_profile muon_profile_built_in(int32_t index) { return built_in[index].profile; }

/* Seconds per FLOP at short side `n`, or 0 if nothing was measured. What is not a product weighs
 * 1/n, so that is the axis to interpolate on. No logarithm: ranks must agree to the bit. */
static double seconds_per_flop(const double rates[MUON_PROFILE_SIDES][2], int aspect, int64_t n) {
  int32_t below = -1, above = -1;
  for (int32_t i = 0; i < MUON_PROFILE_SIDES && above < 0; i++) {
    if (rates[i][aspect] > 0) *(muon_profile_side(i) < n ? &below : &above) = i;
  }
  if (below < 0 && above < 0) return 0;
  if (below < 0) return (double)muon_profile_side(above) / (double)n / rates[above][aspect];
  if (above < 0) return 1 / rates[below][aspect];
  const double low = 1 / (double)muon_profile_side(below);
  const double weight = (low - 1 / (double)n) / (low - 1 / (double)muon_profile_side(above));
  return (1 - weight) / rates[below][aspect] + weight / rates[above][aspect];
}

static double flops_at(const muon_recipe *recipe, int64_t n, int64_t aspect) {
  muon_recipe sample = *recipe;
  sample.rows = n;
  sample.cols = n * aspect;
  return muon_recipe_flops(&sample).total;
}

double muon_profile_batch_seconds(const muon_profile *profile, const muon_recipe *recipe) {
  const int64_t factored =
      recipe->method == MUON_METHOD_GRAM_RATIONAL ? muon_min(recipe->rows, recipe->cols) : 0;
  return profile->batch_seconds + (double)factored * profile->cholesky_seconds_per_row;
}

double muon_profile_seconds(const muon_profile *profile, const muon_recipe *recipe,
                            bool with_momentum) {
  const int64_t n = muon_min(recipe->rows, recipe->cols);
  const double byte = (double)(recipe->rows * recipe->cols) / profile->memory_bytes_per_second;
  const double momentum = MUON_MOMENTUM_PASS_BYTES * byte;
  const muon_flops flops = muon_recipe_flops(recipe);
  const double square = seconds_per_flop(profile->measured_flops_per_second[recipe->method], 0, n);
  const double oblong = seconds_per_flop(profile->measured_flops_per_second[recipe->method], 1, n);
  if (square > 0 && oblong > 0) {
    /* At one short side, time is affine in the FLOPs. The floors keep noise in the samples from
     * making a matrix free. */
    const double few = flops_at(recipe, n, 1), many = flops_at(recipe, n, MUON_PROFILE_ASPECT);
    const double slope = (many * oblong - few * square) / (many - few);
    const double seconds = few * square + (flops.total - few) * fmax(slope, oblong / 4);
    return with_momentum ? seconds : fmax(seconds - momentum, seconds / 2);
  }
  return flops.half / profile->half_flops_per_second +
         (flops.total - flops.half) / profile->full_flops_per_second +
         INPUT_AND_UPDATE_BYTES * byte + (with_momentum ? momentum : 0);
}
