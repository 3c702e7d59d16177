"""Which checkpoint PPO's critic starts from, and which are refused."""

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models.shape import read_config
from rocm_rl.run.launch.critic_start import find_critic_start
from rocm_rl.trainer.checkpoint import store
from tests import jobs


def saved(folder, critic_steps, model=jobs.QWEN3):
    manifest = store.Manifest(
        iteration=0,
        prompts_used=0,
        optimizer_steps=1,
        critic_steps=critic_steps,
        config=read_config(model),
        source=model,
        source_name=model,
        mtp=False,
        layout={},
    )
    store.start_draft(folder, 0)
    store.publish(folder, manifest, keep=None)
    return store.find(folder)


def start(flags, run_dir, resumed=None):
    run = jobs.plan(f"--advantage-estimator ppo {flags}").runs[0]
    return find_critic_start(run, run_dir, resumed)


def test_a_new_job_takes_the_named_critic_and_a_resumed_one_keeps_its_own(tmp_path):
    other = saved(tmp_path / "other", critic_steps=1)
    flags = f"--critic-load {tmp_path}/other"
    assert start(flags, tmp_path) == other
    assert start(flags, tmp_path, resumed=saved(tmp_path / "own", critic_steps=1)) is None


def test_a_command_that_resumes_itself_may_name_a_folder_that_is_still_empty(tmp_path):
    assert start("--critic-load values --critic-save values", tmp_path) is None


def test_a_critic_is_loaded_even_if_critic_save_names_its_folder(tmp_path):
    warm = saved(tmp_path / "warm", critic_steps=1)
    assert start(f"--critic-load {warm.parent} --critic-save {warm.parent}", tmp_path) == warm


def test_a_checkpoint_without_a_critic_is_refused(tmp_path):
    checkpoint = saved(tmp_path, critic_steps=None)
    with pytest.raises(UsageError, match="holds no critic"):
        start("", tmp_path, resumed=checkpoint)
    for folder in (tmp_path, tmp_path / "missing", jobs.ROOT / "tests/released/01371fa/model"):
        with pytest.raises(UsageError, match="holds no checkpoint of a PPO job"):
            start(f"--critic-load {folder}", tmp_path)


def test_another_models_critic_is_refused(tmp_path):
    saved(tmp_path, critic_steps=1, model=jobs.MIMO)
    with pytest.raises(UsageError, match="another model's"):
        start(f"--critic-load {tmp_path}", tmp_path)
