name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  hosted:
    name: ${{ matrix.steps }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        steps: [lint cpu, oldest, slow hub, matrix, compile, cuda12]
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: .ci/run ${{ matrix.steps }}

  # Set the repository variable GPU_RUNNER or TPU_RUNNER to "true" once a runner with that label is registered.
  # Pull requests never reach these machines.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/run doctor --refresh --require gpu
      - run: scripts/test --lane gpu

  tpu:
    if: vars.TPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, tpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/run doctor --refresh --require tpu
      - run: scripts/test --lane tpu
