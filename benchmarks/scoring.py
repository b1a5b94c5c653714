"""Scoring long copy examples: against the peer, against nope, and peak memory."""

import json
import sys
from functools import partial

import torch

import posx
from benchmarks import peer
from benchmarks.timing import (
    SIX,
    default_config,
    fastest,
    in_turns,
    output_of,
    peak_bytes,
    print_table,
    ratio,
    spread,
)
from posx import devices
from posx.model.build import new_model
from posx.training.batches import held_out_batch

TOKENS = 8192  # in one forward pass, as `posx eval` takes them on a CPU
MEMORY_LENGTH = 65_536
EXPLICIT_LENGTH = 16_384
EXPLICIT = ["kerple", "pope", "stick_breaking", "cope", "path"]
EXPLICIT += [{"name": "rope", "proportion": 0.75}, {"name": "nope", "entmax": 1.5}]


def one_pass(name, length, device, out=None):
    """Trained into `out`, if it is given: which keys ALiBi can skip depends on the weights."""
    config = default_config(name, "copy")
    count = max(1, TOKENS // length)
    batch = held_out_batch(config, config.build_task(), length, ("test", 0), count).to(device)
    if out:
        (row,) = posx.train(config.to_dict(), out=out, device=str(device)).itertuples()
    model = (posx.load_run(row.path).model if out else new_model(config)).to(device).eval()
    return config, batch, partial(model, batch.tokens, last=batch.targets.shape[1])


@torch.inference_mode()
def against_peer(device, threads, out, length=2048):
    rows = []
    for name in peer.ENCODINGS:
        config, batch, ours = one_pass(name, length, device, out)
        settings = peer.settings(config, device)
        contenders = {"posx": ours}
        for setting in settings:
            rival = peer.Peer(config, device, setting, max_length=length)
            rival.model.eval()
            contenders[setting] = partial(rival.logits, batch)
        with devices.using_threads(threads):
            first = in_turns(contenders, device, 1)
            best = fastest(first, settings)
            equal = fastest(first, [s for s in settings if s.precision == "float32"])
            times = in_turns({key: contenders[key] for key in ("posx", best, equal)}, device, 5)
        ratios = [f"{ratio(times[setting], times['posx']):.1f}x" for setting in (best, equal)]
        rows.append([name, spread(times["posx"]), spread(times[best]), best, *ratios])
    header = ["encoding", "posx, ms", "peer, ms", "peer's setting", "ratio", "at equal precision"]
    print_table(f"Scoring {TOKENS // length} x {length} tokens, threads: {threads}", header, rows)


@torch.inference_mode()
def against_nope(device, threads, out):
    rows = {name: [name] for name in ["nope", *SIX]}
    for length in (2048, 8192):
        contenders = {name: one_pass(name, length, device, out)[2] for name in rows}
        with devices.using_threads(threads):
            times = in_turns(contenders, device, 7)
        for name, row in rows.items():
            row += [spread(times[name]), f"{ratio(times[name], times['nope']):.2f}x"]
    header = ["encoding", "4 x 2,048, ms", "of nope's", "1 x 8,192, ms", "of nope's"]
    print_table(f"Scoring against nope, threads: {threads}", header, rows.values())


def memory(device):
    what = "GPU memory" if device.type == "cuda" else "resident memory of the whole process"
    for length, specs in ((MEMORY_LENGTH, [*SIX, "pointer"]), (EXPLICIT_LENGTH, EXPLICIT)):
        rows = []
        for spec in specs:
            command = [sys.executable, "-m", __name__, json.dumps(spec), str(length), str(device)]
            peak = float(output_of(command))
            rows.append([default_config(spec, "copy").encoding.label, f"{peak / 1e9:.2f}"])
        print_table(f"One example of {length:,} tokens", ["encoding", f"peak {what}, GB"], rows)


def _print_peak_bytes(name, length, device):
    with torch.inference_mode():
        one_pass(name, length, device)[2]()
    print(peak_bytes(device))


if __name__ == "__main__":
    _print_peak_bytes(json.loads(sys.argv[1]), int(sys.argv[2]), torch.device(sys.argv[3]))
