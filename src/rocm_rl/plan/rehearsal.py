"""Shrink a job to its miniature, which keeps the job's loop, roles, layout and checks."""

import json
import re
from contextlib import suppress
from math import gcd, lcm
from pathlib import Path

from rocm_rl.config import flags as flag_io
from rocm_rl.config.errors import UsageError
from rocm_rl.config.eval_sets import eval_sets_of
from rocm_rl.config.flags import Flags
from rocm_rl.config.foreign import MODEL_VALUES
from rocm_rl.config.hub import HUB
from rocm_rl.config.settings import LoraSettings, Settings
from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.models.lora.targets import patterns
from rocm_rl.models.miniature.episodes import for_episodes
from rocm_rl.models.miniature.images import STAND_IN_MODEL, for_images, has_qwen_tower
from rocm_rl.models.miniature.shrink import (
    VOCAB,
    miniature_folder,
    needs_its_tower,
    shrink_config,
    teacher_of,
    with_code_of,
)
from rocm_rl.models.miniature.task import EVAL_FILE, TRAIN_FILE
from rocm_rl.models.parameters import stored_parameters
from rocm_rl.models.shape import Config, read_config, shape_of
from rocm_rl.plan.job_warnings import LORA_LR_FACTOR
from rocm_rl.plan.placement import data_parallel_size, gpu_counts
from rocm_rl.rollout.agents.openenv_tools import peek_at_tools
from rocm_rl.rollout.agents.tools import load_tools
from rocm_rl.rollout.data.dataset import split_slice

# A miniature is right half of the time, so a group this large nearly always has mixed rewards.
GROUP_SIZE = 8
# At these rates a step moves log-probs by about 0.03. That is enough to show a missed weight
# update, and the miniature keeps its format. Routing amplifies a step, so a MoE takes less.
DENSE_LR = 2e-4
MOE_LR = 1e-4
CRITIC_LR_DIVISOR = 10  # at the actor's rate, a miniature's values would overshoot
RESPONSE_LEN = 160
TOKENS_BEFORE_END_OF_THINKING = 4
MAX_STEPS_PER_ROLLOUT = 2
MICRO_BATCH_TOKENS = 128
LAYER_NUMBER = re.compile(r"(?<=layers\.)[^.]+|(?<=\bh\.)\d+")
MANIFEST_PATTERNS = ("manifest.json", "iter_*/manifest.json", "checkpoints/iter_*/manifest.json")
# The miniature has these in its config.
ROPE_FLAGS = ("rotary_scaling_factor", "rope_type", "original_max_position_embeddings")

# These flags fit only the real model, its tokenizer or its sizes, and so are dropped.
FULL_SCALE_FLAGS = (
    "ref_load",
    *ROPE_FLAGS,
    "decoder_last_pipeline_num_layers",
    "num_layers_per_virtual_pipeline_stage",
    "rollout_max_prompt_len",
    "eval_max_response_len",
    "eval_prompt_prefix",
    "recompute_num_layers",
    "sglang_context_length",
    "sglang_tokenizer_path",
    "sglang_json_model_override_args",
    "num_epoch",
    "chat_template_path",
    "tool_call_parser",
    "rollout_stop_token_ids",
    "num_steps_per_rollout",
    "lora_adapter_path",
    "opd_log_prob_top_k",
    "critic_load",
    "image_processor_kwargs",
    *MODEL_VALUES,
)
# `differences` has no line for these. Its first line covers the model and the data.
UNREPORTED_FLAGS = (
    "hf_checkpoint",
    "ref_load",
    "prompt_data",
    "input_key",
    "label_key",
    "multimodal_keys",
    "eval_prompt_data",
    "eval_prompt_prefix",
    "target_modules",
    "resource",
    "update_weight_buffer_size",
    "scale",
    *ROPE_FLAGS,
    *MODEL_VALUES,
)


def use_miniature(flags: Flags, config: Config) -> tuple[Flags, Config]:
    """Return the flags and the config.json of a job's miniature. The layout stays as it is."""
    settings = flag_io.to_settings(flags)
    miniature = _miniature_config(settings, config)
    small_flags = _small_flags(settings, miniature)

    dropped = set(FULL_SCALE_FLAGS)
    if not _keeps_data(settings):
        small_flags |= _miniature_data_flags(settings, miniature_folder(miniature))
        dropped |= {"input_key", "label_key", "multimodal_keys", "eval_config"}
    if "sglang_speculative_draft_model_path" in flags:  # that draft belongs to the real model
        dropped |= {name for name in flags if name.startswith("sglang_speculative")}

    flags = flag_io.without(flags, dropped) | small_flags
    return {name: value for name, value in flags.items() if value is not None}, miniature


def _miniature_config(settings: Settings, config: Config) -> Config:
    parallel = settings.parallel
    engine_tp = settings.resources.rollout_num_gpus_per_engine
    if settings.evaluation.own_gpus:
        engine_tp = lcm(engine_tp, settings.evaluation.eval_num_gpus_per_engine)
    # With twice the heads, each engine rank has whole blocks of FP8 wherever the real model's has.
    engine_ways = 2 * engine_tp if has_fp8_rollouts(settings) else engine_tp
    sees_through_other_tower = settings.images.use_images and not has_qwen_tower(config)
    if sees_through_other_tower or needs_its_tower(config):
        config = read_config(STAND_IN_MODEL)
    miniature = shrink_config(
        config,
        lcm(parallel.tensor_model_parallel_size, engine_ways),
        parallel.pipeline_model_parallel_size * parallel.virtual_stages,
        parallel.expert_model_parallel_size,
        engine_tp,
    )
    miniature = with_code_of(settings.model.hf_checkpoint, miniature)
    if settings.images.use_images:
        miniature = for_images(miniature, config)
    if settings.multi_turn:
        schemas = [tool.schema for tool in load_tools(settings.episodes)]
        if not schemas and settings.episodes.on_openenv:
            schemas = peek_at_tools(str(settings.episodes.env))
        miniature = for_episodes(miniature, schemas)
    return _miniature_in_checkpoint(settings.checkpoints.load, miniature) or miniature


def _miniature_in_checkpoint(load: str | None, planned: Config) -> Config | None:
    """Return the miniature in --load, if another layout or release gave it other sizes."""
    if not load:
        return None
    for pattern in MANIFEST_PATTERNS:
        for manifest in Path(load).glob(pattern):
            # If the manifest is damaged, loading the checkpoint will say what is wrong.
            with suppress(OSError, ValueError, LookupError, TypeError, UsageError):
                saved = json.loads(manifest.read_bytes())["config"]
                saved_shape = shape_of(saved)
                planned_shape = shape_of(planned)
                is_same_family = saved_shape.family == planned_shape.family
                if is_same_family and saved_shape.vocab == VOCAB and saved_shape != planned_shape:
                    return saved
    return None


def _response_len(settings: Settings) -> int:
    limit = RESPONSE_LEN
    # Such a job is meant to earn no reward, and that rule gives none without a `</think>`.
    if settings.trains_mtp_only and settings.reward.rm_type == "deepscaler":
        limit = TOKENS_BEFORE_END_OF_THINKING
    return min(limit, settings.rollout.rollout_max_response_len)


def _batch_flags(settings: Settings) -> Flags:
    """Return small batch sizes that keep the job's pattern of optimizer steps."""
    trainer_gpus, _ = gpu_counts(settings)
    dp = data_parallel_size(settings, trainer_gpus)
    global_batch = lcm(2 * GROUP_SIZE, dp)
    has_smaller_last_step = (
        settings.steps_per_rollout > 1 and settings.rollout_samples % settings.step_samples != 0
    )

    group_size = 1 if settings.algorithm.is_supervised else GROUP_SIZE
    prompts = _rollout_samples(settings, global_batch) // group_size
    if has_smaller_last_step and not settings.algorithm.is_supervised:
        prompts = global_batch // GROUP_SIZE + 1
    return {
        "rollout_batch_size": prompts,
        "n_samples_per_prompt": group_size,
        "global_batch_size": global_batch,
        "micro_batch_size": gcd(settings.batching.micro_batch_size, global_batch // dp),
        "num_iters_per_train_update": 1,
    }


def _rollout_samples(settings: Settings, global_batch: int) -> int:
    return min(MAX_STEPS_PER_ROLLOUT, settings.steps_per_rollout) * global_batch


def _small_flags(settings: Settings, miniature: Config) -> Flags:
    """Return the flags that name the miniature, and the sizes that go with it."""
    shape = shape_of(miniature)
    rollouts = min(
        settings.num_rollouts, settings.scale.rehearsal_rollouts or settings.num_rollouts
    )
    flags: Flags = {
        "hf_checkpoint": str(miniature_folder(miniature)),
        "num_rollout": rollouts,
        **_batch_flags(settings),
        "rollout_max_response_len": _response_len(settings),
        "lr": MOE_LR if shape.experts else DENSE_LR,
        # A weight update takes several buckets, as at full scale.
        "update_weight_buffer_size": stored_parameters(miniature) // 2,
    }
    if settings.lora.lora_rank:
        flags["lr"] *= LORA_LR_FACTOR
        flags |= _lora_module_flags(settings.lora)
    if settings.algorithm.has_critic:
        flags["critic_lr"] = flags["lr"] / CRITIC_LR_DIVISOR
    if settings.critic.num_critic_only_steps:  # the actor must get its turn too
        flags["num_critic_only_steps"] = min(1, max(0, rollouts - 1))
    if settings.algorithm.use_opd:  # the job's own teacher has another vocabulary
        flags["opd_type"] = "megatron"
        flags["opd_teacher_load"] = str(miniature_folder(teacher_of(miniature)))
    if settings.algorithm.overlong_buffer_len:
        flags["overlong_buffer_len"] = flags["rollout_max_response_len"]
    if settings.rollout.over_sampling_batch_size:
        samples = _rollout_samples(settings, flags["global_batch_size"])
        flags["over_sampling_batch_size"] = 2 * samples // GROUP_SIZE
    if settings.batching.use_dynamic_batch_size:
        flags["max_tokens_per_gpu"] = MICRO_BATCH_TOKENS
    if shape.layers % settings.parallel.pipeline_model_parallel_size:
        flags["decoder_last_pipeline_num_layers"] = 1
    return flags


def _lora_module_flags(lora: LoraSettings) -> Flags:
    """Remove the layer numbers from LoRA's modules, since a miniature has few layers.

    A target in some layers becomes one in all layers. An exclusion of some layers is dropped.
    """
    targets = [LAYER_NUMBER.sub("*", name) for name in patterns(lora.target_modules)]
    exclusions = [name for name in patterns(lora.exclude_modules) if not LAYER_NUMBER.search(name)]
    return {"target_modules": list(dict.fromkeys(targets)), "exclude_modules": exclusions or None}


def _keeps_data(settings: Settings) -> bool:
    """Say whether the job keeps its data, whose rows an environment, agent or plug-in reads."""
    file, _ = split_slice(settings.data.prompt_data)
    return settings.rollout_code_sets_reward and (file.startswith(HUB) or Path(file).is_file())


def _miniature_data_flags(settings: Settings, folder: Path) -> Flags:
    """Return the flags that replace the job's data with the miniature's generated sums."""
    flags: Flags = {"prompt_data": str(folder / TRAIN_FILE), "apply_chat_template": True}
    eval_words = []
    for eval_set in eval_sets_of(settings.evaluation):
        eval_words += [eval_set.name, str(folder / EVAL_FILE)]
    if eval_words:
        flags["eval_prompt_data"] = eval_words
    return flags


def differences(job_flags: Flags, rehearsed_flags: Flags) -> list[str]:
    """Return a line for each thing that the rehearsal left out or changed."""
    model = job_flags["hf_checkpoint"]
    if rehearsed_flags["prompt_data"] == job_flags["prompt_data"]:
        lines = [f"the model {model}: a miniature, which knows nothing of the job's data"]
    else:
        lines = [f"the model {model} and its data: a miniature on generated sums"]

    # A rehearsal always gives these three, so compare them with what the job's defaults come to.
    settings = flag_io.to_settings(job_flags)
    if settings.images.use_images and not has_qwen_tower(read_config(model)):
        lines.append(f"its architecture: the miniature is one of {STAND_IN_MODEL}")
    trainer_gpus, rollout_gpus = gpu_counts(settings)
    before = flag_io.with_defaults(job_flags) | {
        "actor_num_gpus_per_node": trainer_gpus,
        "rollout_num_gpus": rollout_gpus,
        "expert_tensor_parallel_size": settings.parallel.expert_tp_size,
    }
    after = flag_io.with_defaults(rehearsed_flags)

    for name, value in before.items():
        new_value = after.get(name)
        if name in UNREPORTED_FLAGS or value is None or new_value == value:
            continue
        flag = " ".join(flag_io.render({name: value}))
        if new_value is None or new_value is False:
            lines.append(f"{flag}: left out")
        else:
            lines.append(f"{flag}: ran with {new_value}")
    return lines
