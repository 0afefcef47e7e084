#include "cluster.h"

#include "plan/assign.h"

#include <stdio.h>

void cluster_start(cluster *c, int32_t trainers, int32_t services, int32_t per_node) {
  *c = (cluster){.profile = muon_profile_default(MUON_DEVICE_CUDA)};
  c->args = (muon_assign_args){.layout = &c->layout,
                               .members = c->members,
                               .member_count = trainers + services,
                               .profile = &c->profile};
  for (int32_t rank = 0; rank < trainers + services; rank++) {
    c->members[rank] = (muon_member){
        .node = rank / per_node, .service = rank >= trainers, .threads = 1, .speed = 1};
  }
}

muon_parameter *cluster_add(cluster *c, int64_t stack, int64_t rows, int64_t cols, int32_t dim,
                            int32_t shards, int32_t first, int32_t ranks) {
  const int32_t index = c->parameter_count++;
  snprintf(c->names[index], sizeof c->names[index], "p%c", 'a' + index);
  muon_parameter *parameter = &c->parameters[index];
  *parameter = (muon_parameter){.name = c->names[index],
                                .dims = 3,
                                .shape = {stack, rows, cols},
                                .method = {.method = MUON_METHOD_GRAM_NS}};
  for (int32_t r = 0; r < ranks; r++) {
    muon_box box = muon_box_whole(3, parameter->shape);
    box.offset[dim] = parameter->shape[dim] * (r % shards) / shards;
    box.extent[dim] = parameter->shape[dim] * (r % shards + 1) / shards - box.offset[dim];
    if (box.extent[dim] > 0)
      c->holdings[c->holding_count++] = (muon_holding){index, first + r, index, box, false};
  }
  return parameter;
}

void cluster_hold_momentum(cluster *c) {
  for (int32_t i = 0; i < c->holding_count; i++)
    c->holdings[i].holds_momentum |= c->holdings[i].parameter == c->parameter_count - 1;
}

void cluster_build(cluster *c) {
  const muon_device_kind device = (muon_device_kind)c->profile.device;
  OK(muon_layout_build(c->parameters, c->parameter_count, c->holdings, c->holding_count, device,
                       &c->layout));
  cr_assert_leq(c->layout.matrix_count, MOST_MATRICES);
  OK(muon_problem_create(&c->args, &c->problem));
  for (int64_t i = 0; i < c->layout.entry_count; i++)
    OK(muon_problem_add(&c->problem, &c->layout.entries[i]));
}

double cluster_balance(cluster *c, muon_policy policy) {
  OK(muon_balance(&c->problem, policy, c->owners, c->costs));
  return muon_costs_seconds(&c->problem, c->costs);
}

muon_status cluster_assign(cluster *c, int32_t *owners) {
  muon_problem problem = {0};
  muon_status status = muon_plan_problem(&c->args, &problem);
  if (status == MUON_OK) status = muon_balance(&problem, c->args.policy, owners, c->costs);
  if (status == MUON_OK) status = muon_costs_check_caps(&problem, c->costs);
  muon_problem_destroy(&problem);
  return status;
}

int64_t cluster_sent_bytes(const cluster *c) {
  int64_t bytes = 0;
  for (int32_t rank = 0; rank < c->args.member_count; rank++)
    bytes +=
        c->costs[rank].sent_bytes[MUON_INTRA_NODE] + c->costs[rank].sent_bytes[MUON_INTER_NODE];
  return bytes;
}

void cluster_destroy(cluster *c) {
  muon_problem_destroy(&c->problem);
  muon_layout_destroy(&c->layout);
}
