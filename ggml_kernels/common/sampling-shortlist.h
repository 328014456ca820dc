#pragma once

// Gives a chain of samplers a shortlist in place of the whole row, whenever that provably holds every token that the chain would keep.
// The chain itself is the host's, so its tokens, probabilities and random numbers are too.

#include "common.h"

#include "../src/llama-shortlist-api.h"

#include <vector>

// The listed tokens of an output with their probabilities over the whole row, the best n first.
// Empty if that takes the row: when the list has no probabilities, lacks the drawn token, or has a tie among those n.
std::vector<llama_token_data> common_shortlist_probabilities(llama_context * ctx, int idx, size_t n, llama_token drawn);

class common_shortlist {
public:
    // The samplers that will see the candidates, in this order. The first two may be null.
    struct samplers {
        llama_sampler * budget;
        llama_sampler * grammar;
        llama_sampler * chain;
    };

    // Sets the candidates of an output, with their raw logits. Returns false if the samplers need the whole row.
    bool fill(std::vector<llama_token_data> & candidates, llama_context * ctx, int idx, const common_params_sampling & params, const samplers & smpl);

private:
    enum class coverage { ENOUGH, SHORT, TIED };

    void find_cutoff(const common_params_sampling & params, const llama_vocab * vocab);

    // Whether the chain would keep only tokens of `allowed`, given that no other has a raw logit above `bound`.
    coverage cover(std::vector<llama_token_data> allowed, float bound, const samplers & smpl) const;

    // Adds the best of the other tokens that the grammar allows, until they cover the chain. None of them is above `least`.
    bool extend(std::vector<llama_token_data> & candidates, std::vector<llama_token_data> & allowed, float least, const float * row, int n_vocab, const samplers & smpl) const;

    // The cutoff is the chain's first top-k or min-p, if no stage before it can raise a logit or depends on other tokens.
    bool   searched = false;
    int    cutoff   = -1; // its place in the chain
    size_t n_kept   = 0;  // at least
    float  min_p    = 0.0f;
};
