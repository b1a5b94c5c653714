"""The built-in tasks. The contract is in base.py."""

from posx.tasks.addition import Addition
from posx.tasks.base import Task
from posx.tasks.copy import Copy, Reverse
from posx.tasks.flipflop import FlipFlop
from posx.tasks.mqar import MQAR
from posx.tasks.mqmtar import MQMTAR
from posx.tasks.needle import Needle
from posx.tasks.parity import Parity
from posx.tasks.recall import Recall
from posx.tasks.sort import Sort
from posx.tasks.text import Text
from posx.tasks.zoology import Zoology

TASKS: dict[str, type[Task]] = {
    "copy": Copy,
    "recall": Recall,
    "mqar": MQAR,
    "reverse": Reverse,
    "flipflop": FlipFlop,
    "sort": Sort,
    "addition": Addition,
    "parity": Parity,
    "zoology": Zoology,
    "mqmtar": MQMTAR,
    "text": Text,
    "needle": Needle,
}
