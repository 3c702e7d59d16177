"""Measure where an iteration's time goes, for the `perf/` metrics."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rocm_rl.models.parameters import FORWARD_SHARE, training_flops
from rocm_rl.plan.model import Run
from rocm_rl.rollout.sample import Metrics, Sample


class Timings:
    """The seconds of each phase of the current iteration, and the tokens that it trained on.

    `engines_idle` always means the seconds that the engines have been idle since the job began.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.start_iteration(0)

    def start_iteration(self, engines_idle: float) -> None:
        """Forget the previous iteration, and start the clock."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = time.monotonic()
        self._engines_idle_at_start = engines_idle
        # Each sample's total length and response length.
        self._trained_lengths: list[tuple[int, int]] = []
        self._forward_only_lengths: list[tuple[int, int]] = []

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the block's duration to the phase of that name."""
        started = time.monotonic()
        yield
        self.seconds[name] += time.monotonic() - started

    def count_trained(self, samples: list[Sample]) -> None:
        for sample in samples:
            lengths = (len(sample.tokens), sample.response_length)
            if sample.forward_only:
                self._forward_only_lengths.append(lengths)
            else:
                self._trained_lengths.append(lengths)

    def _throughput(self, training_seconds: float) -> Metrics:
        shape = self.run.shape
        flops = training_flops(shape, self._trained_lengths)
        flops += FORWARD_SHARE * training_flops(shape, self._forward_only_lengths)
        gpus = len(self.run.placement.trainer)
        tflops = flops / training_seconds / gpus / 1e12
        tokens = sum(length for length, _ in self._trained_lengths + self._forward_only_lengths)
        metrics = {
            "perf/actor_train_tok_per_s": tokens / training_seconds,
            "perf/actor_train_tflops": tflops,
        }
        if self.run.peak_tflops:
            metrics["perf/actor_train_mfu"] = tflops / self.run.peak_tflops
        return metrics

    def metrics(self, rollout_id: int, engines_idle: float) -> Metrics:
        total = time.monotonic() - self._started
        metrics: Metrics = {"perf/step": rollout_id, "perf/step_time": total}
        training = self.seconds["actor_train"]
        waiting = total - self.seconds["train"]
        if not training and "critic" not in self.seconds:  # --debug-rollout-only
            metrics["perf/rollout_time"] = self.seconds["rollout"]
            return metrics

        metrics["perf/train_wait_time"] = waiting
        metrics["perf/wait_time_ratio"] = waiting / total
        metrics["perf/engine_idle_time"] = engines_idle - self._engines_idle_at_start
        if training:
            metrics |= self._throughput(training)
        for name, seconds in self.seconds.items():
            metrics[f"perf/{name}_time"] = seconds
        return metrics
