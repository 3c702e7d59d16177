"""SGLang 0.5.17's own code, sent down its HIP branches on a CPU. Prints what it measured, as JSON.

Triton's kernels run in its interpreter. Plain torch replaces only the three compiled ones.
"""

import json
import os
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from rocm_rl.engine.compat import cpu as sglang_cpu
from rocm_rl.engine.compat import launch as sglang_launch
from tests.engine.explain import gpu_hazards
from tests.engine.explain.hip_drafts import (
    DRAFTS,
    VOCAB,
    accepted_by_rank,
    verify_as_on_hip,
    verify_drafts,
)
from tests.engine.explain.hip_expert_lora import expert_lora

SEQUENCES = 40_000
SAMPLINGS = {"temperature": (0.7, VOCAB, 1.0), "top-k": (1.3, 4, 1.0), "top-p": (1.0, VOCAB, 0.8)}


def on_hip(*modules):
    for module in modules:
        flags = {"_is_hip": True, "_is_cuda": False, "_is_cpu": False, "_use_aiter": False}
        vars(module).update({name: value for name, value in flags.items() if hasattr(module, name)})


def expected_probs(logits, temperature, top_k, top_p):
    probs = (logits / temperature).softmax(-1)
    likelier = probs[:, None, :] > probs[:, :, None]
    kept = (likelier.sum(-1) < top_k) & ((likelier * probs[:, None, :]).sum(-1) <= top_p)
    return F.normalize(probs * kept, p=1, dim=-1)


def eagle():
    """Return each sampling's chi-squared of the first two tokens. The target is a Markov chain."""
    import sglang.srt.distributed

    broadcasts = []
    group = SimpleNamespace(world_size=2, broadcast=lambda tensor, src: broadcasts.append(src))
    sglang.srt.distributed.get_tp_group = lambda: group
    logits = torch.randn(VOCAB, VOCAB)

    def verify(last, temperature, top_k, top_p):
        """The tokens that follow each sequence's last one, with -1 where the draft was refused."""
        drafts = [last]
        for _ in range(DRAFTS - 1):
            drafts.append(logits[drafts[-1]].argmax(-1))
        tokens, _ = verify_drafts(torch.stack(drafts, 1), logits, (temperature, top_k, top_p))
        return tokens

    results = {}
    for name, sampling in SAMPLINGS.items():
        first, second, _ = verify(torch.zeros(SEQUENCES, dtype=torch.long), *sampling).T
        second = torch.where(second >= 0, second, verify(first, *sampling)[:, 0])
        probs = expected_probs(logits, *sampling)
        expected = SEQUENCES * (probs[0, :, None] * probs).flatten()
        counts = (first * VOCAB + second).bincount(minlength=VOCAB**2)
        results[name] = float(((counts - expected) ** 2 / expected.clamp(min=1e-3)).sum())
    return {"chi_squared": results, "broadcasts_from": broadcasts}


def align_blocks(expert_ids, block, experts):
    """Each expert's rows together, padded to whole blocks."""
    flat, rows, owners = expert_ids.flatten(), [], []
    for expert in range(experts):
        own = (flat == expert).nonzero()[:, 0]
        own = F.pad(own, (0, -len(own) % block), value=len(flat))
        rows.append(own)
        owners += [expert] * (len(own) // block)
    rows = torch.cat(rows).int()
    return rows, torch.tensor(owners).int(), torch.tensor([len(rows)]).int()


def silu_and_mul(x, out):
    gate, up = x.chunk(2, -1)
    out.copy_(F.silu(gate) * up)


def experts():
    """Return the routed experts' scale for few tokens and for many, which use different kernels."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.moe.topk import biased_grouped_topk_impl
    from sglang.srt.models import glm4_moe, glm4_moe_lite

    on_hip(fused_moe, glm4_moe, glm4_moe_lite)
    blocks = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    fused_moe.try_get_optimal_moe_config = lambda *args, **kwargs: (blocks, (None, None))
    fused_moe.moe_align_block_size = align_blocks
    fused_moe.silu_and_mul = silu_and_mul
    router, gate_up, down = (
        torch.randn(8, 32),
        torch.randn(8, 64, 32) / 6,
        torch.randn(8, 32, 32) / 6,
    )

    def top_k(x, logits):
        return biased_grouped_topk_impl(
            x, logits, torch.zeros(8), 4, True, 1, 1, routed_scaling_factor=1.8
        )

    block = SimpleNamespace(
        gate=lambda x: x @ router.T,
        topk=top_k,
        experts=lambda x, chosen: fused_moe.fused_experts_impl(
            x, gate_up, down, *chosen, routed_scaling_factor=1.8
        ),
        routed_scaling_factor=1.8,
        tp_size=1,
        _forward_shared_experts=lambda x: None,
    )
    factors = []
    for model in (glm4_moe_lite.Glm4MoeLiteSparseMoeBlock, glm4_moe.Glm4MoeSparseMoeBlock):
        for tokens in (5, 40):
            x = torch.randn(tokens, 32)
            weights, chosen = (x @ router.T).sigmoid().topk(4)
            gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen], x).chunk(2, -1)
            unscaled = torch.einsum(
                "tk,tkoi,tki->to", F.normalize(weights, p=1), down[chosen], F.silu(gate) * up
            )
            factors.append(float(model.forward_normal(block, x).norm() / unscaled.norm()))
    return factors


def router():
    """Say for each GLM router whether it follows a weight update, in place as CUDA graphs need."""
    from sglang.srt.model_loader.weight_utils import default_weight_loader
    from sglang.srt.models import glm4_moe, glm4_moe_lite

    results = []
    x = torch.randn(5, 32).bfloat16()
    for kind in (glm4_moe_lite.Glm4MoeLiteGate, glm4_moe.Glm4MoeGate):
        torch.set_default_dtype(torch.bfloat16)  # as SGLang's loader does
        gate = kind(SimpleNamespace(n_routed_experts=8, hidden_size=32))
        torch.set_default_dtype(torch.float32)
        address = gate.weight.data_ptr()
        for _ in range(2):
            updated = torch.randn(8, 32).bfloat16()
            default_weight_loader(gate.weight, updated)
            logits = gate(x)
        results.append(
            logits.allclose(x.float() @ updated.float().T) and gate.weight.data_ptr() == address
        )
    return results


def main():
    if os.environ.get("AS_PUBLISHED"):
        sglang_launch.gpu_hazards.install = lambda: None
    sglang_launch.install()
    sglang_cpu.allow_imports()
    from transformers import AutoConfig

    # An older SGLang registers models that transformers has too.
    AutoConfig.register = lambda *args, **kwargs: None
    from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

    set_global_server_args_for_scheduler(ServerArgs(model_path="dummy"))
    torch.manual_seed(0)
    verify_as_on_hip()
    # This comes first, since a fork is unsafe once torch has started its threads.
    measured = {"ranks": accepted_by_rank()}
    measured |= {
        "eagle": eagle(),
        "experts": experts(),
        "router": router(),
        "expert_lora": expert_lora(),
        "hazards": gpu_hazards.measure(),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
