"""The order of a weight update.

1. Pause generation.
2. Replace the engines that have died.
3. On shared GPUs, offload the optimizer to make room for the engines' weights.
4. Send the weights, bucket by bucket, or send the LoRA adapter.
5. Verify that they arrived.
6. On shared GPUs, offload the trainer's weights to make room for the KV cache.
7. Resume generation.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from rocm_rl.engine.pool import EnginePool
from rocm_rl.engine.protocol import Engine
from rocm_rl.plan.model import Run
from rocm_rl.rocm.sglang_versions import has_update_sessions
from rocm_rl.rollout.sample import Metrics
from rocm_rl.run.launch.starter import RoleStarter
from rocm_rl.run.weight_sync.offload import GpuHandover
from rocm_rl.run.weight_sync.verification import WeightVerifier
from rocm_rl.trainer.group import TrainerGroup
from rocm_rl.trainer.weight_update import sender


class PausableRollouts(Protocol):
    """A weight update needs this much of the loop's source of rollouts."""

    def pause(self) -> None:
        """Leave the engines idle until the next rollout."""

    def hold(self) -> None:
        """Send no new request until the next rollout. Running requests may stay."""


class WeightUpdater:
    """Brings the trainer's weights into the engines. The loop calls only `update`."""

    def __init__(
        self,
        run: Run,
        trainers: TrainerGroup,
        engines: EnginePool,
        starter: RoleStarter,
        handover: GpuHandover,
        verifier: WeightVerifier,
        resumed_from: Path | None,
    ) -> None:
        self.run = run
        self.trainers = trainers
        self.engines = engines
        self.starter = starter
        self.handover = handover
        self.verifier = verifier
        self.resumed_from = resumed_from
        self.version: int | None = None  # of the engines' weights; None before the first update
        self._is_lora = run.settings.sends_adapter
        self._adapter_bytes = 0  # that the latest update sent

    def update(
        self,
        version: int,
        rollouts: PausableRollouts | None = None,
        timer: AbstractContextManager[object] | None = None,
    ) -> Metrics:
        """Give every engine the trainer's weights as `version`, and return the metrics to log.

        Without `rollouts`, the engines must be idle already. `timer` does not cover the pause,
        which may have to wait for a rollout to end.
        """
        if rollouts is not None:
            self._pause_generation(rollouts, version)
        with timer or nullcontext():
            reported_versions = self._update_paused_engines(version)
            self.verifier.check_versions(reported_versions, version)
        if rollouts is not None and self.run.settings.loop.fully_async:
            self.engines.thaw()  # in the other loops, the next rollout does this

        metrics: Metrics = {"weights/step": version, "weights/weight_version": version}
        if self._adapter_bytes:
            metrics["weights/adapter_bytes"] = self._adapter_bytes
        return metrics

    def _pause_generation(self, rollouts: PausableRollouts, version: int) -> None:
        replaces_older_version = self.version is not None and version != self.version
        if self.run.settings.loop.freezes_requests and replaces_older_version:
            rollouts.hold()
            self.engines.freeze()
        else:
            self.engines.thaw()  # a frozen request cannot be aborted
            rollouts.pause()

    def _update_paused_engines(self, version: int) -> list[int]:
        """Run steps 2 to 6, and return the version that each engine then reports."""
        if self.starter.replace_dead_engines():
            with self.starter.starting():
                self.connect()

        # An offloaded engine has lost all its tensors, also those that are not trained.
        include_untrained = self.handover.engines_are_offloaded
        # An update must send all FP8 layers, and so also those of a draft that is not trained.
        if self.run.engine.fp8 and self.run.engine.drafts:
            include_untrained = True
        self.handover.make_room_for_engine_weights()

        if self._is_lora:
            reported_versions = self._send_adapter(version)
        else:
            reported_versions = self._send_and_verify_weights(version, include_untrained)
        self.version = version

        self.handover.make_room_for_kv_cache()
        if self._is_lora:
            self.verifier.check_adapter_applied()  # it runs the model, so it needs the KV cache
        self.engines.admit_replaced()
        return reported_versions

    def _send_adapter(self, version: int) -> list[int]:
        """Send only the LoRA adapter. The engines keep the base model that they loaded."""
        self._adapter_bytes = self.trainers.run(sender.send_adapter, self.engines.actors)[0]
        return self.engines.run(Engine.end_update, version)

    def _send_and_verify_weights(self, version: int, include_untrained: bool) -> list[int]:
        is_first_update = self.version is None
        if is_first_update and self.run.settings.checks.compares_weights:
            # It must restore what the engines loaded from the model's folder or the checkpoint.
            if self.resumed_from:
                self._send_weights(version, include_untrained=True, checkpoint=self.resumed_from)
                self.verifier.record_checksums()
            reported_versions = self._scramble_and_send_weights(version)
            self.verifier.check_first_update()
        else:
            reported_versions = self._send_weights(version, include_untrained)

        # The first update with trained weights is sent twice, so that it can be verified.
        has_trained = version > self.run.settings.critic.num_critic_only_steps
        has_trained_weights = has_trained and not is_first_update and version != self.version
        if has_trained_weights and self.verifier.awaits_trained_update:
            self.verifier.record_checksums()
            reported_versions = self._scramble_and_send_weights(version)
            self.verifier.check_trained_update()

        if is_first_update or has_trained:
            self.verifier.check_draft_updated()
        return reported_versions

    def _scramble_and_send_weights(self, version: int) -> list[int]:
        """Overwrite the engines' weights with noise first, so that a missed tensor shows."""
        self.engines.run(Engine.scramble)
        return self._send_weights(version, include_untrained=True)

    def _send_weights(
        self, version: int, include_untrained: bool, checkpoint: Path | None = None
    ) -> list[int]:
        if has_update_sessions(self.run.engine.version) or self.run.engine.fp8:
            self.engines.run(Engine.begin_update)
        self.send_buckets(include_untrained, checkpoint)
        return self.engines.run(Engine.end_update, version)

    def send_buckets(self, include_untrained: bool, checkpoint: Path | None) -> None:
        self.trainers.run(sender.send_weights, self.run.placement, include_untrained, checkpoint)

    # Outside the loop

    def record_initial_checksums(self) -> None:
        """Record what the engines have just loaded, if the first update is compared with it."""
        if self._is_lora or self.resumed_from:
            return
        if self.run.settings.checks.compares_weights:
            self.verifier.record_checksums()

    def connect(self) -> None:
        """Connect the ranks to the engines: at the start, and after an engine is replaced."""
        if self._is_lora:
            self.verifier.awaits_adapter_check = True  # an adapter needs no connection
        else:
            self.trainers.run(sender.connect_engines, self.engines.actors, self.run)

    def find_unrestored_tensors(self, version: int) -> list[str]:
        """Update idle engines for `parity`, and return the tensors that were not restored.

        No check fails for them.
        """
        self.verifier.fails_on_mismatch = False
        self._update_paused_engines(version)
        self.verifier.fails_on_mismatch = True
        return list(self.verifier.mismatches)
