#include "llama-slot-gaps.h"

#include "ggml-cpp.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <typeinfo>

static bool is_cache(const ggml_tensor * t) {
    const char * name = t && t->view_src ? t->view_src->name : "";
    return strncmp(name, "cache_k_l", 9) == 0 || strncmp(name, "cache_v_l", 9) == 0;
}

static bool is_view(const ggml_tensor * t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE;
}

// Whether the node is attention over a cache, and the cache's device would also take it with lists.
static bool takes_lists(const ggml_tensor * node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT || !is_cache(node->src[1]) || !is_cache(node->src[2]) || !node->src[3] || !strstr(node->src[3]->name, LLAMA_LISTABLE_MASK)) {
        return false;
    }
    const ggml_context_ptr ctx(ggml_init({ ggml_tensor_overhead(), nullptr, true }));

    ggml_tensor listed = *node;
    ggml_tensor caches[2];
    for (int i = 0; i < 2; ++i) {
        caches[i]         = *node->src[1 + i];
        caches[i].ne[1]  *= caches[i].ne[3];
        caches[i].ne[3]   = 1;
        listed.src[1 + i] = &caches[i];
    }
    listed.src[5] = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, node->src[3]->ne[0], node->src[0]->ne[3]);

    const ggml_backend_buffer_t buffer = node->src[1]->view_src->buffer;
    const ggml_backend_dev_t    device = !buffer ? nullptr : ggml_backend_buffer_is_host(buffer) ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) :
                                         ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    return device && ggml_backend_dev_supports_op(device, &listed);
}

bool llama_slot_gaps_allowed(const llama_memory_i * memory, ggml_cgraph * graph) {
    const char * legacy = getenv("GGML_CUDA_SLOT_GAPS_LEGACY");
    if ((legacy && atoi(legacy) != 0) || getenv("LLAMA_KV_ROWS_DISABLE") || !memory) {
        return false;
    }
    const std::type_info & kind = typeid(*memory);
    if (kind != typeid(llama_kv_cache) && kind != typeid(llama_kv_cache_iswa) && kind != typeid(llama_memory_hybrid)) {
        return false;
    }

    bool attends = false;
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        ggml_tensor * node = ggml_graph_node(graph, i);

        // Attention that reads a copy of a cache on another device would copy all sequences' rows.
        const bool reads = node->op == GGML_OP_FLASH_ATTN_EXT || std::any_of(node->src, node->src + GGML_MAX_SRC, is_cache);
        if (reads && !is_view(node) && node->op != GGML_OP_SET_ROWS && !(attends = takes_lists(node))) {
            return false;
        }
    }
    return attends;
}

// With several streams, each is that of the sequence with its number.
uint32_t llama_slot_gaps_n_rows(const llama_kv_cache & cache, const llama_ubatch & ubatch) {
    llama_kv_cache::slot_info streams = {};
    streams.resize(ubatch.n_seqs_unq);
    std::copy_n(ubatch.seq_id_unq, ubatch.n_seqs_unq, streams.strm.begin());

    const auto [first, last] = std::minmax_element(streams.strm.begin(), streams.strm.end());
    return (uint32_t) (*last - *first) < ubatch.n_seqs_unq ? 0 : cache.get_n_kv(streams);
}

void llama_slot_gaps_set_rows(ggml_tensor * rows, const llama_kv_cache & cache, const llama_ubatch & ubatch) {
    for (int64_t s = 0; s < rows->ne[1]; ++s) {
        int32_t * list = (int32_t *) rows->data + s*rows->ne[0];
        std::iota(list, list + rows->ne[0], ubatch.seq_id_unq[s]*cache.get_size());
    }
}
