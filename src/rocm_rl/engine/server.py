"""An SGLang server as a child process, on a free loopback port, with a key made for it."""

import contextlib
import ctypes
import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import httpx
from pydantic_core import from_json

from rocm_rl.errors import EngineDied, RunError

_PRCTL, PR_SET_PDEATHSIG = ctypes.CDLL(None).prctl, 1
PORTS = range(7000, 10000)  # below Ray's workers' ports, and below those that the kernel hands out


def claim_port() -> tuple[int, socket.socket]:
    """A free port, and the claim that keeps our other servers off it while this one starts, which takes minutes.

    A port that the kernel hands out would not do: it may hand the same one to gloo or Ray meanwhile.
    """
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0rocm-rl-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
            return port, claim
        except OSError:
            claim.close()
    raise RunError(f"No port between {PORTS[0]} and {PORTS[-1]} is free.")


class Server:
    """Its output goes to `log`, or to our standard output. Whoever owns the launch ends the process."""

    def __init__(
        self,
        module: str,
        model: Path,
        args: list[str],
        scratch: Path,
        env: dict[str, str] | None = None,
        log: TextIO | None = None,
    ) -> None:
        self._key, (port, self._claim) = secrets.token_urlsafe(24).replace("-", "k"), claim_port()
        self.url, self._log = f"http://127.0.0.1:{port}", log
        scratch.mkdir(mode=0o700, exist_ok=True)  # on another node than the driver's
        private = Path(tempfile.mkdtemp(dir=scratch))
        (private / "key.yaml").write_text(f'admin-api-key: "{self._key}"\n')  # a command line is public
        address = ["--host", "127.0.0.1", "--port", str(port), "--config", str(private / "key.yaml")]
        address += ["--nccl-port", str(port + 20000)]  # unused; looking for one, SGLang would bind every interface
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, "--model-path", str(model), *address, *args],
            # Its ranks meet through a file. Their TCP store would listen on every interface.
            env={
                **os.environ,
                **(env or {}),
                "PYTHONFAULTHANDLER": "1",
                "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{private}/ranks",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=partial(_PRCTL, PR_SET_PDEATHSIG, int(signal.SIGKILL)),  # it must not outlive its actor
            start_new_session=True,  # Ctrl-C is for the driver, which stops everything in order
        )
        self.batches_logged = 0  # its scheduler logs one every few dozen steps
        self._tail: deque[str] = deque(maxlen=200)
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()
        self._client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=None,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # the server drops one after 5 s
            trust_env=False,  # a proxy must never see these requests
        )

    def _copy_output(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self._tail.append(line.replace(self._key, "***").rstrip())  # SGLang logs all its arguments
            self.batches_logged += " batch, #" in line or " batch. #" in line
            if "error while attempting to bind" in line:  # it would go on without a port, for ever
                self.process.kill()
            with contextlib.suppress(ValueError):  # the log has been closed
                print(self._tail[-1], file=self._log, flush=True)

    def died(self, when: str) -> RunError:
        self._copier.join(2)
        errors = [line.strip() for line in list(self._tail) if re.search(r"Error:|error:|Exception:|ERROR:", line)]
        real = [line for line in errors if "Ignore import error" not in line] or list(self._tail) or ["no output"]
        return EngineDied(f"SGLang died {when}: {real[-1][:500]}")

    def wait_until_ready(self, seconds: float = 3600, tell: Callable[[str], None] = lambda line: None) -> None:
        """`tell` gets the server's latest line every minute."""
        deadline, told = time.monotonic() + seconds, time.monotonic()
        while self.process.poll() is None:
            if time.monotonic() > told + 60:
                told = time.monotonic()
                tell(self._tail[-1] if self._tail else "no output yet")
            try:
                if self._client.get("/health", timeout=60).is_success:
                    return
            except httpx.TransportError:
                pass
            if time.monotonic() > deadline:
                raise RunError(f"SGLang was not ready after {seconds:.0f} s.")
            time.sleep(0.2)
        raise self.died("while starting")

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A GET without a body, else a POST."""
        try:
            reply = self._client.get(path) if body is None else self._client.post(path, json=body)
        except httpx.TransportError:
            raise self.died(f"during {path}") from None
        answer = from_json(reply.content) if "json" in reply.headers.get("content-type", "") else reply.text
        if reply.is_server_error:  # its scheduler may just have crashed, in which case the server follows
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
                raise self.died(f"during {path}")
        if not reply.is_success or (isinstance(answer, dict) and answer.get("success") is False):
            raise RunError(f"SGLang refused {path} ({reply.status_code}): {reply.text[:1000]}")
        return answer
