#include "team.h"

#include "ranks/threads.h"

#include <stdatomic.h>
#include <stdio.h>

typedef struct {
  team *job;
  atomic_bool ended[MAX_TEAM];
  atomic_bool broke;
} roster;

/* A link over the threads' own, which also notices ranks that have ended. */
typedef struct {
  roster *roster;
  const muon_link *link;
  muon_message *messages[MUON_LINK_SLOTS];
  int32_t counts[MUON_LINK_SLOTS];
} member;

static muon_status post(void *context, int32_t slot, muon_message *messages, int32_t count) {
  member *self = context;
  self->messages[slot] = messages;
  self->counts[slot] = count;
  return self->link->post(self->link->context, slot, messages, count);
}

static muon_status wait(void *context, int32_t slot, int64_t timeout_ms) {
  member *self = context;
  const team *job = self->roster->job;
  const muon_message *first = self->messages[slot], *end = first + self->counts[slot];
  const double start = muon_seconds();
  for (bool pending = true; pending;) {
    MUON_TRY(self->link->wait(self->link->context, slot, 2));
    pending = false;
    for (const muon_message *m = first; m < end; m++) {
      const bool ended = self->roster->ended[m->peer];
      if (m->done) continue;
      if (ended) self->roster->broke = true;
      MUON_CHECK(!ended, MUON_ERROR_TRANSPORT, "rank %d has ended", m->peer);
      pending = timeout_ms < 0 || 1e3 * (muon_seconds() - start) < (double)timeout_ms;
    }
  }
  for (const muon_message *m = first; job->tamper && m < end; m++) {
    if (m->done && !m->send) job->tamper(m->peer, self->link->rank, m->data, m->bytes);
  }
  return MUON_OK;
}

static void record(team *job, int32_t rank, muon_status status) {
  if (job->status[rank] != MUON_OK || status == MUON_OK) return;
  job->status[rank] = status;
  snprintf(job->error[rank], MUON_ERROR_BYTES, "%s", muon_last_error());
}

static void run_rank(const muon_link *threads, void *context) {
  member self = {context, .link = threads};
  team *job = self.roster->job;
  const int32_t rank = threads->rank;
  const muon_link link = {&self, rank, threads->size, post, wait};
  const muon_world_options options = {.service = rank >= job->trainers, .timeout_ms = 60000};
  const muon_resources resources = {.threads = 1};
  muon_world *world = NULL;
  job->status[rank] = MUON_OK;
  if (job->prepare) job->prepare(rank);
  record(job, rank, muon_world_create_linked(&link, &options, &world));
  if (world && options.service) record(job, rank, muon_serve(world, &resources, false));
  if (world && !options.service) record(job, rank, job->train(world, job->context));
  const muon_status left = muon_world_destroy(world);
  record(job, rank, left);
  if (left != MUON_OK) self.roster->broke = true;
  self.roster->ended[rank] = true;
}

static bool ever_broke;

/* A broken world keeps its buffers, since messages may still be in flight. */
MUON_API int __lsan_is_turned_off(void) { return ever_broke; }

muon_status team_run(team *job) {
  roster all = {.job = job};
  threads_run(job->trainers + job->services, run_rank, &all);
  job->broke = all.broke;
  ever_broke |= job->broke || job->tamper;
  for (int32_t r = 0; r < job->trainers + job->services; r++)
    MUON_CHECK(job->status[r] == MUON_OK, job->status[r], "%s", job->error[r]);
  return MUON_OK;
}
