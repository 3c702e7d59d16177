"""Admit only as many episodes as the engines' KV pools can keep cached.

An episode that waits for a tool has no request, but its next turn needs its cached prefix. If too
many take turns, they evict each other's prefixes, and each turn prefills its whole context again.

    first turn --> waiting --an engine has room, or too little work--> admitted --> ended
                      ^                                                   |
                      +---------- the older episodes have grown ----------+

An episode waits only between turns, so no token is lost or drawn again. An engine with few running
turns admits an episode even without room. So episodes that wait for slow tools, or for each other,
block nobody.

Every `REVIEW_SECONDS`, `Admission._review` adds up the contexts again and makes both transitions.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rocm_rl.models.vision.image import images_key
from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.sample import Sample

# Shares of an engine's KV pool. The rest lets turns grow, and holds the prefixes of ended episodes.
ADMIT_SHARE = 0.75  # episodes are admitted while all contexts stay below this
KEEP_SHARE = 0.85  # above this, the youngest episodes must wait again before their next turn
# While the running turns hold less than this, a larger batch is worth the evictions that it causes.
BUSY_SHARE = 0.4
# After this time a turn is sent in any case. Agents' HTTP clients give up after 600 s by default.
MAX_WAIT_SECONDS = 300.0
REVIEW_SECONDS = 0.05


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Claim:
    """One episode's claim on the KV pool of the engine that `affinity` names."""

    affinity: Affinity
    prompt: np.ndarray = field(default_factory=lambda: np.empty(0))  # of its first turn
    tokens: int = 0  # in its context
    is_admitted: bool = False
    running_turns: int = 0
    waiting_turns: list[asyncio.Event] = field(default_factory=list)
    # The latest comparison of prompts is remembered, since each review repeats it.
    _compared_prompt: np.ndarray | None = None
    _common_tokens: int = 0

    def shared_tokens(self, other: "Claim") -> int:
        """Return the length of the prefix that an engine caches once for both episodes."""
        if self._compared_prompt is not other.prompt:
            self._compared_prompt = other.prompt
            self._common_tokens = _common_length(self.prompt, other.prompt)
        return min(self._common_tokens, self.tokens)


class _Budget:
    """Adds up the contexts of one engine's episodes."""

    def __init__(self, pool_tokens: int) -> None:
        self.pool_tokens = pool_tokens
        self.claims: list[Claim] = []
        self.tokens = 0  # of the admitted episodes
        self.running_tokens = 0  # of the episodes that are generating a turn now

    def _tokens_with(self, claim: Claim) -> int:
        """Return the total if this episode were added. A shared prompt counts once."""
        # The episodes of a group start one after the other, so the last one shares the most.
        shared = claim.shared_tokens(self.claims[-1]) if self.claims else 0
        return self.tokens + claim.tokens - shared

    def can_keep(self, claim: Claim) -> bool:
        return not self.claims or self._tokens_with(claim) <= KEEP_SHARE * self.pool_tokens

    def can_admit(self, claim: Claim) -> bool:
        return self._tokens_with(claim) <= ADMIT_SHARE * self.pool_tokens

    def lacks_work(self) -> bool:
        return self.running_tokens < BUSY_SHARE * self.pool_tokens

    def add(self, claim: Claim) -> None:
        self.tokens = self._tokens_with(claim)
        self.claims.append(claim)


class Admission:
    """Decides which episodes may send turns, and to which engine."""

    def __init__(self, kv_pools: Sequence[int] = ()) -> None:
        """`kv_pools` has the tokens that each engine's pool holds. Without it no episode waits."""
        self._kv_pools = kv_pools
        self._claims: dict[Affinity, Claim] = {}  # the oldest first
        self._next_review: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def episode(self, affinity: Affinity) -> Iterator[None]:
        """Count the turns that have this affinity as one episode, until the block ends."""
        if self._kv_pools:
            self._claims[affinity] = Claim(affinity)
        try:
            yield
        finally:
            self._claims.pop(affinity, None)

    @contextlib.asynccontextmanager
    async def turn(self, turn: Sample, affinity: Affinity) -> AsyncIterator[None]:
        """Wait until the episode is admitted. The caller generates the turn inside this block."""
        claim = self._claims.get(affinity)
        if claim is None:
            yield
            return
        if not len(claim.prompt):
            claim.prompt = np.array(turn.tokens, np.int32)
            if turn.images:  # an engine shares no prefix between prompts with other images
                claim.prompt[0] = hash(images_key(turn.images)) % (1 << 31)
        claim.tokens = len(turn.tokens)
        if not claim.is_admitted:
            await self._wait(claim)
        claim.running_turns += 1
        try:
            yield
        finally:
            claim.running_turns -= 1
            claim.tokens = len(turn.tokens)

    async def _wait(self, claim: Claim) -> None:
        may_start = asyncio.Event()
        claim.waiting_turns.append(may_start)
        self._schedule_review(0)
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(may_start.wait(), MAX_WAIT_SECONDS)
        finally:
            claim.waiting_turns.remove(may_start)

    def _schedule_review(self, seconds: float) -> None:
        """Have a review run within this time."""
        loop = asyncio.get_running_loop()
        if self._next_review:
            if self._next_review.when() <= loop.time() + seconds:
                return
            self._next_review.cancel()
        self._next_review = loop.call_later(seconds, self._review)

    def _review(self) -> None:
        self._next_review = None
        budgets = [_Budget(tokens) for tokens in self._kv_pools]
        self._recount_admitted(budgets)
        self._admit_waiting(budgets)
        if self._claims:
            self._schedule_review(REVIEW_SECONDS)

    def _recount_admitted(self, budgets: list[_Budget]) -> None:
        """Add up the admitted episodes, the oldest first, and suspend those that no longer fit."""
        for claim in self._claims.values():
            budget = budgets[claim.affinity.engine or 0]  # it is None before the first turn
            claim.is_admitted = claim.is_admitted and budget.can_keep(claim)
            if claim.is_admitted:
                budget.add(claim)
            if claim.running_turns:
                budget.running_tokens += claim.tokens

    def _admit_waiting(self, budgets: list[_Budget]) -> None:
        """Admit the waiting episodes, the oldest first."""
        for claim in self._claims.values():
            if claim.is_admitted or not claim.waiting_turns:
                continue
            engine = _choose_engine(claim, budgets)
            if engine is None:
                return
            budgets[engine].add(claim)
            budgets[engine].running_tokens += claim.tokens
            claim.affinity.engine = engine
            claim.is_admitted = True
            for may_start in claim.waiting_turns:
                may_start.set()


def _choose_engine(claim: Claim, budgets: list[_Budget]) -> int | None:
    """Return an engine with room for the episode, or else one that lacks work, or else None."""
    engines = [engine for engine, budget in enumerate(budgets) if budget.can_admit(claim)]
    if not engines:
        engines = [engine for engine, budget in enumerate(budgets) if budget.lacks_work()]
    if claim.affinity.engine in engines:  # it may still have the prefix
        return claim.affinity.engine
    return min(engines, key=lambda engine: len(budgets[engine].claims), default=None)
