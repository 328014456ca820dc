#pragma once

// Samples all the sequences that have a common chain in one subgraph. Their settings are inputs of the graph, not a part of it.

#include "llama-sampler-common.h"

#include "ggml-cpp.h"

#include <map>
#include <vector>

class  llm_graph_result;
struct llama_ubatch;

class llama_sampler_batch {
public:
    using sampler_map = std::map<llama_seq_id, llama_sampler *>;

    // The context's buffers of results. Those of candidates have n_vocab elements a row.
    struct outputs {
        llama_token * sampled;
        llama_token * candidates;
        float       * logits;
        float       * probs;
        uint32_t    * candidates_count;
        uint32_t    * logits_count;
        uint32_t    * probs_count;
    };

    // Takes over a sequence if its chain is a common one that fits, and else gives it up.
    bool add(llama_seq_id seq_id, const llama_sampler * sampler, int64_t n_vocab, int64_t n_outputs_max);
    void remove(llama_seq_id seq_id) { chains.erase(seq_id); }
    bool has(llama_seq_id seq_id) const { return chains.count(seq_id) > 0; }

    // The samplers that build their own chains.
    sampler_map others(const sampler_map & samplers) const;

    // Sizes the subgraph for the current chains. Returns true if it changed, and graphs must be reserved again.
    bool update();

    uint32_t max_nodes() const;

    // Appends the subgraph, which works on every row of logits. It is computed only if the ubatch has a row for it.
    void build(llm_graph_result * res, const llama_ubatch & ubatch) const;

    // Forgets the last batch, and makes room for the results of the next.
    bool reserve(uint32_t n_outputs, ggml_backend_dev_t device, ggml_backend_sched_t sched);

    // Starts the one copy of a ubatch's results to the host. Its first row is first_row of the batch.
    void fetch(const llm_graph_result * res, const llama_ubatch & ubatch, int64_t first_row, ggml_backend_sched_t sched);

    // Spreads the fetched rows over the context's buffers. The copies must have ended.
    void deliver(const outputs & dst, int64_t n_vocab);

private:
    class graph_input;

    struct graph_shape {
        int32_t k         = 0; // no subgraph if 0
        int32_t n_edits   = 0; // logits a row that bias and penalties may change
        bool    penalties = false;
    };

    // A chain may be freed before its row is delivered.
    struct fetched_row {
        int64_t row;
        int32_t k;
        float   temp;
        bool    has_probs;
    };

    // The chain of each output row, or nullptr.
    std::vector<const llama_common_chain *> rows_of(const llama_ubatch & ubatch) const;
    bool is_used_by(const llama_ubatch & ubatch) const;

    std::map<llama_seq_id, llama_common_chain> chains;

    graph_shape shape;

    ggml_backend_buffer_ptr  buf_results;
    std::vector<fetched_row> fetched;
    int32_t                  fetched_k = 0;
};
