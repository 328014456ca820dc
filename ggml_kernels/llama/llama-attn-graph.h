#pragma once

// What transformed steps and transformed prompts both need to build their graphs.

#include "llama-graph.h"

#include "ggml-backend.h"

#include <memory>
#include <utility>

// The device that holds a buffer. The CPU's buffer type names none.
inline ggml_backend_dev_t llama_attn_device(ggml_backend_buffer_t buffer) {
    ggml_backend_dev_t dev = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    return dev ? dev : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

// The graph's one input of this type, which its layers share. The first of them makes it from `args`.
template <typename Input, typename... Args>
Input * llama_attn_shared_input(const llm_graph_context & graph, Args &&... args) {
    for (const auto & other : graph.res->inputs) {
        if (auto * input = dynamic_cast<Input *>(other.get())) {
            return input;
        }
    }
    return static_cast<Input *>(graph.res->add_input(std::make_unique<Input>(std::forward<Args>(args)...)));
}
