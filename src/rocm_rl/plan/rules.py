"""Refuse, before anything starts, a job that cannot run or cannot be right."""

from math import gcd

from rocm_rl.config.settings import MOST_SAMPLES, Settings
from rocm_rl.config.shape import FAMILIES, ModelShape
from rocm_rl.errors import UsageError
from rocm_rl.plan.episode_rules import check_debugging, check_episodes, check_rewards, require
from rocm_rl.plan.placement import gpu_counts, pipeline_stages


def _choices(values: list[int]) -> str:
    return ", ".join(map(str, values))


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def check_job(settings: Settings, shape: ModelShape) -> None:
    _check_model(settings, shape)
    check_rewards(settings)
    check_episodes(settings)
    check_debugging(settings)
    _check_flags(settings)
    check_split(settings, shape)
    _check_layout(settings, shape)
    _check_batch(settings)


def _check_model(settings: Settings, shape: ModelShape) -> None:
    require(shape.family in FAMILIES, f"Cannot train model_type {shape.family}. Known: {', '.join(FAMILIES)}.")
    require(not shape.unsupported, f"The trainer cannot run a model with {', '.join(shape.unsupported)}.")
    require(
        not settings.algorithm.enable_mtp_training or (shape.mtp_layers == 1 and shape.traits.trains_mtp),
        f"--enable-mtp-training needs a MiMo or GLM-4.7-Flash model with one MTP layer; this is {shape.family}.",
    )
    require(
        not settings.algorithm.use_rollout_routing_replay or (shape.experts and settings.engine.engine == "sglang"),
        "--use-rollout-routing-replay needs a model with experts, and SGLang as the engine.",
    )
    require(
        not settings.algorithm.use_routing_replay or shape.experts, "--use-routing-replay needs a model with experts."
    )
    outside = [token for token in settings.rollout.rollout_stop_token_ids if token >= shape.vocab]
    require(not outside, f"--rollout-stop-token-ids {_choices(outside)}: the model has {shape.vocab} tokens.")
    require(
        not shape.delta_net or settings.batching.qkv_format == "bshd",
        "Megatron's GatedDeltaNet cannot take packed input. Pass --qkv-format bshd.",
    )
    require(
        settings.rollout.rollout_max_response_len < shape.max_positions,
        f"--rollout-max-response-len leaves no room for a prompt: the model has {shape.max_positions} positions.",
    )


def _check_flags(settings: Settings) -> None:
    loop, checks, optimizer, evaluation = settings.loop, settings.checks, settings.optimizer, settings.evaluation
    require(
        not (loop.asynchronous and settings.resources.colocate),
        "An asynchronous loop generates while it trains, so it cannot take turns with --colocate. Drop one: "
        "--no-colocate, --no-async or --no-fully-async.",
    )
    require(
        loop.asynchronous or loop.update_weights_interval == 1,
        "--update-weights-interval needs --async or --fully-async.",
    )
    require(
        loop.asynchronous or loop.streams or not loop.max_staleness,
        "--max-staleness needs --async, --fully-async or --partial-rollout.",
    )
    require(
        loop.fully_async or not (loop.async_ and loop.partial_rollout),
        "--partial-rollout pauses generation while it trains, and --async does not. --fully-async does both jobs.",
    )
    require(
        loop.streams or not loop.mask_offpolicy_in_partial_rollout,
        "--mask-offpolicy-in-partial-rollout needs --partial-rollout or --fully-async.",
    )
    require(
        loop.lead >= 0,
        f"Pushing every {loop.update_weights_interval} rounds needs --max-staleness {loop.update_weights_interval - 1} "
        "or more.",
    )
    require(
        settings.batching.max_tokens_per_gpu or not settings.batching.use_dynamic_batch_size,
        "--use-dynamic-batch-size needs --max-tokens-per-gpu.",
    )
    budget = settings.batching.ref_actor_config.get("max_tokens_per_gpu", 1)
    require(isinstance(budget, int) and budget > 0, "--ref-actor-config: max_tokens_per_gpu must be a whole number.")
    require(
        settings.algorithm.use_kl_loss or not settings.algorithm.kl_loss_coef, "--kl-loss-coef needs --use-kl-loss."
    )
    require(len(evaluation.eval_prompt_data) % 2 == 0, "--eval-prompt-data takes NAME FILE pairs.")
    sets = evaluation.eval_prompt_data or evaluation.eval_config or settings.plugins.rollout_function_path
    require(sets or not evaluation.eval_interval, "--eval-interval needs --eval-prompt-data or --eval-config.")
    require(
        (checks.ci_metric_checker_key is None) == (checks.ci_metric_checker_threshold is None),
        "--ci-metric-checker-key and --ci-metric-checker-threshold go together.",
    )
    require(
        optimizer.use_precision_aware_optimizer or optimizer.exp_avg_dtype == optimizer.exp_avg_sq_dtype == "fp32",
        "16-bit moments need --use-precision-aware-optimizer.",
    )
    require(
        settings.started_prompts >= settings.rollout.rollout_batch_size,
        "--over-sampling-batch-size cannot be below --rollout-batch-size.",
    )
    require(
        settings.resources.ray_address or settings.resources.actor_num_nodes == 1,
        "--actor-num-nodes above 1 needs a Ray cluster to join: give --ray-address.",
    )
    saves = settings.checkpoints
    require(saves.save or not (saves.save_interval or checks.ci_save_model_hash), "Saving needs --save FOLDER.")
    require(
        saves.load or (saves.ckpt_step is None and not checks.ci_check_model_hash),
        "--ckpt-step and --ci-check-model-hash need --load FOLDER.",
    )


def check_split(settings: Settings, shape: ModelShape, stages: bool = True) -> None:
    """What Megatron itself needs of a layout, and so every framework."""
    parallel, gpus = settings.parallel, gpu_counts(settings)[0]
    tp, pp, cp = (
        parallel.tensor_model_parallel_size,
        parallel.pipeline_model_parallel_size,
        parallel.context_parallel_size,
    )
    require(
        gpus % parallel.model_ranks == 0,
        f"TP {tp} x PP {pp} x CP {cp} takes a multiple of {parallel.model_ranks} trainer GPUs, not {gpus}.",
    )

    last = parallel.decoder_last_pipeline_num_layers
    lasts = [n for n in range(1, shape.layers) if pp > 1 and (shape.layers - n) % (pp - 1) == 0]
    nearest = sorted(sorted(lasts, key=lambda n: abs(n - shape.layers / pp))[:3])
    hint = f" --decoder-last-pipeline-num-layers can be {_choices(nearest)}." if nearest else ""
    filled = last in lasts if last else shape.layers % pp == 0
    require(filled or not stages, f"{shape.layers} layers do not fill {pp} stages.{hint}")

    ep = parallel.expert_model_parallel_size
    require(shape.experts or ep == 1, "--expert-model-parallel-size needs a model with experts.")
    if shape.experts:
        count, ranks = shape.experts.n_routed_experts, ep * parallel.expert_split * pp
        require(count % ep == 0, f"EP {ep} does not divide {count} experts. These do: {_choices(_divisors(count))}.")
        require(gpus % ranks == 0, f"EP x expert TP x PP takes a multiple of {ranks} trainer GPUs, not {gpus}.")


def _check_layout(settings: Settings, shape: ModelShape) -> None:
    parallel, layers = settings.parallel, settings.layers
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    if layers.recompute_granularity == "full" and layers.recompute_method == "uniform":
        counts = _divisors(gcd(*map(len, pipeline_stages(settings, shape))))
        require(
            layers.recompute_num_layers in counts,
            f"--recompute-num-layers must divide each stage's layers. These do: {_choices(counts)}.",
        )
    # Both of these would run, with a right first loss and wrong gradients.
    require(
        tp == 1 or parallel.sequence_parallel or not (shape.latent or shape.experts),
        "Latent attention and experts have wrong gradients under TP without --sequence-parallel. Add it.",
    )
    require(cp == 1 or not shape.delta_net, "Megatron's GatedDeltaNet is wrong under context parallelism. Use CP 1.")


def _check_batch(settings: Settings) -> None:
    rollout, batching = settings.rollout, settings.batching
    require(
        max(settings.rollout_samples, settings.started_samples, settings.step_samples) <= MOST_SAMPLES,
        f"A rollout may have {MOST_SAMPLES:,} samples, and this one starts {settings.started_samples:,} and steps on "
        f"{settings.step_samples:,}. Lower --rollout-batch-size, --n-samples-per-prompt or --global-batch-size.",
    )
    prompts, group, step = rollout.rollout_batch_size, rollout.n_samples_per_prompt, settings.step_samples
    ranks = gpu_counts(settings)[0] // settings.parallel.model_ranks
    unit = ranks * (1 if batching.use_dynamic_batch_size else batching.micro_batch_size)
    if settings.rollout_samples % step or step % unit:
        sizes = [size for size in _divisors(settings.rollout_samples) if size % unit == 0]
        ways = [f"--global-batch-size {_choices(sizes)}"] if sizes else []
        whole = step if batching.global_batch_size else unit
        if whole % unit == 0:
            more = next(count for count in range(prompts, prompts + whole + 1) if count * group % whole == 0)
            ways.append(f"--rollout-batch-size {more}")
        raise UsageError(
            f"A rollout has {prompts} prompts x {group} samples = {prompts * group}. The global batch ({step}) must "
            f"divide that, and be a multiple of {unit} (data-parallel ranks x micro-batch). "
            f"These would work: {'; or '.join(ways) or f'--rollout-batch-size {unit} --global-batch-size {unit}'}."
        )
    chunks = [count for count in _divisors(step) if count == 1 or step // count % group == 0]
    require(
        batching.num_iters_per_train_update in chunks,
        f"--num-iters-per-train-update must cut the global batch ({step}) into whole groups of {group}. "
        f"These would work: {_choices(chunks)}.",
    )
