#pragma once

// The main loop. One warpgroup loads tiles, and two multiply them. Each does its softmax while the tensor cores run earlier products.
// An engine has the operands: how tiles are loaded, the two products, and the weight of a logit.

#include "ggml-cuda/device/registers.cuh"
#include "ggml-cuda/device/wgmma.cuh"
#include "prompt-epilogue.cuh"
#include "prompt-ring.cuh"
#include "prompt-turns.cuh"

// Of a thread in each of the three warpgroups, together. The engine says how many of them the producer has.
static constexpr int PROMPT_REGISTERS = 504;

static constexpr int PROMPT_CONTROL_BYTES = 256; // of shared memory, after the engine's

#ifdef SM90_AVAILABLE

template <typename Engine>
struct prompt_control {
    prompt_ring<Engine::k_stages> k;
    prompt_ring<Engine::v_stages> v;
    ggml_cuda_mbarrier            queries;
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

template <typename Engine, typename Pair, typename Operands>
static __device__ __forceinline__ void prompt_consume(const prompt_args & args, const Operands & operands, char * shared, prompt_control<Engine> & control) {
    const int         self = ggml_cuda_shfl((int) threadIdx.x/PROMPT_WARPGROUP - 1, 0, WARP_SIZE);
    const prompt_work work(args);

    Engine engine(args, operands, work, shared, self);

    control.queries.arrive();

    ggml_cuda_pdl_sync();
    const int n_steps = ggml_cuda_shfl(prompt_walk(args, work).count(args, work), 0, WARP_SIZE);

    const prompt_turns<Engine::takes_turns> turns = {self};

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
        engine.load_steps(control.k.stage(step));
    };
    const auto start_sums = [&](const int step) {
        settle_sums();
        ggml_cuda_wgmma_fence();
        engine.multiply_v(sums, control.v.stage(step));
        ggml_cuda_wgmma_commit();
    };
    const auto finish_logits = [&](const int step) {
        engine.finish_k(s);
        control.k.free(step);
    };
    const auto await_operands = [&](const int step) {
        const int next = min(step + 1, n_steps - 1);
        ggml_cuda_wait_both(control.k.filled[control.k.stage(next)], control.k.parity(next), control.v.filled[control.v.stage(step)], control.v.parity(step));
    };
    // The wait for the next step's operands also keeps the assembler from moving that for the sums further up.
    const auto finish_sums = [&](const int step) {
        await_operands(step + 1);
        ggml_cuda_wgmma_wait<0>();
        settle_sums();
        control.v.free(step);
    };
    const auto keep_weights = [&] {
#pragma unroll
        for (int i = 0; i < Engine::n/4; ++i) {
            engine.pair(i) = prompt_pack(s[2*i], s[2*i + 1]);
        }
        softmax.rescale(sums);
    };

    // A tile's weights are multiplied by V while those of the next are made.
    if (n_steps > 0) {
        control.queries.wait(0);
        control.k.wait_filled(0);

        const prompt_tile first = control.tiles[0];
        start_logits(0);
        ggml_cuda_wgmma_wait<0>();
        finish_logits(0);
        softmax.step(engine, s, args, first);
        keep_weights();
        await_operands(0);
        turns.pass(self == 1);

        bool is_faint = false; // the last tile, for this thread

        for (int step = 1; step < n_steps; ++step) {
            const bool skips = engine.skips(is_faint);
            turns.take();
            start_logits(step);

            const prompt_tile tile = control.tiles[control.k.stage(step)];
            if (skips) {
                turns.pass();
                ggml_cuda_wgmma_wait<0>();
            } else {
                start_sums(step - 1);
                turns.pass();
                ggml_cuda_wgmma_wait<1>();
            }
            finish_logits(step);
            is_faint = false;

            if (tile.kind != PROMPT_FULL || args.softcap != 0.0f) {
                softmax.step(engine, s, args, tile);
                ggml_cuda_wgmma_settle(s);
                finish_sums(step - 1);
                keep_weights();
                continue;
            }

            float added[2] = {};
            engine.guess(softmax, s, args, added, [&] { finish_sums(step - 1); });
            if (softmax.accept(added, Engine::guess_limit)) {
                is_faint = engine.is_faint(softmax, added);
            } else {
                softmax.step(engine, s, args, {tile.index, PROMPT_FULL});
                keep_weights();
            }
        }

        turns.take();
        turns.pass(self == 0);
        if (!engine.skips(is_faint)) {
            start_sums(n_steps - 1);
            ggml_cuda_wgmma_wait<0>();
        }
        settle_sums();
    }
    ggml_cuda_pdl_lc();
    prompt_store<Pair>(args, softmax, sums);
}

template <typename Engine, typename Pair = typename Engine::part_pair, typename Operands>
static __device__ __forceinline__ void prompt_block(const prompt_args & args, const Operands & operands) {
    static_assert(sizeof(prompt_control<Engine>) <= PROMPT_CONTROL_BYTES);

    extern __shared__ __align__(1024) uint4 prompt_shared[];

    char * shared  = (char *) prompt_shared;
    auto & control = *(prompt_control<Engine> *) (shared + Engine::nbytes_shared);

    if (threadIdx.x == 0) {
        control.k.init();
        control.v.init();
        control.queries.init(PROMPT_CONSUMERS*PROMPT_WARPGROUP);
        ggml_cuda_fence_async_proxy();
    }
    __syncthreads();

    if (threadIdx.x < PROMPT_WARPGROUP) {
        ggml_cuda_shrink_registers<Engine::producer_registers>();
        prompt_produce(args, operands, shared, control);
    } else {
        ggml_cuda_grow_registers<(PROMPT_REGISTERS - Engine::producer_registers)/PROMPT_CONSUMERS>();
        prompt_consume<Engine, Pair>(args, operands, shared, control);
    }
}

#endif // SM90_AVAILABLE
