"""Each case takes (device, dtype, size), and returns a kernel's and its plain version's results."""

from itertools import accumulate
from unittest.mock import patch

import torch

from rocm_rl.engine.kernels import decode, fp8_projections, projections, rotary, sampling
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.fp8_tensors import plain_quantize
from rocm_rl.trainer.kernels import (
    conv,
    flash,
    fp8,
    grouped,
    logits,
    plain,
    plain_attention,
    qkv,
    swiglu,
)
from rocm_rl.trainer.segments import link_table


def _with_gradients(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum(
        (out.float() * torch.arange(out.numel(), device=out.device).view(out.shape).cos()).sum()
        for out in outputs
    )
    return [
        *outputs,
        *torch.autograd.grad(loss, [x for x in inputs if getattr(x, "requires_grad", False)]),
    ]


def _both(fused, unfused, inputs, dtype):
    """The plain version runs in fp32, on the same rounded inputs."""

    def cast(kind):
        return [
            x.detach().to(dtype).to(kind).requires_grad_()
            if getattr(x, "requires_grad", False)
            else x
            for x in inputs
        ]

    return _with_gradients(fused, cast(dtype)), _with_gradients(unfused, cast(torch.float32))


def swiglu_case(device, dtype, width):
    x = torch.randn(3, 2, 2 * width, device=device, requires_grad=True)
    return _both(swiglu.SwiGlu.apply, plain.plain_swiglu, [x, None], dtype)


def weighted_swiglu_case(device, dtype, width):
    x = torch.randn(5, 2 * width, device=device, requires_grad=True)
    weights = torch.rand(5, device=device, requires_grad=True)
    return _both(swiglu.SwiGlu.apply, plain.plain_swiglu, [x, weights], dtype)


def conv_case(device, dtype, sizes):
    """Two sequences are shorter than the window, one spans blocks, and the input is a slice."""
    width, is_trained = sizes
    x = torch.randn(80, width + 16, device=device, requires_grad=True)
    weight = torch.randn(width, 4, device=device).to(dtype).requires_grad_(is_trained)
    positions = torch.cat([torch.arange(length, device=device) for length in (1, 31, 2, 46)])
    return _both(
        lambda x, weight: conv.ShortConv.apply(x[:, :width], weight, positions),
        lambda x, weight: plain.plain_short_conv(x[:, :width], weight, positions),
        [x, weight],
        dtype,
    )


def grouped_case(device, dtype, sizes):
    """One group is empty, one has a single row, and one spans several blocks."""
    counts = [140, 0, 1, 128, 9]
    x = torch.randn(sum(counts), sizes[1], device=device, requires_grad=True)
    weights = torch.randn(len(counts), *sizes, device=device, requires_grad=True)
    return _both(grouped.GroupedGemm.apply, plain.plain_grouped_linear, [x, weights, counts], dtype)


def qkv_case(device, dtype, sizes):
    num_kv_heads, group_size, size, normed = sizes
    projected = torch.randn(
        5, num_kv_heads, group_size + 2, size, device=device, requires_grad=True
    )
    angles, positions = (
        (9000 * torch.rand(7, size // 2, device=device)).repeat(1, 2),
        torch.randint(7, (5,), device=device),
    )
    weights = [
        torch.randn(size, device=device, requires_grad=True) if normed else None for _ in range(2)
    ]
    return _both(
        qkv.Qkv.apply, plain.plain_qkv, [projected, angles, positions, *weights, 1e-6], dtype
    )


def flash_case(device, dtype, sizes):
    """One sequence is one token, one ends with a block, and one spans blocks. `v` is a slice."""
    num_kv_heads, group_size, size, shared = sizes
    lengths, prompts = [1, 128, 150], [None] * 3
    if shared:
        lengths, prompts = [5, 70, 1, 64, 3, 30, 80], [None, None, 1, 1, None, 4, 4]
    projected = torch.randn(
        sum(lengths), num_kv_heads, group_size + 2, size, device=device, requires_grad=True
    )
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    links = (
        torch.tensor(link_table(lengths, prompts), dtype=torch.int32, device=device)
        if shared
        else None
    )

    def split(projected):
        return projected[:, :, :-2].flatten(1, 2), projected[:, :, -2], projected[:, :, -1]

    return _both(
        lambda projected: flash.FlashAttention.apply(
            *split(projected), cu_seqlens, max(lengths), None, links
        ),
        lambda projected: plain_attention.plain_packed_attention(
            *split(projected), lengths, prompts
        ),
        [projected],
        dtype,
    )


def logits_case(device, dtype, width):
    values, row_stats = (
        (8 * torch.randn(4, width, device=device)).to(dtype),
        torch.randn(4, 4, device=device),
    )
    targets = torch.tensor(
        [0, width - 1, -3, width], device=device
    )  # the last two are another rank's
    temperatures = torch.tensor([[0.7], [1.0], [0.2], [3.0]], device=device)
    row_stats[:, 0] = (values.float() / temperatures).logsumexp(-1)
    pairs = (logits.row_sums, logits.gradient), (plain.plain_row_sums, plain.plain_gradient)
    return [
        [
            *sums(values, targets, temperatures),
            gradient(values.clone(), targets, temperatures, row_stats),
        ]
        for sums, gradient in pairs
    ]


def fp8_case(device, dtype, sizes):
    """The first block has every tie between two FP8 numbers, and the second is zero.

    The result says whether all bytes are equal. The plain version runs on the CPU.
    """
    block, power_of_two_scales = sizes
    weight = torch.randn(block + 8, 3 * block + 16) * torch.logspace(-6, 1, 3 * block + 16)
    weight[:block, : 2 * block] = 0
    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    weight[:4, :63] = torch.cat([ties, -ties]).view(4, 63)
    weight[4, 0] = 448
    weight = weight.to(dtype)
    form = Fp8Format(block=block, power_of_two_scales=power_of_two_scales)
    pairs = zip(fp8.quantize(weight.to(device), form), plain_quantize(weight, form), strict=True)
    are_equal = [a.cpu().view(torch.uint8).equal(b.view(torch.uint8)) for a, b in pairs]
    return [torch.tensor(are_equal)], [torch.ones(2)]


def sampling_case(device, dtype, width):
    """Tokens are compared one-hot, so a neighbour is no near miss. One whole block is masked."""
    values = (2 * torch.randn(3, width + 5, device=device)).to(dtype)[:, :width]
    values[0, : min(width - 2, sampling.BLOCK)] = -torch.inf
    inputs = values, torch.tensor([[0.7], [1.0], [3.0]], device=device), sampling.noise_for(values)
    results = sampling.sample(*inputs), sampling.plain_sample(*inputs)
    return [
        [tokens[:, None] == torch.arange(width, device=device), log_probs]
        for tokens, log_probs in results
    ]


def decode_case(device, dtype, sizes):
    """Queries are a slice of a wider tensor, slots are scattered, and unused ones hold NaN."""
    num_kv_heads, group_size, size, cu_seqlens, *cache_types = sizes
    q = torch.randn(len(cu_seqlens) - 1, num_kv_heads * (group_size + 2), size, device=device).to(
        dtype
    )[:, : num_kv_heads * group_size]
    pools, slots = (
        torch.randn(2, 200, num_kv_heads, size, device=device).to(dtype),
        torch.randperm(200, device=device),
    )
    pools[:, slots[140:]] = torch.nan
    pools = pools.to(*cache_types)

    def output(attend):
        out = q.new_zeros(q.shape)
        attend(
            q, *pools, out, torch.tensor(cu_seqlens, dtype=torch.int32, device=device), slots, 0.2
        )
        return out

    outputs = []
    for units in (1, 40):  # with few chunks one holds several sequences, and with many the reverse
        with patch.object(decode, "compute_units", return_value=units):
            outputs.append(output(decode.attend))
    return outputs, [output(decode.plain_attend)] * 2


def _random_norm(size, device, dtype):
    return projections.RmsNorm(torch.rand(size, device=device).add(0.5).to(dtype), eps=0.1)


def _in_fp32(value):
    if isinstance(value, projections.RmsNorm):
        return projections.RmsNorm(value.weight.float(), value.eps)
    if isinstance(value, fp8_projections.BlockFp8):
        return value.dequantized(torch.float32)
    return None if value is None else value.to(torch.float32, copy=True)


def _products(module, calls):
    expected = [
        getattr(module, f"plain_{name}")(*map(_in_fp32, args)) for name, args in calls.items()
    ]
    return [getattr(module, name)(*args) for name, args in calls.items()], expected


def projections_case(device, dtype, sizes):
    tokens, inputs, outputs, has_bias = sizes
    x = 3 * torch.randn(tokens, inputs, device=device).to(dtype)
    weight = (torch.randn(2 * outputs, inputs, device=device) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs, device=device).to(dtype) if has_bias else None
    residual = torch.randn(tokens, outputs, device=device).to(dtype)
    norm = _random_norm(inputs, device, dtype)
    calls = {
        "norm_project": (x, norm, weight[:outputs], bias),
        "norm_project_gated": (x, norm, weight),
        "add_projection": (residual, x, weight[outputs:]),
    }
    return _products(projections, calls)


def fp8_projections_case(device, dtype, sizes):
    """Neighbouring blocks have very different scales."""
    tokens, inputs, outputs, block, fp8_type = sizes
    x = 3 * torch.randn(tokens, inputs, device=device).to(dtype)
    normed = x.to(fp8_projections.normed_dtype(dtype))
    values = (50 * torch.randn(2 * outputs, inputs, device=device)).clamp(-240, 240).to(fp8_type)
    scales = torch.rand(2 * outputs // block, inputs // block, device=device) / 30 / inputs**0.5
    weight = fp8_projections.BlockFp8(values, scales, block)
    assert fp8_projections.is_supported(weight)
    bias = torch.randn(2 * outputs, device=device).to(dtype) if block == 64 else None
    residual = torch.randn(tokens, 2 * outputs, device=device).to(dtype)
    norm = _random_norm(2 * outputs, device, dtype)
    expected_residual = projections.plain_add_projection(*map(_in_fp32, (residual, x, weight)))
    calls = {
        "project_in_parts": (normed, weight, bias),
        "project_gated": (normed, weight),
        "add_projection_and_norm": (residual, x, weight, norm),
    }
    fused, expected = _products(fp8_projections, calls)
    fused[0] = fused[0].sum(0, keepdim=True)
    return [*fused, residual], [*expected, expected_residual]


def rotary_case(device, dtype, sizes):
    """The last row pads the batch. One value exceeds the range of FP8 in e4m3."""
    num_heads, num_kv_heads, size, has_norms, *cache_types = sizes
    num_parts = 3 if cache_types else 1
    qkv = torch.randn(num_parts, 3, num_heads + 2 * num_kv_heads, size, device=device).to(dtype)
    if cache_types:
        qkv[0, 0, -1, 0] = 600
    norms = tuple(_random_norm(size, device, dtype) for _ in "qk") if has_norms else None
    cos_sin = torch.randn(9, size, device=device)
    positions, slots = torch.tensor([[8, 2, 0], [4, 1, 0]], device=device)
    pools = torch.randn(2, 5, num_kv_heads, size, device=device).to(dtype).to(*cache_types)

    def results(function, qkv, norms):
        written = tuple(pools.clone())
        return [function(qkv, norms, cos_sin, positions, written, slots), *written]

    fused = results(rotary.rotate_and_store, qkv, norms)
    if cache_types:  # the kernel does not round to bf16 on the way to FP8
        qkv, norms = _in_fp32(qkv), norms and tuple(map(_in_fp32, norms))
    return fused, results(rotary.plain_rotate_and_store, qkv, norms)


# The real models' sizes, and some that fill no block.
CASES = [
    *((swiglu_case, width) for width in (3072, 1100)),
    *((weighted_swiglu_case, width) for width in (768, 1100)),
    *((conv_case, sizes) for sizes in [(512, True), (512, False), (150, True)]),
    *((grouped_case, sizes) for sizes in [(256, 128), (150, 70), (8, 192), (192, 8)]),
    *(
        (qkv_case, sizes)
        for sizes in [(8, 2, 128, True), (8, 4, 128, True), (8, 4, 128, False), (3, 3, 80, True)]
    ),
    *((flash_case, sizes) for sizes in [(8, 2, 128, False), (1, 7, 128, False), (3, 3, 64, False)]),
    *((flash_case, sizes) for sizes in [(2, 2, 128, True), (1, 7, 128, True), (1, 3, 64, True)]),
    *((fp8_case, sizes) for sizes in [(128, False), (128, True), (64, False)]),
    *((logits_case, width) for width in (151936, 389)),
    *((sampling_case, width) for width in (151936, 248320, 389)),
    *(
        (decode_case, (*sizes, (0, 1, 65, 140)))
        for sizes in [(8, 2, 128), (2, 16, 128), (4, 4, 256), (3, 3, 64)]
    ),
    *(
        (decode_case, (2, 2, 128, cu_seqlens))
        for cu_seqlens in [(0, 140), (0, 35, 70, 105, 140), (0, 2, 3, 28, 137, 140)]
    ),
    (decode_case, (1, 2, 64, (*range(130), 140))),
    *((projections_case, sizes) for sizes in [(1, 2048, 32, False), (20, 576, 40, True)]),
    *((rotary_case, sizes) for sizes in [(16, 8, 128, True), (9, 3, 64, False)]),
]


def fp8_cases(e4m3):
    """Return the cases of the engine's FP8 weights and cache. gfx942 has an e4m3 of its own."""
    products = [
        (1, 1024, 128, 128),
        (12, 192, 64, 64),
        (20, 640, 128, 128),
        (40, 1088, 192, 64),
        (130, 640, 128, 128),
    ]
    return [
        *((fp8_projections_case, (*sizes, e4m3)) for sizes in products),
        (decode_case, (2, 2, 128, (0, 1, 65, 140), e4m3)),
        (decode_case, (3, 3, 64, (0, 140), torch.float8_e5m2)),
        (decode_case, (4, 4, 256, (0, 1, 140), e4m3)),
        (rotary_case, (16, 8, 128, True, e4m3)),
        (rotary_case, (9, 3, 64, False, torch.float8_e5m2)),
    ]
