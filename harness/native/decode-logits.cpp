// Runs real single-token decode steps on seeded tokens or on a text, and records their logits or their times.
// The tokens never depend on the logits, so two runs can be compared step by step.

#include "driver.h"
#include "ggml-backend.h"
#include "llama-cpp.h"

#include <algorithm>
#include <cfloat>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

const char * const USAGE =
    "usage: decode-logits --device NAME [--threads N] RUN [--next RUN]...\n"
    "RUN:   --model FILE [--lora FILE] [--seqs N] [--steps N] [--churn] [--out FILE] [--time]\n"
    "       [--cache TYPE] [--prompt N] [--depth N] [--unified] [--ubatch N] [--prompt-logits] [--text FILE] [--repeat N] [--draft N]\n"
    "       [--gpu-layers N] [--second NAME --split layer|tensor [--share PERCENT]] [--no-reuse] [--inputs FILE]\n"
    "       [--choices FILE] [--cpu-experts] [--separate] [--count]\n"
    "  --cache         the type of the KV cache, such as q8_0\n"
    "  --prompt        the tokens that each sequence starts with\n"
    "  --depth         fill one sequence to this length with shifted copies of its prompt, in a unified cache\n"
    "  --churn         change the set of active sequences as the run goes on, and copy and restart some\n"
    "  --out           write the logits as F32, one row for each decoded token\n"
    "  --time          report each step's nanoseconds, and look at the logits of the last step only\n"
    "  --unified       keep all sequences in one cache\n"
    "  --separate      give each its own, even with --churn\n"
    "  --ubatch        evaluate a batch in parts of this many tokens\n"
    "  --prompt-logits count each token of a prompt as a decoded one\n"
    "  --text          take the tokens from this text, over and over, in place of seeded ones\n"
    "  --repeat        do the prompts and the steps this many times, each from an empty cache\n"
    "  --draft         add so many tokens of each sequence to a step, and then take back some, as when a draft is verified\n"
    "  --cpu-experts   keep the experts on the CPU\n"
    "  --gpu-layers    leave the other layers on the CPU\n"
    "  --second        split the model with this device, which gets --share percent of it\n"
    "  --no-reuse      build the graph anew for each evaluation\n"
    "  --inputs        read the input of each product with weights in an evaluation callback, and write them as F32\n"
    "  --choices       the same for the ids of the experts that each layer chose\n"
    "  --count         count the evaluations of a graph, in a callback\n"
    "Prints one line of JSON for each run.\n";

constexpr int MAX_BATCH   = 512;
constexpr int CHURN_STEPS = 8;  // long enough for a CUDA graph to be captured and replayed between changes

struct run_options {
    std::string model;
    std::string lora;
    std::string out;
    std::string inputs;
    std::string choices;
    std::string text;
    std::string second;
    std::string split;
    ggml_type   cache         = GGML_TYPE_F16;
    int         seqs          = 1;
    int         steps         = 256;
    int         prompt        = 16;
    int         depth         = 0;
    int         ubatch        = 0;
    int         repeat        = 1;
    int         draft         = 0;
    int         gpu_layers    = -1;
    int         share         = 50;
    bool        churn         = false;
    bool        time          = false;
    bool        unified       = false;
    bool        separate      = false;
    bool        counts        = false;
    bool        prompt_logits = false;
    bool        reuse         = true;
    bool        cpu_experts   = false;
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
        if      (flag == "--device")        { parsed.device     = text(); }
        else if (flag == "--threads")       { parsed.threads    = count(); }
        else if (flag == "--model")         { run.model         = text(); }
        else if (flag == "--lora")          { run.lora          = text(); }
        else if (flag == "--out")           { run.out           = text(); }
        else if (flag == "--inputs")        { run.inputs        = text(); }
        else if (flag == "--choices")       { run.choices       = text(); }
        else if (flag == "--text")          { run.text          = text(); }
        else if (flag == "--second")        { run.second        = text(); }
        else if (flag == "--split")         { run.split         = text(); }
        else if (flag == "--seqs")          { run.seqs          = count(); }
        else if (flag == "--steps")         { run.steps         = count(); }
        else if (flag == "--prompt")        { run.prompt        = count(); }
        else if (flag == "--depth")         { run.depth         = count(); }
        else if (flag == "--ubatch")        { run.ubatch        = count(); }
        else if (flag == "--repeat")        { run.repeat        = count(); }
        else if (flag == "--draft")         { run.draft         = count(); }
        else if (flag == "--gpu-layers")    { run.gpu_layers    = count(); }
        else if (flag == "--share")         { run.share         = count(); }
        else if (flag == "--cache")         { run.cache         = cache_type(text()); }
        else if (flag == "--churn")         { run.churn         = true; }
        else if (flag == "--time")          { run.time          = true; }
        else if (flag == "--unified")       { run.unified       = true; }
        else if (flag == "--separate")      { run.separate      = true; }
        else if (flag == "--count")         { run.counts        = true; }
        else if (flag == "--prompt-logits") { run.prompt_logits = true; }
        else if (flag == "--no-reuse")      { run.reuse         = false; }
        else if (flag == "--cpu-experts")   { run.cpu_experts   = true; }
        else if (flag == "--next")          { parsed.runs.emplace_back(); }
        else                                { throw std::runtime_error("unknown option " + flag + "\n" + USAGE); }
    }
    require(!parsed.device.empty(), std::string("--device is missing\n") + USAGE);
    for (const run_options & run : parsed.runs) {
        require(!run.model.empty(), "--model is missing");
        require(!run.churn || run.seqs > 1, "--churn needs --seqs 2 or more");
        require(!run.depth || (run.seqs == 1 && run.depth % run.prompt == 0), "--depth needs one sequence, and a multiple of --prompt");
        require(!run.time || run.out.empty(), "--time and --out exclude each other");
        require(run.second.empty() ? run.split.empty() : run.split == "layer" || run.split == "tensor", "--second goes with --split layer or --split tensor");
        require(run.inputs.empty() || run.choices.empty(), "--inputs and --choices exclude each other");
        require(run.share < 100, "--share needs a percentage below 100");
    }
    return parsed;
}

ggml_backend_dev_t find_device(const std::string & name) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name(name.c_str());
    require(device != nullptr, "there is no device named " + name);
    return device;
}

llama_model_ptr load_model(const run_options & run, ggml_backend_dev_t device) {
    const bool         on_cpu    = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU && run.second.empty();
    ggml_backend_dev_t devices[] = { on_cpu ? nullptr : device, run.second.empty() ? nullptr : find_device(run.second), nullptr };

    llama_model_params params = llama_model_default_params();
    params.devices      = devices;
    params.n_gpu_layers = on_cpu ? 0 : run.gpu_layers;

    const llama_model_tensor_buft_override overrides[] = { { "_exps", ggml_backend_cpu_buffer_type() }, {} };
    if (run.cpu_experts) {
        params.tensor_buft_overrides = overrides;
    }

    std::vector<float> shares(llama_max_devices());
    if (!run.second.empty()) {
        shares[0]           = 100 - run.share;
        shares[1]           = run.share;
        params.tensor_split = shares.data();
        params.split_mode   = run.split == "tensor" ? LLAMA_SPLIT_MODE_TENSOR : LLAMA_SPLIT_MODE_LAYER;
    }

    llama_model_ptr model(llama_model_load_from_file(run.model.c_str(), params));
    require(model != nullptr, "cannot load the model " + run.model);
    return model;
}

std::vector<llama_token> read_tokens(const std::string & path, const llama_vocab * vocab) {
    std::ifstream file(path, std::ios::binary);
    require(file.good(), "cannot read " + path);
    const std::string text{ std::istreambuf_iterator<char>(file), {} };

    std::vector<llama_token> tokens(2*text.size() + 8);
    const int                n = llama_tokenize(vocab, text.data(), (int) text.size(), tokens.data(), (int) tokens.size(), false, false);
    require(n > 0, "found no token in " + path);
    tokens.resize(n);
    return tokens;
}

// Counts the values that are not finite, and writes them all to a file if there is one.
class recorder {
  public:
    long long rows       = 0;
    long long non_finite = 0;

    explicit recorder(const std::string & path) : path(path) {
        if (!path.empty()) {
            file.open(path, std::ios::binary);
            require(file.good(), "cannot write " + path);
        }
    }

    void add(const float * values, size_t count) {
        rows       += 1;
        non_finite += std::count_if(values, values + count, [](float x) { return !(std::fabs(x) <= FLT_MAX); });
        if (file.is_open()) {
            file.write((const char *) values, count * sizeof(float));
        }
    }

    void finish() { require(!file.is_open() || file.flush().good(), "cannot write " + path); }

  private:
    std::string   path;
    std::ofstream file;
};

// Reads what llama-imatrix reads. A backend may reorder a graph, so the inputs are kept by the name of their weights.
struct input_reader {
    std::map<std::string, std::vector<float>> inputs;

    static bool watch(ggml_tensor * node, bool ask, void * data) {
        const ggml_tensor * weights = node->src[0];
        const ggml_tensor * input   = node->src[1];
        if (ask) {
            return node->op == GGML_OP_MUL_MAT && strstr(weights->name, ".weight") && input->type == GGML_TYPE_F32 && ggml_is_contiguous(input);
        }
        std::vector<float> & values = ((input_reader *) data)->inputs[weights->name];
        const size_t         known  = values.size();
        values.resize(known + ggml_nelements(input));
        ggml_backend_tensor_get(input, values.data() + known, 0, ggml_nbytes(input));
        return true;
    }

    static bool watch_choices(ggml_tensor * node, bool ask, void * data) {
        if (ask) {
            return node->op == GGML_OP_MUL_MAT_ID && strstr(node->src[0]->name, "down");
        }
        const ggml_tensor *  ids    = node->src[2];
        std::vector<float> & values = ((input_reader *) data)->inputs[node->src[0]->name];
        std::vector<int32_t> row(ids->ne[0]);
        for (int64_t token = 0; token < ids->ne[1]; token++) {
            ggml_backend_tensor_get(ids, row.data(), token * ids->nb[1], row.size() * sizeof(int32_t));
            values.insert(values.end(), row.begin(), row.end());
        }
        return true;
    }
};

// A model's context, with its sequences and the stream of tokens that feeds them.
class decoder {
  public:
    recorder logits;
    recorder inputs;
    int      evaluations = 0;

    decoder(const run_options & run, ggml_backend_dev_t device, int threads) :
        logits(run.out),
        inputs(run.inputs + run.choices),
        run(run),
        model(load_model(run, device)),
        vocab(llama_model_get_vocab(model.get())),
        n_vocab(llama_vocab_n_tokens(vocab)),
        text(run.text.empty() ? std::vector<llama_token>() : read_tokens(run.text, vocab)) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx           = run.seqs * GGML_PAD(std::max(run.prompt, run.depth) + run.steps * (1 + run.draft), 256);
        params.n_seq_max       = run.depth ? 2 : run.seqs;
        params.n_batch         = std::max(run.seqs * (1 + run.draft), std::min(run.prompt, MAX_BATCH));
        params.n_ubatch        = run.ubatch ? run.ubatch : params.n_batch;
        params.n_rs_seq        = run.draft;
        params.n_threads       = threads;
        params.n_threads_batch = threads;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        params.type_k          = run.cache;
        params.type_v          = run.cache;
        params.kv_unified      = run.unified || (run.churn && !run.separate) || run.depth;  // lets sequences share cells, and any set of them a step
        if (!run.inputs.empty() || !run.choices.empty()) {
            params.cb_eval           = run.choices.empty() ? input_reader::watch : input_reader::watch_choices;
            params.cb_eval_user_data = &reader;
        }
        if (run.counts) {
            params.cb_eval_user_data = &evaluations;
            params.cb_eval           = [](ggml_tensor * node, bool ask, void * count) {
                *(int *) count += ask && strcmp(node->name, "attn_norm-0") == 0;
                return !ask;
            };
        }
        setenv("LLAMA_GRAPH_REUSE_DISABLE", run.reuse ? "0" : "1", 1);  // a context reads it when it is made
        context.reset(llama_init_from_model(model.get(), params));
        require(context != nullptr, "cannot make a context for " + run.model);

        if (!run.lora.empty()) {
            llama_adapter_lora * adapter = llama_adapter_lora_init(model.get(), run.lora.c_str());  // freed with the model
            float                scale   = 1.0f;
            require(adapter != nullptr && llama_set_adapters_lora(context.get(), &adapter, 1, &scale) == 0,
                    "cannot apply the adapter " + run.lora);
        }

        batch.reset(llama_batch_ext_init(context.get()));
    }

    // Reads each sequence's prompt into an empty cache.
    void start() {
        if (!positions.empty()) {
            llama_memory_clear(llama_get_memory(context.get()), true);
        }
        positions.assign(run.seqs, 0);
        active.resize(run.seqs);
        std::iota(active.begin(), active.end(), 0);
        for (const llama_seq_id seq : active) {
            read_prompt(seq, run.prompt);
        }
        if (run.depth > run.prompt) {
            fill(run.depth);
        }
    }

    // Decodes a token and a draft of each active sequence, and returns how many tokens those are.
    int step() {
        for (const llama_seq_id seq : active) {
            for (int i = 0; i <= run.draft; i++) {
                add_token(seq, true);
            }
        }
        process();
        for (size_t i = 0; run.draft > 0 && i < active.size(); i++) {
            positions[active[i]] -= draw(run.draft + 1);
            require(llama_memory_seq_rm(llama_get_memory(context.get()), active[i], positions[active[i]], -1), "cannot take back a draft");
        }
        return (int) active.size() * (1 + run.draft);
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

    // Records the logits of the last batch.
    void record(int rows) {
        for (int row = 0; row < rows; row++) {
            logits.add(llama_get_logits_ith(context.get(), row), n_vocab);
        }
    }

    int vocab_size() const { return n_vocab; }

  private:
    // Unlike the standard distributions, this gives the same numbers with every C++ library.
    int draw(int bound) { return (int) (random() % bound); }

    llama_token next_token(llama_seq_id seq) {
        if (text.empty()) {
            return draw(n_vocab);
        }
        return positions[seq] == 0 && llama_vocab_get_add_bos(vocab) ? llama_vocab_bos(vocab) : text[n_read++ % text.size()];
    }

    void add_token(llama_seq_id seq, bool want_logits) {
        const int32_t index = llama_batch_ext_add_token(batch.get(), seq, next_token(seq));
        require(llama_batch_ext_set_pos(batch.get(), index, &positions[seq]) &&
                llama_batch_ext_set_output_logits(batch.get(), index, want_logits), "cannot add a token to the batch");
        positions[seq]++;
    }

    void read_prompt(llama_seq_id seq, int tokens) {
        for (int i = 1; i <= tokens; i++) {
            add_token(seq, run.prompt_logits || i == tokens);
            if (i == tokens || i % llama_n_batch(context.get()) == 0) {
                process();
                record(run.prompt_logits ? (i - 1) % llama_n_batch(context.get()) + 1 : 0);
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
        for (const auto & [name, values] : reader.inputs) {
            inputs.add(values.data(), values.size());
        }
        reader.inputs.clear();
    }

    const run_options &       run;
    llama_model_ptr           model;
    const llama_vocab *       vocab;
    int                       n_vocab;
    std::vector<llama_token>  text;
    size_t                    n_read = 0;
    input_reader              reader;
    llama_context_ptr         context;
    llama_batch_ext_ptr       batch;
    std::vector<llama_pos>    positions;
    std::vector<llama_seq_id> active;
    std::mt19937              random{ 1 };
    int                       n_churns = 0;
};

// llama.cpp tells this to its log alone.
bool pipelined = false;

void execute(const run_options & run, ggml_backend_dev_t device, int threads) {
    pipelined = false;
    decoder session(run, device, threads);

    long long   unread = 0;
    std::string step_ns;
    for (int round = 0; round < run.repeat; round++) {
        session.start();
        for (int step = 1; step <= run.steps; step++) {
            const auto                     start   = std::chrono::steady_clock::now();
            const int                      rows    = session.step();
            const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;

            if (run.time) {
                step_ns += (step_ns.empty() ? "" : ", ") + std::to_string(elapsed.count());
            }
            if (run.time && step < run.steps) {
                unread += rows;
            } else {
                session.record(rows);
            }
            if (run.churn && step % CHURN_STEPS == 0) {
                session.churn();
            }
        }
    }
    session.logits.finish();
    session.inputs.finish();

    printf("{\"seqs\": %d, \"steps\": %d, \"tokens\": %lld, \"vocab\": %d, \"non_finite\": %lld, \"pipelined\": %s, \"evaluations\": %d, \"step_ns\": [%s]}\n",
           run.seqs, run.steps, session.logits.rows + unread, session.vocab_size(), session.logits.non_finite + session.inputs.non_finite,
           pipelined ? "true" : "false", session.evaluations, step_ns.c_str());
    fflush(stdout);
}

void read_log(ggml_log_level level, const char * text, void *) {
    if (strstr(text, "pipeline parallelism")) {
        pipelined = strstr(text, "enabled") != nullptr;
    }
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

}  // namespace

int main(int argc, char ** argv) {
    try {
        const options parsed = parse(argc, argv);

        llama_log_set(read_log, nullptr);
        ggml_backend_load_all();
        llama_backend_init();

        ggml_backend_dev_t device = find_device(parsed.device);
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
