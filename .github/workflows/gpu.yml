# Stage two, for one pull request a run. docs/contributing.md explains it.
# Every job checks out main and reads nothing of the event that woke it.
name: gpu

on:
  workflow_run:
    workflows: [precheck, review]
    types: [completed]
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions: {}

# GitHub drops all pending runs of a group but the newest. No run belongs to a pull request, so none is lost by that.
concurrency:
  group: gpu
  cancel-in-progress: false

jobs:
  next:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      actions: read
      contents: read
      pull-requests: read
      statuses: write
    outputs:
      number: ${{ steps.queue.outputs.number }}
      commit: ${{ steps.queue.outputs.commit }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: queue
        run: scripts/run.sh queue next >>"$GITHUB_OUTPUT"
        env:
          GITHUB_TOKEN: ${{ github.token }}

  # The only job that runs the pull request's code.
  measure:
    needs: next
    if: needs.next.outputs.commit != ''
    runs-on: [self-hosted, gpu]
    timeout-minutes: 420
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: .github/runner/measure.sh "$COMMIT" "$HOME/cache" "$RUNNER_TEMP/results"
        env:
          COMMIT: ${{ needs.next.outputs.commit }}
          GGML_KERNELS_DRAFTS: ${{ vars.GGML_KERNELS_DRAFTS }}
      - uses: actions/upload-artifact@v7
        with:
          name: results
          path: ${{ runner.temp }}/results
          if-no-files-found: error
          overwrite: true

  report:
    needs: [next, measure]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      actions: write
      contents: read
      pull-requests: write
      statuses: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: results
          path: ${{ runner.temp }}/results
      - run: scripts/run.sh queue finish "$NUMBER" "$COMMIT" "$RUNNER_TEMP/results"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ needs.next.outputs.number }}
          COMMIT: ${{ needs.next.outputs.commit }}
