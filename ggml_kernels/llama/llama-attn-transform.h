#pragma once

#include "llama-attn-settings.h"
#include "llama-ext.h"
#include "llama-kv-cache.h"

#include "ggml-attn.h"

#include <set>
#include <string>
#include <vector>

// Transformed attention over one KV cache: the block summaries, which of them are valid, and the lists of the current step.
// A summary depends on the bytes of its cells alone, so only a write to them makes it stale.
// Cells and blocks are numbered across all streams, so unified and separate caches get the same graph.
class llama_attn_transform {
public:
    // turns it on for the memory if the settings ask for it, or logs why it cannot
    static void attach(llama_memory_i * memory, const llama_model & model, const llama_cparams & cparams);

    llama_attn_transform(llama_kv_cache & kv, const llama_attn_settings & settings, uint32_t n_ubatch);
    ~llama_attn_transform();

    // the cache reports its writes
    void invalidate();
    void invalidate(uint32_t stream);
    void invalidate(const llama_kv_cache::slot_info & sinfo);

    // A step begins once ubatches[i] has its cells, and is committed once its graph has run.
    // One that fails is never committed, so the summaries that it should have computed stay stale.
    void begin(const std::vector<llama_ubatch> & ubatches, size_t i);
    void commit();
    void cancel();

    // in place of build_attn_mha; nullptr if this step or this layer stays exact
    ggml_tensor * build(const llm_graph_context & graph, ggml_tensor * q, ggml_tensor * kq_b, ggml_tensor * sinks, float scale, int il);

    llama_attn_transform_stats stats = {};

private:
    class input;

    // what a graph depends on; all 0 for an exact step
    struct shape {
        int64_t n_rows   = 0;
        int64_t n_blocks = 0;
        int32_t budget   = 0;

        bool operator==(const shape & other) const {
            return n_rows == other.n_rows && n_blocks == other.n_blocks && budget == other.budget;
        }
    };

    // the cells that one token sees
    struct token_lists {
        std::vector<int32_t> rows;
        std::vector<int32_t> blocks;

        int32_t budget = 0;
    };

    struct step {
        shape                    dims;
        std::vector<token_lists> tokens;
        std::vector<int32_t>     stale;

        bool has_inputs = false;
    };

    llama_kv_cache & kv;

    const llama_attn_settings settings;
    const uint32_t            n_ubatch;

    ggml_attn_params params;

    std::vector<ggml_tensor *> summaries; // of each layer of the cache
    std::vector<bool>          valid;     // of each block, in valid_layers
    std::set<int32_t>          valid_layers;
    std::vector<int32_t>       seq_cells; // scratch

    step cur;

    bool warned = false;

    int32_t budget_blocks(uint32_t length) const;

    bool is_decode(const std::vector<llama_ubatch> & ubatches, size_t i) const;

    token_lists list_cells(const llama_ubatch & ubatch, uint32_t i);

    // returns the summaries' update and the attention
    std::pair<ggml_tensor *, ggml_tensor *> build_ops(
            ggml_context * ctx, const input & inp, ggml_tensor * summary, ggml_tensor * q, float scale, int32_t ikv) const;

    ggml_tensor * new_summaries(ggml_context * ctx, int32_t ikv) const;

    std::string check_devices();

    void allocate();
};
