# Both nightly workflows run this. The jobs are those that the modules under tests/registered declare.
name: Serving jobs

on:
  workflow_call:
    inputs:
      image: {type: string, required: true, description: SGLang's image without its GPU suffix}
      suffix: {type: string, required: true, description: Added to each job's name}
      job_filter: {type: string, required: true}

jobs:
  registry:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install --constraint src/rocm_rl/lock.txt packaging pydantic pyyaml
      - id: list
        env:
          FILTER: ${{ inputs.job_filter }}
          PYTHONPATH: src
        run: |
          jobs=$(python -m rocm_rl suite jobs --json --filter "$FILTER")
          echo "jobs=$jobs" >>"$GITHUB_OUTPUT"

  serve:
    name: ${{ matrix.job }}${{ inputs.suffix }}
    needs: registry
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.registry.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 300
    container:
      image: ${{ inputs.image }}-${{ matrix.family }}
      options: --device /dev/kfd --device /dev/dri --group-add video --shm-size 32g --security-opt seccomp=unconfined
      volumes:
        - ${{ vars.ROCM_RL_VOLUME || 'rocm-rl' }}:/kept
    env:
      HF_HOME: /kept/huggingface
      ROCM_RL_HISTORY: /kept/history${{ inputs.suffix }}
      JOB: ${{ matrix.job }}
    steps:
      - uses: actions/checkout@v5
      - run: bash scripts/setup.sh
      - name: Accuracy, which gates, and then perf, which does not
        run: .venv/bin/nox -s nightly_rocm -- "$JOB" --require-gpu
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.job }}${{ inputs.suffix }}
          path: runs/
