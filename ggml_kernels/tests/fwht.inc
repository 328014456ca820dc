// The Hadamard transform after a sign multiply. The signs span one or more transforms.
struct test_fwht_signs : public test_patch_graph {
    const int64_t n;
    const int64_t transforms; // a row
    const int64_t rows;
    const bool    second_reader; // of the product, which then has to be written

    test_fwht_signs(int64_t n, int64_t transforms, int64_t rows, bool second_reader = false) :
        test_patch_graph("FWHT_SIGNS", n <= 4096 && rows <= 3), n(n), transforms(transforms), rows(rows), second_reader(second_reader) {}

    std::string vars() override { return VARS_TO_STR5(n, transforms, rows, second_reader, small); }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * x   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n*transforms, rows);
        ggml_tensor * mul = ggml_mul(ctx, x, new_signs(weights, n*transforms));
        ggml_tensor * out = hadamard(ctx, weights, mul, n);
        return second_reader ? ggml_add(ctx, out, mul) : out;
    }
};

static const bool fwht_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t n : {256, 512, 1024, 2048, 4096}) {
        cases.emplace_back(new test_fwht_signs(n, 1, 1));
        cases.emplace_back(new test_fwht_signs(n, 5, 3));
        cases.emplace_back(new test_mul_mat_hadamard(GGML_TYPE_F32, GGML_TYPE_F16, n, 5, n, {1, 1}, {3, 2}));
    }
    cases.emplace_back(new test_fwht_signs(512,  3, 300));
    cases.emplace_back(new test_fwht_signs(1024, 2, 2, /*second_reader =*/ true));
    cases.emplace_back(new test_fwht_signs(8192,  2, 3));
    cases.emplace_back(new test_fwht_signs(16384, 1, 2));
});
