#pragma once

// What a GPU offers, as far as launch shapes depend on it.

#include "ggml-cuda/common.cuh"
#include "toggle.cuh"

#include <array>

struct ggml_cuda_features {
    int    nsm;
    size_t shared_per_block;
    bool   dependent_launch;
    size_t l2_bytes;     // 0 if unknown
    size_t window_bytes; // the most that a launch can mark as read once
};

// The shared memory of a block on sm_86, sm_89 and sm_120.
static constexpr size_t GGML_CUDA_PORTABLE_SHARED = 99*1024;

static ggml_cuda_features ggml_cuda_query_features(const int device) {
    const auto & info = ggml_cuda_info().devices[device];

    ggml_cuda_features features = {info.nsm, info.smpbo, false, 0, 0};
#ifdef GGML_CUDA_USE_PDL
    const auto attribute = [&](const cudaDeviceAttr name) {
        int value;
        CUDA_CHECK(cudaDeviceGetAttribute(&value, name, info.physical_device));
        return value;
    };
    features.dependent_launch = ggml_cuda_highest_compiled_arch(info.cc) >= GGML_CUDA_CC_HOPPER;
    features.l2_bytes         = attribute(cudaDevAttrL2CacheSize);
    features.window_bytes     = attribute(cudaDevAttrMaxAccessPolicyWindowSize);
#endif // GGML_CUDA_USE_PDL

    // This gives a larger card the launch shapes of sm_86 and sm_89.
    if (ggml_cuda_legacy("GGML_CUDA_PORTABLE")) {
        features.shared_per_block = std::min(features.shared_per_block, GGML_CUDA_PORTABLE_SHARED);
        features.dependent_launch = false;
    }
    return features;
}

static const ggml_cuda_features & ggml_cuda_features_of(const int device) {
    static const auto all = [] {
        std::array<ggml_cuda_features, GGML_CUDA_MAX_DEVICES> features = {};
        for (int i = 0; i < ggml_cuda_info().device_count; ++i) {
            features[i] = ggml_cuda_query_features(i);
        }
        return features;
    }();
    return all[device];
}
