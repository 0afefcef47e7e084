/* The public calls that save and load an optimizer. The work is in checkpoint/. */
#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "optimizer/optimizer.h"

#include <string.h>

muon_status muon_checkpoint_save_run(muon_run *run, muon_optimizer *optimizer,
                                     const muon_save_args *args) {
  MUON_ENTER(optimizer, MUON_CALL_SAVE);
  return muon_save(&optimizer->engine->state, run ? run : &optimizer->run, args);
}

muon_status muon_checkpoint_save(muon_optimizer *optimizer, const muon_save_args *args) {
  return muon_checkpoint_save_run(NULL, optimizer, args);
}

/* A save with other methods goes into a new engine, so that a refusal leaves the old one alone. */
static muon_status load(muon_optimizer *optimizer, muon_loading *l) {
  MUON_TRY(muon_load_match(l));
  optimizer->engine->stepper.recorder.on = false;
  if (!l->changes_methods) return muon_load_fill(l);
  muon_engine *engine = NULL;
  muon_status status = muon_optimizer_rebuild(optimizer, MUON_CALL_LOAD, l->methods, &engine);
  MUON_CHECK(status == MUON_OK, status, "%s needs other methods, but with those: %s",
             l->checkpoint.path, muon_last_error());
  l->state = &engine->state;
  status = muon_load_fill(l);
  optimizer->engine->state.faulted |= engine->state.faulted;
  return muon_optimizer_swap(optimizer, engine, status);
}

muon_status muon_checkpoint_load_run(muon_run *run, muon_optimizer *optimizer,
                                     const muon_load_args *args, bool partial) {
  MUON_ENTER(optimizer, MUON_CALL_LOAD);
  if (!run) run = &optimizer->run;
  muon_loading l = {&optimizer->engine->state, args, *run};
  muon_status status = muon_load_announce(&l, partial);
  if (status == MUON_OK) status = load(optimizer, &l);
  if (status == MUON_OK && held->info.rank == 0) *run = l.run;
  muon_load_destroy(&l);
  return status;
}

muon_status muon_checkpoint_load(muon_optimizer *optimizer, const muon_load_args *args) {
  return muon_checkpoint_load_run(NULL, optimizer, args, false);
}

muon_status muon_load_serve(muon_optimizer *optimizer, const muon_bytes *request) {
  muon_loading l = {&optimizer->engine->state};
  memcpy(&l.options, request->data, sizeof l.options);
  const muon_status status = load(optimizer, &l);
  muon_load_destroy(&l);
  return status;
}
