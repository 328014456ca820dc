// A layer of experts, as build_moe_ffn and its callers make it.
struct test_experts : public test_product_graph {
    enum form_t {
        NORMALIZED, // softmax, the best, and their share of that
        SHARED,     // the same with a gated shared expert, and up and gate in one tensor
        BIASED,     // the best logits and their softmax, with biases and the clamped SwiGLU
        SIGMOID,    // a selection bias, a scale, a shared expert with no gate, and a scaled residual branch
        GIVEN,      // ids and weights from elsewhere
        ALONE,      // the same for a single product, with a column for each slot
    };

    const ggml_type type;
    const int64_t   k;
    const int64_t   m;
    const int64_t   n_experts;
    const int64_t   n_used;
    const int64_t   n;
    const int       form;

    test_experts(ggml_type type, int64_t k, int64_t m, int64_t n_experts, int64_t n_used, int64_t n, form_t form, const char * name = "EXPERTS") :
        test_product_graph(name, k*m*std::min(n_experts, n*n_used) <= 1 << 19), type(type), k(k), m(m), n_experts(n_experts), n_used(n_used), n(n), form(form) {}

    std::string vars() override { return VARS_TO_STR8(type, k, m, n_experts, n_used, n, form, small); }

    // Three products in a row each round their input.
    double max_nmse_err() override { return form == ALONE ? 5e-4 : 1e-3; }

    // Returns the weights, and sets the ids.
    ggml_tensor * route(ggml_context * ctx, ggml_context * weights, ggml_tensor * x, ggml_tensor * & ids) {
        const auto vector = [&] { return ggml_new_tensor_1d(weights, GGML_TYPE_F32, n_experts); };

        ggml_tensor * scores = ggml_mul_mat(ctx, ggml_set_name(ggml_new_tensor_2d(weights, GGML_TYPE_F32, k, n_experts), "router"), x);
        scores = form == BIASED ? ggml_add(ctx, scores, vector()) : form == SIGMOID ? ggml_sigmoid(ctx, scores) : ggml_soft_max(ctx, scores);
        ids    = ggml_argsort_top_k(ctx, form == SIGMOID ? ggml_add(ctx, scores, vector()) : scores, n_used);

        ggml_tensor * w = ggml_reshape_2d(ctx, ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, n_experts, n), ids), n_used, n);
        w = form == BIASED ? ggml_soft_max(ctx, w) : ggml_div(ctx, w, ggml_clamp(ctx, ggml_sum_rows(ctx, w), 6.103515625e-5, INFINITY));
        w = ggml_reshape_3d(ctx, w, 1, n_used, n);
        return form == SIGMOID ? ggml_scale(ctx, w, 2.5f) : w;
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_used, n);

        const auto experts = [&](ggml_tensor * y, int64_t rows) {
            ggml_tensor * out = ggml_mul_mat_id(ctx, ggml_new_tensor_3d(weights, type, y->ne[0], rows, n_experts), y, ids);
            return form == BIASED ? ggml_add_id(ctx, out, ggml_new_tensor_2d(weights, GGML_TYPE_F32, rows, n_experts), ids) : out;
        };
        if (form == ALONE) {
            return experts(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, k, n_used, n), m);
        }

        ggml_tensor * residual = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n), "signs");
        ggml_tensor * x        = ggml_mul(ctx, ggml_rms_norm(ctx, residual, 3.0f), new_signs(weights, k));
        ggml_tensor * w        = form == GIVEN ? ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, n_used, n) : route(ctx, weights, x, ids);
        ggml_tensor * y        = ggml_reshape_3d(ctx, x, k, 1, n);

        ggml_tensor * both = form == SHARED ? experts(y, 2*m) : nullptr;
        const auto operand = [&](int64_t half) {
            return both ? ggml_view_3d(ctx, both, m, n_used, n, both->nb[1], both->nb[2], half*m*sizeof(float)) : experts(y, m);
        };
        ggml_tensor * gate = operand(0);
        ggml_tensor * up   = operand(1);
        ggml_tensor * out  = ggml_mul(ctx, experts(form == BIASED ? ggml_swiglu_oai(ctx, gate, up, 1.702f, 7.0f) : ggml_swiglu_split(ctx, gate, up), k), w);

        ggml_tensor * sum = ggml_view_2d(ctx, out, k, n, out->nb[2], 0);
        for (int64_t slot = 1; slot < n_used; ++slot) {
            sum = ggml_add(ctx, sum, ggml_view_2d(ctx, out, k, n, out->nb[2], slot*out->nb[1]));
        }
        if (form == SHARED || form == SIGMOID) {
            const auto product = [&](ggml_tensor * in, int64_t rows) { return ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, GGML_TYPE_Q8_0, in->ne[0], rows), in); };

            ggml_tensor * shared = product(ggml_swiglu_split(ctx, product(x, m), product(x, m)), k);
            if (form == SHARED) {
                shared = ggml_mul(ctx, shared, ggml_sigmoid(ctx, ggml_mul_mat(ctx, ggml_set_name(ggml_new_tensor_1d(weights, GGML_TYPE_F32, k), "router"), x)));
            }
            sum = ggml_add(ctx, sum, shared);
        }
        return ggml_add(ctx, form == SIGMOID ? ggml_scale(ctx, sum, 0.5f) : sum, residual);
    }

    // The input is signs, so the logits are apart by more than any backend's rounding, and all choose the same experts.
    void fill(ggml_tensor * t) override {
        std::mt19937 rng(std::random_device{}());

        if (t->op == GGML_OP_ARGSORT) {
            ggml_backend_tensor_memset(t, 0, 0, ggml_nbytes(t));
        } else if (t->type == GGML_TYPE_I32) {
            std::vector<int32_t> ids(ggml_nelements(t));
            std::vector<int32_t> all(n_experts);
            std::iota(all.begin(), all.end(), 0);
            for (int64_t token = 0; token < n; ++token) {
                std::shuffle(all.begin(), all.end(), rng);
                std::copy_n(all.begin(), n_used, ids.begin() + token*n_used);
                ids[token*n_used + 1] = name == "EXPERTS_SKIPPED" && token % 3 == 0 ? -1 : ids[token*n_used + 1];
            }
            ggml_backend_tensor_set(t, ids.data(), 0, ggml_nbytes(t));
        } else if (strcmp(t->name, "router") == 0) {
            // A few whole numbers, and one fraction that is the expert's own.
            std::vector<float> rows(ggml_nelements(t));
            for (int64_t e = 0; e < t->ne[1]; ++e) {
                for (int i = 0; i < 8; ++i) {
                    rows[e*k + 1 + rng() % (k - 1)] = 1.0f;
                }
                rows[e*k] = (e + 1)/1024.0f;
            }
            ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
        } else {
            test_product_graph::fill(t);
        }
    }
};

static const bool experts_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_experts;

    const int64_t counts[] = {2, 5, 16, 17, 40, 64, 130};

    int turn = 0;
    for (ggml_type type : product_types) {
        const int64_t block = ggml_blck_size(type);

        // With one token the pin writes past the end of a slot, unless its rows fill whole blocks.
        cases.emplace_back(new test(type, 3*block, 37,  5, 2, 1,                test::ALONE, "EXPERTS_FAULT"));
        cases.emplace_back(new test(type, 3*block, 48,  5, 2, 1,                test::ALONE));
        cases.emplace_back(new test(type, 3*block, 37,  5, 2, counts[turn % 7], test::ALONE));
        cases.emplace_back(new test(type, 256,     256, 6, 3, 1,                (test::form_t) (turn % 5)));
        cases.emplace_back(new test(type, 512,     256, 6, 3, counts[turn % 7], (test::form_t) (turn % 5)));
        ++turn;
    }
    for (int form = test::NORMALIZED; form <= test::GIVEN; ++form) {
        for (int64_t n : {1, 3, 20}) {
            cases.emplace_back(new test(GGML_TYPE_Q4_0, 96, 32, n == 3 ? 130 : form % 2 ? 512 : 40, 4, n, (test::form_t) form));
        }
    }

    // More slots than a block has warps, and rows of more chunks than that, in either product.
    for (int form : {test::SHARED, test::BIASED}) {
        cases.emplace_back(new test(GGML_TYPE_Q5_0, 96,    32,    64, 29, 2, (test::form_t) form));
        cases.emplace_back(new test(GGML_TYPE_Q5_0, 10272, 32,    4,  2,  1, (test::form_t) form));
        cases.emplace_back(new test(GGML_TYPE_Q5_0, 32,    10272, 4,  2,  2, (test::form_t) form));
    }

    // An id of -1 skips a slot. test-backend-ops runs no such case on CUDA, so these are for the emulator.
    for (int64_t n : {1, 2, 20}) {
        cases.emplace_back(new test(GGML_TYPE_Q8_0, 64, 32, 8, 3, n, test::GIVEN, "EXPERTS_SKIPPED"));
        cases.emplace_back(new test(GGML_TYPE_Q8_0, 64, 32, 8, 3, n, test::ALONE, "EXPERTS_SKIPPED"));
    }
    for (int64_t n : {1, 4, 64, 200}) {
        cases.emplace_back(new test(GGML_TYPE_Q4_K,  2048, 768,  32, 8, n, test::NORMALIZED));
        cases.emplace_back(new test(GGML_TYPE_Q6_K,  2048, 512,  48, 8, n, test::SHARED));
        cases.emplace_back(new test(GGML_TYPE_MXFP4, 2880, 2880, 6,  4, n, test::BIASED));
    }
});
