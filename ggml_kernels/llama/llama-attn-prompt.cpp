#include "llama-attn-prompt.h"

#include "llama-attn-graph.h"
#include "llama-attn-settings.h"
#include "llama-batch.h"
#include "llama-ext.h"
#include "llama-graph.h"
#include "llama-impl.h"

#include "ggml-attn.h"

#include <atomic>

// Rounding K takes a pass over the cache, which only this many tokens of a sequence pay for.
static constexpr int64_t MIN_TOKENS = 256;

static std::atomic<uint64_t> n_transformed{ 0 };

uint64_t llama_attn_transform_n_prompt_tokens() {
    return n_transformed;
}

namespace {

// An input is set for each ubatch that runs, also when the graph is reused, and never for a graph that is only reserved.
struct token_counter : llm_graph_input_i {
    void set_input(const llama_ubatch * ubatch) override { n_transformed += ubatch->n_tokens; }

    bool can_reuse(const llm_graph_params &) override { return true; }
};

}

static ggml_tensor * decline(const char * reason) {
    static std::atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!warned.test_and_set()) {
        LLAMA_LOG_WARN("attn_transform_prompt: declined, attention stays exact: %s\n", reason);
    }
    return nullptr;
}

ggml_tensor * llama_attn_transform_prompt(const llm_graph_context & graph, ggml_tensor * exact, int il) {
    ggml_tensor * q       = exact->src[0];
    ggml_tensor * k       = exact->src[1];
    ggml_tensor * v       = exact->src[2];
    ggml_tensor * mask    = exact->src[3];
    ggml_tensor * kv_rows = exact->src[5];

    if (q->ne[1] < MIN_TOKENS) {
        return nullptr;
    }
    const auto settings = llama_attn_settings::current();
    if (!settings.prompt || (kv_rows ? kv_rows->ne[0] : k->ne[1]) < settings.min_length) {
        return nullptr;
    }

    const float * options = (const float *) exact->op_params; // scale, ALiBi and soft-capping
    if (exact->src[4] || options[1] != 0.0f || options[2] != 0.0f) {
        return decline("the attention has sinks, ALiBi or soft-capping");
    }

    const ggml_tensor * cache = k->view_src ? k->view_src : k;
    if (!cache->buffer || graph.cparams.training) {
        return decline("this is not inference with a KV cache");
    }

    ggml_backend_dev_t dev = llama_attn_device(cache->buffer);
    if (ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_META) {
        return decline("the KV cache is split by tensor");
    }

    ggml_attn_params params;
    ggml_attn_params_init(&params, ggml_attn_version_for(GGML_ATTN_USE_PROMPT));
    params.scale = options[0];

    if (const char * error = ggml_attn_params_resolve_rows(&params, q, k, v, mask, kv_rows)) {
        return decline(error);
    }

    // Without this check the scheduler would copy the whole cache to the CPU.
    ggml_tensor * out = ggml_attn_transform_rows(graph.ctx0, q, k, v, mask, kv_rows, &params);
    if (!ggml_backend_dev_supports_op(dev, out)) {
        return decline("the device of the KV cache has no ATTN_TRANSFORM for this attention");
    }

    llama_attn_shared_input<token_counter>(graph);

    graph.cb(out, "attn_transform_prompt", il);
    return out;
}
