"""Let megatron-core 0.16.1 run on a CPU. Only the trainer processes of a CPU plan load this.

Megatron asks for "the current CUDA device" everywhere, and these patches answer with the CPU.
"""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")


def install() -> None:
    import megatron.core  # noqa: F401  (it must be imported against the real torch.cuda)

    _patch_delta_net()
    _patch_tensors()
    _patch_cuda_module()
    _patch_random_state()
    _patch_all_to_all()


class _FakeStream:
    """Takes the place of a CUDA stream or event. Every method does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_FakeStream"]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self


class _DeviceIndex(int):
    """An int, as `torch.device("cuda", index)` needs, that can still be told from a size."""


def _patch(owner: Any, **replacements: Any) -> None:
    for name, value in replacements.items():
        setattr(owner, name, value)


def _cpu_if_cuda(value: Any) -> Any:
    """Return "cpu" for an argument that names a CUDA device, and any other argument as it is."""
    if isinstance(value, _DeviceIndex):
        return "cpu"
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return "cpu"
    return value


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it gets the CPU in place of a GPU, and never pins memory."""

    @functools.wraps(function)
    def call(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        kwargs = {name: _cpu_if_cuda(value) for name, value in kwargs.items()}
        return function(*map(_cpu_if_cuda, args), **kwargs)

    return call


def _patch_tensors() -> None:
    original_type = torch.Tensor.type

    def unchanged(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Name the CUDA type: the optimizers compare this with "torch.cuda.FloatTensor"."""
        result = original_type(tensor, *args, **kwargs)
        if isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result

    # torch lists its factories when a device context is first used, and would not know ours.
    with torch.device("meta"):
        torch.empty(0)
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    _patch(
        torch.Tensor,
        to=_on_cpu(torch.Tensor.to),
        new_empty=_on_cpu(torch.Tensor.new_empty),
        cuda=unchanged,
        pin_memory=unchanged,
        type=cuda_type,
    )
    _patch(torch.nn.Module, cuda=unchanged)


def _patch_cuda_module() -> None:
    _patch(
        torch.cuda,
        current_device=lambda: _DeviceIndex(0),
        synchronize=lambda *args: None,
        Stream=_FakeStream,
        Event=_FakeStream,
        current_stream=_FakeStream,
        default_stream=_FakeStream,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
    )


def _patch_random_state() -> None:
    """Use the CPU's random generator as the GPU's."""
    from megatron.core.tensor_parallel import random as megatron_random

    def get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    def is_worth_logging(record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()

    _patch(torch.cuda.random, get_rng_state=get_rng_state)
    _patch(
        torch.cuda,
        get_rng_state=get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
        default_generators=collections.defaultdict(lambda: torch.default_generator),
    )
    _patch(megatron_random, _lazy_call=lambda callback: callback())
    logging.getLogger(megatron_random.__name__).addFilter(is_worth_logging)


def _patch_all_to_all() -> None:
    """Turn split sizes into lists. The MoE dispatcher does that only if they are CUDA tensors."""
    original = torch.distributed.all_to_all_single

    def all_to_all_single(*args: Any, **kwargs: Any) -> Any:
        for name, value in kwargs.items():
            if name.endswith("sizes") and torch.is_tensor(value):
                kwargs[name] = value.tolist()
        return original(*args, **kwargs)

    _patch(torch.distributed, all_to_all_single=all_to_all_single)


def _patch_delta_net() -> None:
    """Do without FLA, whose kernels need a GPU.

    Megatron has a torch version of the main kernel, but still insists on FLA.
    """
    from megatron.core.ssm import gated_delta_net

    def l2norm(x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    _patch(gated_delta_net, HAVE_FLA=True, l2norm=l2norm)
