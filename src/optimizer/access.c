/* The public calls that describe, read and write an optimizer's state. */
#include "optimizer/optimizer.h"

#include <math.h>
#include <string.h>

/* Finds a block's first matrix. */
static muon_status find_block(const muon_layout *layout, const char *name, int32_t block,
                              int64_t *matrix) {
  MUON_REQUIRE(name, "the parameter's name is NULL");
  const int64_t e = muon_layout_find(layout, name);
  MUON_REQUIRE(e >= 0, "there is no parameter '%.*s'", MUON_MAX_NAME_BYTES, name);
  const muon_entry *entry = &layout->entries[e];
  MUON_REQUIRE(entry->matrix_count > 0, "parameter '%s' is passive, so it has no matrices", name);
  MUON_REQUIRE(block >= 0 && block < muon_parameter_blocks(&entry->parameter),
               "parameter '%s' has no block %d", name, block);
  *matrix = entry->first_matrix + block;
  return MUON_OK;
}

muon_status muon_block_describe(const muon_optimizer *optimizer, const char *name, int32_t block,
                                muon_block_info *info) {
  MUON_REQUIRE(optimizer && info, "muon_block_describe: an argument is NULL");
  const muon_layout *layout = &optimizer->engine->plan.layout;
  int64_t matrix = 0;
  MUON_TRY(find_block(layout, name, block, &matrix));
  const int32_t e = layout->matrices[matrix].parameter;
  const muon_recipe *recipe = muon_layout_recipe(layout, matrix);
  *info =
      (muon_block_info){muon_parameter_stack(&layout->entries[e].parameter), recipe->rows,
                        recipe->cols, recipe->method, optimizer->engine->state.delayed[e].waits};
  return MUON_OK;
}

muon_status muon_field_describe(const muon_optimizer *optimizer, const char *name, muon_field field,
                                int32_t block, muon_field_info *info) {
  MUON_REQUIRE(optimizer && info, "muon_field_describe: an argument is NULL");
  MUON_REQUIRE(muon_field_name(field), "there is no field %d", field);
  const muon_layout *layout = &optimizer->engine->plan.layout;
  const bool per_block = muon_schema[field].form == MUON_OF_METHOD;
  int64_t matrix = 0;
  MUON_TRY(find_block(layout, name, per_block ? block : 0, &matrix));
  *info = (muon_field_info){muon_state_placement(&optimizer->engine->state, field, matrix),
                            muon_field_type(field, &muon_layout_entry(layout, matrix)->parameter),
                            per_block};
  info->dims =
      muon_field_shape(field, layout, layout->matrices[matrix].parameter, block, info->shape);
  return MUON_OK;
}

/* State that is not finite would spoil every later step. */
static muon_status check_values(muon_queue *queue, const char *name, const muon_state_request *r,
                                int32_t dims) {
  const muon_area area = muon_area_of_box(dims, &r->box);
  MUON_TRY(muon_queue_clear(queue, queue->tallies, sizeof(muon_tally)));
  queue->measures = queue->tallies;
  muon_queue_add(queue, &area, &r->box,
                 &(muon_move){.from = {r->tensor.data, r->type, &r->box, r->tensor.strides}});
  MUON_TRY(muon_queue_flush(queue));
  MUON_TRY(muon_queue_fetch(queue, 0, 1));
  MUON_REQUIRE(isfinite(queue->host_tallies->squares),
               "parameter '%s': the state to write is not finite", name);
  /* Updates are kept as fp16. A real one has a squared norm of about its rank. */
  MUON_REQUIRE(!muon_schema[r->field].of_delay || queue->host_tallies->squares <= 65504.0 * 65504,
               "parameter '%s': the values are too large to be an update", name);
  return MUON_OK;
}

static muon_status add_request(muon_optimizer *optimizer, const muon_state_box *box, bool writes,
                               muon_bytes *requests) {
  muon_engine *engine = optimizer->engine;
  muon_field_info field;
  MUON_TRY(muon_field_describe(optimizer, box->name, box->field, box->block, &field));
  MUON_REQUIRE(field.placement != MUON_PLACEMENT_HOLDERS,
               "parameter '%s': its holders keep its %s, and read and write it themselves",
               box->name, muon_field_name(box->field));
  MUON_REQUIRE(field.placement != MUON_PLACEMENT_NONE, "parameter '%s': %s keeps no %s", box->name,
               field.per_block ? "its method"
               : box->field == MUON_FIELD_DELAYED_UPDATE
                   ? "an optimizer that does not delay updates"
                   : "with these options it",
               muon_field_name(box->field));
  const muon_state_request r = {engine->plan.matrices.rank,
                                (int32_t)muon_layout_find(&engine->plan.layout, box->name),
                                field.per_block ? box->block : -1,
                                box->field,
                                box->whole ? muon_box_whole(field.dims, field.shape) : box->box,
                                box->tensor,
                                MUON_F32};
  MUON_TRY(muon_box_check(box->name, field.dims, field.shape, &r.box));
  if (muon_box_elements(field.dims, &r.box) == 0) return MUON_OK;
  MUON_TRY(
      muon_tensor_check(box->name, "state", field.dims, &r.box, &box->tensor, MUON_F32, !writes));
  if (writes) MUON_TRY(check_values(&engine->queue, box->name, &r, field.dims));
  return muon_bytes_append(requests, &r, sizeof r);
}

static muon_status list_requests(muon_optimizer *optimizer, muon_call call,
                                 const muon_state_box *boxes, int64_t count, void *stream,
                                 muon_bytes *requests) {
  muon_device *device = optimizer->engine->queue.device;
  requests->size = 0;
  MUON_TRY(muon_state_sound(&optimizer->engine->state));
  MUON_REQUIRE(count >= 0 && count <= MUON_MAX_MATRICES && (boxes || count == 0),
               "%s: cannot take %ld boxes at %p", muon_call_name(call), count, (const void *)boxes);
  MUON_TRY(device->table->use_stream(device, stream));
  for (int64_t i = 0; i < count; i++)
    MUON_TRY(add_request(optimizer, &boxes[i], call == MUON_CALL_WRITE, requests));
  return MUON_OK;
}

static muon_status access_state(muon_optimizer *optimizer, muon_call call,
                                const muon_state_box *boxes, int64_t count, void *stream) {
  MUON_ENTER(optimizer, call);
  muon_state *state = &optimizer->engine->state;
  const muon_status status = list_requests(optimizer, call, boxes, count, stream, &held->request);
  MUON_TRY(muon_channel_agree(state->channel, call, status, &held->request, muon_fold_append));
  return muon_state_move(state, call, call == MUON_CALL_WRITE, &held->request, state->queue);
}

muon_status muon_state_read(muon_optimizer *optimizer, const muon_state_box *boxes, int64_t count,
                            void *stream) {
  return access_state(optimizer, MUON_CALL_READ, boxes, count, stream);
}

muon_status muon_state_write(muon_optimizer *optimizer, const muon_state_box *boxes, int64_t count,
                             void *stream) {
  return access_state(optimizer, MUON_CALL_WRITE, boxes, count, stream);
}

muon_status muon_delayed_rate_get(const muon_optimizer *optimizer, const char *name, double *rate) {
  MUON_REQUIRE(optimizer && rate, "muon_delayed_rate_get: an argument is NULL");
  const muon_layout *layout = &optimizer->engine->plan.layout;
  int64_t matrix = 0;
  MUON_TRY(find_block(layout, name, 0, &matrix));
  *rate = optimizer->engine->state.delayed[layout->matrices[matrix].parameter].rate;
  return MUON_OK;
}

/* Each is a write of an empty box. */
static muon_status list_rates(const muon_plan *plan, const char *const *names, const double *rates,
                              int64_t count, muon_bytes *requests) {
  requests->size = 0;
  MUON_REQUIRE(count <= 0 || (names && rates), "muon_delayed_rates_set: an array is NULL");
  for (int64_t i = 0, matrix = 0; i < count; i++) {
    MUON_TRY(find_block(&plan->layout, names[i], 0, &matrix));
    MUON_REQUIRE(plan->look_ahead > 0, "parameter '%s': a delayed rate needs `look_ahead`",
                 names[i]);
    MUON_REQUIRE(rates[i] >= 0 && rates[i] <= 1e15, "parameter '%s': its delayed rate is %g",
                 names[i], rates[i]);
    const muon_state_request r = {plan->matrices.rank, plan->layout.matrices[matrix].parameter,
                                  .field = MUON_FIELD_LOOK_AHEAD, .sets_rate = true,
                                  .delayed_rate = rates[i]};
    MUON_TRY(muon_bytes_append(requests, &r, sizeof r));
  }
  return MUON_OK;
}

muon_status muon_delayed_rates_set(muon_optimizer *optimizer, const char *const *names,
                                   const double *rates, int64_t count) {
  MUON_ENTER(optimizer, MUON_CALL_WRITE);
  muon_state *state = &optimizer->engine->state;
  const muon_status status = list_rates(state->plan, names, rates, count, &held->request);
  MUON_TRY(muon_channel_agree(state->channel, MUON_CALL_WRITE, status, &held->request,
                              muon_fold_append));
  return muon_state_move(state, MUON_CALL_WRITE, true, &held->request, state->queue);
}

static muon_status offer_period(muon_device *device, int64_t every, void *stream,
                                muon_bytes *request) {
  MUON_REQUIRE(every >= 0, "every is %ld; it must not be negative", every);
  MUON_TRY(device->table->use_stream(device, stream));
  return muon_bytes_append(request, &every, sizeof every);
}

muon_status muon_metrics_gather(muon_optimizer *optimizer, int64_t every, void *stream,
                                const muon_metrics **all, int64_t *count) {
  MUON_ENTER(optimizer, MUON_CALL_METRICS);
  muon_engine *engine = optimizer->engine;
  held->request.size = 0;
  const muon_status status =
      all && count ? offer_period(engine->queue.device, every, stream, &held->request)
                   : MUON_FAIL(MUON_ERROR_ARGUMENT, "muon_metrics_gather: an output is NULL");
  MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_METRICS, status, &held->request,
                              muon_fold_equal));
  MUON_TRY(status);
  MUON_TRY(muon_recorder_share(&engine->stepper.recorder, every));
  *all = engine->stepper.recorder.metrics;
  *count = engine->plan.layout.matrix_count;
  return MUON_OK;
}

muon_progress muon_progress_get(const muon_optimizer *optimizer) {
  return optimizer ? optimizer->engine->state.progress : (muon_progress){0};
}

void muon_progress_serve(muon_optimizer *optimizer, const muon_bytes *request) {
  muon_state *state = &optimizer->engine->state;
  optimizer->engine->stepper.recorder.on = false;
  memcpy(&state->progress, request->data, sizeof state->progress);
  memset(state->delayed, 0, (size_t)state->plan->layout.entry_count * sizeof *state->delayed);
}

muon_status muon_progress_set(muon_optimizer *optimizer, const muon_progress *progress) {
  MUON_ENTER(optimizer, MUON_CALL_PROGRESS);
  held->request.size = 0;
  const muon_status status =
      progress && progress->steps >= 0
          ? muon_bytes_append(&held->request, progress, sizeof *progress)
          : MUON_FAIL(MUON_ERROR_ARGUMENT, "muon_progress_set: the progress is NULL or negative");
  MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_PROGRESS, status, &held->request,
                              muon_fold_equal));
  muon_progress_serve(optimizer, &held->request);
  return MUON_OK;
}
