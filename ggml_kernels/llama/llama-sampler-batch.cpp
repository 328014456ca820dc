#include "llama-sampler-batch.h"

#include "llama-batch.h"
#include "llama-graph.h"

#include "ggml-sample.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iterator>

// Stands for "just above 0" where ggml_sample_settings excludes 0. A GPU may flush much smaller numbers.
static constexpr float TINY = 1e-30f;

// A subgraph that is up to this many times too large is kept, since a new one costs a reserve.
static constexpr int32_t MAX_SLACK = 4;

// Room for this many penalized tokens is made at once, and for more as they come.
static constexpr int32_t MIN_PENALIZED = 64;

static constexpr uint32_t MAX_EDIT_TENSORS = 32;

static int64_t result_size(int32_t k) {
    return 2*k + 1;
}

static ggml_sample_settings draw_settings(const llama_common_chain & chain) {
    // A logit at the threshold of min-p stays, and one of -inf never does.
    const float min_logit = chain.min_p > 0.0f ? std::nextafter(logf(chain.min_p), -INFINITY) : -0.5f*GGML_SAMPLE_MAX_LOGIT;
    return {
        /*.top_k       =*/ (float) chain.top_k,
        /*.top_p       =*/ chain.top_p < 1.0f ? std::max(TINY, chain.top_p) : 2.0f,
        /*.min_logit   =*/ std::min(-TINY, min_logit),
        /*.temperature =*/ chain.temp,
        /*.uniform     =*/ std::max(TINY, chain.dist ? chain.draw() : 0.0f),
    };
}

class llama_sampler_batch::graph_input : public llm_graph_input_i {
public:
    graph_input(const llama_sampler_batch & owner, bool is_used) : owner(owner), is_used(is_used) {}

    // Changes the logits in place, so that the cost does not depend on the size of the vocabulary.
    ggml_tensor * build_edits(ggml_context * ctx, ggml_tensor * logits) {
        const int64_t n = owner.shape.n_edits*logits->ne[1];

        edit_index = new_input(ctx, GGML_TYPE_I32, n, 1, "sampling_edit_index");
        edit_bias  = new_input(ctx, GGML_TYPE_F32, 1, n, "sampling_edit_bias");

        ggml_tensor * flat = ggml_reshape_2d(ctx, logits, 1, ggml_nelements(logits));
        ggml_tensor * cur  = ggml_add(ctx, ggml_get_rows(ctx, flat, edit_index), edit_bias);

        if (owner.shape.penalties) {
            edit_repeat  = new_input(ctx, GGML_TYPE_F32, 1, n, "sampling_edit_repeat");
            edit_penalty = new_input(ctx, GGML_TYPE_F32, 1, n, "sampling_edit_penalty");

            // One of the two parts is 0, so this rounds as the host's branch on the sign does.
            ggml_tensor * positive = ggml_div(ctx, ggml_relu(ctx, cur), edit_repeat);
            ggml_tensor * negative = ggml_mul(ctx, ggml_relu(ctx, ggml_neg(ctx, cur)), edit_repeat);
            cur = ggml_sub(ctx, ggml_sub(ctx, positive, negative), edit_penalty);
        }
        return ggml_reshape(ctx, ggml_set_rows(ctx, flat, cur, edit_index), logits);
    }

    void build(ggml_context * ctx, ggml_tensor * logits) {
        n_vocab  = logits->ne[0];
        settings = new_input(ctx, GGML_TYPE_F32, sizeof(ggml_sample_settings)/sizeof(float), logits->ne[1], "sampling_settings");

        if (owner.shape.n_edits > 0) {
            logits = build_edits(ctx, logits);
        }
        result = ggml_sample_tail(ctx, logits, ggml_top_k(ctx, logits, owner.shape.k), settings);
        ggml_set_name(result, "sampling_result");
        ggml_set_output(result);
    }

    void set_input(const llama_ubatch * ubatch) override {
        if (!is_used) {
            return;
        }
        const auto rows = owner.rows_of(*ubatch);

        std::vector<ggml_sample_settings> values(settings->ne[1], { 1.0f, 2.0f, -TINY, 1.0f, TINY });
        for (size_t row = 0; row < rows.size(); ++row) {
            if (rows[row]) {
                values.at(row) = draw_settings(*rows[row]);
            }
        }
        ggml_backend_tensor_set(settings, values.data(), 0, ggml_nbytes(settings));

        if (edit_index) {
            set_edits(rows);
        }
    }

    // A change of the shape discards all graphs by itself.
    bool can_reuse(const llm_graph_params & params) override {
        return is_used == owner.is_used_by(params.ubatch);
    }

    const llama_sampler_batch & owner;
    const bool                  is_used;

    ggml_tensor * result = nullptr; // F32 [2*k + 1, n_outputs]

private:
    struct edit {
        int32_t index;
        float   bias    = 0.0f;
        float   repeat  = 1.0f;
        float   penalty = 0.0f;
    };

    static ggml_tensor * new_input(ggml_context * ctx, ggml_type type, int64_t ne0, int64_t ne1, const char * name) {
        ggml_tensor * t = ggml_set_name(ggml_new_tensor_2d(ctx, type, ne0, ne1), name);
        ggml_set_input(t);
        return t;
    }

    template <typename T>
    static void set_field(ggml_tensor * t, const std::vector<edit> & edits, T edit::* field) {
        if (t) {
            std::vector<T> values(edits.size());
            std::transform(edits.begin(), edits.end(), values.begin(), [&](const edit & e) { return e.*field; });
            ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
        }
    }

    // Each logit gets one edit. Like the host, this adds up the biases of a token and passes over ids outside the vocabulary.
    void add_edits(const llama_common_chain & chain, int64_t row, std::vector<edit> & edits) const {
        const auto is_valid = [&](llama_token token) { return token >= 0 && token < n_vocab; };

        std::unordered_map<llama_token, size_t> biased;
        if (chain.bias) {
            for (const llama_logit_bias & lb : *chain.bias) {
                if (is_valid(lb.token)) {
                    const auto [it, is_new] = biased.try_emplace(lb.token, edits.size());
                    (is_new ? edits.emplace_back(edit{ (int32_t) (row*n_vocab + lb.token) }) : edits[it->second]).bias += lb.bias;
                }
            }
        }
        if (chain.token_counts) {
            for (const auto & [token, count] : *chain.token_counts) {
                if (is_valid(token)) {
                    const auto it = biased.find(token);
                    edit & e  = it == biased.end() ? edits.emplace_back(edit{ (int32_t) (row*n_vocab + token) }) : edits[it->second];
                    e.repeat  = chain.penalty_repeat;
                    e.penalty = count*chain.penalty_freq + chain.penalty_present;
                }
            }
        }
    }

    void set_edits(const std::vector<const llama_common_chain *> & rows) {
        std::vector<edit> edits;
        for (size_t row = 0; row < rows.size(); ++row) {
            if (rows[row]) {
                add_edits(*rows[row], row, edits);
            }
        }

        // Repeats of one edit all store the same value.
        GGML_ASSERT((int64_t) edits.size() <= edit_index->ne[0]);
        const edit padding = edits.empty() ? edit{ 0 } : edits.front();
        edits.resize(edit_index->ne[0], padding);

        set_field(edit_index,   edits, &edit::index);
        set_field(edit_bias,    edits, &edit::bias);
        set_field(edit_repeat,  edits, &edit::repeat);
        set_field(edit_penalty, edits, &edit::penalty);
    }

    int64_t n_vocab = 0;

    ggml_tensor * settings     = nullptr; // F32 [5, n_outputs]
    ggml_tensor * edit_index   = nullptr; // I32 [n_edits*n_outputs], into all the logits as one vector
    ggml_tensor * edit_bias    = nullptr; // F32 [1, n_edits*n_outputs], as are the next two
    ggml_tensor * edit_repeat  = nullptr;
    ggml_tensor * edit_penalty = nullptr;
};

bool llama_sampler_batch::add(llama_seq_id seq_id, const llama_sampler * sampler, int64_t n_vocab, int64_t n_outputs_max) {
    static const bool legacy = [] {
        const char * value = getenv("GGML_CUDA_SAMPLING_LEGACY");
        return value != nullptr && atoi(value) != 0;
    }();

    remove(seq_id);

    // Ids travel as F32, and the indices of edits as I32.
    auto chain = llama_common_chain_of(sampler);
    if (legacy || !chain || n_vocab > 1 << 24 || n_vocab*n_outputs_max > INT32_MAX) {
        return false;
    }

    chain->top_k = chain->top_k > 0 ? std::min<int64_t>(chain->top_k, n_vocab) : INT32_MAX;
    if (chain->temp <= 0.0f || (!chain->dist && chain->top_k > GGML_SAMPLE_MAX_K)) {
        chain->top_k = 1;
    }
    if (chain->top_k > GGML_SAMPLE_MAX_K) {
        return false;
    }
    chain->temp = chain->temp > 0.0f ? std::clamp(chain->temp, TINY, 1.0f/TINY) : 1.0f;

    chains.emplace(seq_id, *chain);
    return true;
}

llama_sampler_batch::sampler_map llama_sampler_batch::others(const sampler_map & samplers) const {
    sampler_map res;
    std::copy_if(samplers.begin(), samplers.end(), std::inserter(res, res.end()), [&](const auto & entry) { return !has(entry.first); });
    return res;
}

bool llama_sampler_batch::update() {
    graph_shape need;
    for (const auto & [seq_id, chain] : chains) {
        const int32_t n_biased    = chain.bias         ? chain.bias->size()         : 0;
        const int32_t n_penalized = chain.token_counts ? chain.token_counts->size() : 0;

        need.k          = std::max(need.k, chain.top_k);
        need.n_edits    = std::max(need.n_edits, n_biased + std::max(n_penalized, std::min(chain.penalty_last_n, MIN_PENALIZED)));
        need.penalties |= chain.token_counts != nullptr;
    }

    const auto fits = [](int64_t have, int64_t needed) { return needed <= have && have <= MAX_SLACK*needed; };
    if (fits(shape.k, need.k) && fits(shape.n_edits, need.n_edits) && shape.penalties == need.penalties) {
        return false;
    }

    shape = need;
    if (need.penalties) {
        shape.n_edits *= 2;
    }
    return true;
}

uint32_t llama_sampler_batch::max_nodes() const {
    return shape.k > 0 ? GGML_SAMPLE_TAIL_TENSORS + MAX_EDIT_TENSORS : 0;
}

std::vector<const llama_common_chain *> llama_sampler_batch::rows_of(const llama_ubatch & ubatch) const {
    std::vector<const llama_common_chain *> rows;
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        if (ubatch.output[i]) {
            const auto it = chains.find(ubatch.seq_id[i][0]);
            rows.push_back(it == chains.end() ? nullptr : &it->second);
        }
    }
    return rows;
}

bool llama_sampler_batch::is_used_by(const llama_ubatch & ubatch) const {
    const auto rows = rows_of(ubatch);
    return std::any_of(rows.begin(), rows.end(), [](const auto * chain) { return chain != nullptr; });
}

void llama_sampler_batch::build(llm_graph_result * res, const llama_ubatch & ubatch) const {
    if (shape.k == 0 || !res->t_logits) {
        return;
    }

    auto inp = std::make_unique<graph_input>(*this, is_used_by(ubatch));
    inp->build(res->get_ctx(), res->t_logits);

    ggml_tensor * outs[] = { res->t_logits, inp->result };
    ggml_build_forward_select(res->get_gf(), outs, 2, inp->is_used);

    res->add_input(std::move(inp));
}

bool llama_sampler_batch::reserve(uint32_t n_outputs, ggml_backend_dev_t device, ggml_backend_sched_t sched) {
    fetched.clear();
    fetched_k = shape.k;

    const size_t size = n_outputs*result_size(shape.k)*sizeof(float);
    if (shape.k == 0 || (buf_results && ggml_backend_buffer_get_size(buf_results.get()) >= size)) {
        return true;
    }

    // A copy into the old buffer may be under way.
    ggml_backend_sched_synchronize(sched);

    ggml_backend_buffer_type_t pinned = device ? ggml_backend_dev_host_buffer_type(device) : nullptr;
    buf_results.reset(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), size));
    return buf_results != nullptr;
}

void llama_sampler_batch::fetch(const llm_graph_result * res, const llama_ubatch & ubatch, int64_t first_row, ggml_backend_sched_t sched) {
    // build adds the last input.
    const auto * inp = res->inputs.empty() ? nullptr : dynamic_cast<const graph_input *>(res->inputs.back().get());
    if (!inp || !inp->is_used) {
        return;
    }

    const auto   rows   = rows_of(ubatch);
    const size_t offset = first_row*inp->result->nb[1];
    const size_t size   = rows.size()*inp->result->nb[1];
    GGML_ASSERT(offset + size <= ggml_backend_buffer_get_size(buf_results.get()));

    char * base = (char *) ggml_backend_buffer_get_base(buf_results.get());
    ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(sched, inp->result), inp->result, base + offset, 0, size);

    int64_t row = first_row;
    for (const llama_common_chain * chain : rows) {
        if (chain) {
            fetched.push_back({ row, chain->top_k, chain->temp, chain->dist != nullptr });
        }
        ++row;
    }
}

void llama_sampler_batch::deliver(const outputs & dst, int64_t n_vocab) {
    for (const fetched_row & f : fetched) {
        const float * ids    = (const float *) ggml_backend_buffer_get_base(buf_results.get()) + f.row*result_size(fetched_k);
        const float * logits = ids + fetched_k;
        const int64_t first  = f.row*n_vocab;

        dst.sampled         [f.row] = (llama_token) logits[fetched_k];
        dst.candidates_count[f.row] = f.k;
        dst.logits_count    [f.row] = f.k;
        dst.probs_count     [f.row] = f.has_probs ? f.k : 0;

        float sum = 0.0f;
        for (int32_t i = 0; i < f.k; ++i) {
            dst.candidates[first + i] = (llama_token) ids[i];
            dst.logits    [first + i] = logits[i]/f.temp;
            dst.probs     [first + i] = expf((logits[i] - logits[0])/f.temp);
            sum += dst.probs[first + i];
        }
        for (int32_t i = 0; i < f.k; ++i) {
            dst.probs[first + i] /= sum;
        }
    }
    fetched.clear();
}
