"""`make test-gpu`: checks posx on this machine's GPU, and writes one report to send to us.

It needs nothing but posx's own dependencies, and no network. Each part prints Markdown, and
returns whether it passed.
"""

import argparse
import io
import platform
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch

import posx
from benchmarks import stacks
from benchmarks.timing import print_table
from posx import devices
from posx.encodings import ENCODINGS
from posx.study import load_study
from posx.training.stack import Stack
from posx.training.trainer import Trainer

NAMES = [name for name in ENCODINGS if name != "mix"]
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
        together = _trainers(name, device, [0, 1])
        alone = _trainers(name, device, [0, 1])
        for advance in [Stack(together).advance, *(trainer.advance for trainer in alone)]:
            for _ in range(STEPS):
                advance()
        weights = (
            [p for t in side for p in t.stored_model.parameters()] for side in (together, alone)
        )
        gaps[name] = _gap(*weights)
    return _within_tolerance(f"Weights after {STEPS} steps, stacked against alone", gaps)


@torch.no_grad()
def decoded(device, encodings):
    gaps = {}
    x = torch.randn(3, 40, 64, device=device)
    tokens = torch.randint(8, (3, 40), device=device)
    for name in encodings:
        sink = name not in ("stick_breaking", "gated_delta", "pointer")  # which refuse one
        options = {"kv_heads": 2, "separators": [1], "canon": True, "gate": True, "sink": sink}
        layer = posx.Attention(64, 4, name, 64, **options).to(device)
        cache = posx.Cache()
        chunks = zip(*(part.split([30, *[1] * 10], dim=1) for part in (x, tokens)), strict=True)
        steps = [layer(new, tokens=ids, mask=ids > 0, cache=cache) for new, ids in chunks]
        gaps[name] = _gap([torch.cat(steps, dim=1)], [layer(x, tokens=tokens, mask=tokens > 0)])
    return _within_tolerance("A padded batch through posx.Cache, against one pass", gaps)


def sweep(device, _encodings):
    config = {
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
    config = {"encoding": name, "train": train, "grid": {"seed": seeds}}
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


PARTS = {part.__name__: part for part in (contract, against_cpu, stacked, decoded, sweep, timings)}


def main(words):
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the checks themselves")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--encodings", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--report", type=Path, default=Path("results/gpu-report.md"))
    arguments = parser.parse_args(words)
    try:
        device = devices.choose_device(arguments.device)
    except posx.PosxError as error:
        parser.error(str(error))

    sections = [
        f"# posx {posx.__version__} on {devices.hardware_name(device)}",
        f"torch {torch.__version__} (CUDA {torch.version.cuda}), Python "
        f"{platform.python_version()}, {platform.platform()}, {devices.usable_cores()} cores, "
        f"{devices.usable_memory(device) / 1e9:.0f} GB on {device}.",
    ]
    failed = []
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        passed, seconds, text = _attempt(PARTS[name], device, arguments.encodings)
        if not passed:
            failed.append(name)
        verdict = f"{name}: {'passed' if passed else 'FAILED'}, in {seconds:.0f} s"
        print(verdict, flush=True)
        sections += [f"## {verdict}", text.strip()]
        # After each part, so that a crash of the driver leaves what came before it.
        arguments.report.write_text("\n\n".join(sections) + "\n", "utf-8")
    print(f"Wrote {arguments.report}")
    return int(bool(failed))


def _attempt(part, device, encodings):
    started = time.monotonic()
    with redirect_stdout(io.StringIO()) as text, devices.pinned():
        try:
            passed = part(device, encodings)
        except Exception:
            passed = False
            print(f"```\n{traceback.format_exc()}```")
    return passed, time.monotonic() - started, text.getvalue()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
