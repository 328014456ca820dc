// Drives llama.cpp's samplers for the tests: one command a line on stdin, one line of JSON for each on stdout.
//
//   driver MODEL DEVICE SEQUENCES OUTPUTS_A_SEQUENCE UBATCH
//   chain SEQ backend|host|none STAGE ARGS...   gives a sequence new samplers
//   forget                                      empties the memory of all sequences
//   decode SEQ TOKEN IS_OUTPUT ...              decodes a batch, then samples and accepts each output
//   stats

#include "llama-cpp.h"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

static int n_reserves, n_nodes, n_inputs;

static void read_log(ggml_log_level level, const char * text, void *) {
    if (const char * nodes = strstr(text, ": nodes = "); nodes && strstr(text, "sched_reserve")) {
        n_reserves++;
        n_nodes  = atoi(nodes + strlen(": nodes = "));
        n_inputs = atoi(strstr(text, "input tensors = ") + strlen("input tensors = "));
    } else if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

static llama_sampler * read_stage(const std::string & name, std::istream & words, int n_vocab) {
    const auto number = [&] {
        std::string word;
        words >> word;
        return std::stof(word);
    };
    std::vector<float> a(number());
    for (float & value : a) {
        value = number();
    }
    if (name == "bias") {
        std::vector<llama_logit_bias> bias;
        for (size_t i = 0; i < a.size(); i += 2) {
            bias.push_back({ (llama_token) a[i], a[i + 1] });
        }
        return llama_sampler_init_logit_bias(n_vocab, bias.size(), bias.data());
    }
    if (name == "penalties") { return llama_sampler_init_penalties(n_vocab, a.at(0), a.at(1), a.at(2), a.at(3)); }
    if (name == "top_k")     { return llama_sampler_init_top_k(a.at(0)); }
    if (name == "top_p")     { return llama_sampler_init_top_p(a.at(0), a.size() > 1 ? a[1] : 0); }
    if (name == "min_p")     { return llama_sampler_init_min_p(a.at(0), 0); }
    if (name == "typical")   { return llama_sampler_init_typical(a.at(0), 0); }
    if (name == "temp")      { return llama_sampler_init_temp(a.at(0)); }
    if (name == "temp_ext")  { return llama_sampler_init_temp_ext(a.at(0), a.at(1), 1.0f); }
    if (name == "dist")      { return llama_sampler_init_dist(a.at(0)); }
    if (name == "greedy")    { return llama_sampler_init_greedy(); }
    GGML_ABORT("unknown stage %s", name.c_str());
}

template <typename T>
static void print_list(const char * name, const T * values, size_t n) {
    printf(", \"%s\": [", name);
    for (size_t i = 0; i < n; i++) {
        const double value = values[i];
        printf(i > 0 ? "," : "");
        printf(std::isnan(value) ? "NaN" : std::isinf(value) ? value < 0 ? "-Infinity" : "Infinity" : "%.9g", value);
    }
    printf("]");
}

static void decode(llama_context * ctx, std::istream & words, std::map<int, llama_sampler_ptr> & chains, int n_vocab) {
    llama_batch        batch = llama_batch_init(llama_n_batch(ctx), 0, 1);
    std::map<int, int> added;
    for (int seq, token, is_output; words >> seq >> token >> is_output; batch.n_tokens++) {
        const int i = batch.n_tokens;
        batch.token[i]     = token;
        batch.pos[i]       = llama_memory_seq_pos_max(llama_get_memory(ctx), seq) + ++added[seq];
        batch.n_seq_id[i]  = 1;
        batch.seq_id[i][0] = seq;
        batch.logits[i]    = is_output;
    }
    GGML_ASSERT(llama_decode(ctx, batch) == 0);

    printf("[");
    for (int i = 0, n_rows = 0; i < batch.n_tokens; i++) {
        if (!batch.logits[i]) {
            continue;
        }
        llama_sampler * chain = chains[batch.seq_id[i][0]].get();
        printf("%s{\"on_backend\": %s", n_rows++ ? ", " : "", llama_get_sampled_token_ith(ctx, i) != LLAMA_TOKEN_NULL ? "true" : "false");
        print_list("ids",    llama_get_sampled_candidates_ith(ctx, i), llama_get_sampled_candidates_count_ith(ctx, i));
        print_list("logits", llama_get_logits_ith(ctx, i), chain ? llama_get_sampled_candidates_count_ith(ctx, i) : n_vocab);
        print_list("probs",  llama_get_sampled_probs_ith(ctx, i), llama_get_sampled_probs_count_ith(ctx, i));
        printf(", \"token\": %d}", chain ? llama_sampler_sample(chain, ctx, i) : LLAMA_TOKEN_NULL);
    }
    printf("]");
    llama_batch_free(batch);
}

int main(int argc, char ** argv) {
    GGML_ASSERT(argc == 6);
    llama_log_set(read_log, nullptr);
    ggml_backend_load_all_from_path(getenv("BACKENDS"));

    ggml_backend_dev_t devices[] = { strcmp(argv[2], "CPU") == 0 ? nullptr : ggml_backend_dev_by_name(argv[2]), nullptr };
    GGML_ASSERT(devices[0] || strcmp(argv[2], "CPU") == 0);

    llama_model_params model_params = llama_model_default_params();
    model_params.devices = devices;
    llama_model_ptr model(llama_model_load_from_file(argv[1], model_params));
    GGML_ASSERT(model);
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model.get()));

    std::map<int, llama_sampler_ptr> chains;

    llama_context_params params = llama_context_default_params();
    params.n_seq_max             = atoi(argv[3]);
    params.n_outputs_max_per_seq = atoi(argv[4]);
    params.n_ubatch              = atoi(argv[5]);
    params.n_ctx                 = 512*params.n_seq_max;
    params.n_batch               = 256;
    params.n_threads             = 1;
    params.n_threads_batch       = 1;
    llama_context_ptr ctx(llama_init_from_model(model.get(), params));
    GGML_ASSERT(ctx);

    for (std::string line, command; std::getline(std::cin, line);) {
        std::istringstream words(line);
        words >> command;
        if (command == "decode") {
            decode(ctx.get(), words, chains, n_vocab);
        } else if (command == "chain") {
            int         seq;
            std::string place;
            words >> seq >> place;

            // As in llama-server, the old chain is freed before the context hears of the new one.
            chains[seq].reset(place == "none" ? nullptr : llama_sampler_chain_init(llama_sampler_chain_default_params()));
            for (std::string name; words >> name;) {
                llama_sampler_chain_add(chains[seq].get(), read_stage(name, words, n_vocab));
            }
            GGML_ASSERT(llama_set_sampler(ctx.get(), seq, place == "backend" ? chains[seq].get() : nullptr));
            printf("null");
        } else if (command == "forget") {
            llama_memory_clear(llama_get_memory(ctx.get()), false);
            printf("null");
        } else {
            GGML_ASSERT(command == "stats");
            printf("{\"reserves\": %d, \"nodes\": %d, \"inputs\": %d, \"reused\": %d}", n_reserves, n_nodes, n_inputs, llama_perf_context(ctx.get()).n_reused);
        }
        printf("\n");
        fflush(stdout);
    }
}
