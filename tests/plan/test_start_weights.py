"""The plan refuses stored tensors that a run would fail on or get wrong."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from rocm_rl.config.errors import UsageError
from rocm_rl.models.shape import read_config
from tests import jobs
from tests import tiny_models as models

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
TRACKER = "latest_checkpointed_iteration.txt"
EMBEDDING = "model.embed_tokens.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return models.qwen3(tmp_path_factory.mktemp("original"), tie_word_embeddings=True)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("change", [0.0, 0.25])
def test_the_head_is_tied_only_where_transformers_ties_it(model, change):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        tensors["lm_head.weight"][-1, -1] += change

    models.change_tensors(model, store_head)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == (change == 0)
    assert jobs.plan(model=model).runs[0].shape.tied == is_tied


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lacks {DOWN}"),
        (
            lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}),
            "save it again",
        ),
        (
            lambda tensors: tensors.update({"score.weight": torch.zeros(1, 64)}),
            "holds score.weight",
        ),
        (
            lambda tensors: tensors.update({EMBEDDING: torch.zeros(390, 64)}),
            r"\[390, 64\].*\[384, 64\]",
        ),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), "as I8"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(model, change, message):
    models.change_tensors(model, change)
    with pytest.raises(UsageError, match=message):
        jobs.plan(model=model)


@pytest.mark.parametrize("flags", ["--ref-load {}", "--use-opd --opd-teacher-load {}"])
def test_a_reference_or_a_teacher_that_lacks_a_tensor_is_refused(original, model, flags):
    models.change_tensors(model, lambda tensors: tensors.pop(DOWN))
    with pytest.raises(UsageError, match=f"lacks {DOWN}"):
        jobs.plan(flags.format(model), model=original)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "attention_bias=True"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias=True"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "rope_type=dynamic"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4}}, "written as 4.0"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor=None"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1}}, "attention_f"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_attention"),
        ({"is_causal": False}, "is_causal=False"),
    ],
)
def test_settings_that_the_trainer_would_not_apply_are_refused(model, changes, message):
    models.change_config(model, **changes)
    with pytest.raises(UsageError, match=message):
        jobs.plan(model=model)


def test_a_key_that_is_left_out_has_the_default_of_transformers(tmp_path):
    config = read_config(jobs.QWEN3_MOE)
    del config["norm_topk_prob"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not transformers.AutoConfig.from_pretrained(tmp_path).norm_topk_prob
    with pytest.raises(UsageError, match="norm_topk_prob=False"):
        jobs.plan(model=tmp_path)


def test_bin_weights_are_refused_with_a_command_that_converts_them(model, tmp_path, monkeypatch):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"\.bin files") as refusal:
        jobs.plan(model=model)
    monkeypatch.setattr("sys.argv", ["-c", str(model), str(tmp_path / "new")])
    exec(str(refusal.value).split('"')[1], {})
    assert jobs.plan(model=tmp_path / "new").model.family == "qwen3"


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_file_that_was_cut_short_is_refused(model, kept_bytes):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(UsageError, match="cut short"):
        jobs.plan(model=model)


def test_an_adapter_beside_the_weights_is_not_ignored(model):
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="--lora-adapter-path"):
        jobs.plan(model=model)


def test_a_single_file_wins_over_an_old_index(model):
    from rocm_rl.trainer.weights.hf_folder import HfFolder

    old = {name: tensor + 1 for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(old, model / "old.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(old, "old.safetensors")}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert HfFolder(model)[DOWN].equal(
        transformers.AutoModelForCausalLM.from_pretrained(model).state_dict()[DOWN]
    )


def test_a_reference_with_another_config_is_refused(original, model):
    models.change_config(model, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    with pytest.raises(UsageError, match=r"rope_theta is 500000\.0, not 10000"):
        jobs.plan(f"--ref-load {model}", model=original)


def test_sglang_is_refused_fp32_on_a_gpu_only():
    for flags in ("--dtype fp32", "--sglang-dtype float32"):
        with pytest.raises(UsageError, match="fp32 on a GPU"):
            jobs.plan(flags, "mi300x")
    assert (
        jobs.plan("--dtype fp32 --engine transformers", "mi300x").runs[0].settings.model.dtype
        == "fp32"
    )
    assert jobs.plan("--dtype fp32 --engine sglang").runs[0].settings.model.dtype == "fp32"


def converted(tensors, folder):
    """Write the tensors as Miles' and slime's tool does: Megatron's keys, with layers stacked."""

    def stacked(*names):
        layers = [
            [tensors[f"model.layers.{layer}.{name}.weight"] for name in names] for layer in range(2)
        ]
        return torch.stack([torch.cat(parts) for parts in layers])

    by_group = [stacked(f"self_attn.{letter}_proj").unflatten(1, (2, -1)) for letter in "qkv"]
    state = {
        "embedding.word_embeddings.weight": torch.nn.functional.pad(
            tensors[EMBEDDING], (0, 0, 0, 128)
        ),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": stacked("input_layernorm"),
        "decoder.layers.self_attention.linear_qkv.weight": torch.cat(by_group, 2).flatten(1, 2),
        "decoder.layers.self_attention.linear_proj.weight": stacked("self_attn.o_proj"),
        "decoder.layers.mlp.linear_fc1.weight": stacked("mlp.gate_proj", "mlp.up_proj"),
        "decoder.layers.mlp.linear_fc2.weight": stacked("mlp.down_proj"),
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
        "decoder.layers.mlp.linear_fc2._extra_state/shard_0_2": b"",
    }
    dcp.save(state, checkpoint_id=folder / "release", no_dist=True)
    (folder / TRACKER).write_text("release")
    return folder


@pytest.mark.parametrize("flag", ["--ref-load", "--load"])
def test_a_conversion_of_the_model_itself_is_ignored(model, tmp_path, flag):
    models.change_tensors(model, lambda tensors: tensors.update({DOWN: torch.randn(64, 128)}))
    rounded = {
        name: tensor.bfloat16() for name, tensor in load_file(model / "model.safetensors").items()
    }
    settings = (
        jobs.plan(f"{flag} {converted(rounded, tmp_path / 'copy')}", model=model).runs[0].settings
    )
    assert settings.model.ref_load is None
    assert settings.checkpoints.load is None


@pytest.mark.parametrize("flag", ["--ref-load", "--load"])
@pytest.mark.parametrize("trained", [DOWN, "model.layers.0.self_attn.q_proj.weight", EMBEDDING])
def test_a_conversion_of_other_weights_is_refused(original, tmp_path, flag, trained):
    tensors = load_file(original / "model.safetensors")
    folder = converted(tensors | {trained: tensors[trained] + 1e-4}, tmp_path)
    with pytest.raises(
        UsageError,
        match=f"1 of the 12 tensors compared differ, such as {trained}.*torch_dist_to_hf",
    ):
        jobs.plan(f"{flag} {folder}", model=original)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_conversion_that_cannot_be_read_is_refused_and_runs_no_code(original, tmp_path):
    folder = converted(load_file(original / "model.safetensors"), tmp_path / "copy")
    (folder / "release/.metadata").write_bytes(pickle.dumps(Touch(tmp_path / "touched")))
    with pytest.raises(UsageError, match=r"cannot be read.*drop --ref-load"):
        jobs.plan(f"--ref-load {folder}", model=original)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("flags", ["--ref-load {}", "--load {}", "--ref-load {}/iter_0000019"])
def test_another_frameworks_training_checkpoint_is_refused_with_its_converter(
    original, tmp_path, flags
):
    (tmp_path / "iter_0000019").mkdir()
    (tmp_path / "iter_0000019/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (tmp_path / TRACKER).write_text("19")
    with pytest.raises(
        UsageError,
        match=r"convert_torch_dist_to_hf.py --input-dir \S+iter_0000019.*--vocab-size 384",
    ):
        jobs.plan(flags.format(tmp_path), model=original)


@pytest.mark.parametrize(
    "setting", [{"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2], [1, 2]]}]
)
def test_an_adapter_that_is_more_than_plain_lora_is_refused(original, tmp_path, setting):
    prefix = "base_model.model.model.layers.0.mlp.down_proj.lora_"
    tensors = {f"{prefix}A.weight": torch.zeros(4, 128), f"{prefix}B.weight": torch.zeros(64, 4)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8} | setting))
    with pytest.raises(UsageError, match=next(iter(setting))):
        jobs.plan(f"--lora-adapter-path {tmp_path}", model=original)
