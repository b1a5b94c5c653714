"""A whole `posx sweep` under each recipe, from the start of the process to its last figure."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.timing import print_table, seconds
from posx.config.recipes import RECIPES


def run(device, preset, keep):
    rows, first = [], None
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in RECIPES:
            out = Path(keep or scratch) / f"{Path(preset).stem}-recipe-{recipe}"
            if out.exists():
                raise SystemExit(f"{out} exists, and a sweep would resume from it")
            command = [sys.executable, "-m", "posx", "sweep", "--config", preset, "--out", out]
            command += ["--set", f"recipe={recipe}", "--set", "seed=0", "--device", str(device)]
            spent = seconds(
                partial(subprocess.run, command, capture_output=True, check=True), device
            )
            runs, first = pd.read_csv(out / "results.csv").drop_duplicates("run"), first or spent
            solved, training = f"{runs.solved.sum()} of {len(runs)}", runs.train_seconds.mean()
            rows.append(
                [recipe, solved, f"{training:.0f}", f"{spent:.0f}", f"{first / spent:.2f}x"]
            )
    header = ["recipe", "runs solved", "training a run, s", "whole sweep, s", "speed against 1"]
    print_table(f"{preset}, seed 0", header, rows)
