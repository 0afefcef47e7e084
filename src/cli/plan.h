/* What `muonshard plan` works out, for its two kinds of report. */
#ifndef MUON_CLI_PLAN_H
#define MUON_CLI_PLAN_H

#include "cli/scenario.h"
#include "plan/balance.h"

#define MUON_POLICIES 4

/* One plan. Times and state are those of the worst rank; bytes are summed over all. */
typedef struct muon_summary {
  double imbalance;
  double seconds;
  double trainer_seconds;
  double work_seconds;
  double wire_seconds;
  int64_t state_bytes;
  int64_t trainer_state_bytes;
  int64_t sent_bytes[MUON_REACHES];
  bool within_caps;
} muon_summary;

typedef enum muon_mode { MUON_EMBEDDED, MUON_SERVICE, MUON_MIXED, MUON_MODES } muon_mode;

/* The times of a forward and backward pass at which a job takes fewer rank-seconds per step with
 * service ranks than without. It is empty unless `longest` is the greater. */
typedef struct muon_window {
  double shortest;
  double longest;
} muon_window;

typedef struct muon_prospect {
  bool feasible; /* under the caps */
  muon_summary summary;
  muon_window prompt;
  muon_window delayed;
} muon_prospect;

typedef struct muon_forecast {
  const muon_scenario *scenario;
  const char *hardware;
  int64_t ranks_per_node;
  int64_t services;
  uint32_t methods;
  muon_share *shares; /* of the chosen policy */
  muon_summary policies[MUON_POLICIES];
  int64_t weighed_services;        /* `services`, or a guess at a number if there are none */
  muon_prospect modes[MUON_MODES]; /* only with a layout */
} muon_forecast;

void muon_forecast_print(const muon_forecast *forecast, bool each_rank);
json_t *muon_forecast_json(const muon_forecast *forecast);

#endif
