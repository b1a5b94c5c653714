"""The sweep's end of one worker process: starting it, giving it orders, and ending it."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from posx.jobs.plan import Job
from posx.jobs.slots import Slot
from posx.store.folders import Results

# Not multiprocessing, which would run the caller's script again, nor `-m`, which would let a
# user's copy.py in the current folder shadow the standard library's.
_START = "import sys; sys.path[:] = sys.argv[1:]; from posx.jobs.worker import main; main()"
_KILL_SECONDS = 5

Message = dict[str, Any]
Inbox = queue.Queue[tuple["WorkerProcess", Message | None]]  # None when the process has ended


class WorkerProcess:
    """Its first message says whether it can use the slot's device."""

    def __init__(self, slot: Slot, inbox: Inbox) -> None:
        self.slot = slot
        self.started = time.monotonic()
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        if slot.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = slot.gpu
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *filter(None, sys.path), _package_parent()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # the terminal's signals go to the sweep, which passes them on
        )
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()
        self._send({})

    def give(self, jobs: list[Job], results: Results, threads: int) -> None:
        messages = {job.name: job.to_message() for job in jobs}
        self._send({"jobs": messages, "results": str(results.path), "threads": threads})

    def dismiss(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def reap(self, deadline: float) -> str:
        """Wait for it to exit, kill it at the deadline, and say how it ended."""
        with suppress(subprocess.TimeoutExpired):
            return _describe_exit(self._process.wait(max(0, deadline - time.monotonic())))
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a GPU's driver can't die
            self._process.wait(_KILL_SECONDS)
        return "the worker stopped answering"

    def _send(self, order: Message) -> None:
        assert self._process.stdin
        line = json.dumps({"device": self.slot.device, **order})
        with suppress(OSError):  # if it has died, _forward says so
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _forward(self, inbox: Inbox) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # a line cut short by a kill
                    inbox.put((self, json.loads(line)))
        inbox.put((self, None))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with code {code} before the run was done"
    name = signal.Signals(-code).name
    hint = " (out of memory? try fewer --workers)" if name == "SIGKILL" else ""
    return f"the worker was killed by {name}{hint}"


def _package_parent() -> str:
    return str(Path(__file__).resolve().parents[2])
