#pragma once

// Brings only the best logits of each output to the host. A whole row stays on the device until someone asks for it.

#include "llama-shortlist-api.h"

#include "ggml-cpp.h"

#include <vector>

class llm_graph_result;

class llama_shortlists {
public:
    // Twice the largest top-k that models recommend, which leaves room for tokens that penalties push down.
    static constexpr int32_t LENGTH = 128;

    static constexpr uint32_t MAX_NODES = 8;

    // A softmax takes as much memory as the logits, and no reserved graph has room for it.
    static constexpr int64_t MAX_PROB_OUTPUTS = 64;

    bool enabled    = false;
    bool with_probs = false;

    // Appends the selection to a graph that has logits.
    void build(llm_graph_result * res) const;

    // Forgets the last batch, and makes room for the next.
    bool reserve(uint32_t n_outputs, ggml_backend_dev_t device, ggml_backend_sched_t sched);

    // Starts the copies of a ubatch's lists. Its first row is first_row of the batch, whose whole rows belong in host_logits.
    // Returns false if the graph has no lists.
    bool fetch(const llm_graph_result * res, int64_t first_row, float * host_logits, ggml_backend_sched_t sched);

    // Starts the copies of the rows that are still on the device. It must come before anything that reuses the graph or its memory.
    void fetch_rows();

    // These wait for the device.
    void require_rows();
    void require_row(int64_t row);

    // Returns whether the host has either row, and so has to swap them too.
    bool swap_rows(size_t row0, size_t row1);

    llama_shortlist get(int64_t row) const;

private:
    class graph_input;

    struct output {
        int64_t list       = -1; // its place in buf_lists
        int64_t device_row = -1; // its place in device_logits, until it is copied
        bool    has_probs  = false;
    };

    bool fetch_row(size_t row);

    llama_token * ids(int64_t list) const;
    float *       logits(int64_t list) const;
    float *       probs(int64_t list) const;

    std::vector<output>     outputs;
    ggml_backend_buffer_ptr buf_lists;

    ggml_backend_t      backend       = nullptr;
    const ggml_tensor * device_logits = nullptr;
    float *             host_logits   = nullptr;
};
