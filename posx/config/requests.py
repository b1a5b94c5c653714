"""What a score is asked for: a length, and any change to the model or the test."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from posx.config.identity import describe_options, digest


@dataclass(frozen=True)
class Variant:
    """How a score departs from the plain test of the plain model."""

    extend: str | None = None
    task: dict[str, Any] = field(default_factory=dict, hash=False)  # options that were changed
    seed: int = 0

    @property
    def test(self) -> "Variant":
        """The part that decides the examples. An extension changes only the model."""
        return replace(self, extend=None)

    def __str__(self) -> str:
        changes = [self.extend, describe_options(self.task)]
        if self.seed:
            changes.append(f"eval.seed={self.seed}")
        return ", ".join(filter(None, changes)) or "plain"


PLAIN = Variant()
# With "auto", a test ends early where more examples would tell little.
Examples = int | Literal["auto"]
_MOST_AUTO_EXAMPLES = 256


@dataclass(frozen=True)
class ScoreRequest:
    """Everything that a score depends on, apart from the run."""

    length: int
    examples: Examples
    seed: int
    extend: str | None = None
    task: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def key(self) -> str:
        # As a list, since an option that is switched off would drop out of a mapping's digest.
        task = self.task and sorted(self.task.items())
        return f"{self.length}-{digest({**vars(self), 'task': task})}"

    @property
    def most_examples(self) -> int:
        return _MOST_AUTO_EXAMPLES if self.examples == "auto" else self.examples

    @property
    def variant(self) -> Variant:
        return Variant(self.extend, self.task or {}, self.seed)
