#include "format/saves.h"

#include "format/manifest.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define SAVE_PREFIX "save-"
#define SAVE_FORMAT SAVE_PREFIX "%06ld"
#define HIDDEN_PREFIX ".muonshard-incomplete-"

/* -1 unless the name is exactly what a save is called. */
static int64_t number_of(const char *name) {
  char expected[32];
  if (strncmp(name, SAVE_PREFIX, strlen(SAVE_PREFIX)) != 0) return -1;
  const int64_t number = strtol(name + strlen(SAVE_PREFIX), NULL, 10);
  snprintf(expected, sizeof expected, SAVE_FORMAT, number);
  return number >= 0 && number < INT64_MAX && strcmp(name, expected) == 0 ? number : -1;
}

static int is_save(const struct dirent *entry) { return number_of(entry->d_name) >= 0; }

static int is_hidden(const struct dirent *entry) {
  return strncmp(entry->d_name, HIDDEN_PREFIX, strlen(HIDDEN_PREFIX)) == 0;
}

static int by_number(const struct dirent **a, const struct dirent **b) {
  return MUON_COMPARE(number_of((*a)->d_name), number_of((*b)->d_name));
}

muon_status muon_saves_list(const char *directory, muon_bytes *numbers) {
  struct dirent **entries = NULL;
  const int count = scandir(directory, &entries, is_save, by_number);
  if (count < 0) return errno == ENOENT ? MUON_OK : muon_file_fail("list", directory);
  muon_status status = MUON_OK;
  for (int i = 0; i < count; i++) {
    const int64_t number = number_of(entries[i]->d_name);
    if (status == MUON_OK) status = muon_bytes_append(numbers, &number, sizeof number);
    free(entries[i]);
  }
  free(entries);
  return status;
}

muon_status muon_saves_path(const char *directory, int64_t number, char path[PATH_MAX]) {
  char name[32];
  snprintf(name, sizeof name, SAVE_FORMAT, number);
  return muon_path_join(directory, name, path);
}

/* -1 if there is none. */
static muon_status newest_number(const char *directory, int64_t *number) {
  muon_bytes numbers = {0};
  const muon_status status = muon_saves_list(directory, &numbers);
  *number = numbers.size > 0 ? ((const int64_t *)(numbers.data + numbers.size))[-1] : -1;
  free(numbers.data);
  return status;
}

/* A save that has lost its manifest is damaged, and must not pass for an empty directory. */
static bool looks_like_save(const char *directory) {
  char path[PATH_MAX];
  return number_of(strrchr(directory, '/') + 1) >= 0 ||
         (muon_path_join(directory, MUON_MANIFEST_NAME, path) == MUON_OK &&
          access(path, F_OK) == 0) ||
         (muon_manifest_file_path(directory, 0, path) == MUON_OK && access(path, F_OK) == 0);
}

muon_status muon_saves_find(const char *path, char save[PATH_MAX]) {
  char directory[PATH_MAX];
  int64_t number = -1;
  save[0] = 0;
  if (!realpath(path, directory)) return errno == ENOENT ? MUON_OK : muon_file_fail("open", path);
  MUON_TRY(newest_number(directory, &number));
  if (number >= 0) return muon_saves_path(directory, number, save);
  if (looks_like_save(directory)) memcpy(save, directory, sizeof directory);
  return MUON_OK;
}

static muon_status sync_directory(const char *path) {
  const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return muon_file_fail("open", path);
  /* EINVAL: the file system has no such operation. */
  const muon_status status =
      fsync(descriptor) == 0 || errno == EINVAL ? MUON_OK : muon_file_fail("write", path);
  close(descriptor);
  return status;
}

static const char *parent_of(const char *path, char storage[PATH_MAX]) {
  snprintf(storage, PATH_MAX, "%s", path);
  return dirname(storage);
}

static muon_status make_directories(const char *path) {
  char storage[PATH_MAX];
  if (access(path, F_OK) == 0) return MUON_OK;
  const bool missing = errno == ENOENT;
  const char *parent = parent_of(path, storage);
  if (missing && strcmp(parent, path) != 0) MUON_TRY(make_directories(parent));
  if (mkdir(path, 0777) != 0 && errno != EEXIST) return muon_file_fail("create", path);
  return sync_directory(parent);
}

static muon_status hidden_path(const char *directory, char path[PATH_MAX]) {
  uint64_t bits = 0;
  char name[64];
  if (getrandom(&bits, sizeof bits, 0) < 0) return muon_file_fail("name a draft in", directory);
  snprintf(name, sizeof name, HIDDEN_PREFIX "%016lx", bits);
  return muon_path_join(directory, name, path);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
  (void)about, (void)kind, (void)walk;
  remove(path);
  return 0;
}

void muon_saves_discard(const char *draft) { nftw(draft, remove_entry, 4, FTW_DEPTH | FTW_PHYS); }

/* Renaming first means that nobody sees half of it. If it is the draft of another job that shares
 * the directory, that job's save fails instead of publishing what is left. */
static muon_status delete_whole(const char *directory, const char *path) {
  char hidden[PATH_MAX];
  MUON_TRY(hidden_path(directory, hidden));
  if (rename(path, hidden) != 0) return errno == ENOENT ? MUON_OK : muon_file_fail("delete", path);
  MUON_TRY(sync_directory(directory));
  muon_saves_discard(hidden);
  return MUON_OK;
}

/* What cannot be deleted now does no harm, and is tried again by the next save. */
static void delete_leftovers(const char *directory) {
  struct dirent **entries = NULL;
  const int count = scandir(directory, &entries, is_hidden, NULL);
  for (int i = 0; i < count; i++) {
    char path[PATH_MAX];
    if (muon_path_join(directory, entries[i]->d_name, path) == MUON_OK)
      delete_whole(directory, path);
    free(entries[i]);
  }
  free(entries);
}

muon_status muon_saves_draft(const char *directory, char draft[PATH_MAX]) {
  char absolute[PATH_MAX];
  char path[PATH_MAX];
  MUON_TRY(make_directories(directory));
  if (!realpath(directory, absolute)) return muon_file_fail("open", directory);
  MUON_TRY(muon_path_join(absolute, MUON_MANIFEST_NAME, path));
  MUON_REQUIRE(number_of(strrchr(absolute, '/') + 1) < 0 || access(path, F_OK) != 0,
               "%s is a save itself; give the directory that holds it", directory);
  delete_leftovers(absolute);
  MUON_TRY(hidden_path(absolute, path));
  if (mkdir(path, 0777) != 0) return muon_file_fail("write in", directory);
  memcpy(draft, path, sizeof path);
  return MUON_OK;
}

static muon_status prune(const char *directory, int32_t keep) {
  muon_bytes numbers = {0};
  muon_status status = muon_saves_list(directory, &numbers);
  const int64_t surplus = numbers.data ? numbers.size / (int64_t)sizeof(int64_t) - keep : 0;
  for (int64_t i = 0; status == MUON_OK && i < surplus; i++) {
    char path[PATH_MAX];
    status = muon_saves_path(directory, ((const int64_t *)numbers.data)[i], path);
    if (status == MUON_OK) status = delete_whole(directory, path);
  }
  free(numbers.data);
  return status;
}

muon_status muon_saves_publish(const char *draft, int32_t keep) {
  char storage[PATH_MAX];
  char save[PATH_MAX];
  int64_t number = 0;
  const char *directory = parent_of(draft, storage);
  MUON_TRY(sync_directory(draft));
  MUON_TRY(newest_number(directory, &number));
  MUON_TRY(muon_saves_path(directory, muon_max(number, 0) + 1, save));
  if (rename(draft, save) != 0) return muon_file_fail("create", save);
  MUON_TRY(sync_directory(directory));
  const muon_status status = keep > 0 ? prune(directory, keep) : MUON_OK;
  MUON_CHECK(status == MUON_OK, status, "%s is complete, but older saves remain: %s", save,
             muon_last_error());
  return MUON_OK;
}
