"""Supervises worker processes one by one, so that a death fails only the run that it held."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from posx.jobs.events import Event, Listener
from posx.jobs.plan import Job
from posx.jobs.signals import StopFlag
from posx.jobs.slots import Slot
from posx.jobs.state import record_loss
from posx.jobs.worker import GRACE_SECONDS
from posx.store.folders import Results
from posx.training.cost import default_threads

# Not multiprocessing, which would run the caller's script again, nor `-m`, which would let a
# user's copy.py in the current folder shadow the standard library's.
_START = "import sys; sys.path[:] = sys.argv[1:]; from posx.jobs.worker import main; main()"
_POLL_SECONDS = 0.1
_BUSY_RETRY_SECONDS = 0.5

Inbox = queue.Queue[tuple["_Worker", dict[str, Any] | None]]


class _Worker:
    def __init__(self, slot: Slot, inbox: Inbox) -> None:
        self.slot = slot
        self.job: Job | None = None
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        if slot.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = slot.gpu
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *filter(None, sys.path), _package_parent()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # the terminal's signals go to the sweep, which passes them on
        )
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()

    def give(self, job: Job, results: Results, threads: int | None) -> None:
        self.job = job
        order = {
            "job": job.to_message(),
            "results": str(results.path),
            "device": self.slot.device,
            "threads": threads or default_threads(job.config, self.slot.cores),
        }
        assert self.process.stdin
        with suppress(OSError):  # if it has died, _forward says so
            self.process.stdin.write(f"{json.dumps(order)}\n".encode())
            self.process.stdin.flush()

    def dismiss(self) -> None:
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()

    def reap(self, deadline: float) -> int:
        try:
            return self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _forward(self, inbox: Inbox) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # a line cut short by a kill
                    inbox.put((self, json.loads(line)))
        inbox.put((self, None))


class Pool:
    def __init__(
        self, results: Results, slots: list[Slot], threads: int | None, listener: Listener
    ) -> None:
        self.results, self.threads, self.listener = results, threads, listener
        self.free_slots = deque(slots)
        self.workers: list[_Worker] = []
        self.inbox: Inbox = queue.Queue()
        self.waiting: deque[Job] = deque()
        self.retry_at: dict[str, float] = {}  # for runs that another process holds
        self.failures: dict[str, str] = {}

    def run(self, jobs: list[Job], stop: StopFlag) -> dict[str, str]:
        """Returns the reason for each run that failed. Leaves no worker behind."""
        self.waiting.extend(jobs)
        try:
            while self.waiting or any(worker.job for worker in self.workers):
                stop.check()
                self._hand_out()
                with suppress(queue.Empty):
                    worker, message = self.inbox.get(timeout=_POLL_SECONDS)
                    stop.check()  # a signal to the whole job stops workers too: that is no failure
                    self._receive(worker, message)
        finally:
            for worker in self.workers:
                worker.dismiss()
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in self.workers:
                worker.reap(deadline)
        return self.failures

    def _hand_out(self) -> None:
        while self.waiting and self.retry_at.get(self.waiting[0].name, 0) <= time.monotonic():
            worker = next((worker for worker in self.workers if worker.job is None), None)
            if worker is None:
                if not self.free_slots:
                    return
                worker = _Worker(self.free_slots.popleft(), self.inbox)
                self.workers.append(worker)
            worker.give(self.waiting.popleft(), self.results, self.threads)

    def _receive(self, worker: _Worker, message: dict[str, Any] | None) -> None:
        job = worker.job
        if message is not None and "event" in message:
            self.listener(Event(**message["event"]))
            return
        worker.job = None
        if message is None:
            code = self._retire(worker)
            if job:
                self._fail_for(job, _describe_exit(code))
        elif job and message["outcome"] == "busy":
            if job.name not in self.retry_at:
                self.listener(Event("note", job.name, "another posx has this run; waiting for it"))
            self.retry_at[job.name] = time.monotonic() + _BUSY_RETRY_SECONDS
            self.waiting.append(job)
        elif job and message["outcome"] == "done":
            self.listener(Event("done", job.name))
        elif job:
            self._fail(job, message["reason"])
            if worker.slot.gpu is not None:  # a CUDA error spoils every later call of the process
                self._retire(worker)

    def _retire(self, worker: _Worker) -> int:
        worker.dismiss()
        code = worker.reap(time.monotonic() + GRACE_SECONDS)
        if worker in self.workers:
            self.workers.remove(worker)
            self.free_slots.append(worker.slot)
        return code

    def _fail_for(self, job: Job, reason: str) -> None:
        """Record a failure on behalf of a worker that can't."""
        if reason := record_loss(job, self.results.run(job.name), reason).reason:
            self._fail(job, reason)
        else:
            self.listener(Event("done", job.name))

    def _fail(self, job: Job, reason: str) -> None:
        self.failures[job.name] = reason
        self.listener(Event("failed", job.name, reason))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with code {code} before the run was done"
    name = signal.Signals(-code).name
    hint = " (out of memory? try fewer --workers)" if name == "SIGKILL" else ""
    return f"the worker was killed by {name}{hint}"


def _package_parent() -> str:
    return str(Path(__file__).resolve().parents[2])
