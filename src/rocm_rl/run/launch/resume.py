"""Work out where a new or a resumed job starts in its data, and warn of what a resume changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rocm_rl.config.settings import Settings
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.snapshot import Cursor, Snapshot, read_snapshot
from rocm_rl.run.launch.data_position import RowOrder, in_new_order, rows_to_train, total_rollouts
from rocm_rl.run.launch.run_record import (
    RECORD_FILE,
    RunRecord,
    differences,
    make_record,
    read_record,
    rewards_differ,
)
from rocm_rl.run.launch.sources import Sources


@dataclass(frozen=True)
class CheckpointRecord:
    """What each checkpoint of a launch stores about its job."""

    run: RunRecord  # run.json
    manifest: dict[str, Any]  # fields of manifest.json


@dataclass(frozen=True)
class Start:
    """Where a launch begins and ends."""

    rollouts: Snapshot
    num_rollouts: int  # of the whole job, including those before its checkpoint
    row_limit: int | None  # under --num-epoch, the rows of all epochs
    record: CheckpointRecord


def _row_order(record: RunRecord) -> RowOrder:
    flags = record["flags"]
    seed = flags["rollout_seed"] if flags["rollout_shuffle"] else None
    return RowOrder(num_rows=record["data"]["count"], shuffle_seed=seed)


def _adapt_snapshot(saved: Snapshot, old: RunRecord, new: RunRecord) -> tuple[Snapshot, str]:
    """Return the data position for the new job, and a sentence that tells the user about it."""
    if old["data"]["prompts"] != new["data"]["prompts"]:
        return Snapshot(Cursor()), (
            f"The data position, after {saved.prompts_done} of the old prompts, is dropped: "
            "it starts from the first prompt."
        )
    kept = f"The data position is kept: it goes on after {saved.prompts_done} prompts"
    old_order = _row_order(old)
    new_order = _row_order(new)
    if old_order != new_order:
        reordered = in_new_order(saved, old_order, new_order)
        return reordered, f"{kept}, and takes the rest of the epoch in another order."
    if rewards_differ(old, new):  # the saved groups must be graded again
        entries = [replace(entry, ready=False) for entry in saved.entries]
        saved = Snapshot(saved.cursor, entries)
    return saved, f"{kept}."


def _rows_trained(
    settings: Settings, saved: Snapshot, rollouts_done: int, old_record: RunRecord | None
) -> int:
    """Count the rows that have been trained. A filter or a plug-in draws more than it trains."""
    has_filter = settings.rollout.dynamic_sampling_filter_path
    if not has_filter and not settings.plugins.rollout_function_path:
        return saved.prompts_done
    batch_size = settings.rollout.rollout_batch_size
    if old_record:
        batch_size = old_record["flags"]["rollout_batch_size"]
    return min(saved.prompts_done, rollouts_done * batch_size)


def _stop_tokens(settings: Settings, sources: Sources, prompts: PromptDataset) -> list[int]:
    """Return the tokens that have ended responses in training. An export must stop at them too."""
    tokens = {*prompts.turn_end_tokens, *settings.rollout.rollout_stop_token_ids}
    if settings.has_engines:
        # Responses also end at the tokenizer's EOS, which the model's configs may not name.
        for token in prompts.reading.stops:
            if token not in sources.declared_stop_tokens:
                tokens.add(token)
    if sources.manifest:
        tokens.update(sources.manifest.stop_tokens)
    return sorted(tokens)


def _manifest_fields(
    settings: Settings, sources: Sources, prompts: PromptDataset
) -> dict[str, Any]:
    """Return the manifest's fields that are the same in all of a launch's checkpoints."""
    own_template = prompts.template.source if settings.data.chat_template_path else None
    return sources.manifest_fields() | {
        "stop_tokens": _stop_tokens(settings, sources, prompts),
        "chat_template": own_template,
        "image_options": settings.images.image_processor_kwargs if prompts.template.images else {},
    }


def starting_point(
    settings: Settings, sources: Sources, prompts: PromptDataset, warn: Callable[[str], None]
) -> Start:
    """Return where the job starts and ends, and warn if it differs from its checkpoint's job."""
    snapshot = Snapshot(Cursor())
    old_record = None
    position_note = ""
    if sources.checkpoint and sources.manifest:
        snapshot = read_snapshot(sources.checkpoint, sources.manifest.prompts_used)
        if (sources.checkpoint / RECORD_FILE).exists():
            old_record = read_record(sources.checkpoint / RECORD_FILE)
            # The job's true length depends on the position, which does not depend on that length.
            provisional = make_record(settings, prompts, settings.num_rollouts)
            snapshot, position_note = _adapt_snapshot(snapshot, old_record, provisional)
        else:
            warn(
                f"{sources.checkpoint} is from a release that did not store its flags, so no "
                "change can be noticed. The data position is kept: "
                f"it goes on after {snapshot.prompts_done} prompts."
            )

    rows_done = _rows_trained(settings, snapshot, sources.first_rollout, old_record)
    num_rollouts = total_rollouts(settings, len(prompts), sources.first_rollout, rows_done)
    record = make_record(settings, prompts, num_rollouts)
    changes = differences(old_record, record) if old_record else []
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        warn(f"This job differs from the one that wrote the checkpoint:\n{listed}{position_note}")
    return Start(
        rollouts=snapshot,
        num_rollouts=num_rollouts,
        row_limit=rows_to_train(settings, len(prompts)),
        record=CheckpointRecord(run=record, manifest=_manifest_fields(settings, sources, prompts)),
    )
