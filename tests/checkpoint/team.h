/* A world whose ranks are threads, so that one test can run many jobs of any size. */
#ifndef TEAM_H
#define TEAM_H

#include "base/base.h"

enum { MAX_TEAM = 6 };

typedef struct {
  int32_t trainers;
  int32_t services;
  muon_status (*train)(muon_world *world, void *context);
  void *context;
  void (*prepare)(int32_t rank); /* optional; the first thing that each thread does */
  /* Optional; sees each message as it arrives, and may change it. */
  void (*tamper)(int32_t from, int32_t to, void *data, int64_t bytes);

  bool broke; /* a rank ended while another waited for it, or could not leave in order */
  muon_status status[MAX_TEAM];
  char error[MAX_TEAM][MUON_ERROR_BYTES];
} team;

/* Runs the job to its end, and returns the first rank's status that is an error, with its message
 * as the latest error. A rank that has ended fails those that wait for it, as a launcher would. */
muon_status team_run(team *job);

#endif
