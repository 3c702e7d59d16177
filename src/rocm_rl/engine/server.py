"""Run an SGLang server as a child process, on a loopback port and with an API key of its own."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import TextIO

import tenacity

from rocm_rl.config import secrets
from rocm_rl.config.errors import EngineDied, RunError
from rocm_rl.config.flags import split
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.engine import ports
from rocm_rl.engine.compat import api_key
from rocm_rl.engine.model_folder import folder_for_sglang
from rocm_rl.rocm.health import no_proxy_with_loopback
from rocm_rl.rocm.sglang_versions import PATCHED_SERVER_MODULE

NOTE_PREFIX = "rocm-rl note: "  # marks a line of the server's output that is meant for the user
INIT_METHOD_VARIABLE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
ERROR_LINE = re.compile(r"Error:|error:|Exception:|ERROR:")
HEALTH_POLL_SECONDS = 0.2
HEALTH_TIMEOUT_SECONDS = 60
STATUS_INTERVAL_SECONDS = 60
RANK_PORT_OFFSET = 20000  # from a claimed port to the one that SGLang gets for its ranks

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def _die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


async def _is_healthy(url: str) -> bool:
    import aiohttp  # it is slow to import, and commands that start no server import this module

    timeout = aiohttp.ClientTimeout(total=HEALTH_TIMEOUT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=False) as session,
            session.get(f"{url}/health") as response,
        ):
            return response.status == 200
    except (aiohttp.ClientError, asyncio.TimeoutError, OSError):
        return False


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a server meet."""

    address: str
    store_port: int
    # Under data-parallel attention, SGLang on several nodes uses the few ports after this one.
    base_port: int


class ServerProcess:
    """An SGLang server that has been started. The launch that owns it ends the process."""

    def __init__(
        self,
        module: str,
        model: Path,
        args: list[str],
        scratch: Path,
        env: dict[str, str] | None = None,
        log: TextIO | None = None,
        port: int = 0,
        is_public: bool = False,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """Run `python -m module`, and copy its output to `log` or else to our standard output.

        Without a `port`, a free one is chosen. A public server needs its key only on the routes
        that change it. A server that follows one on another node gets that one's `rendezvous`.
        """
        self.key = f"k{token_hex(24)}"
        secrets.remember_secrets([self.key])  # SGLang logs all its arguments
        claimed_port, self._port_claim = ports.claim_port()
        if port:
            ports.require_free_port(port)
        else:
            port = claimed_port
        self.url = f"http://127.0.0.1:{port}"

        scratch.mkdir(mode=0o700, exist_ok=True)  # it exists only on the driver's node
        private_folder = Path(tempfile.mkdtemp(dir=scratch))
        model = folder_for_sglang(model, private_folder)
        # The key goes into a file, because any user can read a command line.
        key_file = private_folder / "key.yaml"
        api_key.write_key_file(key_file, self.key, is_public)
        if module == "sglang.launch_server":
            module = PATCHED_SERVER_MODULE  # it installs the key's guard, and then runs that module

        command = [sys.executable, "-m", module, "--model-path", str(model)]
        command += ["--host", "127.0.0.1", "--port", str(port), "--config", str(key_file)]
        # This port is not used, but SGLang would bind every interface to look for one.
        command += ["--nccl-port", str(claimed_port + RANK_PORT_OFFSET)]
        command += args

        flags = ServerFlags(dict(split(args)))
        self.rendezvous = rendezvous or self._open_rendezvous(flags, claimed_port)
        if self.rendezvous and flags.nodes > 1:
            address = f"{self.rendezvous.address}:{self.rendezvous.base_port}"
            command += ["--dist-init-addr", address]

        server_env = os.environ | (env or {}) | self._rendezvous_env(private_folder)
        server_env["PYTHONFAULTHANDLER"] = "1"
        server_env[api_key.KEY_FILE_VARIABLE] = str(key_file)
        no_proxy = no_proxy_with_loopback(server_env)  # the server calls itself to warm up
        server_env.update(no_proxy=no_proxy, NO_PROXY=no_proxy)

        self.process = subprocess.Popen(
            command,
            env=server_env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            preexec_fn=_die_with_parent,  # it must not outlive its actor
            start_new_session=True,  # Ctrl-C is for the driver, which stops everything in order
        )

        self.batches_logged = 0  # the scheduler logs one every few dozen steps
        self.notes: list[str] = []
        self._log = log
        self._cause_of_kill: str | None = None
        self._last_lines: deque[str] = deque(maxlen=200)
        self._output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._output_reader.start()

    def _open_rendezvous(self, flags: ServerFlags, claimed_port: int) -> Rendezvous | None:
        """Open a store for several ranks. SGLang's own would listen on every interface."""
        if flags.tp == 1:
            return None

        from rocm_rl.cluster.compat.torch_groups import open_store  # it imports torch

        address = "127.0.0.1"
        if flags.nodes > 1:
            address = os.environ.get("SGLANG_HOST_IP", address)  # an actor sets it to its node's
        self._store = open_store(address)
        return Rendezvous(address, self._store.port, base_port=claimed_port + RANK_PORT_OFFSET)

    def _rendezvous_env(self, private_folder: Path) -> dict[str, str]:
        """Say where the server's ranks meet."""
        if not self.rendezvous:
            return {INIT_METHOD_VARIABLE: f"file://{private_folder}/ranks"}
        # AITER's all-reduce needs a TCP store. As under torchrun, every rank is a client of ours.
        return {
            INIT_METHOD_VARIABLE: f"tcp://{self.rendezvous.address}:{self.rendezvous.store_port}",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
        }

    def _read_output(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            masked_line = secrets.redact_text(line).rstrip()
            self._last_lines.append(masked_line)
            if " batch, #" in line or " batch. #" in line:
                self.batches_logged += 1
            if NOTE_PREFIX in line:
                _, _, note = line.partition(NOTE_PREFIX)
                self.notes.append(note.strip())
            if "error while attempting to bind" in line:
                self.process.kill()  # it would run for ever without a port
            # The log may have been closed, or its disk may be full.
            with contextlib.suppress(ValueError, OSError):
                print(masked_line, file=self._log, flush=True)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def kill(self, cause: str) -> None:
        """End the server, unless it has ended by itself. `died` then reports this cause."""
        if self.is_running():
            self._cause_of_kill = cause
            self.process.kill()

    def wait_until_ready(
        self, seconds: float = 3600, on_status: Callable[[str], None] = lambda line: None
    ) -> None:
        """Wait until the server answers. Once a minute, `on_status` gets its last line."""
        last_told = 0.0

        def tell_latest_line(polling: tenacity.RetryCallState) -> None:
            nonlocal last_told
            elapsed = polling.seconds_since_start or 0.0
            if elapsed > last_told + STATUS_INTERVAL_SECONDS:
                last_told = elapsed
                on_status(self._last_lines[-1] if self._last_lines else "no output yet")

        poll = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda is_ready: not is_ready),
            wait=tenacity.wait_fixed(HEALTH_POLL_SECONDS),
            stop=tenacity.stop_after_delay(seconds),
            before_sleep=tell_latest_line,
        )
        try:
            poll(self._is_ready)
        except tenacity.RetryError:
            raise RunError(f"SGLang was not ready after {seconds:.0f} s.") from None
        self._last_lines.clear()  # errors that it has survived are not the cause of a later death

    def _is_ready(self) -> bool:
        if not self.is_running():
            raise self.died("while starting")
        return asyncio.run(_is_healthy(self.url))

    def died(self, when: str) -> RunError:
        """Return the error that reports the server's death, with its most likely cause."""
        self._output_reader.join(2)
        lines = list(self._last_lines)
        errors = []
        for line in lines:
            if ERROR_LINE.search(line) and "Ignore import error" not in line:
                errors.append(line.strip())

        status = self.process.poll()
        if self._cause_of_kill:
            cause = self._cause_of_kill
        elif errors:
            cause = errors[-1]
        elif status is not None and status < 0:
            cause = f"it was ended by signal {-status} ({signal.strsignal(-status)})."
        elif lines:
            cause = lines[-1]
        else:
            cause = "no output"
        return EngineDied(f"SGLang died {when}: {cause[:500]}")
