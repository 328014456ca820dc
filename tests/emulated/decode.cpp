// Including the header of a pass registers it, as in ggml-cuda.cu.

#include "ggml-cuda/rows/fwht-rows.cuh"
#include "ggml-cuda/layer/gdn-step.cuh"
#include "ggml-cuda/layer/prep.cuh"
#include "ggml-cuda/layer/qkv-store.cuh"
