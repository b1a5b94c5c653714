"""posx's cache inside one of transformers', so that `generate` can drive it."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from posx.errors import InputError
from posx.model.attention.cache import Cache


class _Layer(DynamicLayer):
    """Passes the new keys and values on to posx's attention, which keeps what it needs."""

    def __init__(self) -> None:
        super().__init__()
        self.in_use = False  # in a pass of an extended model
        self.reset()

    def reset(self) -> None:
        self.held = Cache()
        self.seen = 0
        self.rows = 0

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.in_use:
            raise InputError("this cache belongs to an extended model; start a new one")
        self.in_use = False
        self.seen += k.shape[2]
        self.rows = len(k)
        return k, v

    def get_seq_length(self) -> int:
        return self.seen

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            self.held.rewind(-tokens_to_remove)
            self.seen += tokens_to_remove

    def reorder_cache(self, rows: Tensor) -> None:
        self.held.reorder(rows)
        self.rows = len(rows)

    def batch_select_indices(self, rows: Tensor) -> None:
        self.reorder_cache(rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))


def cache_of(given: dict[str, Any], config: Any) -> DynamicCache | None:
    """That of a call with these arguments, which gain one if the model would have made it."""
    cache = given.get("cache", given.get("past_key_values"))
    if cache is None:
        wanted = given.get("use_cache")
        if not (config.use_cache if wanted is None else wanted):
            return None
        cache = DynamicCache()
        given.pop("past_key_values", None)
        given["cache"] = cache
    if type(cache) is not DynamicCache or cache.offloading:
        raise InputError("an extended model takes only transformers' default cache")
    if not cache.get_seq_length():
        cache.layers = [_Layer() for _ in range(config.num_hidden_layers)]
    for layer in cache.layers:
        if not isinstance(layer, _Layer):
            raise InputError("this cache was filled before the model was extended; start a new one")
        layer.in_use = True
    return cache
