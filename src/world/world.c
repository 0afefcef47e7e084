/* A world's life: ranks join, learn which of them train and which share a node, and leave. Also the
 * public allgather. */
#include "world/world.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define DEFAULT_TIMEOUT_MS (INT64_C(30) * 60 * 1000)
#define LONGEST_TIMEOUT_MS (INT64_C(1) << 40)

static muon_status find_timeout(const muon_world_options *options, int64_t *timeout_ms) {
  int64_t value = options ? options->timeout_ms : 0;
  MUON_REQUIRE(value >= 0, "timeout_ms is %ld; it must not be negative", value);
  const char *text = getenv("MUONSHARD_TIMEOUT_MS");
  if (value == 0 && text && text[0]) {
    char *end = NULL;
    value = strtoll(text, &end, 10);
    MUON_REQUIRE(value > 0 && !*end,
                 "MUONSHARD_TIMEOUT_MS is '%.40s'; it must be a positive whole number", text);
  }
  if (value > 0) *timeout_ms = muon_min(value, LONGEST_TIMEOUT_MS);
  return MUON_OK;
}

static muon_status introduce(const muon_world *world, bool service, muon_bytes *table) {
  char host[256] = "";
  cpu_set_t processors;
  CPU_ZERO(&processors);
  gethostname(host, sizeof host - 1);
  sched_getaffinity(0, sizeof processors, &processors);
  muon_rank_info *rank_info = NULL;
  MUON_TRY(muon_table_open(world, table, sizeof *rank_info, (void **)&rank_info));
  rank_info->service = service;
  rank_info->host = XXH3_64bits(host, strlen(host));
  rank_info->processors = XXH3_64bits(&processors, sizeof processors);
  return MUON_OK;
}

muon_status muon_table_open(const muon_world *world, muon_bytes *table, size_t entry_bytes,
                            void **own) {
  MUON_TRY(muon_bytes_resize(table, world->link.size * (int64_t)entry_bytes));
  memset(table->data, 0, (size_t)table->size);
  *own = table->data + (size_t)world->link.rank * entry_bytes;
  return MUON_OK;
}

static muon_status count_roles(muon_world *world) {
  muon_rank_info *all = world->ranks;
  muon_world_info *info = &world->info;
  int32_t nodes = 0;
  for (int32_t r = 0; r < world->link.size; r++) {
    /* Launchers mostly fill one node after another, so the search backwards is short. */
    int32_t neighbour = r - 1;
    while (neighbour >= 0 && all[neighbour].host != all[r].host) neighbour--;
    all[r].node = neighbour >= 0 ? all[neighbour].node : nodes++;
    MUON_REQUIRE(all[r].service || info->services == 0,
                 "rank %d trains, but the link must number trainers before service ranks", r);
    info->services += all[r].service;
    info->trainers += !all[r].service;
    const muon_rank_info *own = &all[info->rank];
    if (all[r].host != own->host) continue;
    info->local_trainers += !all[r].service;
    info->local_rank += r < info->rank && all[r].service == own->service;
  }
  MUON_REQUIRE(info->trainers > 0, "there are service ranks but no trainers; launch both together, "
                                   "as in: mpirun -n 2 TRAINER : -n 2 muonshard serve");
  return MUON_OK;
}

static muon_status join(muon_world *world, const muon_world_options *options) {
  muon_bytes table = {0};
  world->info.rank = world->link.rank;
  world->timeout_ms = DEFAULT_TIMEOUT_MS;
  muon_status status = find_timeout(options, &world->timeout_ms);
  if (status == MUON_OK) status = introduce(world, options && options->service, &table);
  status = muon_channel_agree((muon_channel){world}, MUON_CALL_JOIN, status, &table, muon_fold_or);
  world->ranks = (muon_rank_info *)table.data;
  MUON_TRY(status);
  return count_roles(world);
}

muon_status muon_world_lock(muon_world *world, const char *call, muon_world **held) {
  MUON_REQUIRE(world, "%s: the world or the optimizer is NULL", call);
  MUON_CHECK(pthread_mutex_lock(&world->busy) == 0, MUON_ERROR_STATE,
             "%s: this thread is within another call on the same world", call);
  *held = world;
  return MUON_OK;
}

void muon_world_unlock(muon_world **held) {
  if (*held) pthread_mutex_unlock(&(*held)->busy);
}

void muon_client_destroy(muon_client *client) {
  muon_world *world = client->channel.world;
  muon_client **link = &world->clients;
  while (*link != client) link = &(*link)->next;
  *link = client->next;
  if (world->stepping == client->channel.id) world->stepping = 0;
  client->destroy(client);
}

static void free_world(muon_world *world, bool faulted) {
  while (world->clients) muon_client_destroy(world->clients);
  if (world->mpi) world->mpi->close(&world->bare_link, faulted);
  if (world->broken) return;
  free(world->ranks);
  free(world->request.data);
  free(world->agreement.parts.data);
  free(world);
}

/* Takes over an MPI link, even if it fails. */
static muon_status create(muon_link link, const muon_mpi_module *mpi,
                          const muon_world_options *options, muon_world **result) {
  muon_world *world = muon_allocate(1, sizeof *world);
  if (!world) {
    if (mpi) mpi->close(&link, true);
    return MUON_ERROR_MEMORY;
  }
  world->link = world->bare_link = link;
  world->mpi = mpi;
  world->busy = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  const muon_status status = join(world, options);
  if (status != MUON_OK) {
    free_world(world, world->broken);
    return status;
  }
  *result = world;
  return MUON_OK;
}

muon_status muon_world_create_linked(const muon_link *link, const muon_world_options *options,
                                     muon_world **world) {
  MUON_REQUIRE(world, "the pointer for the new world is NULL");
  *world = NULL;
  if (!link) return create((muon_link){.size = 1}, NULL, options, world);
  MUON_REQUIRE(link->post && link->wait, "the link lacks post() or wait()");
  MUON_REQUIRE(link->rank >= 0 && link->rank < link->size && link->size <= MUON_MAX_RANKS,
               "the link says rank %d of %d; the limit is %d ranks", link->rank, link->size,
               MUON_MAX_RANKS);
  return create(*link, NULL, options, world);
}

static muon_status create_over_mpi(const int64_t *communicator, const muon_world_options *options,
                                   muon_world **world) {
  MUON_REQUIRE(world, "the pointer for the new world is NULL");
  *world = NULL;
  const muon_mpi_module *mpi = NULL;
  muon_link link = {0};
  MUON_TRY(muon_module_open("mpi", MUON_ERROR_TRANSPORT, (const void **)&mpi));
  MUON_TRY(mpi->open(communicator, options && options->service, &link));
  return create(link, mpi, options, world);
}

muon_status muon_world_create(const muon_world_options *options, muon_world **world) {
  const bool launched = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
  if (launched) return create_over_mpi(NULL, options, world);
  const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
  MUON_REQUIRE(!tasks || strcmp(tasks, "1") == 0,
               "srun started %.20s tasks without MPI support; pass it --mpi=pmix", tasks);
  return muon_world_create_linked(NULL, options, world);
}

/* These two are declared in muonshard/mpi.h, which the library cannot include. */
MUON_API muon_status muon_world_create_fortran(int64_t communicator,
                                               const muon_world_options *options,
                                               muon_world **world) {
  return create_over_mpi(&communicator, options, world);
}

MUON_API muon_status muon_world_trainers_fortran(const muon_world *world, int64_t *communicator) {
  MUON_REQUIRE(world && world->mpi && communicator, "this world does not run over MPI");
  *communicator = world->mpi->role_communicator(&world->bare_link);
  return MUON_OK;
}

muon_world_info muon_world_describe(const muon_world *world) {
  return world ? world->info : (muon_world_info){0};
}

static muon_status offer(const muon_world *world, const void *mine, int64_t bytes, const void *all,
                         muon_bytes *table) {
  MUON_REQUIRE(bytes > 0 && bytes <= INT32_MAX, "muon_world_allgather: cannot gather %ld bytes",
               bytes);
  MUON_REQUIRE(mine && all, "muon_world_allgather: a buffer is NULL");
  void *own = NULL;
  MUON_TRY(muon_table_open(world, table, (size_t)bytes, &own));
  memcpy(own, mine, (size_t)bytes);
  return MUON_OK;
}

muon_status muon_world_allgather(muon_world *world, const void *mine, int64_t bytes, void *all) {
  MUON_HOLD(world);
  MUON_TRY(muon_world_ready(world, MUON_CALL_ALLGATHER));
  MUON_AUTOFREE muon_bytes table = {0};
  const muon_status offered = offer(world, mine, bytes, all, &table);
  MUON_TRY(muon_channel_agree((muon_channel){world}, MUON_CALL_ALLGATHER, offered, &table,
                              muon_fold_or));
  if (offered == MUON_OK) memcpy(all, table.data, (size_t)(bytes * world->info.trainers));
  return offered;
}

/* The lock cannot be held while it is freed. */
static muon_status await_other_threads(muon_world *world) {
  MUON_HOLD(world);
  return MUON_OK;
}

muon_status muon_world_destroy(muon_world *world) {
  if (!world) return MUON_OK;
  MUON_TRY(await_other_threads(world));
  muon_status status = MUON_OK;
  if (world->info.rank < world->info.trainers) {
    status = muon_world_ready(world, MUON_CALL_LEAVE);
    if (world->stepping && world->link.size > 1) (void)muon_world_break(world, status);
    if (status == MUON_OK) status = muon_agree(world, &(muon_collective){.call = MUON_CALL_LEAVE});
  }
  free_world(world, status != MUON_OK || world->broken);
  return status;
}

muon_status muon_world_release(muon_world *world) {
  if (!world) return MUON_OK;
  MUON_TRY(await_other_threads(world));
  MUON_CHECK(!world->mpi && world->info.services == 0, MUON_ERROR_STATE,
             "muon_world_release: MPI and service ranks need muon_world_destroy");
  if (world->stepping && world->link.size > 1) {
    (void)muon_world_break(world, MUON_FAIL(MUON_ERROR_STATE, "a step is open"));
  }
  world->released = true;
  free_world(world, world->broken);
  return MUON_OK;
}

static void destroy_on_success(int exit_status, void *argument) {
  muon_world *world = argument;
  if (exit_status != 0 || getpid() != world->process) return;
  world->exiting = true;
  world->link = world->bare_link;
  /* No caller is left to tell, and the launcher ends the other ranks before they can say it. */
  if (muon_world_destroy(world) == MUON_ERROR_MISMATCH) {
    fprintf(stderr,
            "muonshard: a trainer exits while another is in a collective call: %s. Every rank must "
            "make each save, load and step, not only rank 0\n",
            muon_last_error());
  }
}

muon_status muon_world_destroy_at_exit(muon_world *world) {
  MUON_REQUIRE(world, "muon_world_destroy_at_exit: the world is NULL");
  world->process = getpid();
  MUON_CHECK(on_exit(destroy_on_success, world) == 0, MUON_ERROR_MEMORY,
             "out of host memory for an exit handler");
  return MUON_OK;
}
