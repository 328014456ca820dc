#!/bin/sh
# Runs `harness eval ARGS`, with the draft of the attention op unless GGML_KERNELS_DRAFTS makes another choice.
set -eu
export GGML_KERNELS_DRAFTS="${GGML_KERNELS_DRAFTS:-attention}"
exec "$(dirname -- "$0")/run.sh" eval "$@"
