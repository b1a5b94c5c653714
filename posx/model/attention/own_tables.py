"""Keeping from an encoding only what one layer uses.

DistributedDataParallel stops at a parameter that gets no gradient. What an encoding holds for each
layer is found by building it again with one layer more.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from posx.encodings.base import Encoding, in_layer
from posx.encodings.defaults import scaled_defaults
from posx.encodings.mix import Mix
from posx.encodings.plan import layer_plans
from posx.encodings.t5 import T5
from posx.errors import InputError


@dataclass(frozen=True)
class OtherLayers:
    """What was taken out of a layer's own encoding, by its keys in a state dict."""

    layer: int
    removed: set[str]
    cut: set[str]  # tables that had a row for each layer

    @classmethod
    def removed_from(cls, encoding: Encoding, layer: int) -> "OtherLayers":
        before = {key: value.shape for key, value in encoding.state_dict().items()}
        for part in _members(encoding) if encoding.sizes.layers > 1 else ():
            _keep_only(part, layer, in_layer(encoding.options, layer))
        after = encoding.state_dict()
        cut = {key for key, value in after.items() if value.shape != before[key]}
        return cls(layer, before.keys() - after.keys(), cut)

    def remove_from_state(self, state: dict[str, Tensor], prefix: str, encoding: Encoding) -> None:
        """So that the layer also loads a state that has every layer's tables."""
        own = encoding.state_dict()  # the layer may since have been given another encoding
        for key in self.removed - own.keys():
            state.pop(prefix + key, None)
        for key in self.cut & own.keys():
            if prefix + key in state and len(state[prefix + key]) > len(own[key]) == 1:
                state[prefix + key] = state[prefix + key][self.layer, None]


def bucket_ranges(encoding: Encoding) -> Tensor | None:
    """Each T5 table's `max_distance`, which a layer saves since the table's shape doesn't tell."""
    ranges = [part.options.max_distance for part in _t5_parts(encoding)]
    return torch.tensor(ranges) if ranges else None


def require_same_ranges(saved: Tensor | None, encoding: Encoding) -> None:
    """A state with no record of them fits only a range that the user gave."""
    for index, part in enumerate(_t5_parts(encoding)):
        own = part.options.max_distance
        length = part.sizes.train_length
        if saved is None and own == scaled_defaults("t5", length)["max_distance"]:
            raise InputError(
                "this state does not say what T5's max_distance was, and its default has changed; "
                "build the layer with the max_distance and buckets that it was trained with"
            )
        if saved is not None and saved.tolist()[index : index + 1] != [own]:
            raise InputError(f"this state has T5's max_distance at {saved.tolist()}, not {own}")


def _t5_parts(encoding: Encoding) -> list[T5]:
    return [part for part in encoding.modules() if isinstance(part, T5) and part.table is not None]


def freeze_unused(encoding: Encoding, layer: int) -> None:
    """For a shared encoding: the modules that it has for a layer that `layers` keeps it out of."""
    for part in _members(encoding):
        if in_layer(encoding.options, layer) and in_layer(part.options, layer):
            continue
        if not isinstance(part, Mix) and not hasattr(part, "test_length"):
            for modules in _lists_by_layer(part, _deeper(part)):
                getattr(modules, str(layer), nn.Module()).requires_grad_(False)


def _members(encoding: Encoding) -> list[Encoding]:
    return [encoding, *encoding.parts] if isinstance(encoding, Mix) else [encoding]


def _keep_only(part: Encoding, layer: int, whole_applies: bool) -> None:
    applies = whole_applies and in_layer(part.options, layer)
    if part.log_scale is not None:
        part.log_scale = _row(part.log_scale, layer) if applies else None
    if isinstance(part, Mix):
        return
    if not applies or not layer_plans(part)[layer].hooks:
        for module in part.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                if module is not part or name != "log_scale":
                    module.register_parameter(name, None)
        return
    deeper = _deeper(part)
    for modules in _lists_by_layer(part, deeper):
        for key, _ in list(modules.named_children()):
            if key != str(layer):
                modules.add_module(key, nn.Module())
    # A plug-in finds its row by the layer's index. Its table as a whole does get a gradient.
    if type(part).__module__.startswith("posx."):
        for name, table in list(part.named_parameters(recurse=False)):
            if name != "log_scale" and table.shape != deeper.get_parameter(name).shape:
                part.register_parameter(name, _row(table, layer))


def _row(table: Tensor, layer: int) -> nn.Parameter:
    return nn.Parameter(table.detach()[layer, None].clone(), table.requires_grad)


def _deeper(part: Encoding) -> Encoding:
    options = part.options.model_copy(update={"layers": None})
    with torch.random.fork_rng(devices=[]):
        return type(part)(options, replace(part.sizes, layers=part.sizes.layers + 1))


def _lists_by_layer(part: Encoding, deeper: Encoding) -> list[nn.Module]:
    lengths = {
        name: len(module)
        for name, module in deeper.named_modules()
        if isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    return [
        module
        for name, module in part.named_modules()
        if lengths.get(name) == deeper.sizes.layers and len(module) < lengths[name]
    ]
