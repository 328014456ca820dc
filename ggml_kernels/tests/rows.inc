// What the cases of the ops on rows share.

using test_row_values = std::function<float(int64_t col, int64_t row)>;

// Distinct within a row of up to a million values, in no order, and different in each row.
static float test_row_scattered(int64_t col, int64_t row) {
    return (col*485207 + row*77777) % 1000003 - 500000;
}

// A case with a fault is one that the original kernel gets wrong. Such cases have their own name, since some of them abort.
struct test_rows : public test_patch_graph {
    const std::array<int64_t, 4> ne;
    const std::string            fault;
    const test_row_values        value;
    const int64_t                pad; // values after each row, which make the input a view

    ggml_tensor * input = nullptr;

    test_rows(const std::string & op, std::array<int64_t, 4> ne, const char * fault, test_row_values value, int64_t pad) :
        test_patch_graph((op + (*fault ? "_FAULT" : "_ROWS")).c_str(), ne[0]*ne[1]*ne[2]*ne[3] <= 50000),
        ne(ne), fault(fault), value(std::move(value)), pad(pad) {}

    std::string vars() override { return VARS_TO_STR4(ne, fault, pad, small); }

    // Node by node the sentinels are checked too, but an input with NaN would fail.
    bool run_whole_graph() override { return !fault.empty(); }

    ggml_tensor * new_input(ggml_context * ctx) {
        input = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne[0] + pad, ne[1], ne[2], ne[3]);
        return pad == 0 ? input : ggml_view_4d(ctx, input, ne[0], ne[1], ne[2], ne[3], input->nb[1], input->nb[2], input->nb[3], 0);
    }

    void fill(ggml_tensor * t) override {
        if (t != input) {
            init_tensor_uniform(t);
            return;
        }
        std::vector<float> data(ggml_nelements(t));
        for (size_t i = 0; i < data.size(); ++i) {
            data[i] = value(i % t->ne[0], i / t->ne[0]);
        }
        ggml_backend_tensor_set(t, data.data(), 0, ggml_nbytes(t));
    }
};
