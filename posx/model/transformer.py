"""A plain pre-norm transformer. It names no encoding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.sections import ModelSettings
from posx.encodings.base import Encoding
from posx.model.attention.dispatch import attend

# The tokens [B, T] and the embeddings [vocab, D], where a layer's input is nothing but those rows.
Lookup = tuple[Tensor, Tensor]


class Layer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.qk_norm = settings.qk_norm
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, settings.ff_ratio * width, bias=False)
        self.down = nn.Linear(settings.ff_ratio * width, width, bias=False)

    def project(
        self, x: Tensor, last: int | None = None, lookup: Lookup | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q [B, H, last, d], k and v [B, H, T, d], and the normalised input."""
        if lookup is None:
            inputs = self.attention_norm(x)
            q, k, v = self.query(_tail(inputs, last)), self.key(inputs), self.value(inputs)
        else:
            # The same numbers, worked out once for each symbol and not for each token.
            tokens, symbols = lookup[0], self.attention_norm(lookup[1])
            inputs = F.embedding(tokens, symbols)
            q = F.embedding(_tail(tokens, last), self.query(symbols))
            k, v = F.embedding(tokens, self.key(symbols)), F.embedding(tokens, self.value(symbols))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
        if self.qk_norm:
            q, k = (F.rms_norm(part, part.shape[-1:]).to(v.dtype) for part in (q, k))
        return q, k, v, inputs

    def forward(
        self, x: Tensor, attention: Callable[..., Tensor], last: int | None, lookup: Lookup | None
    ) -> Tensor:
        """[B, T, D] -> [B, last, D]"""
        q, k, v, inputs = self.project(x, last, lookup)
        mixed = attention(q, k, v, inputs=inputs).transpose(1, 2)
        # As a matrix of tokens, which spares each linear layer two reshapes each way.
        flat = _tail(x, last).flatten(0, 1) + self.output(mixed.reshape(-1, x.shape[-1]))
        flat = flat + self.down(self.up(self.feed_forward_norm(flat)).relu_())
        return flat.view(len(x), -1, x.shape[-1])


class Transformer(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.embedding = nn.Embedding(vocab_size, settings.width)
        layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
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
    ) -> Tensor:
        """tokens [B, T] -> logits [B, T, vocab], or [B, last, vocab] for only the last tokens."""
        x, lookup = self.embedding(tokens), None
        if self.encoding.overrides("embed"):
            order = torch.arange(tokens.shape[1], device=tokens.device)
            x = self.encoding.embed(x, order if positions is None else positions)
        elif tokens.is_cpu and tokens.numel() > 2 * self.embedding.num_embeddings:
            lookup = tokens, self.embedding.weight
        attention = partial(
            attend, encoding=self.encoding, positions=positions, block_size=block_size
        )
        for index, layer in enumerate(self.layers):
            # Nothing reads the final layer's output at earlier tokens.
            needed = last if index == len(self.layers) - 1 else None
            x = layer(x, partial(attention, layer=index), needed, None if index else lookup)
        return self.head(self.final_norm(x))


def _tail(x: Tensor, last: int | None) -> Tensor:
    return x if last is None else x[:, -last:].contiguous()
