"""A test-time method as the settings of a transformers config."""

from copy import deepcopy
from typing import Any

from posx.config.pretrained import ADDED_SCALINGS, ModelCard
from posx.encodings.methods import METHODS, Method
from posx.encodings.rope_methods import Scaling
from posx.errors import InputError
from posx.model.pretrained import files
from posx.model.pretrained.methods import head_width, require_one_rope, unscaled_length

SCALINGS = {name: cls for name, cls in METHODS.items() if issubclass(cls, Scaling)}


def config_overrides(
    card: ModelCard, method: Method, test_length: int, train_length: int
) -> tuple[dict[str, Any], int]:
    """What to change in the model's config, and the length that it is then meant for."""
    config = files.load_config(card)
    try:
        require_one_rope(config)
    except InputError as error:
        raise InputError(f"posx can't scale {card.label}, since {error}") from error
    own = config.rope_parameters
    if own["rope_type"] not in ("default", *ADDED_SCALINGS):
        raise InputError(
            f"{card.label} was trained with {own['rope_type']} scaling, and a config holds only "
            "one; in Python, posx.extend applies a second"
        )
    trained = unscaled_length(config, train_length)
    factor = float(method.options["factor"] or test_length / trained)
    if factor <= 1:
        raise InputError("this would change nothing; give a factor, as in yarn(factor=4)")
    length = int(factor * trained)
    kind = next(name for name, cls in SCALINGS.items() if cls is method.cls)
    rope = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
    if kind == "ntk":
        rotated = int(head_width(config) * rope.get("partial_rotary_factor", 1))
        base = rope["rope_theta"] * factor ** (rotated / max(rotated - 2, 1))
        rope |= {"rope_type": "default", "rope_theta": base}
    else:
        rope |= {"rope_type": kind, "factor": factor}
    if kind in ("yarn", "llama3"):
        rope["original_max_position_embeddings"] = trained
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    # Dynamic scaling starts at the config's length.
    configured = trained if kind == "dynamic" else length
    overrides = {"rope_parameters": rope, "max_position_embeddings": configured}
    _require_accepted(card, config, overrides)
    return overrides, length


def _require_accepted(card: ModelCard, config: Any, overrides: dict[str, Any]) -> None:
    """Phi-3's config, for one, takes no scaling but its own."""
    try:
        type(config).from_dict(config.to_dict() | deepcopy(overrides))
    except Exception as error:  # transformers and the hub's validators have classes of their own
        raise InputError(
            f"{card.label}'s config takes no such scaling; in Python, posx.extend applies it"
        ) from error
