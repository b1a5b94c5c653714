"""What running work tells whoever is showing it."""

from collections.abc import Callable
from dataclasses import dataclass
from textwrap import shorten
from typing import Literal

_LONGEST_DIFFERENCE = 100  # characters in a progress line; `posx runs` lists them all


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
        brief = shorten(self.differs, _LONGEST_DIFFERENCE, placeholder=" ...")
        return f"{self.run} ({brief})" if brief else self.run


Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass
