#pragma once

// A shortlist is the best logits of one output, chosen on the device. Most chains of samplers need no others.

#include "llama.h"

struct llama_shortlist {
    int32_t             size;   // 0 if the output has none
    const llama_token * ids;    // in no particular order
    const float       * logits; // raw; no other token has a larger one than the least of these
    const float       * probs;  // their softmax over the whole row, or null
};

// False if GGML_CUDA_SHORTLIST_LEGACY or GGML_CUDA_SAMPLING_LEGACY asks for the earlier ways to sample.
LLAMA_API bool llama_shortlist_enabled();

// From now on the context makes shortlists, if its logits are on one GPU, while it has no backend sampler.
// llama_get_logits and llama_get_logits_ith work as before, but copy from the device when they are called.
LLAMA_API void llama_use_shortlists(llama_context * ctx);

// Whether the lists of the next batches are to have probabilities. Those of a ubatch with very many outputs never do.
LLAMA_API void llama_set_shortlist_probs(llama_context * ctx, bool wanted);

// i is as for llama_get_logits_ith. The list is valid until the next batch.
LLAMA_API llama_shortlist llama_get_shortlist_ith(llama_context * ctx, int32_t i);
