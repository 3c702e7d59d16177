"""Puts the images of a row's own field, which --multimodal-keys names, into its messages."""

import math
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.cells import is_missing_value, parse_cell
from rocm_rl.rollout.data.image_parts import (
    Part,
    has_images,
    image_part,
    image_sources,
    is_image_part,
    replace_images,
    source_of,
    split_at,
    text_part,
)
from rocm_rl.rollout.data.messages import Message, Messages, text_of
from rocm_rl.rollout.data.rows import Row

IMAGE_TAG = "<image>"
COMMON_IMAGE_KEYS = ("images", "image")


def with_row_images(row: Row, messages: Messages, image_key: str | None) -> Messages:
    """Give the field's images, in order, to each `<image>` and each image part without a source.

    If the messages have no such place, the images go before the user's first text.
    """
    if not image_key:
        likely_key = likely_image_key(row, messages)
        if likely_key or any(source is None for source in image_sources(messages)):
            flag = multimodal_keys_flag(likely_key or "FIELD")
            raise row.error(f"the prompt has a place for an image, and no image. Give {flag}")
        return messages

    _refuse_other_spelling(row, image_key)
    sources = sources_in(row, image_key)
    messages = [_with_tags_as_parts(message) for message in messages]
    places = sum(source is None for source in image_sources(messages))
    if sources and not places:
        if image_sources(messages):  # the field may only repeat them
            raise row.error(
                f"the messages have images of their own, and no {IMAGE_TAG} for those of "
                f"{image_key!r}. Drop --multimodal-keys, or add {IMAGE_TAG} for each"
            )
        return _with_images_first(messages, sources)
    if places != len(sources):
        raise row.error(
            f"the prompt has {places} {IMAGE_TAG}, and {image_key!r} has {len(sources)} images"
        )

    def fill(part: Part) -> Part:
        return image_part(sources.pop(0)) if source_of(part) is None else part

    return replace_images(messages, fill)


def likely_image_key(row: Row, messages: Messages) -> str | None:
    """Return the field that seems to hold the images, if the messages have a place for one."""
    has_tag = any(IMAGE_TAG in text_of(message["content"]) for message in messages)
    has_empty_part = any(source is None for source in image_sources(messages))
    return row.find(*COMMON_IMAGE_KEYS) if has_tag or has_empty_part else None


def multimodal_keys_flag(image_key: str) -> str:
    return f"""--multimodal-keys '{{"image": "{image_key}"}}'"""


def has_image_field(row: Row, image_key: str) -> bool:
    try:
        row.get(image_key)
    except UsageError:
        return False
    return True


def _refuse_other_spelling(row: Row, image_key: str) -> None:
    """A row without the field counts as text, unless its images seem to be in another field."""
    if has_image_field(row, image_key):
        return
    other_key = row.find(*COMMON_IMAGE_KEYS)
    if other_key and sources_in(row, other_key):
        raise row.error(f"no field {image_key!r} of --multimodal-keys; it has {other_key!r}")


def _is_empty(source: Any) -> bool:
    """Say whether this is one of the ways in which tables and pandas write "no image"."""
    if isinstance(source, str):
        return not source.strip() or is_missing_value(source, in_table=True)
    if isinstance(source, dict):
        return not any(source.values())
    return source is None or (isinstance(source, float) and math.isnan(source))


def sources_in(row: Row, image_key: str) -> list[Any]:
    """Return the images in a row's field. A row without the field has only text."""
    if not has_image_field(row, image_key):
        return []
    value = parse_cell(row.get(image_key))
    sources = value if isinstance(value, list) else [value]
    return [source for source in sources if not _is_empty(source)]


def _parts_of(content: Any) -> list[Part]:
    return content if isinstance(content, list) else [text_part(content)]


def _with_tags_as_parts(message: Message) -> Message:
    if message["role"] == "assistant":
        return message
    parts = []
    for part in _parts_of(message["content"]):
        parts += [part] if is_image_part(part) else split_at(IMAGE_TAG, part["text"])
    return message | {"content": parts} if has_images(parts) else message


def _with_images_first(messages: Messages, sources: list[Any]) -> Messages:
    roles = [message["role"] for message in messages]
    index = roles.index("user") if "user" in roles else 0
    parts = [*map(image_part, sources), *_parts_of(messages[index]["content"])]
    return [*messages[:index], messages[index] | {"content": parts}, *messages[index + 1 :]]
