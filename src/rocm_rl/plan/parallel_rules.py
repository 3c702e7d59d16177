"""The rules on how the model and the batch divide among the trainer's GPUs.

Each message names the values that would work.
"""

from collections.abc import Iterator
from math import gcd, isqrt

from rocm_rl.config.settings import MAX_SAMPLES, Settings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.placement import data_parallel_size, gpu_counts, stage_sizes


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))


def divisors(number: int) -> list[int]:
    found = set()
    for candidate in range(1, isqrt(number) + 1):
        if number % candidate == 0:
            found |= {candidate, number // candidate}
    return sorted(found)


def _stage_problems(settings: Settings, layers: int) -> Iterator[str]:
    pp = settings.parallel.pipeline_model_parallel_size
    # The last stage may have any number of layers that leaves equal shares for the other stages.
    valid_counts = []
    if pp > 1:
        valid_counts = [count for count in range(1, layers) if (layers - count) % (pp - 1) == 0]

    last_stage_layers = settings.parallel.decoder_last_pipeline_num_layers
    if last_stage_layers in valid_counts or (not last_stage_layers and layers % pp == 0):
        return
    problem = f"{layers} layers do not fill {pp} stages."
    if valid_counts:
        valid_counts.sort(key=lambda count: abs(count - layers / pp))
        nearest = sorted(valid_counts[:3])
        problem += f" --decoder-last-pipeline-num-layers can be {_listed(nearest)}."
    yield problem


def _virtual_stage_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    parallel = settings.parallel
    count = parallel.virtual_stages
    chunk_layers = parallel.num_layers_per_virtual_pipeline_stage
    if count == 1 and not chunk_layers:
        return
    if parallel.pipeline_model_parallel_size == 1:
        yield "Virtual pipeline stages need a --pipeline-model-parallel-size above 1."
        return

    sizes = stage_sizes(settings, shape)
    if any(size % count for size in sizes):
        yield (
            f"{count} virtual stages do not divide the stages' layers ({_listed(sizes)}). "
            f"--num-virtual-stages-per-pipeline-rank can be {_listed(divisors(gcd(*sizes)))}."
        )
    elif chunk_layers and set(sizes) != {count * chunk_layers}:
        yield (
            f"--num-layers-per-virtual-pipeline-stage {chunk_layers} does not cut each stage's "
            f"layers ({_listed(sizes)}) into {count} chunks. "
            "Give only --num-virtual-stages-per-pipeline-rank."
        )


def megatron_split_problems(
    settings: Settings, shape: ModelShape, check_stages: bool = True
) -> Iterator[str]:
    """Yield what Megatron itself would refuse in a layout, and so every framework."""
    parallel = settings.parallel
    gpus, _ = gpu_counts(settings)
    if gpus % parallel.model_ranks:
        tp = parallel.tensor_model_parallel_size
        pp = parallel.pipeline_model_parallel_size
        cp = parallel.context_parallel_size
        yield (
            f"TP {tp} x PP {pp} x CP {cp} takes a multiple of {parallel.model_ranks} trainer GPUs, "
            f"not {gpus}."
        )
    if check_stages:
        yield from _stage_problems(settings, shape.layers)
        yield from _virtual_stage_problems(settings, shape)

    ep = parallel.expert_model_parallel_size
    if not shape.experts:
        if ep > 1:
            yield "--expert-model-parallel-size needs a model with experts."
        return
    experts = shape.experts.n_routed_experts
    if experts % ep:
        yield f"EP {ep} does not divide {experts} experts. These do: {_listed(divisors(experts))}."
    if gpus % parallel.expert_ranks:
        yield (
            f"EP x expert TP x PP takes a multiple of {parallel.expert_ranks} trainer GPUs, "
            f"not {gpus}."
        )


def trainer_split_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    """Yield what our trainer refuses in a layout, beyond Megatron's rules."""
    parallel = settings.parallel
    layers = settings.layers
    if layers.recompute_granularity == "full" and layers.recompute_method == "uniform":
        chunk_sizes = [size // parallel.virtual_stages for size in stage_sizes(settings, shape)]
        valid_counts = divisors(gcd(*chunk_sizes)) or [1]
        if layers.recompute_num_layers not in valid_counts:
            yield (
                "--recompute-num-layers must divide each stage's layers. "
                f"These do: {_listed(valid_counts)}."
            )
    if shape.experts:
        width = shape.experts.moe_intermediate_size
        if width % parallel.expert_tp_size:
            yield f"Expert TP {parallel.expert_tp_size} does not divide an expert's width, {width}."

    # This would run, with a correct first loss and wrong gradients.
    has_plain_tp = parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel
    if has_plain_tp and ModelBlocks(shape).needs_sequence_parallel:
        yield (
            "Latent attention and experts have wrong gradients under TP without "
            "--sequence-parallel. Add it."
        )


def _working_batch_flags(settings: Settings, multiple: int) -> str:
    """Return flags under which the global batch divides a rollout, and `multiple` divides it."""
    alternatives = []
    sizes = [size for size in divisors(settings.rollout_samples) if size % multiple == 0]
    if sizes:
        alternatives.append(f"--global-batch-size {_listed(sizes)}")

    global_batch = settings.batching.global_batch_size or multiple
    if global_batch % multiple == 0:
        # Round the prompts up until their samples fill whole global batches.
        prompt_multiple = global_batch // gcd(global_batch, settings.rollout.n_samples_per_prompt)
        prompts = settings.rollout.rollout_batch_size
        prompts = (prompts + prompt_multiple - 1) // prompt_multiple * prompt_multiple
        alternatives.append(f"--rollout-batch-size {prompts}")

    if not alternatives:
        return f"--rollout-batch-size {multiple} --global-batch-size {multiple}"
    return "; or ".join(alternatives)


def batch_problems(settings: Settings) -> Iterator[str]:
    """Yield what keeps a rollout from dividing into optimizer steps and micro-batches."""
    batching = settings.batching
    samples = settings.rollout_samples
    global_batch = settings.step_samples
    group_size = settings.rollout.n_samples_per_prompt
    if max(samples, settings.started_samples, global_batch) > MAX_SAMPLES:
        yield (
            f"A rollout may have {MAX_SAMPLES:,} samples, and this one starts "
            f"{settings.started_samples:,} and steps on {global_batch:,}. "
            "Lower --rollout-batch-size, --n-samples-per-prompt or --global-batch-size."
        )
        return

    trainer_gpus, _ = gpu_counts(settings)
    multiple = data_parallel_size(settings, trainer_gpus)
    if not batching.use_dynamic_batch_size:
        multiple *= batching.micro_batch_size

    steps = batching.num_steps_per_rollout
    if steps and steps * global_batch != samples:
        yield (
            f"--num-steps-per-rollout {steps} does not cut a rollout of {samples} samples into "
            f"steps of {global_batch}. Give it alone, as a divisor of that number."
        )

    leaves_samples = samples % global_batch != 0 and not batching.allow_partial_train_step
    if leaves_samples or global_batch % multiple:
        yield (
            f"A rollout has {settings.rollout.rollout_batch_size} prompts x {group_size} samples "
            f"= {samples}. The global batch ({global_batch}) must divide that, "
            f"and be a multiple of {multiple} (data-parallel ranks x micro-batch). "
            f"These would work: {_working_batch_flags(settings, multiple)}."
        )
        return

    valid_chunks = [
        count
        for count in divisors(global_batch)
        if count == 1 or (global_batch // count) % group_size == 0
    ]
    if batching.num_iters_per_train_update not in valid_chunks:
        yield (
            f"--num-iters-per-train-update must cut the global batch ({global_batch}) into whole "
            f"groups of {group_size}. These would work: {_listed(valid_chunks)}."
        )
