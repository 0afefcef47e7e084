/* Householder QR by cuSOLVER, which has no batched form and wants columns contiguous. Spare memory
 * holds the transposed matrix, the reflectors' factors and the status, then cuSOLVER's work if the
 * device's workspace is too small for it. */
#include "device/cuda/backend.h"

#include <cusolverDn.h>

#define SOLVER_TRY(call)                                                                           \
  do {                                                                                             \
    const cusolverStatus_t result = (call);                                                        \
    MUON_CHECK(result == CUSOLVER_STATUS_SUCCESS, MUON_ERROR_DEVICE, "%s: status %d", #call,       \
               (int)result);                                                                       \
  } while (0)

static int64_t own_bytes(int64_t n) { return muon_round_up(4 * (n * n + n + 1), MUON_ALIGNMENT); }

static muon_status count_work(const muon_cuda *cuda, int n, int *floats) {
  float *unread = cuda->workspace;
  int to_factor = 0;
  int to_form = 0;
  SOLVER_TRY(cusolverDnSgeqrf_bufferSize(cuda->solver, n, n, unread, n, &to_factor));
  SOLVER_TRY(cusolverDnSorgqr_bufferSize(cuda->solver, n, n, n, unread, n, unread, &to_form));
  *floats = (int)muon_max(to_factor, to_form);
  return MUON_OK;
}

static int64_t extra_bytes(int floats) {
  return 4LL * floats > MUON_CUDA_WORKSPACE_BYTES ? 4LL * floats : 0;
}

/* A size that cuSOLVER refuses is reported if this rare path is ever taken. */
int64_t muon_cuda_householder_bytes(const muon_cuda *cuda, int64_t side) {
  int floats = 0;
  return own_bytes(side) + (count_work(cuda, (int)side, &floats) ? 0 : extra_bytes(floats));
}

static muon_status copy(muon_device *device, int64_t n, muon_view to, muon_view from) {
  const muon_region region = {.rows = n, .cols = n, .from = from, .to = to, .from_scale = 1};
  return muon_cuda_blend(device, &region, 1);
}

muon_status muon_cuda_householder(const muon_work *work, const muon_stack *a) {
  const muon_cuda *cuda = muon_cuda_of(work->device);
  const int n = (int)a->rows;
  int floats = 0;
  MUON_TRY(count_work(cuda, n, &floats));
  MUON_CHECK(own_bytes(n) + extra_bytes(floats) <= work->spare_bytes, MUON_ERROR_MEMORY,
             "a QR of side %d does not fit in %ld spare bytes", n, work->spare_bytes);
  float *matrix = work->spare;
  float *factors = matrix + (int64_t)n * n;
  int *info = (int *)(factors + n);
  float *scratch = extra_bytes(floats) ? matrix + own_bytes(n) / 4 : cuda->workspace;
  const muon_view by_columns = {matrix, MUON_F32, 1, n};
  SOLVER_TRY(cusolverDnSetStream(cuda->solver, work->device->stream));
  for (int64_t i = 0; i < work->count; i++) {
    const muon_view by_rows = {(float *)a->data + i * a->stride, MUON_F32, a->ld, 1};
    MUON_TRY(copy(work->device, n, by_columns, by_rows));
    SOLVER_TRY(cusolverDnSgeqrf(cuda->solver, n, n, matrix, n, factors, scratch, floats, info));
    SOLVER_TRY(cusolverDnSorgqr(cuda->solver, n, n, n, matrix, n, factors, scratch, floats, info));
    MUON_TRY(copy(work->device, n, by_rows, by_columns));
  }
  return MUON_OK;
}
