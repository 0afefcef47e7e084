/* A save that is damaged or does not fit is refused on every rank, and changes nothing. */
#include "jobs.h"

#include <stdio.h>

TestSuite(refusal, .init = scratch_create, .fini = scratch_remove);

#define SAVE "saves/save-000001/"

static int64_t live_steps;

static muon_status load_over_live_state(muon_world *world, void *context) {
  toy model;
  uint64_t before = 0, after = 0;
  char error[MUON_ERROR_BYTES];
  MUON_TRY(toy_create(world, context, &model));
  MUON_TRY(toy_train(&model, live_steps));
  MUON_TRY(toy_digest(&model, &before));
  const muon_status status = toy_load(&model, saves, false);
  snprintf(error, sizeof error, "%s", muon_last_error());
  MUON_TRY(toy_digest(&model, &after));
  MUON_CHECK(status == MUON_OK || before == after, MUON_ERROR_STATE, "the state changed");

  /* A step also shows bases and delayed updates. */
  MUON_TRY(toy_train(&model, 2));
  MUON_TRY(toy_digest(&model, &after));
  MUON_TRY(toy_create(world, context, &model));
  MUON_TRY(toy_train(&model, 2));
  MUON_TRY(toy_digest(&model, &before));
  MUON_CHECK(status == MUON_OK || before == after, MUON_ERROR_STATE, "the next step changed");
  return MUON_FAIL(status, "%s", error);
}

static muon_status load_with(toy_options options) {
  team job = {2, 1, load_over_live_state, .context = &options};
  live_steps = 0;
  const muon_status when_new = team_run(&job);
  live_steps = 1;
  const muon_status status = team_run(&job);
  cr_expect(when_new == status, "a new optimizer gives status %d", when_new);
  cr_expect(job.status[1] == job.status[0] && job.status[2] == MUON_OK, "%s", job.error[2]);
  if (status != MUON_OK) cr_expect_str_eq(job.error[1], job.error[0]);
  return status;
}

static void save_original(toy_options options) {
  run_ok((run){2, 0, options, .steps = 3, .save = saves});
  shell("cp -r saves original");
}

static muon_status load_after(const char *damage) {
  shell("rm -r saves && cp -r original saves && %s", damage);
  return load_with((toy_options){0});
}

Test(refusal, of_damaged_files) {
  save_original((toy_options){0});
  run_ok((run){2, .steps = 4, .save = saves});
  shell("mv saves/save-000002 other");
  static const char *const cases[][2] = {
      {"truncate -s -1 " SAVE "rank-00001.safetensors", "rank-00001.safetensors is truncated"},
      {"truncate -s 100 " SAVE "rank-00000.safetensors", "rank-00000.safetensors is truncated"},
      {"truncate -s 0 " SAVE "rank-00000.safetensors", "rank-00000.safetensors is truncated"},
      {"truncate -s +1 " SAVE "rank-00001.safetensors", "1 bytes follow its last tensor"},
      {"rm " SAVE "rank-00001.safetensors", "rank-00001.safetensors: No such file"},
      {"cp other/rank-00001.safetensors " SAVE,
       "rank-00001.safetensors is damaged or from another"},
      {"rm " SAVE "manifest.json", "manifest.json: No such file"},
      {"rm " SAVE "*", "manifest.json: No such file"},
      {"rm " SAVE "manifest.json && mkfifo " SAVE "manifest.json", "is not a regular file"},
      {"truncate -s 300 " SAVE "manifest.json", "manifest.json is damaged"},
      {"sed -i 's/\"steps\":3/\"steps\":2/' " SAVE "manifest.json", "its checksum is wrong"},
      {"sed -i 's/\"version\":2/\"version\":3/' " SAVE "manifest.json",
       "version 3, which is newer"},
      {"echo '{}' >" SAVE "manifest.json", "is not the manifest of a muonshard checkpoint"},
      {"rm -r " SAVE, "there is no checkpoint at"}};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
    EXPECT_ERROR(load_after(cases[i][0]), MUON_ERROR_FILE, cases[i][1]);
  ASSERT_OK(load_after("true"));
}

static void flip(const char *name, long permille, int bit) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/" SAVE "%s", scratch, name);
  FILE *file = fopen(path, "r+b");
  cr_assert(file && fseek(file, 0, SEEK_END) == 0);
  const long offset = (ftell(file) - 1) * permille / 1000;
  fseek(file, offset, SEEK_SET);
  const int byte = fgetc(file);
  fseek(file, offset, SEEK_SET);
  fputc(byte ^ 1 << bit, file);
  cr_assert(fclose(file) == 0);
}

static muon_status verify(void) {
  muon_checkpoint *checkpoint = NULL;
  MUON_TRY(muon_checkpoint_open(saves, &checkpoint));
  const muon_status status = muon_checkpoint_verify(checkpoint);
  muon_checkpoint_close(checkpoint);
  return status;
}

Test(refusal, of_one_flipped_bit_anywhere) {
  static const char *const names[] = {"manifest.json", "rank-00000.safetensors",
                                      "rank-00001.safetensors"};
  const toy_options options = {MUON_METHOD_STREAMING_POWER, .delay = true, .threads = 2};
  save_original(options);
  for (int f = 0; f < 3; f++) {
    for (int permille = 0; permille <= 1000; permille += 5) {
      flip(names[f], permille, permille % 8);
      EXPECT_ERROR(verify(), MUON_ERROR_FILE, names[f]);
      if (permille % 125 == 0) EXPECT_ERROR(load_with(options), MUON_ERROR_FILE, names[f]);
      flip(names[f], permille, permille % 8);
    }
  }
  ASSERT_OK(verify());
}

static void rename_one(muon_piece *pieces, int64_t *count) {
  pieces[*count - 1].parameter.name = "ffn";
}

static void drop_one(muon_piece *pieces, int64_t *count) { (void)pieces, --*count; }

static void concatenate(muon_piece *pieces, int64_t *count) {
  pieces[*count - 2].parameter.split.interleaved = false;
}

static void narrow(muon_piece *pieces, int64_t *count) {
  pieces[*count - 1].parameter.shape[0] = pieces[*count - 1].box.extent[0] = 79;
}

Test(refusal, of_another_model) {
  save_original((toy_options){0});
  EXPECT_ERROR(load_with((toy_options){.alter = rename_one}), MUON_ERROR_MISMATCH,
               "has no matrices of parameter 'ffn'");
  EXPECT_ERROR(load_with((toy_options){.alter = drop_one}), MUON_ERROR_MISMATCH,
               "parameter 'mlp', but this optimizer has none");
  EXPECT_ERROR(load_with((toy_options){.alter = concatenate}), MUON_ERROR_MISMATCH,
               "has parameter 'experts' as");
  EXPECT_ERROR(load_with((toy_options){.alter = narrow}), MUON_ERROR_MISMATCH, "[79,72]");
}

Test(refusal, of_another_method_or_a_delayed_update_that_would_be_lost) {
  save_original((toy_options){MUON_METHOD_GRAM_NS, .delay = true});
  EXPECT_ERROR(load_with((toy_options){0}), MUON_ERROR_MISMATCH, "holds a delayed update");
  EXPECT_ERROR(load_with((toy_options){MUON_METHOD_NEWTON_SCHULZ, .delay = true}),
               MUON_ERROR_MISMATCH, "with gram_ns, but this optimizer uses newton_schulz");
  run_ok((run){1, 0, {.method = MUON_METHOD_STREAMING_POWER}, .steps = 1, .save = saves});
  EXPECT_ERROR(load_with((toy_options){0}), MUON_ERROR_MISMATCH, "ask for the saved method");
}
