"""An SGLang server as a child process, on a free loopback port, with a key made for it."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import httpx

from rocm_rl.errors import RunError

START_SECONDS = 3600  # a large model loads, compiles and captures graphs for a long time


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """Its output goes to our standard output. Whoever owns the launch ends the process."""

    def __init__(self, module: str, model: Path, args: list[str], scratch: Path) -> None:
        self._key, port = secrets.token_urlsafe(24).replace("-", "k"), free_port()
        private = Path(tempfile.mkdtemp(dir=scratch))
        (private / "key.yaml").write_text(f'admin-api-key: "{self._key}"\n')  # a command line is public
        address = ["--host", "127.0.0.1", "--port", str(port), "--config", str(private / "key.yaml")]
        address += ["--nccl-port", str(free_port())]  # unused; looking for one, SGLang would bind every interface
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, "--model-path", str(model), *address, *args],
            # Its ranks meet through a file. Their TCP store would listen on every interface.
            env={**os.environ, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{private}/ranks"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the driver, which stops everything in order
        )
        self._tail: deque[str] = deque(maxlen=200)
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()
        self._client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy must never see these requests
        )

    def _copy_output(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self._tail.append(line.replace(self._key, "***").rstrip())  # SGLang logs all its arguments
            print(self._tail[-1], flush=True)

    def _died(self, when: str) -> RunError:
        self._copier.join(2)
        errors = [
            line.strip() for line in list(self._tail) if "Error:" in line or "error:" in line or "Exception:" in line
        ]
        real = [line for line in errors if "Ignore import error" not in line] or list(self._tail) or ["no output"]
        return RunError(f"SGLang died {when}: {real[-1][:500]}")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None:
            try:
                if self._client.get("/health", timeout=60).is_success:
                    return
            except httpx.TransportError:
                pass
            if time.monotonic() > deadline:
                raise RunError(f"SGLang was not ready after {START_SECONDS} s.")
            time.sleep(0.2)
        raise self._died("while starting")

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A GET without a body, else a POST."""
        try:
            reply = self._client.get(path) if body is None else self._client.post(path, json=body)
        except httpx.TransportError:
            raise self._died(f"during {path}") from None
        answer = reply.json() if "json" in reply.headers.get("content-type", "") else reply.text
        if not reply.is_success or (isinstance(answer, dict) and answer.get("success") is False):
            raise RunError(f"SGLang refused {path} ({reply.status_code}): {reply.text[:1000]}")
        return answer
