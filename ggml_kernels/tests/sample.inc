#include "ggml-sample.h"

// From rows of logits to their tokens, each row with its own settings.
struct test_sample_tail : public test_patch_graph {
    const int64_t n_vocab;
    const int     k;
    const int64_t n_rows;
    const bool    ties;

    test_sample_tail(int64_t n_vocab, int k, int64_t n_rows, bool ties) :
        test_patch_graph("SAMPLE_TAIL", n_vocab*n_rows < 100000), n_vocab(n_vocab), k(k), n_rows(n_rows), ties(ties) {}

    std::string vars() override { return VARS_TO_STR5(n_vocab, k, n_rows, ties, small); }

    // Ids and copies of logits are either equal or wrong. The inputs are seeded, so no draw lies on a boundary by chance.
    double max_nmse_err() override { return 0.0; }
    double err(const float * a, const float * b, size_t n) override {
        return std::inner_product(a, a + n, b, 0.0, std::plus<>(), std::not_equal_to<>());
    }

    ggml_tensor * build(ggml_context * ctx, ggml_context *) override {
        ggml_tensor * logits   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n_vocab, n_rows);
        ggml_tensor * settings = ggml_set_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, sizeof(ggml_sample_settings)/sizeof(float), n_rows), "settings");
        return ggml_sample_tail(ctx, logits, ggml_top_k(ctx, logits, k), settings);
    }

    void fill(ggml_tensor * t) override {
        if (t->op != GGML_OP_NONE) {
            return;
        }
        std::mt19937 rng(k + n_rows);
        const auto uniform = [&] { return (rng() % 4095 + 1)/4096.0f; };

        if (strcmp(t->name, "settings") == 0) {
            std::vector<ggml_sample_settings> settings(n_rows);
            for (int64_t r = 0; r < n_rows; ++r) {
                settings[r] = {r % 4 == 0 ? k : 1.0f + rng() % k, r % 3 == 1 ? 2.0f : 0.999f*uniform(), r % 2 ? -1e30f : -4.1f*uniform(), 0.2f + 2*uniform(), 0.999f*uniform()};
            }
            ggml_backend_tensor_set(t, settings.data(), 0, ggml_nbytes(t));
        } else if (t->ne[0] == n_vocab && t->ne[1] == n_rows) {
            // Backends may cut a tie differently, so exactly k logits stand above the rest.
            std::vector<float> logits(n_vocab*n_rows, ties ? -INFINITY : -20.0f);
            for (auto row = logits.begin(); row != logits.end(); row += n_vocab) {
                std::generate_n(row, k, [&] { return ties ? floorf(4*uniform()) : 12*uniform() - 6; });
                std::shuffle(row, row + n_vocab, rng);
            }
            ggml_backend_tensor_set(t, logits.data(), 0, ggml_nbytes(t));
        } else {
            init_tensor_uniform(t);
        }
    }
};

static const bool sample_cases_added = add_patch_cases([](test_case_list & cases) {
    for (bool ties : {false, true}) {
        for (int k : {1, 2, 31, 32, 33, 40, 257, 1024}) {
            cases.emplace_back(new test_sample_tail(2051, k, 13, ties));
        }
        cases.emplace_back(new test_sample_tail(40,     40, 3,  ties));
        cases.emplace_back(new test_sample_tail(248320, 40, 1,  ties));
        cases.emplace_back(new test_sample_tail(248320, 20, 64, ties));
    }
});
