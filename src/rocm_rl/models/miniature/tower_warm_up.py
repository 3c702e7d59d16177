"""Teach a miniature's vision tower the numbers' colours. Its language model stays as it is."""

import random
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rocm_rl.models.miniature.images import PLACEHOLDER, picture_of
from rocm_rl.models.miniature.shrink import ASSISTANT, END, USER
from rocm_rl.models.miniature.task import example
from rocm_rl.models.vision.image import PlacedImage
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.models.vision.tower import tower_parameters

STEPS = 60
BATCH_SIZE = 8
LEARNING_RATE = 3e-3
FIRST_NUMBER = re.compile(r"\d")


def _loss(model: Any, tokenizer: Any, processor: ImageProcessor, rng: random.Random) -> Tensor:
    """Return the loss of some examples, in which a picture has replaced the first number."""
    rows = []
    is_answer = []
    images: list[PlacedImage] = []
    for number in range(BATCH_SIZE):
        question, answer = example(number, rng)
        picture = picture_of(int(FIRST_NUMBER.findall(question)[0]), rng)
        text = USER + FIRST_NUMBER.sub(PLACEHOLDER, question, count=1) + ASSISTANT
        prompt, placed = processor.place(tokenizer.encode(text), [picture])
        tokens = torch.tensor(prompt + tokenizer.encode(answer + END))
        rows.append(tokens)
        is_answer.append(torch.arange(len(tokens)) >= len(prompt))
        images += placed

    input_ids = pad_sequence(rows, batch_first=True)
    is_target = pad_sequence(is_answer, batch_first=True)[:, 1:]
    logits = model(input_ids, **processor.model_inputs(input_ids, images), use_cache=False).logits
    return F.cross_entropy(logits[:, :-1][is_target], input_ids[:, 1:][is_target])


def warm_up_tower(model: Any, tokenizer: Any, folder: Path) -> None:
    processor = ImageProcessor(folder)
    model.requires_grad_(False)
    parameters = [parameter.requires_grad_() for parameter in tower_parameters(model)]
    optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
    rng = random.Random(0)
    for _ in range(STEPS):
        loss = _loss(model, tokenizer, processor, rng)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        optimizer.step()
        schedule.step()
    print(f"final loss with images {loss.item():.3f}")
