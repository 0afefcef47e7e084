/* The index arithmetic of products: which tiles exist, who computes them, and where their elements
 * lie in shared memory and registers. It needs no CUDA, so it is tested on any machine. */
#ifndef MUON_TILES_H
#define MUON_TILES_H

#include "device/algebra.h"

#include <math.h>

/* ---- Tiles ---- */

/* A product of rows x depth by depth x cols. */
typedef struct muon_form {
  int32_t rows;
  int32_t cols;
  int32_t depth;
  muon_fill d_fill;
  muon_fill a_fill;
  muon_fill b_fill;
} muon_form;

/* A block of the output, and the terms of its sums that are not known to be zero. */
typedef struct muon_tile {
  int32_t row;
  int32_t rows;
  int32_t col;
  int32_t cols;
  int32_t first_term;
  int32_t terms; /* at least 1 */
} muon_tile;

MUON_INLINE muon_form muon_form_of(const muon_product *p) {
  const muon_form form = {(int32_t)p->d.rows, (int32_t)p->d.cols, (int32_t)p->a.cols,
                          p->d_fill,          p->a_fill,          p->b_fill};
  return form;
}

/* Clips a block to the output's edges, and to the diagonal's block if one triangle is wanted. */
MUON_INLINE muon_tile muon_tile_clip(muon_form form, int32_t row, int32_t rows, int32_t col,
                                     int32_t cols) {
  const int32_t row_end = row + rows < form.rows ? row + rows : form.rows;
  const int32_t edge = form.d_fill == MUON_FILL_FULL ? form.cols : row_end;
  const int32_t col_end = col + cols < edge ? col + cols : edge;
  int32_t first = form.a_fill == MUON_FILL_UPPER ? row : 0;
  int32_t end = form.a_fill == MUON_FILL_LOWER ? row_end : form.depth;
  if (form.b_fill == MUON_FILL_LOWER && col > first) first = col;
  if (form.b_fill == MUON_FILL_UPPER && col_end < end) end = col_end;
  const muon_tile tile = {row,           row_end - row, col,
                          col_end - col, first,         end > first ? end - first : 1};
  return tile;
}

/* ---- Strips: a triangle from a library that has only full products ---- */

MUON_INLINE bool muon_strips_are_rows(muon_form form) {
  return form.d_fill != MUON_FILL_FULL || form.a_fill != MUON_FILL_FULL;
}

/* s strips do (s + 1) / 2s of the work, but each must still fill the GPU, which takes two tiles of
 * 128 x 256 per multiprocessor. */
MUON_INLINE int32_t muon_strip_width(muon_form form, int64_t count, int32_t multiprocessors) {
  const int64_t side = muon_strips_are_rows(form) ? form.rows : form.cols;
  if (!muon_strips_are_rows(form) && form.b_fill == MUON_FILL_FULL) return (int32_t)side;
  const int64_t area = count * form.rows * form.cols / (form.d_fill == MUON_FILL_FULL ? 1 : 2);
  const int64_t strips = muon_max(1, muon_min(8, area / (multiprocessors * 2LL * 128 * 256)));
  return (int32_t)muon_round_up(muon_ceil_div(side, strips), 128);
}

/* The strip that begins at `start`. It is empty past the last one. */
MUON_INLINE muon_tile muon_strip_at(muon_form form, int32_t start, int32_t width) {
  return muon_strips_are_rows(form) ? muon_tile_clip(form, start, width, 0, form.cols)
                                    : muon_tile_clip(form, 0, form.rows, start, width);
}

/* ---- The schedule of the Hopper kernels ---- */

enum { MUON_TILE_ROWS = 128 };

/* Of a triangle, with tiles `span` times as wide as high: the tiles above row of tiles `i`. */
MUON_INLINE int32_t muon_tiles_above(int32_t i, int32_t span) {
  const int32_t band = i / span;
  return span * band * (band + 1) / 2 + i % span * (band + 1);
}

/* The tiles of one matrix. `width` is a multiple of MUON_TILE_ROWS. */
MUON_INLINE int32_t muon_tile_count(muon_form form, int32_t width) {
  const int32_t down = (form.rows + MUON_TILE_ROWS - 1) / MUON_TILE_ROWS;
  if (form.d_fill != MUON_FILL_FULL) return muon_tiles_above(down, width / MUON_TILE_ROWS);
  return down * ((form.cols + width - 1) / width);
}

/* Neighbours run along the short side, so that the long operand is read from memory once. */
MUON_INLINE muon_tile muon_tile_at(muon_form form, int32_t width, int32_t index) {
  const int32_t down = (form.rows + MUON_TILE_ROWS - 1) / MUON_TILE_ROWS;
  const int32_t across = (form.cols + width - 1) / width;
  int32_t i = form.rows <= form.cols ? index % down : index / across;
  int32_t j = form.rows <= form.cols ? index / down : index % across;
  if (form.d_fill != MUON_FILL_FULL) {
    const int32_t span = width / MUON_TILE_ROWS;
    i = (int32_t)sqrtf((float)(2 * span * index));
    while (muon_tiles_above(i, span) > index) i--;
    j = index - muon_tiles_above(i, span);
  }
  return muon_tile_clip(form, i * MUON_TILE_ROWS, MUON_TILE_ROWS, j * width, width);
}

/* ---- Panels: 64 x 64 halves in shared memory, as TMA writes and wgmma reads them ---- */

enum { MUON_PANEL = 64, MUON_PANEL_BYTES = 2 * MUON_PANEL * MUON_PANEL };

/* The 128-byte swizzle, for a panel that is aligned to 1024 bytes. `inner` runs along memory. */
MUON_INLINE int32_t muon_panel_offset(int32_t outer, int32_t inner) {
  return 128 * outer + ((2 * inner) ^ (outer % 8 * 16));
}

/* The wgmma descriptor of terms [16 step, 16 step + 16) of consecutive panels. They are `across`
 * (PTX's MN-major) if the terms of a sum lie in different lines. Fields count 16 bytes: the address
 * at bit 0, the distance between panels at 16, and between groups of 8 lines at 32. */
MUON_INLINE uint64_t muon_panel_descriptor(uint32_t address, bool across, int32_t step) {
  const uint32_t start = address + (uint32_t)step * (across ? 16 * 128 : 16 * 2);
  const uint32_t leading = across ? MUON_PANEL_BYTES / 16 : 1;
  const uint64_t swizzle_128 = 1ULL << 62;
  return ((start & 0x3FFFFU) >> 4 | leading << 16) | (uint64_t)(1024 / 16) << 32 | swizzle_128;
}

/* Where accumulator `i` of a warpgroup's thread belongs in its 64 rows of the output. */
MUON_INLINE int32_t muon_fragment_row(int32_t thread, int32_t i) {
  return thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
}

MUON_INLINE int32_t muon_fragment_col(int32_t thread, int32_t i) {
  return i / 4 * 8 + thread % 4 * 2 + i % 2;
}

/* ---- Patches: 64 x 64 floats in shared memory, on their way out ---- */

enum { MUON_PATCH = 64, MUON_PATCH_THREADS = 128 };

/* Keeps aligned runs of four together, and is free of bank conflicts for fragments, for rows and
 * for columns. */
MUON_INLINE int32_t muon_patch_index(int32_t row, int32_t col) {
  return MUON_PATCH * row + (col ^ (((col >> 5) ^ (row >> 3) ^ ((row & 3) << 1)) << 2));
}

/* ---- High and low halves ---- */

/* The power of two that takes `bound` into [2^13, 2^14). */
MUON_INLINE float muon_split_scale(float bound) {
  int exponent = 0;
  frexpf(bound, &exponent);
  return ldexpf(1, 14 - (exponent < -40 ? -40 : exponent));
}

#endif
