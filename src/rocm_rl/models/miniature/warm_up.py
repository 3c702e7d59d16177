"""Make a miniature: `python -m rocm_rl.models.miniature.warm_up FOLDER`.

FOLDER holds its config.json. Plain transformers trains it, so nothing in it depends on the trainer
that it will test.
"""

import json
import random
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rocm_rl.models import pretrained
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.miniature.episodes import CALL_KEY, episode_example
from rocm_rl.models.miniature.images import IMAGES_KEY, add_images_to_files
from rocm_rl.models.miniature.latent_norms import with_configured_epsilon
from rocm_rl.models.miniature.mtp import PlainMtp, as_published
from rocm_rl.models.miniature.shrink import QUESTIONS_TASK, SEED_KEY
from rocm_rl.models.miniature.task import example, few_shot_text, write_prompts
from rocm_rl.models.miniature.tokenizer import write_processor, write_tokenizer
from rocm_rl.models.miniature.tower_warm_up import warm_up_tower
from rocm_rl.models.shape import Config, ModelShape, shape_of
from rocm_rl.models.transformers_classes import load_tokenizer, transformers_class_and_config
from rocm_rl.models.weight_files import HEAD, SINGLE_FILE, with_default_mode

STEPS = 100
LR_WARMUP_STEPS = 10
BATCH_SIZE = 8
LEARNING_RATE = 1.5e-3
IGNORED_LABEL = -100
# The real MiMo ships its config class in the same way, which is why its jobs trust remote code.
MIMO_CONFIG = """\
from transformers import Qwen2Config


class MiMoConfig(Qwen2Config):
    model_type = "mimo"
"""

TokensAndLabels = tuple[Tensor, Tensor]
MakeBatch = Callable[[Any, random.Random], TokensAndLabels]  # it takes the tokenizer


def plain_model(config: Config) -> Any:
    """Return transformers' model for a config, with random weights."""
    model_class, hf_config = transformers_class_and_config(config)
    model = model_class._from_config(hf_config, dtype=torch.float32, attn_implementation="sdpa")
    return with_configured_epsilon(model)


def _collate(conversations: list[list[tuple[list[int], bool]]]) -> TokensAndLabels:
    """Pad conversations into a batch. Each piece has its tokens, and whether they are trained."""
    all_tokens = []
    all_labels = []
    for pieces in conversations:
        tokens = []
        labels = []
        for ids, is_trained in pieces:
            tokens += ids
            labels += ids if is_trained else [IGNORED_LABEL] * len(ids)
        all_tokens.append(torch.tensor(tokens))
        all_labels.append(torch.tensor(labels))
    return (
        pad_sequence(all_tokens, batch_first=True),
        pad_sequence(all_labels, batch_first=True, padding_value=IGNORED_LABEL),
    )


def _single_turn_batch(tokenizer: Any, rng: random.Random) -> TokensAndLabels:
    conversations = []
    for number in range(BATCH_SIZE):
        question, answer = example(number, rng)
        messages = [{"role": "user", "content": question}]
        chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        encoded = tokenizer([chat, answer + tokenizer.eos_token], add_special_tokens=False)
        prompt, response = encoded["input_ids"]
        conversations.append([(prompt, False), (response, True)])
    return _collate(conversations)


def _episode_batch(call: str, tokenizer: Any, rng: random.Random) -> TokensAndLabels:
    conversations = []
    for number in range(BATCH_SIZE):
        pieces = episode_example(number, rng, call)
        conversations.append([(tokenizer.encode(text), is_trained) for text, is_trained in pieces])
    return _collate(conversations)


def _few_shot_batch(tokenizer: Any, rng: random.Random) -> TokensAndLabels:
    texts = [few_shot_text(rng) for _ in range(BATCH_SIZE // 2)]
    tokens = torch.tensor(tokenizer(texts)["input_ids"])
    return tokens, tokens


def _task(config: Config) -> tuple[MakeBatch, int]:
    """Return the function that makes the miniature's batches, and the number of steps."""
    if QUESTIONS_TASK.items() <= config.items():
        return _few_shot_batch, 4 * STEPS
    if CALL_KEY in config:
        return partial(_episode_batch, config[CALL_KEY]), 2 * STEPS
    return _single_turn_batch, STEPS


class _Miniature:
    """transformers' model with random weights, and the MTP layer if the family has one."""

    def __init__(self, config: Config, shape: ModelShape) -> None:
        self.shape = shape
        self.model = plain_model(config)
        for name, buffer in self.model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                # No gradient reaches the router's bias, and zeros would test nothing.
                buffer.normal_(std=0.05)
        self.trunk = getattr(self.model.model, "language_model", self.model.model)
        has_mtp = shape.mtp_layers and shape.traits.mtp
        self.mtp = PlainMtp(self.trunk, shape) if has_mtp else None

        # Without larger logits, so few steps could not make stray tokens rare.
        self.trunk.norm.weight.data += 2
        if self.mtp:
            self.mtp.final_norm.weight.data += 2

    def parameters(self) -> list[nn.Parameter]:
        parameters = list(self.model.parameters())
        if self.mtp:
            parameters += self.mtp.parameters()
        return parameters

    def _cross_entropy(self, hidden: Tensor, labels: Tensor) -> Tensor:
        logits = self.model.lm_head(hidden)
        return F.cross_entropy(logits.transpose(1, 2), labels)

    def loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        hidden = self.trunk(tokens, use_cache=False).last_hidden_state
        loss = self._cross_entropy(hidden[:, :-1], labels[:, 1:])
        if self.mtp:
            mtp_hidden = self.mtp(hidden[:, :-2], self.trunk.embed_tokens(tokens[:, 1:-1]))
            loss = loss + self._cross_entropy(mtp_hidden, labels[:, 2:])
        return loss

    def save(self, folder: Path) -> None:
        # As with a published model, loading the weights in bf16 must lose nothing.
        for parameter in self.parameters():
            parameter.data = parameter.data.bfloat16().float()

        weights = as_published(self.model.state_dict(), self.shape)
        if self.mtp:
            weights |= self.mtp.published()
            weights |= {name: weights[original] for name, original in self.shape.copies().items()}
        if self.shape.tied:
            del weights[HEAD]
        unshared = {name: tensor.clone() for name, tensor in weights.items()}
        with with_default_mode(folder / SINGLE_FILE) as path:
            save_file(unshared, path, {"format": "pt"})


class _AnyMiniature:
    """The same for a model that has no family here. Only transformers knows its parts."""

    def __init__(self, folder: Path, config: Config) -> None:
        # A plan gives a miniature classes of its own only under --trust-remote-code.
        parsed = pretrained.parse_config(folder, config, trust_remote_code=True)
        self.model = pretrained.new_model(parsed, torch.float32, trust_remote_code=True)
        self.model.get_decoder().config._attn_implementation = "eager"  # it has every feature
        in_layers = set(pretrained.layers_of(self.model).parameters())
        for name, weight in self.model.get_decoder().named_parameters():
            is_final_norm = re.search(r"(norm(_f)?|ln_f)\.weight$", name) and "embed" not in name
            if is_final_norm and weight not in in_layers:
                weight.data += 2  # as above

    def parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.model(input_ids=tokens, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    def save(self, folder: Path) -> None:
        for parameter in self.parameters():
            parameter.data = parameter.data.bfloat16().float()
        weights = pretrained.with_published_names(self.model, pretrained.stored_state(self.model))
        unshared = {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()}
        with with_default_mode(folder / SINGLE_FILE) as path:
            save_file(unshared, path, {"format": "pt"})


def _train(miniature: _Miniature | _AnyMiniature, tokenizer: Any, config: Config) -> None:
    make_batch, steps = _task(config)

    def lr_factor(step: int) -> float:
        return min((step + 1) / LR_WARMUP_STEPS, 1 - step / steps)

    parameters = miniature.parameters()
    optimizer = torch.optim.AdamW(
        parameters, lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
    rng = random.Random(0)
    for _ in range(steps):
        tokens, labels = make_batch(tokenizer, rng)
        loss = miniature.loss(tokens, labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        optimizer.step()
        schedule.step()
    print(f"final loss {loss.item():.3f}")


def make_miniature(folder: Path) -> None:
    """Add the tokenizer, the task's prompts and the weights to a folder that holds a config."""
    config = json.loads((folder / "config.json").read_text())
    shape = shape_of(config)
    if shape.family == "mimo":
        (folder / "configuration_mimo.py").write_text(MIMO_CONFIG)
        config["auto_map"] = {"AutoConfig": "configuration_mimo.MiMoConfig"}
        (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_processor(folder, config)
    write_prompts(folder)
    write_tokenizer(folder, config.get(CALL_KEY))

    torch.manual_seed(config.get(SEED_KEY, 0))
    has_family = shape.family in FAMILIES
    miniature = _Miniature(config, shape) if has_family else _AnyMiniature(folder, config)
    tokenizer = load_tokenizer(folder)
    _train(miniature, tokenizer, config)
    if IMAGES_KEY in config:
        add_images_to_files(folder)
        warm_up_tower(miniature.model, tokenizer, folder)
    miniature.save(folder)


if __name__ == "__main__":
    # transformers would use these GPU-only kernels wherever they are installed, even on a CPU.
    for package in ("fla", "causal_conv1d"):
        sys.modules[package] = None  # type: ignore[assignment]
    # Tensors this small gain nothing from more threads, and lose much on a busy host.
    torch.set_num_threads(1)
    make_miniature(Path(sys.argv[1]))
