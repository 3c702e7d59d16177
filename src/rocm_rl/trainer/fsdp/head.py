"""Compute log-probs from a model's hidden states, without ever holding a batch's logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rocm_rl.models.pretrained import trunk_of
from rocm_rl.trainer.model.head import candidate_log_probs, token_log_probs

# The model's own head keeps several fp32 copies of its logits, so it gets smaller chunks.
OWN_HEAD_CHUNK_DIVISOR = 8


class ChunkedHead:
    """Our head, for a model whose logits are its hidden states times one matrix."""

    def __init__(self, model: Any, chunk_logits: int) -> None:
        self.model = model
        self.chunk_logits = chunk_logits

    def log_probs(
        self, hidden: Tensor, targets: Tensor, temperature: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Return each target's log-prob and each row's entropy."""
        weight = self.model.get_output_embeddings().weight
        return token_log_probs(hidden, weight, targets, temperature, None, self.chunk_logits)

    def candidate_log_probs(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the log-probs, at temperature 1, of [rows, k] tokens."""
        weight = self.model.get_output_embeddings().weight
        return candidate_log_probs(hidden, weight, candidates, None, self.chunk_logits)


class OwnHead:
    """The model's own head, with its bias, scale or soft-capping, on a few rows at a time.

    Those steps are in the model's `forward`. So that is called, with the trunk replaced by a
    function that returns the rows as an `output_class`.
    """

    def __init__(self, model: Any, chunk_logits: int, output_class: Callable[..., Any]) -> None:
        self.model = model
        self.output_class = output_class
        vocab_size = model.config.get_text_config().vocab_size
        self.chunk_rows = max(1, chunk_logits // OWN_HEAD_CHUNK_DIVISOR // vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        trunk = trunk_of(self.model)
        trunk.forward = lambda *args, **kwargs: self.output_class(last_hidden_state=hidden[None])
        try:
            unread_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
            return self.model(input_ids=unread_ids, use_cache=False).logits[0].float()
        finally:
            del trunk.forward

    def _score_chunk(self, hidden: Tensor, tokens: Tensor, temperatures: Tensor) -> Tensor:
        log_probs = (self.logits(hidden) / temperatures).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1, keepdim=True)
        return torch.cat([log_probs.gather(1, tokens), entropy], dim=1)

    def _score(self, hidden: Tensor, tokens: Tensor, temperature: Tensor | float) -> Tensor:
        """Return [rows, k + 1]: the log-probs of [rows, k] tokens, and then the entropy."""
        temperatures = temperature * hidden.new_ones(len(hidden), 1, dtype=torch.float32)
        chunks = [x.split(self.chunk_rows) for x in (hidden, tokens.long(), temperatures)]
        score_chunk = partial(checkpoint, self._score_chunk, use_reentrant=False)
        return torch.cat([score_chunk(*chunk) for chunk in zip(*chunks, strict=True)])

    def log_probs(
        self, hidden: Tensor, targets: Tensor, temperature: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        log_probs, entropy = self._score(hidden, targets[:, None], temperature).unbind(1)
        return log_probs, entropy

    def candidate_log_probs(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        return self._score(hidden, candidates, temperature=1.0)[:, :-1]
