"""Wall time until a run is solved. Validation is not on the clock, for either side."""

from copy import deepcopy
from functools import partial

import torch

from posx import devices
from posx.batches import held_out_batch, training_batch
from posx.records import SOLVED_AT
from posx.tasks.base import UNSCORED
from posx.training import Trainer
from tests.benchmarks import peer
from tests.benchmarks.timing import default_config, fastest, in_turns, print_table, seconds

LEARNING_RATES = (3e-3, 1e-2, 1e-3)
CAP = 3.5  # times posx's time
CHECK_EVERY = 100
AVERAGING = 0.01


@torch.inference_mode()
def _exact_match(logits_of, batch):
    right = (logits_of(batch).argmax(-1) == batch.targets) | (batch.targets == UNSCORED)
    return right.all(1).float().mean().item()


def _time_posx(config, device, validation):
    trainer = Trainer(config, device, devices.choose_precision("auto", device))
    spent = 0.0
    while trainer.step < config.train.steps:
        spent += seconds(lambda: [trainer.advance() for _ in range(CHECK_EVERY)], device)
        logits_of = lambda batch: trainer.model(batch.tokens, last=batch.targets.shape[1])  # noqa: E731
        if _exact_match(logits_of, validation) >= SOLVED_AT:
            return spent, True
    return spent, False


def _time_peer(config, device, validation, setting, lr, cap):
    """Seconds, or None at the cap, and the best exact match that it reached.

    No decay can be planned for a run of unknown length. In its place the peer gets a moving average
    of its weights, free of charge, and counts as solved when either set of weights is.
    """
    rival, task = peer.Peer(config, device, setting, lr=lr), config.build_task()
    average = deepcopy(rival)
    weights = [[p.data for p in side.model.parameters()] for side in (average, rival)]
    spent, step, best = 0.0, 0, 0.0
    while spent < cap:
        for _ in range(CHECK_EVERY):
            batch = training_batch(config, task, step).to(device)
            step += 1
            rival.optimizer.param_groups[0]["lr"] = lr * min(1, step / config.train.warmup_steps)
            spent += seconds(partial(rival.step, batch), device)
            for mean, weight in zip(*weights, strict=True):
                mean.lerp_(weight, AVERAGING)
        best = max(best, *(_exact_match(side.logits, validation) for side in (rival, average)))
        if best >= SOLVED_AT:
            return spent, best
    return None, best


def run(device, threads, cells):
    rows = []
    for name, task_name in cells:
        config = default_config(name, task_name)
        task, settings = config.build_task(), peer.settings(config, device)
        validation = held_out_batch(config, task, config.train.length, ("validation",), 256)
        validation, batch = validation.to(device), training_batch(config, task, 1000).to(device)
        with devices.using_threads(threads):
            steps = {s: partial(peer.Peer(config, device, s).step, batch) for s in settings}
            setting = fastest(in_turns(steps, device, 15), settings)
            ours, solved = _time_posx(config, device, validation)
            cap, winner, highest = CAP * ours, None, 0.0
            for lr in LEARNING_RATES:
                spent, best = _time_peer(config, device, validation, setting, lr, cap)
                highest = max(highest, best)
                if spent is not None and (winner is None or spent < cap):
                    cap, winner = spent, lr
        theirs = (
            f"{cap:.1f}, at lr {winner:g}" if winner else f"never in {cap:.0f} (best {highest:.2f})"
        )
        verdict = f"{'' if winner else 'over '}{cap / ours:.1f}x" if solved else "posx not solved"
        rows.append([f"{name}, {task_name}", f"{ours:.1f}", theirs, verdict])
    print_table(
        f"Time until solved, threads: {threads}", ["cell", "posx, s", "peer, s", "ratio"], rows
    )
