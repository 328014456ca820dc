#!/bin/sh
# Sets up a virtual environment if need be, then runs `harness ARGS`.
set -eu
root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/setup.sh"

install_project
exec "$venv/bin/python" -P -m harness "$@"
