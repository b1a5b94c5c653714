"""Whole commands, from the start of the process."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import posx
from benchmarks.timing import in_turns, output_of, print_table, spread

RATES = 200
SEEDS = 5


def _fill(out):
    """1,000 runs at 7 lengths: one real run's files, under other seeds and learning rates."""
    lengths = [8, 10, 12, 14, 16, 18, 20]
    config = {
        "recipe": 1,
        "train": {"steps": 1, "length": 8},
        "eval": {"lengths": lengths, "examples": 4},
    }
    posx.sweep(config, out=out / "one", device="cpu")
    (original,) = (out / "one" / "runs").glob("rope-*")
    texts = {path.relative_to(original): path.read_text() for path in original.rglob("*.json")}
    for index in range(RATES * SEEDS):
        name = f"rope-copy-{index}"
        (out / "runs" / name / "scores").mkdir(parents=True)
        for path, text in texts.items():
            record = json.loads(text.replace(original.name, name))
            if "settings" in record:
                record["settings"]["seed"] = index % SEEDS
                record["settings"]["train"]["lr"] = 1e-4 * (1 + index // SEEDS)
            (out / "runs" / name / path).write_text(json.dumps(record))


def run():
    def command(*arguments):
        output_of([sys.executable, "-m", "posx", *arguments])

    with tempfile.TemporaryDirectory() as out:
        _fill(Path(out))
        contenders = {
            "`posx --help`": partial(command, "--help"),
            "`posx report --tables-only`, 1,000 runs": partial(
                command, "report", "--tables-only", "--out", out
            ),
        }
        times = in_turns(contenders, torch.device("cpu"), 5)
    print_table("Commands", ["command", "ms"], [[name, spread(t)] for name, t in times.items()])
