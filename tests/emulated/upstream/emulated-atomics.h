#pragma once

// CUDA's atomics and loads past L1. One thread runs at a time, so they are plain accesses. common.cuh includes this.

template <typename T>
T atomicAdd(T * p, T x) { return (*p += x) - x; }

template <typename T>
T atomicOr(T * p, T x) { return std::exchange(*p, *p | x); }

template <typename T>
T atomicMax(T * p, T x) { return std::exchange(*p, max(*p, x)); }

template <typename T>
T __ldcg(const T * p) { return *p; }

// The kernels use this load for what an earlier launch may still be writing, so it sometimes gives what was never there.
template <typename T>
T __ldcv(const T * p) {
    static uint32_t state;
    state = state*1664525u + 1013904223u;
    return state >> 26 != 0 ? *p : state >> 25 ? T(state*state) : T(*p == 0 ? 0xfc00 : 0);
}
