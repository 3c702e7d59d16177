"""What a model's config.json says about images."""

from collections.abc import Sequence
from typing import Any

from rocm_rl.models.vision.image import PlacedImage

# transformers writes an image's or a video's features over each token with one of these ids.
MEDIA_TOKEN_KEYS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index")
STAND_IN_TOKEN = 0


def has_vision_tower(config: dict[str, Any]) -> bool:
    return bool(config.get("vision_config"))


def media_tokens(config: dict[str, Any]) -> tuple[int, ...]:
    """Return the tokens that only an image or a video may have. The image's comes first."""
    tokens = [config.get(key) for key in MEDIA_TOKEN_KEYS]
    return tuple(token for token in tokens if token is not None)


def without_stray_media_tokens(
    tokens: Sequence[int], images: Sequence[PlacedImage], media: Sequence[int]
) -> list[int]:
    """Return the tokens as the model reads them, in the engine and in the trainer.

    A policy can sample an image's token, for which there is no image. That ends its turn, so no
    log-prob has depended on the token yet, and later turns read another in its place.
    """
    inputs = [STAND_IN_TOKEN if token in media else token for token in tokens]
    for placed in images:
        inputs[placed.start : placed.end] = tokens[placed.start : placed.end]
    return inputs
