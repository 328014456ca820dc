// Runs a kernel's threads as coroutines.
// Blocks run last to first, and between two barriers the warps run one at a time in a random order, so a missing barrier shows.
// So do lanes that part at a shuffle, a misaligned access and a write past scratch memory. upstream/ stands in for the headers of ggml-cuda.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/device/counters.cuh"

#include <csetjmp>
#include <numeric>
#include <random>
#include <ucontext.h>

static constexpr int    MAX_THREADS = 1024;
static constexpr int    MAX_ROUNDS  = 100000;
static constexpr size_t STACK_BYTES = 32*1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
int  emulated_launches;

// Dynamic shared memory, under each name that a kernel gives it.
alignas(1024) thread_local char dynamic_shared[EMULATED_MAX_SHARED + emulated_memory::guard];

#define SHARED_AS(type, name) extern thread_local type name[sizeof(dynamic_shared)/sizeof(type)] __attribute__((alias("dynamic_shared")))
SHARED_AS(uint4,              attn_rings);
SHARED_AS(uint4,              experts_shared);
SHARED_AS(uint4,              gemm_shared);
SHARED_AS(uint4,              matvec_shared);
SHARED_AS(uint4,              prompt_shared);
SHARED_AS(float4,             fwht_shared);
SHARED_AS(unsigned long long, top_k_entries);

enum class waits { for_warp, for_others, for_block, at_end };

struct coroutine {
    jmp_buf resume;
    waits   state;
    int     exchanges;
    char *  stack = nullptr;
};

static coroutine threads[MAX_THREADS];
static uint64_t  exchanged[2][MAX_THREADS];
static jmp_buf   scheduler;
static int       current;

static const std::function<void()> * kernel;

// swapcontext makes a system call, so it only starts a coroutine.
static void yield(const waits state) {
    threads[current].state = state;
    if (!_setjmp(threads[current].resume)) {
        _longjmp(scheduler, 1);
    }
}

static void thread_main() {
    for (;;) {
        (*kernel)();
        yield(waits::at_end);
    }
}

static void resume(const int index) {
    current   = index;
    threadIdx = dim3(index % blockDim.x, index/blockDim.x % blockDim.y, index/blockDim.x/blockDim.y);
    if (_setjmp(scheduler)) {
        return;
    }
    if (threads[current].stack) {
        _longjmp(threads[current].resume, 1);
    }
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp   = threads[current].stack = new char[STACK_BYTES];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

void __syncthreads() {
    yield(waits::for_block);
}

int __syncthreads_count(const int predicate) {
    static int count;
    count += predicate != 0;
    __syncthreads();
    const int result = count;
    __syncthreads();
    count = 0;
    __syncthreads();
    return result;
}

const uint64_t * emulated_exchange(const uint64_t value) {
    uint64_t * slots = exchanged[threads[current].exchanges++ % 2];
    slots[current] = value;
    yield(waits::for_warp);
    return slots + current - current % EMULATED_WARP_SIZE;
}

void emulated_pause() {
    yield(waits::for_others);
}

// Runs a warp until it waits for another, or has ended.
static waits run_warp(const int first) {
    do {
        for (int i = first; i < min<int>(first + EMULATED_WARP_SIZE, blockDim.x*blockDim.y*blockDim.z); ++i) {
            resume(i);
            GGML_ASSERT(threads[i].state == threads[first].state && "the lanes of a warp parted at a shuffle or a barrier");
        }
    } while (threads[first].state == waits::for_warp);
    return threads[first].state;
}

static void run_block(const size_t nbytes_shared) {
    static std::mt19937 rng;

    const int n_threads = blockDim.x*blockDim.y*blockDim.z;

    emulated_memory::fill(dynamic_shared, nbytes_shared);
    memset(dynamic_shared, 0xff, nbytes_shared); // NaN, which a weight of zero does not hide
    std::for_each_n(threads, n_threads, [](coroutine & t) { t.exchanges = 0; });

    std::vector<int> warps((n_threads + EMULATED_WARP_SIZE - 1)/EMULATED_WARP_SIZE);
    std::iota(warps.begin(), warps.end(), 0);
    for (std::vector<int> at_barrier; !warps.empty(); warps = std::exchange(at_barrier, {})) {
        for (int rounds = 0; !warps.empty(); ++rounds) {
            GGML_ASSERT(rounds < MAX_ROUNDS && "the warps of a block wait for each other");

            std::shuffle(warps.begin(), warps.end(), rng);
            for (const int warp : std::exchange(warps, {})) {
                if (const waits state = run_warp(warp*EMULATED_WARP_SIZE); state != waits::at_end) {
                    (state == waits::for_block ? at_barrier : warps).push_back(warp);
                }
            }
        }
    }
    emulated_memory::check(dynamic_shared, nbytes_shared);
}

// One set serves all launches, and each has to leave them at zero.
unsigned * ggml_cuda_counters(const ggml_backend_cuda_context &) {
    static std::vector<unsigned> counters(4096);
    GGML_ASSERT(std::count(counters.begin(), counters.end(), 0u) == 4096);
    return counters.data();
}

static bool in_order;

void * ggml_cuda_mailboxes(const ggml_backend_cuda_context &) {
    static std::vector<float4> boxes(ggml_cuda_info().devices[0].nsm*GGML_CUDA_MAILBOX_BYTES_PER_SM/sizeof(float4));
    GGML_ASSERT(std::none_of(boxes.begin(), boxes.end(), [](const float4 & box) { return __float_as_int(box.x); }));
    in_order = true;
    return boxes.data();
}

void emulated_launch(const ggml_cuda_kernel_launch_params & params, const std::function<void()> & thread) {
    const int n_threads = params.block_dims.x*params.block_dims.y*params.block_dims.z;
    GGML_ASSERT(n_threads > 0 && n_threads <= MAX_THREADS && params.block_dims.z <= 64);
    GGML_ASSERT(params.block_nums.x > 0 && params.block_nums.x <= INT_MAX && params.block_nums.y > 0 && params.block_nums.y <= UINT16_MAX && params.block_nums.z == 1);
    GGML_ASSERT(params.shmem <= std::min(EMULATED_MAX_SHARED, emulated_shared_limit));

    ++emulated_launches;

    kernel   = &thread;
    blockDim = params.block_dims;
    gridDim  = params.block_nums;
    for (size_t n = (size_t) gridDim.x*gridDim.y, i = 0; i < n; ++i) {
        const size_t block = in_order ? i : n - 1 - i;

        blockIdx = dim3(block % gridDim.x, block/gridDim.x, 0);
        run_block(params.shmem);
    }
    in_order = false;
}
