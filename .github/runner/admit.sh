#!/bin/sh
# The runner calls this before each job. A pull request can bring a workflow of its own that asks for this machine,
# so only the one named in the file `workflow` beside this script is let in.
allowed=$(cat "$(dirname -- "$0")/workflow")
if [ -z "$allowed" ] || [ "${GITHUB_WORKFLOW_REF:-}" != "$allowed" ]; then
    echo "error: this runner takes jobs of $allowed alone" >&2
    # After a hook that merely fails, the job's steps with `if: always()` still run. The parent is the job's worker.
    kill -KILL "$PPID"
    exit 1
fi
