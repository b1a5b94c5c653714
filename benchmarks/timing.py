"""Timing contenders alternately, so that a noisy machine slows all of them alike."""

import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from posx.study import load_study

SIX = ["sinusoidal", "learned", "shaw", "t5", "rope", "alibi"]


def default_config(encoding, task, seed=0):
    config = {"encoding": encoding, "task": task, "seed": seed}
    return load_study(config).cells[0]


def seconds(work, device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def output_of(command, folder=None):
    """Its stdout. Its stderr is shown only if it fails."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr or f"{command} exited with {done.returncode}")
    return done.stdout


def in_turns(contenders, device, rounds):
    """The seconds that each took in each round, after one round to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            times[name].append(seconds(work, device))
    return {name: values[1:] for name, values in times.items()}


def peak_bytes(device):
    """Of the GPU's memory, or else of the whole process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss would include the parent's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def ratio(slower, faster):
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))


def spread(times, per=1, digits=1):
    """Milliseconds: the median, and the quartiles."""
    low, median, high = (1000 * value / per for value in statistics.quantiles(times, n=4))
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def fastest(times, names):
    return min(names, key=lambda name: statistics.median(times[name]))


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
