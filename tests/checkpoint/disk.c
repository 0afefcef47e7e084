/* Watches and fails the system calls of saves and loads, which the linker sends to the wrappers. */
#include "jobs.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(disk, .init = scratch_create, .fini = scratch_remove);

static atomic_int countdown; /* the call that takes it to zero fails */
static int failure;
static bool stays_full, reads_fail;

static bool fails(void) {
  if (!failure) return false;
  const int left = --countdown;
  if (left == 0 || (left < 0 && stays_full)) errno = failure;
  return left == 0 || (left < 0 && stays_full);
}

/* Lines of "CALL NAME", with the last component of each path. */
static char journal[1 << 14];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void note(const char *call, const char *path) {
  const char *name = strrchr(path, '/') + 1;
  pthread_mutex_lock(&lock);
  const size_t used = strlen(journal);
  snprintf(journal + used, sizeof journal - used, "%s %s\n", call, *name == '.' ? "draft" : name);
  pthread_mutex_unlock(&lock);
}

static void note_descriptor(const char *call, int descriptor) {
  char link[64], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) > 0 && *path == '/') note(call, path);
}

ssize_t __real_write(int descriptor, const void *data, size_t bytes);
ssize_t __real_pread(int descriptor, void *data, size_t bytes, off_t offset);
int __real_rename(const char *from, const char *to);
int __real_mkdir(const char *path, mode_t mode);

/* Transfers may be short at any time. */
ssize_t __wrap_write(int descriptor, const void *data, size_t bytes) {
  note_descriptor("write", descriptor);
  return fails() ? -1 : __real_write(descriptor, data, bytes > 9001 ? 9001 : bytes);
}

ssize_t __wrap_pread(int descriptor, void *data, size_t bytes, off_t offset) {
  return reads_fail && fails()
             ? -1
             : __real_pread(descriptor, data, bytes > 9001 ? 9001 : bytes, offset);
}

int __wrap_fsync(int descriptor) {
  note_descriptor("fsync", descriptor);
  return fails() ? -1 : 0;
}

int __wrap_rename(const char *from, const char *to) {
  note("rename", from);
  return fails() ? -1 : __real_rename(from, to);
}

int __wrap_mkdir(const char *path, mode_t mode) { return fails() ? -1 : __real_mkdir(path, mode); }

static const char *after(const char *place, const char *line) {
  const char *found = strstr(place, line);
  cr_assert(found, "no '%s' in time:\n%s", line, journal);
  return found + strlen(line);
}

Test(disk, a_save_is_durable_before_it_is_named_and_before_an_older_one_goes) {
  run_ok((run){1, .save = saves});
  after(journal, "fsync muonshard-test-");
  journal[0] = 0;
  run_ok((run){1, 1, .save = saves, .keep = 1});
  static const char *const files[] = {"rank-00000.safetensors", "rank-00001.safetensors",
                                      "manifest.json"};
  for (int f = 0; f < 3; f++) {
    char line[64];
    snprintf(line, sizeof line, "fsync %s\n", files[f]);
    const char *rest = after(journal, line);
    cr_expect(!strstr(rest, files[f]), "%s was written after its fsync", files[f]);
    after(rest, "fsync draft\nrename draft\nfsync saves\nrename save-000001\n");
  }
}

Test(disk, that_fills_at_any_call_leaves_a_whole_save) {
  uint64_t digests[] = {run_ok((run){1, .steps = 1}), run_ok((run){1, .steps = 2})};
  stays_full = true;
  for (int call = 1;; call++) {
    run_ok((run){1, .steps = 1, .save = saves, .keep = 1});
    run second = {2, 1, .steps = 2, .save = saves, .keep = 1};
    failure = ENOSPC;
    countdown = call;
    const muon_status status = run_try(&second);
    failure = 0;
    if (countdown > 0) {
      ASSERT_OK(status);
      cr_expect(call > 20);
      break;
    }
    EXPECT_ERROR(status, MUON_ERROR_FILE, "No space left on device");
    cr_expect(strstr(muon_last_error(), saves), "%s", muon_last_error());
    const uint64_t found = run_ok((run){1, .load = saves});
    cr_expect(found == digests[0] || found == digests[1], "call %d", call);
  }
  shell("test $(ls -A saves | wc -l) = 1");
}

static muon_status load_twice(muon_world *world, void *context) {
  toy model;
  uint64_t before = 0, digest = 0;
  MUON_TRY(toy_create(world, &(toy_options){.threads = 2}, &model));
  MUON_TRY(toy_digest(&model, &before));
  const muon_status status = toy_load(&model, saves, false);
  if (status != MUON_OK) {
    MUON_CHECK(strstr(muon_last_error(), "Input/output error"), status, "%s", muon_last_error());
    const bool untouched = toy_digest(&model, &digest) == MUON_OK && digest == before;
    MUON_CHECK(untouched || (toy_train(&model, model.step + 1) == MUON_ERROR_STATE &&
                             toy_save(&model, saves, 0) == MUON_ERROR_STATE),
               MUON_ERROR_STATE, "half a load can be trained on or saved");
    MUON_TRY(toy_load(&model, saves, false));
  }
  MUON_TRY(toy_digest(&model, &digest));
  MUON_CHECK(digest == *(const uint64_t *)context, MUON_ERROR_STATE, "the state is wrong");
  return MUON_OK;
}

Test(disk, that_fails_at_any_read_leaves_the_old_state_or_demands_another_load) {
  uint64_t expected = run_ok((run){1, 0, {.threads = 2}, .steps = 1, .save = saves});
  reads_fail = true;
  failure = EIO;
  int call = 0;
  do {
    countdown = ++call;
    cr_assert(team_run(&(team){1, 1, load_twice, .context = &expected}) == MUON_OK, "read %d: %s",
              call, muon_last_error());
  } while (countdown <= 0);
  cr_expect(call > 20);
}
