import pytest
import torch

from benchmarks.stacks import count_operations
from posx.study import load_study
from posx.training.stack import Stack
from posx.training.trainer import Trainer
from tests.helpers import SIX, SPECS, close, tiny

CPU = torch.device("cpu")
RUNS = [
    {"seed": [0]},
    {"seed": [1], "train.weight_decay": [0.5]},
    {"seed": [0], "train.lr": [0.004]},
]


def trainers(overrides, device=CPU, grid=RUNS, precision="float32"):
    config = tiny(steps=30, recipe=2, grid=grid)
    config["train"] |= {"lr": 0.002, "warmup_steps": 2, "clip": 0.3}  # a clip low enough to bite
    return [
        Trainer(c, torch.device(device), precision) for c in load_study(config, overrides).cells
    ]


def assert_stacked_matches_alone(overrides, device=CPU):
    together, alone = trainers(overrides, device), trainers(overrides, device)
    stack = Stack(together)
    stack.verify()
    for _ in range(24):
        stack.advance()
    for trainer in together:  # and each can go on alone
        trainer.advance()
    for ours, theirs in zip(together, alone, strict=True):
        for _ in range(25):
            theirs.advance()
        expected = theirs.state_dict()[0]
        for key, tensor in ours.state_dict()[0].items():
            if not key.endswith("log_scale.step"):  # AdamW alone passes over a frozen parameter
                close(tensor, expected[key].double(), 1e-3)
    moved = (together[0].model.head.weight - together[2].model.head.weight).abs().max()
    assert moved > 0.01


@pytest.mark.filterwarnings("error")  # vmap warns when it falls back to a loop
@pytest.mark.parametrize("name", SPECS, ids=str)
def test_a_stacked_run_matches_the_same_run_alone(name, device):
    assert_stacked_matches_alone({"encoding": name}, device)


@pytest.mark.parametrize(
    "overrides",
    [
        {"encoding": {"name": "learned", "random_offset": 50}},
        {"encoding": {"name": "t5", "randomized": 50, "log_scale": True}, "task": "flipflop"},
        {"encoding": {"name": "rope", "fixed_log_scale": 0.3}, "model.qk_norm": True},
        {"train.optimizer": "adamw", "train.average": None, "task": "recall"},
        {"model": {"canon": True, "gate": True, "sink": True}},
        {"encoding": {"name": "pointer", "look_cost": 0.5}, "model.heads": 4},
    ],
)
@pytest.mark.filterwarnings("error")
def test_so_does_one_with_other_options(overrides, device):
    assert_stacked_matches_alone(overrides, device)


def test_a_run_that_diverges_changes_no_other():
    grids = ([{"train.lr": [rate, 0.01]}] for rate in (1e30, 0.02))
    broken, sound = (trainers({}, grid=grid) for grid in grids)
    for stack in (Stack(broken), Stack(sound)):
        for _ in range(5):
            stack.advance()
    assert broken[0].loss_sum.isnan()
    assert torch.equal(broken[1].model.head.weight, sound[1].model.head.weight)


@pytest.mark.parametrize("name", SIX)
def test_sixteen_runs_take_at_most_twice_the_operations_of_one(name):
    config = {"recipe": 2, "encoding": name, "train": {"batch_size": 4, "length": 32}}
    cells = load_study({**config, "grid": {"seed": range(17)}}).cells
    alone, *others = (Trainer(cell, CPU, "float32") for cell in cells)
    assert count_operations(Stack(others).advance) <= 2 * count_operations(alone.advance)
