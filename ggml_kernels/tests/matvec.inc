static const bool matvec_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_product;

    const auto add = [&](auto... args) { cases.emplace_back(new test("MATVEC", args...)); };

    int64_t turn = 0;
    const auto columns = [&] { return 2 + turn++ % 7; };

    for (ggml_type type : product_types) {
        const int64_t block = ggml_blck_size(type);

        // Rows of every alignment, with a short last chunk, and of several steps.
        for (int64_t k : {block, 7*block, 1024 + 2*block, 11264 + block}) {
            add(type, k, 13, 1,         k == 7*block ? test::NORM : test::PLAIN);
            add(type, k, 21, columns(), test::RESIDUAL);
        }

        // A few large values make up most of a gated result. With fewer rows, rounding alone would fail some runs.
        add(type, 1536, 333, 1,         test::NORM_GATED);
        add(type, 1024, 173, columns(), turn % 2 ? test::GATED : test::GATED_BIAS);

        add(type, 5*block, 70, 1,         test::VIEWS);
        add(type, 3*block, 70, columns(), turn % 2 ? test::VIEWS : test::BIAS);

        // Enough rows that a large GPU goes round its rings several times.
        add(type, 4096,  6151, 1,         test::NORM_GATED);
        add(type, 12288, 4099, columns(), test::RESIDUAL);
    }
    for (ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_Q2_0}) {
        // Several batches a block, on a large GPU and in the emulator.
        for (int64_t n : {1, 3, 8}) {
            add(type, 768,  100003, n, test::BIAS);
            add(type, 256,  2047,   n, n == 3 ? test::GATED_BIAS : test::BIAS);
            add(type, 5120, 12289,  n, test::GATED);
        }
        add(type, 14336, 4096, 1, test::RESIDUAL);

        // Too long for a block to quantize.
        add(type, 65536, 8, 1, test::NORM);
    }
    for (int64_t n : {1, 2, 8, 9}) {
        cases.emplace_back(new test("MATVEC_BARE", GGML_TYPE_Q4_K, 512, 40, n, test::PLAIN));
    }
    for (ggml_glu_op glu : {GGML_GLU_OP_GEGLU, GGML_GLU_OP_SWIGLU_OAI, GGML_GLU_OP_REGLU}) {
        add(GGML_TYPE_Q4_K, 512, 64, 1, test::GATED_BIAS, glu);
    }
});
