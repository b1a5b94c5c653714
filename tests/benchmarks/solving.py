"""Wall time until a run is solved. Validation is not on the clock, for either side.

A falling learning rate can't be planned for a run of unknown length. In its place both sides get a
moving average of their weights, off the clock, and count as solved when either set of weights is.
"""

from copy import deepcopy
from functools import partial

import torch

from posx import devices
from posx.tasks.base import UNSCORED
from posx.tasks.metrics import EXACT_MATCH
from posx.training.batches import held_out_batch, training_batch
from posx.training.trainer import Trainer
from tests.benchmarks import peer
from tests.benchmarks.timing import default_config, fastest, in_turns, print_table, seconds

LEARNING_RATES = (1e-2, 3e-3, 1e-3)
CAP = 3.2  # times posx's time
SOLVED_AT = EXACT_MATCH.learned_at
CHECK_EVERY = 25
AVERAGING = 0.01


@torch.inference_mode()
def _exact_match(model, batch):
    guesses = model(batch.tokens)[:, -batch.targets.shape[1] :].argmax(-1)
    return ((guesses == batch.targets) | (batch.targets == UNSCORED)).all(1).float().mean().item()


def _progress(model, timed_step, validation):
    """Yields the steps and seconds so far, and the exact match of the weights and their average."""
    average, spent, step = deepcopy(model), 0.0, 0
    while True:
        spent += timed_step(step)
        step += 1
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(weight.data, max(AVERAGING, 4 / (step + 3)))
        if step % (CHECK_EVERY if step < 500 else 4 * CHECK_EVERY) == 0:
            yield step, spent, _exact_match(model, validation), _exact_match(average, validation)


def _time_posx(config, device, validation):
    """Seconds until either set of weights is solved, and until the plain ones are."""
    trainer, first = Trainer(config, device, devices.choose_precision("auto", device)), None
    progress = _progress(trainer.model, lambda _: seconds(trainer.advance, device), validation)
    for step, spent, plain, averaged in progress:
        if first is None and max(plain, averaged) >= SOLVED_AT:
            first = spent
        if plain >= SOLVED_AT or step >= config.train.steps:
            return first, spent if plain >= SOLVED_AT else None


def _time_peer(config, device, validation, setting, lr, cap):
    """Seconds, or None at the cap."""
    rival, task = peer.Peer(config, device, setting, lr=lr), config.build_task()

    def timed_step(step):
        rival.optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / config.train.warmup_steps)
        return seconds(partial(rival.step, training_batch(config, task, step).to(device)), device)

    for _, spent, plain, averaged in _progress(rival.model, timed_step, validation):
        if spent > cap or max(plain, averaged) >= SOLVED_AT:
            return spent if spent <= cap else None


def _race(config, device):
    task, settings = config.build_task(), peer.settings(config, device)
    validation = held_out_batch(config, task, config.train.length, ("validation",), 256).to(device)
    batch = training_batch(config, task, 1000).to(device)
    steps = {
        setting: partial(peer.Peer(config, device, setting).step, batch) for setting in settings
    }
    setting = fastest(in_turns(steps, device, 15), settings)
    ours, unaveraged = _time_posx(config, device, validation)
    if ours is None:
        return ["never", "never", "not run", ""]
    cap, winner = CAP * ours, None
    for lr in LEARNING_RATES:
        if spent := _time_peer(config, device, validation, setting, lr, cap):
            cap, winner = spent, lr
    return [
        f"{ours:.1f}",
        f"{unaveraged:.1f}" if unaveraged else "never",
        f"{cap:.1f}, at lr {winner:g}" if winner else f"not within {cap:.0f}",
        f"{'' if winner else 'over '}{cap / ours:.1f}x",
    ]


def run(device, threads, cells):
    with devices.using_threads(threads):
        rows = [[", ".join(cell), *_race(default_config(*cell), device)] for cell in cells]
    header = ["cell", "posx, s", "posx unaveraged, s", "peer, s", "ratio"]
    print_table(f"Time until solved, threads: {threads}", header, rows)
