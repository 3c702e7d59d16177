"""Decide where PPO's critic starts: in the resumed checkpoint, in another job's, or afresh."""

from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.hub import folder_of
from rocm_rl.plan.model import Run
from rocm_rl.trainer.checkpoint import compatibility, store


def _holds_critic(checkpoint: Path) -> bool:
    return store.read_manifest(checkpoint).critic_steps is not None


def find_critic_start(run: Run, run_dir: Path, resumed: Path | None) -> Path | None:
    """Return the checkpoint of --critic-load, if the job takes its critic from there.

    A job that resumes always continues its own critic.
    """
    settings = run.settings
    if not (settings.algorithm.has_critic and settings.has_trainer):
        return None
    if resumed:
        if not _holds_critic(resumed):
            raise UsageError(
                f"{resumed} holds no critic, so it cannot resume with --advantage-estimator ppo. "
                "To start from its weights, `rocm-rl export` it as --hf-checkpoint."
            )
        return None

    folder = folder_of(settings.critic.critic_load, run_dir)
    if not folder:
        return None

    is_model_folder = (folder / "config.json").exists()
    checkpoint = store.find(folder) if folder.is_dir() and not is_model_folder else None
    # A command that resumes itself names these folders before anything is in them.
    own_folders = (settings.critic.critic_save, settings.checkpoints.load)
    if not checkpoint and folder in [folder_of(name, run_dir) for name in own_folders]:
        return None
    if not checkpoint or not _holds_critic(checkpoint):
        raise UsageError(
            f"--critic-load {folder} holds no checkpoint of a PPO job. "
            "Without the flag, the critic starts from the actor's weights."
        )
    compatibility.require_same_model(checkpoint, run.shape)
    compatibility.require_same_backend(checkpoint, settings.fsdp.train_backend)
    compatibility.require_same_adapters(checkpoint, settings.lora, run.shape)
    return checkpoint
