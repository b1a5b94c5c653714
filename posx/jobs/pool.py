"""Hands jobs to worker processes, so that a bad device or a bad run costs only itself.

A worker checks its device before it gets any job. If the check fails, its jobs go to the others.
A run that fails on one GPU is tried on each of the other GPUs before it counts as failed.
"""

import math
import queue
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import replace

from posx.errors import PosxError
from posx.jobs import plan
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag
from posx.jobs.slots import Slot, fit_in_memory, fitting_on_gpu, share_of_gpu
from posx.jobs.state import record_loss, reopen
from posx.jobs.worker import GRACE_SECONDS, Inbox, Message, Worker
from posx.training.cost import peak_bytes

_POLL_SECONDS = 0.1
_BUSY_RETRY_SECONDS = 0.5
_START_SECONDS = 600  # importing torch from a cluster's file system can take minutes


class Pool:
    def __init__(self, slots: list[Slot], threads: int | None, listener: Listener) -> None:
        self.slots = slots
        self.threads = threads
        self.listener = listener
        self.inbox: Inbox = queue.Queue()
        self.spare_gpus = list(slots[0].spare_gpus)
        self.free_bytes: dict[str, int] = {}  # on each GPU, before the sweep used it
        self.problems: dict[str, str] = {}  # why a worker could not start, by its place
        self.told: set[str] = set()  # the subjects that have had their one note
        # By the run's name:
        self.not_before: dict[str, float] = defaultdict(float)
        self.failed_on: dict[str, set[str | None]] = defaultdict(set)
        self.failures: dict[str, str] = {}

    def run(self, jobs: list[Job], stop: StopFlag) -> dict[str, str]:
        """Returns the reason for each run that failed. Leaves no worker behind.

        Raises PosxError if no worker can use its device.
        """
        if not jobs:
            return {}
        largest = max(peak_bytes(job.config, job.requests) for job in jobs)
        self.stack_bytes = largest * min(self.slots[0].stack or 1, len(jobs))
        slots = fit_in_memory(self.slots, self.stack_bytes)
        if len(slots) < min(len(self.slots), len(jobs)):
            count = f"{len(slots)} of the {len(self.slots)} workers"
            self._note_once("memory", f"There is memory for only {count}; --workers overrides this")
        self.workers = [Worker(slot) for slot in slots]
        size = slots[0].stack or math.ceil(len(jobs) / len(self._gpus()))
        self.waiting = deque(plan.group_stacks(jobs, size))
        try:
            while self.waiting or any(worker.jobs for worker in self.workers):
                stop.check()
                self._hand_out()
                with suppress(queue.Empty):
                    worker, message = self.inbox.get(timeout=_POLL_SECONDS)
                    stop.check()  # a signal to the whole job stops workers too: that is no failure
                    if worker in self.workers:
                        self._receive(worker, message)
                self._drop_overdue()
        finally:
            for worker in self.workers:
                worker.dismiss()
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in self.workers:
                worker.end(deadline - time.monotonic())
        return self.failures

    def _hand_out(self) -> None:
        idle = [worker for worker in self.workers if not worker.jobs]
        while idle and self.waiting:
            load = Counter(worker.slot.gpu for worker in self.workers if worker.jobs)
            worker = min(idle, key=lambda worker: (load[worker.slot.gpu], not worker.ready))
            idle.remove(worker)
            worker.jobs = self._take_stack(worker.slot.gpu)
            if worker.jobs and worker.ready:
                self._begin(worker)
            elif worker.jobs:
                worker.start(self.inbox)

    def _take_stack(self, gpu: str | None) -> list[Job]:
        """The first that is due and may go to this GPU, or an empty one."""
        for index, stack in enumerate(self.waiting):
            untried = self._gpus() - self.failed_on[stack[0].name]
            is_due = self.not_before[stack[0].name] <= time.monotonic()
            if is_due and (gpu in untried or not untried):
                del self.waiting[index]
                return stack
        return []

    def _begin(self, worker: Worker) -> None:
        slot = worker.slot
        if slot.gpu and not slot.stack:
            share = share_of_gpu(self.free_bytes[slot.gpu], len(self._workers_on(slot.gpu)))
            worker.jobs, *rest = plan.cut_to_fit(worker.jobs, share)
            self.waiting.extendleft(reversed(rest))
        worker.begin(self.threads)

    def _receive(self, worker: Worker, message: Message | None) -> None:
        if message is None:
            self._on_exit(worker)
        elif "event" in message:
            self.listener(Event(**message["event"]))
        elif "unusable" in message:
            self._drop(worker, message["unusable"])
        elif "ready" in message:
            self._on_ready(worker, message["ready"])
        else:
            self._on_outcome(worker, message["run"], message["outcome"], message["reason"])

    def _on_ready(self, worker: Worker, free_bytes: int) -> None:
        if gpu := worker.slot.gpu:
            fitting = fitting_on_gpu(self.free_bytes.setdefault(gpu, free_bytes), self.stack_bytes)
            running = sum(other.ready for other in self._workers_on(gpu))
            if worker.slot.optional and running >= fitting:
                text = f"GPU {gpu} has memory for only {fitting} of its workers"
                self._note_once(f"memory {gpu}", f"{text}; --runs-per-gpu overrides this")
                self._remove(worker)
                return
        worker.ready = True
        self._begin(worker)

    def _on_outcome(self, worker: Worker, name: str, outcome: str, reason: str) -> None:
        job = next(job for job in worker.jobs if job.name == name)
        worker.jobs.remove(job)
        if outcome == "done":
            self.listener(Event("done", name))
        elif outcome == "busy":
            self._note_once(name, "another posx has this run; waiting for it", run=name)
            self.not_before[name] = time.monotonic() + _BUSY_RETRY_SECONDS
            self.waiting.append([job])
        elif worker.slot.gpu and job.status().state != "diverged":
            worker.spoiled = True
            self._retry_or_fail(worker, job, reason)
        else:
            self._fail(name, reason)
        if worker.spoiled and not worker.jobs:
            self._replace(worker)

    def _on_exit(self, worker: Worker) -> None:
        how = worker.end()
        if not worker.ready:
            self._drop(worker, how)
            return
        self._replace(worker)
        for job in reversed(worker.jobs):
            self._retry_or_fail(worker, job, how)

    def _retry_or_fail(self, worker: Worker, job: Job, reason: str) -> None:
        brief = reason.partition("\n")[0]
        if worker.stacked:
            self._note_once(brief, f"A stack failed ({brief}), so its unfinished runs train alone")
        else:
            self.failed_on[job.name].add(worker.slot.gpu)
            if self.failed_on[job.name] >= {*self._gpus(), *self.spare_gpus}:
                self._record_loss(job, reason)
                return
            text = f"A run failed on {worker.slot.place} ({brief}), and moves to another GPU"
            self._note_once(f"failure on {worker.slot.place}", text)
        reopen(job)  # its worker may have marked it as failed
        self.waiting.appendleft([job])

    def _record_loss(self, job: Job, reason: str) -> None:
        status = record_loss(job, reason)
        if status.reason:
            self._fail(job.name, status.reason)
        else:
            self.listener(Event("done", job.name))

    def _fail(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        self.listener(Event("failed", name, reason))

    def _drop_overdue(self) -> None:
        for worker in [worker for worker in self.workers if worker.jobs and not worker.ready]:
            if time.monotonic() - worker.started > _START_SECONDS and self.inbox.empty():
                worker.end(0)
                self._drop(worker, f"the worker did not start in {_START_SECONDS} seconds")

    def _drop(self, worker: Worker, problem: str) -> None:
        place = worker.slot.place
        self.problems.setdefault(place, problem)
        self._remove(worker)
        if self.spare_gpus:
            self.workers.append(Worker(replace(worker.slot, gpu=self.spare_gpus.pop(0))))
        if not self.workers:
            problems = "; ".join(f"{where}: {why}" for where, why in self.problems.items())
            other = " or with --device cpu" if worker.slot.device != "cpu" else ""
            raise PosxError(
                f"no worker can run ({problems}). Progress is saved: "
                f"run the command again when that is fixed{other}"
            )
        self._note_once(place, f"A worker can't use {place} ({problem}), so its runs go to others")

    def _remove(self, worker: Worker) -> None:
        """Only for one that has not begun its jobs."""
        worker.end()
        self.workers.remove(worker)
        self.waiting.appendleft(worker.jobs)

    def _replace(self, worker: Worker) -> None:
        """With a new process, which moves to any GPU that has no worker."""
        worker.end()
        slot = worker.slot
        if slot.gpu and self.spare_gpus:
            self.spare_gpus.append(slot.gpu)
            slot = replace(slot, gpu=self.spare_gpus.pop(0))
        self.workers[self.workers.index(worker)] = Worker(slot)

    def _gpus(self) -> set[str]:
        return {worker.slot.gpu for worker in self.workers if worker.slot.gpu}

    def _workers_on(self, gpu: str) -> list[Worker]:
        return [worker for worker in self.workers if worker.slot.gpu == gpu]

    def _note_once(self, subject: str, text: str, run: str = "") -> None:
        if subject not in self.told:
            self.told.add(subject)
            self.listener(Event("note", run, text))
