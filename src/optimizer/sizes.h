/* Reads the public structs that can grow, whichever version's header the caller was compiled with.
 * See muon_sizes. */
#ifndef MUON_SIZES_H
#define MUON_SIZES_H

#include "base/base.h"

/* Of version 0.1.0, and so the least that any program has. */
extern const muon_sizes muon_first_sizes;

muon_status muon_sizes_check(const muon_sizes *sizes);
void muon_piece_read(const muon_piece *pieces, int64_t index, const muon_sizes *sizes,
                     muon_piece *piece);
void muon_orthogonalize_args_read(const muon_orthogonalize_args *given, const muon_sizes *sizes,
                                  muon_orthogonalize_args *args);

#endif
