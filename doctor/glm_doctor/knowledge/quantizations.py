"""The forms in which others publish quantized models, and what transformers' quantizers ask for each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Method(NamedTuple):
    name: str
    # For each range of transformers releases, the packages that load it. Of those joined by "|", one is enough.
    # None if transformers cannot load it.
    packages: Mapping[str, tuple[str, ...]] | None
    engines: str  # that serve it
    first_card: tuple[int, int] | None = None  # the compute capability that computes in this form
    cards: str = ""
    is_read: bool = True  # by `merge`, `quantize`, `convert` and `verify`


# By `quant_method` in config.json.
METHODS = {
    "fp8": Method("FP8", {"": ("accelerate",)}, "vLLM, SGLang", (8, 9), "RTX 40, L4, H100"),
    "compressed-tensors": Method("compressed-tensors", {"": ("compressed-tensors",)}, "vLLM, SGLang"),
    "gptq": Method("GPTQ", {"<5": ("optimum", "gptqmodel|auto-gptq"), ">=5": ("optimum", "gptqmodel")}, "vLLM, SGLang"),
    "awq": Method("AWQ", {"<5": ("autoawq", "accelerate"), ">=5": ("gptqmodel", "accelerate")}, "vLLM, SGLang"),
    "bitsandbytes": Method("bitsandbytes", {"": ("bitsandbytes", "accelerate")}, "vLLM"),
    "modelopt": Method("NVIDIA ModelOpt", None, "vLLM, SGLang, TensorRT-LLM", is_read=False),
    "mlx": Method("MLX", None, "mlx-lm (Apple)", is_read=False),
    "gguf": Method("GGUF", None, "llama.cpp, Ollama", is_read=False),
}
PACKAGES = tuple(
    dict.fromkeys(
        name
        for method in METHODS.values()
        for needs in (method.packages or {}).values()
        for need in needs
        for name in need.split("|")
    )
)
