"""Find the images of a data file that a job would leave out without any error."""

from rocm_rl.config.errors import UsageError
from rocm_rl.plan.model import Run
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.fields import messages_of
from rocm_rl.rollout.data.image_column import (
    COMMON_IMAGE_KEYS,
    has_image_field,
    likely_image_key,
    multimodal_keys_flag,
    sources_in,
)
from rocm_rl.rollout.data.image_parts import image_sources
from rocm_rl.rollout.data.records import describe_place
from rocm_rl.rollout.data.rows import Row
from rocm_rl.run.launch.data_warnings import sampled_rows


def _lacks_image_field(prompts: PromptDataset, image_key: str) -> bool:
    rows = map(prompts.row, range(len(prompts)))
    return not any(has_image_field(row, image_key) for row in rows)


def _describe_missing_field(prompts: PromptDataset, image_key: str) -> str:
    field_names = ", ".join(map(repr, prompts.row(0).fields))
    return (
        f"No row of {prompts.path.name} has the field {image_key!r} of --multimodal-keys. "
        f"The first has {field_names}."
    )


def require_image_field(prompts: PromptDataset, run: Run) -> None:
    """Refuse a misspelt --multimodal-keys. Single rows may lack the field, and are text."""
    image_key = run.settings.images.image_key
    if image_key and _lacks_image_field(prompts, image_key):
        raise UsageError(_describe_missing_field(prompts, image_key))


def _unread_image_key(row: Row, prompts: PromptDataset, has_tower: bool) -> str | None:
    """Return the row's field that seems to hold images for its prompt."""
    key = row.find(*COMMON_IMAGE_KEYS)
    if not key or not sources_in(row, key):
        return None
    messages = messages_of(row, prompts.data.input_key)
    if likely_image_key(row, messages):
        return key
    # The field may only repeat the messages' images. For a text model it may be mere metadata.
    return key if has_tower and not image_sources(messages) else None


def image_warnings(prompts: PromptDataset, run: Run) -> list[str]:
    """Return a warning if the model would see the file's prompts without their images."""
    settings = run.settings
    flags = settings.images
    if flags.image_key:
        if _lacks_image_field(prompts, flags.image_key):
            return [f"{_describe_missing_field(prompts, flags.image_key)} It is read as text."]
        return []

    wants_text_only = "use_images" in flags.model_fields_set and not flags.use_images
    code_reads_rows = settings.episodes.env or settings.episodes.custom_rollout_path
    if wants_text_only or code_reads_rows:
        return []
    has_tower = run.shape.tower is not None
    for row in sampled_rows(prompts):
        key = _unread_image_key(row, prompts, has_tower)
        if not key:
            continue
        fix = multimodal_keys_flag(key) if has_tower else "a model with a vision tower"
        return [
            f"The model does not see the images in the field {key!r} of {prompts.path.name}. "
            f"Give {fix}, or --no-use-images if you mean that. "
            f"Look at {describe_place(row.place)}."
        ]
    return []
