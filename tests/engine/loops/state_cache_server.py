"""SGLang 0.5.17 on a CPU, with the prefix cache of recurrent states that it has on a GPU."""

import torch

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import cpu as sglang_cpu


def allow_the_cache_on_a_cpu(server_args):
    server_args.ServerArgs._validate_mamba_extra_buffer = lambda *args: None


def skip_pinning():
    tensor = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)
    torch.Tensor.pin_memory = lambda self: self


def copy_states_with_torch(backend):
    """Replace the Triton kernel that copies the running states to the slots of their snapshots."""

    def copy_states(conv_states, ssm_states, sources, mask, destinations, *args, **kwargs):
        for states in (conv_states, ssm_states):  # [layers, slots, ...]
            states[:, destinations[mask]] = states[:, sources[mask]]

    backend.track_mamba_states_all_layers = copy_states


sglang_cpu.install_hooks()
skip_pinning()
after_import = import_hooks.after_import
after_import("sglang.srt.server_args", allow_the_cache_on_a_cpu)
after_import("sglang.srt.layers.attention.hybrid_linear_attn_backend", copy_states_with_torch)
sglang_cpu.serve()
