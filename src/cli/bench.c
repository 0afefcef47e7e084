/* `muonshard bench`: times real steps through the public calls, with every rank a trainer. This
 * file has the options and the order of a run; bench.h names the other parts. */
#include "cli/bench.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SHAPE "16x768x2048\n"

typedef struct request {
  muon_scenario scenario;
  muon_world_options world;
  int64_t steps;
  int64_t warmup;
  double pass_seconds;
  int64_t gpu; /* -1: by the local rank */
  const char *profile_output;
  int64_t largest_side;
  bool paced; /* some option says how many steps to take, or when */
} request;

enum {
  STEPS = 0x300,
  WARMUP,
  PASS,
  WRITE_PROFILE,
  LARGEST_SIDE,
  DEVICE,
  GPU,
  WORKSPACE,
  MAX_GRAD_NORM,
  SEED,
  STAGED,
  SHARE_GPUS,
  EARLY,
  DELAY,
  TRACE,
  TIMEOUT
};

static const struct argp_option options[] = {
    {NULL, 0, NULL, 0, "The run:", 1},
    {"steps", STEPS, "N", 0, "Timed steps (default: 10)", 0},
    {"warmup", WARMUP, "N", 0, "Steps before them (default: 2)", 0},
    {"pass-ms", PASS, "MS", 0, "Sleep this long before each step, as a forward and backward pass",
     0},
    {"write-profile", WRITE_PROFILE, "FILE", 0,
     "Measure the costs of --method and of the links instead; adds to --profile if that is given",
     0},
    {"largest-side", LARGEST_SIDE, "N", 0,
     "The largest short side to profile (default: until a step takes 0.4 s)", 0},
    {"device", DEVICE, "KIND", 0, "cpu (default) or cuda", 0},
    {"gpu", GPU, "N", 0, "The CUDA ordinal (default: by the rank's place on its node)", 0},
    {"workspace", WORKSPACE, "SIZE", 0, "Cap on a rank's scratch memory", 0},
    {"max-grad-norm", MAX_GRAD_NORM, "X", 0, "Clip the global norm", 0},
    {"seed", SEED, "N", 0, "Of stochastic rounding", 0},
    {"staged", STAGED, NULL, 0, "Move device memory through pinned buffers and MPI, not NCCL", 0},
    {"share-gpus", SHARE_GPUS, NULL, 0, "Allow several ranks on one GPU", 0},
    {"early", EARLY, NULL, 0, "Hand gradients to the service ranks during the backward pass", 0},
    {"delay", DELAY, NULL, 0, "Apply each update one step late", 0},
    {"trace", TRACE, "PREFIX", 0, "Rank R writes the timeline PREFIX.R.json for Perfetto", 0},
    {"timeout", TIMEOUT, "SECONDS", 0, "Deadline of collective calls", 0},
    {0},
};

static const char *device_name(int32_t index) {
  static const char *const names[] = {"cpu", "cuda", "checking", NULL};
  return names[index];
}

static error_t parse_config(int key, char *text, struct argp_state *state, muon_config *config) {
  switch (key) {
  case DEVICE:
    config->device = muon_cli_choice(state, "--device", text, device_name);
    break;
  case WORKSPACE:
    config->workspace_bytes = muon_cli_bytes(state, "--workspace", text);
    break;
  case MAX_GRAD_NORM:
    config->max_grad_norm = muon_cli_real(state, "--max-grad-norm", text, 0, INFINITY);
    break;
  case SEED:
    config->seed = (uint64_t)muon_cli_integer(state, "--seed", text, 0, INT64_MAX);
    break;
  case STAGED:
    config->transport = MUON_TRANSPORT_STAGED;
    break;
  case SHARE_GPUS:
    config->share_gpus = true;
    break;
  case EARLY:
    config->early = true;
    break;
  case DELAY:
    config->delay = true;
    config->delay_after = 0; /* the steps that are timed are the first */
    break;
  case TRACE:
    config->trace_prefix = text;
    break;
  default:
    return ARGP_ERR_UNKNOWN;
  }
  return 0;
}

/* Refuses options that the run would ignore. */
static void check_options(const request *r, const struct argp_state *state) {
  const muon_scenario *s = &r->scenario;
  if (r->gpu >= 0 && s->config.device != MUON_DEVICE_CUDA)
    argp_error(state, "--gpu needs --device cuda");
  if (r->largest_side && !r->profile_output)
    argp_error(state, "--largest-side needs --write-profile");
  const bool model = s->path || s->shapes.size || s->layers || s->common.weight_type != MUON_F32;
  if (r->profile_output && (model || s->laid_out || s->config.policy || r->paced || s->json))
    argp_error(state, "--write-profile chooses its own shapes, types, layout and steps, and prints "
                      "no report; give it no option for those");
}

static error_t parse(int key, char *text, struct argp_state *state) {
  request *r = state->input;
  r->paced |= key == STEPS || key == WARMUP || key == PASS || key == EARLY || key == DELAY;
  switch (key) {
  case ARGP_KEY_INIT:
    state->child_inputs[0] = &r->scenario;
    break;
  case ARGP_KEY_END:
    check_options(r, state);
    break;
  case STEPS:
    r->steps = muon_cli_integer(state, "--steps", text, 1, 10000000);
    break;
  case WARMUP:
    r->warmup = muon_cli_integer(state, "--warmup", text, 0, 10000000);
    break;
  case PASS:
    r->pass_seconds = 1e-3 * muon_cli_real(state, "--pass-ms", text, 0, 3.6e6);
    break;
  case WRITE_PROFILE:
    r->profile_output = text;
    break;
  case LARGEST_SIDE:
    r->largest_side = muon_cli_integer(state, "--largest-side", text, muon_profile_side(0),
                                       muon_profile_side(MUON_PROFILE_SIDES - 1));
    break;
  case GPU:
    r->gpu = muon_cli_integer(state, "--gpu", text, 0, 1023);
    break;
  case TIMEOUT:
    r->world.timeout_ms = (int64_t)(1e3 * muon_cli_real(state, "--timeout", text, 1e-3, 1e9));
    break;
  default:
    return parse_config(key, text, state, &r->scenario.config);
  }
  return 0;
}

/* Ordinals count the GPUs that the launcher left visible, which under Slurm may be one per task. */
static muon_status choose_gpu(request *r, const muon_bench *bench) {
  int32_t *gpu = &r->scenario.config.resources.gpu;
  *gpu = (int32_t)muon_max(r->gpu, 0);
  if (r->gpu >= 0 || r->scenario.config.device != MUON_DEVICE_CUDA) return MUON_OK;
  const muon_cuda_module *cuda;
  int32_t count;
  MUON_TRY(muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda));
  MUON_TRY(cuda->count(&count));
  *gpu = bench->info.local_rank % count;
  return MUON_OK;
}

static muon_status open_bench(request *r, muon_bench *bench) {
  MUON_TRY(muon_world_create(&r->world, &bench->world));
  bench->info = muon_world_describe(bench->world);
  MUON_TRY(choose_gpu(r, bench));
  const muon_resources resources = {.threads = 1, .gpu = r->scenario.config.resources.gpu};
  MUON_TRY(muon_device_open(r->scenario.config.device, &resources, &bench->device));
  MUON_TRY(bench->device->table->use_stream(bench->device, NULL));
  return bench->device->table->event_create(bench->device, &bench->event);
}

/* getrusage() would count the peak of the process that started this one. */
static int64_t peak_resident_bytes(void) {
  FILE *status = fopen("/proc/self/status", "re");
  if (!status) return 0;
  int64_t kibibytes = 0;
  for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %ld", &kibibytes);
  fclose(status);
  return 1024 * kibibytes;
}

static muon_status find_methods(const muon_scenario *s, muon_measurement *m) {
  for (const muon_weight *w = s->model.weights; w < s->model.weights + s->model.weight_count; w++) {
    for (int32_t block = 0; block < muon_max(w->split.blocks, 1); block++) {
      muon_block_info info;
      muon_recipe recipe;
      MUON_TRY(muon_block_describe(m->workload->optimizer, w->name, block, &info));
      muon_method_options chosen = s->common.method;
      chosen.method = info.method;
      MUON_TRY(muon_recipe_resolve(&chosen, s->config.device, info.rows, info.cols, &recipe));
      m->methods |= 1U << info.method;
      m->half_flops += (double)info.matrices * muon_recipe_flops(&recipe).half;
    }
  }
  return MUON_OK;
}

static muon_status measure(const request *r, const muon_bench *bench, muon_workload *workload,
                           muon_measurement *m) {
  MUON_NEW(m->before, bench->info.trainers + bench->info.services);
  MUON_NEW(m->after, bench->info.trainers + bench->info.services);
  MUON_NEW(m->memory, bench->info.trainers);
  const int64_t resident_before = peak_resident_bytes();
  MUON_TRY(muon_workload_create(bench, &r->scenario, workload));
  MUON_TRY(find_methods(&r->scenario, m));
  double ignored;
  for (int64_t step = 0; step < r->warmup; step++)
    MUON_TRY(muon_workload_step(workload, r->pass_seconds, &ignored));
  MUON_TRY(muon_stats_gather(workload->optimizer, m->before));
  const double start = muon_seconds();
  MUON_TRY(muon_workload_time(workload, r->steps, r->pass_seconds, &m->timing));
  m->period_seconds = (muon_seconds() - start) / (double)r->steps;
  MUON_TRY(muon_stats_gather(workload->optimizer, m->after));
  const muon_trainer_memory own = {peak_resident_bytes() - resident_before,
                                   workload->momentum_bytes};
  return muon_world_allgather(bench->world, &own, sizeof own, m->memory);
}

/* Trainers may have different options. If one has a cap, all leave the momentum to the owners. */
static muon_status agree_on_momentum(muon_scenario *s, const muon_bench *bench) {
  const bool own = muon_scenario_momentum_held(s, bench->info.services);
  bool *held;
  MUON_NEW(held, bench->info.trainers);
  const muon_status status = muon_world_allgather(bench->world, &own, sizeof own, held);
  if (s->momentum_on == MUON_KEPT_AUTO && memchr(held, false, (size_t)bench->info.trainers))
    s->momentum_on = MUON_KEPT_BY_OWNERS;
  free(held);
  return status;
}

static muon_status time_scenario(request *r, const muon_bench *bench) {
  muon_scenario *s = &r->scenario;
  MUON_REQUIRE(bench->info.services > 0 || !(s->config.early || s->config.mixed),
               "--early and --mixed need service ranks; add ': -n 1 muonshard serve' to mpirun");
  if (!s->path && s->shapes.size == 0)
    MUON_TRY(muon_bytes_append(&s->shapes, DEFAULT_SHAPE, strlen(DEFAULT_SHAPE)));
  s->laid_out = true;
  MUON_TRY(muon_scenario_load(s, bench->info.trainers));
  MUON_TRY(agree_on_momentum(s, bench));
  muon_workload workload = {0};
  muon_measurement m = {.workload = &workload, .steps = r->steps, .pass_seconds = r->pass_seconds};
  muon_status status = measure(r, bench, &workload, &m);
  if (status == MUON_OK && bench->info.rank == 0) {
    if (s->json) {
      status = muon_cli_print_json(muon_measurement_json(&m));
    } else {
      muon_measurement_print(&m);
    }
  }
  free(m.before);
  free(m.after);
  free(m.memory);
  return status == MUON_OK ? muon_workload_destroy(&workload) : status;
}

static muon_status run(request *r) {
  muon_bench bench = {0};
  MUON_TRY(open_bench(r, &bench));
  MUON_TRY(r->profile_output
               ? muon_bench_write_profile(&bench, &r->scenario, r->largest_side, r->profile_output)
               : time_scenario(r, &bench));
  bench.device->table->event_destroy(bench.device, bench.event);
  bench.device->table->close(bench.device);
  muon_scenario_destroy(&r->scenario);
  return muon_world_destroy(bench.world);
}

int muon_cli_bench(int argc, char **argv) {
  const struct argp_child children[] = {{.argp = &muon_cli_scenario, .group = 2}, {0}};
  const struct argp parser = {
      .options = options,
      .parser = parse,
      .args_doc = "[CONFIG]",
      .doc =
          "Times real steps on made-up gradients.\vCONFIG is a Hugging Face config.json or a list "
          "of shapes. With no model it times " DEFAULT_SHAPE "Every rank of the job is a trainer:\n"
          "  mpirun -n 4 muonshard bench config.json --layers 2 --ep 4\n"
          "  mpirun -n 2 muonshard bench --pass-ms 500 --delay : -n 2 muonshard serve",
      .children = children};
  request r = {.steps = 10, .warmup = 2, .gpu = -1};
  argp_parse(&parser, argc, argv, 0, NULL, &r);
  const int status = muon_cli_finish(run(&r));
  /* Exit handlers of MPI or CUDA could wait for ranks that are gone. */
  if (status != EXIT_SUCCESS) _Exit(status);
  return status;
}
