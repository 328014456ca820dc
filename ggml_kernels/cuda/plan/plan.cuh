#pragma once

// A plan lasts one evaluation of a graph. Passes claim sets of nodes, each for one launch, and all other nodes take the usual path.
// The plan, not the pass, proves that a claim is safe with the addresses that the allocator chose.

#include "ggml-cuda/common.cuh"
#include "graph-query.cuh"
#include "ggml-cuda/quant/columns.cuh"

#include <deque>
#include <functional>

struct ggml_backend_graph_optimize_params;

struct ggml_cuda_fusion {
    ggml_cuda_tensors nodes;   // the nodes that the launch replaces, without views; it runs in place of the last one
    ggml_cuda_tensors outputs; // those of them whose memory it writes
    ggml_cuda_tensors inputs;  // the operands that it loads, or nullptr; the claim fails if one of them is among the nodes
    ggml_cuda_tensors served;  // later nodes that get their input from this launch, as a shared copy

    // Whether the kernel is right although an output overlaps an input. By default it never is.
    std::function<bool(const ggml_tensor * output, const ggml_tensor * input)> may_alias;

    std::function<void(ggml_backend_cuda_context & ctx)> launch;
};

// The rounded copy of an activation, shared by the products that read it. It is found by tensor, never by address.
// The plan clears ready when anything writes the floats, so a reader that finds it false must round them itself.
struct ggml_cuda_shared_input {
    const ggml_tensor * tensor;
    ggml_cuda_columns   columns;       // the data is there from the first launch on
    ggml_cuda_tensors   readers;
    int                 first;         // the position that writes it
    int                 last;          // the last position that reads it
    bool                ready = false; // whether a launch has written it, and the floats are still the same
};

class ggml_cuda_plan : public ggml_cuda_graph_query {
public:
    // With may_fuse off only single nodes are claimed. With several streams nothing is, since claims rely on the order of the nodes.
    ggml_cuda_plan(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, bool may_fuse, bool one_stream);
    ~ggml_cuda_plan();

    // For the passes.

    int                                             device_id() const { return ctx.device; }
    const ggml_cuda_device_info::cuda_device_info & device()    const { return ggml_cuda_info().devices[ctx.device]; }

    // Whether node i does work that no pass has claimed.
    bool is_free(int i) const;

    // Takes the nodes, which lie near position hint, if running them as one launch changes no result. Returns its position, or -1.
    int claim(int hint, ggml_cuda_fusion fusion);

    // Keeps the backend's own fusions from joining node i with the nodes after it.
    void cut_after(int i);

    // Whether nothing between the two positions writes the memory of t.
    bool unchanged(const ggml_tensor * t, int after, int before) const;

    // The copy of t that a launch at this position can read. All launches that ask for one layout share it.
    ggml_cuda_shared_input * share_input(const ggml_tensor * t, ggml_cuda_columns_layout layout, int position);
    ggml_cuda_shared_input * find_input(const ggml_tensor * t);

    // For the evaluation.

    // Runs what the plan has for node i. Returns false if the node is not claimed.
    bool run(int i);

    // The number of nodes that the backend's own fusions may look at from node i on.
    int free_until(int i) const;

    // The blocks of q8_1 that are ready for the node being evaluated, or nullptr.
    const char * prepared_q8_1(const ggml_tensor * src1) const;

private:
    struct step {
        ggml_cuda_tensors reads;
        ggml_cuda_tensors writes;
        int               position;

        std::function<void(ggml_backend_cuda_context & ctx)> launch;
    };

    bool conflicts(int position, const ggml_tensor * t, bool t_is_written) const;
    void find_expiries();
    void place_inputs();

    ggml_backend_cuda_context & ctx;
    const bool                  may_fuse;
    const bool                  one_stream;

    std::vector<step>                  steps;
    std::vector<int>                   step_of; // for each node, or -1
    std::vector<int>                   cuts;    // the positions that no fusion of the backend may reach from before, ascending
    std::deque<ggml_cuda_shared_input> shared_inputs;
    ggml_cuda_pool_alloc<char>         scratch;
    int                                current = -1; // the node that is being evaluated

    // The positions that write the floats of a shared input, descending.
    std::vector<std::pair<int, ggml_cuda_shared_input *>> expiries;
};

// What a plan reads about node i beyond its tensors. A captured plan may be replayed only while this stays the same.
int64_t ggml_cuda_plan_key(const ggml_cgraph * cgraph, int i);

// The graph before its memory is allocated, when a pass can still make sure that its claims will be safe.
// What a pass does here must not depend on the batch size, or each change of it would allocate the graph again.
class ggml_cuda_graph_layout : public ggml_cuda_graph_query {
public:
    ggml_cuda_graph_layout(int device, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params);

    ggml_op op(const int i) const { return ops[i]; }

    // Keeps the memory of t from being reused until node i has run.
    void keep_alive(const ggml_tensor * t, int i) const;

    // Moves a node to an earlier position, unless it would overtake one of its sources or a conflicting write in place.
    bool hoist(int from, int to) const;

    const int device_id;
    const int cc;

private:
    ggml_backend_graph_optimize_params * params;
    mutable std::vector<ggml_op>         ops;
};

// Passes run in this order: larger patterns before their parts, and readers of shared inputs before their writers.
enum ggml_cuda_pass_order {
    GGML_CUDA_PASS_LAYER,
    GGML_CUDA_PASS_EXPERTS,
    GGML_CUDA_PASS_GEMM_GATED,
    GGML_CUDA_PASS_GEMM,
    GGML_CUDA_PASS_MATVEC_GATED,
    GGML_CUDA_PASS_MATVEC_GROUP,
    GGML_CUDA_PASS_MATVEC,
    GGML_CUDA_PASS_MATVEC_INPUT,
    GGML_CUDA_PASS_SINGLE_OP,
};

// Both callbacks are given each node whose op is the anchor, claimed or not.
struct ggml_cuda_pass {
    ggml_cuda_pass_order order;
    ggml_op              anchor;

    bool (*enabled)();
    void (*match)(ggml_cuda_plan & plan, int i);
    void (*arrange)(const ggml_cuda_graph_layout & graph, int i); // optional
};

bool ggml_cuda_add_pass(const ggml_cuda_pass & pass);
void ggml_cuda_arrange_graph(int device, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params);

// Declares a pass and registers it once. ggml-cuda.cu includes the header that says this, so static builds keep the pass too.
#define GGML_CUDA_PASS(name) \
    ggml_cuda_pass name();   \
    inline const bool name##_added = ggml_cuda_add_pass(name())
