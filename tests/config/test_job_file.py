"""A job file, as people type it, gives the flags that they meant, or a message with the line."""

import json
import shlex
from pathlib import Path

import pytest

from rocm_rl.config import plugin_flags
from rocm_rl.config.errors import UsageError
from rocm_rl.config.job_file.reading import END_OF_DEFAULTS, with_job_files


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("DATA", "/my data")
    monkeypatch.delenv("UNSET", raising=False)


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def flags_of(content, command="--config job.yaml"):
    write("job.yaml", content)
    return plugin_flags.parse(with_job_files(shlex.split(command)))


# Each file, with the command line that means the same.
SAME = [
    ("num-rollout: 3", "--num-rollout 3"),
    ("--num-rollout: 3", "--num-rollout 3"),
    ("NUM_ROLLOUT: '3'\nLr: 1E-6", "--num-rollout 3 --lr 1e-6"),
    ("num_rollout: 1e3\nseed: 1_000\nlr: .5", "--num-rollout 1000 --seed 1000 --lr 0.5"),
    ("max_seq_len: 9\nasync_: true", "--rollout-max-context-len 9 --async"),
    ("colocate: yes\nuse_tis: OFF\nuse_rs: 'true'", "--colocate --no-use-tis --use-rs"),
    ("colocate: 1\nno_rope_fusion: true", "--colocate --no-rope-fusion"),
    ("no_rope_fusion: false", "--rope-fusion"),
    ("rehearse: true\nfull: false\nbf16: on", "--rehearse --bf16"),
    ("rm_type: DAPO\nwandb_group: DAPO", "--rm-type dapo --wandb-group DAPO"),
    ("save: false", "--no-save"),
    ("no_save: true", "--no-save"),
    ("save: true", "--save {run_dir}/checkpoints"),
    ("load: null\nsave: ~\nref_load: None\nlr:\ntools: []\ncolocate: null", ""),
    ("", ""),
    ("---\n# nothing yet\n", ""),
    ("label_key: no\nwandb_group: 010", "--label-key no --wandb-group 010"),
    ("wandb_group: 2024-13-45\nwandb_team: 1.10", "--wandb-group 2024-13-45 --wandb-team 1.10"),
    ("ray_address: 10:30", "--ray-address 10:30"),
    (
        "eval_prompt_prefix: '--say \\boxed{} ${N}$ '",
        "'--eval-prompt-prefix=--say \\boxed{} ${N}$ '",
    ),
    ("eval_prompt_prefix: |\n  a\n  é\n", "--eval-prompt-prefix 'a\né\n'"),
    ("rollout_stop: The end", "--rollout-stop 'The end'"),
    ("rollout_stop:\n- no\n- '---'\n- 1.0", "--rollout-stop no --- 1.0"),
    ("rollout_stop_token_ids: [1, 2]", "--rollout-stop-token-ids 1 2"),
    ("target_modules: q_proj v_proj", "--target-modules q_proj v_proj"),
    ("eval_prompt_data: a x b y", "--eval-prompt-data a x b y"),
    ("eval_prompt_data: {2024: x, b: y}", "--eval-prompt-data 2024 x b y"),
    ("eval_prompt_data: [[a, x], b: y]", "--eval-prompt-data a x b y"),
    ("resource: {actor: [1, 4]}", """--resource '{"actor": [1, 4]}'"""),
    ("""resource: '{"actor": [1, 4]}'""", """--resource '{"actor": [1, 4]}'"""),
    (
        "custom_args:\n  a: {lr: 1e-6, b: no, c: 'no', d: null, e: 010, f: [1, 2024-01-01]}",
        """--custom-args '{"a": {"lr": 1e-6, "b": false, "c": "no", "d": null, "e": "010",
        "f": [1, "2024-01-01"]}}'""",
    ),
    ("train_env_vars: {A: off, B: 1.10}", """--train-env-vars '{"A": "off", "B": "1.10"}'"""),
    ("sglang_a: true\nsglang_b: false\nsglang_c: 1 2", "--sglang-a --sglang-c 1 2"),
    ("sglang_a: [1, 2]\nsglang_b: {x: 1}", """--sglang-a 1 2 --sglang-b '{"x": 1}'"""),
    ("swiglu: true\nnum_layers: 36\nno_bias_swiglu_fusion: false", "--swiglu --num-layers 36"),
    ("save: ~/ck\nload: $DATA/ck", "--save /home/ada/ck --load '/my data/ck'"),
    ("eval_prompt_data: a ${DATA}/x", "--eval-prompt-data a '/my data/x'"),
    ("save: ${oc.env:UNSET,/tmp}/ck\nwandb_group: $${A}", "--save /tmp/ck --wandb-group '${A}'"),
    ("save: &place ck\nload: *place", "--save ck --load ck"),
    ("<<: {lr: 1, seed: 2}\nlr: 3", "--lr 3 --seed 2"),
    ('{"lr": 1e-06, "colocate": true, "load": null}', "--lr 1e-6 --colocate"),
    ("\ufefflr: 1\r\nseed: 2\r\n", "--lr 1 --seed 2"),
    ("lr: 1\r\n".encode("utf-16"), "--lr 1"),
]


@pytest.mark.parametrize(("content", "command"), SAME)
def test_a_file_means_what_its_command_line_does(content, command):
    assert flags_of(content) == plugin_flags.parse(shlex.split(command))


# Each mistake is on the file's second line.
MISTAKES = [
    ("num_rolout: 3", "The nearest is num_rollout"),
    ("learning_rate: 1", "The nearest is lr"),
    ("defaults: [ppo_trainer, _self_]", "verl"),
    ("colocat: false", "The nearest is colocate"),
    ("seed: 2", "seed is set on line 1 already"),
    ("--SEED: 2", "seed on line 1 sets the same"),
    ("lr: fast", "--lr 'fast'.*number"),
    ("lr: 0,5", "--lr '0,5'"),
    ("lr: [1, 2]", "a single value, got a list"),
    ("num_rollout: 2.5", "integer"),
    ("colocate: maybe", "true or false"),
    ("colocate:", "true or false"),
    ("load: false", "expected a path"),
    ("optimizer: {lr: 1}", "Put lr at the top level"),
    ("rollout:\n  num_rollout: 1", "Put num_rollout at the top level"),
    ("\tlr: 1", "no tabs"),
    ("lr:\xa01\nsave: x", "no-break space"),
    ("lr:\t1", "no tabs"),
    ("lr=1\nsave: x", "`key: value`"),
    ("--lr 1\nsave: x", "`key: value`"),
    ("  lr: 1", "indentation"),
    ("tools: [a, b\nlr: 1", "Close the brackets"),
    ("save: {run_dir}/checkpoints", "quotes"),
    ('eval_prompt_prefix: "in \\boxed{}"', "single quotes"),
    ("save: !ENV HOME", "unknown tag"),
    ("save: ${UNSET}/ck", "variable UNSET is not set"),
    ("save: ck/${wandb_project}", "cannot refer to another key"),
    ("wandb_key: HIDDEN", "a secret that was not stored"),
    ("rm_url: https://HIDDEN@judge.invalid/", "a secret that was not stored"),
    ("custom_rm_path: ???", "give --custom-rm-path"),
    ("config: other.yaml", "Give --config once for each"),
    ("loss_type: custom_loss", "A loss of your own"),
    ("no_load_optim: true", "always resumes the whole state"),
    ("sglang_a: [x, --colocate]", "would be read as a flag"),
    ("eval_prompt_data: [{name: a, path: x}]", "NAME: FILE"),
    ("actor_rollout_ref:\n  rollout: {n: 5}\ntrainer: {a: '${b.c}'}", "verl.*from-verl.md"),
    ("data:\n  train_files: x", "verl"),
    ("data.train_files: x", "verl"),
]


@pytest.mark.parametrize(("content", "cause"), MISTAKES)
def test_a_mistake_is_named_with_its_line(content, cause):
    with pytest.raises(UsageError, match=rf"^--config job.yaml.* line 2: .*{cause}"):
        flags_of(f"seed: 1\n{content}\n")


def test_all_wrong_keys_are_reported_together():
    with pytest.raises(UsageError, match=r"(?s)3 reasons.*line 1.*line 3.*line 4"):
        flags_of("lr: fast\nsave: ck\nno_save: true\nsed: 1")


def test_a_syntax_error_does_not_quote_a_secret():
    with pytest.raises(UsageError, match="line 1") as error:
        flags_of("wandb_key: 'a8f3b2c9d1e7")
    assert "a8f3b2" not in str(error.value)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--config", "takes a YAML file"),
        ("job.yaml", "give --config job.yaml"),
        ("--config --lr 1", "takes a"),
        ("--config=x", "cannot read"),
    ],
)
def test_the_option_needs_a_file(command, cause):
    with pytest.raises(UsageError, match=cause):
        flags_of("", command)


def test_flags_override_files_which_override_a_launcher():
    write("later.yaml", "seed: 3\nlr: 3")
    content = "seed: 2\nlr: 2\ngamma: 0.2\nrehearse: true\ncolocate: true\nsave: ${UNSET}"
    command = f"--gamma 0.1 --num-rollout 1 --lr 1 {END_OF_DEFAULTS} "
    command += "--lr 4 --full --config job.yaml --config=later.yaml --no-colocate --no-save"
    assert flags_of(content, command) == {
        "num_rollout": 1,
        "gamma": 0.2,
        "seed": 3,
        "lr": 4,
        "scale": "full",
        "colocate": False,
        "save": False,
    }


def test_an_input_is_looked_for_here_and_then_beside_the_file(tmp_path):
    (tmp_path / "jobs/ck").mkdir(parents=True)
    for name in ("both.jsonl", "jobs/both.jsonl", "jobs/beside.jsonl"):
        write(name, "")
    content = {
        "prompt_data": "beside.jsonl@[:5]",
        "eval_prompt_data": ["beside.jsonl", "both.jsonl"],
        "hf_checkpoint": "Qwen/Qwen3-4B",
        "save": "ck",
    }
    write("jobs/job.yaml", json.dumps(content))
    expected = content | {"prompt_data": f"{tmp_path}/jobs/beside.jsonl@[:5]"}
    assert flags_of("", "--config jobs/job.yaml") == expected


def test_a_key_may_be_a_flag_that_a_plug_in_adds():
    write(
        "plugin.py",
        "def generate(args, sample, params): pass\n"
        "generate.add_arguments = lambda parser: parser.add_argument('--top-K', type=int)",
    )
    plugin = "custom_generate_function_path: plugin.py:generate"
    assert flags_of(f"top_K: 3\n{plugin}")["custom_args"] == {"top_K": 3}
    with pytest.raises(UsageError, match="line 1: depth: no such flag"):
        flags_of(f"depth: 3\n{plugin}")
