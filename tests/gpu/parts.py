"""Each part prints Markdown, and returns whether it passed."""

import tempfile
import time

import torch

import posx
from posx.config.load import load_study
from posx.training.stack import Stack
from posx.training.trainer import Trainer
from tests.benchmarks import stacks
from tests.benchmarks.timing import print_table

CPU = torch.device("cpu")
TOLERANCE = 2e-3  # of a tensor's largest value, or of 1
STEPS = 20


def contract(device, encodings):
    findings = posx.check(encodings, device=str(device))
    for finding in findings.query("not passed").itertuples():
        print(f"- {finding.encoding}: {finding.check}: {finding.detail}")
    print(f"\n{findings.passed.sum()} of {len(findings)} checks of `posx check` passed.")
    return findings.passed.all()


def against_cpu(device, encodings):
    """The same weights and batches, so that rounding has no steps in which to grow."""

    def outcome(name, where):
        (trainer,) = _trainers(name, where, [0])
        trainer.step = STEPS
        loss = trainer.loss_on(trainer.next_batch())
        gradients = torch.autograd.grad(loss, list(trainer.model.parameters()))
        with torch.no_grad():
            logits = trainer.model(torch.arange(2048, device=where).view(2, -1) * 7 % 61, last=500)
        return [loss, *gradients, logits]

    gaps = {name: _gap(outcome(name, device), outcome(name, CPU)) for name in encodings}
    return _within_tolerance("Loss, gradients and logits at 1,024 tokens, against the CPU's", gaps)


def stacked(device, encodings):
    gaps = {}
    for name in encodings:
        together, alone = (_trainers(name, device, [0, 1]) for _ in range(2))
        for advance in [Stack(together).advance, *(trainer.advance for trainer in alone)]:
            for _ in range(STEPS):
                advance()
        weights = ([p for t in side for p in t.result.parameters()] for side in (together, alone))
        gaps[name] = _gap(*weights)
    return _within_tolerance(f"Weights after {STEPS} steps, stacked against alone", gaps)


def sweep(device, _encodings):
    config = {
        "recipe": 2,
        "task": "recall",
        "train": {"length": 40, "steps": 400},
        "eval": {"lengths": ["4x"]},
        "grid": {"encoding": ["t5", "shaw"], "seed": [0, 1]},
    }
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        rows = posx.sweep(config, out=out, device=str(device), stack=2)
    columns = ["encoding", "seed", "length", "status", "exact_match", "precision", "train_seconds"]
    title = f"A stacked sweep on recall, which took {time.monotonic() - started:.0f} s"
    print_table(title, columns, rows[columns].values)
    return rows.run.nunique() == 4 and rows.solved.all() and (rows.status == "ok").all()


def timings(device, _encodings):
    stacks.operations(device)
    stacks.speed(device)
    return True


def _trainers(name, device, seeds):
    train = {"steps": 2 * STEPS, "lr": 0.002, "warmup_steps": 2, "batch_size": 4}
    config = {"recipe": 2, "encoding": name, "train": train, "grid": {"seed": seeds}}
    return [Trainer(cell, device, "float32") for cell in load_study(config).cells]


@torch.no_grad()
def _gap(ours, theirs):
    pairs = [(a.cpu(), b.cpu()) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]).max()


def _within_tolerance(title, gaps):
    rows = [
        [name, f"{gap:.1e}", "ok" if gap <= TOLERANCE else "FAIL"] for name, gap in gaps.items()
    ]
    print_table(title, ["encoding", "largest difference", f"within {TOLERANCE}"], rows)
    return all(gap <= TOLERANCE for gap in gaps.values())


PARTS = {part.__name__: part for part in (contract, against_cpu, stacked, sweep, timings)}
