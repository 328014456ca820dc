// From the projections of an attention layer to Q and the caches of K and V.
struct test_qkv_store : public test_patch_graph {
    const int64_t head;
    const int     n_dims;
    const int     mode;
    const int64_t n_tokens;
    const float   ext_factor;

    static constexpr int64_t q_heads = 6, kv_heads = 2, n_cells = 32;

    test_qkv_store(int64_t head, int n_dims, int mode, int64_t n_tokens, float ext_factor = 0.0f) :
        test_patch_graph("QKV_STORE", true), head(head), n_dims(n_dims), mode(mode), n_tokens(n_tokens), ext_factor(ext_factor) {}

    std::string vars() override { return VARS_TO_STR6(head, n_dims, mode, n_tokens, ext_factor, small); }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * pos  = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, mode == GGML_ROPE_TYPE_NEOX ? n_tokens : 4*n_tokens);
        ggml_tensor * rows = ggml_new_tensor_1d(ctx, GGML_TYPE_I64, n_tokens);

        const auto rotate = [&](ggml_tensor * x) {
            int sections[4] = {n_dims/8 + 1, n_dims/8, n_dims/8 - 1, 2};
            x = ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, head));
            return mode == GGML_ROPE_TYPE_NEOX ? ggml_rope_ext  (ctx, x, pos, nullptr, n_dims,           mode, 512, 1e4f, 0.75f, ext_factor, 1.25f, 32.0f, 1.0f) :
                                                 ggml_rope_multi(ctx, x, pos, nullptr, n_dims, sections, mode, 512, 1e4f, 0.75f, ext_factor, 1.25f, 32.0f, 1.0f);
        };
        const auto store = [&](ggml_tensor * x) {
            ggml_tensor * cache = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, head*kv_heads, n_cells);
            return ggml_set_rows(ctx, cache, ggml_view_2d(ctx, x, head*kv_heads, n_tokens, x->nb[2], 0), rows);
        };

        // The heads of Q alternate with those of its gate.
        ggml_tensor * qg = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 2*head, q_heads, n_tokens);
        ggml_tensor * q  = rotate(ggml_view_3d(ctx, qg, head, q_heads, n_tokens, qg->nb[1], qg->nb[2], 0));
        ggml_tensor * k  = store(rotate(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, head, kv_heads, n_tokens)));
        ggml_tensor * v  = store(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, head, kv_heads, n_tokens));

        return join(ctx, {q, ggml_cast(ctx, ggml_concat(ctx, k, v, 1), GGML_TYPE_F32)});
    }

    void fill(ggml_tensor * t) override {
        if (t->type == GGML_TYPE_I32) {
            std::vector<int32_t> pos(t->ne[0]);
            for (size_t i = 0; i < pos.size(); ++i) {
                pos[i] = (37*i + 5) % 211;
            }
            ggml_backend_tensor_set(t, pos.data(), 0, ggml_nbytes(t));
        } else if (t->type == GGML_TYPE_I64) {
            std::vector<int64_t> rows(n_tokens);
            for (size_t i = 0; i < rows.size(); ++i) {
                rows[i] = (7*i + 3) % n_cells;
            }
            ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
        } else {
            init_tensor_uniform(t);
        }
    }
};

static const bool qkv_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int mode : {GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_IMROPE}) {
        cases.emplace_back(new test_qkv_store(64,  64,  mode, 2));
        cases.emplace_back(new test_qkv_store(128, 128, mode, 8));
        cases.emplace_back(new test_qkv_store(256, 64,  mode, 1));
        cases.emplace_back(new test_qkv_store(512, 96,  mode, 3));
        cases.emplace_back(new test_qkv_store(128, 64,  mode, 9));                       // too many tokens
        cases.emplace_back(new test_qkv_store(128, 64,  mode, 1, /*ext_factor =*/ 0.5f)); // YaRN
    }
});
