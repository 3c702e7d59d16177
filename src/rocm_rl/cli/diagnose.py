"""rocm-rl diagnose: find the first real error in logs, and name its cause. Exits 0 only for healthy logs."""

import argparse
from pathlib import Path

from rocm_rl.errors import UsageError
from rocm_rl.report.diagnosis_text import diagnosis_text
from rocm_rl.rocm.diagnosis import diagnose

SUFFIXES = {".log", ".out", ".err", ".txt"}


def _logs_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file() and "earlier" not in file.relative_to(path).parts)
    if not (logs := sorted(file for file in files if SUFFIXES & set(file.suffixes))):
        raise UsageError(f"{path} holds no log: no file ends in {', '.join(sorted(SUFFIXES))}.")
    return logs


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl diagnose", description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="plain or gzipped; a folder; - for stdin")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    diagnosis = diagnose([log for path in options.logs for log in _logs_in(path)])
    print(diagnosis.model_dump_json(indent=1) if options.json else diagnosis_text(diagnosis))
    return int(diagnosis.verdict != "healthy")
