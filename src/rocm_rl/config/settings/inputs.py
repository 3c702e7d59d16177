"""The flags that name a job's model and its prompts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from rocm_rl.config.settings.section import Component, Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class ModelSettings(Section):
    """Which model is trained, and in which precision."""

    hf_checkpoint: str = flag(
        ..., "Hugging Face model folder or hub id, with the config, tokenizer and weights"
    )
    ref_load: str | None = flag(None, "folder or hub id of the reference and starting weights")
    dtype: Literal["bf16", "fp32"] = flag(
        "bf16",
        "type of weights and activations; on a CPU the default is fp32. "
        "SGLang cannot run in fp32 on a GPU",
    )
    rotary_scaling_factor: Annotated[float, Field(ge=1, le=1024)] | None = flag(
        None,
        "lengthen the context by this factor, with RoPE scaling in the trainer, the engines and "
        "exports (default: the scaling in config.json)",
    )
    rope_type: Literal["yarn", "linear"] = flag("yarn", "the kind of --rotary-scaling-factor")
    original_max_position_embeddings: PositiveInt | None = flag(
        None,
        "the context that --rotary-scaling-factor multiplies (default: the one in config.json)",
    )

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["rope_type", "original_max_position_embeddings"],
            is_on=self.rotary_scaling_factor is not None,
            why_off="--rotary-scaling-factor is not given",
        )


class DataSettings(Section):
    """Where the prompts come from, and how a row becomes a prompt."""

    prompt_data: str = flag(
        ...,
        "prompts as JSONL, JSON, Parquet, CSV or TSV: a file, or hf://datasets/OWNER/NAME/FILE. "
        "Append @[a:b] to take a slice",
    )
    input_key: str | None = flag(
        None, "row field that holds the prompt (default: input, prompt, messages or conversations)"
    )
    label_key: str | None = flag(
        None, "row field that holds the expected answer (default: `label`)"
    )
    metadata_key: str = flag("metadata", "row field that holds the sample's metadata")
    tool_key: str = flag("tools", "row field that holds the tool schemas for the chat template")
    apply_chat_template: bool = flag(False, "render prompts with the tokenizer's chat template")
    apply_chat_template_kwargs: dict[str, Any] = flag(
        {}, "JSON: arguments of the chat template, such as enable_thinking"
    )
    chat_template_path: str | None = flag(None, "Jinja file that replaces the chat template")
    rollout_shuffle: bool = flag(False, "shuffle the prompts again in each epoch")
    rollout_max_prompt_len: PositiveInt | None = flag(
        None, "skip prompts with more tokens than this, and report how many there were"
    )
    use_streaming_dataset: bool = flag(
        False, "keep only file offsets in memory, and read rows when they are needed"
    )
    streaming_buffer_size: PositiveInt = flag(10000, "rows that --use-streaming-dataset caches")

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["apply_chat_template_kwargs", "chat_template_path"],
            is_on=self.apply_chat_template or job.multi_turn or job.algorithm.is_supervised,
            why_off="--apply-chat-template is off",
        )
