/* Moves the bits of a box between a file and strided memory, a chunk at a time, and hashes them on
 * the way. The memory may be a GPU's. */
#ifndef MUON_BOX_IO_H
#define MUON_BOX_IO_H

#include "device/queue.h"
#include "format/safetensors.h"

typedef struct muon_box_io {
  muon_queue *queue; /* NULL if all memory is the host's */
  muon_bytes chunk;
  muon_bytes mirror; /* of the device memory that a strided chunk spans */
  void *hash;        /* an XXH3_state_t, whose name depends on how xxHash is included */
  bool hashes_reads;
} muon_box_io;

void muon_box_io_destroy(muon_box_io *io);

/* Whether a read can convert between the two. */
bool muon_elements_convert(muon_element from, muon_element to);

/* Hashes an item's elements in row-major order, and appends them to `file` unless it is NULL. */
muon_status muon_box_io_write(muon_box_io *io, const muon_array *item, muon_file *file,
                              uint64_t *checksum);
/* Also refuses a finite value that `wanted`, the type that it will be read as, cannot hold. */
muon_status muon_box_io_hash(muon_box_io *io, const muon_file *file, const muon_stored *stored,
                             muon_element wanted, uint64_t *checksum);
/* Fills what `item` has of `box`, which `file` holds as `stored`. `checksum` is NULL unless the
 * item has all of the box. */
muon_status muon_box_io_read(muon_box_io *io, const muon_file *file, const muon_stored *stored,
                             const muon_box *box, const muon_array *item, uint64_t *checksum);

#endif
