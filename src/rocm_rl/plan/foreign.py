"""Plan another program's command: an SGLang server, or a Miles, slime or Relax job.

The result is the same command, with the workarounds that it needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rocm_rl.config import flags as flag_io
from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import PASSTHROUGH, Flags
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.models.parameters import known_parameters
from rocm_rl.models.shape import Config, ModelShape, read_config, shape_of, shipped_shapes
from rocm_rl.plan import blockers, fixes, ray_job
from rocm_rl.plan.facts import Facts, server_facts, training_facts
from rocm_rl.plan.layout import MEMORY_FRACTION, Layout, evaluate
from rocm_rl.plan.memory import server_memory
from rocm_rl.plan.model import Command, CommandPlan, Memory, ModelSummary, Needs
from rocm_rl.plan.needs import download_bytes
from rocm_rl.plan.placement import devices_for
from rocm_rl.plan.workarounds import Workarounds, Workload, find_workarounds
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import Host

ASSUMED_FLAGS: Flags = {
    # Our settings cannot describe a job without these.
    "prompt_data": "",
    "num_rollout": 1,
    "rollout_batch_size": 1,
    "engine": "sglang",
    # Megatron's defaults, where they are not ours.
    "transformer_impl": "transformer_engine",
    "gradient_accumulation_fusion": True,
}
# The load that a server is sized for.
SERVED_TOKENS = 4608
SERVED_REQUESTS = 256
UNPLANNED_MEMORY = Memory(capacity=None, peak=0, fits=True)


@dataclass(frozen=True)
class ForeignCommand:
    """Another program's command, as the user gave it."""

    program: list[str]
    arguments: list[str]
    env: Mapping[str, str]  # inherited
    own_env: dict[str, str] = field(default_factory=dict)  # written before the program
    skipped: list[str] = field(default_factory=list)  # the faults whose workarounds are turned off


def model_config(name: str) -> tuple[Config, list[str]]:
    """Return a model's config.json, and a note if the model had to be guessed.

    A path on a GPU node does not exist on a laptop, but its last part usually names the model.
    """
    if not Path(name).exists() and name not in shipped_shapes():
        for hub_id in shipped_shapes():
            if Path(hub_id).name.lower() == Path(name).name.lower():
                return read_config(hub_id), [f"{name} is not here, so it is taken to be {hub_id}."]
    return read_config(name), []


def _with_visible_gpus(host: Host, command: ForeignCommand) -> Host:
    """Return the host with only the GPUs of a mask that is written before the command."""
    env = command.own_env
    mask = env.get(host.mask_variable, env.get("CUDA_VISIBLE_DEVICES", ""))
    visible = tuple(gpu for gpu in mask.split(",") if gpu in host.free_gpus)
    if not visible:
        return host
    return host.model_copy(update={"free_gpus": visible})


def _command_plan(
    command: ForeignCommand,
    *,
    host: Host,
    model_name: str,
    config: Config,
    workarounds: Workarounds,
    added_flags: Flags,
    roles: dict[str, str],
    memory: Memory,
    blocking_faults: list[ApplicableFault],
    notes: list[str],
) -> CommandPlan:
    family = shape_of(config).family
    parameters = known_parameters(config)
    downloads = download_bytes([model_name], config, host)
    faults = workarounds.faults + blocking_faults
    if parameters is None:
        downloads = 0
        memory = UNPLANNED_MEMORY
        faults = [fault for fault in faults if fault.id != "does-not-fit"]
        notes = [*notes, f"The size of a {family} model is unknown, so its memory is not planned."]

    # The added flags come last, since the last of two values counts.
    program = ray_job.with_variables(command.program, workarounds.env)
    corrected = Command(
        argv=program + command.arguments + flag_io.render(added_flags),
        env=command.own_env | workarounds.env,
        unset=workarounds.unset,
        roles=roles,
        memory=memory,
    )
    return CommandPlan(
        command=command.program + command.arguments,
        host=host,
        model=ModelSummary(name=model_name, family=family, parameters=parameters),
        runs=[corrected],
        needs=Needs(disk_bytes=downloads, download_bytes=downloads),
        faults=faults,
        warnings=workarounds.warnings,
        notes=notes,
    )


# An SGLang server. Workarounds and fixes spell its flags as a job does, with the prefix `sglang_`.


def _without_prefix(flags: Flags) -> ServerFlags:
    server_flags = {}
    for name, words in flags.items():
        if PASSTHROUGH in name:
            server_flags[name.removeprefix(PASSTHROUGH)] = words
    return ServerFlags(server_flags)


def _prefixed_server_facts(shape: ModelShape, flags: Flags, env: Mapping[str, str]) -> Facts:
    return server_facts(shape, _without_prefix(flags), env)


def _parse_server_flags(arguments: list[str]) -> ServerFlags:
    if arguments and not arguments[0].startswith("-"):  # as in `sglang serve MODEL`
        arguments = ["--model-path", *arguments]
    server = ServerFlags(dict(flag_io.split(arguments)))
    if not server.text("model_path"):
        raise UsageError("The command has no --model-path.")
    return server


def _memory_of_server(server: ServerFlags, config: Config, host: Host) -> Memory:
    if not host.gpu:
        return UNPLANNED_MEMORY
    return server_memory(
        server,
        config,
        host.gpu.memory,
        tokens=SERVED_TOKENS,
        demand=SERVED_REQUESTS,
        fraction=server.fraction(0) or None,
    )


def _server_can_run(server: ServerFlags, config: Config, host: Host, change: Flags) -> bool:
    changed = ServerFlags(server | _without_prefix(change))
    faults = blockers.engine_tp_faults(changed, shape_of(config))
    faults += blockers.too_few_gpus(host, changed.gpus)
    return not faults and _memory_of_server(changed, config, host).fits


def plan_server(command: ForeignCommand, host: Host) -> CommandPlan:
    """Plan the command of an SGLang server."""
    server = _parse_server_flags(command.arguments)
    host = _with_visible_gpus(host, command)
    config, notes = model_config(server.text("model_path"))
    shape = shape_of(config)

    flags = {PASSTHROUGH + name: words for name, words in server.items()}
    workload = Workload(
        flags=flags,
        user_flags=flags,
        inherited_env=command.env,
        user_env=command.own_env,
        facts_of=partial(_prefixed_server_facts, shape),
        is_native=False,
        skipped=command.skipped,
    )
    workarounds = find_workarounds(workload, host)

    base_gpu_id = server.text("base_gpu_id")
    first_gpu = int(base_gpu_id) if base_gpu_id.isdecimal() else 0
    memory = _memory_of_server(server, config, host)
    faults = blockers.engine_tp_faults(server, shape)
    faults += blockers.too_few_gpus(host, first_gpu + server.gpus)
    faults += fixes.memory_faults(
        memory,
        fixes.server_fixes(server, memory),
        can_run_with=partial(_server_can_run, server, config, host),
        sglang_prefix="--",
    )

    location = "CPU"
    if host.gpu:
        devices = devices_for(host, first_gpu + server.gpus)
        location = "GPU " + ",".join(devices[first_gpu:])
    return _command_plan(
        command,
        host=host,
        model_name=server.text("model_path"),
        config=config,
        workarounds=workarounds,
        added_flags=flag_io.without(_without_prefix(workarounds.flags), server),
        roles={"server": location},
        memory=memory,
        blocking_faults=faults,
        notes=notes,
    )


# A job of Miles, slime or Relax


def _parse_leniently(arguments: list[str]) -> tuple[Flags, list[str]]:
    """Return another framework's flags, and the names of those that we cannot read."""
    flags: Flags = {}
    unreadable = []
    for name, words in flag_io.split(arguments):
        try:
            flags |= flag_io.parse([flag_io.option(name), *words])
        except UsageError:
            unreadable.append(flag_io.option(name))
            if name not in flag_io.FIELDS:  # the catalogue's conditions can still test its words
                flags[name] = words
    return flags, unreadable


def plan_foreign_job(command: ForeignCommand, host: Host, asynchronous: bool) -> CommandPlan:
    """Plan the command of a Miles, slime or Relax job."""
    user_flags, unreadable = _parse_leniently(command.arguments)
    host = _with_visible_gpus(host, command)
    flags = ASSUMED_FLAGS | {"async": asynchronous} | user_flags
    if flags.get("actor_num_nodes", 1) > 1 or host.nodes > 1:  # `host` then stands for each node
        flags = {"ray_address": "auto", "actor_num_gpus_per_node": 8} | flags
    settings = flag_io.to_settings(flags)
    config, notes = model_config(settings.model.hf_checkpoint)
    shape = shape_of(config)

    workload = Workload(
        flags=flags,
        user_flags=user_flags,
        inherited_env=command.env,
        user_env=settings.layers.trainer_env | command.own_env | ray_job.variables(command.program),
        facts_of=partial(training_facts, shape),
        is_native=False,
        skipped=command.skipped + settings.scale.skip_workaround,
    )
    workarounds = find_workarounds(workload, host)
    flags = flags | workarounds.flags

    keeps_fraction = MEMORY_FRACTION in flags
    layout = Layout(flags, config, host, keeps_memory_fraction=keeps_fraction, is_native=False)
    evaluation = evaluate(layout)
    # A flag that we cannot read may lay out the pipeline stages.
    knows_stages = not any("pipeline" in name for name in unreadable)
    faults = blockers.job_tp_faults(settings, shape, is_native=False)
    faults += blockers.too_few_gpus(host, evaluation.gpus_per_node)
    faults += blockers.too_few_nodes(host, evaluation.placement.nodes)
    faults += blockers.megatron_split_faults(settings, shape, check_stages=knows_stages)
    faults += fixes.foreign_job_memory_faults(layout, evaluation.memory)

    if unreadable:
        notes.append(f"Passed over: {' '.join(unreadable)}.")
    if workarounds.env and not ray_job.is_submitted(command.program):
        notes.append("Ray's workers need these variables too: set them before `ray start`.")
    added_flags = {
        name: value for name, value in workarounds.flags.items() if user_flags.get(name) != value
    }
    return _command_plan(
        command,
        host=host,
        model_name=settings.model.hf_checkpoint,
        config=config,
        workarounds=workarounds,
        added_flags=added_flags,
        roles=evaluation.placement.describe(),
        memory=evaluation.memory,
        blocking_faults=faults,
        notes=notes,
    )
