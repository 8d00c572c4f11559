"""GPTQ (Frantar et al., 2022) for ChatGLM's format: each column's rounding error is made up for by the later ones."""

from __future__ import annotations

import torch
from torch import Tensor

from ...matmul import dense_multiplier
from ...packing import exact_in_any_dtype, pack

DAMPING = 0.01
ROWS_AT_ONCE = 64
COLUMNS_AT_ONCE = 128
STRIP = 256
SHRINKAGES = [1 - step / 25 for step in range(16)]


class Inputs:
    """The second moments of what a layer is fed."""

    def __init__(self, columns: int) -> None:
        self.upper = torch.zeros(columns, columns)  # they are symmetric, so only half are summed
        self.strips = [slice(start, start + STRIP) for start in range(0, columns, STRIP)]

    def add(self, values: Tensor) -> None:
        if not values.numel():
            return
        columns = values.reshape(-1, values.shape[-1]).T.contiguous()
        for strip in self.strips:
            self.upper[strip, strip.start :] += dense_multiplier(columns[strip], False)(columns[strip.start :])

    def moments(self) -> Tensor:
        for strip in self.strips:
            self.upper[strip.stop :, strip] = self.upper[strip, strip.stop :].T
        return self.upper


def gptq(weight: Tensor, inputs: Inputs, bits: int, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Packed codes, and scales in `dtype`."""
    energy = inputs.upper.diagonal().clone()
    order = energy.argsort(descending=True)
    scales = torch.cat([_best_scales(rows, energy, bits, group_size, dtype) for rows in weight.split(ROWS_AT_ONCE)])
    spread = _spread(inputs.moments(), order)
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


def _spread(moments: Tensor, order: Tensor) -> Tensor:
    """The upper Cholesky factor of the moments' inverse, which says where each column's error goes."""
    backwards = order.flip(0)
    moments = moments[backwards[:, None], backwards]
    damping = DAMPING * float(moments.diagonal().mean()) or 1.0  # an expert may have seen no token
    moments.diagonal().add_(damping)
    # Factoring in reverse order gives that with one factorisation and one inversion, not three steps.
    lower, failed = torch.linalg.cholesky_ex(moments)
    while failed:
        moments.diagonal().add_(damping := damping * 4)
        lower, failed = torch.linalg.cholesky_ex(moments)
    del moments
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).flip(0, 1)
