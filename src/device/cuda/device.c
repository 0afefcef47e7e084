/* The CUDA module: GPUs, memory, streams and events. */
#include "device/cuda/backend.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A caching allocator orders reuse on a stream of its own choice. Waiting for the device, as
 * cudaFree() does, makes its memory safe on any other. */
static muon_status borrow(const muon_cuda *cuda, int64_t bytes, void **memory) {
  *memory = cuda->allocator.allocate(cuda->allocator.context, bytes);
  MUON_CHECK(*memory, MUON_ERROR_MEMORY, "the allocator has no %ld bytes on GPU %d", bytes,
             cuda->gpu);
  const cudaError_t error = cudaDeviceSynchronize();
  if (error == cudaSuccess && (uintptr_t)*memory % MUON_ALIGNMENT == 0) return MUON_OK;
  cuda->allocator.release(cuda->allocator.context, *memory);
  *memory = NULL;
  MUON_CUDA_CHECK(error == cudaSuccess, MUON_ERROR_DEVICE, "GPU %d: %s", cuda->gpu,
                  cudaGetErrorString(error));
  return MUON_FAIL(MUON_ERROR_ARGUMENT, "the allocator's memory is not aligned to %d bytes",
                   MUON_ALIGNMENT);
}

static muon_status allocate(muon_device *device, muon_space space, int64_t bytes, void **memory) {
  const muon_cuda *cuda = muon_cuda_of(device);
  const bool pinned = space == MUON_SPACE_PINNED;
  *memory = NULL;
  bytes = muon_max(bytes, 1);
  MUON_CUDA_TRY(cudaSetDevice(cuda->gpu));
  if (!pinned && cuda->allocator.allocate) return borrow(cuda, bytes, memory);
  const cudaError_t error =
      pinned ? cudaMallocHost(memory, (size_t)bytes) : cudaMalloc(memory, (size_t)bytes);
  MUON_CHECK(error != cudaErrorMemoryAllocation, MUON_ERROR_MEMORY,
             "cannot allocate %ld bytes of %s memory for GPU %d: %s", bytes,
             pinned ? "pinned" : "device", cuda->gpu, cudaGetErrorString(error));
  MUON_CUDA_CHECK(error == cudaSuccess, MUON_ERROR_DEVICE, "GPU %d cannot allocate: %s", cuda->gpu,
                  cudaGetErrorString(error));
  return MUON_OK;
}

/* A garbage collector may release and close on any thread, whose current GPU must not change. The
 * runtime takes a thread that has none for one on GPU 0, and going back there would make a context
 * on it, so the driver is asked. */
static CUcontext visit(const muon_cuda *cuda) {
  CUcontext previous = NULL;
  ((__typeof__(&cuCtxGetCurrent))cuda->get_context)(&previous);
  cudaSetDevice(cuda->gpu);
  return previous;
}

static void leave(const muon_cuda *cuda, CUcontext previous) {
  ((__typeof__(&cuCtxSetCurrent))cuda->set_context)(previous);
}

static void release(muon_device *device, muon_space space, void *memory) {
  const muon_cuda *cuda = muon_cuda_of(device);
  if (!memory) return;
  CUcontext previous = visit(cuda);
  cudaDeviceSynchronize();
  if (space == MUON_SPACE_PINNED)
    cudaFreeHost(memory);
  else if (cuda->allocator.allocate)
    cuda->allocator.release(cuda->allocator.context, memory);
  else
    cudaFree(memory);
  leave(cuda, previous);
}

static muon_status use_stream(muon_device *device, void *stream) {
  const muon_cuda *cuda = muon_cuda_of(device);
  MUON_CUDA_TRY(cudaSetDevice(cuda->gpu));
  if (stream == device->stream) return MUON_OK;
  MUON_CUDA_TRY(cudaEventRecord(cuda->handover, device->stream));
  MUON_CUDA_TRY(cudaStreamWaitEvent(stream, cuda->handover, 0));
  device->stream = stream;
  return MUON_OK;
}

static muon_status transfer(muon_device *device, void *to, const void *from, int64_t bytes) {
  if (bytes == 0) return MUON_OK;
  MUON_CUDA_TRY(cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDefault, device->stream));
  muon_cuda_log_pass(device, (muon_traffic_note){"copy", 2 * (double)bytes, false});
  return MUON_OK;
}

static muon_status zero(muon_device *device, void *memory, int64_t bytes) {
  if (bytes == 0) return MUON_OK;
  MUON_CUDA_TRY(cudaMemsetAsync(memory, 0, (size_t)bytes, device->stream));
  muon_cuda_log_pass(device, (muon_traffic_note){"zero", (double)bytes, false});
  return MUON_OK;
}

static muon_status event_create(muon_device *device, muon_event **event) {
  cudaEvent_t created = NULL;
  MUON_CUDA_TRY(cudaSetDevice(muon_cuda_of(device)->gpu));
  MUON_CUDA_TRY(cudaEventCreateWithFlags(&created, cudaEventDisableTiming));
  *event = (muon_event *)created;
  return MUON_OK;
}

static void event_destroy(muon_device *device, muon_event *event) {
  if (!event) return;
  CUcontext previous = visit(muon_cuda_of(device));
  cudaEventDestroy((cudaEvent_t)event);
  leave(muon_cuda_of(device), previous);
}

static muon_status event_record(muon_device *device, muon_event *event) {
  MUON_CUDA_TRY(cudaEventRecord((cudaEvent_t)event, device->stream));
  muon_cuda_log(device, (muon_traffic_note){.name = "record"}, "\"event\": \"%p\"", (void *)event);
  return MUON_OK;
}

static muon_status event_query(muon_device *device, muon_event *event, bool *reached) {
  const cudaError_t state = cudaEventQuery((cudaEvent_t)event);
  *reached = state == cudaSuccess;
  MUON_CUDA_CHECK(*reached || state == cudaErrorNotReady, MUON_ERROR_DEVICE, "GPU %d failed: %s",
                  muon_cuda_of(device)->gpu, cudaGetErrorString(state));
  return MUON_OK;
}

static muon_status event_wait(muon_device *device, muon_event *event, int64_t timeout_ms) {
  const int32_t gpu = muon_cuda_of(device)->gpu;
  const double start = muon_seconds();
  for (bool reached = false;;) {
    MUON_TRY(event_query(device, event, &reached));
    if (reached) break;
    muon_device_interlude(device);
    MUON_CUDA_CHECK(muon_pause(start, timeout_ms, 50), MUON_ERROR_TIMEOUT,
                    "GPU %d did not finish its queued work within %ld ms", gpu, timeout_ms);
  }
  muon_cuda_log(device, (muon_traffic_note){.name = "wait"}, "\"event\": \"%p\"", (void *)event);
  return MUON_OK;
}

static muon_status event_join(muon_device *device, muon_event *event) {
  MUON_CUDA_TRY(cudaStreamWaitEvent(device->stream, (cudaEvent_t)event, 0));
  return MUON_OK;
}

static muon_status stream_create(muon_device *device, void **stream) {
  MUON_CUDA_TRY(cudaSetDevice(muon_cuda_of(device)->gpu));
  MUON_CUDA_TRY(cudaStreamCreateWithPriority((cudaStream_t *)stream, cudaStreamNonBlocking, 0));
  return MUON_OK;
}

static void stream_destroy(muon_device *device, void *stream) {
  CUcontext previous = visit(muon_cuda_of(device));
  cudaStreamDestroy(stream);
  leave(muon_cuda_of(device), previous);
}

struct muon_timer {
  cudaEvent_t marks[2];
};

static void timer_destroy(muon_device *device, muon_timer *timer) {
  for (int end = 0; end < 2; end++) event_destroy(device, (muon_event *)timer->marks[end]);
  free(timer);
}

static muon_status create_marks(const muon_cuda *cuda, muon_timer *timer) {
  MUON_CUDA_TRY(cudaSetDevice(cuda->gpu));
  for (int end = 0; end < 2; end++)
    MUON_CUDA_TRY(cudaEventCreateWithFlags(&timer->marks[end], cudaEventDefault));
  return MUON_OK;
}

static muon_status create_timer(muon_device *device, muon_timer **timer) {
  MUON_NEW(*timer, 1);
  const muon_status status = create_marks(muon_cuda_of(device), *timer);
  if (status != MUON_OK) timer_destroy(device, *timer);
  return status;
}

static muon_status timer_mark(muon_device *device, muon_timer *timer, muon_timer_end end) {
  MUON_CUDA_TRY(cudaEventRecord(timer->marks[end], device->stream));
  return MUON_OK;
}

static muon_status timer_read(muon_device *device, const muon_timer *timer, double *seconds) {
  cudaEvent_t start = timer->marks[MUON_TIMER_START], stop = timer->marks[MUON_TIMER_STOP];
  bool reached = false;
  float milliseconds = -1;
  MUON_TRY(event_query(device, (muon_event *)stop, &reached));
  if (reached) MUON_CUDA_TRY(cudaEventElapsedTime(&milliseconds, start, stop));
  *seconds = milliseconds / 1e3;
  return MUON_OK;
}

static void mark(muon_device *device, const char *name) {
  muon_cuda *cuda = muon_cuda_of(device);
  if (cuda->in_range) nvtxRangePop();
  if (name) nvtxRangePushA(name);
  cuda->in_range = name != NULL;
}

static void close_device(muon_device *device) {
  muon_cuda *cuda = muon_cuda_of(device);
  if (!cuda) return;
  mark(device, NULL);
  CUcontext previous = visit(cuda);
  muon_cuda_log_flush(device);
  release(device, MUON_SPACE_DEVICE, cuda->workspace);
  muon_cuda_solver_close(cuda);
  if (cuda->blas) cublasLtDestroy(cuda->blas);
  if (cuda->scattered_blas) cublasDestroy(cuda->scattered_blas);
  if (cuda->handover) cudaEventDestroy(cuda->handover);
  leave(cuda, previous);
  if (cuda->encode_tensor_map) muon_cuda_count_hopper_users(-1);
  free(cuda);
}

static const muon_device_table table = {
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .use_stream = use_stream,
    .transfer = transfer,
    .zero = zero,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_wait = event_wait,
    .event_query = event_query,
    .event_join = event_join,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .timer_create = create_timer,
    .timer_destroy = timer_destroy,
    .timer_mark = timer_mark,
    .timer_read = timer_read,
    .mark = mark,
    .blend = muon_cuda_blend,
    .momentum = muon_cuda_momentum,
    .measure = muon_cuda_measure,
    .algebra = &muon_cuda_algebra,
};

static muon_status count_gpus(int32_t *count) {
  *count = 0;
  const cudaError_t error = cudaGetDeviceCount(count);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  MUON_CHECK(driver > 0, MUON_ERROR_DEVICE, "no GPU: NVIDIA's driver is not installed");
  MUON_CHECK(error == cudaSuccess && *count > 0, MUON_ERROR_DEVICE, "no GPU: %s",
             cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error));
  return MUON_OK;
}

static muon_status describe(int32_t gpu, struct cudaDeviceProp *properties) {
  int32_t count = 0;
  MUON_TRY(count_gpus(&count));
  MUON_REQUIRE(gpu >= 0 && gpu < count, "there is no GPU %d; %d are visible", gpu, count);
  MUON_CUDA_TRY(cudaGetDeviceProperties(properties, gpu));
  return MUON_OK;
}

static muon_status identify(int32_t gpu, muon_gpu_id *id) {
  struct cudaDeviceProp properties;
  MUON_TRY(describe(gpu, &properties));
  memcpy(id->uuid, properties.uuid.bytes, sizeof id->uuid);
  return MUON_OK;
}

/* The module does not link the driver, so that it loads, and can say so, on a host with none. */
static muon_status find_in_driver(const char *name, void **function) {
  enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
#if CUDART_VERSION >= 12050
  MUON_CUDA_TRY(cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found));
#else
  MUON_CUDA_TRY(cudaGetDriverEntryPoint(name, function, cudaEnableDefault, &found));
#endif
  MUON_CHECK(found == cudaDriverEntryPointSuccess, MUON_ERROR_DEVICE, "this driver lacks %s", name);
  return MUON_OK;
}

static muon_gpu_traits traits(const muon_device *device) {
  const muon_cuda *cuda = muon_cuda_of(device);
  return (muon_gpu_traits){cuda->multiprocessors, cuda->major == 9};
}

static muon_status use_hopper(muon_device *device, bool on) {
  static const char suffix[] = " (Hopper kernels)";
  muon_cuda *cuda = muon_cuda_of(device);
  if (on == (cuda->encode_tensor_map != NULL)) return MUON_OK;
  void *encode = NULL;
  if (on) MUON_TRY(find_in_driver("cuTensorMapEncodeTiled", &encode));
  cuda->encode_tensor_map = encode;
  muon_cuda_count_hopper_users(on ? 1 : -1);
  const size_t plain = strlen(device->name) - (on ? 0 : strlen(suffix));
  snprintf(device->name + plain, sizeof device->name - plain, "%s", on ? suffix : "");
  return MUON_OK;
}

static muon_status start(muon_cuda *cuda, const struct cudaDeviceProp *properties) {
  snprintf(cuda->device.name, sizeof cuda->device.name, "%.100s", properties->name);
  MUON_TRY(muon_tuning_read(&cuda->tuning));
  MUON_TRY(muon_cuda_log_check());
  MUON_CUDA_TRY(cudaEventCreateWithFlags(&cuda->handover, cudaEventDisableTiming));
  cublasStatus_t blas = cublasLtCreate(&cuda->blas);
  if (blas == CUBLAS_STATUS_SUCCESS) blas = cublasCreate(&cuda->scattered_blas);
  MUON_CHECK(blas == CUBLAS_STATUS_SUCCESS, MUON_ERROR_DEVICE, "cuBLAS cannot start: %s",
             cublasLtGetStatusString(blas));
  MUON_TRY(allocate(&cuda->device, MUON_SPACE_DEVICE,
                    MUON_CUDA_WORKSPACE_BYTES + sizeof *cuda->board, &cuda->workspace));
  cuda->board = (muon_cuda_board *)((char *)cuda->workspace + MUON_CUDA_WORKSPACE_BYTES);
  return zero(&cuda->device, cuda->board, offsetof(muon_cuda_board, pointers));
}

static muon_status open_device(const muon_resources *resources, muon_device **device) {
  struct cudaDeviceProp properties;
  MUON_TRY(describe(resources->gpu, &properties));
  MUON_CHECK(properties.major >= 8, MUON_ERROR_DEVICE,
             "GPU %d (%s) has compute capability %d.%d; 8.0 or higher is needed", resources->gpu,
             properties.name, properties.major, properties.minor);
  void *get_context = NULL;
  void *set_context = NULL;
  MUON_CUDA_TRY(cudaSetDevice(resources->gpu));
  MUON_TRY(find_in_driver("cuCtxGetCurrent", &get_context));
  MUON_TRY(find_in_driver("cuCtxSetCurrent", &set_context));
  muon_cuda *cuda = NULL;
  MUON_NEW(cuda, 1);
  *cuda = (muon_cuda){.device = {.table = &table, .kind = MUON_DEVICE_CUDA, .threads = 1},
                      .gpu = resources->gpu,
                      .multiprocessors = properties.multiProcessorCount,
                      .major = properties.major,
                      .allocator = resources->allocator,
                      .get_context = get_context,
                      .set_context = set_context};
  const muon_status status = start(cuda, &properties);
  if (status == MUON_OK)
    *device = &cuda->device;
  else
    close_device(&cuda->device);
  return status;
}

static void versions(char *text, size_t capacity) {
  int driver = 0;
  int code = 0;
  char solver[32] = "not found";
  cudaDriverGetVersion(&driver);
  if (muon_cuda_solver_version(&code) == MUON_OK)
    snprintf(solver, sizeof solver, "%d.%d.%d", code / 1000, code / 100 % 10, code % 100);
  const size_t blas = cublasLtGetVersion();
  snprintf(text, capacity, "driver %d.%d, runtime %d.%d, cuBLAS %zu.%zu.%zu, cuSOLVER %s",
           driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10,
           blas / 10000, blas / 100 % 100, blas % 100, solver);
}

MUON_API const muon_cuda_module muon_module_cuda = {
    .header = MUON_MODULE_HEADER,
    .count = count_gpus,
    .identify = identify,
    .open = open_device,
    .traits = traits,
    .use_hopper = use_hopper,
    .versions = versions,
};
