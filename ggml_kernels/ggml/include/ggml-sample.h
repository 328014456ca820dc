#pragma once

// Top-k, top-p, min-p, temperature and the draw for many rows of logits, each with its own settings.
// It is built from ordinary ops, in a pattern that does not depend on the sizes, so a backend may run it as one kernel.

#include "ggml.h"

#define GGML_SAMPLE_MAX_K 1024

// Logits are clamped to this magnitude, so that their differences are finite.
#define GGML_SAMPLE_MAX_LOGIT 1e38f

#ifdef __cplusplus
extern "C" {
#endif

    // The filters come before the temperature, and see the logits in descending order, the lower id first among equals.
    struct ggml_sample_settings {
        float top_k;       // keeps this many, at least 1
        float top_p;       // keeps a token if those before it hold less than this share of the top k; above 0, and 2 keeps all
        float min_logit;   // keeps a token if its logit less the best one is above this; below 0
        float temperature; // above 0
        float uniform;     // the draw, in (0, 1]
    };

    // logits:   F32 [n_vocab, n_rows], with n_vocab up to 2^24
    // top:      I32 [k, n_rows], distinct ids in any order, as from ggml_top_k
    // settings: F32 [5, n_rows], a ggml_sample_settings for each row
    // result:   F32 [2*k + 1, n_rows]: the k ids in order, their logits with -inf for those that a filter dropped, and the drawn id
    GGML_API struct ggml_tensor * ggml_sample_tail(
            struct ggml_context * ctx,
            struct ggml_tensor  * logits,
            struct ggml_tensor  * top,
            struct ggml_tensor  * settings);

    // No fewer than the tensors that ggml_sample_tail makes.
    #define GGML_SAMPLE_TAIL_TENSORS 128

#ifdef __cplusplus
}
#endif
