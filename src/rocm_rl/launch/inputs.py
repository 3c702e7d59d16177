"""Find, fetch and check what a run reads, before any service starts."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rocm_rl.config.hub import HUB, fetch_file, fetch_model, folder_of
from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import read_config
from rocm_rl.data.prompts import Prompts, label_of, messages_of, prompt_keys
from rocm_rl.data.rows import read_rows
from rocm_rl.errors import UsageError
from rocm_rl.plan.model import Run
from rocm_rl.report.screen import Screen
from rocm_rl.rewards.grader import Grader
from rocm_rl.rollout.filters import group_filter
from rocm_rl.rollout.snapshot import Cursor, Snapshot, read_snapshot
from rocm_rl.trainer import store


@dataclass(frozen=True)
class Sources:
    name: str
    model: Path  # config, tokenizer, and the engines' first weights
    weights: Path  # the reference's, and the trainer's first
    save: Path  # without --save, only SIGTERM writes there
    checkpoint: Path | None
    manifest: store.Manifest | None

    @property
    def first_rollout(self) -> int:
        return self.manifest.iteration + 1 if self.manifest else 0

    @property
    def save_is_taken(self) -> bool:
        """By the checkpoints of a job that this one does not continue."""
        resumes = self.checkpoint and self.checkpoint.parent.resolve() == self.save.resolve()
        return bool(store.iterations(self.save)) and not resumes

    def manifest_facts(self) -> dict[str, Any]:
        return {"config": read_config(str(self.model)), "source": str(self.weights), "source_name": self.name}


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    prompts: Prompts
    eval_sets: dict[str, Prompts]
    first_rollout: int
    saved_rollouts: Snapshot


def _checkpoint(run: Run, run_dir: Path) -> Path | None:
    load = folder_of(run.settings.checkpoints.load, run_dir)
    return store.find(load, run.settings.checkpoints.ckpt_step) if load else None


def check_local_inputs(run: Run, run_dir: Path) -> None:
    """What can be refused in a moment, ahead of the self-test and of any download."""
    settings = run.settings
    with Grader(settings.reward):  # it loads the user's function, and reads its signature
        pass
    group_filter(settings.rollout.dynamic_sampling_filter_path)
    evaluated = settings.evaluation.eval_prompt_data[1::2] if settings.evaluation.eval_interval else []
    for name in (settings.data.prompt_data, *evaluated):
        if run.miniature or name.startswith(HUB):
            continue
        row = next(read_rows(Path(name), prompt_keys(settings.data.input_key)))
        messages_of(row, settings.data.input_key)
        label_of(row, settings.data.label_key, required=not settings.reward.custom_rm_path)
    if checkpoint := _checkpoint(run, run_dir):
        store.require_same_model(checkpoint, run.shape)
        if store.read_manifest(checkpoint).mtp < settings.algorithm.enable_mtp_training:
            raise UsageError(f"{checkpoint} holds no MTP layer, so it cannot resume with --enable-mtp-training.")
    elif settings.checks.ci_check_model_hash:
        raise UsageError(f"--ci-check-model-hash: {settings.checkpoints.load} holds no checkpoint.")
    if save := folder_of(settings.checkpoints.save, run_dir):
        for earlier in store.iterations(save).values():
            if (earlier / store.MANIFEST).exists():
                store.require_same_model(earlier, run.shape)


def fetch_sources(run: Run, run_dir: Path, screen: Screen) -> Sources:
    settings = run.settings
    model = fetch_model(settings.model.hf_checkpoint)
    weights = fetch_model(settings.model.ref_load) if settings.model.ref_load else model
    manifest = None
    if checkpoint := _checkpoint(run, run_dir):
        with screen.progress("verifying the checkpoint"):
            manifest = store.verify(checkpoint)
    elif settings.checkpoints.load:
        screen.service("checkpoint", f"none in {folder_of(settings.checkpoints.load, run_dir)}: starting afresh")
    name = settings.model.ref_load or settings.model.hf_checkpoint
    save = folder_of(settings.checkpoints.save, run_dir) or run_dir / "checkpoints"
    sources = Sources(name, model, weights, save, checkpoint, manifest)
    if settings.checkpoints.save and sources.save_is_taken and not settings.checkpoints.overwrite_checkpoints:
        screen.warn(f"{save} holds checkpoints, which --load would resume. The first save moves them to its earlier/.")
    return sources


def flat_args(settings: Settings) -> SimpleNamespace:
    """The settings as Miles gives them to a user's function: one flat namespace."""
    return SimpleNamespace(**{name: value for _, section in settings for name, value in section})


def read_inputs(run: Run, sources: Sources, screen: Screen) -> Inputs:
    from transformers import AutoTokenizer

    settings, evaluation = run.settings, run.settings.evaluation
    try:
        tokenizer = AutoTokenizer.from_pretrained(sources.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the tokenizer of {sources.model}: {error}") from None
    longest = min(settings.data.rollout_max_prompt_len or run.shape.max_positions, run.shape.max_positions - 3)

    def read(name: str, prefix: str = "") -> Prompts:
        prompts = Prompts(
            fetch_file(name), settings.data, tokenizer, longest, not settings.reward.custom_rm_path, prefix
        )
        if prompts.too_long:
            screen.warn(f"{prompts.too_long} prompts of {name} have more than {longest} tokens, and are left out.")
        return prompts

    pairs = evaluation.eval_prompt_data if evaluation.eval_interval else []
    prompts = read(settings.data.prompt_data)
    screen.service("data", f"{len(prompts)} prompts")
    eval_sets = {
        name: read(file, evaluation.eval_prompt_prefix) for name, file in zip(pairs[::2], pairs[1::2], strict=True)
    }
    saved = Snapshot(Cursor())
    if sources.checkpoint and sources.manifest:
        saved = read_snapshot(sources.checkpoint, sources.manifest.prompts_used)
    return Inputs(tokenizer, prompts, eval_sets, sources.first_rollout, saved)
