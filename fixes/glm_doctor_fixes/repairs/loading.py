"""Repairs to how a model is built and loaded."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..editing.source import calls, mentions, nodes
from ..folder import Folder
from ..recognition import declared_model_type
from ..repair import Defect, call, defect, repair_list

REPAIRS, repair = repair_list()
NEEDS_NEWER = "remote-code-needs-newer-transformers"
NPU_CHECK = "is_torch_npu_available"


@repair(
    "keep-config-attributes", "give the config the attributes that are read from it", "为配置对象补上会被读取的属性"
)
def keep_config_attributes(folder: Folder) -> Iterator[Defect]:
    for config in folder.configs:
        constructor = config.method("__init__")
        if not constructor:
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
    id = "remote-code-transformers-5"
    for code in folder.model_code:
        for model in code.models:
            constructor = model.method("__init__")
            if constructor and not calls(constructor, "post_init"):
                wire = call("loading.call_post_init", model.name)
                yield defect(id, code.source, constructor, wire, form="no-post-init")
        for table in code.classes("RotaryEmbedding"):
            # ChatGLM2 and later use their buffer only for its dtype and device.
            if mentions(table, "cos_cached"):
                wire = call("loading.keep_computed_tables", code.base.name, table.name)
                yield defect(id, code.source, table, wire, form="computed-table")


@repair("declare-tied-head", "declare that the output head shares the embeddings", "声明输出层与词嵌入共享权重")
def declare_tied_head(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        family = code.base.family_with("tied_head")
        if not family or not mentions(code.source.tree, family.layers.embeddings[0]):
            continue
        for model in code.generators:
            head = mentions(model.method("get_output_embeddings"), family.layers.head)
            if head and not mentions(model.node, "_tied_weights_keys"):
                names = f"{family.layers.head}.weight", f"transformer.{family.layers.embeddings[0]}.weight"
                wire = call("loading.declare_tied_head", model.name, *map(repr, names))
                yield defect("tied-head-undeclared", code.source, head, wire)


@repair("parse-torch-dtype", "turn a torch_dtype string into a dtype", "把字符串形式的 torch_dtype 转成 dtype")
def parse_torch_dtype(folder: Folder) -> Iterator[Defect]:
    for model in folder.models:
        if place := mentions(model.method("__init__"), "torch_dtype"):
            wire = call("loading.parse_torch_dtype", model.name)
            yield defect("torch-dtype-is-string", model.source, place, wire)


@repair("keep-loaded-weights", "do not initialise weights that were loaded", "不再重新初始化已加载的权重")
def keep_loaded_weights(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        if place := mentions(code.base.method("_init_weights"), "data"):
            wire = call("loading.keep_loaded_weights", code.base.name)
            yield defect("weights-reinitialised", code.source, place, wire)


@repair(
    "load-on-old-transformers",
    "supply what the code takes from later transformers",
    "补齐代码依赖的新版 transformers 功能",
)
def load_on_old_transformers(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source = code.source
        for statement in source.tree.body:
            if isinstance(statement, ast.ImportFrom) and any(alias.name == NPU_CHECK for alias in statement.names):
                edit = source.replace(statement, _with_optional_npu_check(statement))
                yield defect(NEEDS_NEWER, source, statement, edit, form="imports-npu-check")
        reads = [node for node in nodes(source.tree, ast.Attribute) if node.attr == "_attn_implementation"]
        for model in code.models:
            if reads and model.method("__init__"):
                wire = call("loading.choose_attention", model.name)
                yield defect(NEEDS_NEWER, source, reads[0], wire, form="reads-attn-implementation")


def _with_optional_npu_check(statement: ast.ImportFrom) -> str:
    lines = [
        "try:",
        f"    from {statement.module} import {NPU_CHECK}",
        "except ImportError:",
        f"    def {NPU_CHECK}():",
        "        return False",
    ]
    if others := [ast.unparse(alias) for alias in statement.names if alias.name != NPU_CHECK]:
        lines.insert(0, f"from {statement.module} import {', '.join(others)}")
    return "\n".join(lines)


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
