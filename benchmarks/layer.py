"""posx.Attention and posx.Cache: decoding, and one layer at a real size, beside x-transformers."""

from functools import partial
from itertools import accumulate

import torch
from torch.profiler import profile
from x_transformers import Attention
from x_transformers.x_transformers import AlibiPositionalBias, RelativePositionBias, RotaryEmbedding

import posx
from benchmarks import peer
from benchmarks.timing import default_config, fastest, in_turns, print_table, ratio, spread
from posx import devices
from posx.model.build import new_model
from posx.model.generate import decode_greedily

ENCODINGS = ["rope", "alibi", "t5"]
STEPS = 32  # tokens decoded in each round
WIDTH, HEADS, LENGTH = 512, 8, 2048


@torch.no_grad()
def predict(device, prompt_length=2000, count=500, sampled=10):
    """Without a cache, every tenth of the way is timed, and stands for the steps around it."""
    rows = []
    for name in ENCODINGS:
        model = new_model(default_config(name, "copy")).to(device).eval()
        tokens = torch.randint(4, 68, (1, prompt_length + count), device=device)
        lengths = range(prompt_length + count // sampled // 2, tokens.shape[1], count // sampled)
        contenders = {
            "cached": partial(decode_greedily, model, tokens[0, :prompt_length].tolist(), count),
            "whole": partial(_each_from_the_start, model, tokens, lengths),
        }
        with devices.using_threads(1):
            times = in_turns(contenders, device, 3)
        whole = [spent * count / sampled for spent in times["whole"]]
        rows.append(
            [name, spread(times["cached"]), spread(whole), f"{ratio(whole, times['cached']):.0f}x"]
        )
    header = ["encoding", "with the cache, ms", "without, ms", "ratio"]
    print_table(f"{count} tokens after a prompt of {prompt_length:,}, threads: 1", header, rows)


def _each_from_the_start(model, tokens, lengths):
    for length in lengths:
        model(tokens[:, :length], last=1)


def _our_steps(config, prompt):
    model, cache = new_model(config).to(prompt.device).eval(), posx.Cache()
    model(prompt, last=1, cache=cache)
    return lambda: [model(prompt[:, -1:], cache=cache) for _ in range(STEPS)]


def _their_steps(config, prompt, setting):
    model = peer.Peer(config, prompt.device, setting, max_length=2 * prompt.shape[1]).model.eval()
    with devices.autocast(setting.precision, prompt.device):
        cache = model(prompt, return_intermediates=True)[1]

    def steps():
        nonlocal cache, prompt
        # As its own `generate` does, which passes the whole sequence beside the cache.
        with devices.autocast(setting.precision, prompt.device):
            for _ in range(STEPS):
                prompt = torch.cat([prompt, prompt[:, -1:]], dim=1)
                cache = model(prompt, return_intermediates=True, cache=cache)[1]

    return steps


@torch.no_grad()
def decode(device):
    rows = []
    for name in ENCODINGS:
        config = default_config(name, "copy")
        for context in (512, 4096):
            prompt, settings = (
                torch.randint(4, 68, (1, context), device=device),
                peer.settings(config, device),
            )
            with devices.using_threads(1):
                contenders = {
                    setting: _their_steps(config, prompt, setting) for setting in settings
                }
                times = in_turns({"posx": _our_steps(config, prompt), **contenders}, device, 5)
            best = fastest(times, settings)
            spreads = [spread(times[side], STEPS, digits=2) for side in ("posx", best)]
            rows.append(
                [name, context, *spreads, best, f"{ratio(times[best], times['posx']):.2f}x"]
            )
    header = ["encoding", "context", "posx, ms", "peer, ms", "peer's setting", "ratio"]
    print_table("Decoding one token, threads: 1", header, rows)


def _their_layer(name, flash, device):
    layer = Attention(WIDTH, dim_head=WIDTH // HEADS, heads=HEADS, causal=True, flash=flash).to(
        device
    )
    if name == "rope":
        rotary = RotaryEmbedding(WIDTH // HEADS).to(device)
        return lambda x: layer(x, rotary_pos_emb=rotary(torch.arange(LENGTH, device=device)))
    if name == "alibi":
        return partial(layer, rel_pos=AlibiPositionalBias(HEADS, HEADS).to(device))
    return partial(layer, rel_pos=RelativePositionBias(1, causal=True, heads=HEADS).to(device))


def _both_ways(layer, x):
    layer(x).sum().backward()


def _peak_bytes(build, x):
    """Of the tensors that a new layer's first pass allocates, so that a cached bias counts."""
    layer = build()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _both_ways(layer, x)
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as profiler:
        _both_ways(layer, x)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def real_size(device):
    x, rows = torch.randn(1, LENGTH, WIDTH, device=device, requires_grad=True), []
    for name in ENCODINGS:
        settings = ["no flash"] if name == "t5" else ["flash", "no flash"]
        builders = {s: partial(_their_layer, name, s == "flash", device) for s in settings}
        builders["posx"] = lambda name=name: posx.Attention(WIDTH, HEADS, name, LENGTH).to(device)
        with devices.using_threads(1):
            times = in_turns(
                {k: partial(_both_ways, b(), x) for k, b in builders.items()}, device, 3
            )
            best = fastest(times, settings)
            peaks = [f"{_peak_bytes(builders[side], x) / 1e6:.0f}" for side in ("posx", best)]
        speed = f"{ratio(times[best], times['posx']):.2f}x"
        rows.append([name, spread(times["posx"]), spread(times[best]), best, speed, *peaks])
    header = ["encoding", "posx, ms", "peer, ms", "peer's setting", "ratio", "posx, MB", "peer, MB"]
    print_table(
        f"One layer both ways: width {WIDTH}, {LENGTH:,} tokens, float32, threads: 1", header, rows
    )
