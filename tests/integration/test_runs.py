"""Whole jobs on real Ray, Megatron-Core and SGLang. The e2e suites run the other five families."""

import json
import re
import shutil

import pytest

from rocm_rl.trainer import store
from tests import jobs

SMALL = "--rollout-batch-size 2 --n-samples-per-prompt 8 --num-rollout 2 --rollout-max-response-len 32 --lr 2e-4"
QUICK = f"{SMALL} --rehearse --engine transformers"


def on_miniature(family):
    folder = jobs.miniature(family)
    return {"model": folder, "flags": f"{SMALL} --prompt-data {folder}/prompts.jsonl --apply-chat-template --ci-test"}


def failed_check(run):
    assert run.result["status"] == "failed"
    [check] = [check for check in run.checks.values() if check["status"] == "failed"]
    return check


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Llama on two engines beside the trainer, with its sockets traced where strace is installed."""
    folder, job = tmp_path_factory.mktemp("traced"), on_miniature("llama")
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", folder / "trace"]
    flags = f"{job['flags']} --rollout-num-gpus 2 --use-tensorboard"
    return jobs.train(folder / "run", flags, job["model"], prefix=trace if shutil.which("strace") else [])


def test_engines_share_the_load_and_follow_each_push(traced):
    assert traced.result["engine"] == "sglang" and min(traced.result["samples_by_engine"]) >= 16
    assert traced.series("rollout/weight_version") == [0, 1] and traced.result["weight_version"] == 2
    assert min(traced.series("train/grad_norm")) > 0
    assert max(traced.checks[name]["value"] for name in ("log_prob_gap", "log_prob_gap_after_push")) < 1e-3
    assert traced.checks["weight_update_equal"]["status"] == "passed"
    assert list((traced.folder / "tensorboard").rglob("events.*"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_run_connects_to_and_listens_on_loopback_only(traced):
    calls = (traced.folder.parent / "trace").read_text()
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls)
    assert len(addresses) > 50
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_colocated_after_a_self_test(tmp_path):
    job = on_miniature("qwen2")
    run = jobs.train(tmp_path, f"{job['flags']} --colocate --self-test", job["model"])
    assert run.checks["self_test/layers_grad_norm"]["count"] == 2
    assert run.checks["log_prob_gap_after_push"]["value"] < 1e-3
    assert run.result["optimizer_steps"] == 2


def test_a_skipped_push_fails_by_ten_times_the_bound(tmp_path):
    check = failed_check(jobs.train(tmp_path, f"{SMALL} --rehearse --plant-fault skip-push", status=1))
    assert check["name"] == "log_prob_gap" and check["value"] > 10 * check["bound"] == 0.01


@pytest.mark.parametrize(
    ("fault", "name"), [("undetached-mtp", "mtp_only_gradient"), ("swapped-mtp-halves", "mtp_loss")]
)
def test_planted_mtp_faults_fail_their_checkers(tmp_path, fault, name):
    flags = f"{QUICK} --ci-test --enable-mtp-training --rm-type deepscaler --plant-fault {fault}"
    assert failed_check(jobs.train(tmp_path, flags, jobs.MIMO, status=1))["name"] == name


def test_a_flipped_checkpoint_byte_is_caught_by_the_checksum_and_by_the_hash(tmp_path):
    saves = tmp_path / "saves"
    run = jobs.train(tmp_path / "save", f"{QUICK} --save {saves} --ci-save-model-hash")
    assert run.result["engine"] == "transformers" and "not SGLang" in run.result["warnings"][0]

    checkpoint = store.find(saves)
    shard = max(checkpoint.glob("*.distcp"), key=lambda path: path.stat().st_size)
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    load = f"{QUICK} --num-rollout 3 --load {saves} --ci-check-model-hash"
    assert f"the checksum of {shard.name}" in jobs.train(tmp_path / "load", load, status=1).result["error"]

    # As if the byte had flipped in memory, before the file's checksum was taken.
    manifest = json.loads((checkpoint / store.MANIFEST).read_text())
    manifest["files"][shard.name] = store.checksum(shard)
    (checkpoint / store.MANIFEST).write_text(json.dumps(manifest))
    assert failed_check(jobs.train(tmp_path / "again", load, status=1))["name"] == "model_hash"
