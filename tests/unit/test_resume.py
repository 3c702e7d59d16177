"""What a resume says of the differences, and what it does with the data position."""

import json

import pytest

from rocm_rl.data.prompts import Prompts
from rocm_rl.launch import resume
from rocm_rl.rollout.snapshot import Cursor, Snapshot
from tests import jobs
from tests.unit.data.test_data import Characters

JSONL = '{"prompt": "a", "label": 1}\n{"prompt": "b", "label": 2}\n'


def record_of(folder, flags="", rows=JSONL, reward="1"):
    (folder / "rows").write_text(rows)
    (folder / "own.py").write_text(f"def reward(sample): return {reward}")
    settings = jobs.plan(f"--custom-rm-path {folder}/own.py:reward {flags}").runs[0].settings
    return resume.run_record(settings, Prompts(folder / "rows", settings.data, Characters(), 99))


@pytest.mark.parametrize(
    ("change", "said", "position"),
    [
        ({"flags": "--num-rollout 9 --prompt-data moved --actor-num-gpus-per-node 2"}, None, 7),
        ({"rows": "prompt,label\na,1\nb,2\n"}, None, 7),
        ({"flags": "--rollout-batch-size 8"}, "--rollout-batch-size was 4, and is 8", 7),
        ({"flags": "--rollout-shuffle"}, "in another order", 7),
        ({"reward": "2"}, "the file of --custom-rm-path has been edited", 7),
        ({"rows": JSONL.replace("2", "3")}, "with other labels", 7),
        ({"rows": JSONL.replace('"b"', '"c"')}, "starts from the first prompt", 0),
    ],
)
def test_only_what_changes_training_is_listed(tmp_path, change, said, position):
    (tmp_path / resume.FILE).write_text(json.dumps(record_of(tmp_path)))
    warnings = []
    saved = resume.resumed_rollouts(tmp_path, Snapshot(Cursor(7)), record_of(tmp_path, **change), warnings.append)
    assert saved.cursor.position == position
    assert said in warnings[0] and "data position" in warnings[0] if said else not warnings
