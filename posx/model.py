"""A plain pre-norm transformer. It names no encoding."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.attention import attend
from posx.config.schema import ModelSettings
from posx.encodings.base import Encoding


class Layer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.qk_norm = settings.qk_norm
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, settings.ff_ratio * width, bias=False)
        self.down = nn.Linear(settings.ff_ratio * width, width, bias=False)

    def project(self, inputs: Tensor, last: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Normalised inputs [B, T, D] -> q [B, H, last, d] and k, v [B, H, T, d]."""
        q = self.query(_tail(inputs, last)).unflatten(-1, (self.heads, -1))
        k, v = self.key_value(inputs).unflatten(-1, (2, self.heads, -1)).unbind(2)
        if self.qk_norm:
            q, k = (F.rms_norm(x, x.shape[-1:]).to(v.dtype) for x in (q, k))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, attention: Callable[..., Tensor], last: int | None) -> Tensor:
        """[B, T, D] -> [B, last, D]"""
        inputs = self.attention_norm(x)
        mixed = attention(*self.project(inputs, last), inputs=inputs)
        x = _tail(x, last) + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.feed_forward_norm(x))))


class Transformer(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
        self.final_norm = nn.LayerNorm(settings.width, bias=False)
        self.head = nn.Linear(settings.width, vocab_size, bias=False)
        # Starting the head from the embeddings means that moving a token already predicts it.
        with torch.no_grad():
            self.head.weight.copy_(self.embedding.weight * 2 / settings.width)

    def forward(
        self,
        tokens: Tensor,
        *,
        positions: Tensor | None = None,
        last: int | None = None,
        block_size: int | None = None,
    ) -> Tensor:
        """tokens [B, T] -> logits [B, T, vocab], or [B, last, vocab] for only the last tokens."""
        ids = (
            torch.arange(tokens.shape[1], device=tokens.device) if positions is None else positions
        )
        x = self.encoding.embed(self.embedding(tokens), ids)
        for index, layer in enumerate(self.layers):
            attention = partial(
                attend,
                encoding=self.encoding,
                layer=index,
                positions=positions,
                block_size=block_size,
            )
            # Nothing reads the final layer's output at earlier tokens.
            x = layer(x, attention, last if index == len(self.layers) - 1 else None)
        return self.head(self.final_norm(x))


def _tail(x: Tensor, last: int | None) -> Tensor:
    return x if last is None else x[:, -last:].contiguous()
