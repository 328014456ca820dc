# A review of a fork's pull request gets a token that cannot start a workflow. The end of this one wakes gpu.yml.
name: review

on:
  pull_request_review:
    types: [submitted]

permissions: {}

jobs:
  wake:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - run: "true"
