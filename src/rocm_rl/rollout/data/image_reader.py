"""Loads the images of messages within a job's limits, and puts their tokens into a sequence."""

import os
from pathlib import Path
from typing import Any

from rocm_rl.config.settings import ImageSettings
from rocm_rl.models.vision.image import BadImage, Image, PlacedImages
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.rollout.data import image_parts
from rocm_rl.rollout.data.messages import CannotRender, Messages

MAX_SHOWN_PATH = 200


def _describe(number: int, source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike) and not image_parts.is_data_url(source)
    if is_path and 0 < len(str(source)) <= MAX_SHOWN_PATH:
        return f"image {number} ({source})"
    return f"image {number}"


def load_images(
    messages: Messages, settings: ImageSettings, folder: Path, decodes: bool = True
) -> list[Image]:
    """Return the messages' images, or raise `CannotRender`. Relative paths start at `folder`.

    Damage after a file's header shows only if it `decodes` the pixels.
    """
    sources = image_parts.image_sources(messages)
    if len(sources) > settings.max_images_per_sample:
        raise CannotRender(
            f"there are {len(sources)} images, and --max-images-per-sample is "
            f"{settings.max_images_per_sample}"
        )
    images = []
    for number, source in enumerate(sources, start=1):
        try:
            image = Image.of(image_parts.read_source(source, folder), settings.max_image_pixels)
            if decodes:
                image.pixels()
        except BadImage as error:
            raise CannotRender(f"{_describe(number, source)} {error}") from None
        images.append(image)
    return images


def with_data_urls(messages: Messages, images: list[Image]) -> Messages:
    """Return the messages as users' code gets them: in OpenAI's layout, with data URLs."""
    urls = (image.data_url() for image in images)
    return image_parts.replace_images(messages, lambda _: image_parts.openai_part(next(urls)))


class ImageReader:
    """Holds what a job needs to read images: its limits, and the model's processor."""

    def __init__(self, settings: ImageSettings, processor: ImageProcessor) -> None:
        self.settings = settings
        self.processor = processor

    def place(
        self, tokens: list[int], images: list[Image], offset: int = 0
    ) -> tuple[list[int], PlacedImages]:
        """Expand the placeholders that the chat template wrote. Raises `CannotRender`."""
        placeholders = tokens.count(self.processor.placeholder)
        if placeholders > len(images):
            raise CannotRender(
                "the text has the model's own token for an image, where there is no image. "
                "Remove it, or name the images' field with --multimodal-keys"
            )
        if placeholders < len(images):
            raise CannotRender(
                "the chat template leaves an image out. "
                "Move it to a message of the user, or give --chat-template-path"
            )
        try:
            return self.processor.place(tokens, images, offset)
        except BadImage as error:
            raise CannotRender(f"an image {error}") from None

    def expand_mask(
        self, tokens: list[int], loss_mask: list[int], images: list[Image]
    ) -> list[int]:
        """Return the loss mask of the tokens that `place` makes of these."""
        lengths = (len(self.processor.tokens_of(image)) for image in images)
        expanded = []
        for token, is_trained in zip(tokens, loss_mask, strict=True):
            if token == self.processor.placeholder:
                expanded += [0] * next(lengths)
            else:
                expanded.append(is_trained)
        return expanded
