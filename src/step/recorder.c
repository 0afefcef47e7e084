/* See recorder.h. */
#include "step/recorder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Each kind has a tally for every held segment, and then one for every owned matrix. */
typedef enum kind { GRADIENT, UPDATE, MOMENTUM, KINDS } kind;

static int64_t places(const muon_recorder *r) {
  return r->workspace->held_count + r->decision->state->plan->matrices.unit_count;
}

static int64_t tally_bytes(const muon_recorder *r, int kinds) {
  return kinds * places(r) * (int64_t)sizeof(muon_tally);
}

muon_status muon_recorder_create(muon_recorder *r) {
  return muon_queue_allocate(r->decision->state->queue, MUON_SPACE_DEVICE, tally_bytes(r, KINDS),
                             &r->tallies);
}

void muon_recorder_destroy(muon_recorder *r) {
  muon_queue_release(r->decision->state->queue, MUON_SPACE_DEVICE, r->tallies);
  free(r->metrics);
}

/* Measures what this rank's pieces have of each matrix. Of replicas, the first counts. */
static muon_status measure_held(const muon_recorder *r, kind k) {
  const muon_decision *d = r->decision;
  const muon_plan *plan = d->state->plan;
  d->state->queue->measures = r->tallies;
  for (int64_t i = 0; i < r->workspace->held_count; i++) {
    const muon_segment *segment = r->workspace->held[i];
    const muon_entry *entry = &plan->layout.entries[segment->parameter];
    const bool in_job = entry->averaged || muon_plan_is_local(plan, segment);
    const bool there = k == MOMENTUM ? entry->momentum_held
                                     : !in_job && !d->pieces[segment->piece].gradient.absent;
    if (!there || plan->pieces[segment->piece].replica > 0) continue;
    const muon_move move = {k == MOMENTUM ? muon_state_momentum(d->state, segment->piece)
                                          : muon_decision_gradient(d, segment->piece),
                            .tally = k * places(r) + i};
    muon_queue_add(d->state->queue, &segment->area, &segment->shard->box, &move);
  }
  return muon_queue_flush(d->state->queue);
}

muon_status muon_recorder_begin(muon_recorder *r) {
  r->on = !r->stepped || (r->period.every > 0 && r->period.steps >= r->period.every);
  if (!r->on) return MUON_OK;
  r->stepped = true;
  r->loss_scale = r->decision->loss_scale;
  MUON_TRY(muon_queue_clear(r->decision->state->queue, r->tallies, tally_bytes(r, MOMENTUM)));
  return measure_held(r, GRADIENT);
}

void muon_recorder_attach(const muon_recorder *r, int32_t unit, muon_job *job) {
  if (!r->on) return;
  muon_tally *own = r->tallies + r->workspace->held_count + unit;
  const muon_plan *plan = r->decision->state->plan;
  if (muon_plan_holds_alone(plan, unit) ||
      plan->layout.entries[plan->matrices.units[unit].parameter].averaged)
    job->gradient_squares = &own[GRADIENT * places(r)].squares;
  job->update_squares = &own[UPDATE * places(r)].squares;
}

/* Adds this rank's sums of squares to a table with KINDS of them for each matrix of the job. */
static muon_status add_own(const muon_recorder *r, muon_tally *host, double *table) {
  const muon_state *state = r->decision->state;
  const muon_workspace *w = r->workspace;
  const muon_route *route = &state->plan->matrices;
  if (places(r) == 0) return MUON_OK;
  MUON_TRY(muon_queue_clear(state->queue, r->tallies + MOMENTUM * places(r), tally_bytes(r, 1)));
  MUON_TRY(measure_held(r, MOMENTUM));
  state->queue->measures = r->tallies;
  for (int64_t u = 0; u < route->unit_count; u++) {
    const muon_area *area = &route->units[u].area;
    const muon_entry *entry = &route->layout->entries[route->units[u].parameter];
    const muon_move move = {
        {state->fields[u][MUON_FIELD_MOMENTUM], entry->parameter.momentum_type, .area = area},
        .tally = MOMENTUM * places(r) + w->held_count + u};
    if (move.from.data) muon_queue_add(state->queue, area, &area->bounds, &move);
  }
  MUON_TRY(muon_queue_flush(state->queue));
  MUON_TRY(muon_queue_download(state->queue, host, r->tallies, KINDS * places(r)));
  for (int64_t i = 0; i < places(r); i++) {
    const int64_t u = i - w->held_count;
    double *squares = table + KINDS * (u < 0 ? w->held[i]->serial : route->units[u].matrix);
    for (kind k = r->on ? 0 : MOMENTUM; k < KINDS; k++)
      squares[k] += host[k * places(r) + i].squares;
  }
  return MUON_OK;
}

static muon_status fill_table(muon_recorder *r, muon_bytes *table) {
  const muon_state *state = r->decision->state;
  const int64_t count = state->plan->layout.matrix_count;
  MUON_TRY(muon_state_sound(state));
  if (!r->metrics) MUON_NEW(r->metrics, count);
  MUON_TRY(muon_bytes_resize(table, count * KINDS * (int64_t)sizeof(double)));
  if (count > 0) memset(table->data, 0, (size_t)table->size);
  muon_tally *host = NULL;
  MUON_TRY(muon_queue_resume(state->queue));
  MUON_TRY(muon_queue_allocate(state->queue, MUON_SPACE_PINNED, tally_bytes(r, KINDS), &host));
  const muon_status status = add_own(r, host, (double *)table->data);
  muon_queue_release(state->queue, MUON_SPACE_PINNED, host);
  return status;
}

muon_status muon_recorder_share(muon_recorder *r, int64_t every) {
  const muon_state *state = r->decision->state;
  const muon_layout *layout = &state->plan->layout;
  muon_bytes table = {0};
  const muon_status status = muon_channel_agree(state->channel, MUON_CALL_METRICS,
                                                fill_table(r, &table), &table, muon_fold_sums);
  for (int64_t m = 0; status == MUON_OK && m < layout->matrix_count; m++) {
    const double *squares = (const double *)table.data + KINDS * m;
    const muon_recipe *recipe = muon_layout_recipe(layout, m);
    const double rms = sqrt(squares[UPDATE] / (double)(recipe->rows * recipe->cols));
    r->metrics[m] = (muon_metrics){muon_layout_entry(layout, m)->parameter.name,
                                   layout->matrices[m].stack_index,
                                   layout->matrices[m].block,
                                   r->on ? sqrt(squares[GRADIENT]) / r->loss_scale : NAN,
                                   r->on ? rms * muon_decision_step(r->decision, m).scale : NAN,
                                   sqrt(squares[MOMENTUM])};
  }
  r->period.every = every;
  r->period.steps = 0;
  if (!state->channel.world->broken) free(table.data);
  return status;
}
