// Including the header of a pass registers it, as in ggml-cuda.cu.

#include "ggml-cuda/matmul/matvec.cuh"
#include "ggml-cuda/matmul/siblings.cuh"
