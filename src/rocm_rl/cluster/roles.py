"""Trainer and engines together: starting them, handing memory over, and pushing weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rocm_rl.cluster.groups import Engines, Trainers, as_finished
from rocm_rl.cluster.inputs import Sources
from rocm_rl.plan.model import Run
from rocm_rl.report.screen import Screen
from rocm_rl.rl.checks import CheckRecord
from rocm_rl.rl.sample import Metrics, Sample

WEIGHTS_EQUAL = "weight_update_equal", "the engines' weights after the first push, against the stored ones,"


@dataclass
class ClusterRoles:
    run: Run
    sources: Sources
    trainers: Trainers
    engines: Engines
    checks: CheckRecord
    screen: Screen
    version: int | None = None  # of the weights in the engines
    attention_backend: str | None = None
    history: list[tuple[list[Sample], Metrics]] | None = None  # each step, when a self-test will replay them
    _trainer_has_memory: bool = True
    _engines_released: bool = False
    _draft: dict[str, str] | None = None

    def start(self, scratch: Path) -> None:
        """Engines and trainer come up side by side."""
        run, settings, places = self.run, self.run.settings, self.run.placement.describe()
        seed = settings.rollout.rollout_seed + 1000 * self.sources.first_rollout
        starts = {
            actor.handle.start.remote(self.sources.model, scratch, seed + index): actor
            for index, actor in enumerate(self.engines.actors)
        }
        self.trainers.each("join", *self.trainers.each("meeting_point")[0])
        if run.placement.offload_engines:  # the two do not fit at once, and engines size their pools by what is free
            self._wait_for(starts, places)
            self._snapshot_stored_weights()
            self.hand_to_trainer()
        builds = self.trainers.begin("build", settings, self.sources.weights)
        self._wait_for(starts | builds, places)
        if not run.placement.offload_engines:
            self._snapshot_stored_weights()
        if checkpoint := self.sources.checkpoint:
            self.trainers.each("call", "checkpointer", "load", checkpoint)
            self.screen.service("checkpoint", f"resumed from {checkpoint}")
            self._check_hashes()
        self.trainers.each("connect", [actor.handle for actor in self.engines.actors])

    def _wait_for(self, calls: dict[Any, Any], places: dict[str, str]) -> None:
        settings, engine, actors = self.run.settings, self.run.engine, dict(calls)
        layers = "Transformer Engine" if settings.layers.transformer_impl == "transformer_engine" else "own layers"
        for call, _ in as_finished(calls):
            if (name := actors[call].name) in places:
                self.screen.service(name, f"{engine.kind} {engine.version} on {places[name]}")
            elif name == "trainer 0":
                self.screen.service(
                    "trainer", f"Megatron-Core, {layers}, {settings.model.dtype}, on {places['trainer']}"
                )

    def _snapshot_stored_weights(self) -> None:
        if self.run.settings.checks.compares_weights and not self.sources.checkpoint:
            self.engines.each("call", "snapshot")

    def _check_hashes(self) -> None:
        if self.run.settings.checks.ci_check_model_hash and self.sources.manifest:
            saved, loaded = self.sources.manifest.hashes or {}, self.trainers.each("call", "checkpointer", "hashes")[0]
            differing = sorted(layer for layer in saved.keys() | loaded.keys() if saved.get(layer) != loaded.get(layer))
            state = "missing" if not saved else f"different in {', '.join(differing[:4])}" if differing else "equal"
            self.checks.equal("model_hash", state, "equal", "the hash of the loaded weights and optimizer state")

    def hand_to_trainer(self) -> None:
        if self.run.placement.offload_engines and not self._engines_released:
            self.engines.each("call", "release")
            self._engines_released = True
        if not self._trainer_has_memory:
            self.trainers.each("call", "trainer", "wake")
            self._trainer_has_memory = True

    def score(self, samples: list[Sample], reference: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
        return self.trainers.score(samples, reference)

    def step(self, samples: list[Sample]) -> Metrics:
        metrics = self.trainers.step(samples)
        if self.history is not None:
            self.history.append((samples, metrics))
        if self.run.settings.layers.transformer_impl == "transformer_engine":
            backend = next(filter(None, self.trainers.each("attention_backend")), None)
            if backend != self.attention_backend:
                self.attention_backend = backend
                self.screen.service("attention", f"Transformer Engine chose {backend}")
        return metrics

    def save(self, iteration: int, prompts_used: int) -> None:
        facts = self.sources.manifest_facts() | {"iteration": iteration, "prompts_used": prompts_used}
        self.trainers.each("call", "checkpointer", "save", self.sources.save, facts)

    def finish(self) -> None:
        self.trainers.each("call", "checkpointer", "wait")

    def push(self, version: int) -> list[int]:
        """Colocated, the GPU holds two copies of the weights during the push, and little else."""
        checks, offload = self.run.settings.checks, self.run.placement.offload_trainer
        if offload:
            self.trainers.each("call", "trainer", "sleep", False)
        if self._engines_released:
            self.engines.each("call", "resume", "weights")
        if self.version is None and checks.compares_weights:
            reported = self._push_and_compare(version)
        elif self.version is not None and checks.plant_fault == "skip-push":
            reported = self._send(version, nothing=True)
        else:
            reported = self._send(version, everything=self._engines_released)
        if self.version is None and checks.ci_test and not checks.compares_weights:
            self.checks.disabled(WEIGHTS_EQUAL[0], "equal", WEIGHTS_EQUAL[1])
        self._check_draft()
        if offload:
            self.trainers.each("call", "trainer", "sleep", True)
        if self._engines_released:
            self.engines.each("call", "resume", "kv_cache")
        self.engines.each("call", "forget_prefixes")
        self.version, self._engines_released, self._trainer_has_memory = version, False, not offload
        return reported

    def _send(
        self, version: int, everything: bool = False, checkpoint: Path | None = None, nothing: bool = False
    ) -> list[int]:
        self.engines.each("call", "begin_update")
        if not nothing:
            self.trainers.each("push", everything, checkpoint)
        return self.engines.each("call", "end_update", version)

    def _push_and_compare(self, version: int) -> list[int]:
        """The engines' snapshot is what they loaded from the model's folder or, on resuming, the checkpoint's files."""
        if self.sources.checkpoint:
            self._send(version, everything=True, checkpoint=self.sources.checkpoint)
            self.engines.each("call", "snapshot")
        self.engines.each("call", "scramble")
        reported = self._send(version, everything=True)
        difference = next(filter(None, self.engines.each("call", "difference_from_snapshot")), None)
        self.checks.equal(WEIGHTS_EQUAL[0], difference or "equal", "equal", WEIGHTS_EQUAL[1])
        return reported

    def _check_draft(self) -> None:
        """Once: the first push after training must change the engines' EAGLE draft."""
        if not (self.run.engine.drafts and self.run.settings.algorithm.enable_mtp_training) or self._draft == {}:
            return
        per_engine = enumerate(self.engines.each("call", "draft_checksums"))
        now = {f"{index}/{name}": value for index, checksums in per_engine for name, value in checksums.items()}
        if self._draft is not None:
            changed = {name.partition("/")[0] for name in now if now[name] != self._draft[name]}
            self.checks.equal("draft_updated", len(changed), len(self.engines.actors), "the count of drafts changed")
        self._draft = now if self._draft is None else {}
