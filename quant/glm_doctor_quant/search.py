"""Choose int4 codes in groups: try several scales, and keep the one that changes the layer's output least."""

from __future__ import annotations

import torch
from torch import Tensor

from .fast import installed_kernels
from .packing import exact_in_any_dtype, pack

# Where a group's largest weight is put before rounding. It always ends with the code -8 or -7, and both are in this
# list. So weights that were chosen this way are found again exactly.
TARGETS = (-8.0, -7.0, -7.35, -7.7, -8.4, -8.9)
HIGHEST_TARGET = -6.6
TINY = 2.0**-40  # far below any scale, and safe to divide by
PLAIN_TILE_WEIGHTS = 1 << 17


@torch.no_grad()
def search_codes(weight: Tensor, group_size: int, usage: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Packed codes and fp32 scales. `usage` says, for each column, how much an error in it costs."""
    usage = torch.ones(weight.shape[1], dtype=torch.float32) if usage is None else usage
    kernels = installed_kernels()
    found = kernels.search(weight, group_size, usage) if kernels else None
    packed, scales = found or plain_search(weight, group_size, usage)
    if not scales.isfinite().all():
        raise ValueError("the weight holds NaN or infinity, so it cannot be quantized")
    return packed, scales


def plain_search(weight: Tensor, group_size: int, usage: Tensor) -> tuple[Tensor, Tensor]:
    """This defines the right bytes. A group with NaN or infinity gets a scale that is not finite."""
    usage = usage.view(-1, group_size).T.contiguous()[:, None]
    tiles = weight.split(max(1, PLAIN_TILE_WEIGHTS // weight.shape[1]))
    packed, scales = zip(*(_search_tile(tile, usage) for tile in tiles))
    return torch.cat(packed), torch.cat(scales)


def _search_tile(tile: Tensor, usage: Tensor) -> tuple[Tensor, Tensor]:
    # `[place in the group, row, group]`, so that every step runs along long, unbroken stretches of memory.
    values = tile.float().reshape(-1, len(usage)).T.contiguous().view(len(usage), len(tile), -1)
    low, high = values.amin(dim=0), values.amax(dim=0)
    largest = torch.where(high >= -low, high, low)
    unit = largest.masked_fill_(largest.abs() < TINY, 1).reciprocal()
    inverses = values.new_tensor(TARGETS)[:, None, None] * unit
    overlaps, squares = torch.empty_like(inverses), torch.empty_like(inverses)
    codes, terms = torch.empty_like(values), torch.empty_like(values)
    used = values * usage
    for index, inverse in enumerate(inverses):
        torch.mul(values, inverse, out=codes).clamp_(-8, 7).round_()
        overlaps[index] = _sum_by_halves(torch.mul(codes, used, out=terms))
        squares[index] = _sum_by_halves(codes.mul_(codes).mul_(usage))
    scales = exact_in_any_dtype(overlaps / squares.clamp(min=TINY)) + 0.0  # by least squares, and never -0.0
    errors = scales * (scales * squares - (overlaps + overlaps))  # less a part that all the tries share
    scale = scales.gather(0, errors.min(dim=0, keepdim=True).indices)[0]
    target = (largest / scale.masked_fill(scale == 0, 1)).clamp_(max=HIGHEST_TARGET)
    torch.mul(values, target * unit, out=codes).clamp_(-8, 7).round_()
    return pack(codes.to(torch.int8).permute(1, 2, 0), 4).flatten(1), scale


def _sum_by_halves(terms: Tensor) -> Tensor:
    """In a fixed order, which the kernel repeats. It overwrites `terms`."""
    while len(terms) % 2 == 0:
        first, second = terms.chunk(2)
        terms = first.add_(second)
    return terms[0] if len(terms) == 1 else terms.sum(dim=0)
