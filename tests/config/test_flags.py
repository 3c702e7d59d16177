import csv

import pytest

from rocm_rl.config import flags
from rocm_rl.config.errors import UsageError
from rocm_rl.rocm.sglang_versions import rename_flags_for_version
from tests import jobs


def test_rendered_flags_parse_back():
    argv = [
        *(
            "--lr=3e-5",
            "--no-rope-fusion",
            "--async",
            "--rehearse",
            "--sglang-cuda-graph-bs",
            "1",
            "2",
            "--swiglu",
        ),
        *(
            "--resource",
            '{"actor": [1, 4]}',
            "--eval-prompt-prefix=--a 'b'\n$c",
            "--rollout-top-k",
            "-1",
        ),
    ]
    parsed = flags.parse(argv)
    assert parsed["lr"] == 3e-5
    assert parsed["rope_fusion"] is False
    assert parsed["rollout_top_k"] == -1
    assert parsed["eval_prompt_prefix"] == "--a 'b'\n$c"
    assert flags.parse(flags.render(parsed)) == parsed


def test_the_last_value_wins():
    assert flags.parse(["--lr", "1", "--colocate", "--lr", "2", "--no-colocate"]) == {
        "lr": 2,
        "colocate": False,
    }


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--rollout-batchsize 4", "The nearest is --rollout-batch-size"),
        ("--no-rope-fuson", "The nearest is --no-rope-fusion"),
        ("--lr fast", "--lr 'fast'"),
        ("--lr nan", "--lr"),
        ("--lr", "takes one value, got 0"),
        ("--lr 1 2", "takes one value, got 2"),
        ("--colocate true", "takes no value"),
        ("--num-rollout 0", "greater than 0"),
        ("--resource {actor}", "needs JSON"),
        ("--loss-type custom_loss", "A loss of your own is a rocm_rl.Algorithm"),
        ("--hidden-size 64", "contradicts the model, which has 2560"),
        ("--sglang-port 1", "cannot be passed through"),
    ],
)
def test_bad_flags_are_named(argv, message):
    with pytest.raises(UsageError, match=message):
        jobs.plan(argv)


def test_missing_flags_are_listed_together():
    with pytest.raises(UsageError, match="Missing --hf-checkpoint, --prompt-data, --num-rollout"):
        flags.to_settings({})


def test_every_training_flag_of_the_workloads_is_known():
    with jobs.public_data("workloads/flags.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    training = [row["flag"] for row in rows if row["owner"] != "sglang"]
    known = {
        *flags.FIELDS,
        *flags.FOREIGN,
        *(f"no_{name}" for name in flags.FIELDS if flags.is_switch(name)),
    }
    assert len(training) > 150
    assert set(training) <= set(map(flags.option, known))


def test_sglang_flags_follow_the_installed_release():
    given = {"cuda_graph_bs": ["1"], "tp_size": ["2"]}
    assert rename_flags_for_version(given, "0.5.10") == given
    assert rename_flags_for_version(given, "1.0.1.dev3+gabc") == {
        "cuda_graph_bs_decode": ["1"],
        "tp_size": ["2"],
    }
