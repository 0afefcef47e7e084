/* The order of a step's parts. See step.h. */
#include "step/step.h"

#include "step/delay.h"

muon_status muon_stepper_create(muon_state *state, const muon_link *link, muon_timeline *timeline,
                                muon_stepper *s) {
  const muon_plan *plan = state->plan;
  *s = (muon_stepper){state,
                      timeline,
                      .decision = {state, timeline},
                      .workspace = {state},
                      .rounds = {&s->decision, &s->workspace, &s->recorder},
                      .recorder = {&s->decision, &s->workspace},
                      .hyperball = {&s->decision, &s->workspace}};
  MUON_TRY(muon_decision_create(&s->decision));
  MUON_TRY(muon_workspace_create(&s->workspace));
  s->matrices =
      (muon_exchange){&plan->matrices, s->workspace.matrices, &s->decision, &s->workspace, link};
  s->passive =
      (muon_exchange){&plan->passive, s->workspace.passive, &s->decision, &s->workspace, link};
  MUON_TRY(muon_rounds_create(&s->rounds));
  MUON_TRY(muon_recorder_create(&s->recorder));
  MUON_TRY(muon_hyperball_create(&s->hyperball));
  return muon_replicas_reserve(state, &s->relay);
}

void muon_stepper_destroy(muon_stepper *s) {
  if (!s->state) return;
  muon_prefetch_close(&s->prefetch);
  muon_relay_close(&s->relay, s->state->channel.world);
  muon_hyperball_destroy(&s->hyperball);
  muon_recorder_destroy(&s->recorder);
  muon_rounds_destroy(&s->rounds);
  muon_workspace_destroy(&s->workspace);
  muon_decision_destroy(&s->decision);
}

/* An error past the decision leaves ranks at different places, and messages in flight. */
static muon_status fault(muon_stepper *s, muon_status status) {
  muon_world *world = s->state->channel.world;
  s->state->faulted |= status != MUON_OK;
  if (status == MUON_OK || world->link.size == 1) return status;
  (void)muon_world_break(world, status);
  return MUON_FAIL(status, "%s", world->fault);
}

static muon_status close_step(muon_stepper *s, muon_status status) {
  for (int64_t i = 0; i < s->state->plan->piece_count; i++)
    s->decision.pieces[i] = (muon_piece_input){.gradient.absent = true};
  muon_exchange_rewind(&s->matrices, MUON_GATHER_GRADIENTS);
  muon_exchange_rewind(&s->passive, MUON_GATHER_GRADIENTS);
  muon_phase_enter(s->timeline, MUON_PHASE_COUNT);
  s->stage = MUON_STEP_NONE;
  s->prefetch.started = false;
  s->state->channel.world->stepping = 0;
  s->state->channel.world->watch.in_step = false;
  return status;
}

static muon_status gather_all(muon_stepper *s) {
  return muon_gather(&s->matrices, s->matrices.route->rounds);
}

/* Adds the averaged gradients of a round to the norm, if the decision waits for that. */
static muon_status measure_sums(muon_stepper *s, const muon_exchange *exchange, int32_t round) {
  const muon_route *route = exchange->route;
  if (!muon_decision_pending(&s->decision)) return MUON_OK;
  muon_phase_enter(s->timeline, MUON_PHASE_MEASURE);
  s->state->queue->measures = s->state->queue->tallies;
  for (int64_t i = route->order_start[round]; i < route->order_start[round + 1]; i++) {
    const muon_unit *unit = &route->units[route->order[i]];
    if (!route->layout->entries[unit->parameter].averaged ||
        !s->decision.parameters[unit->parameter].active)
      continue;
    const muon_move move = {
        .from = {exchange->buffers[route->order[i]].sum, MUON_F32, .area = &unit->area},
        .tally = s->state->plan->piece_count};
    muon_queue_add(s->state->queue, &unit->area, &unit->area.bounds, &move);
  }
  return muon_queue_flush(s->state->queue);
}

/* With no replicas there is no exchange, and the average of an absent gradient is zero. */
static muon_status zero_absent_passive(muon_stepper *s) {
  const muon_plan *plan = s->state->plan;
  for (int64_t i = 0; i < plan->piece_count; i++) {
    const muon_local_piece *piece = &plan->pieces[i];
    const muon_entry *entry = muon_plan_entry(plan, i);
    if (!s->decision.pieces[i].gradient.absent || entry->parameter.cut != MUON_CUT_PASSIVE ||
        entry->averaged || !piece->shard || !s->decision.parameters[piece->parameter].active)
      continue;
    const muon_area area = muon_area_of_box(entry->parameter.dims, &piece->box);
    muon_queue_add(s->state->queue, &area, &piece->box,
                   &(muon_move){.to = muon_decision_gradient(&s->decision, i)});
  }
  return muon_queue_flush(s->state->queue);
}

static muon_status average_passive(muon_stepper *s) {
  const int32_t rounds = s->passive.route->rounds;
  MUON_TRY(zero_absent_passive(s));
  for (int32_t round = 0; round < rounds; round++) {
    MUON_TRY(muon_gather(&s->passive, round + 1));
    MUON_TRY(measure_sums(s, &s->passive, round));
    MUON_TRY(muon_scatter(&s->passive, round + 1, round));
  }
  return muon_scatter(&s->passive, rounds, rounds);
}

/* From a decision to step, up to the return of muon_step_begin(). */
static muon_status set_out(muon_stepper *s) {
  const muon_plan *plan = s->state->plan;
  const muon_queue *queue = s->state->queue;
  const bool pending = muon_decision_pending(&s->decision);
  const bool gathered = plan->early || (pending && plan->gather_first);
  MUON_TRY(muon_recorder_begin(&s->recorder));
  MUON_TRY(muon_replicas_equalize(&s->decision, &s->relay, false));
  if (pending)
    MUON_TRY(muon_queue_clear(queue, queue->tallies + plan->piece_count, sizeof(muon_tally)));
  MUON_TRY(average_passive(s));
  if (gathered) MUON_TRY(gather_all(s));
  for (int32_t round = 0; gathered && round < plan->matrices.rounds; round++)
    MUON_TRY(measure_sums(s, &s->matrices, round));
  if (pending) MUON_TRY(muon_decision_complete(&s->decision));
  if (gathered && !plan->holds_momenta) return MUON_OK;

  muon_exchange_rewind(&s->matrices, gathered ? MUON_GATHER_INPUTS : MUON_GATHER_ALL);
  MUON_TRY(muon_queue_clear(queue, s->workspace.moving,
                            plan->matrices.unit_count * (int64_t)sizeof(int32_t)));
  return plan->gather_first && !s->decision.delays ? gather_all(s) : muon_gather(&s->matrices, 0);
}

static muon_status apply_all(muon_stepper *s) {
  const int32_t rounds = s->matrices.route->rounds;
  MUON_TRY(muon_scatter(&s->matrices, rounds, rounds));
  return muon_hyperball_finish(&s->hyperball);
}

/* The host reads a round's failure flags once the next is queued, and applies updates only when it
 * needs their slot. plan/simulate.c follows this order, and cuts the rounds so that little waits.
 */
static muon_status run_rounds(muon_stepper *s) {
  const muon_plan *plan = s->state->plan;
  const int32_t rounds = plan->matrices.rounds;
  if (s->decision.delays) {
    MUON_TRY(muon_delay_take_back(&s->decision));
    MUON_TRY(muon_prefetch_use(&s->prefetch));
    /* Both directions go by turns, so that neither side idles while the other copies. */
    for (int32_t round = 0; round < rounds; round++) {
      MUON_TRY(muon_scatter(&s->matrices, round + 1, 0));
      MUON_TRY(muon_gather(&s->matrices, round + 1));
    }
    MUON_TRY(apply_all(s));
  }
  for (int32_t round = 0; round <= rounds; round++) {
    if (round < rounds) {
      MUON_TRY(muon_gather(&s->matrices, round + 1));
      MUON_TRY(muon_round_start(&s->rounds, round));
    }
    if (round > 0) {
      MUON_TRY(muon_round_finish(&s->rounds, round - 1));
      MUON_TRY(muon_scatter(&s->matrices, round, 0));
    }
  }
  if (!s->decision.delays) MUON_TRY(apply_all(s));
  muon_delay_note(&s->decision);
  return muon_replicas_equalize(&s->decision, &s->relay, true);
}

static muon_status begin(muon_stepper *s, const muon_bytes *summary) {
  s->state->channel.world->watch.in_step = true;
  MUON_TRY(muon_decision_reach(&s->decision, summary));
  s->recorder.on = false;
  s->recorder.period.steps++;
  if (s->decision.verdict.skipped) return MUON_OK;
  if (s->decision.uneven) MUON_TRY(muon_replicas_compare(&s->decision));
  MUON_TRY(muon_hyperball_check(&s->hyperball));
  return fault(s, set_out(s));
}

static muon_status end(muon_stepper *s) {
  if (s->decision.verdict.skipped) {
    s->timeline->counters.skipped_steps++;
    return MUON_OK;
  }
  s->state->touched = true;
  MUON_TRY(fault(s, run_rounds(s)));
  s->timeline->counters.steps++;
  s->state->progress.steps++;
  return MUON_OK;
}

/* What travels before the verdict. Without `block`, a trainer waits for no other rank. */
static muon_status exchange_early(muon_stepper *s, bool block) {
  MUON_TRY(muon_prefetch_advance(&s->prefetch, &s->decision, block));
  return block ? gather_all(s) : muon_gather_handed_over(&s->matrices);
}

static muon_status serve(muon_stepper *s, const muon_bytes *summary) {
  MUON_TRY(fault(s, muon_queue_resume(s->state->queue)));
  if (s->state->plan->early) {
    MUON_TRY(fault(s, exchange_early(s, true)));
    s->decision.payload.size = 0;
    MUON_TRY(muon_decision_agree(&s->decision, MUON_OK));
    summary = &s->decision.payload;
  }
  MUON_TRY(begin(s, summary));
  return end(s);
}

muon_status muon_stepper_serve(muon_stepper *s, const muon_bytes *request) {
  return close_step(s, serve(s, request));
}

/* Before early gradients may leave, the service ranks must hear that a step has started. */
static muon_status announce(muon_stepper *s, bool block) {
  const muon_channel channel = s->state->channel;
  if (s->stage == MUON_STEP_NONE) {
    MUON_TRY(muon_agree_start(channel.world, &(muon_collective){MUON_CALL_STEP, channel.id}));
    s->stage = MUON_STEP_ANNOUNCED;
    channel.world->stepping = channel.id;
  }
  if (s->stage == MUON_STEP_GATHERING) return MUON_OK;
  bool done = false;
  muon_phase_enter(s->timeline, MUON_PHASE_AGREE);
  MUON_TRY(muon_agree_advance(channel.world, block, &done));
  if (done) s->stage = MUON_STEP_GATHERING;
  return MUON_OK;
}

static muon_status may_begin(const muon_stepper *s) {
  const bool handing_over = s->stage != MUON_STEP_NONE && s->stage != MUON_STEP_OPEN;
  return handing_over ? MUON_OK : muon_world_ready(s->state->channel.world, MUON_CALL_STEP);
}

muon_status muon_stepper_hand_over(muon_stepper *s, int64_t piece, const muon_tensor *gradient,
                                   void *stream) {
  const muon_plan *plan = s->state->plan;
  muon_device *device = s->state->queue->device;
  muon_piece_input *own = &s->decision.pieces[piece];
  MUON_TRY(may_begin(s));
  if (!plan->pieces[piece].shard) return MUON_OK;
  MUON_TRY(muon_gradient_check(plan, piece, gradient));
  MUON_CHECK(!own->handed_over, MUON_ERROR_STATE,
             "parameter '%s': its gradient was handed over already in this step",
             muon_plan_entry(plan, piece)->parameter.name);
  MUON_TRY(device->table->use_stream(device, stream));
  *own = (muon_piece_input){.gradient.tensor = *gradient, .handed_over = true};
  if (!plan->early) return MUON_OK;

  muon_status status = announce(s, false);
  if (status == MUON_OK && s->stage == MUON_STEP_GATHERING)
    status = fault(s, exchange_early(s, false));
  muon_phase_enter(s->timeline, MUON_PHASE_COUNT);
  return status == MUON_OK ? status : close_step(s, status);
}

/* The early gather has begun on other ranks, so it is finished even after a bad argument. */
static muon_status finish_early_gather(muon_stepper *s) {
  char cause[MUON_ERROR_BYTES];
  snprintf(cause, sizeof cause, "%s", muon_last_error());
  MUON_TRY(announce(s, true));
  MUON_TRY(fault(s, exchange_early(s, true)));
  muon_error_set("%s", cause);
  return MUON_OK;
}

static muon_status begin_on_trainer(muon_stepper *s, const muon_step_args *args,
                                    size_t group_bytes) {
  muon_status status = muon_decision_open(&s->decision, args, group_bytes);
  if (s->state->plan->early) MUON_TRY(finish_early_gather(s));
  if (status == MUON_OK) status = muon_decision_summarize(&s->decision);
  MUON_TRY(muon_decision_agree(&s->decision, status));
  MUON_TRY(status);
  MUON_TRY(begin(s, &s->decision.payload));
  for (int64_t i = 0; args->active && i < s->state->plan->piece_count; i++)
    args->active[i] = !s->decision.told_to_skip &&
                      s->decision.parameters[s->state->plan->pieces[i].parameter].active;
  return MUON_OK;
}

muon_status muon_stepper_begin(muon_stepper *s, const muon_step_args *args, size_t group_bytes) {
  MUON_TRY(may_begin(s));
  const muon_status status = begin_on_trainer(s, args, group_bytes);
  if (status != MUON_OK) return close_step(s, status);
  muon_phase_enter(s->timeline, MUON_PHASE_COUNT);
  s->stage = MUON_STEP_OPEN;
  s->state->channel.world->stepping = s->state->channel.id;
  return MUON_OK;
}

muon_status muon_stepper_end(muon_stepper *s) {
  MUON_CHECK(s->stage == MUON_STEP_OPEN, MUON_ERROR_STATE, "muon_step_end: no step is open");
  const muon_status status = fault(s, muon_queue_resume(s->state->queue));
  return close_step(s, status == MUON_OK ? end(s) : status);
}
