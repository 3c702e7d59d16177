"""Compare every parallel mode with one process.

Each runs four steps, since a wrong gradient does not show in the first loss.
"""

import os

import numpy as np
import pytest

from tests.trainer.integration.ranks import Case, run_cases, series

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CP, EP = "--context-parallel-size", "--expert-model-parallel-size"
SP, BSHD = f"{TP} 2 --sequence-parallel", "--qkv-format bshd"
RECOMPUTE = "--recompute-granularity full"
OFFLOAD = "--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer"
DYNAMIC = "--use-dynamic-batch-size --max-tokens-per-gpu 64 --balance-data"
UNEVEN = f"{PP} 2 --decoder-last-pipeline-num-layers 1"
EXPERTS = f"{EP} 2 --expert-tensor-parallel-size 1"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"
VIRTUAL = f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2"
COMMON = (
    "--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2 --entropy-coef 0.05 --use-tis "
    "--micro-batch-size 2"
)
BASE = dict.fromkeys(("qwen3", "qwen3_5", "glm4", "qwen3_moe"), COMMON) | dict.fromkeys(
    ("mimo", "glm4_moe_lite", "glm4_moe", "qwen3_5_moe", "deepseek_v3"),
    f"{COMMON} --enable-mtp-training",
)
# The unrotated half of a key's bias has no gradient, and the decay of a head that forgets at once
# has almost none. With a smaller epsilon, Adam makes steps of their rounding noise.
for noisy in ("glm4", "qwen3_5", "qwen3_5_moe"):
    BASE[noisy] += " --adam-eps 1e-6"
BASE["qwen3/4"] = COMMON
BASE["glm4_moe_lite/4"] = BASE["glm4_moe_lite"]
ETP = "--expert-tensor-parallel-size"
MODES = {
    1: [
        ("qwen3", BSHD),
        ("qwen3", RECOMPUTE),
        ("qwen3", "--recompute-granularity selective"),
        ("qwen3", OFFLOAD),
    ],
    2: [
        *(
            ("qwen3", flags)
            for flags in ("", DYNAMIC, f"{DYNAMIC} {BSHD}", f"{TP} 2", SP, f"{PP} 2", f"{CP} 2")
        ),
        ("qwen3", f"{CP} 2 {BSHD}"),
        *(
            ("qwen3_5", flags)
            for flags in (OFFLOAD, f"{TP} 2", f"{SP} {RECOMPUTE}", f"{PP} 2", f"{CP} 2 {BSHD}")
        ),
        *(("glm4", flags) for flags in (f"{SP} {RECOMPUTE}", f"{CP} 2")),
        *(("mimo", flags) for flags in (f"{SP} {RECOMPUTE}", f"{PP} 2", f"{CP} 2")),
        ("qwen3_moe", f"{CP} 2 {EXPERTS} {RECOMPUTE}"),
        ("glm4_moe", UNEVEN),
        ("qwen3", f"{OVERLAP} {DYNAMIC}"),
        ("qwen3/4", f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1 {DYNAMIC}"),
        ("qwen3/4", f"{VIRTUAL} --micro-batch-size 8"),  # one micro-batch, and one that pads
        ("glm4_moe_lite/4", f"{VIRTUAL} {RECOMPUTE} {DYNAMIC} --use-routing-replay"),
        ("qwen3_5_moe", f"{OVERLAP} {RECOMPUTE} {OFFLOAD}"),
    ],
    4: [
        ("glm4", f"{SP} {CP} 2 {DYNAMIC}"),
        ("qwen3", f"{PP} 2 {DYNAMIC}"),
        ("qwen3_5", f"{TP} 4 --sequence-parallel"),
        ("qwen3_5", f"{SP} {CP} 2"),
        ("glm4_moe_lite", f"{OVERLAP} {SP} {EXPERTS}"),
        ("qwen3/4", f"{VIRTUAL} {OVERLAP} {DYNAMIC}"),
        ("glm4_moe_lite/4", f"{VIRTUAL} {OVERLAP} {EXPERTS}"),
    ],
}
# The same parts as above, in the other families that have them.
MORE_MODES = {
    "mimo": (f"{TP} 2",),
    "glm4_moe_lite": (SP, f"{SP} {EXPERTS}", f"{EXPERTS} {DYNAMIC}", UNEVEN, f"{CP} 2 {BSHD}"),
    "qwen3_moe": (SP, f"{SP} {ETP} 1", UNEVEN),
    "qwen3_5_moe": (f"{SP} {EXPERTS}", f"{CP} 2", UNEVEN),
    "glm4_moe": (f"{SP} {EXPERTS}", f"{CP} 2"),
    "deepseek_v3": (f"{SP} {EXPERTS} {RECOMPUTE}", f"{CP} 2 {DYNAMIC}", f"{UNEVEN} {BSHD}"),
}
UNSHARED = "--no-share-prompts"
SHARING = {
    1: [(family, flags) for family in ("qwen3", "mimo", "qwen3_moe") for flags in ("", UNSHARED)],
    2: [("qwen3", f"{PP} 2"), ("mimo", f"{SP} {RECOMPUTE}")],
}
GLM47_LAYOUT = (
    f"{SP} {UNEVEN} {CP} 2 {EP} 4 --expert-tensor-parallel-size 1 {RECOMPUTE} {OFFLOAD} {DYNAMIC}"
)


def cases(modes):
    return {mode: Case(mode[0], f"{BASE[mode[0]]} {mode[1]}") for mode in modes}


def grouped_cases(modes):
    one_batch = "--use-dynamic-batch-size --max-tokens-per-gpu 512 --adam-eps 1e-6"
    return {
        ("grouped", *mode): Case(mode[0], f"{BASE[mode[0]]} {one_batch} {mode[1]}", grouped=True)
        for mode in modes
    }


# Under each of these, a job offloads between two steps and saves. One with DP resumes it.
RESUMED = {"overlap": OVERLAP, "virtual stages": VIRTUAL}


def resumed_cases(folder):
    flags = f"{COMMON} --rematerialize-param-from-master-weight --colocate"
    every = {}
    for name, layout in RESUMED.items():
        save = folder / name
        every["saved", name] = Case("qwen3/4", f"{flags} {layout}", range(2), save, offload=True)
        load = save / "iter_0000001"
        every["resumed", name] = Case("qwen3/4", f"{COMMON} {OVERLAP}", range(2, 4), load=load)
    return every


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    done = {}

    def on(ranks):
        if ranks not in done:
            modes = MODES[ranks] + [(family, "") for family in BASE] * (ranks == 1)
            every = cases(modes) | grouped_cases(SHARING.get(ranks, []))
            every |= resumed_cases(tmp_path_factory.mktemp("saves")) if ranks == 2 else {}
            done[ranks] = run_cases(tmp_path_factory.mktemp("ranks"), ranks, every)
        return done[ranks]

    return on


def assert_same_training(result, one_process):
    names = ["loss", "grad_norm", "kl_loss"]
    if "train/mtp_loss" in result["metrics"][0]:
        names.append("mtp_loss")
    for name in names:
        np.testing.assert_allclose(
            series(result, name), series(one_process, name), atol=1e-4, rtol=0, err_msg=name
        )
    assert series(result, "grad_norm").min() > 0.1
    assert result["start_hashes"] == one_process["start_hashes"]
    for name, tensor in one_process["start"].items():  # what a weight update would send
        assert result["start"][name].equal(tensor), name
        # Much of a key's bias cancels in the softmax, and Adam turns its rounding into steps.
        bound = 5e-6 if name.endswith("k_proj.bias") else 2e-6
        assert (result["end"][name] - one_process["end"][name]).abs().mean() < bound, name


@pytest.mark.parametrize(
    ("ranks", "family", "flags"), [(n, *mode) for n, modes in MODES.items() for mode in modes]
)
def test_matches_one_process(results, ranks, family, flags):
    assert_same_training(results(ranks)[family, flags], results(1)[family, ""])


@pytest.mark.parametrize(
    ("ranks", "family", "flags"),
    [(n, *mode) for n, modes in SHARING.items() for mode in modes if mode[1] != UNSHARED],
)
def test_a_shared_prompt_trains_as_its_copies_would(results, ranks, family, flags):
    shared, copied = (
        results(ranks)["grouped", family, flags],
        results(1)["grouped", family, UNSHARED],
    )
    assert sum(shared["tokens"]) < 0.9 * sum(copied["tokens"])
    assert_same_training(shared, copied)


def test_the_collectives_do_overlap(results):
    overlapped = results(2)["qwen3", f"{OVERLAP} {DYNAMIC}"]["overlapped"]
    buckets = overlapped["gathers"] // 4
    assert buckets > 2
    assert overlapped["reductions"] == 3 * buckets  # Megatron only observes the first step


@pytest.mark.parametrize("name", RESUMED)
def test_offloading_and_resuming_change_nothing(results, name):
    resumed = results(2)["resumed", name]
    assert resumed["start_hashes"] == results(2)["saved", name]["end_hashes"]
    for tensor_name, tensor in results(1)["qwen3/4", ""]["end"].items():
        assert (resumed["end"][tensor_name] - tensor).abs().mean() < 2e-6, tensor_name


@pytest.mark.slow
@pytest.mark.parametrize("family", MORE_MODES)
def test_the_other_layouts(results, tmp_path, family):
    for split in run_cases(
        tmp_path, 2, cases((family, flags) for flags in MORE_MODES[family])
    ).values():
        assert_same_training(split, results(1)[family, ""])


REPLAYED = [
    f"{SP} {EXPERTS} {RECOMPUTE}",
    f"{UNEVEN} {RECOMPUTE}",
    f"{CP} 2 {BSHD}",
    f"{EXPERTS} {DYNAMIC}",
]


@pytest.mark.slow
def test_routing_replay_holds_under_every_layout_and_recomputation(results, tmp_path):
    """The recorded experts are random, so a token given another's would change the loss."""
    family, replay = "glm4_moe_lite", "--use-rollout-routing-replay --engine sglang"
    [alone] = run_cases(tmp_path / "one", 1, cases([(family, replay)])).values()
    assert (
        abs(series(alone, "grad_norm") - series(results(1)[family, ""], "grad_norm")).max() > 1e-3
    )
    own = f"--use-routing-replay {UNEVEN} {RECOMPUTE}"
    rerouted = {flags: Case(family, flags, range(2), rerouted=True) for flags in (own, UNEVEN)}
    splits = run_cases(
        tmp_path / "two", 2, cases([(family, f"{flags} {replay}") for flags in REPLAYED]) | rerouted
    )
    assert abs(series(splits.pop(own), "ppo_kl")).max() < 1e-7
    assert abs(series(splits.pop(UNEVEN), "ppo_kl")).min() > 1e-7
    for split in splits.values():
        assert_same_training(split, alone)
        assert not series(split, "routing_mismatch").any()


@pytest.mark.skipif(
    not os.environ.get("ROCM_RL_EIGHT_RANKS"), reason="opt in with ROCM_RL_EIGHT_RANKS=1"
)
def test_whole_glm47_layout_on_eight_ranks(results, tmp_path):
    mode = ("glm4_moe_lite", GLM47_LAYOUT)
    assert_same_training(
        run_cases(tmp_path, 8, cases([mode]))[mode], results(1)["glm4_moe_lite", ""]
    )
