"""Find, download and check the weights and the checkpoint that a run starts from."""

import difflib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.errors import UsageError
from rocm_rl.config.hub import fetch_model, folder_of
from rocm_rl.models.lora.peft import base_fingerprint_of
from rocm_rl.models.rope_scaling import with_rope_flags
from rocm_rl.models.shape import read_config
from rocm_rl.plan.model import Run
from rocm_rl.plan.start_weights import check_weights, require_safetensors
from rocm_rl.run.launch import earlier_checkpoints
from rocm_rl.run.launch.critic_start import find_critic_start
from rocm_rl.run.launch.run_record import RECORD_FILE, read_record
from rocm_rl.run.launch.save_hf import SaveHf, check_export_folder
from rocm_rl.run.report.screen import Screen
from rocm_rl.trainer.checkpoint import compatibility, side_files, store


@dataclass(frozen=True)
class Sources:
    """The local folders that a run loads its models from, and saves to."""

    run: Run
    name: str  # `weights`, as the user named them
    model: Path  # the config, the tokenizer, and the engines' initial weights
    weights: Path  # the reference model's weights, and the actor's initial ones
    save: Path  # a rehearsal without --save writes there only when it is stopped or fails
    checkpoint: Path | None  # to resume from
    manifest: store.Manifest | None  # of that checkpoint
    teacher: Path | None = None  # if the teacher runs in the trainer
    critic: Path | None = None  # the checkpoint of --critic-load
    save_hf: SaveHf | None = None

    @property
    def first_rollout(self) -> int:
        return self.manifest.iteration + 1 if self.manifest else 0

    @property
    def resumed_from(self) -> int | None:
        """Return the iteration that the job resumes from, if it is in the job's save folder."""
        if not self.checkpoint or not self.manifest:
            return None
        if self.checkpoint.parent.resolve() != self.save.resolve():
            return None
        return self.manifest.iteration

    @property
    def save_is_taken(self) -> bool:
        """Say whether the save folder holds checkpoints that this job does not continue."""
        return bool(store.iterations_after(self.save, self.resumed_from))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of the weights that the job needs and its checkpoints lack."""
        from rocm_rl.trainer.checkpoint import fingerprints  # it imports torch

        settings = self.run.settings
        if not settings.has_trainer:
            return {}
        has_adapters = bool(settings.lora.lora_rank)
        trains_mtp = settings.algorithm.enable_mtp_training
        by_role = fingerprints.source_fingerprints(
            self.weights, self.run.shape, has_adapters, trains_mtp
        )
        if needs_reference(settings) and not has_adapters:
            by_role["reference"] = fingerprints.base_fingerprint(self.weights)
        if self.teacher:
            by_role["teacher"] = fingerprints.base_fingerprint(self.teacher)
        return by_role

    @cached_property
    def declared_stop_tokens(self) -> list[int]:
        """Return the tokens at which the model's own files make generation stop."""
        return side_files.declared_stop_tokens(self.model, read_config(str(self.model)))

    def manifest_fields(self) -> dict[str, Any]:
        """Return what a checkpoint's manifest stores about these sources."""
        return {
            "config": with_rope_flags(read_config(str(self.model)), self.run.settings.model),
            "source": str(self.weights),
            "source_name": self.name,
            "tokenizer_source": str(self.model),
            "fingerprints": self.fingerprints,
            "resumed_from": self.resumed_from,
        }


def _nearest_folder(missing: Path) -> Path:
    """Return the existing folder whose path is most like this one."""
    guess = Path(missing.anchor)
    for part in missing.parts[1:]:
        if (guess / part).is_dir():
            guess /= part
            continue
        names = [path.name for path in guess.glob("*") if path.is_dir()]
        similar = difflib.get_close_matches(part, names, n=1, cutoff=0.5)
        if not similar:
            break
        guess /= similar[0]
    return guess


def _find_checkpoint(run: Run, run_dir: Path) -> Path | None:
    """Return the checkpoint to resume from. --load may have none only if it is also --save."""
    flags = run.settings.checkpoints
    load = folder_of(flags.load, run_dir)
    if not load:
        return None
    checkpoint = store.find(load, flags.ckpt_step) if load.exists() else None
    if checkpoint:
        return checkpoint
    save = folder_of(flags.save, run_dir)
    if save and save.resolve() == load.resolve() and flags.ckpt_step is None:
        return None  # the first launch of a command that resumes itself

    advice = "To train from the beginning, drop --load, or give the same folder as --save."
    if load.exists():
        raise UsageError(f"--load {load} holds no checkpoint. {advice}")
    raise UsageError(
        f"--load {load} does not exist. The nearest folder is {_nearest_folder(load)}. {advice}"
    )


def _require_same_tower(run: Run, checkpoint: Path) -> None:
    """A checkpoint holds the vision tower only if it was trained, and then it must be loaded."""
    record_file = checkpoint / RECORD_FILE
    saved_flags = read_record(record_file)["flags"] if record_file.exists() else {}
    was_trained = saved_flags.get("train_vision_tower", False)
    if was_trained != run.settings.images.train_vision_tower:
        how = "with" if was_trained else "without"
        raise UsageError(
            f"{checkpoint} resumes only {how} --train-vision-tower. "
            "To change that, `rocm-rl export` it, and start from the result."
        )


def _check_resumable(run: Run, checkpoint: Path) -> None:
    compatibility.require_same_model(checkpoint, run.shape)
    compatibility.require_same_backend(checkpoint, run.settings.fsdp.train_backend)
    compatibility.require_same_adapters(checkpoint, run.settings.lora, run.shape)
    _require_same_tower(run, checkpoint)
    has_mtp = store.read_manifest(checkpoint).mtp
    if run.settings.algorithm.enable_mtp_training and not has_mtp:
        raise UsageError(
            f"{checkpoint} holds no MTP layer, so it cannot resume with --enable-mtp-training."
        )


def _check_save_folder(run: Run, save: Path) -> None:
    checkpoints = store.iterations(save).values()
    tracker = save / store.TRACKER
    is_foreign = tracker.exists() and not checkpoints
    if is_foreign and not run.settings.checkpoints.overwrite_checkpoints:
        raise UsageError(
            f"--save would overwrite {tracker}, which is not ours. Give another folder."
        )
    for checkpoint in checkpoints:
        if (checkpoint / store.MANIFEST).exists():
            compatibility.require_same_model(checkpoint, run.shape)


def check_checkpoints(run: Run, run_dir: Path) -> None:
    """Refuse a checkpoint that cannot be resumed, or a folder that cannot be saved to."""
    flags = run.settings.checkpoints
    checkpoint = _find_checkpoint(run, run_dir)
    if checkpoint:
        _check_resumable(run, checkpoint)
    elif run.settings.checks.ci_check_model_hash:
        raise UsageError(f"--ci-check-model-hash: {flags.load} holds no checkpoint.")
    find_critic_start(run, run_dir, resumed=checkpoint)
    save = folder_of(flags.save, run_dir)
    if save and not earlier_checkpoints.must_move(run, run_dir):
        _check_save_folder(run, save)


def _changes_since_adapter(sources: Sources) -> list[str]:
    """Describe how the base model differs from the one that --lora-adapter-path was trained on."""
    adapter = sources.run.settings.lora.lora_adapter_path
    if not adapter:
        return []
    expected = base_fingerprint_of(Path(adapter))
    if not expected or sources.fingerprints.get("base", expected) == expected:
        return []
    return [f"{sources.name} has other base weights than those that {adapter} was trained with."]


def _changes_since_checkpoint(sources: Sources, manifest: store.Manifest) -> list[str]:
    """Describe the weights that differ from those that the checkpoint was trained with."""
    from rocm_rl.trainer.checkpoint.fingerprints import ROLES, changed_roles  # it imports torch

    changes = []
    for role in changed_roles(manifest, sources.fingerprints):
        if role == "teacher":
            changes.append(
                f"{sources.teacher} is not the teacher that {sources.checkpoint} was trained with."
            )
        else:
            changes.append(
                f"{sources.name} has other {ROLES[role]} than those that {sources.checkpoint} "
                f"was trained with, which came from {manifest.source_name}."
            )
    return changes


def _require_same_weights(sources: Sources, screen: Screen) -> None:
    if sources.manifest:
        changes = _changes_since_checkpoint(sources, sources.manifest)
    else:
        changes = _changes_since_adapter(sources)
    for change in changes:
        if not sources.run.settings.checkpoints.allow_changed_weights:
            raise UsageError(
                f"{change} Give the same model, or --allow-changed-weights if you mean to "
                "change it."
            )
        screen.warn(change)


def _warn_of_other_checkpoints(sources: Sources, screen: Screen) -> None:
    flags = sources.run.settings.checkpoints
    if not flags.save or flags.overwrite_checkpoints or not sources.save_is_taken:
        return
    if sources.resumed_from is None:
        contents = "checkpoints, which --load would resume"
    else:
        contents = f"checkpoints after iteration {sources.resumed_from}"
    screen.warn(f"{sources.save} holds {contents}. The first save moves them to its earlier/.")


def _fetch_teacher(run: Run) -> Path | None:
    algorithm = run.settings.algorithm
    if algorithm.teacher == "megatron" and algorithm.opd_teacher_load:
        return fetch_model(algorithm.opd_teacher_load)
    return None


def fetch_sources(run: Run, run_dir: Path, screen: Screen) -> Sources:
    """Download the run's models if needed, verify its checkpoint, and check that they all fit."""
    settings = run.settings
    flags = settings.checkpoints
    model = fetch_model(settings.model.hf_checkpoint)
    weights = fetch_model(settings.model.ref_load) if settings.model.ref_load else model
    save = folder_of(flags.save, run_dir) or run_dir / "checkpoints"

    checkpoint = _find_checkpoint(run, run_dir)
    manifest = None
    if checkpoint:
        with screen.progress("verifying the checkpoint"):
            manifest = store.verify(checkpoint)
    elif flags.load:
        screen.service("checkpoint", f"none in {folder_of(flags.load, run_dir)}: starting afresh")
    critic = find_critic_start(run, run_dir, resumed=checkpoint)
    if critic:
        with screen.progress("verifying the critic's checkpoint"):
            store.verify(critic)

    sources = Sources(
        run=run,
        name=settings.model.ref_load or settings.model.hf_checkpoint,
        model=model,
        weights=weights,
        save=save,
        checkpoint=checkpoint,
        manifest=manifest,
        teacher=_fetch_teacher(run),
        critic=critic,
    )
    check_weights(settings, run.shape, weights, sources.teacher, run.converted_copies)
    if settings.has_trainer:
        require_safetensors(sources.name, weights)
    if flags.save_hf:
        check_export_folder(flags.save_hf, run_dir, inputs=[save, model, weights])
        exporter = SaveHf(flags.save_hf, run_dir, save, resumes=sources.resumed_from is not None)
        sources = replace(sources, save_hf=exporter)
    _require_same_weights(sources, screen)
    _warn_of_other_checkpoints(sources, screen)
    return sources
