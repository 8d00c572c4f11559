"""Repairs that put our quantized layers in place of the model's own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..editing.source import Located, Source, calls, constant, last_name, mentions, nodes
from ..folder import Folder, relative_imports
from ..recognition import ModelCode
from ..repair import Defect, Wire, call, defect, repair_list

REPAIRS, repair = repair_list()
FILE = "quantization.py"
UNUSABLE = "quantize-method-unusable"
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
        if not any(family.reads_quantization_bit for family in code.base.families):
            continue
        source, theirs = code.source, folder.sources.get(FILE)
        owners = [
            model
            for model in code.models
            if model in code.generators or mentions(model.method("__init__"), "quantization_bit")
        ]
        if not (imports := _imports_quantization(code)):
            for model in owners:
                own = model.method("quantize")
                if own is None:
                    yield defect(UNUSABLE, source, model.node, call("quantization.use_own_layers", model.name))
                elif (family := model.family_with("own_bitsandbytes")) and calls(own, "quantize_online"):
                    wire = call("quantization.use_own_layers", model.name, f"int4_group_size={family.own_group_size}")
                    yield defect(UNUSABLE, source, own, wire)
                elif calls(own, "QLinear"):  # the first Baichuan-13B's, which needs CUDA and is never saved
                    yield defect(UNUSABLE, source, own, call("quantization.use_own_layers", model.name))
            continue
        if not replaceable(folder):
            continue
        replacement = {FILE: REPLACEMENT}
        if theirs is None:
            yield defect("remote-code-file-missing-or-broken", source, imports[0], files=replacement)
        elif _is_replacement(theirs):
            yield Defect(UNUSABLE, FILE, 1, "", wires=EXPORTS)
        else:
            yield from (defect(id, theirs, node, files=replacement) for id, node in _faults(theirs))
        for model in owners:
            wire = call("quantization.use_own_layers", model.name)
            yield defect(UNUSABLE, source, model.method("quantize") or model.node, wire)


@repair(
    "baichuan-with-bitsandbytes",
    "load Baichuan2 in 4 bits on later bitsandbytes",
    "在新版 bitsandbytes 上以 4-bit 加载 Baichuan2",
)
def follow_bitsandbytes(folder: Folder) -> Iterator[Defect]:
    if not any(code.base.family_with("own_bitsandbytes") for code in folder.model_code):
        return
    for model in folder.generators:
        source, constructor = model.source, model.method("__init__")
        if not model.family_with("own_bitsandbytes") or calls(constructor, "isinstance"):
            continue
        # At load time this is a BitsAndBytesConfig. Only the model's own 4-bit checkpoints have a dict here.
        for use in nodes(constructor, ast.Subscript):
            if last_name(use.value) == "quantization_config":
                guarded = f"(isinstance({source.segment(use.value)}, dict) and {source.segment(use)})"
                yield defect("baichuan-refuses-bnb-config", source, use, source.replace(use, guarded))
    for source in folder.sources.values():
        for function in nodes(source.tree, ast.FunctionDef):
            if function.name == "init_model_weight_int4" and not mentions(source.tree, "QuantState"):
                statement = f"{function.name} = upgrading_quant_state({function.name})"
                wire = Wire("nf4_checkpoint", "upgrading_quant_state", statement)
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
    if parameters := calls(layer, "Parameter"):
        yield "integer-tensor-requires-grad", parameters[0]
    yield "target-module-unsupported", layer
    if imports := [node for node in nodes(tree, ast.ImportFrom) if "cpm_kernels" in (node.module or "")]:
        yield "cpm-kernels-not-loaded", imports[0]
    if needs_cuda := next(asserts, None) or mentions(tree, "current_device"):
        yield "quantize-weights-not-on-cuda", needs_cuda
    if builds := calls(tree, "system"):
        yield "cpu-kernel-build-failed", builds[0]
    # ChatGLM-6B's kernel is as strict, but its layer, a `Linear`, makes the scales fp32 on a CPU.
    is_linear = layer.bases and last_name(layer.bases[0]) == "Linear"
    if not is_linear and (kernel := mentions(layer, "W8A16LinearCPU")):
        yield "quantized-cpu-scale-misread", kernel
