"""Store a sample's images: as thumbnails for the report, and as files with --save-samples."""

from pathlib import Path
from typing import Any

from rocm_rl.models.vision.image import data_url, encoded
from rocm_rl.rollout.data.image_parts import Part, image_part, replace_images
from rocm_rl.rollout.sample import Sample

FOLDER = "images"  # beside the sample files
THUMBNAIL_SIDE = 256
MAX_THUMBNAILS = 8


def thumbnails(sample: Sample) -> list[dict[str, Any]]:
    """Return small copies of the first images. They are made of the pixels that the model got."""
    prompt_length = len(sample.prompt_tokens)
    shown = []
    for placed in sample.images[:MAX_THUMBNAILS]:
        pixels = placed.image.pixels()
        pixels.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        url = data_url(encoded(pixels, "jpeg"), "jpeg")
        shown.append({"in_prompt": placed.start < prompt_length, "thumbnail": url})
    return shown


def save_images(sample: Sample, folder: Path) -> list[str]:
    """Write each image that no earlier sample had. Return their paths within `folder`."""
    paths = []
    for placed in sample.images:
        image = placed.image
        path = f"{FOLDER}/{image.digest}.{image.format}"
        if not (folder / path).exists():
            (folder / FOLDER).mkdir(exist_ok=True)
            (folder / path).write_bytes(image.data)
        paths.append(path)
    return paths


def with_paths(messages: Any, paths: list[str]) -> Any:
    """Return the messages with these paths as their images. Any further image has none."""
    remaining = iter(paths)

    def with_path(part: Part) -> Part:
        path = next(remaining, None)
        return image_part(path) if path else {"type": "image"}

    return replace_images(messages, with_path)
