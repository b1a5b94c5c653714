"""What running work reports, and showing that on a terminal or in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from textwrap import shorten
from typing import Literal

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from posx.errors import counted, say
from posx.jobs.signals import Interrupted

_LONGEST_DIFFERENCE = 100  # characters in a progress line; `posx runs` lists them all
_LOG_SECONDS = 10


@dataclass(frozen=True)
class Event:
    # `planned` opens a sweep of `total` runs. `done` and `failed` close one run.
    kind: Literal["planned", "training", "scoring", "done", "failed", "note"]
    run: str = ""
    text: str = ""
    completed: float = 0
    total: float = 0
    differs: str = ""  # the settings that set its run apart from the others

    @property
    def title(self) -> str:
        brief = shorten(
            self.differs, _LONGEST_DIFFERENCE, placeholder=" ...", break_on_hyphens=False
        )
        return f"{self.run} ({brief})" if brief else self.run


Listener = Callable[[Event], None]


@contextmanager
def showing_progress(wanted: bool | None = True, forced: bool = False) -> Iterator[Listener]:
    """With `wanted` None, only where someone is watching: at a terminal or in a notebook.

    `forced` says that the command has --force, which would discard what it has just saved.
    """
    if wanted is None:
        wanted = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not wanted:
        yield lambda _: None
        return
    try:
        with _display() as listener:
            yield listener
    except Interrupted:
        again = "the same command without --force" if forced else "the same command"
        say(f"Stopped. Progress is saved: run {again} to go on.")
        raise


@contextmanager
def _display() -> Iterator[Listener]:
    if not sys.stderr.isatty():
        yield _Log().show
        return
    view = _LiveView()
    view.bars.start()
    try:
        yield view.show
    finally:
        with suppress(OSError):
            view.bars.stop()


class _Log:
    def __init__(self) -> None:
        self.finished = 0
        self.total = 0
        self.last_line: dict[tuple[str, str], float] = {}

    def show(self, event: Event) -> None:
        if event.kind == "planned":
            self.finished = int(event.completed)
            self.total = int(event.total)
            left = self.total - self.finished
            say(f"{counted(self.total, 'run')}: {self.finished} done, {left} to do")
        elif event.kind == "note":
            say(f"{event.title}: {event.text}" if event.run else event.text)
        elif event.kind in ("done", "failed"):
            self.finished += 1
            count = f"[{self.finished}/{self.total}] " if self.total else ""
            if self.total or event.kind == "failed":
                ending = "done" if event.kind == "done" else "FAILED"
                say(f"{count}{event.title}: {': '.join(filter(None, [ending, event.text]))}")
        else:
            self.advance(event)

    def advance(self, event: Event) -> None:
        if self.total or not event.completed:  # a sweep has one line for each run, as it ends
            return
        key = (event.run, event.kind)
        now = time.monotonic()
        ending = event.kind == "training" and event.completed == event.total
        if not ending and now - self.last_line.get(key, -_LOG_SECONDS) < _LOG_SECONDS:
            return
        self.last_line[key] = now
        if event.kind == "training":
            say(f"{event.title}: step {event.completed:.0f}/{event.total:.0f} {event.text}")
        else:
            say(f"{event.title}: scoring {event.completed / event.total:.0%} {event.text}")


class _LiveView(_Log):
    def __init__(self) -> None:
        super().__init__()
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[text]}", markup=False),
            TimeRemainingColumn(compact=True),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=False,
        )
        self.overall: TaskID | None = None
        self.running: dict[str, tuple[str, TaskID]] = {}

    def show(self, event: Event) -> None:
        with suppress(OSError):
            super().show(event)
            if event.kind == "planned":
                self.overall = self.bars.add_task("sweep", total=self.total, text="")
            if event.kind in ("done", "failed"):
                self._remove(event.run)
            if self.overall is not None:
                text = f"{self.finished}/{counted(self.total, 'run')}"
                self.bars.update(self.overall, completed=self.finished, text=text)

    def advance(self, event: Event) -> None:
        if self.running.get(event.run, ("",))[0] != event.kind:
            self._remove(event.run)
            bar = self.bars.add_task(event.title, completed=int(event.completed), text="")
            self.running[event.run] = (event.kind, bar)
        bar = self.running[event.run][1]
        self.bars.update(bar, completed=event.completed, total=event.total, text=event.text)

    def _remove(self, run: str) -> None:
        if run in self.running:
            self.bars.remove_task(self.running.pop(run)[1])
