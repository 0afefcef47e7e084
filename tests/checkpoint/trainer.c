/* The toy as a process, for tests that kill, stop and starve real ranks.
 *
 *   toy-trainer save DIR      resumes, then steps and saves without end
 *   toy-trainer long DIR      steps without end, with a save and a load every 100 steps
 *   toy-trainer exit DIR      saves, then the last trainer exits with 0 and tells nobody
 *   toy-trainer slow DIR      saves, then every trainer is away for 3 seconds
 *   toy-trainer check DIR     prints the steps of the newest save, if it equals an unbroken run
 *   toy-trainer twice DIR     steps and saves twice, which is how tests/data/checkpoint was made
 */
#include "toy.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TRY(call) ((call) == MUON_OK ? (void)0 : errx(1, "%s", muon_last_error()))

static toy model;
static muon_world_info info;

static void step_and_save(const char *directory) {
  TRY(toy_train(&model, model.step + 1));
  TRY(toy_save(&model, directory, 2));
  if (info.rank == 0) printf("saved %ld\n", model.step);
}

static void save_without_end(const char *directory) {
  muon_checkpoint *newest = NULL;
  TRY(muon_checkpoint_open(directory, &newest));
  if (newest) TRY(toy_load(&model, directory, false));
  muon_checkpoint_close(newest);
  for (;;) step_and_save(directory);
}

static void check(const char *directory, const toy_options *options) {
  static toy replay;
  uint64_t loaded = 0, expected = 0;
  TRY(toy_load(&model, directory, false));
  TRY(toy_digest(&model, &loaded));
  TRY(toy_create(model.world, options, &replay));
  TRY(toy_train(&replay, model.step));
  TRY(toy_digest(&replay, &expected));
  if (loaded != expected) errx(1, "the save of step %ld differs from the run", model.step);
  printf("%ld\n", model.step);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "give a mode and a directory");
  const char *mode = argv[1], *directory = argv[2];
  const toy_options options = {MUON_METHOD_STREAMING_POWER, .delay = true, .seed = 7};
  muon_world *world = NULL;
  setlinebuf(stdout);
  TRY(muon_world_create(NULL, &world));
  info = muon_world_describe(world);
  TRY(toy_create(world, &options, &model));

  if (strcmp(mode, "save") == 0) save_without_end(directory);
  while (strcmp(mode, "long") == 0) {
    TRY(toy_train(&model, model.step + 99));
    step_and_save(directory);
    TRY(toy_load(&model, directory, false));
  }
  if (strcmp(mode, "check") == 0) {
    check(directory, &options);
  } else {
    step_and_save(directory);
    if (strcmp(mode, "exit") == 0 && info.rank == info.trainers - 1) _exit(0);
    if (strcmp(mode, "slow") == 0) sleep(3);
    step_and_save(directory);
  }
  TRY(muon_world_destroy(world));
  return 0;
}
