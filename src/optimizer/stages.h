/* Building an engine is a series of stages (listed in setup.c) with an agreement after each, so
 * that an error on one rank stops all of them at the same place. A stage finds the last agreement's
 * result in `payload`, and leaves its own contribution there. */
#ifndef MUON_STAGES_H
#define MUON_STAGES_H

#include "optimizer/engine.h"

typedef struct muon_setup {
  muon_engine_args args;
  muon_world *world;
  muon_engine *engine;
  muon_plan *plan; /* the engine's */
  muon_bytes payload;

  muon_parameter *parameters; /* of all ranks */
  int64_t parameter_count;
  muon_bytes holdings;
  muon_member *members; /* one per rank */

  int64_t slot_bytes[2]; /* by direction: the most that a slot may have */
  bool has_traffic;      /* on any rank */
} muon_setup;

/* describe.c: ranks learn each other's parameters, then each other's pieces. */
muon_status muon_setup_parameters(muon_setup *setup);
muon_status muon_parameters_fold(muon_bytes *total, const muon_bytes *part);
muon_status muon_setup_pieces(muon_setup *setup);
/* Refuses a weight or a momentum that cannot hold the box. */
muon_status muon_lent_check(const muon_parameter *parameter, const muon_box *box,
                            const muon_lent *lent);

/* connect.c: trainers open their devices, then service ranks do, and then all check the result. */
muon_status muon_setup_trainer_device(muon_setup *setup);
muon_status muon_setup_service_device(muon_setup *setup);
muon_status muon_setup_members(muon_setup *setup, muon_device_kind *owners_device);
muon_status muon_setup_nccl_id(muon_setup *setup);
muon_status muon_setup_link(muon_setup *setup);
muon_status muon_setup_greeting(muon_setup *setup);

/* schedule.c: owners, routes, rounds and slices. */
muon_status muon_setup_owners(muon_setup *setup, muon_device_kind owners_device);
muon_status muon_setup_rounds(muon_setup *setup);
muon_status muon_setup_slice_count(muon_setup *setup);
void muon_setup_slices(muon_setup *setup);
muon_status muon_fold_maxima(muon_bytes *total, const muon_bytes *part);

#endif
