"""A worker process: reads jobs from stdin and writes events to stdout, one JSON value a line.

It first proves its device, and answers `ready` or `unusable`. Each later order is a list of jobs,
and each job gets an `outcome`. It saves and exits when stdin closes, which also happens when the
sweep is killed.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from posx import devices
from posx.config.plugins import describe_error
from posx.jobs.events import Event
from posx.jobs.execution import Executor
from posx.jobs.plan import Job
from posx.jobs.signals import Interrupted, StopFlag, stop_on_signals
from posx.store.folders import Results
from posx.store.locks import Busy

GRACE_SECONDS = 30
_EVENT_INTERVAL = 0.2
# Slurm warns every process of a job with this signal.
SLURM_WARNING = [signal.SIGUSR2] if hasattr(signal, "SIGUSR2") else []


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


def _prove(device: torch.device) -> dict[str, Any]:
    try:
        return {"ready": devices.prove(device)}
    except Exception as error:
        return {"unusable": describe_error(error).splitlines()[0]}  # CUDA adds lines of advice


def _carry_out(order: dict[str, Any], device: torch.device, channel: _Channel) -> None:
    unanswered = set(order["jobs"])

    def answer(name: str, error: Exception | None) -> None:
        unanswered.remove(name)
        outcome = "done" if error is None else "busy" if isinstance(error, Busy) else "failed"
        reason = describe_error(error) if error else ""
        channel.send({"outcome": outcome, "run": name, "reason": reason})

    try:
        jobs = [Job.from_message(message) for message in order["jobs"].values()]
        executor = Executor(device, order["threads"], channel.relay, channel.stop)
        for job, failure in executor.complete_together(jobs, Results(Path(order["results"]))):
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
                    channel.send(_prove(device))
        except Interrupted:
            pass
    sys.stdout.flush()
    os._exit(0)  # everything is saved, and tearing torch down takes most of a second
