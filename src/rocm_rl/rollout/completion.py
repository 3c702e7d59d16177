"""The requests that rollouts send to the engines, and the completions that come back."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rocm_rl.models.vision.image import PlacedImages

GREEDY_BELOW = 1e-6  # SGLang treats a lower temperature as 0


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of a request."""

    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stop_token_ids: tuple[int, ...]
    stop: tuple[str, ...] = ()  # stop strings. Engines have no tokenizer, so `Sampler` finds them
    top_log_probs: int = 0  # how many of the likeliest tokens to return at each position
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what to add to their logits

    @property
    def log_prob_temperature(self) -> float:
        """Return the temperature of the engine's log-probs, which is 1 for greedy sampling."""
        if self.temperature >= GREEDY_BELOW:
            return self.temperature
        return 1.0


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    sampling: Sampling
    images: PlacedImages = ()


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine generated for one request.

    They all come from the same weights, unless the request was frozen during a weight update.
    """

    tokens: list[int]
    log_probs: list[float]  # of the logits divided by the temperature
    truncated: bool
    weight_version: int  # the number of trained rollouts in the oldest weights that were used
    # Counts of speculative decoding:
    verify_passes: int = 0
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    # The routed experts of every token but the last. The request's own tokens are included.
    experts: np.ndarray | None = None
    aborted: str | None = None  # the reason, if the request was aborted
    top: np.ndarray | None = None  # [tokens, top_log_probs, 2]: a log-prob and its token
    cached_tokens: int = 0  # of the request's own, which the engine did not have to prefill
    may_move: bool = False  # its engine was interrupted, so that it can continue on an idle one


@dataclass(eq=False)
class Affinity:
    """Remembers the engine that has a prompt cached, so that later requests prefer it."""

    engine: int | None = None
    is_loose: bool = False  # the next request goes to a less busy engine, if there is one


class Engines(Protocol):
    """What rollouts need of the pool of engines."""

    async def generate(self, requests: list[Request], affinity: Affinity) -> list[Completion]:
        """Send the requests to one engine, as one batch."""

    async def abort_all(self) -> None:
        """Make every request return the tokens that it has so far, and leave the engines idle."""

    def require_progress(self) -> None:
        """Raise if requests are stuck: `EngineDied` if no engine is left. Any thread may call."""
