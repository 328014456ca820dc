// A Q2_0 or Q1_0 mat-vec in the forms that models use.
struct test_matvec_2bit : public test_patch_graph {
    enum form_t { PLAIN, BIAS, RESIDUAL, GATED, GATED_BIAS, VIEWS };

    const ggml_type   type;
    const int64_t     k;
    const int64_t     m;
    const int64_t     n;
    const int         form;
    const ggml_glu_op glu;

    test_matvec_2bit(ggml_type type, int64_t k, int64_t m, int64_t n, form_t form, ggml_glu_op glu = GGML_GLU_OP_SWIGLU) :
        test_patch_graph("MATVEC_2BIT", k*m <= 1 << 19), type(type), k(k), m(m), n(n), form(form), glu(glu) {}

    std::string vars() override { return VARS_TO_STR7(type, k, m, n, form, glu, small); }

    double max_nmse_err() override { return 5e-4; }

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

        ggml_tensor * y   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);
        ggml_tensor * out = product(ctx, weights, y);
        if (form == RESIDUAL) {
            return ggml_add(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, m, n), out);
        }
        if (form == GATED || form == GATED_BIAS) {
            ggml_tensor * up = product(ctx, weights, y);
            return glu == GGML_GLU_OP_SWIGLU_OAI ? ggml_swiglu_oai(ctx, out, up, 1.702f, 7.0f) : ggml_glu_split(ctx, out, up, glu);
        }
        return out;
    }

    // Random bytes, since quantizing never gives the largest code of Q2_0.
    void fill(ggml_tensor * t) override {
        if (t->type != type) {
            test_patch_graph::fill(t);
            return;
        }
        std::mt19937          rng(std::random_device{}());
        std::vector<uint16_t> data(ggml_nbytes(t) / sizeof(uint16_t));
        for (size_t i = 0; i < data.size(); ++i) {
            const bool is_scale = i % (ggml_type_size(type) / sizeof(uint16_t)) == 0;
            data[i] = is_scale ? ggml_fp32_to_fp16(((int) (rng() % 2001) - 1000) / (250.0f*sqrtf(k))) : rng();
        }
        ggml_backend_tensor_set(t, data.data(), 0, ggml_nbytes(t));
    }
};

static const bool matvec_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_matvec_2bit;

    for (ggml_type type : {GGML_TYPE_Q2_0, GGML_TYPE_Q1_0}) {
        const int64_t block = ggml_blck_size(type);

        // Rows of every alignment, with a short last chunk, and of several steps.
        for (int64_t blocks : {1, 2, 7, 9, 32, 40, 64, 81, 272}) {
            cases.emplace_back(new test(type, blocks*block, 13, 1, test::PLAIN));
            cases.emplace_back(new test(type, blocks*block, 37, 1 + blocks % 8, test::RESIDUAL));
        }
        for (int64_t n = 1; n <= 8; ++n) {
            cases.emplace_back(new test(type, 16*block, 45, n, n % 2 ? test::GATED : test::GATED_BIAS));
            cases.emplace_back(new test(type, 11*block, 70, n, n % 2 ? test::VIEWS : test::BIAS));
        }
        // Enough rows that a large GPU goes round its ring of stages several times.
        for (int64_t n : {1, 2, 3, 8}) {
            cases.emplace_back(new test(type, 5*block,   50021, n, test::BIAS));
            cases.emplace_back(new test(type, 64*block,  12289, n, test::GATED));
            cases.emplace_back(new test(type, 192*block, 5121,  n, test::RESIDUAL));
        }
    }
    for (ggml_glu_op glu : {GGML_GLU_OP_GEGLU, GGML_GLU_OP_SWIGLU_OAI, GGML_GLU_OP_REGLU}) {
        cases.emplace_back(new test(GGML_TYPE_Q2_0, 512, 64, 1, test::GATED, glu));
    }
    // Small, and yet round the ring.
    cases.emplace_back(new test(GGML_TYPE_Q2_0, 51200, 10, 1, test::PLAIN));
});
