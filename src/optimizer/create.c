/* An optimizer's life: it is created, may plan again, and is destroyed. */
#include "optimizer/config.h"
#include "optimizer/optimizer.h"
#include "optimizer/sizes.h"

#include <stdlib.h>

/* What a trainer passes, brought to this library's sizes. */
typedef struct offer {
  muon_config config;
  muon_piece *pieces;
  int64_t count;
} offer;

static muon_status read_offer(const muon_config *config, const muon_piece *pieces,
                              const muon_sizes *sizes, offer *o) {
  MUON_TRY(muon_sizes_check(sizes));
  MUON_REQUIRE(o->count >= 0 && o->count <= MUON_MAX_PIECES,
               "there are %ld pieces; the limit is %d", o->count, MUON_MAX_PIECES);
  MUON_REQUIRE(o->count == 0 || pieces, "the array of pieces is NULL");
  MUON_NEW(o->pieces, o->count);
  for (int64_t i = 0; i < o->count; i++) muon_piece_read(pieces, i, sizes, &o->pieces[i]);
  return muon_config_read(config, &o->config);
}

/* The call's first agreement, which leaves the settings in the world's `request`. */
static muon_status agree_on_settings(muon_channel channel, muon_call call, muon_status status,
                                     const offer *o, bool same_pieces) {
  muon_bytes *settings = &channel.world->request;
  settings->size = 0;
  if (status == MUON_OK) status = muon_settings_offer(&o->config, same_pieces, settings);
  MUON_TRY(muon_channel_agree(channel, call, status, settings, muon_settings_fold));
  return status;
}

static void destroy(muon_client *client) {
  muon_optimizer *optimizer = (muon_optimizer *)client;
  muon_engine_destroy(optimizer->engine);
  muon_trace_close(&optimizer->timeline);
  free(optimizer);
}

muon_status muon_optimizer_swap(muon_optimizer *optimizer, muon_engine *engine,
                                muon_status status) {
  if (status == MUON_OK && optimizer->engine)
    engine->stepper.recorder.period = optimizer->engine->stepper.recorder.period;
  muon_engine_destroy(status == MUON_OK ? optimizer->engine : engine);
  if (status != MUON_OK) return status;
  optimizer->engine = engine;
  optimizer->timeline.device = engine->queue.device;
  return MUON_OK;
}

static muon_status create(muon_world *world, muon_engine_args args, muon_optimizer **result) {
  muon_optimizer *optimizer = muon_allocate(1, sizeof *optimizer);
  muon_engine *engine = NULL;
  args.channel = (muon_channel){world, ++world->last_id};
  args.call = MUON_CALL_CREATE;
  args.settings = (const muon_settings *)world->request.data;
  args.status = optimizer ? MUON_OK : MUON_ERROR_MEMORY;
  args.timeline = optimizer ? &optimizer->timeline : NULL;
  muon_status status = muon_engine_create(&args, &engine);
  if (!optimizer) return status;
  *optimizer = (muon_optimizer){{args.channel, world->clients, destroy},
                                .on_cpu = args.on_cpu,
                                .timeline = {.rank = world->info.rank, .phase = MUON_PHASE_COUNT}};
  world->clients = &optimizer->client;
  if (muon_optimizer_swap(optimizer, engine, status) == MUON_OK) {
    status = muon_trace_open(args.timeline, engine->settings.trace_prefix, &world->info,
                             args.channel.id);
    status = muon_channel_agree(args.channel, args.call, status, NULL, NULL);
  }
  if (status != MUON_OK) muon_client_destroy(&optimizer->client);
  *result = status == MUON_OK ? optimizer : NULL;
  return status;
}

muon_status muon_optimizer_create_sized(muon_world *world, const muon_config *config,
                                        const muon_piece *pieces, int64_t count,
                                        const muon_sizes *sizes, muon_optimizer **optimizer) {
  if (optimizer) *optimizer = NULL;
  MUON_HOLD(world);
  MUON_TRY(muon_world_ready(world, MUON_CALL_CREATE));
  offer o = {.count = count};
  muon_status status =
      optimizer ? read_offer(config, pieces, sizes, &o)
                : MUON_FAIL(MUON_ERROR_ARGUMENT, "the pointer for the new optimizer is NULL");
  status = agree_on_settings((muon_channel){world}, MUON_CALL_CREATE, status, &o, false);
  const muon_engine_args args = {
      .resources = o.config.resources, .pieces = o.pieces, .piece_count = count};
  if (status == MUON_OK) status = create(world, args, optimizer);
  if (status == MUON_OK && *optimizer) (*optimizer)->sizes = *sizes;
  free(o.pieces);
  return status;
}

#undef muon_optimizer_create
muon_status muon_optimizer_create(muon_world *world, const muon_config *config,
                                  const muon_piece *pieces, int64_t count,
                                  muon_optimizer **optimizer) {
  return muon_optimizer_create_sized(world, config, pieces, count, &muon_first_sizes, optimizer);
}

muon_status muon_create_serve(muon_world *world, const muon_resources *resources, bool on_cpu) {
  muon_optimizer *optimizer = NULL;
  return create(world, (muon_engine_args){.resources = *resources, .on_cpu = on_cpu}, &optimizer);
}

/* Builds a second engine, with the first one's methods unless `args` has others. With `same_pieces`
 * it has its pieces too. */
static muon_status build(muon_optimizer *optimizer, muon_engine_args args, bool same_pieces,
                         muon_engine **engine) {
  const muon_state *state = &optimizer->engine->state;
  const muon_plan *plan = state->plan;
  MUON_AUTOFREE muon_piece *pieces =
      muon_allocate(same_pieces ? plan->piece_count : 0, sizeof *pieces);
  args.before = &plan->layout;
  args.channel = state->channel;
  args.on_cpu = optimizer->on_cpu;
  args.timeline = &optimizer->timeline;
  args.status = pieces ? MUON_OK : MUON_ERROR_MEMORY;
  if (same_pieces && pieces) {
    for (int64_t i = 0; i < plan->piece_count; i++) {
      const muon_entry *entry = muon_plan_entry(plan, i);
      pieces[i] = (muon_piece){entry->parameter,
                               false,
                               plan->pieces[i].box,
                               plan->pieces[i].group,
                               state->lent[i].weight,
                               entry->momentum_held ? state->lent[i].momentum : (muon_tensor){0},
                               entry->momentum_held,
                               entry->second_moment_held ? state->lent[i].second_moment : NULL,
                               entry->second_moment_held};
    }
    args.pieces = pieces;
    args.piece_count = plan->piece_count;
  }
  return muon_engine_create(&args, engine);
}

muon_status muon_optimizer_rebuild(muon_optimizer *optimizer, muon_call call,
                                   const muon_method *methods, muon_engine **engine) {
  const muon_engine *old = optimizer->engine;
  return build(optimizer,
               (muon_engine_args){.call = call,
                                  .settings = &old->settings,
                                  .resources = old->resources,
                                  .methods = methods},
               true, engine);
}

muon_status muon_optimizer_move(muon_optimizer *optimizer, muon_engine *engine, void *stream) {
  muon_device *device = engine->queue.device;
  muon_status status = muon_channel_agree(optimizer->client.channel, MUON_CALL_REPLAN,
                                          device->table->use_stream(device, stream), NULL, NULL);
  if (status == MUON_OK) status = muon_state_carry(&optimizer->engine->state, &engine->state);
  return muon_optimizer_swap(optimizer, engine, status);
}

static muon_status replan(muon_optimizer *optimizer, const offer *o, void *stream) {
  const muon_channel channel = optimizer->client.channel;
  const muon_engine_args args = {.call = MUON_CALL_REPLAN,
                                 .settings = (const muon_settings *)channel.world->request.data,
                                 .resources = o->config.resources,
                                 .pieces = o->pieces,
                                 .piece_count = o->count};
  muon_engine *engine = NULL;
  MUON_TRY(build(optimizer, args, args.settings->same_pieces, &engine));
  return muon_optimizer_move(optimizer, engine, stream);
}

muon_status muon_optimizer_replan(muon_optimizer *optimizer, const muon_config *config,
                                  const muon_piece *pieces, int64_t count, void *stream) {
  MUON_ENTER(optimizer, MUON_CALL_REPLAN);
  const bool same_pieces = count == MUON_SAME_PIECES;
  offer o = {.count = same_pieces ? 0 : count};
  muon_status status = read_offer(config, pieces, &optimizer->sizes, &o);
  status = agree_on_settings(optimizer->client.channel, MUON_CALL_REPLAN, status, &o, same_pieces);
  if (status == MUON_OK) status = replan(optimizer, &o, stream);
  free(o.pieces);
  return status;
}

muon_status muon_replan_serve(muon_optimizer *optimizer) {
  return replan(optimizer, &(offer){.config.resources = optimizer->engine->resources}, NULL);
}

muon_status muon_optimizer_destroy(muon_optimizer *optimizer) {
  if (!optimizer) return MUON_OK;
  MUON_HOLD(muon_optimizer_world(optimizer));
  if (!held->broken) {
    MUON_TRY(muon_world_ready(held, MUON_CALL_DESTROY));
    MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_DESTROY, MUON_OK, NULL, NULL));
  }
  muon_client_destroy(&optimizer->client);
  return MUON_OK;
}
