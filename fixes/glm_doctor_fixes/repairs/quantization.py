"""Repairs that put our quantized layers in place of the model's own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from glm_doctor_quant.common.families import BAICHUAN

from ..editing.source import Located, Source, calls, constant, last_name, mentions, nodes
from ..folder import Folder, ModelCode, relative_imports
from ..repair import Defect, Wire, call, defect, repair

FILE = "quantization.py"
REPLACEMENT = b'"""The quantized layers of this model, supplied by glm-doctor: plain torch, on any device."""\n'
EXPORTS = (
    Wire("linear", "QuantizedEmbedding"),
    Wire("linear", "QuantizedLinear"),
    Wire("quantization", "load_cpu_kernel"),
    Wire("quantization", "quantize"),
)


@repair(
    "own-quantization",
    "use int4 and int8 layers that run on any device and take LoRA",
    "改用可在任何设备上运行、支持 LoRA 的 int4/int8 层",
)
def own_quantization(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source, theirs = code.source, folder.sources.get(FILE)
        owners = [
            model
            for model in code.models
            if model in code.generators or mentions(model.method("__init__"), "quantization_bit")
        ]
        if not _imports_quantization(code):
            for model in owners:
                own = model.method("quantize")
                if own is None or (model.family is BAICHUAN and calls(own, "quantize_online")):
                    wire = call("quantization.use_own_layers", model.name, *["keep_original_on_gpu=True"] * bool(own))
                    yield defect("quantize-method-unusable", source, own or model.node, wire)
            continue
        if not replaceable(folder):
            continue
        replacement = {FILE: REPLACEMENT}
        if theirs is None:
            yield defect(
                "remote-code-file-missing-or-broken", source, _imports_quantization(code)[0], files=replacement
            )
        elif _is_replacement(theirs):
            yield Defect("quantize-method-unusable", FILE, 1, "", wires=EXPORTS)
        else:
            yield from (defect(id, theirs, node, files=replacement) for id, node in _faults(theirs))
        for model in owners:
            wire = call("quantization.use_own_layers", model.name)
            yield defect("quantize-method-unusable", source, model.method("quantize") or model.node, wire)


@repair(
    "baichuan-with-bitsandbytes",
    "load Baichuan2 in 4 bits on later bitsandbytes",
    "在新版 bitsandbytes 上以 4-bit 加载 Baichuan2",
)
def baichuan_with_bitsandbytes(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        for constructor in (model.method("__init__") for model in code.generators):
            # At load time this is a BitsAndBytesConfig. Only the model's own 4-bit checkpoints have a dict here.
            for use in () if calls(constructor, "isinstance") else nodes(constructor, ast.Subscript):
                if last_name(use.value) == "quantization_config":
                    guarded = f"(isinstance({code.source.segment(use.value)}, dict) and {code.source.segment(use)})"
                    yield defect("baichuan-refuses-bnb-config", code.source, use, code.source.replace(use, guarded))
    for source in folder.sources.values() if folder.model_code else ():
        for function in nodes(source.tree, ast.FunctionDef):
            if function.name == "init_model_weight_int4" and not mentions(source.tree, "QuantState"):
                wire = Wire(
                    "nf4_checkpoint",
                    "upgrading_quant_state",
                    f"{function.name} = upgrading_quant_state({function.name})",
                )
                yield defect("baichuan-quantized-loader", source, function, wire)


def unrecognised_quantization(folder: Folder) -> bool:
    return any(map(_imports_quantization, folder.model_code)) and not replaceable(folder)


def replaceable(folder: Folder) -> bool:
    """Whether quantization.py is absent, ours, or has ChatGLM's format: a `weight_scale` and a `weight_bit_width`."""
    source = folder.sources.get(FILE)
    if source is None:
        return FILE not in folder.files
    layer = _layer(source)
    offered = {wire.name for wire in EXPORTS}
    wanted = {alias.name for code in folder.model_code for node in _imports_quantization(code) for alias in node.names}
    has_format = mentions(layer, "weight_scale") and mentions(layer, "weight_bit_width")
    has_other_format = any(
        "zero" in last_name(node) or "group" in last_name(node) for node in nodes(layer, ast.Attribute)
    )
    return _is_replacement(source) or bool(has_format and not has_other_format and wanted <= offered)


def _is_replacement(source: Source) -> bool:
    return source.utf8.startswith(REPLACEMENT.rstrip())


def _imports_quantization(code: ModelCode) -> list[ast.ImportFrom]:
    return [node for node in relative_imports(code.source) if f"{node.module}.py" == FILE]


def _layer(source: Source) -> ast.ClassDef | None:
    return next((node for node in nodes(source.tree, ast.ClassDef) if node.name == "QuantizedLinear"), None)


def _faults(source: Source) -> Iterator[tuple[str, Located]]:
    tree, layer = source.tree, _layer(source)
    assert layer is not None
    asserts = (node for node in nodes(tree, ast.Assert) if "CUDA" in str(constant(node.msg)))
    places = {
        "integer-tensor-requires-grad": next(iter(calls(layer, "Parameter")), None),
        "target-module-unsupported": layer,
        "cpm-kernels-not-loaded": next(
            (n for n in nodes(tree, ast.ImportFrom) if "cpm_kernels" in (n.module or "")), None
        ),
        "quantize-weights-not-on-cuda": next(asserts, None) or mentions(tree, "current_device"),
        "cpu-kernel-build-failed": next(iter(calls(tree, "system")), None),
        # ChatGLM-6B's kernel is as strict, but its layer makes the scales fp32 on a CPU.
        "quantized-cpu-scale-misread": None
        if layer.bases and last_name(layer.bases[0]) == "Linear"
        else mentions(layer, "W8A16LinearCPU"),
    }
    return ((id, node) for id, node in places.items() if node is not None)


REPAIRS = (own_quantization, baichuan_with_bitsandbytes)
