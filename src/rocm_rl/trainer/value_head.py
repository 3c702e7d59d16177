"""The critic's head, which is the same on every backend and under every parallel layout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "value_head"  # among the critic's gradients


class ValueHead(nn.Module):
    """Maps each final hidden state to one value.

    Its first values are near 0. With Miles' standard deviation of 0.02, those of SmolLM2-135M have
    ten times the variance of its rewards, and that noise is in every advantage.
    """

    def __init__(self, hidden_size: int, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(1, hidden_size, generator=generator) / hidden_size
        self.weight = nn.Parameter(weight.to(dtype))
        self.bias = nn.Parameter(torch.zeros(1, dtype=dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the values in fp32, since an advantage is a small difference between them."""
        return F.linear(hidden.float(), self.weight.float(), self.bias.float())[..., 0]
