"""Make a `Plan` from flags, a host and the fault catalogue, without importing torch or Ray.

Start with build.py, which calls each step in order, and with model.py, which defines the `Plan`.
layout.py evaluates one way to run a job: its placement, its memory and its problems. search/ picks
the best one, and tuning.py its micro-batch. rules.py has the rules that need the model; those that
need only settings are in config/settings/. rehearsal.py shrinks a job to its miniature. foreign.py
and serve.py plan an SGLang server, or another framework's job.
"""
