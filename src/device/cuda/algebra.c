/* The table through which the methods reach the CUDA kernels. */
#include "device/cuda/backend.h"

static int64_t spare_bytes(const muon_device *device, int64_t count, int64_t side, int64_t length,
                           bool single) {
  const int64_t products =
      muon_cuda_product_bytes(muon_cuda_of(device), count, side, length, single);
  const int64_t householder = muon_cuda_householder_bytes(side);
  return muon_round_up(muon_max(products, householder), MUON_ALIGNMENT);
}

const muon_algebra muon_cuda_algebra = {
    .leaf = MUON_CUDA_LEAF,
    .spare_bytes = spare_bytes,
    .prepare = muon_cuda_prepare,
    .product = muon_cuda_product,
    .apply_updates = muon_cuda_apply_updates,
    .both_products = muon_cuda_both_products,
    .combine = muon_cuda_combine,
    .audit = muon_cuda_audit,
    .sample = muon_cuda_sample,
    .correct = muon_cuda_correct,
    .inverse_cholesky = muon_cuda_inverse_cholesky,
    .shift = muon_cuda_shift,
    .householder = muon_cuda_householder,
    .reseed = muon_cuda_reseed,
    .weigh = muon_cuda_weigh,
};
