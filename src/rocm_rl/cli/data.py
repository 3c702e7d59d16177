"""rocm-rl data: print each row of a prompt file as it will be used."""

import argparse
import json
import sys
from typing import Any

from rocm_rl.cli.options import add_config_option
from rocm_rl.config import flags as flag_io
from rocm_rl.config.hub import fetch_file
from rocm_rl.config.job_file.reading import flags_over_files
from rocm_rl.config.settings import ImageSettings
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.dataset import split_slice
from rocm_rl.rollout.data.image_column import has_image_field, likely_image_key, with_row_images
from rocm_rl.rollout.data.image_parts import replace_images
from rocm_rl.rollout.data.image_reader import load_images
from rocm_rl.rollout.data.messages import CannotRender, Messages
from rocm_rl.rollout.data.rows import Row, read_rows

KEY_FLAGS = ("input_key", "label_key", "metadata_key", "tool_key")


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    file, part = split_slice(options.file)
    num_blank = 0
    likely_key = None
    missing_image_key = options.images.image_key
    for row in read_rows(fetch_file(file), fields.header_keys(options.input_key), part):
        prompt = fields.messages_of(row, options.input_key, options.tool_key)
        prompt = _with_image_sizes(row, prompt, options.images)
        if missing_image_key and has_image_field(row, missing_image_key):
            missing_image_key = None
        label = fields.label_of(row, options.label_key, required=False)
        if not fields.has_label_field(row, options.label_key):
            likely_key = likely_key or fields.likely_label_key(row)
        elif fields.is_blank(label):
            num_blank += 1
            continue
        line = {"prompt": prompt, "label": label, **_optional_fields(row, options)}
        print(json.dumps(line, default=str))

    if num_blank:
        print(
            f"Left out for an empty label: {num_blank} of the rows. "
            "Only your own reward would get them.",
            file=sys.stderr,
        )
    if likely_key:
        print(
            f"There is no field 'label'. The labels seem to be under {likely_key!r}: "
            f"give --label-key {likely_key}.",
            file=sys.stderr,
        )
    if missing_image_key:
        print(f"No row has the field {missing_image_key!r} of --multimodal-keys.", file=sys.stderr)
    return 0


def _with_image_sizes(row: Row, messages: Messages, settings: ImageSettings) -> Messages:
    """Decode the row's images, and put each one's size in its place."""
    image_key = settings.image_key or likely_image_key(row, messages)
    messages = with_row_images(row, messages, image_key)
    try:
        images = load_images(messages, settings, row.path.parent)
    except CannotRender as error:
        raise row.error(str(error)) from None
    sizes = (image.size for image in images)
    return replace_images(messages, lambda part: {"type": "image", "size": next(sizes)})


def _parse_options(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. A job file gives the defaults: its prompts, and their keys."""
    parser = _build_parser()
    job = flags_over_files(parser.parse_args(argv).config, {})
    parser.set_defaults(**{name: job[name] for name in KEY_FLAGS if name in job})
    options = parser.parse_args(argv)
    if options.multimodal_keys:
        job |= flag_io.parse(["--multimodal-keys", options.multimodal_keys])
    image_flags = {name: job[name] for name in ImageSettings.model_fields if name in job}
    options.images = ImageSettings(**image_flags)
    options.file = options.file or job.get("prompt_data")
    if not options.file:
        parser.error("name a file of prompts, or a job that has one with --config")
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rocm-rl data", description=__doc__)
    parser.add_argument("file", nargs="?", help="default: the prompt_data of --config")
    add_config_option(parser)
    parser.add_argument(
        "--input-key",
        help="field holding the prompt (default: input, prompt, messages or conversations)",
    )
    parser.add_argument("--label-key", help="field holding the expected answer (default: label)")
    parser.add_argument("--metadata-key", default="metadata")
    parser.add_argument("--tool-key", default="tools")
    parser.add_argument("--multimodal-keys", help='field holding the images: {"image": "FIELD"}')
    return parser


def _optional_fields(row: Row, options: argparse.Namespace) -> dict[str, Any]:
    """Return the row's metadata and tools, each only if it has any."""
    values = {
        "metadata": fields.metadata_of(row, options.metadata_key),
        "tools": fields.tools_of(row, options.tool_key),
    }
    return {name: value for name, value in values.items() if value}
