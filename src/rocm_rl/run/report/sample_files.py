"""Write samples as JSON lines: a few for the report, and all of them with --save-samples."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rocm_rl.config import secrets
from rocm_rl.rollout.columns import Destination
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.user_function import json_fallback
from rocm_rl.run.report import sample_images

FOLDER = "samples"
# These two limit what the report shows of an episode.
MAX_SEGMENT_CHARACTERS = 50_000
MAX_TRANSCRIPTS = 8

Transcript = list[tuple[str, bool]]  # pairs of a text and whether it was trained
Segments = Callable[[Sample], Transcript]


def write_samples(run_dir: Path, stem: str, samples: list[Sample], append: bool = False) -> None:
    """Write a line for each sample to `samples/STEM.jsonl`."""
    folder = run_dir / FOLDER
    folder.mkdir(exist_ok=True)
    mode = "ab" if append else "wb"
    with (folder / f"{stem}.jsonl").open(mode) as file:
        for sample in samples:
            file.write(_json_line(_saved_fields(sample, folder)))


def _saved_fields(sample: Sample, folder: Path) -> dict[str, Any]:
    image_paths = sample_images.save_images(sample, folder)
    fields = {
        "prompt": sample_images.with_paths(sample.prompt, image_paths),
        "response": sample.response,
        "label": sample.label,
        "reward": None if sample.status == "failed" else sample.reward,
        "status": sample.status,
        "group_index": sample.group_index,
        "tokens": sample.tokens,
        **sample.columns(Destination.SAMPLE_FILES),
    }
    if sample.failure:
        fields["failure"] = secrets.redact_text(sample.failure)
    if sample.episode:
        fields["index"] = sample.index
        fields["messages"] = sample_images.with_paths(sample.messages, image_paths)
        fields["episode"] = asdict(sample.episode)
        fields["last_turn"] = sample.last_turn
    for name, value in sample.reward_fields.items():
        key = f"reward_{name}" if name in fields else str(name)
        fields[key] = value
    return fields


def shown_line(rollout_id: int, episode: list[Sample], segments: Segments) -> bytes:
    """Return the report's line for an episode. With several turns, it has `transcripts`."""
    last = episode[-1]
    fields = {
        "rollout": rollout_id,
        "prompt": sample_images.with_paths(last.prompt, []),
        "response": last.response,
        "label": last.label,
        "reward": last.reward,
        "status": last.status,
        "trained_tokens": sum(sample.trained_length for sample in episode),
    }
    if last.images:
        fields["images"] = sample_images.thumbnails(last)
    if last.episode:
        fields["episode"] = asdict(last.episode)
        fields["last_turn"] = last.last_turn
    is_partly_masked = 0 < last.trained_length < last.response_length  # as in multi-turn SFT
    if last.episode or is_partly_masked:
        shown_samples = episode[-MAX_TRANSCRIPTS:]
        fields["transcripts"] = [_shorten_texts(segments(sample)) for sample in shown_samples]
    return _json_line(fields)


def _shorten_texts(transcript: Transcript) -> Transcript:
    return [(_shorten(text), is_trained) for text, is_trained in transcript]


def _shorten(text: str) -> str:
    excess = len(text) - MAX_SEGMENT_CHARACTERS
    if excess <= 0:
        return text
    half = MAX_SEGMENT_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters are not shown]\n{text[-half:]}"


def _json_line(fields: dict[str, Any]) -> bytes:
    # A plug-in's or an environment's text may hold half a surrogate pair, which `json` escapes.
    plain_fields = to_jsonable_python(fields, inf_nan_mode="null", fallback=json_fallback)
    return json.dumps(plain_fields).encode() + b"\n"
