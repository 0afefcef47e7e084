/* The arithmetic of QK-clip: which factor a group of heads takes, and where its rows lie. See
 * muonshard/qk_clip.h for the rule, and optimizer/qk_clip.c for the call that applies it. */
#ifndef MUON_RULE_QK_CLIP_H
#define MUON_RULE_QK_CLIP_H

#include "base/box.h"

/* Gamma, from the largest logits of a group's heads. None is NaN or +infinity. */
double muon_qk_gamma(const float *logits, int32_t heads, double threshold);
/* What the part's weights are multiplied by. It is never 0. */
float muon_qk_factor(muon_qk_part part, double gamma, double alpha);

/* Fills in the defaults of `rows`, and refuses rows that do not fit the parameter. */
muon_status muon_qk_rows_resolve(const muon_parameter *parameter, int32_t groups,
                                 muon_qk_rows *rows);
/* A group's elements in the whole parameter. `rows` are resolved. */
muon_box muon_qk_rows_box(const muon_parameter *parameter, const muon_qk_rows *rows, int32_t group);

#endif
