"""A job says so if it leaves images out, and an export prepares them as its job did."""

import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.models.vision.image import Image
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.run.launch.image_checks import image_warnings, require_image_field
from rocm_rl.trainer.checkpoint import side_files
from tests import jobs
from tests.images.test_plans import KEYS, run_of
from tests.images.test_rows import LAYOUTS, WIDE, write_rows


def as_text(template, path):
    data = DataSettings(prompt_data=str(path), apply_chat_template=True)
    return PromptDataset(path, data, template.tokenizer, 100)


@pytest.mark.parametrize(
    ("layout", "model", "flags", "advice"),
    [
        ("no tag", jobs.QWEN35, "", "Give --multimodal-keys"),
        ("tag and path", jobs.QWEN35, "", "Give --multimodal-keys"),  # the plan has not seen it
        ("tag and path", jobs.QWEN3, "", "Give a model with a vision tower"),
        ("no tag", jobs.QWEN3, "", None),
        ("tag and path", jobs.QWEN35, "--no-use-images", None),
        ("no tag", jobs.QWEN35, KEYS, None),
    ],
)
def test_a_field_of_images_that_is_not_read(layout, model, flags, advice, template, tmp_path):
    prompts = as_text(template, write_rows(tmp_path, {"prompt": "Text"}, LAYOUTS[layout]))
    warnings = image_warnings(prompts, run_of(flags, model))
    if not advice:
        assert warnings == []
        return
    [warning] = warnings
    assert advice in warning
    assert "line 2" in warning


def test_a_field_that_no_row_has_stops_training_but_not_an_evaluation(template, tmp_path):
    prompts = as_text(template, write_rows(tmp_path, LAYOUTS["no tag"]))
    run = run_of("""--multimodal-keys '{"image": "photos"}'""")
    with pytest.raises(UsageError, match=r"No row of rows\.jsonl has the field 'photos'"):
        require_image_field(prompts, run)
    assert "It is read as text" in image_warnings(prompts, run)[0]


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_export_has_the_jobs_processor_options(is_nested, model_folder, tmp_path):
    source = model_folder("idefics3")
    options = {"do_image_splitting": False, "image_seq_len": 2}
    side_files.copy_side_files(source, tmp_path)
    if is_nested:
        image_file = tmp_path / side_files.IMAGE_PROCESSOR_CONFIG
        file = tmp_path / side_files.PROCESSOR_CONFIG
        nested = {"image_processor": json.loads(image_file.read_text())}
        file.write_text(json.dumps(json.loads(file.read_text()) | nested))
        image_file.unlink()
    side_files.set_image_options(tmp_path, options)

    image = Image.of(WIDE, 1024)
    exported = ImageProcessor(tmp_path).tokens_of(image)
    assert exported == ImageProcessor(source, options).tokens_of(image)
    assert exported != ImageProcessor(source).tokens_of(image)
