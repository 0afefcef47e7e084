/* A rank that owns matrices and trains nothing: it joins whichever call the trainers make. */
#include "checkpoint/save.h"
#include "optimizer/optimizer.h"

static muon_optimizer *find_optimizer(const muon_world *world, int32_t id) {
  muon_client *client = world->clients;
  while (client && client->channel.id != id) client = client->next;
  return (muon_optimizer *)client;
}

static muon_status join_call(muon_optimizer *optimizer, muon_call call, const muon_bytes *request) {
  muon_state *state = &optimizer->engine->state;
  switch (call) {
  case MUON_CALL_REPLAN:
    return muon_replan_serve(optimizer);
  case MUON_CALL_REBALANCE:
    return muon_rebalance_serve(optimizer);
  case MUON_CALL_STEP:
    return muon_step_serve(optimizer, request);
  case MUON_CALL_READ:
  case MUON_CALL_WRITE:
    return muon_state_move(state, call, call == MUON_CALL_WRITE, request, state->queue);
  case MUON_CALL_PROGRESS:
    muon_progress_serve(optimizer, request);
    return MUON_OK;
  case MUON_CALL_STATS:
    return muon_stats_serve(optimizer);
  case MUON_CALL_METRICS:
    return muon_recorder_share(&optimizer->engine->stepper.recorder,
                               *(const int64_t *)request->data);
  case MUON_CALL_SAVE:
    return muon_save_serve(state);
  case MUON_CALL_LOAD:
    return muon_load_serve(optimizer, request);
  case MUON_CALL_DESTROY:
    muon_client_destroy(&optimizer->client);
    return MUON_OK;
  default:
    return muon_world_break(
        state->channel.world,
        MUON_FAIL(MUON_ERROR_MISMATCH, "a service rank cannot join %s", muon_call_name(call)));
  }
}

muon_status muon_serve(muon_world *world, const muon_resources *resources, bool on_cpu) {
  MUON_REQUIRE(world && world->info.rank >= world->info.trainers,
               "muon_serve needs a world that this rank joined as a service rank");
  const muon_resources defaults = {0};
  const muon_envelope *envelope = &world->agreement.envelope;
  muon_status status = MUON_ERROR_STATE;
  /* The trainers hear of any other error too, and decide whether to go on. */
  while (!world->broken) {
    world->request.size = 0;
    status =
        muon_agree(world, &(muon_collective){.call = MUON_CALL_ANY, .payload = &world->request});
    if (status != MUON_OK) continue;
    if (envelope->call == MUON_CALL_LEAVE) return MUON_OK;
    muon_optimizer *optimizer = find_optimizer(world, envelope->client);
    if (envelope->call == MUON_CALL_CREATE) {
      status = muon_create_serve(world, resources ? resources : &defaults, on_cpu);
    } else if (optimizer) {
      status = join_call(optimizer, (muon_call)envelope->call, &world->request);
    }
  }
  return MUON_FAIL(status, "%s", world->fault);
}
