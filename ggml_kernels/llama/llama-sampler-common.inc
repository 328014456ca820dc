// Part of llama-sampler.cpp, since the samplers' types are private to it.

#include "llama-sampler-common.h"

float llama_common_chain::draw() const {
    auto * sctx = (llama_sampler_dist *) dist->ctx;

    sctx->n_backend_draws_generated += sctx->backend_transactional;
    return std::uniform_real_distribution<double>(0.0, 1.0)(sctx->backend_transactional ? sctx->rng_backend : sctx->rng);
}

std::optional<llama_common_chain> llama_common_chain_of(const llama_sampler * chain) {
    if (chain->iface != &llama_sampler_chain_i) {
        return std::nullopt;
    }

    std::vector<llama_sampler *> stages;
    for (const auto & entry : ((const llama_sampler_chain *) chain->ctx)->samplers) {
        if (!entry.is_backend) {
            return std::nullopt;
        }
        if (entry.ptr->iface != &llama_sampler_empty_i) {
            stages.push_back(entry.ptr);
        }
    }

    size_t next = 0;
    const auto take = [&](const llama_sampler_i & iface) -> const void * {
        return next < stages.size() && stages[next]->iface == &iface ? stages[next++]->ctx : nullptr;
    };

    llama_common_chain res;
    bool plain = true;

    if (const auto * s = (const llama_sampler_logit_bias *) take(llama_sampler_logit_bias_i)) {
        res.bias = &s->logit_bias;
    }
    if (const auto * s = (const llama_sampler_penalties *) take(llama_sampler_penalties_i)) {
        res.token_counts    = &s->token_count;
        res.penalty_last_n  = s->penalty_last_n;
        res.penalty_repeat  = s->penalty_repeat;
        res.penalty_freq    = s->penalty_freq;
        res.penalty_present = s->penalty_present;
        plain              &= s->penalty_repeat > 0.0f && std::isfinite(s->penalty_repeat);
    }
    if (const auto * s = (const llama_sampler_top_k *) take(llama_sampler_top_k_i)) {
        res.top_k = s->k;
    }
    if (const auto * s = (const llama_sampler_top_p *) take(llama_sampler_top_p_i)) {
        res.top_p = s->p;
        plain    &= s->min_keep <= 1;
    }
    if (const auto * s = (const llama_sampler_min_p *) take(llama_sampler_min_p_i)) {
        res.min_p = s->p;
        plain    &= s->min_keep <= 1 && s->p <= 1.0f;
    }
    if (const auto * s = (const llama_sampler_temp *) take(llama_sampler_temp_i)) {
        res.temp = s->temp;
    } else if (const auto * ext = (const llama_sampler_temp_ext *) take(llama_sampler_temp_ext_i)) {
        res.temp = ext->temp;
        plain   &= ext->delta <= 0.0f;
    }
    if (take(llama_sampler_dist_i)) {
        res.dist = stages[next - 1];
    } else if (!take(llama_sampler_greedy_i)) {
        return std::nullopt;
    }

    return plain && next == stages.size() ? std::optional(res) : std::nullopt;
}
