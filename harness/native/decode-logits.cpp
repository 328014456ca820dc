// Runs real single-token decode steps on seeded tokens, and records their logits or their times.
// The tokens never depend on the logits, so two runs can be compared step by step.

#include "driver.h"
#include "ggml-backend.h"
#include "llama-cpp.h"

#include <algorithm>
#include <cfloat>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

const char * const USAGE =
    "usage: decode-logits --device NAME [--threads N] RUN [--next RUN]...\n"
    "RUN:   --model FILE [--lora FILE] [--seqs N] [--steps N] [--churn] [--out FILE] [--time]\n"
    "       [--cache TYPE] [--prompt N] [--depth N]\n"
    "  --cache  the type of the KV cache, such as q8_0\n"
    "  --prompt the tokens that each sequence starts with\n"
    "  --depth  fill one sequence to this length with shifted copies of its prompt, in a unified cache\n"
    "  --churn  change the set of active sequences as the run goes on, and copy and restart some\n"
    "  --out    write the logits as F32, one row for each decoded token\n"
    "  --time   report each step's nanoseconds, and look at the logits of the last step only\n"
    "Prints one line of JSON for each run.\n";

constexpr int MAX_BATCH   = 512;
constexpr int CHURN_STEPS = 8;  // long enough for a CUDA graph to be captured and replayed between changes

struct run_options {
    std::string model;
    std::string lora;
    std::string out;
    ggml_type   cache  = GGML_TYPE_F16;
    int         seqs   = 1;
    int         steps  = 256;
    int         prompt = 16;
    int         depth  = 0;
    bool        churn  = false;
    bool        time   = false;
};

struct options {
    std::string              device;
    int                      threads = 1;
    std::vector<run_options> runs{ 1 };
};

options parse(int argc, char ** argv) {
    options parsed;
    for (int i = 1; i < argc; i++) {
        const std::string flag = argv[i];

        const auto text = [&]() -> std::string {
            require(i + 1 < argc, flag + " needs a value");
            return argv[++i];
        };
        const auto count = [&] {
            const std::string digits = text();
            const bool numeric = !digits.empty() && digits.size() < 8 && digits.find_first_not_of("0123456789") == std::string::npos;
            require(numeric && std::stoi(digits) > 0, flag + " needs a positive number, not '" + digits + "'");
            return std::stoi(digits);
        };

        run_options & run = parsed.runs.back();
        if      (flag == "--device")  { parsed.device  = text();  }
        else if (flag == "--threads") { parsed.threads = count(); }
        else if (flag == "--model")   { run.model      = text();  }
        else if (flag == "--lora")    { run.lora       = text();  }
        else if (flag == "--out")     { run.out        = text();  }
        else if (flag == "--seqs")    { run.seqs       = count(); }
        else if (flag == "--steps")   { run.steps      = count(); }
        else if (flag == "--prompt")  { run.prompt     = count(); }
        else if (flag == "--depth")   { run.depth      = count(); }
        else if (flag == "--cache")   { run.cache      = cache_type(text()); }
        else if (flag == "--churn")   { run.churn      = true;    }
        else if (flag == "--time")    { run.time       = true;    }
        else if (flag == "--next")    { parsed.runs.emplace_back(); }
        else                          { throw std::runtime_error("unknown option " + flag + "\n" + USAGE); }
    }
    require(!parsed.device.empty(), std::string("--device is missing\n") + USAGE);
    for (const run_options & run : parsed.runs) {
        require(!run.model.empty(), "--model is missing");
        require(!run.churn || run.seqs > 1, "--churn needs --seqs 2 or more");
        require(!run.depth || (run.seqs == 1 && run.depth % run.prompt == 0), "--depth needs one sequence, and a multiple of --prompt");
        require(!run.time || run.out.empty(), "--time and --out exclude each other");
    }
    return parsed;
}

llama_model_ptr load_model(const std::string & path, ggml_backend_dev_t device) {
    const bool         on_cpu    = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
    ggml_backend_dev_t devices[] = { on_cpu ? nullptr : device, nullptr };

    llama_model_params params = llama_model_default_params();
    params.devices      = devices;
    params.n_gpu_layers = on_cpu ? 0 : -1;

    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    require(model != nullptr, "cannot load the model " + path);
    return model;
}

// A model's context, with its sequences and the seeded stream that feeds them.
class decoder {
  public:
    decoder(const run_options & run, ggml_backend_dev_t device, int threads) :
        model(load_model(run.model, device)),
        n_vocab(llama_vocab_n_tokens(llama_model_get_vocab(model.get()))),
        positions(run.seqs, 0),
        active(run.seqs) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx           = run.seqs * GGML_PAD(std::max(run.prompt, run.depth) + run.steps, 256);
        params.n_seq_max       = run.depth ? 2 : run.seqs;
        params.n_batch         = std::max(run.seqs, std::min(run.prompt, MAX_BATCH));
        params.n_ubatch        = params.n_batch;
        params.n_threads       = threads;
        params.n_threads_batch = threads;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        params.type_k          = run.cache;
        params.type_v          = run.cache;
        params.kv_unified      = run.churn || run.depth;  // lets sequences share cells, and any set of them a step
        context.reset(llama_init_from_model(model.get(), params));
        require(context != nullptr, "cannot make a context for " + run.model);

        if (!run.lora.empty()) {
            llama_adapter_lora * adapter = llama_adapter_lora_init(model.get(), run.lora.c_str());  // freed with the model
            float                scale   = 1.0f;
            require(adapter != nullptr && llama_set_adapters_lora(context.get(), &adapter, 1, &scale) == 0,
                    "cannot apply the adapter " + run.lora);
        }

        batch.reset(llama_batch_ext_init(context.get()));
        std::iota(active.begin(), active.end(), 0);
        for (const llama_seq_id seq : active) {
            read_prompt(seq, run.prompt);
        }
        if (run.depth > run.prompt) {
            fill(run.depth);
        }
    }

    // Decodes one token of each active sequence, and returns how many those are.
    int step() {
        for (const llama_seq_id seq : active) {
            add_token(seq, true);
        }
        process();
        return (int) active.size();
    }

    // Draws a new set of active sequences. Every other time, one sequence first becomes a copy of another or starts again.
    void churn() {
        const int          n_seqs = (int) positions.size();
        const llama_seq_id source = draw(n_seqs);
        const llama_seq_id target = (source + 1 + draw(n_seqs - 1)) % n_seqs;

        if (++n_churns % 2 == 0) {
            llama_memory_t memory = llama_get_memory(context.get());
            require(llama_memory_seq_rm(memory, target, -1, -1), "cannot remove a sequence");
            positions[target] = 0;
            if (n_churns % 8 != 0) {
                llama_memory_seq_cp(memory, source, target, -1, -1);
                positions[target] = positions[source];
            }
        }

        active.clear();
        for (llama_seq_id seq = 0; seq < n_seqs; seq++) {
            if (seq == target || draw(3) != 0) {
                active.push_back(seq);
            }
        }
    }

    const float * logits(int row) const { return llama_get_logits_ith(context.get(), row); }

    int vocab_size() const { return n_vocab; }

  private:
    // Unlike the standard distributions, this gives the same numbers with every C++ library.
    int draw(int bound) { return (int) (random() % bound); }

    void add_token(llama_seq_id seq, bool want_logits) {
        const int32_t index = llama_batch_ext_add_token(batch.get(), seq, draw(n_vocab));
        require(llama_batch_ext_set_pos(batch.get(), index, &positions[seq]) &&
                llama_batch_ext_set_output_logits(batch.get(), index, want_logits), "cannot add a token to the batch");
        positions[seq]++;
    }

    void read_prompt(llama_seq_id seq, int tokens) {
        for (int i = 1; i <= tokens; i++) {
            add_token(seq, i == tokens);
            if (i == tokens || i % llama_n_batch(context.get()) == 0) {
                process();
            }
        }
    }

    // A step costs the same whatever tokens came before, and reading a long prompt takes many times longer than the steps.
    void fill(int depth) {
        llama_memory_t memory = llama_get_memory(context.get());
        llama_pos &    length = positions[0];

        if (!llama_memory_can_shift(memory) || llama_model_is_hybrid(model.get()) || llama_model_is_recurrent(model.get())) {
            return read_prompt(0, depth - length);
        }

        std::vector<uint8_t> state(llama_state_seq_get_size(context.get(), 0));
        require(llama_state_seq_get_data(context.get(), state.data(), state.size(), 0) > 0, "cannot save the prompt");

        for (const llama_pos prompt = length; length < depth; length += prompt) {
            require(llama_state_seq_set_data(context.get(), state.data(), state.size(), 1) > 0, "cannot copy the prompt");
            llama_memory_seq_add(memory, 1, -1, -1, length);
            llama_memory_seq_cp(memory, 1, 0, -1, -1);
            llama_memory_seq_rm(memory, 1, -1, -1);
        }
        require(llama_memory_seq_pos_max(memory, 0) == depth - 1, "the copies of the prompt do not reach the depth");
    }

    void process() {
        require(llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "a decode step failed");
        llama_synchronize(context.get());
        llama_batch_ext_clear(batch.get());
    }

    llama_model_ptr           model;
    llama_context_ptr         context;
    llama_batch_ext_ptr       batch;
    int                       n_vocab;
    std::vector<llama_pos>    positions;
    std::vector<llama_seq_id> active;
    std::mt19937              random{ 1 };
    int                       n_churns = 0;
};

void execute(const run_options & run, ggml_backend_dev_t device, int threads) {
    decoder   session(run, device, threads);
    const int n_vocab = session.vocab_size();

    std::ofstream out;
    if (!run.out.empty()) {
        out.open(run.out, std::ios::binary);
        require(out.good(), "cannot write " + run.out);
    }

    long long   tokens     = 0;
    long long   non_finite = 0;
    std::string step_ns;
    for (int step = 1; step <= run.steps; step++) {
        const auto                     start   = std::chrono::steady_clock::now();
        const int                      rows    = session.step();
        const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;

        tokens += rows;
        if (run.time) {
            step_ns += (step > 1 ? ", " : "") + std::to_string(elapsed.count());
        }
        for (int row = 0; row < rows && (!run.time || step == run.steps); row++) {
            const float * logits = session.logits(row);
            non_finite += std::count_if(logits, logits + n_vocab, [](float x) { return !(std::fabs(x) <= FLT_MAX); });
            if (out.is_open()) {
                out.write((const char *) logits, n_vocab * sizeof(float));
            }
        }
        if (run.churn && step % CHURN_STEPS == 0) {
            session.churn();
        }
    }
    require(!out.is_open() || out.flush().good(), "cannot write " + run.out);

    printf("{\"seqs\": %d, \"steps\": %d, \"tokens\": %lld, \"vocab\": %d, \"non_finite\": %lld, \"step_ns\": [%s]}\n",
           run.seqs, run.steps, tokens, n_vocab, non_finite, step_ns.c_str());
    fflush(stdout);
}

void log_errors(ggml_log_level level, const char * text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

}  // namespace

int main(int argc, char ** argv) {
    try {
        const options parsed = parse(argc, argv);

        llama_log_set(log_errors, nullptr);
        ggml_backend_load_all();
        llama_backend_init();

        ggml_backend_dev_t device = ggml_backend_dev_by_name(parsed.device.c_str());
        require(device != nullptr, "there is no device named " + parsed.device);
        for (const run_options & run : parsed.runs) {
            execute(run, device, parsed.threads);
        }
        llama_backend_free();
        return 0;
    } catch (const std::exception & error) {
        fprintf(stderr, "decode-logits: %s\n", error.what());
        return 1;
    }
}
