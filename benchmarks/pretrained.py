"""pythia-70m: scoring against transformers and under each method, decoding, and peak memory."""

import sys
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, DynamicCache

import posx
from benchmarks.timing import in_turns, output_of, peak_bytes, print_table, ratio, spread
from posx import devices
from posx.config.identity import ScoreRequest
from posx.model.pretrained.model import PretrainedModel
from posx.study import load_study
from posx.training.batches import held_out_batch, testing
from posx.training.scoring import score

NAME = "EleutherAI/pythia-70m"
FAR_METHODS = ["rerope", "self_extend", "jet_long", "window(sinks=4)"]
LENGTH = 4096
MEMORY_LENGTH = 16_384
STEPS = 8  # of decoding, in each round


def _open(device):
    (config,) = load_study({"model": {"pretrained": NAME}, "task": "text"}).cells
    return config, PretrainedModel(config.pretrained, config.build_task()).to(device)


def _load(device):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)


def _score(model, config, length, method=None):
    """All that `posx eval` does for one example, with tokenizing and a method's check."""
    return score(model, config, ScoreRequest(length, 1, 0, method), lambda done: None)


def speed(device, threads, rounds=7):
    config, model = _open(device)
    theirs = _load(device)
    task = model.in_its_tokens(config.build_task())
    batch = held_out_batch(config, task, LENGTH, testing(0), 1).to(device)

    @torch.inference_mode()
    def by_transformers():
        output = theirs(batch.tokens, use_cache=False, logits_to_keep=batch.targets.shape[1])
        return F.cross_entropy(output.logits[0], batch.targets[0]).item()

    contenders = {"transformers": by_transformers, "plain": partial(_score, model, config, LENGTH)}
    contenders |= {name: partial(_score, model, config, LENGTH, name) for name in FAR_METHODS}
    with devices.using_threads(threads):
        times = in_turns(contenders, device, rounds)
    others = {"plain": "transformers", **dict.fromkeys(FAR_METHODS, "plain")}
    rows = [
        [name, spread(times[name]), f"{ratio(times[name], times[other]):.2f}x of {other}"]
        for name, other in others.items()
    ]
    title = f"pythia-70m on one example of {LENGTH:,} tokens, threads: {threads}"
    print_table(title, ["method", "ms", "ratio"], rows)


def _decoder(model, prompt):
    """Reads the prompt, and gives a function that has `generate` write the next few tokens."""
    settings = {"cache": DynamicCache(), "do_sample": False, "pad_token_id": 0}
    ids = model.generate(prompt, max_new_tokens=1, **settings)

    def go_on():
        nonlocal ids
        ids = model.generate(ids, max_new_tokens=STEPS, min_new_tokens=STEPS, **settings)

    return go_on


def decoding(device, threads, rounds=7):
    plain = _load(device)
    prompt = torch.randint(1, 50_000, (1, LENGTH), device=device)
    with devices.using_threads(threads):
        contenders = {"unchanged": _decoder(plain, prompt)}
        for name in ["yarn(factor=4)", *FAR_METHODS]:
            model = deepcopy(plain)
            posx.extend(model, name, 2 * LENGTH)
            contenders[name] = _decoder(model, prompt)
        times = in_turns(contenders, device, rounds)
    rows = [
        [name, spread(own, per=STEPS), f"{ratio(times['unchanged'], own):.2f}x"]
        for name, own in times.items()
    ]
    title = f"pythia-70m's generate after {LENGTH:,} tokens, threads: {threads}"
    print_table(title, ["posx.extend", "ms for a token", "speed"], rows)


def memory(device):
    rows = []
    for method in ("plain", *FAR_METHODS):
        command = [sys.executable, "-m", __name__, method, str(device)]
        peak = float(output_of(command))
        rows.append([method, f"{peak / 1e9:.2f}"])
    print_table(f"pythia-70m on {MEMORY_LENGTH:,} tokens", ["method", "peak memory, GB"], rows)


if __name__ == "__main__":
    method = sys.argv[1]
    device = torch.device(sys.argv[2])
    config, model = _open(device)
    _score(model, config, MEMORY_LENGTH, None if method == "plain" else method)
    print(peak_bytes(device))
