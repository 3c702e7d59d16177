"""Look at the prompts before a run starts, and warn of what would keep it from learning."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from rocm_rl.config.settings import Settings
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.fields import (
    has_label_field,
    is_blank,
    label_of,
    messages_of,
    metadata_of,
)
from rocm_rl.rollout.data.messages import Messages
from rocm_rl.rollout.data.records import describe_place
from rocm_rl.rollout.data.rows import Row
from rocm_rl.rollout.data.thinking import reasoning_and_answer
from rocm_rl.rollout.rewards.rules import can_grade

CHECKED_ROWS = 500  # spread evenly over the file
MAX_UNGRADABLE_FRACTION = 0.2
BASE_MODEL_NAME = re.compile(r"(?i)(?<![a-z])base(?![a-z])")


def _label_warnings(rows: list[Row], prompts: PromptDataset, settings: Settings) -> Iterator[str]:
    data = prompts.data
    labels = [label_of(row, data.label_key, required=False) for row in rows]
    has_field = any(has_label_field(row, data.label_key) for row in rows)
    if has_field and all(map(is_blank, labels)):
        field_names = ", ".join(map(repr, rows[0].fields))
        yield (
            f"The labels of {prompts.path.name} are all empty, so no response can match one. "
            "--label-key may name the wrong field. "
            f"Look at {describe_place(rows[0].place)}, which has {field_names}."
        )
        return
    if not settings.reward.reads_label:
        return

    rule = settings.reward.rm_type
    ungradable = []
    for row, label in zip(rows, labels, strict=True):
        if not can_grade(rule, label, metadata_of(row, data.metadata_key)):
            ungradable.append((row, label))
    if len(ungradable) > MAX_UNGRADABLE_FRACTION * len(rows):
        fraction = len(ungradable) / len(rows)
        row, label = ungradable[0]
        yield (
            f"--rm-type {rule} cannot grade {fraction:.0%} of the labels of {prompts.path.name}, "
            "so those prompts are never rewarded. "
            "--label-key may name the wrong field, or the rule is wrong. "
            f"Look at {describe_place(row.place)}: {label!r:.200}"
        )


def _template_warnings(prompts: PromptDataset, settings: Settings) -> Iterator[str]:
    """Warn if a chat model gets its prompts without a chat template."""
    if prompts.data.apply_chat_template or settings.multi_turn or not prompts.template.source:
        return
    model_name = PurePosixPath(settings.model.hf_checkpoint).name
    if BASE_MODEL_NAME.search(model_name):  # base models come with a template too
        return
    [first] = prompts.take(0, 1)
    special_tokens = prompts.template.tokenizer.get_added_vocab()
    is_already_templated = any(len(token) > 3 and token in first.prompt for token in special_tokens)
    if not is_already_templated:
        yield (
            "The model has a chat template, and none is applied, so a chat model may not answer "
            "and may not stop. Add --apply-chat-template, unless this is a base model. "
            f"The first prompt goes in as {first.prompt!r:.200}"
        )


def _template_drops_reasoning(messages: Messages, template: ChatTemplate) -> bool:
    reasonings = []
    for message in messages:
        if message["role"] == "assistant":
            reasoning, _ = reasoning_and_answer(message)
            if reasoning:
                reasonings.append(reasoning.strip())
    if not reasonings:
        return False
    prompt = template.render_prompt(messages)
    return any(reasoning not in prompt for reasoning in reasonings)


def _sft_data_warnings(
    rows: list[Row], prompts: PromptDataset, settings: Settings
) -> Iterator[str]:
    """Warn of prompts that end in their answer, or whose earlier turns have reasoning."""
    if not prompts.data.apply_chat_template or settings.episodes.env:
        return
    with_answer = []
    with_reasoning = []
    for row in rows:
        messages = messages_of(row, prompts.data.input_key)
        if messages[-1]["role"] == "assistant":
            with_answer.append(row)
        if _template_drops_reasoning(messages, prompts.template):
            with_reasoning.append(row)
    if with_answer:
        yield (
            f"Prompts of {prompts.path.name} end in a message of the assistant, so the model sees "
            "that answer before it writes its own. To train on it, give --loss-type sft_loss. "
            f"Look at {describe_place(with_answer[0].place)}."
        )
    if with_reasoning:
        yield (
            f"The chat template leaves out the reasoning of earlier turns in {prompts.path.name}, "
            "as it does on a server. To keep it, give --chat-template-path. "
            f"Look at {describe_place(with_reasoning[0].place)}."
        )


def sampled_rows(prompts: PromptDataset) -> list[Row]:
    stride = max(1, len(prompts) // CHECKED_ROWS)
    return [prompts.row(index) for index in range(0, len(prompts), stride)]


def data_warnings(prompts: PromptDataset, settings: Settings) -> list[str]:
    """Return the warnings about an RL job's prompts, judged by a sample of the rows."""
    rows = sampled_rows(prompts)
    return [
        *_label_warnings(rows, prompts, settings),
        *_template_warnings(prompts, settings),
        *_sft_data_warnings(rows, prompts, settings),
    ]
