/* The object behind the public calls, on a trainer or a service rank. The files of this folder
 * check arguments, hold the world's lock, and call down; nothing below sees this struct. */
#ifndef MUON_OPTIMIZER_H
#define MUON_OPTIMIZER_H

#include "optimizer/engine.h"

struct muon_optimizer {
  muon_client client;
  muon_engine *engine;
  muon_timeline timeline;
  muon_sizes sizes;
  muon_run run; /* for saves and loads that are given none */
  bool on_cpu;  /* of a service rank */
};

static inline muon_world *muon_optimizer_world(const muon_optimizer *optimizer) {
  return optimizer ? optimizer->client.channel.world : NULL;
}

/* Opens a trainer's collective call, as MUON_HOLD and muon_world_ready() do. */
#define MUON_ENTER(optimizer, call)                                                                \
  MUON_HOLD(muon_optimizer_world(optimizer));                                                      \
  MUON_TRY(muon_world_ready(held, call))

/* Collective, within `call`. Builds an engine like the optimizer's, with fresh state. `methods` are
 * as in muon_engine_args. */
muon_status muon_optimizer_rebuild(muon_optimizer *optimizer, muon_call call,
                                   const muon_method *methods, muon_engine **engine);
/* Keeps the new engine if `status` is MUON_OK and else the old one, and returns `status`. */
muon_status muon_optimizer_swap(muon_optimizer *optimizer, muon_engine *engine, muon_status status);
/* Collective. Moves the state into a rebuilt engine, on `stream`, and then swaps. */
muon_status muon_optimizer_move(muon_optimizer *optimizer, muon_engine *engine, void *stream);

/* A service rank's part of each call. `request`, the world's, is the payload of the call's first
 * agreement. */
muon_status muon_create_serve(muon_world *world, const muon_resources *resources, bool on_cpu);
muon_status muon_replan_serve(muon_optimizer *optimizer);
muon_status muon_rebalance_serve(muon_optimizer *optimizer);
muon_status muon_step_serve(muon_optimizer *optimizer, const muon_bytes *request);
void muon_progress_serve(muon_optimizer *optimizer, const muon_bytes *request);
muon_status muon_stats_serve(muon_optimizer *optimizer);
muon_status muon_load_serve(muon_optimizer *optimizer, const muon_bytes *request);

#endif
