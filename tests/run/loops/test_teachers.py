"""Distillation from a real SGLang server, away from temperature 1."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import jobs
from tests.trainer.lora.test_teaching import serving

pytestmark = pytest.mark.slow

FLAGS = "--apply-chat-template --rm-type zero --rollout-max-response-len 16"
FLAGS += " --use-opd --rollout-temperature 1.5"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return shutil.copytree(jobs.miniature("qwen3"), tmp_path_factory.mktemp("teachers") / "teacher")


@pytest.fixture(scope="module")
def student(teacher):
    """Return a copy of the teacher with noise on its weights."""
    folder = shutil.copytree(teacher, teacher.with_name("student"))
    torch.manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    noisy = {
        name: weight * (1 + 0.5 * torch.randn_like(weight)) for name, weight in weights.items()
    }
    save_file(noisy, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def served(teacher):
    with serving(teacher) as url:
        yield f"--rm-url {url}/generate"


def distil(folder, student, flags):
    return jobs.train(folder, f"--prompt-data {student}/prompts.jsonl {FLAGS} {flags}", student)


def test_both_kinds_of_teacher_give_the_same_step(tmp_path, teacher, student, served):
    # Given one group at a time, the transformers engine always draws the same tokens.
    flags = "--engine transformers --n-samples-per-prompt 8 --sglang-server-concurrency 8"
    flags += " --num-rollout 1"
    in_trainer = distil(tmp_path / "in_trainer", student, f"{flags} --opd-teacher-load {teacher}")
    on_server = distil(tmp_path / "on_server", student, f"{flags} {served}")
    for metric in ("rollout/opd_reverse_kl", "train/grad_norm"):
        assert on_server.series(metric) == pytest.approx(in_trainer.series(metric), rel=1e-3)


def test_top_k_distillation_moves_the_student_to_the_teacher(tmp_path, student, served):
    run = distil(tmp_path, student, f"{served} --opd-log-prob-top-k 4 --num-rollout 16 --lr 3e-4")
    losses = run.series("train/opd_loss")
    assert sum(losses[-3:]) < sum(losses[:3]) / 2
