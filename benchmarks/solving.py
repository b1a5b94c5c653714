"""Training time until a run is solved. Validation is off the clock for both sides.

posx's side is `posx.train` with `train.stop_at`, so it is judged on the weights that it stores. The
peer runs twice: as a user would script it, on plain batches at the training length, and with posx's
curriculum and weight average. It gets posx's warm-up in both.
"""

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

CELLS = [f"{name}:{task}" for task in ("copy", "recall") for name in ("t5", "rope", "alibi")]
LEARNING_RATES = (3e-3, 1e-2, 1e-3)  # the likeliest first, since the best so far caps the rest
CAP = 3  # times posx's time


def _time_posx(config, device):
    """Seconds, or None if its schedule ends first."""
    stop = {"train.stop_at": EXACT_MATCH.learned_at}
    with tempfile.TemporaryDirectory() as out:
        (row,) = posx.train(config.to_dict(), stop, out=out, device=str(device)).itertuples()
        stored = posx.load_run(row.path, device=str(device)).model
    return row.train_seconds if _solved(stored, _validation(config, device)) else None


def _validation(config, device):
    task = config.build_task()
    length = config.train.length
    firsts = range(0, VALIDATION_EXAMPLES, 64)
    return [held_out_batch(config, task, length, VALIDATION, 64, at).to(device) for at in firsts]


def _solved(model, batches):
    found = Tally()
    for batch in batches:
        found += tally(lambda tokens, positions, last: model(tokens)[:, -last:], [batch])
        if not EXACT_MATCH.holds(1 - (found.examples - found.exact) / VALIDATION_EXAMPLES):
            return False
    return True


def _plain_batch(config, task, step):
    train = config.train
    return held_out_batch(
        config, task, train.length, ("peer", 0), train.batch_size, step * train.batch_size
    )


def _time_peer(config, device, setting, plain, lr, cap):
    """Seconds, or None at the cap."""
    rival = peer.Peer(config, device, setting, lr=lr)
    task = config.build_task()
    average = deepcopy(rival.model)
    validation = _validation(config, device)
    means = [p.data for p in average.parameters()]
    weights = [p.data for p in rival.model.parameters()]
    spent = 0
    for step in count():
        rival.optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / config.train.warmup_steps)
        batch = (_plain_batch if plain else training_batch)(config, task, step).to(device)
        spent += seconds(partial(rival.step, batch), device)
        torch._foreach_lerp_(means, weights, 1 if plain else averaging_rate(config.train, step))
        if spent > cap:
            return None
        if (step + 1) % STOP_CHECK_EVERY == 0 and _solved(average, validation):
            return spent


def _race(config, device):
    if (ours := _time_posx(config, device)) is None:
        return ["never", *["not run", ""] * 2]
    setting = peer.fastest_setting(config, device)
    row = [f"{ours:.1f}"]
    for plain in (True, False):
        cap = CAP * ours
        winner = None
        for lr in LEARNING_RATES:
            if spent := _time_peer(config, device, setting, plain, lr, cap):
                cap = spent
                winner = lr
        theirs = f"{cap:.1f}, at lr {winner:g}" if winner else f"not within {cap:.0f}"
        row += [theirs, f"{'' if winner else 'over '}{cap / ours:.2f}x"]
    return row


def run(device, cells):
    with devices.using_threads(1):
        rows = [
            [c.replace(":", ", "), *_race(default_config(*c.split(":")), device)] for c in cells
        ]
    header = ["run", "posx, s", "plain peer, s", "ratio", "peer with curriculum, s", "ratio"]
    print_table("Time until solved, threads: 1", header, rows)
