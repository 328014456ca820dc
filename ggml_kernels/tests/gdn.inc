// A few tokens of each sequence through a gated delta net layer, from its caches and back, as llm_build_delta_net_base builds it.
struct test_gdn_step : public test_patch_graph {
    const int64_t   k_heads;
    const int64_t   v_heads;
    const int64_t   n_seqs;
    const int64_t   shift;  // sequence s reads the cell that sequence s + shift writes
    const ggml_type type;   // of the weights of alpha and beta
    const bool      joined; // they are rows of one matrix
    const int64_t   n_tokens;
    const int64_t   snapshots; // that the cache has room for, the last state included

    static constexpr int64_t head = 128, taps = 4, n_embd = 384, first_cell = 1;

    test_gdn_step(int64_t k_heads, int64_t v_heads, int64_t n_seqs, int64_t shift, ggml_type type, bool joined = false,
            int64_t n_tokens = 1, int64_t snapshots = 1) :
        test_patch_graph("GDN_STEP", v_heads <= 4 && n_seqs < 20), k_heads(k_heads), v_heads(v_heads), n_seqs(n_seqs), shift(shift), type(type), joined(joined),
        n_tokens(n_tokens), snapshots(snapshots) {}

    std::string vars() override { return VARS_TO_STR9(k_heads, v_heads, n_seqs, shift, type, joined, n_tokens, snapshots, small); }

    double max_nmse_err() override { return ggml_is_quantized(type) ? 5e-4 : 1e-7; }

    int64_t n_cells() const { return n_seqs + first_cell; }

    // As build_conv_state_store has it.
    ggml_tensor * save_window(ggml_context * ctx, ggml_tensor * window, ggml_tensor * cache, int64_t written) {
        const int64_t channels = window->ne[1];
        const size_t  fs = sizeof(float), offset = first_cell*cache->nb[1];

        if (snapshots == 1) {
            ggml_tensor * last = ggml_view_3d(ctx, window, taps - 1, channels, n_seqs, window->nb[1], window->nb[2], n_tokens*fs);
            return ggml_cpy(ctx, last, ggml_view_2d(ctx, cache, cache->ne[0], n_seqs, cache->nb[1], offset));
        }
        ggml_tensor * order = ggml_cast(ctx, ggml_scale_bias(ctx, ggml_arange(ctx, 0.0f, snapshots, 1.0f), -1.0f, snapshots - 1), GGML_TYPE_I32);
        return ggml_set_rows(ctx, ggml_view_4d(ctx, cache, taps - 1, snapshots, channels, n_seqs, n_cells()*cache->nb[1], (taps - 1)*fs, cache->nb[1], offset),
            ggml_view_4d(ctx, window, taps - 1, written, channels, n_seqs, fs, window->nb[1], window->nb[2], (n_tokens - written + 1)*fs),
            ggml_view_1d(ctx, order, written, (snapshots - written)*sizeof(int32_t)));
    }

    ggml_tensor *              new_states;
    std::vector<ggml_tensor *> checked;
    std::vector<ggml_tensor *> fusion_test_nodes() override { return checked; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        const int64_t channels = head*(2*k_heads + v_heads);
        const size_t  fs       = sizeof(float);

        ggml_tensor * ids    = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, n_seqs);
        ggml_tensor * x      = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n_embd, n_tokens*n_seqs), "gate");
        ggml_tensor * qkv    = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, channels, n_tokens, n_seqs);
        ggml_tensor * convs  = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, (taps - 1)*channels, n_cells()*snapshots);
        ggml_tensor * states = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, head*head*v_heads,   n_cells()*snapshots);

        ggml_tensor * window = ggml_concat(ctx, ggml_reshape_3d(ctx, ggml_get_rows(ctx, convs, ids), taps - 1, channels, n_seqs), ggml_transpose(ctx, qkv), 0);
        ggml_tensor * mixed  = ggml_silu(ctx, ggml_ssm_conv(ctx, window, ggml_new_tensor_2d(weights, GGML_TYPE_F32, taps, channels)));

        const auto heads = [&](int64_t first, int64_t count) {
            return ggml_view_4d(ctx, mixed, head, count, n_tokens, n_seqs, head*fs, channels*fs, n_tokens*channels*fs, first*head*fs);
        };
        const auto l2_norm = [&](ggml_tensor * t) { return ggml_scale(ctx, ggml_rms_norm(ctx, t, 1e-6f/head), 1.0f/sqrtf(head)); };
        const auto project = [&](int64_t rows) { return ggml_mul_mat(ctx, ggml_set_name(ggml_new_tensor_2d(weights, type, n_embd, rows), "gate"), x); };

        ggml_tensor * b     = project(joined ? 2*v_heads : v_heads);
        ggml_tensor * a     = joined ? b : project(v_heads);
        ggml_tensor * beta  = ggml_view_4d(ctx, b, 1, v_heads, n_tokens, n_seqs, fs, b->nb[1], n_tokens*b->nb[1], 0);
        ggml_tensor * alpha = ggml_view_3d(ctx, a, v_heads, n_tokens, n_seqs, a->nb[1], n_tokens*a->nb[1], joined ? v_heads*fs : 0);

        ggml_tensor * decay = ggml_softplus(ctx, ggml_add(ctx, alpha, ggml_new_tensor_1d(weights, GGML_TYPE_F32, v_heads)));
        decay = ggml_mul(ctx, decay, ggml_set_name(ggml_new_tensor_1d(weights, GGML_TYPE_F32, v_heads), "a"));

        ggml_tensor * gdn = ggml_gated_delta_net(ctx, l2_norm(heads(0, k_heads)), l2_norm(heads(k_heads, k_heads)), heads(2*k_heads, v_heads),
            ggml_reshape_4d(ctx, decay, 1, v_heads, n_tokens, n_seqs), ggml_sigmoid(ctx, beta),
            ggml_reshape_4d(ctx, ggml_get_rows(ctx, states, ids), head, head, v_heads, n_seqs), snapshots);

        const int64_t n_output = head*v_heads*n_tokens*n_seqs;
        const int64_t written  = std::min(n_tokens, snapshots);
        const size_t  cell     = states->nb[1];

        new_states = ggml_view_3d(ctx, gdn, states->ne[0], n_seqs, written, cell, n_seqs*cell, n_output*fs);

        // Both stores come before anything reads the caches again.
        ggml_tensor * saved_window = save_window(ctx, window, convs, written);
        ggml_tensor * saved_states = ggml_cpy(ctx, new_states, ggml_view_3d(ctx, states, states->ne[0], n_seqs, written, cell, n_cells()*cell, first_cell*cell));
        if (mode == MODE_TEST) {
            ggml_build_forward_expand(gf, saved_window);
            ggml_build_forward_expand(gf, saved_states);
        }

        checked = {ggml_cont(ctx, saved_window), ggml_cont(ctx, saved_states), ggml_cont(ctx, ggml_view_1d(ctx, gdn, n_output, 0))};
        return join(ctx, checked);
    }

    void fill(ggml_tensor * t) override {
        if (t->type == GGML_TYPE_I32) {
            std::vector<int32_t> ids(n_seqs);
            for (int64_t s = 0; s < n_seqs; ++s) {
                ids[s] = (first_cell + s + shift) % n_cells() + (s + shift) % snapshots*n_cells();
            }
            ggml_backend_tensor_set(t, ids.data(), 0, ggml_nbytes(t));
        } else if (strcmp(t->name, "gate") == 0) {
            // Values that every float type holds exactly, since backends round the operands of a product differently.
            std::mt19937       rng(std::random_device{}());
            std::vector<float> values(ggml_nelements(t));
            for (float & value : values) {
                value = ((int) (rng() % 7) - 3) / 8.0f;
            }
            std::vector<uint8_t> data(ggml_nbytes(t));
            ggml_quantize_chunk(t->type, values.data(), data.data(), 0, ggml_nrows(t), t->ne[0], nullptr);
            ggml_backend_tensor_set(t, data.data(), 0, data.size());
        } else if (strcmp(t->name, "a") == 0) {
            init_tensor_uniform(t, -1.0f, 0.1f);
        } else {
            init_tensor_uniform(t);
        }
    }
};

// The new state has a reader beside its copy to the cache.
struct test_gdn_state_reader : public test_gdn_step {
    explicit test_gdn_state_reader(int64_t n_seqs) : test_gdn_step(2, 4, n_seqs, 0, GGML_TYPE_F32) {}

    std::string op_desc(ggml_tensor *) override { return "GDN_STEP_FAULT"; }

    ggml_tensor * build(ggml_context * ctx, ggml_context * weights) override {
        test_gdn_step::build(ctx, weights);
        checked.push_back(ggml_cont(ctx, new_states));
        return join(ctx, checked);
    }
};

static const bool gdn_cases_added = add_patch_cases([](test_case_list & cases) {
    for (int64_t n_seqs : {1, 2, 3, 5, 8}) {
        for (int64_t shift : {0, 1}) {
            cases.emplace_back(new test_gdn_step(2, 4, n_seqs, shift, GGML_TYPE_F32, /*joined =*/ n_seqs % 2 == shift));
        }
    }
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0}) {
        cases.emplace_back(new test_gdn_step(1,  3,  2, 1, type, /*joined =*/ true));
        cases.emplace_back(new test_gdn_step(16, 48, 1, 0, type));
    }
    cases.emplace_back(new test_gdn_step(16, 32, 8, 3, GGML_TYPE_F32));

    // Sequences, tokens and snapshots.
    for (const auto & [n_seqs, n_tokens, snapshots] : std::vector<std::array<int, 3>>{
            {1, 2, 1}, {1, 4, 4}, {1, 1, 4}, {1, 3, 5}, {1, 16, 4}, {1, 64, 1}, {3, 4, 4}, {2, 7, 2}, {9, 1, 1}, {16, 4, 4}, {19, 1, 2}, {33, 1, 1}, {64, 1, 1}}) {
        cases.emplace_back(new test_gdn_step(1, 2, n_seqs, n_tokens % 3, GGML_TYPE_F32, /*joined =*/ n_seqs % 2, n_tokens, snapshots));
    }
    cases.emplace_back(new test_gdn_step(16, 32, 1, 1, GGML_TYPE_Q8_0, false, 4, 4));

    // Prompts, and more sequences than a step may have.
    for (const auto & [n_seqs, n_tokens, snapshots] : std::vector<std::array<int, 3>>{{5, 13, 1}, {1, 65, 1}, {2, 97, 4}, {1, 66, 11}, {33, 2, 1}, {65, 1, 2}}) {
        cases.emplace_back(new test_gdn_step(2, 2, n_seqs, n_tokens % 3, GGML_TYPE_BF16, false, n_tokens, snapshots));
    }
    for (int64_t n_seqs : {1, 65}) {
        cases.emplace_back(new test_gdn_state_reader(n_seqs));
    }
});
