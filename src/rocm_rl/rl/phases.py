"""The phases of a round: generate, train, save, push, evaluate."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rocm_rl.config.parameters import active_parameters
from rocm_rl.plan.model import Run
from rocm_rl.rl.advantages import set_advantages, token_weights
from rocm_rl.rl.checkers import Checkers
from rocm_rl.rl.data import Prompts
from rocm_rl.rl.metrics import eval_metrics, flatten, rollout_metrics
from rocm_rl.rl.roles import Recorder, Roles
from rocm_rl.rl.sample import Group, Metrics, Sample
from rocm_rl.rl.sampler import Sampler

PROBE_TOKENS = 128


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


class Phases:
    def __init__(self, run: Run, inputs: Inputs, roles: Roles, checkers: Checkers, recorder: Recorder) -> None:
        self.run, self.settings, self.inputs = run, run.settings, inputs
        self.roles, self.checkers, self.recorder = roles, checkers, recorder
        self._seconds: Metrics = defaultdict(float)
        self._round_started = time.monotonic()
        self._tokens = 0

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[f"perf/{name}_time"] += time.monotonic() - started

    def _position(self, rollout_id: int) -> int:
        done = rollout_id - self.inputs.first_rollout
        return self.inputs.prompts_used + done * self.settings.rollout.rollout_batch_size

    def generate(self, rollout_id: int) -> Rollout:
        """Runs beside the other phases in an asynchronous loop, so it changes nothing here."""
        started, rollout, sampler = time.monotonic(), self.settings.rollout, self.inputs.sampler
        seed = rollout.rollout_seed if self.settings.data.rollout_shuffle else None
        prompts = self.inputs.prompts.take(self._position(rollout_id), rollout.rollout_batch_size, seed)
        with self.recorder.progress(f"rollout {rollout_id}", len(prompts)) as advance:
            groups = sampler.sample(
                self.roles.engines, prompts, rollout.n_samples_per_prompt, sampler.training, advance
            )
        return Rollout(groups, time.monotonic() - started)

    def _score(self, samples: list[Sample]) -> None:
        with self._timed("log_probs"):
            for sample, (log_probs, entropy) in zip(samples, self.roles.score(samples), strict=True):
                sample.log_probs, sample.entropy = log_probs, entropy

    def train(self, rollout_id: int, rollout: Rollout) -> None:
        algorithm, size = self.settings.algorithm, self.settings.step_samples
        samples = flatten(rollout.groups)
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        self._seconds["perf/rollout_time"] = rollout.seconds
        self._tokens = sum(len(sample.tokens) for sample in samples)
        with self._timed("train"), self.recorder.progress(f"training {rollout_id}", 2 * len(batches)) as advance:
            self.roles.hand_to_trainer()
            for batch in batches:  # in the very micro-batches of the steps, so that the first ratio is exactly 1
                self._score(batch)
                if algorithm.needs_reference:
                    with self._timed("ref_log_probs"):
                        for sample, (log_probs, _) in zip(batch, self.roles.score(batch, reference=True), strict=True):
                            sample.ref_log_probs = log_probs
                advance()
            set_advantages(rollout.groups, algorithm)
            self._report_rollout(rollout_id, rollout.groups)
            for batch in batches:
                for sample, weight in zip(batch, token_weights(batch, algorithm.calculate_per_token_loss), strict=True):
                    sample.token_weight = weight
                with self._timed("actor_train"):
                    metrics = self.roles.step(batch)
                self.recorder.log(metrics)
                self.checkers.step(metrics, first_of_rollout=batch is batches[0])
                advance()

    def _report_rollout(self, rollout_id: int, groups: list[Group]) -> None:
        per_token = self.settings.algorithm.calculate_per_token_loss
        metrics = rollout_metrics(groups, per_token, self.settings.tracking.log_passrate)
        staleness = rollout_id - metrics["rollout/weight_version"]
        self.recorder.log({"rollout/step": rollout_id, "rollout/staleness": staleness, **metrics})
        fresh = [sample for sample in flatten(groups) if sample.completion.weight_version == rollout_id]
        self.checkers.rollout(groups, metrics, fresh, untrained=rollout_id == 0)

    def save(self, rollout_id: int) -> None:
        with self._timed("save"), self.recorder.progress("saving"):
            self.roles.save(rollout_id, self._position(rollout_id + 1))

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
        # Matrix products alone, forward and backward, for each GPU.
        tflops = (
            6 * active_parameters(self.run.shape) * self._tokens / training / len(self.run.placement.trainer) / 1e12
        )
        metrics = {
            "perf/step": rollout_id,
            "perf/step_time": total,
            "perf/train_wait_time": waiting,
            "perf/wait_time_ratio": waiting / total,
            "perf/actor_train_tok_per_s": self._tokens / training,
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
