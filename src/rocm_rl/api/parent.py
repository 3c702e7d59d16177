"""The caller's side of a job: it starts the process, shows its output, and answers its requests for rewards."""

import contextlib
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

from pydantic_core import to_jsonable_python

from rocm_rl.api.messages import RewardReply, RewardRequest
from rocm_rl.errors import RunError
from rocm_rl.report.run_folder import Result
from rocm_rl.report.sample_files import plain
from rocm_rl.rewards.function import RewardFailed, RewardFunction
from rocm_rl.rollout.event_loop import EventLoop

PROGRAM = "import sys; from rocm_rl.api.child import main; main(*sys.argv[1:])"


def _show(output: IO[str]) -> None:
    """Through `print`, which a notebook shows in its cell."""
    for line in output:
        with contextlib.suppress(OSError, ValueError):  # the job must not stall on a closed stream
            print(line, end="", flush=True)


def _portable(value: Any) -> Any:
    """A reward in types that the job's process is sure to know."""
    if isinstance(value, Decimal | Fraction):  # JSON's form of these is text
        return float(value)
    return to_jsonable_python(value, fallback=plain)


async def _answer(request: RewardRequest, reward: RewardFunction, connection: Connection) -> None:
    try:
        reply = RewardReply(request.number, _portable(await reward.call(request.args, request.sample)))
    except RewardFailed as failure:
        reply = RewardReply(request.number, failure=str(failure))
    except ValueError as error:
        reply = RewardReply(request.number, failure=f"The reward cannot be sent to the job: {error}")
    with contextlib.suppress(OSError):  # the job has ended
        connection.send(reply)


def _serve(connection: Connection, reward: RewardFunction | None) -> Result | RunError | None:
    """Returns the job's last message, or None if it died without one."""
    with EventLoop() as loop, contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv()
            if not isinstance(message, RewardRequest):
                return message
            assert reward
            loop.submit(_answer(message, reward, connection))
    return None


def run_in_child(argv: list[str], reward: RewardFunction | None) -> Result:
    ours, theirs = Pipe()
    child = subprocess.Popen(
        [sys.executable, "-c", PROGRAM, str(theirs.fileno()), *argv],
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C comes to us, and we pass it on once
    )
    theirs.close()
    shower = threading.Thread(target=_show, args=(child.stdout,), daemon=True)
    shower.start()
    with ours:
        try:
            last = _serve(ours, reward)
        except BaseException:
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(EOFError, OSError):
                while True:  # it must not block on a full pipe while it cleans up
                    ours.recv_bytes()
            raise
        finally:
            child.wait()
            shower.join(5)
    if not isinstance(last, Result):
        raise last or RunError(f"The job's process ended with status {child.returncode}, and gave no result.")
    return last
