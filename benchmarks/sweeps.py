"""A whole `posx sweep`, from the start of the process to its last figure."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.timing import output_of, print_table, seconds
from posx.config.identity import canonical
from posx.study import load_study

ROOT = Path(__file__).resolve().parent.parent


def run(device, preset, folder, revision, overrides):
    """With a git `revision`, that version of posx trains and scores the same runs first."""
    config = folder / preset
    folder.mkdir(parents=True, exist_ok=True)
    config.write_text(yaml.safe_dump(_spelled_out(preset), sort_keys=False))
    flags = ["--config", config, "--device", str(device), *(f"--set={text}" for text in overrides)]
    results = {}
    if revision:
        with tempfile.TemporaryDirectory() as older:
            archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", older], input=archive, check=True)
            results[revision] = _sweep(device, flags, older, folder / f"{config.stem}-older")
    results["this version"] = _sweep(device, flags, ROOT, folder / config.stem)
    first, first_rows = next(iter(results.values()))
    rows = []
    for name, (spent, found) in results.items():
        runs = found.drop_duplicates("run")
        assert set(runs.run) == set(first_rows.run), "the versions name their runs differently"
        solved = f"{runs.solved.sum()} of {len(runs)}"
        mean = f"{found.exact_match.mean():.3f}"
        rows.append([name, solved, mean, f"{spent:.0f}", f"{first / spent:.2f}x"])
    print_table(preset, ["posx", "runs solved", "mean exact match", "seconds", "speed"], rows)


def _spelled_out(preset):
    """The preset with its recipe and its encodings' options, whose defaults differ by version."""
    config = yaml.safe_load((ROOT / "configs" / preset).read_text())
    cells = load_study(preset).cells
    encodings = {cell.encoding.label: canonical(cell.to_dict()["encoding"]) for cell in cells}
    config["grid"]["encoding"] = list(encodings.values())
    return {**config, "recipe": cells[0].recipe}


def _sweep(device, flags, tree, out):
    if out.exists():
        raise SystemExit(f"{out} exists, and a sweep would resume from it")
    command = [sys.executable, "-m", "posx", "sweep", *flags, "--out", out]
    # `-m` imports the posx of the current folder.
    return seconds(partial(output_of, command, tree), device), pd.read_csv(out / "results.csv")
