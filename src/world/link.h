/* Calls on a link, with errors that name the collective call and the ranks that it waited for. */
#ifndef MUON_LINK_H
#define MUON_LINK_H

#include "transport/transport.h"

typedef enum muon_call {
  MUON_CALL_ANY, /* a service rank that waits to be told */
  MUON_CALL_JOIN,
  MUON_CALL_LEAVE,
  MUON_CALL_ALLGATHER,
  MUON_CALL_CREATE,
  MUON_CALL_DESTROY,
  MUON_CALL_STEP,
  MUON_CALL_READ,
  MUON_CALL_WRITE,
  MUON_CALL_PROGRESS,
  MUON_CALL_STATS,
  MUON_CALL_METRICS,
  MUON_CALL_SAVE,
  MUON_CALL_LOAD,
  MUON_CALL_QK_CLIP,
  MUON_CALL_REPLAN,
  MUON_CALL_REBALANCE
} muon_call;

const char *muon_call_name(int32_t call);

bool muon_messages_done(const muon_message *messages, int32_t count);

/* These accept an empty batch, and one that is done already. */
muon_status muon_link_post(const muon_link *link, int32_t slot, muon_message *messages,
                           int32_t count, int32_t call);
/* Running out of time is no error. */
muon_status muon_link_wait(const muon_link *link, int32_t slot, const muon_message *messages,
                           int32_t count, int64_t timeout_ms, int32_t call);
muon_status muon_link_poll(const muon_link *link, int32_t slot, const muon_message *messages,
                           int32_t count, int32_t call, bool *done);
/* Running out of time is muon_link_missing(). */
muon_status muon_link_await(const muon_link *link, int32_t slot, const muon_message *messages,
                            int32_t count, int64_t timeout_ms, int32_t call);
/* The timeout that names the peers of the messages that are not done. */
muon_status muon_link_missing(const muon_message *messages, int32_t count, int64_t timeout_ms,
                              int32_t call);

#endif
