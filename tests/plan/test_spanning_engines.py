"""The plans of engines that are wider than a node."""

import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models.shape import read_config
from rocm_rl.plan.search import space
from tests import jobs

CLUSTER = "--ray-address auto --actor-num-gpus-per-node 8"
WIDE = "--rollout-num-gpus-per-engine 16"


def planned(flags):
    return jobs.plan(flags, "mi300x").runs[0]


def value_of(run, flag):
    return run.engine.args[run.engine.args.index(flag) + 1]


def test_separate_engines_take_whole_nodes_after_the_trainer():
    run = planned(f"--ray-address auto --actor-num-gpus-per-node 4 {WIDE} --rollout-num-gpus 32")
    assert run.placement.engines == [list(range(8, 24)), list(range(24, 40))]
    assert run.placement.nodes == 5
    assert (value_of(run, "--tp-size"), value_of(run, "--nnodes")) == ("16", "2")
    assert run.engine.env[1]["HIP_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"


def test_a_colocated_engine_has_a_trainer_rank_on_each_of_its_gpus():
    trainer = "--ray-address auto --actor-num-nodes 4 --actor-num-gpus-per-node 4"
    run = planned(f"{trainer} --colocate --rollout-num-gpus-per-engine 8")
    assert run.placement.engines == [[0, 1, 2, 3, 8, 9, 10, 11], [16, 17, 18, 19, 24, 25, 26, 27]]
    assert run.placement.transfer == "ipc"
    assert value_of(run, "--nnodes") == "2"


def test_twice_the_nodes_halve_the_weights_on_a_gpu():
    one_node = planned(f"{CLUSTER} --rollout-num-gpus-per-engine 8")
    two_nodes = planned(f"{CLUSTER} {WIDE}")
    assert "--nnodes" not in one_node.engine.args
    ratio = two_nodes.memory.engine["weights"] / one_node.memory.engine["weights"]
    assert ratio == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{CLUSTER} --rollout-num-gpus-per-engine 9", "does not divide evenly"),
        (f"{CLUSTER} {WIDE} --engine transformers", "Only SGLang"),
        (f"{CLUSTER} {WIDE} --sglang-node-rank 1", "cannot be passed through"),
    ],
)
def test_what_cannot_span_nodes_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        planned(flags)


def test_without_a_cluster_a_wide_engine_lacks_gpus():
    assert "too-few-gpus" in [fault.id for fault in jobs.plan(WIDE, "mi300x").blocking]


@pytest.mark.parametrize("colocate", ["", "--colocate"])
def test_the_search_lays_out_the_rest_around_a_wide_engine(colocate):
    plan = jobs.plan(f"{WIDE} {colocate}", "mi300x:32", search=True)
    assert not plan.blocking
    assert plan.runs[0].placement.nodes_per_engine > 1


def test_the_search_tries_wide_engines_only_for_a_model_that_crowds_a_node(tmp_path, monkeypatch):
    widths = set()
    engine_choices = space.engine_choices

    def recording(*args, **kwargs):
        choices = list(engine_choices(*args, **kwargs))
        widths.update(choice["rollout_num_gpus_per_engine"] for choice in choices)
        return iter(choices)

    monkeypatch.setattr(space, "engine_choices", recording)
    jobs.plan("--colocate", "mi300x:32", search=True)
    assert max(widths) == 8
    config = read_config(jobs.QWEN3_MOE) | {"num_hidden_layers": 96, "moe_intermediate_size": 4608}
    (tmp_path / "config.json").write_text(json.dumps(config))  # 700 GB of weights
    jobs.plan("--colocate", "mi300x:64", tmp_path, search=True)
    assert max(widths) == 16
