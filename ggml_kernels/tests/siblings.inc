// Mat-vecs that share an input.
struct test_matvec_siblings : public test_matvec_graph {
    enum form_t { PLAIN, BIAS, NORM, EARLY_READER }; // the last reads the first result before the other mat-vecs run

    const std::vector<ggml_type> types; // which the matrices take in turn
    const int64_t                k;
    const std::vector<int64_t>   m;
    const int64_t                n;
    const int                    form;

    test_matvec_siblings(std::vector<ggml_type> types, int64_t k, std::vector<int64_t> m, int64_t n, form_t form) :
        test_matvec_graph("MATVEC_SIBLINGS", m[0] < 100), types(types), k(k), m(m), n(n), form(form) {}

    std::string vars() override {
        const ggml_type first = types.front(), last = types.back();
        const int64_t   m0    = m[0],          count = m.size();
        return VARS_TO_STR8(first, last, k, m0, count, n, form, small);
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * y = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);
        if (form == NORM) {
            y = ggml_mul(ctx, ggml_rms_norm(ctx, y, 1e-2f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, k));
        }

        std::vector<ggml_tensor *> results;
        for (int64_t rows : m) {
            ggml_tensor * out = ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, types[results.size() % types.size()], k, rows), y);
            out = form == BIAS ? ggml_add(ctx, out, ggml_new_tensor_1d(weights, GGML_TYPE_F32, rows)) : out;
            results.push_back(form == EARLY_READER && results.empty() ? ggml_neg(ctx, out) : out);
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
    using test = test_matvec_siblings;

    for (size_t i = 0; i < std::size(matvec_types); ++i) {
        const std::vector<ggml_type> types = {matvec_types[i], matvec_types[(i + 4) % std::size(matvec_types)]};
        cases.emplace_back(new test(types, 768,  {64, 1, 19}, 1,         i % 2 ? test::NORM : test::BIAS));
        cases.emplace_back(new test(types, 1024, {33, 7},     2 + i % 7, i % 2 ? test::BIAS : test::PLAIN));
    }
    for (int64_t n : {1, 3, 8}) {
        cases.emplace_back(new test({GGML_TYPE_Q4_K, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K}, 4096, {4096, 1024, 1024},   n, test::NORM));
        cases.emplace_back(new test({GGML_TYPE_Q2_0, GGML_TYPE_Q8_0},                 2560, {8192, 4096, 32, 32}, n, test::PLAIN));
    }
    cases.emplace_back(new test({GGML_TYPE_Q4_0}, 512, {20, 21, 22, 23, 24, 25}, 1, test::BIAS));
    cases.emplace_back(new test({GGML_TYPE_Q4_0}, 512, {40, 16, 16},             1, test::EARLY_READER));

    // The kernel lacks the second type.
    cases.emplace_back(new test({GGML_TYPE_Q4_K, GGML_TYPE_F16}, 512, {40, 16, 16}, 1, test::NORM));
});
