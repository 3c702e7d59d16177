"""The checks that a weight update has arrived in every engine.

An engine shards and fuses what it is sent, so its tensors cannot be compared with the trainer's.
They are compared with its own instead: after the weights are scrambled, an update must give every
rank the checksums that it had before.
"""

from itertools import chain

import numpy as np

from rocm_rl.engine.pool import EnginePool
from rocm_rl.engine.protocol import Engine
from rocm_rl.plan.model import Run
from rocm_rl.run.checks.record import CheckRecord

Checksums = list[dict[str, str]]  # of one engine: for each rank, by tensor name

FIRST_UPDATE = "the first weight update, against the stored weights,"
TRAINED_UPDATE = "what every engine rank holds after the first update with trained weights"
NAN_MARK = " NaN "  # in the checksum of an e4m3fnuz tensor, before the share of its values that are
CAST_BY_VALUE = (
    "The weight update left {share} of {name} NaN. Its e4m3fn weights were cast by value to "
    "gfx942's e4m3fnuz, which ends at 240. Their bytes must be kept, and their scales doubled."
)
PROBE_TOKENS = list(range(100, 132))  # any tokens will do
# If an engine ignores the adapter, both probes give exactly the same log-probs.
MIN_ADAPTER_EFFECT = 1e-3


def find_mismatches(expected: Checksums, engines: list[Checksums]) -> dict[str, str]:
    """Return each tensor whose checksum differs, with the first rank on which it does."""
    mismatches: dict[str, str] = {}
    for engine, actual in enumerate(engines):
        for rank, (expected_sums, actual_sums) in enumerate(zip(expected, actual, strict=True)):
            for name, checksum in expected_sums.items():
                if actual_sums.get(name) != checksum:
                    mismatches.setdefault(name, f"rank {rank} of engine {engine}")
    return mismatches


def _draft_checksums(checksums: Checksums) -> dict[str, str]:
    """Return rank 0's checksums of the draft, less the embedding and head that it borrows."""
    draft = {}
    for name, checksum in checksums[0].items():
        is_borrowed = "embed_tokens" in name or "head.weight" in name
        if name.startswith("draft") and not is_borrowed:
            draft[name] = checksum
    return draft


class WeightVerifier:
    """Makes and records the checks. `WeightUpdater` decides when each one runs."""

    def __init__(self, run: Run, engines: EnginePool, record: CheckRecord) -> None:
        settings = run.settings
        self.engines = engines
        self.record = record
        self.fails_on_mismatch = True
        self.mismatches: dict[str, str] = {}  # of the latest comparison
        self._recorded_checksums: list[Checksums] = []
        self._first_drafts: list[dict[str, str]] | None = None

        # Each of these checks runs once.
        self.awaits_adapter_check = True
        self._awaits_draft_check = run.engine.drafts and settings.algorithm.enable_mtp_training
        # No update could restore a scrambled draft that is a separate model.
        has_separate_draft = "speculative_draft_model_path" in settings.engine.passthrough
        is_disabled = settings.checks.ci_disable_weight_update_checker
        self.awaits_trained_update = not (is_disabled or has_separate_draft)

        if not self.awaits_trained_update:
            record.disabled("push_verified", "equal", TRAINED_UPDATE)
        if settings.checks.ci_test and not settings.checks.compares_weights:
            record.disabled("weight_update_equal", "equal", FIRST_UPDATE)

    def check_versions(self, reported_versions: list[int], version: int) -> None:
        """Check that every engine reports the version that it was given."""
        wrong_versions = [reported for reported in reported_versions if reported != version]
        reported = wrong_versions[0] if wrong_versions else version
        meaning = "the version that the engines put on their samples"
        self.record.equal("weight_version", reported, version, meaning)

    def record_checksums(self) -> None:
        """Record what the engines hold, for the next comparison."""
        self._recorded_checksums = self.engines.run(Engine.checksums)

    def check_first_update(self) -> None:
        self._compare_checksums("weight_update_equal", FIRST_UPDATE)

    def check_trained_update(self) -> None:
        self.awaits_trained_update = False
        self._compare_checksums("push_verified", TRAINED_UPDATE)

    def _compare_checksums(self, check_name: str, meaning: str) -> None:
        # All engines must hold the same weights, so the first one's checksums stand for all.
        expected = self._recorded_checksums[0]
        before_scrambling = find_mismatches(expected, self._recorded_checksums)
        checksums = self.engines.run(Engine.checksums)
        self._refuse_fp8_nans(checksums, check_name, meaning)
        after_update = find_mismatches(expected, checksums)
        self.mismatches = before_scrambling | after_update

        if not self.mismatches:
            self.record.equal(check_name, "equal", "equal", meaning)
        elif self.fails_on_mismatch:
            count = len(self.mismatches)
            tensor, place = next(iter(self.mismatches.items()))
            state = f"different in {count} tensors, of which the first is {tensor} on {place}"
            self.record.equal(check_name, state, "equal", meaning)

    def _refuse_fp8_nans(self, engines: list[Checksums], check_name: str, meaning: str) -> None:
        """Fail at once, since an engine with such weights would die of its first request."""
        for rank_checksums in chain.from_iterable(engines):
            for name, checksum in rank_checksums.items():
                _, has_nans, share = checksum.partition(NAN_MARK)
                if has_nans:
                    message = CAST_BY_VALUE.format(share=share, name=name)
                    self.record.fail(check_name, message, meaning)

    def check_draft_updated(self) -> None:
        """Check that the first update after training has changed every engine's EAGLE draft."""
        if not self._awaits_draft_check:
            return
        drafts = [_draft_checksums(checksums) for checksums in self.engines.run(Engine.checksums)]
        if self._first_drafts is None:
            self._first_drafts = drafts
            return

        self._awaits_draft_check = False
        pairs = zip(drafts, self._first_drafts, strict=True)
        changed = [draft for draft, first_draft in pairs if draft != first_draft]
        meaning = "the number of engines whose draft changed"
        self.record.equal("draft_updated", len(changed), len(drafts), meaning)

    def check_adapter_applied(self) -> None:
        """Check that new engines use the adapter. One that has lost it samples the base model.

        Nothing else would show that. LoRA's B starts at zero and a step hardly moves it, so the
        engines also score some tokens under a much larger B, which must change the log-probs.
        """
        if not self.awaits_adapter_check:
            return
        self.awaits_adapter_check = False

        log_probs = np.array(self.engines.run(Engine.prefill, PROBE_TOKENS))
        self.engines.run(Engine.load_adapter, {}, perturbed=True)
        perturbed_log_probs = np.array(self.engines.run(Engine.prefill, PROBE_TOKENS))
        self.engines.run(Engine.load_adapter, {}, perturbed=False)

        change_by_engine = np.abs(perturbed_log_probs - log_probs).mean(axis=1)
        smallest_change = float(change_by_engine.min())
        meaning = "the smallest change in an engine's log-probs when the adapter changes"
        self.record.above("adapter_applied", smallest_change, MIN_ADAPTER_EFFECT, meaning)
