"""What running work tells whoever is showing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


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
        return f"{self.run} ({self.differs})" if self.differs else self.run


Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass
