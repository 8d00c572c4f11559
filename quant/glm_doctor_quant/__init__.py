"""int4 and int8 weights in ChatGLM's checkpoint format, in plain torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .any_path import load_pieces_from_any_path as load_pieces_from_any_path
from .import_hook import when_imported as when_imported

if TYPE_CHECKING:
    from .hf.model import quantize_model
    from .linear import QuantizedLinear
    from .packing import dequantize_weight, pack, quantize_weight, unpack

__all__ = ["QuantizedLinear", "dequantize_weight", "pack", "quantize_model", "quantize_weight", "unpack"]


def __getattr__(name: str) -> Any:
    # Imported late, because the doctor reads this package where torch is absent or broken.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"QuantizedLinear": ".linear", "quantize_model": ".hf.model"}.get(name, ".packing")
    return getattr(import_module(module, __name__), name)


# These two are all that importing the package does to transformers.
when_imported("transformers.configuration_utils", lambda module: import_module(".hf.config", __name__).register(module))
when_imported("transformers.quantizers.auto", lambda auto: import_module(".hf.quantizer", __name__).register(auto))
