/* How `muonshard serve --beside` divides nodes larger than this one. */
#include "cli/beside.h"

#include <criterion/criterion.h>
#include <string.h>

enum { CORES = 112, THREADS = 2 * CORES };

/* Two sockets whose cores are numbered by turns, with the second threads after all the first. */
static int32_t share(muon_processor *p, int32_t trainers, int32_t trainer_cores, int32_t index) {
  int32_t count = THREADS;
  for (int32_t i = 0; i < THREADS; i++) p[i] = (muon_processor){i, i % 2, i % CORES};
  cr_assert_eq(muon_processors_share(p, &count, trainers, trainer_cores, index), MUON_OK);
  return count;
}

Test(beside, every_core_has_one_rank_and_trainers_are_spread_over_the_sockets) {
  const struct {
    int32_t trainers, asked, each;
  } cases[] = {{8, 0, 4}, {8, 13, 13}, {6, 1, 1}, {56, 0, 1}, {2, 0, 4}};
  for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
    const int32_t trainers = cases[c].trainers, each = cases[c].each;
    muon_processor p[THREADS];
    int32_t users[CORES] = {0};
    for (int32_t index = 0; index < trainers; index++) {
      cr_assert_eq(share(p, trainers, cases[c].asked, index), 2 * each);
      for (int32_t i = 0; i < 2 * each; i++) {
        cr_assert_eq(p[i].package, 2 * index / trainers);
        users[p[i].core] += p[i].number < CORES;
      }
    }
    const int32_t spare = share(p, trainers, cases[c].asked, trainers);
    cr_assert_eq(spare, CORES - trainers * each);
    for (int32_t i = 0; i < spare; i++) users[p[i].core]++;
    for (int32_t core = 0; core < CORES; core++) cr_assert_eq(users[core], 1, "case %zu", c);
  }
}

Test(beside, two_threads_of_one_core_serve_for_two_ranks_but_not_for_three) {
  for (int32_t index = 0; index < 2; index++) {
    muon_processor p[] = {{0, 0, 0}, {1, 0, 0}};
    int32_t count = 2;
    cr_assert_neq(muon_processors_share(p, &count, 2, 0, index), MUON_OK);
    cr_assert(strstr(muon_last_error(), "leaves none for a service"));
    cr_assert_eq(muon_processors_share(p, &count, 1, 0, index), MUON_OK);
    cr_assert(count == 1 && p[0].number == index);
  }
}
