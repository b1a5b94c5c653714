"""A plain pre-norm transformer. It names no encoding."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.sections import ModelSettings
from posx.encodings.base import Encoding
from posx.encodings.plan import LayerPlan, layer_plans
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.layer import Canon, Heads
from posx.model.attention.steps import attend_heads, before_sublayer, embedded, tail


class Layer(Heads):
    """Attention and a feed-forward network, each on a normalised input."""

    def __init__(self, settings: ModelSettings, plan: LayerPlan) -> None:
        super().__init__()
        width = settings.width
        heads = settings.heads
        hidden = settings.ff_ratio * width
        options = settings.model_dump(include={"qk_norm", "canon", "gate", "sink"})
        self._add_parameters(width, heads, heads, width // heads, plan, **options)
        self.layer = plan.layer
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.ff_canon = nn.ModuleList([Canon(width), Canon(hidden)]) if settings.canon else None

    def project(self, x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q, k and v [B, H, T, d], and the normalised input."""
        plan = layer_plans(encoding)[self.layer]
        return self._split_heads(self.attention_norm(x), plan, NewTokens())

    def attention(
        self, plan: LayerPlan, new: NewTokens, block_size: int | None
    ) -> Callable[..., Tensor]:
        """What `forward` calls on q, k and v. `posx show` passes others in its place."""

        def attend(q: Tensor, k: Tensor, v: Tensor, *, inputs: Tensor, **_: Tensor) -> Tensor:
            return attend_heads(
                q, k, v, plan, new, self, inputs=inputs, sink=self.sink, block_size=block_size
            )

        return attend

    def forward(
        self,
        x: Tensor,
        attention: Callable[..., Tensor],
        plan: LayerPlan,
        new: NewTokens,
        last: int | None,
        embeddings: Tensor | None,
    ) -> Tensor:
        """[B, T, D] -> [B, last, D]. `embeddings` [vocab, D] says that x is just rows of those."""
        mixes_tokens = self.canon is not None or "before_sublayer" in plan.hooks
        queries = None if mixes_tokens or not plan.attends else last
        if embeddings is None or mixes_tokens:
            q, k, v, inputs = self._split_heads(self.attention_norm(x), plan, new, queries)
        else:
            # The same numbers, worked out once for each symbol and not for each token.
            tokens = cast(Tensor, new.tokens)
            symbols = self.attention_norm(embeddings)
            inputs = F.embedding(tokens, symbols)
            q, k, v = self._as_heads(
                F.embedding(tail(tokens, queries), self.query(symbols)),
                F.embedding(tokens, self.key(symbols)),
                F.embedding(tokens, self.value(symbols)),
            )
        mixed = attention(q, k, v, inputs=inputs, tokens=new.tokens, sink=self.sink)
        mixed = self._join_heads(mixed, inputs)
        del q, k, v, inputs  # which are most of a long example's memory
        if not mixes_tokens:
            # As a matrix of tokens, which spares each linear layer two reshapes each way.
            flat = tail(x, last).flatten(0, 1) + self.output(tail(mixed, last).flatten(0, 1))
            flat = flat + self.down(self.up(self.feed_forward_norm(flat)).relu_())
            return flat.view(len(x), -1, x.shape[-1])
        x = x + self.output(mixed)
        hidden = before_sublayer(self.feed_forward_norm(x), plan, new, self, "feed_forward")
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
        layers = nn.ModuleList(
            Layer(settings, plan) for plan in layer_plans(encoding)[: settings.layers]
        )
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
        plans = layer_plans(self.encoding)
        x = embedded(self.encoding, self.embedding(tokens), new, self)
        embeddings = None
        few_symbols = tokens.is_cpu and tokens.numel() > 2 * self.embedding.num_embeddings
        if few_symbols and "embed" not in plans[0].hooks:
            embeddings = self.embedding.weight
        for index, (layer, plan) in enumerate(zip(self.layers, plans, strict=True)):
            attention = layer.attention(plan, new, block_size)
            # Nothing reads the final layer's output at earlier tokens.
            needed = last if index == len(self.layers) - 1 else None
            x = layer(x, attention, plan, new, needed, None if index else embeddings)
        return self.head(self.final_norm(x))
