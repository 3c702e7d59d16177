"""What travels between the caller's process and the job's."""

from dataclasses import dataclass
from typing import Any

from rocm_rl.rollout.sample import Sample

REMOTE_REWARD = "rocm_rl.api.child.callers_reward"


@dataclass(frozen=True)
class RewardRequest:
    number: int
    args: Any
    sample: Sample


@dataclass(frozen=True)
class RewardReply:
    number: int
    value: Any = None
    failure: str | None = None  # the user's traceback
