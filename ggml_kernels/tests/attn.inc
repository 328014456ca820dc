// GGML_OP_ATTN_SUMMARIZE and GGML_OP_ATTN_TRANSFORM

#include "ggml-attn.h"

// Fills tensors by their names, with fixed seeds: two backends can rank a near tie differently, and that must not come and go.
struct test_attn_case : public test_case {
    // laid out like a KV cache, with the heads of a row side by side
    ggml_tensor * new_rows(ggml_context * ctx, const char * name, ggml_type type, int64_t d, int64_t n, int64_t n_head, int64_t ne3) {
        return ggml_permute(ctx, ggml_set_name(ggml_new_tensor_4d(ctx, type, d, n_head, n, ne3), name), 0, 2, 1, 3);
    }

    static void set_floats(ggml_tensor * t, const std::vector<float> & values) {
        std::vector<uint8_t> bytes(ggml_nbytes(t));
        ggml_quantize_chunk(t->type, values.data(), bytes.data(), 0, ggml_nrows(t), t->ne[0], nullptr);
        ggml_backend_tensor_set(t, bytes.data(), 0, bytes.size());
    }

    // List i holds first + i, first + i + step and so on below `end`, then padding.
    static void set_lists(ggml_tensor * t, int32_t first, int32_t step, int32_t end) {
        std::vector<int32_t> values(ggml_nelements(t));
        for (size_t j = 0; j < values.size(); ++j) {
            const int32_t value = first + j/t->ne[0] + j % t->ne[0]*step;
            values[j] = value < end ? value : -1;
        }
        ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
    }

    virtual void set_indices(ggml_tensor *) {}

    // value i of the tensor, given a random number between -2 and 2
    virtual float value(const ggml_tensor *, int64_t, float random) { return random; }

    void initialize_tensors(ggml_context * ctx) override {
        std::mt19937 rng(1);

        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (t->op != GGML_OP_NONE) {
                continue;
            }
            if (t->type == GGML_TYPE_I16) {
                ggml_backend_tensor_memset(t, 0x11, 0, ggml_nbytes(t));
                continue;
            }
            if (t->type == GGML_TYPE_I32) {
                set_indices(t);
                continue;
            }

            std::vector<float> values(ggml_nelements(t));
            for (int64_t i = 0; i < (int64_t) values.size(); ++i) {
                values[i] = value(t, i, rng()/float(rng.max())*4.0f - 2.0f);
            }
            set_floats(t, values);
        }
    }
};

struct test_attn_summarize : public test_attn_case {
    const ggml_type type;
    const int64_t   d;
    const int       block;
    const bool      values;
    const bool      listed;
    const bool      sketch;

    static constexpr int64_t n_blocks = 21;

    std::string vars() override { return VARS_TO_STR6(type, d, block, values, listed, sketch) + (d == 64 ? ",small=1" : ""); }

    double max_nmse_err() override { return 1e-6; }

    test_attn_summarize(ggml_type type, int64_t d, int block, bool values, bool listed, bool sketch = false) :
        type(type), d(d), block(block), values(values), listed(listed), sketch(sketch) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        ggml_tensor * k = new_rows(ctx, "k", type, d, n_blocks*block, 3, listed ? 1 : 2);
        ggml_tensor * v = values ? new_rows(ctx, "v", type, d, n_blocks*block, 3, k->ne[3]) : nullptr;

        if (!listed) {
            return sketch ? ggml_attn_sketch(ctx, k, block) : ggml_attn_summarize(ctx, k, v, block);
        }

        ggml_tensor * summaries = ggml_new_tensor_3d(ctx, sketch ? GGML_TYPE_I16 : GGML_TYPE_F16, (values || sketch ? 3 : 2)*d, n_blocks, 3);
        return ggml_attn_summarize_listed(ctx, k, v, ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 16), summaries);
    }

    void set_indices(ggml_tensor * t) override { set_lists(t, 2, 3, n_blocks); }
};

struct test_attn_transform : public test_attn_case {
    const std::string            version;
    const ggml_type              type;
    const std::array<int64_t, 4> shape; // n, d, n', d'
    const int64_t                n_queries;
    const int64_t                n_group;
    const int                    block;
    const bool                   mask;
    const bool                   pooled;

    std::string vars() override { return VARS_TO_STR8(version, type, shape, n_queries, n_group, block, mask, pooled) + (is_small() ? ",small=1" : ""); }

    bool is_small() const { return shape[0] <= 1024 && shape[1] <= 96 && n_queries <= 40; }

    // many queries are likely to hold a near tie
    double max_nmse_err() override { return n_queries <= 8 ? 1e-6 : 5e-4; }

    test_attn_transform(const char * version, ggml_type type, std::array<int64_t, 4> shape, int64_t n_queries,
                        int64_t n_group = 1, int block = 0, bool mask = false, bool pooled = false) :
        version(version), type(type), shape(shape), n_queries(n_queries), n_group(n_group), block(block), mask(mask), pooled(pooled) {}

    ggml_attn_params params() const {
        ggml_attn_params p;
        GGML_ASSERT(ggml_attn_params_init(&p, version.c_str()));

        p.n_rows     = shape[2];
        p.n_channels = shape[3];
        p.block      = block;
        p.pooled     = pooled;
        return p;
    }

    ggml_tensor * build_graph(ggml_context * ctx) override {
        ggml_tensor * q = new_rows(ctx, "q", type == GGML_TYPE_F16 && !mask ? type : GGML_TYPE_F32, shape[1], n_queries, 2*n_group, 2);
        ggml_tensor * k = new_rows(ctx, "k", type, shape[1], shape[0], 2, 2);
        ggml_tensor * v = new_rows(ctx, "v", type, shape[1], shape[0], 2, 2);
        ggml_tensor * m = mask ? ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F16, shape[0], n_queries), "mask") : nullptr;

        const ggml_attn_params p = params();
        return ggml_attn_transform(ctx, q, k, v, m, &p);
    }

    // the mask is causal, with a hole and a bias that keep two blocks from being candidates
    float value(const ggml_tensor * t, int64_t i, float random) override {
        const int64_t row   = i % t->ne[0];
        const int64_t query = i/t->ne[0] % t->ne[1];

        if (strcmp(t->name, "mask") != 0) {
            return random;
        }
        return row > t->ne[0] - t->ne[1] + query || row == 37 ? -INFINITY : row == 70 ? -1.0f : 0.0f;
    }
};

// All that the other cases hold fixed, drawn from a seed: odd head sizes, shared batches, the options, and values that tie or overflow.
struct test_attn_transform_drawn : public test_attn_transform {
    enum values_kind { PLAIN, TIED_KEYS, TIED_CHANNELS, LARGE };

    const int seed;

    int64_t     dv;
    int64_t     n_head_kv;
    int64_t     ne3[3]; // of q, of k and v, and of the mask
    int         window;
    float       spread;
    values_kind kind;

    std::string vars() override { return test_attn_transform::vars() + "," + VARS_TO_STR3(seed, dv, kind); }

    static int64_t pick(std::mt19937 & rng, std::initializer_list<int64_t> choices) { return choices.begin()[rng() % choices.size()]; }

    // With `dense`, the head sizes of tensor cores, and enough queries to fill their tiles.
    static test_attn_transform draw(std::mt19937 rng, bool sketch, bool dense) {
        const bool      refine = rng() % 4 || sketch || dense;
        const ggml_type type   = (ggml_type) pick(rng, { GGML_TYPE_F16, GGML_TYPE_F32, refine ? GGML_TYPE_Q8_0 : GGML_TYPE_F16 });

        const int64_t d      = dense ? pick(rng, { 64, 64, 128, 256 }) : type == GGML_TYPE_Q8_0 ? pick(rng, { 32, 96 }) : pick(rng, { 8, 24, 80 });
        const int64_t d2     = d/pick(rng, { 1, 1, 4 });
        const int64_t block  = pick(rng, { 1, 3, 16 });
        const int64_t n2     = block*pick(rng, { 1, 3, 7 });
        const int64_t ratio  = pick(rng, { 1, 5, 12 });
        const int64_t many   = refine ? 3 : 2*ratio;
        const int64_t n_q    = dense ? pick(rng, { 33, 70 }) : pick(rng, { 1, many });
        const int64_t group  = pick(rng, { 1, 2, 5 });
        const bool    mask   = refine && rng() % 3;
        const bool    pooled = refine && rng() % 2 && !sketch;

        return { sketch ? "sketch" : refine ? "refine" : "pool", type, { n2*ratio, d, n2, d2 }, n_q, group, refine ? (int) block : 0, mask, pooled };
    }

    test_attn_transform_drawn(int seed, bool sketch, bool dense = false) : test_attn_transform(draw(std::mt19937(seed), sketch, dense)), seed(seed) {
        std::mt19937 rng(~seed);

        dv        = dense ? shape[1] : pick(rng, { shape[1], 32, 160 });
        n_head_kv = pick(rng, { 1, 2 });
        ne3[0]    = pick(rng, { 1, 2 });
        ne3[1]    = pick(rng, { 1, ne3[0] });
        ne3[2]    = pick(rng, { 1, ne3[0] });
        window    = pick(rng, { 0, 1, 20 });
        spread    = pick(rng, { 0, 1, 3 });
        kind      = (values_kind) (seed % 4);
    }

    ggml_tensor * build_graph(ggml_context * ctx) override {
        ggml_tensor * q = new_rows(ctx, "q", GGML_TYPE_F32, shape[1], n_queries, n_head_kv*n_group, ne3[0]);
        ggml_tensor * k = new_rows(ctx, "k", type, shape[1], shape[0], n_head_kv, ne3[1]);
        ggml_tensor * v = new_rows(ctx, "v", type, dv,       shape[0], n_head_kv, ne3[1]);
        ggml_tensor * m = mask ? ggml_set_name(ggml_new_tensor_4d(ctx, GGML_TYPE_F16, shape[0], n_queries + 1, 1, ne3[2]), "mask") : nullptr;

        ggml_attn_params p = params();
        p.window = window;
        p.spread = spread;
        return ggml_attn_transform(ctx, q, k, v, m, &p);
    }

    float value(const ggml_tensor * t, int64_t i, float random) override {
        const int64_t i0 = i % t->ne[0];

        switch (t->name[0]) {
            case 'q':
                return kind == TIED_CHANNELS ? std::copysign(ceilf(fabsf(random)), random) : kind == LARGE ? 50.0f*random : random;
            case 'k':
                // three different blocks, again and again
                return kind == TIED_KEYS ? sinf((i0 + 1)*(1 + i/t->ne[0]/t->ne[1]/std::max(block, 1) % 3)) : random;
            case 'm':
                // the second query sees nothing, and the others start at different rows
                return i/t->ne[0] == 1 || i0 < 5*(i/t->ne[0]) || random > 1.96f ? -INFINITY : random < -1.96f ? random : 0.0f;
            default:
                return random;
        }
    }
};

// A decode step of three sequences whose blocks alternate in one cache.
struct test_attn_transform_listed : public test_attn_transform {
    std::string vars() override { return test_attn_transform::vars() + ",listed=1"; }

    test_attn_transform_listed(const char * version, ggml_type type, int64_t d, int64_t n_group, bool pooled, int64_t n = 1024) :
        test_attn_transform(version, type, { n, d, 96, d }, 1, n_group, 16, false, pooled) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        ggml_tensor * q = new_rows(ctx, "q", GGML_TYPE_F32, shape[1], 1, 2*n_group, 3);
        ggml_tensor * k = new_rows(ctx, "k", type, shape[1], shape[0], 2, 1);
        ggml_tensor * v = new_rows(ctx, "v", type, shape[1], shape[0], 2, 1);

        ggml_tensor * rows    = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 64, 3), "rows");
        ggml_tensor * blocks  = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_I32, shape[0]/32, 3), "blocks");
        ggml_tensor * budgets = ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 3),     "budgets");

        ggml_tensor * summaries = version == "sketch" ? ggml_attn_sketch(ctx, k, block) : ggml_attn_summarize(ctx, k, pooled ? v : nullptr, block);

        const ggml_attn_params p = params();
        return ggml_attn_transform_listed(ctx, q, k, v, summaries, rows, blocks, budgets, &p);
    }

    void set_indices(ggml_tensor * t) override {
        if (strcmp(t->name, "rows") == 0) {
            set_lists(t, 0, 3, 8*block);
        } else if (strcmp(t->name, "blocks") == 0) {
            set_lists(t, 8, 3, shape[0]/block);
        } else {
            set_lists(t, 0, 5, INT32_MAX); // none, some, and more than the limit
        }
    }
};

static const bool attn_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t d : { 64, 128, 256 }) {
        // every version, present or future, with its defaults and with a chosen shape
        for (int i = 0; i < ggml_attn_version_count(); ++i) {
            for (ggml_type type : { GGML_TYPE_F16, GGML_TYPE_F32 }) {
                cases.emplace_back(new test_attn_transform(ggml_attn_version_name(i), type, { 256, d, 0,  0   }, 1));
                cases.emplace_back(new test_attn_transform(ggml_attn_version_name(i), type, { 128, d, 32, d/4 }, 128));
                cases.emplace_back(new test_attn_transform(ggml_attn_version_name(i), type, { 90,  d, 30, d/2 }, 6, 3));
                cases.emplace_back(new test_attn_transform(ggml_attn_version_name(i), type, { 48,  d, 48, d   }, 5));
            }
        }

        for (ggml_type type : { GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_Q8_0 }) {
            for (bool pooled : { false, true }) {
                cases.emplace_back(new test_attn_transform("refine", type, { 512, d, 64,  d   }, 1,  4, 16, true, pooled));
                cases.emplace_back(new test_attn_transform("refine", type, { 320, d, 40,  d/4 }, 19, 3, 8,  true, pooled));
                cases.emplace_back(new test_attn_transform("refine", type, { 256, d, 256, d   }, 2,  8, 16, true, pooled));
                cases.emplace_back(new test_attn_transform_listed("refine", type, d, pooled ? 3 : 4, pooled));

                cases.emplace_back(new test_attn_summarize(type, d, 16, pooled, true));
                cases.emplace_back(new test_attn_summarize(type, d, 5,  pooled, false));
            }

            // one partition, three of two sizes, and lists with room for more partitions than they hold
            cases.emplace_back(new test_attn_transform("sketch", type, { 512,  d, 64,  d   }, 1, 4, 16, true));
            cases.emplace_back(new test_attn_transform("sketch", type, { 1120, d, 280, d/4 }, 2, 3, 8,  true));
            cases.emplace_back(new test_attn_transform("sketch", type, { 256,  d, 256, d   }, 2, 9, 16, true));
            cases.emplace_back(new test_attn_transform_listed("sketch", type, d, 6, false));
            cases.emplace_back(new test_attn_transform_listed("sketch", type, d, 4, false, 4608));

            cases.emplace_back(new test_attn_summarize(type, d, 16, false, true,  true));
            cases.emplace_back(new test_attn_summarize(type, d, 5,  false, false, true));
        }
    }

    // more candidates than a block of threads has threads
    cases.emplace_back(new test_attn_transform("refine", GGML_TYPE_F16,  { 4200, 16, 600, 8  }, 1, 1));
    cases.emplace_back(new test_attn_transform("refine", GGML_TYPE_Q8_0, { 4200, 32, 600, 32 }, 1, 2, 2, true, true));

    for (int seed = 0; seed < 180; ++seed) {
        cases.emplace_back(new test_attn_transform_drawn(seed, /*sketch =*/ seed >= 120));
    }
    for (int seed = 180; seed < 220; ++seed) {
        cases.emplace_back(new test_attn_transform_drawn(seed, /*sketch =*/ seed >= 208, /*dense =*/ true));
    }
});
