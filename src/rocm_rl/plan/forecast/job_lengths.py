"""Find the lengths of a job's samples: from its flags, a file or an earlier run, or by assuming."""

import json
import math
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.forecast.lengths import Lengths, log_normal
from rocm_rl.plan.trainer_memory import PROMPT_TOKENS, image_tokens, longest_sample

ASSUMED_MEAN_SHARE = 0.5  # of the limit on a response
RECENT_ROLLOUTS = 10  # responses grow as a model learns, so a run's older rollouts do not count
SPREADS = [tenths / 10 for tenths in range(1, 16)]  # from which a run's is chosen
Tokens = Annotated[float, Field(ge=0, lt=1e9, strict=True)]
LIST_OF_LENGTHS = TypeAdapter(list[Tokens])


def _prompt_length(settings: Settings, shape: ModelShape) -> int:
    if settings.forecast.forecast_prompt_len:
        longest_prompt = settings.data.rollout_max_prompt_len or shape.max_positions
        return min(settings.forecast.forecast_prompt_len, longest_prompt)
    usual = PROMPT_TOKENS + image_tokens(settings)
    limit = settings.data.rollout_max_prompt_len or usual
    assumed = min(limit, max(usual, limit // 2))
    if settings.algorithm.is_supervised:  # its limit is that of the whole row
        return min(assumed, longest_sample(settings, shape) // 4)
    return min(assumed, longest_sample(settings, shape) - 1)


def response_limit(settings: Settings, shape: ModelShape) -> int:
    """Return the most tokens that can follow a prompt. An episode's turns count together."""
    room = max(1, longest_sample(settings, shape) - _prompt_length(settings, shape))
    if settings.multi_turn or settings.algorithm.is_supervised:
        return room
    if settings.rollout.rollout_max_context_len:
        return min(room, settings.rollout.rollout_max_response_len)
    return settings.rollout.rollout_max_response_len


def _source_file(settings: Settings) -> Path | None:
    """Return the file behind --forecast-from. If its path is absent, the plan has a warning."""
    name = settings.forecast.forecast_from
    if not name or not Path(name).exists():
        return None
    return Path(name) / "metrics.jsonl" if Path(name).is_dir() else Path(name)


def knows_lengths(settings: Settings) -> bool:
    return bool(settings.forecast.forecast_response_len or _source_file(settings))


def lengths_of(settings: Settings, shape: ModelShape) -> Lengths:
    """Return the lengths that a job's forecast is made for."""
    prompt = _prompt_length(settings, shape)
    limit = response_limit(settings, shape)
    file = _source_file(settings)
    if not file:
        mean = settings.forecast.forecast_response_len or ASSUMED_MEAN_SHARE * limit
        return log_normal(min(mean, limit), limit, prompt)

    try:
        modified = file.stat().st_mtime_ns
        if file.suffix != ".jsonl":
            return _listed_lengths(file, modified, limit, prompt)
        keeps_prompt = bool(settings.forecast.forecast_prompt_len)
        return _run_lengths(file, modified, limit, prompt, keeps_prompt, settings.rollout_samples)
    except (OSError, ValueError):
        raise UsageError(
            f"--forecast-from {settings.forecast.forecast_from} gives no lengths. Name the folder "
            "of a run that has finished a rollout, or a JSON file such as [812, 95, 4096]."
        ) from None


# The layout search asks for the same lengths thousands of times. `modified` keys the caches.


@lru_cache(maxsize=8)
def _listed_lengths(file: Path, modified: int, limit: int, prompt: int) -> Lengths:
    listed = LIST_OF_LENGTHS.validate_json(file.read_bytes())
    if not listed:
        raise ValueError("The list is empty.")
    return Lengths((min(limit, max(1, length)) for length in listed), prompt)


def _rollout_rows(metrics_file: Path) -> list[dict[str, Any]]:
    rows = []
    with metrics_file.open("rb") as lines:
        for line in lines:
            # A run that is still going, or was killed, may end in half a line.
            if b'"rollout/response_lengths"' in line and line.endswith(b"}\n"):
                rows.append(json.loads(line))
    return rows[-RECENT_ROLLOUTS:]


@lru_cache(maxsize=8)
def _run_lengths(
    metrics_file: Path, modified: int, limit: int, prompt: float, keeps_prompt: bool, samples: int
) -> Lengths:
    """Return the log-normal lengths that come closest to a run's mean, median and longest."""
    rows = _rollout_rows(metrics_file)

    def logged(name: str) -> list[float]:
        values = [row.get(f"rollout/{name}") for row in rows]
        return [max(1, value) for value in values if isinstance(value, int | float)]

    # The first leaves out the replies of an episode's tools. SFT logs only the second.
    mean = fmean(logged("response_len/mean") or logged("response_lengths"))
    if logged("total_lengths") and not keeps_prompt:
        prompt = max(0, fmean(logged("total_lengths")) - mean)
    if not (logged("response_len/max") and logged("response_len/median")):
        return log_normal(min(mean, limit), limit, prompt)

    median = fmean(logged("response_len/median"))
    longest = fmean(logged("response_len/max"))
    cut = min(limit, max(logged("response_len/max")))

    def distance(lengths: Lengths) -> float:
        median_error = math.log(lengths.median / median)
        longest_error = math.log(lengths.longest_of(samples) / longest)
        return median_error**2 + longest_error**2

    candidates = [log_normal(min(mean, cut), cut, prompt, spread) for spread in SPREADS]
    return min(candidates, key=distance)
