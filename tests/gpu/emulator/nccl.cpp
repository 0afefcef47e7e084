/* NCCL's sends and receives over MPI, with the rules of a non-blocking communicator: messages match
 * in order and in size, and a group reaches its stream only once it has been polled. As in NCCL
 * 2.19 to 2.25, the thread is fit for another group only after a further call on the communicator.
 */
#include "emulator.h"

#include <cstddef>
#include <cstring>
#include <memory>
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>
#include <vector>

namespace {

struct message {
  void *data;
  int bytes;
  int peer;
  bool send;
  std::vector<char> copy; /* MPI makes progress while device memory is closed */
  MPI_Request request;
  int polls = 0;
};

using group = std::vector<message>;

} // namespace

struct ncclComm {
  MPI_Comm ranks;
  group gathered;
  cudaStream_t stream;
  int polls_left;
};

namespace {

ncclComm_t grouped;
int depth;
bool group_lingers;

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, message m) {
  EXPECT(depth > 0 && comm->polls_left == 0 && m.bytes > 0);
  grouped = comm;
  comm->stream = stream;
  comm->gathered.push_back(std::move(m));
  return ncclSuccess;
}

void start(message &m, MPI_Comm ranks) {
  m.copy.resize(m.bytes);
  if (m.send)
    MPI_Issend(memcpy(m.copy.data(), m.data, m.bytes), m.bytes, MPI_BYTE, m.peer, 0, ranks,
               &m.request);
  else
    MPI_Irecv(m.copy.data(), m.bytes, MPI_BYTE, m.peer, 0, ranks, &m.request);
}

bool finish(group &messages) {
  for (int done = 0; !messages.empty(); messages.pop_back()) {
    message &m = messages.back();
    MPI_Status status;
    MPI_Test(&m.request, &done, &status);
    /* Each poll opens and closes all device memory, which would take a slow peer's processor. */
    if (!done && ++m.polls > 100) usleep(5000);
    if (!done) return false;
    if (m.send) continue;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    EXPECT(bytes == m.bytes);
    memcpy(m.data, m.copy.data(), m.bytes);
  }
  return true;
}

void launch(ncclComm_t comm) {
  const auto messages = std::make_shared<group>();
  messages->swap(comm->gathered);
  emulator::enqueue(comm->stream, [messages, ranks = comm->ranks] {
    for (message &m : *messages) start(m, ranks);
    return true;
  });
  emulator::enqueue(comm->stream, [messages] { return finish(*messages); });
  emulator::advance(comm->stream);
}

} // namespace

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) { return *uniqueId = {"id"}, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t) { return "an emulated error"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
  EXPECT(strcmp(commId.internal, "id") == 0 && config->blocking == 0);
  EXPECT(config->maxCTAs >= 1 && config->maxCTAs <= 8);
  /* NCCL refuses another magic number, and reads the members that the size and version announce. */
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  EXPECT(config->magic == defaults.magic && config->version == NCCL_VERSION(2, 17, 0));
  EXPECT(config->size == offsetof(ncclConfig_t, netName) + sizeof config->netName);
  EXPECT(config->cgaClusterSize == defaults.cgaClusterSize && config->minCTAs == defaults.minCTAs &&
         config->netName == defaults.netName);
  group_lingers = true;
  *comm = new ncclComm{MPI_COMM_NULL, {}, nullptr, 2};
  MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &(*comm)->ranks);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  if (comm->polls_left > 0 && --comm->polls_left == 0 && !comm->gathered.empty()) launch(comm);
  *asyncError = comm->polls_left > 0 ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
  EXPECT(comm->polls_left == 0);
  group_lingers = false;
  MPI_Comm_size(comm->ranks, count);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return comm->polls_left = 2, ncclInProgress; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  group_lingers = false;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  EXPECT(comm->polls_left == 0);
  MPI_Comm_free(&comm->ranks);
  return ncclCommAbort(comm);
}

ncclResult_t ncclGroupStart() {
  EXPECT(!group_lingers);
  depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  EXPECT(--depth == 0);
  grouped->polls_left = 2;
  group_lingers = true;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {const_cast<void *>(sendbuff), int(count), peer, true, {}, {}});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {recvbuff, int(count), peer, false, {}, {}});
}
