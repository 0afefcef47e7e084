/* The public calls of a step, and those that go with it: lending other memory, and stochastic
 * rounding for the weights that the caller updates itself. */
#include "optimizer/optimizer.h"
#include "optimizer/stages.h"

#include <xxhash.h>

static muon_status check_piece(const muon_plan *plan, int64_t piece) {
  MUON_REQUIRE(piece >= 0 && piece < plan->piece_count, "there is no piece %ld", piece);
  return MUON_OK;
}

/* Transfers that a lost world has in flight are aborted at once, or a GPU would wait for them. */
static muon_status after_step(muon_optimizer *optimizer, muon_status status) {
  if (status == MUON_OK || !muon_optimizer_world(optimizer)->broken) return status;
  char cause[MUON_ERROR_BYTES];
  snprintf(cause, sizeof cause, "%s", muon_last_error());
  muon_engine_disconnect(optimizer->engine);
  return MUON_FAIL(status, "%s", cause);
}

static muon_status begin(muon_optimizer *optimizer, const muon_step_args *args,
                         muon_verdict *verdict) {
  muon_stepper *stepper = &optimizer->engine->stepper;
  muon_step_args own;
  if (args) muon_struct_read(&own, sizeof own, args, optimizer->sizes.step_args);
  MUON_TRY(after_step(optimizer,
                      muon_stepper_begin(stepper, args ? &own : NULL, optimizer->sizes.group)));
  if (verdict) *verdict = stepper->decision.verdict;
  return MUON_OK;
}

muon_status muon_step_begin(muon_optimizer *optimizer, const muon_step_args *args,
                            muon_verdict *verdict) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  return begin(optimizer, args, verdict);
}

muon_status muon_step_end(muon_optimizer *optimizer) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  return after_step(optimizer, muon_stepper_end(&optimizer->engine->stepper));
}

muon_status muon_step(muon_optimizer *optimizer, const muon_step_args *args,
                      muon_verdict *verdict) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  MUON_TRY(begin(optimizer, args, verdict));
  return after_step(optimizer, muon_stepper_end(&optimizer->engine->stepper));
}

muon_status muon_step_serve(muon_optimizer *optimizer, const muon_bytes *request) {
  return after_step(optimizer, muon_stepper_serve(&optimizer->engine->stepper, request));
}

muon_status muon_gradient_ready(muon_optimizer *optimizer, int64_t piece,
                                const muon_tensor *gradient, void *stream) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  muon_engine *engine = optimizer->engine;
  MUON_CHECK(engine->settings.early, MUON_ERROR_STATE, "muon_gradient_ready needs config.early");
  MUON_TRY(check_piece(&engine->plan, piece));
  return after_step(optimizer, muon_stepper_hand_over(&engine->stepper, piece, gradient, stream));
}

static muon_status find_lent(const muon_engine *engine, const char *call, int64_t piece,
                             muon_lent *lent) {
  MUON_TRY(check_piece(&engine->plan, piece));
  MUON_CHECK(engine->stepper.stage != MUON_STEP_OPEN, MUON_ERROR_STATE,
             "%s: a step is open; finish it first", call);
  *lent = engine->state.lent[piece];
  return MUON_OK;
}

static muon_status lend(muon_engine *engine, int64_t piece, muon_lent lent) {
  MUON_TRY(muon_lent_check(&muon_plan_entry(&engine->plan, piece)->parameter,
                           &engine->plan.pieces[piece].box, &lent));
  engine->state.lent[piece] = lent;
  return MUON_OK;
}

muon_status muon_piece_move(muon_optimizer *optimizer, int64_t piece, const muon_tensor *weight) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  MUON_REQUIRE(weight, "%s: the tensor is NULL", __func__);
  muon_lent lent;
  MUON_TRY(find_lent(optimizer->engine, __func__, piece, &lent));
  lent.weight = *weight;
  return lend(optimizer->engine, piece, lent);
}

muon_status muon_momentum_move(muon_optimizer *optimizer, int64_t piece,
                               const muon_tensor *momentum) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  MUON_REQUIRE(momentum, "%s: the tensor is NULL", __func__);
  muon_lent lent;
  MUON_TRY(find_lent(optimizer->engine, __func__, piece, &lent));
  const muon_entry *entry = muon_plan_entry(&optimizer->engine->plan, piece);
  MUON_REQUIRE(entry->momentum_held, "parameter '%s': its holders do not keep its momentum",
               entry->parameter.name);
  lent.momentum = *momentum;
  return lend(optimizer->engine, piece, lent);
}

muon_status muon_second_moment_move(muon_optimizer *optimizer, int64_t piece,
                                    float *second_moment) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  muon_lent lent;
  MUON_TRY(find_lent(optimizer->engine, __func__, piece, &lent));
  const muon_entry *entry = muon_plan_entry(&optimizer->engine->plan, piece);
  MUON_REQUIRE(entry->second_moment_held,
               "parameter '%s': its holders do not keep its second moment", entry->parameter.name);
  lent.second_moment = second_moment;
  return lend(optimizer->engine, piece, lent);
}

static muon_status check_rounding(const muon_plan *plan, const muon_rounding *item) {
  MUON_TRY(check_piece(plan, item->piece));
  const muon_parameter *p = &muon_plan_entry(plan, item->piece)->parameter;
  MUON_REQUIRE(item->type == MUON_BF16 || item->type == MUON_F16,
               "parameter '%s': its weight's type is %d; only 16-bit weights are rounded", p->name,
               (int)item->type);
  MUON_TRY(muon_box_check(p->name, p->dims, p->shape, &item->box));
  if (muon_box_elements(p->dims, &item->box) == 0) return MUON_OK;
  MUON_TRY(muon_tensor_check(p->name, "value", p->dims, &item->box, &item->value, MUON_F32, false));
  return muon_tensor_check(p->name, "weight", p->dims, &item->box, &item->weight, item->type, true);
}

static void add_rounding(const muon_state *state, const muon_rounding *item) {
  const muon_entry *entry = muon_plan_entry(state->plan, item->piece);
  const muon_parameter *p = &entry->parameter;
  if (muon_box_elements(p->dims, &item->box) == 0) return;
  const uint64_t words[] = {entry->name_hash, (uint64_t)item->step};
  const muon_area area = muon_area_of_box(p->dims, &item->box);
  const muon_move move = {
      .from = {item->value.data, MUON_F32, &item->box, item->value.strides, NULL},
      .to = {item->weight.data, item->type, &item->box, item->weight.strides, NULL},
      .from_scale = 1,
      .keyed_shape = p->shape,
      .key = XXH3_64bits_withSeed(words, sizeof words, state->progress.seed)};
  muon_queue_add(state->queue, &area, &item->box, &move);
}

muon_status muon_weights_round(muon_optimizer *optimizer, const muon_rounding *items, int64_t count,
                               void *stream) {
  MUON_HOLD(muon_optimizer_world(optimizer));
  const muon_state *state = &optimizer->engine->state;
  MUON_REQUIRE(items || count == 0, "muon_weights_round: the array is NULL");
  for (int64_t i = 0; i < count; i++) MUON_TRY(check_rounding(state->plan, &items[i]));
  MUON_TRY(state->queue->device->table->use_stream(state->queue->device, stream));
  for (int64_t i = 0; i < count; i++) add_rounding(state, &items[i]);
  return muon_queue_flush(state->queue);
}
