"""`rocm_rl.train` and `rocm_rl.make_plan`."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rocm_rl.algorithms.base import Algorithm
from rocm_rl.api.keywords import algorithm_file, command_line, prompt_file
from rocm_rl.api.messages import REMOTE_REWARD
from rocm_rl.api.parent import run_in_child
from rocm_rl.config import flags as flag_io
from rocm_rl.errors import UsageError
from rocm_rl.plan import build
from rocm_rl.plan.model import Plan
from rocm_rl.report.run_folder import RunFolder, new_run_dir, stored_rows
from rocm_rl.rewards.function import RewardFunction
from rocm_rl.rocm.detect import detect_host
from rocm_rl.rocm.host import target_host

PathLike = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. result.json in `run_dir` has the rest."""

    status: Literal["passed", "failed"]
    run_dir: Path
    error: str | None
    warnings: list[str]
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl


def _flags(keywords: dict[str, Any], reward: Any, algorithm: Any) -> list[str]:
    """The keywords as flags, checked. Files for the rows and the algorithm are not written yet."""
    if reward is not None and not callable(reward):
        raise UsageError("reward= takes a function. A built-in rule goes to rm_type=, and a path to custom_rm_path=.")
    for name, given, flag in (("reward", reward, "custom_rm_path"), ("algorithm", algorithm, "custom_algorithm_path")):
        if given is not None and keywords.get(flag):
            raise UsageError(f"Give {name}= or {flag}=, and not both.")
    argv = command_line(keywords | ({"custom_rm_path": REMOTE_REWARD} if reward is not None else {}))
    flag_io.to_settings(flag_io.parse(argv) | {"prompt_data": ""})
    return argv


def _file_flags(prompt_data: PathLike | Rows, algorithm: Any, folder: Path) -> list[str]:
    files = {"prompt_data": prompt_file(prompt_data, folder)}
    if algorithm is not None:
        files["custom_algorithm_path"] = algorithm_file(algorithm, folder)
    return command_line(files)


def train(
    *,
    hf_checkpoint: PathLike,
    prompt_data: PathLike | Rows,
    reward: Callable[..., Any] | None = None,
    algorithm: Algorithm | type[Algorithm] | None = None,
    run_dir: PathLike | None = None,
    **flags: Any,
) -> TrainResult:
    """Run a job, as `rocm-rl train` does, and wait for its end.

    Args:
        hf_checkpoint: a Hugging Face folder or hub id.
        prompt_data: a file, or rows such as `{"prompt": "2 + 2?", "label": "4"}`.
        reward: a function of `(sample)` or `(args, sample)`, plain or async. It returns a number, or a dictionary with
            the number under `score`. It runs in this process.
        algorithm: a subclass of `Algorithm`, or an instance. It is copied to the job's processes.
        run_dir: where the run's files go. By default, a new folder under runs/.
        flags: any flag of `rocm-rl train`, as in `num_rollout=2`, `rehearse=True` or `async_=True`.

    Raises:
        UsageError: an argument or an input file is wrong.
        RunError: the job cannot start on this host. One that fails later returns, with the status `failed`.
    """
    launch = command_line({name: flags.pop(name, None) for name in ("rehearse_for", "target")})
    argv = _flags({"hf_checkpoint": hf_checkpoint, **flags}, reward, algorithm)
    function = None if reward is None else RewardFunction(reward, "reward=")
    folder = Path(run_dir).absolute() if run_dir else new_run_dir(Path(hf_checkpoint).name, create=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        inputs = Path(tempfile.mkdtemp(prefix="inputs-", dir=folder))  # every node can read the run folder
        argv += _file_flags(prompt_data, algorithm, inputs)
        if not any(inputs.iterdir()):
            inputs.rmdir()
        result = run_in_child([*argv, *launch, "--run-dir", str(folder)], function)
    finally:
        if function:
            function.close()
    if result.exit_status == UsageError.exit_status:
        raise UsageError(result.error)
    metrics = list(stored_rows(RunFolder(folder).metrics))
    return TrainResult(result.status, folder, result.error, result.warnings, metrics)


def make_plan(
    *,
    hf_checkpoint: PathLike,
    prompt_data: PathLike | Rows,
    reward: Callable[..., Any] | None = None,
    algorithm: Algorithm | type[Algorithm] | None = None,
    target: str | None = None,
    **flags: Any,
) -> Plan:
    """Plan the job that `train` would run with these arguments, and start nothing.

    `target` is a machine such as "mi355x:8"; by default it is this host. The plan's attributes are the keys of
    `rocm-rl plan --json`, and `plan.blocking` lists the faults with which it cannot run.
    """
    flags.pop("run_dir", None)
    meant_for = flags.pop("rehearse_for", None)
    argv = _flags({"hf_checkpoint": hf_checkpoint, **flags}, reward, algorithm)
    host = target_host(target) if target else detect_host()
    with tempfile.TemporaryDirectory() as folder:
        argv += _file_flags(prompt_data, algorithm, Path(folder))
        return build.make_plan(argv, host, rehearse_for=target_host(meant_for) if meant_for else None)
