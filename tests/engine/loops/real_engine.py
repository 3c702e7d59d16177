"""A real SGLang engine on the CPU, outside a job."""

import importlib.metadata
import os
import signal
from contextlib import contextmanager

import pytest

from rocm_rl.engine.sglang import SglangEngine
from tests import jobs


@contextmanager
def running_engine(flags, scratch, **more_env):
    """Serve the miniature Qwen3 as the plan for these flags would."""
    model = jobs.miniature("qwen3")
    installed = {"sglang": importlib.metadata.version("sglang")}
    run = jobs.plan(flags, model=model, stack=installed).runs[0]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (run.env | run.engine.env[0] | more_env).items():
            patch.setenv(name, value)
        engine = SglangEngine(run, model, seed=0, scratch=scratch)
    try:
        yield engine
    finally:
        os.killpg(engine.server.process.pid, signal.SIGKILL)  # it leads its own process group
