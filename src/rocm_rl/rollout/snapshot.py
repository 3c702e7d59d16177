"""A snapshot is what a checkpoint keeps of the rollouts.

That is the position in the data, and the groups that were started but not trained. `rollouts.npz`
holds a JSON header, and an array named `GROUP.SAMPLE.FIELD` for each array of each sample.
"""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rocm_rl.rollout.sample import COLUMNS, Group, Sample

FILE = "rollouts.npz"
# The fields of a sample that are stored. All others come from the data again.
ARRAY_FIELDS = ("tokens", "routed_experts", *COLUMNS)
HEADER_FIELDS = (
    "status",
    "reward",
    "reward_fields",
    "verify_passes",
    "drafts_proposed",
    "drafts_accepted",
)


@dataclass
class Cursor:
    """Gives out the indices of a run's prompts. An index keeps counting across epochs."""

    position: int = 0  # no prompt from here on has been drawn
    returned: list[int] = field(default_factory=list)  # earlier prompts that must start again

    def draw(self) -> int:
        """Return the next index. Returned prompts go first."""
        if self.returned:
            return self.returned.pop(0)
        self.position += 1
        return self.position - 1

    def give_back(self, indices: list[int]) -> None:
        """Put prompts that were drawn and not used at the front of the queue."""
        self.returned = indices + self.returned

    def copy(self) -> "Cursor":
        return Cursor(self.position, list(self.returned))


@dataclass(eq=False)
class Entry:
    """An entry of the buffer holds one group."""

    index: int  # of its prompt
    samples: Group
    version: int  # of the engines' weights when it was started. None of its tokens is older
    ready: bool = False  # it is generated and graded, and has passed the filter
    images_key: str = ""  # of its prompt. The images themselves come from the data again


@dataclass
class Snapshot:
    """Holds the position in the data, and the groups that were started but not trained."""

    cursor: Cursor
    entries: list[Entry] = field(default_factory=list)

    @property
    def prompts_done(self) -> int:
        """Count the prompts that have been trained, or rejected by the filter."""
        return self.cursor.position - len(self.cursor.returned) - len(self.entries)

    def as_prompts(self) -> "Snapshot":
        """Return the same position in the data, with every started group back in the queue."""
        started = [entry.index for entry in self.entries]
        return Snapshot(Cursor(self.cursor.position, started + self.cursor.returned))

    def files(self) -> dict[str, bytes]:
        """Return the files for a checkpoint. There is none if the manifest's position is enough."""
        if not self.entries and not self.cursor.returned:
            return {}
        header = {
            "returned": self.cursor.returned,
            "groups": [_header_of(entry) for entry in self.entries],
        }
        header_bytes = json.dumps(header, default=str).encode()
        arrays: dict[str, Any] = {"header": np.frombuffer(header_bytes, np.uint8)}
        for entry in self.entries:
            arrays |= _arrays_of(entry)

        content = io.BytesIO()
        np.savez(content, **arrays)
        return {FILE: content.getvalue()}


def _fields_of(sample: Sample, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(sample, name) for name in names}


def stored_fields(sample: Sample) -> dict[str, Any]:
    """Return the fields that a snapshot keeps of a sample."""
    return _fields_of(sample, ARRAY_FIELDS + HEADER_FIELDS)


def _header_of(entry: Entry) -> dict[str, Any]:
    return {
        "index": entry.index,
        "version": entry.version,
        "whole": entry.ready,
        "images": entry.images_key,
        "samples": [_fields_of(sample, HEADER_FIELDS) for sample in entry.samples],
    }


def _arrays_of(entry: Entry) -> dict[str, Any]:
    arrays = {}
    for number, sample in enumerate(entry.samples):
        for name, values in _fields_of(sample, ARRAY_FIELDS).items():
            if values is not None:
                arrays[f"{entry.index}.{number}.{name}"] = values
    return arrays


def _read_entry(stored: dict[str, Any], header: dict[str, Any]) -> Entry:
    index = header["index"]
    samples = []
    for number, header_fields in enumerate(header["samples"]):
        keys = {name: f"{index}.{number}.{name}" for name in ARRAY_FIELDS}
        arrays = {name: stored[key] for name, key in keys.items() if key in stored}
        arrays["tokens"] = arrays["tokens"].tolist()
        samples.append(Sample(**header_fields, **arrays))
    images_key = header.get("images", "")
    return Entry(index, samples, header["version"], ready=header["whole"], images_key=images_key)


def read_snapshot(checkpoint: Path, position: int) -> Snapshot:
    """Read a checkpoint's snapshot. Its samples have only the stored fields."""
    file = checkpoint / FILE
    if not file.exists():
        return Snapshot(Cursor(position))
    with np.load(file) as archive:
        stored = dict(archive)  # older NumPy versions scan a list for each name that is missing
    header = json.loads(stored["header"].tobytes())
    entries = [_read_entry(stored, group) for group in header["groups"]]
    return Snapshot(Cursor(position, header["returned"]), entries)
