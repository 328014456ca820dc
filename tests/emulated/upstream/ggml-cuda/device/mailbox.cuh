#pragma once

// A launch with mailboxes runs its blocks in order, so whatever a block waits for has to be there.

#include "ggml-cuda/common.cuh"

struct alignas(16) ggml_cuda_mailbox {
    float4 value;

    void send(const float4 v) {
        GGML_ASSERT(!has_come(value));
        value = {v.x == 0.0f ? -0.0f : v.x, v.y == 0.0f ? -0.0f : v.y, v.z == 0.0f ? -0.0f : v.z, v.w == 0.0f ? -0.0f : v.w};
    }

    float4 peek() const {
        GGML_ASSERT(has_come(value));
        return value;
    }

    static bool has_come(const float4 v) { return __float_as_int(v.x) != 0; }

    void clear() { value = {}; }
};
