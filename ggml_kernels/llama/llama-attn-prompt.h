#pragma once

struct ggml_tensor;
struct llm_graph_context;

// Under --attn-transform-prompt, a transformed op to use in place of this node of flash attention. Otherwise nullptr.
// The choice depends on the shapes alone, so a graph that is reused keeps it.
ggml_tensor * llama_attn_transform_prompt(const llm_graph_context & graph, ggml_tensor * exact, int il);
