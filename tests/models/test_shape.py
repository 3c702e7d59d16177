import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models.parameters import stored_parameters
from rocm_rl.models.shape import read_config, shape_of
from tests import jobs

PUBLISHED = {
    jobs.QWEN35: 9_653_104_368,
    jobs.QWEN3: 4_022_468_096,
    jobs.GLM4: 9_400_279_040,
    jobs.GLM47: 31_221_488_576,
    jobs.MIMO: 7_833_409_536,
    "zai-org/GLM-5.1-FP8": 753_864_139_008,
}


@pytest.mark.parametrize("model", PUBLISHED)
def test_parameter_counts_are_the_published_ones(model):
    assert stored_parameters(read_config(model)) == PUBLISHED[model]


def test_a_nested_text_model_is_found():
    shape = shape_of(read_config(jobs.QWEN35))
    assert shape.nested
    assert shape.rope_theta == 1e7
    assert shape.rotary_percent == 0.25
    assert shape.linear_layers[:4] == (0, 1, 2, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel"}, "Cannot train model_type novel"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_type=dynamic"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"hidden_size": "wide"}, "bad hidden"),
        ({"num_hidden_layers": "many"}, "config.json"),
    ],
)
def test_models_that_would_be_trained_wrongly_are_refused(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(read_config(jobs.QWEN3) | change))
    with pytest.raises(UsageError, match=message):
        jobs.plan(model=tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "Cannot read"), ("{", "not JSON"), ("[]", "JSON object"), ("{}", "lacks")],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        jobs.plan(model=tmp_path)
