// What differs between the attention layers of the architectures.
struct test_qkv_layer {
    const char * name;
    int          mode;
    bool         norm    = false;
    bool         bias    = false;
    bool         factors = false;
    float        yarn    = 0.0f;
    float        q_scale = 1.0f;
    bool         gated   = false; // the heads of Q alternate with those of its gate
    bool         fused   = false; // Q, K and V are views of one projection
};

// From the projections of an attention layer to Q and the caches of K and V.
struct test_qkv_store : public test_patch_graph {
    enum form_t {
        PLAIN,
        STREAMS,    // a cache for each sequence
        TRANSPOSED, // V as attention without FLASH_ATTN_EXT stores it
        K_READ,     // the rotated K has a second reader
        NORM_READ,  // so has what is rotated
        COMPUTED,   // the biases, weights and factors are not constants
    };

    const test_qkv_layer layer;
    const int64_t        head;
    const int            n_dims;
    const int64_t        n_tokens;
    const ggml_type      type_k;
    const ggml_type      type_v;
    const int            form;

    static constexpr int64_t q_heads = 3, kv_heads = 2;

    const int64_t n_cells = n_tokens <= 32 ? 32 : 256;

    test_qkv_store(const test_qkv_layer & layer, int64_t head, int n_dims, int64_t n_tokens, ggml_type type_k, ggml_type type_v, form_t form = PLAIN) :
        test_patch_graph("QKV_STORE", n_tokens <= 3 || head == 80), layer(layer), head(head), n_dims(n_dims), n_tokens(n_tokens),
        type_k(type_k), type_v(type_v), form(form) {}

    std::string vars() override { return std::string("layer=") + layer.name + "," + VARS_TO_STR7(head, n_dims, n_tokens, type_k, type_v, form, small); }

    // A value on the edge between two codes may fall either way.
    double max_nmse_err() override { return type_k == GGML_TYPE_Q4_0 ? 1e-4 : ggml_is_quantized(type_k) || ggml_is_quantized(type_v) ? 1e-6 : 1e-7; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        weights = form == COMPUTED ? ctx : weights;

        const bool    has_axes = layer.mode & GGML_ROPE_TYPE_MROPE;
        ggml_tensor * pos      = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, has_axes ? 4*n_tokens : n_tokens);
        ggml_tensor * factors  = layer.factors ? ggml_set_name(ggml_new_tensor_1d(weights, GGML_TYPE_F32, n_dims/2), "factors") : nullptr;
        ggml_tensor * qkv      = layer.fused ? ggml_new_tensor_2d(ctx, GGML_TYPE_F32, head*(q_heads + 2*kv_heads), n_tokens) : nullptr;

        std::vector<ggml_tensor *> also_read;

        const auto project = [&](int64_t first, int64_t heads) {
            if (qkv) {
                return ggml_view_3d(ctx, qkv, head, heads, n_tokens, head*sizeof(float), qkv->nb[1], first*head*sizeof(float));
            }
            if (layer.gated && first == 0) {
                ggml_tensor * qg = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 2*head, heads, n_tokens);
                return ggml_view_3d(ctx, qg, head, heads, n_tokens, qg->nb[1], qg->nb[2], 0);
            }
            ggml_tensor * x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, head*heads, n_tokens);
            x = layer.bias ? ggml_add(ctx, x, ggml_new_tensor_1d(weights, GGML_TYPE_F32, head*heads)) : x;
            return ggml_reshape_3d(ctx, x, head, heads, n_tokens);
        };
        const auto rotate = [&](ggml_tensor * x) {
            int sections[4] = {n_dims/8 + 1, n_dims/8, n_dims/8 - 1, 2};
            x = layer.norm ? ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-2f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, head)) : x;
            if (form == NORM_READ) {
                also_read.push_back(x);
            }
            return has_axes ? ggml_rope_multi(ctx, x, pos, factors, n_dims, sections, layer.mode, 512, 1e4f, 0.75f, layer.yarn, 1.25f, 32.0f, 1.0f) :
                              ggml_rope_ext  (ctx, x, pos, factors, n_dims,           layer.mode, 512, 1e4f, 0.75f, layer.yarn, 1.25f, 32.0f, 1.0f);
        };
        // llama.cpp's transform in front of a quantized cache.
        const auto spread = [&](ggml_tensor * x, ggml_type type, int64_t n) {
            return ggml_is_quantized(type) && head % 64 == 0 ? hadamard(ctx, weights, ggml_is_contiguous(x) ? x : ggml_cont(ctx, x), n) : x;
        };
        const auto store = [&](ggml_tensor * x, ggml_type type) {
            const int64_t streams = form == STREAMS ? 4 : 1;
            ggml_tensor * cache   = ggml_reshape_2d(ctx, ggml_new_tensor_3d(ctx, type, head*kv_heads, n_cells/streams, streams), head*kv_heads, n_cells);
            return ggml_set_rows(ctx, cache, ggml_view_2d(ctx, x, head*kv_heads, n_tokens, x->nb[2], 0), ggml_new_tensor_1d(ctx, GGML_TYPE_I64, n_tokens));
        };
        const auto store_transposed = [&](ggml_tensor * x, ggml_type type) {
            const int64_t n = ggml_nelements(x);
            return ggml_set_rows(ctx, ggml_new_tensor_2d(ctx, type, 1, n), ggml_reshape_2d(ctx, x, 1, n), ggml_new_tensor_1d(ctx, GGML_TYPE_I64, n));
        };

        ggml_tensor * q = rotate(project(0, q_heads));
        ggml_tensor * k = rotate(project(q_heads, kv_heads));
        ggml_tensor * v = spread(project(q_heads + kv_heads, kv_heads), type_v, 64);
        if (form == K_READ) {
            also_read.push_back(k);
        }
        q = spread(layer.q_scale != 1.0f ? ggml_scale(ctx, q, layer.q_scale) : q, type_k, head & -head);
        k = store(spread(k, type_k, head & -head), type_k);
        v = form == TRANSPOSED ? store_transposed(v, type_v) : store(v, type_v);

        // The reference's copy of the graph cannot run a ggml_cast from a quantized type.
        const auto floats = [&](ggml_tensor * cache) { return ggml_cpy(ctx, cache, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, cache->ne[0], cache->ne[1])); };

        // As in a model, nothing reads the three until all are made.
        std::vector<ggml_tensor *> results = {q, floats(k), floats(v)};
        for (ggml_tensor * t : {q, k, v}) {
            if (gf) {
                ggml_build_forward_expand(gf, t);
            }
        }
        results.insert(results.end(), also_read.begin(), also_read.end());
        return join(ctx, results);
    }

    void fill(ggml_tensor * t) override {
        if (t->type == GGML_TYPE_I32) {
            std::vector<int32_t> pos(t->ne[0]);
            for (size_t i = 0; i < pos.size(); ++i) {
                pos[i] = (37*i + 45) % 211 - 8;
            }
            ggml_backend_tensor_set(t, pos.data(), 0, ggml_nbytes(t));
        } else if (t->type == GGML_TYPE_I64) {
            std::vector<int64_t> rows(t->ne[0]);
            for (size_t i = 0; i < rows.size(); ++i) {
                rows[i] = (7*i + 3) % std::max(n_cells, t->ne[0]);
            }
            ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
        } else if (strcmp(t->name, "factors") == 0) {
            init_tensor_uniform(t, 1.0f, 8.0f);
        } else {
            test_patch_graph::fill(t);
        }
    }
};

// RoPE far into a context, against F64. rope.cu's fast-math sine fails this.
struct test_qkv_far : public test_patch_graph {
    const int  mode;
    const int  position;
    const bool factors;

    static constexpr int   head = 128;
    static constexpr float base = 5e5f;

    test_qkv_far(int mode, int position, bool factors) : test_patch_graph("QKV_STORE_FAULT", true), mode(mode), position(position), factors(factors) {}

    std::string vars() override { return VARS_TO_STR4(mode, position, factors, small); }

    float factor(int pair) const { return factors ? 1.0f + 0.11f*pair : 1.0f; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        ggml_tensor * pos = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1);
        ggml_tensor * ff  = factors ? ggml_set_name(ggml_new_tensor_1d(weights, GGML_TYPE_F32, head/2), "factors") : nullptr;
        ggml_tensor * k   = ggml_rope_ext(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, head), pos, ff, head, mode, 0, base, 1.0f, 0.0f, 1.0f, 0.0f, 0.0f);
        return ggml_set_rows(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, head), k, ggml_new_tensor_1d(ctx, GGML_TYPE_I64, 1));
    }

    void fill(ggml_tensor * t) override {
        std::vector<float> values(t->ne[0], 1.0f);
        for (size_t i = 0; i < values.size() && strcmp(t->name, "factors") == 0; ++i) {
            values[i] = factor(i);
        }
        const int64_t row  = 0;
        const void *  data = t->type == GGML_TYPE_I32 ? &position : t->type == GGML_TYPE_I64 ? (const void *) &row : values.data();
        ggml_backend_tensor_set(t, data, 0, ggml_nbytes(t));
    }

    // The largest error of the backend's values. The CPU's are 1e-3 and more off.
    double err(const float * actual, const float *, size_t) override {
        double worst = 0.0;
        for (int pair = 0; pair < head/2; ++pair) {
            const double angle  = position*pow((double) base, -2.0*pair/head) / factor(pair);
            const int    first  = mode == GGML_ROPE_TYPE_NORMAL ? 2*pair : pair;
            const int    second = mode == GGML_ROPE_TYPE_NORMAL ? 2*pair + 1 : pair + head/2;
            worst = std::max({worst, fabs(actual[first] - (cos(angle) - sin(angle))), fabs(actual[second] - (cos(angle) + sin(angle)))});
        }
        return worst;
    }

    double max_nmse_err() override { return 1e-5; }
};

static const bool qkv_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_qkv_store;

    const ggml_type f16 = GGML_TYPE_F16, q8_0 = GGML_TYPE_Q8_0;

    //                             name      mode                   norm   bias   factors yarn  q_scale gated  fused
    const test_qkv_layer llama  = {"llama",  GGML_ROPE_TYPE_NORMAL, false, false, true};
    const test_qkv_layer qwen2  = {"qwen2",  GGML_ROPE_TYPE_NEOX,   false, true};
    const test_qkv_layer qwen3  = {"qwen3",  GGML_ROPE_TYPE_NEOX,   true,  false, false,  1.0f};
    const test_qkv_layer gemma3 = {"gemma3", GGML_ROPE_TYPE_NEOX,   true,  false, false,  0.0f, 0.7f};
    const test_qkv_layer qwen35 = {"qwen35", GGML_ROPE_TYPE_IMROPE, true,  false, false,  0.0f, 1.0f,   true};
    const test_qkv_layer fused  = {"fused",  GGML_ROPE_TYPE_NORMAL, true,  false, false,  0.5f, 1.0f,   false, true};
    const test_qkv_layer all    = {"all",    GGML_ROPE_TYPE_MROPE,  true,  true,  true,   0.5f, 0.7f};

    for (const test_qkv_layer & layer : {llama, qwen2, qwen3, gemma3, qwen35, fused, all}) {
        cases.emplace_back(new test(layer, 80, 32, 9, f16, f16));
        for (ggml_type type : {f16, q8_0}) {
            cases.emplace_back(new test(layer, 64,  64,  2, type, type));
            cases.emplace_back(new test(layer, 96,  96,  1, type, type));
            cases.emplace_back(new test(layer, 128, 128, 8, type, type, test::STREAMS));
            cases.emplace_back(new test(layer, 256, 64,  1, type, type));
        }
    }
    for (const test_qkv_layer & layer : {llama, all}) {
        cases.emplace_back(new test(layer, 80,  32,  131, f16,  f16));
        cases.emplace_back(new test(layer, 256, 256, 130, q8_0, f16));
        cases.emplace_back(new test(layer, 192, 192, 3,  q8_0, f16));
        cases.emplace_back(new test(layer, 256, 256, 22, f16,  q8_0));
        cases.emplace_back(new test(layer, 512, 512, 2,  q8_0, q8_0));
        cases.emplace_back(new test(layer, 128, 128, 2,  f16,  f16, test::COMPUTED));

        // Some nodes are left to the backend.
        cases.emplace_back(new test(layer, 128, 128, 2, GGML_TYPE_Q4_0, GGML_TYPE_Q4_0));
        cases.emplace_back(new test(layer, 128, 128, 1, f16, GGML_TYPE_BF16));
        cases.emplace_back(new test(layer, 128, 128, 2, f16, f16, test::TRANSPOSED));
        cases.emplace_back(new test(layer, 128, 128, 1, f16, f16, test::K_READ));
        cases.emplace_back(new test(layer, 128, 128, 1, f16, f16, test::NORM_READ));
    }
    cases.emplace_back(new test(qwen3, 80, 20, 1, f16, f16)); // the halves of the pairs do not start at multiples of four

    for (int position : {131071, 1048575}) {
        cases.emplace_back(new test_qkv_far(GGML_ROPE_TYPE_NEOX,   position, false));
        cases.emplace_back(new test_qkv_far(GGML_ROPE_TYPE_NORMAL, position, true));
    }
});
