"""Real runs with --eval-num-gpus, whose evaluations are held up while training goes on."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.run.chaos.running import running

pytestmark = pytest.mark.slow

HOOKS = Path(__file__).with_name("held_evaluation.py")
JOB = (
    f"--custom-rollout-path {HOOKS}:rollout --custom-rm-path {HOOKS}:reward "
    "--eval-prompt-data sums eval.jsonl --eval-interval 1 --skip-eval-before-train "
    "--eval-num-gpus 1 --num-rollout 3 --save-samples"
)


def log_prob_gap(folder, evaluation, export):
    """Return how far an evaluation's log-probs are from transformers' under a rollout's export."""
    model = AutoModelForCausalLM.from_pretrained(folder / f"hf-{export}", dtype=torch.float32)
    lines = (folder / f"samples/eval-sums-{evaluation}.jsonl").read_text().splitlines()
    gaps = []
    for sample in map(json.loads, lines[:16]):
        tokens = torch.tensor(sample["tokens"])
        with torch.no_grad():
            log_probs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        expected = log_probs.gather(1, tokens[1:, None])[:, 0].numpy()
        sampled = np.array(sample["rollout_log_probs"])
        gaps.append(np.abs(expected[-len(sampled) :] - sampled).max())
    return max(gaps)


def test_an_evaluation_scores_its_own_weights_while_training_moves_on(tmp_path):
    gate, folder = tmp_path / "gate", tmp_path / "run"
    flags = (
        f"{JOB} --colocate --eval-overflow-policy skip --check-weight-update-equal "
        f"--save-interval 1 --save-hf {folder}/hf-{{rollout_id}}"
    )
    with running(folder, flags, env=os.environ | {"GATE": str(gate)}) as job:
        job.until('"train/step"', times=3)  # the first evaluation has sampled nothing yet
        gate.touch()
        run = job.finish()

    assert run.series("eval/step") == [0, 2]
    assert run.checks["eval_weight_version"]["count"] == 2
    assert log_prob_gap(folder, evaluation=0, export=0) < 1e-4
    assert log_prob_gap(folder, evaluation=0, export=1) > 1e-3
    assert log_prob_gap(folder, evaluation=2, export=2) < 1e-4


def test_a_dead_engine_loses_one_evaluation_and_is_replaced(tmp_path):
    gate, folder = tmp_path / "gate", tmp_path / "run"
    flags = f"{JOB} --engine transformers"
    with running(folder, flags, env=os.environ | {"GATE": str(gate)}) as job:
        job.until('"train/step"', times=2)
        job.actor("eval-engine-0").kill()
        gate.touch()
        run = job.finish()

    assert run.series("eval/step") == [1, 2]
    assert run.result["engine_restarts"] == 1
    assert run.result["restarts"] == 0
