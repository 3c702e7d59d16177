"""The scripts that the forecast's tests share, loaded as modules."""

import runpy
from types import SimpleNamespace

from tests import jobs


def load(name):
    return SimpleNamespace(**runpy.run_path(str(jobs.ROOT / "scripts" / f"{name}.py")))
