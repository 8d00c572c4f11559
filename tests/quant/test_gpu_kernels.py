"""The Triton kernels: on a GPU if there is one, and anywhere in Triton's interpreter and through its compiler."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from glm_doctor_quant import QuantizedLinear, dequantize_weight
from glm_doctor_quant.kernels import OLDEST_TRITON, v1
from glm_doctor_quant.packing import scale_shape
from support.using import installed

triton = pytest.importorskip("triton", OLDEST_TRITON)
from glm_doctor_quant.kernels import gpu  # noqa: E402

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else "cuda"
# The interpreter has no bf16 arithmetic.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETING else [torch.bfloat16])
SHAPES = [(70, 1090, 0), (70, 1120, 32), (40, 384, 128)]  # rows, columns and the group size
if not INTERPRETING:
    SHAPES += [(4608, 4096, 0), (4096, 13696, 0), (4096, 13696, 32), (27392, 4096, 32), (5001, 3002, 0)]
runs_kernels = pytest.mark.skipif(not (INTERPRETING or torch.cuda.is_available()), reason="needs a GPU")


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.setattr(v1, "_failed", set())
    monkeypatch.setattr(v1, "_checked", set())
    monkeypatch.setattr(v1, "_chosen", {})
    monkeypatch.setattr(v1, "FEWEST_WEIGHTS", 0)
    torch.manual_seed(0)
    if INTERPRETING:
        monkeypatch.setattr(v1, "_backend", lambda _: gpu)
        monkeypatch.setattr(v1, "quantize", lambda *_: None)
        monkeypatch.setattr(gpu, "_capability", lambda _: (8, 0))


@pytest.mark.skipif(INTERPRETING or torch.cuda.is_available(), reason="this is that run, or a real one")
@pytest.mark.skipif(installed("triton", "<3.7") and installed("numpy", ">=2.4"), reason="it fails on this NumPy")
def test_in_the_interpreter():
    """Triton decides at import whether it interprets, so this takes a new process."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout


@runs_kernels
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns", "size"), SHAPES)
def test_decode_prefill_and_backward(rows, columns, size, dtype, bits):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    packed = torch.randint(-128, 128, (rows, columns * bits // 8), dtype=torch.int8, device=DEVICE)
    scales = (torch.randn(scale_shape(rows, columns, size)) / 200).to(DEVICE, dtype)
    weight = dequantize_weight(packed, scales.double(), bits)
    for tokens, backward in itertools.product((2, 9, 70, 257), (False, True)):
        x = torch.randn(rows if backward else columns, tokens).to(DEVICE, dtype).T
        y, exact = v1.multiply(x, packed, scales, bits, backward), x.double() @ (weight if backward else weight.T)
        assert (y.dtype, y.shape) == (dtype, exact.shape)
        assert (y - exact).norm() <= 2 * max((exact.to(dtype) - exact).norm(), 2e-6 * exact.norm())


def fail_to_build(*_, **__):
    raise RuntimeError("Failed to find C compiler")


def write_ones(program, grid, arguments, **_):
    arguments[3].fill_(1)


@runs_kernels
@pytest.mark.parametrize(("launch", "reason"), [(fail_to_build, "C compiler"), (write_ones, "differs")])
def test_a_kernel_that_fails_steps_aside(monkeypatch, caplog, launch, reason):
    monkeypatch.setattr(gpu, "launch", launch)
    layer, x = QuantizedLinear.from_linear(nn.Linear(256, 32, bias=False)).to(DEVICE), torch.randn(1, 256).to(DEVICE)
    for _ in range(2):
        torch.testing.assert_close(layer(x), x @ layer.dequantize().T)
    assert [reason in line for line in caplog.messages] == [True]


@pytest.mark.skipif(INTERPRETING, reason="compiles")
@pytest.mark.parametrize(
    ("capability", "dtype", "bits", "size", "shared_memory"),
    [
        ((7, 5), torch.float16, 4, 32, 64 << 10),
        ((7, 5), torch.float32, 8, 0, 64 << 10),
        ((8, 0), torch.bfloat16, 4, 32, 99 << 10),  # sm_86's, the least of that generation
        ((9, 0), torch.float16, 4, 0, 227 << 10),
    ],
)
def test_every_launch_compiles(monkeypatch, capability, dtype, bits, size, shared_memory):
    pytest.importorskip("triton", "3.3")  # earlier compilers take other arguments
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    built = {}

    def compile_instead(program, grid, arguments, **constants):
        types = dict(zip(program.arg_names, map(mangle_type, arguments))) | dict.fromkeys(constants, "constexpr")
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arguments))}
        source = triton.compiler.ASTSource(program, types, constants, aligned)
        target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
        built[(program.__name__, *constants.values())] = triton.compile(source, target)

    monkeypatch.setattr(gpu, "launch", compile_instead)
    monkeypatch.setattr(gpu, "_capability", lambda _: capability)
    packed, scales = (
        torch.zeros(256, 256 * bits // 8, dtype=torch.int8),
        torch.zeros(scale_shape(256, 256, size), dtype=dtype),
    )
    for tokens, backward in itertools.product((2, 16, 64, 512), (False, True)):
        x = torch.zeros(tokens, 256, dtype=dtype)
        gpu.multiplier(x, dtype, bits, size, backward)(x, packed, scales)
    assert {name for name, *_ in built} == {"decode", "unpack"} | ({"matmul"} if capability >= (8, 0) else set())
    for (name, *_), kernel in built.items():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= shared_memory
        assert ("mma" in kernel.asm["ptx"]) == (name == "matmul")
