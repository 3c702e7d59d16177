"""Forecast how long a job's step takes. Start at `step.py`, which adds up the phases.

Everything here is arithmetic on the model's shape, the lengths of the responses and the GPU's
rates. One forecast takes well under a millisecond, because the layout search makes thousands.
"""
