// The CPU backend gives the right answer. Cases that are small also run under compute-sanitizer.
struct test_$symbol : public test_patch_graph {
    const int64_t n;

    test_$symbol(int64_t n) : test_patch_graph("$SYMBOL", n < 10000), n(n) {}

    std::string vars() override { return VARS_TO_STR2(small, n); }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override {
        return ggml_scale_bias(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, n), 2.0f, 1.0f);
    }
};

static const bool ${symbol}_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t n : {4, 7, 1028, 1 << 20}) {
        cases.emplace_back(new test_$symbol(n));
    }
});
