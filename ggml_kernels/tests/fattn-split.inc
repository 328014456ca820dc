// GGML_OP_FLASH_ATTN_EXT of a decode step

struct test_fattn_split : public test_case {
    enum mask_kind {
        NO_MASK,
        PADDED,      // causal, in a cache that is not full
        SPARSE,      // a few rows with biases, the first and the last among them, so that each one shows in the result
        INTERLEAVED, // the queries' sequences share the cache
        LISTED,      // each stream has a list of its rows in one cache, as kv_rows
        WINDOW,      // a sliding window in the middle of the cache
        HIDDEN,      // the first query sees nothing
    };

    enum extra_kind {
        PLAIN,
        SINKS,
        SOFTCAP,
        POISONED, // the rows that no query sees hold NaN
    };

    const ggml_type  type;
    const int64_t    d;
    const int64_t    n_rows;
    const int64_t    n_group;
    const int64_t    n_queries;
    const int64_t    n_streams;
    const mask_kind  mask;
    const extra_kind extra;

    // the pin multiplies masked rows by zero, and may divide by a sum of zero
    std::string op_desc(ggml_tensor *) override { return extra == POISONED || mask == HIDDEN ? "FATTN_SPLIT_FAULT" : "FATTN_SPLIT"; }
    std::string vars() override { return VARS_TO_STR8(type, d, n_rows, n_group, n_queries, n_streams, mask, extra) + (d == 64 ? ",small=1" : ""); }

    // the reference sums F16 values in F16, and quantizes Q for a quantized K
    double max_nmse_err() override { return 5e-4; }

    test_fattn_split(ggml_type type, int64_t d, int64_t n_rows, int64_t n_group, int64_t n_queries, int64_t n_streams, mask_kind mask,
            extra_kind extra = PLAIN) :
        type(type), d(d), n_rows(n_rows), n_group(n_group), n_queries(n_queries), n_streams(n_streams), mask(mask), extra(extra) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        // laid out like a KV cache, with the heads of a row side by side
        const auto new_rows = [&](ggml_type type, int64_t n, int64_t n_head, bool shared) {
            return ggml_permute(ctx, ggml_new_tensor_4d(ctx, type, d, n_head, shared ? n*n_streams : n, shared ? 1 : n_streams), 0, 2, 1, 3);
        };
        ggml_tensor * q = new_rows(GGML_TYPE_F32, n_queries, 2*n_group, false);
        ggml_tensor * k = new_rows(type, n_rows, 2, mask == LISTED);
        ggml_tensor * v = new_rows(type, n_rows, 2, mask == LISTED);
        ggml_tensor * m = mask == NO_MASK ? nullptr : ggml_set_name(ggml_new_tensor_4d(ctx, GGML_TYPE_F16, n_rows, n_queries, 1, n_streams), "mask");

        // sharper than a model's, or the result would be the mean of V whatever Q is
        const float scale   = 4.0f/sqrtf(d);
        const float softcap = extra == SOFTCAP ? 1.5f : 0.0f;

        ggml_tensor * out = mask == LISTED ?
            ggml_flash_attn_ext_rows(ctx, q, k, v, m, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_rows, n_streams), scale, 0.0f, softcap) :
            ggml_flash_attn_ext(ctx, q, k, v, m, scale, 0.0f, softcap);
        if (extra == SINKS) {
            ggml_flash_attn_ext_add_sinks(out, ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, q->ne[2]), "sinks"));
        }
        return out;
    }

    int64_t padding() const { return std::min<int64_t>(300, 3*n_rows/5); }

    // Bytes of 0xff are NaN in F16, and so in the scale of a block of q8_0.
    void poison(ggml_tensor * cache) const {
        const std::vector<uint8_t> nans(cache->nb[2], 0xff);
        for (int64_t row = 0; row < n_rows; ++row) {
            if (bias(row, 0) == -INFINITY) {
                ggml_backend_tensor_set(cache, nans.data(), row*cache->nb[2], nans.size());
            }
        }
    }

    float bias(int64_t row, int64_t query) const {
        switch (mask) {
            case LISTED:
            case PADDED: return row < n_rows - padding() + query*(padding()/12) ? 0.0f : -INFINITY;
            case WINDOW: return row > n_rows/3 + query && row <= 2*n_rows/3 + query ? 0.0f : -INFINITY;
            case HIDDEN: return query > 0 && row % 5 != 0 ? 0.0f : -INFINITY;
            case SPARSE: return row == 0 || row == n_rows - 1 || row % 509 == query ? -0.5f*(row % 3) : -INFINITY;
            default:     return row/3 % (n_queries + 1) == query % n_queries ? 0.0f : -INFINITY;
        }
    }

    void initialize_tensors(ggml_context * ctx) override {
        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (strcmp(t->name, "mask") == 0) {
                std::vector<ggml_fp16_t> values(ggml_nelements(t));
                for (int64_t i = 0; i < (int64_t) values.size(); ++i) {
                    values[i] = ggml_fp32_to_fp16(bias(i % n_rows, i/n_rows));
                }
                ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
            } else if (t->type == GGML_TYPE_I32) {
                // the streams' rows alternate, and the last ones are padding
                std::vector<int32_t> rows(ggml_nelements(t));
                for (int64_t i = 0; i < (int64_t) rows.size(); ++i) {
                    rows[i] = i % n_rows < n_rows - padding()/12 ? i % n_rows*n_streams + i/n_rows : -1;
                }
                ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
            } else if (strcmp(t->name, "sinks") == 0) {
                // from a small share of the weight to nearly all of it
                init_tensor_uniform(t, logf(n_rows) - 2.0f, logf(n_rows) + 2.0f);
            } else if (t->op == GGML_OP_NONE) {
                init_tensor_uniform(t);
                if (extra == POISONED && t->type == type) {
                    poison(t);
                }
            }
        }
    }
};

static const bool fattn_split_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_fattn_split;

    // a head of 96 is left to the other kernels
    for (int64_t d : { 64, 96, 128, 256 }) {
        for (test::mask_kind mask : { test::NO_MASK, test::PADDED, test::SPARSE, test::INTERLEAVED }) {
            const int64_t n_rows = mask == test::SPARSE ? 4099 : 4096;

            cases.emplace_back(new test(GGML_TYPE_F16,  d, n_rows + 4096, d == 96 ? 3 : 4, 1, mask == test::PADDED ? 2 : 1, mask));
            cases.emplace_back(new test(GGML_TYPE_Q8_0, d, n_rows, d == 96 ? 6 : d == 256 ? 1 : 4, mask == test::NO_MASK ? 1 : d == 96 ? 2 : 3, mask == test::SPARSE ? 2 : 1, mask));
        }

        // groups that fill a block in part, and that take two
        cases.emplace_back(new test(GGML_TYPE_F16,  d, 8192, 3,  1, 1, test::PADDED));
        cases.emplace_back(new test(GGML_TYPE_Q8_0, d, 4096, 6,  2, 1, test::INTERLEAVED));
        cases.emplace_back(new test(GGML_TYPE_Q8_0, d, 4099, 11, 1, 1, test::SPARSE));

        cases.emplace_back(new test(GGML_TYPE_F16,  d, 4096, 4, 1, 2, test::LISTED));
        cases.emplace_back(new test(GGML_TYPE_Q8_0, d, 4096, 4, 2, 2, test::LISTED));
    }

    // short caches, from one row on, and the first lengths that are split
    for (ggml_type type : { GGML_TYPE_F16, GGML_TYPE_Q8_0 }) {
        for (int64_t d : { 64, 128, 256 }) {
            cases.emplace_back(new test(type, d, 1,    1,  1, 1, test::NO_MASK));
            cases.emplace_back(new test(type, d, 256,  2,  1, 1, test::PADDED));
            cases.emplace_back(new test(type, d, 255,  7,  1, 1, test::NO_MASK));
            cases.emplace_back(new test(type, d, 512,  1,  1, 2, test::WINDOW));
            cases.emplace_back(new test(type, d, 256,  1,  2, 2, test::LISTED));
            cases.emplace_back(new test(type, d, 256,  4,  8, 1, test::INTERLEAVED));
            cases.emplace_back(new test(type, d, 1280, 16, 1, 1, test::WINDOW));

            for (int64_t n_rows : { 256, 1280 }) {
                cases.emplace_back(new test(type, d, n_rows, 1, 2, 1, test::HIDDEN));
                cases.emplace_back(new test(type, d, n_rows, 2, 1, 1, test::PADDED, test::SINKS));
                cases.emplace_back(new test(type, d, n_rows, 2, 1, 1, test::INTERLEAVED, test::POISONED));

                // upstream has no soft-capping for a head of 64
                if (d > 64) {
                    cases.emplace_back(new test(type, d, n_rows, 2, 1, 1, test::WINDOW, test::SOFTCAP));
                }
            }
        }
    }

    // so many splits of so many heads that they are merged in two levels
    cases.emplace_back(new test(GGML_TYPE_F16,  256, 4096, 8, 1, 1, test::PADDED, test::SINKS));
    cases.emplace_back(new test(GGML_TYPE_Q8_0, 256, 4096, 7, 1, 1, test::NO_MASK));
});
