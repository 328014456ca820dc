#!/bin/sh
# measure.sh COMMIT CACHE OUT, in a checkout of main: measures main into OUT/baseline, then main with COMMIT merged
# into OUT/candidate. Failures of the measured code only leave files out; `harness queue finish` judges them.
set -eu
commit=$1 cache=$2 out=$3

scratch=$(mktemp -d "$out.XXXXXX")
trap 'chmod -R u+rwX "$scratch"; rm -rf "$scratch"' EXIT

# Runs in the sandbox, with the source as a tar archive on stdin.
steps='
    tar -x || exit
    scripts/run.sh check -o ../results/check.json
    scripts/run.sh ab --legacy --changed ../changed -o ../results/ab.json
    scripts/run.sh eval -o ../results/eval.json
'

# measure NAME TREE CACHE. The code sees the system, the GPU and CACHE, and none of the runner's files, variables or
# processes. The paths inside are the same for both sides, so the second build is incremental.
measure() {
    name=$1 tree=$2 job=$scratch/$1
    mkdir -p "$job/source" "$job/results" "$job/tmp" "$out/$name"
    cp "$out/changed" "$job"
    set -- --bind "$job" /job --bind "$job/tmp" /tmp --bind "$3" /cache --proc /proc --dev /dev
    for path in /usr /bin /sbin /lib /lib64 /etc /sys "$(realpath /etc/resolv.conf)"; do
        set -- "$@" --ro-bind-try "$path" "$path"
    done
    for path in /dev/nvidia*; do
        set -- "$@" --dev-bind-try "$path" "$path"
    done
    git archive "$tree" |
        timeout 3h bwrap "$@" --unshare-all --share-net --die-with-parent --new-session --chdir /job/source \
            --clearenv --setenv PATH /usr/local/bin:/usr/bin:/bin --setenv HOME /job --setenv XDG_CACHE_HOME /cache \
            --setenv GGML_KERNELS_DRAFTS "${GGML_KERNELS_DRAFTS:-}" sh -c "$steps" ||
        echo "the last step of the $name ended with status $?"
    # Plain files alone leave the sandbox: a link would be followed out here.
    chmod -R u+rwX "$job"
    find "$job" -maxdepth 2 -type f -size -50M \
        \( -path '*/results/check.json' -o -path '*/results/ab.json' -o -path '*/results/eval.json' \) \
        -exec cp -t "$out/$name" {} +
}

git fetch --quiet --no-tags -- origin "$commit"
mkdir -p "$cache" "$out"
# Both sides time the suites of the patches that the commit touches. This file also keeps OUT from being empty, which
# would fail the upload and stop the report.
git -c core.quotePath=false diff --name-only --no-renames "HEAD...$commit" >"$out/changed" || :
measure baseline HEAD "$cache"
if merged=$(git merge-tree --write-tree HEAD "$commit"); then
    # A copy, so that nothing of a pull request reaches a later baseline.
    cp -a --reflink=auto "$cache" "$scratch/cache"
    measure candidate "$merged" "$scratch/cache"
else
    echo "$commit does not merge into main"
fi
