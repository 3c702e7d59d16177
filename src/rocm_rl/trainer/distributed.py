"""Set up a trainer process: its patches, its device and Megatron's process groups."""

import importlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from rocm_rl.cluster.compat.torch_groups import TIMEOUT
from rocm_rl.config.settings import ParallelSettings
from rocm_rl.plan.model import Run
from rocm_rl.rocm import shared_gpu
from rocm_rl.trainer.compat import fla_0_6, fla_tuning

GPU_KERNEL_PACKAGES = ("fla", "causal_conv1d")


def join(run: Run, rank: int, store: dist.Store) -> torch.device:
    """Join the other ranks, and return this rank's device.

    Call this before importing any module that imports Megatron.
    """
    _import_and_patch_megatron(run)
    device = torch.device("cpu")
    backend = "gloo"
    if run.placement.devices:
        device = _select_gpu(run, rank)
        # With both backends, objects travel over gloo. RCCL has deadlocked in all_gather_object.
        backend = "cpu:gloo,cuda:nccl"
        if run.shape.delta_net:
            fla_0_6.install()
            fla_tuning.install(for_miniature=run.miniature is not None)
    elif run.settings.uses_fsdp:
        # transformers would use these GPU-only kernels wherever they are installed.
        for package in GPU_KERNEL_PACKAGES:
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    if run.settings.layers.deterministic_mode:
        torch.use_deterministic_algorithms(True)
    if run.settings.layers.disable_jit_fuser:
        _disable_jit_fuser()

    world_size = len(run.placement.trainer)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
    init_model_parallel(run.settings.parallel)
    return device


def _import_and_patch_megatron(run: Run) -> None:
    if run.settings.layers.transformer_impl == "local":
        # Megatron imports Transformer Engine whenever it is installed, even if it is broken.
        sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
    for shim in run.shims:
        if "megatron" in shim:
            importlib.import_module(shim).install()

    from rocm_rl.cluster.compat import mkl_first_call
    from rocm_rl.trainer.compat import megatron_grad_norm, megatron_permute, megatron_without_te

    megatron_without_te.install()
    megatron_grad_norm.install()
    megatron_permute.install()
    mkl_first_call.install()


def _select_gpu(run: Run, rank: int) -> torch.device:
    placement = run.placement
    if placement.shares_gpu:
        device = torch.device("cuda", 0)
        shared_gpu.set_unique_host_id()
    else:
        device = torch.device("cuda", placement.trainer[rank] % placement.per_node)
    torch.cuda.set_device(device)
    return device


def _disable_jit_fuser() -> None:
    from megatron.core import jit

    jit.disable_jit_fuser()
    # Megatron has decorated some functions already, while it was being imported.
    torch.compiler.set_stance("force_eager")


def init_model_parallel(parallel: ParallelSettings) -> None:
    """Create Megatron's process groups for a parallel layout, in place of any earlier ones."""
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        parallel.tensor_model_parallel_size,
        parallel.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=parallel.megatron_virtual_stages,
        context_parallel_size=parallel.context_parallel_size,
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=parallel.expert_tp_size,
        distributed_timeout_minutes=TIMEOUT // timedelta(minutes=1),
    )
