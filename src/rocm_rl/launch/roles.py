"""Trainer and engines together: starting them, handing memory over, and pushing weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocm_rl.checks.record import CheckRecord
from rocm_rl.cluster.calls import Calls, Site, as_finished
from rocm_rl.cluster.watchdog import Watchdog
from rocm_rl.config.sglang_versions import has_update_sessions
from rocm_rl.engine.pool import Engines
from rocm_rl.errors import RunError
from rocm_rl.launch.inputs import Sources
from rocm_rl.plan.model import Run
from rocm_rl.report.screen import Screen
from rocm_rl.rollout.sample import Metrics, Sample, Scores
from rocm_rl.trainer.group import Trainers
from rocm_rl.weight_sync.verification import WeightChecks


class ClusterRoles:
    def __init__(self, run: Run, sources: Sources, group: Any, logs: Path, checks: CheckRecord, screen: Screen) -> None:
        self.run, self.sources, self.checks, self.screen = run, sources, checks, screen
        self.site = Site(run, group, logs, Watchdog(run.settings.resources.phase_timeout))
        self.trainers, self.engines, self.engine_restarts = Trainers(self.site), Engines(self.site), 0
        self.weight_checks = WeightChecks(run, self.trainers, self.engines, checks)
        self._version: int | None = None  # of the weights in the engines
        self._attention: str | None = None
        self._shelve = sources.save_is_taken and not run.settings.checkpoints.overwrite_checkpoints
        self._trainer_asleep = self._engines_released = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Loading and compiling show no progress for a long time."""
        self.site.watchdog.seconds = self.run.settings.resources.start_timeout
        yield
        self.site.watchdog.seconds = self.run.settings.resources.phase_timeout

    def _start_engines(self, indices: Iterable[int]) -> Calls:
        seed = self.run.settings.rollout.rollout_seed + 1000 * self.sources.first_rollout + 100 * self.engine_restarts
        actors = {index: self.engines.actors[index] for index in indices}
        return {
            actor.handle.start.remote(self.sources.model, self._scratch, seed + i): actor for i, actor in actors.items()
        }

    def _replace_dead_engines(self) -> None:
        """Leaves every role as a push expects it."""
        if not (dead := dict(self.engines.find_dead())):
            return
        if self.engine_restarts + len(dead) > self.run.settings.restarts:
            raise RunError(
                f"{next(iter(dead.values()))}\nNo restart is left: --max-restarts is {self.run.settings.restarts}."
            )
        for index, error in dead.items():
            self.screen.warn(f"Engine {index} is started again (restart {self.engine_restarts + 1}). {error}")
            self.engines.replace(index)
            self.engine_restarts += 1
        with self.starting():
            if self.run.placement.offload_trainer:
                self._trainer_asleep = True
                for weights in (False, True):
                    self.trainers.each("call", "trainer", "sleep", weights)
            self._announce(self._start_engines(dead))
            if self._engines_released:
                fresh = (self.engines.actors[index] for index in dead)
                self.engines.finish({actor.handle.call.remote("release"): actor for actor in fresh}, "release")
            self.hand_to_trainer()
            self.trainers.each("connect", [actor.handle for actor in self.engines.actors])

    def start(self, scratch: Path) -> None:
        """Engines and trainer come up side by side."""
        settings, sources, self._scratch = self.run.settings, self.sources, scratch
        starts = self._start_engines(range(len(self.engines.actors)))
        self.trainers.each("join", *self.trainers.each("meeting_point")[0])
        if self.run.placement.transfer == "ipc":  # on shared GPUs, engines size their pools by what is free
            self._announce(starts)
        else:
            starts |= self.trainers.begin("build", settings, sources.weights)
            self._announce(starts)
        if settings.checks.compares_weights and not sources.checkpoint:
            self.weight_checks.remember()
        if self.run.placement.transfer == "ipc":
            self.hand_to_trainer()
            self._announce(self.trainers.begin("build", settings, sources.weights))
        for note in self.trainers.each("notes")[0]:
            self.screen.warn(note)
        if sources.checkpoint and sources.manifest:
            self.trainers.each("call", "checkpointer", "load", sources.checkpoint)
            self.screen.service("checkpoint", f"resumed from {sources.checkpoint}")
            self.weight_checks.loaded(sources.manifest)
        self.trainers.each("connect", [actor.handle for actor in self.engines.actors])

    def _announce(self, calls: Calls) -> None:
        settings, engine, places = self.run.settings, self.run.engine, self.run.placement.describe()
        layers = "Transformer Engine" if settings.layers.transformer_impl == "transformer_engine" else "own layers"
        for call, _ in as_finished(dict(calls), "the start"):
            if (name := calls[call].name) in places:
                self.screen.service(name, f"{engine.kind} {engine.version} on {places[name]}")
            elif name == "trainer 0":
                self.screen.service(
                    "trainer", f"Megatron-Core, {layers}, {settings.model.dtype}, on {places['trainer']}"
                )

    def stop(self) -> dict[str, Any]:
        """Returns what the result says of the roles."""
        self.trainers.stop()
        self.engines.stop()
        served = {"samples_by_engine": self.engines.served, "engine_restarts": self.engine_restarts}
        return {"weight_version": self._version, "attention": self._attention, **served}

    def abandon_engines(self) -> None:
        self.engines.stop()
        self._engines_released = True
        self.hand_to_trainer()

    def hand_to_trainer(self) -> None:
        if self.run.placement.offload_engines and not self._engines_released:
            dead = self.engines.find_dead()
            living = (actor for index, actor in enumerate(self.engines.actors) if index not in dead)
            self.engines.finish({actor.handle.call.remote("release"): actor for actor in living}, "release")
            self._engines_released = True
        elif not (self._engines_released or self.run.settings.loop.asynchronous):
            self.engines.begin("call", "expect_update")  # they are idle until the push
        if self._trainer_asleep:
            self.trainers.each("call", "trainer", "wake")
            self._trainer_asleep = False

    def score(self, samples: list[Sample], reference: bool = False) -> Scores:
        return self.trainers.score(samples, reference)

    def step(self, samples: list[Sample]) -> tuple[Metrics, Scores]:
        metrics, scores = self.trainers.step(samples)
        if self.run.settings.layers.transformer_impl == "transformer_engine":
            backend = next(filter(None, self.trainers.each("attention_backend")), None)
            if backend != self._attention:
                self._attention = backend
                self.screen.service("attention", f"Transformer Engine chose {backend}")
        return metrics, scores

    def save(self, iteration: int, prompts_used: int) -> None:
        facts = self.sources.manifest_facts() | {"iteration": iteration, "prompts_used": prompts_used}
        self.trainers.each("call", "checkpointer", "save", self.sources.save, facts, self._shelve)
        self._shelve = False

    def finish_saving(self) -> None:
        self.trainers.each("call", "checkpointer", "wait")

    def push(self, version: int) -> list[int]:
        """Colocated, a GPU holds two copies of the weights during the push, and little else."""
        offload = self.run.placement.offload_trainer
        self._replace_dead_engines()
        if offload:
            self.trainers.each("call", "trainer", "sleep", False)
        if self._engines_released:
            self.engines.each("call", "resume", "weights")
        reported = self._first_push(version) if self._version is None else self._later_push(version)
        self.weight_checks.pushed()
        if offload:
            self.trainers.each("call", "trainer", "sleep", True)
        if self._engines_released:
            self.engines.each("call", "resume", "kv_cache")
        self._version, self._engines_released, self._trainer_asleep = version, False, offload
        return reported

    def push_over_scrambled(self, version: int) -> list[str]:
        """For `parity`. Returns the engines' tensors that the push did not restore, and fails no check for them."""
        self.weight_checks.enforced = False
        self.push(version)
        self.weight_checks.enforced = True
        return list(self.weight_checks.differing)

    def _begin_update(self) -> None:
        if has_update_sessions(self.run.engine.version):
            self.engines.each("call", "begin_update")

    def _send(self, version: int, everything: bool, checkpoint: Path | None = None) -> list[int]:
        self._begin_update()
        skipped = self.run.settings.checks.plant_fault == "skip-push" and self._version is not None
        if not skipped:  # else the engines take the version, and no weights
            self.trainers.each("push", everything, checkpoint)
        return self.engines.each("call", "end_update", version)

    def _send_over_scrambled(self, version: int) -> list[int]:
        self.engines.each("call", "scramble")
        return self._send(version, everything=True)

    def _first_push(self, version: int) -> list[int]:
        """When compared, it must restore what the engines loaded from the model's folder or from the checkpoint."""
        if not self.run.settings.checks.compares_weights:
            return self._send(version, everything=self._engines_released)
        if self.sources.checkpoint:
            self._send(version, True, self.sources.checkpoint)
            self.weight_checks.remember()
        reported = self._send_over_scrambled(version)
        self.weight_checks.first_pushed()
        return reported

    def _later_push(self, version: int) -> list[int]:
        """The first one of trained weights is made twice, to be verified."""
        reported = self._send(version, everything=self._engines_released)
        if self.weight_checks.verifies_next_push and version != self._version:
            self.weight_checks.remember()
            reported = self._send_over_scrambled(version)
            self.weight_checks.trained_pushed()
        return reported
