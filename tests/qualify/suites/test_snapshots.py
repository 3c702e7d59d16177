"""What each suite would run. `UPDATE_SNAPSHOTS=1` rewrites the files, to be read in the diff."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

from rocm_rl.cli import main
from rocm_rl.qualify.suites.registry import all_suites

UPDATE = os.environ.get("UPDATE_SNAPSHOTS")
# It changes with every refit and with the host's kernel trials. tests/plan/forecast checks it.
FORECAST = re.compile(r"\nForecast\n(  .*\n)+")
TARGETS = ("mi300x", "mi355x", "h100")
CASES = [
    (name, target)
    for name, suite in all_suites().items()
    if suite.kind == "training"
    for target in TARGETS
]
CASES += [
    (name, suite.server.target)
    for name, suite in all_suites().items()
    if suite.kind != "training" and "51" in name
]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_the_plan_is_as_recorded(name, target, capsys):
    with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
        assert main(["plan", "--suite", name, "--target", f"{target}:8"]) == 0
    shown, snapshot = (
        capsys.readouterr().out,
        Path(__file__).parent / "snapshots" / f"{name}.{target}.txt",
    )
    shown = FORECAST.sub("", shown)
    if UPDATE:
        snapshot.write_text(shown)
    assert shown == snapshot.read_text()
    assert ("HIP_" in shown) == (target != "h100")
