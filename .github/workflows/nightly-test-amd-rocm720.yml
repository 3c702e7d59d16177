name: Nightly AMD, ROCm 7.2

on:
  schedule:
    - cron: "0 14 * * *"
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
      image: lmsysorg/sglang:v0.5.17-rocm720
      suffix: "-rocm720"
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
