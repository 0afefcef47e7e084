/* Checks a rank's pieces, and spreads their descriptions to all ranks. */
#include "optimizer/stages.h"

#include <stdlib.h>
#include <string.h>

/* A parameter without its pointers. The split's sizes, the coefficients and the name follow it.
 * Lists of records are sorted by name, and equal descriptions have equal bytes. */
typedef struct record {
  int64_t size; /* see MUON_EACH_PACKED */
  int64_t size_count;
  muon_parameter parameter;
} record;

static muon_parameter decode(const record *r) {
  muon_parameter p = r->parameter;
  const int64_t *sizes = (const int64_t *)(r + 1);
  const float *coefficients = (const float *)(sizes + r->size_count);
  p.split.sizes = r->size_count ? sizes : NULL;
  p.method.coefficients = p.method.coefficient_count ? coefficients : NULL;
  p.name = (const char *)(coefficients + 3 * (int64_t)p.method.coefficient_count);
  return p;
}

/* Field by field, so that neither padding nor ignored values reach the record. */
static void fill_record(const muon_parameter *p, record *r) {
  muon_parameter *q = &r->parameter;
  memset(r, 0, sizeof *r);
  q->dims = p->dims;
  memcpy(q->shape, p->shape, (size_t)p->dims * sizeof *p->shape);
  q->gradient_type = p->gradient_type;
  q->cut = p->cut;
  q->partial = p->partial;
  if (p->cut == MUON_CUT_PASSIVE) return;
  q->weight_type = p->weight_type;
  q->transposed = p->transposed;
  q->scale = p->scale;
  q->momentum_type = p->momentum_type;
  q->normalize = p->normalize;
  q->normalize_beta = p->normalize_beta;
  q->update_rms = p->update_rms;
  q->cautious = p->cautious;
  q->hyperball = p->hyperball;
  q->method.method = p->method.method;
  q->method.steps = p->method.steps;
  q->method.coefficient_count = p->method.coefficient_count;
  q->method.tolerance = p->method.tolerance;
  q->method.floor = p->method.floor;
  q->method.spectral = p->method.spectral;
  q->method.spectral_argument = p->method.spectral_argument;
  if (p->split.blocks <= 1) return;
  q->split.blocks = p->split.blocks;
  q->split.axis = p->split.axis;
  q->split.interleaved = p->split.interleaved;
  r->size_count = p->split.sizes ? p->split.blocks : 0;
}

static muon_status encode(const muon_parameter *p, muon_bytes *list) {
  record r;
  fill_record(p, &r);
  const int64_t size_bytes = r.size_count * (int64_t)sizeof(int64_t);
  const int64_t coefficient_bytes =
      r.parameter.method.coefficient_count * (int64_t)sizeof(float[3]);
  const int64_t name_bytes = (int64_t)strlen(p->name);
  const int64_t used = (int64_t)sizeof r + size_bytes + coefficient_bytes + name_bytes;
  const char zeros[sizeof(int64_t)] = {0};
  r.size = muon_round_up(used + 1, sizeof zeros);
  MUON_TRY(muon_bytes_append(list, &r, sizeof r));
  MUON_TRY(muon_bytes_append(list, p->split.sizes, size_bytes));
  MUON_TRY(muon_bytes_append(list, p->method.coefficients, coefficient_bytes));
  MUON_TRY(muon_bytes_append(list, p->name, name_bytes));
  return muon_bytes_append(list, zeros, r.size - used);
}

static muon_status check_alike(void *first, const void *second) {
  const record *a = first, *b = second;
  if (a->size == b->size && memcmp(first, second, (size_t)a->size) == 0) return MUON_OK;
  const muon_parameter *p = &a->parameter;
  const muon_parameter *q = &b->parameter;
  const char *what = "cut, split, scale, rules or method";
  if (p->partial != q->partial) what = "kind of gradients, reduced or partial";
  if (p->weight_type != q->weight_type || p->gradient_type != q->gradient_type) what = "types";
  if (memcmp(p->shape, q->shape, sizeof p->shape) != 0) what = "shape";
  return MUON_FAIL(MUON_ERROR_MISMATCH, "pieces of parameter '%s' differ in its %s", decode(a).name,
                   what);
}

static int compare_records(const void *a, const void *b) {
  return strcmp(decode(a).name, decode(b).name);
}

muon_status muon_parameters_fold(muon_bytes *total, const muon_bytes *part) {
  return muon_fold_sorted(total, part, compare_records, check_alike);
}

static muon_box box_of(const muon_piece *piece) {
  const int32_t dims = piece->parameter.dims;
  muon_box box = muon_box_whole(dims, piece->whole ? piece->parameter.shape : piece->box.extent);
  if (!piece->whole) memcpy(box.offset, piece->box.offset, (size_t)dims * sizeof *box.offset);
  return box;
}

static bool has_weight(const muon_parameter *parameter, const muon_box *box) {
  return parameter->cut != MUON_CUT_PASSIVE && muon_box_elements(parameter->dims, box) > 0;
}

muon_status muon_lent_check(const muon_parameter *parameter, const muon_box *box,
                            const muon_lent *lent) {
  const muon_parameter *p = parameter;
  if (!has_weight(p, box)) return MUON_OK;
  if (lent->momentum.data)
    MUON_TRY(muon_tensor_check(p->name, "momentum", p->dims, box, &lent->momentum, p->momentum_type,
                               true));
  MUON_REQUIRE((uintptr_t)lent->second_moment % sizeof(float) == 0,
               "parameter '%s': its second moment is misaligned", p->name);
  return muon_tensor_check(p->name, "weight", p->dims, box, &lent->weight, p->weight_type, true);
}

static bool holds_momentum(const muon_piece *piece) {
  return piece->parameter.cut != MUON_CUT_PASSIVE &&
         (piece->holds_momentum || piece->momentum.data);
}

static bool holds_second_moment(const muon_piece *piece) {
  return piece->parameter.cut != MUON_CUT_PASSIVE &&
         (piece->holds_second_moment || piece->second_moment);
}

/* Whether the box is a range of the stack, and so of its matrices in their order. */
static bool is_range_of_stack(const muon_parameter *p, const muon_box *box) {
  bool whole = true;
  for (int32_t d = p->dims > 2 && p->cut != MUON_CUT_FLATTEN; d < p->dims; d++)
    whole &= box->extent[d] == p->shape[d];
  return whole || !has_weight(p, box);
}

static muon_status check_piece(const muon_piece *piece, const muon_plan *plan) {
  const muon_parameter *p = &piece->parameter;
  MUON_TRY(muon_parameter_check(p));
  const muon_box box = box_of(piece);
  MUON_TRY(muon_box_check(p->name, p->dims, p->shape, &box));
  MUON_REQUIRE(piece->group >= 0, "parameter '%s': its group is %d", p->name, piece->group);
  MUON_REQUIRE(!holds_second_moment(piece) || (p->normalize && holds_momentum(piece) &&
                                               is_range_of_stack(p, &box) && !plan->delay),
               "parameter '%s': to bring a second moment, a piece needs `normalize`, its momentum, "
               "whole matrices and no delay",
               p->name);
  MUON_REQUIRE(
      p->cut == MUON_CUT_PASSIVE || !p->hyperball || plan->look_ahead == 0,
      "parameter '%s': hyperball cannot be used with the delay's look-ahead; set look_ahead to 0",
      p->name);
  return muon_lent_check(p, &box,
                         &(muon_lent){piece->weight, piece->momentum, piece->second_moment});
}

static int by_name(const void *left, const void *right, void *context) {
  const muon_piece *pieces = context;
  return strcmp(pieces[*(const int32_t *)left].parameter.name,
                pieces[*(const int32_t *)right].parameter.name);
}

/* A weight or a momentum, with the bytes from its first element on that are all its own. Strided
 * tensors may interleave. */
typedef struct stretch {
  uintptr_t start;
  uintptr_t bytes;
  const char *name;
  bool is_momentum;
} stretch;

static stretch stretch_of(const muon_piece *piece, const muon_box *box, bool is_momentum) {
  const muon_parameter *p = &piece->parameter;
  const muon_tensor *tensor = is_momentum ? &piece->momentum : &piece->weight;
  int64_t solid = 1;
  for (int32_t turn = 0; turn < p->dims; turn++) {
    for (int32_t d = 0; d < p->dims; d++) {
      if (tensor->strides[d] == solid) solid *= box->extent[d];
    }
  }
  if (muon_strides_dense(p->dims, tensor->strides)) solid = muon_box_elements(p->dims, box);
  const int64_t bytes = solid * muon_dtype_bytes(is_momentum ? p->momentum_type : p->weight_type);
  return (stretch){(uintptr_t)tensor->data, (uintptr_t)bytes, p->name, is_momentum};
}

static int by_start(const void *left, const void *right) {
  return MUON_COMPARE(((const stretch *)left)->start, ((const stretch *)right)->start);
}

static muon_status check_apart(const stretch *a, const stretch *b) {
  if (b->start - a->start >= a->bytes) return MUON_OK;
  MUON_REQUIRE(a->is_momentum || b->is_momentum,
               "the weights of '%s' and '%s' share storage; register a tied weight once", a->name,
               b->name);
  return MUON_FAIL(MUON_ERROR_ARGUMENT, "the %s of '%s' and the %s of '%s' share storage",
                   a->is_momentum ? "momentum" : "weight", a->name,
                   b->is_momentum ? "momentum" : "weight", b->name);
}

static muon_status check_storage(const muon_piece *pieces, int64_t count) {
  MUON_AUTOFREE stretch *all = NULL;
  int64_t used = 0;
  MUON_NEW(all, 2 * count);
  for (int64_t i = 0; i < count; i++) {
    const muon_piece *piece = &pieces[i];
    const muon_box box = box_of(piece);
    if (!has_weight(&piece->parameter, &box)) continue;
    all[used++] = stretch_of(piece, &box, false);
    if (piece->momentum.data) all[used++] = stretch_of(piece, &box, true);
  }
  qsort(all, (size_t)used, sizeof *all, by_start);
  for (int64_t i = 1; i < used; i++) MUON_TRY(check_apart(all + i - 1, all + i));
  return MUON_OK;
}

muon_status muon_setup_parameters(muon_setup *setup) {
  const muon_piece *pieces = setup->args.pieces;
  const int64_t count = setup->args.piece_count;
  for (int64_t i = 0; i < count; i++) MUON_TRY(check_piece(&pieces[i], setup->plan));
  MUON_TRY(check_storage(pieces, count));
  MUON_AUTOFREE int32_t *order = NULL;
  MUON_NEW(order, count);
  for (int32_t i = 0; i < count; i++) order[i] = i;
  qsort_r(order, (size_t)count, sizeof *order, by_name, (void *)pieces);
  muon_bytes *list = &setup->payload;
  for (int64_t i = 0, last = 0; i < count; i++) {
    const int64_t start = list->size;
    MUON_TRY(encode(&pieces[order[i]].parameter, list));
    if (i > 0 && compare_records(list->data + last, list->data + start) == 0) {
      MUON_TRY(check_alike(list->data + last, list->data + start));
      list->size = start;
    } else {
      last = start;
    }
  }
  return MUON_OK;
}

static int name_against_parameter(const void *name, const void *parameter) {
  return strcmp(name, ((const muon_parameter *)parameter)->name);
}

static muon_status decode_all(const muon_bytes *list, muon_setup *setup) {
  MUON_EACH_PACKED (const record, r, list) setup->parameter_count++;
  MUON_NEW(setup->parameters, setup->parameter_count);
  muon_parameter *next = setup->parameters;
  MUON_EACH_PACKED (const record, r, list) *next++ = decode(r);
  return MUON_OK;
}

muon_status muon_setup_pieces(muon_setup *setup) {
  setup->plan->descriptions = setup->payload;
  setup->payload = (muon_bytes){0};
  MUON_TRY(decode_all(&setup->plan->descriptions, setup));
  MUON_NEW(setup->plan->pieces, setup->args.piece_count);
  setup->plan->piece_count = setup->args.piece_count;
  for (int32_t i = 0; i < setup->args.piece_count; i++) {
    const muon_piece *piece = &setup->args.pieces[i];
    const muon_parameter *known =
        bsearch(piece->parameter.name, setup->parameters, (size_t)setup->parameter_count,
                sizeof *known, name_against_parameter);
    const muon_holding holding = {(int32_t)(known - setup->parameters),
                                  setup->world->link.rank,
                                  i,
                                  box_of(piece),
                                  holds_momentum(piece),
                                  holds_second_moment(piece)};
    setup->plan->pieces[i] = (muon_local_piece){holding.parameter, piece->group, holding.box};
    if (muon_box_elements(piece->parameter.dims, &holding.box) == 0) continue;
    MUON_TRY(muon_bytes_append(&setup->payload, &holding, sizeof holding));
  }
  return MUON_OK;
}
