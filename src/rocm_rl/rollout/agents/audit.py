"""Check that a sample trains only on tokens that an engine sampled, and mask all others."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from rocm_rl.models.vision.image import images_before, images_key
from rocm_rl.rollout.agents.ledger import HashedPrefix, Ledger, SampledTurn
from rocm_rl.rollout.sample import Sample

Decode = Callable[[list[int]], str]


def audit(sample: Sample, ledgers: list[Ledger], decode: Decode) -> int:
    """Mask each trained token that no engine sampled after the same prefix. Return their number.

    The sampled tokens get the engine's own log-probs, temperatures, weight versions and routes,
    whatever the sample held before.
    """
    response_length = sample.response_length
    prompt_length = len(sample.tokens) - response_length
    was_sampled = np.zeros(response_length, bool)
    log_probs = np.zeros(response_length, np.float32)
    temperatures = np.full(response_length, np.nan, np.float32)
    versions = np.full(response_length, -1, np.int32)
    routes = [] if sample.routed_experts is None else [sample.routed_experts]
    routed_length = sum(map(len, routes))

    for position, length, turn in _find_turns(sample, ledgers, decode):
        start = position - prompt_length
        span = slice(start, start + length)
        was_sampled[span] = True
        log_probs[span] = turn.log_probs[:length]
        temperatures[span] = turn.temperatures[:length]
        versions[span] = turn.versions[:length]
        if turn.routes is not None:
            new_routes = turn.routes_between(routed_length, position + length - 1)
            routes.append(new_routes)
            routed_length += len(new_routes)

    sample.rollout_log_probs = log_probs
    sample.temperatures = temperatures
    if routes:
        sample.routed_experts = np.concatenate(routes)
    if was_sampled.any():
        # A token that was not sampled takes the version of the turn before it.
        first_version = versions[was_sampled][0]
        versions = np.where(was_sampled, versions, first_version)
        sample.weight_versions = np.maximum.accumulate(versions)

    unsampled = (sample.loss_mask > 0) & ~was_sampled
    sample.loss_mask = np.where(unsampled, 0, sample.loss_mask).astype(np.int8)
    return int(unsampled.sum())


def _find_turns(
    sample: Sample, ledgers: list[Ledger], decode: Decode
) -> Iterator[tuple[int, int, SampledTurn]]:
    """Yield each sampled turn in the response: its position, the matching length, and the turn.

    The response may hold only the beginning of a turn.
    """
    tokens = sample.tokens
    position = len(tokens) - sample.response_length
    mask = [0] * position + sample.loss_mask.tolist()
    run_starts = np.flatnonzero(np.diff(mask, prepend=0) > 0).tolist()
    prefix = HashedPrefix()
    while position < len(tokens):
        candidates = []
        for ledger in ledgers:
            candidates += ledger.turns_after_tokens(tokens, position, prefix)
        starts_trained_run = mask[position] and not mask[position - 1]
        if not candidates and starts_trained_run:
            for ledger in ledgers:
                candidates += ledger.turns_after_text(tokens, position, decode)

        best_turn = None
        best_length = 1
        for turn in candidates:
            if turn.images_key != images_key(images_before(sample.images, position)):
                continue
            length = _matching_length(turn, tokens, position)
            if length >= best_length:  # of two equal matches, the later turn wins
                best_turn = turn
                best_length = length
        if best_turn:
            yield position, best_length, best_turn

        # A turn that a grammar interrupted is recorded in pieces. A longer match with another turn
        # must not skip the start of the next piece.
        next_run = bisect_right(run_starts, position)
        position += best_length
        if next_run < len(run_starts):
            position = min(position, run_starts[next_run])


def _matching_length(turn: SampledTurn, tokens: list[int], position: int) -> int:
    """Return how many of the turn's first tokens are in `tokens` at this position."""
    in_sample = np.array(tokens[position : position + len(turn.tokens)])
    mismatches = np.flatnonzero(in_sample != turn.tokens[: len(in_sample)])
    if len(mismatches):
        return int(mismatches[0])
    return len(in_sample)
