"""A whole `posx sweep`, from the start of the process to its last figure."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.timing import output_of, print_table, seconds

ROOT = Path(__file__).resolve().parent.parent


def run(device, preset, folder, revision):
    """With a git `revision`, that version of posx runs the same sweep first."""
    with tempfile.TemporaryDirectory() as older:
        sides = {"this version": (ROOT, folder / Path(preset).stem)}
        if revision:
            archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", older], input=archive, check=True)
            sides = {revision: (older, folder / f"{Path(preset).stem}-older"), **sides}
        results = {name: _sweep(device, preset, *side) for name, side in sides.items()}
    (first, first_rows), rows = next(iter(results.values())), []
    for name, (spent, found) in results.items():
        runs = found.drop_duplicates("run")
        assert set(runs.run) == set(first_rows.run), "the versions name their runs differently"
        solved = f"{runs.solved.sum()} of {len(runs)}"
        mean = f"{found.exact_match.mean():.3f}"
        rows.append([name, solved, mean, f"{spent:.0f}", f"{first / spent:.2f}x"])
    print_table(preset, ["posx", "runs solved", "mean exact match", "seconds", "speed"], rows)


def _sweep(device, preset, tree, out):
    if out.exists():
        raise SystemExit(f"{out} exists, and a sweep would resume from it")
    command = [sys.executable, "-m", "posx", "sweep", "--config", preset, "--out", out]
    command += ["--device", str(device)]
    # `-m` imports the posx of the current folder.
    return seconds(partial(output_of, command, tree), device), pd.read_csv(out / "results.csv")
