#!/bin/sh
# Sets up a virtual environment if need be, then runs `pytest ARGS`. The first run builds llama.cpp for the CPU.
set -eu
root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/setup.sh"

install_project dev
cd "$root"
exec "$venv/bin/python" -m pytest "$@"
