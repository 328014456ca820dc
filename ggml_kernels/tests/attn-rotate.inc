// GGML_OP_ATTN_TRANSFORM for a prompt. The limit of the error is far below that of 8 bits, so the codes have to be the same.

struct test_attn_rotate : public test_attn_case {
    enum mask_kind {
        NO_MASK,
        CAUSAL, // with a bias, a query that sees nothing, and NaN in the rows that none sees
        WINDOW,
        LISTED, // as kv_rows: first adjacent rows, then scattered ones
    };

    const ggml_type type;
    const int64_t   d;
    const int64_t   n_rows;
    const int64_t   n_group;
    const int64_t   n_queries;
    const mask_kind mask;
    const bool      large; // whether the last query is, so that its tile has to be exact

    std::string vars() override {
        return "version=rotate," + VARS_TO_STR7(type, d, n_rows, n_group, n_queries, mask, large) + (n_rows < 1000 ? ",small=1" : "");
    }

    double max_nmse_err() override { return 1e-6; }

    test_attn_rotate(ggml_type type, int64_t d, int64_t n_rows, int64_t n_group, int64_t n_queries, mask_kind mask, bool large = false) :
        type(type), d(d), n_rows(n_rows), n_group(n_group), n_queries(n_queries), mask(mask), large(large) {}

    ggml_tensor * build_graph(ggml_context * ctx) override {
        const int64_t slices = mask == LISTED ? 1 : 2;

        ggml_tensor * q = new_rows(ctx, "q", GGML_TYPE_F32, d, n_queries, 2*n_group, 2);
        ggml_tensor * k = new_rows(ctx, "k", type, d, 2*n_rows/slices, 2, slices);
        ggml_tensor * v = new_rows(ctx, "v", type, d, 2*n_rows/slices, 2, slices);
        ggml_tensor * m = mask == NO_MASK ? nullptr : ggml_set_name(ggml_new_tensor_4d(ctx, GGML_TYPE_F16, n_rows, n_queries, 1, 2), "mask");

        ggml_attn_params p;
        GGML_ASSERT(ggml_attn_params_init(&p, "rotate"));
        return ggml_attn_transform_rows(ctx, q, k, v, m, mask == LISTED ? ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_rows, 2) : nullptr, &p);
    }

    int64_t n_used() const { return n_rows - n_rows/9; }

    void set_indices(ggml_tensor * t) override {
        std::vector<int32_t> rows(ggml_nelements(t));
        for (int64_t i = 0; i < (int64_t) rows.size(); ++i) {
            const int64_t column = i % n_rows, slice = i/n_rows;
            rows[i] = column < n_rows/2 ? slice*(n_rows/2) + column : column < n_used() ? 2*column + slice : -1;
        }
        ggml_backend_tensor_set(t, rows.data(), 0, ggml_nbytes(t));
    }

    float value(const ggml_tensor * t, int64_t i, float random) override {
        const int64_t i0 = i % t->ne[0];
        const int64_t i1 = i/t->ne[0] % t->ne[1];
        const int64_t i2 = i/t->ne[0]/t->ne[1] % t->ne[2];

        if (t->name[0] == 'm') {
            const int64_t last = n_used() - n_queries + i1;
            if (i0 > last || (mask == WINDOW && i0 < last - n_rows/3) || (mask == CAUSAL && i1 == 1)) {
                return -INFINITY;
            }
            return mask == CAUSAL && i0 == 7 ? 3.0f : 0.0f;
        }
        if (t->name[0] == 'q') {
            return large && i2 == n_queries - 1 ? 100.0f*random : random;
        }
        if (mask == CAUSAL && type == GGML_TYPE_F16 && i2 >= n_used()) {
            return NAN;
        }
        // keys have a few large channels in common, as a model's do
        return t->name[0] == 'k' && i0 % 50 == 3 ? random + 9.0f : random;
    }
};

// The last two tiles of the cache are faint, and have values that would show. One query sees them well, so its run of 64 keeps them.
// There are more tiles than a GPU has splits, so each split starts with one that is not faint.
struct test_attn_faint : public test_attn_rotate {
    static constexpr int64_t tiles = 20;

    explicit test_attn_faint(int64_t d) : test_attn_rotate(GGML_TYPE_F16, d, tiles*(d > 128 ? 64 : 128), 1, 256, NO_MASK) {}

    std::string vars() override { return "version=rotate," + VARS_TO_STR3(type, d, tiles) + ",small=1"; }

    float value(const ggml_tensor * t, int64_t i, float random) override {
        const int64_t row      = i/t->ne[0]/t->ne[1] % t->ne[2];
        const bool    is_faint = row >= n_rows/tiles*(tiles - 2);

        if (t->name[0] == 'v') {
            return is_faint ? 1000.0f : random;
        }
        if (i % t->ne[0] != 0) {
            return random/2;
        }
        return t->name[0] == 'q' ? (row == 70 ? 3.0f : 10.0f) : is_faint ? -0.9f*sqrtf(d) : 0.0f;
    }
};

static const bool attn_rotate_cases_added = add_patch_cases([](test_case_list & cases) {
    using test = test_attn_rotate;

    for (int64_t d : { 64, 128, 256 }) {
        cases.emplace_back(new test(GGML_TYPE_F16,  d, 777, 3, 21, test::CAUSAL));
        cases.emplace_back(new test(GGML_TYPE_F16,  d, 256, 4, 35, test::LISTED, /*large =*/ true));
        cases.emplace_back(new test(GGML_TYPE_Q8_0, d, 512, 2, 20, test::LISTED));
        cases.emplace_back(new test(GGML_TYPE_F32,  d, 130, 1, 33, test::NO_MASK));
        cases.emplace_back(new test(GGML_TYPE_F16,  d, 768, 1, 40, test::WINDOW));

        // so deep that the rings go round many times, and so wide that nothing is split
        cases.emplace_back(new test(GGML_TYPE_F16, d, 9216, 4, 64,  test::LISTED));
        cases.emplace_back(new test(GGML_TYPE_F16, d, 1280, 9, 512, test::CAUSAL, /*large =*/ true));

        cases.emplace_back(new test_attn_faint(d));
    }
});
