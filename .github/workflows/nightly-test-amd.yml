name: Nightly AMD, ROCm 7.0

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:
    inputs:
      job_filter:
        description: Jobs to run, separated by commas. `rocm-rl suite jobs` lists them.
        default: all

permissions:
  contents: read

jobs:
  serving:
    uses: ./.github/workflows/serving-jobs.yml
    with:
      image: lmsysorg/sglang:v0.5.17-rocm700
      suffix: ""
      job_filter: ${{ inputs.job_filter || 'all' }}

  check-all-jobs:
    if: always()
    needs: serving
    runs-on: ubuntu-latest
    steps:
      - name: Every chosen job passed
        env:
          RESULT: ${{ needs.serving.result }}
        run: test "$RESULT" = success
