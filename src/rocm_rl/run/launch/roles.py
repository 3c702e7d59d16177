"""The trainer and the engines of one launch, as the loop sees them."""

import itertools
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rocm_rl.cluster.calls import ActorContext, Call
from rocm_rl.cluster.watchdog import Watchdog
from rocm_rl.engine.pool import EnginePool
from rocm_rl.engine.protocol import Engine
from rocm_rl.plan.model import Run
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.sample import Metrics, Sample
from rocm_rl.rollout.snapshot import Snapshot
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.run.launch import resume
from rocm_rl.run.launch.eval_engines import EvalEngines
from rocm_rl.run.launch.sources import Sources
from rocm_rl.run.launch.starter import RoleStarter
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.verdict import Outcome
from rocm_rl.run.weight_sync.offload import GpuHandover
from rocm_rl.run.weight_sync.update import WeightUpdater
from rocm_rl.run.weight_sync.verification import WeightVerifier
from rocm_rl.trainer.checkpoint.store import Manifest
from rocm_rl.trainer.group import TrainerGroup
from rocm_rl.trainer.record import Scores
from rocm_rl.trainer.worker import TrainerWorker


class Roles:
    """Starts and stops the trainer and the engines. `weights` makes the weight updates."""

    def __init__(
        self,
        run: Run,
        sources: Sources,
        group: Any,
        logs: Path,
        checks: CheckRecord,
        screen: Screen,
        loop: EventLoop,
    ) -> None:
        """Create the actors in Ray's placement `group`. They load nothing until `begin_start`."""
        self.run = run
        self.sources = sources
        self.checks = checks
        self.screen = screen

        watchdog = Watchdog(run.settings.resources.phase_timeout)
        site = ActorContext(run, group, logs, watchdog)
        self.trainers = TrainerGroup(site)
        self.engines = EnginePool(site, loop)
        self._handover = GpuHandover(run, self.trainers, self.engines)
        self._starter = RoleStarter(site, sources, self.engines, self._handover, screen)
        self.weights = WeightUpdater(
            run=run,
            trainers=self.trainers,
            engines=self.engines,
            starter=self._starter,
            handover=self._handover,
            verifier=WeightVerifier(run, self.engines, checks),
            resumed_from=sources.checkpoint,
        )
        self.eval_engines = None
        if run.eval_engines:
            self.eval_engines = EvalEngines(site, sources, self.trainers, checks, screen, loop)

        self._attention_backend: str | None = None
        overwrites = run.settings.checkpoints.overwrite_checkpoints
        self._archive_on_next_save = sources.save_is_taken and not overwrites

    # Starting

    def starting(self) -> AbstractContextManager[None]:
        """Return a context in which the watchdog uses the start timeout."""
        return self._starter.starting()

    def begin_start(self, scratch: Path, shared_scratch: Path) -> list[Call[None]]:
        """Begin to start the engines, which take the longest. Pass the calls to `finish_start`."""
        self._starter.scratch = scratch
        self._starter.shared_scratch = shared_scratch
        if self.eval_engines:
            self.eval_engines.begin_start(scratch, shared_scratch)
        return self._starter.start_engines(range(len(self.engines.actors)))

    def finish_start(self, engine_starts: list[Call[None]]) -> None:
        """Start the trainer, and wait until every role is ready for the first weight update."""
        self.trainers.join()
        if not self.trainers.actors:
            self._starter.wait_until_ready(engine_starts)
            return

        self._build_trainer(engine_starts)
        self._show_notes()
        checkpoint = self.sources.checkpoint
        if checkpoint and self.sources.manifest:
            self.trainers.run(TrainerWorker.load, checkpoint)
            self.screen.service("checkpoint", f"resumed from {checkpoint}")
            if self.run.settings.checks.ci_check_model_hash:
                self._check_model_hash(self.sources.manifest)
        if self.sources.critic:
            self.trainers.run(TrainerWorker.start_critic_from, self.sources.critic)
            self.screen.service("critic", f"started from {self.sources.critic}")
        if self.engines.actors:
            self.weights.connect()
        if self.eval_engines:
            self.eval_engines.finish_start()

    def _build_trainer(self, engine_starts: list[Call[None]]) -> None:
        sources = self.sources
        if self.run.placement.transfer == "ipc":
            # On shared GPUs the engines go first, because they size their pools by the free memory.
            self._starter.wait_until_ready(engine_starts)
            self.weights.record_initial_checksums()
            self.offload_engines_for_training()
            builds = self.trainers.begin_build(sources.weights, sources.teacher)
            self._starter.wait_until_ready(builds)
        else:
            builds = self.trainers.begin_build(sources.weights, sources.teacher)
            self._starter.wait_until_ready(engine_starts + builds)
            self.weights.record_initial_checksums()

    def _show_notes(self) -> None:
        """Warn, once each, of what the roles run differently from the plan."""
        trainer_notes = self.trainers.run(TrainerWorker.notes)[0]
        notes_by_engine = self.engines.run(Engine.notes)
        notes = itertools.chain(trainer_notes, *notes_by_engine)
        for note in dict.fromkeys(notes):
            self.screen.warn(note)

    def _check_model_hash(self, manifest: Manifest) -> None:
        saved = manifest.hashes or {}
        loaded = self.trainers.run(TrainerWorker.hashes, manifest.moments)[0]
        differing = [layer for layer in loaded if saved.get(layer) != loaded[layer]]
        if not saved:
            state = "missing"
        elif differing:
            state = f"different in {', '.join(differing[:4])}"
        else:
            state = "equal"
        meaning = "the hash of the loaded weights and optimizer state"
        self.checks.equal("model_hash", state, "equal", meaning)

    # Training

    def offload_engines_for_training(self) -> None:
        """Give shared GPUs to the trainer. The next weight update gives them back."""
        self._handover.make_room_for_training()

    def step(self, samples: list[Sample], accumulated_scale: float) -> tuple[Metrics, Scores]:
        """Make one optimizer step."""
        metrics, scores = self.trainers.step(samples, accumulated_scale)
        if not self.run.settings.layers.uses_own_attention:
            self._show_attention_backend()
        return metrics, scores

    def _show_attention_backend(self) -> None:
        backends = self.trainers.run(TrainerWorker.attention_backend)
        backend = next((backend for backend in backends if backend), None)
        if backend != self._attention_backend:
            self._attention_backend = backend
            self.screen.service("attention", f"Transformer Engine chose {backend}")

    def save(
        self,
        iteration: int,
        rollouts: Snapshot,
        record: resume.CheckpointRecord,
        history_files: dict[str, bytes],
        temporary: bool,
    ) -> None:
        """Save a checkpoint, and export it too under --save-hf."""
        manifest_fields = record.manifest | {
            "iteration": iteration,
            "prompts_used": rollouts.cursor.position,
            "temporary": temporary,
        }
        run_record = json.dumps(record.run, indent=1).encode()
        files = rollouts.files() | history_files | {resume.RECORD_FILE: run_record}
        self.trainers.save(self.sources.save, manifest_fields, self._archive_on_next_save, files)
        self._archive_on_next_save = False
        if self.sources.save_hf and not temporary:
            self.sources.save_hf.export(self.trainers, iteration, self.screen)

    def finish_saving(self) -> None:
        """Wait for a checkpoint that is still being written."""
        self.trainers.run(TrainerWorker.finish_saving)

    # Stopping

    def abandon_engines(self) -> None:
        """End the engines in the middle of a rollout, and bring the trainer back to save."""
        self.engines.stop()
        self._handover.engines_are_offloaded = True
        self.offload_engines_for_training()

    def stop(self) -> None:
        self.trainers.stop()
        self.engines.stop()
        if self.eval_engines:
            self.eval_engines.pool.stop()

    def report_to(self, outcome: Outcome) -> None:
        """Fill in what result.json says about the roles."""
        outcome.weight_version = self.weights.version
        outcome.attention = self._attention_backend
        outcome.samples_by_engine = self.engines.served
        outcome.engine_restarts = self._starter.engine_restarts
        if self.eval_engines:
            outcome.engine_restarts += self.eval_engines.starter.engine_restarts
