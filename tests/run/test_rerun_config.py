"""A run's config.yaml starts the same job again, holds no secret, and spares the first run."""

import json
import random
import shlex
from typing import get_origin

import pytest
import yaml

import rocm_rl
from rocm_rl.cli.options import launch_options
from rocm_rl.config import flags as flag_io
from rocm_rl.config import plugin_flags
from rocm_rl.config.errors import UsageError
from rocm_rl.config.job_file import paths
from rocm_rl.config.job_file.reading import with_job_files
from rocm_rl.config.job_file.writing import job_file_text
from rocm_rl.plan.build import make_plan
from rocm_rl.qualify.suites.options import Options
from rocm_rl.qualify.suites.planning import plan_suite
from rocm_rl.qualify.suites.registry import all_suites
from rocm_rl.rocm.host import target_host
from rocm_rl.run.launch.rerun_config import write_config
from rocm_rl.run.launch.run_record import differences, rewards_differ
from rocm_rl.run.report.run_folder import RunFolder
from tests import jobs

TRAINING_SUITES = [name for name, suite in all_suites().items() if suite.kind == "training"]
TEXTS = [
    *("no", "Off", "null", "None", "~", "1e-6", "010", "1_000", "1.10", "10:30", "2024-01-01"),
    *("???", "a: b", "# c", "{x}", "[y]", "it's", '"q"', " lead", "two words", "a\nb\n", "é数"),
    *("\\boxed{}", "${HOME}", "$${HOME}", "$HOME/x", "$$HOME", "${oc.env:A,b}", "*", "=", "-1"),
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of(plan, run_dir):
    with RunFolder.open(run_dir) as folder:
        write_config(plan.job_flags, folder)
    return run_dir / "config.yaml"


def replan(config, flags="", target="cpu"):
    options, argv = launch_options(["--config", str(config), *shlex.split(flags)])
    meant_for = target_host(options.rehearse_for) if options.rehearse_for else None
    return make_plan(argv, target_host(target), rehearse_for=meant_for)


@pytest.mark.parametrize("target", ["mi300x:8", "mi355x:8", "h100:8", "cpu"])
@pytest.mark.parametrize("name", TRAINING_SUITES)
def test_each_suite_and_launcher_is_planned_again_as_it_was(name, target, tmp_path):
    meant_for = "mi355x:8" if target == "cpu" else target
    first = plan_suite(all_suites()[name], target_host(target), target_host(meant_for), Options())
    config = config_of(first.with_launch_options(rehearse_for=meant_for), tmp_path / "run")
    again = replan(config, target=target)
    expected = first.runs[0].settings.model_dump()
    expected["checkpoints"]["overwrite_checkpoints"] = False  # a rerun never has it
    assert again.runs[0].settings.model_dump() == expected
    assert again.runs[0].engine == first.runs[0].engine
    assert again.runs[0].env == first.runs[0].env


def random_json(rng, depth=0):
    scalars = [rng.choice(TEXTS), rng.randrange(-5, 10**6), 1e-6, 1e22, 0.5, True, False, None]
    if depth == 2 or rng.random() < 0.6:
        return rng.choice(scalars)
    if rng.random() < 0.5:
        return [random_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(TEXTS): random_json(rng, depth + 1) for _ in range(rng.randrange(3))}


def random_value(rng, name):
    """Return a value that the flag may or may not accept."""
    if flag_io.is_switch(name):
        return rng.random() < 0.5
    annotation = flag_io.FIELDS[name][1].annotation
    if name in ("custom_args", "apply_chat_template_kwargs"):
        return {rng.choice(TEXTS): random_json(rng) for _ in range(3)}
    if get_origin(annotation) is list:
        return rng.sample(TEXTS, 2)
    if annotation in (str, str | None):
        return rng.choice(TEXTS)
    return rng.choice([1, 3, 4096, 0.25, 1e-7, 1e20])


@pytest.mark.parametrize("seed", range(12))
def test_random_values_come_back_unchanged(seed, tmp_path):
    rng = random.Random(seed)
    flags = {"sglang_one": [rng.choice(TEXTS)], "sglang_many": rng.sample(TEXTS, 3), "swiglu": []}
    for name in flag_io.FIELDS:
        value = random_value(rng, name)
        is_path = paths.is_input(name) or name in paths.PLACE_FLAGS
        if name == "wandb_key" or ("~" in str(value) and name != "custom_args"):
            continue  # a secret, or what a shell would have replaced
        if is_path and "${" in str(value):
            continue
        try:
            flags |= flag_io.parse(flag_io.render({name: value}))
        except UsageError:
            continue
    assert len(flags) > 120
    (tmp_path / "job.yaml").write_text(job_file_text(flags, {}), encoding="utf-8")
    assert flag_io.parse(with_job_files(["--config", "job.yaml"])) == flags


def test_what_the_plan_chose_is_chosen_again_for_another_machine(tmp_path):
    config = config_of(jobs.plan("--rehearse"), tmp_path / "run")
    assert yaml.safe_load(config.read_text()) == {
        "hf_checkpoint": jobs.QWEN3,
        "prompt_data": "prompts.jsonl",
        "rm_type": "math",
        "num_rollout": 4,
        "rollout_batch_size": 4,
        "n_samples_per_prompt": 4,
        "scale": "rehearsal",
    }
    assert replan(config).scale == "rehearsal"
    full = replan(config, "--full", "mi355x:8")
    assert full.runs[0].settings == jobs.plan(target="mi355x:8", search=True).runs[0].settings


SECRETS = {
    "WANDB_API_KEY": "0f1e2d3c4b5a69788796",
    "ROCM_RL_RM_URL": "https://ada:pw7h3k9s2q@judge.invalid/grade",
    "HF_TOKEN": "tk4n8c1v6b3m",
    "ROCM_RL_CUSTOM_ARGS_JUDGE_API_KEY": "jk9x2w5e8r1t",
}


def test_secrets_come_from_the_environment_or_the_command_line(tmp_path, monkeypatch):
    wandb_key, url, token, api_key = SECRETS.values()
    variables = json.dumps({"HF_TOKEN": token, "NCCL_DEBUG": "INFO"})
    arguments = json.dumps({"judge": {"api_key": api_key, "model": "big"}})
    flags = f"--use-wandb --wandb-key {wandb_key} --rm-type remote_rm --rm-url {url} "
    first = jobs.plan(flags + f"--train-env-vars '{variables}' --custom-args '{arguments}'")
    config = config_of(first, tmp_path / "run")
    for secret in (wandb_key, "pw7h3k9s2q", token, api_key, "HIDDEN"):
        assert secret not in config.read_text()

    for name in SECRETS:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError) as error:
        replan(config)
    for name in SECRETS:
        assert f"variable {name} is not set" in str(error.value)

    for name in list(SECRETS)[1:]:
        monkeypatch.setenv(name, SECRETS[name])
    assert replan(config, f"--wandb-key {wandb_key}").runs[0].settings == first.runs[0].settings


def test_relative_paths_hold_in_another_folder_and_a_resume_sees_no_change(tmp_path, monkeypatch):
    (tmp_path / "prompts.jsonl").touch()
    (tmp_path / "reward.py").write_text("def score(sample): return 1")
    flags = "--custom-rm-path ./reward.py:score --eval-interval 1 --load other "
    first = jobs.plan(flags + "--eval-prompt-data prompts.jsonl prompts.jsonl@[:2]")
    config = config_of(first, tmp_path / "run")
    monkeypatch.chdir("/")
    settings = replan(config).runs[0].settings
    assert settings.data.prompt_data == f"{tmp_path}/prompts.jsonl"
    assert settings.evaluation.eval_prompt_data == [
        "prompts.jsonl",
        f"{tmp_path}/prompts.jsonl@[:2]",
    ]
    assert settings.checkpoints.load == f"{tmp_path}/other"

    def record(path):
        flags = dict.fromkeys(["rm_type", "rm_url", "reward_key", "group_rm"])
        data = {"prompts": "a", "labels": "b"}
        return {"flags": flags | {"custom_rm_path": path}, "code": {}, "data": data}

    old = record("./reward.py:score")
    assert differences(old, record(settings.reward.custom_rm_path)) == []
    assert not rewards_differ(old, record(settings.reward.custom_rm_path))
    assert differences(old, record(f"{tmp_path}/my_reward.py:score"))


@pytest.mark.parametrize(
    "flags",
    [
        "--save ck --load ck",
        "--save ck --load ck --ckpt-step 3",
        "--save ck --load ck/iter_0000003",
        "--save ck --overwrite-checkpoints --save-hf hf/{rollout_id}",
        "--load run",
        "--load run/checkpoints",
    ],
)
def test_a_rerun_neither_continues_the_first_run_nor_writes_over_it(flags, tmp_path):
    config = config_of(jobs.plan(flags), tmp_path / "run")
    checkpoints = replan(config).runs[0].settings.checkpoints
    assert checkpoints.load is None
    assert not checkpoints.overwrite_checkpoints
    assert checkpoints.save == "{run_dir}/checkpoints"
    assert checkpoints.save_hf in (None, "{run_dir}/hf/{rollout_id}")
    assert (f"add --load {tmp_path}/" in config.read_text()) == ("--load" in flags)


def test_a_rerun_needs_a_new_place_for_its_dumps(tmp_path):
    config = config_of(jobs.plan("--dump-details dumps"), tmp_path / "run")
    with pytest.raises(UsageError, match="give --dump-details"):
        replan(config)
    assert "new" in replan(config, "--dump-details new").command


def test_a_python_object_must_be_given_again(tmp_path):
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    job = {
        "hf_checkpoint": jobs.QWEN3,
        "prompt_data": "x",
        "num_rollout": 1,
        "rollout_batch_size": 8,
    }
    first = rocm_rl.make_plan(**job, reward=len, tools=[add], target="cpu")
    config = config_of(first, tmp_path / "run")
    assert "reward=" in config.read_text()
    with pytest.raises(UsageError, match=r"(?s)give --custom-rm-path.*give --tools"):
        replan(config)
    again = rocm_rl.make_plan(config=config, reward=len, tools=[add], target="cpu")
    assert again.runs[0].settings.reward == first.runs[0].settings.reward


def test_the_keys_of_a_custom_config_are_folded_in(tmp_path):
    (tmp_path / "reward.py").write_text("def score(args, sample): return args.bonus")
    (tmp_path / "extra.yaml").write_text("bonus: 2\nlr: 0.5")
    first = jobs.plan("--custom-rm-path reward.py:score --custom-config-path extra.yaml")
    config = config_of(first, tmp_path / "run")
    (tmp_path / "extra.yaml").unlink()
    flags = plugin_flags.parse(with_job_files(["--config", str(config)]))
    assert flags["custom_args"] == {"bonus": 2}
    assert flags["lr"] == 0.5


def test_an_earlier_run_keeps_its_config(tmp_path):
    config_of(jobs.plan("--seed 1"), tmp_path / "run")
    config = config_of(jobs.plan("--seed 2"), tmp_path / "run")
    assert "seed: 2" in config.read_text()
    assert "seed: 1" in (tmp_path / "run/earlier/1/config.yaml").read_text()


@pytest.mark.parametrize("is_copy_of_ours", [False, True])
def test_the_users_own_config_in_the_run_folder_stays(is_copy_of_ours, tmp_path):
    text = config_of(jobs.plan(), tmp_path / "other").read_text() if is_copy_of_ours else "lr: 1\n"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(text)
    for seed in (1, 2):
        config = config_of(jobs.plan(f"--seed {seed}"), tmp_path / "run")
    assert config.read_text() == text
    assert "seed: 2" in (tmp_path / "run/config.resolved.yaml").read_text()
    assert "seed: 1" in (tmp_path / "run/earlier/1/config.resolved.yaml").read_text()


def test_infinity_stays_a_number(tmp_path):
    flags = flag_io.parse(["--clip-grad=inf", '--custom-args={"floor": -Infinity, "a": ".inf"}'])
    (tmp_path / "job.yaml").write_text(job_file_text(flags, {}))
    assert flag_io.parse(with_job_files(["--config", "job.yaml"])) == flags


@pytest.mark.parametrize("word", ["SERVICE=private-1", '{"env":{"SERVICE":"private-1"}}'])
def test_what_the_stored_command_hides_in_an_engine_flag_is_not_written(word):
    flags = flag_io.parse(["--sglang-model-loader-extra-config", word])
    assert "private-1" not in job_file_text(flags, {})
