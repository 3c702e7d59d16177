"""SGLang gets OLMo 3's RoPE in the keys that it reads, whichever transformers saved the model."""

import json

import pytest

from rocm_rl.engine.model_folder import folder_for_sglang

PLAIN = {"rope_type": "default", "rope_theta": 1234.0}
SCALING = {"rope_type": "yarn", "factor": 8.0}
YARN = PLAIN | SCALING


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"rope_theta": 1234.0, "rope_scaling": None}, PLAIN),
        ({"rope_theta": 1234.0, "rope_scaling": SCALING}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}}, YARN),
    ],
)
def test_the_base_and_the_scaling_reach_sglang(tmp_path, saved, expected):
    model = tmp_path / "olmo3"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"model_type": "olmo3", **saved}))
    (model / "model.safetensors").touch()

    config = json.loads((folder_for_sglang(model, tmp_path) / "config.json").read_text())
    assert config == {"model_type": "olmo3", "rope_theta": 1234.0, "rope_scaling": expected}
