#pragma once

#include "ggml-cuda/common.cuh"

// The unscaled Walsh-Hadamard transform of 2^LOG_N values by one block, in three phases.
// Every butterfly is between two registers. Between phases the block transposes through shared memory, to bring other bits of the index into registers.
// No shuffle is used, so the width of a warp does not matter.
template <int LOG_N>
struct fwht_tile {
    static constexpr int LOG_E = (LOG_N + 2)/3;

    static constexpr int N = 1 << LOG_N;
    static constexpr int E = 1 << LOG_E; // values a thread
    static constexpr int T = N / E;      // threads

    static constexpr int shared_floats = N + N/E;

    // The first phase has bits 0 and 1 and those from TOP on in registers: that is how a block loads float4.
    // The second has the bits from 2 to HIGH, and the third those from HIGH on, of which it does the ones below TOP.
    static constexpr int TOP  = LOG_N - LOG_E + 2;
    static constexpr int HIGH = LOG_E + 2;

    static_assert(HIGH >= 5 && HIGH + LOG_E <= LOG_N, "a warp must store whole lines after the third phase");

    // Where the float4 in v[4*k] belongs in the first phase.
    static __device__ __forceinline__ int first_index(const int k) {
        return 4*(k*T + threadIdx.x);
    }

    // Where v[0] belongs when the registers are the bits from P on. v[r] is r << P further.
    template <int P>
    static __device__ __forceinline__ int index() {
        return ((threadIdx.x >> P) << (P + LOG_E)) | (threadIdx.x & ((1 << P) - 1));
    }

    // v comes in the order of the first phase, and leaves in that of the third.
    static __device__ __forceinline__ void transform(float * v, float * shared) {
        butterflies<LOG_E>(v);
        float * first = shared + padded(first_index(0));
#pragma unroll
        for (int k = 0; k < E/4; ++k) {
            *(float4 *) (first + padded(4*k*T)) = make_float4(v[4*k], v[4*k + 1], v[4*k + 2], v[4*k + 3]);
        }

        // A thread writes back to where it read, so one barrier a phase is enough.
        float * second = gather<2>(v, shared);
        butterflies<LOG_E>(v);
#pragma unroll
        for (int r = 0; r < E; ++r) {
            second[padded(r << 2)] = v[r];
        }

        gather<HIGH>(v, shared);
        butterflies<TOP - HIGH>(v);
    }

private:
    // Four floats of padding after each run of the second phase keep every access free of bank conflicts.
    static constexpr __device__ __forceinline__ int padded(const int i) {
        return i + 4*(i >> HIGH);
    }

    // The stages of the lowest bits of the register's number.
    template <int bits>
    static __device__ __forceinline__ void butterflies(float * v) {
#pragma unroll
        for (int b = 0; b < bits; ++b) {
#pragma unroll
            for (int r = 0; r < E; ++r) {
                if ((r >> b) % 2 == 0) {
                    const float x = v[r];
                    const float y = v[r + (1 << b)];
                    v[r]            = x + y;
                    v[r + (1 << b)] = x - y;
                }
            }
        }
    }

    // Brings the bits from P on into registers, and returns where v[0] came from.
    template <int P>
    static __device__ __forceinline__ float * gather(float * v, float * shared) {
        float * mine = shared + padded(index<P>());

        __syncthreads();
#pragma unroll
        for (int r = 0; r < E; ++r) {
            v[r] = mine[padded(r << P)];
        }
        return mine;
    }
};
