/* A step normally takes one agreement, on a summary of constant size: sums, flags, and a hash to
 * which a parameter's holders contribute with weights that add up to zero. The hash is 0 if they
 * all pass the same, and then each holder simply uses what it passed. A parameter whose status has
 * changed for other ranks is appended to the summary by its first holder. Only if the hash is not 0
 * does a second agreement go through every parameter, to find what differs.
 *
 * With a look-ahead, owners need the rates too, which a schedule changes at every step. Few are
 * distinct, so the summary says what each of those has become. */
#include "step/decision.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct change {
  int64_t parameter;
  muon_parameter_status status;
} change;

enum { MOST_RATES = 12 };

typedef struct rate_change {
  double from;
  double to;
} rate_change;

typedef struct step_summary {
  double squares; /* of the gradients that need no averaging, each element once */
  double loss_scale;
  uint64_t difference;
  bool loss_scales_differ;
  bool skip;
  bool not_finite;
  bool changed_early;
  bool rates_unclear; /* there are too many, or one has become two */
  int32_t rate_count;
  rate_change rates[MOST_RATES];
  change changes[];
} step_summary;

/* What the second agreement has of each parameter. */
typedef struct detail {
  muon_group group;
  uint64_t difference; /* of the replicas' checksums, weighted likewise */
  int32_t gradients;   /* pieces that have one */
  bool has_group;
  bool groups_differ;
  bool lacks_buffer; /* a piece has no memory for an average */
  bool changed_early;
} detail;

muon_status muon_decision_create(muon_decision *d) {
  const muon_plan *plan = d->state->plan;
  const size_t each = sizeof(detail) > sizeof(change) ? sizeof(detail) : sizeof(change);
  const int64_t bytes = (int64_t)(sizeof(step_summary) + (size_t)plan->layout.entry_count * each);
  MUON_NEW(d->pieces, plan->piece_count);
  MUON_NEW(d->parameters, plan->layout.entry_count);
  for (int64_t i = 0; i < plan->piece_count; i++) d->pieces[i].gradient.absent = true;
  MUON_TRY(muon_bytes_resize(&d->payload, bytes));
  return muon_agree_reserve(d->state->channel.world, bytes);
}

void muon_decision_destroy(muon_decision *d) {
  free(d->payload.data);
  free(d->pieces);
  free(d->parameters);
}

/* ---- What this rank brings ---- */

muon_status muon_gradient_check(const muon_plan *plan, int64_t piece, const muon_tensor *gradient) {
  const muon_parameter *p = &muon_plan_entry(plan, piece)->parameter;
  return muon_tensor_check(p->name, "gradient", p->dims, &plan->pieces[piece].box, gradient,
                           p->gradient_type, p->partial && p->cut == MUON_CUT_PASSIVE);
}

static muon_group group_at(const muon_step_args *args, size_t group_bytes, int32_t index) {
  muon_group group;
  muon_struct_read(&group, sizeof group, (const char *)args->groups + index * group_bytes,
                   group_bytes);
  return group;
}

static muon_status take_piece(muon_decision *d, int64_t i, const muon_step_args *args,
                              size_t group_bytes) {
  const muon_plan *plan = d->state->plan;
  const muon_parameter *p = &muon_plan_entry(plan, i)->parameter;
  const muon_gradient *given = &args->gradients[i];
  const int32_t group = plan->pieces[i].group;
  const bool absent = given->absent || !given->tensor.data;
  muon_piece_input *own = &d->pieces[i];
  if (given->tensor.data) MUON_TRY(muon_gradient_check(plan, i, &given->tensor));
  if (!absent || p->partial) MUON_TRY(muon_state_check_lent(d->state, i));
  own->changed_early = own->handed_over && (absent || memcmp(&own->gradient.tensor, &given->tensor,
                                                             sizeof given->tensor) != 0);
  own->gradient = (muon_gradient){given->tensor, absent};
  own->has_group = group < args->group_count;
  own->group = own->has_group ? group_at(args, group_bytes, group) : (muon_group){0};
  MUON_REQUIRE(own->has_group || p->cut == MUON_CUT_PASSIVE,
               "parameter '%s' is in group %d, but the step has %d groups", p->name, group,
               args->group_count);
  return MUON_OK;
}

static muon_status check_arguments(const muon_plan *plan, const muon_step_args *args,
                                   size_t group_bytes) {
  MUON_REQUIRE(args->gradients || plan->piece_count == 0, "the array of gradients is NULL");
  MUON_REQUIRE(args->groups || args->group_count == 0, "the array of groups is NULL");
  MUON_REQUIRE(args->loss_scale == 0 ||
                   (args->loss_scale >= FLT_MIN && args->loss_scale <= FLT_MAX),
               "loss_scale is %g; it must be a positive fp32 number", args->loss_scale);
  for (int32_t g = 0; g < args->group_count; g++) {
    const muon_group group = group_at(args, group_bytes, g);
    MUON_TRY(muon_group_check(&group, g));
  }
  return MUON_OK;
}

muon_status muon_decision_open(muon_decision *d, const muon_step_args *args, size_t group_bytes) {
  const muon_plan *plan = d->state->plan;
  muon_device *device = d->state->queue->device;
  MUON_TRY(muon_state_sound(d->state));
  MUON_REQUIRE(args, "the step's arguments are NULL");
  if (!args->skip) MUON_TRY(check_arguments(plan, args, group_bytes));
  d->loss_scale = args->loss_scale > 0 ? args->loss_scale : 1;
  d->told_to_skip = args->skip;
  for (int64_t i = 0; i < plan->piece_count; i++) {
    /* An early gather still has to finish, but must not read memory that may be gone. */
    if (args->skip) d->pieces[i].gradient = (muon_gradient){.absent = true};
    if (plan->pieces[i].shard && !args->skip) MUON_TRY(take_piece(d, i, args, group_bytes));
  }
  return device->table->use_stream(device, args->stream);
}

muon_status muon_gradients_measure(const muon_decision *d, bool project) {
  const muon_plan *plan = d->state->plan;
  muon_queue *queue = d->state->queue;
  if (plan->piece_count == 0) return MUON_OK;
  muon_phase_enter(d->timeline, MUON_PHASE_MEASURE);
  MUON_TRY(
      muon_queue_clear(queue, queue->tallies, plan->piece_count * (int64_t)sizeof(muon_tally)));
  queue->measures = queue->tallies;
  for (int64_t i = 0; i < plan->piece_count; i++) {
    const muon_local_piece *piece = &plan->pieces[i];
    if (d->pieces[i].gradient.absent || (project && !d->parameters[piece->parameter].uneven))
      continue;
    const muon_entry *entry = muon_plan_entry(plan, i);
    const muon_area area = muon_area_of_box(entry->parameter.dims, &piece->box);
    const bool compared = !entry->averaged && piece->shard->holder_count > 1;
    const muon_move move = {.from = muon_decision_gradient(d, i),
                            .keyed_shape = compared ? entry->parameter.shape : NULL,
                            .key = project ? entry->name_hash | 1 : 0,
                            .tally = i};
    muon_queue_add(queue, &area, &piece->box, &move);
  }
  MUON_TRY(muon_queue_flush(queue));
  return muon_queue_fetch(queue, 0, plan->piece_count);
}

/* The weights of `count` parties add up to zero. All but the first are odd, so that no single
 * difference is lost to the wrapping. */
static uint64_t zero_sum_weight(uint64_t index, uint64_t count) {
  return index > 0 ? 2 * index + 1 : 1 - count * count;
}

static uint64_t weighted_checksum(const muon_decision *d, int64_t i) {
  const muon_local_piece *piece = &d->state->plan->pieces[i];
  return d->state->queue->host_tallies[i].checksum *
         zero_sum_weight(piece->replica, piece->shard->holder_count);
}

static int32_t find_rate(const step_summary *s, double from) {
  int32_t i = 0;
  while (i < s->rate_count && s->rates[i].from != from) i++;
  return i;
}

static void add_rate(step_summary *s, rate_change rate) {
  const int32_t i = find_rate(s, rate.from);
  if (i == s->rate_count && i < MOST_RATES) s->rates[s->rate_count++] = rate;
  s->rates_unclear |= i == MOST_RATES || s->rates[i].to != rate.to;
}

muon_status muon_decision_summarize(muon_decision *d) {
  const muon_plan *plan = d->state->plan;
  step_summary *s = (step_summary *)d->payload.data;
  *s = (step_summary){.loss_scale = d->loss_scale, .skip = d->told_to_skip};
  d->payload.size = sizeof *s;
  if (s->skip) return MUON_OK;
  MUON_TRY(muon_gradients_measure(d, false));
  for (int64_t i = 0, changes = 0; i < plan->piece_count; i++) {
    const muon_local_piece *piece = &plan->pieces[i];
    if (!piece->shard) continue;
    const muon_entry *entry = muon_plan_entry(plan, i);
    const muon_piece_input *own = &d->pieces[i];
    const double squares = d->state->queue->host_tallies[i].squares;
    /* Unscaling must not overflow either. */
    s->not_finite |= !(sqrt(squares) / s->loss_scale <= FLT_MAX);
    s->changed_early |= own->changed_early;
    if (!entry->averaged && piece->replica == 0) s->squares += squares;

    const int64_t holder = piece->shard->holders + piece->replica - entry->shards->holders;
    const muon_parameter_status now = {own->group, !own->gradient.absent};
    const uint64_t passed = muon_group_hash(&now.group) + now.active;
    s->difference +=
        (entry->name_hash | 1) *
        (weighted_checksum(d, i) + passed * zero_sum_weight(holder, entry->holder_count));
    const muon_parameter_status *known = &d->parameters[piece->parameter];
    if (holder > 0) continue;
    if (now.active == known->active && muon_groups_same_for_owners(&now.group, &known->group)) {
      if (plan->look_ahead > 0 && entry->matrix_count > 0)
        add_rate(s, (rate_change){known->group.lr, now.group.lr});
      continue;
    }
    s->changes[changes++] = (change){piece->parameter, now};
    d->payload.size += sizeof(change);
  }
  return MUON_OK;
}

static muon_status fold_summaries(muon_bytes *total, const muon_bytes *part) {
  step_summary *sum = (step_summary *)total->data;
  const step_summary *other = (const step_summary *)part->data;
  sum->squares += other->squares;
  sum->difference += other->difference;
  sum->loss_scales_differ |= other->loss_scales_differ || sum->loss_scale != other->loss_scale;
  sum->skip |= other->skip;
  sum->not_finite |= other->not_finite;
  sum->changed_early |= other->changed_early;
  sum->rates_unclear |= other->rates_unclear;
  for (int32_t i = 0; i < other->rate_count; i++) add_rate(sum, other->rates[i]);
  return muon_bytes_append(total, other->changes, part->size - (int64_t)sizeof *other);
}

static muon_status agree(muon_decision *d, muon_status status, muon_fold fold) {
  muon_phase_enter(d->timeline, MUON_PHASE_AGREE);
  return muon_channel_agree(d->state->channel, MUON_CALL_STEP, status, &d->payload, fold);
}

muon_status muon_decision_agree(muon_decision *d, muon_status status) {
  return agree(d, status, fold_summaries);
}

/* ---- When holders differ ---- */

static void add_detail(detail *sum, const detail *other) {
  sum->groups_differ |=
      other->groups_differ || (sum->has_group && other->has_group &&
                               muon_group_hash(&sum->group) != muon_group_hash(&other->group));
  if (other->has_group) sum->group = other->group;
  sum->has_group |= other->has_group;
  sum->difference += other->difference;
  sum->gradients += other->gradients;
  sum->lacks_buffer |= other->lacks_buffer;
  sum->changed_early |= other->changed_early;
}

static muon_status fold_details(muon_bytes *total, const muon_bytes *part) {
  for (int64_t at = 0; at < total->size; at += sizeof(detail))
    add_detail((detail *)(total->data + at), (const detail *)(part->data + at));
  return MUON_OK;
}

static const char *objection(const muon_entry *entry, const detail *v) {
  if (v->groups_differ) return "its holders pass different hyperparameters";
  if (v->changed_early) return "the step's gradient is not the one that was handed over";
  if (v->gradients == 0) return NULL;
  if (entry->parameter.partial) {
    const bool stranded = entry->parameter.cut == MUON_CUT_PASSIVE && v->lacks_buffer;
    return stranded ? "a piece without a gradient passes no buffer for the average" : NULL;
  }
  return v->gradients < entry->holder_count ? "only some of its pieces have a gradient" : NULL;
}

static muon_status agree_in_detail(muon_decision *d, bool skipped) {
  const muon_plan *plan = d->state->plan;
  d->payload.size = plan->layout.entry_count * (int64_t)sizeof(detail);
  detail *details = memset(d->payload.data, 0, (size_t)d->payload.size);
  for (int64_t i = 0; i < plan->piece_count; i++) {
    const muon_piece_input *own = &d->pieces[i];
    if (!plan->pieces[i].shard) continue;
    add_detail(&details[plan->pieces[i].parameter],
               &(detail){own->group, weighted_checksum(d, i), !own->gradient.absent, own->has_group,
                         .lacks_buffer = !own->gradient.tensor.data,
                         .changed_early = own->changed_early});
  }
  MUON_TRY(agree(d, MUON_OK, fold_details));
  for (int64_t e = 0; e < plan->layout.entry_count; e++) {
    const muon_entry *entry = &plan->layout.entries[e];
    const char *cause = skipped ? NULL : objection(entry, &details[e]);
    MUON_CHECK(!cause, MUON_ERROR_MISMATCH, "parameter '%s': %s", entry->parameter.name, cause);
    d->parameters[e] = (muon_parameter_status){details[e].group, details[e].gradients > 0,
                                               details[e].difference != 0};
    d->uneven |= d->parameters[e].uneven;
  }
  return MUON_OK;
}

/* ---- The verdict ---- */

static void take_changes(muon_decision *d, const muon_bytes *summary) {
  const muon_plan *plan = d->state->plan;
  const step_summary *s = (const step_summary *)summary->data;
  for (int64_t e = 0; s->rate_count > 0 && e < plan->layout.entry_count; e++) {
    const int32_t i = find_rate(s, d->parameters[e].group.lr);
    if (i < s->rate_count) d->parameters[e].group.lr = s->rates[i].to;
  }
  for (const change *c = s->changes; (const char *)c < summary->data + summary->size; c++)
    d->parameters[c->parameter] = c->status;
  for (int64_t i = 0; i < plan->piece_count; i++) {
    if (plan->pieces[i].shard) d->parameters[plan->pieces[i].parameter].group = d->pieces[i].group;
  }
}

static void settle(muon_decision *d, double squares) {
  const double limit = d->state->plan->max_grad_norm;
  const double unscale = 1 / d->loss_scale;
  d->verdict.grad_norm = sqrt(squares) * unscale;
  /* The 1e-6 is that of torch.nn.utils.clip_grad_norm_. */
  d->verdict.gradient_scale =
      unscale * (limit > 0 ? fmin(1, limit / (d->verdict.grad_norm + 1e-6)) : 1);
}

muon_status muon_decision_reach(muon_decision *d, const muon_bytes *summary) {
  const muon_plan *plan = d->state->plan;
  const step_summary s = *(const step_summary *)summary->data;
  const bool skipped = s.skip || s.not_finite;
  MUON_CHECK(skipped || !s.loss_scales_differ, MUON_ERROR_MISMATCH,
             "trainers pass different loss scales");
  for (int64_t e = 0; d->uneven && e < plan->layout.entry_count; e++)
    d->parameters[e].uneven = false;
  d->uneven = false;
  d->told_to_skip = s.skip;
  if (!s.skip && (s.difference || s.changed_early || s.rates_unclear)) {
    MUON_TRY(agree_in_detail(d, skipped));
  } else if (!s.skip) {
    take_changes(d, summary);
  }
  /* Updates that wait, as after a load, have started the delay already. */
  d->delays = plan->delay && d->state->progress.steps >= plan->delay_after;
  for (int64_t e = 0; plan->delay && !d->delays && e < plan->layout.entry_count; e++)
    d->delays = d->state->delayed[e].waits;
  d->loss_scale = s.loss_scale;
  d->squares = s.squares;
  settle(d, s.squares);
  d->verdict.skipped = skipped;
  if (skipped || plan->averages) d->verdict.grad_norm = NAN;
  return MUON_OK;
}

bool muon_decision_pending(const muon_decision *d) {
  return d->state->plan->averages && d->state->plan->max_grad_norm > 0;
}

muon_status muon_decision_complete(muon_decision *d) {
  const int64_t tally = d->state->plan->piece_count;
  const muon_status status = muon_queue_fetch(d->state->queue, tally, 1);
  double *squares = (double *)d->payload.data;
  *squares = d->state->queue->host_tallies[tally].squares;
  d->payload.size = sizeof *squares;
  MUON_TRY(agree(d, status, muon_fold_sums));
  settle(d, d->squares + *squares);
  return MUON_OK;
}

muon_matrix_step muon_decision_step(const muon_decision *d, int64_t matrix) {
  const muon_layout *layout = &d->state->plan->layout;
  const int32_t parameter = layout->matrices[matrix].parameter;
  const muon_recipe *recipe = muon_layout_recipe(layout, matrix);
  const muon_entry *entry = &layout->entries[parameter];
  muon_matrix_step step = muon_rules_apply(&(muon_rule_input){
      &entry->parameter, &d->parameters[parameter].group, recipe->rows, recipe->cols,
      d->verdict.gradient_scale, d->state->delayed[parameter].rate});
  /* Weights and the wire have the streams from 0 up. */
  if (step.momentum.in_bf16)
    step.momentum.key = muon_state_key(d->state, entry, ~(uint64_t)(matrix - entry->first_matrix));
  return step;
}

muon_move muon_decision_weight_move(const muon_decision *d, const muon_segment *segment,
                                    const muon_matrix_step *step) {
  const muon_entry *entry = &d->state->plan->layout.entries[segment->parameter];
  const muon_tensor *weight = &d->state->lent[segment->piece].weight;
  const bool rounded = entry->parameter.weight_type != MUON_F32;
  return (muon_move){
      .to = {weight->data, entry->parameter.weight_type, &segment->shard->box, weight->strides},
      .from_scale = muon_update_factor(step),
      .to_scale = (float)step->decay,
      .keyed_shape = rounded ? entry->parameter.shape : NULL,
      .key = rounded ? muon_state_key(d->state, entry, 0) : 0,
      .cautious = step->cautious};
}
