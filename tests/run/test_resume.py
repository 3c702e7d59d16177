"""What a resume says of the differences, and where it continues in the data."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from rocm_rl.cli.api import child
from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.snapshot import Cursor, Entry, Snapshot
from rocm_rl.run.launch import resume, run_record
from tests import jobs
from tests.rollout.data.test_data import Characters
from tests.rollout.fakes import group_at

JSONL = '{"prompt": "a", "label": 1}\n{"prompt": "b", "label": 2}\n'


def numbered_rows(count):
    return "".join(
        json.dumps({"prompt": f"row {number}", "label": number}) + "\n" for number in range(count)
    )


class Launch:
    """A job's start, from the checkpoint that an earlier `Launch` saved in the same folder."""

    def __init__(self, folder, flags="", rows=JSONL, reward="1", epochs=None, earlier=None):
        (folder / "rows").write_text(rows)
        (folder / "own.py").write_text(f"def reward(sample): return {reward}")
        settings = jobs.plan(f"--custom-rm-path {folder}/own.py:reward {flags}").runs[0].settings
        if epochs:
            rollout = settings.rollout.model_copy(update={"num_rollout": None, "num_epoch": epochs})
            settings = settings.model_copy(update={"rollout": rollout})
        self.folder = folder
        self.settings = settings
        self.prompts = PromptDataset(folder / "rows", settings.data, Characters(), 99)
        self.first_rollout = earlier.rollouts_done if earlier else 0
        sources = SimpleNamespace(
            checkpoint=folder if earlier else None,
            manifest=SimpleNamespace(prompts_used=earlier.position, stop_tokens=[])
            if earlier
            else None,
            first_rollout=self.first_rollout,
            manifest_fields=dict,
        )
        self.warnings = []
        self.start = resume.starting_point(settings, sources, self.prompts, self.warnings.append)

    def save(self, rollouts, rollouts_done):
        (self.folder / "rollouts.npz").unlink(missing_ok=True)
        for name, content in rollouts.files().items():
            (self.folder / name).write_bytes(content)
        (self.folder / resume.RECORD_FILE).write_text(json.dumps(self.start.record.run))
        self.position = rollouts.cursor.position
        self.rollouts_done = rollouts_done
        return self

    def train(self, rollouts):
        """Return the labels of the rows that so many rollouts train, and save after them."""
        rollout = self.settings.rollout
        seed = rollout.rollout_seed if self.settings.data.rollout_shuffle else None
        cursor = self.start.rollouts.as_prompts().cursor
        indices = [cursor.draw() for _ in range(rollouts * rollout.rollout_batch_size)]
        self.save(Snapshot(cursor), self.first_rollout + rollouts)
        return [int(self.prompts.take(index, 1, seed)[0].label) for index in indices]

    @property
    def rollouts_left(self):
        return self.start.num_rollouts - self.first_rollout


@pytest.mark.parametrize(
    ("change", "said", "done"),
    [
        ({"flags": "--rollout-batch-size 8"}, "--rollout-batch-size was 4, and is 8", 7),
        ({"flags": "--rollout-shuffle"}, "in another order", 7),
        ({"reward": "2"}, "the file of --custom-rm-path has been edited", 7),
        ({"rows": JSONL.replace("2", "3")}, "with other labels", 7),
        ({"rows": JSONL.replace('"b"', '"c"')}, "starts from the first prompt", 0),
    ],
)
def test_what_changes_training_is_listed(tmp_path, change, said, done):
    earlier = Launch(tmp_path).save(Snapshot(Cursor(7)), rollouts_done=1)
    resumed = Launch(tmp_path, earlier=earlier, **change)
    assert resumed.start.rollouts.prompts_done == done
    assert said in resumed.warnings[0]
    assert "data position" in resumed.warnings[0]


@pytest.mark.parametrize(
    "change",
    [
        {"flags": "--num-rollout 9 --prompt-data moved --actor-num-gpus-per-node 2"},
        {"rows": "prompt,label\na,1\nb,2\n"},
    ],
)
def test_what_does_not_change_training_is_not_listed(tmp_path, change):
    earlier = Launch(tmp_path).save(Snapshot(Cursor(7)), rollouts_done=1)
    resumed = Launch(tmp_path, earlier=earlier, **change)
    assert resumed.start.rollouts.cursor == Cursor(7)
    assert resumed.warnings == []


@pytest.mark.parametrize(
    ("change", "keeps_rewards"),
    [({}, True), ({"reward": "2"}, False), ({"rows": JSONL.replace("2", "3")}, False)],
)
def test_saved_groups_are_graded_again_when_the_reward_or_labels_have_changed(
    tmp_path, change, keeps_rewards
):
    saved = Snapshot(Cursor(2), [Entry(1, group_at(1), version=0, ready=True)])
    earlier = Launch(tmp_path).save(saved, rollouts_done=1)
    [entry] = Launch(tmp_path, earlier=earlier, **change).start.rollouts.entries
    assert entry.ready == keeps_rewards


def test_the_earlier_name_of_the_python_apis_module_is_not_a_changed_reward(tmp_path):
    records = {}
    for module in ("rocm_rl.api.child", child.__name__):
        record = Launch(tmp_path).start.record.run
        record["flags"]["custom_rm_path"] = f"{module}.reward"
        records[module] = record
    (tmp_path / resume.RECORD_FILE).write_text(json.dumps(records["rocm_rl.api.child"]))
    stored = run_record.read_record(tmp_path / resume.RECORD_FILE)
    assert run_record.differences(stored, records[child.__name__]) == []
    assert not run_record.rewards_differ(stored, records[child.__name__])


def random_flags(rng):
    shuffle = rng.choice(["", f"--rollout-shuffle --rollout-seed {rng.randint(1, 2)}"])
    return f"--rollout-batch-size {rng.randint(1, 6)} {shuffle}"


@pytest.mark.parametrize("seed", range(12))
def test_no_change_of_batch_or_order_skips_or_repeats_a_row(tmp_path, seed):
    rng = random.Random(seed)
    count = rng.randint(7, 25)
    epochs = rng.randint(1, 3)
    trained = []
    launch = None
    for is_last in (False, False, True):
        launch = Launch(
            tmp_path, random_flags(rng), numbered_rows(count), epochs=epochs, earlier=launch
        )
        trained += launch.train(launch.rollouts_left if is_last else launch.rollouts_left // 2)
    assert Counter(trained[: epochs * count]) == dict.fromkeys(range(count), epochs)
    assert len(trained) - epochs * count < launch.settings.rollout.rollout_batch_size


def test_data_with_an_appended_row_gets_whole_epochs(tmp_path):
    earlier = Launch(tmp_path, rows=numbered_rows(40), epochs=1)
    earlier.train(rollouts=3)
    resumed = Launch(tmp_path, rows=numbered_rows(41), epochs=1, earlier=earlier)
    assert set(resumed.train(resumed.rollouts_left)) == set(range(41))


def test_rows_that_a_filter_rejected_do_not_shorten_a_resumed_job(tmp_path):
    job = {
        "flags": "--dynamic-sampling-filter-path check_reward_nonzero_std",
        "rows": numbered_rows(40),
        "epochs": 1,
    }
    earlier = Launch(tmp_path, **job).save(Snapshot(Cursor(30)), rollouts_done=3)
    assert (
        Launch(tmp_path, earlier=earlier, **job).start.num_rollouts
        == earlier.start.num_rollouts
        == 10
    )


def test_epochs_that_do_not_fill_one_rollout_are_refused(tmp_path):
    with pytest.raises(UsageError, match="--num-epoch 1 of 2 prompts does not fill"):
        Launch(tmp_path, epochs=1)
