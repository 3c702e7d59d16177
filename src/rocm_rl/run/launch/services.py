"""Start everything that a run needs, and stop it again: Ray, trainer, engines and generation."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from rocm_rl.cluster import launches
from rocm_rl.cluster.ray_cluster import ray_cluster
from rocm_rl.config.miles_imports import provide_miles_imports
from rocm_rl.config.user_code import forget_files
from rocm_rl.models.miniature.cache import ensure_miniature
from rocm_rl.models.miniature.shrink import teacher_of
from rocm_rl.plan.model import Run
from rocm_rl.rollout.agents.tool_calls import ToolCallParser
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.generation import Generation
from rocm_rl.rollout.miles.convert import Converter
from rocm_rl.rollout.miles.default_steps import DefaultSteps
from rocm_rl.rollout.miles.rollout_plugin import RolloutPlugin
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sampler import Sampler, stop_tokens
from rocm_rl.rollout.sources.prompt_groups import PromptGroups
from rocm_rl.run.hooks import Hooks
from rocm_rl.run.launch import inputs, node_checks, user_parts
from rocm_rl.run.launch.latest_checkpoint import LatestCheckpoint
from rocm_rl.run.launch.sources import fetch_sources
from rocm_rl.run.launch.user_args import flat_args
from rocm_rl.run.report.run_folder import RunFolder, lock_folder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.verdict import Outcome

if TYPE_CHECKING:
    from rocm_rl.run.launch.roles import Roles

# In the run folder. An engine that spans nodes keeps its LoRA adapter there.
SHARED_SCRATCH = ".engines"


@dataclass(frozen=True, kw_only=True)
class Services:
    """The started parts of a run, and its data."""

    roles: "Roles"
    data: inputs.Inputs
    generation: Generation
    eval_generation: Generation | None  # on the engines of --eval-num-gpus
    grader: Grader
    converter: Converter
    rollout_plugin: RolloutPlugin | None
    latest_checkpoint: LatestCheckpoint


@contextmanager
def services(
    run: Run, folder: RunFolder, screen: Screen, outcome: Outcome, hooks: Hooks
) -> Iterator[Services]:
    """Start every service and read the data. On exit, the services stop in the reverse order."""
    settings = run.settings
    ray_address = settings.resources.ray_address
    with ExitStack() as stack:
        local_gpus = [] if ray_address else run.placement.gpus
        scratch = stack.enter_context(launches.launch(local_gpus, screen.say))
        stack.enter_context(environment(run.env))
        _make_miniatures(run, screen)

        sources = fetch_sources(run, folder.path, screen)
        if settings.checkpoints.save and sources.save != folder.path:
            stack.enter_context(lock_folder(sources.save))
        latest_checkpoint = LatestCheckpoint(sources.save, sources.checkpoint)
        stack.callback(_record_checkpoint, latest_checkpoint, outcome)

        stack.enter_context(screen.library_output_to(folder.logs / "driver.log"))
        stack.enter_context(provide_miles_imports())
        stack.callback(forget_files)
        parts = user_parts.load_user_parts(settings)
        tool_schemas = [tool.schema for tool in parts.tools]

        with screen.progress("starting"):
            # The data is normally read while the engines start. It is read first if it decides the
            # run's length, or if the job may have to wait for its nodes.
            data = None
            if ray_address or not settings.rollout.num_rollout:
                data = inputs.read_inputs(run, sources, tool_schemas, screen)
                run = inputs.with_num_rollouts(run, data)
                settings = run.settings

            shared_scratch = folder.path / SHARED_SCRATCH
            stack.callback(shutil.rmtree, shared_scratch, ignore_errors=True)
            closed_after_ray = stack.enter_context(ExitStack())
            placement_group = stack.enter_context(ray_cluster(run, scratch, folder.logs))
            screen.service("ray", _describe_cluster(run))
            # After a restart, the nodes may not have freed the last launch's memory yet.
            if ray_address and not outcome.restarts:
                reports = node_checks.inspect_nodes(run, placement_group, sources.save)
                node_checks.judge_nodes(run, reports, screen.warn)
            # This imports Ray, which `ray_cluster` had to prepare first.
            from rocm_rl.run.launch.roles import Roles

            run = stack.enter_context(hooks.inject_bugs(run))
            loop = stack.enter_context(EventLoop())
            roles = Roles(run, sources, placement_group, folder.logs, outcome.checks, screen, loop)
            stack.callback(_stop_roles, roles, outcome)
            # The loop closes before the engines stop, so that no request takes that for a crash.
            stack.callback(loop.close)
            starts = roles.begin_start(scratch, shared_scratch)

            data = data or inputs.read_inputs(run, sources, tool_schemas, screen)
            converter = Converter(
                always=settings.plugins.generates,
                template=data.template if settings.data.apply_chat_template else None,
            )
            grader = Grader(
                settings.reward,
                args=flat_args(settings, run.shape),
                timeout=settings.resources.phase_timeout,
                warn=screen.warn,
                adapter_for=converter.adapter_for,
            )
            closed_after_ray.enter_context(grader)
            parser = ToolCallParser(data.template, settings.episodes.tool_call_parser)
            closed_after_ray.enter_context(closing(parser))
            parser_started = None
            if tool_schemas or settings.episodes.tool_call_parser:
                parser_started = parser.start(tool_schemas)

            with roles.starting():
                roles.finish_start(starts)
            if parser_started:
                parser_started.result()
            gc.freeze()  # the collector need not scan all that start-up has created
            stack.callback(gc.unfreeze)

        stops = stop_tokens(sources.model, data.tokenizer)
        if data.template.images:  # a sampled image token has no image, so it ends the turn
            stops += data.template.images.processor.media_tokens
        kv_pools = roles.engines.kv_pools()
        sampler = Sampler(settings, run.shape, data.tokenizer, stops, roles.engines, kv_pools)
        generation, plugin_host = stack.enter_context(
            user_parts.start_generation(
                settings,
                parts,
                loop=loop,
                sampler=sampler,
                parser=parser,
                grader=grader,
                converter=converter,
            )
        )
        eval_generation = None
        if roles.eval_engines:
            pool = roles.eval_engines.pool
            eval_sampler = Sampler(
                settings, run.shape, data.tokenizer, stops, pool, pool.kv_pools()
            )
            eval_generation = user_parts.on_other_engines(
                generation, settings, eval_sampler, grader
            )

        rollout_plugin = None
        if parts.rollout_plugin and plugin_host:
            default_steps = DefaultSteps(
                host=plugin_host,
                generation=generation,
                group_at=PromptGroups(data.prompts, settings).group_at,
                read_eval_prompts=partial(
                    inputs.read_eval_prompts, sources, data.template, tool_schemas, screen
                ),
            )
            rollout_plugin = RolloutPlugin(parts.rollout_plugin, default_steps)

        yield Services(
            roles=roles,
            data=data,
            generation=generation,
            eval_generation=eval_generation,
            grader=grader,
            converter=converter,
            rollout_plugin=rollout_plugin,
            latest_checkpoint=latest_checkpoint,
        )


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables inside this block, and restore them afterwards."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)


def _make_miniatures(run: Run, screen: Screen) -> None:
    """Create a rehearsal's model, and its teacher if it needs one."""
    if not run.miniature:
        return
    with screen.progress("making the miniature"):
        screen.service("miniature", str(ensure_miniature(run.miniature)))
        if run.settings.algorithm.use_opd:
            ensure_miniature(teacher_of(run.miniature))


def _describe_cluster(run: Run) -> str:
    address = run.settings.resources.ray_address
    if address:
        return f"{run.placement.nodes} nodes of {address}"
    return "a private cluster"


def _record_checkpoint(latest: LatestCheckpoint, outcome: Outcome) -> None:
    folder = latest.folder()
    outcome.checkpoint = str(folder) if folder else None


def _stop_roles(roles: "Roles", outcome: Outcome) -> None:
    roles.stop()
    roles.report_to(outcome)
