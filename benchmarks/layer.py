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
WIDTH = 512
HEADS = 8
LENGTH = 2048
SERVING_WIDTH = 256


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
    model = new_model(config).to(prompt.device).eval()
    cache = posx.Cache()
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
            prompt = torch.randint(4, 68, (1, context), device=device)
            settings = peer.settings(config, device)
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


def _their_layer(name, width, flash, device):
    """A function of x, and of how many tokens there are with the cached ones."""
    layer = Attention(width, dim_head=width // HEADS, heads=HEADS, causal=True, flash=flash)
    layer.to(device)
    if name == "rope":
        rotary = RotaryEmbedding(width // HEADS).to(device)

        def rotated(x, length=LENGTH, **given):
            return layer(x, rotary_pos_emb=rotary(torch.arange(length, device=device)), **given)

        return rotated
    if name == "alibi":
        bias = AlibiPositionalBias(HEADS, HEADS).to(device)
    else:
        bias = RelativePositionBias(1, causal=True, heads=HEADS).to(device)
    return lambda x, length=LENGTH, **given: layer(x, rel_pos=bias, **given)


def _their_settings(name):
    return ["no flash"] if name == "t5" else ["flash", "no flash"]


def _our_generation(layer, x, mask):
    """Fills a cache, and returns the steps after the prompts."""
    cache = posx.Cache()
    layer(x, mask=mask, cache=cache)
    return lambda: [layer(x[:, -1:], mask=mask[:, -1:], cache=cache) for _ in range(STEPS)]


def _their_generation(layer, x, mask):
    cache = layer(x, x.shape[1], mask=mask, return_intermediates=True)[1]

    def steps():
        nonlocal cache, mask
        for _ in range(STEPS):
            mask = torch.cat([mask, mask[:, -1:]], dim=1)
            given = {"mask": mask, "cache": cache, "return_intermediates": True}
            cache = layer(x[:, -1:], mask.shape[1], **given)[1]

    return steps


@torch.no_grad()
def padded_batch(device, batch=32, longest=128):
    x = torch.randn(batch, longest, SERVING_WIDTH, device=device)
    equal = torch.ones(batch, longest, dtype=torch.bool, device=device)
    padded = equal.cumsum(1) > 3 * torch.arange(batch, device=device)[:, None]
    rows = []
    for name in ENCODINGS:
        ours = posx.Attention(SERVING_WIDTH, HEADS, name, 512).to(device).eval()
        prompts = {
            "equal": partial(_our_generation, ours, x, equal),
            "padded": partial(_our_generation, ours, x, padded),
        }
        for setting in _their_settings(name):
            theirs = _their_layer(name, SERVING_WIDTH, setting == "flash", device)
            prompts[setting] = partial(_their_generation, theirs, x, padded)
        for part in ("the prompts", f"{STEPS} steps"):
            with devices.using_threads(1):
                work = prompts if part == "the prompts" else {k: f() for k, f in prompts.items()}
                times = in_turns(work, device, 5)
            best = fastest(times, _their_settings(name))
            spreads = [spread(times[side]) for side in ("equal", "padded", best)]
            ratios = [ratio(times["padded"], times[side]) for side in ("equal", best)]
            rows.append([name, part, *spreads, *(f"{value:.2f}" for value in ratios)])
    header = ["encoding", "part", "equal, ms", "padded, ms", "peer on padded, ms"]
    print_table(
        f"{batch} prompts of up to {longest} tokens, width {SERVING_WIDTH}, threads: 1",
        [*header, "padded / equal", "padded / peer"],
        rows,
    )


def packed_documents(device, count=16, tokens=4096):
    """Documents of one length are the hard case, since their batch has no padding."""
    equal = torch.full((count,), tokens // count)
    uneven = equal + 12 * (2 * torch.arange(count) - count + 1)
    rows = []
    for name in ENCODINGS:
        layer = posx.Attention(SERVING_WIDTH, HEADS, name, 512).to(device)
        for lengths in (equal, uneven):
            documents = torch.arange(count).repeat_interleave(lengths)[None].to(device)
            mask = (torch.arange(lengths.max()) < lengths[:, None]).to(device)
            row = torch.randn(1, tokens, SERVING_WIDTH, device=device, requires_grad=True)
            batch = torch.randn(*mask.shape, SERVING_WIDTH, device=device, requires_grad=True)
            contenders = {
                "packed": partial(_both_ways, partial(layer, documents=documents), row),
                "batch": partial(
                    _both_ways, partial(layer, mask=None if mask.all() else mask), batch
                ),
            }
            with devices.using_threads(1):
                times = in_turns(contenders, device, 5)
            spreads = [spread(times[side]) for side in contenders]
            share = f"{ratio(times['packed'], times['batch']):.2f}"
            rows.append([name, f"{lengths.min()} to {lengths.max()}", *spreads, share])
    header = ["encoding", "lengths", "packed, ms", "as a padded batch, ms", "packed / batch"]
    print_table(f"{tokens:,} tokens in {count} documents, both ways, threads: 1", header, rows)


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
    x = torch.randn(1, LENGTH, WIDTH, device=device, requires_grad=True)
    rows = []
    for name in ENCODINGS:
        settings = _their_settings(name)
        builders = {s: partial(_their_layer, name, WIDTH, s == "flash", device) for s in settings}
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
