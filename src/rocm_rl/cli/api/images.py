"""Turn the Pillow images and the bytes in a caller's objects into values that JSON can hold."""

import base64
import hashlib
import os
from pathlib import Path
from typing import Any

import PIL.Image

from rocm_rl.models.vision.image import BadImage, Image
from rocm_rl.rollout.data.image_parts import (
    Part,
    image_part,
    read_source,
    replace_images,
    source_of,
)
from rocm_rl.rollout.user_function import UserCodeFailed


def as_path(folder: Path, value: Any) -> str:
    """Write a row's image into `folder`, and return its path. This is a `default` for `json`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, PIL.Image.Image | bytes):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    try:
        data = read_source(value, folder)
        image_format = Image.of(data, max_pixels=1).format
    except BadImage as error:
        raise ValueError(f"an image {error}") from None
    file = folder.absolute() / f"{hashlib.sha256(data).hexdigest()[:32]}.{image_format}"
    file.write_bytes(data)
    return str(file)


def with_images_as_text(messages: Any) -> Any:
    """Return an environment's messages with each image as a path or a data URL."""

    def as_text(part: Part) -> Part:
        source = source_of(part)
        if isinstance(source, str):
            return part
        try:
            data = read_source(source, Path())
        except BadImage as error:
            raise UserCodeFailed(f"An environment's image {error}.") from None
        return image_part(f"data:;base64,{base64.b64encode(data).decode()}")

    return replace_images(messages, as_text)
