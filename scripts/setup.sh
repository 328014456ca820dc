# Sourced by the other scripts, which set $root to the checkout. Sets $venv.
# shellcheck shell=sh

venv=${root:?}/.venv

fail() {
    echo "error: $1" >&2
    exit 2
}

# install_project [EXTRA]: installs into $venv, unless it is up to date with this pyproject.toml in this place.
install_project() {
    stamp=$venv/installed${1:+-$1}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then
        return
    fi
    echo "setting up $venv" >&2
    if [ ! -x "$venv/bin/pip" ]; then
        python=${PYTHON:-python3}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "ggml-kernels needs Python 3.11 or later. Set PYTHON to one."
        "$python" -m venv "$venv" >&2 ||
            fail "could not make a virtual environment. On Debian and Ubuntu: sudo apt install python3-venv"
    fi
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-user --editable ".${1:+[$1]}" >&2) ||
        fail "could not install the dependencies; pip's message is above."
    echo "$wanted" >"$stamp"
}
