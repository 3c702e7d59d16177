"""What we run in place of a dependency's faulty code, and the trials that decide it."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import moe_utils

from rocm_rl.trainer.compat.megatron_grad_norm import l2_norm
from rocm_rl.trainer.compat.megatron_permute import permute, sort_chunks, unpermute
from rocm_rl.trainer.kernels import causal
from rocm_rl.trainer.model import permute_fusion

ON_META_DEVICE = """
import torch
from rocm_rl.trainer.compat import megatron_cpu

megatron_cpu._patch_tensors()
with torch.device("meta"):
    print(torch.tensor([]).device, torch.empty(1).device)
"""


def test_the_cpu_shim_leaves_the_meta_device_working():
    """Otherwise transformers loads a model whose RoPE frequencies are uninitialised memory."""
    devices = subprocess.check_output([sys.executable, "-c", ON_META_DEVICE], text=True)
    assert devices.split() == ["meta", "meta"]


def test_the_gradient_norm_takes_mixed_types_and_keeps_its_precision():
    torch.manual_seed(0)
    tensors = [torch.randn(999).bfloat16(), torch.randn(5), torch.randn(77).bfloat16()]
    exact = torch.cat([tensor.double() for tensor in tensors]).norm()
    assert l2_norm(0, None, [tensors], False)[0].item() == pytest.approx(exact.item(), rel=1e-6)


def test_a_tokens_experts_are_summed_with_one_rounding():
    torch.manual_seed(0)
    chosen = torch.zeros(50, 8, dtype=torch.bool).scatter(
        1, torch.rand(50, 8).topk(4).indices, True
    )
    _, _, tokens = moe_utils.permute(torch.zeros(50, 16), chosen)
    rows = torch.randn(200, 16).bfloat16()
    exact = torch.zeros(50, 16, dtype=torch.float64).index_add(0, tokens, rows.double())
    assert unpermute(rows, tokens, (50, 16), drop_and_pad=False).equal(exact.bfloat16())
    # DeepEP's dispatcher calls it without `drop_and_pad`.
    torch.testing.assert_close(unpermute(rows.double(), tokens, (50, 16)), exact)


def test_tokens_reach_their_experts_and_return_as_in_megatron_with_the_same_gradients():
    torch.manual_seed(0)
    hidden, probs = torch.randn(50, 16, requires_grad=True), torch.rand(50, 8, requires_grad=True)
    chosen = torch.zeros(50, 8, dtype=torch.bool).scatter(1, probs.topk(4).indices, True)

    def round_trip(permute, sort_chunks, unpermute, order):
        rows, weights, tokens = permute(hidden, chosen, probs=probs, drop_and_pad=False)
        rows, weights = sort_chunks(rows, chosen.sum(0), order, probs=weights)
        out = unpermute(rows.sin() * weights[:, None], tokens, hidden.shape, drop_and_pad=False)
        return out, torch.autograd.grad(out.square().sum(), [hidden, probs])

    for order in (torch.arange(8), torch.arange(8).flip(0)):
        expected = round_trip(
            moe_utils.permute, moe_utils.sort_chunks_by_idxs, moe_utils.unpermute, order
        )
        torch.testing.assert_close(round_trip(permute, sort_chunks, unpermute, order), expected)


@pytest.mark.parametrize("top_left", [False, True])
def test_context_parallel_attention_is_correct_even_where_torch_misaligns_its_mask(
    top_left, monkeypatch
):
    if top_left:
        monkeypatch.setattr(
            causal,
            "causal_lower_right",
            lambda rows, columns: torch.ones(rows, columns).tril().bool(),
        )
    monkeypatch.setattr(causal, "lower_right_is_correct", causal.lower_right_is_correct.__wrapped__)
    q, k, v = torch.randn(3, 1, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    assert causal.lower_right_is_correct(8, 8, q.dtype, q.device) != top_left
    whole = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(
        causal.lower_right_causal_attention(q[:, :, 8:], k, v, 0.0, None), whole[:, :, 8:]
    )


def test_the_trial_of_fused_permutation_passes_a_correct_kernel_and_no_other(monkeypatch):
    def trial():
        return permute_fusion.why_unusable(16, 8, 4, torch.bfloat16, torch.device("cpu"))

    assert "not available" in trial()
    plain = permute_fusion._round_trip
    monkeypatch.setattr(
        permute_fusion, "_round_trip", lambda tokens, probs, fused: plain(tokens, probs, False)
    )
    assert trial() is None
    monkeypatch.setattr(
        permute_fusion,
        "_round_trip",
        lambda tokens, probs, fused: plain(tokens * (1 + fused), probs, False),
    )
    assert "differ" in trial()
