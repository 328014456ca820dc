// The cases of a product with many columns, whose counts take turns. The pin aborts on misaligned columns, so the views are a fault.
static void add_gemm_cases(test_case_list & cases, const char * name, const char * fault, const std::vector<int64_t> & counts) {
    using test = test_product;

    size_t turn = 0;
    const auto add = [&](ggml_type type, int64_t k, int64_t m, test::form_t form, ggml_glu_op glu = GGML_GLU_OP_SWIGLU) {
        cases.emplace_back(new test(form == test::VIEWS ? fault : name, type, k, m, counts[turn++ % counts.size()], form, glu));
    };

    for (ggml_type type : product_types) {
        const int64_t block = ggml_blck_size(type);

        // Rows of every alignment, with a short last chunk, and long enough to be shared out.
        add(type, 7*block,        13,  test::RESIDUAL);
        add(type, 512,            21,  test::GATED_BIAS);
        add(type, 3*block,        9,   test::VIEWS);
        add(type, 1024 + 2*block, 131, test::NORM);
        add(type, 11264 + block,  300, test::BIAS);
        add(type, 768,            768, test::FFN);
    }
    for (ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0}) {
        add(type, 2560, 8,   test::RESIDUAL);
        add(type, 256,  256, test::FFN);

        // Whole rounds of tiles, and then split ones, on a large GPU.
        add(type, 2048, 9003,  test::NORM_GATED);
        add(type, 2560, 20001, test::RESIDUAL);
    }
    for (ggml_glu_op glu : {GGML_GLU_OP_GEGLU, GGML_GLU_OP_SWIGLU_OAI, GGML_GLU_OP_REGLU}) {
        add(GGML_TYPE_Q4_0, 96, 160, test::FFN, glu);
    }
    for (size_t i = 0; i < counts.size(); ++i) {
        const std::vector<ggml_type> types = {product_types[i], product_types[i + 2]};
        cases.emplace_back(new test_siblings(name, types, 768,  {64, 1, 139},        counts[i], i % 2 ? test_siblings::NORM : test_siblings::BIAS));
        cases.emplace_back(new test_siblings(name, types, 2048, {2048, 512, 32, 32}, counts[i], test_siblings::PLAIN));
    }
}
