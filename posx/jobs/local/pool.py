"""Hands stacks of jobs to worker processes, so that a bad device or a bad run costs only itself.

A worker proves its device before it is given anything. When a worker breaks, its runs wait for the
next one in that slot. If that one's proof fails, the slot is dropped and the runs go elsewhere.
"""

import queue
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from posx.errors import PosxError
from posx.jobs.local.scheduling import Backlog, GpuFaultTracker, may_be_the_gpu
from posx.jobs.local.worker import GRACE_SECONDS, Inbox, Message, WorkerProcess
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag
from posx.jobs.slots import (
    CPU_STACK_BYTES,
    STACKS_PER_CPU_WORKER,
    Slot,
    fit_in_memory,
    fitting_on_gpu,
    share_of_gpu,
)
from posx.jobs.state import record_loss, reopen
from posx.training.cost import default_threads, peak_bytes

_POLL_SECONDS = 0.1
_BUSY_RETRY_SECONDS = 0.5
_PROOF_SECONDS = 600  # importing torch from a cluster's file system can take minutes


@dataclass(eq=False)
class _Seat:
    """A slot, and what is going on in it."""

    slot: Slot
    worker: WorkerProcess | None = None
    proven: bool = False
    jobs: list[Job] = field(default_factory=list)  # those of its stack that have not ended
    stacked: bool = False
    broken: dict[str, str] = field(default_factory=dict)  # of those jobs: how each was cut short


class Pool:
    def __init__(self, slots: list[Slot], threads: int | None, listener: Listener) -> None:
        self.slots = slots
        self.threads = threads
        self.listener = listener
        self.spare_gpus = list(slots[0].spare_gpus)
        self.free_bytes: dict[str, int] = {}  # on each GPU, before the sweep used it
        self.inbox: Inbox = queue.Queue()
        self.gpu_faults = GpuFaultTracker()
        self.problems: dict[str, str] = {}  # why a slot was dropped, by its place
        self.told: set[str] = set()  # the subjects that have had their one note
        self.failures: dict[str, str] = {}

    def run(self, jobs: list[Job], stop: StopFlag) -> dict[str, str]:
        """Returns the reason for each run that failed. Leaves no worker behind.

        Raises PosxError if no slot is usable, and the unfinished runs are then not marked failed.
        """
        if not jobs:
            return {}
        largest = max(peak_bytes(job.config, job.requests) for job in jobs)
        self.stack_bytes = largest * min(self.slots[0].stack or 1, len(jobs))
        self.seats = [_Seat(slot) for slot in fit_in_memory(self.slots, self.stack_bytes)]
        if len(self.seats) < min(len(self.slots), len(jobs)):
            count = f"{len(self.seats)} of the {len(self.slots)} workers"
            self._note_once("memory", f"There is memory for only {count}; --workers overrides this")
        stacks = len(self._gpus()) or STACKS_PER_CPU_WORKER * len(self.seats)
        self.backlog = Backlog(jobs, self.slots[0].stack, stacks)
        try:
            while self.backlog or any(seat.jobs for seat in self.seats):
                stop.check()
                self._hand_out()
                with suppress(queue.Empty):
                    worker, message = self.inbox.get(timeout=_POLL_SECONDS)
                    stop.check()  # a signal to the whole job stops workers too: that is no failure
                    if seat := next((seat for seat in self.seats if seat.worker is worker), None):
                        self._receive(seat, message)
                self._drop_overdue()
        finally:
            workers = [seat.worker for seat in self.seats if seat.worker]
            for worker in workers:
                worker.dismiss()
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in workers:
                worker.reap(deadline)
        return self.failures

    def _hand_out(self) -> None:
        if not self.seats:
            problems = "; ".join(f"{place}: {why}" for place, why in self.problems.items())
            other = " or with --device cpu" if self.slots[0].device != "cpu" else ""
            raise PosxError(
                f"no worker can run ({problems}). Progress is saved: "
                f"run the sweep again when that is fixed{other}"
            )
        idle, gpus = [seat for seat in self.seats if not seat.jobs], self._gpus()
        while idle and self.backlog:
            load = Counter(seat.slot.gpu for seat in self.seats if seat.jobs)
            seat = min(idle, key=lambda seat: (load[seat.slot.gpu], not seat.worker))
            idle.remove(seat)
            self._offer(seat, gpus)

    def _offer(self, seat: _Seat, gpus: set[str]) -> None:
        seat.jobs = self.backlog.take(
            lambda job: self.gpu_faults.should_try(job.name, seat.slot.gpu, gpus)
        )
        if seat.jobs and seat.worker:
            self._begin(seat)
        elif seat.jobs:
            seat.worker = WorkerProcess(seat.slot, self.inbox)

    def _begin(self, seat: _Seat) -> None:
        slot = seat.slot
        if not slot.stack:
            share = CPU_STACK_BYTES
            if slot.gpu:
                share = share_of_gpu(self.free_bytes[slot.gpu], len(self._seats_on(slot.gpu)))
            seat.jobs = self.backlog.fit(seat.jobs, share)
        seat.stacked = len(seat.jobs) > 1
        threads = self.threads or default_threads(seat.jobs[0].config, slot.cores)
        assert seat.worker
        seat.worker.give(seat.jobs, threads)

    def _receive(self, seat: _Seat, message: Message | None) -> None:
        if message is None:
            self._on_exit(seat)
        elif "event" in message:
            self.listener(Event(**message["event"]))
        elif "unusable" in message:
            self._drop(seat, message["unusable"])
        else:
            # Only now that a worker is known to work. Otherwise the error says it all.
            self._tell_problems()
            if "ready" in message:
                self._on_ready(seat, message["ready"])
            else:
                self._on_outcome(seat, message["run"], message["outcome"], message["reason"])

    def _on_ready(self, seat: _Seat, free_bytes: int) -> None:
        seat.proven = True
        if seat.broken:
            self._judge(seat)
            return
        if gpu := seat.slot.gpu:
            fitting = fitting_on_gpu(self.free_bytes.setdefault(gpu, free_bytes), self.stack_bytes)
            if seat.slot.optional and self._thin_out(gpu, fitting, keep=seat):
                text = f"GPU {gpu} has memory for only {fitting} of its workers"
                self._note_once(f"memory {gpu}", f"{text}; --runs-per-gpu overrides this")
        self._begin(seat)

    def _on_outcome(self, seat: _Seat, name: str, outcome: str, reason: str) -> None:
        job, gpu = next(job for job in seat.jobs if job.name == name), seat.slot.gpu
        if outcome == "failed" and gpu and may_be_the_gpu(reason):
            seat.broken[name] = reason
            reopen(job)  # the worker marked it failed, perhaps unjustly
        else:
            seat.jobs.remove(job)
            if outcome == "busy":
                self._note_once(name, "another posx has this run; waiting for it", run=name)
                self.backlog.postpone(job, _BUSY_RETRY_SECONDS)
            elif outcome == "done":
                self._finish(name, gpu)
            else:
                self._fail(name, reason)
        if seat.broken and len(seat.broken) == len(seat.jobs):
            self._retire(seat)  # a CUDA error spoils every later call of the process
            seat.worker = WorkerProcess(seat.slot, self.inbox)

    def _on_exit(self, seat: _Seat) -> None:
        proven, how = seat.proven, self._retire(seat)
        if not proven:
            self._drop(seat, how)
        elif seat.jobs:
            seat.broken = {job.name: seat.broken.get(job.name, how) for job in seat.jobs}
            seat.worker = WorkerProcess(seat.slot, self.inbox)

    def _judge(self, seat: _Seat) -> None:
        """The slot has passed a new proof, so what broke its last worker may have been a run."""
        jobs, gpu, reason = seat.jobs, seat.slot.gpu, seat.broken[seat.jobs[0].name]
        seat.jobs, seat.broken = [], {}
        if seat.stacked:
            text = f"A stack failed ({reason.splitlines()[0]}), so its unfinished runs train alone"
            self.listener(Event("note", text=text))
            self.backlog.put_back(*([job] for job in jobs))
            return
        (job,) = jobs
        if gpu:
            self.gpu_faults.record_break(job.name, gpu, reason)
        if gpu and not self.gpu_faults.is_hopeless(job.name, self._gpus()):
            self.backlog.put_back([job])
        elif reason := record_loss(job, reason).reason:
            self._fail(job.name, reason)
        else:
            self.listener(Event("done", job.name))

    def _finish(self, name: str, gpu: str | None) -> None:
        self.listener(Event("done", name))
        for faulty, reason in self.gpu_faults.record_finish(name, gpu).items() if gpu else ():
            for seat in self._seats_on(faulty):
                self._drop(seat, reason.splitlines()[0])
            self._tell_problems()

    def _fail(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        self.listener(Event("failed", name, reason))

    def _drop_overdue(self) -> None:
        for seat in list(self.seats):
            waited = time.monotonic() - seat.worker.started if seat.worker else 0
            if not seat.proven and waited > _PROOF_SECONDS and self.inbox.empty():
                self._retire(seat, grace=0)
                self._drop(seat, f"the worker did not start in {_PROOF_SECONDS} seconds")

    def _drop(self, seat: _Seat, problem: str) -> None:
        self.problems.setdefault(seat.slot.place, problem)
        self._remove(seat)
        if self.spare_gpus:
            self.seats.append(_Seat(replace(seat.slot, gpu=self.spare_gpus.pop(0))))

    def _thin_out(self, gpu: str, count: int, keep: _Seat) -> bool:
        """Leave the GPU at most `count` slots, taking only those that have not begun a run."""
        seats = self._seats_on(gpu)
        unused = [
            seat for seat in seats if seat is not keep and not seat.proven and not seat.broken
        ]
        surplus = unused[: max(0, len(seats) - count)]
        for seat in surplus:
            self._retire(seat, grace=0)
            self._remove(seat)
        return bool(surplus)

    def _remove(self, seat: _Seat) -> None:
        self._retire(seat)
        self.seats.remove(seat)
        self.backlog.put_back(seat.jobs)
        for job in seat.jobs:  # in case its worker marked it failed on the way out
            reopen(job)

    def _retire(self, seat: _Seat, grace: float = GRACE_SECONDS) -> str:
        """End the slot's worker, and say how it ended."""
        worker, seat.worker, seat.proven = seat.worker, None, False
        if not worker:
            return ""
        worker.dismiss()
        return worker.reap(time.monotonic() + grace)

    def _gpus(self) -> set[str]:
        return {seat.slot.gpu for seat in self.seats if seat.slot.gpu}

    def _seats_on(self, gpu: str) -> list[_Seat]:
        return [seat for seat in self.seats if seat.slot.gpu == gpu]

    def _tell_problems(self) -> None:
        for place, why in self.problems.items():
            self._note_once(place, f"A worker can't use {place} ({why}); others will do its runs")

    def _note_once(self, subject: str, text: str, run: str = "") -> None:
        if subject not in self.told:
            self.told.add(subject)
            self.listener(Event("note", run, text))
