static const bool siblings_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_siblings;

    for (size_t i = 0; i < std::size(product_types); ++i) {
        const std::vector<ggml_type> types = {product_types[i], product_types[(i + 4) % std::size(product_types)]};
        cases.emplace_back(new test("MATVEC_SIBLINGS", types, 768,  {64, 1, 19}, 1,         i % 2 ? test::NORM : test::BIAS));
        cases.emplace_back(new test("MATVEC_SIBLINGS", types, 1024, {33, 7},     2 + i % 7, i % 2 ? test::BIAS : test::PLAIN));
    }
    for (int64_t n : {1, 3, 8}) {
        cases.emplace_back(new test("MATVEC_SIBLINGS", {GGML_TYPE_Q4_K, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K}, 4096, {4096, 1024, 1024},   n, test::NORM));
        cases.emplace_back(new test("MATVEC_SIBLINGS", {GGML_TYPE_Q2_0, GGML_TYPE_Q8_0},                 2560, {8192, 4096, 32, 32}, n, test::PLAIN));
    }
    cases.emplace_back(new test("MATVEC_SIBLINGS", {GGML_TYPE_Q4_0}, 512, {20, 21, 22, 23, 24, 25}, 1, test::BIAS));
    cases.emplace_back(new test("MATVEC_SIBLINGS", {GGML_TYPE_Q4_0}, 512, {40, 16, 16},             1, test::EARLY_READER));

    // The kernel lacks the second type.
    cases.emplace_back(new test("MATVEC_SIBLINGS", {GGML_TYPE_Q4_K, GGML_TYPE_F16}, 512, {40, 16, 16}, 1, test::NORM));
});
