"""Stacked runs: the operations in a step, and the runs that a second trains. Needs no peer."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import SIX, default_config, in_turns, print_table, ratio, spread
from posx import devices
from posx.training.stack import Stack
from posx.training.trainer import Trainer

SIZES = (1, 4, 16)
STEPS = 5
FIRST_STEP = 600
ROUNDS = 5
_NO_KERNEL = (torch.ops.aten._unsafe_view, torch.ops.aten.empty, torch.ops.aten.empty_like)


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        free = operation.is_view or operation.overloadpacket in _NO_KERNEL
        self.count += not free
        return operation(*args, **(kwargs or {}))


def count_operations(work):
    """The operations that compute or copy, each of which is at least one launch on a GPU."""
    with _Counting() as counter:
        work()
    return counter.count


def _stack(name, size, device):
    """Its trainers, and what advances them."""
    configs = [default_config(name, "copy", seed) for seed in range(size)]
    trainers = [Trainer(config, device, "float32") for config in configs]
    for trainer in trainers:
        trainer.step = FIRST_STEP
    return trainers, Stack(trainers).advance if size > 1 else trainers[0].advance


def _steps(trainers, advance):
    for trainer in trainers:
        trainer.step = FIRST_STEP
    for _ in range(STEPS):
        advance()


def operations(device):
    rows = []
    for name in SIX:
        one, many = (count_operations(_stack(name, size, device)[1]) for size in (1, SIZES[-1]))
        rows.append([name, one, many, f"{many / one:.2f}x"])
    header = ["encoding", "one run", f"a stack of {SIZES[-1]}", "ratio"]
    print_table("Computing operations in a step, with the optimiser", header, rows)


def speed(device, peer_steps=None, names=("rope", "t5")):
    """`peer_steps(config, device, first, count)` gives the work of that many peer steps."""
    rows = []
    for name in names:
        stacks = {size: _stack(name, size, device) for size in SIZES}
        contenders = {size: partial(_steps, *stack) for size, stack in stacks.items()}
        config = stacks[1][0][0].config
        if peer_steps:
            contenders["peer"] = peer_steps(config, device, FIRST_STEP, STEPS)
        with devices.using_threads(1):
            times = in_turns(contenders, device, ROUNDS)
        for size, spent in times.items():
            each = [seconds / (1 if size == "peer" else size) for seconds in spent]
            rate = STEPS / config.train.steps / sorted(each)[ROUNDS // 2]
            same = "" if size in (1, "peer") else _identical(stacks[1][0][0], stacks[size][0][0])
            speedup = f"{ratio(times[1], each):.2f}x"
            rows.append([name, size, spread(each, STEPS), f"{rate:.3f}", speedup, same])
    header = ["encoding", "stack", "ms a step for each run", "runs a second", "speed against 1"]
    print_table("Stacks, on copy", [*header, "weights as alone, to the bit"], rows)


def _identical(alone, stacked):
    pairs = zip(alone.model.parameters(), stacked.model.parameters(), strict=True)
    return "yes" if all(torch.equal(*pair) for pair in pairs) else "no"
