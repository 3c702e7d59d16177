"""Find the problems of a job that cannot run, or cannot be correct, before anything starts.

`job_problems` runs all rules. This file has those that need the model. The rules that need only
settings are beside their flags, in config/settings/.
"""

from collections.abc import Iterator

from rocm_rl.algorithms.choice import must_score_first
from rocm_rl.config.errors import Problems
from rocm_rl.config.settings import Settings
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.lora.targets import adapted_projections
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.early_training import early_training_problems
from rocm_rl.plan.fp8_rollouts import fp8_problems
from rocm_rl.plan.fsdp import fsdp_problems
from rocm_rl.plan.named_files import teacher_shape
from rocm_rl.plan.parallel_rules import (
    batch_problems,
    megatron_split_problems,
    trainer_split_problems,
)
from rocm_rl.plan.placement import virtual_stages
from rocm_rl.plan.unused_flags import unread_flag_problems


def job_problems(settings: Settings, shape: ModelShape) -> list[str]:
    """Return all that is wrong with a job, so that its user can fix it in one go."""
    problems = Problems()
    problems.add(settings.find_problems())
    problems.add(unread_flag_problems(settings))
    problems.add(_scoring_problems(settings))
    problems.add(early_training_problems(settings))
    problems.add(_model_problems(settings, shape))
    problems.add(fp8_problems(settings, shape))
    problems.add(_lora_problems(settings, shape))
    problems.add(_teacher_problems(settings, shape))
    problems.add(megatron_split_problems(settings, shape))
    problems.add(trainer_split_problems(settings, shape))
    problems.add(fsdp_problems(settings, shape))
    problems.add(batch_problems(settings))
    return problems.messages


def layout_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    """Yield those of `job_problems` that another layout of the trainer could solve."""
    yield from megatron_split_problems(settings, shape)
    yield from trainer_split_problems(settings, shape)
    yield from fsdp_problems(settings, shape)
    yield from batch_problems(settings)
    yield from _lora_problems(settings, shape)
    yield from _teacher_problems(settings, shape)


def family_problems(shape: ModelShape) -> Iterator[str]:
    """Yield what keeps Megatron from running this model at all."""
    is_known = shape.family in FAMILIES
    if not is_known:
        yield (
            f"Megatron cannot train model_type {shape.family}. Known: {', '.join(FAMILIES)}. "
            "--train-backend fsdp trains any model that transformers has."
        )

    unsupported = [key for key in shape.unsupported if not key.startswith("quantization_config")]
    if len(unsupported) < len(shape.unsupported) and not shape.fp8:
        yield (
            "The model has a quantization_config, and of quantised weights only FP8 can be read. "
            "Use its bf16 release."
        )
    if is_known and unsupported:
        problem = f"The trainer cannot run a model with {', '.join(unsupported)}."
        has_scaled_rope = shape.rope["rope_type"] != "default"
        if has_scaled_rope and any("type=" in key for key in unsupported):
            problem += (
                " If it was added for long contexts, by config.json or --rotary-scaling-factor, "
                "remove it while you train."
            )
        else:
            problem += " --train-backend fsdp runs transformers' own model instead."
        yield problem


def _scoring_problems(settings: Settings) -> Iterator[str]:
    algorithm = settings.algorithm
    if algorithm.is_supervised or not algorithm.skip_actor_forward_only:
        return
    if algorithm.score_first or must_score_first(settings):
        yield (
            "--skip-actor-forward-only needs one step a rollout, "
            "and no dropout, --kl-coef, teacher, MIS or --score-first."
        )


def _model_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    algorithm = settings.algorithm
    rollout = settings.rollout
    on_sglang = settings.engine.engine == "sglang"
    if algorithm.enable_mtp_training and not (shape.mtp_layers == 1 and shape.traits.trains_mtp):
        yield (
            "--enable-mtp-training needs a model with one MTP layer, "
            f"and this one has {shape.mtp_layers}."
        )
    if algorithm.use_rollout_routing_replay and not (shape.experts and on_sglang):
        yield "--use-rollout-routing-replay needs a model with experts, and SGLang as the engine."
    if algorithm.use_routing_replay and not shape.experts:
        yield "--use-routing-replay needs a model with experts."

    # Of SGLang's models with experts, only Qwen3.5's reads tie_word_embeddings.
    sglang_ignores_tying = shape.traits.moe and not shape.delta_net
    if shape.tied and sglang_ignores_tying and on_sglang and settings.has_engines:
        yield (
            f"SGLang cannot run a {shape.family} model with tie_word_embeddings. "
            "Use --engine transformers."
        )

    unknown_ids = [str(token) for token in rollout.rollout_stop_token_ids if token >= shape.vocab]
    if unknown_ids:
        listed = ", ".join(unknown_ids)
        yield f"--rollout-stop-token-ids {listed}: the model has {shape.vocab} tokens."
    if rollout.rollout_max_response_len >= shape.max_positions:
        yield (
            "--rollout-max-response-len leaves no room for a prompt: "
            f"the model has {shape.max_positions} positions."
        )


def _lora_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    if not settings.lora.lora_rank or settings.uses_fsdp:
        return
    adapted_layers = {module.layer for module in adapted_projections(shape, settings.lora)}
    chunks = [chunk for stage in virtual_stages(settings, shape) for chunk in stage]
    if any(adapted_layers.isdisjoint(chunk) for chunk in chunks):
        yield (
            "--target-modules leaves a pipeline stage with no adapter. Adapt a layer of each stage."
        )


def _teacher_problems(settings: Settings, student: ModelShape) -> Iterator[str]:
    teacher = teacher_shape(settings, student)
    if teacher is None or teacher == student:
        return
    for problem in _teacher_layout_problems(settings, teacher, student):
        yield f"--opd-teacher-load: {problem}"


def _teacher_layout_problems(
    settings: Settings, teacher: ModelShape, student: ModelShape
) -> Iterator[str]:
    """Yield what keeps a teacher from running in the trainer, with the student's layout."""
    if teacher.vocab < student.vocab:
        yield f"It has {teacher.vocab} tokens, and the student has {student.vocab}."
    if settings.images.use_images and student.tower:
        if not teacher.tower:
            yield "It has no vision tower, so it would not see the images."
        elif teacher.tower.pixels_per_token != student.tower.pixels_per_token:
            yield "Its vision tower makes another number of tokens of an image than the student's."
    if settings.uses_fsdp:
        return
    yield from family_problems(teacher)
    tp = settings.parallel.tensor_model_parallel_size
    if any(size % tp for size in (teacher.heads, teacher.kv_heads, teacher.ffn, teacher.vocab)):
        yield f"TP {tp} does not divide its heads, MLP width or vocabulary."

    # The teacher has as many virtual stages as the student, whatever their size.
    changes: dict[str, int | None] = {"num_layers_per_virtual_pipeline_stage": None}
    if not teacher.experts:  # a dense teacher ignores the student's expert parallelism
        changes["expert_model_parallel_size"] = 1
    parallel = settings.parallel.model_copy(update=changes)
    settings = settings.model_copy(update={"parallel": parallel})
    yield from megatron_split_problems(settings, teacher)
    yield from trainer_split_problems(settings, teacher)
