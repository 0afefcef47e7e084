/* The judge of judge.cuh as a launch of its own, for all but the Hopper product of halves. */
#include "device/cuda/judge.cuh"

namespace {

struct judging {
  muon_delivery delivery;
  muon_stack factor; /* of no rows, if there is none */
  double *squares;
  int32_t *flags;
};

/* One block for each matrix. It is slow to zero a factor, but that is rare and the repair is
 * slower. */
__global__ void __launch_bounds__(THREADS) judge_kernel(const __grid_constant__ judging j) {
  const int64_t matrix = blockIdx.x;
  __shared__ int32_t flags;
  if (threadIdx.x == 0) flags = judge_matrix(j.delivery, j.squares, j.flags, matrix);
  __syncthreads();
  if (j.factor.rows == 0 || !muon_has_failed(flags)) return;
  for_each_octet(j.factor.rows, j.factor.cols, 0, 1, [&](int64_t row, int64_t col, int) {
    store(span_of(j.factor, matrix, row, col), octet{});
  });
}

} // namespace

muon_status muon_cuda_judge(const muon_work *work, const muon_delivery *delivery,
                            const muon_stack *factor) {
  const judging j = {*delivery, factor ? *factor : muon_stack{},
                     muon_cuda_of(work->device)->board->squares, work->flags};
  return launch(work->device, {"judge", 0, false}, judge_kernel, work->count, j);
}
