#!/bin/sh
# Runs `harness eval ARGS`.
set -eu
exec "$(dirname -- "$0")/run.sh" eval "$@"
