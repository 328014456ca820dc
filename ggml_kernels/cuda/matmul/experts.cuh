#pragma once

// Products of experts. Each token has a slot for each expert that it chose, and one more if all tokens share an expert.
// A few tokens take a mat-vec. More are sorted by expert on the device, and take the product for many columns.

#include "ggml-cuda/device/features.cuh"
#include "products.cuh"

static constexpr int EXPERTS_MAX      = 512;
static constexpr int EXPERTS_MAX_USED = WARP_SIZE - 1; // a lane for each slot

// A slot whose id is no expert's gets zeros.
struct experts_choices {
    const int32_t * ids;    // or nullptr, if a router gives them
    int             stride; // between tokens
    int             n_used;
    int             n_experts;
    int             n_tokens;
    bool            shared;

    __host__ __device__ int n_slots() const { return n_used + shared; }
};

enum experts_score {
    EXPERTS_SCORE_LOGIT,
    EXPERTS_SCORE_SOFTMAX,
    EXPERTS_SCORE_SIGMOID,
};

//     scores  = score(logits + bias)
//     ids     = the best of scores + selection_bias
//     weights = scale * normalize(softmax(scores[ids])), where each step is optional
struct experts_router {
    const float * logits;        // [token][expert]
    const float * shared_logits; // [token]: their sigmoid is the shared expert's weight, which is 1 without them
    const float * bias;
    const float * selection_bias;
    experts_score score;
    bool          softmax;
    bool          normalize;
    float         min_sum;
    float         scale;
};

//     dst = scale * sum(weights * results) + residual
struct experts_sum_args {
    float *       dst;      // or nullptr, if there is no sum
    const float * weights;  // [token][slot], unless a router gives them
    const float * residual; // or nullptr
    float         scale;
    int           ne0;
};

// Columns of F32 values, after an RMS norm if they have one.
struct experts_input {
    const float * x;
    int64_t       stride_token;
    int           stride_slot; // 0 if all of a token's slots read one column
    int           ne0;
    const float * weight;      // or nullptr
    float         eps;
    bool          norm;
};

// Rows of a tensor of all experts, or of a shared expert's matrix.
struct experts_matrix {
    const ggml_tensor * weights = nullptr;
    const ggml_tensor * bias    = nullptr;
    int64_t             first   = 0;
    int64_t             rows    = 0;
};

// Up and then gate if it has a GLU, for the chosen experts and then for the shared one.
struct experts_product {
    std::vector<experts_matrix> matrices;
    const ggml_tensor *         glu = nullptr;

    int ne0()  const { return matrices[0].weights->ne[0]; }
    int rows() const { return matrices[0].rows; }

    // For the arguments of either kernel. Returns the range to read once.
    template <typename Args>
    ggml_cuda_weights describe(Args & args, float * dst, const size_t max_window) const {
        ggml_cuda_weights window = {};

        args.ne0              = ne0();
        args.constant_weights = true;
        for (const experts_matrix & from : matrices) {
            auto & m = args.matrices[args.n_matrices++];
            m.x             = (const char *) from.weights->data + from.first*from.weights->nb[1];
            m.dst           = dst;
            m.bias          = from.bias ? (const float *) from.bias->data + from.first : nullptr;
            m.stride_expert = from.weights->nb[2];
            m.stride_x      = from.weights->nb[1];
            m.stride_bias   = from.weights->ne[1];
            m.rows          = from.rows;
            m.type          = from.weights->type;

            args.constant_weights &= ggml_cuda_is_constant(from.weights);
            window = window.joined({(const char *) from.weights->data, ggml_nbytes(from.weights)}, max_window);
        }
        ggml_cuda_products{{}, glu}.describe_glu(args);
        return args.constant_weights ? window : ggml_cuda_weights{};
    }
};

// One product, or up and gate and then down. Its results are [rows, slot, token], and may then be summed.
struct experts_job {
    experts_choices              choices;
    experts_input                input;
    std::vector<experts_product> products;
    experts_router               router = {};
    experts_sum_args             sum    = {};
};

// Whether the node is a MUL_MAT_ID that the kernels can read. This does not depend on the batch size or on addresses.
bool ggml_cuda_is_experts_product(const ggml_tensor * node);

// Describes b, the input of such a node.
experts_input ggml_cuda_experts_input_of(const ggml_tensor * b);

bool ggml_cuda_experts_can_run(const ggml_cuda_plan & plan, const experts_job & job);
void ggml_cuda_experts_run(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst);

bool ggml_cuda_experts_enabled();

// Whether the mat-vec has room for the inputs.
bool ggml_cuda_experts_fit_few(const experts_job & job, const ggml_cuda_features & device);

// The two halves of ggml_cuda_experts_run.
void ggml_cuda_experts_of_few(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst);
void ggml_cuda_experts_of_many(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst);

GGML_CUDA_PASS(ggml_cuda_experts_pass);
