"""A real run of the long workload, on a miniature and with shorter responses."""

import json
import runpy
from dataclasses import replace

import pytest

from benchmarks import runner
from benchmarks.job import Job
from benchmarks.workloads import LONG
from rocm_rl.models.miniature.shrink import shrink_config
from tests import jobs


@pytest.mark.slow
def test_the_trainer_gets_responses_of_the_forced_lengths(tmp_path):
    write_model = runpy.run_path(str(jobs.ROOT / "scripts/random_model.py"))["write_model"]
    script = write_model.__globals__
    small = shrink_config(script["config_of"](LONG.shape)) | {"eos_token_id": None}
    script["config_of"] = lambda name: small
    model = write_model(LONG.shape, tmp_path / "model")

    lengths = [1 + length // 100 for length in LONG.forced_lengths]
    workload = replace(LONG, forced_lengths=lengths, max_response_tokens=max(lengths))
    job = Job(tmp_path / "job", workload, "ours", 1, model, model / "prompts.jsonl")
    figures = runner.run_ours(job, ["--full"])

    assert figures["response_length"] == pytest.approx(sum(lengths) / len(lengths))
    assert figures["tail_decode_ms"] > 0
    assert {"generation", "training", "weight update"} <= figures["phases"].keys()
    assert json.loads(json.dumps(figures)) == figures
