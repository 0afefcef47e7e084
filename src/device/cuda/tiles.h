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

MUON_INLINE int64_t muon_least_side(const muon_product *p) {
  return muon_min(muon_min(p->d.rows, p->d.cols), p->a.cols);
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
MUON_INLINE int32_t muon_strip_width(muon_form form, int64_t count, int32_t multiprocessors,
                                     int32_t most_strips) {
  const int64_t side = muon_strips_are_rows(form) ? form.rows : form.cols;
  if (!muon_strips_are_rows(form) && form.b_fill == MUON_FILL_FULL) return (int32_t)side;
  const int64_t area = count * form.rows * form.cols / (form.d_fill == MUON_FILL_FULL ? 1 : 2);
  const int64_t strips =
      muon_max(1, muon_min(most_strips, area / (multiprocessors * 2LL * 128 * 256)));
  return (int32_t)muon_round_up(muon_ceil_div(side, strips), 128);
}

/* The strip that begins at `start`. It is empty past the last one. */
MUON_INLINE muon_tile muon_strip_at(muon_form form, int32_t start, int32_t width) {
  return muon_strips_are_rows(form) ? muon_tile_clip(form, start, width, 0, form.cols)
                                    : muon_tile_clip(form, 0, form.rows, start, width);
}

/* ---- Blocks: a triangle of the output as one batch of small squares ----
 *
 * Every strip reads most of b again, which makes thin strips wait for memory. Blocks run together,
 * and share their operands through the cache. */

MUON_INLINE int64_t muon_triangle(int64_t parts) { return parts * (parts + 1) / 2; }

/* 0 if the form has no such triangle, or if its full product takes only one wave of tiles. */
MUON_INLINE int32_t muon_block_side(muon_form form, int64_t count, int32_t multiprocessors,
                                    int32_t side) {
  const bool triangle = form.d_fill != MUON_FILL_FULL && form.a_fill == MUON_FILL_FULL &&
                        form.b_fill == MUON_FILL_FULL;
  const bool waves = count * form.rows * form.cols > multiprocessors * 128LL * 256;
  return triangle && waves && form.rows >= 2 * side ? side : 0;
}

/* ---- The schedule of the Hopper kernels ---- */

enum { MUON_TILE_ROWS = 128 };

/* The tiles in row `i` of a triangle. */
MUON_INLINE int32_t muon_tiles_in_row(muon_form form, int32_t width, int32_t i) {
  const int32_t end = (i + 1) * MUON_TILE_ROWS;
  return ((end < form.cols ? end : form.cols) + width - 1) / width;
}

/* The tiles of one matrix. `width` is a multiple of 64. */
MUON_INLINE int32_t muon_tile_count(muon_form form, int32_t width) {
  const int32_t down = (form.rows + MUON_TILE_ROWS - 1) / MUON_TILE_ROWS;
  if (form.d_fill == MUON_FILL_FULL) return down * ((form.cols + width - 1) / width);
  int32_t count = 0;
  for (int32_t i = 0; i < down; i++) count += muon_tiles_in_row(form, width, i);
  return count;
}

/* The width whose waves of tiles end soonest. Wide tiles multiply fastest, but a few of them leave
 * multiprocessors idle. Past four waves that no longer matters. */
MUON_INLINE int32_t muon_tile_width(muon_form form, int64_t count, int32_t multiprocessors) {
  const int32_t times[] = {98, 142, 198, 256}; /* relative, for a tile of width 64 to 256 */
  int32_t best = 256;
  int64_t least = times[3] * muon_ceil_div(count * muon_tile_count(form, best), multiprocessors);
  if (least > 4LL * times[3]) return best;
  for (int32_t width = 192; width > 0; width -= 64) {
    const int64_t time = times[width / 64 - 1] *
                         muon_ceil_div(count * muon_tile_count(form, width), multiprocessors);
    if (time < least) least = time, best = width;
  }
  return best;
}

/* Neighbours run along the short side, so that the long operand is read from memory once. With a
 * lower triangular operand, the longest sums come first instead, so that the last wave is short. */
MUON_INLINE muon_tile muon_tile_at(muon_form form, int32_t width, int32_t index) {
  const int32_t down = (form.rows + MUON_TILE_ROWS - 1) / MUON_TILE_ROWS;
  const int32_t across = (form.cols + width - 1) / width;
  const bool downwards =
      form.a_fill != MUON_FILL_LOWER && (form.b_fill == MUON_FILL_LOWER || form.rows <= form.cols);
  int32_t i = downwards ? index % down : index / across;
  int32_t j = downwards ? index / down : index % across;
  if (form.a_fill == MUON_FILL_LOWER) i = down - 1 - i;
  if (form.d_fill != MUON_FILL_FULL) {
    for (i = 0, j = index; j >= muon_tiles_in_row(form, width, i); i++)
      j -= muon_tiles_in_row(form, width, i);
  }
  return muon_tile_clip(form, i * MUON_TILE_ROWS, MUON_TILE_ROWS, j * width, width);
}

/* The columns that a warpgroup's 64 rows need. On the diagonal, the first has 64 fewer. */
MUON_INLINE int32_t muon_warpgroup_cols(muon_form form, muon_tile tile, int32_t group) {
  const int32_t to_diagonal = tile.row + 64 * (group + 1) - tile.col;
  return form.d_fill == MUON_FILL_FULL || tile.cols < to_diagonal ? tile.cols : to_diagonal;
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

/* Where a warp puts the `run`th 16 bytes of a transposed patch. stmatrix writes every other run,
 * and this spreads eight of those over all banks. */
MUON_INLINE int32_t muon_mirror_offset(int32_t run) { return 16 * (run ^ (run >> 3 & 1)); }

/* ---- Patches: 64 x 64 elements of an output, which an epilogue finishes together ---- */

enum { MUON_PATCH = 64, MUON_PATCH_THREADS = 128, MUON_WARP_ROWS = 16 };

/* Of the warp that has the tile's rows from `first` on: how many leading patches lie inside the
 * output and take the short way out. The diagonal's does not if it is masked or gets an identity,
 * and the mirror images of floats have no short way. */
MUON_INLINE int32_t muon_whole_patches(muon_tile tile, int32_t first, muon_fill fill,
                                       muon_dtype type, bool identity) {
  const bool symmetric = fill == MUON_FILL_SYMMETRIC;
  if (first + MUON_WARP_ROWS > tile.rows || (symmetric && type == MUON_F32)) return 0;
  const int32_t to_diagonal = tile.row + first - tile.col;
  /* With a width of 64 or 192, a triangle's tile may begin to the right of the warp's diagonal. */
  if (to_diagonal < 0) return fill == MUON_FILL_FULL ? tile.cols / MUON_PATCH : 0;
  const int32_t wanted = symmetric || identity    ? to_diagonal
                         : fill != MUON_FILL_FULL ? to_diagonal + MUON_PATCH
                                                  : tile.cols;
  return (wanted < tile.cols ? wanted : tile.cols) / MUON_PATCH;
}

/* Where combine.cu keeps a patch's floats in shared memory. Aligned runs of four stay together, and
 * neither rows nor columns have bank conflicts. */
MUON_INLINE int32_t muon_patch_index(int32_t row, int32_t col) {
  return MUON_PATCH * row + (col ^ (((col >> 5) ^ (row >> 3) ^ ((row & 3) << 1)) << 2));
}

/* ---- High and low halves ---- */

MUON_INLINE bool muon_is_bounded(const muon_product *p) {
  return p->a.type == MUON_F32 && p->a_bound > 0 && p->b_bound > 0;
}

/* For cuBLAS, the three products low high + high low + high high are one with three times the
 * terms. The terms go in runs of this many. All small runs come before the large ones, which would
 * otherwise truncate them, and the two kinds go outwards from where they meet. So a strip that
 * leaves out the last terms of a triangular operand, or its first, still has one range. */
enum { MUON_SPLIT_RUN = 128 };

MUON_INLINE int64_t muon_split_depth(int64_t depth) {
  return 3 * muon_round_up(depth, MUON_SPLIT_RUN);
}

MUON_INLINE bool muon_skips_first_terms(muon_form form) {
  return form.a_fill == MUON_FILL_UPPER || form.b_fill == MUON_FILL_LOWER;
}

/* How far a term's run lies from where the kinds meet, in runs. */
MUON_INLINE int32_t muon_split_distance(muon_form form, int32_t term) {
  const int32_t last = (form.depth - 1) / MUON_SPLIT_RUN;
  return muon_skips_first_terms(form) ? last - term / MUON_SPLIT_RUN : term / MUON_SPLIT_RUN;
}

/* Where a term goes in the first small product (`part` 0), the second (1), and the large one (2).
 */
MUON_INLINE int32_t muon_split_place(muon_form form, int32_t term, int32_t part) {
  const int32_t middle = 2 * ((form.depth - 1) / MUON_SPLIT_RUN + 1);
  const int32_t distance = muon_split_distance(form, term);
  const int32_t run = part == 2 ? middle + distance : middle - 2 * distance - 2 + part;
  return run * MUON_SPLIT_RUN + term % MUON_SPLIT_RUN;
}

/* The tile with its terms in the split operands. */
MUON_INLINE muon_tile muon_split_tile(muon_form form, muon_tile tile) {
  const int32_t farthest =
      muon_skips_first_terms(form) ? tile.first_term : tile.first_term + tile.terms - 1;
  tile.first_term = muon_split_place(form, farthest, 0) / MUON_SPLIT_RUN * MUON_SPLIT_RUN;
  tile.terms = 3 * MUON_SPLIT_RUN * (muon_split_distance(form, farthest) + 1);
  return tile;
}

/* Whether any strip of `width` reads this term of a row of a, or else of a column of b. */
MUON_INLINE bool muon_split_is_read(muon_form form, int32_t width, bool of_a, int32_t line,
                                    int32_t term) {
  if (of_a != muon_strips_are_rows(form)) return true;
  const muon_tile tile = muon_split_tile(form, muon_strip_at(form, line / width * width, width));
  return muon_split_place(form, term, 0) >= tile.first_term;
}

/* The power of two that takes `bound` into [2^13, 2^14). */
MUON_INLINE float muon_split_scale(float bound) {
  int exponent = 0;
  frexpf(bound, &exponent);
  return ldexpf(1, 14 - (exponent < -40 ? -40 : exponent));
}

#endif
