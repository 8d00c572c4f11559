"""Let `from_pretrained` load the native models that `glm-doctor quantize` writes."""

from __future__ import annotations

from enum import Enum
from typing import Any, cast

import transformers
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoint.adapter.names import essence_of
from ..checkpoint.files.quantized_config import METHOD, layer_pattern, require_known_format
from ..fast import take_shortcuts
from ..import_hook import when_imported


class Method(str, Enum):  # transformers 4 reads `.value`
    OURS = METHOD


class Config(QuantizationConfigMixin):
    def __init__(
        self, bits: int, layers: list[str], float_layers: Any = (), group_size: int = 0, format: Any = None, **_: Any
    ) -> None:
        require_known_format(format)
        self.quant_method = cast(Any, Method.OURS)
        self.format = format
        self.bits, self.group_size = bits, group_size
        self.layers, self.float_layers = layers, list(float_layers)


class Quantizer(HfQuantizer):
    requires_calibration = True  # that is, it only loads
    is_trainable = True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        from ..linear import QuantizedLinear
        from ..unstack import keep_adapters_unstacked, unstack_experts

        config = cast(Config, self.quantization_config)
        if any(".experts.*." in pattern for pattern in config.layers):
            if transformers.__version__.startswith(("5.0.", "5.1.", "5.2.")):  # these would leave the experts empty
                raise ValueError("quantized experts need transformers 4, or 5.3 and later")
            unstack_experts(model)
            when_imported("peft.utils.transformers_weight_conversion", keep_adapters_unstacked)
        floats = set(map(essence_of, config.float_layers))
        wanted = {essence_of(pattern): pattern for pattern in config.layers}
        unused = set(config.layers)
        for name, layer in list(model.named_modules()):
            # The checkpoint's names, or the model's, may lack the body's prefix.
            aliases = {name, f"{model.base_model_prefix}.{name}", name.removeprefix(f"{model.base_model_prefix}.")}
            patterns = {wanted[essence] for alias in aliases if (essence := essence_of(layer_pattern(alias))) in wanted}
            unused -= patterns
            if patterns and floats.isdisjoint(map(essence_of, aliases)):
                weight = layer.weight
                has_bias = layer.bias is not None
                is_conv1d = type(layer).__name__ == "Conv1D"
                inputs, outputs = weight.shape if is_conv1d else weight.shape[::-1]
                packed = QuantizedLinear(
                    inputs,
                    outputs,
                    has_bias,
                    bits=config.bits,
                    group_size=config.group_size,
                    device="meta",
                    dtype=weight.dtype,
                )
                parent, _, child = name.rpartition(".")
                owner = model.get_submodule(parent)
                setattr(owner, child, packed)
                if is_conv1d and not any(buffer.is_meta for buffer in owner.buffers()):
                    owner._is_hf_initialized = True  # or GPT-2 on transformers 4 would draw random numbers for codes
        if unused:
            raise ValueError(f"the checkpoint has quantized layers that this model lacks: {sorted(unused)}")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if cast(Config, self.quantization_config).group_size:  # what earlier releases wrote keeps its numbers
            take_shortcuts(model)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


def register(auto: Any) -> None:
    # Not through `register_quantizer`, which only later releases have.
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Config
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
