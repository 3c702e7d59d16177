"""Measure how far the engine's and the trainer's log-probs are from the reference model's."""

from dataclasses import dataclass

import numpy as np

from rocm_rl.qualify.parity.observe import Observed
from rocm_rl.qualify.parity.reference import ReferenceModel, TokenScores

FP32_NOISE = 2e-4  # times 1 + the mean size of the log-probs
BF16_MARGIN = 3  # times the reference model's own distance from fp32 when it runs in bf16
FP8_MARGIN = 3  # the same, when it also has FP8's rounding
NAN_ERROR = 99  # what a NaN counts as
# The three code paths that give log-probs, and the side that each belongs to.
SIDE_OF_PATH = {"decode": "engine", "prefill": "engine", "trainer": "trainer"}
LogProbs = list[np.ndarray]  # one array for each sample


@dataclass(frozen=True)
class Bf16Results:
    """The reference model's results in bf16, which show how much rounding alone changes."""

    scores: list[TokenScores]
    outputs: dict[str, np.ndarray]


def token_errors(actual: LogProbs, expected: LogProbs) -> list[np.ndarray]:
    """Return each token's absolute error. Arrays of different lengths are aligned at their ends."""
    errors = []
    for actual_row, expected_row in zip(actual, expected, strict=True):
        length = min(len(actual_row), len(expected_row))
        error = abs(actual_row[-length:] - expected_row[-length:])
        errors.append(np.nan_to_num(error, nan=NAN_ERROR))
    return errors


def mean_gap(actual: LogProbs, expected: LogProbs) -> float:
    return float(np.concatenate(token_errors(actual, expected)).mean())


class Comparison:
    """Each path's gap to the fp32 reference model, and the gap that rounding would explain."""

    def __init__(
        self,
        observed: Observed,
        reference: ReferenceModel,
        temperature: float,
        bf16: Bf16Results | None,
        fp8_scores: list[TokenScores] | None = None,
    ) -> None:
        """`fp8_scores` are the reference model's with FP8's rounding, if the engine has that."""
        self.observed = observed
        self.reference = reference
        self.temperature = temperature
        self.bf16 = bf16
        self.fp8_scores = fp8_scores
        self.scores = self.reference_scores()
        self.gaps = {path: self.gap(path, self.scores) for path in SIDE_OF_PATH}
        self.bounds = {path: self._rounding_bound(path) for path in SIDE_OF_PATH}
        self.wrong_paths = [path for path, gap in self.gaps.items() if gap > self.bounds[path]]

    def reference_scores(self, count: int | None = None) -> list[TokenScores]:
        """Score the first `count` samples with the reference model as it is now."""
        samples = self.observed.samples[:count]
        return [self.reference.scores(sample.tokens, self.temperature) for sample in samples]

    def actual(self, path: str) -> LogProbs:
        return getattr(self.observed, path)

    def expected(self, path: str, scores: list[TokenScores], untempered: bool = False) -> LogProbs:
        """Return what the path should give for the samples that `scores` covers."""
        untempered = untempered or path == "prefill"  # a prefill always scores at temperature 1
        rows = []
        for score, actual in zip(scores, self.actual(path), strict=False):
            log_probs = score.untempered_log_probs if untempered else score.log_probs
            rows.append(log_probs[-len(actual) :])
        return rows

    def gap(self, path: str, scores: list[TokenScores], untempered: bool = False) -> float:
        actual = self.actual(path)[: len(scores)]
        return mean_gap(actual, self.expected(path, scores, untempered))

    def _rounding_bound(self, path: str) -> float:
        expected = self.expected(path, self.scores)
        mean_size = float(abs(np.concatenate(expected)).mean())
        fp32_noise = FP32_NOISE * (1 + mean_size)
        if self.fp8_scores and SIDE_OF_PATH[path] == "engine":
            fp8_gap = mean_gap(self.expected(path, self.fp8_scores), expected)
            return 10 * fp32_noise + FP8_MARGIN * fp8_gap
        if not self.bf16:
            return fp32_noise
        bf16_gap = mean_gap(self.expected(path, self.bf16.scores), expected)
        return 10 * fp32_noise + BF16_MARGIN * bf16_gap
