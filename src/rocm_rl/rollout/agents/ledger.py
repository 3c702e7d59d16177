"""A record of every turn that the engines sampled, by the tokens that came before the turn."""

import hashlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rocm_rl.models.vision.image import images_key
from rocm_rl.rollout.sample import Sample

KEY_TOKENS = 8  # a prompt is looked up by its last tokens, and only then compared in full
RECENT_CONVERSATIONS = 8  # how many a ledger can continue without hashing them again


@dataclass(frozen=True, eq=False)
class SampledTurn:
    """One turn, exactly as an engine generated it."""

    prompt_digest: bytes  # of all tokens before the turn
    images_key: str  # of the images among them
    tokens: np.ndarray
    log_probs: np.ndarray
    temperatures: np.ndarray
    versions: np.ndarray
    routes: np.ndarray | None  # the routed experts of prompt and turn, from `routes_start` on
    routes_start: int
    previous: "SampledTurn | None" = field(repr=False)  # the turn that has the earlier routes

    def routes_between(self, start: int, stop: int) -> np.ndarray:
        """Return the routes of these positions, which count from the start of the prompt."""
        pieces = []
        turn: SampledTurn | None = self
        while turn and turn.routes is not None:
            local_start = max(0, start - turn.routes_start)
            local_stop = max(0, stop - turn.routes_start)
            pieces.append(turn.routes[local_start:local_stop])
            if start >= turn.routes_start:
                break
            turn = turn.previous
        return np.concatenate(pieces[::-1])


class HashedPrefix:
    """The start of a token sequence. It only grows, so that each token is hashed only once."""

    def __init__(self) -> None:
        self.last_turn: SampledTurn | None = None
        self._tokens: list[int] = []
        self._hash = hashlib.blake2b(digest_size=16)

    def grow(self, tokens: list[int], length: int) -> bytes:
        """Extend the prefix to the first `length` of these tokens, and return their digest."""
        added = tokens[len(self._tokens) : length]
        self._tokens += added
        self._hash.update(array("q", added))
        return self._hash.digest()

    def is_prefix_of(self, tokens: list[int], length: int) -> bool:
        """Return whether the first `length` of these tokens start with this prefix."""
        size = len(self._tokens)
        if size > length or _lookup_key(tokens, size) != _lookup_key(self._tokens, size):
            return False
        return tokens[:size] == self._tokens


def _lookup_key(tokens: Sequence[int], length: int) -> tuple[int, ...]:
    start = max(0, length - KEY_TOKENS)
    return (length, *tokens[start:length])


class Ledger:
    """Records sampled turns, so that the audit can find them again in a finished sample."""

    def __init__(self, keeps_routes: bool = False) -> None:
        """`keeps_routes` is for plug-ins, which build their samples without the routed experts."""
        self.keeps_routes = keeps_routes
        self._by_tokens: dict[tuple[int, ...], list[SampledTurn]] = defaultdict(list)
        self._by_text: dict[int, list[SampledTurn]] = defaultdict(list)
        self._prompt_lengths: set[int] = set()
        self._recent: deque[HashedPrefix] = deque(maxlen=RECENT_CONVERSATIONS)

    def add(self, turn: Sample, text: str | None = None) -> None:
        """Record a sample of one turn. `text` is its prompt, if a plug-in sent that as text."""
        if not turn.response_length:
            return
        prompt_length = len(turn.tokens) - turn.response_length
        prefix = self._conversation_of(turn.tokens, prompt_length)

        # Keep only the routes that the conversation's previous turn does not have.
        previous = prefix.last_turn
        routes = turn.routed_experts if self.keeps_routes else None
        routes_start = 0
        if routes is not None and previous and previous.routes is not None:
            routes_start = previous.routes_start + len(previous.routes)
            routes = routes[routes_start:].copy()  # a view would keep the whole array alive

        sampled = SampledTurn(
            prompt_digest=prefix.grow(turn.tokens, prompt_length),
            images_key=images_key(turn.images),
            tokens=np.array(turn.response_tokens),
            log_probs=turn.rollout_log_probs,
            temperatures=turn.temperatures_or(np.nan),
            versions=turn.weight_versions,
            routes=routes,
            routes_start=routes_start,
            previous=previous if routes_start else None,
        )
        # Leave out the last token: the template may replace the turn's stop token.
        prefix.grow(turn.tokens, len(turn.tokens) - 1)
        prefix.last_turn = sampled

        self._by_tokens[_lookup_key(turn.tokens, prompt_length)].append(sampled)
        self._prompt_lengths.add(prompt_length)
        # The same text may have other tokens, and routes are only valid for the very same tokens.
        if text is not None and turn.routed_experts is None:
            self._by_text[hash(text)].append(sampled)

    def _conversation_of(self, tokens: list[int], length: int) -> HashedPrefix:
        """Return the recent conversation that the first `length` tokens continue, or a new one."""
        for prefix in self._recent:
            if prefix.is_prefix_of(tokens, length):
                self._recent.remove(prefix)
                break
        else:
            prefix = HashedPrefix()
        self._recent.appendleft(prefix)
        return prefix

    def forget_before(self, version: int) -> None:
        """Drop the turns that began under weights older than `version`."""
        self._recent.clear()
        tables: tuple[dict, ...] = (self._by_tokens, self._by_text)
        for table in tables:
            for key in list(table):
                table[key] = [turn for turn in table[key] if turn.versions[0] >= version]
                if not table[key]:
                    del table[key]

    def turns_after_tokens(
        self, tokens: list[int], position: int, prefix: HashedPrefix
    ) -> list[SampledTurn]:
        """Return the turns whose prompt was `tokens[:position]`. `prefix` may grow up to there."""
        if position not in self._prompt_lengths:
            return []
        candidates = self._by_tokens.get(_lookup_key(tokens, position))
        if not candidates:
            return []
        digest = prefix.grow(tokens, position)
        return [turn for turn in candidates if turn.prompt_digest == digest]

    def turns_after_text(
        self, tokens: list[int], position: int, decode: Callable[[list[int]], str]
    ) -> list[SampledTurn]:
        """Return the turns whose prompt was sent as the text of `tokens[:position]`."""
        if not self._by_text:
            return []
        text = decode(tokens[:position])
        return self._by_text.get(hash(text), [])
