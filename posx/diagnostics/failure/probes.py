"""The experiments behind a verdict: a cause is added to short examples, or taken from long ones."""

from dataclasses import dataclass

import numpy as np

from posx.diagnostics.failure import answers
from posx.diagnostics.failure.answers import NO_SOURCE, Answers, Progress
from posx.diagnostics.failure.interventions import Cause, answer_without
from posx.diagnostics.random_inputs import reads_tokens
from posx.encodings.positions import stay_in_trained_range
from posx.store.runs import TinyRun
from posx.training.batches import Batch

LABELS = {
    "short": "short examples, as in training",
    "shifted": "short, at the long ones' last positions",
    "stretched": "short, with answers as far back",
    "long": "long examples",
    "wrapped": "long, with positions in the trained range",
    "capped": "long, with distances capped",
    "thinned": "long, with as few keys as in training",
    "combined": "long, with these changes together",
}
ADDS = {Cause.POSITIONS: "shifted", Cause.DISTANCES: "stretched"}
REMOVES = {Cause.POSITIONS: "wrapped", Cause.DISTANCES: "capped", Cause.KEYS: "thinned"}

_NOTABLE_DROP = 0.03  # in token accuracy; a loss has a margin of its own
_SHORT_EXAMPLES = 128
_NO_EFFECT = "it changes no logit"
_NOT_FINITE = "some logits are NaN or infinite"
_RANDOMIZED = "training drew positions from the same range"
_STRUCTURED = "it would also drop unseen positions"


@dataclass(frozen=True)
class Probe:
    answers: Answers | None = None  # None if it was not run, or gave no finite logits
    why_not: str | None = None  # why it does not apply, and so counts for no verdict

    @property
    def score(self) -> float | None:
        return self.answers.score if self.answers else None


def run_probes(
    run: TinyRun, batch: Batch, long: Answers, distances: np.ndarray, solved: bool | None
) -> dict[str, Probe]:
    """By the names in LABELS. `long` and `distances` are the batch's, with nothing changed."""
    length, trained = batch.tokens.shape[1], run.config.longest_trained
    # Fixed targets are comparable only on the very same examples.
    count = len(batch.tokens) if run.config.build_task().fixed_targets else _SHORT_EXAMPLES
    brief = answers.examples(run, trained, count)
    short = answers.answer(run, brief)
    probes = {"short": _probe(short), "long": _probe(long)}
    if not solved:
        rest = Probe(why_not="it has no score yet" if solved is None else "it never learned")
        return {name: probes.get(name, rest) for name in LABELS}
    probes["shifted"] = _shifted(run, brief, short, length)
    probes["stretched"] = _stretched(run, brief, short, length, distances)
    if not (short.finite and long.finite):
        rest = Probe(why_not=_NOT_FINITE)
    elif length <= trained:
        rest = Probe(why_not="the examples are no longer than in training")
    elif not is_notable(short, long):
        rest = Probe(why_not="there is no drop to explain")
    else:
        probes |= _removals(run, batch, long)
        rest = Probe(why_not="fewer than two of them apply")
    return {name: probes.get(name, rest) for name in LABELS}


def is_notable(short: Answers, long: Answers) -> bool:
    return short.gain_over(long) >= (short.metric.margin or _NOTABLE_DROP)


def _probe(found: Answers, unchanged: Answers | None = None, why_not: str | None = None) -> Probe:
    if not found.finite:
        return Probe(why_not=_NOT_FINITE)
    return Probe(found, _NO_EFFECT if unchanged and found.same_logits(unchanged) else why_not)


def _no_new_positions(run: TinyRun, length: int) -> str | None:
    if stay_in_trained_range(run.config.encoding.options):
        return _RANDOMIZED
    met = length <= run.config.sizes.max_position + 1
    return "training met all of these positions" if met else None


def _shifted(run: TinyRun, batch: Batch, short: Answers, length: int) -> Probe:
    found = answers.answer(run, answers.moved(batch, room_past_training(run, length)))
    return _probe(found, short, _no_new_positions(run, length))


def _stretched(run: TinyRun, batch: Batch, short: Answers, length: int, far: np.ndarray) -> Probe:
    """A gap before the scored tokens makes the mean distance to the answer the long examples'."""
    found = answers.sources(run, batch)
    near, first_scored = answers.answer_distances(found), found.shape[1] - batch.targets.shape[1]
    gap, why_not = room_past_training(run, length), None
    if not len(near) or not len(far):
        why_not = "the task does not say where its answers stand"
    else:
        gap = max(0, min(gap, round(far.mean() - near.mean())))
        if (found[found != NO_SOURCE] > first_scored).any():
            why_not = "no one gap moves this task's answers as far back"
    return _probe(answers.answer(run, answers.moved(batch, gap, first_scored)), short, why_not)


def room_past_training(run: TinyRun, length: int) -> int:
    """How much further a long example's positions reach than a short one's."""
    randomized = stay_in_trained_range(run.config.encoding.options)
    return 0 if randomized else max(0, length - run.config.longest_trained)


def _removals(run: TinyRun, batch: Batch, long: Answers) -> dict[str, Probe]:
    length = batch.tokens.shape[1]

    def without(name: str, causes: list[Cause]) -> Probe:
        progress = Progress(f"Probing: {LABELS[name]}", length)
        return _probe(answer_without(run, batch, causes, progress), long)

    randomized = stay_in_trained_range(run.config.encoding.options)
    structured = reads_tokens(run.model.encoding, run.config.build_task())
    ruled_out = {
        Cause.POSITIONS: _no_new_positions(run, length),
        Cause.DISTANCES: _RANDOMIZED if randomized else None,
        Cause.KEYS: _STRUCTURED if structured else None,
    }
    probes, present = {}, [cause for cause in Cause if not ruled_out.get(cause)]
    for cause, name in REMOVES.items():
        if cause not in present:
            probes[name] = Probe(why_not=ruled_out[cause])
        elif cause is Cause.POSITIONS and not run.model.encoding.overrides("embed"):
            probes[name] = Probe(why_not="the encoding adds nothing to the embeddings")
        else:
            probes[name] = without(name, [cause])
    if sum(not probe.why_not for probe in probes.values()) > 1:
        probes["combined"] = without("combined", present)
    return probes
