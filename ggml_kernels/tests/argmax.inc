struct test_argmax_rows : public test_rows {
    test_argmax_rows(int64_t cols, int64_t rows, const char * fault = "", test_row_values value = test_row_scattered, int64_t pad = 0) :
        test_rows("ARGMAX", {cols, rows, 1, 1}, fault, std::move(value), pad) {}

    double max_nmse_err() override { return 0.0; }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override { return ggml_argmax(ctx, new_input(ctx)); }
};

static const bool argmax_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t cols : {1, 7, 100, 513, 1500, 4096, 16384, 16385, 248320}) {
        for (int64_t rows : {1, 3}) {
            cases.emplace_back(new test_argmax_rows(cols, rows));
        }
    }
    cases.emplace_back(new test_argmax_rows(20, 70000));

    for (int64_t cols : {4, 3000, 50001}) {
        cases.emplace_back(new test_argmax_rows(cols, 2, "ties",   [](int64_t col, int64_t) { return col > 0 ? 5.0f : 0.0f; }));
        cases.emplace_back(new test_argmax_rows(cols, 2, "masked", [](int64_t, int64_t) { return -INFINITY; }));
        cases.emplace_back(new test_argmax_rows(cols, 2, "nan",    [](int64_t col, int64_t row) { return row > 0 && col == 3 ? -INFINITY : NAN; }));
        cases.emplace_back(new test_argmax_rows(cols, 2, "view",   test_row_scattered, 3));
    }
});
