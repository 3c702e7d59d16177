"""Lets plain pytest run the suites, and end as `rocm-rl suite run` does."""

import json
import subprocess
import sys

import pytest

from rocm_rl.report import summary
from rocm_rl.report.run_folder import new_run_dir
from rocm_rl.rocm.detect import detect_host

FOLDER = new_run_dir("e2e")
ROWS = []


@pytest.fixture
def run_suite(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)  # written once, at the end

    def run(suite):
        platform = "cuda" if detect_host().platform == "cuda" else "rocm"
        options = ["--platform", platform, "--run-dir", str(FOLDER), "--json"]
        done = subprocess.run(
            [sys.executable, "-m", "rocm_rl", "suite", "run", suite.name, *options], stdout=subprocess.PIPE
        )
        ROWS.append(summary.Row(**json.loads(done.stdout)[0]))
        return ROWS[-1]

    return run


def pytest_collection_modifyitems(items):
    for item in items:
        if "run_suite" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(4 * 3600))  # at full scale, with downloads


def pytest_terminal_summary(terminalreporter):
    if ROWS:
        summary.publish(ROWS, FOLDER)
        terminalreporter.write_line(f"\n{summary.table(ROWS)}\nResults and junit.xml: {FOLDER}")
