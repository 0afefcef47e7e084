/* The link over MPI. */
#include "transport/transport.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* MPI counts are ints, so long messages go in parts. The spare requests allow a terabyte a batch.
 */
enum { PART_BYTES = 1 << 30, SPARE_REQUESTS = 1024 };
/* Transfers advance only inside MPI calls, so a rank that expects data sleeps in short naps. */
enum { BUSY_NAP_US = 100, IDLE_NAP_US = 1000 };

typedef struct batch {
  muon_message *messages;
  int32_t count;
  MPI_Request *requests;
  int32_t request_count;
} batch;

typedef struct context {
  MPI_Comm all;
  MPI_Comm role;
  bool initialized_here;
  int64_t capacity;
  batch batches[MUON_LINK_SLOTS];
} context;

static muon_status check(int code, const char *call) {
  if (code == MPI_SUCCESS) return MUON_OK;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, text, &length);
  return MUON_FAIL(MUON_ERROR_TRANSPORT, "%s failed: %s", call, text);
}

static muon_status post(void *opaque, int32_t slot, muon_message *messages, int32_t count) {
  context *c = opaque;
  batch *b = &c->batches[slot];
  *b = (batch){messages, count, b->requests, 0};
  for (const muon_message *m = messages; m < messages + count; m++) {
    for (int64_t start = 0; start < m->bytes; start += PART_BYTES) {
      MUON_CHECK(b->request_count < c->capacity, MUON_ERROR_TRANSPORT, "a transfer is too large");
      char *data = (char *)m->data + start;
      const int bytes = (int)muon_min(PART_BYTES, m->bytes - start);
      MPI_Request *request = &b->requests[b->request_count++];
      MUON_TRY(m->send ? check(MPI_Isend(data, bytes, MPI_BYTE, m->peer, slot, c->all, request),
                               "MPI_Isend")
                       : check(MPI_Irecv(data, bytes, MPI_BYTE, m->peer, slot, c->all, request),
                               "MPI_Irecv"));
    }
  }
  return MUON_OK;
}

static muon_status mark_finished(batch *b) {
  MPI_Request *requests = b->requests;
  for (muon_message *m = b->messages; m < b->messages + b->count; m++) {
    const int parts = (int)muon_ceil_div(m->bytes, PART_BYTES);
    int done = 0;
    MUON_TRY(check(MPI_Testall(parts, requests, &done, MPI_STATUSES_IGNORE), "MPI_Testall"));
    m->done = done;
    requests += parts;
  }
  return MUON_OK;
}

static muon_status wait_for(void *opaque, int32_t slot, int64_t timeout_ms) {
  batch *b = &((context *)opaque)->batches[slot];
  const double start = muon_seconds();
  int done = 0;
  do {
    MUON_TRY(check(MPI_Testall(b->request_count, b->requests, &done, MPI_STATUSES_IGNORE),
                   "MPI_Testall"));
  } while (!done && muon_pause(start, timeout_ms, timeout_ms < 0 ? IDLE_NAP_US : BUSY_NAP_US));
  return mark_finished(b);
}

static void progress(void *opaque) {
  const context *c = opaque;
  for (int slot = MUON_SLOT_GATHER; slot < MUON_SLOT_SCATTER + 2; slot++) {
    const batch *b = &c->batches[slot];
    int done = 1;
    /* This leaves the requests, and any error in them, for wait_for(). */
    for (int32_t i = 0; done && i < b->request_count; i++) {
      MPI_Request_get_status(b->requests[i], &done, MPI_STATUS_IGNORE);
    }
  }
}

static void close_link(muon_link *link, bool faulted) {
  context *c = link->context;
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (!faulted && !finalized) {
    if (c->all != MPI_COMM_NULL) MPI_Comm_free(&c->all);
    if (c->role != MPI_COMM_NULL) MPI_Comm_free(&c->role);
    if (c->initialized_here) MPI_Finalize();
  }
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++) free(c->batches[slot].requests);
  free(c);
  link->context = NULL;
}

static muon_status start_mpi(context *c) {
  int initialized = 0;
  int finalized = 0;
  int provided = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  MUON_CHECK(!finalized, MUON_ERROR_STATE, "MPI has been finalized, and cannot start again");
  if (initialized) return MUON_OK;
  c->initialized_here = true;
  /* Backward hooks call in from other threads, though never two at once. */
  return check(MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
}

static void version(char *text, size_t capacity) {
  char full[MPI_MAX_LIBRARY_VERSION_STRING] = "";
  int length = 0;
  MPI_Get_library_version(full, &length);
  snprintf(text, capacity, "%.*s", (int)strcspn(full, ",\n"), full);
}

/* Whether the launcher has started other tasks, or may have. MPI's start rewrites PMIX_RANK. */
static bool others_were_launched(void) {
  const char *rank = getenv("PMIX_RANK");
  if (rank && strcmp(rank, "0") != 0) return true;
  const char *tasks = getenv("OMPI_COMM_WORLD_SIZE");
  /* Under PMIX_MCA_pmdl=^ompi, the mpirun of Open MPI 5 gives no count. Only a library of that
   * generation can be trusted to have asked it. */
  if (!tasks && getenv("PRTE_LAUNCHED")) {
    static const char ours[] = "Open MPI v";
    char library[64];
    version(library, sizeof library);
    return strncmp(library, ours, strlen(ours)) != 0 ||
           strtol(library + strlen(ours), NULL, 10) < 5;
  }
  /* Slurm comes last: under an mpirun, its variables describe the daemons. */
  if (!tasks) tasks = getenv("PMI_SIZE");
  if (!tasks) tasks = getenv("SLURM_STEP_NUM_TASKS");
  return tasks && strcmp(tasks, "1") != 0;
}

/* An MPI that cannot talk to its launcher may start each task as a world of one, as Open MPI 5 does
 * under `srun --mpi=pmi2`, and Open MPI 4 under the mpirun of 5. Each would then train alone, and
 * save over the others. */
static muon_status check_not_alone(void) {
  int size = 0;
  char library[64];
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  version(library, sizeof library);
  MUON_CHECK(size > 1, MUON_ERROR_TRANSPORT,
             "tasks were launched, but MPI started this one alone, because %s cannot talk to the "
             "launcher; use that MPI's own mpirun, put the launcher's MPI on LD_LIBRARY_PATH, or "
             "for Open MPI, use srun --mpi=pmix",
             library);
  return MUON_OK;
}

static muon_status split(context *c, const int64_t *communicator, bool service, muon_link *link) {
  const bool in_company = others_were_launched();
  MUON_TRY(start_mpi(c));
  MPI_Comm parent = communicator ? MPI_Comm_f2c((MPI_Fint)*communicator) : MPI_COMM_WORLD;
  MUON_REQUIRE(parent != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  if (parent == MPI_COMM_WORLD && in_company) MUON_TRY(check_not_alone());
  MUON_TRY(check(MPI_Comm_split(parent, 0, service, &c->all), "MPI_Comm_split"));
  MUON_TRY(check(MPI_Comm_split(c->all, service, 0, &c->role), "MPI_Comm_split"));
  MPI_Comm_set_errhandler(c->all, MPI_ERRORS_RETURN);
  MPI_Comm_rank(c->all, &link->rank);
  MPI_Comm_size(c->all, &link->size);
  MUON_REQUIRE(link->size <= MUON_MAX_RANKS, "there are %d ranks; the limit is %d", link->size,
               MUON_MAX_RANKS);
  c->capacity = 2 * (int64_t)link->size + SPARE_REQUESTS;
  for (int slot = 0; slot < MUON_LINK_SLOTS; slot++)
    MUON_NEW(c->batches[slot].requests, c->capacity);
  return MUON_OK;
}

static muon_status open_link(const int64_t *communicator, bool service, muon_link *link) {
  context *c = NULL;
  MUON_NEW(c, 1);
  c->all = c->role = MPI_COMM_NULL;
  *link = (muon_link){.context = c, .post = post, .wait = wait_for};
  const muon_status status = split(c, communicator, service, link);
  if (status != MUON_OK) close_link(link, true);
  return status;
}

static int64_t role_communicator(const muon_link *link) {
  return MPI_Comm_c2f(((const context *)link->context)->role);
}

MUON_API const muon_mpi_module muon_module_mpi = {MUON_MODULE_HEADER, open_link,  role_communicator,
                                                  progress,           close_link, version};
