"""Divide one optimizer step's samples among the data-parallel ranks and their micro-batches.

`partition` gives each rank a shard of the samples, and `pack` cuts a shard into micro-batches.
A sample is named by its index, and `lengths` has each sample's number of tokens.
"""

import math
from collections.abc import Iterable

import numpy as np

from rocm_rl.config.settings import BatchingSettings
from rocm_rl.rollout.sample import Sample

Indices = list[list[int]]  # for each micro-batch of one rank, the indices of its samples


def schedule_samples(
    samples: list[Sample], ranks: int, batching: BatchingSettings, budget: int | None
) -> list[Indices]:
    """Schedule the samples with a backward pass, then the others in micro-batches of their own."""
    with_backward = [index for index, sample in enumerate(samples) if not sample.forward_only]
    forward_only = [index for index, sample in enumerate(samples) if sample.forward_only]

    schedules: list[Indices] = [[] for _ in range(ranks)]
    for subset in (with_backward, forward_only):
        lengths = [len(samples[index].tokens) for index in subset]
        subset_schedules = schedule(lengths, ranks, batching, budget)
        for rank, micro_batches in enumerate(subset_schedules):
            for positions in micro_batches:
                # `schedule` has numbered the samples by their positions in the subset.
                indices = [subset[position] for position in positions]
                schedules[rank].append(indices)
    return schedules


def schedule(
    lengths: list[int], ranks: int, batching: BatchingSettings, budget: int | None
) -> list[Indices]:
    """Return the sample indices by rank and micro-batch. `budget` limits a micro-batch's tokens.

    All ranks get the same number of micro-batches, since their experts exchange tokens.
    """
    shards = partition(lengths, ranks, balance=batching.balance_data)
    if not (batching.use_dynamic_batch_size and budget):
        return [_split_evenly(shard, batching.micro_batch_size) for shard in shards]

    padded = batching.qkv_format == "bshd"
    schedules = [pack(shard, lengths, budget, padded) for shard in shards]
    count = max(len(micro_batches) for micro_batches in schedules)
    for micro_batches in schedules:
        while len(micro_batches) < count:
            _halve_largest(micro_batches)
    return schedules


def partition(lengths: list[int], ranks: int, balance: bool) -> list[list[int]]:
    """Give each rank the same number of samples.

    With `balance`, the longest remaining sample goes to the rank with the fewest tokens.
    """
    indices = range(len(lengths))
    if not balance:
        return [list(indices[rank::ranks]) for rank in range(ranks)]

    samples_per_rank = math.ceil(len(lengths) / ranks)
    shards: list[list[int]] = [[] for _ in range(ranks)]
    token_counts = [0] * ranks
    ranks_with_room = list(range(ranks))
    for index in _longest_first(indices, lengths):
        lightest = min(ranks_with_room, key=lambda rank: token_counts[rank])
        shards[lightest].append(index)
        token_counts[lightest] += lengths[index]
        if len(shards[lightest]) == samples_per_rank:
            ranks_with_room.remove(lightest)
    return shards


def pack(shard: list[int], lengths: list[int], budget: int, padded: bool) -> Indices:
    """Put each sample, the longest first, into the first micro-batch that has room for it.

    A sample over the budget goes alone.
    """
    micro_batches: Indices = []
    token_counts: list[int] = []
    for index in _longest_first(shard, lengths):
        for number, micro_batch in enumerate(micro_batches):
            # Padded, a sample takes as many tokens as the first and longest one.
            cost = lengths[micro_batch[0]] if padded else lengths[index]
            if token_counts[number] + cost <= budget:
                micro_batch.append(index)
                token_counts[number] += cost
                break
        else:  # none has room
            micro_batches.append([index])
            token_counts.append(lengths[index])
    return micro_batches


def mark_forward_only(batch: list[Sample], multiple: int) -> None:
    """Mark the samples whose advantage is 0, and which therefore need no backward pass."""
    has_gradient = [bool(np.any(sample.advantage)) for sample in batch]
    with_backward = set(select_for_backward(has_gradient, multiple))
    for index, sample in enumerate(batch):
        sample.forward_only = index not in with_backward


def select_for_backward(has_gradient: list[bool], multiple: int) -> list[int]:
    """Return the indices of the samples that have a gradient.

    Samples without one are added until the count is divisible by `multiple`, and is not zero.
    """
    indices = range(len(has_gradient))
    with_gradient = [index for index in indices if has_gradient[index]]
    without_gradient = [index for index in indices if not has_gradient[index]]
    rounded_up = math.ceil(len(with_gradient) / multiple) * multiple
    count = max(rounded_up, multiple)
    candidates = with_gradient + without_gradient
    return sorted(candidates[:count])


def _longest_first(indices: Iterable[int], lengths: list[int]) -> list[int]:
    return sorted(indices, key=lambda index: -lengths[index])


def _split_evenly(shard: list[int], size: int) -> Indices:
    return [shard[start : start + size] for start in range(0, len(shard), size)]


def _halve_largest(micro_batches: Indices) -> None:
    """Move every second sample of the micro-batch with the most samples into a new one."""
    largest = max(micro_batches, key=len)
    micro_batches.append(largest[1::2])
    del largest[1::2]
