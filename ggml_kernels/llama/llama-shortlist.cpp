#include "llama-shortlist.h"

#include "llama-context.h"
#include "llama-graph.h"
#include "llama-impl.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdlib>

// It has no inputs, but carries the results along with the graph.
class llama_shortlists::graph_input : public llm_graph_input_i {
public:
    explicit graph_input(const llama_shortlists & owner) : owner(owner), with_probs(owner.with_probs) {}

    void set_input(const llama_ubatch *) override {}

    bool can_reuse(const llm_graph_params &) override { return with_probs == owner.with_probs; }

    const llama_shortlists & owner;
    const bool               with_probs;

    ggml_tensor * ids    = nullptr; // I32 [LENGTH, n_outputs]
    ggml_tensor * logits = nullptr; // F32 [1, LENGTH, n_outputs]
    ggml_tensor * probs  = nullptr; // the same, or null
};

void llama_shortlists::build(llm_graph_result * res) const {
    ggml_tensor * all = res->t_logits;
    if (!enabled || !all || all->type != GGML_TYPE_F32 || !ggml_is_matrix(all) || !ggml_is_contiguous(all) || all->ne[0] <= LENGTH) {
        return;
    }
    ggml_context * ctx = res->get_ctx();

    auto inp = std::make_unique<graph_input>(*this);
    inp->ids = ggml_set_name(ggml_top_k(ctx, all, LENGTH), "shortlist_ids");
    ggml_set_output(all);
    ggml_set_output(inp->ids);

    const auto listed = [&](ggml_tensor * rows, const char * name) {
        ggml_tensor * t = ggml_set_name(ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, rows->ne[0], rows->ne[1]), inp->ids), name);
        ggml_set_output(t);
        ggml_build_forward_expand(res->get_gf(), t);
        return t;
    };
    inp->logits = listed(all, "shortlist_logits");
    if (with_probs && all->ne[1] <= MAX_PROB_OUTPUTS) {
        inp->probs = listed(ggml_soft_max(ctx, all), "shortlist_probs");
    }
    res->add_input(std::move(inp));
}

bool llama_shortlists::reserve(uint32_t n_outputs, ggml_backend_dev_t device, ggml_backend_sched_t sched) {
    device_logits = nullptr;
    outputs.assign(enabled ? n_outputs : 0, {});

    const size_t size = outputs.size()*LENGTH*(sizeof(llama_token) + 2*sizeof(float));
    if (size <= (buf_lists ? ggml_backend_buffer_get_size(buf_lists.get()) : 0)) {
        return true;
    }

    // A copy into the old buffer may be under way.
    ggml_backend_sched_synchronize(sched);

    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(device);
    buf_lists.reset(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), size));
    return buf_lists != nullptr;
}

llama_token * llama_shortlists::ids(int64_t list) const {
    return (llama_token *) ggml_backend_buffer_get_base(buf_lists.get()) + list*LENGTH;
}

float * llama_shortlists::logits(int64_t list) const {
    return (float *) ids(outputs.size()) + list*LENGTH;
}

float * llama_shortlists::probs(int64_t list) const {
    return logits(outputs.size() + list);
}

bool llama_shortlists::fetch(const llm_graph_result * res, int64_t first_row, float * host, ggml_backend_sched_t sched) {
    // build adds the last input.
    const auto * inp = res->inputs.empty() ? nullptr : dynamic_cast<const graph_input *>(res->inputs.back().get());
    if (!inp) {
        return false;
    }

    device_logits = res->t_logits;
    host_logits   = host;
    backend       = ggml_backend_sched_get_tensor_backend(sched, res->t_logits);
    for (int64_t i = 0; i < device_logits->ne[1]; ++i) {
        outputs.at(first_row + i) = { first_row + i, i, inp->probs != nullptr };
    }

    const auto copy = [&](ggml_tensor * t, void * dst) {
        ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(sched, t), t, dst, 0, ggml_nbytes(t));
    };
    copy(inp->ids,    ids(first_row));
    copy(inp->logits, logits(first_row));
    if (inp->probs) {
        copy(inp->probs, probs(first_row));
    }
    return true;
}

bool llama_shortlists::fetch_row(size_t row) {
    if (row >= outputs.size() || outputs[row].device_row < 0) {
        return false;
    }
    const size_t nbytes = device_logits->nb[1];
    ggml_backend_tensor_get_async(backend, device_logits, (char *) host_logits + row*nbytes, outputs[row].device_row*nbytes, nbytes);
    outputs[row].device_row = -1;
    return true;
}

void llama_shortlists::fetch_rows() {
    for (size_t row = 0; device_logits && row < outputs.size(); ++row) {
        fetch_row(row);
    }
    device_logits = nullptr;
}

void llama_shortlists::require_rows() {
    if (device_logits) {
        fetch_rows();
        ggml_backend_synchronize(backend);
    }
}

void llama_shortlists::require_row(int64_t row) {
    if (fetch_row(row)) {
        LLAMA_LOG_DEBUG("%s: fetched a whole row of logits\n", __func__);
        ggml_backend_synchronize(backend);
    }
}

bool llama_shortlists::swap_rows(size_t row0, size_t row1) {
    if (outputs.empty()) {
        return true;
    }
    std::swap(outputs.at(row0), outputs.at(row1));
    return outputs[row0].device_row < 0 || outputs[row1].device_row < 0;
}

llama_shortlist llama_shortlists::get(int64_t row) const {
    const int64_t list = (size_t) row < outputs.size() ? outputs[row].list : -1;
    return list < 0 ? llama_shortlist{} : llama_shortlist{ LENGTH, ids(list), logits(list), outputs[row].has_probs ? probs(list) : nullptr };
}

static bool shortlist_env_is_set(const char * variable) {
    const char * value = getenv(variable);
    return value != nullptr && atoi(value) != 0;
}

void llama_context::use_shortlists() {
    // On the CPU a list saves nothing, but tests need one there.
    const bool on_device = ggml_backend_dev_type(model.dev_output()) != GGML_BACKEND_DEVICE_TYPE_CPU || shortlist_env_is_set("LLAMA_SHORTLIST_ON_CPU");
    if (on_device && model.split_mode() != LLAMA_SPLIT_MODE_TENSOR && !shortlists.enabled) {
        shortlists.enabled = true;
        sched_need_reserve = true;
    }
}

llama_shortlist llama_context::get_shortlist_ith(int32_t i) {
    output_reorder();

    try {
        return shortlists.get(output_resolve_row(i));
    } catch (const std::exception &) {
        return {}; // llama_get_logits_ith says what is wrong with i
    }
}

bool llama_shortlist_enabled() {
    static const bool enabled = !shortlist_env_is_set("GGML_CUDA_SHORTLIST_LEGACY") && !shortlist_env_is_set("GGML_CUDA_SAMPLING_LEGACY");
    return enabled;
}

void llama_use_shortlists(llama_context * ctx) {
    ctx->use_shortlists();
}

void llama_set_shortlist_probs(llama_context * ctx, bool wanted) {
    ctx->set_shortlist_probs(wanted);
}

llama_shortlist llama_get_shortlist_ith(llama_context * ctx, int32_t i) {
    ctx->synchronize();

    return ctx->get_shortlist_ith(i);
}
