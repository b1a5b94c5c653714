"""A transformers model with posx's attention in place of its own, for test-time methods."""

import inspect
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.encodings.base import Encoding
from posx.encodings.plan import layer_plans
from posx.errors import InputError
from posx.model.attention import context
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.steps import attend_heads, before_sublayer, embedded

_SUBLAYERS = {
    "self_attn": "attention",
    "self_attention": "attention",
    "attention": "attention",
    "mlp": "feed_forward",
}


@dataclass
class _Pass:
    """One call of the model."""

    hooks: "Hooks"
    new: NewTokens
    caches: list[Cache]  # one for each layer, or none
    inputs: dict[str, Tensor] = field(default_factory=dict)  # of the latest sublayer of each kind

    def in_layer(self, layer: int) -> NewTokens:
        return replace(self.new, cache=self.caches[layer]) if self.caches else self.new


_PASS: ContextVar[_Pass | None] = ContextVar("pass", default=None)


@dataclass
class Hooks:
    """Switch off the model's rotation, and run an encoding where posx's own model would."""

    encoding: Encoding
    # Only in scoring: the task's own tokens [B, T], and how many of the last have targets.
    tokens: Tensor | None = None
    last: int | None = None
    windows: set[int | None] = field(default_factory=set)  # that the model's layers have asked for

    def install(self, network: Any) -> ExitStack:
        """Closing the result leaves the model as it was."""
        from transformers import AttentionInterface

        AttentionInterface.register("posx", _attention)
        body = network.base_model
        with ExitStack() as undo:
            keep = undo.enter_context
            config = network.config
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "posx"
            keep(body.register_forward_pre_hook(self._begin, with_kwargs=True))
            keep(body.register_forward_hook(_end, always_call=True))
            keep(body.rotary_emb.register_forward_hook(_without_rotation))
            keep(network.get_input_embeddings().register_forward_hook(_embed))
            for index, layer in enumerate(layers_of(network)):
                for name, child in layer.named_children():
                    if name in _SUBLAYERS:
                        hook = partial(_before, index, _SUBLAYERS[name])
                        keep(child.register_forward_pre_hook(hook, with_kwargs=True))
            return undo.pop_all()

    def _begin(self, body: Any, args: Any, named: Any) -> tuple[tuple[()], dict[str, Any]]:
        from posx.model.pretrained.cache import cache_of

        given = dict(zip(inspect.signature(body.forward).parameters, args, strict=False)) | named
        tokens = given.get("input_ids")
        if tokens is None and "embed" in layer_plans(self.encoding)[0].hooks:
            raise InputError("this method changes the embeddings, so give input_ids")
        x = given["inputs_embeds"] if tokens is None else tokens
        cache = cache_of(given, body.config)
        seen = 0 if cache is None else cache.get_seq_length()
        mask = _new_mask(given, seen, x.shape[1])
        new = NewTokens(tokens=tokens if self.tokens is None else self.tokens, mask=mask)
        _PASS.set(_Pass(self, new, [] if cache is None else [part.held for part in cache.layers]))
        return (), given


def layers_of(network: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [part for part in network.modules() if isinstance(part, GradientCheckpointingLayer)]


def _new_mask(given: dict[str, Any], seen: int, count: int) -> Tensor | None:
    """[B, count], or None if these tokens have no padding. Positions must count the real tokens."""
    mask = given.get("attention_mask")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape[1:] != (seen + count,)):
        raise InputError(f"an extended model needs an attention_mask [B, {seen + count}]")
    ids = given.get("position_ids")
    if ids is not None:
        real = ids.new_ones(1, seen + count, dtype=torch.bool) if mask is None else mask.bool()
        if ((ids != real.cumsum(1)[:, seen:] - 1) & real[:, seen:]).any():
            raise InputError("an extended model counts its tokens; drop position_ids, and pad left")
    return None if mask is None or mask[:, seen:].all() else mask[:, seen:].bool()


def _current() -> _Pass:
    found = _PASS.get()
    if found is None:
        raise InputError("an extended model runs only as a whole, with no gradient checkpointing")
    return found


def _end(*_: Any) -> None:
    _PASS.set(None)


def _without_rotation(rotary: nn.Module, given: Any, output: Any) -> tuple[Tensor, Tensor]:
    """The cosines and sines of no angle."""
    return torch.ones_like(output[0]), torch.zeros_like(output[1])


def _embed(module: nn.Module, given: Any, x: Tensor) -> Tensor:
    now = _PASS.get()  # None if the caller is making `inputs_embeds`
    return x if now is None else embedded(now.hooks.encoding, x, now.in_layer(0), module)


def _before(layer: int, sublayer: str, module: nn.Module, args: Any, named: Any) -> Any:
    now = _current()
    plan = layer_plans(now.hooks.encoding)[layer]
    x = args[0] if args else named["hidden_states"]
    x = before_sublayer(x, plan, now.in_layer(layer), module, sublayer)
    now.inputs[sublayer] = x
    return ((x, *args[1:]), named) if args else (args, {**named, "hidden_states": x})


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """What each layer calls: q [B, H, T, d], and k and v [B, G, T, d] -> [B, T, H, d]"""
    if given.get("softcap") or given.get("s_aux") is not None:
        raise NotImplementedError("its attention caps its logits or has sinks")
    if given.get("dropout"):
        raise InputError("an extended model has no attention dropout; call model.eval()")
    now = _current()
    hooks = now.hooks
    layer = module.layer_idx
    window = given.get("sliding_window") or None
    hooks.windows.add(window)
    plans = layer_plans(hooks.encoding)
    plan = plans[layer].narrowed(window)
    skipped = 0
    mixes_tokens = "before_sublayer" in plan.hooks or not plan.attends
    if hooks.last and layer == len(plans) - 1 and not mixes_tokens:
        skipped = q.shape[2] - hooks.last  # nothing reads this layer's output at earlier tokens
    q = q[:, :, skipped:] * ((given.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5)
    alive = context.current().on_block  # each layer reports its own pairs as it ends
    with context.attention_context(on_block=lambda _: alive(0)):
        new = now.in_layer(layer)
        out = attend_heads(q, k, v, plan, new, module, inputs=now.inputs["attention"])
    return F.pad(out, (0, 0, skipped, 0)).transpose(1, 2), None
