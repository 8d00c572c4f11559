"""Calibration makes up for the errors of the layers before."""

import pytest
import torch
from torch import nn

from glm_doctor_quant import dequantize_weight
from glm_doctor_quant.checkpoint.quantizing.gptq import Inputs, gptq
from glm_doctor_quant.checkpoint.quantizing.observing import Sample, last_layer, observe_last, observe_layers


@pytest.fixture
def layers():
    torch.manual_seed(0)
    with torch.no_grad():
        yield {"up": nn.Linear(32, 64), "down": nn.Linear(64, 32)}


def block(layers, after=lambda change: change):
    up, down = layers.values()
    return lambda state, calls: state + after(down(up(state).relu()))


def strayed():
    """An error that an earlier block could have left: it follows from the state."""
    exact = torch.randn(1, 2000, 32)
    return Sample(exact, exact + 0.05 * exact @ torch.randn(32, 32), None)


def test_only_a_layer_that_adds_to_the_state_is_given_its_error(layers):
    sample = strayed()
    assert last_layer(layers, block(layers), sample) == "down"
    assert last_layer(layers, block(layers, nn.LayerNorm(32)), sample) is None
    assert last_layer(layers, block(layers, lambda change: change / 2), sample) is None
    experts = {f"mlp.experts.0.{name}": layer for name, layer in layers.items()}
    assert last_layer(experts, block(layers), sample) is None
    assert all(each.lacks is None for each in observe_layers(experts, block(layers), [sample])[0].values())


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, 0), (8, 0)])
def test_a_layer_aims_at_the_float_models_output(layers, bits, size):
    sample, up = strayed(), layers["up"]
    inputs, _ = observe_layers(layers, block(layers), [sample])
    wanted, before = up(sample.exact), up(sample.state)
    up.weight.copy_(dequantize_weight(*gptq(up.weight, inputs["up"], bits, size, torch.float32), bits))
    assert (up(sample.state) - wanted).norm() < 0.45 * (before - wanted).norm()


def test_the_last_layer_aims_at_the_float_models_state(layers):
    sample, run, down = strayed(), block(layers), layers["down"]
    wanted, before = run(sample.exact, None), run(sample.state, None)
    inputs = observe_last(down, run, [sample._replace(exact=wanted)])
    down.weight.copy_(dequantize_weight(*gptq(down.weight, inputs, 4, 32, torch.float32), 4))
    assert (run(sample.state, None) - wanted).norm() < 0.7 * (before - wanted).norm()


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_layer_that_saw_next_to_nothing_is_still_rounded_well(layers, tokens):
    weight = layers["down"].weight
    (inputs := Inputs(64)).add(torch.randn(tokens, 64))
    assert (dequantize_weight(*gptq(weight, inputs, 4, 32, torch.float32), 4) - weight).norm() < 0.08 * weight.norm()
