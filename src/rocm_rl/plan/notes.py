"""The plan's notes, which tell a user what it chose and how it took their flags."""

import shlex
from collections.abc import Iterator

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.flags import Flags, render
from rocm_rl.config.settings import LoraSettings, Settings
from rocm_rl.models.lora.targets import adapter_parameters, patterns
from rocm_rl.models.parameters import format_parameters, text_parameters
from rocm_rl.plan.layout import MEMORY_FRACTION
from rocm_rl.plan.model import Run
from rocm_rl.plan.placement import SHARED_ROLES
from rocm_rl.plan.trainer_memory import assumes_conversation_length, longest_sample, trainer_memory
from rocm_rl.rocm.host import GIB, Host


def chosen_flag_notes(tuned_flags: Flags, job_flags: Flags, run: Run) -> list[str]:
    """Return a note with the flags that the plan chose for speed."""
    chosen = dict(tuned_flags)
    if run.memory.mem_fraction_static and MEMORY_FRACTION not in job_flags:
        chosen[MEMORY_FRACTION] = [str(run.memory.mem_fraction_static)]
    if run.settings.engine.fast_engine and "fast_engine" not in job_flags:
        chosen["fast_engine"] = True
    if not chosen:
        return []
    return [f"The plan chose {shlex.join(render(chosen))}. A flag of your own wins."]


def idle_gpu_notes(run: Run, host: Host) -> list[str]:
    """Return a note if the job leaves GPUs idle, and its user has named no GPU count."""
    resources = run.settings.resources
    is_sized = resources.actor_num_gpus_per_node or resources.rollout_num_gpus or resources.resource
    used = run.placement.per_node
    free = len(host.free_gpus)
    if is_sized or resources.ray_address or used >= free:
        return []
    flags = "--actor-num-gpus-per-node"
    if not resources.colocate:
        flags += " and --rollout-num-gpus"
    return [f"The job takes {used} of the {free} free GPUs. For more, give {flags}."]


def run_notes(given_flags: Flags, run: Run) -> list[str]:
    return [
        *_reference_notes(given_flags, run.settings),
        *_critic_notes(run.settings),
        *_lora_notes(run),
        *_sample_length_notes(run),
        *_schedule_notes(run.settings),
        *_engine_memory_notes(given_flags, run),
    ]


def _reference_notes(given_flags: Flags, settings: Settings) -> Iterator[str]:
    roles = [role for role in SHARED_ROLES if role in given_flags.get("resource", {})]
    if roles:
        yield (
            f"{' and '.join(roles)} share the trainer's GPUs and layout, "
            "and take no GPU of their own."
        )
    elif needs_reference(settings):
        if settings.lora.lora_rank:
            yield "The reference model is the trainer's own, with its adapters off."
        else:
            yield "The reference model shares the trainer's GPUs and layout."


def _critic_notes(settings: Settings) -> Iterator[str]:
    if settings.algorithm.has_critic and settings.has_trainer:
        yield "The critic shares the trainer's GPUs and layout, and its checkpoints."


def _trainer_gib(settings: Settings, run: Run) -> float:
    parts = trainer_memory(settings, run.shape, len(run.placement.trainer))
    return sum(parts.values()) / GIB


def _lora_notes(run: Run) -> Iterator[str]:
    settings = run.settings
    if not settings.lora.lora_rank:
        return
    if settings.uses_fsdp:
        yield "Under FSDP, a weight update sends the weights with the adapters merged into them."
        return
    trained = sum(adapter_parameters(run.shape, settings.lora))
    share = trained / text_parameters(run.shape)
    note = f"LoRA trains {format_parameters(trained)} parameters, {share:.2%} of the model."
    if run.scale == "full" and run.memory.capacity and run.placement.trainer:
        without_lora = settings.model_copy(update={"lora": LoraSettings()})
        note += (
            f" The trainer takes {_trainer_gib(settings, run):.1f} GiB of a GPU, "
            f"and would take {_trainer_gib(without_lora, run):.1f} without it."
        )
    yield note

    if any(name.endswith("in_proj") for name in patterns(settings.lora.target_modules)):
        yield (
            "GatedDeltaNet's in_proj_a and in_proj_b get no adapter, "
            "since SGLang could not apply one."
        )


def _sample_length_notes(run: Run) -> Iterator[str]:
    settings = run.settings
    if run.scale != "full":
        return
    if settings.multi_turn and not settings.rollout.rollout_max_context_len:
        tokens = settings.context_limit(run.shape.max_positions)
        yield (
            f"An episode may have {tokens} tokens, and memory is planned so. "
            "--rollout-max-context-len sets it."
        )
    if assumes_conversation_length(settings):
        tokens = longest_sample(settings, run.shape)
        yield (
            f"Memory is planned for conversations of {tokens} tokens. "
            "If yours are longer, give their limit as --rollout-max-context-len."
        )


def _schedule_notes(settings: Settings) -> Iterator[str]:
    if settings.episodes.on_openenv and not settings.episodes.max_concurrent_episodes:
        yield (
            "OpenEnv runs one episode at a time. "
            "If the server takes more, give --max-concurrent-episodes."
        )
    if settings.episodes.mcp_servers:
        yield "All episodes share one session with each MCP server, and so any state that it keeps."
    if settings.checkpoints.save_interval and not settings.rollout.num_rollout:
        yield (
            "Under --num-epoch the number of checkpoints is not known yet, "
            "so the disk may need more."
        )


def _engine_memory_notes(given_flags: Flags, run: Run) -> Iterator[str]:
    running = run.memory.max_running_requests
    fitting = run.memory.requests_that_fit or 0
    if run.scale == "full" and running and "sglang_max_running_requests" not in given_flags:
        room = "which fit"
        if running > fitting:
            room = f"as far as their lengths allow: {fitting} fit at full length"
        yield f"Each engine runs at most {running} requests at once, {room}."

    asked = given_flags.get(MEMORY_FRACTION, [""])[0]
    planned = run.memory.mem_fraction_static
    if asked and planned and planned < float(asked):
        yield (
            f"--sglang-mem-fraction-static is {planned} and not {asked}, to leave the trainer room."
        )

    resources = run.settings.resources
    offloads_by_default = resources.colocate and resources.offload_rollout is None
    if offloads_by_default and not run.placement.offload_engines:
        yield "Engines stay resident: torch_memory_saver is absent."
