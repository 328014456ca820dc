#!/bin/sh
# Git's reference-transaction hook, from ggml-kernels. The cache can be emptied at any time, so this copies
# your commits to a bundle outside it. `harness recover` brings them back.
ours=ggml-kernels@localhost
if [ "$1" != committed ] || [ "${GIT_COMMITTER_EMAIL:-}" = "$ours" ]; then exit 0; fi
folder=$(git config ggml-kernels.copies) && tree=$(git config ggml-kernels.tree) || exit 0
git_dir=$(git rev-parse --git-common-dir)

while read -r _ tip ref; do
    case $ref in
        HEAD) if git symbolic-ref --quiet HEAD >/dev/null; then continue; fi ;;
        refs/heads/* | refs/stash) ;;
        *) continue ;;
    esac
    pins=$(cat "$git_dir/shallow" 2>/dev/null)
    # shellcheck disable=SC2086 # one word a pin
    git log --format=%ce "$tip" --not --remotes $pins -- 2>/dev/null | grep -qvxF "$ours" || continue

    name=$tree-$(git log -1 --no-show-signature --abbrev=12 --format=%h-%f "$tip" | cut -c -60)
    # shellcheck disable=SC2086
    if ! { mkdir -p "$folder" &&
        git bundle create --quiet "$folder/$name.bundle" "$ref" refs/ggml-kernels/applied --not --remotes $pins; }; then
        echo "warning: this commit has no copy outside the cache, since $folder cannot be written" >&2
    elif [ "$ref" != refs/stash ] && parent=$(git rev-parse --quiet --verify --short=12 "$tip^"); then
        rm -f "$folder/$tree-$parent"-*.bundle
    fi
done
exit 0
