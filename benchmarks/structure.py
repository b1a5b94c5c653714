"""`coupled` on one very long example, with the model of structure-record.yaml."""

import sys
from functools import partial

import torch

from benchmarks.timing import output_of, peak_bytes, print_table, seconds
from posx import devices
from posx.config.identity import ScoreRequest
from posx.model.build import new_model
from posx.study import load_study
from posx.training.scoring import score

LENGTHS = (2**16, 2**18, 2**20)


def run(device):
    rows = []
    before = None
    for length in LENGTHS:
        command = [sys.executable, "-m", __name__, str(length), str(device)]
        spent, peak = map(float, output_of(command).split())
        growth = f"{spent / before:.1f}x" if before else ""
        before = spent
        rows.append([f"{length:,}", f"{spent:.2f}", growth, f"{peak / 1e9:.2f}"])
    header = ["tokens", "seconds", "of the row above", "peak memory, GB"]
    print_table("Scoring one addition example with coupled, threads: 1", header, rows)


if __name__ == "__main__":
    length = int(sys.argv[1])
    device = torch.device(sys.argv[2])
    config = next(c for c in load_study("structure-record.yaml").cells if c.task.name == "addition")
    request = ScoreRequest(length, 1, 0, None)
    work = partial(score, new_model(config).to(device).eval(), config, request, lambda done: None)
    with devices.using_threads(1):
        print(sorted(seconds(work, device) for _ in range(3))[1], peak_bytes(device))
