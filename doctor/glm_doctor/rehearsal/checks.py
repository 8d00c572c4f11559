"""How a stage ends other than by passing, and the comparisons that the stages share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glm_doctor_quant.common.text import DoctorError, Text

if TYPE_CHECKING:
    from torch import Tensor

TOLERANCE = 2e-3  # of the largest value. Right code in fp32 differs by about 1e-6, and wrong code by about 1.
HALF_TOLERANCE = 5e-2  # where some layers must compute in fp16


class NotTestableError(DoctorError):
    pass


class WrongResultError(Exception):
    def __init__(self, text: Text, id: str) -> None:
        self.text, self.id = text, id


def expect(is_right: object, en: str, zh: str, id: str = "") -> None:
    if not is_right:
        raise WrongResultError(Text(en, zh), id)


def difference(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual.float() - expected.float()).abs().max() / expected.float().abs().max().clamp(min=1e-9))


def expect_close(actual: Tensor, expected: Tensor, en: str, zh: str, id: str = "", limit: float = TOLERANCE) -> None:
    off = difference(actual, expected)
    expect(off < limit, f"{en} (by {off:.2g})", f"{zh}（相差 {off:.2g}）", id)
