import copy
import locale
import platform
import sys

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from glm_doctor_quant import QuantizedLinear, quantize_model
from support.checkpoints import IDS, native_model
from support.models import unpack_by_the_book
from support.using import found, logits, run_python

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8, bias=False))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "features", "size"), [(2, 24, 0), (2, 64, 0), (20, 64, 0), (2, 24, 32), (20, 64, 32)]
)
def test_output_and_gradient(monkeypatch, tokens, features, size, dtype, bits, device):
    monkeypatch.setattr("glm_doctor_quant.packing.CPU_TILE_WEIGHTS", 1)  # three tiles
    torch.manual_seed(0)
    layer = QuantizedLinear.from_linear(nn.Linear(features, 600).to(device, dtype), bits=bits, group_size=size)
    x = torch.randn(tokens, 2, features).to(device, dtype).transpose(0, 1).requires_grad_()
    y, weight = layer(x), unpack_by_the_book(layer.weight.cpu(), layer.weight_scale.cpu(), bits).to(device)
    grad = torch.randn(y.shape).to(y)
    y.backward(grad)
    assert (y.dtype, x.grad.dtype, layer.weight.device.type) == (dtype, dtype, device)
    for actual, expected in ((y, x.double() @ weight.T + layer.bias), (x.grad, grad.double() @ weight)):
        assert (actual - expected).norm() / expected.norm() < 3 * torch.finfo(dtype).eps


def test_backward_keeps_only_the_packed_weights():
    layer, kept = QuantizedLinear.from_linear(nn.Linear(64, 32)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        layer(torch.randn(5, 64, requires_grad=True))
    assert [(tensor.dtype, tuple(tensor.shape)) for tensor in kept] == [(torch.int8, (32, 32)), (torch.float32, (32,))]


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16)])
def test_odd_batch_shapes(shape):
    assert QuantizedLinear.from_linear(nn.Linear(16, 4))(torch.ones(shape)).shape == (*shape[:-1], 4)


def test_autocast():
    layer, x = QuantizedLinear.from_linear(nn.Linear(16, 4)), torch.randn(2, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(y.float(), layer(x), atol=0.03, rtol=0)


def test_second_derivatives():
    layer = QuantizedLinear.from_linear(nn.Linear(6, 4).double())
    assert torch.autograd.gradgradcheck(layer, torch.randn(2, 6, dtype=torch.float64, requires_grad=True))


@pytest.mark.skipif(torch.__version__ < "2.13" or platform.machine() != "x86_64", reason="cannot hide AVX-512")
def test_bf16_is_computed_in_fp32_without_instructions_for_it(monkeypatch):
    """torch's own bf16 matmul is then many times slower."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    run_python("""
        import torch
        from glm_doctor_quant.matmul import compute_dtype
        assert compute_dtype(torch.ones(1).bfloat16()) == torch.float32
    """)


def test_integers_are_refused():
    with pytest.raises(TypeError, match="takes floats"):
        QuantizedLinear.from_linear(nn.Linear(6, 4))(torch.ones(6, dtype=torch.int64))


def wide_network(device):
    """Large enough for the fast kernels."""
    torch.manual_seed(0)
    return quantize_model(nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)).to(device))


def output_and_gradient(run, x):
    with torch.autocast(x.device.type, torch.float16 if x.is_cuda else torch.bfloat16):
        y = run(x)
    return y, *torch.autograd.grad(y.float().square().sum(), x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    model, x = wide_network(device), torch.randn(3, 256, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_under_autocast(device):
    if torch.__version__ < "2.1" and sys.version_info >= (3, 11):
        pytest.skip("no torch.compile for this Python")
    if locale.getpreferredencoding() == "cp936":
        pytest.skip("torch.compile cannot read its own templates in this code page")
    model = wide_network(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.4")
    for tokens in 1, 5, 70:
        x = torch.randn(tokens, 256, device=device, requires_grad=True)
        torch.testing.assert_close(output_and_gradient(compiled, x), output_and_gradient(model, x))


def test_casting_the_model_keeps_the_codes():
    layer = QuantizedLinear.from_linear(nn.Linear(16, 4))
    assert torch.equal(copy.deepcopy(layer).half().bfloat16().float().weight, layer.weight)
    with pytest.raises(TypeError, match="destroys"):
        layer.type(torch.float32)(torch.ones(16))


@pytest.mark.parametrize("empty", [accelerate.init_empty_weights, lambda: torch.device("meta")])
def test_built_on_meta_then_loaded(tmp_path, empty):
    original, x = quantize_model(network()), torch.randn(2, 16)
    safetensors.torch.save_file(original.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with empty():
        model = quantize_model(network())
    with pytest.raises(RuntimeError, match="never loaded"):
        model(x)
    accelerate.load_checkpoint_in_model(model, str(tmp_path / "model.safetensors"), device_map={"": "cpu"})
    assert torch.equal(model(x), original(x))
    assert not any(parameter.requires_grad for parameter in model[0].parameters())


def test_float_checkpoint_is_not_loaded_as_codes():
    with pytest.raises(ValueError, match="quantized in the model"):
        quantize_model(network(), 8).load_state_dict(network().state_dict(), strict=False)


@pytest.mark.parametrize(
    "offload",
    [
        lambda model, folder: accelerate.disk_offload(model, folder, execution_device="cpu"),
        lambda model, folder: accelerate.cpu_offload(model, execution_device="cpu"),
        lambda model, folder: accelerate.dispatch_model(
            model, {"0": "cpu", "1": "disk", "2": "disk"}, offload_dir=folder
        ),
        lambda model, folder: accelerate.cpu_offload(model, "cpu", preload_module_classes=["Sequential"]),
    ],
)
def test_offloaded_weights_are_quantized(tmp_path, offload):
    model, expected, x = offload(network(), tmp_path), quantize_model(network()), torch.randn(2, 16)
    assert model[2].weight.is_meta
    quantize_model(model)
    assert torch.equal(model(x), expected(x))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_quantized_model_can_be_offloaded(tmp_path):
    x = torch.randn(2, 16)
    model = accelerate.disk_offload(quantize_model(network()), tmp_path, execution_device="cpu")
    assert torch.equal(model(x), quantize_model(network())(x))


def test_lost_weight_is_refused_before_anything_changes():
    model = network()
    model[2].to("meta")
    with pytest.raises(ValueError, match=r"2\.weight is on the meta device"):
        quantize_model(model)
    assert type(model[0]) is nn.Linear


def test_other_width_is_refused():
    with pytest.raises(ValueError, match="already quantized to 4 bits"):
        quantize_model(quantize_model(network(), 4), 8)


def test_only_the_blocks_of_a_transformer_are_quantized():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = quantize_model(transformers.LlamaForCausalLM(config), 8)
    assert [name for name, module in model.named_modules() if isinstance(module, nn.Linear)] == ["lm_head"]
    assert model.config.quantization_bit == 8


@pytest.mark.parametrize("bits", [4, 8])
def test_a_native_model_that_was_quantized_in_memory_saves_and_loads(tmp_path, bits):
    transformers = pytest.importorskip("transformers", minversion="4.38")
    model = native_model("llama", tmp_path / "floats")
    quantize_model(model, bits, skip=["model.layers.1.mlp.up_proj"]).save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(loaded, IDS), logits(model, IDS))
    assert "error" not in found(tmp_path / "saved").values()
