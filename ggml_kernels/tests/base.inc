// What the cases of the patches share. Each patch has its own file of them.

using test_case_list = std::vector<std::unique_ptr<test_case>>;

static std::vector<void (*)(test_case_list &)> patch_case_makers;

static bool add_patch_cases(void (*make)(test_case_list &)) {
    patch_case_makers.push_back(make);
    return true;
}

// A graph that a backend may fuse, so it is run whole. A tensor's name says how it is filled.
struct test_patch_graph : public test_case {
    const std::string name;
    bool              small; // quick enough for compute-sanitizer

    test_patch_graph(const char * name, bool small) : name(name), small(small) {}

    std::string op_desc(ggml_tensor *) override { return name; }
    bool run_whole_graph() override { return true; }
    bool use_weight_context() override { return true; }

    virtual ggml_tensor * build(ggml_context * ctx, ggml_context * weights) = 0;

    ggml_tensor * build_graph(ggml_context * ctx) override { return build(ctx, ctx); }

    ggml_tensor * build_graph(ggml_context * ctx, ggml_context * ctx_weights) override {
        return build(ctx, ctx_weights ? ctx_weights : ctx);
    }

    ggml_tensor * new_signs(ggml_context * ctx, int64_t n) {
        return ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, n), "signs");
    }

    // The transform as llama_mul_mat_hadamard builds it.
    ggml_tensor * hadamard(ggml_context * ctx, ggml_context * weights, ggml_tensor * x, int64_t n) {
        ggml_tensor * matrix = ggml_set_name(ggml_new_tensor_2d(weights, GGML_TYPE_F32, n, n), "hadamard");
        ggml_tensor * out    = ggml_mul_mat(ctx, matrix, ggml_reshape_2d(ctx, x, n, ggml_nelements(x)/n));
        ggml_mul_mat_set_hint(out, GGML_HINT_SRC0_IS_HADAMARD);
        return ggml_reshape_4d(ctx, out, x->ne[0], x->ne[1], x->ne[2], x->ne[3]);
    }

    // Several results as one, evaluated in this order.
    static ggml_tensor * join(ggml_context * ctx, const std::vector<ggml_tensor *> & parts) {
        ggml_tensor * out = nullptr;
        for (ggml_tensor * part : parts) {
            part = ggml_reshape_1d(ctx, part, ggml_nelements(part));
            out  = out ? ggml_concat(ctx, out, part, 0) : part;
        }
        return out;
    }

    virtual void fill(ggml_tensor * t) {
        const bool is_signs = strcmp(t->name, "signs") == 0;
        if (!is_signs && strcmp(t->name, "hadamard") != 0) {
            init_tensor_uniform(t);
            return;
        }

        const int64_t      n = t->ne[0];
        std::vector<float> data(ggml_nelements(t));
        std::mt19937       rng(n);
        for (int64_t r = 0; r < t->ne[1]; ++r) {
            float * row = data.data() + r*n;

            row[0] = is_signs ? -1.0f : 1.0f/sqrtf(n);
            for (int64_t half = 1; half < n; half *= 2) {
                for (int64_t i = half; i < std::min(n, 2*half); ++i) {
                    row[i] = (is_signs ? rng() % 2 : r & half) ? -row[i - half] : row[i - half];
                }
            }
        }
        ggml_backend_tensor_set(t, data.data(), 0, ggml_nbytes(t));
    }

    void initialize_tensors(ggml_context * ctx) override {
        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (!t->view_src) {
                fill(t);
            }
        }
    }
};
