"""Train a small vision model to name a circle's colour, which only the picture shows.

    python examples/images/colours.py FOLDER [--shuffle-images] [FLAGS OF rocm-rl train]

It draws the pictures, trains, and prints the reward on other pictures before and after. With
--shuffle-images a picture says nothing about its row's label, and the reward must stay near 0.
The sizes suit a CPU, where it takes some minutes. --dtype bf16 is faster on most.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from rocm_rl.cli import main

COLOURS = ("red", "blue")
QUESTION = "<image>What color is the circle?"
SIDE = 128
ROWS = {"train": 160, "eval": 12}
FLAGS = [
    *("--hf-checkpoint", "HuggingFaceTB/SmolVLM-256M-Instruct", "--no-save"),
    *("--multimodal-keys", '{"image": "images"}'),
    *("--image-processor-kwargs", '{"do_image_splitting": false}'),  # one tile, and not 17
    *("--custom-rm-path", f"{Path(__file__).absolute()}:reward"),
    *("--rollout-batch-size", "2", "--n-samples-per-prompt", "4"),
    *("--rollout-max-response-len", "1", "--lr", "2e-5", "--num-rollout", "4"),
    *("--eval-interval", "4", "--n-samples-per-eval-prompt", "16"),
]


def reward(sample) -> float:
    """Return 1 for the right colour, and -1 for the wrong one. So a guess earns 0 on average."""
    answer = sample.response.strip().lower()
    if answer not in COLOURS:
        return 0.0
    return 1.0 if answer == sample.label else -1.0


def draw(colour: str, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    radius = rng.randint(SIDE // 4, SIDE // 3)
    x = rng.randint(radius, SIDE - radius)
    y = rng.randint(radius, SIDE - radius)
    ImageDraw.Draw(picture).ellipse([x - radius, y - radius, x + radius, y + radius], fill=colour)
    return picture


def write_rows(folder: Path, name: str, shuffle_images: bool) -> str:
    rng = random.Random(name)
    labels = [COLOURS[number % 2] for number in range(ROWS[name])]
    files = [f"{name}-{number}.png" for number in range(ROWS[name])]
    for label, file in zip(labels, files, strict=True):
        draw(label, rng).save(folder / file)
    if shuffle_images:  # each label then has each colour equally often
        files[2::4], files[3::4] = files[3::4], files[2::4]

    path = folder / f"{name}.jsonl"
    with path.open("w") as rows:
        for label, file in zip(labels, files, strict=True):
            print(json.dumps({"prompt": QUESTION, "images": [file], "label": label}), file=rows)
    return str(path)


def train(folder: Path, flags: list[str], shuffle_images: bool) -> list[float]:
    """Train in `folder`, and return each evaluation's mean reward."""
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    paths = [
        *("--prompt-data", write_rows(data, "train", shuffle_images)),
        *("--eval-prompt-data", "colours", write_rows(data, "eval", shuffle_images)),
        *("--run-dir", str(folder / "run")),
    ]
    status = main(["train", *FLAGS, *paths, *flags])
    if status:
        sys.exit(status)
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [row["eval/colours"] for row in rows if "eval/colours" in row]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    train_flags = [word for word in sys.argv[2:] if word != "--shuffle-images"]
    rewards = train(Path(sys.argv[1]), train_flags, "--shuffle-images" in sys.argv)
    print(f"Mean reward: {rewards[0]:.2f} before training, and {rewards[-1]:.2f} after")
