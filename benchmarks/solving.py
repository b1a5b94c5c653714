"""Training time until a run is solved. Validation is off the clock for both sides.

posx's side is `posx.train` with `train.stop_at`, so it is judged on the weights that it stores. The
peer gets posx's batches, curriculum included, with its warm-up and its weight average.
"""

import statistics
import tempfile
from copy import deepcopy
from functools import partial
from itertools import count

import torch

import posx
from benchmarks import peer
from benchmarks.timing import default_config, print_table, seconds
from posx import devices
from posx.tasks.metrics import EXACT_MATCH
from posx.training.batches import VALIDATION, held_out_batch, training_batch
from posx.training.scoring import Tally, tally
from posx.training.trainer import STOP_CHECK_EVERY, VALIDATION_EXAMPLES, averaging_rate

CELLS = [f"{name}:{task}" for task in ("copy", "recall") for name in peer.ENCODINGS]
LEARNING_RATES = (1e-2, 3e-3, 1e-3)
CAP = 5  # times posx's time


def _time_posx(config, device):
    """Seconds, or None if its schedule ends first."""
    stop = {"train.stop_at": EXACT_MATCH.learned_at}
    with tempfile.TemporaryDirectory() as out:
        (row,) = posx.train(config.to_dict(), stop, out=out, device=str(device)).itertuples()
        stored = posx.load_run(row.path, device=str(device)).model
    return row.train_seconds if _solved(stored, _validation(config, device)) else None


def _validation(config, device):
    task, length = config.build_task(), config.train.length
    firsts = range(0, VALIDATION_EXAMPLES, 64)
    return [held_out_batch(config, task, length, VALIDATION, 64, at).to(device) for at in firsts]


def _solved(model, batches):
    found = Tally()
    for batch in batches:
        found += tally(lambda tokens, positions, last: model(tokens)[:, -last:], [batch])
        if not EXACT_MATCH.holds(1 - (found.examples - found.exact) / VALIDATION_EXAMPLES):
            return False
    return True


def _time_peer(config, device, setting, lr, cap):
    """Seconds, or None at the cap."""
    rival, task = peer.Peer(config, device, setting, lr=lr), config.build_task()
    average, validation, spent = deepcopy(rival.model), _validation(config, device), 0
    means, weights = ([p.data for p in model.parameters()] for model in (average, rival.model))
    for step in count():
        rival.optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / config.train.warmup_steps)
        spent += seconds(partial(rival.step, training_batch(config, task, step).to(device)), device)
        torch._foreach_lerp_(means, weights, averaging_rate(config.train, step))
        if spent > cap:
            return None
        if (step + 1) % STOP_CHECK_EVERY == 0 and _solved(average, validation):
            return spent


def _race(config, device):
    """The ratio, and the rest of the table's row."""
    if (ours := _time_posx(config, device)) is None:
        return None, ["never", "not run", ""]
    setting, cap, winner = peer.fastest_setting(config, device), CAP * ours, None
    for lr in LEARNING_RATES:
        if spent := _time_peer(config, device, setting, lr, cap):
            cap, winner = spent, lr
    theirs = f"{cap:.1f}, at lr {winner:g}" if winner else f"not within {cap:.0f}"
    return cap / ours, [f"{ours:.1f}", theirs, f"{'' if winner else 'over '}{cap / ours:.2f}x"]


def run(device, cells):
    with devices.using_threads(1):
        races = {cell: _race(default_config(*cell.split(":")), device) for cell in cells}
    rows = [[cell.replace(":", ", "), *row] for cell, (_, row) in races.items()]
    if all(ratios := [ratio for ratio, _ in races.values()]):
        rows.append(
            ["geometric mean, at least", "", "", f"{statistics.geometric_mean(ratios):.2f}x"]
        )
    print_table("Time until solved, threads: 1", ["run", "posx, s", "peer, s", "ratio"], rows)
