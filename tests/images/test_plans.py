"""What the plan makes of a job with images."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rocm_rl.config.errors import UsageError
from rocm_rl.models.miniature.images import IMAGES_KEY
from rocm_rl.models.parameters import _vision_parameters
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.plan.serve import plan_serve
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.sglang_versions import IMAGES_VARIABLE, PATCHED_SERVER_MODULE
from tests import jobs
from tests.images.test_rows import LAYOUTS, write_rows

KEYS = """--multimodal-keys '{"image": "images"}'"""


def run_of(flags, model=jobs.QWEN35, **options):
    return jobs.plan(flags, model=model, **options).runs[0]


@pytest.mark.parametrize(
    ("row", "image_key"),
    [(LAYOUTS["OpenAI"], None), (LAYOUTS["tag and path"], "images"), (LAYOUTS["TRL"], "images")],
)
def test_images_in_the_first_rows_choose_fsdp(row, image_key, tmp_path):
    rows = write_rows(tmp_path, {"prompt": "Text"}, row)
    plan = jobs.plan(f"--prompt-data {rows} --full", model=jobs.QWEN35)
    settings = plan.runs[0].settings
    assert settings.images.use_images
    assert settings.images.image_key == image_key
    assert settings.uses_fsdp
    assert any("has images, so FSDP" in note for note in plan.notes)


def test_a_vision_model_on_text_stays_on_megatron(tmp_path):
    settings = run_of(f"--prompt-data {write_rows(tmp_path, {'prompt': 'Text'})}").settings
    assert not settings.images.use_images
    assert not settings.uses_fsdp


@pytest.mark.parametrize(
    ("version", "flag"),
    [("0.5.17", "--disable-fast-image-processor"), ("1.0.1", "--image-processor-backend")],
)
def test_sglang_is_set_up_to_agree_with_the_trainer(version, flag):
    engine = run_of(f"{KEYS} --no-fast-engine", target="mi355x", stack={"sglang": version}).engine
    assert flag in engine.args
    assert engine.env[0]["SGLANG_VLM_CACHE_SIZE_MB"] == "0"
    assert engine.module == "rocm_rl.engine.compat.launch"


@pytest.mark.parametrize(
    ("flags", "model", "cause"),
    [
        (KEYS, jobs.QWEN3, "has no vision tower"),
        (f"{KEYS} --train-backend megatron", jobs.QWEN35, "Megatron trains on text only"),
        (f"{KEYS} --sglang-rl-on-policy-target fsdp", jobs.QWEN35, "wrong positions"),
        (f"{KEYS} --train-vision-tower --lora-rank 8", jobs.QWEN35, "LoRA leaves the vision tower"),
        (f"{KEYS} --use-opd --opd-teacher-load {jobs.QWEN3}", jobs.QWEN35, "would not see the"),
        ("""--multimodal-keys '{"image": ""}'""", jobs.QWEN35, "needs the name of a field"),
        ("--train-vision-tower", jobs.QWEN35, "needs images"),
        ("""--multimodal-keys '{"video": "clips"}'""", jobs.QWEN35, 'only "image" is supported'),
    ],
)
def test_refusals(flags, model, cause):
    with pytest.raises(UsageError, match=cause):
        run_of(flags, model)


def test_another_tower_gets_our_engine_and_a_stand_in_miniature(model_folder):
    folder = model_folder("idefics3")
    plan = jobs.plan(f"{KEYS} --rehearse", model=folder)
    assert plan.runs[0].engine.kind == "transformers"
    assert IMAGES_KEY in plan.runs[0].miniature
    assert any("its architecture" in line for line in plan.dropped)
    with pytest.raises(UsageError, match="Give --engine transformers"):
        run_of(f"{KEYS} --engine sglang", folder)


def test_the_tower_is_in_the_memory_and_the_forecast():
    config = read_config(jobs.QWEN35)
    shape = shape_of(config)
    exact = _vision_parameters(config["vision_config"])
    assert shape.tower.parameters(shape.hidden) == pytest.approx(exact, rel=0.03)

    job = "--train-backend fsdp --colocate --actor-num-gpus-per-node 4 --micro-batch-size 1"
    flags = ["", KEYS, f"{KEYS} --train-vision-tower"]
    runs = [
        json.loads(run_of(f"{job} {more}", target="mi355x").model_dump_json()) for more in flags
    ]
    memory = [sum(run["memory"]["trainer"].values()) for run in runs]
    seconds = [run["forecast"]["step_seconds"][0] for run in runs]
    assert memory[0] < memory[1] < memory[2]
    assert seconds[0] < seconds[1] < seconds[2]


def test_the_forecast_counts_the_towers_multiply_adds_as_torch_does():
    vision = read_config(jobs.QWEN35)["vision_config"]
    shape = shape_of(read_config(jobs.QWEN35))
    patches = 4096
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        layer = torch.nn.TransformerEncoderLayer(
            vision["hidden_size"], vision["num_heads"], vision["intermediate_size"]
        )
        layer(torch.empty(patches, 1, vision["hidden_size"]))
    expected = vision["depth"] * counter.get_total_flops() / 2
    multiply_adds = shape.tower.multiply_adds(patches // 4, shape.hidden)
    assert multiply_adds == pytest.approx(expected, rel=0.1)


def test_images_cannot_do_without_the_chat_template():
    with pytest.raises(UsageError, match="Drop --no-apply-chat-template"):
        run_of(f"{KEYS} --no-apply-chat-template")


@pytest.mark.parametrize(("model", "sees_images"), [(jobs.QWEN35, True), (jobs.QWEN3, False)])
def test_a_served_model_gets_the_engines_fixes(model, sees_images):
    plan = plan_serve(model, "mine", [], target_host("h100"), [], env={})
    [server] = plan.runs
    assert server.argv[2] == PATCHED_SERVER_MODULE
    assert (IMAGES_VARIABLE in server.env) == sees_images
    applied = [fault.id for fault in plan.faults if fault.action == "applied"]
    assert ("stale-recurrent-state-cached" in applied) == sees_images
