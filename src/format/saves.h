/* A directory of saves. A save is written under a hidden name and renamed when it is on disk, and
 * renamed again before it is deleted, so whatever is called save-NUMBER is complete. */
#ifndef MUON_SAVES_H
#define MUON_SAVES_H

#include "format/file.h"

/* The numbers of the saves, as ascending int64_t. A directory that does not exist has none. */
muon_status muon_saves_list(const char *directory, muon_bytes *numbers);
muon_status muon_saves_path(const char *directory, int64_t number, char path[PATH_MAX]);

/* The absolute path of `path` if it is a save, or else of the newest save in it, or else "". */
muon_status muon_saves_find(const char *path, char save[PATH_MAX]);

/* Creates the directory if need be, deletes what broken-off saves left in it, and makes an empty
 * draft there. `draft` is absolute. */
muon_status muon_saves_draft(const char *directory, char draft[PATH_MAX]);
/* Makes the draft, whose files are on disk, the newest save. Then keeps `keep` saves, unless 0. */
muon_status muon_saves_publish(const char *draft, int32_t keep);
/* Deletes as much of the draft as it can, and leaves the latest error as it is. */
void muon_saves_discard(const char *draft);

#endif
