#include "sampling-shortlist.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <unordered_map>
#include <unordered_set>
#include <utility>

using token_list = std::vector<llama_token_data>;

// A grammar tests about this many of the best tokens first, and then this many times more each round.
// The bounds of those bands come from one logit in so many.
static constexpr size_t FIRST_BAND  = 512;
static constexpr size_t BAND_GROWTH = 3;
static constexpr int    SAMPLE_STEP = 64;

static void apply(llama_sampler * sampler, token_list & tokens) {
    llama_token_data_array array = { tokens.data(), tokens.size(), -1, false };
    llama_sampler_apply(sampler, &array);
}

static bool is_allowed(const llama_token_data & token) {
    return token.logit > -INFINITY;
}

// Returns how many biases there are, or -1 if one raises a logit. Among candidates the sampler adds only the first bias of a token.
static int count_lowering_biases(const common_params_sampling & params, const llama_vocab * vocab) {
    std::vector<llama_logit_bias> biases = params.logit_bias;

    int32_t n_suppressed = 0;
    const llama_token * suppressed = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    for (int32_t i = 0; i < n_suppressed; ++i) {
        biases.push_back({ suppressed[i], -INFINITY });
    }

    std::unordered_map<llama_token, float> first;
    for (const llama_logit_bias & each : biases) {
        const auto [it, is_first] = first.emplace(each.token, each.bias);
        if (!(each.bias <= 0.0f) || each.token < 0 || (!is_first && it->second > -INFINITY)) {
            return -1;
        }
    }
    return biases.size();
}

// Whether the stage treats each token on its own, and leaves none above where it puts a token that it does not know.
static bool only_lowers(common_sampler_type stage, const common_params_sampling & params) {
    switch (stage) {
        case COMMON_SAMPLER_TYPE_PENALTIES:   return params.penalty_repeat >= 1.0f && params.penalty_freq >= 0.0f && params.penalty_present >= 0.0f;
        case COMMON_SAMPLER_TYPE_DRY:         return params.dry_multiplier >= 0.0f;
        case COMMON_SAMPLER_TYPE_TEMPERATURE: return params.temp > 0.0f && params.dynatemp_range <= 0.0f;
        // The others, only while they are off.
        case COMMON_SAMPLER_TYPE_TOP_K:       return params.top_k <= 0;
        case COMMON_SAMPLER_TYPE_TOP_P:       return params.top_p >= 1.0f;
        case COMMON_SAMPLER_TYPE_MIN_P:       return params.min_p <= 0.0f;
        case COMMON_SAMPLER_TYPE_TYPICAL_P:   return params.typ_p >= 1.0f;
        case COMMON_SAMPLER_TYPE_TOP_N_SIGMA: return params.top_n_sigma <= 0.0f;
        case COMMON_SAMPLER_TYPE_XTC:         return params.xtc_probability <= 0.0f;
        default:                              return false;
    }
}

void common_shortlist::find_cutoff(const common_params_sampling & params, const llama_vocab * vocab) {
    searched = true;

    const int n_biases = count_lowering_biases(params, vocab);
    if (params.mirostat != 0 || n_biases < 0) {
        return;
    }

    // common_sampler_init puts the biases first, and then a sampler for each stage.
    int place = n_biases > 0;
    for (const common_sampler_type stage : params.samplers) {
        const bool is_top_k = stage == COMMON_SAMPLER_TYPE_TOP_K && params.top_k > 0;
        const bool is_min_p = stage == COMMON_SAMPLER_TYPE_MIN_P && params.min_p > 0.0f && params.min_p <= 1.0f;
        if (is_top_k || is_min_p) {
            cutoff = place;
            n_kept = is_top_k ? params.top_k : std::max<size_t>(params.min_keep, 1);
            min_p  = is_top_k ? 0.0f : params.min_p;
        }
        if (is_top_k || is_min_p || !only_lowers(stage, params)) {
            return;
        }
        ++place;
    }
}

common_shortlist::coverage common_shortlist::cover(token_list allowed, float bound, const samplers & smpl) const {
    // The last token stands for all that are missing. These stages keep the order of tokens, and change no state.
    allowed.push_back({ LLAMA_TOKEN_NULL, bound, 0.0f });
    apply(smpl.budget, allowed);
    for (int i = 0; i < cutoff; ++i) {
        apply(llama_sampler_chain_get(smpl.chain, i), allowed);
    }

    const float missing = allowed.back().logit;

    std::vector<float> above;
    for (const llama_token_data & token : allowed) {
        if (token.logit > missing) {
            above.push_back(token.logit);
        }
    }

    // The host's sort leaves equal logits in an order that depends on all of the row. The first that it drops counts too.
    const auto ranked = above.begin() + std::min(n_kept + 1, above.size());
    std::partial_sort(above.begin(), ranked, above.end(), std::greater<float>());
    if (std::adjacent_find(above.begin(), ranked) != ranked) {
        return coverage::TIED;
    }
    return above.size() >= n_kept && (min_p == 0.0f || missing < above[0] + logf(min_p)) ? coverage::ENOUGH : coverage::SHORT;
}

bool common_shortlist::extend(token_list & candidates, token_list & allowed, float least, const float * row, int n_vocab, const samplers & smpl) const {
    std::vector<float> sample;
    for (int id = 0; id < n_vocab; id += SAMPLE_STEP) {
        sample.push_back(std::isnan(row[id]) ? -INFINITY : row[id]);
    }
    std::unordered_set<llama_token> listed;
    for (const llama_token_data & token : candidates) {
        listed.insert(token.id);
    }

    // A band is the tokens above its bound, and not above the last one's.
    float bound = least;
    for (size_t rank = FIRST_BAND/SAMPLE_STEP; bound > -INFINITY; rank *= BAND_GROWTH) {
        const float top = std::exchange(bound, -INFINITY);
        if (rank < sample.size()) {
            std::nth_element(sample.begin(), sample.begin() + rank, sample.end(), std::greater<float>());
            bound = std::min(top, sample[rank]);
        }

        token_list band;
        for (llama_token id = 0; id < n_vocab; ++id) {
            if (row[id] <= bound) {
                continue;
            }
            if (std::isnan(row[id])) {
                return false;
            }
            if (row[id] <= top && !(row[id] == least && listed.count(id))) {
                band.push_back({ id, row[id], 0.0f });
            }
        }
        apply(smpl.grammar, band);
        std::copy_if(band.begin(), band.end(), std::back_inserter(candidates), is_allowed);
        std::copy_if(band.begin(), band.end(), std::back_inserter(allowed),    is_allowed);

        const coverage found = cover(allowed, bound, smpl);
        if (found != coverage::SHORT) {
            return found == coverage::ENOUGH;
        }
    }
    return std::any_of(allowed.begin(), allowed.end(), is_allowed);
}

bool common_shortlist::fill(token_list & candidates, llama_context * ctx, int idx, const common_params_sampling & params, const samplers & smpl) {
    const llama_shortlist list = params.backend_sampling ? llama_get_shortlist_ith(ctx, idx) : llama_shortlist{};
    if (list.size == 0) {
        return false;
    }

    const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(ctx));
    if (!searched) {
        find_cutoff(params, vocab);
    }
    if (cutoff < 0 || n_kept >= (size_t) list.size || std::any_of(list.logits, list.logits + list.size, [](float logit) { return std::isnan(logit); })) {
        return false;
    }

    candidates.resize(list.size);
    for (int32_t i = 0; i < list.size; ++i) {
        candidates[i] = { list.ids[i], list.logits[i], 0.0f };
    }

    token_list allowed = candidates;
    apply(smpl.grammar, allowed);

    const float    least = *std::min_element(list.logits, list.logits + list.size);
    const coverage found = cover(allowed, least, smpl);
    if (found == coverage::TIED) {
        return false;
    }
    if (found == coverage::SHORT && !(smpl.grammar && extend(candidates, allowed, least, llama_get_logits_ith(ctx, idx), llama_vocab_n_tokens(vocab), smpl))) {
        return false;
    }

    // A draw after min-p alone goes by the order of the row.
    std::sort(candidates.begin(), candidates.end(), [](const auto & a, const auto & b) { return a.id < b.id; });
    return true;
}

token_list common_shortlist_probabilities(llama_context * ctx, int idx, size_t n, llama_token drawn) {
    const llama_shortlist list = llama_get_shortlist_ith(ctx, idx);
    if (!list.probs || n >= (size_t) list.size || std::count(list.ids, list.ids + list.size, drawn) == 0 ||
            std::any_of(list.probs, list.probs + list.size, [](float p) { return std::isnan(p); })) {
        return {};
    }

    token_list tokens(list.size);
    for (int32_t i = 0; i < list.size; ++i) {
        tokens[i] = { list.ids[i], list.logits[i], list.probs[i] };
    }
    const auto ranked = tokens.begin() + n + 1;
    std::partial_sort(tokens.begin(), ranked, tokens.end(), [](const auto & a, const auto & b) { return a.logit > b.logit; });

    const bool tied = std::adjacent_find(tokens.begin(), ranked, [](const auto & a, const auto & b) { return a.logit == b.logit; }) != ranked;
    return tied ? token_list() : tokens;
}
