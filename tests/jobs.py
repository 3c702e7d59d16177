"""What several test files share: miniatures, plans, and running the command line."""

import importlib.metadata
import importlib.util
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_rl.config.hub import cache_dir
from rocm_rl.models.miniature.cache import ensure_miniature
from rocm_rl.models.miniature.shrink import shrink_config
from rocm_rl.models.shape import read_config
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.host import target_host

ROOT = Path(__file__).parent.parent
QWEN3, QWEN35, MIMO = "Qwen/Qwen3-4B", "Qwen/Qwen3.5-9B", "XiaomiMiMo/MiMo-7B-RL"
GLM4, GLM47 = "zai-org/GLM-Z1-9B-0414", "zai-org/GLM-4.7-Flash"
QWEN3_MOE, QWEN35_MOE = "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-35B-A3B"
DEEPSEEK, KIMI = "deepseek-ai/DeepSeek-V3", "moonshotai/Kimi-K2-Instruct"
MODELS = {"qwen3": QWEN3, "qwen3_5": QWEN35, "glm4": GLM4, "glm4_moe_lite": GLM47, "mimo": MIMO}
MODELS |= {"qwen3_moe": QWEN3_MOE, "qwen3_5_moe": QWEN35_MOE}
MODELS |= {"deepseek_v3": DEEPSEEK, "kimi_k2": KIMI}
# GLM-4.5's features, at sizes of no account: a miniature replaces them.
GLM45 = {
    "model_type": "glm4_moe",
    **dict.fromkeys(
        ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"),
        4,
    ),
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "n_routed_experts"), 128
    ),
    **dict.fromkeys(("attention_bias", "use_qk_norm", "norm_topk_prob"), True),
    **{"head_dim": 128, "partial_rotary_factor": 0.5, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    **{"n_shared_experts": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3},
    **{"num_nextn_predict_layers": 1, "vocab_size": 151552, "max_position_embeddings": 131072},
}
DEEP = "/4"  # after a family, it names a miniature of four layers
JOB = (
    "--prompt-data prompts.jsonl --rm-type math --num-rollout 4 "
    "--rollout-batch-size 4 --n-samples-per-prompt 4"
)
SMALL = (
    "--rollout-batch-size 2 --n-samples-per-prompt 8 --num-rollout 2 "
    "--rollout-max-response-len 32 --lr 2e-4"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def unquantized_config(family):
    """DeepSeek-V3 and Kimi-K2 are published in FP8."""
    config = read_config(MODELS[family])
    config.pop("quantization_config", None)
    return config


def miniature(family):
    if family.endswith(DEEP):
        config = read_config(MODELS[family.removesuffix(DEEP)])
        return ensure_miniature(shrink_config(config, stages=4))
    if family in MODELS:
        return ensure_miniature(
            shrink_config(unquantized_config(family), ways=4 if family == "qwen3_5" else 1)
        )
    if family == "glm4_moe":
        return ensure_miniature(shrink_config(GLM45))
    config = read_config(MIMO) | {"model_type": family, "num_nextn_predict_layers": 0}
    del config["attention_bias"]
    if family == "llama":
        config |= {"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE}
    return ensure_miniature(shrink_config(config))


def config_folder(family, parent):
    """A model that is only its config, which is enough to rehearse."""
    config = unquantized_config(family) if family in MODELS else GLM45
    if family in MODELS and config == read_config(MODELS[family]):
        return MODELS[family]
    (parent / "config.json").write_text(json.dumps(config))
    return parent


def plan(flags="", target="cpu", model=QWEN3, stack=None, env=None, search=False, **options):
    """Plan a small job. Without `search` it has the layout that its flags name, on any target."""
    if not search and (target != "cpu" or options.get("rehearse_for")):
        flags = f"--no-layout-search {flags}"
    argv = ["--hf-checkpoint", str(model), *shlex.split(f"{JOB} {flags}")]
    return make_plan(argv, target_host(target, stack), env=env or {}, **options)


def cli(*args, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "rocm_rl", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def launcher(name):
    return ["bash", str(ROOT / "amd" / f"run_{name}.sh")]


class Finished:
    """A run folder, read back."""

    def __init__(self, folder):
        self.folder = folder
        self.result = json.loads((folder / "result.json").read_text())
        self.rows = [
            json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()
        ]
        self.checks = {check["name"]: check for check in self.result["checks"]}

    def series(self, name):
        return [row[name] for row in self.rows if name in row]


def train(run_dir, flags, model=QWEN3, status=0, prefix=()):
    done = cli(
        "train",
        "--hf-checkpoint",
        model,
        *shlex.split(f"{JOB} {flags}"),
        "--run-dir",
        run_dir,
        prefix=prefix,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return Finished(run_dir)


def unpacked(package, version):
    """A folder that holds that release's wheel from the index, without its dependencies."""
    folder = cache_dir() / "test-sources" / f"{package}-{version}"
    if not folder.exists():
        draft = folder.with_name(f"draft-{package}-{version}")
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-compile",
            "--upgrade",
        ]
        done = subprocess.run(
            [*pip, "--target", draft, f"{package}=={version}"], capture_output=True, text=True
        )
        assert done.returncode == 0, f"{package} {version} could not be downloaded:\n{done.stderr}"
        draft.rename(folder)
    return folder


def sglang_source(version):
    """The folder that holds that release's `sglang` package."""
    if importlib.metadata.version("sglang") == version:
        return Path(importlib.util.find_spec("sglang").origin).parent.parent
    return unpacked("sglang", version)


def public_data(name):
    """Public data is not part of the project. It is looked for beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path
