/* See link.h. */
#include "world/link.h"

#include <stdio.h>
#include <string.h>

enum { NAMED_RANKS = 8 };

const char *muon_call_name(int32_t call) {
  static const char *const names[] = {[MUON_CALL_ANY] = "muon_serve",
                                      [MUON_CALL_JOIN] = "muon_world_create",
                                      [MUON_CALL_LEAVE] = "muon_world_destroy",
                                      [MUON_CALL_ALLGATHER] = "muon_world_allgather",
                                      [MUON_CALL_CREATE] = "muon_optimizer_create",
                                      [MUON_CALL_DESTROY] = "muon_optimizer_destroy",
                                      [MUON_CALL_STEP] = "muon_step",
                                      [MUON_CALL_READ] = "muon_state_read",
                                      [MUON_CALL_WRITE] = "muon_state_write",
                                      [MUON_CALL_PROGRESS] = "muon_progress_set",
                                      [MUON_CALL_STATS] = "muon_stats_gather",
                                      [MUON_CALL_METRICS] = "muon_metrics_gather",
                                      [MUON_CALL_SAVE] = "muon_checkpoint_save",
                                      [MUON_CALL_LOAD] = "muon_checkpoint_load",
                                      [MUON_CALL_QK_CLIP] = "muon_qk_clip",
                                      [MUON_CALL_REPLAN] = "muon_optimizer_replan",
                                      [MUON_CALL_REBALANCE] = "muon_optimizer_rebalance"};
  return (size_t)call < sizeof names / sizeof *names ? names[call] : "an unknown call";
}

bool muon_messages_done(const muon_message *messages, int32_t count) {
  for (int32_t i = 0; i < count; i++) {
    if (!messages[i].done) return false;
  }
  return true;
}

muon_status muon_link_missing(const muon_message *messages, int32_t count, int64_t timeout_ms,
                              int32_t call) {
  int32_t named[NAMED_RANKS];
  int32_t missing = 0;
  char list[NAMED_RANKS * 16] = "";
  bool more = false;
  for (const muon_message *m = messages; m < messages + count; m++) {
    bool known = m->done;
    for (int32_t i = 0; i < missing; i++) known |= named[i] == m->peer;
    more |= !known && missing == NAMED_RANKS;
    if (known || more) continue;
    const size_t used = strlen(list);
    snprintf(list + used, sizeof list - used, "%s%d", missing ? ", " : "", m->peer);
    named[missing++] = m->peer;
  }
  return MUON_FAIL(MUON_ERROR_TIMEOUT, "%s: no answer within %g s from rank%s %s%s",
                   muon_call_name(call), (double)timeout_ms / 1000, missing > 1 ? "s" : "", list,
                   more ? " and others" : "");
}

/* A caller's link has no way to set the message, so ours is there beforehand. */
muon_status muon_link_wait(const muon_link *link, int32_t slot, const muon_message *messages,
                           int32_t count, int64_t timeout_ms, int32_t call) {
  if (muon_messages_done(messages, count)) return MUON_OK;
  muon_error_set("the link failed");
  const muon_status status = link->wait(link->context, slot, timeout_ms);
  while (count > 1 && messages->done) messages++, count--;
  MUON_CHECK(status == MUON_OK, status, "%s: while waiting for rank %d: %s", muon_call_name(call),
             messages->peer, muon_last_error());
  return MUON_OK;
}

muon_status muon_link_post(const muon_link *link, int32_t slot, muon_message *messages,
                           int32_t count, int32_t call) {
  if (count == 0) return MUON_OK;
  muon_error_set("the link failed");
  const muon_status status = link->post(link->context, slot, messages, count);
  MUON_CHECK(status == MUON_OK, status, "%s: %s", muon_call_name(call), muon_last_error());
  return MUON_OK;
}

muon_status muon_link_await(const muon_link *link, int32_t slot, const muon_message *messages,
                            int32_t count, int64_t timeout_ms, int32_t call) {
  MUON_TRY(muon_link_wait(link, slot, messages, count, timeout_ms, call));
  return muon_messages_done(messages, count) ? MUON_OK
                                             : muon_link_missing(messages, count, timeout_ms, call);
}

muon_status muon_link_poll(const muon_link *link, int32_t slot, const muon_message *messages,
                           int32_t count, int32_t call, bool *done) {
  MUON_TRY(muon_link_wait(link, slot, messages, count, 0, call));
  *done = muon_messages_done(messages, count);
  return MUON_OK;
}
