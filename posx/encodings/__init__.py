"""The built-in encodings. The contract is in base.py."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from posx.encodings.base import Encoding

# Each name with its file and class, in the order of the tables. A new one goes last, since its
# place also picks its colour in the figures.
_REGISTRY = {
    "sinusoidal": "sinusoidal:Sinusoidal",
    "learned": "learned:Learned",
    "shaw": "shaw:Shaw",
    "t5": "t5:T5",
    "rope": "rope:RoPE",
    "alibi": "alibi:ALiBi",
    "nope": "nope:NoPE",
    "xl": "xl:TransformerXL",
    "binary": "binary:Binary",
    "nape": "nape:NAPE",
    "hard_alibi": "hard_alibi:HardALiBi",
    "fire": "fire:FIRE",
    "fox": "fox:FoX",
    "conv": "conv:Conv",
    "kerple": "kerple:KERPLE",
    "stick_breaking": "stick_breaking:StickBreaking",
    "cope": "cope:CoPE",
    "pope": "pope:PoPE",
    "path": "path:PaTH",
    "mix": "mix:Mix",
    "coupled": "coupled:Coupled",
    "rope_2d": "rope_2d:RoPE2D",
    "gated_delta": "gated_delta:GatedDelta",
    "pointer": "pointer:Pointer",
}


class _Encodings(Mapping[str, "type[Encoding]"]):
    """Imports a class only when it is looked up, so that reports get the names without torch."""

    def __getitem__(self, name: str) -> "type[Encoding]":
        return resolve_name(f"{__name__}.{_REGISTRY[name]}")

    def __contains__(self, name: object) -> bool:
        return name in _REGISTRY

    def __iter__(self) -> Iterator[str]:
        return iter(_REGISTRY)

    def __len__(self) -> int:
        return len(_REGISTRY)


ENCODINGS = _Encodings()
CLASS_NAMES = {name: place.partition(":")[2] for name, place in _REGISTRY.items()}
# The module of each class that users can build on, by its name in `posx`.
CLASS_HOMES = {
    CLASS_NAMES[name]: f"{__name__}.{place.partition(':')[0]}"
    for name, place in _REGISTRY.items()
    if name != "mix"
}
