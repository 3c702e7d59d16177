"""The changes that a bucket goes through between the trainer and the transport.

A bucket arrives under Hugging Face's names, because only the training backend knows how its own
names map to those. To add a step, add a function to `transforms_for`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from rocm_rl.plan.model import Run
from rocm_rl.trainer.protocol import Bucket

BucketTransform = Callable[[Bucket], Bucket]


def make_contiguous(bucket: Bucket) -> Bucket:
    """Copy the tensors that are strided views, because a broadcast cannot send those."""
    return [(name, tensor.contiguous()) for name, tensor in bucket]


def transforms_for(run: Run) -> list[BucketTransform]:
    """Return the job's transforms, in the order in which they are applied on every rank."""
    fp8 = run.engine.fp8
    if not fp8 or run.settings.sends_adapter:  # an adapter is not quantised
        return [make_contiguous]
    from rocm_rl.trainer.weight_update.fp8 import quantize_bucket  # it imports torch

    return [partial(quantize_bucket, fp8=fp8, dtype=run.settings.model.dtype), make_contiguous]


def apply_transforms(buckets: Iterable[Bucket], run: Run) -> Iterator[Bucket]:
    transforms = transforms_for(run)
    for bucket in buckets:
        for transform in transforms:
            bucket = transform(bucket)
        yield bucket
