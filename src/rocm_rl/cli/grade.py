"""rocm-rl grade: read rows of `response` and `label`, and print {"reward": number} for each."""

import argparse
import json
from concurrent.futures import Future
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from rocm_rl.cli.options import add_config_option
from rocm_rl.config import flags as flag_io
from rocm_rl.config import plugin_flags
from rocm_rl.config.errors import RunError, raise_if_any
from rocm_rl.config.hub import fetch_file
from rocm_rl.config.job_file.reading import flags_over_files
from rocm_rl.config.miles_imports import provide_miles_imports
from rocm_rl.config.settings import RuleName, Settings
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.dataset import split_slice
from rocm_rl.rollout.data.records import describe_place
from rocm_rl.rollout.data.rows import Row, read_rows
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.miles.convert import Converter
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.user_function import UserCodeFailed, json_fallback
from rocm_rl.run.launch.user_args import flat_args
from rocm_rl.run.report.saved_episodes import restore_episode

# `Settings` requires these flags, and grading does not read them.
PLACEHOLDER_FLAGS = {
    "hf_checkpoint": "",
    "prompt_data": "",
    "num_rollout": 1,
    "rollout_batch_size": 1,
}


def main(argv: list[str]) -> int:
    options = vars(_build_parser().parse_args(argv))
    file, part = split_slice(options.pop("file"))
    response_key = options.pop("response_key")
    settings = _build_settings(options)
    rows = list(read_rows(fetch_file(file), (response_key,), part))
    samples = [_to_sample(row, response_key, settings) for row in rows]

    with (
        provide_miles_imports(),
        Grader(settings.reward, flat_args(settings), adapter_for=Converter().adapter_for) as grader,
        EventLoop() as loop,
    ):
        futures = _start_grading(samples, grader, loop, by_group=settings.reward.group_rm)
        for row, sample, future in zip(rows, samples, futures, strict=True):
            try:
                future.result()
            except UserCodeFailed as failure:
                raise RunError(
                    f"The reward failed for {describe_place(row.place)} of {file}:\n{failure}"
                ) from None
            print(_result_line(sample, with_fields=not settings.reward.reads_label))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rocm-rl grade", description=__doc__)
    parser.add_argument("file")
    add_config_option(parser)
    parser.add_argument("--rm-type", choices=get_args(RuleName))
    parser.add_argument(
        "--custom-rm-path", help="your reward function, as package.module.name or file.py:name"
    )
    parser.add_argument("--rm-url", help="the judge of --rm-type remote_rm")
    parser.add_argument(
        "--reward-key",
        help="the field to use, if the reward is a dictionary. "
        "For dapo: score (1 or -1, the default) or acc (1 or 0)",
    )
    parser.add_argument(
        "--group-rm", action="store_true", default=None, help="grade the rows of a prompt together"
    )
    parser.add_argument(
        "--custom-config-path", help="YAML file of attributes for the function's `args`"
    )
    parser.add_argument("--input-key")
    parser.add_argument("--label-key")
    parser.add_argument("--metadata-key")
    parser.add_argument("--response-key", default="response")
    return parser


def _build_settings(options: dict[str, Any]) -> Settings:
    """Read the options as `rocm-rl train` reads the same flags, and check them."""
    files = options.pop("config")
    set_options = {name: value for name, value in options.items() if value is not None}
    flags = plugin_flags.parse(flag_io.render(flags_over_files(files, set_options)))
    settings = flag_io.to_settings(PLACEHOLDER_FLAGS | flags)
    raise_if_any(settings.reward.find_problems(settings))
    return settings


def _to_sample(row: Row, response_key: str, settings: Settings) -> Sample:
    data = settings.data
    needs_label = settings.reward.reads_label
    prompt_key = row.find(*fields.header_keys(data.input_key), "input", "prompt")
    label = fields.label_of(row, data.label_key, required=needs_label)
    if needs_label and fields.is_blank(label):
        raise row.error("the label is empty")
    group_index = row.fields.get("group_index")
    sample = Sample(
        prompt=row.fields[prompt_key] if prompt_key else "",
        response=row.text(response_key),
        label=label,
        stored_label=fields.stored_label(row, data.label_key),
        metadata=fields.metadata_of(row, data.metadata_key),
        row=row.fields,
        group_index=group_index if isinstance(group_index, int) else 0,
        status="completed",
    )
    if response_key == "response":  # any other key names exactly the text to grade
        restore_episode(sample, row.fields)
    return sample


def _start_grading(
    samples: list[Sample], grader: Grader, loop: EventLoop, by_group: bool
) -> list["Future[None]"]:
    """Start every call of the reward, and return the future of each sample's call."""
    if not by_group:
        return [loop.submit(grader.grade_once([[sample]])) for sample in samples]

    keys = [(str(sample.prompt), sample.group_index) for sample in samples]
    groups: dict[tuple[str, int], list[list[Sample]]] = {}
    for key, sample in zip(keys, samples, strict=True):
        groups.setdefault(key, []).append([sample])  # each row is an episode of one sample
    futures = {}
    for key, episodes in groups.items():
        futures[key] = loop.submit(grader.grade_once(episodes, together=True))
    return [futures[key] for key in keys]


def _result_line(sample: Sample, with_fields: bool) -> str:
    """Return a line of JSON with the reward, and maybe the other fields of its dictionary."""
    result: dict[str, Any] = {"reward": sample.reward}
    if with_fields:
        for name, value in sample.reward_fields.items():
            result.setdefault(name, value)
    return json.dumps(to_jsonable_python(result, fallback=json_fallback, inf_nan_mode="null"))
