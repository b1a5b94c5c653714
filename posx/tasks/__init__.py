"""The built-in tasks. The contract is in base.py."""

from posx.tasks.base import Task
from posx.tasks.copy import Copy
from posx.tasks.flipflop import FlipFlop
from posx.tasks.mqar import MQAR
from posx.tasks.recall import Recall
from posx.tasks.reverse import Reverse

TASKS: dict[str, type[Task]] = {
    "copy": Copy,
    "recall": Recall,
    "mqar": MQAR,
    "reverse": Reverse,
    "flipflop": FlipFlop,
}
