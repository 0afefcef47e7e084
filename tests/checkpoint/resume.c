#include "jobs.h"

#include <stdio.h>

TestSuite(resume, .init = scratch_create, .fini = scratch_remove);

static const struct { int32_t trainers, services; } layouts[] = {{1, 0}, {2, 0}, {3, 0}, {2, 2}};

static void check_resume(toy_options options, int32_t saving_services, int64_t saved_steps) {
  options.seed = 0xfedcba9876543210U;
  const uint64_t expected = run_ok((run){2, 0, options, .steps = 5});
  run_ok((run){2, saving_services, options, .steps = saved_steps, .save = saves});
  options.seed = 1;
  for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
    const run job = {layouts[i].trainers, layouts[i].services, options, saves, .steps = 5};
    cr_expect(run_ok(job) == expected, "%s, delay %d, onto %d + %d ranks",
              muon_method_name(options.method), options.delay, job.trainers, job.services);
  }
  cr_expect(run_ok((run){2, 0, options, .steps = 5}) != expected, "the seed has no effect");
}

Test(resume, every_method_repeats_the_uninterrupted_run_in_any_layout) {
  for (muon_method method = 0; muon_method_name(method); method++)
    check_resume((toy_options){.method = method}, 0, 3);
}

Test(resume, a_delayed_update_is_applied_after_the_load) {
  check_resume((toy_options){.delay = true}, 0, 3);
  check_resume((toy_options){MUON_METHOD_STREAMING_POWER, .delay = true}, 1, 2);
}

Test(resume, from_a_service) { check_resume((toy_options){0}, 2, 3); }

Test(resume, from_before_the_first_step) {
  check_resume((toy_options){MUON_METHOD_STREAMING_POWER, .delay = true}, 0, 0);
}

Test(resume, through_the_copies_that_a_gpu_needs) {
  check_resume((toy_options){MUON_METHOD_STREAMING_POWER, MUON_DEVICE_CHECKING, .delay = true}, 0,
               2);
}

/* Without the large matrix to balance them, the experts are spread over all ranks. */
static void drop_last(muon_piece *pieces, int64_t *count) { (void)pieces, --*count; }

Test(resume, when_ranks_cut_bundles_of_matrices_in_other_places) {
  toy_options options = {.many_experts = true, .threads = 2, .alter = drop_last};
  check_resume(options, 0, 2);
  options.method = MUON_METHOD_STREAMING_POWER;
  options.device = MUON_DEVICE_CHECKING;
  options.delay = true;
  check_resume(options, 1, 2);
}

static void keep_first(muon_piece *pieces, int64_t *count) { (void)pieces, *count = 1; }

Test(resume, with_ranks_that_own_nothing) {
  const toy_options options = {.alter = keep_first};
  run_ok((run){3, 0, options, .steps = 1, .save = saves});
  cr_expect(run_ok((run){1, 3, options, saves, .steps = 2}) ==
            run_ok((run){1, 0, options, .steps = 2}));
}

Test(resume, auto_becomes_the_saved_method) {
  for (muon_method method = 1; muon_method_name(method); method++) {
    if (method == MUON_METHOD_STREAMING_POWER) continue;
    const toy_options options = {method, .delay = true};
    const uint64_t expected = run_ok((run){1, 0, options, .steps = 4});
    run_ok((run){2, 0, options, .steps = 2, .save = saves});
    for (int32_t services = 0; services < 3; services += 2)
      cr_expect(run_ok((run){2, services, {.delay = true}, saves, .steps = 4}) == expected, "%s",
                muon_method_name(method));
  }
}

static muon_status roll_back(muon_world *world, void *context) {
  run *job = context;
  toy model;
  uint64_t digest = 0;
  MUON_TRY(toy_create(world, &job->options, &model));
  MUON_TRY(toy_train(&model, 7));
  MUON_TRY(toy_load(&model, job->load, job->change_methods));
  MUON_TRY(toy_train(&model, job->steps));
  MUON_TRY(toy_digest(&model, &digest));
  if (muon_world_describe(world).rank == 0) job->digest = digest;
  return MUON_OK;
}

Test(resume, leaves_no_trace_of_the_live_state_even_if_the_method_changes) {
  run_ok((run){2, 0, {.method = MUON_METHOD_GRAM_NS}, .steps = 2, .save = saves});
  run job = {2, 1, {MUON_METHOD_STREAMING_POWER, .delay = true}, saves, true, .steps = 4};
  const uint64_t expected = run_ok(job);
  ASSERT_OK(team_run(&(team){2, 1, roll_back, .context = &job}));
  cr_expect(job.digest == expected);
}

Test(resume, takes_the_newest_save_or_the_named_one_and_keeps_as_many_as_asked) {
  uint64_t digests[4];
  shell("mkdir -p saves/save-1 saves/save-000001.bak && touch saves/notes");
  /* A run that was rolled back saves fewer steps later. */
  for (int i = 0; i < 4; i++)
    digests[i] = run_ok((run){1, .steps = 4 - i, .save = saves, .keep = 3});
  shell("test \"$(LC_ALL=C ls -A saves | xargs)\" = "
        "'notes save-000001.bak save-000002 save-000003 save-000004 save-1'");
  cr_expect(run_ok((run){2, .load = saves}) == digests[3]);
  char path[PATH_MAX];
  shell("mv saves/save-000002 'the best'");
  snprintf(path, sizeof path, "%s/the best/", scratch);
  cr_expect(run_ok((run){2, .load = path}) == digests[1]);
}

/* Its weights and momenta were saved by version 0.1.0, and so do not depend on this machine. */
Test(resume, from_the_first_version_of_the_format) {
  const toy_options options = {MUON_METHOD_STREAMING_POWER, .delay = true};
  const uint64_t digest = run_ok((run){3, 0, options, .load = MUON_TEST_DATA "/checkpoint"});
  cr_expect(digest == 0x2e583ace15f417ebU, "%lx", digest);
}
