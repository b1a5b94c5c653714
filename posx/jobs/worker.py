"""A worker process: reads jobs from stdin and writes events to stdout, one JSON value a line.

It saves and exits when stdin closes, which also happens when the sweep is killed.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import torch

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
        self.last_progress = 0.0
        self.pipe = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # a plug-in's print() must not land among the events

    def send(self, message: dict[str, Any]) -> None:
        try:
            self.pipe.write(f"{json.dumps(message)}\n".encode())
        except OSError:
            self.stop.requested = True

    def relay(self, event: Event) -> None:
        if event.completed != event.total:  # notes and last steps always go through
            if time.monotonic() - self.last_progress < _EVENT_INTERVAL:
                return
            self.last_progress = time.monotonic()
        self.send({"event": vars(event)})


def _read_orders(orders: "queue.Queue[bytes | None]", stop: StopFlag) -> None:
    # Not sys.stdin, whose lock this thread would still hold when the interpreter exits.
    for line in os.fdopen(os.dup(0), "rb"):
        orders.put(line)
    stop.requested = True
    orders.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)  # stuck inside a step, with nobody left to kill it


def _carry_out(order: dict[str, Any], channel: _Channel) -> dict[str, str]:
    try:
        job, results = Job.from_message(order["job"]), Results(Path(order["results"]))
        device = torch.device(order["device"])
        executor = Executor(device, order["threads"], channel.relay, channel.stop)
        executor.complete(job, results.run(job.name))
    except Busy:
        return {"outcome": "busy"}
    except Exception as error:
        return {"outcome": "failed", "reason": describe_error(error)}
    return {"outcome": "done"}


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
                channel.send(_carry_out(json.loads(line), channel))
        except Interrupted:
            pass
    sys.stdout.flush()
    os._exit(0)  # everything is saved, and tearing torch down takes most of a second
