"""What the engines sampled, and the check that a sample trains on nothing else."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rocm_rl.rollout.sample import Sample

TAIL = 8  # tokens by which a context is looked up before it is compared whole


@dataclass(frozen=True)
class Sampled:
    """One turn, as an engine wrote it."""

    context: int  # the hash of the tokens before it
    tokens: np.ndarray
    log_probs: np.ndarray
    versions: np.ndarray
    routes: np.ndarray | None  # of the context and the turn


def _key(tokens: Sequence[int], length: int) -> tuple[int, ...]:
    return (length, *tokens[max(0, length - TAIL) : length])


class Ledger:
    def __init__(self, keeps_routes: bool = False) -> None:
        """`keeps_routes` is for samples that someone else puts together."""
        self.keeps_routes = keeps_routes
        self._by_tokens: dict[tuple[int, ...], list[Sampled]] = defaultdict(list)
        self._by_text: dict[int, list[Sampled]] = defaultdict(list)
        self._lengths: set[int] = set()

    def add(self, turn: Sample, text: str | None = None) -> None:
        """`turn` is a sample of one turn. `text` is its prompt, where a plug-in gave it as text."""
        if not turn.response_length:
            return
        context = turn.prompt_tokens
        sampled = Sampled(
            context=hash(tuple(context)),
            tokens=np.array(turn.response_tokens),
            log_probs=turn.rollout_log_probs,
            versions=turn.weight_versions,
            routes=turn.routed_experts if self.keeps_routes else None,
        )
        self._by_tokens[_key(context, len(context))].append(sampled)
        self._lengths.add(len(context))
        if text is not None and turn.routed_experts is None:  # routes hold only for the very same tokens
            self._by_text[hash(text)].append(sampled)

    def forget_before(self, version: int) -> None:
        tables: tuple[dict, ...] = (self._by_tokens, self._by_text)
        for table in tables:
            for key in list(table):
                table[key] = [sampled for sampled in table[key] if sampled.versions[0] >= version]
                if not table[key]:
                    del table[key]

    def after_tokens(self, tokens: list[int], place: int) -> list[Sampled]:
        found = self._by_tokens.get(_key(tokens, place), []) if place in self._lengths else []
        context = hash(tuple(tokens[:place])) if found else None
        return [sampled for sampled in found if sampled.context == context]

    def after_text(self, tokens: list[int], place: int, decode: Callable[[list[int]], str]) -> list[Sampled]:
        return self._by_text.get(hash(decode(tokens[:place])), []) if self._by_text else []


def _shared_length(sampled: Sampled, tokens: list[int], place: int) -> int:
    own = np.array(tokens[place : place + len(sampled.tokens)])
    differing = np.flatnonzero(own != sampled.tokens[: len(own)])
    return int(differing[0]) if len(differing) else len(own)


def _turns_in(
    sample: Sample, ledgers: list[Ledger], decode: Callable[[list[int]], str]
) -> Iterator[tuple[int, int, Sampled]]:
    """Each sampled turn that the response holds, whole or its beginning: its place in the tokens, and its length."""
    tokens = sample.tokens
    start = place = len(tokens) - sample.response_length
    mask = sample.loss_mask.tolist()
    while place < len(tokens):
        found = [sampled for ledger in ledgers for sampled in ledger.after_tokens(tokens, place)]
        if not found and mask[place - start] and (place == start or not mask[place - start - 1]):
            found = [sampled for ledger in ledgers for sampled in ledger.after_text(tokens, place, decode)]
        lengths = [_shared_length(sampled, tokens, place) for sampled in found]
        longest = max(lengths, default=0)
        if longest:
            newest = max(index for index, length in enumerate(lengths) if length == longest)
            yield place, longest, found[newest]
        place += longest or 1


def audit(sample: Sample, ledgers: list[Ledger], decode: Callable[[list[int]], str]) -> int:
    """Mask each trained token that no engine sampled after the tokens before it. Returns how many there were.

    The sampled tokens get the engine's own log-probs, weight versions and routes, whatever the sample said.
    """
    start = len(sample.tokens) - sample.response_length
    proven = np.zeros(sample.response_length, bool)
    sample.rollout_log_probs = np.zeros(sample.response_length, np.float32)
    versions = np.full(sample.response_length, -1, np.int32)
    for place, length, sampled in _turns_in(sample, ledgers, decode):
        span = slice(place - start, place - start + length)
        proven[span] = True
        sample.rollout_log_probs[span] = sampled.log_probs[:length]
        versions[span] = sampled.versions[:length]
        if sampled.routes is not None:
            known = sampled.routes[:0] if sample.routed_experts is None else sample.routed_experts
            sample.routed_experts = np.concatenate([known, sampled.routes[len(known) : place + length - 1]])
    if proven.any():  # a token that was not sampled takes the version of the turn before it
        sample.weight_versions = np.maximum.accumulate(np.where(proven, versions, versions[proven][0]))
    unsampled = (sample.loss_mask > 0) & ~proven
    sample.loss_mask = np.where(unsampled, 0, sample.loss_mask).astype(np.int8)
    return int(unsampled.sum())
