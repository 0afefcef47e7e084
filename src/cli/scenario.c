/* The options that `plan` and `bench` share, and the lines that both reports open with. */
#include "cli/scenario.h"

#include "plan/balance.h"

#include <stdlib.h>
#include <string.h>

enum {
  SHAPE = 0x200,
  LAYERS,
  METHOD,
  NS_STEPS,
  TOLERANCE,
  FLOOR,
  DTYPE,
  POLICY,
  PROFILE,
  JSON,
  /* From here on, an option implies a layout. */
  EP,
  PP,
  FSDP,
  GRADIENTS,
  MOMENTUM_ON,
  BF16_WIRE,
  MIXED
};

static const struct argp_option options[] = {
    {NULL, 0, NULL, 0, "Model:", 1},
    {"shape", SHAPE, "[COUNTx]ROWSxCOLS", 0, "Matrices to use in place of a file; may be repeated",
     0},
    {"layers", LAYERS, "N", 0, "Layers to use in place of the config's; copies of a list", 0},
    {"dtype", DTYPE, "TYPE", 0, "Of weights and gradients: fp32 (default), bf16 or fp16", 0},
    {NULL, 0, NULL, 0, "Layout:", 2},
    {"ep", EP, "N", 0, "Expert-parallel degree", 0},
    {"pp", PP, "N", 0, "Pipeline stages", 0},
    {"fsdp", FSDP, "N", 0,
     "FSDP degree (default: a whole stage); the rest are replicas, so 1 is DDP", 0},
    {"gradients", GRADIENTS, "KIND", 0, "Of replicas: reduced (default) or partial", 0},
    {"momentum-on", MOMENTUM_ON, "RANKS", 0,
     "holders, owners, or auto (default): holders unless there are service ranks, partial "
     "gradients or a state cap",
     0},
    {"bf16-wire", BF16_WIRE, NULL, 0, "Gather 16 bits of each fp32 element", 0},
    {"mixed", MIXED, NULL, 0, "Beside service ranks, whole matrices stay on their trainers", 0},
    {NULL, 0, NULL, 0, "Optimizer:", 3},
    {"method", METHOD, "NAME", 0,
     "auto (default), gram_ns, gram_rational, streaming_power or newton_schulz", 0},
    {"ns-steps", NS_STEPS, "N", 0, "Newton-Schulz steps", 0},
    {"tolerance", TOLERANCE, "X", 0, "gram_rational's largest distance of a singular value from 1",
     0},
    {"floor", FLOOR, "X", 0,
     "The least singular value that --tolerance covers, as a share of the norm", 0},
    {"policy", POLICY, "NAME", 0, "balanced (default), m2n, round_robin or equal_counts", 0},
    {"profile", PROFILE, "FILE", 0, "Costs that 'bench --write-profile' measured", 0},
    {"json", JSON, NULL, 0, "Print JSON", -1},
    {0},
};

static const char *dtype_name(int32_t index) {
  static const char *const names[] = {"fp32", "bf16", "fp16", NULL};
  return names[index];
}

static const char *gradients_name(int32_t index) {
  static const char *const names[] = {"reduced", "partial", NULL};
  return names[index];
}

static const char *momentum_on_name(int32_t index) {
  static const char *const names[] = {"auto", "holders", "owners", NULL};
  return names[index];
}

static const char *method_name(int32_t index) { return muon_method_name(index); }
static const char *policy_name(int32_t index) { return muon_policy_name(index); }

static void add_shape(struct argp_state *state, muon_bytes *shapes, const char *text) {
  if (muon_bytes_append(shapes, text, (int64_t)strlen(text)) != MUON_OK ||
      muon_bytes_append(shapes, "\n", 1) != MUON_OK)
    argp_failure(state, EXIT_FAILURE, 0, "%s", muon_last_error());
}

static error_t parse(int key, char *text, struct argp_state *state) {
  muon_scenario *s = state->input;
  s->laid_out |= key >= EP && key <= MIXED;
  switch (key) {
  case ARGP_KEY_INIT:
    s->config = (muon_config)MUON_CONFIG_INIT;
    state->child_inputs[0] = &s->config.resources;
    break;
  case ARGP_KEY_ARG:
    if (s->path) argp_error(state, "'%s' is a second model; give one", text);
    s->path = text;
    break;
  case ARGP_KEY_END:
    if (s->path && s->shapes.size > 0) argp_error(state, "give a file or --shape, not both");
    break;
  case SHAPE:
    add_shape(state, &s->shapes, text);
    break;
  case LAYERS:
    s->layers = muon_cli_integer(state, "--layers", text, 1, MUON_MAX_LAYERS);
    break;
  case DTYPE:
    s->common.weight_type = muon_cli_choice(state, "--dtype", text, dtype_name);
    s->common.gradient_type = s->common.weight_type;
    break;
  case EP:
    s->mesh.ep = muon_cli_integer(state, "--ep", text, 1, MUON_MAX_RANKS);
    break;
  case PP:
    s->mesh.pp = muon_cli_integer(state, "--pp", text, 1, MUON_MAX_RANKS);
    break;
  case FSDP:
    s->mesh.fsdp = muon_cli_integer(state, "--fsdp", text, 1, MUON_MAX_RANKS);
    break;
  case GRADIENTS:
    s->common.partial = muon_cli_choice(state, "--gradients", text, gradients_name);
    break;
  case MOMENTUM_ON:
    s->momentum_on = muon_cli_choice(state, "--momentum-on", text, momentum_on_name);
    break;
  case BF16_WIRE:
    s->config.bf16_wire = true;
    break;
  case MIXED:
    s->config.mixed = true;
    break;
  case METHOD:
    s->common.method.method = muon_cli_choice(state, "--method", text, method_name);
    break;
  case NS_STEPS:
    s->common.method.steps =
        (int32_t)muon_cli_integer(state, "--ns-steps", text, 1, MUON_MAX_STEPS);
    break;
  case TOLERANCE:
    s->common.method.tolerance = (float)muon_cli_real(state, "--tolerance", text, 0, 1);
    break;
  case FLOOR:
    s->common.method.floor = muon_cli_real(state, "--floor", text, 0, 1);
    break;
  case POLICY:
    s->config.policy = muon_cli_choice(state, "--policy", text, policy_name);
    break;
  case PROFILE:
    s->config.profile_path = text;
    break;
  case JSON:
    s->json = true;
    break;
  default:
    return ARGP_ERR_UNKNOWN;
  }
  return 0;
}

static const struct argp_child children[] = {
    {.argp = &muon_cli_resources, .header = "Each rank:", .group = 4}, {0}};

const struct argp muon_cli_scenario = {.options = options, .parser = parse, .children = children};

muon_status muon_scenario_load(muon_scenario *s, int64_t ranks) {
  if (s->path) {
    MUON_TRY(muon_model_read(s->path, s->layers, &s->model));
  } else {
    MUON_REQUIRE(s->shapes.size > 0, "give a config.json, a list of shapes, or --shape");
    const muon_status status =
        muon_model_parse(s->shapes.data, s->shapes.size, s->layers, &s->model);
    MUON_CHECK(status == MUON_OK, status, "--shape: %s", muon_last_error());
  }
  s->mesh.ranks = ranks;
  MUON_TRY(muon_mesh_complete(&s->mesh, &s->model));
  const bool averaged = s->common.partial && s->mesh.pp * s->mesh.fsdp < ranks;
  MUON_REQUIRE(
      s->momentum_on != MUON_KEPT_BY_HOLDERS || !averaged,
      "replicas with partial gradients cannot hold the momentum; give --momentum-on owners");
  return MUON_OK;
}

bool muon_scenario_momentum_held(const muon_scenario *s, int64_t services) {
  if (s->momentum_on != MUON_KEPT_AUTO) return s->momentum_on == MUON_KEPT_BY_HOLDERS;
  return services == 0 && !s->common.partial && s->config.resources.state_cap_bytes == 0;
}

static const char *momentum_keepers(const muon_scenario *s, int64_t services) {
  return momentum_on_name(muon_scenario_momentum_held(s, services) ? MUON_KEPT_BY_HOLDERS
                                                                   : MUON_KEPT_BY_OWNERS);
}

void muon_scenario_destroy(muon_scenario *scenario) {
  muon_model_destroy(&scenario->model);
  free(scenario->shapes.data);
}

json_t *muon_scenario_json(const muon_scenario *s, int64_t services) {
  json_t *layout = json_null();
  if (s->laid_out) {
    layout = json_pack("{s:I, s:I, s:I, s:s, s:b, s:b, s:s}", "pp", (json_int_t)s->mesh.pp, "ep",
                       (json_int_t)s->mesh.ep, "fsdp", (json_int_t)s->mesh.fsdp, "gradients",
                       gradients_name(s->common.partial), "bf16_wire", s->config.bf16_wire, "mixed",
                       s->config.mixed, "momentum_on", momentum_keepers(s, services));
  }
  return json_pack("{s:s, s:s, s:i, s:I, s:I, s:s, s:I, s:o, s:s}", "version", muon_version(),
                   "family", s->model.family, "layers", s->model.layers, "matrices",
                   (json_int_t)s->model.matrices, "elements", (json_int_t)s->model.elements,
                   "dtype", dtype_name(s->common.weight_type), "trainers",
                   (json_int_t)s->mesh.ranks, "layout", layout, "policy",
                   muon_policy_name(s->config.policy));
}

void muon_scenario_print_model(const muon_scenario *s) {
  printf("Model     %s: %d layers, %ld matrices, %.4g elements in %s\n", s->model.family,
         s->model.layers, s->model.matrices, (double)s->model.elements,
         dtype_name(s->common.weight_type));
}

void muon_scenario_print_layout(const muon_scenario *s, int64_t services) {
  const muon_mesh *mesh = &s->mesh;
  printf("Layout    %ld trainers: pipeline %ld x replicas %ld x FSDP %ld, expert degree %ld; %s "
         "gradients%s",
         mesh->ranks, mesh->pp, mesh->ranks / mesh->pp / mesh->fsdp, mesh->fsdp, mesh->ep,
         gradients_name(s->common.partial), s->config.bf16_wire ? " on a bf16 wire" : "");
  if (services > 0) printf("; %ld service ranks%s", services, s->config.mixed ? ", mixed" : "");
  printf("\nMomentum  on the %s\n", momentum_keepers(s, services));
}

muon_method_list muon_scenario_methods(uint32_t used) {
  muon_method_list list = {""};
  for (muon_method method = 0; muon_method_name(method); method++) {
    const size_t length = strlen(list.text);
    if (used >> method & 1)
      snprintf(list.text + length, sizeof list.text - length, "%s%s", length ? "+" : "",
               muon_method_name(method));
  }
  return list;
}
