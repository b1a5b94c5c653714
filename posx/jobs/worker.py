"""A worker process: reads jobs from stdin and writes events to stdout, one JSON value a line.

It first checks its device, and answers `ready` or `unusable`. Each later order is a list of jobs,
and each job gets an `outcome`. It saves and exits when stdin closes, which also happens when the
sweep is killed.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import posx
from posx import devices
from posx.config.plugins import describe_error
from posx.jobs.executor import Executor
from posx.jobs.plan import Job
from posx.jobs.progress import Event
from posx.jobs.signals import Interrupted, StopFlag, stop_on_signals
from posx.jobs.slots import Slot
from posx.store.files import Busy

GRACE_SECONDS = 30
_EVENT_INTERVAL = 0.2
# Slurm warns every process of a job with this signal.
SLURM_WARNING = [signal.SIGUSR2] if hasattr(signal, "SIGUSR2") else []
# Not multiprocessing, which would run the caller's script again, nor `-m`, which would let a
# user's copy.py in the current folder shadow the standard library's.
_START = "import sys; sys.path[:] = sys.argv[1:]; from posx.jobs.worker import main; main()"
_PACKAGE_PARENT = str(Path(posx.__file__).resolve().parent.parent)
_KILL_SECONDS = 5
# For glibc: keep freed tensors, which the next step would fault in again, and use huge pages.
_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TOP_PAD_": str(2**26),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

Message = dict[str, Any]
Inbox = queue.Queue[tuple["Worker", Message | None]]  # None when the process has ended


class _Channel:
    def __init__(self, stop: StopFlag) -> None:
        self.stop = stop
        self.last_progress: dict[str, float] = {}  # for each run of a stack
        self.pipe = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # a plug-in's print() must not land among the events

    def send(self, message: dict[str, Any]) -> None:
        try:
            self.pipe.write(f"{json.dumps(message)}\n".encode())
        except OSError:
            self.stop.requested = True

    def relay(self, event: Event) -> None:
        if event.completed != event.total:  # notes and last steps always go through
            if time.monotonic() - self.last_progress.get(event.run, 0) < _EVENT_INTERVAL:
                return
            self.last_progress[event.run] = time.monotonic()
        self.send({"event": vars(event)})


def _read_orders(orders: "queue.Queue[bytes | None]", stop: StopFlag) -> None:
    # Not sys.stdin, whose lock this thread would still hold when the interpreter exits.
    for line in os.fdopen(os.dup(0), "rb"):
        orders.put(line)
    stop.requested = True
    orders.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)  # stuck inside a step, with nobody left to kill it


def _check(device: torch.device) -> dict[str, Any]:
    try:
        return {"ready": devices.check_device(device)}
    except Exception as error:
        return {"unusable": describe_error(error).splitlines()[0]}  # CUDA adds lines of advice


def _carry_out(order: dict[str, Any], device: torch.device, channel: _Channel) -> None:
    unanswered = set(order["jobs"])

    def answer(name: str, error: Exception | None) -> None:
        unanswered.remove(name)
        if error is None:
            channel.send({"outcome": "done", "run": name, "reason": ""})
        else:
            outcome = "busy" if isinstance(error, Busy) else "failed"
            channel.send({"outcome": outcome, "run": name, "reason": describe_error(error)})

    try:
        jobs = [Job.from_message(message) for message in order["jobs"].values()]
        executor = Executor(device, order["threads"], channel.relay, channel.stop)
        for job, failure in executor.complete_together(jobs):
            answer(job.name, failure)
    except Exception as error:
        for name in list(unanswered):
            answer(name, error)
    if device.type == "cuda":
        with suppress(RuntimeError):  # after a CUDA error, which a run's outcome has reported
            torch.cuda.empty_cache()  # the GPU's other workers may need it


def main() -> None:
    with stop_on_signals(SLURM_WARNING) as stop:
        channel = _Channel(stop)
        warnings.showwarning = lambda message, *_, **__: channel.relay(
            Event("note", text=f"warning: {message}")
        )
        orders: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(target=_read_orders, args=(orders, stop), daemon=True).start()
        try:
            while (line := orders.get()) and not stop.requested:
                order = json.loads(line)
                device = torch.device(order["device"])
                if "jobs" in order:
                    _carry_out(order, device, channel)
                else:
                    torch.set_num_threads(order["cores"])
                    channel.send(_check(device))
        except Interrupted:
            pass
    sys.stdout.flush()
    os._exit(0)  # everything is saved, and tearing torch down takes most of a second


class Worker:
    """A worker process as the pool sees it. It starts only when there is work for it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.ready = False  # it has checked its device
        self.jobs: list[Job] = []  # those of its stack that have not ended
        self.stacked = False
        self.spoiled = False  # after a CUDA error, every later call of the process may fail
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, inbox: Inbox) -> None:
        """Its first message says whether it can use the slot's device."""
        environment = {**_ALLOCATOR, **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        if self.slot.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = self.slot.gpu
            # Lengths grow in training, so each new one needs larger blocks than any that is cached.
            if not environment.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
                environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        self.started = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *filter(None, sys.path), _PACKAGE_PARENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # the terminal's signals go to the sweep, which passes them on
        )
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()
        self._send({"cores": min(self.slot.cores, torch.get_num_threads())})

    def begin(self, threads: int | None) -> None:
        self.stacked = len(self.jobs) > 1
        self._send({"jobs": {job.name: job.to_message() for job in self.jobs}, "threads": threads})

    def dismiss(self) -> None:
        """Ask it to save its runs and exit."""
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def end(self, seconds: float = GRACE_SECONDS) -> str:
        """Dismiss it, kill it if it outlasts these seconds, and say how it ended."""
        if not self._process:
            return ""
        self.dismiss()
        with suppress(subprocess.TimeoutExpired):
            return _describe_exit(self._process.wait(max(0, seconds)))
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a GPU's driver can't die
            self._process.wait(_KILL_SECONDS)
        return "the worker stopped answering"

    def _send(self, order: Message) -> None:
        assert self._process and self._process.stdin
        line = json.dumps({"device": self.slot.device, **order})
        with suppress(OSError):  # if it has died, _forward says so
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _forward(self, inbox: Inbox) -> None:
        assert self._process and self._process.stdout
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
