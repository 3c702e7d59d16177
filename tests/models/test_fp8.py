"""Quantising to block-wise FP8, and reading FP8 checkpoints."""

import pytest
import torch

from rocm_rl.config.errors import UsageError
from rocm_rl.models.fp8 import Fp8Format, stored_format
from rocm_rl.models.fp8_tensors import dequantize, plain_quantize, quantized
from rocm_rl.trainer.weights.hf_folder import HfFolder
from tests import fp8_models, tiny_models


@pytest.mark.parametrize("block", [64, 128])
def test_each_block_has_its_own_scale_also_at_the_edges(block):
    weight = torch.randn(200, 300) * torch.logspace(-4, 2, 300)
    weight[:block, :block] = 0
    values, scales = plain_quantize(weight, Fp8Format(block=block))
    expected_values, expected_scales = fp8_models.quantize_by_the_book(weight, block)
    assert values.view(torch.uint8).equal(expected_values.view(torch.uint8))
    assert scales.equal(expected_scales)
    assert (dequantize(values, scales) - weight).norm() < 0.04 * weight.norm()


def test_a_power_of_two_scale_is_rounded_up():
    weight = torch.tensor([448.0, 449.0, 100.0]).repeat_interleave(128).expand(128, -1)
    _, scales = plain_quantize(weight, Fp8Format(power_of_two_scales=True))
    assert scales.tolist() == [[1, 2, 0.25]]


@pytest.mark.parametrize(
    ("name", "is_quantized"),
    [
        ("model.layers.1.mlp.gate_proj.weight", True),
        ("model.layers.10.self_attn.o_proj.weight", True),
        ("model.layers.1.self_attn.o_proj.weight", False),
        ("model.layers.2.self_attn.q_proj.bias", False),
        ("model.layers.2.mlp.gate.weight", False),
        ("model.layers.2.linear_attn.in_proj_a.weight", False),
        ("model.visual.blocks.0.mlp.up_proj.weight", False),
        ("lm_head.weight", False),
    ],
)
def test_which_tensors_are_quantised(name, is_quantized):
    fp8 = Fp8Format(kept_modules=("model.layers.1.self_attn", "mlp.gate"))
    assert fp8.quantizes(name) == is_quantized


def test_stacked_experts_become_one_matrix_each():
    stack = torch.randn(2, 256, 128)
    tensors = dict(quantized([("mlp.experts.gate_up_proj", stack)], Fp8Format()))
    values, scales = fp8_models.quantize_by_the_book(stack[1, 128:], 128)
    assert len(tensors) == 8
    assert tensors["mlp.experts.1.up_proj.weight"].float().equal(values.float())
    assert tensors["mlp.experts.1.up_proj.weight_scale_inv"].equal(scales)


def test_a_checkpoint_reads_as_it_does_in_transformers(tmp_path):
    source = tiny_models.qwen3(tmp_path / "bf16")
    folder = fp8_models.fp8_copy(source, tmp_path / "fp8", block=64)
    expected = fp8_models.dequantized_by_transformers(folder).state_dict()
    weights = HfFolder(folder)
    assert weights.keys() == expected.keys()
    assert weights.is_quantized("model.layers.0.mlp.up_proj.weight")
    for name, tensor in weights.items():
        assert tensor.float().equal(expected[name]), name


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8"},
        {"quant_method": "fp8", "weight_block_size": [1, 32]},
        {"quant_method": "fbgemm_fp8", "weight_block_size": [128, 128]},
        {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "static"},
    ],
)
def test_other_kinds_of_fp8_are_refused(quantization):
    with pytest.raises(UsageError, match="bf16 release, with --sglang-quantization fp8"):
        stored_format({"quantization_config": quantization})
