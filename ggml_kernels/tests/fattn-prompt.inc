// GGML_OP_FLASH_ATTN_EXT of a prompt

struct test_fattn_prompt : public test_case {
    enum mask_kind {
        NO_MASK,
        CAUSAL,      // in a cache that is not full
        WINDOW,      // a sliding window, with empty tiles on both sides
        INTERLEAVED, // the queries' sequences share the cache
        LISTED,      // each stream has a list of its rows in one cache, as kv_rows: first adjacent ones, then scattered ones
        SPARSE,      // a few rows with biases, the first and the last among them, so that each one shows in the result
        HIDDEN,      // all but the last few queries see nothing
    };

    enum extra_kind {
        PLAIN,
        SINKS,
        SOFTCAP,
        POISONED, // the rows that no query sees hold NaN
        STEEP,    // a later tile's logits may exceed all earlier ones by more than the range of F32
    };

    const ggml_type  type;
    const int64_t    d;
    const int64_t    n_rows;
    const int64_t    n_group;
    const int64_t    n_queries;
    const int64_t    n_streams;
    const mask_kind  mask;
    const extra_kind extra;

    static constexpr int64_t n_head_kv = 2;

    // the pin multiplies masked rows by zero, and may divide by a sum of zero
    std::string op_desc(ggml_tensor *) override { return extra == POISONED || mask == HIDDEN ? "FATTN_PROMPT_FAULT" : "FATTN_PROMPT"; }

    std::string vars() override {
        return VARS_TO_STR8(type, d, n_rows, n_group, n_queries, n_streams, mask, extra) + (n_rows < 1000 ? ",small=1" : "");
    }

    // the reference sums F16 values in F16, and quantizes Q for a quantized K
    double max_nmse_err() override { return 5e-4; }

    test_fattn_prompt(ggml_type type, int64_t d, int64_t n_rows, int64_t n_group, int64_t n_queries, int64_t n_streams, mask_kind mask,
            extra_kind extra = PLAIN) :
        type(type), d(d), n_rows(n_rows), n_group(n_group), n_queries(n_queries), n_streams(n_streams), mask(mask), extra(extra) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        // laid out like a KV cache, with the heads of a row side by side
        const auto new_rows = [&](ggml_type type, int64_t n, int64_t n_head, bool shared, const char * name) {
            ggml_tensor * rows = ggml_new_tensor_4d(ctx, type, d, n_head, shared ? n*n_streams : n, shared ? 1 : n_streams);
            return ggml_permute(ctx, ggml_set_name(rows, name), 0, 2, 1, 3);
        };
        ggml_tensor * q = new_rows(GGML_TYPE_F32, n_queries, n_head_kv*n_group, false, "queries");
        ggml_tensor * k = new_rows(type, n_rows, n_head_kv, mask == LISTED, "cache");
        ggml_tensor * v = new_rows(type, n_rows, n_head_kv, mask == LISTED, "cache");
        ggml_tensor * m = mask == NO_MASK ? nullptr : ggml_set_name(ggml_new_tensor_4d(ctx, GGML_TYPE_F16, n_rows, n_queries, 1, n_streams), "mask");

        // sharper than a model's, or the result would be the mean of V whatever Q is
        const float scale   = extra == STEEP ? 32.0f : 4.0f/sqrtf(d);
        const float softcap = extra == SOFTCAP ? 1.5f : 0.0f;

        ggml_tensor * out = mask == LISTED ?
            ggml_flash_attn_ext_rows(ctx, q, k, v, m, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_rows, n_streams), scale, 0.0f, softcap) :
            ggml_flash_attn_ext(ctx, q, k, v, m, scale, 0.0f, softcap);
        if (extra == SINKS) {
            ggml_flash_attn_ext_add_sinks(out, ggml_set_name(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, q->ne[2]), "sinks"));
        }
        return out;
    }

    int64_t n_used() const { return n_rows - n_rows/9; }

    float bias(int64_t row, int64_t query, int64_t stream) const {
        const int64_t last = n_used() - n_queries + query - stream;

        switch (mask) {
            case LISTED:
            case CAUSAL: return row <= last ? 0.0f : -INFINITY;
            case WINDOW: return row <= last && row > last - n_rows/3 ? 0.0f : -INFINITY;
            case HIDDEN: return query >= n_queries - 3 && row % 5 != 0 ? 0.0f : -INFINITY;
            case SPARSE: return row == 0 || row == n_rows - 1 || row % 509 == query ? -0.5f*((row + query) % 3) : -INFINITY;
            default:     return row/3 % 4 == (query + stream) % 3 ? 0.0f : -INFINITY;
        }
    }

    // Bytes of 0xff are NaN in F16, and so in the scale of a block of q8_0.
    void poison(ggml_tensor * cache) const {
        const std::vector<uint8_t> nans(cache->nb[2], 0xff);
        for (int64_t row = 0; row < n_rows; ++row) {
            bool is_seen = false;
            for (int64_t query = 0; query < n_queries; ++query) {
                is_seen |= bias(row, query, 0) != -INFINITY;
            }
            if (!is_seen) {
                ggml_backend_tensor_set(cache, nans.data(), row*cache->nb[2], nans.size());
            }
        }
    }

    void initialize_tensors(ggml_context * ctx) override {
        for (ggml_tensor * t = ggml_get_first_tensor(ctx); t != nullptr; t = ggml_get_next_tensor(ctx, t)) {
            if (strcmp(t->name, "mask") == 0) {
                std::vector<ggml_fp16_t> values(ggml_nelements(t));
                for (int64_t i = 0; i < (int64_t) values.size(); ++i) {
                    values[i] = ggml_fp32_to_fp16(bias(i % n_rows, i/n_rows % n_queries, i/n_rows/n_queries));
                }
                ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
            } else if (t->type == GGML_TYPE_I32) {
                const int64_t        n_adjacent = 5*n_rows/9;
                std::vector<int32_t> rows(ggml_nelements(t));
                for (int64_t i = 0; i < (int64_t) rows.size(); ++i) {
                    const int64_t column = i % n_rows, stream = i/n_rows;
                    rows[i] = column < n_adjacent ? stream*n_adjacent + column : column < n_used() ? column*n_streams + stream : -1;
                }
                ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
            } else if (strcmp(t->name, "sinks") == 0) {
                // from a small share of the weight to nearly all of it
                init_tensor_uniform(t, logf(n_rows) - 2.0f, logf(n_rows) + 2.0f);
            } else if (t->op == GGML_OP_NONE) {
                init_tensor_uniform(t);
                if (extra == POISONED && strcmp(t->name, "cache") == 0) {
                    poison(t);
                }
            }
        }
    }
};

static const bool fattn_prompt_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_fattn_prompt;

    // over 64 queries, and rows that are no multiple of 256, or the small cases would be left to the other kernels
    for (int64_t d : { 64, 128, 256 }) {
        for (ggml_type type : { GGML_TYPE_F16, GGML_TYPE_Q8_0 }) {
            cases.emplace_back(new test(type, d, 504, 4, 33, 2, test::CAUSAL));
            cases.emplace_back(new test(type, d, 504, 2, 33, 2, test::LISTED));
            cases.emplace_back(new test(type, d, 248, 1, 65, 1, test::INTERLEAVED, test::POISONED));

            // so deep that the rings go round many times, and so wide that nothing is split
            cases.emplace_back(new test(type, d, 9208, 4, 69,  1, test::CAUSAL));
            cases.emplace_back(new test(type, d, 8184, 7, 50,  2, test::LISTED, test::SINKS));
            cases.emplace_back(new test(type, d, 1272, 8, 512, 2, test::WINDOW));
        }

        // counts that fill no tile, and a token whose heads lie in two
        cases.emplace_back(new test(GGML_TYPE_F16, d, 1,   1, 67,  1, test::NO_MASK));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 333, 7, 66,  1, test::CAUSAL, test::SINKS));
        cases.emplace_back(new test(GGML_TYPE_F32, d, 130, 1, 131, 1, test::NO_MASK));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 515, 3, 69,  1, test::SPARSE));

        cases.emplace_back(new test(GGML_TYPE_F16, d, 990,  1, 65, 2, test::CAUSAL, test::STEEP));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 9208, 4, 69, 1, test::CAUSAL, test::STEEP));

        cases.emplace_back(new test(GGML_TYPE_F16, d, 999, 1, 65, 1, test::NO_MASK, test::SINKS));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 760, 2, 67, 1, test::WINDOW, test::POISONED));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 248, 4, 65, 1, test::HIDDEN));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 248, 2, 33, 2, test::INTERLEAVED));

        // upstream has no soft-capping for a head of 64
        if (d > 64) {
            cases.emplace_back(new test(GGML_TYPE_F16, d, 504, 2, 67, 1, test::WINDOW, test::SOFTCAP));
            cases.emplace_back(new test(GGML_TYPE_F16, d, 248, 2, 67, 1, test::SPARSE, test::SOFTCAP));
        }
    }

    // as a model has them: the first ubatch of a prompt, and one that is too small
    cases.emplace_back(new test(GGML_TYPE_F16, 128, 1024, 8, 512, 1, test::LISTED));
    cases.emplace_back(new test(GGML_TYPE_F16, 128, 1024, 4, 16,  1, test::CAUSAL));

    // more tiles than a warp has lanes, most of them empty
    cases.emplace_back(new test(GGML_TYPE_F16, 64, 9000, 1, 66, 1, test::SPARSE));
});
