"""Time GRPO on one GPU, in rocm-rl and in its peers. Run `python -m benchmarks --help`.

A workload is a job that every side does alike. A side is a framework with its settings.

    workloads.py   the workloads. Start here
    gsm8k.py       the prompts and the reward of the learning workload
    job.py         one run of one side, and the files that it writes
    ours.py        the sides of `rocm-rl train`. `hooks.py` has the functions that it loads
    peers/         TRL and verl, each in a Python environment of its own
    figures.py     from a run's steps to its figures
    results.py     the JSON file that collects all runs. `chart.py` draws it

The peers import `workloads.py`, `gsm8k.py` and `job.py`, which need only the standard library.
"""
