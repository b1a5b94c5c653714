"""From the probes to a cause. Only a probe's own effect names a cause, and never elimination."""

import math
from dataclasses import dataclass

from posx.diagnostics.failure.answers import Answers
from posx.diagnostics.failure.interventions import Cause
from posx.diagnostics.failure.probes import ADDS, REMOVES, Probe, is_notable
from posx.tasks.metrics import TOKEN_ACCURACY

# Shares of the drop in score from short examples to long ones.
_MOST = 0.5
_SOME = 0.25
_STANDARD_ERRORS = 2

_NAMES = {
    Cause.POSITIONS: "positions that it never saw",
    Cause.DISTANCES: "distances that it never saw or that it suppresses",
    Cause.KEYS: "too many competing keys",
}
_ACTIONS = {
    "shifted": "moving short examples to those positions",
    "stretched": "moving short examples' answers as far back",
    "wrapped": "bringing positions into the trained range",
    "capped": "capping distances, with all keys kept,",
    "thinned": "keeping as few keys as in training, at their real distances,",
    "combined": "making the changes to long examples together",
}


@dataclass(frozen=True)
class Verdict:
    kind: str  # a Cause's value, mixed, unknown, holds, not_learned, not_longer or nonfinite
    text: str
    causes: tuple[Cause, ...] = ()  # those that a probe shows to matter, the strongest first


@dataclass(frozen=True)
class _Effect:
    probe: str
    before: Answers
    after: Answers
    share: float  # of the drop, which it causes or undoes; 0 if sampling error could explain it

    def __str__(self) -> str:
        return (
            f"{_ACTIONS[self.probe]} takes {_measure(self.before)} {_span(self.before, self.after)}"
        )


def _measure(found: Answers) -> str:
    return "accuracy" if found.metric is TOKEN_ACCURACY else found.metric.title


def _span(before: Answers, after: Answers) -> str:
    return f"from {before.score:.3f} to {after.score:.3f}"


def judge(probes: dict[str, Probe], length: int, trained: int, solved: bool | None) -> Verdict:
    if solved is None:
        text = "It has no score at its training length yet, so run `posx eval` on it first."
        return Verdict("unknown", text)
    if not solved:
        text = "It never learned the task at its training length, so this says nothing"
        return Verdict("not_learned", f"{text} of extrapolation.")
    short, long = probes["short"].answers, probes["long"].answers
    if not short or not long:
        where = length if short else trained
        return Verdict("nonfinite", f"Some of its logits are NaN or infinite at length {where}.")
    change = f"{_measure(short)} goes {_span(short, long)}"
    if length <= trained:
        text = f"Length {length} is not past the training length, so this is no extrapolation"
        return Verdict("not_longer", f"{text}: {change}.")
    if not is_notable(short, long):
        text = f"It holds up token by token: {change}, on {long.count:,} scored tokens."
        return Verdict("holds", text)
    if not _clearly_above(short, long):
        text = f"Can't tell: {change}, but {long.count:,} scored tokens are too few to be sure."
        return Verdict("unknown", text)
    return _explain(_effects(probes, short, long), change)


def _clearly_above(high: Answers, low: Answers) -> bool:
    return high.gain_over(low) > _STANDARD_ERRORS * math.hypot(high.error, low.error)


def _effects(probes: dict[str, Probe], short: Answers, long: Answers) -> dict[str, _Effect]:
    effects, drop = {}, short.gain_over(long)
    for name in _ACTIONS:
        if (found := probes[name].answers) and not probes[name].why_not:
            adds = name in ADDS.values()
            high, low = (short, found) if adds else (found, long)
            share = high.gain_over(low) / drop if _clearly_above(high, low) else 0
            before = short if adds else long
            effects[name] = _Effect(name, before, found, min(1, share))
    return effects


def _evidence(effects: dict[str, _Effect]) -> dict[Cause, _Effect]:
    """The best evidence for each cause that some probe tests apart from the others."""

    def matters(name: str) -> bool:
        return name in effects and effects[name].share >= _SOME

    # Under an absolute encoding a gap also moves positions, and wrapping also shortens distances.
    confounded = "stretched" if matters("shifted") else "wrapped" if matters("stretched") else None
    usable = {name: effect for name, effect in effects.items() if name != confounded}
    evidence = {}
    for cause in Cause:
        removed, added = usable.get(REMOVES[cause]), usable.get(ADDS.get(cause, ""))
        # Long examples that another change mends still hold this cause, so it is harmless there.
        others = [usable[name] for c, name in REMOVES.items() if c != cause and name in usable]
        mended = any(other.share > 1 - _SOME for other in others)
        if removed and (removed.share >= _MOST or mended or not added):
            evidence[cause] = removed
        elif added and not mended:
            evidence[cause] = removed if removed and removed.share > added.share else added
    return evidence


def _explain(effects: dict[str, _Effect], change: str) -> Verdict:
    evidence = _evidence(effects)
    ranked = sorted(evidence, key=lambda cause: -evidence[cause].share)
    causes = tuple(cause for cause in ranked if evidence[cause].share >= _SOME)
    facts = [str(evidence[cause]) for cause in causes]
    named = ", and from ".join(_NAMES[cause] for cause in causes)
    untested = " or ".join(cause.value for cause in Cause if cause not in evidence)
    alone = max((effects[name].share for name in REMOVES.values() if name in effects), default=0)
    together = effects.get("combined")
    joint = together and together.share >= max(_MOST, alone + _SOME)
    if joint:
        facts.append(str(together))
    told = "; ".join(facts)
    if len(causes) > 1:
        return Verdict("mixed", f"Mixed: it suffers from {named}. {_sentence(told)}", causes)
    if joint:
        also = f"It suffers from {named}, but not from that alone. " if causes else ""
        text = f"Mixed: no one change mends it as well as several do. {also}{_sentence(told)}"
        return Verdict("mixed", text, causes)
    if causes and evidence[causes[0]].share >= _MOST:
        return Verdict(causes[0].value, f"It fails because of {named}: {told}.", causes)
    text = f"Can't tell: {change}, and no probe accounts for half of that."
    if causes:
        text += f" A part comes from {named}: {told}."
    if untested:
        text += f" No probe isolates {untested} in this run."
    return Verdict("unknown", text, causes)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
