// Mat-vecs that share an input.
struct test_matvec_siblings : public test_patch_graph {
    const ggml_type            type;
    const int64_t              k;
    const std::vector<int64_t> m;
    const int64_t              n;
    const bool                 bias;
    const bool                 early_reader; // of the first result, before the other mat-vecs run

    test_matvec_siblings(ggml_type type, int64_t k, std::vector<int64_t> m, int64_t n, bool bias, bool early_reader = false) :
        test_patch_graph("MATVEC_SIBLINGS", m[0] < 100), type(type), k(k), m(m), n(n), bias(bias), early_reader(early_reader) {}

    std::string vars() override {
        const int64_t m0 = m[0], count = m.size();
        return VARS_TO_STR8(type, k, m0, count, n, bias, early_reader, small);
    }

    double max_nmse_err() override { return 5e-4; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * y = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);

        std::vector<ggml_tensor *> results;
        for (int64_t rows : m) {
            ggml_tensor * out = ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, type, k, rows), y);
            out = bias ? ggml_add(ctx, out, ggml_new_tensor_1d(weights, GGML_TYPE_F32, rows)) : out;
            results.push_back(early_reader && results.empty() ? ggml_neg(ctx, out) : out);
        }

        // Nested to the right, so that all the mat-vecs come before the first CONCAT.
        ggml_tensor * out = results.back();
        for (size_t i = results.size() - 1; i-- > 0;) {
            out = ggml_concat(ctx, results[i], out, 0);
        }
        return out;
    }
};

static const bool siblings_cases_added = add_patch_cases([](test_case_list & cases) {
    for (ggml_type type : {GGML_TYPE_Q2_0, GGML_TYPE_Q1_0}) {
        for (int64_t n : {1, 2, 3, 8}) {
            cases.emplace_back(new test_matvec_siblings(type, 1024, {33, 7},              n, false));
            cases.emplace_back(new test_matvec_siblings(type, 640,  {64, 1, 19},          n, true));
            cases.emplace_back(new test_matvec_siblings(type, 2560, {8192, 1024, 1024},   n, false));
        }
        cases.emplace_back(new test_matvec_siblings(type, 512, {20, 21, 22, 23, 24, 25}, 1, true));
        cases.emplace_back(new test_matvec_siblings(type, 512, {40, 16, 16}, 1, false, /*early_reader =*/ true));
    }
});
