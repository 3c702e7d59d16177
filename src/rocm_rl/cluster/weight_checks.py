"""The checks that look at the weights themselves, in the trainer and in the engines."""

from rocm_rl.cluster.engines import Engines
from rocm_rl.cluster.trainers import Trainers
from rocm_rl.plan.model import Run
from rocm_rl.rl.checks import CheckRecord
from rocm_rl.trainer.store import Manifest


class WeightChecks:
    def __init__(self, run: Run, trainers: Trainers, engines: Engines, record: CheckRecord) -> None:
        self.flags, self.trainers, self.engines, self.record = run.settings.checks, trainers, engines, record
        self._watches_draft = run.engine.drafts and run.settings.algorithm.enable_mtp_training
        self.enforced = True
        self.difference: str | None = None  # that the first push left in an engine
        self._first_drafts: list[dict[str, str]] | None = None

    def loaded(self, manifest: Manifest) -> None:
        if not self.flags.ci_check_model_hash:
            return
        saved, loaded = manifest.hashes or {}, self.trainers.each("call", "checkpointer", "hashes")[0]
        differing = [layer for layer in loaded if saved.get(layer) != loaded[layer]]
        state = "missing" if not saved else f"different in {', '.join(differing[:4])}" if differing else "equal"
        self.record.equal("model_hash", state, "equal", "the hash of the loaded weights and optimizer state")

    def first_pushed(self) -> None:
        name, meaning = "weight_update_equal", "the first push, against the stored weights,"
        if self.flags.compares_weights:
            self.difference = next(filter(None, self.engines.each("call", "difference_from_snapshot")), None)
            if self.enforced:
                self.record.equal(name, self.difference or "equal", "equal", meaning)
        elif self.flags.ci_test:
            self.record.disabled(name, "equal", meaning)

    def pushed(self) -> None:
        """The first push after training must change every engine's EAGLE draft."""
        if not self._watches_draft:
            return
        drafts = self.engines.each("call", "draft_checksums")
        if self._first_drafts is None:
            self._first_drafts = drafts
            return
        self._watches_draft = False
        changed = sum(now != before for now, before in zip(drafts, self._first_drafts, strict=True))
        self.record.equal("draft_updated", changed, len(drafts), "the number of engines whose draft changed")
