/* The links for device memory alone, on two ranks under mpirun: slots in flight together, a late
 * peer and a silent one. */
#include "world/world.h"

#include <stdio.h>
#include <string.h>

enum { BYTES = 1 << 20, DEADLINE_MS = 60000 };

typedef struct rig {
  muon_world *world;
  muon_device *device;
  const muon_nccl_module *nccl;
  muon_link link;
  char *memory; /* what is sent, then what each of two slots receives */
} rig;

static muon_status set_up(rig *r) {
  MUON_TRY(muon_world_create(NULL, &r->world));
  const muon_world_info info = muon_world_describe(r->world);
  MUON_REQUIRE(info.trainers == 2, "it needs two ranks, not %d", info.trainers);
  const muon_cuda_module *cuda = NULL;
  int32_t gpus = 0;
  MUON_TRY(muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda));
  MUON_TRY(cuda->count(&gpus));
  MUON_TRY(cuda->open(&(muon_resources){.gpu = info.local_rank % gpus}, &r->device));
  MUON_TRY(
      r->device->table->allocate(r->device, MUON_SPACE_DEVICE, 3L * BYTES, (void **)&r->memory));

  muon_nccl_library library;
  muon_nccl_id own = {{0}};
  muon_nccl_id ids[2];
  MUON_TRY(muon_module_open("nccl", MUON_ERROR_TRANSPORT, (const void **)&r->nccl));
  MUON_TRY(r->nccl->load(NULL, &library));
  if (info.rank == 0) MUON_TRY(r->nccl->make_id(&own));
  MUON_TRY(muon_world_allgather(r->world, &own, sizeof own, ids));
  r->link = (muon_link){.rank = info.rank, .size = 2};
  return r->nccl->open(&ids[0], r->device, DEADLINE_MS, &r->link);
}

static muon_status slots_carry_what_was_queued_before_them(rig *r) {
  static char host[3 * BYTES];
  const int32_t peer = 1 - r->link.rank;
  muon_message messages[2][2];
  for (int i = 0; i < BYTES; i++) host[i] = (char)(i % 101 + r->link.rank);
  MUON_TRY(r->device->table->transfer(r->device, r->memory, host, BYTES));
  for (int64_t slot = 0; slot < 2; slot++) {
    messages[slot][0] = (muon_message){r->memory + slot, BYTES - slot, peer, true, false};
    messages[slot][1] =
        (muon_message){r->memory + (1 + slot) * BYTES, BYTES - slot, peer, false, false};
    MUON_TRY(r->link.post(r->link.context, MUON_SLOT_GATHER + (int32_t)slot, messages[slot], 2));
  }
  for (int32_t slot = 1; slot >= 0; slot--) {
    MUON_TRY(r->link.wait(r->link.context, MUON_SLOT_GATHER + slot, DEADLINE_MS));
    MUON_REQUIRE(messages[slot][0].done && messages[slot][1].done, "slot %d timed out", slot);
  }
  MUON_TRY(r->device->table->transfer(r->device, host, r->memory, sizeof host));
  for (int i = 0; i < 2 * BYTES - 1; i++)
    MUON_REQUIRE(host[BYTES + i] == (i % BYTES + i / BYTES) % 101 + peer, "byte %d is wrong", i);
  return MUON_OK;
}

enum { BATCHES = 6 };

/* Rank 0 fills its two slots again and again, with no wait for the GPU or for the peer. */
static muon_status send_ahead(const rig *r, const muon_link *link, muon_message *messages) {
  static char host[BYTES];
  for (int64_t i = 0; i < BATCHES; i++) {
    const int32_t slot = (int32_t)(i % 2);
    if (i >= 2) {
      MUON_TRY(link->wait(link->context, slot, 0));
      MUON_REQUIRE(messages[slot].done, "batch %ld holds up its slot", i - 2);
    }
    messages[slot] = (muon_message){r->memory + (int64_t)slot * BYTES, BYTES, 1, true, false};
    memset(host, (int)i, BYTES);
    MUON_TRY(r->device->table->transfer(r->device, messages[slot].data, host, BYTES));
    MUON_TRY(link->post(link->context, slot, &messages[slot], 1));
  }
  return MUON_OK;
}

static muon_status receive_late(const rig *r, const muon_link *link) {
  static char host[BYTES];
  for (int32_t i = 0; i < BATCHES; i++) {
    muon_message message = {r->memory, BYTES, 0, false, false};
    MUON_TRY(link->post(link->context, i % 2, &message, 1));
    MUON_TRY(muon_link_await(link, i % 2, &message, 1, DEADLINE_MS, MUON_CALL_STEP));
    MUON_TRY(r->device->table->transfer(r->device, host, r->memory, BYTES));
    MUON_REQUIRE(host[0] == i && host[BYTES - 1] == i, "batch %d holds %d", i, host[0]);
  }
  return MUON_OK;
}

static muon_status staged_sends_do_not_wait_for_a_late_peer(rig *r) {
  const muon_mirrors mirrors[MUON_LINK_SLOTS] = {{BYTES, BATCHES / 2}, {BYTES, BATCHES / 2}};
  muon_link link = {0};
  muon_message messages[2];
  char both[2];
  MUON_TRY(muon_staging_open(&r->world->link, r->device, mirrors, DEADLINE_MS, &link));
  if (link.rank == 0) MUON_TRY(send_ahead(r, &link, messages));
  MUON_TRY(muon_world_allgather(r->world, "", 1, both));
  if (link.rank == 1) MUON_TRY(receive_late(r, &link));
  for (int32_t slot = 0; link.rank == 0 && slot < 2; slot++)
    MUON_TRY(muon_link_await(&link, slot, &messages[slot], 1, DEADLINE_MS, MUON_CALL_STEP));
  muon_staging_close(&link, false);
  return MUON_OK;
}

/* Releasing memory waits for the GPU, so it returns only if the abort has ended NCCL's kernel. */
static muon_status a_silent_peer_leaves_a_batch_unmarked_and_an_abort_frees_the_gpu(rig *r) {
  muon_message message = {r->memory, BYTES, 1, false, false};
  if (r->link.rank == 0) {
    MUON_TRY(r->link.post(r->link.context, MUON_SLOT_SCATTER, &message, 1));
    MUON_TRY(r->link.wait(r->link.context, MUON_SLOT_SCATTER, 0));
    MUON_TRY(r->link.wait(r->link.context, MUON_SLOT_SCATTER, 200));
    MUON_REQUIRE(!message.done, "a message that nobody sent is marked as done");
  }
  char both[2];
  MUON_TRY(muon_world_allgather(r->world, "", 1, both));
  r->nccl->close(&r->link, true);
  r->device->table->release(r->device, MUON_SPACE_DEVICE, r->memory);
  r->device->table->close(r->device);
  return muon_world_destroy(r->world);
}

int main(void) {
  rig r = {0};
  if (set_up(&r) == MUON_OK && slots_carry_what_was_queued_before_them(&r) == MUON_OK &&
      staged_sends_do_not_wait_for_a_late_peer(&r) == MUON_OK &&
      a_silent_peer_leaves_a_batch_unmarked_and_an_abort_frees_the_gpu(&r) == MUON_OK)
    return 0;
  fprintf(stderr, "test-link: %s\n", muon_last_error());
  return 1;
}
