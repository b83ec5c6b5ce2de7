"""Sending each operation to its GPU kernel, once that has passed its self-check, or else to PyTorch."""

from functools import partial

import torch
from torch import Tensor

from redink.backends.base import Activation, AdaptedWeight, Backend, Weight
from redink.backends.cuda import drawing, experts, lora, norm, paged_attention, rotary
from redink.backends.cuda import head as fused_head
from redink.backends.cuda import tree_attention as flex
from redink.backends.cuda.activation import gated_activation
from redink.backends.cuda.self_check import Random, SelfChecks, Trial
from redink.backends.drawing import Drawn
from redink.backends.head import Head
from redink.backends.masks import AttentionOptions, TreeMask
from redink.backends.paged import PageTable, PrefillTable
from redink.core.resources import is_out_of_memory


class CudaBackend(Backend):
    """Under Triton's interpreter, it runs on a CPU too."""

    stacks_adapters = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.checks = SelfChecks(device)
        self.plain = Backend(device)  # the twins

    def fuses_layers(self, dtype: torch.dtype) -> bool:
        return True

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        if add is None or not add.dtype == x.dtype == weight.dtype:
            return super().linear(x, weight, bias, add)
        assert isinstance(weight, Tensor)
        y = add.addmm_(x, weight.T)  # in place, which saves a copy
        return y if bias is None else y.add_(bias)

    def adapted_linear(
        self,
        x: Tensor,
        weight: AdaptedWeight,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        def trial(random: Random) -> Trial:
            # The model's own base weight, beside an adapter that is large enough to show.
            own = weight._replace(up=random(*weight.up.shape, dtype=x.dtype) / weight.up.shape[1] ** 0.5)
            added = None if residual is None else random(19, residual.shape[1], dtype=x.dtype)
            inputs = random(19, x.shape[1], dtype=x.dtype), own, activation, added
            return Trial(lora.adapted_linear, self.plain.adapted_linear, inputs)

        variant = x.dtype, x.shape[1], weight.up.shape, weight.bias is None, activation, residual is None
        if len(x) <= lora.MAX_ROWS and self.checks.passes("LoRA", variant, trial):
            return lora.adapted_linear(x, weight, activation, residual)
        return super().adapted_linear(x, weight, activation, residual)

    def grouped_linear(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        variant = x.dtype, weights.shape, weights.stride(), experts.tile_rows(len(x), len(weights))
        if self.checks.passes("experts", variant, partial(experts.linear_trial, self.plain, x, weights)):
            return experts.grouped_linear(x, weights, ends)
        return super().grouped_linear(x, weights, ends)

    def grouped_weight_gradient(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        trial = partial(experts.gradient_trial, self.plain, left, right)
        if self.checks.passes("experts' gradient", (left.dtype, left.shape[1], right.shape[1]), trial):
            return experts.grouped_weight_gradient(left, right, ends)
        return super().grouped_weight_gradient(left, right, ends)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
        size = x.shape[-1]

        def trial(random: Random) -> Trial:
            inputs = random(2, 3, size, dtype=x.dtype).requires_grad_(), random(size, dtype=weight.dtype)
            return Trial(norm.rms_norm, self.plain.rms_norm, (*inputs, epsilon, offset))

        fits = x.ndim <= 4 and weight.shape == (size,) and size <= norm.MAX_SIZE
        if fits and self.checks.passes("RMS norm", (x.dtype, weight.dtype, size, offset), trial):
            return norm.rms_norm(x, weight, epsilon, offset)
        return super().rms_norm(x, weight, epsilon, offset)

    def rotary(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        def trial(random: Random) -> Trial:
            heads = [
                random(2, 3, x.shape[1], x.shape[3], dtype=x.dtype).transpose(1, 2) for x in (query, key)
            ]
            angles = [random(2, 3, x.shape[2], dtype=x.dtype) for x in (cos, sin)]
            return Trial(rotary.rotary, self.plain.rotary, [*(x.requires_grad_() for x in heads), *angles])

        variant = query.dtype, key.dtype, cos.dtype, query.shape[1], key.shape[1], key.shape[3], cos.shape[2]
        if rotary.supports(query, key, cos, sin) and self.checks.passes("rotary", variant, trial):
            return rotary.rotary(query, key, cos, sin)
        return super().rotary(query, key, cos, sin)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        def trial(random: Random) -> Trial:
            inputs = random(3, x.shape[-1], dtype=x.dtype).requires_grad_(), activation
            return Trial(gated_activation, self.plain.gated_activation, inputs)

        if self.checks.passes("gated activation", (x.dtype, x.shape[-1], activation), trial):
            return gated_activation(x, activation)
        return super().gated_activation(x, activation)

    def tree_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: AttentionOptions
    ) -> Tensor:
        variant = flex.Variant.of(query, key, value, options)
        trial = partial(variant.trial, self.plain.tree_attention)
        if flex.supports(query, value) and self.checks.passes("tree attention", variant, trial):
            try:
                return flex.tree_attention(query, key, value, mask, options)
            except flex.COMPILER_ERRORS as error:  # it may have to compile again after its check
                if is_out_of_memory(error):
                    raise
                self.checks.give_way("tree attention", f"failed to compile ({type(error).__name__})")
        return super().tree_attention(query, key, value, mask, options)

    def logprobs(
        self, head: Head, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float, *, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        # A row with several targets is computed for each. Sorting them by chunk would wait for the device.
        inputs, dtype = (head, hidden[rows], targets, temperature, entropy), fused_head.product_dtype(head)
        variant = dtype, len(head.weight), head.scale, head.softcap
        trial = partial(fused_head.trial, head, dtype)
        if fused_head.supports(head) and self.checks.passes("head", variant, trial):
            return fused_head.fused_logprobs(*inputs)
        return fused_head.plain_logprobs(*inputs)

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
        trial = partial(paged_attention.trial, self.plain.paged_prefill, True, query, values, options)
        if self.checks.passes("prefill attention", paged_attention.variant(query, values, options), trial):
            return paged_attention.attend(query, key, value, keys, values, table, options)
        return super().paged_prefill(query, key, value, keys, values, table, options)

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
        trial = partial(paged_attention.trial, self.plain.paged_decode, False, query, values, options)
        if self.checks.passes("decode attention", paged_attention.variant(query, values, options), trial):
            return paged_attention.attend(query, key, value, keys, values, table, options)
        return super().paged_decode(query, key, value, keys, values, table, options)

    def draw(self, logits: Tensor, uniform: Tensor, temperature: float) -> Drawn:
        trial = partial(drawing.trial, self.plain.draw, logits, temperature)
        if self.checks.passes("drawing", (logits.shape[1], logits.dtype, temperature == 0), trial):
            return drawing.draw(logits, uniform, temperature)
        return super().draw(logits, uniform, temperature)
