#pragma once

#include "llama.h"

#include <optional>
#include <unordered_map>
#include <vector>

// A chain of logit bias, penalties, top-k, top-p, min-p and temperature, each at most once and in this order, then a draw or greedy.
// It points into the chain's samplers, so it is valid for as long as the chain is.
struct llama_common_chain {
    const std::vector<llama_logit_bias> *        bias         = nullptr;
    const std::unordered_map<llama_token, int> * token_counts = nullptr;

    int32_t penalty_last_n  = 0;
    float   penalty_repeat  = 1.0f;
    float   penalty_freq    = 0.0f;
    float   penalty_present = 0.0f;

    int32_t top_k = 0;
    float   top_p = 1.0f;
    float   min_p = 0.0f;
    float   temp  = 1.0f;

    llama_sampler * dist = nullptr; // greedy if null

    // Takes the next number in [0, 1] from the generator of dist.
    float draw() const;
};

// Nothing if the chain has another form. Its backend_init must have been called.
std::optional<llama_common_chain> llama_common_chain_of(const llama_sampler * chain);
