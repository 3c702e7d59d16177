"""A serving run's figures as rows of text, headings first."""

from typing import Any

BENCH = {
    "batch_size": "batch size",
    "input_len": "input len",
    "latency": "latency (s)",
    "input_throughput": "input throughput (tok/s)",
    "output_throughput": "output throughput (tok/s)",
    "itl_ms": "ITL (ms)",
}


def _cell(value: float | None, digits: int = 2) -> str:
    return "n/a" if value is None else str(value) if isinstance(value, int) else f"{value:.{digits}f}"


def bench_table(rows: list[dict[str, Any]]) -> list[list[str]]:
    def against_history(row: dict[str, Any]) -> str:
        return f"{row['slower']:.0%} slower" if row.get("slower") else ""

    return [
        [*BENCH.values(), ""],
        *([*(_cell(row[name] or None) for name in BENCH), against_history(row)] for row in rows),
    ]


def accuracy_table(scores: dict[str, Any]) -> list[list[str]]:
    interval = " to ".join(_cell(end, 3) for end in scores["interval"] or [None])
    shares = (_cell(scores[name], 3) for name in ("threshold", "strict_accuracy", "invalid"))
    return [
        ["accuracy", "95% interval", "threshold", "strict accuracy", "unreadable", "answered", "errors"],
        [_cell(scores["accuracy"], 3), interval, *shares, str(scores["answered"]), str(scores["errors"])],
    ]
