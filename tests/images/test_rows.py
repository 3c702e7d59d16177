"""Images in a data file: every layout gives the same prompt, and every fault names its row."""

import base64
import csv
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow
import pyarrow.parquet
import pytest

from rocm_rl.cli.api.keywords import prompt_file
from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.models.vision.image import EXIF_ORIENTATION, Image, data_url
from rocm_rl.rollout.data.dataset import PromptDataset
from tests.images.vision_models import (
    IMAGE_TOKEN,
    Reference,
    dataset,
    file_of,
    image,
    noise,
    template_of,
    user,
)
from tests.rollout.agents.scripted import published_template

WIDE = file_of(noise(48, 16))
TALL = file_of(noise(16, 32), "jpeg")
WIDE_BASE64 = base64.b64encode(WIDE).decode()
WIDE_URL = data_url(WIDE, "png")


def write_rows(folder, *rows):
    (folder / "wide.png").write_bytes(WIDE)
    (folder / "tall.jpg").write_bytes(TALL)
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"label": "1", "images": []} | row) + "\n" for row in rows))
    return path


def first_prompt(template, path, **reading):
    return dataset(template, path, **reading).take(0, 1)[0]


def with_part(part):
    return {"prompt": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}


def png_header(width, height):
    """Return the start of a PNG that claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + WIDE[24:29]
    return WIDE[:12] + header + struct.pack(">I", zlib.crc32(header)) + WIDE[33:]


LAYOUTS = {
    "tag and path": {"prompt": "<image>What?", "images": ["wide.png"]},
    "no tag": {"prompt": "What?", "images": "wide.png"},
    "data URL": {"prompt": "<image>What?", "images": [WIDE_URL]},
    "base64": {"prompt": "<image>What?", "images": [WIDE_BASE64]},
    "verl": {"prompt": "<image>What?", "images": [{"image": "wide.png"}]},
    "ShareGPT": {"prompt": [{"from": "human", "value": "<image>What?"}], "images": ["wide.png"]},
    "TRL": with_part({"type": "image"}) | {"images": ["wide.png"]},
    "padded": with_part({"type": "image", "image": "", "text": ""}) | {"images": ["wide.png"]},
    "Qwen": with_part(image("wide.png")),
    "transformers": with_part({"type": "image", "path": "wide.png"}),
    "OpenAI": with_part({"type": "image_url", "image_url": {"url": WIDE_URL}}),
    "Anthropic": with_part({"type": "image", "source": {"type": "base64", "data": WIDE_BASE64}}),
}


@pytest.fixture(scope="module")
def expected_tokens(model_folder):
    return Reference(model_folder("qwen3_vl")).prompt([user(noise(48, 16), "What?")])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_processors_tokens(layout, template, expected_tokens, tmp_path):
    prompt = first_prompt(template, write_rows(tmp_path, LAYOUTS[layout]))
    assert prompt.tokens == expected_tokens
    [placed] = prompt.images
    assert placed.image.data == WIDE
    assert prompt.tokens[placed.start : placed.end] == [IMAGE_TOKEN] * 12
    assert prompt.prompt[0]["content"][0] == {"type": "image_url", "image_url": {"url": WIDE_URL}}


def test_parquet_and_csv_give_the_same_data_as_jsonl(template, tmp_path):
    row = {"prompt": "<image> or <image>?", "label": "1", "images": ["wide.png", "tall.jpg"]}
    expected = dataset(template, write_rows(tmp_path, row))
    stored = [{"bytes": WIDE, "path": "gone.png"}, {"bytes": None, "path": "tall.jpg"}]
    table = pyarrow.Table.from_pylist([row | {"images": stored}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([row.keys(), row.values()])

    for name in ("rows.parquet", "rows.csv"):
        found = dataset(template, tmp_path / name)
        assert found.take(0, 1) == expected.take(0, 1)
        assert found.digests == expected.digests

    (tmp_path / "wide.png").write_bytes(file_of(noise(48, 16, seed=1)))
    assert dataset(template, tmp_path / "rows.jsonl").digests != expected.digests


def test_rows_of_text_may_stand_between_rows_with_images(template, tmp_path):
    no_images = [None, float("nan"), "", [None], {"bytes": None, "path": None}]
    path = write_rows(
        tmp_path, LAYOUTS["no tag"], *({"prompt": "?", "images": x} for x in no_images)
    )
    with path.open("a") as file:
        print(json.dumps({"prompt": "?", "label": "1"}), file=file)
    assert [len(prompt.images) for prompt in dataset(template, path).take(0, 7)] == [1] + [0] * 6


def test_a_row_with_its_image_under_another_name_is_not_taken_for_text(template, tmp_path):
    path = write_rows(tmp_path)
    path.write_text(json.dumps({"prompt": "?", "label": "1", "image": "wide.png"}))
    with pytest.raises(UsageError, match=r"line 1: no field 'images'.* it has 'image'"):
        dataset(template, path)


def test_a_photo_in_parquet_may_be_larger_than_a_row_of_text(template, tmp_path):
    photo = WIDE + bytes(9 << 20)  # a decoder ignores what follows the image
    row = {"prompt": "?", "label": "1", "images": [{"bytes": photo, "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    [placed] = first_prompt(template, tmp_path / "rows.parquet").images
    assert placed.image.size == (48, 16)


def test_rows_from_python_may_hold_pillow_images_bytes_and_paths(template, tmp_path, monkeypatch):
    monkeypatch.chdir(write_rows(tmp_path).parent)
    (tmp_path / "inputs").mkdir()
    sources = [noise(48, 16), WIDE, Path("wide.png"), "wide.png"]
    file = prompt_file([{"prompt": "?", "label": "1", "images": sources}], tmp_path / "inputs")
    images = first_prompt(template, Path(file)).images
    assert [placed.image.pixels().tobytes() for placed in images] == [noise(48, 16).tobytes()] * 4


def embedded(data):
    return {"prompt": "<image>", "images": [data_url(data, "png")]}


FAULTS = [
    ({"prompt": "<image>", "images": ["gone.png"]}, r"image 1 \(gone.png\) is missing"),
    ({"prompt": "<image>", "images": ["."]}, "is missing"),
    ({"prompt": "<image>", "images": ["x" * 5000]}, "is missing"),
    ({"prompt": "<image>", "images": ["rows.jsonl"]}, "is not a PNG, JPEG"),
    ({"prompt": "<image>", "images": ["http://127.0.0.1:1/a.png"]}, "never fetched"),
    ({"prompt": "<image>", "images": [7]}, "must be a path, bytes or a data URL"),
    ({"prompt": "<image>", "images": ["data:image/png;base64,A"]}, "not valid base64"),
    (embedded(b"<svg onload='alert(1)'/>"), "is not a PNG, JPEG"),
    (embedded(WIDE[:400]), "image 1 is damaged"),
    (embedded(TALL[:-200]), "image 1 is damaged"),
    (embedded(png_header(9000, 9000)), "more than 64,000,000 pixels"),
    (embedded(png_header(90_000, 90_000)), "more than 64,000,000 pixels"),
    (embedded(file_of(noise(404, 4))), "at most 100 times the other"),
    ({"prompt": "<image><image>", "images": ["wide.png"]}, "2 <image>, and 'images' has 1"),
    ({"prompt": "<image>"}, "1 <image>, and 'images' has 0"),
    ({"prompt": "<image>", "images": [None]}, "1 <image>, and 'images' has 0"),
    (LAYOUTS["Qwen"] | {"images": ["wide.png"]}, "images of their own, and no <image>"),
    (with_part({"type": "video", "video": "a.mp4", "text": ""}), "text parts and image parts"),
    ({"prompt": "?", "images": ["wide.png"] * 17}, "17 images, and --max-images-per-sample is 16"),
    ({"prompt": "<|image_pad|>", "images": ["wide.png"]}, "the model's own token for an image"),
    ({"prompt": [user("?"), user() | {"role": "assistant", "content": [image("a")]}]}, "assistant"),
]


@pytest.mark.parametrize(("row", "cause"), FAULTS)
def test_a_fault_names_its_row(row, cause, template, tmp_path):
    path = write_rows(tmp_path, LAYOUTS["Qwen"], row)
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{cause}"):
        dataset(template, path)


def test_a_job_without_images_refuses_a_row_with_one(template, tmp_path):
    path = write_rows(tmp_path, {"prompt": "Text"}, LAYOUTS["Qwen"])
    with pytest.raises(UsageError, match=r"line 2: a message has an image\. Give --use-images"):
        PromptDataset(path, DataSettings(prompt_data=str(path)), template.tokenizer, 100)


def test_an_images_tokens_count_towards_the_length(template, expected_tokens, tmp_path):
    path = write_rows(tmp_path, LAYOUTS["Qwen"], {"prompt": "What?"})
    assert dataset(template, path, max_tokens=len(expected_tokens)).too_long == 0
    assert dataset(template, path, max_tokens=len(expected_tokens) - 1).too_long == 1


def test_sft_trains_the_answers_and_no_image(template, tmp_path):
    messages = [
        {"role": "user", "content": "<image>One?"},
        {"role": "assistant", "content": "Wide <image>"},
        {"role": "user", "content": "Two?<image>"},
        {"role": "assistant", "content": "Tall"},
    ]
    path = write_rows(tmp_path, {"prompt": messages, "images": ["wide.png", "tall.jpg"]})
    prompt = first_prompt(template, path, conversations=True, stops=(258,))
    trained = np.array(prompt.tokens)[np.array(prompt.loss_mask) > 0]
    assert template.tokenizer.decode(trained) == "Wide <image><|im_end|>Tall<|im_end|>"
    assert [placed.image.data for placed in prompt.images] == [WIDE, TALL]
    spans = [index for placed in prompt.images for index in range(placed.start, placed.end)]
    assert spans == np.flatnonzero(np.array(prompt.tokens) == IMAGE_TOKEN).tolist()


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_vl", "qwen3_vl"), ("qwen3_vl", "qwen3_5_think"), ("idefics3", "smolvlm")],
)
def test_published_templates_give_their_own_tokens(family, name, model_folder, tmp_path):
    folder = model_folder(family)
    template = template_of(folder)
    reference = Reference(folder)
    reference.tokenizer.chat_template = published_template(name)
    template.images.processor._processor.chat_template = published_template(name)

    system = {"role": "system", "content": "Be brief."}
    path = write_rows(tmp_path, {"prompt": [system, *LAYOUTS["Qwen"]["prompt"]]})
    messages = [user("Be brief.") | {"role": "system"}, user(noise(48, 16), "What?")]
    assert first_prompt(template, path).tokens == reference.prompt(messages)


def test_pixels_are_upright_opaque_and_within_the_limit():
    upright = noise(32, 16)
    exif = PIL.Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    sideways = file_of(upright.rotate(90, expand=True), exif=exif)
    assert Image.of(sideways, 1024).pixels().tobytes() == upright.tobytes()

    clear = file_of(PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0)))
    assert Image.of(clear, 1024).pixels().getpixel((0, 0)) == (255, 255, 255)
    grey = file_of(PIL.Image.new("I;16", (8, 8), 0x8000))
    assert Image.of(grey, 1024).pixels().getpixel((0, 0)) == (128, 128, 128)
    assert Image.of(file_of(noise(256, 64)), 1024).pixels().size == (64, 16)


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_as_pillow_turns_it(orientation):
    exif = PIL.Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    photo = file_of(noise(32, 16), "jpeg", exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(photo)))
    assert Image.of(photo, 1024).pixels().tobytes() == expected.tobytes()


def test_a_photo_is_turned_whatever_else_its_camera_wrote():
    """Pillow cannot write such a tag, and its own function for turning a photo tries to."""
    resolution_unit, short, text = 0x0128, 3, 2
    orientation = struct.pack(">HHIH2x", EXIF_ORIENTATION, short, 1, 6)
    unit_as_text = struct.pack(">HHI4s", resolution_unit, text, 3, b"mm")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation + unit_as_text + bytes(4)
    photo = file_of(noise(32, 16), "jpeg", exif=exif)
    assert Image.of(photo, 1024).pixels().size == (16, 32)
