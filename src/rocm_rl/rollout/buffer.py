"""The buffer holds the groups that a streaming run has started and not yet trained.

    cursor --start--> generating --graded--> ready --take--> in training --mark_trained--> gone
             ^            |                           ^
             |            +--discard (the filter)     |
             |                                        |
    GENERATION WAITS FOR THE TRAINER         THE TRAINER WAITS FOR GENERATION
    while the buffer holds as many groups    while too few groups are ready, or while taking them
    as can be trained within the bound       would leave an older group past its bound

The bound is --max-staleness: a group that starts under weights of version v must be trained by
rollout v + max_staleness. No group is dropped to keep it, since that would favour short responses.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

from rocm_rl.models.vision.image import images_key
from rocm_rl.rollout.sample import Group
from rocm_rl.rollout.snapshot import Cursor, Entry, Snapshot, stored_fields


def _copy_group(group: Group) -> Group:
    # The loss mask is the only array that is changed in place.
    return [replace(sample, loss_mask=copy.copy(sample.loss_mask)) for sample in group]


def _has_same_prompts(saved: Entry, fresh: Group) -> bool:
    if saved.images_key != images_key(fresh[0].images):
        return False
    saved_prompts = [sample.prompt_tokens for sample in saved.samples]
    return saved_prompts == [sample.tokens for sample in fresh]


class Buffer:
    """Decides when a group may start, and which groups are trained next."""

    def __init__(
        self,
        group_at: Callable[[int], Group],
        batch_size: int,
        max_staleness: int,
        first_rollout: int,
    ) -> None:
        """`group_at` makes a new group from a prompt's index. A rollout has `batch_size` groups."""
        self.group_at = group_at
        self.batch_size = batch_size
        self.max_staleness = max_staleness
        self.next_rollout = first_rollout  # the next one to be trained
        self.cursor = Cursor()
        self.entries: list[Entry] = []  # the oldest first
        self._in_training: list[Entry] = []

    def has_room(self, version: int) -> bool:
        """Return whether one more group, started under these weights, would meet its bound."""
        last_allowed_rollout = version + self.max_staleness
        rollouts_left = last_allowed_rollout - self.next_rollout + 1
        return len(self.entries) < rollouts_left * self.batch_size

    def start(self, version: int) -> Entry:
        """Add the next prompt's group, to be generated under these weights."""
        index = self.cursor.draw()
        group = self.group_at(index)
        entry = Entry(index, group, version, images_key=images_key(group[0].images))
        self.entries.append(entry)
        return entry

    def discard(self, entry: Entry) -> None:
        self.entries.remove(entry)

    def take(self) -> list[Group] | None:
        """Return the oldest ready groups, or None if the trainer must wait.

        They stay in the buffer until `mark_trained`.
        """
        ready = [entry for entry in self.entries if entry.ready]
        batch = ready[: self.batch_size]
        if len(batch) < self.batch_size:
            return None
        for position, entry in enumerate(self._entries_except(batch)):
            earliest_rollout = self.next_rollout + 1 + position // self.batch_size
            if earliest_rollout > entry.version + self.max_staleness:
                return None
        self._in_training = batch
        # Training changes its samples, and a checkpoint may still need these as they are.
        return [_copy_group(entry.samples) for entry in batch]

    def mark_trained(self) -> None:
        self.entries = self._entries_except(self._in_training)
        self._in_training = []
        self.next_rollout += 1

    def _entries_except(self, entries: list[Entry]) -> list[Entry]:
        excluded = set(entries)
        return [entry for entry in self.entries if entry not in excluded]

    def snapshot(self) -> Snapshot:
        entries = [replace(entry, samples=_copy_group(entry.samples)) for entry in self.entries]
        return Snapshot(self.cursor.copy(), entries)

    def restore(self, saved: Snapshot) -> None:
        """Take over a checkpoint's groups.

        A group that this job's data, sizes or bound no longer allow starts again from its prompt.
        A group with a failed reward is not ready, so that it is graded again.
        """
        restarted = []
        for entry in saved.entries:
            fresh = self.group_at(entry.index)
            if not _has_same_prompts(entry, fresh) or not self.has_room(entry.version):
                restarted.append(entry.index)
                continue
            samples = [
                replace(fresh_sample, **stored_fields(saved_sample))
                for fresh_sample, saved_sample in zip(fresh, entry.samples, strict=True)
            ]
            has_failures = any(sample.status == "failed" for sample in samples)
            is_ready = entry.ready and not has_failures
            self.entries.append(replace(entry, samples=samples, ready=is_ready))
        self.cursor = Cursor(saved.cursor.position, restarted + saved.cursor.returned)
