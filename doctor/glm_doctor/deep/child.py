"""Run by the examined Python, for `check --deep`: import one library, then compute something with it.

    python child.py MODULE PROGRESS_FILE SECONDS DEVICE

It imports nothing of ours, and writes each stage to the file as it begins, because libraries print banners.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this file's neighbours must not pass for libraries

import faulthandler
from importlib import import_module
from pathlib import Path
from typing import Any


def devices(torch: Any) -> "list[str]":
    names = ["cpu"]
    for kind in ("cuda", "npu", "xpu", "mlu", "musa"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            names += [f"{kind}:{index}" for index in range(getattr(torch, kind).device_count())]
    if torch.backends.mps.is_available():
        names.append("mps")
    return names


def require_close(actual: Any, expected: Any, tolerance: float, where: str) -> None:
    error = float((actual.float().cpu() - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:
        raise ArithmeticError(f"{where} is off by {error:.0%}")


def try_torch(torch: Any) -> None:
    values = torch.arange(4096.0).reshape(64, 64) % 7 - 3
    expected = (values[:, :, None] * values[None]).sum(1)
    for device in devices(torch):
        dtypes = [torch.float32] if device == "cpu" else [torch.float32, torch.float16]
        for dtype in dtypes:
            matrix = values.to(device, dtype)
            require_close(matrix @ matrix, expected, 0.01, f"a {dtype} product on {device}")
    if "numpy" in sys.modules:
        values.numpy()


def try_bitsandbytes(bitsandbytes: Any) -> None:
    torch = import_module("torch")
    has_cpu_backend = hasattr(torch.ops.bitsandbytes, "dequantize_4bit")
    values = torch.linspace(-1, 1, 4096).reshape(64, 64)
    for device in devices(torch):
        if device.startswith("cuda") or (device == "cpu" and has_cpu_backend):
            packed, state = bitsandbytes.functional.quantize_4bit(values.to(device), quant_type="nf4")
            restored = bitsandbytes.functional.dequantize_4bit(packed, state, quant_type="nf4")
            require_close(restored, values, 0.2, f"a 4-bit round trip on {device}")


def try_flash_attn(flash_attn: Any) -> None:
    torch = import_module("torch")
    if torch.cuda.is_available() and hasattr(flash_attn, "flash_attn_func"):
        ones = torch.ones(1, 8, 2, 64, dtype=torch.float16, device="cuda")
        require_close(flash_attn.flash_attn_func(ones, ones, ones), ones.float().cpu(), 0.01, "flash attention")


def main(module: str, progress: str, seconds: str, device: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    Path(progress).write_text("import")
    library = import_module(module)
    if module == "transformers":
        for name in ("AutoConfig", "AutoTokenizer", "AutoModel", "PreTrainedTokenizer"):
            getattr(library, name)
    Path(progress).write_text("kernel")
    if module == "torch" and device == "cuda":
        library.cuda.init()  # which raises with the cause, where `is_available` only gives False
    kernels = {"torch": try_torch, "bitsandbytes": try_bitsandbytes, "flash_attn": try_flash_attn}
    if module in kernels:
        kernels[module](library)
    Path(progress).write_text("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
