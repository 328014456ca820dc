// Small integers, so that every sum is exact in any order.
static float test_cumsum_integers(int64_t col, int64_t row) {
    return (int) test_row_scattered(col, row) % 4;
}

struct test_cumsum_rows : public test_rows {
    test_cumsum_rows(std::array<int64_t, 4> ne, const char * fault = "", test_row_values value = test_cumsum_integers, int64_t pad = 0) :
        test_rows("CUMSUM", ne, fault, std::move(value), pad) {}

    bool deterministic(ggml_backend_t) override { return fault == "bits"; }

    double max_nmse_err() override { return 1e-6; }

    // Value by value, or one large sum would hide all the others.
    double err(const float * a, const float * b, size_t n) override {
        if (fault == "bits") {
            return nmse(a, b, n);
        }
        double worst = 0.0;
        for (size_t i = 0; i < n; ++i) {
            worst = std::max<double>(worst, a[i] == b[i] ? 0.0f : fabsf(a[i] - b[i]) / std::max(1.0f, fabsf(b[i])));
        }
        return worst;
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override { return ggml_cumsum(ctx, new_input(ctx)); }
};

static const bool cumsum_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t cols : {1, 3, 17, 128, 513, 1500, 4096, 16384, 16385, 248320}) {
        cases.emplace_back(new test_cumsum_rows({cols, 1, 1, 1}));
        cases.emplace_back(new test_cumsum_rows({cols, 3, 1, 1}));
    }
    // The sanitizers have to see the two larger sizes of tile as well.
    for (int64_t cols : {1100001, 4200000}) {
        auto one_row = std::make_unique<test_cumsum_rows>(std::array<int64_t, 4>{cols, 1, 1, 1});
        one_row->small = true;
        cases.emplace_back(std::move(one_row));
    }
    cases.emplace_back(new test_cumsum_rows({2200000, 2, 1, 1}));
    cases.emplace_back(new test_cumsum_rows({4200003, 2, 1, 1}));
    cases.emplace_back(new test_cumsum_rows({40, 70000, 1, 1}));
    cases.emplace_back(new test_cumsum_rows({100, 5, 4, 3}, "", test_cumsum_integers, 3));

    for (int64_t cols : {8, 1024, 20000}) {
        cases.emplace_back(new test_cumsum_rows({cols, 8, 1, 1}, "lost", [=](int64_t col, int64_t) { return col == cols - 2 ? 1e10f : 1.0f; }));
        cases.emplace_back(new test_cumsum_rows({cols, 8, 1, 1}, "inf",  [](int64_t col, int64_t) { return col == 2 ? INFINITY : 1.0f; }));
    }
    cases.emplace_back(new test_cumsum_rows({8194, 2, 1, 1}, "view", [](int64_t, int64_t row) { return row + 1.0f; }, 8194));
    cases.emplace_back(new test_cumsum_rows({1 << 22, 1, 1, 1}, "bits", [](int64_t col, int64_t row) { return test_row_scattered(col, row)/3; }));
    cases.emplace_back(new test_cumsum_rows({4, 2, 70000, 1}, "matrices"));
    cases.emplace_back(new test_cumsum_rows({4, 2, 1, 70000}, "matrices"));
});
