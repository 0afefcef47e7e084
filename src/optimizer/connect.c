/* Opens each rank's device, and the link that moves its memory. */
#include "optimizer/stages.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* What a rank tells the others about its device. The payload has one per rank, and then the NCCL
 * library of rank 0. */
typedef struct device_info {
  muon_device_kind device;
  int32_t threads;
  int32_t nccl_version;
  muon_gpu_id gpu;
  double speed;
  int64_t state_cap_bytes;
} device_info;

static device_info *devices_of(const muon_setup *setup) {
  return (device_info *)setup->payload.data;
}

static muon_nccl_library *library_of(const muon_setup *setup) {
  return (muon_nccl_library *)(devices_of(setup) + setup->world->link.size);
}

static bool is_service(const muon_world *world) { return world->info.rank >= world->info.trainers; }

static bool wants_nccl(const muon_engine *engine) {
  return engine->settings.device == MUON_DEVICE_CUDA &&
         engine->settings.transport == MUON_TRANSPORT_AUTO &&
         engine->state.channel.world->link.size > 1;
}

/* Trainers and service ranks take turns on a node's processors, unless the settings overlap them.
 */
static int32_t share_of_processors(const muon_engine *engine) {
  const muon_world *world = engine->state.channel.world;
  const muon_rank_info *own = &world->ranks[world->info.rank];
  const muon_settings *settings = &engine->settings;
  const bool overlap = settings->delay || settings->early || settings->mixed;
  int32_t rivals = 0;
  for (const muon_rank_info *c = world->ranks; c < world->ranks + world->link.size; c++) {
    rivals += c->node == own->node && c->processors == own->processors &&
              (overlap || c->service == own->service);
  }
  cpu_set_t processors;
  if (rivals <= 1 || sched_getaffinity(0, sizeof processors, &processors) != 0) return 0;
  return (int32_t)muon_max(1, CPU_COUNT(&processors) / rivals);
}

static muon_status check_resources(const muon_resources *r) {
  MUON_REQUIRE(r->threads >= 0, "threads is %d; it must not be negative", r->threads);
  MUON_REQUIRE(isfinite(r->speed) && r->speed >= 0, "speed is %g; it must be positive", r->speed);
  MUON_REQUIRE(r->state_cap_bytes >= 0, "state_cap_bytes is %ld; it must not be negative",
               r->state_cap_bytes);
  MUON_REQUIRE(!r->allocator.allocate == !r->allocator.release,
               "the allocator needs both allocate() and release()");
  return MUON_OK;
}

static muon_status open_device(muon_setup *setup, muon_device_kind kind) {
  muon_engine *engine = setup->engine;
  muon_resources *resources = &setup->args.resources;
  MUON_TRY(check_resources(resources));
  if (resources->threads == 0 && !getenv("OMP_NUM_THREADS")) {
    resources->threads = share_of_processors(engine);
  }
  muon_device *device = NULL;
  MUON_TRY(muon_device_open(kind, resources, &device));
  /* A tally for each piece, and one for the owner's sums. */
  MUON_TRY(muon_queue_open(device, setup->args.piece_count + 1, setup->world->timeout_ms,
                           &engine->queue));

  device_info *own = &devices_of(setup)[setup->world->info.rank];
  own->device = kind;
  own->threads = device->threads;
  own->speed = muon_planned_speed(setup->args.timeline, resources);
  own->state_cap_bytes = resources->state_cap_bytes;
  if (kind != MUON_DEVICE_CUDA) return MUON_OK;
  const muon_cuda_module *cuda = NULL;
  MUON_TRY(muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda));
  MUON_TRY(cuda->identify(resources->gpu, &own->gpu));
  if (!wants_nccl(engine)) return MUON_OK;

  muon_nccl_library library = {0};
  MUON_TRY(muon_module_open("nccl", MUON_ERROR_TRANSPORT, (const void **)&engine->nccl));
  MUON_TRY(engine->nccl->load(is_service(setup->world) ? library_of(setup)->path : NULL, &library));
  own->nccl_version = library.version;
  if (setup->world->info.rank == 0) *library_of(setup) = library;
  return MUON_OK;
}

/* Collective. NCCL cannot reach a service on the CPU, so that makes the transport staged. */
static muon_status choose_transport(muon_setup *setup) {
  if (!wants_nccl(setup->engine) || setup->world->info.services == 0) return MUON_OK;
  MUON_AUTOFREE muon_bytes on_cpu = {0};
  const muon_status status = muon_bytes_append(&on_cpu, &setup->args.on_cpu, sizeof(bool));
  MUON_TRY(
      muon_channel_agree(setup->args.channel, setup->args.call, status, &on_cpu, muon_fold_or));
  if (status == MUON_OK && on_cpu.data[0])
    setup->engine->settings.transport = MUON_TRANSPORT_STAGED;
  return MUON_OK;
}

muon_status muon_setup_trainer_device(muon_setup *setup) {
  MUON_TRY(choose_transport(setup));
  /* A send that waits in NCCL for another trainer's next hand-over would deadlock with any wait for
   * the whole GPU that precedes a collective call of the trainers. */
  MUON_REQUIRE(!setup->plan->early || !wants_nccl(setup->engine) ||
                   setup->world->info.trainers == 1,
               "early hand-over from several CUDA trainers needs the staged transport");
  setup->holdings = setup->payload;
  setup->payload = (muon_bytes){0};
  const int64_t bytes =
      setup->world->link.size * (int64_t)sizeof(device_info) + (int64_t)sizeof(muon_nccl_library);
  MUON_TRY(muon_bytes_resize(&setup->payload, bytes));
  memset(setup->payload.data, 0, (size_t)bytes);
  return is_service(setup->world) ? MUON_OK : open_device(setup, setup->engine->settings.device);
}

static bool same_gpu(const muon_gpu_id *a, const muon_gpu_id *b) {
  return memcmp(a, b, sizeof *a) == 0;
}

/* A node's service ranks take, in order, the visible GPUs that no trainer has. Under a mask that
 * shows each rank its own GPU, that wraps around to it. */
static muon_status find_free_gpu(const muon_setup *setup, int32_t *gpu) {
  const muon_cuda_module *cuda = NULL;
  int32_t count = 0;
  MUON_TRY(muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda));
  MUON_TRY(cuda->count(&count));
  enum { MOST_GPUS = 256 };
  int32_t unused[MOST_GPUS];
  int32_t unused_count = 0;
  for (int32_t g = 0; g < muon_min(count, MOST_GPUS); g++) {
    muon_gpu_id id;
    MUON_TRY(cuda->identify(g, &id));
    bool taken = false;
    for (int32_t r = 0; r < setup->world->info.trainers; r++) {
      taken |= same_gpu(&id, &devices_of(setup)[r].gpu);
    }
    if (!taken) unused[unused_count++] = g;
  }
  const int32_t turn = setup->world->info.local_rank;
  *gpu = unused_count > 0 ? unused[turn % unused_count] : turn % count;
  return MUON_OK;
}

muon_status muon_setup_service_device(muon_setup *setup) {
  if (!is_service(setup->world)) return MUON_OK;
  const muon_settings *settings = &setup->engine->settings;
  if (setup->args.on_cpu) return open_device(setup, MUON_DEVICE_CPU);
  if (settings->device != MUON_DEVICE_CUDA) return open_device(setup, settings->device);
  const muon_status status = find_free_gpu(setup, &setup->args.resources.gpu);
  MUON_CHECK(status == MUON_OK, status,
             "the trainers use CUDA, but this service rank has no GPU, and computes on the CPU "
             "only if asked to: %s",
             muon_last_error());
  return open_device(setup, MUON_DEVICE_CUDA);
}

/* Each rank checks its own device_info against all others. */
static muon_status check_gpu(const muon_setup *setup) {
  const device_info *devices = devices_of(setup);
  const int32_t rank = setup->world->info.rank;
  if (devices[rank].device != MUON_DEVICE_CUDA) return MUON_OK;
  MUON_CHECK(devices[rank].nccl_version == devices[0].nccl_version, MUON_ERROR_MISMATCH,
             "this rank has NCCL %d, but rank 0 has %d, from %s", devices[rank].nccl_version,
             devices[0].nccl_version, library_of(setup)->path);
  for (int32_t r = 0; r < rank && !setup->engine->settings.share_gpus; r++) {
    MUON_REQUIRE(!same_gpu(&devices[r].gpu, &devices[rank].gpu),
                 "ranks %d and %d use the same GPU; give each its own, or set share_gpus and the "
                 "staged transport",
                 r, rank);
  }
  return MUON_OK;
}

muon_status muon_setup_members(muon_setup *setup, muon_device_kind *owners_device) {
  const muon_world *world = setup->world;
  const device_info *devices = devices_of(setup);
  MUON_TRY(check_gpu(setup));
  MUON_NEW(setup->members, world->link.size);
  *owners_device = devices[world->link.size - 1].device;
  for (int32_t r = 0; r < world->link.size; r++) {
    const muon_rank_info *rank_info = &world->ranks[r];
    const bool may_own = rank_info->service || setup->engine->settings.mixed;
    MUON_CHECK(!may_own || devices[r].device == *owners_device, MUON_ERROR_MISMATCH,
               "ranks %d and %d would own matrices on different kinds of device", r,
               world->link.size - 1);
    setup->members[r] = (muon_member){rank_info->node, rank_info->service, devices[r].threads,
                                      devices[r].speed, devices[r].state_cap_bytes};
  }
  return MUON_OK;
}

muon_status muon_setup_nccl_id(muon_setup *setup) {
  const muon_engine *engine = setup->engine;
  setup->payload.size = 0;
  if (!setup->has_traffic || !wants_nccl(engine) || setup->world->info.rank > 0) return MUON_OK;
  muon_nccl_id unique;
  MUON_TRY(engine->nccl->make_id(&unique));
  return muon_bytes_append(&setup->payload, &unique, sizeof unique);
}

/* With `early`, the two slots have room between them for all that this rank sends in a step. */
static int32_t gather_mirrors(const muon_plan *plan) {
  const muon_route *route = &plan->matrices;
  const int64_t *starts = route->moves[MUON_GATHER][MUON_HOLDER].start;
  int64_t transfers = 0;
  for (int32_t round = 0; plan->early && round < route->rounds; round++) {
    if (starts[round + 1] > starts[round]) transfers += route->slices[2 * round + MUON_GATHER];
  }
  return (int32_t)muon_max(1, muon_ceil_div(transfers, 2));
}

muon_status muon_setup_link(muon_setup *setup) {
  muon_engine *engine = setup->engine;
  const muon_world *world = setup->world;
  setup->payload.size = 0;
  engine->link = (muon_link){.rank = world->link.rank, .size = world->link.size};
  if (!setup->has_traffic) return MUON_OK;
  if (wants_nccl(engine)) {
    engine->link_kind = MUON_LINK_NCCL;
    const muon_status status =
        engine->nccl->open((const muon_nccl_id *)setup->payload.data, engine->queue.device,
                           world->timeout_ms, &engine->link);
    MUON_CHECK(status == MUON_OK || !engine->settings.share_gpus, status,
               "ranks that share a GPU need the staged transport: %s", muon_last_error());
    return status;
  }
  if (world->mpi) {
    engine->queue.device->interlude = world->mpi->progress;
    engine->queue.device->interlude_context = world->bare_link.context;
  }
  /* A trainer on the CPU would gain nothing: its own core does the copying either way. */
  if (engine->plan.early && engine->plan.delay && !engine->settings.mixed &&
      engine->settings.transport == MUON_TRANSPORT_STAGED &&
      engine->settings.device != MUON_DEVICE_CPU)
    MUON_TRY(muon_prefetch_open(&engine->stepper.prefetch, &engine->stepper.matrices));
  if (engine->settings.transport == MUON_TRANSPORT_AUTO ||
      engine->queue.device->kind == MUON_DEVICE_CPU) {
    engine->link_kind = MUON_LINK_HOST;
    engine->link = world->link;
    return MUON_OK;
  }
  muon_mirrors mirrors[MUON_LINK_SLOTS];
  for (int s = 0; s < MUON_LINK_SLOTS; s++)
    mirrors[s] = (muon_mirrors){engine->stepper.workspace.slots[s].bytes, 1};
  mirrors[MUON_SLOT_GATHER].count = mirrors[MUON_SLOT_GATHER + 1].count =
      gather_mirrors(&engine->plan);
  engine->link_kind = MUON_LINK_STAGED;
  return muon_staging_open(&world->link, engine->queue.device, mirrors, world->timeout_ms,
                           &engine->link);
}

static muon_status greet(muon_engine *engine, muon_call call) {
  MUON_AUTOFREE bool *peers = NULL;
  MUON_NEW(peers, engine->link.size);
  const muon_route *routes[] = {&engine->plan.matrices, &engine->plan.passive};
  for (int r = 0; r < 2; r++) {
    for (int side = 0; side < 2; side++) {
      for (int64_t i = 0; i < routes[r]->segment_count[side]; i++) {
        peers[routes[r]->segments[side][i].peer] = true;
      }
    }
  }
  muon_transfer_buffer *slot = &engine->stepper.workspace.slots[MUON_SLOT_GATHER];
  int32_t count = 0;
  for (int32_t peer = 0; peer < engine->link.size; peer++) {
    for (int send = 0; send < 2 && peers[peer] && peer != engine->link.rank; send++, count++) {
      slot->messages[count] =
          (muon_message){.data = slot->data + count, .bytes = 1, .peer = peer, .send = send};
    }
  }
  MUON_TRY(muon_link_post(&engine->link, MUON_SLOT_GATHER, slot->messages, count, call));
  return muon_link_await(&engine->link, MUON_SLOT_GATHER, slot->messages, count,
                         engine->state.channel.world->timeout_ms, call);
}

/* Links connect two ranks on first use, and wait for the peer to do so. That must not be in a step.
 */
muon_status muon_setup_greeting(muon_setup *setup) {
  const muon_status status = greet(setup->engine, setup->args.call);
  return setup->has_traffic ? muon_world_break(setup->world, status) : status;
}
