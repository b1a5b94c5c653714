"""Test-time methods on a transformers model, once posx has shown that it reproduces the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posx.config.pretrained import ADDED_SCALINGS
from posx.encodings.base import Encoding, Sizes
from posx.encodings.methods import Method, apply_method
from posx.encodings.rope import RoPE
from posx.encodings.rope_methods import Scaling
from posx.encodings.waves import frequencies
from posx.errors import InputError
from posx.model.pretrained.attention import Hooks
from posx.model.pretrained.files import has_rope
from posx.model.pretrained.model import PretrainedModel

# How far posx's logits may lie from the model's own, as a share of what its rotation does to them.
_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.1
_SAMPLE_LENGTH = 64


class _ScaledRoPE(RoPE):
    """With the scaling that a model's config states."""

    scales: Tensor  # [d/2]
    gain: float

    def trained_rates(self, device: torch.device) -> Tensor:
        rates = super().trained_rates(device)
        return rates * self.scales.to(rates)

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        return self.trained_rates(device), self.gain


class UnderMethod(nn.Module):
    """For scoring. It shares the model's weights, and leaves it as it was between calls."""

    def __init__(
        self,
        model: PretrainedModel,
        method: Method,
        length: int,
        train_length: int,
        separators: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.model = model
        try:
            require_reproduced(model.network)
        except InputError as error:
            raise InputError(f"{error}; drop eval.extend to score it as it is") from error
        self.encoding = under_method(model.network, method, length, train_length, separators)

    def forward(self, tokens: Tensor, *, positions: None = None, last: int | None = None) -> Tensor:
        ids = self.model.ids(tokens)
        last = last or tokens.shape[1]
        # Hooks see the task's own tokens, in which its separators are given.
        tokens = torch.cat([tokens[:, :1].expand(-1, len(self.model.prefix)), tokens], dim=1)
        with Hooks(self.encoding, tokens, last).install(self.model.network):
            return self.model.logits(ids, last)


def extend_in_place(network: Any, method: Method, length: int, train_length: int | None) -> None:
    """A second method takes the place of the first."""
    is_extended = hasattr(network, "posx_hooks")
    if not is_extended:
        require_reproduced(network)
    train_length = train_length or network.config.max_position_embeddings
    encoding = under_method(network, method, length, train_length)
    if is_extended:
        network.posx_hooks.encoding = encoding
    else:
        network.posx_hooks = Hooks(encoding)
        network.posx_hooks.install(network)


def under_method(
    network: Any, method: Method, length: int, train_length: int, separators: Sequence[int] = ()
) -> Encoding:
    """As in transformers, a scaling takes the place of one that was added to the config."""
    rope = network.config.rope_parameters
    replaces = issubclass(method.cls, Scaling) and rope["rope_type"] in ADDED_SCALINGS
    if replaces:
        train_length = unscaled_length(network.config, train_length)
    own = _as_rope(network, train_length, separators, scaled=not replaces)
    return apply_method(own, method.cls, length, method.options)


def unscaled_length(config: Any, train_length: int) -> int:
    original = config.rope_parameters.get("original_max_position_embeddings")
    return min(train_length, original or train_length)


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _as_rope(
    network: Any, length: int, separators: Sequence[int] = (), scaled: bool = True
) -> RoPE:
    config = network.config
    # A new one, since the model's own may have been rounded, or stretched by a long input.
    rotary = type(network.base_model.rotary_emb)(config)
    heads = config.num_attention_heads
    head = head_width(config)
    rotated = 2 * len(rotary.inv_freq)
    base = config.rope_parameters["rope_theta"]
    last = length - 1
    sizes = Sizes(heads * head, heads, config.num_hidden_layers, length, last, last, (*separators,))
    # The half keeps the product from rounding down to an odd width.
    fraction = min(1, (rotated + 0.5) / head)
    options = RoPE.Options.model_validate({"base": base, "layout": "half", "fraction": fraction})
    if not scaled or rotary.rope_type in ("default", "dynamic"):
        return RoPE(options, sizes).eval()
    encoding = _ScaledRoPE(options, sizes).eval()
    encoding.scales = rotary.inv_freq.cpu() / frequencies(rotated, base, torch.device("cpu"))
    encoding.gain = rotary.attention_scaling
    return encoding


def require_reproduced(network: Any) -> None:
    """Raises InputError unless posx's RoPE gives the model's own logits."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        require_one_rope(network.config)
        _compare_logits(network)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"test-time methods don't work on this {network.config.model_type} model, since posx "
            f"can't reproduce its attention ({error})"
        ) from error
    finally:
        for module, training in modes.items():
            module.training = training


def require_one_rope(config: Any) -> None:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None)
    kinds = set(getattr(text, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    if not has_rope(text):
        raise InputError("it has no RoPE")
    if not rope:
        raise InputError("each layer has its own table of rotations")
    if "rope_type" not in rope:
        raise InputError("each kind of layer has a RoPE of its own")
    if kinds:
        raise InputError(f"it has layers of the kind {', '.join(sorted(kinds))}")
    if rope["rope_type"] == "longrope":
        raise InputError("its longrope RoPE changes with the input's length")
    if text is not config:
        raise InputError("its language model is one part of a larger model")


@torch.inference_mode()
def _compare_logits(network: Any) -> None:
    config = network.config
    length = min(_SAMPLE_LENGTH, config.max_position_embeddings - 1)
    vocabulary = network.get_input_embeddings().num_embeddings
    # Tokens that repeat, so that positions matter to a trained model.
    ids = (7919 * (torch.arange(length, device=network.device)[None] % 24 + 1)) % vocabulary
    own = network(input_ids=ids, use_cache=False).logits.float().log_softmax(-1)

    def distance(hooks: Hooks) -> float:
        with hooks.install(network):
            logits = network(input_ids=ids, use_cache=True).logits
        return (logits.float().log_softmax(-1) - own).abs().mean().item()

    rope = _as_rope(network, length)
    hooks = Hooks(rope)
    ours = distance(hooks)
    without_rope = distance(Hooks(Encoding(rope.options, rope.sizes)))
    halved = network.dtype.itemsize < 4
    if not ours < (_HALF_TOLERANCE if halved else _TOLERANCE) * without_rope:
        rounding = ", which loading it in float32 may mend" if halved else ""
        raise InputError(f"on a short input, its log-probabilities differ by {ours:.2g}{rounding}")
    # A window that lies only in the model's mask would not show on a short input.
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(hooks.windows):
        raise InputError("its sliding window is only in its mask")
