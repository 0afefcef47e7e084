/* The ways in which an agreement (world.h) combines the payloads of its ranks. */
#ifndef MUON_FOLD_H
#define MUON_FOLD_H

#include "base/base.h"

/* Folds `part` into `total`. Neither is empty. The order of the folds is fixed by the world's size,
 * but is not rank order. An error is reported on all ranks. */
typedef muon_status (*muon_fold)(muon_bytes *total, const muon_bytes *part);

muon_status muon_fold_append(muon_bytes *total, const muon_bytes *part);
/* Bitwise or, for tables in which each rank fills its own entries and zeroes the rest. */
muon_status muon_fold_or(muon_bytes *total, const muon_bytes *part);
/* Refuses payloads that differ. */
muon_status muon_fold_equal(muon_bytes *total, const muon_bytes *part);
/* Adds arrays of doubles. */
muon_status muon_fold_sums(muon_bytes *total, const muon_bytes *part);
/* Merges sorted lists as in MUON_EACH_PACKED, so that a thousand replicas cost no more than one.
 * `join` makes one of two items that compare equal, and refuses them if their sizes differ. */
muon_status muon_fold_sorted(muon_bytes *total, const muon_bytes *part,
                             int (*compare)(const void *a, const void *b),
                             muon_status (*join)(void *kept, const void *other));

#endif
