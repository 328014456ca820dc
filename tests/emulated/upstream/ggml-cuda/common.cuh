#pragma once

// Stands in for ggml-cuda's header, so that a host compiler can build the kernels. device.cpp runs their threads.

#define GGML_COMMON_DECL_C // whose unions have no names, like CUDA's
#include "ggml-common.h"
#include "ggml-impl.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n)
#define __shared__ thread_local // one block runs at a time
#define WARP_SIZE 32
#define MATRIX_ROW_PADDING 512

// With 32 lanes this is a GPU that has tensor cores and Ampere's shared memory, or Hopper's. With 64 it has none, and AMD's.
#ifdef EMULATED_SM90
constexpr size_t EMULATED_MAX_SHARED = 227*1024;
#else
constexpr size_t EMULATED_MAX_SHARED = (EMULATED_WARP_SIZE == WARP_SIZE ? 163 : 64)*1024;
#endif

#if EMULATED_WARP_SIZE == WARP_SIZE
#define AMPERE_MMA_AVAILABLE
#endif
inline bool ampere_mma_available(int) { return EMULATED_WARP_SIZE == WARP_SIZE; }

#define NO_DEVICE_CODE GGML_ABORT("no device code")
#define CUDA_CHECK(call) call

#include "../emulated-runtime.h"

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(4) char4 { int8_t x, y, z, w; };
struct uint2 { uint32_t x, y; };
struct uint3 { uint32_t x, y, z; };
struct float2 { float x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

inline char4  make_char4(int8_t x, int8_t y, int8_t z, int8_t w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4  make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

using std::max;
using std::min;

#include "../emulated-math.h"

inline int   __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x)   { return __builtin_bit_cast(float, x); }

struct half { uint16_t bits; };

inline half  __ushort_as_half(uint16_t bits) { return {bits}; }
inline half  __float2half(float x)           { return {GGML_FP32_TO_FP16(x)}; }
inline float __half2float(half x)            { return GGML_FP16_TO_FP32(x.bits); }

struct alignas(4) half2 { half x, y; };

inline half2 __floats2half2_rn(float x, float y) { return {__float2half(x), __float2half(y)}; }
inline float __low2float(half2 a)                { return __half2float(a.x); }
inline float __high2float(half2 a)               { return __half2float(a.y); }
inline half2 __lows2half2(half2 a, half2 b)      { return {a.x, b.x}; }
inline half2 __highs2half2(half2 a, half2 b)     { return {a.y, b.y}; }
inline half2 __hadd2(half2 a, half2 b)           { return __floats2half2_rn(__low2float(a) + __low2float(b), __high2float(a) + __high2float(b)); }
inline half2 __hsub2(half2 a, half2 b)           { return __floats2half2_rn(__low2float(a) - __low2float(b), __high2float(a) - __high2float(b)); }
inline half2 __hneg2(half2 a)                    { return __floats2half2_rn(-__low2float(a), -__high2float(a)); }
inline half2 __hmul2(half2 a, half2 b)           { return __floats2half2_rn(__low2float(a)*__low2float(b), __high2float(a)*__high2float(b)); }

inline ggml_half2 make_half2(float x, float y) { return __builtin_bit_cast(ggml_half2, __floats2half2_rn(x, y)); }

inline uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) {
        result |= (((uint64_t) y << 32 | x) >> 8*(selectors >> 4*i & 7) & 0xff) << 8*i;
    }
    return result;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) { return ((uint64_t) high << 32 | low) >> (shift & 31); }

inline int ggml_cuda_dp4a(int a, int b, int c) {
    for (int i = 0; i < 32; i += 8) {
        c += (int8_t) (a >> i)*(int8_t) (b >> i);
    }
    return c;
}

// One of the two is registers, which the host may have put anywhere.
template <int nbytes>
void ggml_cuda_memcpy_1(void * dst, const void * src) {
    const auto is_aligned = [&](const void * p) { return (uintptr_t) p % nbytes == 0 || labs((const char *) p - (const char *) &dst) < 32*1024; };
    GGML_ASSERT(is_aligned(dst) && is_aligned(src));
    memcpy(dst, src, nbytes);
}

inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __ffs(uint32_t x)  { return __builtin_ffs(x); }

#include "../emulated-atomics.h"

// The same range as the real one, which adds two 32-bit numbers.
inline uint3    init_fastdiv_values(uint32_t d) { return {0, 0, d}; }
inline uint2    fast_div_modulo(uint32_t n, uint3 d) { GGML_ASSERT(n <= INT_MAX); return {n/d.z, n % d.z}; }
inline uint32_t fastmodulo(uint32_t n, uint3 d) { return fast_div_modulo(n, d).y; }

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
int  __syncthreads_count(int predicate);
inline int  __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline void __threadfence() {}
inline void ggml_cuda_prefetch_l2(const void *) {}
inline void ggml_cuda_pdl_sync() {}
inline void ggml_cuda_pdl_lc() {}

constexpr int ggml_cuda_get_physical_warp_size() { return EMULATED_WARP_SIZE; }

// Waits for the whole warp, and returns what each lane gave.
const uint64_t * emulated_exchange(uint64_t value);

// Lets the other warps run. All the lanes of a warp must call this.
void emulated_pause();

inline void ggml_cuda_syncwarp() { emulated_exchange(0); }

inline int emulated_thread() { return (threadIdx.z*blockDim.y + threadIdx.y)*blockDim.x + threadIdx.x; }
inline int emulated_lane()   { return emulated_thread() % EMULATED_WARP_SIZE; }

// The sum of what n lanes gave, from the first on.
template <typename T>
T emulated_sum(T value, int first, int n) {
    GGML_ASSERT(emulated_thread() - emulated_lane() + first + n <= (int) (blockDim.x*blockDim.y*blockDim.z) && "a shuffle from a lane that the block lacks");

    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(T));
    const uint64_t * lanes = emulated_exchange(bits) + first;

    T sum;
    memcpy(&sum, lanes, sizeof(T));
    for (int i = 1; i < n; ++i) {
        memcpy(&value, lanes + i, sizeof(T));
        sum += value;
    }
    return sum;
}

template <typename T>
T ggml_cuda_shfl(T value, int lane, int width = EMULATED_WARP_SIZE) { return emulated_sum(value, (emulated_lane() & -width) + (lane & (width - 1)), 1); }

template <typename T>
T ggml_cuda_shfl_xor(T value, int mask, int width = EMULATED_WARP_SIZE) { return ggml_cuda_shfl(value, emulated_lane() ^ mask, width); }

template <typename T>
T ggml_cuda_shfl_up(T value, int delta) { return ggml_cuda_shfl(value, emulated_lane() - (emulated_lane() >= delta ? delta : 0)); }

template <int width, typename T>
T warp_reduce_sum(T x) { return emulated_sum(x, emulated_lane() & -width, width); }

template <int width>
float warp_reduce_max(float x) {
    for (int offset = width/2; offset > 0; offset /= 2) {
        x = fmaxf(x, ggml_cuda_shfl_xor(x, offset));
    }
    return x;
}

template <typename T, int width>
T warp_prefix_inclusive_sum(T x) { static_assert(width == EMULATED_WARP_SIZE); return emulated_sum(x, 0, emulated_lane() + 1); }

inline int ggml_cuda_any(int x) { return emulated_sum<int>(x != 0, 0, EMULATED_WARP_SIZE); }

inline uint32_t __ballot_sync(uint32_t, bool x) { return emulated_sum<uint32_t>((uint32_t) x << emulated_lane() % WARP_SIZE, 0, WARP_SIZE); }

inline uint32_t ggml_cuda_ballot(bool x) { return __ballot_sync(0xffffffff, x); }

inline uint32_t __reduce_max_sync(uint32_t, uint32_t x) {
    const uint64_t * lanes = emulated_exchange(x);
    return *std::max_element(lanes, lanes + WARP_SIZE);
}

inline uint32_t __reduce_min_sync(uint32_t mask, uint32_t x) { return ~__reduce_max_sync(mask, ~x); }

using cudaStream_t = void *;

inline void cudaMemsetAsync(void * data, int byte, size_t size, cudaStream_t) { memset(data, byte, size); }

struct ggml_backend_cuda_context {
    int device = 0;
    int pool() { return 0; }
    cudaStream_t stream() { return nullptr; }
};

constexpr int GGML_CUDA_MAX_DEVICES = 1;

struct ggml_cuda_device_info {
    int device_count = GGML_CUDA_MAX_DEVICES;

    struct cuda_device_info {
        int    cc = 0, warp_size = EMULATED_WARP_SIZE, nsm = 8;
        size_t smpb = 48*1024, smpbo = EMULATED_MAX_SHARED;
    } devices[1];
};
inline const ggml_cuda_device_info & ggml_cuda_info() {
    static const ggml_cuda_device_info info;
    return info;
}

// Memory that starts as junk, and whose end must stay so.
struct emulated_memory {
    static constexpr int junk  = 0xa5;
    static constexpr int guard = 4096;

    static void fill(char * data, size_t size) { memset(data, junk, size + guard); }
    static void check(const char * data, size_t size) {
        GGML_ASSERT(std::count(data + size, data + size + guard, (char) junk) == guard && "a write beyond the allocation");
    }
};

template <typename T>
struct ggml_cuda_pool_alloc {
    std::unique_ptr<char[]> data;
    size_t size = 0;

    explicit ggml_cuda_pool_alloc(int = 0) {}
    ggml_cuda_pool_alloc(int, size_t n) { alloc(n); }
    ~ggml_cuda_pool_alloc() { if (data) { emulated_memory::check(data.get(), size); } }

    void alloc(size_t n) {
        size = n*sizeof(T);
        data.reset(new char[size + emulated_memory::guard]);
        emulated_memory::fill(data.get(), size);
    }
    void alloc(int, size_t n) { alloc(n); }
    T * get() { return (T *) data.get(); }
};

struct ggml_cuda_kernel_launch_params {
    dim3   block_nums, block_dims;
    size_t shmem;

    ggml_cuda_kernel_launch_params(dim3 block_nums, dim3 block_dims, size_t shmem, cudaStream_t) : block_nums(block_nums), block_dims(block_dims), shmem(shmem) {}
};

extern int emulated_launches;

void emulated_launch(const ggml_cuda_kernel_launch_params & params, const std::function<void()> & thread);

template <typename Kernel, typename... Args>
void ggml_cuda_kernel_launch(Kernel kernel, const ggml_cuda_kernel_launch_params & params, Args... args) {
    emulated_launch(params, [&] { kernel(args...); });
}
