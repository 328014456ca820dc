// The nodes from an activation to a quantized mat-vec.
struct test_prep_activations : public test_patch_graph {
    enum form_t {
        BARE,       // the transform alone
        NORM,       // in front of Q, K and V, and of the FFN
        NORM_READ,  // the norm has a second reader, as in a linear-attention layer
        ALL_READ,   // so has every other node
        GATED_NORM, // the output of a linear-attention layer, with its heads permuted
        ATTN_GATE,  // the output of a gated attention layer
        SELF_GATE,  // the norm is also the gate, so it has to be written first
        ATTN_FWHT,  // a gated attention layer over a quantized cache, whose output is transformed back
    };

    const ggml_type type;
    const int64_t   k;
    const int64_t   block; // 0 for a model that is not folded
    const int64_t   n;
    const int       form;
    const bool      signs;

    test_prep_activations(ggml_type type, int64_t k, int64_t block, int64_t n, form_t form, bool signs = true) :
        test_patch_graph("PREP_ACTIVATIONS", n <= 2 && block <= 4096), type(type), k(k), block(block), n(n), form(form), signs(signs) {}

    std::string vars() override { return VARS_TO_STR7(type, k, block, n, form, signs, small); }

    double max_nmse_err() override { return 5e-4; }

    ggml_tensor * norm(ggml_context * ctx, ggml_context * weights, ggml_tensor * x) {
        return ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, x->ne[0]));
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, n);

        if (form == GATED_NORM) {
            const int64_t head = 128, groups = 4;
            ggml_tensor * qkvz = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 2*k, n);
            ggml_tensor * z    = ggml_view_4d(ctx, qkvz, head, k/head, 1, n, head*sizeof(float), qkvz->nb[1], qkvz->nb[1], k*sizeof(float));

            x = ggml_mul(ctx, norm(ctx, weights, ggml_reshape_4d(ctx, x, head, k/head, 1, n)), ggml_silu(ctx, z));
            if (block) {
                x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, head, groups, k/(head*groups), n), 0, 2, 1, 3));
            }
            x = ggml_reshape_2d(ctx, x, k, n);
        } else if (form == ATTN_GATE || form == ATTN_FWHT) {
            x = form == ATTN_FWHT ? hadamard(ctx, weights, x, 64) : x;

            const int64_t head = 256;
            ggml_tensor * qg   = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 2*head, k/head, n);
            ggml_tensor * gate = ggml_view_3d(ctx, qg, head, k/head, n, qg->nb[1], qg->nb[2], head*sizeof(float));
            x = ggml_mul(ctx, x, ggml_sigmoid(ctx, ggml_cont_2d(ctx, gate, k, n)));
        } else if (form != BARE) {
            x = norm(ctx, weights, x);
            x = form == SELF_GATE ? ggml_mul(ctx, x, ggml_silu(ctx, x)) : x;
        }

        ggml_tensor * flipped = block && signs ? ggml_mul(ctx, x, new_signs(weights, k)) : x;
        ggml_tensor * input   = block ? hadamard(ctx, weights, flipped, block) : flipped;

        std::vector<ggml_tensor *> results;
        for (int64_t rows : {48, 16}) {
            results.push_back(ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, type, k, rows), input));
        }
        if (form == NORM_READ || form == ALL_READ) {
            results.push_back(x);
        }
        if (form == ALL_READ) {
            results.insert(results.end(), {flipped, input});
        }
        return join(ctx, results);
    }
};

// From the result of a block, through its residual and the next norm, to a quantized mat-vec.
struct test_prep_residual : public test_patch_graph {
    enum form_t {
        ADD,         // the sum alone
        SANDWICH,    // with a norm of the block's result, as in Gemma
        NO_WEIGHTS,  // neither norm has a weight
        CANCELS,     // the residual nearly takes the normalized result away again
        LAST_LAYER,  // both operands are chosen rows, and only the norm reads the sum
        ONE_ROW,     // the same from a single row
        BROADCAST,   // one residual for all columns, like a control vector
        BRANCH_READ, // the first norm has a second reader, so it is left to the backend
        IN_PLACE,    // so is an ADD in place
    };

    const ggml_type type;
    const int64_t   k;
    const int64_t   n;
    const int       form;

    test_prep_residual(ggml_type type, int64_t k, int64_t n, form_t form) : test_patch_graph("PREP_ACTIVATIONS", n <= 2), type(type), k(k), n(n), form(form) {}

    std::string vars() override { return "residual=" + std::to_string(form) + "," + VARS_TO_STR4(type, k, n, small); }

    double max_nmse_err() override { return 5e-4; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        const auto norm = [&](ggml_tensor * x, float eps, ggml_tensor * weight) {
            x = ggml_rms_norm(ctx, x, eps);
            return form == NO_WEIGHTS ? x : ggml_mul(ctx, x, weight);
        };
        const bool    chosen = form == LAST_LAYER || form == ONE_ROW;
        const int64_t rows   = form == LAST_LAYER ? n + 3 : form == ONE_ROW ? 1 : n;

        ggml_tensor * branch   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, rows);
        ggml_tensor * residual = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, k, form == BROADCAST ? 1 : rows);
        ggml_tensor * weight   = ggml_new_tensor_1d(weights, GGML_TYPE_F32, k);
        if (chosen) {
            ggml_tensor * ids = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, n);
            branch   = ggml_get_rows(ctx, branch, ids);
            residual = ggml_get_rows(ctx, residual, ids);
        }
        if (form == CANCELS) {
            residual = ggml_sub(ctx, ggml_scale(ctx, residual, 2e-4f), norm(branch, 0.1f, weight));
        }
        branch = form == ADD ? branch : norm(branch, 0.1f, weight);

        ggml_tensor * sum   = form == IN_PLACE ? ggml_add_inplace(ctx, branch, residual) : ggml_add(ctx, branch, residual);
        ggml_tensor * input = norm(sum, 1e-12f, ggml_new_tensor_1d(weights, GGML_TYPE_F32, k));

        std::vector<ggml_tensor *> results = {ggml_mul_mat(ctx, ggml_new_tensor_2d(weights, type, k, 16), input), input};
        if (!chosen) {
            results.push_back(sum);
        }
        if (form == BRANCH_READ) {
            results.push_back(branch);
        }
        return join(ctx, results);
    }

    void fill(ggml_tensor * t) override {
        if (t->type != GGML_TYPE_I32) {
            test_patch_graph::fill(t);
            return;
        }
        std::vector<int32_t> ids(n);
        for (int64_t i = 0; i < n; ++i) {
            ids[i] = form == ONE_ROW ? 0 : n + 2 - i;
        }
        ggml_backend_tensor_set(t, ids.data(), 0, ggml_nbytes(t));
    }
};

static const bool prep_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_prep_activations;

    for (ggml_type type : {GGML_TYPE_Q2_0, GGML_TYPE_Q4_0}) {
        for (test::form_t form : {test::BARE, test::NORM, test::NORM_READ, test::ALL_READ, test::GATED_NORM, test::ATTN_GATE}) {
            cases.emplace_back(new test(type, 1536, 512,  1, form));
            cases.emplace_back(new test(type, 1024, 1024, 2, form, /*signs =*/ false));
            cases.emplace_back(new test(type, 5120, 1024, 8, form));
            cases.emplace_back(new test(type, 2560, 0,    3, form));
            cases.emplace_back(new test(type, 1536, 128,  1, form));
        }
        cases.emplace_back(new test(type, 1024,  512,  1, test::SELF_GATE));
        cases.emplace_back(new test(type, 1280,  0,    2, test::ATTN_FWHT));
        cases.emplace_back(new test(type, 4096,  2048, 1, test::ATTN_FWHT));
        cases.emplace_back(new test(type, 576,   64,   1, test::NORM_READ));
        cases.emplace_back(new test(type, 576,   0,    2, test::NORM));
        cases.emplace_back(new test(type, 768,   256,  5, test::ALL_READ));
        cases.emplace_back(new test(type, 6144,  2048, 1, test::GATED_NORM));
        cases.emplace_back(new test(type, 4096,  4096, 1, test::NORM_READ));
        cases.emplace_back(new test(type, 12288, 4096, 4, test::NORM));
        cases.emplace_back(new test(type, 1024,  512,  9, test::NORM)); // too many columns
    }
    cases.emplace_back(new test(GGML_TYPE_Q2_0, 8192, 8192, 1, test::NORM));
    for (ggml_type type : {GGML_TYPE_Q1_0, GGML_TYPE_Q4_1, GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K, GGML_TYPE_F16}) {
        cases.emplace_back(new test(type, 1280, 256, 1, test::NORM));
        cases.emplace_back(new test(type, 2048, 512, 4, test::GATED_NORM));
    }

    using residual = test_prep_residual;

    for (int form = residual::ADD; form <= residual::IN_PLACE; ++form) {
        cases.emplace_back(new residual(GGML_TYPE_Q4_K, 3840, 1, (residual::form_t) form));
        cases.emplace_back(new residual(GGML_TYPE_Q8_0, 1152, 3, (residual::form_t) form));
    }
    for (int64_t k : {640, 3840, 4096, 5376, 8192, 8448}) { // the last is too wide for the registers
        cases.emplace_back(new residual(GGML_TYPE_Q4_0, k, k == 3840 ? 8 : 2, residual::SANDWICH));
    }
});
