"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the later ones.

Scales are fixed beforehand, so the columns can be taken in any order, and the groups stay runs of neighbours.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...matmul import dense_multiplier
from ...packing import exact_in_any_dtype, pack
from ...search import search_codes

DAMPING = 0.3  # the paper has 0.01, which fits the calibration text at the cost of all other text
DOUBT = 0.3  # more damping, when there are as many columns as tokens
ROWS_AT_ONCE = 64
COLUMNS_AT_ONCE = 128
STRIP = 256
SHRINKAGES = [1 - step / 25 for step in range(16)]


class Inputs:
    """The second moments of what a layer is fed, and how that goes with what its output lacks."""

    def __init__(self, columns: int) -> None:
        self.upper = torch.zeros(columns, columns)  # they are symmetric, so only half are summed
        self.strips = [slice(start, start + STRIP) for start in range(0, columns, STRIP)]
        self.tokens = 0
        self.lacks: Tensor | None = None  # `[outputs, columns]`

    def add(self, values: Tensor, lack: Tensor | None = None) -> None:
        if not values.numel():
            return
        columns = values.reshape(-1, values.shape[-1]).T.contiguous()
        for strip in self.strips:
            self.upper[strip, strip.start :] += dense_multiplier(columns[strip], False)(columns[strip.start :])
        self.tokens += columns.shape[1]
        if lack is not None:
            product = dense_multiplier(lack.reshape(columns.shape[1], -1).T.contiguous(), False)(columns)
            self.lacks = product if self.lacks is None else self.lacks.add_(product)

    def moments(self) -> Tensor:
        for strip in self.strips:
            self.upper[strip.stop :, strip] = self.upper[strip, strip.stop :].T
        return self.upper


def gptq(weight: Tensor, inputs: Inputs, bits: int, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Packed codes, and scales in `dtype`."""
    energy = inputs.upper.diagonal().clone()
    order = energy.argsort(descending=True)
    scarcity = len(order) / max(inputs.tokens, 1)
    spread = _spread(inputs.moments(), order, DAMPING + DOUBT * scarcity)
    if inputs.lacks is not None:
        # The change that best makes up for the earlier layers' errors, by least squares. Few tokens earn less trust.
        change = (inputs.lacks[:, order] @ spread.T @ spread)[:, order.argsort()]
        weight, inputs.lacks = change.div_(1 + 2 * scarcity).add_(weight), None
    if bits == 4 and group_size:
        scales = search_codes(weight.contiguous(), group_size, energy / _typical(energy) + DAMPING)[1].to(dtype)
    else:
        scales = torch.cat([_best_scales(rows, energy, bits, group_size, dtype) for rows in weight.split(ROWS_AT_ONCE)])
    divisors = scales.float().masked_fill(scales == 0, 1).T.contiguous()
    groups = (order // (group_size or len(order))).tolist()
    columns = weight.T[order].contiguous()  # each becomes its codes
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(columns))
        errors = torch.empty_like(columns[start:end])
        for index in range(start, end):
            wanted = torch.addmv(columns[index], errors[: index - start].T, spread[start:index, index], alpha=-1)
            divisor = divisors[groups[index]]
            columns[index] = _codes(wanted / divisor, bits)
            errors[index - start] = (wanted - columns[index] * divisor) / spread[index, index]
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    codes = pack(columns.to(torch.int8)[order.argsort()].T.contiguous(), bits)
    return codes, scales if group_size else scales[:, 0]


def _typical(energy: Tensor) -> float:
    used = energy[energy > 0]
    return float(used.median()) if len(used) else 1.0  # an expert may have seen no token


def _codes(quotients: Tensor, bits: int) -> Tensor:
    return quotients.round().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scales(rows: Tensor, energy: Tensor, bits: int, group_size: int, dtype: torch.dtype) -> Tensor:
    """Clipping a group's largest weights gives the rest finer codes. Weigh that by how much each column is used."""
    groups = rows.unflatten(1, (-1, group_size or rows.shape[1]))
    energy = energy.view(groups.shape[1:])
    largest = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    choices = torch.stack([largest * shrinkage / -(2 ** (bits - 1)) for shrinkage in SHRINKAGES])
    choices = exact_in_any_dtype(choices) if group_size else choices.to(dtype).float()
    errors = [
        ((_codes(groups / scale.masked_fill(scale == 0, 1), bits) * scale - groups).square_() * energy).sum(2, True)
        for scale in choices
    ]
    return choices.gather(0, torch.stack(errors).argmin(dim=0, keepdim=True))[0, :, :, 0].to(dtype)


def _spread(moments: Tensor, order: Tensor, share: float) -> Tensor:
    """The upper Cholesky factor of the moments' inverse, which says where each column's error goes."""
    backwards = order.flip(0)
    moments = moments[backwards[:, None], backwards]
    # Each column by its own size: a mean would be that of the few huge ones, and would drown the rest.
    damping = share * (moments.diagonal() + _typical(moments.diagonal())) / 2
    moments.diagonal().add_(damping)
    # Factoring in reverse order gives that with one factorisation and one inversion, not three steps.
    lower, failed = torch.linalg.cholesky_ex(moments)
    while failed:
        moments.diagonal().add_(damping := damping * 4)
        lower, failed = torch.linalg.cholesky_ex(moments)
    del moments
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).flip(0, 1)
