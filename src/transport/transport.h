/* Every transport is a muon_link. The world's link moves host memory. A link for device memory
 * orders a posted batch after the work queued on the device so far, and work that is queued after
 * wait() has marked the batch may use its buffers. All ranks post on such a link in one order. */
#ifndef MUON_TRANSPORT_H
#define MUON_TRANSPORT_H

#include "device/device.h"

/* Gradients and updates each alternate between two slots. Agreement goes down a tree of ranks on
 * one, and up on two by turns, so that a rank can report to its parent while it still waits for a
 * child. */
enum { MUON_SLOT_GATHER = 0, MUON_SLOT_SCATTER = 2, MUON_SLOT_DOWN = 4, MUON_SLOT_UP = 5 };

typedef struct muon_mpi_module {
  muon_module header;
  /* Collective over `*communicator`, a Fortran handle, or over all ranks if it is NULL. Numbers the
   * trainers before the service ranks. */
  muon_status (*open)(const int64_t *communicator, bool service, muon_link *link);
  /* The Fortran handle of the ranks that share this one's role. */
  int64_t (*role_communicator)(const muon_link *link);
  /* MPI moves data only inside its calls. This is one that does nothing else, given the link's
   * context. */
  void (*progress)(void *context);
  /* After a fault, peers may never arrive, so nothing collective is done. */
  void (*close)(muon_link *link, bool faulted);
  void (*version)(char *text, size_t capacity);
} muon_mpi_module;

/* What rank 0 tells the others before NCCL starts. */
typedef struct muon_nccl_id {
  char bytes[128];
} muon_nccl_id;

typedef struct muon_nccl_library {
  int32_t version;
  char path[1024];
} muon_nccl_library;

typedef struct muon_nccl_module {
  muon_module header;
  /* Binds NCCL: the copy already in the process (PyTorch's), else the one at `preferred_path` if
   * that is not NULL and exists, else the system's. Reports which it is. */
  muon_status (*load)(const char *preferred_path, muon_nccl_library *library);
  muon_status (*make_id)(muon_nccl_id *unique);
  /* Collective. Fills the context and the functions of `link`, whose rank and size are set. */
  muon_status (*open)(const muon_nccl_id *unique, muon_device *device, int64_t timeout_ms,
                      muon_link *link);
  /* Aborts the communicator if `faulted`. Accepts a link that failed to open. */
  void (*close)(muon_link *link, bool faulted);
} muon_nccl_module;

/* A slot's pinned buffers. With several, the host link must allow polling. */
typedef struct muon_mirrors {
  int64_t bytes; /* of each; 0: the slot is unused */
  int32_t count;
} muon_mirrors;

/* Carries device memory over a host link. It adds itself to the device's interlude. */
muon_status muon_staging_open(const muon_link *host, muon_device *device,
                              const muon_mirrors mirrors[MUON_LINK_SLOTS], int64_t timeout_ms,
                              muon_link *link);
void muon_staging_close(muon_link *link, bool faulted);

#endif
