"""Add images to a request to SGLang's /generate, so that it computes on exactly our tokens."""

from collections.abc import Sequence
from typing import Any

from rocm_rl.config.errors import RunError
from rocm_rl.models.vision.config import without_stray_media_tokens
from rocm_rl.models.vision.image import data_url, encoded, images_key
from rocm_rl.rollout.completion import Request


def _with_placeholders(request: Request, media: Sequence[int]) -> list[int]:
    """Cut each image's tokens to one. Given them all, SGLang would tokenise the text again."""
    inputs = without_stray_media_tokens(request.tokens, request.images, media)
    for placed in reversed(request.images):
        del inputs[placed.start + 1 : placed.end]
    return inputs


def image_fields(requests: list[Request], media: Sequence[int], cache_key: str) -> dict[str, Any]:
    """Return the fields of a batch that differ in a job with images.

    `cache_key` is the `extra_key` that the batch would have without them.
    """
    fields: dict[str, Any] = {}
    fields["input_ids"] = [_with_placeholders(request, media) for request in requests]
    distinct_images = {placed.image for request in requests for placed in request.images}
    if not distinct_images:
        return fields

    # A PNG has the same pixels in every decoder. On a GPU, SGLang has its own for JPEG.
    urls = {image: data_url(encoded(image.pixels()), "png") for image in distinct_images}
    fields["image_data"] = []
    for request in requests:
        fields["image_data"].append([urls[placed.image] for placed in request.images])
    # SGLang's prefix cache tells images apart by only 30 bits of a hash.
    fields["extra_key"] = [f"{cache_key}/{images_key(request.images)}" for request in requests]
    return fields


def require_same_length(request: Request, meta: dict[str, Any]) -> None:
    """Check that SGLang has expanded the placeholders to as many tokens as the trainer will see."""
    was_aborted = meta["finish_reason"]["type"] == "abort"
    if request.images and not was_aborted and meta["prompt_tokens"] != len(request.tokens):
        raise RunError(
            f"SGLang made {meta['prompt_tokens']} tokens of a prompt with images, and the model's "
            f"processor makes {len(request.tokens)}. Drop any --sglang-mm-* flag, or give "
            "--engine transformers."
        )
