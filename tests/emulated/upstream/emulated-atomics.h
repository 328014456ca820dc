#pragma once

// CUDA's atomics. One thread runs at a time, so they are plain accesses. common.cuh includes this.

template <typename T>
T atomicAdd(T * p, T x) { return (*p += x) - x; }

template <typename T>
T atomicOr(T * p, T x) { return std::exchange(*p, *p | x); }

template <typename T>
T atomicMax(T * p, T x) { return std::exchange(*p, max(*p, x)); }
