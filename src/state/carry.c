/* muon_state_carry(): turns the difference between two plans into requests for the mover. The new
 * places read from the old owners. Then old holders write what the new plan has on owners. */
#include "state/mover.h"

#include <string.h>

typedef struct carry {
  const muon_state *from;
  const muon_state *to;
  const muon_entry *old; /* the parameter in hand, in each plan */
  const muon_entry *new;
  muon_bytes *requests;
} carry;

static muon_status ask(const carry *c, const muon_state *owners, muon_state_request request) {
  request.rank = owners->plan->matrices.rank;
  request.parameter =
      (int32_t)((owners == c->from ? c->old : c->new) - owners->plan->layout.entries);
  return muon_bytes_append(c->requests, &request, sizeof request);
}

static bool same_matrices(const muon_parameter *a, const muon_parameter *b) {
  bool same = (a->cut == MUON_CUT_FLATTEN) == (b->cut == MUON_CUT_FLATTEN) &&
              muon_parameter_blocks(a) == muon_parameter_blocks(b);
  for (int32_t block = 0; same && block < muon_parameter_blocks(a); block++) {
    const muon_area areas[] = {muon_parameter_area(a, 0, block), muon_parameter_area(b, 0, block)};
    same = memcmp(&areas[0], &areas[1], sizeof *areas) == 0;
  }
  return same;
}

/* Whether NorMuon's running means still mean the same. */
static bool same_lines(const carry *c) {
  const muon_parameter *a = &c->old->parameter, *b = &c->new->parameter;
  return a->normalize == b->normalize && a->transposed == b->transposed && same_matrices(a, b);
}

/* If the parameter is now cut otherwise, a matrix is asked for run by run, since each is a box. */
static muon_status read_field(const carry *c, muon_field field, int64_t matrix, bool same) {
  const muon_layout *layout = &c->to->plan->layout;
  const int32_t block = layout->matrices[matrix].block;
  char *data = muon_state_field(c->to, field, matrix);
  if (!data || (muon_schema[field].form != MUON_LIKE_MATRIX && !same) ||
      (muon_schema[field].form == MUON_PER_LINE && !same_lines(c)) ||
      !muon_field_is_live(field, c->to->delayed[layout->matrices[matrix].parameter]) ||
      muon_state_placement(c->from, field, c->old->first_matrix + (same ? block : 0)) !=
          MUON_PLACEMENT_OWNERS)
    return MUON_OK;
  const muon_area area = muon_field_area(field, layout, matrix);
  muon_state_request r = {.block = same ? block : -1,
                          .field = field,
                          .box = area.bounds,
                          .tensor = {data},
                          .type = muon_field_type(field, &c->new->parameter),
                          .is_matrix = same};
  if (same) return ask(c, c->from, r);
  muon_patch runs[MUON_MAX_PATCHES];
  muon_area_patches(&area, &area.bounds, runs);
  const muon_walk walk = muon_patch_in_area(runs, &area);
  memcpy(r.tensor.strides, walk.strides + 1, sizeof r.tensor.strides);
  r.box.extent[area.axis] = area.run;
  for (int64_t i = 0; i < runs->extent[0]; i++, r.box.offset[area.axis] += area.period) {
    r.tensor.data = data + i * walk.strides[0] * muon_dtype_bytes(r.type);
    MUON_TRY(ask(c, c->from, r));
  }
  return MUON_OK;
}

static muon_status ask_for_second_moments(const carry *c, const muon_state *holders,
                                          const muon_state *owners, int64_t piece) {
  int64_t m = 0;
  for (const int64_t end = muon_state_moment_matrices(holders, piece, &m); m < end; m++) {
    const muon_area area = muon_field_area(MUON_FIELD_SECOND_MOMENT, &holders->plan->layout, m);
    MUON_TRY(ask(c, owners,
                 (muon_state_request){.block = -1,
                                      .field = MUON_FIELD_SECOND_MOMENT,
                                      .box = area.bounds,
                                      .tensor = {muon_state_second_moment(holders, piece, m)}}));
  }
  return MUON_OK;
}

/* Of holders that hand their state over to `owners`, or take it from them. */
static muon_status ask_for_pieces(const carry *c, const muon_state *holders,
                                  const muon_state *owners) {
  const bool gives = holders == c->from;
  const muon_entry *entry = gives ? c->old : c->new, *other = gives ? c->new : c->old;
  const bool momenta = entry->momentum_held && !other->momentum_held;
  const bool moments = entry->second_moment_held && !other->second_moment_held && same_lines(c);
  for (const muon_shard *s = entry->shards; s < entry->shards + entry->shard_count; s++) {
    const muon_holder *own = muon_shard_holder(s, holders->plan->matrices.rank);
    if (!own || (gives && own != s->holders)) continue;
    const muon_tensor *momentum = &holders->lent[own->piece].momentum;
    if (!gives && (momenta || moments)) MUON_TRY(muon_state_check_lent(holders, own->piece));
    if (moments) MUON_TRY(ask_for_second_moments(c, holders, owners, own->piece));
    if (!momenta || !momentum->data) continue;
    MUON_TRY(ask(c, owners,
                 (muon_state_request){.block = -1,
                                      .box = s->box,
                                      .tensor = *momentum,
                                      .type = entry->parameter.momentum_type}));
  }
  return MUON_OK;
}

static muon_status list_reads(const carry *c) {
  const muon_parameter *p = &c->new->parameter;
  MUON_CHECK(memcmp(p->shape, c->old->parameter.shape, sizeof p->shape) == 0, MUON_ERROR_MISMATCH,
             "parameter '%s' has changed its shape, so its state no longer fits", p->name);
  const muon_delayed delayed = c->from->delayed[c->old - c->from->plan->layout.entries];
  MUON_CHECK(
      (!delayed.waits || c->to->plan->delay) && (delayed.rate == 0 || c->to->plan->look_ahead > 0),
      MUON_ERROR_STATE,
      "parameter '%s' has a delayed update; apply it with a step without gradients", p->name);
  c->to->delayed[c->new - c->to->plan->layout.entries] = delayed;
  const bool same = same_matrices(p, &c->old->parameter);
  for (int64_t m = 0; m < c->new->matrix_count; m++) {
    for (muon_field field = 0; field < MUON_FIELD_COUNT; field++)
      MUON_TRY(read_field(c, field, c->new->first_matrix + m, same));
  }
  return ask_for_pieces(c, c->to, c->from);
}

static muon_status list(carry *c, bool writes) {
  const muon_layout *old = &c->from->plan->layout, *new = &c->to->plan->layout;
  MUON_TRY(muon_state_sound(c->from));
  for (c->new = new->entries; c->new < new->entries + new->entry_count; c->new ++) {
    const int64_t e = muon_layout_find(old, c->new->parameter.name);
    if (e < 0 || old->entries[e].matrix_count == 0 || c->new->matrix_count == 0) continue;
    c->old = &old->entries[e];
    MUON_TRY(writes ? ask_for_pieces(c, c->from, c->to) : list_reads(c));
  }
  return MUON_OK;
}

muon_status muon_state_carry(muon_state *from, muon_state *to) {
  carry c = {from, to, .requests = &from->channel.world->request};
  to->progress = from->progress;
  for (int writes = 0; writes < 2; writes++) {
    c.requests->size = 0;
    MUON_TRY(muon_channel_agree(from->channel, MUON_CALL_REPLAN, list(&c, writes), c.requests,
                                muon_fold_append));
    MUON_TRY(muon_state_move(writes ? to : from, MUON_CALL_REPLAN, writes, c.requests,
                             (writes ? from : to)->queue));
  }
  return MUON_OK;
}
