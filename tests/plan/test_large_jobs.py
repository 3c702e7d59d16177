"""The plans of jobs with RoPE scaling, overlapped collectives or virtual pipeline stages."""

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.plan.placement import virtual_stages
from tests import jobs

PP = "--pipeline-model-parallel-size"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
CHUNK_LAYERS = "--num-layers-per-virtual-pipeline-stage"
YARN = "--rotary-scaling-factor 4 --original-max-position-embeddings 32768"


def run_of(flags, target="mi300x:8", **options):
    return jobs.plan(flags, target, **options).runs[0]


def test_yarn_makes_room_for_a_longer_response():
    long_responses = "--rollout-max-response-len 100000"
    with pytest.raises(UsageError, match="leaves no room"):
        run_of(long_responses)
    assert run_of(f"{long_responses} {YARN}").shape.max_positions == 131072


def test_a_miniature_keeps_the_scaling_and_the_virtual_stages():
    run = run_of(f"--rehearse {YARN} {PP} 2 {CHUNK_LAYERS} 6", target="cpu")
    assert run.shape.rope["rope_type"] == "yarn"
    assert run.shape.rope["original_max_position_embeddings"] == 32768
    assert run.settings.model.rotary_scaling_factor is None  # or it would apply twice
    assert run.settings.parallel.virtual_stages == 3
    assert run.shape.layers == 6


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (jobs.GLM47, YARN, "rope_type=yarn"),
        (jobs.QWEN35, f"{YARN} --rope-type linear", "rope_type=linear"),
        (jobs.QWEN3, "--overlap-param-gather", "needs --overlap-grad-reduce"),
        (jobs.QWEN3, f"{CHUNKS} 2", "above 1"),
        (jobs.QWEN3, f"{PP} 2 {CHUNKS} 4", "can be 1, 2, 3, 6, 9, 18"),
        (jobs.QWEN3, f"{PP} 2 {CHUNK_LAYERS} 5", "does not cut"),
        (
            jobs.QWEN3,
            f"{PP} 2 {CHUNKS} 2 --recompute-granularity full --recompute-num-layers 2",
            "These do: 1, 3, 9",
        ),
        (
            jobs.QWEN3,
            f"{PP} 2 {CHUNKS} 2 --lora-rank 4 --target-modules *.layers.0.*.linear_qkv,"
            "*.layers.9.*.linear_qkv",
            "no adapter",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(model, flags, message):
    with pytest.raises(UsageError, match=message):
        run_of(flags, model=model)


def test_uneven_stages_are_interleaved_as_in_megatron():
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    run = run_of(f"{PP} 4 --decoder-last-pipeline-num-layers 6 {CHUNKS} 2")
    config = TransformerConfig(
        num_layers=36,
        hidden_size=8,
        num_attention_heads=1,
        pipeline_dtype="bf16",
        pipeline_model_parallel_size=4,
        virtual_pipeline_model_parallel_size=2,
        num_layers_in_last_pipeline_stage=6,
    )
    for rank, chunks in enumerate(virtual_stages(run.settings, run.shape)):
        starts = [get_transformer_layer_offset(config, vp_stage, rank) for vp_stage in (0, 1)]
        assert [chunk.start for chunk in chunks] == starts
        assert [len(chunk) for chunk in chunks] == [3 if rank == 3 else 5] * 2


def test_virtual_stages_keep_more_activations():
    plain = run_of(f"{PP} 4 --micro-batch-size 1")
    interleaved = run_of(f"{PP} 4 --micro-batch-size 1 {CHUNKS} 3")
    # The first stage holds 1 + (PP - 1) / (PP x chunks) times as much: arXiv 2205.05198, 4.2.3.
    ratio = interleaved.memory.trainer["activations"] / plain.memory.trainer["activations"]
    assert ratio == pytest.approx(1 + 3 / 12)
