"""FP8 weight updates in a real SGLang, down gfx942's branch and with AITER's shuffle."""

import base64
import importlib.metadata
import os
import pickle
import signal
from contextlib import contextmanager

import pytest
import torch

from rocm_rl.engine.model_folder import folder_with_fp8_config
from rocm_rl.engine.sglang import SglangEngine
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.fp8_tensors import dequantize, plain_quantize
from rocm_rl.qualify.self_test.changed_weights import write_changed_weights
from rocm_rl.rocm.sglang_versions import FP8_VARIABLE, IMPORT_VARIABLE
from rocm_rl.trainer.weight_update.fp8 import quantize_bucket
from rocm_rl.trainer.weights.hf_folder import HfFolder, write_folder
from tests import fp8_models, jobs

FAMILY = "glm4_moe_lite"  # it has latent attention, a dense layer, and both kinds of expert
TOKENS = list(range(100, 140))


@contextmanager
def fp8_engine(model, scratch, is_patched=True, family=FAMILY):
    installed = {"sglang": importlib.metadata.version("sglang")}
    flags = "--sglang-quantization fp8"
    if family == "mimo":  # its config class comes with the miniature
        flags += " --sglang-trust-remote-code"
    plan = jobs.plan(flags, model=jobs.miniature(family), stack=installed)
    run = plan.runs[0]
    env = run.env | run.engine.env[0]
    env[IMPORT_VARIABLE] = "tests.engine.loops.shuffling_server"
    env["PYTHONPATH"] = os.pathsep.join([str(jobs.ROOT), os.environ.get("PYTHONPATH", "")])
    if is_patched:
        model = folder_with_fp8_config(model, run.engine.fp8, scratch)
    else:
        del env[FP8_VARIABLE]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        engine = SglangEngine(run, model, seed=0, scratch=scratch)
    try:
        yield engine
    finally:
        os.killpg(engine.server.process.pid, signal.SIGKILL)  # it leads its own process group


def update(engine, folder):
    """Send each layer in a bucket of its own."""
    buckets = {}
    for name, tensor in HfFolder(folder).items():
        buckets.setdefault(tuple(name.split(".")[:3]), []).append((name, tensor.clone()))
    engine.begin_update()
    for bucket in buckets.values():
        payload = pickle.dumps(quantize_bucket(bucket, engine.run.engine.fp8, "fp32"))
        engine.load_tensors([base64.b64encode(payload).decode()], None)
    engine.end_update(engine.version + 1)


def log_probs_in_transformers(folder):
    model = load_plain_model(folder, torch.float32)
    ids = torch.tensor(TOKENS)
    with torch.no_grad():
        log_probs = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return log_probs.gather(1, ids[1:, None]).flatten().tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The miniature with other weights: as they are, in FP8, and dequantised again."""
    changed = tmp_path_factory.mktemp("changed")
    write_changed_weights(jobs.miniature(FAMILY), changed)
    checkpoint = fp8_models.fp8_copy(changed, tmp_path_factory.mktemp("fp8") / "model")
    dequantized = tmp_path_factory.mktemp("dequantized")
    write_folder(dequantized, [dict(HfFolder(checkpoint))], checkpoint)
    return changed, checkpoint, dequantized


@pytest.fixture(scope="module")
def observed(folders, tmp_path_factory):
    changed, _, _ = folders
    seen = {}
    with fp8_engine(jobs.miniature(FAMILY), tmp_path_factory.mktemp("engine")) as engine:
        seen["loaded"] = engine.checksums()[0]
        update(engine, changed)
        seen["changed"] = engine.checksums()[0]
        seen["log_probs"] = engine.prefill(TOKENS)
        engine.scramble()
        update(engine, jobs.miniature(FAMILY))
        seen["restored"] = engine.checksums()[0]
    return seen


def test_an_update_gives_the_bytes_of_the_first_load(observed):
    scales = [name for name in observed["loaded"] if name.endswith("_scale_inv")]
    assert any("experts.w13" in name for name in scales)
    assert all(observed["changed"][name] != observed["loaded"][name] for name in scales)
    assert observed["restored"] == observed["loaded"]


def test_the_updated_engine_computes_with_the_quantised_weights(observed, folders):
    changed, _, dequantized = folders
    assert observed["log_probs"] == pytest.approx(log_probs_in_transformers(dequantized), abs=1e-3)
    assert observed["log_probs"] != pytest.approx(log_probs_in_transformers(changed), abs=1e-2)


@pytest.mark.slow
def test_an_update_gives_the_bytes_that_sglang_loads_from_a_checkpoint(observed, folders, tmp_path):
    _, checkpoint, _ = folders
    with fp8_engine(checkpoint, tmp_path, is_patched=False) as engine:
        fresh = engine.checksums()[0]
    weights = {name: fresh[name] for name in fresh if not name.endswith(("k_scale", "v_scale"))}
    assert observed["changed"] == weights


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {FAMILY}))
def test_every_familys_loader_takes_an_update(family, tmp_path):
    """Each has a loader of its own in SGLang, and Llama's skipped the scales."""
    model = jobs.miniature(family)
    with fp8_engine(model, tmp_path, family=family) as engine:
        fp8 = engine.run.engine.fp8
        loaded = engine.checksums()
        engine.scramble()
        update(engine, model)
        assert engine.checksums() == loaded
        log_probs = engine.prefill(TOKENS)

    rounded = {}
    for name, tensor in HfFolder(model).items():
        rounded[name] = dequantize(*plain_quantize(tensor, fp8)) if fp8.quantizes(name) else tensor
    (tmp_path / "rounded").mkdir()
    write_folder(tmp_path / "rounded", [rounded], model)
    assert log_probs == pytest.approx(log_probs_in_transformers(tmp_path / "rounded"), abs=1e-3)
