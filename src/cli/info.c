/* `muonshard info`: all that a bug report needs to say about the build and the machine. */
#include "cli/cli.h"
#include "device/startup.h"
#include "method/method.h"
#include "transport/transport.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <gnu/libc-version.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <xxhash.h>

#define VERSIONS_BYTES 512

static json_t *unavailable(void) { return json_pack("{s:s?}", "unavailable", muon_last_error()); }

static json_t *describe_device(muon_device_kind kind, int32_t gpu) {
  muon_device *device = NULL;
  muon_recipe expert;
  if (muon_recipe_resolve(&(muon_method_options){0}, kind, 768, 2048, &expert) != MUON_OK ||
      muon_device_open(kind, &(muon_resources){.gpu = gpu}, &device) != MUON_OK)
    return unavailable();
  json_t *report = json_pack("{s:s, s:s}", "name", device->name, "auto_for_768x2048",
                             muon_method_name(expert.method));
  if (kind == MUON_DEVICE_CPU)
    json_object_set_new(report, "threads", json_integer(device->threads));
  if (kind == MUON_DEVICE_CUDA) {
    char outcome[MUON_ERROR_BYTES];
    muon_startup_describe(gpu, outcome, sizeof outcome);
    json_object_set_new(report, "startup_test", json_string(outcome));
  }
  device->table->close(device);
  return report;
}

static json_t *describe_cuda(void) {
  const muon_cuda_module *cuda;
  if (muon_module_open("cuda", MUON_ERROR_DEVICE, (const void **)&cuda) != MUON_OK)
    return unavailable();
  int32_t count = 0;
  json_t *report = cuda->count(&count) == MUON_OK ? json_object() : unavailable();
  char text[VERSIONS_BYTES];
  cuda->versions(text, sizeof text);
  json_object_set_new(report, "versions", json_string(text));
  for (int32_t gpu = 0; gpu < count; gpu++) {
    snprintf(text, sizeof text, "gpu%d", gpu);
    json_object_set_new(report, text, describe_device(MUON_DEVICE_CUDA, gpu));
  }
  return report;
}

static json_t *describe_mpi(void) {
  const muon_mpi_module *mpi;
  if (muon_module_open("mpi", MUON_ERROR_TRANSPORT, (const void **)&mpi) != MUON_OK)
    return unavailable();
  char text[VERSIONS_BYTES];
  mpi->version(text, sizeof text);
  return json_pack("{s:s}", "version", text);
}

static json_t *describe_nccl(void) {
  const muon_nccl_module *nccl;
  muon_nccl_library library;
  if (muon_module_open("nccl", MUON_ERROR_TRANSPORT, (const void **)&nccl) != MUON_OK ||
      nccl->load(NULL, &library) != MUON_OK)
    return unavailable();
  const int32_t code = library.version;
  return json_pack("{s:o, s:s}", "version",
                   json_sprintf("%d.%d.%d", code / 10000, code / 100 % 100, code % 100), "path",
                   library.path);
}

/* The resolved file's name tells its version, and which BLAS the system's alternatives chose. */
static int list_library(struct dl_phdr_info *library, size_t size, void *list) {
  (void)size;
  char path[PATH_MAX];
  if (realpath(library->dlpi_name, path)) json_array_append_new(list, json_string(path));
  return 0;
}

static json_t *describe_build(void) {
  const dnnl_version_t *dnnl = dnnl_version();
  const unsigned hash = XXH_versionNumber();
  return json_pack("{s:s, s:s, s:o, s:s, s:o}", "source", MUON_SOURCE, "compiler", MUON_COMPILER,
                   "onednn",
                   json_sprintf("%d.%d.%d, using %s", dnnl->major, dnnl->minor, dnnl->patch,
                                dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa())),
                   "jansson", jansson_version_str(), "xxhash",
                   json_sprintf("%u.%u.%u", hash / 10000, hash / 100 % 100, hash % 100));
}

static json_t *describe_system(void) {
  struct utsname names = {0};
  uname(&names);
  return json_sprintf("%s %s, %s, glibc %s", names.sysname, names.release, names.machine,
                      gnu_get_libc_version());
}

/* Only settings that steer us or our libraries, since people post this report. */
static json_t *describe_environment(void) {
  static const char *const starts[] = {
      "MUONSHARD_",           "OMP_",         "ONEDNN_",       "DNNL_",       "NCCL_",
      "OMPI_MCA_pml",         "OMPI_MCA_btl", "PMIX_MCA_pmdl", "LD_PRELOAD=", "LD_LIBRARY_PATH=",
      "CUDA_VISIBLE_DEVICES="};
  json_t *settings = json_array();
  for (char **setting = environ; *setting; setting++)
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
      if (strncmp(*setting, starts[i], strlen(starts[i])) == 0)
        json_array_append_new(settings, json_string(*setting));
  return settings;
}

static json_t *describe(void) {
  json_t *report = json_pack("{s:s}", "version", muon_version()), *libraries = json_array();
  json_object_set_new(report, "build", describe_build());
  json_object_set_new(report, "system", describe_system());
  json_object_set_new(report, "environment", describe_environment());
  json_object_set_new(report, "cpu", describe_device(MUON_DEVICE_CPU, 0));
  json_object_set_new(report, "cuda", describe_cuda());
  json_object_set_new(report, "mpi", describe_mpi());
  json_object_set_new(report, "nccl", describe_nccl());
  dl_iterate_phdr(list_library, libraries);
  json_object_set_new(report, "libraries", libraries);
  return report;
}

static void print_members(json_t *object, int indent) {
  const char *key;
  json_t *value;
  json_object_foreach(object, key, value) {
    printf("%*s%s:", indent, "", key);
    if (json_is_string(value)) printf(" %s", json_string_value(value));
    if (json_is_integer(value)) printf(" %lld", json_integer_value(value));
    putchar('\n');
    for (size_t i = 0; i < json_array_size(value); i++)
      printf("%*s%s\n", indent + 2, "", json_string_value(json_array_get(value, i)));
    if (json_is_object(value)) print_members(value, indent + 2);
  }
}

enum { JSON = 0x200 };

static error_t parse(int key, char *text, struct argp_state *state) {
  (void)text;
  if (key != JSON) return ARGP_ERR_UNKNOWN;
  *(bool *)state->input = true;
  return 0;
}

int muon_cli_info(int argc, char **argv) {
  const struct argp_option options[] = {{"json", JSON, NULL, 0, "Print JSON", 0}, {0}};
  const struct argp parser = {
      .options = options,
      .parser = parse,
      .doc = "Shows the build, the system, devices, transports, and the libraries that they really "
             "load. Put its output in a bug report."};
  bool json = false;
  argp_parse(&parser, argc, argv, 0, NULL, &json);
  json_t *report = describe();
  if (json) return muon_cli_finish(muon_cli_print_json(report));
  print_members(report, 0);
  json_decref(report);
  return muon_cli_finish(MUON_OK);
}
