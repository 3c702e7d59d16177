"""A rollout function whose evaluation samples wait until the file that $GATE names exists."""

import asyncio
import os
from pathlib import Path


async def rollout(sample, context):
    while sample.evaluation and not Path(os.environ["GATE"]).exists():
        await asyncio.sleep(0.02)
    await context.generate(sample)
    return [sample]


def reward(sample):
    return float(sample.index % 3)
