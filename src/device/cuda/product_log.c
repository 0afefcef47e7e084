/* What the launch log says of products and their epilogues. */
#include "device/cuda/backend.h"

#include <stdio.h>
#include <stdlib.h>

double muon_epilogue_bytes(const muon_work *work, const muon_epilogue *e,
                           const void *const read_anyway[2]) {
  const bool halved = e->fill == MUON_FILL_LOWER || e->mirror_only;
  double bytes = muon_stack_bytes(work, &e->d, halved ? MUON_FILL_LOWER : MUON_FILL_FULL);
  for (const muon_term *term = e->terms; term < e->terms + e->term_count; term++)
    if (term->stack.data != read_anyway[0] && term->stack.data != read_anyway[1])
      bytes += muon_stack_bytes(work, &term->stack, e->fill);
  return bytes;
}

void muon_product_log(const muon_work *work, const muon_product *p) {
  muon_cuda_log(work->device, (muon_traffic_note){.name = "product"},
                "\"rows\": %ld, \"cols\": %ld, \"depth\": %ld, \"half\": %d, \"triangle\": %d",
                p->d.rows, p->d.cols, p->a.cols, p->a.type == MUON_F16,
                p->d_fill != MUON_FILL_FULL);
}

static bool is_aligned(const muon_stack *stack) {
  return muon_stack_stored(*stack).cols * muon_dtype_bytes(stack->type) % 16 == 0;
}

void muon_library_log(const muon_work *work, const muon_gemm *g, int32_t parts) {
  if (!muon_cuda_logging()) return;
  /* Blocks in one row or column share an operand, and a Gram matrix's two operands are one. */
  const double a = muon_stack_bytes(work, &g->a, MUON_FILL_FULL);
  const double b = muon_stack_bytes(work, &g->b, MUON_FILL_FULL);
  const double d = muon_stack_bytes(work, &g->d, MUON_FILL_FULL) * (g->beta != 0 ? 2 : 1);
  const double bytes =
      parts * (g->a.data == g->b.data ? fmax(a, b) : a + b) + (double)muon_triangle(parts) * d;
  muon_cuda_log(
      work->device, (muon_traffic_note){"cublas", bytes, false},
      "\"kind\": \"library\", \"count\": %ld, \"rows\": %ld, \"cols\": %ld, \"depth\": %ld, "
      "\"half\": %d, \"aligned\": %d",
      work->count * muon_triangle(parts), g->d.rows, g->d.cols, g->a.cols, g->a.type == MUON_F16,
      is_aligned(&g->a) && is_aligned(&g->b) && is_aligned(&g->d));
}

/* Rows, columns, the first warpgroup's columns, terms, and for each output the whole patches of the
 * last warp, which has the most. */
static void list_tiles(FILE *text, muon_form form, int32_t width, const muon_outputs *outputs) {
  fputs("\"tiles\": [", text);
  for (int32_t i = 0; i < muon_tile_count(form, width); i++) {
    const muon_tile t = muon_tile_at(form, width, i);
    const int32_t last = (t.rows - 1) / MUON_WARP_ROWS * MUON_WARP_ROWS;
    fprintf(text, "%s[%d, %d, %d, %d", i ? ", " : "", t.rows, t.cols,
            muon_warpgroup_cols(form, t, 0), t.terms);
    for (const muon_epilogue *e = outputs->each; e < outputs->each + outputs->count; e++)
      fprintf(text, ", %d", muon_whole_patches(t, last, e->fill, e->d.type, e->identity != 0));
    fputs("]", text);
  }
  fputs("]", text);
}

static void list_outputs(FILE *text, const muon_outputs *outputs) {
  fputs("\"outputs\": [", text);
  for (const muon_epilogue *e = outputs->each; e < outputs->each + outputs->count; e++) {
    int32_t singles = 0;
    for (int32_t i = 0; i < e->term_count; i++) singles += e->terms[i].stack.type == MUON_F32;
    fprintf(text, "%s{\"single\": %d, \"single_terms\": %d, \"half_terms\": %d}",
            e == outputs->each ? "" : ", ", e->d.type == MUON_F32, singles,
            e->term_count - singles);
  }
  fputs("], ", text);
}

void muon_hopper_log(const muon_work *work, const char *name, const muon_product *products,
                     int32_t count, int32_t width, bool squares, double carried_bytes) {
  if (!muon_cuda_logging()) return;
  char *list = NULL;
  size_t length = 0;
  FILE *text = open_memstream(&list, &length);
  if (!text) return;
  double bytes = carried_bytes;
  for (const muon_product *p = products; p < products + count; p++) {
    const muon_outputs outputs = muon_outputs_of(work, p, 1);
    fprintf(text, "%s{\"mirrored\": %d, \"squares\": %d, ", p == products ? "" : ", ",
            p->d_fill == MUON_FILL_SYMMETRIC, squares);
    list_outputs(text, &outputs);
    list_tiles(text, muon_form_of(p), width, &outputs);
    fputs("}", text);
    if (p == products || p->a.data != products->a.data)
      bytes += muon_stack_bytes(work, &p->a, p->a_fill);
    if (p->b.data != p->a.data && (p == products || p->b.data != products->b.data))
      bytes += muon_stack_bytes(work, &p->b, p->b_fill);
    for (int32_t i = 0; i < outputs.count; i++)
      bytes += muon_epilogue_bytes(work, &outputs.each[i], (const void *[]){p->a.data, p->b.data});
  }
  fclose(text);
  muon_cuda_log(work->device, (muon_traffic_note){name, bytes, false},
                "\"kind\": \"hopper\", \"count\": %ld, \"products\": [%s]", work->count, list);
  free(list);
}
