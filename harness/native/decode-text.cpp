// Runs a model on given tokens: a prefix as one prompt, then one decode step for each token after it.

#include "driver.h"
#include "ggml-backend.h"
#include "llama-cpp.h"
#include "llama-ext.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

const char * const USAGE =
    "usage: decode-text tokenize MODEL                                         < texts, each ended by NUL\n"
    "       decode-text capture  MODEL DEVICE THREADS OUT                      < tokens\n"
    "       decode-text decode   MODEL DEVICE THREADS OUT PREFIX STATE CACHE   < tokens\n"
    "  capture  writes Q, K and V of one head of each attention layer as F32, then the first and last row that each query sees\n"
    "  decode   writes each step's logits as F32. The first PREFIX tokens are loaded from STATE, or else run and saved there\n"
    "           A token of -1 goes back to the end of the prefix. CACHE is the type of the KV cache\n"
    "Prints one line of JSON.\n";

constexpr llama_token REWIND       = -1;
constexpr int         PROMPT_BATCH = 512;

using tokens = std::vector<llama_token>;

template <typename T> std::string json_list(const std::vector<T> & items) {
    std::string list;
    for (const T & item : items) {
        list += (list.empty() ? "" : ", ") + std::to_string(item);
    }
    return "[" + list + "]";
}

llama_model_ptr load_model(const std::string & path, const llama_model_params & params) {
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    require(model != nullptr, "cannot load the model " + path);
    return model;
}

// One sequence of a model, whose graphs a callback watches.
class session {
  public:
    session(const std::string & path, const std::string & device_name, int threads, int n_ctx, int n_batch, ggml_type cache,
            ggml_backend_sched_eval_callback watch, void * watch_data) {
        ggml_backend_dev_t device = ggml_backend_dev_by_name(device_name.c_str());
        require(device != nullptr, "there is no device named " + device_name);
        const bool         on_cpu    = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        ggml_backend_dev_t devices[] = { on_cpu ? nullptr : device, nullptr };

        llama_model_params model_params = llama_model_default_params();
        model_params.devices      = devices;
        model_params.n_gpu_layers = on_cpu ? 0 : -1;
        model = load_model(path, model_params);

        llama_context_params params = llama_context_default_params();
        params.n_ctx             = n_ctx;
        params.n_batch           = n_batch;
        params.n_ubatch          = n_batch;
        params.n_outputs_max     = 1;
        params.n_threads         = threads;
        params.n_threads_batch   = threads;
        params.type_k            = cache;
        params.type_v            = cache;
        params.flash_attn_type   = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        params.cb_eval           = watch;
        params.cb_eval_user_data = watch_data;
        context.reset(llama_init_from_model(model.get(), params));
        require(context != nullptr, "cannot make a context for " + path);
        batch.reset(llama_batch_ext_init(context.get()));
    }

    // Adds the tokens as one batch, and returns the logits after the last.
    const float * feed(const llama_token * first, int count) {
        for (int i = 0; i < count; i++, position++) {
            const int32_t index = llama_batch_ext_add_token(batch.get(), 0, first[i]);
            require(llama_batch_ext_set_pos(batch.get(), index, &position) &&
                    llama_batch_ext_set_output_logits(batch.get(), index, i == count - 1), "cannot add a token to the batch");
        }
        require(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "a decode step failed");
        llama_batch_ext_clear(batch.get());
        return llama_get_logits_ith(context.get(), -1);
    }

    void prefill(const tokens & prefix, const std::string & state) {
        const int n = (int) prefix.size();
        if (std::filesystem::exists(state)) {
            tokens saved(n);
            size_t n_saved = 0;
            require(llama_state_seq_load_file(context.get(), state.c_str(), 0, saved.data(), n, &n_saved) > 0 &&
                    n_saved == prefix.size() && saved == prefix, "cannot load the state " + state + ". Delete it");
            position = n;
            return;
        }
        while (position < n) {
            feed(&prefix[position], std::min(PROMPT_BATCH, n - position));
        }
        require(llama_state_seq_save_file(context.get(), state.c_str(), 0, prefix.data(), n) > 0, "cannot write " + state);
    }

    void rewind(llama_pos to) {
        require(llama_memory_seq_rm(llama_get_memory(context.get()), 0, to, -1), "this model cannot go back to an earlier token");
        position = to;
    }

    llama_attn_transform_stats stats() const { return llama_attn_transform_get_stats(context.get()); }

    int vocab_size() const { return llama_vocab_n_tokens(llama_model_get_vocab(model.get())); }

  private:
    llama_model_ptr     model;
    llama_context_ptr   context;
    llama_batch_ext_ptr batch;
    llama_pos           position = 0;
};

void tokenize(const std::string & path) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    const llama_model_ptr model = load_model(path, params);
    const llama_vocab *   vocab = llama_model_get_vocab(model.get());

    std::string lists;
    for (std::string text; std::getline(std::cin, text, '\0');) {
        tokens    found(2*text.size() + 8);
        const int n = llama_tokenize(vocab, text.data(), (int) text.size(), found.data(), (int) found.size(), false, false);
        require(n >= 0, "cannot tokenize a text");
        found.resize(n);
        lists += (lists.empty() ? "" : ", ") + json_list(found);
    }
    const tokens start(llama_vocab_get_add_bos(vocab) ? 1 : 0, llama_vocab_bos(vocab));
    printf("{\"start\": %s, \"tokens\": [%s]}\n", json_list(start).c_str(), lists.c_str());
}

// Layer i gives its query head i, modulo their number, and the KV head that serves it.
struct head_writer {
    std::ofstream &  out;
    int64_t          n_tokens;
    std::vector<int> head_sizes = {};

    void write(const ggml_tensor * t, int64_t head, float factor) {
        std::vector<char>  stored(ggml_row_size(t->type, t->ne[0]));
        std::vector<float> row(t->ne[0]);
        for (int64_t i = 0; i < n_tokens; i++) {
            ggml_backend_tensor_get(t, stored.data(), i*t->nb[1] + head*t->nb[2], stored.size());
            if (t->type == GGML_TYPE_F32) {
                memcpy(row.data(), stored.data(), stored.size());
            } else {
                ggml_get_type_traits(t->type)->to_float(stored.data(), row.data(), t->ne[0]);
            }
            for (float & x : row) {
                x *= factor;
            }
            out.write((const char *) row.data(), row.size()*sizeof(float));
        }
    }

    void write_spans(const ggml_tensor * mask) {
        std::vector<ggml_fp16_t> row(n_tokens);
        for (int64_t i = 0; i < n_tokens; i++) {
            if (mask) {
                ggml_backend_tensor_get(mask, row.data(), i*mask->nb[1], row.size()*sizeof(row[0]));
            }
            const auto  is_visible = [](ggml_fp16_t bias) { return ggml_fp16_to_fp32(bias) != -INFINITY; };
            const float span[]     = { (float) (std::find_if(row.begin(), row.end(), is_visible) - row.begin()),
                                       (float) (row.rend() - std::find_if(row.rbegin(), row.rend(), is_visible) - 1) };
            out.write((const char *) span, sizeof(span));
        }
    }

    static bool watch(ggml_tensor * node, bool ask, void * data) {
        if (ask) {
            return node->op == GGML_OP_FLASH_ATTN_EXT && node->src[1]->ne[0] == node->src[2]->ne[0];
        }
        head_writer &       self    = *(head_writer *) data;
        const ggml_tensor * q       = node->src[0];
        const int64_t       head    = self.head_sizes.size() % q->ne[2];
        const int64_t       kv_head = head / (q->ne[2] / node->src[1]->ne[2]);

        // Q takes up any difference between the model's scale and 1/sqrt(d).
        float scale;
        memcpy(&scale, node->op_params, sizeof(scale));
        self.write(q, head, scale*sqrtf(q->ne[0]));
        self.write(node->src[1], kv_head, 1.0f);
        self.write(node->src[2], kv_head, 1.0f);
        self.write_spans(node->src[3]);
        self.head_sizes.push_back(q->ne[0]);
        return true;
    }
};

using op_counts = std::map<std::string, long long>;

bool count_op(ggml_tensor * node, bool /*ask*/, void * data) {
    (*(op_counts *) data)[ggml_op_name(node->op)]++;
    return false;
}

std::string json_counts(const op_counts & ops) {
    std::string nodes;
    for (const auto & [name, count] : ops) {
        nodes += (nodes.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(count);
    }
    return "{" + nodes + "}";
}

void run(const std::vector<std::string> & args) {
    if (args.size() == 2 && args[0] == "tokenize") {
        tokenize(args[1]);
        return;
    }
    const bool capturing = args.size() == 5 && args[0] == "capture";
    require(capturing || (args.size() == 8 && args[0] == "decode"), USAGE);

    const tokens  all{ std::istream_iterator<llama_token>(std::cin), {} };
    const int     n       = (int) all.size();
    const int     threads = std::stoi(args[3]);
    std::ofstream out(args[4], std::ios::binary);
    require(out.good(), "cannot write " + args[4]);

    if (capturing) {
        head_writer heads{ out, n };
        session(args[1], args[2], threads, n, n, GGML_TYPE_F16, head_writer::watch, &heads).feed(all.data(), n);
        printf("{\"head_sizes\": %s}\n", json_list(heads.head_sizes).c_str());
    } else {
        const int n_prefix = std::stoi(args[5]);
        require(0 < n_prefix && n_prefix <= n, "the prefix does not fit the tokens");

        op_counts ops;
        session   model(args[1], args[2], threads, n, PROMPT_BATCH, cache_type(args[7]), count_op, &ops);
        model.prefill({ all.begin(), all.begin() + n_prefix }, args[6]);
        const op_counts prompt_ops = std::exchange(ops, {});
        for (int i = n_prefix; i < n; i++) {
            if (all[i] == REWIND) {
                model.rewind(n_prefix);
            } else {
                out.write((const char *) model.feed(&all[i], 1), model.vocab_size()*sizeof(float));
            }
        }

        const llama_attn_transform_stats stats = model.stats();
        printf("{\"vocab\": %d, \"prompt_ops\": %s, \"ops\": %s, "
               "\"counts\": {\"n_tokens\": %" PRIu64 ", \"n_rows\": %" PRIu64 ", \"n_rows_exact\": %" PRIu64 "}}\n",
               model.vocab_size(), json_counts(prompt_ops).c_str(), json_counts(ops).c_str(), stats.n_tokens, stats.n_rows, stats.n_rows_exact);
    }
    require(out.flush().good(), "cannot write " + args[4]);
}

void log_problems(ggml_log_level level, const char * text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN) {
        fputs(text, stderr);
    }
}

}  // namespace

int main(int argc, char ** argv) {
    try {
        llama_log_set(log_problems, nullptr);
        ggml_backend_load_all();
        llama_backend_init();
        run({ argv + 1, argv + argc });
        llama_backend_free();
        return 0;
    } catch (const std::exception & error) {
        fprintf(stderr, "decode-text: %s\n", error.what());
        return 1;
    }
}
