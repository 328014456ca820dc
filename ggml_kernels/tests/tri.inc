struct test_tri_rows : public test_rows {
    const ggml_type     type;
    const ggml_tri_type tri_type;

    test_tri_rows(ggml_type type, ggml_tri_type tri_type, std::array<int64_t, 4> ne, const char * fault = "") :
        test_rows("TRI", ne, fault, nullptr, 0), type(type), tri_type(tri_type) {}

    std::string vars() override { return test_rows::vars() + "," + VARS_TO_STR2(type, tri_type); }

    double max_nmse_err() override { return 0.0; }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override { return ggml_tri(ctx, ggml_new_tensor(ctx, type, 4, ne.data()), tri_type); }
};

static const bool tri_cases_added = add_patch_cases([](test_case_list & cases) {
    for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16}) {
        for (ggml_tri_type tri_type : {GGML_TRI_TYPE_LOWER, GGML_TRI_TYPE_LOWER_DIAG, GGML_TRI_TYPE_UPPER, GGML_TRI_TYPE_UPPER_DIAG}) {
            for (int64_t n : {1, 6, 12, 33, 64, 520}) {
                cases.emplace_back(new test_tri_rows(type, tri_type, {n, n, 3, 1}));
            }
        }
    }
    cases.emplace_back(new test_tri_rows(GGML_TYPE_F32, GGML_TRI_TYPE_LOWER, {4, 4, 70000, 1}, "matrices"));
    cases.emplace_back(new test_tri_rows(GGML_TYPE_F16, GGML_TRI_TYPE_UPPER, {3, 3, 1, 70000}, "matrices"));
});
