"""Read and check a run's tokenizer and prompts, before any process starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.config.eval_sets import EvalSet, eval_sets_of
from rocm_rl.config.hub import HUB, fetch_file
from rocm_rl.config.settings import MAX_SAMPLES, DataSettings, Settings
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.plan.model import Run
from rocm_rl.plan.named_files import require_files
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.dataset import PromptDataset, split_slice
from rocm_rl.rollout.data.fields import conversation_of, label_of, messages_of
from rocm_rl.rollout.data.image_reader import ImageReader
from rocm_rl.rollout.data.messages import Tools
from rocm_rl.rollout.data.prompts import Prompt, ReadOptions
from rocm_rl.rollout.data.rows import read_rows
from rocm_rl.rollout.filters import group_filter
from rocm_rl.rollout.miles.convert import Converter
from rocm_rl.rollout.miles.dumps import LOAD, Dumps, file_of
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sampler import stop_tokens
from rocm_rl.rollout.snapshot import Snapshot
from rocm_rl.run.launch import resume
from rocm_rl.run.launch.data_warnings import data_warnings
from rocm_rl.run.launch.image_checks import image_warnings, require_image_field
from rocm_rl.run.launch.sources import Sources, check_checkpoints
from rocm_rl.run.launch.user_parts import load_user_parts
from rocm_rl.run.report.screen import Screen


@dataclass(frozen=True)
class Inputs:
    """A launch's data, and where in it the launch starts and ends."""

    tokenizer: Any
    template: ChatTemplate
    prompts: PromptDataset
    eval_sets: list[tuple[EvalSet, PromptDataset]]
    first_rollout: int
    saved_rollouts: Snapshot
    record: resume.CheckpointRecord
    num_rollouts: int  # the rollouts of the whole job, including those before a resume
    row_limit: int | None  # under --num-epoch, the rows of all epochs


@dataclass(frozen=True)
class _PromptFile:
    """A file of prompts, and how to read it."""

    name: str  # as the user gave it, perhaps with a slice
    data: DataSettings
    reading: ReadOptions


def _eval_sets(settings: Settings) -> list[EvalSet]:
    if not settings.evaluation.eval_interval:
        return []
    if settings.plugins.rollout_function_path:  # it evaluates by itself
        return []
    return eval_sets_of(settings.evaluation)


def _training_file(settings: Settings, tools: Tools) -> _PromptFile:
    is_supervised = settings.algorithm.is_supervised
    data = settings.data
    if is_supervised or (settings.episodes.chats and not settings.episodes.env):
        data = data.model_copy(update={"apply_chat_template": True})
    reading = ReadOptions(
        needs_label=settings.reward.reads_label and not is_supervised,
        tools=tools,
        conversations=is_supervised,
    )
    if settings.episodes.env:
        reading = replace(reading, tokenized_by="env")
    elif settings.multi_turn:
        reading = replace(reading, tokenized_by="plug-in")
    return _PromptFile(data.prompt_data, data, reading)


def _eval_file(settings: Settings, eval_set: EvalSet, tools: Tools) -> _PromptFile:
    """An evaluation set is read like the training prompts, except for what it overrides."""
    training = _training_file(settings, tools)
    own_keys = eval_set.fields_with_values("input_key", "label_key", "tool_key", "metadata_key")
    own_rule = eval_set.fields_with_values("rm_type")
    reward = settings.reward.model_copy(update=own_rule)
    reading = replace(
        training.reading,
        needs_label=reward.reads_label and not settings.algorithm.is_supervised,
        prefix=settings.evaluation.eval_prompt_prefix,
        metadata=eval_set.metadata_overrides | own_rule,
    )
    return _PromptFile(eval_set.path, training.data.model_copy(update=own_keys), reading)


def _check_first_row(file: _PromptFile) -> None:
    """Read the fields of the file's first row. Each reader raises if its field is unusable."""
    data = file.data
    path, row_slice = split_slice(file.name)
    row = next(read_rows(Path(path), file.reading.header_keys(data), row_slice))
    if file.reading.conversations:
        conversation_of(row, messages_of(row, data.input_key), data.label_key)
    elif file.reading.tokenized_by != "env":
        messages_of(row, data.input_key)
    label_of(row, data.label_key, file.reading.needs_label)


def _check_prompt_files(run: Run) -> None:
    settings = run.settings
    files = [_training_file(settings, tools=[])]
    files += [_eval_file(settings, eval_set, tools=[]) for eval_set in _eval_sets(settings)]
    for file in files:
        comes_with_miniature = run.miniature and file.name.startswith(settings.model.hf_checkpoint)
        needs_download = file.name.startswith(HUB)
        if not comes_with_miniature and not needs_download:
            _check_first_row(file)

    template_path = settings.data.chat_template_path
    if template_path and not Path(template_path).is_file():
        raise UsageError(f"--chat-template-path: there is no file {template_path}.")


def _check_debug_dumps(settings: Settings) -> None:
    pattern = settings.debugging.load_debug_rollout_data
    if pattern and not settings.checkpoints.load:
        for rollout_id in range(settings.num_rollouts):
            file = file_of(pattern, rollout_id)
            if not file.is_file():
                raise UsageError(f"{LOAD}: there is no file {file}.")
    Dumps(settings.debugging, Converter()).require_free_files(settings.num_rollouts)


def check_local_inputs(run: Run, run_dir: Path) -> None:
    """Refuse the wrong inputs that are quick to find, before the self-test and any download."""
    settings = run.settings
    # Loading the user's functions checks their paths and signatures.
    with Grader(settings.reward):
        pass
    group_filter(settings.rollout.dynamic_sampling_filter_path)
    load_user_parts(settings)

    require_files(settings)
    _check_prompt_files(run)
    _check_debug_dumps(settings)
    check_checkpoints(run, run_dir)


def _load_tokenizer(model: Path, settings: Settings) -> Any:
    """Load a tokenizer. One that is code in the model's folder, as Kimi's is, needs consent."""
    from rocm_rl.models.transformers_classes import load_tokenizer

    is_trusted = "trust_remote_code" in settings.engine.passthrough
    try:
        return load_tokenizer(model, trust_remote_code=is_trusted)
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error) and not is_trusted:
            raise UsageError(
                f"The tokenizer of {model} is Python code in that folder. "
                "If you trust it, give --sglang-trust-remote-code."
            ) from None
        raise UsageError(f"Cannot load the tokenizer of {model}: {error}") from None


def _require_same_vocabulary(student: Any, teacher: Any) -> None:
    """Compare the ids that both tokenizers have. A chat model may have more than its base."""
    teacher_tokens = {token_id: token for token, token_id in teacher.get_vocab().items()}
    for token, token_id in student.get_vocab().items():
        teacher_token = teacher_tokens.get(token_id, token)
        if teacher_token != token:
            raise UsageError(
                "The teacher has another vocabulary: "
                f"its token {token_id} is {teacher_token!r}, not {token!r}."
            )


def _load_template(settings: Settings, model: Path, tokenizer: Any) -> ChatTemplate:
    images = None
    if settings.images.use_images:
        processor = ImageProcessor(model, settings.images.image_processor_kwargs)
        images = ImageReader(settings.images, processor)
    template = ChatTemplate(tokenizer, settings.data, images)
    needs_template = settings.episodes.chats or settings.algorithm.is_supervised
    if needs_template and not template.source:
        raise UsageError(
            "Turns are joined by a chat template, and this model has none. "
            "Give --chat-template-path."
        )
    return template


def _max_prompt_tokens(run: Run) -> int:
    settings = run.settings
    limit = settings.context_limit(run.shape.max_positions)
    if not settings.algorithm.is_supervised:
        limit -= 1  # the response needs a token
    return min(settings.data.rollout_max_prompt_len or limit, limit)


def _read_prompts(
    file: _PromptFile, sources: Sources, template: ChatTemplate, screen: Screen
) -> PromptDataset:
    path, row_slice = split_slice(file.name)
    max_tokens = _max_prompt_tokens(sources.run)
    tokenizer = template.tokenizer
    stops = stop_tokens(sources.model, tokenizer)
    reading = replace(file.reading, stops=stops, images=template.images)
    prompts = PromptDataset(fetch_file(path), file.data, tokenizer, max_tokens, reading, row_slice)
    if prompts.too_long:
        screen.warn(
            f"{prompts.too_long} prompts of {file.name} have more than {max_tokens} tokens, "
            "and are left out."
        )
    if prompts.without_label:
        screen.warn(
            f"{prompts.without_label} rows of {file.name} have an empty label, and are left out."
        )
    return prompts


def _check_eval_size(settings: Settings, eval_set: EvalSet, num_prompts: int) -> None:
    group_size = eval_set.n_samples_per_eval_prompt or settings.evaluation.n_samples_per_eval_prompt
    num_samples = group_size * num_prompts
    if num_samples > MAX_SAMPLES:
        raise UsageError(
            f"Evaluating {eval_set.path} takes {num_samples:,} samples, "
            f"and may take {MAX_SAMPLES:,}."
        )


def _read_eval_set(
    eval_set: EvalSet, sources: Sources, template: ChatTemplate, tools: Tools, screen: Screen
) -> PromptDataset:
    settings = sources.run.settings
    prompts = _read_prompts(_eval_file(settings, eval_set, tools), sources, template, screen)
    _check_eval_size(settings, eval_set, len(prompts))
    for warning in image_warnings(prompts, sources.run):
        screen.warn(warning)
    return prompts


def read_eval_prompts(
    sources: Sources, template: ChatTemplate, tools: Tools, screen: Screen
) -> list[tuple[EvalSet, list[Prompt]]]:
    """Read the evaluation sets for a --rollout-function-path plug-in that asks for them."""
    eval_prompts = []
    for eval_set in eval_sets_of(sources.run.settings.evaluation):
        prompts = _read_eval_set(eval_set, sources, template, tools, screen)
        eval_prompts.append((eval_set, prompts.take(0, len(prompts))))
    return eval_prompts


def read_inputs(run: Run, sources: Sources, tools: Tools, screen: Screen) -> Inputs:
    """Load the tokenizer and all prompts. `tools` are the schemas that every prompt shows."""
    settings = run.settings
    tokenizer = _load_tokenizer(sources.model, settings)
    template = _load_template(settings, sources.model, tokenizer)
    if sources.teacher:
        _require_same_vocabulary(tokenizer, _load_tokenizer(sources.teacher, settings))
    if tools and not template.shows_tools:
        screen.warn(
            "The chat template has no place for tools, so they are described in the system message."
        )

    prompts = _read_prompts(_training_file(settings, tools), sources, template, screen)
    screen.service("data", f"{len(prompts)} prompts")
    require_image_field(prompts, run)
    warnings = image_warnings(prompts, run)
    if settings.has_engines:
        warnings += data_warnings(prompts, settings)
    for warning in warnings:
        screen.warn(warning)

    eval_sets = [
        (eval_set, _read_eval_set(eval_set, sources, template, tools, screen))
        for eval_set in _eval_sets(settings)
    ]

    start = resume.starting_point(settings, sources, prompts, screen.warn)
    return Inputs(
        tokenizer=tokenizer,
        template=template,
        prompts=prompts,
        eval_sets=eval_sets,
        first_rollout=sources.first_rollout,
        saved_rollouts=start.rollouts,
        record=start.record,
        num_rollouts=start.num_rollouts,
        row_limit=start.row_limit,
    )


def with_num_rollouts(run: Run, inputs: Inputs) -> Run:
    """Return the run with --num-epoch turned into --num-rollout."""
    rollout = run.settings.rollout.model_copy(update={"num_rollout": inputs.num_rollouts})
    settings = run.settings.model_copy(update={"rollout": rollout})
    return run.model_copy(update={"settings": settings})
