"""Give transformers' model the images of a micro-batch, and prepare its vision tower."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rocm_rl.config.settings import ImageSettings
from rocm_rl.models.pretrained import trunk_of
from rocm_rl.models.vision.config import without_stray_media_tokens
from rocm_rl.models.vision.image import Image, encoded
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.models.vision.tower import tower_parameters, use_linear_patch_embedding
from rocm_rl.trainer.microbatch import MicroBatch
from rocm_rl.trainer.record import TrainingRecord

TRIAL_IMAGE_SIZE = (96, 64)

Place = tuple[int, slice]  # a row of a micro-batch, and some of its columns


def prepare_tower(model: Any, trains: bool) -> None:
    """Unfreeze the tower if it `trains`. Its blocks then recompute, since an image is long."""
    use_linear_patch_embedding(model)
    if not trains:
        return
    for parameter in tower_parameters(model):
        parameter.requires_grad_(True)
        parameter.data = parameter.data.float()  # a shard is also the master weight
    decoder_modules = set(model.get_decoder().modules())
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules and module not in decoder_modules:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def _places(batch: MicroBatch) -> list[Place]:
    """Return where each record's inputs are."""
    places = []
    start = 0
    for index, record in enumerate(batch.records):
        columns = slice(start, start + len(record.tokens) - 1)
        places.append((0 if batch.packing else index, columns))
        if batch.packing:
            start = columns.stop
    return places


def _mrope_positions(trunk: Any, batch: MicroBatch, inputs: dict[str, Tensor]) -> Tensor:
    """Return [3, rows, tokens]: each token's time, row and column, as the model counts them.

    The model is asked about one record at a time, so that positions restart with each.
    """
    positions = batch.positions.cpu().repeat(3, 1, 1)
    image_counts = [len(record.images) for record in batch.records]
    grids = inputs["image_grid_thw"].split(image_counts)
    for (row, columns), record_grids in zip(_places(batch), grids, strict=True):
        if not len(record_grids):
            continue
        record_positions, _ = trunk.get_rope_index(
            input_ids=inputs["input_ids"][row, columns][None],
            mm_token_type_ids=inputs["mm_token_type_ids"][row, columns][None],
            image_grid_thw=record_grids,
        )
        positions[:, row, columns] = record_positions[:, 0]
    return positions


class ImageInputs:
    """Makes the arguments of the model's trunk that differ in a job with images."""

    def __init__(self, folder: Path, settings: ImageSettings) -> None:
        self.processor = ImageProcessor(folder, settings.image_processor_kwargs)

    def __call__(self, model: Any, batch: MicroBatch) -> dict[str, Tensor]:
        input_ids = torch.zeros(batch.input_ids.shape, dtype=torch.long)
        media = self.processor.media_tokens
        for record, (row, columns) in zip(batch.records, _places(batch), strict=True):
            tokens = without_stray_media_tokens(record.tokens[:-1].tolist(), record.images, media)
            input_ids[row, columns] = torch.tensor(tokens)

        images = [placed for record in batch.records for placed in record.images]
        inputs = {"input_ids": input_ids, **self.processor.model_inputs(input_ids, images)}
        trunk = trunk_of(model)
        if images and hasattr(trunk, "get_rope_index"):
            inputs["position_ids"] = _mrope_positions(trunk, batch, inputs)
        return {name: tensor.to(batch.layout.device) for name, tensor in inputs.items()}

    def with_trial_image(self, record: TrainingRecord) -> TrainingRecord:
        """Put an image before the record's tokens.

        Some models let an image's tokens see each other, which only a trial with one can show.
        """
        width, height = TRIAL_IMAGE_SIZE
        noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
        image = Image(encoded(PIL.Image.fromarray(noise)), TRIAL_IMAGE_SIZE)
        tokens = [self.processor.placeholder, *record.tokens.tolist()]
        tokens, placed = self.processor.place(tokens, [image])
        return replace(record, tokens=np.array(tokens, np.int32), images=placed)
