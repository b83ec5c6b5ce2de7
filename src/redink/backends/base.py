"""The interface of every back end, and its implementation in plain PyTorch."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from redink.backends.drawing import Drawn, draw_by_blocks
from redink.backends.head import Head
from redink.backends.llama import DecodeLayers, LlamaLayer
from redink.backends.logprobs import score_targets
from redink.backends.masks import AttentionOptions, DecodeMask, TreeMask, additive_mask, in_reach
from redink.backends.paged import PageTable, PrefillTable, read_pages, write_pages

Activation = Literal["silu", "gelu_tanh"]

RANK_STEP = 16  # the rank of an `AdaptedWeight` is padded with zeros to a multiple of this


class Weight(Protocol):
    """A tensor, or whatever the back end's `prepack` made of one."""

    @property
    def dtype(self) -> torch.dtype: ...


class AdaptedWeight(NamedTuple):
    """A layer with its LoRA adapter."""

    stacked: Tensor  # the base weight's rows, then those of the down projection
    up: Tensor
    bias: Tensor | None


class Backend:
    """Runs on any device. A subclass overrides what it does faster, and leaves other inputs to `super()`.

    Attention takes (batch, heads, tokens, size) and returns (batch, tokens, heads, size). Query heads may
    outnumber key heads.
    """

    stacks_adapters = False  # whether sampling should go through `adapted_linear`

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def advice(self) -> str | None:
        """What the user could install to make this back end faster."""
        return None

    def fuses_layers(self, dtype: torch.dtype) -> bool:
        """Whether `rms_norm`, `rotary` and `gated_activation` are faster than a model's own code."""
        return False

    def prepack_whole(
        self, weight: Tensor, adapter: tuple[Tensor, Tensor] | None, *, rounds: bool
    ) -> Weight | None:
        """As `prepack`, for `weight + up @ down` with an `adapter` of `(down, up)`, or else None.

        Unless it `rounds`, `linear` gives float32 for it.
        """
        return None

    def prepack(self, weight: Tensor) -> Weight:
        """`weight` in the layout that `linear` reads fastest. It may be a copy, and has no other use."""
        return weight

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias + add` for a matrix `x`, with no gradient.

        `add` is summed in before the result is rounded, and may be overwritten.
        """
        assert isinstance(weight, Tensor)
        weight = weight.to(x.dtype)  # a backward pass runs outside its forward pass's autocast
        if add is None:
            return functional.linear(x, weight, bias)
        return torch.addmm(add if bias is None else add + bias, x, weight.T)

    def linear_with_low_rank(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor
    ) -> Tensor:
        """`x @ weight.T + bias + low @ up.T`, with no gradient."""
        return self.linear(x, weight, bias, add=self.linear(low, up))

    def weight_gradient(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right`, for a `left` with as few columns as an adapter's rank."""
        return left.T @ right.to(left.dtype)

    def grouped_linear(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """`x[ends[e - 1] : ends[e]] @ weights[e].T` for each expert e, with no gradient. `ends` is int32."""
        parts = _split_at(x, ends)
        return torch.cat([self.linear(part, weights[e]) for e, part in enumerate(parts) if len(part)])

    def grouped_weight_gradient(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        """`left.T @ right` over each expert's rows, stacked."""
        gradient = left.new_zeros(len(ends), left.shape[1], right.shape[1])
        for expert, (own, other) in enumerate(zip(*(_split_at(x, ends) for x in (left, right)), strict=True)):
            if len(own):
                gradient[expert] = self.weight_gradient(own, other)
        return gradient

    def adapted_linear(
        self,
        x: Tensor,
        weight: AdaptedWeight,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The layer's output for a matrix `x`, then any gated activation, plus any residual. No gradient."""
        base, down = weight.stacked.split(list(weight.up.shape))
        y = self.linear(x, base, weight.bias, add=self.linear(self.linear(x, down), weight.up))
        y = y if activation is None else self.gated_activation(y, activation)
        return y if residual is None else residual + y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
        """Scaled by `offset + weight`, in the type of `x`, with no gradient for `weight`."""
        unit = functional.rms_norm(x.float(), weight.shape, eps=epsilon)
        return (unit * (weight.detach().float() + offset)).to(x.dtype)

    def rotary(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Turns each head's elements i and pairs + i by an angle, and leaves any after those as they are.

        Heads are shaped as for attention, and keep their type. `cos` and `sin` are (batch, tokens, pairs).
        """
        pairs, cos, sin = cos.shape[2], cos[:, None], sin[:, None]

        def rotate(x: Tensor) -> Tensor:
            first, second, rest = x.split([pairs, pairs, x.shape[3] - 2 * pairs], dim=3)
            turned = first * cos - second * sin, second * cos + first * sin
            return torch.cat([*turned, rest], dim=3).to(x.dtype)

        return rotate(query), rotate(key)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """`activation(gate) * up`, where those are the halves of each row."""
        gate, up = x.chunk(2, dim=-1)
        if activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Under an additive (queries, keys) mask, which has to hold the window."""
        if options.softcap or options.sinks is not None:
            return _explicit_attention(query, key, value, mask, options)
        if not query.is_cpu:  # the fused GPU kernels that take a mask want as many key heads as query heads
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, scale=options.scale, enable_gqa=query.is_cpu
        )
        return output.transpose(1, 2)

    def tree_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: AttentionOptions
    ) -> Tensor:
        """Over a batch of one packed row, with gradients."""
        blocks = mask.blocks(value, options.window)
        counts = [own.shape[1] for own in blocks.masks]
        queries = query.to(value.dtype).transpose(1, 2).split(blocks.size, dim=1)
        keys, values = (
            states[0].transpose(0, 1).index_select(0, blocks.keys)[None].split(counts, dim=1)
            for states in (key.to(value.dtype), value)
        )
        outputs = [
            self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), own, options)
            for q, k, v, own in zip(queries, keys, values, blocks.masks, strict=True)
        ]
        return torch.cat(outputs, dim=1)

    def decode_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: DecodeMask, options: AttentionOptions
    ) -> Tensor:
        """One token a row, over the first slots of a cache. It must not wait for the device."""
        rows, heads, _, size = query.shape
        query, additive = query.to(keys.dtype), mask.additive(options.window)
        keys, values = keys[:rows, :, : mask.width], values[:rows, :, : mask.width]
        if options.softcap or options.sinks is not None:
            return _explicit_attention(query, keys, values, additive, options)
        # Query heads that share a key head go in as several queries, so that its keys are read once.
        query = query.reshape(rows, keys.shape[1], -1, size)
        output = functional.scaled_dot_product_attention(query, keys, values, additive, scale=options.scale)
        return output.reshape(rows, 1, heads, -1)

    def invariant_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        positions: Tensor,
        options: AttentionOptions,
    ) -> Tensor | None:
        """Token i of one packed row sees a cache's `slots[i]` up to `positions[i]`.

        It is rounded as `decode_attention` would, whatever else is in the batch. None if that cannot be done.
        """
        return None

    def paged_prefill(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        table: PrefillTable,
        options: AttentionOptions,
    ) -> Tensor:
        """Store one packed row's `key` and `value` in a paged cache. Each token sees its own row's pages."""
        write_pages(keys, values, key, value, table)
        sizes, outputs = [len(span) for span in table.spans], []
        rows = zip(
            table.spans, table.pages, query.split(sizes, dim=2), table.positions.split(sizes), strict=True
        )
        for span, pages, own, positions in rows:
            visible = in_reach(positions[:, None], torch.arange(span.stop, device=own.device), options.window)
            held = read_pages(keys, pages[None, : span.stop]), read_pages(values, pages[None, : span.stop])
            outputs.append(
                self.attention(own.to(keys.dtype), *held, additive_mask(visible, keys.dtype), options)
            )
        return torch.cat(outputs, dim=1)

    def paged_decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        table: PageTable,
        options: AttentionOptions,
    ) -> Tensor:
        """The same for one token a row. It must not wait for the device."""
        write_pages(keys, values, key, value, table)
        held = read_pages(keys, table.pages), read_pages(values, table.pages)
        mask = DecodeMask(table.positions, table.pages.shape[1], keys.dtype)
        return Backend.decode_attention(self, query, *held, mask, options)

    def draw(self, logits: Tensor, uniform: Tensor, temperature: float) -> Drawn:
        """The token at which each row's cumulative probability reaches `uniform`, without waiting.

        Temperature 0 takes the likeliest, and scores it as at 1.
        """
        return draw_by_blocks(logits, uniform, temperature)

    def plan_decoding(self, layers: Sequence[LlamaLayer]) -> DecodeLayers | None:
        """What runs these layers for one token a row, faster than their modules. None if nothing does."""
        return None

    def pick_tokens(
        self, logits: Tensor, uniform: Tensor, temperature: float, min_p: float
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """As the sampler's `pick_tokens` with no top-k or top-p. None leaves it to that."""
        return None

    def logprobs(
        self,
        head: Head,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        *,
        entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The log-prob of each `targets[i]` after `hidden[rows[i]]`, and if asked the entropy there."""
        return score_targets(self.linear, head, hidden, rows, targets, temperature, entropy)


def _split_at(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return x.split_with_sizes([end - start for start, end in itertools.pairwise([0, *ends.tolist()])])


def _explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """With the scores in memory, since PyTorch's fused attention can neither cap them nor add a sink."""
    batch, heads, tokens, size = query.shape
    grouped = (query * options.scale).reshape(batch, key.shape[1], -1, size)
    scores = (grouped @ key.mT).view(batch, heads, tokens, -1).float()
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + mask
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None, None].expand(batch, heads, tokens, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    output = weights.reshape(*grouped.shape[:3], -1) @ value
    return output.view(batch, heads, tokens, -1).transpose(1, 2)
