"""rocm-rl diagnose: find the first real error in logs, and name its cause. Exits 0 only for healthy logs."""

import argparse
from pathlib import Path

from rocm_rl.errors import UsageError
from rocm_rl.report.diagnosis_text import diagnosis_text
from rocm_rl.report.run_folder import RunFolder
from rocm_rl.rocm.diagnosis import Diagnosis, diagnose

SUFFIXES = {".log", ".out", ".err", ".txt"}


def _logs_in(path: Path) -> list[Path]:
    """None for the folder of a run that passed: what its logs hold, it has got over."""
    if not path.is_dir():
        return [path]
    if (result := RunFolder(path).result()) and result.status == "passed":
        return []
    if result and (path / "logs/verdict.log").exists():
        return RunFolder(path).telling_logs(result.error or "")
    files = (file for file in path.rglob("*") if file.is_file() and "earlier" not in file.relative_to(path).parts)
    if not (logs := sorted(file for file in files if SUFFIXES & set(file.suffixes))):
        raise UsageError(f"{path} holds no log: no file ends in {', '.join(sorted(SUFFIXES))}.")
    return logs


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl diagnose", description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="plain or gzipped; a folder; - for stdin")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    logs = [log for path in options.logs for log in _logs_in(path)]
    diagnosis = diagnose(logs) if logs else Diagnosis(verdict="healthy")
    print(diagnosis.model_dump_json(indent=1) if options.json else diagnosis_text(diagnosis))
    return int(diagnosis.verdict != "healthy")
