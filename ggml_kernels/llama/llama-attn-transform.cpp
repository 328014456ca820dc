#include "llama-attn-transform.h"

#include "llama-attn-graph.h"
#include "llama-impl.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

#include <algorithm>
#include <bitset>
#include <cinttypes>
#include <cmath>
#include <iterator>
#include <map>
#include <stdexcept>
#include <typeinfo>
#include <utility>

static constexpr int32_t BLOCK = GGML_ATTN_SKETCH_BLOCK;

// the lists grow in steps of this many cells, like n_kv, so that graphs are reused
static constexpr int32_t LIST_PAD = 256;

// The lists of a graph. An exact graph has one too, with no tensors, so that it is not reused for a transformed step.
class llama_attn_transform::input : public llm_graph_input_i {
public:
    input(llama_attn_transform & owner, ggml_context * ctx, const shape & dims, int64_t n_tokens) : owner(owner), dims(dims) {
        if (dims.n_blocks == 0) {
            return;
        }

        const auto new_list = [&](const char * name, int64_t ne0, int64_t ne1) {
            ggml_tensor * list = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, ne0, ne1);
            ggml_set_input(list);
            return ggml_format_name(list, "attn_inp_%s", name);
        };

        rows    = new_list("rows",    dims.n_rows,   n_tokens);
        blocks  = new_list("blocks",  dims.n_blocks, n_tokens);
        budgets = new_list("budgets", n_tokens,      1);

        // room for every candidate, so that the first step after a prompt has the graph of the later ones
        stale = new_list("stale", dims.n_blocks*n_tokens, 1);
    }

    bool can_reuse(const llm_graph_params &) override {
        return dims == owner.cur.dims;
    }

    void set_input(const llama_ubatch *) override {
        if (layers.empty()) {
            return;
        }

        // a graph updates only the layers that it has
        if (layers != owner.valid_layers) {
            owner.valid_layers = layers;
            owner.invalidate();
        }

        step & cur = owner.cur;

        for (size_t i = 0; i < cur.tokens.size(); ++i) {
            const token_lists & token = cur.tokens[i];

            fill(rows,   i, token.rows);
            fill(blocks, i, token.blocks);
            ((int32_t *) budgets->data)[i] = token.budget;

            std::copy_if(token.blocks.begin(), token.blocks.end(), std::back_inserter(cur.stale), [&](int32_t b) { return !owner.valid[b]; });
        }

        // sequences can share blocks
        std::sort(cur.stale.begin(), cur.stale.end());
        cur.stale.erase(std::unique(cur.stale.begin(), cur.stale.end()), cur.stale.end());

        fill(stale, 0, cur.stale);

        cur.has_inputs = true;
    }

    llama_attn_transform & owner;

    const shape dims;

    std::set<int32_t> layers;

    ggml_tensor * rows    = nullptr;
    ggml_tensor * blocks  = nullptr;
    ggml_tensor * budgets = nullptr;
    ggml_tensor * stale   = nullptr;

private:
    static void fill(ggml_tensor * lists, int64_t i, const std::vector<int32_t> & values) {
        GGML_ASSERT(ggml_backend_buffer_is_host(lists->buffer) && (int64_t) values.size() <= lists->ne[0]);

        int32_t * list = (int32_t *) lists->data + i*lists->ne[0];
        std::fill(std::copy(values.begin(), values.end(), list), list + lists->ne[0], -1);
    }
};

//
// set-up
//

// the one cache of a memory that has nothing else but recurrent state
static llama_kv_cache * plain_cache(llama_memory_i * memory) {
    if (memory && typeid(*memory) == typeid(llama_memory_hybrid)) {
        return static_cast<llama_memory_hybrid *>(memory)->get_mem_attn();
    }
    return dynamic_cast<llama_kv_cache *>(memory);
}

static void log_declined(const std::string & reason) {
    LLAMA_LOG_WARN("attn_transform: declined, attention stays exact: %s\n", reason.c_str());
}

void llama_attn_transform::attach(llama_memory_i * memory, const llama_model & model, const llama_cparams & cparams) {
    const auto settings = llama_attn_settings::current();
    if (!settings.enabled()) {
        return;
    }

    const llama_hparams & hparams = model.hparams;

    llama_kv_cache * kv = plain_cache(memory);

    const std::pair<bool, const char *> obstacles[] = {
        { hparams.swa_type != LLAMA_SWA_TYPE_NONE,              "the model has a sliding window" },
        { hparams.use_alibi || hparams.f_max_alibi_bias > 0.0f, "the model uses ALiBi" },
        { hparams.attn_soft_cap,                                "the model soft-caps its attention logits" },
        { hparams.is_mla(),                                     "the model uses MLA" },
        { !kv || kv->other || kv->layers.empty(),               "the context has no plain KV cache of its own" },
        { !cparams.flash_attn || (kv && kv->v_trans),           "flash attention is off" },
        { model.split_mode() == LLAMA_SPLIT_MODE_TENSOR,        "the KV cache is split by tensor" },
        { cparams.n_ctx_seq < settings.min_length,              "the context is shorter than the minimum length (--attn-transform-min)" },
    };

    for (const auto & [applies, reason] : obstacles) {
        if (applies) {
            return log_declined(reason);
        }
    }

    auto transform = std::make_shared<llama_attn_transform>(*kv, settings, cparams.n_ubatch);

    if (const std::string reason = transform->check_devices(); !reason.empty()) {
        return log_declined(reason);
    }

    transform->allocate();

    kv->attn_transform = std::move(transform);
}

llama_attn_transform::llama_attn_transform(llama_kv_cache & kv, const llama_attn_settings & settings, uint32_t n_ubatch) :
        kv(kv), settings(settings), n_ubatch(n_ubatch), valid(kv.get_size()/BLOCK*kv.get_n_stream()) {
    GGML_ASSERT(kv.get_size() % BLOCK == 0);

    ggml_attn_params_init(&params, ggml_attn_version_for(GGML_ATTN_USE_DECODE));

    params.block = BLOCK;
}

llama_attn_transform::~llama_attn_transform() {
    if (!summaries.empty()) {
        LLAMA_LOG_INFO("attn_transform: %" PRIu64 " tokens transformed, %" PRIu64 " of %" PRIu64 " rows exact, %" PRIu64 " blocks summarized\n",
                stats.n_tokens, stats.n_rows_exact, stats.n_rows, stats.n_summarized);
    }
}

static ggml_context_ptr new_context(size_t n_tensors) {
    ggml_context_ptr ctx(ggml_init({ n_tensors*ggml_tensor_overhead(), nullptr, true }));
    if (!ctx) {
        throw std::runtime_error("failed to create ggml context for transformed attention");
    }
    return ctx;
}

ggml_tensor * llama_attn_transform::new_summaries(ggml_context * ctx, int32_t ikv) const {
    const uint32_t il = kv.layers[ikv].il;

    ggml_tensor * sketches = ggml_new_tensor_3d(ctx, GGML_TYPE_I16, 3*kv.hparams.n_embd_head_k(il), valid.size(), kv.hparams.n_head_kv(il));
    return ggml_format_name(sketches, "cache_summaries_l%d", il);
}

// Without this check the scheduler would copy the whole cache to the CPU at every step.
std::string llama_attn_transform::check_devices() {
    for (size_t ikv = 0; ikv < kv.layers.size(); ++ikv) {
        const auto & layer = kv.layers[ikv];

        if (ggml_is_empty(layer.k)) {
            return "a layer of the KV cache has no heads";
        }

        ggml_backend_dev_t dev = llama_attn_device(layer.k->buffer);

        const auto  ctx = new_context(16);
        const input inp(*this, ctx.get(), { LIST_PAD, LIST_PAD/BLOCK, 1 }, 1);

        ggml_tensor * q = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, kv.hparams.n_embd_head_k(layer.il), kv.hparams.n_head(layer.il));

        const auto [update, attend] = build_ops(ctx.get(), inp, new_summaries(ctx.get(), ikv), q, 1.0f, ikv);

        for (const ggml_tensor * op : { attend, update }) {
            if (!ggml_backend_dev_supports_op(dev, op)) {
                return format("device %s, which holds the KV cache, has no %s for it", ggml_backend_dev_name(dev), ggml_op_name(op->op));
            }
        }
    }

    return {};
}

void llama_attn_transform::allocate() {
    std::map<ggml_backend_buffer_type_t, ggml_context_ptr> contexts;

    size_t size = 0;

    for (size_t ikv = 0; ikv < kv.layers.size(); ++ikv) {
        auto & ctx = contexts[ggml_backend_buffer_get_type(kv.layers[ikv].k->buffer)];
        if (!ctx) {
            ctx = new_context(kv.layers.size());
        }

        summaries.push_back(new_summaries(ctx.get(), ikv));
        size += ggml_nbytes(summaries.back());
    }

    // the cache owns the buffers, so they are in its memory breakdown
    for (auto & [buft, ctx] : contexts) {
        kv.ctxs_bufs.emplace(std::move(ctx), buft, "attention summaries");
    }

    const std::string budget = settings.rows ? std::to_string(settings.rows) : format("%g of the", settings.share);

    LLAMA_LOG_INFO("attn_transform: on (lossy), %s rows exact from %u tokens on, summaries = %.2f MiB\n",
            budget.c_str(), settings.min_length, size/1024.0/1024.0);
}

llama_attn_transform_stats llama_attn_transform_get_stats(const llama_context * ctx) {
    const llama_kv_cache * kv = plain_cache(llama_get_memory(ctx));

    return kv && kv->attn_transform ? kv->attn_transform->stats : llama_attn_transform_stats{};
}

//
// validity
//

void llama_attn_transform::invalidate() {
    std::fill(valid.begin(), valid.end(), false);
}

void llama_attn_transform::invalidate(uint32_t stream) {
    const size_t n_blocks = kv.get_size()/BLOCK;

    std::fill_n(valid.begin() + stream*n_blocks, n_blocks, false);
}

void llama_attn_transform::invalidate(const llama_kv_cache::slot_info & sinfo) {
    const size_t n_blocks = kv.get_size()/BLOCK;

    for (size_t s = 0; s < sinfo.n_stream(); ++s) {
        for (const uint32_t cell : sinfo.idxs[s]) {
            valid[sinfo.strm[s]*n_blocks + cell/BLOCK] = false;
        }
    }
}

//
// steps
//

int32_t llama_attn_transform::budget_blocks(uint32_t length) const {
    return std::ceil((settings.rows ? std::min(settings.rows, length) : settings.share*length)/BLOCK);
}

// Whether each token is the only one of its sequence in the whole batch: the split of a prompt can leave a ubatch of single tokens.
// With n_ubatch = 1 every token counts, which is how llama-perplexity runs decode steps.
bool llama_attn_transform::is_decode(const std::vector<llama_ubatch> & ubatches, size_t i) const {
    const llama_ubatch & ubatch = ubatches[i];

    std::bitset<LLAMA_MAX_SEQ> seqs;

    for (uint32_t t = 0; t < ubatch.n_tokens; ++t) {
        if (seqs[ubatch.seq_id[t][0]]) {
            return false;
        }
        seqs.set(ubatch.seq_id[t][0]);
    }

    for (size_t j = 0; j < ubatches.size() && n_ubatch > 1; ++j) {
        const llama_seq_id * ids = ubatches[j].seq_id_unq;

        if (j != i && std::any_of(ids, ids + ubatches[j].n_seqs_unq, [&](llama_seq_id id) { return seqs[id]; })) {
            return false;
        }
    }

    return true;
}

// A candidate is a block whose cells all belong to the token's sequence, and lie after its first positions and before the window.
// Every other cell that the token sees is exact, so fragmentation costs speed and no accuracy.
llama_attn_transform::token_lists llama_attn_transform::list_cells(const llama_ubatch & ubatch, uint32_t i) {
    const llama_seq_id     seq_id = ubatch.seq_id[i][0];
    const llama_kv_cells & cells  = kv.get_cells(seq_id);

    const uint32_t  length = cells.seq_n_cells(seq_id);
    const int32_t   offset = kv.get_stream(seq_id)*kv.get_size();
    const llama_pos pos    = ubatch.pos[i];
    const llama_pos first  = cells.seq_pos_min(seq_id);

    // without a branch for each cell, since every step passes over all of them
    const auto is_distant = [&, window = params.window](int64_t block_start) {
        int close = 0;
        for (int64_t cell = block_start; cell < block_start + BLOCK; ++cell) {
            close |= (cells.pos_get(cell) - first < BLOCK) | (pos - cells.pos_get(cell) < window);
        }
        return !close;
    };

    // as in the causal mask
    const auto is_visible = [&](int32_t cell) {
        if (cells.pos_get(cell) == pos && ubatch.is_pos_2d()) {
            return !cells.ext_get(cell).is_2d_gt(ubatch.pos[i + ubatch.n_tokens*2], ubatch.pos[i + ubatch.n_tokens]);
        }
        return cells.pos_get(cell) <= pos;
    };

    seq_cells.resize(length);
    cells.get_seq_cells({ { { seq_id } } }, seq_cells.data(), length);

    token_lists token;

    for (auto cell = seq_cells.begin(); cell != seq_cells.end(); ) {
        const bool is_block = *cell % BLOCK == 0 && seq_cells.end() - cell >= BLOCK && cell[BLOCK - 1] == *cell + BLOCK - 1;

        if (length >= settings.min_length && is_block && is_distant(*cell)) {
            token.blocks.push_back((offset + *cell)/BLOCK);
            cell += BLOCK;
        } else {
            if (is_visible(*cell)) {
                token.rows.push_back(offset + *cell);
            }
            ++cell;
        }
    }

    token.budget = std::min<int32_t>(budget_blocks(length), token.blocks.size());

    return token;
}

void llama_attn_transform::begin(const std::vector<llama_ubatch> & ubatches, size_t i) {
    cancel();

    if (!is_decode(ubatches, i)) {
        return;
    }

    const llama_ubatch & ubatch = ubatches[i];

    uint32_t length = 0;
    for (uint32_t t = 0; t < ubatch.n_tokens; ++t) {
        length = std::max(length, kv.get_cells(ubatch.seq_id[t][0]).seq_n_cells(ubatch.seq_id[t][0]));
    }

    if (length < settings.min_length) {
        return;
    }

    size_t n_rows   = 0;
    size_t n_blocks = 0;

    for (uint32_t t = 0; t < ubatch.n_tokens; ++t) {
        cur.tokens.push_back(list_cells(ubatch, t));

        n_rows   = std::max(n_rows,   cur.tokens.back().rows.size());
        n_blocks = std::max(n_blocks, cur.tokens.back().blocks.size());
    }

    if (n_blocks > 0) {
        length = GGML_PAD(length, LIST_PAD);

        cur.dims = { (int64_t) GGML_PAD(n_rows, LIST_PAD), length/BLOCK, budget_blocks(length) };
    }
}

void llama_attn_transform::commit() {
    if (cur.has_inputs) {
        for (const int32_t b : cur.stale) {
            valid[b] = true;
        }

        stats.n_summarized += cur.stale.size();

        for (const token_lists & token : cur.tokens) {
            if (!token.blocks.empty()) {
                stats.n_tokens     += 1;
                stats.n_rows       += token.rows.size() + BLOCK*token.blocks.size();
                stats.n_rows_exact += token.rows.size() + BLOCK*token.budget;
            }
        }
    }

    cancel();
}

void llama_attn_transform::cancel() {
    cur = {};
}

//
// graph
//

std::pair<ggml_tensor *, ggml_tensor *> llama_attn_transform::build_ops(
        ggml_context * ctx, const input & inp, ggml_tensor * summary, ggml_tensor * q, float scale, int32_t ikv) const {
    const auto & layer = kv.layers[ikv];

    const auto all_cells = [&](ggml_tensor * t, int64_t head_size) {
        return ggml_view_3d(ctx, t, head_size, ggml_nrows(t), summary->ne[2], t->nb[1], ggml_row_size(t->type, head_size), 0);
    };

    ggml_tensor * k = all_cells(layer.k, kv.hparams.n_embd_head_k(layer.il));
    ggml_tensor * v = all_cells(layer.v, kv.hparams.n_embd_head_v(layer.il));

    // each token is a slice with one query
    q = ggml_permute(ctx, q, 0, 2, 3, 1);

    ggml_attn_params p = params;
    p.n_rows = inp.dims.budget*BLOCK;
    p.scale  = scale;

    ggml_tensor * update = ggml_attn_summarize_listed(ctx, k, nullptr, inp.stale, summary);

    return { update, ggml_attn_transform_listed(ctx, q, k, v, update, inp.rows, inp.blocks, inp.budgets, &p) };
}

ggml_tensor * llama_attn_transform::build(
        const llm_graph_context & graph, ggml_tensor * q, ggml_tensor * kq_b, ggml_tensor * sinks, float scale, int il) {
    if (kq_b || sinks || !graph.cparams.causal_attn || graph.cparams.training) {
        if (!std::exchange(warned, true)) {
            log_declined(kq_b || sinks ? "the attention has a bias or sinks" : "this is not causal inference");
        }
        return nullptr;
    }

    input * inp = llama_attn_shared_input<input>(graph, *this, graph.ctx0, cur.dims, graph.n_tokens);

    if (!inp->blocks) {
        return nullptr;
    }

    const int32_t ikv = kv.map_layer_ids.at(il);

    inp->layers.insert(ikv);

    ggml_tensor * out = build_ops(graph.ctx0, *inp, summaries[ikv], q, scale, ikv).second;
    graph.cb(out, "attn_transform", il);

    // next to a GPU's nodes the scheduler would move the op there, and copy the whole cache at every step
    if (!graph.cparams.offload_kqv) {
        ggml_backend_sched_set_tensor_backend(graph.sched, out, graph.backend_cpu);
    }

    out = ggml_reshape_2d(graph.ctx0, out, out->ne[0]*out->ne[1], out->ne[3]);
    ggml_build_forward_expand(graph.gf, out);

    return out;
}
