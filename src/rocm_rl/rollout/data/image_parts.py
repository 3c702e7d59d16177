"""Finds the images in a message's content, in the layouts of OpenAI, Anthropic, MCP and Qwen.

An image's source is a path, bytes, a data URL, a Pillow image, or `{"bytes", "path"}` as Hugging
Face's data sets store it. A remote URL is never fetched.
"""

import base64
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image

from rocm_rl.models.vision.image import MAX_FILE_BYTES, BadImage, encoded

Part = dict[str, Any]

IMAGE_PART_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("image", "image_url", "url", "path", "bytes")
# While a message is plain text, this private-use character stands for each of its images.
IMAGE_MARK = "\U0010fffc"
REMOTE_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://")
# The start of a PNG, JPEG, GIF or WebP file in base64.
BARE_BASE64 = re.compile(r"iVBORw0KGgo|/9j/[\w+/]{60}|R0lGOD[dl]|UklGR[\w+/]{6}XRUJQ")


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PART_TYPES


def has_images(content: Any) -> bool:
    return isinstance(content, list) and any(map(is_image_part, content))


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(source: Any) -> Part:
    return {"type": "image", "image": source}


def openai_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def source_of(part: Part) -> Any:
    """Return where an image part's image is, or None if the part only marks its place."""
    holder = part.get("source") or part  # Anthropic nests what MCP has in the part itself
    if not isinstance(holder, dict):
        return holder
    if holder.get("data") and isinstance(holder["data"], str):
        return f"data:;base64,{holder['data']}"
    for key in SOURCE_KEYS:
        source = holder.get(key)
        if isinstance(source, dict) and "url" in source:
            return source["url"]
        is_blank = isinstance(source, str) and not source  # a table gives each part every key
        if source is not None and not is_blank:
            return source
    return None


def image_sources(messages: list[Any]) -> list[Any]:
    """Return the source of each image in the messages, in order."""
    sources = []
    for message in messages:
        if isinstance(message, dict) and has_images(message.get("content")):
            sources += [source_of(part) for part in message["content"] if is_image_part(part)]
    return sources


def replace_images(messages: Any, replace: Callable[[Part], Part]) -> Any:
    """Return the messages with `replace` applied to each image part. Anything else stays."""
    if not isinstance(messages, list):
        return messages
    replaced = []
    for message in messages:
        if isinstance(message, dict) and has_images(message.get("content")):
            parts = [replace(part) if is_image_part(part) else part for part in message["content"]]
            message = message | {"content": parts}
        replaced.append(message)
    return replaced


def split_at(mark: str, text: str) -> list[Part]:
    """Return a text as parts, with an image part that has no source for each `mark`."""
    parts: list[Part] = []
    for index, piece in enumerate(text.split(mark)):
        if index:
            parts.append({"type": "image"})
        if piece:
            parts.append(text_part(piece))
    return parts


def is_data_url(source: Any) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def read_source(source: Any, folder: Path) -> bytes:
    """Return an image's file. Raises `BadImage`.

    A relative path starts at `folder`, or else at the working folder.
    """
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source_of(source)
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, PIL.Image.Image):
        return _png_of(source)
    if isinstance(source, os.PathLike):
        return _read_file(Path(source), folder)
    if not isinstance(source, str) or not source.strip():
        raise BadImage(f"must be a path, bytes or a data URL, and is {source!r:.60}")

    text = source.strip()
    if is_data_url(text):
        return _decode_base64(text.partition(",")[2])
    if BARE_BASE64.match(text):
        return _decode_base64(text)
    text = text.removeprefix("file://")
    if REMOTE_URL.match(text):
        raise BadImage("is a remote URL, which is never fetched. Download it, and give its path")
    return _read_file(Path(text), folder)


def _png_of(pixels: PIL.Image.Image) -> bytes:
    if pixels.mode in ("CMYK", "YCbCr", "HSV", "F"):  # PNG has no such mode
        pixels = pixels.convert("RGB")
    try:
        return encoded(pixels)
    except (OSError, ValueError) as error:
        raise BadImage(f"is damaged ({error})") from None


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")  # some encoders leave the padding out
    except ValueError:
        raise BadImage("is not valid base64") from None


def _read_file(name: Path, folder: Path) -> bytes:
    # `Path.is_file` would raise for a name that is too long.
    path = next(filter(os.path.isfile, [folder / name, name]), None)
    if not path:
        raise BadImage(f"is missing: there is no file {str(folder / name)[:300]}")
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadImage(f"cannot be read from {path}: {error.strerror}") from None
