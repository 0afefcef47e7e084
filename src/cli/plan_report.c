/* Prints what `muonshard plan` predicted, as tables or as JSON. Programs rely on the JSON's keys.
 */
#include "cli/plan.h"

#include <math.h>
#include <stdlib.h>

static const char *const mode_names[] = {"embedded", "service", "mixed"};

static bool is_nonempty(muon_pass_range range) { return range.longest > range.shortest; }

static bool pays(const muon_prediction *f, muon_mode mode) {
  const muon_mode_summary *p = &f->modes[mode];
  return p->feasible && (!f->modes[MUON_EMBEDDED].feasible || is_nonempty(p->without_delay) ||
                         is_nonempty(p->with_delay));
}

static bool keeps_up(const muon_host_service *host) {
  return host->pass_seconds >= host->least_pass_seconds;
}

/* ---- For people ---- */

static void print_heading(const muon_prediction *f) {
  const muon_scenario *s = f->scenario;
  muon_scenario_print_model(s);
  if (s->laid_out) {
    muon_scenario_print_layout(s, f->services);
  } else {
    printf("Layout    none: any of %ld ranks may own any matrix, and traffic is left out\n",
           s->mesh.ranks);
  }
  printf("Costs     %s, ", muon_scenario_methods(f->methods).text);
  printf(f->hardware ? "by the formula for %s" : "by the profile %s",
         f->hardware ? f->hardware : s->config.profile_path);
  if (s->laid_out) printf(", %ld ranks per node", f->ranks_per_node);
  if (f->host.cores) {
    printf("\nHosts     a service rank on %ld cores of each, by %s; %s/s to each GPU",
           f->host.cores, f->host.profile_path ? f->host.profile_path : "the formula for cpu",
           BYTES(f->host.link_bytes_per_second));
    if (s->mesh.fsdp == 1 && s->mesh.ranks > s->mesh.pp * s->mesh.ep && !s->common.partial)
      printf("\nNote      this assumes early, which PyTorch's DDP rules out; use --gradients "
             "partial or FSDP2");
  }
  printf("\n\nPredicted per step. Times and state are the worst rank's; bytes are all ranks'.\n");
}

static void print_policies(const muon_prediction *f) {
  const char *const row = "%-13s %9s %9s %9s %10s %9s %10s %13s %9s%s\n";
  printf(row, "policy", "imbalance", "step", "no waits", "arithmetic", "transfers", "in nodes",
         "between nodes", "state", "");
  for (muon_policy policy = 0; policy < MUON_POLICIES; policy++) {
    const muon_summary *p = &f->policies[policy];
    char imbalance[32];
    snprintf(imbalance, sizeof imbalance, "%.3f", p->imbalance);
    printf(row, muon_policy_name(policy), imbalance, SECONDS(p->seconds), SECONDS(p->bound_seconds),
           SECONDS(p->work_seconds), SECONDS(p->wire_seconds),
           BYTES(p->sent_bytes[MUON_INTRA_NODE]), BYTES(p->sent_bytes[MUON_INTER_NODE]),
           BYTES(p->state_bytes), p->within_caps ? "" : "  past a cap");
  }
}

static void print_rank(const muon_prediction *f, const char *label, int64_t rank) {
  const muon_rank_cost *s = &f->chosen.costs[rank];
  const muon_rank_step *step = &f->chosen.simulation.ranks[rank];
  printf("%-8s %6ld %8ld %7ld %9s %9s %10s %10s %10s %9s\n", label, rank, s->matrices, s->batches,
         SECONDS(step->seconds), SECONDS(step->wait_seconds), SECONDS(step->work_seconds),
         BYTES(s->sent_bytes[MUON_INTRA_NODE] + s->sent_bytes[MUON_INTER_NODE]),
         BYTES(s->received_bytes[MUON_INTRA_NODE] + s->received_bytes[MUON_INTER_NODE]),
         BYTES(muon_cost_state_bytes(s)));
}

static void print_ranks(const muon_prediction *f, bool each_rank) {
  const int64_t trainers = f->scenario->mesh.ranks;
  printf("\n%-8s %6s %8s %7s %9s %9s %10s %10s %10s %9s\n", "", "rank", "matrices", "shapes",
         "step", "waits", "arithmetic", "sent", "received", "state");
  const muon_rank_step *steps = f->chosen.simulation.ranks;
  int64_t slowest = 0, fastest = 0;
  for (int64_t rank = 0; rank < trainers + f->services; rank++) {
    if (each_rank) print_rank(f, rank < trainers ? "trainer" : "service", rank);
    if (steps[rank].seconds > steps[slowest].seconds) slowest = rank;
    if (steps[rank].seconds < steps[fastest].seconds) fastest = rank;
  }
  if (each_rank) return;
  print_rank(f, "slowest", slowest);
  print_rank(f, "fastest", fastest);
}

static void print_range(muon_mode mode, const char *how, muon_pass_range range) {
  if (!is_nonempty(range)) return;
  printf("  %s, %s: if a forward and backward pass takes %s to %s\n", mode_names[mode], how,
         SECONDS(range.shortest), SECONDS(range.longest));
}

static void print_modes(const muon_prediction *f) {
  const char *const row = "%-14s %10s %19s %16s %14s\n";
  putchar('\n');
  printf(row, "mode", "step", "trainer, with delay", "state: trainer", "any rank");
  for (muon_mode mode = 0; mode < MUON_MODES; mode++) {
    const muon_summary *p = &f->modes[mode].summary;
    if (f->modes[mode].feasible) {
      printf(row, mode_names[mode], SECONDS(p->seconds), SECONDS(p->trainer_seconds),
             BYTES(p->trainer_state_bytes), BYTES(p->state_bytes));
    } else {
      printf("%-14s does not fit the state caps\n", mode_names[mode]);
    }
  }
  printf("\n%ld service ranks ", f->compared_services);
  if (!f->modes[MUON_EMBEDDED].feasible) {
    puts("pay: the trainers alone cannot hold the state.");
  } else if (!pays(f, MUON_SERVICE) && !pays(f, MUON_MIXED)) {
    puts("would not pay for themselves in time; they only free the trainers' memory.");
  } else {
    puts("would pay for themselves in time:");
  }
  for (muon_mode mode = MUON_SERVICE; mode < MUON_MODES; mode++) {
    print_range(mode, "with no delay", f->modes[mode].without_delay);
    print_range(mode, "with the delay", f->modes[mode].with_delay);
  }
}

static void print_hosts(const muon_prediction *f) {
  const muon_host_service *host = &f->host;
  const muon_summary *alone = &f->modes[MUON_EMBEDDED].summary;
  const muon_summary *served = &f->modes[MUON_SERVICE].summary;
  const char *const row = "%-14s %16s %14s %14s\n";
  putchar('\n');
  printf(row, "mode", "adds to the pass", "state: trainer", "host");
  if (f->modes[MUON_EMBEDDED].feasible)
    printf(row, "embedded", SECONDS(alone->seconds), BYTES(alone->trainer_state_bytes), BYTES(0));
  printf(row, "host service", SECONDS(host->exposed_seconds), BYTES(served->trainer_state_bytes),
         BYTES(served->state_bytes));
  printf("\nThe service keeps up with a pass of %s or more", SECONDS(host->least_pass_seconds));
  if (host->pass_seconds > 0)
    printf(", so it %s with %s", keeps_up(host) ? "does" : "does not", SECONDS(host->pass_seconds));
  if (host->transfers_limit) {
    printf(".\nThe limit is the backward pass, which must hide %s of transfers. More cores would "
           "not help.\n",
           SECONDS(served->early_seconds));
  } else {
    printf(".\nThe limit is the step, which must hold the service's %s of arithmetic and %s of "
           "transfers.\n",
           SECONDS(served->work_seconds), SECONDS(served->wire_seconds));
  }
  if (!f->modes[MUON_EMBEDDED].feasible) {
    puts("The trainers alone cannot hold the state.");
    return;
  }
  const int64_t freed = alone->trainer_state_bytes - served->trainer_state_bytes;
  const double saved = alone->seconds - host->exposed_seconds;
  printf("It %s %s on a trainer, and makes a step %s %s.\n", freed < 0 ? "takes" : "frees",
         BYTES(labs(freed)), SECONDS(fabs(saved)), saved < 0 ? "longer" : "shorter");
}

void muon_prediction_print(const muon_prediction *prediction, bool each_rank) {
  print_heading(prediction);
  print_policies(prediction);
  print_ranks(prediction, each_rank);
  if (prediction->host.cores) {
    print_hosts(prediction);
  } else if (prediction->scenario->laid_out) {
    print_modes(prediction);
  } else {
    puts("\nWhether service ranks would pay depends on traffic: give --ep, --pp or --fsdp.");
  }
}

/* ---- As JSON ---- */

static json_t *summary_json(const muon_summary *p) {
  return json_pack("{s:f, s:f, s:i, s:f, s:f, s:f, s:f, s:I, s:I, s:I, s:I, s:b}", "imbalance",
                   p->imbalance, "seconds_without_waits", p->bound_seconds, "rounds", p->rounds,
                   "predicted_seconds", p->seconds, "trainer_seconds", p->trainer_seconds,
                   "arithmetic_seconds", p->work_seconds, "transfer_seconds", p->wire_seconds,
                   "state_bytes", (json_int_t)p->state_bytes, "trainer_state_bytes",
                   (json_int_t)p->trainer_state_bytes, "bytes_in_nodes",
                   (json_int_t)p->sent_bytes[MUON_INTRA_NODE], "bytes_between_nodes",
                   (json_int_t)p->sent_bytes[MUON_INTER_NODE], "within_caps", p->within_caps);
}

/* The model's limits keep m2n below 2^60. */
static json_t *rank_json(const muon_rank_cost *s, const muon_rank_step *step, bool service) {
  return json_pack(
      "{s:b, s:I, s:I, s:I, s:f, s:f, s:f, s:f, s:I, s:I, s:I}", "service", service, "matrices",
      (json_int_t)s->matrices, "batches", (json_int_t)s->batches, "m2n", (json_int_t)s->m2n,
      "flops", s->flops, "arithmetic_seconds", step->work_seconds, "predicted_seconds",
      step->seconds, "wait_seconds", step->wait_seconds, "state_bytes",
      (json_int_t)muon_cost_state_bytes(s), "sent_bytes",
      (json_int_t)s->sent_bytes[MUON_INTRA_NODE] + s->sent_bytes[MUON_INTER_NODE], "received_bytes",
      (json_int_t)s->received_bytes[MUON_INTRA_NODE] + s->received_bytes[MUON_INTER_NODE]);
}

static json_t *range_json(muon_pass_range range) {
  return is_nonempty(range) ? json_pack("[f, f]", range.shortest, range.longest) : json_null();
}

/* What it saves is null if the trainers alone cannot hold the state. */
static json_t *hosts_json(const muon_prediction *f) {
  const muon_host_service *host = &f->host;
  const muon_summary *alone = &f->modes[MUON_EMBEDDED].summary;
  const muon_summary *served = &f->modes[MUON_SERVICE].summary;
  const bool compared = f->modes[MUON_EMBEDDED].feasible;
  return json_pack(
      "{s:I, s:s, s:f, s:o, s:f, s:I, s:o, s:o}", "cores", (json_int_t)host->cores, "limit",
      host->transfers_limit ? "backward_pass" : "step", "least_pass_seconds",
      host->least_pass_seconds, "keeps_up",
      host->pass_seconds > 0 ? json_boolean(keeps_up(host)) : json_null(), "exposed_seconds",
      host->exposed_seconds, "state_bytes", (json_int_t)served->state_bytes, "saved_seconds",
      compared ? json_real(alone->seconds - host->exposed_seconds) : json_null(), "saved_bytes",
      compared ? json_integer(alone->trainer_state_bytes - served->trainer_state_bytes)
               : json_null());
}

static json_t *service_json(const muon_prediction *f) {
  json_t *modes = json_object();
  for (muon_mode mode = 0; mode < MUON_MODES; mode++) {
    const muon_mode_summary *p = &f->modes[mode];
    json_t *entry = p->feasible ? summary_json(&p->summary) : json_null();
    if (p->feasible && mode != MUON_EMBEDDED) {
      json_object_set_new(entry, "pays_between", range_json(p->without_delay));
      json_object_set_new(entry, "pays_with_delay_between", range_json(p->with_delay));
    }
    json_object_set_new(modes, mode_names[mode], entry);
  }
  return json_pack("{s:I, s:b, s:o}", "ranks", (json_int_t)f->compared_services, "pays",
                   pays(f, MUON_SERVICE) || pays(f, MUON_MIXED), "modes", modes);
}

json_t *muon_prediction_json(const muon_prediction *f) {
  const muon_scenario *s = f->scenario;
  json_t *report = muon_scenario_json(s, f->services), *policies = json_object(),
         *ranks = json_array();
  for (muon_policy policy = 0; policy < MUON_POLICIES; policy++)
    json_object_set_new(policies, muon_policy_name(policy), summary_json(&f->policies[policy]));
  for (int64_t rank = 0; rank < s->mesh.ranks + f->services; rank++)
    json_array_append_new(ranks,
                          rank_json(&f->chosen.costs[rank], &f->chosen.simulation.ranks[rank],
                                    rank >= s->mesh.ranks));
  json_object_update_new(report, summary_json(&f->policies[s->config.policy]));
  json_object_update_new(
      report,
      json_pack("{s:I, s:s, s:s, s:s, s:o, s:o, s:o}", "services", (json_int_t)f->services,
                "method", muon_scenario_methods(f->methods).text, "hardware",
                f->hardware ? f->hardware : "profile", "traffic",
                s->laid_out ? "counted" : "left out", "policies", policies, "service",
                s->laid_out && !f->host.cores ? service_json(f) : json_null(), "ranks", ranks));
  json_object_set_new(report, "hosts", f->host.cores ? hosts_json(f) : json_null());
  return report;
}
