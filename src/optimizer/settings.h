/* What all ranks share of a muon_config. */
#ifndef MUON_SETTINGS_H
#define MUON_SETTINGS_H

#include "plan/profile.h"
#include "step/timeline.h"

/* Plain data, which the trainers send to the service ranks. */
typedef struct muon_settings {
  muon_device_kind device; /* the trainers' */
  muon_transport transport;
  muon_policy policy;
  bool share_gpus;
  bool bf16_wire;
  bool mixed;
  bool early;
  bool delay;
  bool has_profile;
  bool same_pieces; /* in muon_optimizer_replan() */
  int64_t workspace_bytes;
  double max_grad_norm;
  uint64_t seed;
  double look_ahead;
  int64_t delay_after;
  muon_profile profile;
  char trace_prefix[MUON_PATH_BYTES];
} muon_settings;

/* Checks the config, reads its profile, and appends the settings to `payload`. */
muon_status muon_settings_offer(const muon_config *config, bool same_pieces, muon_bytes *payload);
/* Refuses settings that differ. */
muon_status muon_settings_fold(muon_bytes *total, const muon_bytes *part);

#endif
