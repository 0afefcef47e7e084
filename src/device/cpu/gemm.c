/* One product by oneDNN, version 2 or 3, on the calling thread.
 *
 * fp32 has a BLAS-like call. bf16 has only the matmul primitive, which is made here with its sizes
 * left open. A few primitives then serve all shapes, and no code is generated for a new one. */
#include "device/cpu/cpu.h"

#include <dnnl.h>
#include <stdlib.h>

#define OPEN DNNL_RUNTIME_DIM_VAL

#define DNNL_TRY(call)                                                                             \
  do {                                                                                             \
    const dnnl_status_t result = (call);                                                           \
    if (result != dnnl_success) return result;                                                     \
  } while (0)

/* ---- Where the two versions differ ---- */

#if DNNL_VERSION_MAJOR >= 3
#define ALPHA_ARGUMENT (DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS)
#define describe dnnl_memory_desc_create_with_strides
#define forget dnnl_memory_desc_destroy
#define REFERENCE(description) (description)

static dnnl_status_t plan_matmul(dnnl_engine_t engine, const dnnl_memory_desc_t of[3],
                                 dnnl_primitive_attr_t attributes, dnnl_post_ops_t after, bool adds,
                                 dnnl_primitive_desc_t *plan) {
  DNNL_TRY(dnnl_primitive_attr_set_scales_mask(attributes, DNNL_ARG_WEIGHTS, 0));
  if (adds) DNNL_TRY(dnnl_post_ops_append_sum(after, 1, 0, dnnl_data_type_undef));
  DNNL_TRY(dnnl_primitive_attr_set_post_ops(attributes, after));
  return dnnl_matmul_primitive_desc_create(plan, engine, of[0], of[1], NULL, of[2], attributes);
}
#else
#define ALPHA_ARGUMENT DNNL_ARG_ATTR_OUTPUT_SCALES
#define describe dnnl_memory_desc_init_by_strides
#define forget (void)
#define REFERENCE(description) (&(description))

static dnnl_status_t plan_matmul(dnnl_engine_t engine, const dnnl_memory_desc_t of[3],
                                 dnnl_primitive_attr_t attributes, dnnl_post_ops_t after, bool adds,
                                 dnnl_primitive_desc_t *plan) {
  dnnl_matmul_desc_t matmul;
  DNNL_TRY(dnnl_primitive_attr_set_output_scales(attributes, 1, 0, &DNNL_RUNTIME_F32_VAL));
  if (adds) DNNL_TRY(dnnl_post_ops_append_sum(after, 1));
  DNNL_TRY(dnnl_primitive_attr_set_post_ops(attributes, after));
  DNNL_TRY(dnnl_matmul_desc_init(&matmul, &of[0], &of[1], NULL, &of[2]));
  return dnnl_primitive_desc_create(plan, &matmul, attributes, engine, NULL);
}
#endif

/* ---- The matmul primitive ---- */

/* A worker's own, each made at its first use. */
struct muon_matmuls {
  dnnl_engine_t engine;
  dnnl_stream_t stream;
  float alpha;
  dnnl_memory_t alpha_memory;
  dnnl_primitive_t primitives[2][2][2]; /* a is transposed, b is transposed, c is added to */
};

typedef struct operand {
  void *data;
  dnnl_data_type_t type;
  dnnl_dims_t sizes;
  dnnl_dims_t strides;
} operand;

static dnnl_status_t wrap(dnnl_engine_t engine, int dims, const operand *o, dnnl_memory_t *memory) {
  dnnl_memory_desc_t description;
  DNNL_TRY(describe(&description, dims, o->sizes, o->type, o->strides));
  const dnnl_status_t status = dnnl_memory_create(memory, REFERENCE(description), engine, o->data);
  forget(description);
  return status;
}

static dnnl_status_t make_primitive(struct muon_matmuls *m, const operand operands[3], bool adds,
                                    dnnl_primitive_t *primitive) {
  if (!m->engine) DNNL_TRY(dnnl_engine_create(&m->engine, dnnl_cpu, 0));
  if (!m->stream) DNNL_TRY(dnnl_stream_create(&m->stream, m->engine, dnnl_stream_default_flags));
  if (!m->alpha_memory)
    DNNL_TRY(wrap(m->engine, 1, &(operand){&m->alpha, dnnl_f32, {1}, {1}}, &m->alpha_memory));
  dnnl_memory_desc_t descriptions[3] = {0};
  dnnl_primitive_attr_t attributes = NULL;
  dnnl_post_ops_t after = NULL;
  dnnl_primitive_desc_t plan = NULL;
  dnnl_status_t status = dnnl_primitive_attr_create(&attributes);
  if (!status) status = dnnl_post_ops_create(&after);
  for (int i = 0; i < 3 && !status; i++) {
    const bool by_rows = operands[i].strides[1] == 1;
    status = describe(&descriptions[i], 2, (dnnl_dims_t){OPEN, OPEN}, operands[i].type,
                      (dnnl_dims_t){by_rows ? OPEN : 1, by_rows ? 1 : OPEN});
  }
  if (!status) status = plan_matmul(m->engine, descriptions, attributes, after, adds, &plan);
  if (!status) status = dnnl_primitive_create(primitive, plan);
  dnnl_primitive_desc_destroy(plan);
  dnnl_post_ops_destroy(after);
  dnnl_primitive_attr_destroy(attributes);
  for (int i = 0; i < 3; i++) forget(descriptions[i]);
  return status;
}

static dnnl_status_t matmul(struct muon_matmuls *m, const operand operands[3], float alpha,
                            bool adds) {
  dnnl_primitive_t *primitive =
      &m->primitives[operands[0].strides[1] != 1][operands[1].strides[1] != 1][adds];
  if (!*primitive) DNNL_TRY(make_primitive(m, operands, adds, primitive));
  m->alpha = alpha;
  dnnl_exec_arg_t arguments[] = {
      {DNNL_ARG_SRC}, {DNNL_ARG_WEIGHTS}, {DNNL_ARG_DST}, {ALPHA_ARGUMENT, m->alpha_memory}};
  dnnl_status_t status = dnnl_success;
  for (int i = 0; i < 3 && !status; i++)
    status = wrap(m->engine, 2, &operands[i], &arguments[i].memory);
  if (!status) status = dnnl_primitive_execute(*primitive, m->stream, 4, arguments);
  if (!status) status = dnnl_stream_wait(m->stream);
  for (int i = 0; i < 3; i++) dnnl_memory_destroy(arguments[i].memory);
  return status;
}

void muon_matmuls_destroy(struct muon_matmuls *m) {
  if (!m) return;
  for (int i = 0; i < 8; i++) dnnl_primitive_destroy(m->primitives[i / 4][i / 2 % 2][i % 2]);
  dnnl_memory_destroy(m->alpha_memory);
  if (m->stream) dnnl_stream_destroy(m->stream);
  if (m->engine) dnnl_engine_destroy(m->engine);
  free(m);
}

/* Each instruction set's constant has the bits of those that it contains. */
static bool has(unsigned needed) {
  return ((unsigned)dnnl_get_effective_cpu_isa() & needed) == needed;
}

bool muon_cpu_has_vnni(void) { return has(dnnl_cpu_isa_avx512_core_vnni); }
bool muon_cpu_has_bf16(void) { return has(dnnl_cpu_isa_avx512_core_bf16); }
bool muon_cpu_has_amx(void) { return has(dnnl_cpu_isa_avx512_core_amx); }

muon_status muon_gemm(muon_cpu *worker, int64_t m, int64_t n, int64_t k, float alpha,
                      const muon_view *a, const muon_view *b, bool adds, float *c, int64_t ldc) {
  dnnl_status_t status;
  if (a->type == MUON_F32) {
    status = dnnl_sgemm(a->col_stride == 1 ? 'N' : 'T', b->col_stride == 1 ? 'N' : 'T', m, n, k,
                        alpha, a->data, a->row_stride * a->col_stride, b->data,
                        b->row_stride * b->col_stride, adds ? 1 : 0, c, ldc);
  } else {
    const operand operands[3] = {{a->data, dnnl_bf16, {m, k}, {a->row_stride, a->col_stride}},
                                 {b->data, dnnl_bf16, {k, n}, {b->row_stride, b->col_stride}},
                                 {c, dnnl_f32, {m, n}, {ldc, 1}}};
    if (!worker->matmuls) MUON_NEW(worker->matmuls, 1);
    status = matmul(worker->matmuls, operands, alpha, adds);
  }
  MUON_CHECK(status == dnnl_success,
             status == dnnl_out_of_memory ? MUON_ERROR_MEMORY : MUON_ERROR_DEVICE,
             "oneDNN failed with status %d on a %ld x %ld x %ld product", (int)status, m, n, k);
  return MUON_OK;
}
