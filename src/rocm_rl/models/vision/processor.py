"""Turn images into tokens and tensors, with the model's own processor from transformers."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import PIL.Image

from rocm_rl.config.errors import UsageError
from rocm_rl.models.shape import read_config
from rocm_rl.models.vision.config import has_vision_tower, media_tokens
from rocm_rl.models.vision.image import BadImage, Image, PlacedImage, PlacedImages

MAX_CACHED_SIZES = 4096
TEXT_OUTPUTS = ("input_ids", "attention_mask")
# A processor returns one of these if its model must be told which tokens are an image's.
TOKEN_TYPE_OUTPUTS = ("mm_token_type_ids", "token_type_ids")


def _load_processor(folder: Path) -> Any:
    """Load the processor without its part for videos, which would need torchvision."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    model_type = read_config(str(folder))["model_type"]
    processor_class: Any = getattr(transformers, PROCESSOR_MAPPING_NAMES[model_type])

    class WithoutVideos(processor_class):
        @classmethod
        def get_attributes(cls) -> list[str]:
            parts = processor_class.get_attributes()
            return parts[:-1] if parts[-1] == "video_processor" else parts

    processor = WithoutVideos.from_pretrained(folder, trust_remote_code=False)
    # torchvision resizes a little differently, and not every process has it.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    return processor


def _apply_options(processor: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Set the options that are the processor's own, and return those that each call must pass."""
    image_options = processor.image_processor.valid_kwargs.__annotations__
    call_options = {}
    for name, value in options.items():
        if name in image_options:
            call_options[name] = value
        elif name in vars(processor):
            setattr(processor, name, value)
        else:  # transformers would ignore it
            raise UsageError(f"--image-processor-kwargs: the model's processor has no {name!r}.")
    return call_options


class ImageProcessor:
    """Wraps a model's processor. `options` are the keywords of --image-processor-kwargs."""

    def __init__(self, folder: Path, options: dict[str, Any] | None = None) -> None:
        config = read_config(str(folder))
        if not has_vision_tower(config) or not media_tokens(config):
            raise UsageError(f"{folder} has no vision tower, so it cannot read images.")
        try:
            self._processor = _load_processor(folder)
        except (OSError, ValueError, KeyError, ImportError) as error:
            raise UsageError(f"Cannot load the image processor of {folder}: {error}") from None
        self._options = _apply_options(self._processor, options or {})
        self.media_tokens = media_tokens(config)
        # A chat template writes this once for each image.
        self._placeholder_text = str(self._processor.image_token)
        self.placeholder = self._processor.tokenizer.convert_tokens_to_ids(self._placeholder_text)
        self._tokens_of_size = lru_cache(MAX_CACHED_SIZES)(self._process_blank)

    @property
    def chat_template(self) -> Any:
        """Return the processor's template, or None. The tokenizer's may know only text."""
        return self._processor.chat_template

    def tokens_of(self, image: Image) -> list[int]:
        """Return the tokens that take the place of the image's placeholder. Raises `BadImage`."""
        return self._tokens_of_size(image.size)

    def place(
        self, tokens: Sequence[int], images: Sequence[Image], offset: int = 0
    ) -> tuple[list[int], PlacedImages]:
        """Replace each placeholder by its image's tokens. `offset` tokens come before these."""
        remaining = iter(images)
        expanded: list[int] = []
        placed = []
        for token in tokens:
            if token != self.placeholder:
                expanded.append(token)
                continue
            image = next(remaining)
            image_tokens = self.tokens_of(image)
            placed.append(PlacedImage(image, offset + len(expanded), len(image_tokens)))
            expanded += image_tokens
        return expanded, tuple(placed)

    def model_inputs(self, input_ids: Any, images: Sequence[PlacedImage]) -> dict[str, Any]:
        """Return the keywords that the model needs beside `input_ids`, on the same device.

        `input_ids` is a tensor of [rows, tokens], and `images` are those of all rows, in order.
        """
        if not images:
            return {}
        pixels = {image: image.pixels() for image in {placed.image for placed in images}}
        outputs = self._process([pixels[placed.image] for placed in images], return_tensors="pt")
        inputs = {}
        for name, tensor in outputs.items():
            if name in TOKEN_TYPE_OUTPUTS:
                inputs[name] = (input_ids == self.media_tokens[0]).to(tensor.dtype)
            elif name not in TEXT_OUTPUTS:
                inputs[name] = tensor.to(input_ids.device)
        return inputs

    def _process(self, pixels: list[PIL.Image.Image], **options: Any) -> Any:
        text = self._placeholder_text * len(pixels)
        options |= self._options
        return self._processor(text=[text], images=[pixels], add_special_tokens=False, **options)

    def _process_blank(self, size: tuple[int, int]) -> list[int]:
        """Return the tokens of any image of this size. They do not depend on its pixels."""
        try:
            outputs = self._process([PIL.Image.new("RGB", size)])
        except (ValueError, TypeError) as error:
            raise BadImage(f"is refused by the model's processor ({error})") from None
        return [int(token) for token in outputs["input_ids"][0]]
