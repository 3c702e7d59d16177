name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: .ci/run

  e2e-rocm:
    # A fork's code must not run on our own nodes.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    needs: cpu
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: linux-mi325-8gpu-sglang, arch: gfx942}
          - {runner: linux-mi35x-gpu-8, arch: gfx950}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 300
    env:
      ARCH: ${{ matrix.arch }}
      VOLUME: ${{ vars.ROCM_RL_VOLUME || 'rocm-rl' }}
    steps:
      - uses: actions/checkout@v5
      - run: docker build -f docker/Dockerfile.rocm --build-arg GPU_ARCH="$ARCH" -t "rocm-rl:$ARCH" .
      - run: >-
          docker run --rm --init --device /dev/kfd --device /dev/dri --group-add video --shm-size 32g
          --security-opt seccomp=unconfined -v "$VOLUME:/kept" -e HF_HOME=/kept/huggingface
          -v "$RUNNER_TEMP/runs:/opt/rocm-rl/runs" -v "$GITHUB_STEP_SUMMARY:/summary" -e GITHUB_STEP_SUMMARY=/summary
          "rocm-rl:$ARCH" nox -s e2e_rocm -- --require-gpu
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: e2e-${{ matrix.arch }}
          path: |
            ${{ runner.temp }}/runs
            !**/checkpoints
