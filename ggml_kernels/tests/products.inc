static const ggml_type product_types[] = {
    GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q3_K, GGML_TYPE_Q2_K, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
    GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_XS, GGML_TYPE_IQ4_NL, GGML_TYPE_MXFP4, GGML_TYPE_Q2_0, GGML_TYPE_Q1_0,
};

// A graph with quantized weights. They are blocks drawn from a small pool, since quantizing all of them would take most of the time.
struct test_product_graph : public test_patch_graph {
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

// A product in the forms that models use.
struct test_product : public test_product_graph {
    enum form_t { PLAIN, BIAS, RESIDUAL, GATED, GATED_BIAS, VIEWS, NORM, NORM_GATED, FFN };

    const ggml_type   type;
    const int64_t     k;
    const int64_t     m;
    const int64_t     n;
    const int         form;
    const ggml_glu_op glu;

    test_product(const char * name, ggml_type type, int64_t k, int64_t m, int64_t n, form_t form, ggml_glu_op glu = GGML_GLU_OP_SWIGLU) :
        test_product_graph(name, k*m*std::max<int64_t>(n, 8) <= 1 << 22), type(type), k(k), m(m), n(n), form(form), glu(glu) {}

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
        if (form == FFN) {
            out = ggml_glu_split(ctx, out, product(ctx, weights, y), glu);
            return ggml_add(ctx, ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, type, m, k), out), y);
        }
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

// Products that share an input.
struct test_siblings : public test_product_graph {
    enum form_t { PLAIN, BIAS, NORM, EARLY_READER }; // the last reads the first result before the other products run

    const std::vector<ggml_type> types; // which the matrices take in turn
    const int64_t                k;
    const std::vector<int64_t>   m;
    const int64_t                n;
    const int                    form;

    test_siblings(const char * name, std::vector<ggml_type> types, int64_t k, std::vector<int64_t> m, int64_t n, form_t form) :
        test_product_graph(name, m[0] < 100), types(types), k(k), m(m), n(n), form(form) {}

    std::string vars() override {
        const ggml_type first = types.front(), last = types.back();
        const int64_t   m0    = m[0],          count = m.size();
        return VARS_TO_STR8(first, last, k, m0, count, n, form, small);
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * y = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);
        if (form == NORM) {
            y = ggml_mul(ctx, ggml_rms_norm(ctx, y, 1e-2f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, k));
        }

        std::vector<ggml_tensor *> results;
        for (int64_t rows : m) {
            ggml_tensor * out = ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, types[results.size() % types.size()], k, rows), y);
            out = form == BIAS ? ggml_add(ctx, out, ggml_new_tensor_1d(weights, GGML_TYPE_F32, rows)) : out;
            results.push_back(form == EARLY_READER && results.empty() ? ggml_neg(ctx, out) : out);
        }

        // Nested to the right, so that all the products come before the first CONCAT.
        ggml_tensor * out = results.back();
        for (size_t i = results.size() - 1; i-- > 0;) {
            out = ggml_concat(ctx, results[i], out, 0);
        }
        return out;
    }
};
