"""A distribution of response lengths."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from statistics import NormalDist

ASSUMED_SPREAD = 0.8  # the standard deviation of a length's logarithm
QUANTILES = 512  # that stand for a log-normal distribution


class Lengths:
    """Responses of these lengths are equally likely. Each follows a prompt of `prompt` tokens."""

    def __init__(self, responses: Iterable[float], prompt: float) -> None:
        self.prompt = prompt
        self.responses = sorted(responses)
        self._sums = [0.0, *accumulate(self.responses)]
        self._square_sums = [0.0, *accumulate(length**2 for length in self.responses)]
        self.mean, self.mean_square = self.moments_up_to(self.responses[-1])

    def moments_up_to(self, limit: float) -> tuple[float, float]:
        """Return the mean and the mean square of the lengths, if they were cut at `limit`."""
        count = len(self.responses)
        shorter = bisect_right(self.responses, limit)
        cut = count - shorter
        mean = (self._sums[shorter] + cut * limit) / count
        mean_square = (self._square_sums[shorter] + cut * limit**2) / count
        return mean, mean_square

    def longest_of(self, samples: float) -> float:
        """Return the expected length of the longest of so many responses."""
        # This is exact for an exponential tail, whose longest of n is ln(n) + 0.577 means.
        share_longer = 0.56 / (samples + 0.5)
        index = int((1 - share_longer) * len(self.responses))
        return max(self.mean, self.responses[index])

    @property
    def median(self) -> float:
        return self.responses[len(self.responses) // 2]

    @property
    def mean_sample(self) -> float:
        return self.prompt + self.mean

    @property
    def mean_square_sample(self) -> float:
        return self.prompt**2 + 2 * self.prompt * self.mean + self.mean_square

    @property
    def mean_context(self) -> float:
        """The context of a running request, averaged over all decode steps."""
        return self.prompt + self.mean_square / (2 * self.mean)


@lru_cache(maxsize=64)
def log_normal(mean: float, limit: float, prompt: float, spread: float = ASSUMED_SPREAD) -> Lengths:
    """Return log-normal lengths that have this mean after they are cut at `limit`."""
    normal = NormalDist(sigma=spread)
    factors = [math.exp(normal.inv_cdf((index + 0.5) / QUANTILES)) for index in range(QUANTILES)]
    uncut = Lengths(factors, prompt)

    # Bisect for the median. At the upper bound even the shortest response reaches the limit.
    low, high = 0.0, limit / factors[0]
    for _ in range(50):
        median = (low + high) / 2
        mean_factor, _ = uncut.moments_up_to(limit / median)
        if median * mean_factor < mean:
            low = median
        else:
            high = median
    return Lengths((min(limit, high * factor) for factor in factors), prompt)
