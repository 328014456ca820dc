#!/bin/sh
# Makes a rented Debian or Ubuntu machine with an NVIDIA GPU into this project's runner. docs/contributing.md explains it.
# To remove the runner, as root in /home/ggml-runner/runner:
#     ./svc.sh stop && ./svc.sh uninstall && runuser -u ggml-runner -- ./config.sh remove
set -eu
root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/setup.sh"

user=ggml-runner
runner=/home/$user/runner
hooks=/usr/local/lib/ggml-kernels
usage="usage: sudo scripts/setup_gpu_runner.sh [--dry-run] OWNER/REPO actions-runner-linux-x64-VERSION.tar.gz"

dry_run=
case ${1:-} in
    -h | --help) echo "$usage" && exit ;;
    --dry-run) dry_run=1 && shift ;;
esac
[ $# = 2 ] || fail "$usage"
repository=$1 archive=$2
case $repository in
    *[!A-Za-z0-9._/-]* | */*/*) fail "name the repository as OWNER/REPO, not as $repository." ;;
    ?*/?*) ;;
    *) fail "name the repository as OWNER/REPO, not as $repository." ;;
esac
tar --force-local -tzf "$archive" ./config.sh >/dev/null 2>&1 ||
    fail "$archive is not GitHub's runner. Download it as the repository's Settings > Actions > Runners > New shows."

step() {
    echo "+ $*"
    [ -n "$dry_run" ] || "$@"
}

as_runner() {
    step runuser -u "$user" -- "$@"
}

# write FILE LINE...
write() {
    file=$1 && shift
    echo "+ write $file: $*"
    [ -n "$dry_run" ] || printf '%s\n' "$@" >"$file"
}

if [ -z "$dry_run" ]; then
    nvidia-smi -L >/dev/null 2>&1 || fail "no NVIDIA GPU is visible. Rent an image with driver 580 or later."
    [ "$(id -u)" = 0 ] || fail "this installs packages and a service. Run it with sudo."
    [ -d /run/systemd/system ] || fail "this machine has no systemd. Rent a virtual machine, not a container."
    [ ! -e "$runner/.service" ] || fail "a runner is set up in $runner already. docs/contributing.md says how to remove it."
fi

step apt-get update -qq
step apt-get install -y -qq --no-install-recommends bubblewrap build-essential ca-certificates ccache git python3-venv
step python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Python is older than 3.11. Rent an image of Debian 12, Ubuntu 24.04 or later."
id "$user" >/dev/null 2>&1 || step useradd --create-home --shell /usr/sbin/nologin "$user"

# Ubuntu lets a program make a sandbox only if a profile says so.
if grep -qsx 1 /proc/sys/kernel/apparmor_restrict_unprivileged_userns && ! grep -qrs /usr/bin/bwrap /etc/apparmor.d; then
    write /etc/apparmor.d/bwrap 'abi <abi/4.0>,' 'profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }'
    step apparmor_parser --replace /etc/apparmor.d/bwrap
fi
as_runner bwrap --unshare-all --ro-bind / / --proc /proc true ||
    fail "this machine does not let bubblewrap make a sandbox. Allow unprivileged user namespaces, or rent another."

# CUDA makes some device files at its first use, which it cannot do from inside the sandbox.
write /etc/systemd/system/ggml-kernels-gpu.service \
    '[Service]' 'Type=oneshot' "ExecStart=/usr/bin/python3 -c \"import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0))\"" \
    '[Install]' 'WantedBy=multi-user.target'
step systemctl enable --now ggml-kernels-gpu.service

step install -D -m 755 "$root/.github/runner/admit.sh" "$hooks/admit.sh"
write "$hooks/workflow" "$repository/.github/workflows/gpu.yml@refs/heads/main"

step mkdir -p "$runner"
step tar --force-local -xzf "$archive" -C "$runner"
step chown -R "$user:" "$runner"
step cd "$runner"
step ./bin/installdependencies.sh
# It asks for the registration token, which therefore stands in no command line.
[ -e "$runner/.runner" ] ||
    as_runner ./config.sh --url "https://github.com/$repository" --name "$(uname -n)" --labels gpu --work _work --replace
write "$runner/.env" LANG=C.UTF-8 "ACTIONS_RUNNER_HOOK_JOB_STARTED=$hooks/admit.sh"
step ./svc.sh install "$user"
step ./svc.sh start
