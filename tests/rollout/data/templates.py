"""Small tokenizers under published chat templates, and prompt files read through them."""

import functools
import json
import re
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from rocm_rl.config.settings import DataSettings
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.prompts import ReadOptions
from tests import jobs
from tests.rollout.agents.scripted import GLM_STOPS, published_template

BOS = "<|bos|>"
EOS = "<|endoftext|>"
BAR = "[|\uff5c]"  # DeepSeek's tokens have a wide one
SPECIAL_TOKEN = re.compile(rf"<{BAR}[^\s<>]+{BAR}>|<\w+_of_turn>")


def template_source(name):
    own = jobs.ROOT / f"tests/cases/sft/{name}.jinja"
    return own.read_text() if own.exists() else published_template(name)


@functools.cache
def tokenizer_for(source, adds_bos=False):
    """Return a base model's tokenizer, whose EOS is not the token that ends a chat turn."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = sorted({BOS, EOS, *SPECIAL_TOKEN.findall(source)})
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([source, *["<think>\n\n</think>\n\n"] * 20], trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{BOS} $A", None, [(BOS, tokenizer.token_to_id(BOS))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=source, bos_token=BOS, eos_token=EOS
    )


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_prompts(file, tokenizer, max_tokens=99_999, supervised=True, **flags):
    stop_texts = GLM_STOPS if "<|observation|>" in tokenizer.chat_template else [EOS]
    stops = tuple(tokenizer.convert_tokens_to_ids(stop_texts))
    reading = ReadOptions(needs_label=False, conversations=supervised, stops=stops)
    data = DataSettings(
        prompt_data="", **{"apply_chat_template": True, "input_key": "messages"} | flags
    )
    return PromptDataset(file, data, tokenizer, max_tokens, reading)


def masked_and_trained(prompt, tokenizer):
    """Return the texts of the runs of masked tokens, and those of the runs of trained ones."""
    runs = groupby(zip(prompt.tokens, prompt.loss_mask, strict=True), key=lambda pair: pair[1])
    texts = [tokenizer.decode([token for token, _ in run]) for _, run in runs]
    return texts[::2], texts[1::2]
