/* A step has two phases of traffic: the gather brings each matrix's gradient, or its Nesterov
 * input, from its holders to its owner, and the scatter takes the update back. The bytes of
 * elements are counted exactly, as the schedule will move them, and the profile's rates turn bytes
 * and arithmetic into time. */
#include "plan/cost_model.h"

#include "world/tree.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define UPDATE_BYTES 2 /* updates travel as fp16 */

/* The arithmetic of the costliest matrix that has to travel, on the fastest rank. */
static double longest_exchanged(const muon_problem *problem) {
  double longest = 0, fastest = 0;
  for (int32_t rank = problem->first_owner; rank < problem->args.member_count; rank++)
    fastest = muon_larger(fastest, muon_problem_rate(problem, rank));
  for (int32_t class_id = 0; class_id < problem->class_ids.count; class_id++) {
    const muon_matrix_class *each = muon_problem_class(problem, class_id);
    if (muon_class_sharding(problem, class_id)->overlap_count > 1)
      longest = muon_larger(longest, each->seconds + each->batch_seconds);
  }
  return longest / fastest;
}

muon_status muon_cost_model_create(const muon_problem *problem, muon_cost_model *model) {
  const int32_t ranks = problem->args.member_count;
  *model = (muon_cost_model){.problem = problem};
  MUON_NEW(model->loads, ranks);
  MUON_NEW(model->owned, ranks);
  MUON_NEW(model->final_loads, ranks);
  MUON_NEW(model->gathered, problem->class_ids.count);
  const muon_profile *profile = problem->args.profile;
  double link_rate = profile->node_bytes_per_second, measuring = 0;
  for (int32_t rank = 0; rank < ranks; rank++) {
    if (problem->args.members[rank].node > 0) link_rate = profile->network_bytes_per_second;
    measuring = muon_larger(measuring, problem->fixed_work[rank].measure_seconds);
  }
  model->stall_seconds = profile->overlap > 0 ? longest_exchanged(problem) : 0;
  model->verdict_seconds =
      measuring + muon_agreement_seconds(ranks, profile->latency_seconds, link_rate);
  return MUON_OK;
}

void muon_cost_model_destroy(muon_cost_model *model) {
  for (int32_t rank = 0; model->owned && rank < model->problem->args.member_count; rank++)
    free(model->owned[rank].data);
  free(model->owned);
  free(model->loads);
  free(model->final_loads);
  free(model->gathered);
}

void muon_cost_model_clear(muon_cost_model *model) {
  for (int32_t rank = 0; rank < model->problem->args.member_count; rank++) {
    model->loads[rank] = (muon_rank_load){0};
    model->owned[rank].size = 0;
  }
}

/* ---- Traffic ---- */

/* Which replica sends a reduced gradient is the schedule's choice; muon_cost_model_report() spreads
 * those bytes over the replicas. */
static void charge_holder(muon_rank_load *load, const muon_sharding *sharding, int distance,
                          int64_t elements) {
  if (sharding->all_send)
    load->bytes[MUON_GATHER][MUON_SENT][distance] += elements * sharding->wire_bytes;
  load->bytes[MUON_SCATTER][MUON_RECEIVED][distance] += elements * UPDATE_BYTES;
}

/* For `count` matrices whose owner shares the holder's node, or is the holder. */
static void correct_holder(muon_rank_load *load, const muon_sharding *sharding,
                           const muon_rank_overlap *overlap, muon_change change) {
  charge_holder(load, sharding, MUON_INTER_NODE, -change.count * overlap->elements);
  if (overlap->rank != change.owner)
    charge_holder(load, sharding, MUON_INTRA_NODE, change.count * overlap->elements);
}

static void charge_owner(muon_rank_load *load, const muon_sharding *sharding,
                         const muon_rank_overlap *overlap, int64_t count) {
  const int64_t on_node = sharding->all_send ? overlap->node_copies : overlap->node_distinct;
  const int64_t all = sharding->all_send ? sharding->copies : sharding->distinct;
  int64_t *gathered = load->bytes[MUON_GATHER][MUON_RECEIVED];
  int64_t *scattered = load->bytes[MUON_SCATTER][MUON_SENT];
  gathered[MUON_INTRA_NODE] += count * sharding->wire_bytes * (on_node - overlap->elements);
  gathered[MUON_INTER_NODE] += count * sharding->wire_bytes * (all - on_node);
  scattered[MUON_INTRA_NODE] += count * UPDATE_BYTES * (overlap->node_copies - overlap->elements);
  scattered[MUON_INTER_NODE] += count * UPDATE_BYTES * (sharding->copies - overlap->node_copies);
}

void muon_cost_model_charge_holders(muon_cost_model *model, int32_t class_id, int64_t count) {
  const muon_sharding *sharding = muon_class_sharding(model->problem, class_id);
  const muon_rank_overlap *overlaps = muon_sharding_overlaps(model->problem, sharding);
  for (int32_t s = 0; s < sharding->overlap_count; s++)
    charge_holder(&model->loads[overlaps[s].rank], sharding, MUON_INTER_NODE,
                  count * overlaps[s].elements);
}

/* ---- Ownership ---- */

/* For `count` more matrices of a class, which add `shapes` (1, 0 or -1) to those of their owner. */
static double work_of(const muon_matrix_class *each, int64_t count, int shapes) {
  return (double)count * (each->seconds + each->restart_seconds) +
         shapes * (each->batch_seconds - each->restart_seconds);
}

/* Whether the change starts a batch on its owner (1), ends one (-1), or neither. */
static int batches_gained(const muon_cost_model *model, muon_change change) {
  int64_t count;
  const muon_owned_class *owned = muon_cost_model_owned(model, change.owner, &count);
  const int32_t shape = muon_problem_class(model->problem, change.class_id)->shape;
  const int64_t first = muon_lower_bound(owned, count, sizeof *owned, shape, 0);
  if (first == count || owned[first].shape != shape) return change.count > 0;
  const bool alone = first + 1 == count || owned[first + 1].shape != shape;
  return alone && owned[first].count + change.count == 0 ? -1 : 0;
}

/* Adds to the load of `rank` what a change means for it, as the owner or as a holder. */
static void charge(const muon_cost_model *model, muon_rank_load *load, int32_t rank,
                   muon_change change, bool batches_stay) {
  const muon_problem *problem = model->problem;
  if (problem->args.members[rank].node != problem->args.members[change.owner].node) return;
  const muon_sharding *sharding = muon_class_sharding(problem, change.class_id);
  const muon_rank_overlap overlap = muon_sharding_on_rank(problem, sharding, rank);
  correct_holder(load, sharding, &overlap, change);
  if (rank != change.owner) return;
  const muon_matrix_class *each = muon_problem_class(problem, change.class_id);
  charge_owner(load, sharding, &overlap, change.count);
  load->state_bytes += change.count * each->state_bytes;
  const int batches = batches_stay ? 0 : batches_gained(model, change);
  load->work_seconds += work_of(each, change.count, batches);
}

static muon_status update_owned(muon_cost_model *model, muon_change change) {
  muon_bytes *bytes = &model->owned[change.owner];
  const int32_t shape = muon_problem_class(model->problem, change.class_id)->shape;
  int64_t count;
  const muon_owned_class *before = muon_cost_model_owned(model, change.owner, &count);
  const int64_t at = muon_lower_bound(before, count, sizeof *before, shape, change.class_id);
  const bool known = at < count && before[at].class_id == change.class_id;
  if (!known) MUON_TRY(muon_bytes_resize(bytes, bytes->size + (int64_t)sizeof(muon_owned_class)));
  muon_owned_class *entry = (muon_owned_class *)bytes->data + at;
  if (!known) {
    memmove(entry + 1, entry, (size_t)(count - at) * sizeof *entry);
    *entry = (muon_owned_class){shape, change.class_id, change.count};
  } else if ((entry->count += change.count) == 0) {
    memmove(entry, entry + 1, (size_t)(count - at - 1) * sizeof *entry);
    bytes->size -= (int64_t)sizeof *entry;
  }
  return MUON_OK;
}

muon_status muon_cost_model_apply(muon_cost_model *model, muon_change change) {
  const muon_problem *problem = model->problem;
  const muon_sharding *sharding = muon_class_sharding(problem, change.class_id);
  int32_t count;
  const muon_rank_overlap *overlaps =
      muon_sharding_on_node(problem, sharding, problem->args.members[change.owner].node, &count);
  for (const muon_rank_overlap *overlap = overlaps; overlap < overlaps + count; overlap++) {
    if (overlap->rank != change.owner)
      correct_holder(&model->loads[overlap->rank], sharding, overlap, change);
  }
  charge(model, &model->loads[change.owner], change.owner, change, false);
  return update_owned(model, change);
}

/* ---- Time ---- */

/* Links carry both directions at once. Between the CPUs of a node, though, a transfer is copying,
 * and each end does half of it, at its own speed. A GPU beside CPU owners first goes to its host.
 */
static double phase_seconds(const muon_problem *problem, int32_t rank,
                            const int64_t bytes[2][MUON_DISTANCES]) {
  const muon_profile *profile = problem->args.profile;
  const muon_member *member = &problem->args.members[rank];
  const int64_t *out = bytes[MUON_SENT], *in = bytes[MUON_RECEIVED];
  double sent = (double)out[MUON_INTRA_NODE] / profile->node_bytes_per_second;
  double received = (double)in[MUON_INTRA_NODE] / profile->node_bytes_per_second;
  if (profile->device != MUON_DEVICE_CUDA) sent = received = (sent + received) / 2 / member->speed;
  sent += (double)out[MUON_INTER_NODE] / profile->network_bytes_per_second;
  received += (double)in[MUON_INTER_NODE] / profile->network_bytes_per_second;
  if (!problem->args.gpu_profile || member->service) return muon_larger(sent, received);
  return muon_larger(sent, received) +
         (double)(out[0] + out[1] + in[0] + in[1]) / profile->host_bytes_per_second;
}

static muon_rank_traffic traffic_of(const muon_problem *problem, int32_t rank,
                                    const muon_rank_load *load) {
  muon_rank_traffic traffic;
  for (int phase = MUON_GATHER; phase <= MUON_SCATTER; phase++) {
    const int64_t(*bytes)[MUON_DISTANCES] = load->bytes[phase];
    traffic.bytes[phase] = bytes[0][0] + bytes[0][1] + bytes[1][0] + bytes[1][1];
    traffic.seconds[phase] = traffic.bytes[phase] ? phase_seconds(problem, rank, bytes) : 0;
  }
  return traffic;
}

muon_rank_traffic muon_owner_traffic(const muon_problem *problem, int32_t class_id, int32_t owner) {
  const muon_sharding *sharding = muon_class_sharding(problem, class_id);
  const muon_rank_overlap overlap = muon_sharding_on_rank(problem, sharding, owner);
  muon_rank_load load = {0};
  charge_owner(&load, sharding, &overlap, 1);
  return traffic_of(problem, owner, &load);
}

static double wire_seconds(const muon_problem *problem, muon_rank_traffic traffic) {
  const int phases = (traffic.bytes[MUON_GATHER] > 0) + (traffic.bytes[MUON_SCATTER] > 0);
  return traffic.seconds[MUON_GATHER] + traffic.seconds[MUON_SCATTER] +
         phases * problem->args.profile->latency_seconds;
}

double muon_cost_model_overlap(const muon_cost_model *model, double busy, double wire) {
  const double hidden = model->problem->args.profile->overlap * (busy < wire ? busy : wire);
  return model->verdict_seconds + busy + wire - hidden;
}

static double step_seconds(const muon_cost_model *model, int32_t rank, const muon_rank_load *load) {
  const muon_problem *problem = model->problem;
  const double busy = load->work_seconds / muon_problem_rate(problem, rank) +
                      muon_fixed_seconds(&problem->fixed_work[rank]);
  const double wire = wire_seconds(problem, traffic_of(problem, rank, load));
  const double seconds = muon_cost_model_overlap(model, busy, wire);
  return muon_larger(seconds, wire > 0 ? model->verdict_seconds + wire + model->stall_seconds : 0);
}

double muon_cost_model_seconds(const muon_cost_model *model, int32_t rank,
                               const muon_change *changes, int32_t count) {
  const muon_problem *problem = model->problem;
  muon_rank_load load = model->loads[rank];
  /* A swap within one shape ends no batch, even if the matrix that leaves was the only one. */
  const bool batches_stay =
      count == 4 && muon_problem_class(problem, changes[0].class_id)->shape ==
                        muon_problem_class(problem, changes[2].class_id)->shape;
  for (int32_t i = 0; i < count; i++) charge(model, &load, rank, changes[i], batches_stay);
  const int64_t cap = problem->args.members[rank].state_cap_bytes;
  return cap > 0 && load.state_bytes > cap ? INFINITY : step_seconds(model, rank, &load);
}

/* ---- The report ---- */

/* Adds up what a rank owns, and the bytes that it gathers of each class. */
static void sum_owned(muon_cost_model *model, int32_t rank, muon_rank_cost *cost) {
  int64_t count;
  const muon_owned_class *owned = muon_cost_model_owned(model, rank, &count);
  *cost = (muon_rank_cost){0};
  for (const muon_owned_class *o = owned; o < owned + count; o++) {
    const muon_matrix_class *each = muon_problem_class(model->problem, o->class_id);
    const muon_sharding *sharding = muon_class_sharding(model->problem, o->class_id);
    const muon_rank_overlap overlap = muon_sharding_on_rank(model->problem, sharding, rank);
    const bool starts_batch = o == owned || o->shape != o[-1].shape;
    cost->matrices += o->count;
    cost->batches += starts_batch;
    cost->m2n += (double)o->count * each->m2n;
    cost->flops += (double)o->count * each->flops;
    cost->work_seconds += work_of(each, o->count, starts_batch);
    muon_rank_load load = {0};
    charge_owner(&load, sharding, &overlap, o->count);
    for (int distance = 0; distance < MUON_DISTANCES; distance++)
      model->gathered[o->class_id][distance] += load.bytes[MUON_GATHER][MUON_RECEIVED][distance];
  }
}

/* Replicas take equal turns at sending a reduced gradient. */
static void spread_sends(const muon_problem *problem, const muon_sharding *sharding,
                         const int64_t gathered[MUON_DISTANCES], muon_rank_load *loads) {
  const muon_rank_overlap *overlaps = muon_sharding_overlaps(problem, sharding);
  for (int distance = 0; distance < MUON_DISTANCES; distance++) {
    int64_t bytes = gathered[distance], copies = sharding->copies;
    for (int32_t s = 0; s < sharding->overlap_count && bytes > 0; s++) {
      const int64_t part =
          (int64_t)((double)bytes * ((double)overlaps[s].elements / (double)copies));
      loads[overlaps[s].rank].bytes[MUON_GATHER][MUON_SENT][distance] += part;
      bytes -= part;
      copies -= overlaps[s].elements;
    }
  }
}

/* The work is summed afresh, so that equal assignments get equal times however they came about. */
static void finish_cost(const muon_cost_model *model, int32_t rank, muon_rank_load load,
                        muon_rank_cost *cost) {
  load.work_seconds = cost->work_seconds;
  cost->work_seconds /= muon_problem_rate(model->problem, rank);
  cost->state_bytes = load.state_bytes;
  cost->held_momentum_bytes = model->problem->fixed_work[rank].momentum_bytes;
  cost->traffic = traffic_of(model->problem, rank, &load);
  cost->wire_seconds = wire_seconds(model->problem, cost->traffic);
  cost->seconds = step_seconds(model, rank, &load);
  for (int phase = MUON_GATHER; phase <= MUON_SCATTER; phase++) {
    for (int distance = 0; distance < MUON_DISTANCES; distance++) {
      cost->sent_bytes[distance] += load.bytes[phase][MUON_SENT][distance];
      cost->received_bytes[distance] += load.bytes[phase][MUON_RECEIVED][distance];
    }
  }
}

void muon_cost_model_report(muon_cost_model *model, muon_rank_cost *costs) {
  const muon_problem *problem = model->problem;
  const int32_t ranks = problem->args.member_count, classes = problem->class_ids.count;
  muon_rank_load *loads = memcpy(model->final_loads, model->loads, (size_t)ranks * sizeof *loads);
  memset(model->gathered, 0, (size_t)classes * sizeof *model->gathered);
  for (int32_t rank = 0; rank < ranks; rank++) sum_owned(model, rank, &costs[rank]);
  for (int32_t class_id = 0; class_id < classes; class_id++) {
    const muon_sharding *sharding = muon_class_sharding(problem, class_id);
    if (!sharding->all_send) spread_sends(problem, sharding, model->gathered[class_id], loads);
  }
  for (int32_t rank = 0; rank < ranks; rank++) finish_cost(model, rank, loads[rank], &costs[rank]);
}
