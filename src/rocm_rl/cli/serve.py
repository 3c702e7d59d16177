"""rocm-rl serve: start a model, a PEFT adapter or a checkpoint on SGLang, with our workarounds.

It listens on loopback until Ctrl-C. Other flags go to SGLang, as in --tp-size 2.
"""

import argparse
import json
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from rocm_rl.cli import export
from rocm_rl.cli.options import (
    add_skip_workaround_option,
    add_target_options,
    chosen_host,
    show_plan,
)
from rocm_rl.cluster import launches
from rocm_rl.config.errors import UsageError
from rocm_rl.config.hub import cache_dir, fetch_model
from rocm_rl.config.settings import LoraSettings
from rocm_rl.engine.server import ServerProcess
from rocm_rl.models.lora import peft
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.plan.converted import refuse_foreign_checkpoint
from rocm_rl.plan.model import CommandPlan
from rocm_rl.plan.needs import require_room_for_downloads
from rocm_rl.plan.serve import plan_serve
from rocm_rl.run.report import plan_text
from rocm_rl.run.report.run_folder import new_run_dir
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.signals import interrupt_on_signal
from rocm_rl.run.report.verdict import raise_if_blocked
from rocm_rl.trainer.checkpoint import store

MAX_PORT = 65535


@dataclass(frozen=True)
class ServedModel:
    """What the user has asked to serve."""

    base: str  # a Hugging Face folder or hub id
    trained: Path | None = None  # a checkpoint or a PEFT folder, trained from that base
    lora: LoraSettings | None = None


def _find_checkpoint(folder: Path, step: int | None) -> Path | None:
    refuse_foreign_checkpoint(folder)
    is_checkpoint = (folder / store.MANIFEST).exists()
    is_run_folder = (folder / "plan.json").exists() and store.iterations(folder / "checkpoints")
    if is_checkpoint or is_run_folder or store.iterations(folder):
        return store.find(folder, step)
    if step is not None:
        raise UsageError(f"--ckpt-step needs a checkpoint folder, and {folder} is none.")
    return None


def _base_of_adapter(folder: Path) -> str:
    config_file = folder / peft.CONFIG
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads(config_file.read_bytes())
        name = config.get("base_model_name_or_path")
        if name:
            return str(name)
    raise UsageError(f"{config_file} names no base model. Give it with --hf-checkpoint.")


def _identify(options: argparse.Namespace) -> ServedModel:
    """Tell whether the user has named a checkpoint, an adapter or a plain model."""
    folder = Path(options.model)
    checkpoint = _find_checkpoint(folder, options.ckpt_step)
    if checkpoint:
        base = export.source_of(checkpoint, options.hf_checkpoint)
        manifest = store.read_manifest(checkpoint)
        is_merged = manifest.backend == "fsdp"  # as it was for the job's own engines
        return ServedModel(base, checkpoint, None if is_merged else manifest.lora)
    if (folder / peft.CONFIG).exists():
        base = options.hf_checkpoint or _base_of_adapter(folder)
        shape = shape_of(read_config(base))
        try:
            lora_flags = peft.flags_of(folder, shape)
        except UsageError as error:
            advice = "If rocm-rl trained it, serve its checkpoint folder instead."
            raise UsageError(f"{error} {advice}") from None
        return ServedModel(base, folder, LoraSettings(**lora_flags, lora_type="canonical_lora"))
    if options.hf_checkpoint:
        raise UsageError(
            f"--hf-checkpoint needs a checkpoint or an adapter, and {options.model} is neither."
        )
    return ServedModel(options.model)


def _prepare_folder(
    model: ServedModel, allow_changed: bool, plan: CommandPlan, stack: ExitStack, screen: Screen
) -> tuple[Path, list[str]]:
    """Return the folder that SGLang loads, and its further arguments. `stack` removes copies."""
    base = fetch_model(model.base)
    if not model.trained:
        return base, []
    warnings.simplefilter("ignore")  # Megatron's notes on absent GPU packages
    from rocm_rl.cli import served  # it imports torch, which a dry run does without

    if not allow_changed:
        served.require_same_base(model.trained, base)
    cache_dir().mkdir(parents=True, exist_ok=True)
    temporary = tempfile.TemporaryDirectory(prefix="served-", dir=cache_dir())
    scratch = Path(stack.enter_context(temporary))
    with screen.progress("writing the model"):
        if model.lora:
            return served.base_with_adapter(model.trained, model.lora, base, scratch)
        on_gpu = bool(plan.host.gpu)
        trust_remote_code = "--trust-remote-code" in plan.runs[0].argv
        return served.whole_model(model.trained, base, scratch, on_gpu, trust_remote_code), []


def _serve(
    plan: CommandPlan, model: Path, more_arguments: list[str], port: int, screen: Screen
) -> None:
    [run] = plan.runs
    _python, _m, module, _model_path, _model_name, *arguments = run.argv
    arguments += more_arguments
    for name in run.unset:
        os.environ.pop(name, None)
    folder = new_run_dir("serve", create=True)
    with (
        launches.launch([], screen.say) as scratch,
        (folder / "server.log").open("w", encoding="utf-8") as log,
    ):
        screen.service("log", log.name)
        server = ServerProcess(
            module, model, arguments, scratch, run.env, log, port, is_public=True
        )
        with screen.progress("starting the server"):
            server.wait_until_ready(on_status=lambda line: screen.service("server", line[:150]))
        screen.say(f"Serving at {server.url}/v1, in OpenAI's form. Ctrl-C stops it.", "bold")
        with suppress(KeyboardInterrupt):
            server.process.wait()
            raise server.died("while it was serving")


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return our options, and the flags for SGLang."""
    parser = argparse.ArgumentParser("rocm-rl serve", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "model", help="a Hugging Face folder or hub id, a PEFT folder, or a --save folder"
    )
    parser.add_argument(
        "--port", type=int, default=30000, help="(default: 30000; 0 takes a free one)"
    )
    parser.add_argument("--ckpt-step", type=int, help="iteration to serve instead of the latest")
    parser.add_argument(
        "--hf-checkpoint", help="the model under a checkpoint or an adapter, if it has moved"
    )
    export.add_changed_weights_option(parser)
    add_skip_workaround_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    add_target_options(parser)
    options, server_flags = parser.parse_known_args(argv)
    if not 0 <= options.port <= MAX_PORT:
        raise UsageError(f"--port lies between 0 and {MAX_PORT}.")
    if (options.target or options.stack) and not options.dry_run:
        raise UsageError("--target and --stack describe another machine, so they need --dry-run.")
    return options, server_flags


def main(argv: list[str]) -> int:
    options, server_flags = _parse(argv)
    model = _identify(options)
    screen = Screen(sys.stdout)
    if not options.dry_run:
        launches.clear_leftovers(screen.say)
    host = chosen_host(options)
    plan = plan_serve(
        model.base, options.model, server_flags, host, options.skip_workaround, lora=model.lora
    )
    if options.dry_run:
        return show_plan(plan, options.json)

    raise_if_blocked(plan)
    require_room_for_downloads(plan)
    for line in (*plan_text.brief_lines(plan), *plan.warnings):
        screen.say(line)
    with interrupt_on_signal(), ExitStack() as stack:
        folder, arguments = _prepare_folder(
            model, options.allow_changed_weights, plan, stack, screen
        )
        _serve(plan, folder, arguments, options.port, screen)
    return 0
