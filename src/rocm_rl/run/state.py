"""The loop's state says how far a run has come."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class LoopState:
    """Counts rollouts from the start of training, including those before a resume."""

    trained_rollouts: int
    saved_rollouts: int  # as of the latest checkpoint
    weight_version: int  # of the engines: the number of rollouts that their weights were trained on
    # The actor has made some of a rollout's optimizer steps, but not all. It cannot be saved then.
    is_mid_rollout: bool = False

    @classmethod
    def starting_at(cls, first_rollout: int) -> "LoopState":
        return cls(
            trained_rollouts=first_rollout,
            saved_rollouts=first_rollout,
            weight_version=first_rollout,
        )
