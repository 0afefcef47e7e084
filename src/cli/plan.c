/* `muonshard plan`: runs the live optimizer's balancer on a model and a cluster that exist only as
 * options. It compares all policies and, given a layout, running with and without service ranks.
 * plan_report.c prints the result. */
#include "cli/plan.h"

#include "format/profile_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define TRAINERS_PER_SERVICE_RANK 8 /* when the question is whether any would pay */
#define BACKWARD_SHARE (2.0 / 3)    /* of a forward and backward pass */

typedef struct request {
  muon_scenario scenario;
  muon_prediction prediction;
  int64_t ranks;
  muon_resources service; /* 0: as the trainers */
  muon_bytes speeds;      /* doubles, which repeat along the trainers */
  bool each_rank;
  int32_t hardware; /* the index of a built-in profile, or -1 */
  /* What is worked out from the options: */
  muon_profile profile, host_profile;
  muon_layout layout; /* of the latest problem, since methods depend on the owners' device */
  muon_member *members;
  muon_problem problem;
} request;

enum {
  RANKS = 0x300,
  RANKS_PER_NODE, /* from here to SERVICE_CAP, an option implies a layout */
  SERVICE_RANKS,
  SERVICE_SPEED,
  HOST_CORES,
  HOST_PROFILE,
  HOST_LINK,
  PASS_MS,
  SERVICE_CAP,
  WORKSPACE,
  DELAY,
  HARDWARE,
  SPEEDS,
  EACH_RANK
};

static const struct argp_option options[] = {
    {NULL, 0, NULL, 0, "Cluster:", 1},
    {"ranks", RANKS, "N", 0, "Trainers (required)", 0},
    {"ranks-per-node", RANKS_PER_NODE, "N", 0, "Default: 8. Service ranks follow the trainers.", 0},
    {"service-ranks", SERVICE_RANKS, "N", 0, "Ranks of 'muonshard serve' beside the trainers", 0},
    {"service-speed", SERVICE_SPEED, "RATIO", 0, "As --speed, for the service ranks", 0},
    {"service-state-cap", SERVICE_CAP, "SIZE", 0, "As --state-cap, for the service ranks", 0},
    {"speeds", SPEEDS, "A,B,...", 0, "Speeds of the trainers; the list repeats", 0},
    {"hardware", HARDWARE, "NAME", 0, "h100 (default), h200, b200, a100 or cpu", 0},
    {"workspace", WORKSPACE, "SIZE", 0, "Each rank's cap on scratch memory", 0},
    {"delay", DELAY, NULL, 0, "Apply each update one step late, which takes more state", 0},
    {NULL, 0, NULL, 0, "A service on the hosts' idle cores:", 2},
    {"host-cores", HOST_CORES, "N", 0, "Cores of the service rank that each node then has", 0},
    {"host-profile", HOST_PROFILE, "FILE", 0, "Their costs, from 'bench --write-profile'", 0},
    {"host-link", HOST_LINK, "SIZE", 0, "Bytes a second between a GPU and its host (50GB)", 0},
    {"pass-ms", PASS_MS, "MS", 0, "The trainers' forward and backward pass", 0},
    {"each-rank", EACH_RANK, NULL, 0, "Print a line for every rank", -1},
    {0},
};

static void parse_speeds(struct argp_state *state, char *text, muon_bytes *speeds) {
  speeds->size = 0;
  for (const char *word; (word = strsep(&text, ","));) {
    const double speed = muon_cli_real(state, "one of --speeds", word, 1e-6, 1e6);
    if (muon_bytes_append(speeds, &speed, sizeof speed) != MUON_OK)
      argp_failure(state, EXIT_FAILURE, 0, "%s", muon_last_error());
  }
}

static void check_host_options(const struct argp_state *state, const request *r) {
  const muon_host_service *host = &r->prediction.host;
  if (!host->cores && (host->profile_path || host->link_bytes_per_second || host->pass_seconds > 0))
    argp_error(state, "--host-profile, --host-link and --pass-ms need --host-cores");
  if (host->cores && (r->prediction.services || r->scenario.config.mixed))
    argp_error(state, "--host-cores brings its own service ranks; leave out --service-ranks and "
                      "--mixed");
}

static error_t parse(int key, char *text, struct argp_state *state) {
  request *r = state->input;
  muon_host_service *host = &r->prediction.host;
  r->scenario.laid_out |= key >= RANKS_PER_NODE && key <= SERVICE_CAP;
  switch (key) {
  case ARGP_KEY_INIT:
    state->child_inputs[0] = &r->scenario;
    break;
  case ARGP_KEY_END:
    if (r->ranks == 0) argp_error(state, "--ranks is required");
    if (r->hardware >= 0 && r->scenario.config.profile_path)
      argp_error(state, "give --hardware or --profile, not both");
    check_host_options(state, r);
    break;
  case HOST_CORES:
    host->cores = muon_cli_integer(state, "--host-cores", text, 1, 1024);
    break;
  case HOST_PROFILE:
    host->profile_path = text;
    break;
  case HOST_LINK:
    if (strlen(text) > 2 && strcmp(strchr(text, 0) - 2, "/s") == 0) strchr(text, 0)[-2] = 0;
    if (strchr(text, 'b') && strpbrk(text, "KMGT"))
      argp_error(state, "--host-link is '%s', which means bits; give bytes, such as 25GB", text);
    host->link_bytes_per_second = muon_cli_bytes(state, "--host-link", text);
    if (host->link_bytes_per_second < 1000000)
      argp_error(state, "--host-link is '%s'; give the bytes of a second, such as 25GB", text);
    break;
  case PASS_MS:
    host->pass_seconds = muon_cli_real(state, "--pass-ms", text, 1e-3, 1e9) / 1000;
    break;
  case WORKSPACE:
    r->scenario.config.workspace_bytes = muon_cli_bytes(state, "--workspace", text);
    break;
  case DELAY:
    r->scenario.config.delay = true;
    break;
  case RANKS:
    r->ranks = muon_cli_integer(state, "--ranks", text, 1, MUON_MAX_RANKS);
    break;
  case RANKS_PER_NODE:
    r->prediction.ranks_per_node = muon_cli_integer(state, "--ranks-per-node", text, 1, 1024);
    break;
  case SERVICE_RANKS:
    r->prediction.services = muon_cli_integer(state, "--service-ranks", text, 0, MUON_MAX_RANKS);
    break;
  case SERVICE_SPEED:
    r->service.speed = muon_cli_real(state, "--service-speed", text, 1e-6, 1e6);
    break;
  case SERVICE_CAP:
    r->service.state_cap_bytes = muon_cli_bytes(state, "--service-state-cap", text);
    break;
  case HARDWARE:
    r->hardware = muon_cli_choice(state, "--hardware", text, muon_profile_name);
    break;
  case SPEEDS:
    parse_speeds(state, text, &r->speeds);
    break;
  case EACH_RANK:
    r->each_rank = true;
    break;
  default:
    return ARGP_ERR_UNKNOWN;
  }
  return 0;
}

static muon_member member_of(const request *r, int64_t rank) {
  const muon_resources *all = &r->scenario.config.resources;
  muon_member member = {.node = (int32_t)(rank / r->prediction.ranks_per_node),
                        .service = rank >= r->ranks,
                        .threads = (int32_t)muon_max(all->threads, 1),
                        .speed = all->speed > 0 ? all->speed : 1,
                        .state_cap_bytes = all->state_cap_bytes};
  const int64_t listed = r->speeds.size / (int64_t)sizeof(double);
  if (!member.service && listed > 0) member.speed = ((double *)r->speeds.data)[rank % listed];
  if (member.service && r->prediction.host.cores)
    member = (muon_member){(int32_t)(rank - r->ranks), true, (int32_t)r->prediction.host.cores, 1};
  if (member.service && r->service.speed > 0) member.speed = r->service.speed;
  if (member.service && r->service.state_cap_bytes > 0)
    member.state_cap_bytes = r->service.state_cap_bytes;
  return member;
}

static muon_status build_problem(request *r, muon_mode mode) {
  const muon_scenario *s = &r->scenario;
  const int64_t services = mode == MUON_EMBEDDED ? 0 : r->prediction.compared_services;
  const bool on_hosts = services > 0 && r->prediction.host.cores > 0;
  const bool beside_gpus = on_hosts && r->profile.device == MUON_DEVICE_CUDA;
  const bool delay = s->config.delay || on_hosts;
  const muon_assign_args args = {.layout = &r->layout,
                                 .members = r->members,
                                 .member_count = (int32_t)(r->ranks + services),
                                 .profile = on_hosts ? &r->host_profile : &r->profile,
                                 .mixed = mode == MUON_MIXED,
                                 .bf16_wire = s->config.bf16_wire,
                                 .delay = delay,
                                 .looks_ahead = delay,
                                 .early = on_hosts,
                                 .gather_first = delay,
                                 .workspace_bytes = s->config.workspace_bytes,
                                 .gpu_profile = beside_gpus ? &r->profile : NULL};
  muon_problem_destroy(&r->problem);
  muon_layout_destroy(&r->layout);
  MUON_TRY(
      muon_model_layout(&s->model, &s->common, (muon_device_kind)args.profile->device, &r->layout));
  MUON_TRY(muon_problem_create(&args, &r->problem));
  return muon_mesh_describe(s->laid_out ? &s->mesh : NULL, &s->model,
                            muon_scenario_momentum_held(s, services), &r->problem);
}

static void find_slowest_trainer(const request *r, const muon_simulation *simulation,
                                 muon_summary *sum) {
  sum->trainer_seconds = 0;
  for (const muon_rank_step *step = simulation->ranks; step < simulation->ranks + r->ranks;
       step++) {
    if (step->seconds < sum->trainer_seconds) continue;
    sum->trainer_seconds = step->seconds;
    sum->early_seconds = step->early_seconds;
  }
}

static muon_summary summarize(const request *r, const muon_assignment *a) {
  const muon_problem *problem = &r->problem;
  muon_summary sum = {.imbalance = muon_costs_imbalance(problem, a->costs),
                      .seconds = a->simulation.seconds,
                      .bound_seconds = a->simulation.bound_seconds,
                      .rounds = a->simulation.rounds,
                      .within_caps = muon_costs_check_caps(problem, a->costs) == MUON_OK};
  find_slowest_trainer(r, &a->simulation, &sum);
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const muon_rank_cost *cost = &a->costs[rank];
    sum.work_seconds = fmax(sum.work_seconds, a->simulation.ranks[rank].work_seconds);
    sum.wire_seconds = fmax(sum.wire_seconds, cost->wire_seconds);
    sum.state_bytes = muon_max(sum.state_bytes, muon_cost_state_bytes(cost));
    sum.sent_bytes[MUON_INTRA_NODE] += cost->sent_bytes[MUON_INTRA_NODE];
    sum.sent_bytes[MUON_INTER_NODE] += cost->sent_bytes[MUON_INTER_NODE];
    if (rank < r->ranks)
      sum.trainer_state_bytes = muon_max(sum.trainer_state_bytes, muon_cost_state_bytes(cost));
  }
  return sum;
}

/* What the delay would leave of the step to the trainers, with the same owners. */
static muon_status try_delay(const request *r, const muon_assignment *a, muon_summary *sum) {
  muon_problem delayed = r->problem;
  delayed.args.delay = delayed.args.gather_first = true;
  muon_simulation simulation;
  const muon_status status =
      muon_simulate(&delayed, a->owners, a->costs, &(muon_own_rank){0}, &simulation);
  if (status == MUON_OK) find_slowest_trainer(r, &simulation, sum);
  muon_simulation_destroy(&simulation);
  return status;
}

/* The assignment goes to `kept`, unless that is NULL. */
static muon_status solve(const request *r, muon_policy policy, const double *plain_seconds,
                         muon_assignment *kept, muon_summary *sum) {
  muon_assignment assignment;
  muon_status status = muon_plan_assign(&r->problem, policy, plain_seconds, &assignment);
  if (status == MUON_OK) *sum = summarize(r, &assignment);
  if (status == MUON_OK && r->problem.first_owner > 0 && !r->problem.args.delay)
    status = try_delay(r, &assignment, sum);
  if (kept) *kept = assignment;
  if (!kept) muon_assignment_destroy(&assignment);
  return status;
}

/* With a pass of F seconds, N trainers alone spend N (F + embedded) rank-seconds on a step. Beside
 * S service ranks it is (N + S) max(F + visible, whole). */
static muon_pass_range pays(const request *r, double embedded, double visible, double whole) {
  const double n = (double)r->ranks, s = (double)r->prediction.compared_services;
  return (muon_pass_range){fmax(0, (n + s) / n * whole - embedded),
                           (n * embedded - (n + s) * visible) / s};
}

static bool has_sole_holders(const muon_problem *problem) {
  for (int32_t class_id = 0; class_id < problem->class_ids.count; class_id++) {
    if (muon_class_sharding(problem, class_id)->overlap_count == 1) return true;
  }
  return false;
}

static muon_status compare_modes(request *r, muon_mode chosen) {
  muon_mode_summary *modes = r->prediction.modes;
  const double untried[MUON_POLICIES] = {INFINITY, INFINITY, INFINITY, INFINITY};
  /* Owners must have one kind of device, so a service on the hosts has no mixed mode. */
  for (muon_mode mode = 0; mode < (r->prediction.host.cores ? MUON_MIXED : MUON_MODES); mode++) {
    muon_summary *sum = &modes[mode].summary;
    muon_status status = MUON_OK;
    if (mode == chosen) {
      *sum = r->prediction.policies[MUON_POLICY_BALANCED];
    } else if (mode == MUON_MIXED && !has_sole_holders(&r->problem)) {
      modes[mode] = modes[MUON_SERVICE]; /* no matrix could stay on its trainer */
      continue;
    } else {
      MUON_TRY(build_problem(r, mode));
      status = solve(r, MUON_POLICY_BALANCED, untried, NULL, sum);
    }
    modes[mode].feasible = status == MUON_OK;
    if (status == MUON_ERROR_ARGUMENT) continue;
    MUON_TRY(status);
    if (mode == MUON_EMBEDDED || !modes[MUON_EMBEDDED].feasible) continue;
    const double embedded = modes[MUON_EMBEDDED].summary.seconds;
    modes[mode].without_delay = pays(r, embedded, sum->seconds, sum->seconds);
    modes[mode].with_delay = pays(r, embedded, sum->trainer_seconds, sum->seconds);
  }
  return MUON_OK;
}

/* Once a step, the service returns the last updates, gathers and computes, one after another. It
 * keeps up if its transfers fit in the backward pass, and all of that in a trainer's step. */
static void judge_hosts(const muon_summary *service, muon_host_service *host) {
  const double transfers = service->early_seconds / BACKWARD_SHARE;
  const double all = service->seconds - service->trainer_seconds + service->early_seconds;
  host->least_pass_seconds = fmax(transfers, all);
  host->transfers_limit = transfers > all;
  const double pass = host->pass_seconds > 0 ? host->pass_seconds : host->least_pass_seconds;
  const double hidden = fmin(service->early_seconds, BACKWARD_SHARE * pass);
  host->exposed_seconds = fmax(service->trainer_seconds - hidden, service->seconds - pass);
}

static muon_status predict(request *r) {
  muon_prediction *f = &r->prediction;
  const muon_config *config = &r->scenario.config;
  f->compared_services =
      f->services ? f->services : muon_ceil_div(r->ranks, TRAINERS_PER_SERVICE_RANK);
  const int64_t count = r->ranks + f->compared_services;
  MUON_NEW(r->members, count);
  for (int64_t rank = 0; rank < count; rank++) r->members[rank] = member_of(r, rank);
  const muon_mode mode = f->services == 0 ? MUON_EMBEDDED : MUON_SERVICE + config->mixed;
  MUON_TRY(build_problem(r, mode));
  for (int64_t i = 0; i < r->layout.recipe_count; i++)
    f->methods |= 1U << r->layout.recipes[i].method;
  double seconds[MUON_POLICIES]; /* the balanced policy comes last, and makes use of the others' */
  for (int32_t policy = MUON_POLICIES - 1; policy >= 0; policy--) {
    muon_assignment *kept = policy == (int32_t)config->policy ? &f->chosen : NULL;
    MUON_TRY(solve(r, policy, seconds, kept, &f->policies[policy]));
    seconds[policy] = f->policies[policy].seconds;
  }
  for (int64_t rank = 0; config->workspace_bytes > 0 && rank < r->ranks + f->services; rank++) {
    const int64_t needed = f->chosen.simulation.ranks[rank].memory.needed_bytes;
    MUON_REQUIRE(needed <= config->workspace_bytes,
                 "--workspace is too small for one matrix; rank %ld needs about %s", rank,
                 BYTES(needed));
  }
  if (f->host.cores) judge_hosts(&f->policies[MUON_POLICY_BALANCED], &f->host);
  return r->scenario.laid_out ? compare_modes(r, mode) : MUON_OK;
}

static muon_status read_host_profile(request *r) {
  muon_host_service *host = &r->prediction.host;
  r->host_profile = muon_profile_default(MUON_DEVICE_CPU);
  if (host->profile_path) MUON_TRY(muon_profile_read(host->profile_path, &r->host_profile));
  MUON_REQUIRE(r->host_profile.device == MUON_DEVICE_CPU,
               "the profile %s is for \"cuda\", but --host-profile describes cores",
               host->profile_path);
  if (host->link_bytes_per_second)
    r->host_profile.host_bytes_per_second = (double)host->link_bytes_per_second;
  host->link_bytes_per_second = (int64_t)fmin(r->host_profile.host_bytes_per_second, 1e18);
  return MUON_OK;
}

static muon_status plan(request *r) {
  muon_prediction *f = &r->prediction;
  if (f->host.cores) f->services = muon_ceil_div(r->ranks, f->ranks_per_node);
  MUON_REQUIRE(r->ranks + f->services <= MUON_MAX_RANKS, "%ld ranks are past the limit of %d",
               r->ranks + f->services, MUON_MAX_RANKS);
  const int64_t speeds = r->speeds.size / (int64_t)sizeof(double);
  MUON_REQUIRE(speeds <= r->ranks,
               "--speeds lists %ld speeds for %ld trainers; service ranks take --service-speed",
               speeds, r->ranks);
  MUON_TRY(muon_scenario_load(&r->scenario, r->ranks));
  if (r->scenario.config.profile_path) {
    MUON_TRY(muon_profile_read(r->scenario.config.profile_path, &r->profile));
  } else {
    if (r->hardware < 0) r->hardware = MUON_PROFILE_H100;
    f->hardware = muon_profile_name(r->hardware);
    r->profile = muon_profile_built_in(r->hardware);
  }
  MUON_TRY(read_host_profile(r));
  MUON_TRY(predict(r));
  if (r->scenario.json) return muon_cli_print_json(muon_prediction_json(f));
  muon_prediction_print(f, r->each_rank);
  return MUON_OK;
}

int muon_cli_plan(int argc, char **argv) {
  const struct argp_child children[] = {{.argp = &muon_cli_scenario, .group = 2}, {0}};
  const struct argp parser = {
      .options = options,
      .parser = parse,
      .args_doc = "CONFIG --ranks N",
      .doc = "Predicts the load, traffic, memory and time of a step, with the live optimizer's "
             "planner.\vCONFIG is a Hugging Face config.json, or a list with a shape such as "
             "64x768x2048 on each line. With no layout option, any rank may own any matrix and "
             "traffic is left out.",
      .children = children};
  request r = {.prediction = {.scenario = &r.scenario, .ranks_per_node = 8}, .hardware = -1};
  argp_parse(&parser, argc, argv, 0, NULL, &r);
  const muon_status status = plan(&r);
  muon_problem_destroy(&r.problem);
  muon_layout_destroy(&r.layout);
  muon_scenario_destroy(&r.scenario);
  muon_assignment_destroy(&r.prediction.chosen);
  free(r.members);
  free(r.speeds.data);
  return muon_cli_finish(status);
}
