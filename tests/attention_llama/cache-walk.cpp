// Takes a transformed and an exact context through the same seeded operations on their KV caches, with real decode steps.
// Each summary that a step may read is compared with a fresh one of the cache's bytes. Prints one line of JSON.

#include "ggml-attn.h"
#include "ggml-backend.h"
#include "llama-cpp.h"
#include "llama-ext.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

namespace {

constexpr int N_SEQ      = 3;
constexpr int MIN_LENGTH = 120;

struct findings {
    long   summaries     = 0;
    long   stale         = 0;
    long   prompt_ops    = 0; // transformed ops in batches of prompts alone
    long   aborted       = 0;
    long   state_changes = 0;
    double error         = 0; // the largest, of a token's first attention layer against the exact context's
} found;

std::vector<float> read_row(const ggml_tensor * t, int64_t i1, int64_t i2) {
    std::vector<char> bytes(ggml_row_size(t->type, t->ne[0]));
    ggml_backend_tensor_get(t, bytes.data(), i1*t->nb[1] + i2*t->nb[2], bytes.size());

    std::vector<float> row(t->ne[0]);
    if (t->type == GGML_TYPE_F32) {
        memcpy(row.data(), bytes.data(), bytes.size());
    } else {
        ggml_get_type_traits(t->type)->to_float(bytes.data(), row.data(), row.size());
    }
    return row;
}

// the means of a block's channels, then their standard deviations
std::vector<double> moments(const ggml_tensor * t, int64_t first, int64_t n, int64_t head) {
    const int64_t d = t->ne[0];

    std::vector<double> m(2*d);
    for (int64_t i = first; i < first + n; ++i) {
        const auto row = read_row(t, i, head);
        for (int64_t c = 0; c < d; ++c) {
            m[c]     += row[c]/double(n);
            m[d + c] += row[c]/double(n)*row[c];
        }
    }
    for (int64_t c = 0; c < d; ++c) {
        m[d + c] = std::sqrt(std::max(0.0, m[d + c] - m[c]*m[c]));
    }
    return m;
}

bool is_fresh(const ggml_tensor * sketches, const ggml_tensor * k, int64_t block, int64_t head) {
    const int64_t d = k->ne[0];
    const int64_t n = k->ne[1]/sketches->ne[1];

    std::vector<uint16_t> kept(3*d);
    ggml_backend_tensor_get(sketches, kept.data(), block*sketches->nb[1] + head*sketches->nb[2], sketches->nb[1]);

    std::vector<uint16_t> below(d);
    for (int64_t r = 0; r < n; ++r) {
        const auto row = read_row(k, block*n + r, head);
        for (int64_t c = 0; c < d; ++c) {
            below[c] |= (row[c] < ggml_fp16_to_fp32(kept[c])) << r;
        }
    }

    const auto fresh = moments(k, block*n, n, head);

    return std::equal(below.begin(), below.end(), kept.begin() + 2*d) && std::equal(fresh.begin(), fresh.end(), kept.begin(), [](double y, uint16_t x) {
        return std::abs(ggml_fp16_to_fp32(x) - y) <= 1e-3*std::abs(y) + 1e-5;
    });
}

void check_summaries(const ggml_tensor * op) {
    const ggml_tensor * summaries = op->src[GGML_ATTN_SRC_SUMMARIES];
    const ggml_tensor * lists     = op->src[GGML_ATTN_SRC_BLOCKS];

    std::vector<int32_t> blocks(ggml_nelements(lists));
    ggml_backend_tensor_get(lists, blocks.data(), 0, ggml_nbytes(lists));

    for (const int32_t b : blocks) {
        for (int64_t head = 0; b >= 0 && head < summaries->ne[2]; ++head) {
            found.summaries += 1;
            found.stale     += !is_fresh(summaries, op->src[GGML_ATTN_SRC_K], b, head);
        }
    }
}

struct arm {
    llama_context_ptr ctx;

    std::string                     first_layer;
    std::vector<std::vector<float>> attention; // of each token of the last batch
    long                            n_ops = 0;
    bool                            abort = false;

    arm(llama_model * model, llama_context_params params, const char * budget) {
        params.cb_eval             = observe;
        params.cb_eval_user_data   = this;
        params.abort_callback      = [](void * self) { return ((arm *) self)->abort; };
        params.abort_callback_data = this;

        GGML_ASSERT(!llama_attn_transform_set_budget(budget));
        ctx.reset(llama_init_from_model(model, params));
        GGML_ASSERT(ctx);
    }

    static bool observe(ggml_tensor * t, bool ask, void * data) {
        arm & self = *(arm *) data;

        if (self.first_layer.empty() && (strncmp(t->name, "kqv_out-", 8) == 0 || strncmp(t->name, "attn_pregate-", 13) == 0)) {
            self.first_layer = t->name;
        }

        const bool is_op = t->op == GGML_OP_ATTN_TRANSFORM;

        if (ask) {
            return is_op || self.first_layer == t->name;
        }
        if (is_op) {
            self.n_ops++;
            check_summaries(t);
        } else {
            for (int64_t i = 0; i < t->ne[1]; ++i) {
                self.attention.push_back(read_row(t, i, 0));
            }
        }
        return true;
    }

    llama_memory_t memory() const { return llama_get_memory(ctx.get()); }

    // of one sequence, or of all for -1
    std::vector<uint8_t> save(llama_seq_id seq) const {
        std::vector<uint8_t> state(seq < 0 ? llama_state_get_size(ctx.get()) : llama_state_seq_get_size(ctx.get(), seq));
        if (seq < 0) {
            llama_state_get_data(ctx.get(), state.data(), state.size());
        } else {
            llama_state_seq_get_data(ctx.get(), state.data(), state.size(), seq);
        }
        return state;
    }
};

struct walk {
    arm          exact;
    arm          transformed;
    std::mt19937 rng;

    std::vector<uint8_t> saved_seq = {};
    std::vector<uint8_t> saved_all = {};

    int below(int n) { return rng() % n; }

    template <typename F>
    void both(F f) {
        f(exact);
        f(transformed);
    }

    llama_pos end(llama_seq_id seq) const { return llama_memory_seq_pos_max(exact.memory(), seq) + 1; }

    void remove(llama_seq_id seq, llama_pos p0 = -1, llama_pos p1 = -1) {
        both([&](arm & a) { llama_memory_seq_rm(a.memory(), seq, p0, p1); });
    }

    // counts[s] further tokens for sequence s
    void decode(const std::vector<int> & counts, bool abort = false) {
        const std::vector<llama_pos> ends = { end(0), end(1), end(2) };
        const auto                   seed = rng();

        int status = 0;
        both([&](arm & a) {
            llama_batch_ext_ptr batch(llama_batch_ext_init(a.ctx.get()));
            std::minstd_rand    tokens(seed);

            for (llama_seq_id seq = 0; seq < N_SEQ; ++seq) {
                for (llama_pos pos = ends[seq]; pos < ends[seq] + counts[seq]; ++pos) {
                    const int32_t index = llama_batch_ext_add_token(batch.get(), seq, tokens() % 100);
                    llama_batch_ext_set_pos(batch.get(), index, &pos);
                    llama_batch_ext_set_output_logits(batch.get(), index, pos == ends[seq] + counts[seq] - 1);
                }
            }

            a.attention.clear();
            a.n_ops = 0;
            a.abort = abort;
            status  = llama_process(a.ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get());
            a.abort = false;
        });

        GGML_ASSERT(status >= 0 && exact.n_ops == 0);

        if (status == 1) { // the cache is full
            return remove(below(N_SEQ));
        }

        found.aborted    += status == 2;
        found.prompt_ops += std::count(counts.begin(), counts.end(), 1) ? 0 : transformed.n_ops;

        GGML_ASSERT(exact.attention.size() == transformed.attention.size() && (abort || !exact.attention.empty()));

        for (size_t t = 0; t < exact.attention.size(); ++t) {
            double difference = 0;
            double norm       = 0;
            for (size_t c = 0; c < exact.attention[t].size(); ++c) {
                difference += std::pow(transformed.attention[t][c] - exact.attention[t][c], 2);
                norm       += std::pow(exact.attention[t][c], 2);
            }
            GGML_ASSERT(!std::isnan(difference));
            found.error = std::max(found.error, std::sqrt(difference/norm));
        }
    }

    // a decode step of this sequence, and perhaps of others
    void step(llama_seq_id seq, bool abort = false) {
        std::vector<int> counts = { below(2), below(2), below(2) };
        counts[seq] = 1;
        decode(counts, abort);
    }

    void prompt(llama_seq_id seq, int n, bool with_others) {
        std::vector<int> counts(N_SEQ, with_others);
        counts[seq] = n;
        decode(counts);
    }

    // Changes the cache in one way. States come from the exact context, so they have to fit both.
    void change(llama_seq_id seq) {
        const llama_seq_id other = (seq + 1 + below(N_SEQ - 1)) % N_SEQ;
        const llama_pos    p0    = below(end(seq) + 1);
        const llama_pos    p1    = std::min(p0 + below(60), end(seq));

        switch (below(14)) {
            case 0:
                return remove(seq, p0);
            case 1:
                return remove(seq, p0, p1);
            case 2:
                if (llama_memory_can_shift(exact.memory())) {
                    remove(seq, p0, p1);
                    both([&](arm & a) { llama_memory_seq_add(a.memory(), seq, p1, -1, p0 - p1); });
                }
                return;
            case 3:
                remove(seq);
                return both([&](arm & a) { llama_memory_seq_cp(a.memory(), other, seq, -1, -1); });
            case 4:
                saved_seq = exact.save(seq);
                found.state_changes += saved_seq.size() != transformed.save(seq).size();
                return;
            case 5:
                return both([&](arm & a) { saved_seq.empty() || llama_state_seq_set_data(a.ctx.get(), saved_seq.data(), saved_seq.size(), seq); });
            case 6:
                if (saved_all.empty() || below(2)) {
                    saved_all = exact.save(-1);
                    return;
                }
                return both([&](arm & a) { GGML_ASSERT(llama_state_set_data(a.ctx.get(), saved_all.data(), saved_all.size())); });
            case 7:
                switch (below(4)) {
                    case 0:  return both([&](arm & a) { llama_memory_clear(a.memory(), seq == 0); });
                    case 1:  return both([&](arm & a) { llama_memory_seq_keep(a.memory(), seq); });
                    default: return remove(seq);
                }
            case 8:
                prompt(seq, 40, false);
                return step(seq, true);
            case 9:
                return prompt(seq, 2 + below(100), true);
            default:
                // one more than the ubatch leaves a last ubatch of one token
                return prompt(seq, below(3) ? 2 + below(400) : llama_n_ubatch(exact.ctx.get()) + 1, false);
        }
    }

    void run(int n_changes) {
        prompt(0, 2*MIN_LENGTH, false);
        found.state_changes += exact.save(-1) != transformed.save(-1);

        for (int i = 0; i < n_changes; ++i) {
            const llama_seq_id seq = below(N_SEQ);

            change(seq);
            for (int n = below(4); n > 0; --n) {
                step(seq);
            }
        }
    }
};

}

int main(int argc, char ** argv) {
    if (argc != 8) {
        fprintf(stderr, "usage: cache-walk BACKENDS MODEL unified|separate f16|q8_0 BUDGET SEED CHANGES\n");
        return 2;
    }

    ggml_backend_load_all_from_path(argv[1]);

    llama_model_ptr model(llama_model_load_from_file(argv[2], llama_model_default_params()));
    GGML_ASSERT(model && !llama_attn_transform_set_min_length(std::to_string(MIN_LENGTH).c_str()));

    llama_context_params params = llama_context_default_params();

    params.n_ctx           = 1024*N_SEQ;
    params.n_ubatch        = 64;
    params.n_seq_max       = N_SEQ;
    params.n_threads       = params.n_threads_batch = 1;
    params.kv_unified      = strcmp(argv[3], "unified") == 0;
    params.type_k          = params.type_v = strcmp(argv[4], "f16") == 0 ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;

    walk w = { { model.get(), params, "off" }, { model.get(), params, argv[5] }, std::mt19937(atoi(argv[6])) };
    w.run(atoi(argv[7]));

    const auto stats = llama_attn_transform_get_stats(w.transformed.ctx.get());

    const auto context_bytes = [](const arm & a) {
        double bytes = 0;
        for (const auto & [buft, sizes] : llama_get_memory_breakdown(a.ctx.get())) {
            bytes += sizes.context;
        }
        return bytes;
    };

    printf("{\"summaries\": %ld, \"stale\": %ld, \"prompt_ops\": %ld, \"aborted\": %ld, \"state_changes\": %ld, \"error\": %g, "
           "\"tokens\": %lu, \"rows\": %lu, \"rows_exact\": %lu, \"summarized\": %lu, \"memory\": %g}\n",
           found.summaries, found.stale, found.prompt_ops, found.aborted, found.state_changes, found.error,
           stats.n_tokens, stats.n_rows, stats.n_rows_exact, stats.n_summarized, context_bytes(w.transformed)/context_bytes(w.exact));
}
