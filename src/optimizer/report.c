/* The public calls that report on an optimizer's share of the work, and on its steps. */
#include "optimizer/optimizer.h"

#include <string.h>

muon_stats muon_stats_get(const muon_optimizer *optimizer) {
  if (!optimizer) return (muon_stats){0};
  const muon_engine *engine = optimizer->engine;
  const muon_route *route = &engine->plan.matrices;
  muon_stats stats = optimizer->timeline.counters;
  stats.threads = engine->queue.device->threads;
  stats.rounds = route->rounds;
  stats.owned_matrices = route->unit_count;
  for (int64_t u = 0; u < route->unit_count; u++)
    stats.owned_elements += muon_area_elements(&route->units[u].area);
  stats.state_bytes = engine->state.bytes - engine->state.delayed_bytes;
  stats.buffer_bytes = engine->stepper.workspace.whole_sum_bytes +
                       engine->stepper.workspace.held_bytes + engine->state.delayed_bytes;
  stats.workspace_bytes = engine->stepper.workspace.bytes;
  stats.predicted_seconds = engine->plan.predicted_seconds;
  return stats;
}

static muon_status share_stats(muon_optimizer *optimizer, muon_stats *all) {
  const muon_channel channel = optimizer->client.channel;
  MUON_AUTOFREE muon_bytes table = {0};
  muon_stats *own = NULL;
  const muon_status status = muon_table_open(channel.world, &table, sizeof *own, (void **)&own);
  if (status == MUON_OK) *own = muon_stats_get(optimizer);
  MUON_TRY(muon_channel_agree(channel, MUON_CALL_STATS, status, &table, muon_fold_or));
  if (all) memcpy(all, table.data, (size_t)table.size);
  return MUON_OK;
}

muon_status muon_stats_serve(muon_optimizer *optimizer) { return share_stats(optimizer, NULL); }

muon_status muon_stats_gather(muon_optimizer *optimizer, muon_stats *all) {
  MUON_ENTER(optimizer, MUON_CALL_STATS);
  const muon_status status =
      all ? MUON_OK : MUON_FAIL(MUON_ERROR_ARGUMENT, "muon_stats_gather: the array is NULL");
  MUON_TRY(muon_channel_agree(optimizer->client.channel, MUON_CALL_STATS, status, NULL, NULL));
  return share_stats(optimizer, all);
}

const char *muon_transport_name(const muon_optimizer *optimizer) {
  if (!optimizer || optimizer->engine->link_kind == MUON_LINK_NONE) return "none";
  if (optimizer->engine->link_kind == MUON_LINK_HOST)
    return muon_optimizer_world(optimizer)->mpi ? "mpi" : "link";
  return optimizer->engine->link_kind == MUON_LINK_NCCL ? "nccl" : "staged";
}
