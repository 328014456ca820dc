#include "experts.cuh"

#include "ggml-cuda/device/sm90.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/plan/declined.cuh"

// The most that the mat-vec takes: of tokens, and of pairs of a token and a slot. Measured on an H100.
static constexpr int EXPERTS_FEW_TOKENS = 16;
static constexpr int EXPERTS_FEW_PAIRS  = 128;

bool ggml_cuda_is_experts_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT_ID && ggml_cuda_has_format(node->src[0]) && node->src[0]->ne[2] <= EXPERTS_MAX &&
           node->src[1]->type == GGML_TYPE_F32 && ggml_is_contiguous_rows(node->src[1]) && ggml_cuda_is_packed_f32(node) &&
           node->ne[1] <= EXPERTS_MAX_USED && (node->src[1]->ne[1] == 1 || node->src[1]->ne[1] == node->ne[1]) && node->src[2]->nb[0] == sizeof(int32_t);
}

experts_input ggml_cuda_experts_input_of(const ggml_tensor * b) {
    const int stride_slot = b->ne[1] > 1 ? b->nb[1]/sizeof(float) : 0;
    return {(const float *) b->data, (int64_t) (b->nb[2]/sizeof(float)), stride_slot, (int) b->ne[0], nullptr, 0.0f, false};
}

// The mat-vec expands an expert once for each token that chose it, and L2 serves the repeats. It is quicker while most experts have one token or none.
static bool experts_are_few(const experts_choices & choices) {
    return choices.n_tokens == 1 ||
           (choices.n_tokens <= EXPERTS_FEW_TOKENS && choices.n_tokens*choices.n_slots() <= EXPERTS_FEW_PAIRS && choices.n_tokens*choices.n_used <= choices.n_experts);
}

bool ggml_cuda_experts_can_run(const ggml_cuda_plan & plan, const experts_job & job) {
    const bool few = experts_are_few(job.choices);
    for (const experts_product & product : job.products) {
        const auto is_aligned = [](const experts_matrix & m) { return ggml_cuda_has_aligned_blocks(m.weights); };
        if (!std::all_of(product.matrices.begin(), product.matrices.end(), is_aligned)) {
            return false;
        }
    }
    const experts_input & input = job.input;
    return ((uintptr_t) input.x | (uintptr_t) input.weight | (input.stride_token | input.stride_slot)*sizeof(float)) % sizeof(float4) == 0 &&
           job.choices.n_tokens <= UINT16_MAX &&
           (few ? ampere_mma_available(plan.device().cc) && ggml_cuda_experts_fit_few(job, ggml_cuda_features_of(plan.device_id())) : ggml_cuda_sm90_available(plan.device_id()));
}

void ggml_cuda_experts_run(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    (experts_are_few(job.choices) ? ggml_cuda_experts_of_few : ggml_cuda_experts_of_many)(ctx, job, dst);
}

static void experts_match(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * dst = plan.node(i);
    if (!plan.is_free(i) || !ggml_cuda_is_experts_product(dst)) {
        ggml_cuda_decline(dst, "no kernel has this type or layout of experts");
        return;
    }
    const ggml_tensor * weights = dst->src[0];
    const ggml_tensor * ids     = dst->src[2];

    const experts_job job = {
        {(const int32_t *) ids->data, (int) (ids->nb[1]/sizeof(int32_t)), (int) ids->ne[0], (int) weights->ne[2], (int) ids->ne[1], false},
        ggml_cuda_experts_input_of(dst->src[1]),
        {{{{weights, nullptr, 0, weights->ne[1]}}}},
    };
    if (ggml_cuda_experts_can_run(plan, job)) {
        ggml_cuda_fusion fusion;
        fusion.nodes   = {dst};
        fusion.outputs = {dst};
        fusion.launch  = [=](ggml_backend_cuda_context & ctx) { ggml_cuda_experts_run(ctx, job, (float *) dst->data); };
        plan.claim(i, std::move(fusion));
    } else {
        ggml_cuda_decline(dst, "no kernel takes so many tokens or such rows on this card");
    }
}

bool ggml_cuda_experts_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_EXPERTS_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_experts_pass() {
    return {GGML_CUDA_PASS_EXPERTS, GGML_OP_MUL_MAT_ID, ggml_cuda_experts_enabled, experts_match, nullptr};
}
