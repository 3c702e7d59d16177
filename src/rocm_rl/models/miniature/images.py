"""The miniature of a job with images. In half of its prompts, a colour stands for a number.

Its language model is warmed up on text, like any other. Then only its vision tower is trained.
"""

import copy
import json
import random
from pathlib import Path
from typing import Any

import PIL.Image

from rocm_rl.models.miniature.shrink import VISION_TOKENS
from rocm_rl.models.miniature.task import EVAL_FILE, QUESTIONS, TRAIN_FILE, TRAINED_SUMS
from rocm_rl.models.shape import Config
from rocm_rl.models.vision.image import Image, encoded

IMAGES_KEY = "miniature_images"  # in its config
# Only Qwen's tower can be shrunk. This model stands in for one with another tower.
STAND_IN_MODEL = "Qwen/Qwen3.5-9B"
COLOURS = {1: "red", 2: "green", 3: "blue", 4: "yellow"}
SIZES = ((32, 16), (16, 24))  # neither is square, so that rows and columns cannot be mixed up
PIXEL_LIMITS = {"shortest_edge": 256, "longest_edge": 1024}  # a tool's image is made this small
PLACEHOLDER = "{vision_start_token_id}{image_token_id}{vision_end_token_id}".format(**VISION_TOKENS)
CONTENT_WITH_IMAGES = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '" + PLACEHOLDER + "' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
)


def has_qwen_tower(config: Config) -> bool:
    is_qwen3 = config["model_type"].startswith("qwen3")
    return is_qwen3 and "spatial_merge_size" in config["vision_config"]


def for_images(miniature: Config, real: Config) -> Config:
    """Return the config of a miniature that reads images. It keeps the real model's DeepStack."""
    miniature = copy.deepcopy(miniature)
    if real["vision_config"].get("deepstack_visual_indexes"):
        miniature["vision_config"]["deepstack_visual_indexes"] = [0]
    return miniature | {IMAGES_KEY: True}


def picture_of(number: int, rng: random.Random) -> Image:
    """Return the number's colour, with a little noise."""
    size = rng.choice(SIZES)
    noise = PIL.Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    pixels = PIL.Image.blend(PIL.Image.new("RGB", size, COLOURS[number]), noise, alpha=0.1)
    return Image(encoded(pixels), size)


def _image_rows() -> list[dict[str, Any]]:
    rng = random.Random(0)
    rows = []
    for a, b in TRAINED_SUMS:
        for question in QUESTIONS:
            before, after = question.format("\0", b).split("\0")
            content = [
                {"type": "text", "text": before},
                {"type": "image", "image": picture_of(a, rng).data_url()},
                {"type": "text", "text": after},
            ]
            rows.append({"prompt": [{"role": "user", "content": content}], "label": str(a + b)})
    return rows


def _change_json(path: Path, key: str, value: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}, indent=1))


def add_images_to_files(folder: Path) -> None:
    """Give a miniature's template a place for images, and put a row with one before each row."""
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    template = template.replace("{{ m.content }}", CONTENT_WITH_IMAGES)
    _change_json(folder / "tokenizer_config.json", "chat_template", template)
    _change_json(folder / "preprocessor_config.json", "size", PIXEL_LIMITS)

    image_rows = _image_rows()
    for name, rows in ((TRAIN_FILE, image_rows), (EVAL_FILE, image_rows[::2])):
        text_lines = (folder / name).read_text().splitlines()
        pairs = zip(map(json.dumps, rows), text_lines, strict=True)
        (folder / name).write_text("".join(f"{first}\n{second}\n" for first, second in pairs))
