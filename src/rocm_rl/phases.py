"""The phases of a round: generate, train, save, push, evaluate."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rocm_rl.algorithms.advantages import set_advantages, token_weights
from rocm_rl.checks.checkers import Checkers
from rocm_rl.config.parameters import training_flops
from rocm_rl.data.prompts import Prompts
from rocm_rl.errors import EngineDied, Terminated
from rocm_rl.plan.model import Run
from rocm_rl.rollout.metrics import eval_metrics, flatten, rollout_metrics
from rocm_rl.rollout.roles import Recorder, Roles
from rocm_rl.rollout.sample import Group, Metrics, Sample, Scores
from rocm_rl.rollout.sampler import Sampler
from rocm_rl.trainer.batching import worth_training

T = TypeVar("T")
PROBE_TOKENS = 128
MOST_WAVES = 10  # of over-sampled prompts, for one rollout


@dataclass(frozen=True)
class Inputs:
    prompts: Prompts
    eval_sets: dict[str, Prompts]
    sampler: Sampler
    first_rollout: int = 0
    prompts_used: int = 0  # before the first rollout


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    seconds: float


def _keep(samples: list[Sample], scores: Scores) -> None:
    for sample, (log_probs, entropy) in zip(samples, scores, strict=True):
        sample.log_probs, sample.entropy = log_probs, entropy


class Phases:
    def __init__(
        self,
        run: Run,
        inputs: Inputs,
        roles: Roles,
        checkers: Checkers,
        recorder: Recorder,
        terminated: Callable[[], bool],
    ) -> None:
        self.terminated = terminated
        self.trained = self._saved = inputs.first_rollout  # rounds
        self.run, self.settings, self.inputs = run, run.settings, inputs
        self.roles, self.checkers, self.recorder = roles, checkers, recorder
        self._seconds: Metrics = defaultdict(float)
        self._round_started = time.monotonic()
        self._lengths: list[tuple[int, int]] = []  # of each trained sample, and of its response
        self._positions = {inputs.first_rollout: inputs.prompts_used}  # rollout -> prompts used before it

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[f"perf/{name}_time"] += time.monotonic() - started

    def generate(self, rollout_id: int) -> Rollout:
        """Runs beside the other phases in an asynchronous loop. It changes only the next rollout's position."""
        started, rollout, sampler = time.monotonic(), self.settings.rollout, self.inputs.sampler
        seed = rollout.rollout_seed if self.settings.data.rollout_shuffle else None
        position, wave, wanted = self._positions[rollout_id], self.settings.started_prompts, rollout.rollout_batch_size
        groups: list[Group] = []
        with self.recorder.progress(f"rollout {rollout_id}", wanted) as advance:
            for waves_left in reversed(range(MOST_WAVES)):
                prompts, position = self.inputs.prompts.take(position, wave, seed), position + wave
                asked = self.roles.engines, prompts, rollout.n_samples_per_prompt
                if wave == wanted and not rollout.dynamic_sampling_filter_path:
                    groups = sampler.sample(*asked, sampler.training, advance)
                    break
                passed, refused = sampler.sample_until(*asked, wanted - len(groups), advance)
                if len(groups := groups + passed) == wanted:
                    break
                if not waves_left:
                    self.recorder.warn(f"Too few groups of {MOST_WAVES} waves passed the filter. Refused ones fill up.")
                    groups += refused[: wanted - len(groups)]
        self._positions[rollout_id + 1] = position
        return Rollout(groups, time.monotonic() - started)

    def _score(self, samples: list[Sample]) -> None:
        with self._timed("log_probs"):
            _keep(samples, self.roles.score(samples))

    def _trained(self, batch: list[Sample]) -> list[Sample]:
        """Token weights are those of the whole batch, so leaving idle samples out changes no gradient."""
        per_token, batching = self.settings.algorithm.calculate_per_token_loss, self.settings.batching
        for sample, weight in zip(batch, token_weights(batch, per_token), strict=True):
            sample.token_weight = weight
        if not self.settings.skips_idle_samples:
            return batch
        replicas = len(self.run.placement.trainer) // self.settings.parallel.model_ranks
        unit = replicas * (1 if batching.use_dynamic_batch_size else batching.micro_batch_size)
        return [batch[index] for index in worth_training([sample.advantage for sample in batch], unit)]

    def train(self, rollout_id: int, rollout: Rollout) -> None:
        algorithm, size, scores_first = self.settings.algorithm, self.settings.step_samples, self.settings.scores_first
        set_advantages(rollout.groups, algorithm)
        samples = flatten(rollout.groups)
        batches = [self._trained(samples[start : start + size]) for start in range(0, len(samples), size)]
        self._seconds["perf/rollout_time"] = rollout.seconds
        self._lengths = [(len(sample.tokens), sample.response_length) for sample in flatten(batches)]
        with self._timed("train"), self.recorder.progress(f"training {rollout_id}", 2 * len(batches)) as advance:
            self.roles.hand_to_trainer()
            for batch in batches:  # in the very micro-batches of the steps, so that the first ratio is exactly 1
                if scores_first:
                    self._score(batch)
                if algorithm.needs_reference:
                    with self._timed("ref_log_probs"):
                        for sample, (log_probs, _) in zip(batch, self.roles.score(batch, reference=True), strict=True):
                            sample.ref_log_probs = log_probs
                advance()
            if scores_first:
                set_advantages(rollout.groups, algorithm)  # again, now that a KL penalty can be taken off
                self._report_rollout(rollout_id, rollout.groups)
            for batch in batches:
                with self._timed("actor_train"):
                    metrics, scores = self.roles.step(batch)
                if not scores_first:
                    _keep(batch, scores)
                    self._report_rollout(rollout_id, rollout.groups)
                self.recorder.log(metrics)
                self.checkers.step(metrics, first_of_rollout=batch is batches[0])
                advance()

        self.trained = rollout_id + 1

    def surviving(self, work: Callable[[], T]) -> T:
        """For work on the engines. When the last of them dies, a push replaces them, and it goes on."""
        while True:
            try:
                return work()
            except EngineDied:
                self.push(self.trained)

    def obey_termination(self) -> None:
        if not self.terminated():
            return
        if self._saved < self.trained:
            self.roles.abandon_engines()
            self.save(self.trained - 1)
        saved = f"Iteration {self.trained - 1} is saved; --load resumes it." if self.trained else "Nothing was trained."
        raise Terminated(f"Stopped by SIGTERM. {saved}")

    def _report_rollout(self, rollout_id: int, groups: list[Group]) -> None:
        per_token = self.settings.algorithm.calculate_per_token_loss
        metrics = rollout_metrics(groups, per_token, self.settings.tracking.log_passrate)
        staleness = rollout_id - metrics["rollout/weight_version"]
        self.recorder.log({"rollout/step": rollout_id, "rollout/staleness": staleness, **metrics})
        self.recorder.keep(rollout_id, groups[0])
        fresh = [sample for sample in flatten(groups) if sample.completion.weight_version == rollout_id]
        self.checkers.rollout(groups, metrics, fresh, untrained=rollout_id == 0)

    def save(self, rollout_id: int) -> None:
        with self._timed("save"), self.recorder.progress("saving"):
            self.roles.save(rollout_id, self._positions[rollout_id + 1])
        self._saved = rollout_id + 1

    def push(self, version: int) -> None:
        with self._timed("update_weights"), self.recorder.progress("pushing weights"):
            self.checkers.push(self.roles.push(version), version)
        self.recorder.log({"weights/step": version, "weights/weight_version": version})

    def evaluate(self, rollout_id: int) -> None:
        sampler, count = self.inputs.sampler, self.settings.evaluation.n_samples_per_eval_prompt
        metrics: Metrics = {}
        for name, prompts in self.inputs.eval_sets.items():
            with self._timed("eval"), self.recorder.progress(f"evaluating {name}", len(prompts)) as advance:
                groups = sampler.sample(
                    self.roles.engines, prompts.take(0, len(prompts)), count, sampler.evaluation, advance
                )
            metrics |= eval_metrics(name, groups, self.settings.tracking.log_passrate)
        self.recorder.log({"eval/step": rollout_id, **metrics})
        self.checkers.evaluation(metrics)

    def start_round(self) -> None:
        self._round_started, self._seconds = time.monotonic(), defaultdict(float)

    def end_round(self, rollout_id: int) -> None:
        total, training = time.monotonic() - self._round_started, self._seconds["perf/actor_train_time"]
        waiting = total - self._seconds["perf/train_time"]
        tokens = sum(length for length, _ in self._lengths)
        tflops = training_flops(self.run.shape, self._lengths) / training / len(self.run.placement.trainer) / 1e12
        metrics = {
            "perf/step": rollout_id,
            "perf/step_time": total,
            "perf/train_wait_time": waiting,
            "perf/wait_time_ratio": waiting / total,
            "perf/actor_train_tok_per_s": tokens / training,
            "perf/actor_train_tflops": tflops,
        }
        if self.run.peak_tflops:
            metrics["perf/actor_train_mfu"] = tflops / self.run.peak_tflops
        self.recorder.log(metrics | self._seconds)

    def finish(self) -> None:
        """A short run may train on nothing that was sampled after a push, so sample and score once more."""
        if self.checkers.probes_last_push:
            sampler, size = self.inputs.sampler, self.settings.step_samples
            count = min(size, self.settings.rollout.n_samples_per_prompt)
            sampling = sampler.shortened(PROBE_TOKENS)
            with self.recorder.progress("checking the last push"):
                prompts = self.inputs.prompts.take(0, -(-size // count))
                samples = flatten(sampler.sample(self.roles.engines, prompts, count, sampling, lambda: None))[:size]
                self.roles.hand_to_trainer()
                self._score(samples)
            self.checkers.gap("log_prob_gap_after_push", samples)
        self.checkers.finish()
