"""A plain pre-norm transformer. It names no encoding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.sections import ModelSettings
from posx.encodings.base import Encoding
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.layer import Attention, Canon, embedded, tail


class Layer(Attention):
    """Attention and a feed-forward network, each on a normalised input."""

    def __init__(self, settings: ModelSettings, encoding: Encoding, layer: int) -> None:
        width, hidden = settings.width, settings.ff_ratio * settings.width
        options = settings.model_dump(include={"qk_norm", "canon", "gate", "sink"})
        super().__init__(width, settings.heads, encoding, layer=layer, **options)
        del self.encoding  # the model stores it once, and a test-time method replaces it there
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.ff_canon = nn.ModuleList([Canon(width), Canon(hidden)]) if settings.canon else None

    def project(self, x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q, k and v [B, H, T, d], and the normalised input."""
        return self._split_heads(self.attention_norm(x), encoding.at_layer(self.layer), NewTokens())

    def attention(
        self, own: Encoding, new: NewTokens, block_size: int | None
    ) -> Callable[..., Tensor]:
        """What `forward` calls on q, k and v. `posx show` passes others in its place."""
        return partial(self._attend, own, new, block_size=block_size)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        attention: Callable[..., Tensor],
        own: Encoding,
        new: NewTokens,
        last: int | None,
        embeddings: Tensor | None,
    ) -> Tensor:
        """[B, T, D] -> [B, last, D]. `embeddings` [vocab, D] says that x is just rows of those."""
        mixes_tokens = self.canon is not None or own.overrides("before_sublayer")
        queries = None if mixes_tokens or own.overrides("replace_attention") else last
        if embeddings is None or mixes_tokens:
            q, k, v, inputs = self._split_heads(self.attention_norm(x), own, new, queries)
        else:
            # The same numbers, worked out once for each symbol and not for each token.
            tokens, symbols = cast(Tensor, new.tokens), self.attention_norm(embeddings)
            inputs = F.embedding(tokens, symbols)
            q, k, v = self._as_heads(
                F.embedding(tail(tokens, queries), self.query(symbols)),
                F.embedding(tokens, self.key(symbols)),
                F.embedding(tokens, self.value(symbols)),
            )
        mixed = self._mix(q, k, v, inputs, attention, new)
        del q, k, v, inputs  # which are most of a long example's memory
        if not mixes_tokens:
            # As a matrix of tokens, which spares each linear layer two reshapes each way.
            flat = tail(x, last).flatten(0, 1) + self.output(tail(mixed, last).flatten(0, 1))
            flat = flat + self.down(self.up(self.feed_forward_norm(flat)).relu_())
            return flat.view(len(x), -1, x.shape[-1])
        x = x + self.output(mixed)
        hidden = self._before_sublayer(self.feed_forward_norm(x), own, new, "feed_forward")
        if self.ff_canon is None:
            hidden = self.up(hidden)
        else:
            hidden = self.ff_canon[1](self.up(self.ff_canon[0](hidden, new)), new)
        return tail(x, last) + self.down(tail(hidden, last).relu())


class Transformer(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.embedding = nn.Embedding(vocab_size, settings.width)
        layers = nn.ModuleList(Layer(settings, encoding, n) for n in range(settings.layers))
        self.layers = cast(Sequence[Layer], layers)
        self.final_norm = nn.LayerNorm(settings.width, bias=False)
        self.head = nn.Linear(settings.width, vocab_size, bias=False)
        if settings.init_std:
            for matrix in (p for p in (self.embedding.weight, *layers.parameters()) if p.ndim == 2):
                nn.init.normal_(matrix, std=settings.init_std)
        # Starting the head from the embeddings means that moving a token already predicts it.
        with torch.no_grad():
            embeddings = self.embedding.weight
            self.head.weight.copy_(
                embeddings if settings.init_std else embeddings * 2 / settings.width
            )

    def forward(
        self,
        tokens: Tensor,
        *,
        positions: Tensor | None = None,
        last: int | None = None,
        block_size: int | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """tokens [B, T] -> logits [B, T, vocab], or [B, last, vocab] for only the last tokens."""
        new = NewTokens(positions, tokens, cache=cache)
        x, embeddings = embedded(self.encoding, self.embedding(tokens), new, self), None
        few_symbols = tokens.is_cpu and tokens.numel() > 2 * self.embedding.num_embeddings
        if few_symbols and not self.encoding.overrides("embed"):
            embeddings = self.embedding.weight
        for index, layer in enumerate(self.layers):
            own = self.encoding.at_layer(index)
            attention = layer.attention(own, new, block_size)
            # Nothing reads the final layer's output at earlier tokens.
            needed = last if index == len(self.layers) - 1 else None
            x = layer(x, attention, own, new, needed, None if index else embeddings)
        return self.head(self.final_norm(x))
