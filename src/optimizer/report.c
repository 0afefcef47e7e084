/* Counters, phases and the timeline. */
#include "optimizer/optimizer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

const char *muon_phase_name(muon_phase phase) {
  static const char *const names[MUON_PHASE_COUNT] = {"measure",       "agree",   "gather",
                                                      "orthogonalize", "scatter", "apply"};
  return (unsigned)phase < MUON_PHASE_COUNT ? names[phase] : NULL;
}

void muon_phase_enter(muon_optimizer *optimizer, muon_phase phase) {
  const muon_phase last = optimizer->phase;
  if (phase == last) return;
  const double start = optimizer->phase_start;
  const double now = optimizer->phase_start = muon_seconds();
  optimizer->phase = phase;
  optimizer->device->table->mark(optimizer->device, muon_phase_name(phase));
  if (last == MUON_PHASE_COUNT) return;
  optimizer->stats.seconds[last] += now - start;
  if (!optimizer->trace) return;
  /* Whole microseconds, which no locale prints with a comma. */
  const int64_t from = optimizer->trace_offset_us + (int64_t)(1e6 * start);
  const int64_t to = optimizer->trace_offset_us + (int64_t)(1e6 * now);
  fprintf(optimizer->trace,
          ",\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":0,\"ts\":%ld,\"dur\":%ld}",
          muon_phase_name(last), optimizer->world->info.rank, from, to - from);
  /* Perfetto accepts an array that is not closed, so a killed run leaves a usable file. */
  if (phase == MUON_PHASE_COUNT) fflush(optimizer->trace);
}

muon_status muon_trace_open(muon_optimizer *optimizer) {
  const char *prefix = optimizer->settings.trace_prefix;
  if (!prefix[0]) return MUON_OK;
  const muon_world_info *info = &optimizer->world->info;
  char path[MUON_PATH_BYTES + 32];
  if (optimizer->id == 1) {
    snprintf(path, sizeof path, "%s.%d.json", prefix, info->rank);
  } else {
    snprintf(path, sizeof path, "%s.%d.%d.json", prefix, info->rank, optimizer->id);
  }
  optimizer->trace = fopen(path, "we");
  MUON_CHECK(optimizer->trace, MUON_ERROR_FILE, "cannot write the trace %s: %s", path,
             strerror(errno));
  /* The wall clock lines up the timelines of different nodes. */
  struct timespec wall;
  clock_gettime(CLOCK_REALTIME, &wall);
  optimizer->trace_offset_us =
      wall.tv_sec * 1000000 + wall.tv_nsec / 1000 - (int64_t)(1e6 * muon_seconds());
  fprintf(optimizer->trace,
          "[{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":%d,\"args\":{\"name\":\"%s %d\"}}",
          info->rank, info->rank < info->trainers ? "trainer" : "service", info->rank);
  return MUON_OK;
}

void muon_trace_close(muon_optimizer *optimizer) {
  if (!optimizer->trace) return;
  fputs("]\n", optimizer->trace);
  fclose(optimizer->trace);
}

muon_stats muon_stats_get(const muon_optimizer *optimizer) {
  return optimizer ? optimizer->stats : (muon_stats){0};
}

static muon_status share_stats(muon_optimizer *optimizer, muon_stats *all) {
  muon_bytes table = {0};
  muon_stats *own = NULL;
  muon_status status = muon_table_open(optimizer->world, &table, sizeof *own, (void **)&own);
  if (status == MUON_OK) *own = optimizer->stats;
  status = muon_optimizer_agree(optimizer, MUON_CALL_STATS, status, &table, muon_combine_or);
  if (status == MUON_OK && all) memcpy(all, table.data, (size_t)table.size);
  if (!optimizer->world->broken) free(table.data);
  return status;
}

muon_status muon_stats_serve(muon_optimizer *optimizer) { return share_stats(optimizer, NULL); }

muon_status muon_stats_gather(muon_optimizer *optimizer, muon_stats *all) {
  MUON_TRY(muon_optimizer_ready(optimizer, MUON_CALL_STATS));
  const muon_status status =
      all ? MUON_OK : MUON_FAIL(MUON_ERROR_ARGUMENT, "muon_stats_gather: the array is NULL");
  MUON_TRY(muon_optimizer_agree(optimizer, MUON_CALL_STATS, status, NULL, NULL));
  return share_stats(optimizer, all);
}

muon_status muon_block_describe(const muon_optimizer *optimizer, const char *name, int32_t block,
                                muon_block_info *info) {
  MUON_REQUIRE(optimizer && name && info, "muon_block_describe: an argument is NULL");
  const muon_layout *layout = &optimizer->layout;
  const int64_t e = muon_layout_find(layout, name);
  MUON_REQUIRE(e >= 0, "there is no parameter '%.*s'", MUON_MAX_NAME_BYTES, name);
  const muon_entry *entry = &layout->entries[e];
  MUON_REQUIRE(entry->matrix_count > 0, "parameter '%s' is passive, so it has no matrices", name);
  MUON_REQUIRE(block >= 0 && block < muon_parameter_blocks(&entry->parameter),
               "parameter '%s' has no block %d", name, block);
  const muon_recipe *recipe =
      &layout->recipes[layout->matrices[entry->first_matrix + block].recipe];
  *info = (muon_block_info){muon_parameter_stack(&entry->parameter), recipe->rows, recipe->cols,
                            recipe->method, optimizer->standings[e].delayed};
  return MUON_OK;
}
