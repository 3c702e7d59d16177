"""Deal one optimizer step's samples to data-parallel ranks and their micro-batches."""

from rocm_rl.config.settings import Batching

MicroBatches = list[list[int]]


def deal(lengths: list[int], ranks: int, balance: bool) -> list[list[int]]:
    """Equal counts; with `balance`, the longest remaining sample goes to the rank with the fewest tokens."""
    if not balance:
        return [list(range(rank, len(lengths), ranks)) for rank in range(ranks)]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        rank = min((rank for rank in range(ranks) if len(hands[rank]) * ranks < len(lengths)), key=tokens.__getitem__)
        hands[rank].append(index)
        tokens[rank] += lengths[index]
    return hands


def worth_training(advantages: list[float], unit: int) -> list[int]:
    """The samples with a gradient, and as few others as make their number a multiple of `unit` above zero."""
    order = sorted(range(len(advantages)), key=lambda index: not advantages[index])
    return sorted(order[: max(1, -(-sum(map(bool, advantages)) // unit)) * unit])


def pack(hand: list[int], lengths: list[int], budget: int, padded: bool) -> MicroBatches:
    """First fit, longest first. A sample over the budget goes alone."""
    batches: MicroBatches = []
    used: list[int] = []
    for index in sorted(hand, key=lambda index: -lengths[index]):
        for place, batch in enumerate(batches):
            cost = lengths[batch[0] if padded else index]
            if used[place] + cost <= budget:
                batch.append(index)
                used[place] += cost
                break
        else:
            batches.append([index])
            used.append(lengths[index])
    return batches


def schedule(lengths: list[int], ranks: int, batching: Batching, budget: int | None) -> list[MicroBatches]:
    """Sample indices by rank and micro-batch. All ranks get as many micro-batches, since experts exchange tokens."""
    hands = deal(lengths, ranks, batching.balance_data)
    if not (batching.use_dynamic_batch_size and budget):
        size = batching.micro_batch_size
        return [[hand[start : start + size] for start in range(0, len(hand), size)] for hand in hands]
    schedules = [pack(hand, lengths, budget, batching.qkv_format == "bshd") for hand in hands]
    count = max(map(len, schedules))
    for batches in schedules:
        while len(batches) < count:
            largest = max(batches, key=len)
            batches.append(largest[1::2])
            del largest[1::2]
    return schedules
