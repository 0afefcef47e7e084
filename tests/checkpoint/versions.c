#include "jobs.h"

/* Every frame starts with its sender's version. Rank 2 and the others each see the other's as 9.9.
 */
static void translate(int32_t from, int32_t to, void *data, int64_t bytes) {
  if ((from == 2 || to == 2) && bytes > 32 && strcmp(data, MUON_VERSION) == 0)
    memcpy(data, "9.9", 4);
}

Test(versions, that_differ_are_named_on_every_rank) {
  for (int32_t services = 0; services < 2; services++) {
    team job = {3 - services, services, run_train, &(run){.steps = 1}, .tamper = translate};
    team_run(&job);
    for (int32_t r = 0; r < 3; r++)
      cr_expect(job.status[r] == MUON_ERROR_MISMATCH && strstr(job.error[r], "9.9") &&
                    strstr(job.error[r], MUON_VERSION),
                "rank %d: %s", r, job.error[r]);
  }
}
