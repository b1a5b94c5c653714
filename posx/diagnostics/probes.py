"""Testing a cause of failure: it is added to short examples, or taken out of long ones.

Each probe works through position ids and attention logits alone, so it names no encoding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posx.diagnostics import measure
from posx.diagnostics.measure import NO_SOURCE, Answers, AtLength, answer
from posx.diagnostics.subject import reads_tokens
from posx.encodings.base import Block
from posx.encodings.plan import layer_plans
from posx.encodings.positions import stay_in_trained_range
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import logits_of, mix_values, open_block, weights_of
from posx.store.runs import TinyRun
from posx.tasks.streams import Stream
from posx.training.batches import Batch

LABELS = {
    "short": "short examples, as in training",
    "shifted": "short examples at far positions",
    "stretched": "short examples with distant answers",
    "long": "long examples",
    "wrapped": "long examples with positions wrapped",
    "capped": "long examples with distances capped",
    "thinned": "long examples with fewer keys",
}

_NOTABLE_DROP = 0.03  # in token accuracy; a loss has a margin of its own
_SHORT_EXAMPLES = 128
_PAIRS = 2**23  # of queries and keys in one block
_NOT_FINITE = "some logits are NaN or infinite"


@dataclass(frozen=True)
class Probe:
    answers: Answers | None = None  # None if it was not run, or gave no finite logits
    why_not: str | None = None  # why it does not apply, and so counts for no verdict

    @property
    def score(self) -> float | None:
        return self.answers.score if self.answers else None


def run_probes(run: TinyRun, long: AtLength, solved: bool | None) -> dict[str, Probe]:
    """By the names in LABELS."""
    config = run.config
    # Fixed targets are comparable only on the very same examples.
    count = len(long.batch.tokens) if config.build_task().fixed_targets else _SHORT_EXAMPLES
    batch = measure.examples(run, config.longest_trained, count)
    short = answer(run, batch)
    probes = {"short": _probe(short), "long": _probe(long.answers)}
    why_not = None
    if not solved:
        why_not = "it has no score yet" if solved is None else "it never learned"
    elif not (short.finite and long.answers.finite):
        why_not = _NOT_FINITE
    elif long.length <= config.longest_trained:
        why_not = "the examples are no longer than in training"
    elif not is_notable(short, long.answers):
        why_not = "there is no drop to explain"
    else:
        probes["thinned"] = _thinned(run, long)
        if stay_in_trained_range(config.encoding.options):
            why_not = "training drew positions from the same range"
        else:
            probes["stretched"] = _stretched(run, batch, short, long)
            probes["capped"] = _probe(answer_with(run, long.batch, capped=True), long.answers)
            if long.length <= config.sizes.max_position + 1:
                why_not = "training met all of these positions"
            else:
                shifted = _moved(batch, long.length - config.longest_trained)
                probes["shifted"] = _probe(answer(run, shifted), short)
                probes["wrapped"] = _wrapped(run, long)
    return {name: probes.get(name, Probe(why_not=why_not)) for name in LABELS}


def is_notable(short: Answers, long: Answers) -> bool:
    return short.gain_over(long) >= (short.metric.margin or _NOTABLE_DROP)


def _probe(found: Answers, unchanged: Answers | None = None) -> Probe:
    if not found.finite:
        return Probe(why_not=_NOT_FINITE)
    if unchanged and found.same_logits(unchanged):
        return Probe(found, "it changes no logit")
    return Probe(found)


def _moved(batch: Batch, shift: int, start: int = 0) -> Batch:
    """The same tokens, with `shift` added to the positions from token `start` on."""
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    positions[start:] += shift
    return replace(batch, positions=positions.expand_as(batch.tokens))


def _stretched(run: TinyRun, batch: Batch, short: Answers, long: AtLength) -> Probe:
    """A gap before the scored tokens makes the mean distance to the answer the long examples'."""
    sources = measure.sources(run, batch)
    near = measure.answer_distances(sources)
    first_scored = sources.shape[1] - batch.targets.shape[1]
    if not len(near):
        return Probe(why_not="the task does not say where its answers stand")
    if (sources > first_scored).any():
        return Probe(why_not="no one gap moves this task's answers as far back")
    gap = round(long.by_distance[0].mean() - near.mean())
    gap = np.clip(gap, 0, long.length - sources.shape[1])
    return _probe(answer(run, _moved(batch, gap, first_scored)), short)


def _wrapped(run: TinyRun, long: AtLength) -> Probe:
    """Only the embeddings get these positions. Nearly all neighbours stay next to each other."""
    if "embed" not in layer_plans(run.model.encoding)[0].hooks:
        return Probe(why_not="the encoding adds nothing to the embeddings")
    tokens = long.batch.tokens
    positions = torch.arange(long.length, device=tokens.device) % (
        run.config.sizes.max_position + 1
    )
    batch = replace(long.batch, positions=positions.expand_as(tokens))
    return _probe(answer_with(run, batch, positions=None), long.answers)


def _thinned(run: TinyRun, long: AtLength) -> Probe:
    """Leaves each query as many keys as the last token of a training example has."""
    if reads_tokens(run.model.encoding, run.config.build_task()):
        return Probe(why_not="it would also drop unseen positions")
    device = long.batch.tokens.device
    count = run.config.longest_trained
    margin = max(1, count // 16)
    sources = torch.from_numpy(measure.sources(run, long.batch)).to(device)
    draws = Stream("fewer keys", count=len(sources)).uniform(long.length)
    luck = torch.from_numpy(draws).float().to(device)

    def hide(block: Block, logits: Tensor) -> Tensor:
        if logits.shape[-1] <= count:
            return logits
        # With no source to go by, only the strongest keys are sure to hold what a head looks for.
        rank = logits
        if len(long.by_distance[0]):
            # First the keys that a short example also has, and then the rest at random.
            keys = torch.arange(block.keys.stop, device=device)
            source = sources[:, block.queries, None]
            at_answer = (
                (source != NO_SOURCE) & (keys >= source - margin) & (keys <= source + margin)
            )
            needed = at_answer | (keys < margin) | (block.tokens_back < max(2, count // 4))
            rank = needed + luck[:, None, block.keys]
            rank = rank.masked_fill(block.tokens_back < 0, -1)[:, None]
        kept = rank.topk(count, sorted=False).indices
        hidden = torch.ones_like(rank, dtype=torch.bool).scatter_(-1, kept, False)
        return logits.masked_fill(hidden, -torch.inf)

    found = answer_with(run, long.batch, positions=long.batch.positions, hide=hide)
    return _probe(found, long.answers)


def answer_with(
    run: TinyRun,
    batch: Batch,
    positions: Tensor | None = None,
    capped: bool = False,
    hide: Callable[[Block, Tensor], Tensor] = lambda _, logits: logits,
) -> Answers:
    """With the reference attention, a block at a time, at these positions and not the batch's."""
    length = batch.tokens.shape[1]
    # Half of the longest trained distance, since training meets the longest ones only rarely.
    cap = (run.config.sizes.max_distance + 1) // 2
    rows = max(8, _PAIRS // (batch.tokens.numel() * run.config.model.heads))
    if capped:
        rows = min(rows, max(1, cap // 4))

    def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        """q [B, H, Q, d] and k, v [B, H, T, d] -> [B, H, Q, d]"""
        plan = layer_plans(run.model.encoding)[layer]
        whole = open_block(q, k, plan, positions=positions, v=v, **given)
        if not plan.attends:  # it has no logits to change
            return attend_block(whole, plan, consecutive=False)
        first = length - q.shape[2]
        out = torch.empty_like(q)
        # Last block first: each then fits in the memory that the one before it freed.
        for start in reversed(range(first, length, rows)):
            stop = min(start + rows, length)
            queries = slice(start - first, stop - first)
            block = whole.part(slice(start, stop), slice(0, stop))
            if capped:
                moved_up = whole.positions[:, :stop].clamp(min=start - cap)
                seen = {name: given[name][:, :stop] for name in ("inputs", "tokens")}
                seen |= {"positions": moved_up, "v": block.v, "sink": block.sink}
                block = open_block(q[:, :, queries], k[:, :, :stop], plan, **seen)
            weights = weights_of(block, hide(block, logits_of(block, plan)), plan)
            out[:, :, queries] = mix_values(block, weights, v[:, :, :stop], plan)
        return plan.encoding.adjust_output(whole, out)

    def swap_attention(layer: int, _: object, arguments: tuple) -> tuple:
        return arguments[0], partial(attention, layer), *arguments[2:]

    with measure.before_each_layer(run, swap_attention):
        return answer(run, batch)
