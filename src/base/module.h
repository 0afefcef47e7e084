/* CUDA, NCCL and MPI live in modules beside the library, so that one build runs on a host that
 * lacks any of them. Module NAME is lib/muonshard/NAME.so; a wheel has those of CUDA and NCCL once
 * for each major version of CUDA, as in lib/muonshard/cuda13/NAME.so. A module exports one table,
 * `muon_module_NAME`, whose first member is MUON_MODULE_HEADER. */
#ifndef MUON_MODULE_H
#define MUON_MODULE_H

#include "base/base.h"

typedef struct muon_module {
  const char *version;
  char *(**error_buffer)(void);
} muon_module;

#define MUON_MODULE_HEADER                                                                         \
  { MUON_VERSION, &muon_error_buffer }

/* Opens a module for the life of the process. Returns `failure` if it or its libraries are missing,
 * with a message that says why, and how to get them. */
muon_status muon_module_open(const char *name, muon_status failure, const void **table);

#endif
