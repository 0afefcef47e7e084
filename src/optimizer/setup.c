/* muon_engine_create(): the list of stages (stages.h), and those that choose the owners and
 * allocate the memory. Trainers and service ranks go through it alike. */
#include "optimizer/stages.h"

#include <stdlib.h>
#include <xxhash.h>

static muon_status start(muon_setup *setup) {
  const muon_settings *settings = setup->args.settings;
  MUON_TRY(setup->args.status);
  MUON_NEW(setup->engine, 1);
  muon_engine *engine = setup->engine;
  engine->settings = *settings;
  engine->resources = setup->args.resources;
  engine->state = (muon_state){&engine->plan, &engine->queue, setup->args.channel,
                               .progress.seed = settings->seed};
  engine->plan = (muon_plan){.max_grad_norm = settings->max_grad_norm,
                             .delay = settings->delay,
                             .look_ahead = settings->look_ahead,
                             .delay_after = settings->delay_after,
                             .early = settings->early && setup->world->info.services > 0,
                             .stated_cap_bytes = settings->workspace_bytes};
  setup->plan = &engine->plan;
  return muon_setup_parameters(setup);
}

static void learn_layout(muon_plan *plan, int32_t rank) {
  plan->gather_first = plan->early || plan->delay;
  for (int64_t e = 0; e < plan->layout.entry_count; e++) {
    const muon_entry *entry = &plan->layout.entries[e];
    plan->holds_momenta |= entry->momentum_held;
    plan->averages |= entry->averaged;
    plan->gather_first |= entry->averaged && entry->matrix_count > 0 && plan->max_grad_norm > 0;
    for (const muon_shard *shard = entry->shards; shard < entry->shards + entry->shard_count;
         shard++) {
      const muon_holder *holder = muon_shard_holder(shard, rank);
      if (!holder) continue;
      plan->pieces[holder->piece].shard = shard;
      plan->pieces[holder->piece].replica = (int32_t)(holder - shard->holders);
    }
  }
}

static muon_status choose_owners(muon_setup *setup) {
  muon_plan *plan = setup->plan;
  muon_device_kind device = MUON_DEVICE_CPU;
  MUON_TRY(muon_setup_members(setup, &device));
  MUON_TRY(muon_bytes_resize(&setup->holdings, setup->holdings.size));
  MUON_TRY(muon_layout_build(
      setup->parameters, setup->parameter_count, (muon_holding *)setup->holdings.data,
      setup->holdings.size / (int64_t)sizeof(muon_holding), device, &plan->layout));
  if (setup->args.methods)
    MUON_TRY(muon_layout_resolve(&plan->layout, setup->args.methods, device));
  else if (setup->args.before)
    MUON_TRY(muon_layout_keep_methods(&plan->layout, setup->args.before, device));
  learn_layout(plan, setup->world->link.rank);
  MUON_TRY(muon_setup_owners(setup, device));
  const uint64_t hash =
      XXH3_64bits(plan->owners, (size_t)plan->layout.matrix_count * sizeof(int32_t));
  setup->payload.size = 0;
  return muon_bytes_append(&setup->payload, &hash, sizeof hash);
}

static muon_status compare_owners(muon_bytes *total, const muon_bytes *part) {
  MUON_CHECK(muon_fold_equal(total, part) == MUON_OK, MUON_ERROR_MISMATCH,
             "ranks computed different plans, so they cannot be running the same build");
  return MUON_OK;
}

static muon_status allocate(muon_setup *setup) {
  muon_engine *engine = setup->engine;
  muon_setup_slices(setup);
  MUON_TRY(muon_state_create(&engine->state, setup->args.pieces));
  MUON_TRY(
      muon_stepper_create(&engine->state, &engine->link, setup->args.timeline, &engine->stepper));
  MUON_TRY(muon_queue_wait(&engine->queue));
  return muon_setup_nccl_id(setup);
}

muon_status muon_engine_create(const muon_engine_args *args, muon_engine **engine) {
  static const struct {
    muon_status (*run)(muon_setup *setup);
    muon_fold fold;
  } stages[] = {{start, muon_parameters_fold},
                {muon_setup_pieces, muon_fold_append},
                {muon_setup_trainer_device, muon_fold_or},
                {muon_setup_service_device, muon_fold_or},
                {choose_owners, compare_owners},
                {muon_setup_rounds, muon_fold_maxima},
                {muon_setup_slice_count, muon_fold_maxima},
                {allocate, muon_fold_equal},
                {muon_setup_link, NULL},
                {muon_setup_greeting, NULL}};
  muon_setup setup = {*args, args->channel.world};
  muon_status status = MUON_OK;
  for (size_t i = 0; status == MUON_OK && i < sizeof stages / sizeof *stages; i++)
    status = muon_channel_agree(args->channel, args->call, stages[i].run(&setup), &setup.payload,
                                stages[i].fold);
  free(setup.payload.data);
  free(setup.holdings.data);
  free(setup.parameters);
  free(setup.members);
  if (status != MUON_OK) muon_engine_destroy(setup.engine);
  *engine = status == MUON_OK ? setup.engine : NULL;
  return status;
}
