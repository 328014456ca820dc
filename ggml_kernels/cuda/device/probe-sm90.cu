#include "sm90.cuh"
#include "toggle.cuh"

#include <array>
#include <mutex>

// It never runs. Its bound tells which code the driver chose: a build for another card may leave only PTX for this one.
#ifdef SM90_AVAILABLE
__launch_bounds__(2*WARP_SIZE)
#else
__launch_bounds__(WARP_SIZE)
#endif // SM90_AVAILABLE
static __global__ void sm90_probe() {}

static bool sm90_is_loaded(const int device) {
    if (ggml_cuda_info().devices[device].cc != GGML_CUDA_CC_HOPPER || ggml_cuda_legacy("GGML_CUDA_PORTABLE")) {
        return false;
    }
    const int current = ggml_cuda_get_device();

    cudaFuncAttributes attributes;
    ggml_cuda_set_device(device);
    CUDA_CHECK(cudaFuncGetAttributes(&attributes, (const void *) sm90_probe));
    ggml_cuda_set_device(current);
    return attributes.maxThreadsPerBlock > WARP_SIZE;
}

// Asking makes a context on the device, so each is asked only when it is used.
bool ggml_cuda_sm90_available(const int device) {
    static std::array<std::once_flag, GGML_CUDA_MAX_DEVICES> asked;
    static std::array<bool, GGML_CUDA_MAX_DEVICES>           available;

    std::call_once(asked[device], [&] { available[device] = sm90_is_loaded(device); });
    return available[device];
}
