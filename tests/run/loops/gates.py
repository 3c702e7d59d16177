"""A rollout function and an algorithm with which a test decides when each group finishes.

They talk to the test through files in the folder that $GATES names. Rollout N's first group waits
for `end-N`, and its other groups for `start-N`. Any training pass makes the file `trained`.
"""

import asyncio
import os
from pathlib import Path

import rocm_rl

GROUPS = 4  # in a rollout


async def rollout(sample, context):
    rollout_id, position = divmod(sample.group_index, GROUPS)
    gate = f"start-{rollout_id}" if position else f"end-{rollout_id}"
    while not Path(os.environ["GATES"], gate).exists():
        await asyncio.sleep(0.02)
    await context.generate(sample)
    return [sample]


def reward(sample):
    if sample.index % 13 == 5:
        raise ValueError("A failed sample changes the denominator of the loss.")
    return float(sample.index % 3)


class Announcing(rocm_rl.GRPO):
    def loss(self, tokens):
        Path(os.environ["GATES"], "trained").touch()
        return super().loss(tokens)
