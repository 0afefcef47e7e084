/* muon_qk_clip(). The trainers merge their largest logits in one agreement, and each then scales
 * the rows that it holds. No weight travels, and a call that clips nothing does not touch the
 * device.
 *
 * The agreement's payload is a `summary`, and then for each layer a `record` with its logits.
 * Pipeline stages bring different layers, so records are matched by the hash of their names. */
#include "rule/qk_clip.h"
#include "optimizer/optimizer.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

typedef struct summary {
  double threshold;
  double alpha;
  /* A wrapping sum that is 0 if the holders of each parameter list the same rows of it. */
  uint64_t balance;
} summary;

typedef struct record {
  uint64_t name_hash;
  int32_t heads;
  int32_t groups;
  float logits[];
} record;

/* What sets this call's random numbers apart from those of the step before it. */
enum { ROUNDING_STREAM = 0x716B };

static int64_t record_bytes(const record *r) {
  return muon_round_up((int64_t)(sizeof *r + (size_t)r->heads * sizeof(float)), _Alignof(record));
}

/* The record after `r`, the first if `r` is NULL, or NULL after the last. */
static record *next_record(const muon_bytes *table, const record *r) {
  const int64_t at = r ? (const char *)r - table->data + record_bytes(r) : (int64_t)sizeof(summary);
  return at < table->size ? (record *)(table->data + at) : NULL;
}

static record *find_record(const muon_bytes *table, uint64_t name_hash) {
  record *r = next_record(table, NULL);
  while (r && r->name_hash != name_hash) r = next_record(table, r);
  return r;
}

static uint64_t name_hash_of(const muon_qk_layer *layer) {
  return XXH3_64bits(layer->name, strlen(layer->name));
}

static double gamma_of(const record *r, int32_t group, double threshold) {
  const int32_t share = r->heads / r->groups;
  return muon_qk_gamma(r->logits + (ptrdiff_t)group * share, share, threshold);
}

/* ---- This rank's part ---- */

/* Fills in the defaults, and the weight of a matrix. */
static muon_status resolve_rows(const muon_state *state, int32_t groups, muon_qk_rows *rows) {
  MUON_REQUIRE(rows->piece >= 0 && rows->piece < state->plan->piece_count, "there is no piece %ld",
               rows->piece);
  const muon_local_piece *piece = &state->plan->pieces[rows->piece];
  const muon_parameter *p = &muon_plan_entry(state->plan, rows->piece)->parameter;
  MUON_TRY(muon_qk_rows_resolve(p, groups, rows));
  if (!piece->shard) return MUON_OK;
  if (p->cut != MUON_CUT_PASSIVE) {
    rows->type = p->weight_type;
    rows->weight = state->lent[rows->piece].weight;
  }
  MUON_REQUIRE((uint32_t)rows->type <= MUON_F16, "parameter '%s': its weight's type is %d", p->name,
               (int)rows->type);
  return muon_tensor_check(p->name, "weight", p->dims, &piece->box, &rows->weight, rows->type,
                           true);
}

/* Every holder adds a hash of the rows, and the first holder takes all those away again. */
static uint64_t balance_of(const muon_plan *plan, const record *r, const muon_qk_rows *rows) {
  const muon_local_piece *piece = &plan->pieces[rows->piece];
  if (!piece->shard) return 0;
  const muon_entry *entry = muon_plan_entry(plan, rows->piece);
  const int64_t words[] = {(int64_t)r->name_hash, rows->part, rows->axis,
                           rows->start,           rows->size, rows->period};
  const uint64_t hash = XXH3_64bits_withSeed(words, sizeof words, entry->name_hash);
  const bool first = piece->shard == entry->shards && piece->replica == 0;
  return first ? hash - (uint64_t)entry->holder_count * hash : hash;
}

static muon_status offer_layer(const muon_state *state, const muon_qk_layer *layer,
                               muon_bytes *table) {
  const record head = {name_hash_of(layer), layer->heads,
                       layer->kv_heads ? layer->kv_heads : layer->heads};
  MUON_REQUIRE(head.heads > 0 && head.heads <= MUON_MAX_HEADS,
               "it has %d heads; it must have 1 to %d", head.heads, MUON_MAX_HEADS);
  MUON_REQUIRE(head.groups > 0 && head.heads % head.groups == 0,
               "its %d heads are no multiple of its %d key heads", head.heads, head.groups);
  MUON_REQUIRE(layer->logits, "its logits are NULL");
  MUON_REQUIRE(layer->row_count >= 0 && (layer->rows || layer->row_count == 0),
               "cannot take %ld rows at %p", layer->row_count, (const void *)layer->rows);
  MUON_REQUIRE(!find_record(table, head.name_hash), "it is listed twice");
  for (int64_t i = 0; i < layer->row_count; i++) {
    muon_qk_rows rows = layer->rows[i];
    MUON_TRY(resolve_rows(state, head.groups, &rows));
    ((summary *)table->data)->balance += balance_of(state->plan, &head, &rows);
  }
  const int64_t at = table->size;
  MUON_TRY(muon_bytes_resize(table, at + record_bytes(&head)));
  record *r = memset(table->data + at, 0, (size_t)record_bytes(&head));
  *r = head;
  for (int32_t h = 0; h < r->heads; h++)
    r->logits[h] = isfinite(layer->logits[h]) ? layer->logits[h] : -INFINITY;
  return MUON_OK;
}

static muon_status offer(const muon_state *state, const muon_qk_clip_args *args,
                         muon_bytes *table) {
  table->size = 0;
  MUON_TRY(muon_state_sound(state));
  MUON_REQUIRE(args, "muon_qk_clip: the arguments are NULL");
  MUON_REQUIRE(args->threshold > 0, "threshold is %g; it must be positive", args->threshold);
  MUON_REQUIRE(args->alpha >= 0 && args->alpha <= 1, "alpha is %g; it must be in [0, 1]",
               args->alpha);
  MUON_REQUIRE(args->layer_count >= 0 && args->layer_count <= MUON_MAX_QK_LAYERS &&
                   (args->layers || args->layer_count == 0),
               "muon_qk_clip: cannot take %ld layers at %p", args->layer_count,
               (const void *)args->layers);
  MUON_TRY(muon_bytes_append(table, &(summary){args->threshold, args->alpha}, sizeof(summary)));
  for (int64_t i = 0; i < args->layer_count; i++) {
    const muon_qk_layer *layer = &args->layers[i];
    MUON_REQUIRE(layer->name, "muon_qk_clip: the name of layer %ld is NULL", i);
    const muon_status status = offer_layer(state, layer, table);
    MUON_CHECK(status == MUON_OK, status, "layer '%.256s': %s", layer->name, muon_last_error());
  }
  return MUON_OK;
}

/* ---- All ranks' parts ---- */

static muon_status merge(muon_bytes *total, const muon_bytes *part) {
  summary *ours = (summary *)total->data;
  const summary *theirs = (const summary *)part->data;
  MUON_CHECK(ours->threshold == theirs->threshold && ours->alpha == theirs->alpha,
             MUON_ERROR_MISMATCH, "ranks differ in threshold or alpha: %g and %g, and %g and %g",
             ours->threshold, ours->alpha, theirs->threshold, theirs->alpha);
  ours->balance += theirs->balance;
  for (const record *r = next_record(part, NULL); r; r = next_record(part, r)) {
    record *known = find_record(total, r->name_hash);
    if (!known) {
      MUON_TRY(muon_bytes_append(total, r, record_bytes(r)));
      continue;
    }
    MUON_CHECK(known->heads == r->heads && known->groups == r->groups, MUON_ERROR_MISMATCH,
               "a layer has %d heads in %d groups on one rank, and %d in %d on another",
               known->heads, known->groups, r->heads, r->groups);
    for (int32_t h = 0; h < r->heads; h++) known->logits[h] = fmaxf(known->logits[h], r->logits[h]);
  }
  return MUON_OK;
}

static muon_qk_report report_of(const muon_bytes *table, double threshold) {
  muon_qk_report report = {-INFINITY};
  for (const record *r = next_record(table, NULL); r; r = next_record(table, r)) {
    report.heads += r->heads;
    for (int32_t h = 0; h < r->heads; h++) report.max_logit = fmax(report.max_logit, r->logits[h]);
    for (int32_t g = 0; g < r->groups; g++)
      report.clipped_heads += gamma_of(r, g, threshold) < 1 ? r->heads / r->groups : 0;
  }
  return report;
}

/* ---- The weights ---- */

/* It flushes, since other rows may overlap these, and one pass must not write an element twice. */
static muon_status scale_rows(const muon_state *state, const muon_qk_clip_args *args,
                              const record *r, muon_qk_rows rows) {
  MUON_TRY(resolve_rows(state, r->groups, &rows));
  const muon_local_piece *piece = &state->plan->pieces[rows.piece];
  if (!piece->shard) return MUON_OK;
  const muon_entry *entry = muon_plan_entry(state->plan, rows.piece);
  const muon_parameter *p = &entry->parameter;
  const uint64_t words[] = {entry->name_hash, (uint64_t)state->progress.steps, ROUNDING_STREAM,
                            rows.part};
  muon_move move = {.to = {rows.weight.data, rows.type, &piece->box, rows.weight.strides},
                    .keyed_shape = p->shape,
                    .key = XXH3_64bits_withSeed(words, sizeof words, state->progress.seed)};
  for (int32_t g = 0; g < r->groups; g++) {
    const double gamma = gamma_of(r, g, args->threshold);
    if (gamma == 1) continue;
    const muon_box box = muon_qk_rows_box(p, &rows, g);
    const muon_area area = muon_area_of_box(p->dims, &box);
    move.to_scale = muon_qk_factor(rows.part, gamma, args->alpha);
    muon_queue_add(state->queue, &area, &piece->box, &move);
  }
  return muon_queue_flush(state->queue);
}

static muon_status scale_layers(const muon_state *state, const muon_qk_clip_args *args,
                                const muon_bytes *table) {
  MUON_TRY(state->queue->device->table->use_stream(state->queue->device, args->stream));
  for (int64_t i = 0; i < args->layer_count; i++) {
    const muon_qk_layer *layer = &args->layers[i];
    const record *r = find_record(table, name_hash_of(layer));
    for (int64_t k = 0; k < layer->row_count; k++)
      MUON_TRY(scale_rows(state, args, r, layer->rows[k]));
  }
  return MUON_OK;
}

muon_status muon_qk_clip(muon_optimizer *optimizer, const muon_qk_clip_args *args,
                         muon_qk_report *report) {
  MUON_ENTER(optimizer, MUON_CALL_QK_CLIP);
  muon_state *state = &optimizer->engine->state;
  muon_bytes *table = &held->request;
  const muon_status offered = offer(state, args, table);
  MUON_TRY(muon_agree(held, &(muon_collective){MUON_CALL_QK_CLIP, state->channel.id, offered, table,
                                               merge, .trainers_only = true}));
  MUON_TRY(offered);
  MUON_CHECK(((const summary *)table->data)->balance == 0, MUON_ERROR_MISMATCH,
             "muon_qk_clip: the holders of a parameter do not all list the same rows of it");
  for (int64_t i = 0; i < args->layer_count; i++) {
    const record *r = find_record(table, name_hash_of(&args->layers[i]));
    memcpy(args->layers[i].logits, r->logits, (size_t)r->heads * sizeof *r->logits);
  }
  const muon_qk_report found = report_of(table, args->threshold);
  if (report) *report = found;
  if (found.clipped_heads == 0) return MUON_OK;
  /* As after a fault in mid-step: some rows may be scaled, and replicas may differ. */
  const muon_status status = scale_layers(state, args, table);
  state->faulted = status != MUON_OK;
  return held->link.size > 1 ? muon_world_break(held, status) : status;
}
