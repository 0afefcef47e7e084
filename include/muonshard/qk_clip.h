/* QK-clip: after a step, shrinks the query and key weights of the attention heads whose logits have
 * grown past a threshold. It is the second half of MuonClip, from the Kimi K2 report.
 *
 * Query heads that share a key head form a group; without grouped queries, each head is one. With S
 * the largest logit of a group's heads on any rank, the group has gamma = min(1, threshold / S),
 * and its rows are scaled so that all its logits are multiplied by gamma. Nothing else changes, and
 * nothing is kept from one call to the next. */
#ifndef MUONSHARD_QK_CLIP_H
#define MUONSHARD_QK_CLIP_H

#include <muonshard/muonshard.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MUON_MAX_HEADS 65536     /* of one layer */
#define MUON_MAX_QK_LAYERS 16384 /* on one rank */

typedef enum muon_qk_part {
  MUON_QK_QUERY, /* takes gamma^alpha */
  MUON_QK_KEY,   /* takes gamma^(1 - alpha) */
  /* Takes gamma: queries whose key all groups share, as the rotary ones of latent attention. */
  MUON_QK_ROTARY
} muon_qk_part;

/* Where a weight or a bias has one part of every group. Group g has the `size` indices from
 * start + g period on, along `axis` of the whole parameter. */
typedef struct muon_qk_rows {
  int64_t piece; /* list each of this rank's pieces of the parameter */
  muon_qk_part part;
  int32_t axis; /* of the outputs: 1 for a matrix that is stored as [inputs, outputs] */
  int64_t start;
  int64_t size;   /* 0: the whole axis, divided by the number of groups */
  int64_t period; /* 0: `size` */
  /* Only for a passive piece, such as a bias, whose weight the optimizer does not know. */
  muon_dtype type;
  muon_tensor weight;
} muon_qk_rows;

/* An attention layer. Every rank that saw its logits or holds some of its rows lists it. */
typedef struct muon_qk_layer {
  const char *name; /* by which ranks match their layers */
  int32_t heads;    /* of queries, on all ranks together */
  int32_t kv_heads; /* 0: `heads`. Head h is in group h / (heads / kv_heads). */
  /* Host memory, one per head. The caller gives the largest logit that this rank saw since the last
   * step, with the softmax's scale, or -INFINITY for a head that it did not see. A value that is
   * not finite counts as that. The call replaces each with the largest on any rank. */
  float *logits;
  const muon_qk_rows *rows;
  int64_t row_count;
} muon_qk_layer;

/* Start from MUON_QK_CLIP_INIT. Trainers must agree on `threshold` and `alpha`. */
typedef struct muon_qk_clip_args {
  const muon_qk_layer *layers;
  int64_t layer_count; /* may be 0, as on a pipeline stage without attention */
  double threshold;    /* positive; INFINITY only finds the largest logits */
  double alpha;        /* the queries' share of the factor, in [0, 1] */
  void *stream;
} muon_qk_clip_args;

#define MUON_QK_CLIP_INIT                                                                          \
  { .threshold = 100, .alpha = 0.5 }

/* Over the layers of all ranks. */
typedef struct muon_qk_report {
  double max_logit; /* before the clip; -INFINITY if no rank saw one */
  int64_t heads;
  int64_t clipped_heads; /* those of the groups that were scaled */
} muon_qk_report;

/* Collective, after a step that was not skipped. It does not wait for service ranks, which may
 * still be at work on a delayed update. 16-bit weights are rounded stochastically, and replicas
 * stay equal. Holders of a parameter that list different rows of it are refused. `report` may be
 * NULL. */
MUON_API muon_status muon_qk_clip(muon_optimizer *optimizer, const muon_qk_clip_args *args,
                                  muon_qk_report *report);

#ifdef __cplusplus
}
#endif

#endif
