"""The training step, on the same batches."""

import statistics
from collections import Counter
from functools import partial

import torch

from benchmarks import peer
from benchmarks.timing import default_config, fastest, in_turns, print_table, ratio, spread
from posx import devices
from posx.training.batches import training_batch
from posx.training.trainer import Trainer

STEPS = 10
FIRST_STEP = 1000
ROUNDS = 7


def take_steps(trainer):
    trainer.step = FIRST_STEP
    for _ in range(STEPS):
        trainer.advance()


def _theirs(rival, batches):
    for batch in batches:
        rival.step(batch)


def _batches(config, task):
    return [training_batch(config, task, FIRST_STEP + step) for step in range(STEPS)]


def run(device, threads):
    rows = []
    ratios = []
    for task_name in ("copy", "recall"):
        for name in peer.ENCODINGS:
            config = default_config(name, task_name)
            trainer = Trainer(config, device, devices.choose_precision("auto", device))
            # The peer's batches are made beforehand. posx pays for its own.
            batches = [batch.to(device) for batch in _batches(config, trainer.task)]
            settings = peer.settings(config, device)
            contenders = {
                s: partial(_theirs, peer.Peer(config, device, s), batches) for s in settings
            }
            contenders["posx"] = partial(take_steps, trainer)
            contenders["batches"] = partial(_batches, config, trainer.task)
            with devices.using_threads(threads):
                times = in_turns(contenders, device, ROUNDS)
            best = fastest(times, settings)
            equal = fastest(times, [s for s in settings if s.precision == trainer.precision])
            ratios.append(ratio(times[best], times["posx"]))
            rows.append(
                [
                    f"{name}, {task_name}",
                    spread(times["posx"], STEPS),
                    spread(times[best], STEPS),
                    best,
                    f"{ratios[-1]:.2f}x",
                    f"{ratio(times[equal], times['posx']):.2f}x",
                    f"{ratio(times['batches'], times['posx']):.1%}",
                ]
            )
    rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}x", "", ""])
    header = ["cell", "posx, ms", "peer, ms", "peer's setting", "ratio", "at equal precision"]
    print_table(f"Training step, threads: {threads}", [*header, "batch's share"], rows)


def profile(device, name="sinusoidal"):
    """Where the step goes, in the cell where posx gains least."""
    config = default_config(name, "copy")
    trainer = Trainer(config, device, "float32")
    rival = peer.Peer(config, device, peer.Setting(True, "float32"))
    sides = [partial(take_steps, trainer), partial(_theirs, rival, _batches(config, trainer.task))]
    kinds = {
        "aten::mm": "linear layers",
        "aten::bmm": "Muon's products",
        "aten::baddbmm": "Muon's products",
    }
    spent = [Counter(), Counter()]
    with devices.using_threads(1):
        for round_number in range(6):
            for side, totals in zip(sides, spent, strict=True):
                with torch.profiler.profile() as profiler:
                    side()
                for event in profiler.key_averages() if round_number else ():
                    kind = (
                        "attention"
                        if "flash" in event.key
                        else kinds.get(event.key, "other operations")
                    )
                    totals[kind] += event.self_cpu_time_total / 1000 / STEPS / 5
    rows = [
        [kind, *(f"{totals[kind]:.1f}" for totals in spent)] for kind, _ in spent[0].most_common()
    ]
    print_table(
        f"Profile of a step: {name}, copy, threads: 1", ["work", "posx, ms", "peer, ms"], rows
    )
