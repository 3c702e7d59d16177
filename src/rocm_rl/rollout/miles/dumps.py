"""Write and read the debug dumps of Miles and slime.

Each rollout and evaluation is one torch file of `{"rollout_id", "samples"}`. Our dumps hold only
tensors and plain values, so that reading one runs no code.
"""

import glob
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from rocm_rl.config.errors import RunError, UsageError
from rocm_rl.config.files import require_free_or_ours
from rocm_rl.config.settings import DebuggingSettings
from rocm_rl.models.vision.image import Image, PlacedImage, PlacedImages
from rocm_rl.rollout.columns import Destination
from rocm_rl.rollout.data.image_parts import replace_images
from rocm_rl.rollout.miles import sample as miles
from rocm_rl.rollout.miles.convert import Converter, from_miles
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sample import COLUMNS, Episode, Group, Sample, by_episode, column_names
from rocm_rl.rollout.user_function import UserCodeFailed, json_fallback

FIRST_KEY = b"rollout_id"  # by which an existing file is recognised as a dump
LOAD = "--load-debug-rollout-data"
PLACEHOLDER = "{rollout_id}"
# The columns that are stored beside those that Miles' own sample has.
EXTRA_COLUMNS = [
    name
    for name in column_names(Destination.ROLLOUT_DUMPS)
    if name not in ("loss_mask", "rollout_log_probs")
]


def file_of(pattern: str, name: int | str) -> Path:
    """Return the file for a rollout's number, or for `eval_N`."""
    return Path(pattern.replace(PLACEHOLDER, str(name)))


class Dumps:
    """Writes the dumps that --save-debug-rollout-data and --dump-details ask for."""

    def __init__(self, settings: DebuggingSettings, converter: Converter) -> None:
        self.converter = converter
        self.details_folder = settings.dump_details
        self.patterns = []
        if settings.save_debug_rollout_data:
            self.patterns.append(settings.save_debug_rollout_data)
        if self.details_folder:
            self.patterns.append(f"{self.details_folder}/rollout_data/{PLACEHOLDER}.pt")

    def require_free_files(self, num_rollouts: int) -> None:
        """Refuse a job whose dumps would overwrite a file that is not a dump."""
        for pattern in self.patterns:
            for file in _existing_files(pattern, num_rollouts):
                require_free_or_ours(file, FIRST_KEY)

    def write_rollout(self, name: int | str, samples: list[Sample]) -> None:
        """Write the samples as they were graded. `name` is a rollout's number, or `eval_N`."""
        if not self.patterns:
            return
        stored = []
        files: dict[Image, Any] = {}  # torch stores a tensor once, however many samples have it
        for episode_number, episode in enumerate(by_episode(samples)):
            for sample in episode:
                fields = self._to_dict(sample, episode_number)
                if sample.images:
                    fields["prompt"] = replace_images(fields["prompt"], lambda _: {"type": "image"})
                    fields["images"] = [_stored_image(placed, files) for placed in sample.images]
                stored.append(fields)
        for pattern in self.patterns:
            _save(file_of(pattern, name), name, samples=stored)

    def write_train_data(self, rollout_id: int, samples: list[Sample]) -> None:
        """Write the samples' columns as they were trained."""
        if not self.details_folder:
            return
        columns = {}
        for name in ("tokens", "advantage", *column_names(Destination.TRAIN_DUMPS)):
            columns[name] = [np.asarray(getattr(sample, name)).tolist() for sample in samples]
        file = Path(self.details_folder, "train_data", f"{rollout_id}_0.pt")
        _save(file, rollout_id, rollout_data=columns)

    def _to_dict(self, sample: Sample, episode_number: int) -> dict[str, Any]:
        import torch

        fields = self.converter.to_miles(sample).to_dict() | {"rollout_routed_experts": None}
        if sample.episode:
            fields["rollout_id"] = episode_number  # in Miles, an episode's samples share this id
        if sample.status == "failed":
            fields |= {"status": "aborted", "reward": None}
        elif sample.episode and sample.episode.step_reward is not None:
            fields["reward"] = sample.reward  # no field of the reward has the sum
        stored = to_jsonable_python(fields, fallback=json_fallback, bytes_mode="base64")

        for name, values in sample.columns().items():
            if name in EXTRA_COLUMNS:
                stored[name] = values.tolist()
        if sample.routed_experts is not None:
            stored["rollout_routed_experts"] = torch.from_numpy(sample.routed_experts.copy())
        return stored


def _stored_image(placed: PlacedImage, files: dict[Image, Any]) -> dict[str, Any]:
    import torch

    image = placed.image
    if image not in files:
        files[image] = torch.frombuffer(bytearray(image.data), dtype=torch.uint8)
    return {
        "file": files[image],
        "size": list(image.size),
        "start": placed.start,
        "length": placed.length,
    }


def _load_images(stored: dict[str, Any]) -> PlacedImages:
    if stored.get("multimodal_train_inputs") and not stored.get("images"):
        raise UserCodeFailed("it has images as tensors, and only our own dumps' images can be read")
    images = []
    for fields in stored.get("images") or []:
        width, height = fields["size"]
        image = Image(np.asarray(fields["file"]).tobytes(), (width, height))
        images.append(PlacedImage(image, fields["start"], fields["length"]))
    return tuple(images)


def _existing_files(pattern: str, num_rollouts: int) -> list[Path]:
    """Return the files that exist already, of those that so many rollouts would write."""
    path = Path(pattern).absolute()
    root = Path(path.anchor)
    literal_parts = str(path.relative_to(root)).split(PLACEHOLDER)
    wildcard = "[0-9]*".join(map(glob.escape, literal_parts))
    expression = r"(\d+)".join(map(re.escape, literal_parts))

    files = []
    for file in root.glob(wildcard):
        match = re.fullmatch(expression, str(file.relative_to(root)))
        if match and all(int(number) < num_rollouts for number in match.groups()):
            files.append(file)
    return files


def _save(file: Path, name: int | str, **content: Any) -> None:
    import torch

    require_free_or_ours(file, FIRST_KEY)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            torch.save({"rollout_id": name, **content}, stream)
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}.") from None


def load_groups(pattern: str, rollout_id: int, grader: Grader, vocabulary: int) -> list[Group]:
    """Read a rollout's dump. Every token counts as sampled by the starting weights."""
    file = file_of(pattern, rollout_id)
    groups: dict[int, Group] = {}
    episodes: dict[tuple[int, int], Episode] = {}
    for number, stored in enumerate(_read_samples(file), start=1):
        try:
            sample = _from_dict(stored, grader, vocabulary)
        except (UserCodeFailed, TypeError, ValueError, KeyError) as error:
            raise UsageError(f"{LOAD}: {file}, sample {number}: {error}") from None
        episode_number = sample.miles_sample.rollout_id
        if episode_number is not None:
            sample.episode = episodes.setdefault((sample.group_index, episode_number), Episode())
        groups.setdefault(sample.group_index, []).append(sample)
    if not groups:
        raise UsageError(f"{LOAD}: {file} has no samples.")
    return list(groups.values())


def _read_samples(file: Path) -> list[dict[str, Any]]:
    import torch

    # Miles and slime store the routes as NumPy arrays, so their parts must be allowed.
    reconstruct_array = np.zeros(0).__reduce__()[0]
    dtype_classes = [type(np.dtype(code)) for code in "hilfd"]
    allowed: list[Any] = [np.ndarray, np.dtype, reconstruct_array, *dtype_classes]
    try:
        with torch.serialization.safe_globals(allowed):
            dump = torch.load(file, map_location="cpu", weights_only=True)
            return list(dump["samples"])
    except OSError as error:
        raise UsageError(f"{LOAD}: cannot read {file}: {error.strerror}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError):
        raise UsageError(
            f"{LOAD}: {file} is no torch file of plain values with the entry `samples`."
        ) from None


def _from_dict(stored: dict[str, Any], grader: Grader, vocabulary: int) -> Sample:
    miles_sample = miles.Sample.from_dict(stored)
    sample = from_miles(miles_sample, Sample(group_index=miles_sample.group_index or 0))
    if sample.status == "failed":
        sample.mark_failed(sample.failure)
        return sample
    if not all(0 <= token < vocabulary for token in sample.tokens):
        raise UserCodeFailed(f"it has tokens outside this model's {vocabulary}")
    if miles_sample.rollout_log_probs is None:
        raise UserCodeFailed("it has no rollout_log_probs")

    sample.rollout_log_probs = np.asarray(miles_sample.rollout_log_probs, np.float32)
    _load_extra_columns(sample, stored)
    sample.images = _load_images(stored)
    if miles_sample.rollout_routed_experts is not None:
        sample.routed_experts = np.asarray(miles_sample.rollout_routed_experts).astype(np.int16)
    grader.set_reward(sample, miles_sample.reward)
    return sample


def _load_extra_columns(sample: Sample, stored: dict[str, Any]) -> None:
    for name in EXTRA_COLUMNS:
        if stored.get(name) is not None:
            setattr(sample, name, np.asarray(stored[name], COLUMNS[name].dtype))

    temperatures = sample.temperatures
    if temperatures is None:
        return
    if temperatures.shape != sample.loss_mask.shape or (temperatures <= 0).any():
        raise UserCodeFailed("its temperatures must be positive, one for each response token")
