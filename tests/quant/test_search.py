"""The choice of int4 codes in groups."""

import pytest
import torch

from glm_doctor_quant import dequantize_weight, quantize_weight
from glm_doctor_quant.search import search_codes


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return 0.02 * torch.randn(64, 384)


def searched(weight, size=32, usage=None):
    return dequantize_weight(*search_codes(weight, size, usage), 4)


@pytest.mark.parametrize("size", [6, 32, 48, 128])
def test_it_beats_the_plain_rule_and_more_so_where_it_counts(weight, size):
    usage = torch.ones(384).index_fill_(0, torch.arange(0, 384, size), 10.0 * size)
    ways = dequantize_weight(*quantize_weight(weight, 4, group_size=size), 4), searched(weight, size)
    plain, even, weighed = ((way - weight).square() for way in (*ways, searched(weight, size, usage)))
    assert even.sum() < 0.92 * plain.sum()
    assert (weighed * usage).sum() < 0.5 * (even * usage).sum()


def test_scales_are_exact_in_both_small_dtypes(weight):
    _, scales = search_codes(weight, 32)
    assert torch.equal(scales, scales.half().float()) and torch.equal(scales, scales.bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_on_the_codes_are_found_again_whatever_the_usage(weight, dtype):
    weight[0], weight[1, :40] = 0, 0
    first, second = ((2 * torch.randn(384)).exp().clamp(0.3, 1000) for _ in range(2))
    for once in searched(weight, usage=first), dequantize_weight(*quantize_weight(weight, 4, group_size=32), 4):
        assert torch.equal(searched(once.to(dtype), usage=second), once)


@pytest.mark.parametrize("rows", [8, 512])  # too few for the kernel, and enough
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e9])
def test_what_no_scale_can_hold_is_refused(rows, bad):
    weight = torch.randn(rows, 256)
    weight[5, 77] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        search_codes(weight, 32)
