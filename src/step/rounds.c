/* See rounds.h. A matrix that is whole on its owner is "direct": the method reads its gradient and
 * its momentum where they lie. */
#include "step/rounds.h"

#include "step/delay.h"

#include <stdlib.h>

muon_status muon_rounds_create(muon_rounds *rounds) {
  const muon_route *route = &rounds->decision->state->plan->matrices;
  const muon_queue *queue = rounds->decision->state->queue;
  int64_t units = 0;
  for (int32_t round = 0; round < route->rounds; round++)
    units = muon_max(units, route->order_start[round + 1] - route->order_start[round]);
  rounds->most_batches = muon_min(units, route->layout->recipe_count);
  for (muon_round_batches *open = rounds->open; open < rounds->open + 2; open++) {
    MUON_NEW(open->jobs, units);
    MUON_NEW(open->batches, rounds->most_batches);
    MUON_TRY(muon_queue_allocate(queue, MUON_SPACE_PINNED, units * (int64_t)sizeof *open->flags,
                                 &open->flags));
    for (int64_t i = 0; i < rounds->most_batches; i++)
      MUON_TRY(queue->device->table->event_create(queue->device, &open->batches[i].event));
  }
  return muon_stopwatch_create(queue->device, route, &rounds->stopwatch);
}

void muon_rounds_destroy(muon_rounds *rounds) {
  const muon_queue *queue = rounds->decision->state->queue;
  muon_stopwatch_destroy(&rounds->stopwatch);
  for (muon_round_batches *open = rounds->open; open < rounds->open + 2; open++) {
    for (int64_t i = 0; open->batches && i < rounds->most_batches; i++)
      queue->device->table->event_destroy(queue->device, open->batches[i].event);
    muon_queue_release(queue, MUON_SPACE_PINNED, open->flags);
    free(open->jobs);
    free(open->batches);
  }
}

/* A direct unit is one patch, whose runs are either a single one or single elements. */
static muon_view view_in(const muon_box *box, const muon_patch *patch, const muon_tensor *tensor,
                         muon_dtype type) {
  muon_walk walk = muon_patch_in_box(patch, box, tensor->strides);
  if (patch->extent[0] > 1) walk.strides[patch->axis + 1] = walk.strides[0];
  return (muon_view){(char *)tensor->data + walk.offset * muon_dtype_bytes(type), type,
                     walk.strides[patch->dims - 1], walk.strides[patch->dims]};
}

static void make_direct(const muon_decision *d, const muon_unit *unit, const muon_patch *patch,
                        muon_job *job) {
  const muon_plan *plan = d->state->plan;
  const muon_local_piece *piece = &plan->pieces[unit->direct_piece];
  const muon_entry *entry = muon_plan_entry(plan, unit->direct_piece);
  const muon_lent *lent = &d->state->lent[unit->direct_piece];
  const muon_gradient *gradient = &d->pieces[unit->direct_piece].gradient;
  const muon_view zeros = {d->state->queue->tallies + plan->piece_count + 1, MUON_F32, 0, 0};
  job->gradient = gradient->absent ? zeros
                                   : view_in(&piece->box, patch, &gradient->tensor,
                                             entry->parameter.gradient_type);
  if (entry->momentum_held) {
    const muon_view momentum = view_in(&piece->box, patch, &lent->momentum, job->momentum_type);
    job->momentum = momentum.data;
    job->momentum_row_stride = momentum.row_stride;
    job->momentum_col_stride = momentum.col_stride;
  }
}

/* An update that no other rank and no later step needs can do without the scatter: the batch moves
 * an fp32 weight itself, or writes the update where hyperball wants it. */
static void take_shortcut(const muon_rounds *rounds, int32_t index, const muon_patch *patch,
                          muon_job *job) {
  const muon_state *state = rounds->decision->state;
  const int32_t own = state->plan->matrices.units[index].direct_piece;
  const muon_local_piece *piece = &state->plan->pieces[own];
  const bool moves = muon_plan_batch_moves(state->plan, index);
  void *held = job->rules.moments ? NULL : rounds->workspace->held_updates[own];
  if (!moves && (!held || state->plan->delay || !muon_plan_holds_alone(state->plan, index))) return;
  if (moves) job->weight = view_in(&piece->box, patch, &state->lent[own].weight, MUON_F32);
  if (!moves) job->update = view_in(&piece->box, patch, &(muon_tensor){held}, MUON_F16);
  rounds->workspace->matrices[index].applied = true;
}

static muon_job job_of(const muon_rounds *rounds, int32_t index) {
  const muon_state *state = rounds->decision->state;
  const muon_route *route = &state->plan->matrices;
  const muon_unit *unit = &route->units[index];
  const muon_unit_buffers *buffers = &rounds->workspace->matrices[index];
  const muon_matrix_step step = muon_decision_step(rounds->decision, unit->matrix);
  const muon_parameter *parameter = &route->layout->entries[unit->parameter].parameter;
  const int64_t rows = muon_unit_recipe(route, unit)->rows;
  const int64_t cols = muon_unit_recipe(route, unit)->cols;
  muon_job job = {.gradient = {buffers->sum, MUON_F32, cols, 1},
                  .gradient_scale = step.momentum.gradient_scale,
                  .beta = step.momentum.beta,
                  .one_minus_beta = step.momentum.one_minus_beta,
                  .eps = step.eps,
                  .nesterov = step.momentum.nesterov,
                  .momentum = state->fields[index][MUON_FIELD_MOMENTUM],
                  .momentum_type = parameter->momentum_type,
                  .momentum_key = step.momentum.key,
                  .state = state->fields[index][MUON_FIELD_BASIS],
                  .update = {buffers->result, MUON_F16, cols, 1},
                  .decay = (float)step.decay,
                  .rate = muon_update_factor(&step)};
  float *moments =
      parameter->normalize ? muon_workspace_second_moment(rounds->workspace, index) : NULL;
  job.rules = muon_rules_for_device(parameter, rows, cols, &step, moments);
  muon_recorder_attach(rounds->recorder, index, &job);
  if (unit->direct_piece >= 0) {
    muon_patch patches[MUON_MAX_PATCHES];
    muon_area_patches(&unit->area, &state->plan->pieces[unit->direct_piece].box, patches);
    make_direct(rounds->decision, unit, patches, &job);
    take_shortcut(rounds, index, patches, &job);
  } else if (!job.momentum) { /* its holders have sent x */
    job.gradient_scale = 1;
    job.moving = &rounds->workspace->moving[index];
  }
  return job;
}

static void list_batches(muon_rounds *rounds, int32_t round, muon_round_batches *open) {
  const muon_route *route = &rounds->decision->state->plan->matrices;
  muon_batch *batch = NULL;
  muon_job *job = open->jobs;
  open->count = 0;
  MUON_FOR_LISTED(i, route, round) {
    const muon_unit *unit = &route->units[route->order[i]];
    rounds->workspace->matrices[route->order[i]].applied = false;
    if (!rounds->decision->parameters[unit->parameter].active) continue;
    const muon_recipe *recipe = muon_unit_recipe(route, unit);
    if (!batch || batch->recipe != recipe) {
      batch = &open->batches[open->count++];
      *batch =
          (muon_batch){recipe, job, .scratch = rounds->workspace->scratch,
                       .flags = &open->flags[i - route->order_start[round]], .event = batch->event};
    }
    *job = job_of(rounds, route->order[i]);
    (job++)->unlisted_before = (int32_t)batch->unlisted;
    batch->unlisted += unit->unlisted;
    batch->count += 1 + unit->unlisted;
  }
}

muon_status muon_round_start(muon_rounds *rounds, int32_t round) {
  const muon_queue *queue = rounds->decision->state->queue;
  muon_timeline *timeline = rounds->decision->timeline;
  muon_round_batches *open = &rounds->open[round % 2];
  muon_phase_enter(timeline, MUON_PHASE_ORTHOGONALIZE);
  if (round == 0) MUON_TRY(muon_stopwatch_read(&rounds->stopwatch));
  list_batches(rounds, round, open);
  int64_t used = rounds->workspace->update_bytes[round];
  for (muon_batch *batch = open->batches; batch < open->batches + open->count; batch++) {
    batch->kept = rounds->workspace->kept[round % 2] + used;
    used += muon_recipe_footprint(queue->device, batch->recipe, batch->count).kept_bytes;
    MUON_TRY(muon_stopwatch_run(&rounds->stopwatch, batch));
    timeline->counters.orthogonalized += batch->count;
    timeline->counters.flops += (double)batch->count * muon_recipe_flops(batch->recipe).total;
  }
  return MUON_OK;
}

muon_status muon_round_finish(muon_rounds *rounds, int32_t round) {
  const muon_queue *queue = rounds->decision->state->queue;
  muon_timeline *timeline = rounds->decision->timeline;
  const muon_round_batches *open = &rounds->open[round % 2];
  muon_outcome outcome = {0};
  muon_phase_enter(timeline, MUON_PHASE_ORTHOGONALIZE);
  for (const muon_batch *batch = open->batches; batch < open->batches + open->count; batch++) {
    MUON_TRY(muon_batch_finish(queue->device, batch, queue->timeout_ms, &outcome));
  }
  timeline->counters.redone += outcome.redone;
  timeline->counters.dropped += outcome.dropped;
  return muon_delay_look_ahead(rounds->decision, round);
}
