/* What optimizers and orthogonalizers both make of a caller's muon_config. */
#ifndef MUON_CONFIG_H
#define MUON_CONFIG_H

#include "base/base.h"

/* Copies a caller's config, which may be NULL or that of an earlier version. */
static inline muon_status muon_config_read(const muon_config *given, muon_config *config) {
  *config = (muon_config)MUON_CONFIG_INIT;
  if (!given) return MUON_OK;
  const size_t first_size = offsetof(muon_config, trace_prefix) + sizeof(char *);
  MUON_REQUIRE(given->size >= first_size && given->size <= sizeof *config,
               "the config's size is %zu, not %zu; start from MUON_CONFIG_INIT", given->size,
               sizeof *config);
  muon_struct_read(config, sizeof *config, given, given->size);
  return MUON_OK;
}

#endif
