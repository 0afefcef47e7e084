/* Moves state between ranks, outside a step's exchange: for muon_state_read() and
 * muon_state_write(), and from an old plan to a new one. Data travels through host memory. */
#ifndef MUON_MOVER_H
#define MUON_MOVER_H

#include "state/state.h"

/* Buffers through which elements pass between a device and the world's link. */
typedef struct muon_relay {
  muon_queue *queue;
  void *device;
  void *host; /* pinned */
} muon_relay;

muon_status muon_relay_open(muon_relay *relay, muon_queue *queue, int64_t bytes);
/* A broken world may still have a message in the host buffer. */
void muon_relay_close(const muon_relay *relay, const muon_world *world);
/* Copies the area's elements in `box` from `storage` to the host buffer, densely and as `type`, or
 * the other way round. Returns when that is done. */
muon_status muon_relay_copy(const muon_relay *relay, const muon_area *area, const muon_box *box,
                            muon_storage storage, muon_dtype type, bool to_host);

/* A box of a field that some rank reads into, or writes from, memory of its own. */
typedef struct muon_state_request {
  int32_t rank;
  int32_t parameter;
  int32_t block; /* only this block's matrices take part; -1: all */
  muon_field field;
  muon_box box;
  muon_tensor tensor;
  muon_dtype type;
  bool is_matrix; /* `box` bounds one matrix, and `tensor` is a dense array of just that */
  bool sets_rate; /* a write does, of the parameter's delayed update */
  double delayed_rate;
} muon_state_request;

/* Collective, within `call`. `requests` are those of all ranks, with each rank's side by side, and
 * `askers` is the device that this rank's are on. Returns when all is done. */
muon_status muon_state_move(muon_state *state, muon_call call, bool writes,
                            const muon_bytes *requests, muon_queue *askers);

/* Collective. Gives a new state the progress and the fields that `from` has of its parameters. */
muon_status muon_state_carry(muon_state *from, muon_state *to);

#endif
