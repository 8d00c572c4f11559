"""Score the vocabulary with a quantized copy of the output layer, then the best tokens again with its real weights.

The checkpoint and the model keep the float layer, so that it can be trained, resized, tied and read as ever.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..kernels.v1 import multiply
from ..packing import quantize_weight
from .checking import Checked, agree, is_plain, noise, own_forward

EXACT_TOKENS = 256
FEWEST_WEIGHTS = 1 << 24  # a smaller layer is read as quickly as the best tokens are found
MOST_SEQUENCES = 32
GROUP_SIZE = 32
# A token's scores are kept only if the copy errs by less than this, and if the best token leads those that were left
# out by so many such errors. With GPT-2's few huge activations, an int4 copy loses even the best token.
LARGEST_ERROR, SAFE_LEAD = 0.7, 6
PATIENCE = 4  # how many more tokens may fail that test than pass it, before a generation stops trying


class Screen(NamedTuple):
    fingerprint: Tensor  # the layer's answer to a fixed input. No counter sees a change through `weight.data`.
    codes: tuple[Tensor, Tensor] | None  # None if the layer is more than a product with its weight


_screens: WeakKeyDictionary[nn.Module, Screen] = WeakKeyDictionary()


class ScreenedHead(Checked):
    def __init__(self, module: Any, bits: int) -> None:
        super().__init__(module)
        self.bits, self.is_first_token, self.patience = bits, True, PATIENCE

    def __call__(self, x: Any = None, **named: Any) -> Tensor | None:
        if self.is_first_token:  # so a choice between answers of one token is exact, and costs no copy
            self.is_first_token = False
            return None
        if not self.patience or not is_plain(x) or x.numel() > MOST_SEQUENCES * x.shape[-1]:
            return None
        weight, rows = self.module.weight, x.view(-1, x.shape[-1])
        codes = self.kernel_for((x.dtype, weight.data_ptr(), weight.shape), self._codes, x, weight)
        scores = codes and multiply(rows, codes[0], codes[1], self.bits, False)
        if scores is None:
            return None
        is_safe = all(_rescore(scores[index], rows[index], weight) for index in range(len(rows)))
        self.patience += 1 if is_safe else -1
        return scores.view(*x.shape[:-1], -1) if is_safe else None

    def _codes(self, cpu: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """The copy that an earlier generation made, unless the layer has changed since."""
        if weight.numel() < FEWEST_WEIGHTS or len(weight) < 16 * EXACT_TOKENS:
            return None
        probe = noise(1, 1, x.shape[-1]).to(x.dtype)
        answer, screen = own_forward(self.module, probe), _screens.get(self.module)
        if screen is None or not torch.equal(screen.fingerprint.float(), answer.float()):
            is_product = answer.dtype == x.dtype and agree(nn.functional.linear(probe, weight), answer)
            group_size = GROUP_SIZE if self.bits == 4 else 0
            codes = quantize_weight(weight, self.bits, group_size=group_size) if is_product else None
            screen = _screens[self.module] = Screen(answer, codes)
        return screen.codes


def _rescore(scores: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Make the best scores exact, and tell whether the others were close enough to be left."""
    rough, best = scores.topk(EXACT_TOKENS, sorted=False)
    exact = nn.functional.linear(x, weight.index_select(0, best))
    scores.scatter_(0, best, exact)
    rough_scores, exact_scores = rough.tolist(), exact.tolist()
    error = math.dist(rough_scores, exact_scores) / math.sqrt(EXACT_TOKENS)
    return error < LARGEST_ERROR and max(exact_scores) - min(rough_scores) > SAFE_LEAD * error
