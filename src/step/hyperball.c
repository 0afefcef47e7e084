/* See hyperball.h. */
#include "step/hyperball.h"

#include <stdlib.h>
#include <string.h>

static bool is_shared(const muon_layout *layout, int64_t matrix) {
  const muon_entry *entry = muon_layout_entry(layout, matrix);
  const muon_area area = muon_layout_area(layout, matrix);
  for (const muon_shard *s = entry->shards; s < entry->shards + entry->shard_count; s++) {
    const int64_t overlap = muon_area_overlap(&area, &s->box);
    if (overlap > 0) return s->holder_count > 1 || overlap < muon_area_elements(&area);
  }
  return false;
}

muon_status muon_hyperball_create(muon_hyperball *h) {
  const muon_state *state = h->decision->state;
  const muon_layout *layout = &state->plan->layout;
  const muon_workspace *w = h->workspace;
  bool any = false;
  for (int64_t e = 0; e < layout->entry_count; e++) any |= layout->entries[e].parameter.hyperball;
  if (!any) return MUON_OK;
  MUON_NEW(h->places, layout->matrix_count);
  for (int64_t m = 0; m < layout->matrix_count; m++)
    h->places[m] =
        muon_layout_entry(layout, m)->parameter.hyperball && is_shared(layout, m) ? h->count++ : -1;
  h->shared_count = h->count;
  for (int64_t i = 0; i < w->held_count; i++) {
    if (layout->entries[w->held[i]->parameter].parameter.hyperball &&
        h->places[w->held[i]->serial] < 0)
      h->places[w->held[i]->serial] = h->count++;
  }
  MUON_NEW(h->sums, h->count);
  const int64_t bytes = w->held_count * (int64_t)sizeof(muon_tally);
  MUON_TRY(muon_queue_allocate(state->queue, MUON_SPACE_DEVICE, bytes, &h->tallies));
  MUON_TRY(muon_queue_allocate(state->queue, MUON_SPACE_PINNED, bytes, &h->host_tallies));
  MUON_TRY(muon_bytes_resize(&h->payload, h->shared_count * (int64_t)sizeof *h->sums));
  return muon_agree_reserve(state->channel.world, h->payload.size);
}

void muon_hyperball_destroy(muon_hyperball *h) {
  const muon_state *state = h->decision->state;
  muon_queue_release(state->queue, MUON_SPACE_DEVICE, h->tallies);
  muon_queue_release(state->queue, MUON_SPACE_PINNED, h->host_tallies);
  if (!state->channel.world->broken) free(h->payload.data);
  free(h->places);
  free(h->sums);
}

static muon_storage update_of(const muon_hyperball *h, const muon_segment *segment) {
  return (muon_storage){h->workspace->held_updates[segment->piece], MUON_F16, &segment->shard->box};
}

/* Whether a segment's weight is still to take this step. */
static bool waits(const muon_hyperball *h, const muon_segment *segment) {
  return muon_plan_keeps_update(h->decision->state->plan, segment) &&
         muon_decision_applies(h->decision, segment->parameter);
}

/* Sets `sums` to this rank's share: of the weights alone, or with their `updates`. */
static muon_status measure(muon_hyperball *h, bool updates) {
  const muon_decision *d = h->decision;
  const muon_workspace *w = h->workspace;
  muon_queue *queue = d->state->queue;
  int64_t end = 0;
  memset(h->sums, 0, (size_t)h->count * sizeof *h->sums);
  MUON_TRY(muon_queue_clear(queue, h->tallies, w->held_count * (int64_t)sizeof(muon_tally)));
  queue->measures = h->tallies;
  for (int64_t i = 0; i < w->held_count; i++) {
    const muon_segment *segment = w->held[i];
    if (h->places[segment->serial] < 0 || d->state->plan->pieces[segment->piece].replica > 0 ||
        (updates && !waits(h, segment)))
      continue;
    const muon_move move = {muon_decision_weight_move(d, segment, &(muon_matrix_step){0}).to,
                            updates ? update_of(h, segment) : (muon_storage){0}, .tally = i};
    muon_queue_add(queue, &segment->area, &segment->shard->box, &move);
    end = i + 1;
  }
  MUON_TRY(muon_queue_flush(queue));
  MUON_TRY(muon_queue_download(queue, h->host_tallies, h->tallies, end));
  for (int64_t i = 0; i < end; i++) {
    const int64_t place = h->places[w->held[i]->serial];
    if (place >= 0) muon_ball_add(&h->sums[place], muon_ball_sums_of(&h->host_tallies[i]));
  }
  return MUON_OK;
}

static muon_status add_up(muon_hyperball *h, muon_status status) {
  const size_t bytes = (size_t)h->shared_count * sizeof *h->sums;
  h->payload.size = (int64_t)bytes;
  if (bytes) memcpy(h->payload.data, h->sums, bytes);
  muon_phase_enter(h->decision->timeline, MUON_PHASE_AGREE);
  MUON_TRY(muon_channel_agree(h->decision->state->channel, MUON_CALL_STEP, status, &h->payload,
                              muon_fold_sums));
  if (bytes) memcpy(h->sums, h->payload.data, bytes);
  return MUON_OK;
}

/* Looks at the matrices that are `shared`, or at the others. */
static muon_status refuse_zeros(const muon_hyperball *h, bool shared) {
  const muon_layout *layout = &h->decision->state->plan->layout;
  for (int64_t m = 0; m < layout->matrix_count; m++) {
    const int64_t place = h->places[m];
    MUON_REQUIRE(place < 0 || (place < h->shared_count) != shared || h->sums[place].weight != 0,
                 "parameter '%s' has a matrix of zeros, which hyperball would keep at norm 0; "
                 "initialize it otherwise, or give it a group without hyperball",
                 muon_layout_entry(layout, m)->parameter.name);
  }
  return MUON_OK;
}

muon_status muon_hyperball_check(muon_hyperball *h) {
  if (!h->places || h->checked) return MUON_OK;
  const muon_status status = measure(h, false);
  MUON_TRY(add_up(h, status == MUON_OK ? refuse_zeros(h, false) : status));
  MUON_TRY(refuse_zeros(h, true));
  h->checked = true;
  return MUON_OK;
}

muon_status muon_hyperball_finish(muon_hyperball *h) {
  const muon_decision *d = h->decision;
  if (!h->places) return MUON_OK;
  muon_phase_enter(d->timeline, MUON_PHASE_APPLY);
  MUON_TRY(measure(h, true));
  if (h->shared_count > 0) MUON_TRY(add_up(h, MUON_OK));
  muon_phase_enter(d->timeline, MUON_PHASE_APPLY);
  /* Backwards, to start with what the sums left in the cache. */
  for (int64_t i = h->workspace->held_count - 1; i >= 0; i--) {
    const muon_segment *segment = h->workspace->held[i];
    if (!waits(h, segment)) continue;
    muon_matrix_step step = muon_decision_step(d, segment->serial);
    muon_hyperball_apply(&muon_layout_entry(&d->state->plan->layout, segment->serial)->parameter,
                         h->sums[h->places[segment->serial]], &step);
    muon_move move = muon_decision_weight_move(d, segment, &step);
    move.from = update_of(h, segment);
    muon_queue_add(d->state->queue, &segment->area, &segment->shard->box, &move);
  }
  return muon_queue_flush(d->state->queue);
}
