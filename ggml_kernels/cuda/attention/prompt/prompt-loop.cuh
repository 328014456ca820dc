#pragma once

// The main loop. One warpgroup loads tiles, and two take turns at the tensor cores, each doing its softmax during the other's products.
// An engine has the operands: how tiles are loaded, and the two products.

#include "ggml-cuda/device/registers.cuh"
#include "ggml-cuda/device/wgmma.cuh"
#include "prompt-epilogue.cuh"
#include "prompt-ring.cuh"

// Of a thread in each of the three warpgroups, together. The engine says how many of them the producer has.
static constexpr int PROMPT_REGISTERS = 504;

static constexpr int PROMPT_CONTROL_BYTES = 256; // of shared memory, after the engine's

#ifdef SM90_AVAILABLE

template <typename Engine>
struct prompt_control {
    prompt_ring<Engine::k_stages> k;
    prompt_ring<Engine::v_stages> v;
    ggml_cuda_mbarrier            queries;
    ggml_cuda_mbarrier            turn[PROMPT_CONSUMERS];
    prompt_tile                   tiles[Engine::k_stages];
};

// Two warps load K and two V, a whole tile each.
template <typename Engine, typename Operands>
static __device__ __forceinline__ void prompt_produce(const prompt_args & args, const Operands & operands, char * shared, prompt_control<Engine> & control) {
    const int         warp = ggml_cuda_shfl((int) threadIdx.x/WARP_SIZE, 0, WARP_SIZE);
    const bool        is_v = warp % 2;
    const prompt_work work(args);

    ggml_cuda_pdl_sync();

    prompt_walk walk(args, work);

    const int n_steps = walk.count(args, work);
    for (int step = warp/2; step < n_steps; step += 2) {
        const prompt_tile             tile = walk.seek(args, work, step);
        const typename Engine::loader loader(args, work, tile);

        const int stage = is_v ? control.v.stage(step) : control.k.stage(step);
        if (is_v) {
            control.v.wait_freed(step);
        } else {
            control.k.wait_freed(step);
            if (threadIdx.x % WARP_SIZE == 0) {
                control.tiles[stage] = tile;
            }
        }
        loader.load(args, operands, work, is_v, shared, stage, is_v ? control.v.filled[stage] : control.k.filled[stage]);
    }
}

template <typename Engine, typename Operands>
static __device__ __forceinline__ void prompt_consume(const prompt_args & args, const Operands & operands, char * shared, prompt_control<Engine> & control) {
    const int         self = ggml_cuda_shfl((int) threadIdx.x/PROMPT_WARPGROUP - 1, 0, WARP_SIZE);
    const prompt_work work(args);

    Engine engine(args, operands, work, shared, self);

    ggml_cuda_syncwarp();
    control.queries.arrive();

    ggml_cuda_pdl_sync();
    const int n_steps = ggml_cuda_shfl(prompt_walk(args, work).count(args, work), 0, WARP_SIZE);

    prompt_softmax<Engine::n> softmax;

    float s[Engine::n/2];
    float sums[Engine::parts][Engine::d/Engine::parts/2] = {};

    const auto settle_sums = [&] {
#pragma unroll
        for (auto & part : sums) {
            ggml_cuda_wgmma_settle(part);
        }
    };
    const auto start_logits = [&](const int step) {
        ggml_cuda_wgmma_fence();
        engine.multiply_k(s, control.k.stage(step));
        ggml_cuda_wgmma_commit();
    };
    const auto start_sums = [&](const int step) {
        control.v.wait_filled(step);
        settle_sums();
        ggml_cuda_wgmma_fence();
        engine.multiply_v(sums, control.v.stage(step));
        ggml_cuda_wgmma_commit();
    };
    const auto take_turn = [&](const int step) {
        control.turn[self].wait((step + self + 1) & 1);
        return control.tiles[control.k.stage(step)];
    };
    const auto weigh = [&](const int step, const prompt_tile tile) {
        engine.finish_k(s, control.k.stage(step));
        ggml_cuda_syncwarp(); // every lane has read the tile's entry
        control.k.free(step);
        softmax.step(s, args, tile, engine.scale(args));
        ggml_cuda_wgmma_settle(s);

        // Here this wait also keeps the assembler from moving that for the sums ahead of the softmax.
        control.k.wait_filled(min(step + 1, n_steps - 1));
    };

    // A tile's weights are multiplied by V while those of the next are made.
    if (n_steps > 0) {
        control.queries.wait(0);
        control.k.wait_filled(0);

        const prompt_tile first = take_turn(0);
        start_logits(0);
        control.turn[1 - self].arrive();
        ggml_cuda_wgmma_wait<0>();
        weigh(0, first);
        engine.keep_weights(s);

        for (int step = 1; step < n_steps; ++step) {
            const prompt_tile tile = take_turn(step);
            start_logits(step);
            start_sums(step - 1);
            control.turn[1 - self].arrive();

            ggml_cuda_wgmma_wait<1>();
            weigh(step, tile);

            ggml_cuda_wgmma_wait<0>();
            settle_sums();
            control.v.free(step - 1);
            engine.keep_weights(s);
            softmax.rescale(sums);
        }

        start_sums(n_steps - 1);
        ggml_cuda_wgmma_wait<0>();
        settle_sums();
    }
    ggml_cuda_pdl_lc();
    prompt_store(args, softmax, sums);
}

template <typename Engine, typename Operands>
static __device__ __forceinline__ void prompt_block(const prompt_args & args, const Operands & operands) {
    static_assert(sizeof(prompt_control<Engine>) <= PROMPT_CONTROL_BYTES);

    extern __shared__ __align__(1024) uint4 prompt_shared[];

    char * shared  = (char *) prompt_shared;
    auto & control = *(prompt_control<Engine> *) (shared + Engine::nbytes_shared);

    if (threadIdx.x == 0) {
        constexpr int warps = PROMPT_WARPGROUP/WARP_SIZE;

        control.k.init();
        control.v.init();
        control.queries.init(PROMPT_CONSUMERS*warps);
        control.turn[0].init(warps);
        control.turn[1].init(warps);
        ggml_cuda_fence_async_proxy();
    }
    __syncthreads();

    if (threadIdx.x < PROMPT_WARPGROUP) {
        ggml_cuda_shrink_registers<Engine::producer_registers>();
        prompt_produce(args, operands, shared, control);
    } else {
        ggml_cuda_grow_registers<(PROMPT_REGISTERS - Engine::producer_registers)/PROMPT_CONSUMERS>();
        prompt_consume(args, operands, shared, control);
    }
}

#endif // SM90_AVAILABLE
