"""The CPU kernels against the format's definition, and in the places where compiled code goes wrong."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from glm_doctor_quant import QuantizedLinear, dequantize_weight, quantize_weight
from glm_doctor_quant.kernels import v1
from glm_doctor_quant.packing import plain_quantize, scale_shape
from glm_doctor_quant.search import plain_search
from support.using import run_python

pytest.importorskip("numba")
from glm_doctor_quant.kernels import cpu
from glm_doctor_quant.kernels.cpu import jit, team
from glm_doctor_quant.kernels.cpu.vectors import Processor
from support import x86

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HOST = jit.processor()
# What the host lacks is emulated, so one machine tests the code of all the others.
PROCESSORS = {"avx512": Processor(16, 32, True, True), "avx2": Processor(8, 16), "arm": Processor(4, 32)}
# One int8 term for each block of bf16 activations: the error that docs/quantization.md gives.
ONE_TERM_ERROR = 7e-3


def forget_kernels():
    v1._chosen.clear()
    for function in vars(cpu).values():
        if getattr(function, "__module__", None) == cpu.__name__ and hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture(autouse=True)
def two_threads_and_no_stepping_aside(monkeypatch):
    monkeypatch.setattr(v1, "_failed", set())
    monkeypatch.setattr(v1, "_chosen", {})
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    assert not v1._failed


@pytest.fixture
def use_processor(monkeypatch):
    def use(chosen):
        monkeypatch.setattr(cpu, "processor", lambda: chosen)
        lacking = chosen.has_bf16_dot > HOST.has_bf16_dot or chosen.has_byte_dot > HOST.has_byte_dot
        if lacking or chosen.lanes > HOST.lanes:
            x86.emulate(monkeypatch)
        forget_kernels()

    yield use
    forget_kernels()


@pytest.fixture(params=PROCESSORS)
def each_processor(request, use_processor):
    use_processor(PROCESSORS[request.param])


def weights(rows, columns, bits, dtype, group_size=0):
    """Every byte value, and scales of both signs."""
    packed = torch.randint(-128, 128, (rows, columns * bits // 8), dtype=torch.int8)
    return packed, (torch.randn(scale_shape(rows, columns, group_size)) / 200).to(dtype)


def assert_rounds_like_dense(x, packed, scales, bits, backward=False, allowed=0):
    """Within twice the error of a dense matmul in this dtype, which for 16 bits is that of rounding the true result."""
    weight = dequantize_weight(packed, scales.double(), bits)
    weight = weight if backward else weight.T
    exact, y = x.double() @ weight, v1.multiply(x, packed, scales, bits, backward)
    dense = (x.float() @ weight.float()).to(x.dtype)
    assert (y.dtype, y.shape, y.is_contiguous()) == (x.dtype, exact.shape, True)
    # In fp32, torch's own matmuls range from 1e-7 to 3e-6, by the order in which they add.
    assert (y - exact).norm() <= max(2 * (dense - exact).norm(), 6e-7 * exact.norm(), allowed * exact.norm())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_products(each_processor, dtype, bits):
    for rows, columns in (1031, 130), (67, 4230):
        packed, scales = weights(rows, columns, bits, dtype)
        for tokens in 1, 23, 70:
            assert_rounds_like_dense(torch.randn(columns, tokens).to(dtype).T, packed, scales, bits)
        assert_rounds_like_dense(torch.randn(3, rows).to(dtype), packed, scales, bits, backward=True)


@pytest.mark.parametrize(
    ("processor", "dtype", "bits", "group_size"),
    [
        (PROCESSORS["avx2"], torch.bfloat16, 4, 32),
        (PROCESSORS["avx2"], torch.float16, 4, 96),
        (PROCESSORS["avx2"], torch.float32, 8, 64),
        (Processor(8, 16, has_byte_dot=True), torch.bfloat16, 4, 512),
        (Processor(16, 32), torch.float32, 4, 128),
        (PROCESSORS["avx512"], torch.bfloat16, 4, 32),
        (PROCESSORS["arm"], torch.float16, 4, 32),
    ],
    ids=str,
)
def test_products_in_groups(use_processor, processor, dtype, bits, group_size):
    use_processor(processor)
    allowed = ONE_TERM_ERROR if (dtype, bits) == (torch.bfloat16, 4) else 0
    # Narrower than a step of the integer kernels. Then wider than a run, with a last step that overlaps.
    for rows, least, token_counts in (1031, 129, [1]), (67, 4230, [1, 53, 130]):
        columns = -(-least // group_size) * group_size
        packed, scales = weights(rows, columns, bits, dtype, group_size)
        for tokens in token_counts:
            assert_rounds_like_dense(torch.randn(tokens, columns).to(dtype), packed, scales, bits, allowed=allowed)
        assert_rounds_like_dense(torch.randn(70, rows).to(dtype), packed, scales, bits, backward=True)


@pytest.mark.parametrize("tokens", [1, 3, 9])
def test_the_largest_codes_do_not_overflow(use_processor, tokens):
    use_processor(PROCESSORS["avx2"])
    packed, scales = torch.full((128, 512), 0x77, dtype=torch.int8), torch.ones(128, 32).bfloat16()
    packed[::2] = -0x78  # -8 twice
    for value in 1, -1:
        y = v1.multiply(torch.full((tokens, 1024), value).bfloat16(), packed, scales, 4, False)
        assert y.tolist() == [[-8 * 1024 * value, 7 * 1024 * value] * 64] * tokens


def test_an_outlier_coarsens_only_its_own_block(use_processor):
    use_processor(PROCESSORS["avx2"])
    (packed, scales), x = weights(256, 4096, 4, torch.bfloat16, 32), torch.randn(9, 4096)
    x[:, ::512] *= 250  # about the worst size: its neighbours round to 0, and still count
    x[1] *= 1e-25
    x[2] *= 1e25
    x[3] = 0
    for token in x.bfloat16().split(1):
        assert_rounds_like_dense(token, packed, scales, 4, allowed=2 * ONE_TERM_ERROR)
    x[:, :32], x[:, 0], packed[:, :16] = 1, 1e6, 0
    assert_rounds_like_dense(x[4:].bfloat16(), packed, scales, 4, allowed=2 * ONE_TERM_ERROR)


@pytest.mark.parametrize("tokens", range(2, 10))
def test_each_size_of_token_group(tokens):
    assert_rounds_like_dense(torch.randn(tokens, 1000).bfloat16(), *weights(301, 1000, 4, torch.float16), 4)


@pytest.mark.parametrize(("columns", "group_size"), [(386, 0), (864, 96)])
@pytest.mark.parametrize("backward", [False, True])
def test_several_tiles_and_a_short_last_one(monkeypatch, use_processor, backward, columns, group_size):
    use_processor(PROCESSORS["arm"])
    monkeypatch.setattr("glm_doctor_quant.kernels.tiles.CPU_TILE_WEIGHTS", 1)
    x = torch.randn(130, 386 if backward else columns)
    assert_rounds_like_dense(x, *weights(386, columns, 4, torch.float32, group_size), 4, backward)


@pytest.mark.parametrize("dtype", DTYPES)
def test_outliers_do_not_drown_their_neighbours(each_processor, dtype):
    packed, scales = weights(256, 4096, 4, dtype)
    x = torch.randn(1, 4096)
    x[:, ::512] = 2e4
    packed[:, ::256] &= 15  # so the result is made of the small activations alone
    assert_rounds_like_dense(x.to(dtype), packed, scales, 4)


@pytest.mark.parametrize(("columns", "group_size"), [(1000, 0), (992, 32)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_what_is_not_finite_reaches_its_own_token_only(dtype, columns, group_size):
    x, layer = torch.randn(23, columns).to(dtype), weights(columns, columns, 4, dtype, group_size)
    x[20, 0], x[21, 750], x[22, 990] = torch.inf, -torch.inf, torch.nan
    for backward in False, True:
        y = v1.multiply(x, *layer, 4, backward)
        assert y[22].isnan().all()
        assert not y[20:].isfinite().any()
        assert y[:20].isfinite().all()


def test_odd_tensors_are_left_to_torch():
    (packed, scales), x = weights(512, 512, 4, torch.float32), torch.randn(1, 512)
    assert v1.multiply(x, packed, scales, 4, False) is not None  # which must not vouch for the others
    for odd in (
        (x[:, 2:], packed, scales),
        (x, packed, scales[1:]),
        (x.double(), packed, scales),
        (x[:0], packed, scales),
        (x, packed.T.contiguous().T, scales),
        (x, packed, torch.ones(512, 32)),  # groups of 16
        (x, packed, torch.ones(512, 15)),
    ):
        assert v1.multiply(*odd, 4, False) is None
    layer = QuantizedLinear(512, 512, bias=False)
    layer.weight.data, layer.weight_scale.data = packed.T.contiguous().T, scales
    torch.testing.assert_close(layer(x), v1.multiply(x, packed, scales, 4, False))


def bits_of(tensor):
    return tensor.view(torch.int8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_quantizer_is_bit_identical(each_processor, dtype):
    weight = torch.randn(600, 300) * 10 ** torch.linspace(-45 if dtype != torch.float16 else -9, 3, 600)[:, None]
    weight[0], weight[1], weight[2, ::2], weight[2, 1::2] = 0, -0.0, -0.0, 0
    weight[3], weight[4], weight[5] = torch.linspace(-7, 7, 300).mul(2).round() / 2, 1, -1  # halves, and ties of sign
    weight = weight.to(dtype)[:, :258]
    for bits, signed in itertools.product((4, 8), (False, True)):
        actual, expected = v1.quantize(weight, bits, signed), plain_quantize(weight, bits, signed)
        assert all(map(torch.equal, map(bits_of, actual), map(bits_of, expected)))


def test_the_search_is_bit_identical(each_processor):
    dtype, size = {16: (torch.float16, 32), 8: (torch.bfloat16, 32), 4: (torch.float32, 16)}[cpu.processor().lanes]
    weight = torch.randn(600, 400) * 10 ** torch.linspace(-45 if dtype != torch.float16 else -9, 3, 600)[:, None]
    weight[0], weight[1], weight[2, ::2], weight[2, 1::2] = 0, -0.0, -0.0, 0
    weight[3], weight[4], weight[5] = torch.randint(-16, 17, (400,)) / 2, 1, -1  # halves, and ties of sign
    weight, usage = weight.to(dtype)[:, :352], (2 * torch.randn(352)).exp()
    actual, expected = v1.search(weight, size, usage), plain_search(weight, size, usage)
    assert all(map(torch.equal, map(bits_of, actual), map(bits_of, expected)))
    assert v1.search(weight[:, :224], 32, usage[:224]) is None  # too narrow for its eight groups at a time


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_quantizer_refuses_what_is_not_finite(dtype, bad):
    weight = torch.randn(512, 258).to(dtype)
    weight[500, 7] = bad
    assert v1.quantize(weight, 4, False)
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize_weight(weight, 4)


@pytest.mark.parametrize("make_team", [team.parallel_for, team.openmp, team.python_threads])
def test_many_callers_on_each_kind_of_team(monkeypatch, make_team):
    if not (chosen := make_team()):
        pytest.skip("not in this build of torch")
    monkeypatch.setattr(team, "best_team", lambda: chosen)
    forget_kernels()
    layer, inputs = QuantizedLinear.from_linear(nn.Linear(1024, 2048)), torch.randn(40, 1, 1024)
    with ThreadPoolExecutor(4) as callers:
        results = torch.stack(list(callers.map(layer, inputs)))
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    assert torch.equal(results, torch.stack([layer(x) for x in inputs]))
    torch.testing.assert_close(results, inputs @ layer.dequantize().T + layer.bias)
    forget_kernels()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers():
    run_python(
        """
    import multiprocessing, torch
    from glm_doctor_quant import QuantizedLinear
    layer, x = QuantizedLinear.from_linear(torch.nn.Linear(1024, 2048, bias=False)), torch.randn(1, 1024)
    torch.set_num_threads(2)
    y = layer(x)
    options = dict(num_workers=2, collate_fn=lambda batch: layer(batch[0]), multiprocessing_context="fork", timeout=60)
    assert [torch.equal(result, y) for result in torch.utils.data.DataLoader([x] * 4, **options)] == [True] * 4
    child = multiprocessing.get_context("fork").Process(target=layer, args=(x,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    """
    )


def test_a_cache_that_is_damaged_or_cannot_be_written(monkeypatch, tmp_path):
    def compile_and_run():
        forget_kernels()
        assert_rounds_like_dense(torch.randn(1, 512), *weights(512, 512, 4, torch.float32), 4)
        return cpu.multiplier(torch.ones(1, 512), torch.float32, 4, 0, False).multiply.compiled.cache_hits

    def refuse(*_, **__):
        raise PermissionError("read-only")

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert [compile_and_run(), compile_and_run()] == [0, 1]
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"damaged")
    assert compile_and_run() == 0
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # how Numba tries each folder; root could write to any
    assert compile_and_run() == 0


def test_a_wrong_kernel_steps_aside_with_one_line(monkeypatch, caplog):
    layer, x = QuantizedLinear.from_linear(nn.Linear(512, 512, bias=False)), torch.randn(1, 512)
    monkeypatch.setattr(cpu, "multiplier", lambda *_: lambda x, packed, scales: x.new_ones(len(x), len(packed)))
    state = torch.get_rng_state()
    for _ in range(2):
        torch.testing.assert_close(layer(x), x @ layer.dequantize().T)
    assert ["differs from plain torch" in line for line in caplog.messages] == [True]
    assert torch.equal(state, torch.get_rng_state())
    v1._failed.clear()


@pytest.mark.parametrize("absent", ["numba", "glm_doctor_quant", "nothing"])
def test_a_repaired_folder_uses_what_is_installed(model_folder, absent):
    code = """
        import importlib, torch, types
        sys.modules[sys.argv[2]] = None
        sys.modules["folder"] = types.ModuleType("folder")
        sys.modules["folder"].__path__ = [sys.argv[1]]
        layer = importlib.import_module("folder.glm_doctor_modeling").QuantizedLinear.from_linear(torch.nn.Linear(512, 512))
        x = torch.randn(1, 512)
        torch.testing.assert_close(layer(x), x @ layer.dequantize().T + layer.bias)
        kernels = sys.modules.get("glm_doctor_quant.kernels.v1")
        print(len(kernels._checked) if kernels else 0)
    """
    done = run_python(code, model_folder("glm2-int4"), absent)
    assert done.stdout.split() == ["2" if absent == "nothing" else "0"]
    assert "kernels" not in done.stderr
