"""The attention of ChatGLM2 and later, for one new token.

Their code copies the cached keys and values once for each head that shares them, and then multiplies in 16 bits,
which most CPUs are slow at.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .checking import BetweenLayers, agree, noise

ARGUMENTS = ("hidden_states", "attention_mask", "rotary_pos_emb", "kv_cache", "use_cache")
SHORT_CACHE = 1 << 16  # values


class NextToken(BetweenLayers):
    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        rotary_pos_emb: Tensor | None,
        kv_cache: Any = None,
        use_cache: bool = True,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]] | None:
        if kv_cache is None or rotary_pos_emb is None or not use_cache:
            return None
        x, (keys, values) = hidden_states, kv_cache
        inputs = rotary_pos_emb, attention_mask, keys.contiguous(), values.contiguous()
        # Compared again whenever the cache has doubled, because changed code may treat long texts differently.
        case = x.shape, x.dtype, attention_mask is None, (keys.numel() // SHORT_CACHE).bit_length()
        kernel = self.kernel_for(case, self._check, x, *inputs)
        if not (kernel and kernel.fits(x, *inputs)) or (mixed := self.widened(x)) is None:
            return None
        context, cache = kernel(mixed, *inputs)
        return self.parts[self.last](context), cache

    def _check(self, cpu: Any, x: Tensor, turns: Tensor, blocked: Tensor | None, keys: Tensor, values: Tensor) -> Any:
        """The models differ in the order of their cache's axes, and some shapes fit both."""
        inputs, mixed = (turns, blocked, keys, values), noise(*x.shape[:-1], self.width).to(x.dtype)
        for tokens_first in True, False:
            groups, size = keys.shape[2 if tokens_first else 1], keys.shape[3]
            count = self.parts[self.last].in_features // size
            if self.width != (count + 2 * groups) * size:
                continue
            kernel = cpu.attender(x.dtype, count, groups, size, 2 * turns.shape[-2], tokens_first)
            if not (kernel and kernel.fits(x, *inputs)):
                continue
            context, cache = kernel(mixed, *inputs)
            own = self.own_middle(mixed.float(), blocked, turns.float(), (keys.float(), values.float()), True)
            pairs = zip((context, *cache), (own[0], *own[1]))
            if isinstance(own[1], tuple) and all(agree(ours, theirs, is_sum=True) for ours, theirs in pairs):
                return kernel
        return None
