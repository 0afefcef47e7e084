/* GPU memory over NCCL's sends and receives, on a stream of its own. NCCL is bound at run time,
 * because all ranks need exactly one version, and PyTorch's ranks bring theirs. */
#include "device/cuda/gpu.h"
#include "transport/nccl_abi.h"
#include "transport/transport.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NCCL_FUNCTIONS(X)                                                                          \
  X(ncclGetVersion)                                                                                \
  X(ncclGetErrorString)                                                                            \
  X(ncclGetLastError)                                                                              \
  X(ncclGetUniqueId)                                                                               \
  X(ncclCommInitRankConfig)                                                                        \
  X(ncclCommGetAsyncError)                                                                         \
  X(ncclCommCount)                                                                                 \
  X(ncclCommFinalize)                                                                              \
  X(ncclCommDestroy)                                                                               \
  X(ncclCommAbort)                                                                                 \
  X(ncclGroupStart)                                                                                \
  X(ncclGroupEnd)                                                                                  \
  X(ncclSend)                                                                                      \
  X(ncclRecv)

static struct {
  void *library;
#define DECLARE(name) __typeof__(name) *(name);
  NCCL_FUNCTIONS(DECLARE)
} nccl;

enum {
  LONGEST_PAUSE_US = 200,
  /* The blocks of NCCL's kernel. Each holds a multiprocessor while it waits for a peer, and has
   * buffers of its own outside any allocator. Left alone, NCCL takes up to 32. */
  MOST_BLOCKS = 8
};

typedef struct batch {
  muon_message *messages;
  int32_t count;
  cudaEvent_t finished;
} batch;

typedef struct connection {
  muon_device *device;
  ncclComm_t communicator;
  cudaStream_t stream;
  cudaEvent_t queued; /* the device's work before a post */
  int64_t timeout_ms;
  bool failed;
  bool hopper; /* the device uses the Hopper kernels */
  batch slots[MUON_LINK_SLOTS];
} connection;

static muon_status check(ncclResult_t result, const char *action) {
  MUON_CHECK(result == ncclSuccess || result == ncclInProgress, MUON_ERROR_TRANSPORT,
             "NCCL failed to %s: %s. %s%s", action, nccl.ncclGetErrorString(result),
             nccl.ncclGetLastError(NULL),
             result == ncclUnhandledCudaError ? muon_cuda_advice() : "");
  return MUON_OK;
}

static muon_status bind_library(const char *preferred_path) {
  const char *name = "libnccl.so.2";
  void *library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  if (preferred_path && access(preferred_path, R_OK) == 0) name = preferred_path;
  if (!library) library = dlopen(name, RTLD_NOW);
  MUON_CHECK(library, MUON_ERROR_TRANSPORT,
             "cannot load NCCL: %s. PyTorch's CUDA wheels bring it; without one, put the folder of "
             "libnccl.so.2 on LD_LIBRARY_PATH, or use the staged transport",
             dlerror());
#define BIND(name)                                                                                 \
  nccl.name = dlsym(library, #name);                                                               \
  MUON_CHECK(nccl.name, MUON_ERROR_TRANSPORT, "NCCL 2.14 or newer is needed: %s", dlerror());
  NCCL_FUNCTIONS(BIND)
  nccl.library = library;
  return MUON_OK;
}

static muon_status load(const char *preferred_path, muon_nccl_library *library) {
  if (!nccl.library) MUON_TRY(bind_library(preferred_path));
  Dl_info info;
  MUON_CHECK(dladdr(nccl.ncclGetVersion, &info), MUON_ERROR_TRANSPORT, "cannot locate NCCL");
  /* Another rank may open this path from another working directory. */
  char *path = realpath(info.dli_fname, NULL);
  snprintf(library->path, sizeof library->path, "%s", path ? path : info.dli_fname);
  free(path);
  return check(nccl.ncclGetVersion(&library->version), "report its version");
}

static muon_status make_id(muon_nccl_id *unique) {
  _Static_assert(sizeof(ncclUniqueId) == sizeof unique->bytes, "this must hold one NCCL id");
  return check(nccl.ncclGetUniqueId((ncclUniqueId *)unique->bytes), "make an id");
}

static muon_status poll_state(connection *self, const char *action, bool *busy) {
  ncclResult_t state = ncclSuccess;
  MUON_TRY(check(nccl.ncclCommGetAsyncError(self->communicator, &state), action));
  *busy = state == ncclInProgress;
  return check(state, action);
}

/* A non-blocking communicator does a call's work on a thread of NCCL's. Until that ends, nothing
 * has reached the stream, and no other call is allowed. */
static muon_status settle(connection *self, ncclResult_t result, const char *action) {
  MUON_TRY(check(result, action));
  const double start = muon_seconds();
  for (bool busy = true;;) {
    MUON_TRY(poll_state(self, action, &busy));
    if (!busy) return MUON_OK;
    MUON_CHECK(muon_pause(start, self->timeout_ms, LONGEST_PAUSE_US), MUON_ERROR_TIMEOUT,
               "NCCL did not %s within %ld ms", action, self->timeout_ms);
  }
}

/* In NCCL 2.19 to 2.25 the calling thread keeps the state of a non-blocking group until some later
 * call on the same communicator. The trainer's next collective, on another one, would trip over it.
 */
static muon_status settle_group(connection *self, ncclResult_t result, const char *action) {
  int ranks = 0;
  MUON_TRY(settle(self, result, action));
  return check(nccl.ncclCommCount(self->communicator, &ranks), action);
}

static muon_status launch(connection *self, batch *slot) {
  MUON_CUDA_TRY(cudaEventRecord(self->queued, self->device->stream));
  MUON_CUDA_TRY(cudaStreamWaitEvent(self->stream, self->queued, 0));
  MUON_TRY(check(nccl.ncclGroupStart(), "start a group"));
  muon_status status = MUON_OK;
  for (int32_t i = 0; i < slot->count && status == MUON_OK; i++) {
    const muon_message *m = &slot->messages[i];
    const size_t bytes = (size_t)m->bytes;
    status = check(
        m->send
            ? nccl.ncclSend(m->data, bytes, ncclInt8, m->peer, self->communicator, self->stream)
            : nccl.ncclRecv(m->data, bytes, ncclInt8, m->peer, self->communicator, self->stream),
        m->send ? "send" : "receive");
  }
  /* The group belongs to the thread, so one left open would swallow PyTorch's collectives. */
  const ncclResult_t ended = nccl.ncclGroupEnd();
  MUON_TRY(status);
  MUON_TRY(settle_group(self, ended, "reach its peers"));
  MUON_CUDA_TRY(cudaEventRecord(slot->finished, self->stream));
  return MUON_OK;
}

static muon_status post_batch(void *context, int32_t slot, muon_message *messages, int32_t count) {
  connection *self = context;
  self->slots[slot].messages = messages;
  self->slots[slot].count = count;
  const muon_status status = count > 0 ? launch(self, &self->slots[slot]) : MUON_OK;
  self->failed |= status != MUON_OK;
  return status;
}

static muon_status wait_batch(void *context, int32_t index, int64_t timeout_ms) {
  connection *self = context;
  batch *slot = &self->slots[index];
  const double start = muon_seconds();
  while (slot->count > 0) {
    const cudaError_t progress = cudaEventQuery(slot->finished);
    if (progress != cudaErrorNotReady) MUON_CUDA_TRY(progress);
    /* Checked after the event too: a kernel that NCCL gave up on also finishes. */
    bool busy = false;
    MUON_TRY(poll_state(self, "transfer", &busy));
    if (progress == cudaSuccess) break;
    if (!muon_pause(start, timeout_ms, LONGEST_PAUSE_US)) return MUON_OK;
  }
  for (; slot->count > 0; slot->count--) slot->messages[slot->count - 1].done = true;
  return MUON_OK;
}

static muon_status create_stream(connection *self) {
  MUON_TRY(self->device->table->use_stream(self->device, self->device->stream));
  int least = 0;
  int greatest = 0;
  MUON_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  /* Transfers then start at the next free multiprocessor, ahead of the queued products. */
  MUON_CUDA_TRY(cudaStreamCreateWithPriority(&self->stream, cudaStreamNonBlocking, greatest));
  MUON_CUDA_TRY(cudaEventCreateWithFlags(&self->queued, cudaEventDisableTiming));
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++)
    MUON_CUDA_TRY(cudaEventCreateWithFlags(&self->slots[slot].finished, cudaEventDisableTiming));
  return MUON_OK;
}

static muon_status open_link(const muon_nccl_id *unique, muon_device *device, int64_t timeout_ms,
                             muon_link *link) {
  connection *self = NULL;
  MUON_NEW(self, 1);
  *self = (connection){.device = device, .timeout_ms = timeout_ms, .failed = true};
  self->hopper = muon_cuda_of(device)->encode_tensor_map != NULL;
  if (self->hopper) muon_cuda_count_hopper_users(1);
  link->context = self;
  link->post = post_batch;
  link->wait = wait_batch;
  MUON_TRY(create_stream(self));

  ncclUniqueId id;
  memcpy(&id, unique->bytes, sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0; /* only such a communicator can be aborted while it waits for a peer */
  config.maxCTAs = MOST_BLOCKS;
  MUON_TRY(settle_group(
      self, nccl.ncclCommInitRankConfig(&self->communicator, link->size, id, link->rank, &config),
      "connect the ranks"));
  self->failed = false;
  return MUON_OK;
}

static void close_communicator(connection *self, bool faulted) {
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++) faulted |= self->slots[slot].count > 0;
  if (faulted || settle(self, nccl.ncclCommFinalize(self->communicator), "finish") != MUON_OK)
    nccl.ncclCommAbort(self->communicator);
  else
    nccl.ncclCommDestroy(self->communicator);
}

static void close_link(muon_link *link, bool faulted) {
  connection *self = link->context;
  if (!self) return;
  if (self->communicator) close_communicator(self, faulted || self->failed);
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++)
    if (self->slots[slot].finished) cudaEventDestroy(self->slots[slot].finished);
  if (self->queued) cudaEventDestroy(self->queued);
  if (self->stream) cudaStreamDestroy(self->stream);
  if (self->hopper) muon_cuda_count_hopper_users(-1);
  free(self);
  link->context = NULL;
}

MUON_API const muon_nccl_module muon_module_nccl = {
    .header = MUON_MODULE_HEADER,
    .load = load,
    .make_id = make_id,
    .open = open_link,
    .close = close_link,
};
