/* The ranks of a job, and the one collective operation that they use to agree on anything. A world
 * knows nothing of optimizers but that it has clients, each with a number. */
#ifndef MUON_WORLD_H
#define MUON_WORLD_H

#include "world/fold.h"
#include "world/link.h"
#include "world/tree.h"

#include <pthread.h>

/* Makes `table` a payload for muon_fold_or(), zeroed, and points at this rank's entry. */
muon_status muon_table_open(const muon_world *world, muon_bytes *table, size_t entry_bytes,
                            void **own);

typedef struct muon_collective {
  muon_call call;
  int32_t client;     /* its id, or 0 */
  muon_status status; /* this rank's so far; the cause of an error is muon_last_error() */
  /* This rank's part, then the whole. It may be NULL or empty, which adds nothing. If the world
   * breaks, messages may still point into it, so it is emptied without being freed. */
  muon_bytes *payload;
  muon_fold fold;
  /* Service ranks neither hear of it nor hold it up. Trainers come first, so the tree without the
   * service ranks is still a tree. */
  bool trainers_only;
} muon_collective;

/* Its size and its first member must never change, so that any two versions can tell that they
 * differ. */
typedef struct muon_envelope {
  char version[32];
  int32_t call;
  int32_t client;
  int32_t status;
  int32_t rank; /* a rank that makes this call */
  bool gave_up; /* the sender missed a deadline, and takes no reply */
  int64_t payload_bytes;
  char text[1536]; /* the cause of an error, or a payload that fits */
} muon_envelope;
_Static_assert(sizeof(muon_envelope) == MUON_AGREEMENT_BYTES, "the planner charges this size");

typedef struct muon_agreement {
  enum { MUON_AGREE_IDLE, MUON_AGREE_RISING, MUON_AGREE_FALLING, MUON_AGREE_SENDING } stage;
  muon_collective collective;
  muon_envelope envelope;
  muon_envelope reply;
  muon_envelope children[MUON_FAN_OUT];
  muon_message report; /* to the parent */
  muon_message up[MUON_FAN_OUT];
  muon_message down[MUON_FAN_OUT];
  int32_t down_count;
  bool arrived[MUON_FAN_OUT];
  muon_bytes parts; /* the children's payloads */
} muon_agreement;

typedef struct muon_rank_info {
  int32_t node; /* from 0 */
  bool service;
  uint64_t host;       /* a hash of its name */
  uint64_t processors; /* a hash of the affinity mask */
} muon_rank_info;

/* What a client's collective calls go through. */
typedef struct muon_channel {
  muon_world *world;
  int32_t id;
} muon_channel;

/* The first member of an object that must not outlive its world. */
typedef struct muon_client {
  muon_channel channel;
  struct muon_client *next;
  void (*destroy)(struct muon_client *client);
} muon_client;

struct muon_world {
  pthread_mutex_t busy; /* held for the length of a public call */
  muon_link link;       /* `bare_link`, or the link around it that watch.c makes */
  muon_link bare_link;  /* MPI's or the caller's */
  struct {
    muon_watcher watcher;
    void *context;
    bool in_step;
    muon_wait batches[MUON_LINK_SLOTS];
  } watch;
  const muon_mpi_module *mpi; /* NULL unless the link is MPI's */
  muon_world_info info;
  muon_rank_info *ranks;
  int64_t timeout_ms;
  muon_agreement agreement;
  muon_bytes request;   /* the payload of the agreement that opened the call */
  muon_client *clients; /* a list */
  int32_t last_id;
  bool exiting;  /* the process is, so the callers' allocators may be gone */
  bool released; /* by this rank alone, so closing a link must not wait for the others */
  int32_t process;
  int32_t stepping; /* a client whose step is open, so no other collective call may begin */
  /* Messages may be in flight for good. Every later call fails with `fault`, and the buffers that
   * they use are never released. */
  bool broken;
  char fault[MUON_ERROR_BYTES];
};

/* Collective over all ranks, service ranks included. If any rank brings an error, makes another
 * call or misses the deadline, all get the same error. A service rank's first agreement of a call
 * is MUON_CALL_ANY, made by muon_serve() with no payload and no deadline; it joins the later ones
 * as a trainer does. On return, world->agreement.envelope names the call and the client. */
muon_status muon_agree(muon_world *world, const muon_collective *collective);

muon_status muon_channel_agree(muon_channel channel, muon_call call, muon_status status,
                               muon_bytes *payload, muon_fold fold);
/* Makes room for payloads of `bytes`, so that agreeing on them allocates nothing. */
muon_status muon_agree_reserve(muon_world *world, int64_t bytes);

/* The same in parts, for a collective with no payload. Without `block`, the second never waits for
 * a rank that has not started. */
muon_status muon_agree_start(muon_world *world, const muon_collective *collective);
muon_status muon_agree_advance(muon_world *world, bool block, bool *done);

/* Refuses, without telling the other ranks, to start a trainer's collective call on a world that
 * is broken or in the middle of a step. */
muon_status muon_world_ready(const muon_world *world, muon_call call);

muon_status muon_world_lock(muon_world *world, const char *call, muon_world **held);
void muon_world_unlock(muon_world **held);

/* Waits for another thread's call on the world to end, and keeps others out until the calling
 * function returns. Refuses a NULL world, and a call from within a call. It declares `held`,
 * which is the world. */
#define MUON_HOLD(world)                                                                           \
  __attribute__((cleanup(muon_world_unlock))) muon_world *held = NULL;                             \
  MUON_TRY(muon_world_lock(world, __func__, &held))

/* Takes the client off its world's list and destroys it. */
void muon_client_destroy(muon_client *client);

/* Marks the world broken by the latest error, unless `status` is MUON_OK, and returns `status`. */
muon_status muon_world_break(muon_world *world, muon_status status);

/* Moves host memory to or from one peer, between two agreements of `call`. */
muon_status muon_world_transfer(muon_world *world, muon_call call, muon_message message);

#endif
