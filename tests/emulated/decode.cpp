// Including the header of a pass registers it, as in ggml-cuda.cu.

#include "fwht-rows.cuh"
#include "gdn-step.cuh"
#include "prep.cuh"
#include "qkv-store.cuh"
