/* See settings.h. */
#include "optimizer/settings.h"

#include "format/profile_file.h"

#include <stdlib.h>
#include <string.h>

static muon_status check_config(const muon_config *config) {
  MUON_REQUIRE((unsigned)config->device <= MUON_DEVICE_CHECKING, "device is %d", config->device);
  MUON_REQUIRE((unsigned)config->transport <= MUON_TRANSPORT_STAGED, "transport is %d",
               config->transport);
  MUON_REQUIRE((unsigned)config->policy <= MUON_POLICY_EQUAL_COUNTS, "policy is %d",
               config->policy);
  MUON_REQUIRE(config->workspace_bytes >= 0, "workspace_bytes is %ld; it must not be negative",
               config->workspace_bytes);
  MUON_REQUIRE(config->max_grad_norm >= 0, "max_grad_norm is %g; it must not be negative",
               config->max_grad_norm);
  MUON_REQUIRE(config->look_ahead >= 0 && config->look_ahead <= 4,
               "look_ahead is %g; it must be in [0, 4]", config->look_ahead);
  MUON_REQUIRE(config->delay_after >= 0, "delay_after is %ld; it must not be negative",
               config->delay_after);
  return MUON_OK;
}

muon_status muon_settings_offer(const muon_config *config, bool same_pieces, muon_bytes *payload) {
  MUON_TRY(check_config(config));
  const char *trace = config->trace_prefix ? config->trace_prefix : getenv("MUONSHARD_TRACE");
  MUON_REQUIRE(!trace || strlen(trace) < MUON_PATH_BYTES,
               "the trace prefix is longer than %d bytes", MUON_PATH_BYTES - 1);
  muon_settings settings = {.device = config->device,
                            .transport = config->transport,
                            .policy = config->policy,
                            .share_gpus = config->share_gpus,
                            .bf16_wire = config->bf16_wire,
                            .mixed = config->mixed,
                            .early = config->early,
                            .delay = config->delay,
                            .has_profile = config->profile_path != NULL,
                            .same_pieces = same_pieces,
                            .workspace_bytes = config->workspace_bytes,
                            .max_grad_norm = config->max_grad_norm,
                            .seed = config->seed,
                            .look_ahead = config->delay ? config->look_ahead : 0,
                            .delay_after = config->delay ? config->delay_after : 0};
  if (trace) memcpy(settings.trace_prefix, trace, strlen(trace));
  if (config->profile_path) MUON_TRY(muon_profile_read(config->profile_path, &settings.profile));
  return muon_bytes_append(payload, &settings, sizeof settings);
}

#define FIELD(name)                                                                                \
  { #name, offsetof(muon_settings, name), sizeof((muon_settings){0}.name) }

muon_status muon_settings_fold(muon_bytes *total, const muon_bytes *part) {
  static const struct {
    const char *name;
    size_t offset;
    size_t size;
  } fields[] = {FIELD(device),      FIELD(transport),       FIELD(policy),        FIELD(share_gpus),
                FIELD(bf16_wire),   FIELD(mixed),           FIELD(early),         FIELD(delay),
                FIELD(profile),     FIELD(workspace_bytes), FIELD(max_grad_norm), FIELD(seed),
                FIELD(same_pieces), FIELD(look_ahead),      FIELD(delay_after)};
  for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
    const size_t offset = fields[i].offset;
    MUON_CHECK(memcmp(total->data + offset, part->data + offset, fields[i].size) == 0,
               MUON_ERROR_MISMATCH, "trainers differ in the setting '%s'", fields[i].name);
  }
  return MUON_OK;
}
