"""Admit only as many episodes as the engines' KV pools can keep cached.

An episode that waits for a tool has no request, but its next turn needs its cached prefix. If too
many take turns, they evict each other's prefixes, and each turn prefills its whole context again.

    first turn --> waiting --an engine has room, or too little work--> admitted --> ended
                      ^                                                   |
                      +---------- the older episodes have grown ----------+

An episode waits only between turns, so no token is lost or drawn again. An engine that has nothing
to do always takes a turn, so episodes that wait for slow tools, or for each other, block nobody.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.sample import Sample

# Shares of an engine's KV pool. The rest lets turns grow, and holds the prefixes of ended episodes.
ADMIT_SHARE = 0.75  # episodes are admitted while all contexts stay below this
KEEP_SHARE = 0.85  # the youngest lose their places above this
BUSY_SHARE = 0.4  # if running turns hold less, a larger batch gains more than its prefill costs
# After this time a turn is sent in any case. Agents' HTTP clients give up after 600 s by default.
MAX_WAIT_SECONDS = 300.0
REVIEW_SECONDS = 0.05


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Place:
    """One episode's claim on the KV pool of the engine that `affinity` names."""

    affinity: Affinity
    prompt: np.ndarray = field(default_factory=lambda: np.empty(0))  # of its first turn
    tokens: int = 0  # in its context
    is_admitted: bool = False
    running_turns: int = 0
    waiting_turns: list[asyncio.Event] = field(default_factory=list)
    _shared: tuple[np.ndarray | None, int] = (None, 0)  # another prompt, and the common length

    def shared_tokens(self, other: "Place") -> int:
        """Return the length of the prefix that an engine caches once for both episodes."""
        if self._shared[0] is not other.prompt:
            self._shared = other.prompt, _common_length(self.prompt, other.prompt)
        return min(self._shared[1], self.tokens)


class _Budget:
    """Adds up the contexts of one engine's episodes."""

    def __init__(self, pool_tokens: int) -> None:
        self.pool_tokens = pool_tokens
        self.places: list[Place] = []
        self.tokens = 0
        self.running_tokens = 0

    def _tokens_with(self, place: Place) -> int:
        # The episodes of a group start one after the other, so the last one shares the most.
        shared = place.shared_tokens(self.places[-1]) if self.places else 0
        return self.tokens + place.tokens - shared

    def can_keep(self, place: Place) -> bool:
        return not self.places or self._tokens_with(place) <= KEEP_SHARE * self.pool_tokens

    def can_admit(self, place: Place) -> bool:
        return self._tokens_with(place) <= ADMIT_SHARE * self.pool_tokens

    def lacks_work(self) -> bool:
        return self.running_tokens < BUSY_SHARE * self.pool_tokens

    def add(self, place: Place) -> None:
        self.tokens = self._tokens_with(place)
        self.places.append(place)


class Admission:
    """Decides which episodes may send turns, and to which engine."""

    def __init__(self, kv_pools: Sequence[int] = ()) -> None:
        """`kv_pools` has the tokens that each engine's pool holds. Without it no episode waits."""
        self._kv_pools = kv_pools
        self._places: dict[Affinity, Place] = {}  # the oldest first
        self._next_review: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def episode(self, affinity: Affinity) -> Iterator[None]:
        """Count the turns that have this affinity as one episode, until the block ends."""
        if self._kv_pools:
            self._places[affinity] = Place(affinity)
        try:
            yield
        finally:
            self._places.pop(affinity, None)

    @contextlib.asynccontextmanager
    async def turn(self, turn: Sample, affinity: Affinity) -> AsyncIterator[None]:
        """Wait until the episode is admitted. The caller generates the turn inside this block."""
        place = self._places.get(affinity)
        if place is None:
            yield
            return
        if not len(place.prompt):
            place.prompt = np.array(turn.tokens, np.int32)
        place.tokens = len(turn.tokens)
        if not place.is_admitted:
            await self._wait(place)
        place.running_turns += 1
        try:
            yield
        finally:
            place.running_turns -= 1
            place.tokens = len(turn.tokens)

    async def _wait(self, place: Place) -> None:
        may_start = asyncio.Event()
        place.waiting_turns.append(may_start)
        self._schedule_review(0)
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(may_start.wait(), MAX_WAIT_SECONDS)
        finally:
            place.waiting_turns.remove(may_start)

    def _schedule_review(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._next_review:
            if self._next_review.when() <= loop.time() + seconds:
                return
            self._next_review.cancel()
        self._next_review = loop.call_later(seconds, self._review)

    def _review(self) -> None:
        self._next_review = None
        budgets = [_Budget(tokens) for tokens in self._kv_pools]
        self._keep_places(budgets)
        self._admit_waiting(budgets)
        if self._places:
            self._schedule_review(REVIEW_SECONDS)

    def _keep_places(self, budgets: list[_Budget]) -> None:
        """Count the admitted episodes, and take the place of those that no longer fit."""
        for place in self._places.values():
            budget = budgets[place.affinity.engine or 0]
            place.is_admitted = place.is_admitted and budget.can_keep(place)
            if place.is_admitted:
                budget.add(place)
            if place.running_turns:
                budget.running_tokens += place.tokens

    def _admit_waiting(self, budgets: list[_Budget]) -> None:
        """Admit the waiting episodes, the oldest first."""
        for place in self._places.values():
            if place.is_admitted or not place.waiting_turns:
                continue
            engine = _choose_engine(place, budgets)
            if engine is None:
                return
            budgets[engine].add(place)
            budgets[engine].running_tokens += place.tokens
            place.affinity.engine = engine
            place.is_admitted = True
            for may_start in place.waiting_turns:
                may_start.set()


def _choose_engine(place: Place, budgets: list[_Budget]) -> int | None:
    """Return an engine with room for the episode, or else one that lacks work, or else None."""
    engines = [engine for engine, budget in enumerate(budgets) if budget.can_admit(place)]
    if not engines:
        engines = [engine for engine, budget in enumerate(budgets) if budget.lacks_work()]
    if place.affinity.engine in engines:  # it may still have the prefix
        return place.affinity.engine
    return min(engines, key=lambda engine: len(budgets[engine].places), default=None)
