"""One pass over a log of any size: where each known message first appears, and which error came first.

One RE2 automaton looks for everything that has not been seen yet, so Python sees only the few lines that matter.
"""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import re2

from rocm_rl.errors import UsageError

BLOCK = 1 << 22
SHOWN = 1000  # characters on each side of a match
COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
PREFIX = re.compile(r"^\s*(\([\w.:\- ]*(pid=\d+|raylet)[^)]*\)\s*|\[rank\d+\]:\s*)*")  # Ray's and torchrun's

EXCEPTION = r"\b[A-Za-z_.]*(Error|Exception|Interrupt)(\(\w+\))?(:|\r?$)"
ERROR = (
    rf"{EXCEPTION}|\bERROR\b|\bFATAL\b|\b[Ff]atal\b.*\berror|\berror:|\[HIP error\]|HIP (error|failure)|\bKilled\b"
    r"|Memory (access )?[Ff]ault|Segmentation fault|core dumped|Bus error|Assertion .* failed|terminate called"
    r"|caught collective operation timeout|[Ww]atchdog timeout \(|crashed with exit code|[Ss](IGQUIT|igquit)"
    r"|exited with (exit )?code [1-9]|Job .* failed|[Oo]ut of memory|oom-kill"
)
HARMLESS = re.compile(
    r"Ignor(e|ing)|\w*Warning:|[Rr]etry(ing)?\b|[Ff]all(ing)? ?back|metrics (exporter )?agent|Exception ignored"
    r"|^(raise|except|File|return|assert|class)\b|Traceback \(most|hit an exception|\bINFO\b|(?<!NCCL )\bWARNING\b"
    r"|pip's dependency resolver|[Rr]ollout( sample)?: [\[(]|\\boxed\{|<\|im_start\|>|</?think>"  # a model's own words
)
# What other processes say once one has failed. Such a line is the first error only where there is no other.
FOLLOW_ON = re.compile(
    r"ray\.exceptions\.|RayTaskError|ChildFailedError|(?i:sigquit)|terminated unexpectedly|died unexpectedly|\bKilled\b"
    r"|Connection( |)([Cc]losed|[Rr]eset|[Rr]efused|[Aa]borted|Error)|BrokenPipe|EOFError|RemoteDisconnected|HTTPError"
    r"|failed to start|initialization failed|crashed with exit code|(?i:exited with)|Job .* failed|CANCELLED|SIGTERM"
    r"|raised in creation task|KeyboardInterrupt|MaxRetryError|NewConnectionError|The process of .* died"
)
RECOVERED = r"ready to roll|Job .* succeeded|^PASSED "
CHAINED = r"During handling of the above|was the direct cause of"


@dataclass(frozen=True, order=True)
class Line:
    number: int
    text: str


@dataclass
class Scan:
    name: str
    seen: dict[str, Line] = field(default_factory=dict)  # by expression
    error: Line | None = None
    follow_on: Line | None = None
    survived: Line | None = None  # an error before a server came up, or a job passed
    cut_short: bool = False


@lru_cache(64)
def _automaton(expressions: frozenset[str]) -> Any:
    options = re2.Options()
    options.encoding, options.never_capture, options.max_mem = re2.Options.Encoding.LATIN1, True, 32 << 20
    return re2.compile(("(?m)" + "|".join(f"(?:{one})" for one in sorted(expressions))).encode(), options)


def _text_of(stream: Any) -> Iterator[bytes]:
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell redirects
        text = io.TextIOWrapper(stream, "utf-16", errors="replace")
        yield from (chunk.encode() for chunk in iter(lambda: text.read(BLOCK), ""))
    else:
        yield from iter(lambda: stream.read1(BLOCK), b"")


def _blocks(path: Path, scan: Scan) -> Iterator[bytes]:
    """Whole lines without colours. A line longer than a block is cut, with an overlap."""
    pending = bytearray()
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream:
            for chunk in _text_of(stream):
                pending += chunk
                if len(pending) >= BLOCK:
                    end = pending.rfind(b"\n") + 1
                    yield COLOUR.sub(b"", bytes(pending[: end or None]))
                    del pending[: end or -SHOWN]
    except (EOFError, zlib.error, gzip.BadGzipFile):
        scan.cut_short = True
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    yield COLOUR.sub(b"", bytes(pending))


def _around(block: bytes, at: int) -> tuple[str, int]:
    """The line that holds a position, and where it ends."""
    low = max(0, at - SHOWN)
    start = max(low, block.rfind(b"\n", low, at) + 1, block.rfind(b"\r", low, at) + 1)
    end = block.find(b"\n", at, at + SHOWN)
    end = min(len(block), at + SHOWN) if end < 0 else end
    return PREFIX.sub("", block[start:end].decode(errors="replace").lstrip("\ufeff")).strip(), end


def _last(block: bytes, expression: str) -> int:
    """Where the last match ends, or -1."""
    if not _automaton(frozenset([expression])).search(block):
        return -1
    return _automaton(frozenset([f"\\A(?s:.*)(?:{expression})"])).search(block).end()


def _first_sightings(block: bytes, first_line: int, wanted: set[str], scan: Scan) -> None:
    at = 0
    while wanted and (match := _automaton(frozenset(wanted)).search(block, at)):
        text, end = _around(block, match.start())
        line = Line(first_line + block.count(b"\n", 0, match.start()), text)
        found = {one for one in wanted if re.search(one, block[match.start() : end].decode("latin-1"))}
        scan.seen |= dict.fromkeys(found, line)
        wanted -= found
        at = max(end, at + 1)


@lru_cache(4096)
def _is_harmless(text: str) -> bool:
    return bool(HARMLESS.search(text)) and not re.match(rf"(\[[^]]*\]\s*)*{EXCEPTION}", text)


def _first_error(block: bytes, first_line: int, scan: Scan) -> None:
    for match in () if scan.error else _automaton(frozenset([ERROR])).finditer(block):
        text, _ = _around(block, match.start())
        if _is_harmless(text):
            continue
        if not FOLLOW_ON.search(text):
            scan.error = Line(first_line + block.count(b"\n", 0, match.start()), text)
            return
        scan.follow_on = scan.follow_on or Line(first_line + block.count(b"\n", 0, match.start()), text)


def _errors(block: bytes, first_line: int, scan: Scan) -> None:
    if (recovered := _last(block, RECOVERED)) >= 0:
        _first_error(block[:recovered], first_line, scan)
        scan.survived, scan.error, scan.follow_on = scan.error or scan.survived, None, None
        block, first_line = block[recovered:], first_line + block.count(b"\n", 0, recovered)
    _first_error(block, first_line, scan)


def scan_log(path: Path, expressions: Iterable[str], waits: dict[str, str]) -> Scan:
    """`waits` maps a message to what makes it harmless by following it. It is seen only if that never comes."""
    scan, wanted, first_line = Scan(str(path)), {*expressions, CHAINED} - waits.keys(), 1
    for block in _blocks(path, scan):
        _first_sightings(block, first_line, wanted, scan)
        _errors(block, first_line, scan)
        for message, relief in waits.items():
            if (at := _last(block, message)) >= 0:
                scan.seen[message] = Line(first_line + block.count(b"\n", 0, at), _around(block, at - 1)[0])
            if message in scan.seen and _automaton(frozenset([relief])).search(block, max(0, at)):
                del scan.seen[message]
        first_line += block.count(b"\n")
    if scan.follow_on:  # one engine may have died while another came up
        scan.error = scan.error or scan.survived
    return scan
