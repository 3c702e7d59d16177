"""Sessions run in .venv, which is built when needed, or in the Python of ROCM_RL_PYTHON."""

import os
import shutil
import tempfile
from itertools import takewhile
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "unit"]
# Each file of tests/gpu is a part: test_fast_engine.py is `fast-engine`.
GPU_PARTS = {
    file.stem.removeprefix("test_").replace("_", "-"): str(file.relative_to(ROOT))
    for file in sorted(ROOT.glob("tests/gpu/test_*.py"))
}


def run(session: nox.Session, tool: str, *args: str) -> None:
    python = os.environ.get("ROCM_RL_PYTHON")
    if not python:
        session.run("bash", str(ROOT / "scripts/setup.sh"), log=False)
        session.run(str(ROOT / ".venv/bin" / tool), *args)
        return
    command = {"python": [python], "rocm-rl": [python, "-m", "rocm_rl"]}.get(tool, [tool])
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    session.run(*command, *args, env={"PYTHONPATH": path})


def run_tests(session: nox.Session, kind: str) -> None:
    """Run one kind of test, from every package's folder. tests/conftest.py lists the kinds."""
    run(session, "python", "-m", "pytest", "--kind", kind, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff, shellcheck, and the layers between packages."""
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    run(
        session,
        "shellcheck",
        "-x",
        ".ci/run",
        *map(str, [*Path("amd").glob("*.sh"), *Path("scripts").glob("*.sh")]),
    )
    run(session, "hadolint", "docker/Dockerfile.rocm")
    run(session, "lint-imports", "--no-cache")
    if shutil.which("actionlint"):
        session.run("actionlint")
    else:
        session.warn("actionlint is not installed, so the workflows were not checked")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy on the source."""
    run(session, "mypy")


@nox.session
def unit(session: nox.Session) -> None:
    """Tests that take seconds."""
    run_tests(session, "unit")


@nox.session
def integration(session: nox.Session) -> None:
    """Real Ray, Megatron-Core and SGLang on miniatures."""
    run_tests(session, "integration")


@nox.session
def layouts(session: nox.Session) -> None:
    """Each model family against transformers, and each parallel layout against one process."""
    run_tests(session, "layouts")


@nox.session
def amd_kernels(session: nox.Session) -> None:
    """Each kernel against its plain version, and compiled for gfx942 and gfx950."""
    run_tests(session, "amd_kernels")


@nox.session
def loops(session: nox.Session) -> None:
    """Real runs of the streaming loops, of the Python interface, and on releases' files."""
    run_tests(session, "loops")


@nox.session
def agents(session: nox.Session) -> None:
    """Real runs of the examples of agents, of the other plug-ins, and of the debugging modes."""
    run_tests(session, "agent_runs")


@nox.session
def lora(session: nox.Session) -> None:
    """LoRA against PEFT and in SGLang; real runs of SFT, `rocm-rl serve` and distillation."""
    run_tests(session, "lora")


@nox.session
def chaos(session: nox.Session) -> None:
    """Real runs that hang, are killed, fill their disk, or span two nodes."""
    run_tests(session, "chaos")


@nox.session
def explain(session: nox.Session) -> None:
    """Parity, the gradient check, SGLang's patches, eval and bench, with injected bugs."""
    run_tests(session, "explain")


@nox.session
def frameworks(session: nox.Session) -> None:
    """Real agent SDKs, OpenEnv, MCP and W&B, in an environment that is layered on .venv."""
    session.run("bash", str(ROOT / "scripts/setup_frameworks.sh"), log=False)
    python = str(ROOT / ".nox/frameworks/bin/python")
    session.run(python, "-m", "pytest", "--kind", "frameworks", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """All that needs one GPU, of any kind.

    `-- NAME` selects a part or a suite; other arguments go to pytest.
    """
    names = list(takewhile(lambda word: not word.startswith("-"), session.posargs))
    session.env["ROCM_RL_REQUIRE_GPU"] = "1"
    tests = [
        GPU_PARTS.get(name, f"{GPU_PARTS['suites']}::test_suite[{name}]")
        for name in names or GPU_PARTS
    ]
    run(session, "python", "-m", "pytest", *tests, *session.posargs[len(names) :])


@nox.session
def e2e_rocm(session: nox.Session) -> None:
    """The training suites: at full scale on an AMD node, rehearsed elsewhere. `-- NAME` selects."""
    run(session, "rocm-rl", "suite", "run", *session.posargs, "--platform", "rocm")


@nox.session
def nightly_rocm(session: nox.Session) -> None:
    """Serving accuracy, then speed: this AMD node's jobs, or one rehearsed. `-- JOB` selects."""
    run(session, "rocm-rl", "suite", "nightly", *session.posargs)


@nox.session(venv_backend="venv")
def wheel(session: nox.Session) -> None:
    """A wheel, installed with nothing but what it asks for, trains outside the checkout.

    `-- FLAGS` go to the demo.
    """
    with tempfile.TemporaryDirectory() as folder:
        source = Path(
            folder, "source"
        )  # a copy, since setuptools would reuse what an earlier build left
        shutil.copytree(
            ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
        )
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        session.run(
            "python",
            "-m",
            "pip",
            "wheel",
            "--quiet",
            "--no-deps",
            "--wheel-dir",
            folder,
            str(source),
        )
        session.install(
            "--constraint", "src/rocm_rl/lock.txt", str(next(Path(folder).glob("*.whl")))
        )
        session.run(
            "python", "-m", "pip", "uninstall", "--quiet", "--yes", "triton"
        )  # only some torch builds bring it
        shutil.rmtree(source)
        with session.chdir(folder):
            session.run("rocm-rl", "demo", *(session.posargs or ["--num-rollout", "2"]))


@nox.session(python="3.10", venv_backend="venv", reuse_venv=True)
def image_stack(session: nox.Session) -> None:
    """A rehearsal on the Docker image's Python, SGLang, Ray and transformers.

    Opt-in: it installs 7 GB.
    """
    session.install("--no-deps", "-r", "scripts/lock-image.txt")
    session.install("--no-deps", "--no-build-isolation", "--editable", ".")
    parser_tests = "tests/engine/integration/test_sglang_parser.py"
    session.run("python", "-m", "pytest", parser_tests, "-k", "0.5.17")  # 1.0.1 has no 3.10 wheel
    abort_tests = ("tests/engine/loops/test_retraction.py", "tests/run/loops/test_moves.py")
    session.run("python", "-m", "pytest", *abort_tests)
    fault_tests = (
        "tests/engine/loops/test_state_cache.py",
        "tests/engine/loops/test_stop_tokens.py",
    )
    session.run("python", "-m", "pytest", *fault_tests, "tests/images/test_engines.py")
    session.run("rocm-rl", "suite", "run", *(session.posargs or ["qwen3-4b-smoke"]), "--rehearse")


@nox.session
def e2e_cuda(session: nox.Session) -> None:
    """The same suites for NVIDIA GPUs, with none of the ROCm changes."""
    run(session, "rocm-rl", "suite", "run", *session.posargs, "--platform", "cuda")
