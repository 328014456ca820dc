static const ggml_type matvec_types[] = {
    GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q3_K, GGML_TYPE_Q2_K, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
    GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_XS, GGML_TYPE_IQ4_NL, GGML_TYPE_MXFP4, GGML_TYPE_Q2_0, GGML_TYPE_Q1_0,
};

// A graph with quantized weights. They are blocks drawn from a small pool, since quantizing all of them would take most of the time.
struct test_matvec_graph : public test_patch_graph {
    using test_patch_graph::test_patch_graph;

    double max_nmse_err() override { return 5e-4; }

    void fill(ggml_tensor * t) override {
        if (!ggml_is_quantized(t->type)) {
            test_patch_graph::fill(t);
            return;
        }
        std::mt19937                    rng(std::random_device{}());
        std::normal_distribution<float> normal(0.0f, 2.0f/sqrtf(t->ne[0]));

        std::vector<float> values(8192);
        std::generate(values.begin(), values.end(), [&] { return normal(rng); });
        std::vector<char> pool(ggml_row_size(t->type, values.size()));
        ggml_quantize_chunk(t->type, values.data(), pool.data(), 0, 1, values.size(), nullptr);

        // Quantizing never gives the largest code of Q2_0.
        const size_t block = ggml_type_size(t->type);
        for (size_t i = 0; t->type == GGML_TYPE_Q2_0 && i < pool.size(); ++i) {
            pool[i] = i % block < sizeof(ggml_fp16_t) ? pool[i] : rng();
        }

        std::vector<char> data(ggml_nbytes(t));
        for (size_t i = 0; i < data.size(); i += block) {
            memcpy(&data[i], &pool[rng() % (pool.size()/block)*block], block);
        }
        ggml_backend_tensor_set(t, data.data(), 0, data.size());
    }
};

// A mat-vec in the forms that models use.
struct test_matvec : public test_matvec_graph {
    enum form_t { PLAIN, BIAS, RESIDUAL, GATED, GATED_BIAS, VIEWS, NORM, NORM_GATED };

    const ggml_type   type;
    const int64_t     k;
    const int64_t     m;
    const int64_t     n;
    const int         form;
    const ggml_glu_op glu;

    test_matvec(ggml_type type, int64_t k, int64_t m, int64_t n, form_t form, ggml_glu_op glu = GGML_GLU_OP_SWIGLU) :
        test_matvec_graph("MATVEC", k*m <= 1 << 19), type(type), k(k), m(m), n(n), form(form), glu(glu) {}

    std::string vars() override { return VARS_TO_STR7(type, k, m, n, form, glu, small); }

    ggml_tensor * product(ggml_context * ctx, ggml_context * weights, ggml_tensor * y) {
        ggml_tensor * out = ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, type, k, m), y);
        return form == BIAS || form == GATED_BIAS ? ggml_add(ctx, out, ggml_new_tensor_1d(weights, GGML_TYPE_F32, m)) : out;
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        if (form == VIEWS) {
            // Parts of wider rows, and weights that are not constant.
            const int64_t block = ggml_blck_size(type);
            ggml_tensor * x = ggml_new_tensor_2d(ctx, type, k + 3*block, m);
            ggml_tensor * y = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k + 3, n);
            return ggml_mul_mat(ctx, ggml_view_2d(ctx, x, k, m, x->nb[1], x->nb[0]), ggml_view_2d(ctx, y, k, n, y->nb[1], y->nb[0]));
        }

        ggml_tensor * y = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);
        if (form == NORM || form == NORM_GATED) {
            y = ggml_rms_norm(ctx, y, 1e-2f);
            y = form == NORM ? y : ggml_mul(ctx, y, ggml_new_tensor_1d(weights, GGML_TYPE_F32, k));
        }

        ggml_tensor * out = product(ctx, weights, y);
        if (form == RESIDUAL) {
            return ggml_add(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, m, n), out);
        }
        if (form == GATED || form == GATED_BIAS || form == NORM_GATED) {
            ggml_tensor * up = product(ctx, weights, y);
            return glu == GGML_GLU_OP_SWIGLU_OAI ? ggml_swiglu_oai(ctx, out, up, 1.702f, 7.0f) : ggml_glu_split(ctx, out, up, glu);
        }
        return out;
    }
};

static const bool matvec_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_matvec;

    int64_t turn = 0;
    const auto columns = [&] { return 2 + turn++ % 7; };

    for (ggml_type type : matvec_types) {
        const int64_t block = ggml_blck_size(type);

        // Rows of every alignment, with a short last chunk, and of several steps.
        for (int64_t k : {block, 7*block, 1024 + 2*block, 11264 + block}) {
            cases.emplace_back(new test(type, k, 13, 1,         k == 7*block ? test::NORM : test::PLAIN));
            cases.emplace_back(new test(type, k, 21, columns(), test::RESIDUAL));
        }
        cases.emplace_back(new test(type, 1536,    45, 1,         test::NORM_GATED));
        cases.emplace_back(new test(type, 1024,    45, columns(), turn % 2 ? test::GATED : test::GATED_BIAS));
        cases.emplace_back(new test(type, 5*block, 70, 1,         test::VIEWS));
        cases.emplace_back(new test(type, 3*block, 70, columns(), turn % 2 ? test::VIEWS : test::BIAS));

        // Enough rows that a large GPU goes round its rings several times.
        cases.emplace_back(new test(type, 4096,  6151, 1,         test::NORM_GATED));
        cases.emplace_back(new test(type, 12288, 4099, columns(), test::RESIDUAL));
    }
    for (ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_Q2_0}) {
        // Several batches a block, on a large GPU and in the emulator.
        for (int64_t n : {1, 3, 8}) {
            cases.emplace_back(new test(type, 768,  100003, n, test::BIAS));
            cases.emplace_back(new test(type, 256,  2047,   n, n == 3 ? test::GATED_BIAS : test::BIAS));
            cases.emplace_back(new test(type, 5120, 12289,  n, test::GATED));
        }
        cases.emplace_back(new test(type, 14336, 4096, 1, test::RESIDUAL));

        // Too long for a block to quantize.
        cases.emplace_back(new test(type, 65536, 8, 1, test::NORM));
    }
    for (ggml_glu_op glu : {GGML_GLU_OP_GEGLU, GGML_GLU_OP_SWIGLU_OAI, GGML_GLU_OP_REGLU}) {
        cases.emplace_back(new test(GGML_TYPE_Q4_K, 512, 64, 1, test::GATED_BIAS, glu));
    }
});
