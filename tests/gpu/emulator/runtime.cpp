/* The CUDA runtime: memory, lazy streams and events. */
#include "emulator.h"

#include <chrono>
#include <cstring>
#include <cuda.h>
#include <deque>
#include <map>
#include <memory>
#include <sys/mman.h>
#include <vector>

/* The latest record: the stream, and how much of that stream's work must be done. */
struct CUevent_st {
  cudaStream_t stream;
  size_t position;
  int gpu = -1;
  std::shared_ptr<double> seconds{}; /* of the stream's clock, if the event takes the time */
};

namespace {

constexpr size_t ARENA_BYTES = size_t{1} << 42;
constexpr size_t GAP_BYTES = 1 << 16;
constexpr int GPUS = 4;

/* A dry run has an H100's multiprocessors and does no work, so that tests/gpu/predict can log what
 * a large workload launches. The host reads zeros, and so sees no failure. */
const char *const dry_setting = getenv("MUON_EMULATOR_DRY");
const bool dry = dry_setting && strcmp(dry_setting, "1") == 0;

struct queue {
  std::deque<std::function<bool()>> work;
  size_t finished;
  double seconds; /* that its work has taken, so the clock stands while the host does not wait */
};

std::map<cudaStream_t, queue> queues;
std::map<const char *, size_t, std::greater<>> device_blocks;
std::map<const char *, size_t, std::greater<>> pinned_blocks;
char *const arena = static_cast<char *>(
    mmap(nullptr, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t arena_used;
thread_local int current_gpu = -1;

/* Opens device memory for as long as one of these lives. */
struct access {
  static inline int depth;
  static void protect(int rights) {
    for (const auto &[start, bytes] : device_blocks)
      EXPECT(mprotect(const_cast<char *>(start), bytes, rights) == 0);
  }
  access() {
    if (depth++ == 0) protect(PROT_READ | PROT_WRITE);
  }
  ~access() {
    if (--depth == 0) protect(PROT_NONE);
  }
};

bool reach(const CUevent_st &mark) {
  queue &q = queues[mark.stream];
  if (q.finished >= mark.position) return true;
  const access open;
  for (; q.finished < mark.position; q.finished++) {
    const auto start = std::chrono::steady_clock::now();
    if (!q.work.front()()) return false;
    q.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    q.work.pop_front();
  }
  return true;
}

CUevent_st end_of(cudaStream_t stream) {
  return {stream, queues[stream].finished + queues[stream].work.size(), current_gpu};
}

bool is_pageable(const void *memory, size_t bytes) {
  const auto *start = static_cast<const char *>(memory);
  for (const auto *blocks : {&device_blocks, &pinned_blocks}) {
    const auto block = blocks->lower_bound(start);
    if (block == blocks->end() || start >= block->first + block->second) continue;
    EXPECT(start + bytes <= block->first + block->second);
    return false;
  }
  return true;
}

} // namespace

void emulator::enqueue(cudaStream_t stream, std::function<bool()> work) {
  EXPECT(current_gpu >= 0);
  if (!dry) queues[stream].work.push_back(std::move(work));
}

bool emulator::advance(cudaStream_t stream) { return reach(end_of(stream)); }

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = GPUS, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_gpu = device, cudaSuccess; }
CUresult cuCtxSetCurrent(CUcontext ctx) {
  return current_gpu = int(intptr_t(ctx) - 1), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *pctx) {
  return *pctx = CUcontext(intptr_t(current_gpu) + 1), CUDA_SUCCESS;
}
const char *cudaGetErrorString(cudaError_t) { return "an emulated error"; }

/* With so few multiprocessors, small products have several strips and several tiles to a block. */
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device) {
  *prop = {};
  snprintf(prop->name, sizeof prop->name, "emulated GPU");
  prop->uuid.bytes[0] = static_cast<char>(device + 1);
  prop->major = 9;
  prop->multiProcessorCount = dry ? 132 : 2;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  for (const auto &entry : queues)
    while (!emulator::advance(entry.first)) {
    }
  return cudaSuccess;
}

/* New memory starts with NaNs, and is followed by a gap that faults. */
cudaError_t cudaMalloc(void **devPtr, size_t size) {
  EXPECT(arena != MAP_FAILED);
  if (size + 2 * GAP_BYTES > ARENA_BYTES - arena_used) return cudaErrorMemoryAllocation;
  device_blocks[arena + arena_used] = size;
  *devPtr = arena + arena_used;
  arena_used += (size / GAP_BYTES + 2) * GAP_BYTES;
  const access open;
  if (!dry) memset(*devPtr, 0xFF, std::min<size_t>(size, 8 << 20));
  return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr) {
  cudaDeviceSynchronize();
  const auto block = device_blocks.extract(static_cast<char *>(devPtr));
  EXPECT(block && madvise(devPtr, block.mapped(), MADV_DONTNEED) == 0);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
  *ptr = memset(new char[size], dry ? 0 : 0xFF, size);
  pinned_blocks[static_cast<char *>(*ptr)] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr) {
  EXPECT(pinned_blocks.erase(static_cast<char *>(ptr)) == 1);
  delete[] static_cast<char *>(ptr);
  return cudaSuccess;
}

/* Pageable memory is read at once, and written before the call returns. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind,
                            cudaStream_t stream) {
  const auto *first = static_cast<const char *>(src);
  const auto staged = std::make_shared<std::vector<char>>();
  if (is_pageable(src, count)) staged->assign(first, first + count);
  emulator::enqueue(stream,
                    [=] { return memcpy(dst, staged->empty() ? src : staged->data(), count); });
  while (is_pageable(dst, count) && !emulator::advance(stream)) {
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
  emulator::enqueue(stream, [=] { return memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  return *leastPriority = *greatestPriority = 0, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned, int) {
  static std::deque<char> identities;
  *pStream = reinterpret_cast<cudaStream_t>(&identities.emplace_back());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return queues.erase(stream), cudaSuccess; }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  emulator::enqueue(stream, [mark = *event] { return reach(mark); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = new CUevent_st{nullptr, 0, current_gpu};
  if (!(flags & cudaEventDisableTiming)) (*event)->seconds = std::make_shared<double>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  EXPECT(event->gpu == current_gpu);
  if (const auto seconds = event->seconds)
    emulator::enqueue(stream, [=] { return *seconds = queues[stream].seconds, true; });
  event->stream = stream;
  event->position = end_of(stream).position;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  EXPECT(start->seconds && end->seconds);
  return *ms = static_cast<float>(1e3 * (*end->seconds - *start->seconds)), cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return reach(*event) ? cudaSuccess : cudaErrorNotReady;
}
