#pragma once

// With GGML_CUDA_LOG_DECLINED=1, each kind of node that the passes looked at and left to the backend is printed once, with the reason.

#include "ggml.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>

inline bool ggml_cuda_logs_declined() {
    static const bool enabled = getenv("GGML_CUDA_LOG_DECLINED") && atoi(getenv("GGML_CUDA_LOG_DECLINED")) != 0;
    return enabled;
}

// Those of the plan that this thread is making. A later pass may still claim the node.
inline std::map<const ggml_tensor *, const char *> & ggml_cuda_reasons() {
    static thread_local std::map<const ggml_tensor *, const char *> reasons;
    return reasons;
}

// Notes why a pass leaves the node, unless an earlier one has.
inline void ggml_cuda_decline(const ggml_tensor * node, const char * reason) {
    if (ggml_cuda_logs_declined()) {
        ggml_cuda_reasons().emplace(node, reason);
    }
}

// It goes around ggml's log, which llama-bench turns off.
inline void ggml_cuda_log_declined(const ggml_tensor * node) {
    static std::mutex            mutex;
    static std::set<std::string> printed;

    const auto describe = [](const ggml_tensor * t) {
        return t ? std::string(" ") + ggml_type_name(t->type) + "[" + std::to_string(t->ne[0]) + "," + std::to_string(ggml_nrows(t)) + "]" : "";
    };
    const auto          noted  = ggml_cuda_reasons().find(node);
    const char *        reason = noted != ggml_cuda_reasons().end() ? noted->second : "no fusion fits it and the nodes around it";
    const ggml_tensor * x      = node->src[0];

    // Row counts are no part of a kind, since they follow the batch and the depth.
    const std::string kind = std::string(ggml_op_desc(node)) + ggml_type_name(x->type) + std::to_string(x->ne[0]) + reason;

    const std::lock_guard<std::mutex> lock(mutex);
    if (printed.insert(kind).second) {
        fprintf(stderr, "declined: %s of%s%s, such as %s: %s\n", ggml_op_desc(node), describe(x).c_str(), describe(node->src[1]).c_str(), node->name, reason);
    }
}
