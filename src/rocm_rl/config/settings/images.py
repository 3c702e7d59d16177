"""The flags of a job whose prompts, tool results or SFT rows have images."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from rocm_rl.config.settings.section import Component, Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class ImageSettings(Section):
    """Where a job's images come from, and how large they may be."""

    use_images: bool = flag(
        False,
        "let the model see images (default: on with --multimodal-keys, or if the first prompts "
        "have one)",
    )
    multimodal_keys: dict[str, str] = flag(
        {},
        'JSON: the row field that holds the images, as {"image": "images"}. '
        "Each <image> in the prompt takes the next one",
    )
    max_image_pixels: Annotated[int, Field(ge=1024)] = flag(
        1 << 20, "scale an image down to at most this many pixels"
    )
    max_images_per_sample: PositiveInt = flag(
        16, "a row with more images is an error, and an episode ends before it would get more"
    )
    image_processor_kwargs: dict[str, Any] = flag(
        {}, "JSON: arguments of the model's processor, such as do_image_splitting"
    )
    train_vision_tower: bool = flag(False, "train the vision tower too, which is otherwise frozen")

    @property
    def image_key(self) -> str | None:
        return self.multimodal_keys.get("image")

    def find_problems(self, job: "Settings") -> Iterator[str]:
        for medium in sorted(self.multimodal_keys.keys() - {"image"}):
            yield f'--multimodal-keys: only "image" is supported, and not "{medium}".'
        if self.image_key == "":
            yield '--multimodal-keys needs the name of a field, as in {"image": "images"}.'
        if not self.use_images:
            if self.multimodal_keys:
                yield "--multimodal-keys cannot go with --no-use-images. Drop one."
            if self.train_vision_tower:
                yield "--train-vision-tower needs images. Give --multimodal-keys or --use-images."
            return
        if not job.uses_fsdp:
            yield "Megatron trains on text only. For images, drop --train-backend megatron."
        if job.plugins.generates:
            yield (
                "A generate or rollout plug-in of Miles or slime cannot send images here. "
                "Single turns need no plug-in. For episodes, give --tools, --env or an agent."
            )
        if job.algorithm.teacher == "sglang":
            yield "A served teacher would not see the images. Give --opd-teacher-load instead."
        if self.train_vision_tower and job.lora.lora_rank:
            yield "LoRA leaves the vision tower frozen. Drop --train-vision-tower."

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["max_image_pixels", "max_images_per_sample", "image_processor_kwargs"],
            is_on=self.use_images,
            why_off="the job has no images",
        )
