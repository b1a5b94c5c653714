"""export and extend: taking a test-time method out of posx, to a model that is to be used."""

import logging
from pathlib import Path
from typing import Any

from posx.commands import several
from posx.config.methods import Methods, check_method, method_named, read_methods, split_name
from posx.config.parse import Node, expanded
from posx.config.plugins import Plugin
from posx.config.sections import split_methods
from posx.diagnostics.claims import require_sound
from posx.encodings.base import Encoding
from posx.encodings.methods import read_method
from posx.errors import FileError, InputError, OptionError, suggest
from posx.model.pretrained.export import SCALINGS, config_overrides
from posx.model.pretrained.methods import extend_in_place
from posx.reports.rows import Row
from posx.reports.sources import read_run
from posx.store.folders import Results
from posx.store.runs import stored_config
from posx.study import load_study

_TARGETS = ("transformers", "vllm")
log = logging.getLogger("posx")


def extend(model: Any, method: Any, length: int, *, train_length: int | None = None) -> None:
    """Put a transformers model under a test-time method, in place, for up to `length` tokens.

    `method` is as in `eval.extend`, or a class. `train_length` defaults to the config's length.
    """
    if isinstance(method, type) and issubclass(method, Encoding):
        check_method(method, method.__name__)
        chosen = read_method(method, {})
    else:
        name, plugin = _one_method(method)
        chosen = method_named(name, plugin)
        if plugin:  # its claims and causality are tested on a tiny model, as before scoring
            scoring = {"lengths": "4x", "extend": method}
            (tiny,) = load_study({"encoding": "rope", "eval": scoring}).cells
            require_sound(tiny, tiny.score_requests())
    if not (hasattr(model, "base_model") and hasattr(model, "generate")):
        raise InputError(f"expected a causal language model of transformers, not {type(model)}")
    if train_length is not None and (not isinstance(train_length, int) or train_length < 2):
        raise InputError(f"train_length: expected 2 tokens or more, not {train_length!r}")
    extend_in_place(model, chosen, length, train_length)


def export(
    run: str | Path,
    extend: Any = None,
    *,
    to: str = "transformers",
    out: str | Path = "results",
    trust_code: bool = False,
) -> dict[str, Any]:
    """The keywords for transformers' `from_pretrained`, or vLLM's `LLM`, that give this method.

    With no method, it logs those that the run has scored, and takes the best that has such a form.
    """
    if to not in _TARGETS:
        raise InputError(f"--to {to}: unknown; {suggest(to, _TARGETS)}")
    name = None if extend is None else _one_method(extend)[0]
    if name and (problem := _why_not(name, to)):
        raise InputError(f"{problem}; in Python, posx.extend applies any method to a model")
    folder = Results(Path(out)).find(run)
    config = stored_config(folder, trust_code)
    if not config.pretrained:
        raise InputError(f"{folder.path.name} is posx's own model; export needs model.pretrained")
    stored = read_run(folder)
    if isinstance(stored, str):
        raise FileError(stored)
    rows = [
        row
        for row in stored.rows
        if row.state == "ok" and not row.scored_as.task and row.eval_seed == config.eval.seed
    ]
    longest = max((row.length for row in rows if row.extension), default=config.eval.lengths[-1])
    name = name or _best(rows, longest, to)
    method = method_named(name)
    trained = config.longest_trained
    overrides, length = config_overrides(config.pretrained, method, longest, trained)
    return {"hf_overrides": overrides, "max_model_len": length} if to == "vllm" else overrides


def _one_method(given: Any) -> tuple[str, Plugin | None]:
    entries = split_methods(given) if isinstance(given, str) else several(given)
    try:
        found: Methods = read_methods(
            Node.of(entries, "method").plain(), lambda _, name: Plugin.read(expanded(name))
        )
    except OptionError as error:
        raise InputError(error.problem) from error
    if len(found) != 1:
        raise InputError(f"give one method, with one value for each option, not {len(found)}")
    return found.popitem()


def _why_not(name: str, target: str) -> str | None:
    word = split_name(name)[0]
    if word not in SCALINGS:
        return f"no config can express {name}"
    if word == "dynamic" and target == "vllm":
        return "vLLM's dynamic keeps one base at every length, unlike the one that posx scores"
    return None


def _best(rows: list[Row], longest: int, target: str) -> str:
    """By the score at the longest length, and then by the cost at the training length."""
    at_longest = {row.extension: row for row in rows if row.length == longest}
    names = [name for name in at_longest if name]
    if not names:
        raise InputError("this run has scored no method; run `posx eval --extend`, or name one")
    metric = rows[0].metric
    trained = rows[0].train_length
    short = {row.extension: getattr(row, metric.key) for row in rows if row.length == trained}

    def cost(name: str | None) -> float | None:
        word, options = split_name(name or "")
        # Such a row had a factor of 1 at the training length, which is not what would be exported.
        follows_length = word in SCALINGS and word != "dynamic" and "factor" not in options
        if follows_length or not {name, None} <= short.keys():
            return None
        return metric.gain(short[None], short[name])

    def rank(name: str | None) -> tuple[float, bool, float]:
        lost = cost(name)
        return metric.gain(0, getattr(at_longest[name], metric.key)), lost is None, lost or 0

    ranked = sorted(at_longest, key=rank)
    line = f"%-{max(map(len, [*names, metric.key]))}s  %9s  %14s  %s"
    log.info(line, metric.key, f"at {longest}", f"cost at {trained}", "in a config")
    for name in ranked:
        score = getattr(at_longest[name], metric.key)
        lost = cost(name)
        spelled = "not scored" if lost is None else f"{lost:.3f}".replace("-0.000", "0.000")
        form = "no" if name and _why_not(name, target) else "yes"
        log.info(line, name or "plain", f"{score:.3f}", spelled, form)
    possible = [name for name in ranked if name and not _why_not(name, target)]
    if not possible:
        raise InputError("no config can express these; use posx.extend, or score yarn(factor=N)")
    plain = getattr(at_longest[None], metric.key) if None in at_longest else None
    if plain is not None and metric.gain(getattr(at_longest[possible[0]], metric.key), plain) <= 0:
        raise InputError(
            f"no method that a config can express beats the plain model at {longest}; "
            "use posx.extend, score other settings, or name one with --extend"
        )
    log.info("Exporting %s.", possible[0])
    if ranked[0] != possible[0]:
        log.info("%s is better, and needs posx.extend.", ranked[0])
    return possible[0]
