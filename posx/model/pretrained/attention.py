"""A pretrained RoPE model with posx's attention in place of its own, for test-time methods."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from posx.encodings.base import Encoding, Sizes
from posx.encodings.plan import layer_plans
from posx.encodings.rope import RoPE
from posx.encodings.waves import frequencies
from posx.errors import InputError
from posx.model.attention import context
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import open_block
from posx.model.pretrained.model import PretrainedModel

# How far posx's logits may lie from the model's own, as a share of what its rotation does to them.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}
_SUBLAYERS = {"self_attn": "attention", "attention": "attention", "mlp": "feed_forward"}
_SAMPLE = "The river rose for three days, and on the fourth day the river began to fall again. " * 4


class _RescaledRoPE(RoPE):
    """For a model that was trained with its frequencies scaled, as Llama 3.1 was."""

    scales: Tensor  # [d/2]

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        return rates * self.scales.to(rates), gain


class WithEncoding(nn.Module):
    """Shares the model's weights, and leaves it as it was between calls."""

    def __init__(self, model: PretrainedModel, encoding: Encoding) -> None:
        super().__init__()
        self.model, self.encoding = model, encoding
        self._inputs: Tensor | None = None
        self.windows: set[int | None] = set()  # those that the model's layers have asked for

    def forward(self, tokens: Tensor, *, positions: None = None, last: int | None = None) -> Tensor:
        return self.logits(self.model.ids(tokens), last or tokens.shape[1], tokens)

    def logits(self, ids: Tensor, last: int, tokens: Tensor) -> Tensor:
        # Hooks see the task's own tokens, in which its separators are given.
        tokens = torch.cat([tokens[:, : ids.shape[1] - tokens.shape[1]], tokens], dim=1)
        with self._in_place(tokens):
            return self.model.logits(ids, last, posx_attend=partial(self._attend, tokens, last))

    @contextmanager
    def _in_place(self, tokens: Tensor) -> Iterator[None]:
        from transformers import AttentionInterface

        AttentionInterface.register("posx", _attention)
        network = self.model.network
        with ExitStack() as undo:
            config, keep = network.config, undo.enter_context
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "posx"
            keep(network.base_model.rotary_emb.register_forward_hook(_without_rotation))
            keep(network.get_input_embeddings().register_forward_hook(partial(self._embed, tokens)))
            for index, layer in enumerate(self.model.layers):
                for name, child in layer.named_children():
                    if sublayer := _SUBLAYERS.get(name):
                        hook = partial(self._before, index, sublayer)
                        keep(child.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        self._inputs = None

    def _embed(self, tokens: Tensor, module: nn.Module, given: Any, x: Tensor) -> Tensor:
        return self.encoding.embed_tokens(x, torch.arange(x.shape[1], device=x.device), tokens)

    def _before(self, layer: int, sublayer: str, module: nn.Module, args: Any, named: Any) -> Any:
        x = args[0] if args else named["hidden_states"]
        self._inputs = x = layer_plans(self.encoding)[layer].encoding.before_sublayer(
            x, layer, sublayer
        )
        return ((x, *args[1:]), named) if args else (args, {**named, "hidden_states": x})

    def _attend(
        self, tokens: Tensor, last: int, q: Tensor, k: Tensor, v: Tensor, layer: int, window: int
    ) -> Tensor:
        """q [B, H, T, d], and k and v with as many heads or fewer -> [B, H, T, d]"""
        self.windows.add(window)
        plan = layer_plans(self.encoding)[layer].narrowed(window or None)
        mixes_tokens = "before_sublayer" in plan.hooks or not plan.attends
        # Nothing reads the final layer's output at earlier tokens.
        skipped = 0 if mixes_tokens or layer < self.model.card.layers - 1 else q.shape[2] - last
        alive = context.current().on_block  # each layer reports its own pairs as it ends
        with context.attention_context(on_block=lambda _: alive(0)):
            block = open_block(q[:, :, skipped:], k, plan, inputs=self._inputs, v=v, tokens=tokens)
            out = attend_block(block, plan, consecutive=True)
        return nn.functional.pad(out, (0, 0, skipped, 0))


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each layer. It gives no mask."""
    if given.get("softcap") or given.get("s_aux") is not None:
        raise NotImplementedError("its attention caps its logits or has sinks")
    q = q * ((given.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5)
    out = given["posx_attend"](q, k, v, module.layer_idx, given.get("sliding_window"))
    return out.transpose(1, 2), None


def _without_rotation(rotary: Any, given: Any, output: Any) -> tuple[Tensor, Tensor]:
    """The cosines and sines of no angle. Any gain that the model was trained with stays."""
    return torch.full_like(output[0], rotary.attention_scaling), torch.zeros_like(output[1])


def own_encoding(model: PretrainedModel, train_length: int, separators: tuple[int, ...]) -> RoPE:
    """The model's RoPE as posx's. Raises InputError unless that gives the model's own logits."""
    try:
        encoding = _as_rope(model, train_length, separators)
        _check(model, encoding)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"test-time methods don't work on {model.card.label}, since posx can't reproduce its "
            f"attention ({error}); drop eval.extend to score it as it is"
        ) from error
    return encoding


def _as_rope(model: PretrainedModel, train_length: int, separators: tuple[int, ...]) -> RoPE:
    card, config, rotary = model.card, model.network.config, model.network.base_model.rotary_emb
    if rotary.rope_type in ("dynamic", "longrope"):
        raise NotImplementedError(f"its {rotary.rope_type} RoPE changes with the input's length")
    head = getattr(config, "head_dim", None) or config.hidden_size // card.heads
    turned, base = 2 * len(rotary.inv_freq), config.rope_parameters["rope_theta"]
    last = train_length - 1
    sizes = Sizes(card.heads * head, card.heads, card.layers, train_length, last, last, separators)
    options = RoPE.Options.model_validate(
        {"base": base, "layout": "half", "fraction": turned / head}
    )
    if rotary.rope_type == "default":
        return RoPE(options, sizes).eval()
    encoding = _RescaledRoPE(options, sizes).eval()
    encoding.scales = rotary.inv_freq.cpu() / frequencies(turned, base, torch.device("cpu"))
    return encoding


@torch.inference_mode()
def _check(model: PretrainedModel, encoding: RoPE) -> None:
    network, trial = model.network, WithEncoding(model, encoding)
    ids = torch.tensor([model.tokenizer(_SAMPLE)["input_ids"]], device=network.device)
    unturned = WithEncoding(model, Encoding(encoding.options, encoding.sizes))
    own = model.logits(ids, ids.shape[1]).log_softmax(-1)
    ours, without = (
        (other.logits(ids, ids.shape[1], ids).log_softmax(-1) - own).abs().mean().item()
        for other in (trial, unturned)
    )
    if not ours < _TOLERANCE[network.dtype] * without:
        rounding = ", which float32 may mend" * (network.dtype != torch.float32)
        raise ValueError(f"on a short input, its log-probabilities differ by {ours:.2g}{rounding}")
    # A window that lies only in the model's mask would not show on a short input.
    kinds = set(getattr(network.config, "layer_types", None) or [])
    if not kinds and getattr(network.config, "sliding_window", None):
        kinds = {"sliding_attention"}
    known = {"full_attention", "sliding_attention"} if any(trial.windows) else {"full_attention"}
    if kinds - known:
        raise NotImplementedError(f"it has layers of the kinds {', '.join(sorted(kinds))}")
