// Graphs that put the rules of the plan to the test. Each exported function prints what it saw, as JSON.
// The rules hold for any pass, so two minimal ones stand in here: a norm that quantizes its result, and a product that reads it.

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/layer/gdn-step.cuh"

#include <random>

static constexpr int   WIDTH = MATRIX_ROW_PADDING;
static constexpr float EPS   = 0.5f; // so that a norm does not blow up the rounding where two terms cancel

static int norms_written;
static int inputs_quantized;

static float * floats(const ggml_tensor * t) {
    return (float *) t->data;
}

static void quantize(const float * x, ggml_cuda_shared_input & q8) {
    ggml_get_type_traits(GGML_TYPE_Q8_1)->from_float_ref(x, q8.columns.data, WIDTH);
    q8.ready = true;
    ++inputs_quantized;
}

// Takes the products that are named "planned", with the ADD that follows. Their weights are the identity.
static void match_product(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * product = plan.node(i);
    const ggml_tensor * y       = product->src[1];
    if (strcmp(product->name, "planned") != 0) {
        return;
    }
    const int reader = plan.sole_reader(i);

    for (const ggml_tensor * dst : {plan.is_free(reader) && plan.node(reader)->op == GGML_OP_ADD ? plan.node(reader) : product, product}) {
        const ggml_tensor * bias = dst == product ? nullptr : dst->src[dst->src[0] == product];
        const auto          q8   = std::make_shared<ggml_cuda_shared_input *>();

        ggml_cuda_fusion fusion;
        fusion.nodes     = bias ? ggml_cuda_tensors{product, dst} : ggml_cuda_tensors{product};
        fusion.inputs    = {bias};
        fusion.outputs   = {dst};
        fusion.may_alias = [](const ggml_tensor * output, const ggml_tensor * input) { return output->data == input->data; };
        fusion.launch    = [=](ggml_backend_cuda_context &) {
            if (!(*q8)->ready) {
                quantize(floats(y), **q8);
            }
            const block_q8_1 * blocks = (const block_q8_1 *) (*q8)->columns.data;
            for (int k = 0; k < WIDTH; ++k) {
                floats(dst)[k] = GGML_FP16_TO_FP32(blocks[k/QK8_1].d)*blocks[k/QK8_1].qs[k % QK8_1] + (bias ? floats(bias)[k] : 0.0f);
            }
        };
        if (const int position = plan.claim(i, std::move(fusion)); position >= 0) {
            *q8 = plan.share_input(y, GGML_CUDA_Q8_BLOCKS, position);
            (*q8)->readers.push_back(product);
            return;
        }
    }
}

// Offers its blocks to every later reader, and leaves it to the plan to say when they are stale.
static void match_norm(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor *        norm  = plan.node(i);
    const ggml_cuda_shared_input * asked = plan.find_input(norm);
    const auto                 q8    = std::make_shared<ggml_cuda_shared_input *>();

    ggml_cuda_fusion fusion;
    fusion.nodes  = {norm};
    fusion.served = asked ? asked->readers : ggml_cuda_tensors{};

    const bool written = plan.escapes(i, fusion.served);
    if (written) {
        fusion.outputs = {norm};
    }
    fusion.may_alias = [](const ggml_tensor *, const ggml_tensor *) { return true; };
    fusion.launch    = [=](ggml_backend_cuda_context &) {
        std::vector<float> values(floats(norm->src[0]), floats(norm->src[0]) + WIDTH);

        float squares = 0.0f;
        for (const float value : values) {
            squares += value*value;
        }
        for (float & value : values) {
            value /= sqrtf(squares/WIDTH + EPS);
        }
        quantize(values.data(), **q8);
        if (written) {
            std::copy(values.begin(), values.end(), floats(norm));
            ++norms_written;
        }
    };
    if (plan.claim(i, std::move(fusion)) >= 0) {
        *q8 = plan.share_input(norm, GGML_CUDA_Q8_BLOCKS, i);
        for (const int j : plan.later_uses(norm, i)) {
            plan.share_input(norm, GGML_CUDA_Q8_BLOCKS, j);
        }
    }
}

// Moves a product as far up as the plan lets it.
static void arrange_product(const ggml_cuda_graph_layout & graph, int i) {
    while (i > 0 && graph.hoist(i, i - 1)) {
        --i;
    }
}

static bool enabled() {
    return !ggml_cuda_legacy("GGML_CUDA_GDN_LEGACY");
}

static const bool added = ggml_cuda_add_pass({GGML_CUDA_PASS_MATVEC,       GGML_OP_MUL_MAT,  enabled, match_product, arrange_product}) &&
                          ggml_cuda_add_pass({GGML_CUDA_PASS_MATVEC_INPUT, GGML_OP_RMS_NORM, enabled, match_norm,    nullptr});

// A graph from the vector x, whose nodes come in the order in which they are added.
struct builder {
    const ggml_context_ptr  owner{ggml_init({4 << 20, nullptr, /*no_alloc =*/ true})};
    ggml_context * const    ctx      = owner.get();
    ggml_cgraph * const     graph    = ggml_new_graph(ctx);
    ggml_tensor * const     x        = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, WIDTH);
    ggml_tensor * const     identity = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, WIDTH);
    ggml_backend_buffer_ptr leaves{ggml_backend_alloc_ctx_tensors_from_buft(ctx, ggml_backend_cpu_buffer_type())};

    std::vector<ggml_tensor *> outputs;

    builder() {
        ggml_backend_buffer_clear(leaves.get(), 0);
        for (int k = 0; k < WIDTH; ++k) {
            floats(x)[k]                  = sinf(k);
            floats(identity)[k*WIDTH + k] = 1.0f;
        }
    }

    ggml_tensor * add(ggml_tensor * t) {
        ggml_build_forward_expand(graph, t);
        return t;
    }
    ggml_tensor * norm(ggml_tensor * t)                          { return add(ggml_rms_norm(ctx, t, EPS)); }
    ggml_tensor * product(ggml_tensor * t, bool planned = true)  { return add(ggml_set_name(ggml_mul_mat(ctx, identity, t), planned ? "planned" : "")); }
    ggml_tensor * half_of(ggml_tensor * t)                       { return ggml_view_1d(ctx, t, WIDTH/2, WIDTH/2*sizeof(float)); }
    void          output(ggml_tensor * t)                        { outputs.push_back(add(ggml_cont(ctx, t))); ggml_set_output(outputs.back()); }

    // The values of the outputs, after those that a callback saw as the input of each product.
    std::vector<float> run(const bool planned, const bool with_callback) {
        ggml_backend_ptr cpu(ggml_backend_cpu_init());
        ggml_backend_t   backend = cpu.get();
        ggml_backend_cpu_set_n_threads(backend, 1);
        ggml_backend_cpu_set_use_ref(backend, !planned);
        if (!planned) {
            backend->iface.graph_optimize = nullptr;
        }

        std::vector<float> values;

        const ggml_backend_sched_ptr sched(ggml_backend_sched_new(&backend, nullptr, 1, GGML_DEFAULT_GRAPH_SIZE, false, false));
        if (with_callback) {
            ggml_backend_sched_set_eval_callback(sched.get(), [](ggml_tensor * t, const bool ask, void * data) {
                if (std::vector<float> & seen = *(std::vector<float> *) data; !ask) {
                    seen.insert(seen.end(), floats(t->src[1]), floats(t->src[1]) + WIDTH);
                }
                return t->op == GGML_OP_MUL_MAT;
            }, &values);
        }
        GGML_ASSERT(ggml_backend_sched_alloc_graph(sched.get(), graph));
        ggml_backend_buffer_clear(graph->nodes[0]->buffer, 0xff); // NaN, where nothing is written
        GGML_ASSERT(ggml_backend_sched_graph_compute(sched.get(), graph) == GGML_STATUS_SUCCESS);

        for (const ggml_tensor * t : outputs) {
            values.insert(values.end(), floats(t), floats(t) + WIDTH);
        }
        return values;
    }
};

// Whether the plan gives the CPU's values, but for the rounding to 8 bits.
static bool agrees(const std::function<void(builder &)> & build, const bool with_callback = false) {
    std::vector<float> values[2];
    for (const bool planned : {false, true}) {
        builder b;
        build(b);
        values[planned] = b.run(planned, with_callback);
    }
    GGML_ASSERT(!values[0].empty() && values[0].size() == values[1].size());

    for (size_t first = 0; first < values[0].size(); first += WIDTH) {
        double error = 0.0, size = 0.0;
        for (size_t k = first; k < first + WIDTH; ++k) {
            error += pow(values[0][k] - values[1][k], 2);
            size  += pow(values[0][k], 2);
        }
        if (!(error <= 0.01*std::max<double>(size, WIDTH))) {
            return false;
        }
    }
    return true;
}

static void report(const bool right) {
    printf("{\"right\": %s, \"quantized\": %d, \"written\": %d}\n", right ? "true" : "false", inputs_quantized, norms_written);
}

enum change { NOTHING, SCALE, SCALE_A_VIEW, COPY_TO_A_VIEW, PLANNED_ADD, CHANGES };

static void change_in_place(builder & b, ggml_tensor * t, const int how) {
    switch (how) {
        case SCALE:          b.add(ggml_scale_inplace(b.ctx, t, -2.0f));            break;
        case SCALE_A_VIEW:   b.add(ggml_scale_inplace(b.ctx, b.half_of(t), -2.0f)); break;
        case COPY_TO_A_VIEW: b.add(ggml_cpy(b.ctx, ggml_neg(b.ctx, b.half_of(b.x)), b.half_of(t))); break;
        case PLANNED_ADD:    b.add(ggml_add_inplace(b.ctx, t, b.product(t)));       break;
    }
}

extern "C" void products_around_a_change(const int how, const int planned) {
    report(agrees([=](builder & b) {
        ggml_tensor * t      = b.norm(b.x);
        ggml_tensor * before = b.product(t, planned);
        change_in_place(b, t, how);
        b.output(b.product(t, planned));
        b.output(before);
    }));
}

extern "C" void random_graphs(const int count) {
    int seed = 0;
    for (; seed < count; ++seed) {
        const auto build = [=](builder & b) {
            std::mt19937               rng(seed);
            std::vector<ggml_tensor *> made = {b.add(ggml_cos(b.ctx, b.x))};

            const auto recent = [&] { return made[made.size() - 1 - rng() % std::min<size_t>(made.size(), 4)]; };
            for (int step = 0; step < 14; ++step) {
                switch (ggml_tensor * t = recent(); rng() % 8) {
                    case 0: case 1:         made.push_back(b.norm(t));                           break;
                    case 2: case 3: case 4: made.push_back(b.product(t, rng() % 4));             break;
                    case 5:                 made.push_back(b.add(ggml_add(b.ctx, t, recent()))); break;
                    case 6:                 change_in_place(b, t, rng() % CHANGES);              break;
                    case 7:                 b.output(t);                                         break;
                }
            }
            b.output(made.back());
            b.output(recent());
        };
        if (!agrees(build)) {
            fprintf(stderr, "seed %d\n", seed);
            break;
        }
    }
    report(seed == count);
}

// The graph ends with the product, where a callback would stop too.
extern "C" void input_of_the_last_product(const int with_callback) {
    report(agrees([](builder & b) {
        b.outputs.push_back(b.product(b.norm(b.x)));
        ggml_set_output(b.outputs.back());
    }, with_callback));
}

// Whether a capture of a norm and its product may be replayed after each of some changes to the graph that leave their tensors alone.
extern "C" void replays() {
    builder       b;
    ggml_tensor * t = b.norm(b.x);
    b.product(t);

    // The scheduler's view of the two nodes. Those that it makes for a callback have no id.
    ggml_cgraph split = *b.graph;
    split.size = split.n_leafs = 0;

    const auto keys = [&](const uint64_t uid) {
        split.uid = uid;
        return std::pair(ggml_cuda_plan_key(&split, 0), ggml_cuda_plan_key(&split, 1));
    };
    const auto captured = keys(1);
    const bool again    = keys(2) == captured;
    const bool callback = keys(0) == captured;

    b.output(t);
    const auto with_reader = keys(3);
    ggml_backend_buffer_set_usage(b.leaves.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    printf("{\"again\": %d, \"callback\": %d, \"reader\": %d, \"constant\": %d}\n", again, callback, with_reader == captured, keys(4) == with_reader);
}

// Whether the backend may fuse a recurrent op with the copy of its state. The op's result has one more reader: 0 none, 1 of its output, 2 of its state.
extern "C" void state_fusion(const int is_scan, const int reader) {
    constexpr int head = 16, heads = 2;

    builder    b;
    const auto leaf = [&](const int ne0, const int ne1, const int ne2 = 1) { return ggml_new_tensor_3d(b.ctx, GGML_TYPE_F32, ne0, ne1, ne2); };

    ggml_tensor * state = leaf(head, head, heads);
    ggml_tensor * op    = b.add(is_scan ?
        ggml_ssm_scan(b.ctx, state, leaf(head, heads), leaf(heads, 1), leaf(1, heads), leaf(head, 1), leaf(head, 1), ggml_new_tensor_1d(b.ctx, GGML_TYPE_I32, 1), 1) :
        ggml_gated_delta_net(b.ctx, leaf(head, heads), leaf(head, heads), leaf(head, heads), leaf(1, heads), leaf(1, heads), state, 1));

    const auto new_state = [&] { return ggml_view_1d(b.ctx, op, ggml_nelements(state), head*heads*sizeof(float)); };
    b.add(ggml_cpy(b.ctx, new_state(), state));
    const int copy = b.graph->n_nodes - 1;
    if (reader) {
        b.output(reader == 1 ? ggml_view_1d(b.ctx, op, head*heads, 0) : new_state());
    }

    ggml_backend_cuda_context ctx;
    printf("%d\n", ggml_cuda_plan(ctx, b.graph, /*may_fuse =*/ true, /*one_stream =*/ true).free_until(0) > copy);
}

// Two attentions, after 0 none of our kernels, 1 a planned launch and one of upstream's, 2 a launch outside the plan.
extern "C" void attention_after(const int ours) {
    if (ours == 2) {
        ggml_cuda_launch([] {}, {dim3(1), dim3(1), 0, nullptr});
    }
    builder       b;
    ggml_tensor * t = ggml_neg(b.ctx, b.product(b.add(ggml_cos(b.ctx, b.x)), ours == 1));
    for (int layer = 0; layer < 2; ++layer) {
        ggml_tensor * rows = ggml_reshape_2d(b.ctx, b.x, WIDTH/8, 8);
        t = ggml_flash_attn_ext(b.ctx, ggml_reshape_2d(b.ctx, t, WIDTH/8, 8), rows, rows, nullptr, 1.0f, 0.0f, 0.0f);
    }
    b.output(t);
    b.run(/*planned =*/ true, /*with_callback =*/ false);
    puts("null");
}
