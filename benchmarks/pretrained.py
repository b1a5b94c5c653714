"""Scoring pythia-70m on text: against transformers, ReRoPE against plain, and peak memory."""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.timing import in_turns, output_of, peak_bytes, print_table, ratio, spread
from posx import devices
from posx.config.identity import ScoreRequest
from posx.model.pretrained.files import describe
from posx.model.pretrained.model import PretrainedModel
from posx.study import load_study
from posx.training.batches import held_out_batch, testing
from posx.training.scoring import score

LENGTH = 4096
MEMORY_LENGTH = 16_384


def _open(device):
    (config,) = load_study("pretrained.yaml", find_model=describe).cells
    return config, PretrainedModel(config.pretrained, config.build_task()).to(device)


def _score(model, config, length, method=None):
    """All that `posx eval` does for one example, with tokenizing and a method's check."""
    return score(model, config, ScoreRequest(length, 1, 0, method), lambda done: None)


def speed(device, threads):
    config, model = _open(device)
    theirs = AutoModelForCausalLM.from_pretrained(config.pretrained.name, dtype=torch.float32)
    theirs.to(device)
    task = model.in_its_tokens(config.build_task())
    batch = held_out_batch(config, task, LENGTH, testing(0), 1).to(device)

    @torch.inference_mode()
    def by_transformers():
        output = theirs(batch.tokens, use_cache=False, logits_to_keep=batch.targets.shape[1])
        return F.cross_entropy(output.logits[0], batch.targets[0]).item()

    contenders = {
        "transformers": by_transformers,
        "plain": partial(_score, model, config, LENGTH),
        "rerope": partial(_score, model, config, LENGTH, "rerope"),
    }
    with devices.using_threads(threads):
        times = in_turns(contenders, device, 11)
    rows = [
        [name, spread(times[name]), f"{ratio(times[name], times[other]):.2f}x of {other}"]
        for name, other in (("plain", "transformers"), ("rerope", "plain"))
    ]
    title = f"pythia-70m on one example of {LENGTH:,} tokens, threads: {threads}"
    print_table(title, ["method", "ms", "ratio"], rows)


def memory(device):
    rows = []
    for method in ("plain", "rerope"):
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
