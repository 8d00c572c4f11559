"""Repairs to how a model is built and loaded."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..editing.source import Source, calls, constant, last_name, mentions, method, methods, nodes, parameters
from ..folder import Folder
from ..recognition import ModelCode, declared_model_type, subclasses
from ..repair import Defect, call, defect, repair_list

REPAIRS, repair = repair_list()
NEEDS_NEWER = "remote-code-needs-newer-transformers"
ON_5 = "remote-code-transformers-5"
TENSOR_MAKERS = ("arange", "tensor", "Tensor", "ones", "zeros", "full", "linspace", "eye", "tril", "triu", "outer")


@repair(
    "keep-config-attributes", "give the config the attributes that are read from it", "为配置对象补上会被读取的属性"
)
def keep_config_attributes(folder: Folder) -> Iterator[Defect]:
    for config in folder.configs:
        constructor = config.method("__init__")
        if not constructor:
            continue
        scaling = mentions(constructor, "rope_scaling")
        # Code that has the library check the settings knows its form of them.
        if scaling and not mentions(config.source.tree, "rope_parameters", "rope_config_validation"):
            wire = call("config.keep_rope_scaling", config.name)
            yield defect(ON_5, config.source, scaling, wire, form="own-rope-scaling")
        if not config.families:
            continue
        if not mentions(constructor, "use_cache"):
            wire = call("config.keep_generation_settings", config.name)
            yield defect("config-attribute-missing", config.source, constructor, wire)
        if mentions(constructor, "vocab_size"):
            lacks_a_name = not declared_model_type(config.node)
        else:
            lacks_a_name = bool(config.family_with("only_padded_size"))
        if lacks_a_name:
            wire = call("config.supply_standard_names", config.name, repr(config.families[0].model_type))
            yield defect("config-names-missing", config.source, config.node, wire)


@repair(
    "load-on-transformers-5",
    "finish building the model as transformers 5 expects",
    "按 transformers 5 的要求完成模型构建",
)
def load_on_transformers_5(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        for model in code.models:
            constructor, tie = model.method("__init__"), model.method("tie_weights")
            if constructor and not calls(constructor, "post_init"):
                wire = call("loading.call_post_init", model.name)
                yield defect(ON_5, code.source, constructor, wire, form="no-post-init")
            if tie and parameters(tie) == {"self"} and not tie.args.kwarg:
                wire = call("loading.accept_tying_options", model.name)
                yield defect(ON_5, code.source, tie, wire, form="own-tying")
        for linear in filter(_only_multiplies, subclasses(code.source, "Linear")):
            wires = [call("loading.show_plain_linears", model.name, linear.name) for model in code.models]
            yield defect(ON_5, code.source, linear, *wires, form="own-linear", severity="warning")
        if table := _computed_table(folder, code):
            wires = [call("loading.keep_computed_tables", model.name) for model in code.models]
            place = table[1] if table[0] is code.source else code.base.node
            yield defect(ON_5, code.source, place, *wires, form="computed-table")
    for source in folder.model_sources:
        for layer in subclasses(source, "Module"):
            dtype = mentions(layer, "get_default_dtype")
            if dtype and calls(layer, "register_buffer") and not calls(layer, "Parameter", "Linear", "Embedding"):
                wire = call("loading.recompute_when_widened", layer.name)
                yield defect(ON_5, source, dtype, wire, form="computed-table")


def _only_multiplies(linear: ast.ClassDef) -> bool:
    """Whether all that this subclass of `Linear` has is `x @ self.weight.T`, plus the bias."""
    operators = [type(node.op) for node in nodes(linear, ast.BinOp)]
    is_plain = operators in ([ast.MatMult], [ast.MatMult, ast.Add]) and not nodes(linear, ast.Call)
    return is_plain and [function.name for function in methods(linear)] == ["forward"]


def _computed_table(folder: Folder, code: ModelCode) -> tuple[Source, ast.expr] | None:
    """A tensor that a layer works out as it is built, and that the model's `_init_weights` does not work out again."""
    init_weights = code.base.method("_init_weights")
    for source in folder.with_imported(code.source):
        for cls in nodes(source.tree, ast.ClassDef):
            constructor = method(cls, "__init__")
            if method(cls, "compute_default_rope_parameters"):  # which transformers 5 calls itself
                continue
            tables: dict[str, ast.expr] = {
                str(constant(use.args[0])): use for use in calls(cls, "register_buffer") if use.args
            }
            for node in nodes(constructor, ast.Assign):
                is_tensor = any(ast.unparse(use).startswith("torch.") for use in calls(node.value, *TENSOR_MAKERS))
                if is_tensor and not calls(node.value, "Parameter"):
                    tables[last_name(node.targets[0])] = node.value
            for name, place in tables.items():
                if _is_read(source, name) and not mentions(init_weights, name):
                    return source, place
    return None


def _is_read(source: Source, name: str) -> bool:
    """ChatGLM2 and later use their buffer only for its dtype and device."""
    uses = nodes(source.tree, ast.Attribute)
    for_form = {use.value for use in uses if use.attr in ("dtype", "device")}
    return any(use.attr == name and isinstance(use.ctx, ast.Load) and use not in for_form for use in uses)


@repair("declare-tied-head", "declare that the output head shares the embeddings", "声明输出层与词嵌入共享权重")
def declare_tied_head(folder: Folder) -> Iterator[Defect]:
    is_untied = folder.settings("config.json").get("tie_word_embeddings") is False
    for code in folder.model_code:
        for model in code.models:
            wire = call("loading.declare_tied_head", model.name)
            statements = (node for cls in (model, code.base) for node in cls.node.body if isinstance(node, ast.Assign))
            declared = next((node for node in statements if last_name(node.targets[0]) == "_tied_weights_keys"), None)
            head = model.method("get_output_embeddings")
            if declared and isinstance(declared.value, (ast.List, ast.Tuple)) and declared.value.elts:
                yield defect(ON_5, code.source, declared, wire, form="tied-keys-in-a-list")
            elif head and not declared and not _knows_transformers_5(code.source):
                # Repaired all the same, because the pre-flight sees no settings and must give the same code.
                yield defect("tied-head-undeclared", code.source, head, wire, severity="info" if is_untied else None)


def _knows_transformers_5(source: Source) -> bool:
    imported = {alias.name for alias in nodes(source.tree, ast.alias)}
    return "initialization" in imported or bool(mentions(source.tree, "rope_parameters", "is_first_iteration"))


@repair("parse-torch-dtype", "turn a torch_dtype string into a dtype", "把字符串形式的 torch_dtype 转成 dtype")
def parse_torch_dtype(folder: Folder) -> Iterator[Defect]:
    for model in folder.models:
        constructor = model.method("__init__")
        if constructor and "config" in parameters(constructor) and (place := mentions(constructor, "torch_dtype")):
            wire = call("loading.parse_torch_dtype", model.name)
            yield defect("torch-dtype-is-string", model.source, place, wire)


@repair("keep-loaded-weights", "do not initialise weights that were loaded", "不再重新初始化已加载的权重")
def keep_loaded_weights(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        if place := mentions(code.base.method("_init_weights"), "data"):
            wire = call("loading.keep_loaded_weights", code.base.name)
            form = "draws-children" if calls(code.base.method("_init_weights"), "named_parameters") else "draws-own"
            yield defect("weights-reinitialised", code.source, place, wire, form=form)


@repair(
    "load-on-old-transformers",
    "supply what the code takes from later transformers",
    "补齐代码依赖的新版 transformers 功能",
)
def load_on_old_transformers(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source = code.source
        reads = [node for node in nodes(source.tree, ast.Attribute) if node.attr == "_attn_implementation"]
        wires = [call("loading.choose_attention", model.name) for model in code.models if model.method("__init__")]
        if reads and wires:
            yield defect(NEEDS_NEWER, source, reads[0], *wires, form="reads-attn-implementation")
        wants_sdpa = folder.settings("config.json").get("attn_implementation") == "sdpa"
        if wants_sdpa and wires and not mentions(source.tree, "_supports_sdpa"):
            yield defect(ON_5, source, code.base.node, *wires, form="sdpa-undeclared")


@repair(
    "refuse-lost-adapter",
    "raise if load_adapter leaves an adapter empty",
    "load_adapter 没有载入适配器权重时报错",
)
def refuse_lost_adapter(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        if not code.base.method("load_adapter"):
            wire = call("loading.refuse_lost_adapter", code.base.name)
            yield defect("adapter-lost-in-offloaded-layer", code.source, code.base.node, wire)
