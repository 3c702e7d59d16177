import json
import re

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models.shape import read_config
from rocm_rl.rocm.host import GIB
from tests import jobs

LONG = "--rollout-max-response-len 16384"
SFT = "--loss-type sft_loss --n-samples-per-prompt 1 --micro-batch-size 1"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def memory(flags="", target="h100", model=jobs.QWEN3, **options):
    return jobs.plan(flags, target, model, **options).runs[0].memory


def test_the_static_parts_have_their_closed_forms():
    count = 4_022_468_096
    trainer = memory("--use-kl-loss").trainer
    assert [
        trainer[part] / count for part in ("weights", "gradients", "optimizer", "reference")
    ] == pytest.approx([2, 4, 12, 2], rel=1e-3)
    split = memory("--actor-num-gpus-per-node 4 --tensor-model-parallel-size 2").trainer
    assert (split["weights"] / count, split["optimizer"] / count) == pytest.approx((1, 3), rel=1e-3)
    assert memory("--optimizer-cpu-offload").trainer["optimizer"] == 0


@pytest.mark.parametrize("limit", ["--rollout-max-context-len", "--rollout-max-prompt-len"])
def test_an_sft_row_may_fill_its_limit(limit):
    short, long = (
        memory(f"{SFT} {limit} {tokens}").trainer["activations"] for tokens in (1000, 32000)
    )
    assert long == pytest.approx(32 * short)


def test_an_sft_job_without_a_limit_is_told_the_planned_length():
    plan = jobs.plan(f"{SFT} --rollout-max-response-len 16", "mi300x")
    assert any("conversations of 2048 tokens" in note for note in plan.notes)
    assert plan.runs[0].memory == memory(f"{SFT} --rollout-max-context-len 2048", "mi300x")


def test_sft_rows_that_do_not_fit_are_advised_a_flag_that_limits_them():
    flags = f"{SFT} {RECOMPUTE} --optimizer-cpu-offload --rollout-max-context-len 262000"
    [fault] = jobs.plan(flags, "h100:1", "Qwen/Qwen3.5-9B").blocking
    assert "it fits with --rollout-max-context-len" in fault.fix


@pytest.mark.parametrize(("backend", "measured"), [("auto", 16.01), ("torch", 15.43)])
def test_each_attention_kernel_is_planned_just_above_its_measured_peak(backend, measured, tmp_path):
    """Qwen3-0.6B on an H100."""
    sizes = {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
    }
    (tmp_path / "config.json").write_text(json.dumps(read_config(jobs.QWEN3) | sizes))
    batch = "--rollout-batch-size 32 --rollout-max-prompt-len 128 --rollout-max-response-len 256"
    packing = "--use-dynamic-batch-size --max-tokens-per-gpu 49152"
    flags = f"{batch} {RECOMPUTE} {packing} --attention-backend {backend}"
    planned = sum(memory(flags, "h100", tmp_path).trainer.values()) / GIB
    assert measured < planned < 1.02 * measured


def test_qwen35_9b_is_planned_as_it_was_measured():
    """The figures are from an H100: the trainer's peak, and the states in SGLang's log.

    SGLang has one more slot, for padding.
    """
    flags = (
        f"{RECOMPUTE} --rollout-max-response-len 256 --optimizer-cpu-offload "
        "--sglang-max-running-requests 129"
    )
    cached = memory(flags, "h200", jobs.QWEN35)
    uncached = memory(f"{flags} --sglang-disable-radix-cache", "h200", jobs.QWEN35)
    assert sum(uncached.trainer.values()) / GIB == pytest.approx(66.71, abs=0.01)
    assert uncached.engine["recurrent_state"] / GIB == pytest.approx(6.09 * 129 / 130, abs=0.01)
    assert cached.engine["recurrent_state"] == 5 * uncached.engine["recurrent_state"]


def test_more_requests_may_run_than_fit_at_full_length():
    plan = jobs.plan(f"{LONG} --rollout-batch-size 64", "h100")
    run, request = plan.runs[0], 36 * 2 * 8 * 128 * 2 * (16384 + 512)
    assert run.memory.requests_that_fit == run.memory.engine["kv_pool"] // request < 64
    assert "--max-running-requests 257" in " ".join(run.engine.args)
    assert run.memory.fits
    assert not plan.warnings
    assert any(
        note.endswith(f"{run.memory.requests_that_fit} fit at full length.") for note in plan.notes
    )
    assert (
        "fewer than the 256"
        in jobs.plan(f"{LONG} --sglang-max-running-requests 256", "h100").warnings[0]
    )


@pytest.mark.parametrize(
    ("model", "flags"), [(jobs.QWEN35, ""), (jobs.QWEN3_MOE, "--use-rollout-routing-replay")]
)
def test_requests_that_cannot_be_put_back_must_fit_at_full_length(model, flags):
    planned = memory(f"{LONG} --rollout-batch-size 64 {flags}", "h100", model)
    assert planned.max_running_requests == planned.requests_that_fit < 256


@pytest.mark.parametrize(
    ("limit", "held"), [("33792", 2), ("33791", 1), ("51.2k", 3), ("33Ki", 2), ("16384", 0)]
)
def test_a_pool_that_the_user_limits_is_warned_of_and_not_blocked(limit, held):
    plan = jobs.plan(f"{LONG} {RECOMPUTE} --sglang-max-total-tokens {limit}", "h100")
    assert plan.warnings[0].startswith(f"The KV pool holds {held} requests")
    assert not plan.blocking
    assert not [note for note in plan.notes if note.endswith("which fit.")]


def test_aiter_takes_a_part_of_the_fraction_for_a_long_context():
    def weights_and_pool(flags):
        engine = memory(f"--sglang-mem-fraction-static 0.5 {flags}", "mi300x").engine
        return (engine["weights"] + engine["kv_pool"]) / GIB

    assert weights_and_pool("") == pytest.approx(0.85 * 96)
    assert weights_and_pool("--sglang-attention-backend triton") == pytest.approx(96)
    assert weights_and_pool("--sglang-context-length 8192") == pytest.approx(96)


def test_our_attention_keeps_gathered_keys_under_context_parallelism():
    flags = "--context-parallel-size 4 --micro-batch-size 1 --rollout-max-response-len 3584"
    local = memory(f"{flags} --attention-backend local", "h200").trainer["activations"]
    on_te = memory(f"{flags} --attention-backend auto", "h200").trainer["activations"]
    # A rank's two chunks see all keys, and one chunk more.
    assert local - on_te == 36 * (4096 + 1024) * 2 * 32 * 128 * 2


def test_a_limited_pool_takes_only_the_memory_of_its_tokens():
    layers, keys_and_values, bf16 = 36, 2 * 8 * 128, 2
    planned = memory("--sglang-max-total-tokens 70000").engine["kv_pool"]
    assert planned == 70_000 * layers * keys_and_values * bf16


def test_a_limit_above_the_pool_changes_nothing():
    plan = jobs.plan(f"{LONG} {RECOMPUTE} --sglang-max-total-tokens 1Gi", "h100")
    assert plan.runs[0].memory == memory(f"{LONG} {RECOMPUTE}")
    assert not plan.warnings
    assert [note for note in plan.notes if note.endswith("which fit.")]


def test_on_rocm_72_colocated_roles_stay_resident_and_share_the_gpu():
    run = jobs.plan("--colocate", "mi300x", recipe=["--sglang-mem-fraction-static", "0.8"]).runs[0]
    assert not (run.placement.offload_engines or run.placement.offload_trainer)
    assert run.memory.mem_fraction_static < 0.65
    assert 180 * GIB < run.memory.peak <= 192 * GIB
    older = jobs.plan("--colocate --offload-train", "mi300x", stack={"rocm": "7.0"})
    assert older.runs[0].placement.offload_engines


@pytest.mark.parametrize(
    ("model", "target", "flags", "change"),
    [
        (
            jobs.QWEN3,
            "mi300x",
            "--colocate --sglang-mem-fraction-static 0.8",
            "--sglang-mem-fraction-static",
        ),
        (
            jobs.QWEN3,
            "h200",
            "--rollout-max-response-len 32000 --micro-batch-size 1",
            "--recompute-granularity full",
        ),
        (jobs.QWEN35, "h100:2", "", "--optimizer-cpu-offload"),
        (jobs.QWEN35, "h200", "", "--tensor-model-parallel-size 2"),
        (
            jobs.QWEN35,
            "mi300x",
            "--sglang-mem-fraction-static 0.97 --sglang-max-running-requests 2048",
            "--sglang-",
        ),
    ],
)
def test_what_does_not_fit_is_blocked_with_a_change_that_does(model, target, flags, change):
    [fault] = jobs.plan(flags, target, model).blocking
    assert fault.id == "does-not-fit"
    assert fault.fix.startswith("It fits with ")
    assert change in fault.fix
    assert not jobs.plan(
        f"{flags} {re.sub(r'^It fits with |.$', '', fault.fix)}", target, model
    ).blocking


def test_engines_do_not_inherit_what_breaks_ipc_or_pins_them():
    env = {"PYTORCH_HIP_ALLOC_CONF": "expandable_segments:True", "SGLANG_SET_CPU_AFFINITY": "1"}
    engine = jobs.plan("", "mi300x", env=env).runs[0].engine.env[0]
    assert [engine[name] for name in env] == ["expandable_segments:False", "0"]


def test_frozen_requests_need_engines_that_keep_their_memory_and_wait():
    flags = "--colocate --partial-rollout --pause-generation-mode in_place"
    stack = {"sglang": "0.5.17", "torch_memory_saver": "0.0.10"}
    with pytest.raises(UsageError, match="Add --no-offload-rollout"):
        jobs.plan(flags, "h100", stack=stack)
    args = jobs.plan(f"{flags} --no-offload-rollout", "h100", stack=stack).runs[0].engine.args
    assert int(args[args.index("--watchdog-timeout") + 1]) > 24 * 3600  # no step is so long
    # A workaround for ROCm 7.2 already turns offloading off.
    assert not jobs.plan(flags, "mi355x").runs[0].placement.offload_engines
