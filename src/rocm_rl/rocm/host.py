"""Describe the machine that a plan is for: this one, or a named target such as `mi355x:8`."""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from rocm_rl.config.errors import UsageError

GIB = 1 << 30
Platform = Literal["cpu", "cuda", "rocm"]


class GpuModel(BaseModel, frozen=True):
    """A type of GPU. If it is partitioned, memory and speed are those of one partition."""

    name: str
    platform: Platform
    arch: str
    memory: int  # bytes
    bf16_tflops: float | None = None
    device_ids: tuple[int, ...] = ()  # product names vary between drivers; PCI ids do not
    partitions: int = 1

    @property
    def label(self) -> str:
        if self.partitions == 1:
            return self.name
        return f"1/{self.partitions} of {self.name}"

    @property
    def family(self) -> str:
        """Return the name that the tags of SGLang's images use for this GPU."""
        return {"gfx942": "mi30x", "gfx950": "mi35x"}.get(self.arch, self.name)


def _amd(name: str, arch: str, gib: int, tflops: float, ids: tuple[int, ...]) -> GpuModel:
    return GpuModel(
        name=name,
        platform="rocm",
        arch=arch,
        memory=gib * GIB,
        bf16_tflops=tflops,
        device_ids=ids,
    )


def _nvidia(name: str, arch: str, gib: float, tflops: float) -> GpuModel:
    memory = int(gib * GIB)
    return GpuModel(name=name, platform="cuda", arch=arch, memory=memory, bf16_tflops=tflops)


GPU_MODELS = {
    model.name: model
    for model in (
        _amd("mi300x", "gfx942", gib=192, tflops=1307.4, ids=(0x74A1, 0x74A9, 0x74B5, 0x74BD)),
        _amd("mi325x", "gfx942", gib=256, tflops=1307.4, ids=(0x74A5, 0x74B9)),
        _amd("mi350x", "gfx950", gib=288, tflops=2307.0, ids=(0x75A0, 0x75B0)),
        _amd("mi355x", "gfx950", gib=288, tflops=2516.6, ids=(0x75A3, 0x75B3)),
        _nvidia("h100", "sm90", gib=79.65, tflops=989.4),
        _nvidia("h200", "sm90", gib=140.4, tflops=989.4),
    )
}

# What we assume about a named target: its size, its packages and its environment.
TARGET_GPUS = 8
TARGET_CORES = 128
TARGET_MEMORY = 2048 * GIB  # the layout search offloads no more than this to a node
CPU_STACK = {"sglang": "1.0.1", "ray": "2.61.0", "transformers": "5.19.0", "megatron": "0.16.1"}
GPU_STACK = CPU_STACK | {
    "sglang": "0.5.17",
    "transformers": "5.12.1",
    "te": "2.4.0",
    "fla": "0.5.0",
    "torch_memory_saver": "0.0.9",
}
TARGET_STACKS: dict[Platform, dict[str, str]] = {
    "cpu": CPU_STACK,
    "cuda": GPU_STACK | {"flash_attn": "2.8.3", "wgrad_extension": "0.1"},
    "rocm": GPU_STACK | {"rocm": "7.2.0", "wgrad_extension": "0.1"},
}
# The variables that SGLang's ROCm images preset, and that the catalogue tests.
IMAGE_ENV = {
    "HSA_NO_SCRATCH_RECLAIM": "1",
    "ROCM_QUICK_REDUCE_QUANTIZATION": "INT8",
    "SGLANG_ROCM_FUSED_DECODE_MLA": "1",
    "SGLANG_SET_CPU_AFFINITY": "1",
    "SGLANG_USE_AITER": "1",
}


class Host(BaseModel, frozen=True):
    """A machine's GPUs, cores and installed packages."""

    platform: Platform
    gpu: GpuModel | None = None
    free_gpus: tuple[str, ...] = ()  # as entries of the visibility mask
    busy_gpus: tuple[str, ...] = ()
    nodes: int = 1  # a named target may be several such machines. The other fields describe each
    cores: int
    stack: dict[str, str]  # installed package -> version
    facts: dict[str, Any] = {}  # a real host's set-up, for the catalogue: see health.py
    presets: dict[str, str] = {}  # variables that a named target is assumed to have set

    @property
    def is_amd(self) -> bool:
        return self.platform == "rocm"

    @property
    def can_use_gpus(self) -> bool:
        if self.is_amd and "rocm" not in self.stack:  # torch is not a ROCm build
            return False
        return bool(self.free_gpus)

    def without_gpus(self) -> "Host":
        """Return this machine as a CPU host."""
        stack = dict(self.stack)
        if "rocm" in stack:
            # With a HIP build of torch, SGLang takes its GPU paths whatever it is told.
            stack.pop("sglang", None)
        return Host(platform="cpu", cores=self.cores, stack=stack)

    @property
    def mask_variable(self) -> str:
        return "HIP_VISIBLE_DEVICES" if self.is_amd else "CUDA_VISIBLE_DEVICES"

    def mask(self, gpus: list[str]) -> dict[str, str]:
        """Return the environment variables that make only these GPUs visible.

        HIP reads both variables and SGLang only the CUDA one, so on AMD they are kept equal.
        """
        visible = ",".join(dict.fromkeys(gpus))
        return {"CUDA_VISIBLE_DEVICES": visible, self.mask_variable: visible}

    def describe(self) -> str:
        if self.gpu and self.nodes > 1:
            return f"{self.nodes} nodes of {len(self.free_gpus)} x {self.gpu.label}"
        if self.gpu:
            return f"{len(self.free_gpus)} x {self.gpu.label}"
        return f"CPU, {self.cores} cores"


def gpu_model_with_id(device_id: int | None) -> GpuModel | None:
    """Return the known GPU that has this PCI device id."""
    for model in GPU_MODELS.values():
        if device_id in model.device_ids:
            return model
    return None


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _target_stack(platform: Platform, overrides: Mapping[str, str] | None) -> dict[str, str]:
    versions = dict(TARGET_STACKS[platform])
    versions.update(overrides or {})
    return {name: version for name, version in versions.items() if version}


def target_host(target: str, stack: Mapping[str, str] | None = None) -> Host:
    """Return the host that `target` names: `cpu`, or a GPU with an optional count, as `mi355x:8`.

    A multiple of eight GPUs is so many nodes of eight.
    `stack` overrides the assumed package versions. An empty version means "not installed".
    """
    match = re.fullmatch(r"(\w+)(?::([1-9]\d{0,2}))?", target.lower())
    if not match or match[1] not in ("cpu", *GPU_MODELS):
        raise UsageError(
            f"Unknown target {target!r}. "
            f"Use one of {', '.join(GPU_MODELS)} (as in mi355x:8), or cpu."
        )
    name, count = match.groups()
    if name == "cpu":
        return Host(platform="cpu", cores=usable_cores(), stack=_target_stack("cpu", stack))

    gpu = GPU_MODELS[name]
    num_gpus = int(count or TARGET_GPUS)
    nodes = num_gpus // TARGET_GPUS if num_gpus % TARGET_GPUS == 0 else 1
    return Host(
        platform=gpu.platform,
        gpu=gpu,
        free_gpus=tuple(str(index) for index in range(num_gpus // nodes)),
        nodes=nodes,
        cores=TARGET_CORES,
        stack=_target_stack(gpu.platform, stack),
        presets=IMAGE_ENV if gpu.platform == "rocm" else {},
    )


def representative_targets(platform: Platform) -> list[str]:
    """Return one target for each GPU architecture. A rehearsal uses the last one's workarounds."""
    if platform == "rocm":
        return ["mi300x", "mi355x"]
    return ["h100"]
