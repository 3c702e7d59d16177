"""Work out where a resumed job continues in its data, and how many rollouts its epochs take."""

import math
from dataclasses import dataclass

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.data.dataset import row_order
from rocm_rl.rollout.snapshot import Cursor, Snapshot


@dataclass(frozen=True)
class RowOrder:
    """The order in which a job takes its rows."""

    num_rows: int
    shuffle_seed: int | None

    def of_epoch(self, epoch: int) -> dict[int, int]:
        """Return the epoch's rows by prompt index. That index keeps counting across epochs."""
        rows = list(range(self.num_rows))
        if self.shuffle_seed is not None:
            rows = row_order(self.num_rows, self.shuffle_seed, epoch)
        return dict(enumerate(rows, start=epoch * self.num_rows))


def in_new_order(saved: Snapshot, old: RowOrder, new: RowOrder) -> Snapshot:
    """Return a position from which the epoch's untrained rows come in the new order."""
    cursor = saved.as_prompts().cursor
    end_of_epoch = math.ceil(cursor.position / old.num_rows) * old.num_rows
    untrained_indices = {*cursor.returned, *range(cursor.position, end_of_epoch)}
    epochs = {index // old.num_rows for index in untrained_indices}

    queue = []
    for epoch in sorted(epochs):
        old_rows = old.of_epoch(epoch)
        untrained_rows = {old_rows[index] for index in untrained_indices if index in old_rows}
        for index, row in new.of_epoch(epoch).items():
            if row in untrained_rows:
                queue.append(index)
    return Snapshot(Cursor(position=end_of_epoch, returned=queue))


def rows_to_train(settings: Settings, num_rows: int) -> int | None:
    """Return how many rows --num-epoch asks for, or None if --num-rollout sets the job's length."""
    rollout = settings.rollout
    if rollout.num_rollout:
        return None
    total = (rollout.num_epoch or 0) * num_rows
    if total < rollout.rollout_batch_size:
        raise UsageError(
            f"--num-epoch {rollout.num_epoch} of {num_rows} prompts "
            "does not fill one --rollout-batch-size."
        )
    return total


def total_rollouts(settings: Settings, num_rows: int, rollouts_done: int, rows_done: int) -> int:
    """Return the job's number of rollouts, with enough left for every untrained row."""
    total_rows = rows_to_train(settings, num_rows)
    if total_rows is None:
        return settings.num_rollouts
    rows_left = max(0, total_rows - rows_done)
    return rollouts_done + math.ceil(rows_left / settings.rollout.rollout_batch_size)
