"""From the probes to a cause. Only a probe's own effect names a cause, and never elimination."""

import math
from dataclasses import dataclass

from posx.diagnostics.measure import Answers, AtLength, measure_lengths
from posx.diagnostics.probes import LABELS, Probe, is_notable, run_probes
from posx.store.runs import TinyRun

# Shares of the drop in score from short examples to long ones.
_NAMES_A_CAUSE = 0.5
_CONFOUNDS = 0.25
_MENDS = 0.75
_STANDARD_ERRORS = 2

_CAUSES = {
    "positions": "positions that it never saw",
    "distances": "distances that it never saw or that it suppresses",
    "keys": "too many competing keys",
}
# The cause that each probe tests. Taking it out is the better evidence, so those come first.
_REMOVES = {"wrapped": "positions", "capped": "distances", "thinned": "keys"}
_ADDS = {"shifted": "positions", "stretched": "distances"}


@dataclass(frozen=True)
class Diagnosis:
    lengths: list[AtLength]  # from the training length to the one examined
    probes: dict[str, Probe]
    cause: str  # a key of _CAUSES, mixed, unknown, holds, not_learned, not_longer or nonfinite
    verdict: str


def diagnose(run: TinyRun, length: int, solved: bool | None) -> Diagnosis:
    """`solved` is as the reports have it. Only a run that learned its task is probed."""
    lengths = measure_lengths(run, length)
    probes = run_probes(run, lengths[-1], solved)
    cause, verdict = _judge(probes, length, run.config.longest_trained, solved)
    return Diagnosis(lengths, probes, cause, verdict)


def _judge(
    probes: dict[str, Probe], length: int, trained: int, solved: bool | None
) -> tuple[str, str]:
    if solved is None:
        return "unknown", "It has no score at its training length yet, so run `posx eval` first."
    if not solved:
        return "not_learned", "It never learned the task, so this says nothing of extrapolation."
    short = probes["short"].answers
    long = probes["long"].answers
    if not short or not long:
        return "nonfinite", f"Some logits are NaN or infinite at {length if short else trained}."
    change = _change(short, long)
    if length <= trained:
        return "not_longer", f"Length {length} is not past the training length: {change}."
    if not is_notable(short, long):
        return "holds", f"It holds up token by token: {change}, on {long.count:,} scored tokens."
    if not _clear_gain(short, long):
        return "unknown", f"Can't tell: {change}, but {long.count:,} scored tokens are too few."
    evidence = _evidence(probes, short, long)
    if not evidence:
        return "unknown", f"Can't tell: {change}, and no probe accounts for half of that."
    names = ", and of ".join(_CAUSES[cause] for cause in evidence)
    verdict = f"It fails because of {names}: {'; '.join(evidence.values())}."
    return "mixed" if len(evidence) > 1 else next(iter(evidence)), verdict


def _change(before: Answers, after: Answers) -> str:
    name = before.metric.key.replace("_", " ")
    return f"{name} goes from {before.score:.3f} to {after.score:.3f}"


def _clear_gain(high: Answers, low: Answers) -> float:
    """0 if sampling error could explain it."""
    gain = high.gain_over(low)
    return gain if gain > _STANDARD_ERRORS * math.hypot(high.error, low.error) else 0


def _evidence(probes: dict[str, Probe], short: Answers, long: Answers) -> dict[str, str]:
    """By cause, the effect of a probe that tests it apart from the others."""
    found = {name: p.answers for name, p in probes.items() if p.answers and not p.why_not}
    shares = dict.fromkeys([*_REMOVES, *_ADDS], 0.0)
    for name in shares.keys() & found.keys():
        gain = _clear_gain(short, found[name]) if name in _ADDS else _clear_gain(found[name], long)
        shares[name] = gain / short.gain_over(long)
    # Under an absolute encoding a gap also moves positions, and wrapping also shortens distances.
    if shares["shifted"] >= _CONFOUNDS:
        shares["stretched"] = 0
    elif shares["stretched"] >= _CONFOUNDS:
        shares["wrapped"] = 0
    # Long examples that one change mends still hold the other causes, so those are harmless there.
    if any(shares[name] > _MENDS for name in _REMOVES):
        shares.update(dict.fromkeys(_ADDS, 0))
    evidence: dict[str, str] = {}
    for name, cause in (_REMOVES | _ADDS).items():
        if shares[name] >= _NAMES_A_CAUSE:
            before = short if name in _ADDS else long
            evidence.setdefault(cause, f"{_change(before, found[name])} on {LABELS[name]}")
    return evidence
