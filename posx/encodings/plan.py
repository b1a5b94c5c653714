"""What each layer does, decided once from an encoding, its options and any test-time method."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from posx.encodings.base import (
    EMBEDDING_HOOKS,
    LAYER_HOOKS,
    NO_OPTIONS,
    REWRITING_HOOKS,
    WEIGHT_HOOKS,
    Encoding,
    classes_above,
    hooks_of,
    in_layer,
)
from posx.encodings.mix import Mix
from posx.errors import OptionError

# The fastest way through attention that the hooks and claims allow. Where a call rules it out, by
# its device, its positions or its need for gradients, attention goes block by block.
Path = Literal[
    "plain",  # a softmax of q.k
    "by_distance",  # and a bias that is `distance_only`
    "band",  # and terms that have a `constant_past`
    "sparse",  # and a bias that has a `sparse_score`
    "blocks",  # and any other bias or value term
    "near_and_far",  # a softmax of a product that has a `far_product`
    "rewritten",  # any other weights
    "replaced",  # no attention
    "recurrent",  # no attention, and a state that holds all of the past
]
_SHORTCUTS = {"sparse_score": "score", "far_product": "replace_product"}  # and the hook of each


@dataclass(frozen=True)
class LayerPlan:
    """A plan that is made from a config has no `encoding`, and leaves the claims unmade."""

    layer: int
    encoding: Any = None  # on which to call the hooks
    hooks: frozenset[str] = frozenset()  # with the shortcuts that hold; only layer 0 has `embed`
    window: int | None = None
    entmax: bool = False
    logit_noise: float = 0
    log_scaled: bool = False
    scaled_by: Any = None  # the encoding that has the `log_scale`
    distance_only: bool = False
    constant_past: int | None = None
    cache_lookback: int | None = 0
    embed_lookback: int | None = 0
    turns_keys_once: bool = True
    path: Path = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self._fastest_path())

    @property
    def attends(self) -> bool:
        return "replace_attention" not in self.hooks

    @property
    def rewrites(self) -> bool:
        """Whether the weights are anything but a softmax of q.k and a bias."""
        return self.path in ("near_and_far", "rewritten")

    def narrowed(self, window: int | None) -> "LayerPlan":
        if window is None or not self.attends:
            return self
        return replace(self, window=min(window, self.window or window))

    def _fastest_path(self) -> Path:
        on_weights = set(self.hooks.intersection(WEIGHT_HOOKS))
        if not self.attends:
            alone = self.cache_lookback == 0 and self.turns_keys_once
            return "recurrent" if alone and "advance_state" in self.hooks else "replaced"
        if self.entmax:
            return "rewritten"
        if on_weights == {"replace_product"} and "far_product" in self.hooks:
            return "near_and_far"
        if on_weights.intersection(REWRITING_HOOKS):
            return "rewritten"
        if not on_weights:
            return "plain"
        if on_weights == {"score"} and "sparse_score" in self.hooks:
            return "sparse"
        if on_weights == {"score"} and self.distance_only:
            return "by_distance"
        return "blocks" if self.constant_past is None else "band"


def layer_plans(encoding: Encoding) -> tuple[LayerPlan, ...]:
    """Those of a built encoding. They are made on the first call."""
    if not encoding.plans:
        encoding.plans = plan_layers(
            type(encoding), encoding.options, encoding.sizes.layers, encoding
        )
    return encoding.plans


def plan_layers(
    cls: type[Encoding], options: Any, layers: int, built: Encoding | None = None
) -> tuple[LayerPlan, ...]:
    """Without a `built` encoding, this makes no tables and runs none of its hooks."""
    parts: list[Sequence[LayerPlan]] = []
    if isinstance(built, Mix):
        parts = [layer_plans(part) for part in built.parts]
    elif issubclass(cls, Mix):
        parts = [plan_layers(part.cls, part.options, layers) for part in options.parts]
    plans = []
    for layer in range(layers):
        if not in_layer(options, layer):
            plans.append(LayerPlan(layer, built and Encoding(NO_OPTIONS, built.sizes)))
            continue
        log_scaled = bool(options.log_scale or options.fixed_log_scale)
        own = replace(
            plan_of_hooks(cls, Mix if parts else Encoding, options, layer, built),
            window=options.window,
            entmax=bool(options.entmax),
            logit_noise=options.logit_noise or 0,
            log_scaled=log_scaled,
            scaled_by=built if log_scaled else None,
        )
        members = [own, *(part[layer] for part in parts)]
        _refuse_rivals(members)
        plans.append(combine(members, built))
    return tuple(plans)


def plan_of_hooks(
    cls: type[Encoding], base: type[Encoding], options: Any, layer: int, built: Encoding | None
) -> LayerPlan:
    """What the code that `cls` adds to `base` does, and those of its claims that hold."""
    hooks = hooks_of(cls, base)
    for shortcut, hook in _SHORTCUTS.items():
        if hook in hooks and claim_holds(cls, shortcut, [hook], base):
            hooks.add(shortcut)
    if not cls.is_sparse(options):
        hooks.discard("sparse_score")
    if layer > 0:
        hooks.difference_update(EMBEDDING_HOOKS)
    if built is None:
        return LayerPlan(layer, hooks=frozenset(hooks))

    def claimed(claim: str, about: Collection[str], otherwise: Any) -> Any:
        return getattr(built, claim) if claim_holds(cls, claim, about, base) else otherwise

    distance_only = claimed("distance_only", ["score"], False)
    reading = {*EMBEDDING_HOOKS, *LAYER_HOOKS} - {"advance_state"}
    if distance_only:
        reading.remove("score")
    lookback = claimed("cache_lookback", reading, None)
    return LayerPlan(
        layer,
        built,
        frozenset(hooks),
        distance_only=distance_only,
        constant_past=claimed("constant_past", ["score", "value"], None),
        cache_lookback=lookback,
        embed_lookback=lookback,
        turns_keys_once=claimed("turns_keys_once", ["query_key"], False),
    )


def claim_holds(cls: type, claim: str, hooks: Collection[str], base: type = Encoding) -> bool:
    """A claim holds only for the code that made it: that of its own class and of its bases."""
    classes = classes_above(cls, base)
    claimant = next((kind for kind in classes if _states(kind, claim)), base)
    authors = [kind for kind in classes if not vars(kind).keys().isdisjoint(hooks)]
    return all(issubclass(claimant, author) for author in authors)


def _states(kind: type, claim: str) -> bool:
    """In its body, or in its `__init__`."""
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    return claim in vars(kind) or (code is not None and claim in code.co_names)


def combine(plans: Sequence[LayerPlan], encoding: Encoding | None) -> LayerPlan:
    """One layer under all of these at once: the parts of a mix, or an encoding and a method."""

    def having(*hooks: str) -> list[LayerPlan]:
        return [plan for plan in plans if not plan.hooks.isdisjoint(hooks)]

    hooks = {hook for plan in plans for hook in plan.hooks}
    hooks -= {shortcut for shortcut, hook in _SHORTCUTS.items() if len(having(hook)) > 1}
    reaches = [plan.constant_past for plan in having("score", "value")]
    return LayerPlan(
        plans[0].layer,
        encoding,
        frozenset(hooks),
        window=min((plan.window for plan in plans if plan.window), default=None),
        entmax=any(plan.entmax for plan in plans),
        logit_noise=math.hypot(*(plan.logit_noise for plan in plans)),
        log_scaled=any(plan.log_scaled for plan in plans),
        scaled_by=next((plan.scaled_by for plan in plans if plan.log_scaled), None),
        distance_only=all(plan.distance_only for plan in having("score")),
        constant_past=None if None in reaches else max(filter(None, reaches), default=None),
        cache_lookback=_total([plan.cache_lookback for plan in having(*LAYER_HOOKS)]),
        embed_lookback=_total([plan.embed_lookback for plan in having("embed")]),
        turns_keys_once=all(plan.turns_keys_once for plan in having("query_key")),
    )


def _total(lookbacks: list[int | None]) -> int | None:
    """One hook may read what another has already mixed."""
    return None if None in lookbacks else sum(filter(None, lookbacks))


def attends(plans: Iterable[LayerPlan]) -> bool:
    """Whether any layer keeps attention itself."""
    return any(plan.attends for plan in plans)


def _refuse_rivals(plans: Sequence[LayerPlan]) -> None:
    counts = {
        "replace q.k": sum("replace_product" in plan.hooks for plan in plans),
        "replace attention": sum(not plan.attends for plan in plans),
        "replace the softmax": sum("replace_softmax" in p.hooks or p.entmax for p in plans),
        "scale by log length": sum(plan.log_scaled for plan in plans),
    }
    for what, count in counts.items():
        if count > 1:
            raise OptionError("parts", f"in layer {plans[0].layer}, only one of them can {what}")


def refuse_ignored(plans: Sequence[LayerPlan], sink: bool) -> None:
    """Raises OptionError for anything that a layer would have to ignore."""
    if sink and not attends(plans):
        raise OptionError("", "no layer has a softmax, so drop the sink")
    for plan in plans:
        if sink and plan.attends and "replace_softmax" in plan.hooks:
            raise OptionError(
                "", f"the softmax is replaced in layer {plan.layer}, so drop the sink"
            )
        settings = {
            "window": plan.window,
            "log-length scale": plan.log_scaled,
            "entmax": plan.entmax,
            "logit_noise": plan.logit_noise,
            **{f"`{hook}` hook": hook in plan.hooks for hook in WEIGHT_HOOKS},
        }
        for name, is_set in settings.items():
            if is_set and not plan.attends:
                problem = f"attention is replaced in layer {plan.layer}, so it has no {name}"
                raise OptionError("", f"{problem}; keep that to other layers with `layers`")
