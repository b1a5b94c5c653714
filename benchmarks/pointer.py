"""pointer: its training step against RoPE's, and its scoring against attention's."""

from functools import partial

import torch

from benchmarks.scoring import one_pass
from benchmarks.steps import ROUNDS, STEPS, take_steps
from benchmarks.timing import default_config, in_turns, print_table, ratio, spread
from posx import devices
from posx.training.trainer import Trainer

LENGTH = 16_384
COSTED = {"name": "pointer", "look_cost": 0.03}


def run(device, out):
    with devices.using_threads(1):
        step(device)
        scoring(device, out)


def step(device):
    contenders = {}
    for name in ("rope", "pointer"):
        trainer = Trainer(default_config(name, "copy"), device, "float32")
        contenders[name] = partial(take_steps, trainer)
    rope, pointer = in_turns(contenders, device, ROUNDS).values()
    row = [spread(rope, per=STEPS), spread(pointer, per=STEPS), f"{ratio(pointer, rope):.2f}x"]
    header = ["rope, ms", "pointer, ms", "of rope's"]
    print_table("A step of the default model on copy, one thread", header, [row])


def scoring(device, out):
    """An untrained pointer looks at every token, which is its worst case."""
    contenders = {
        "nope": one_pass("nope", LENGTH, device)[2],
        "pointer, untrained": one_pass("pointer", LENGTH, device)[2],
        "pointer, trained": one_pass("pointer", LENGTH, device, out)[2],
        "pointer(look_cost=0.03), trained": one_pass(COSTED, LENGTH, device, out)[2],
    }
    with torch.inference_mode():
        times = in_turns(contenders, device, 3)
    rows = [[name, spread(own), f"{ratio(own, times['nope']):.2f}x"] for name, own in times.items()]
    title = f"Scoring one copy example of {LENGTH:,} tokens with the default model, one thread"
    print_table(title, ["encoding", "ms", "of nope's"], rows)
