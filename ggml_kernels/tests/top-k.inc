// The CPU leaves ties and order open, so the expected indices are worked out here.
struct test_top_k_rows : public test_rows {
    static constexpr int    max_sorted  = 1024;
    static constexpr double other_order = 1.0; // the error of right values with other indices

    const int k;

    test_top_k_rows(std::array<int64_t, 4> ne, int k, const char * fault = "", test_row_values value = test_row_scattered, int64_t pad = 0) :
        test_rows("TOP_K", ne, fault, std::move(value), pad), k(k) {}

    std::string vars() override { return test_rows::vars() + "," + VAR_TO_STR(k); }

    bool run_whole_graph() override { return true; }

    bool promises_order(ggml_backend_t backend) const {
        const std::string name = ggml_backend_reg_name(ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)));
        return !fault.empty() && (name == "CUDA" || name == "ROCm" || name == "MUSA");
    }

    bool deterministic(ggml_backend_t backend) override { return promises_order(backend); }

    double max_err(ggml_backend_t backend) override { return promises_order(backend) ? 0.0 : other_order; }

    double err(const float * a, const float *, size_t n) override {
        double worst = 0.0;
        for (size_t row = 0; row < n/k; ++row) {
            const auto better = [&](int64_t i, int64_t j) { return std::pair(value(i, row), -i) > std::pair(value(j, row), -j); };
            const auto tie    = [&](int64_t i, int64_t j) { return value(i, row) == value(j, row) && i >= 0 && i < ne[0]; };

            std::vector<int64_t> expected;
            for (int64_t i = 0; i < ne[0]; ++i) {
                expected.push_back(i);
            }
            std::partial_sort(expected.begin(), expected.begin() + k, expected.end(), better);

            const std::vector<int64_t> given(a + row*k, a + (row + 1)*k);
            std::vector<int64_t>       sorted = given;
            std::sort(sorted.begin(), sorted.end(), better);

            if (std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end() || !std::equal(sorted.begin(), sorted.end(), expected.begin(), tie)) {
                return 2*other_order;
            }
            if (!std::equal(expected.begin(), expected.begin() + k, (k <= max_sorted ? given : sorted).begin())) {
                worst = other_order;
            }
        }
        return worst;
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override { return ggml_top_k(ctx, new_input(ctx), k); }
};

static const bool top_k_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t cols : {1, 20, 33, 1000, 5001, 8192, 12000, 24577, 248320}) {
        for (int k : {1, 40, 1024, 2051, 10000}) {
            if (k <= cols) {
                cases.emplace_back(new test_top_k_rows({cols, 2, 1, 1}, k));
            }
        }
    }

    cases.emplace_back(new test_top_k_rows({50000, 1, 1, 1}, 2051)); // sieved, and small enough for the sanitizer

    cases.emplace_back(new test_top_k_rows({8, 1, 1, 1}, 3, "ties", [](int64_t col, int64_t) { return col == 0 ? 1.0f : col == 7 ? 0.0f : 2.0f; }));
    cases.emplace_back(new test_top_k_rows({8320, 3, 1, 1}, 2048, "ties", [](int64_t col, int64_t) { return col % 83 == 82 ? (float) col : 0.0f; }));
    cases.emplace_back(new test_top_k_rows({5000, 1, 1, 1}, 1, "zeros", [](int64_t col, int64_t) { return col == 0 ? -0.0f : col == 4999 ? 0.0f : -1.0f; }));
    cases.emplace_back(new test_top_k_rows({248320, 1, 1, 1}, 40, "order"));
    cases.emplace_back(new test_top_k_rows({50000, 2, 2, 1}, 1024, "order"));
    cases.emplace_back(new test_top_k_rows({200001, 1, 1, 1}, 1000, "order"));
    cases.emplace_back(new test_top_k_rows({200001, 1, 1, 1}, 1000, "order", [](int64_t col, int64_t) { return (float) col; }));
    cases.emplace_back(new test_top_k_rows({500, 40000, 1, 1}, 16, "order", [](int64_t col, int64_t) { return (float) col; }));
    cases.emplace_back(new test_top_k_rows({20000, 3, 1, 1}, 40, "view", test_row_scattered, 1));
});
