/* Runs suites of tests on every trainer, under mpirun or on threads. */
#include "ranks/rig.h"
#include "ranks/threads.h"

#include <argp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct options {
  muon_config config;
  int32_t services;
  bool cpu_service;
  int32_t threads;
  int32_t trials;
  char **suites;
} options;

static const test *find_suite(const char *name) {
  static const struct {
    const char *name;
    const test *tests;
  } suites[] = {{"cases", case_tests},     {"errors", error_tests},      {"holders", holder_tests},
                {"options", option_tests}, {"property", property_tests}, {"replan", replan_tests},
                {"rules", rule_tests},     {"large", large_tests},       {"qk-clip", qk_clip_tests},
                {"waves", wave_tests}};
  for (size_t i = 0; i < sizeof suites / sizeof *suites; i++) {
    if (strcmp(name, suites[i].name) == 0) return suites[i].tests;
  }
  rig_fail(__FILE__, __LINE__, "there is no suite '%s'", name);
}

static int32_t choose_gpu(const options *o, const muon_world_info *info) {
  if (o->config.device != MUON_DEVICE_CUDA) return 0;
  const muon_cuda_module *cuda = NULL;
  int32_t count = 1;
  OK(muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda));
  OK(cuda->count(&count));
  return info->local_rank % count;
}

static void train(muon_world *world, const options *o) {
  const muon_world_info info = muon_world_describe(world);
  test_rig r = {world, info.rank, info.trainers, info.services, o->config, NULL, o->trials};
  r.cpu_service = o->cpu_service;
  r.config.resources.gpu = choose_gpu(o, &info);
  muon_device *device = NULL;
  OK(muon_device_open(r.config.device, &r.config.resources, &device));
  OK(device->table->use_stream(device, NULL));
  r.device = device;
  for (char **suite = o->suites; *suite; suite++) {
    for (const test *t = find_suite(*suite); t->name; t++) {
      const bool runs = r.trainers >= t->least_trainers;
      snprintf(rig_context, sizeof rig_context, "%s, rank %d", t->name, r.rank);
      if (runs) t->run(&r);
      if (r.rank == 0) printf("%s %s\n", runs ? "ok" : "skipped, needs more trainers:", t->name);
    }
  }
  device->table->close(device);
}

static void run_rank(const muon_link *link, void *context) {
  const options *o = context;
  const char *rank = getenv("PMIX_RANK");
  /* Under mpirun the service ranks come first, which the world has to renumber. */
  const muon_world_options world_options = {.service =
                                                link ? link->rank >= link->size - o->services
                                                     : rank && strtol(rank, NULL, 10) < o->services,
                                            .timeout_ms = 120000};
  muon_world *world = NULL;
  OK(link ? muon_world_create_linked(link, &world_options, &world)
          : muon_world_create(&world_options, &world));
  if (world_options.service) {
    OK(muon_serve(world, NULL, o->cpu_service));
  } else {
    train(world, o);
  }
  OK(muon_world_destroy(world));
}

static error_t parse(int key, char *value, struct argp_state *state) {
  options *o = state->input;
  const int32_t number = value ? (int32_t)strtol(value, NULL, 10) : 0;
  if (key == 'd' && value) {
    o->config.device = strcmp(value, "cuda") == 0 ? MUON_DEVICE_CUDA : MUON_DEVICE_CHECKING;
    if (strcmp(value, "cpu") == 0) o->config.device = MUON_DEVICE_CPU;
  } else if (key == 't' && value) {
    o->config.transport =
        strcmp(value, "staged") == 0 ? MUON_TRANSPORT_STAGED : MUON_TRANSPORT_AUTO;
  } else if (key == 'g') {
    o->config.share_gpus = true;
  } else if (key == 'c') {
    o->cpu_service = true;
  } else if (key == 's') {
    o->services = number;
  } else if (key == 'n') {
    o->threads = number;
  } else if (key == 'r') {
    o->trials = number;
  } else {
    return ARGP_ERR_UNKNOWN;
  }
  return 0;
}

int main(int argc, char **argv) {
  static const struct argp_option flags[] = {
      {"device", 'd', "KIND", 0, "cpu, checking or cuda", 0},
      {"transport", 't', "KIND", 0, "auto or staged", 0},
      {"share-gpus", 'g', NULL, 0, "allow several ranks on one GPU", 0},
      {"services", 's', "N", 0, "N of the ranks serve", 0},
      {"cpu-service", 'c', NULL, 0, "they compute on the CPU, whatever the device", 0},
      {"threads", 'n', "N", 0, "run N ranks as threads instead of under mpirun", 0},
      {"trials", 'r', "N", 0, "of the seeded search", 0},
      {0}};
  const struct argp argp = {.options = flags, .parser = parse, .args_doc = "SUITE..."};
  options o = {.config.size = sizeof(muon_config), .trials = 40};
  int first_suite = 0;
  argp_parse(&argp, argc, argv, 0, &first_suite, &o);
  EXPECT(first_suite < argc, "name a suite: cases, errors, holders, options, property, replan, "
                             "rules, qk-clip, waves or large");
  o.suites = argv + first_suite;
  if (o.threads > 0 && o.config.transport == MUON_TRANSPORT_STAGED) {
    threads_run_tagged(o.threads, run_rank, &o);
  } else if (o.threads > 0) {
    threads_run(o.threads, run_rank, &o);
  } else {
    run_rank(NULL, &o);
  }
  return 0;
}
