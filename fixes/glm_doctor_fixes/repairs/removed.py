"""Repairs that give a model's code what it takes from transformers, on the releases that lack it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..editing.source import calls, mentions, nodes
from ..folder import Folder
from ..repair import Defect, Wire, call, defect, repair_list

REPAIRS, repair = repair_list()
REMOVED = "remote-code-name-removed"
METHODS = ("get_head_mask", "get_extended_attention_mask", "invert_attention_mask", "_tie_or_clone_weights")
SETTINGS = (
    *("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "decoder_start_token_id"),
    *("is_decoder", "add_cross_attention", "torchscript", "tie_word_embeddings", "use_cache"),
)
NO, YES = "def {name}(*args, **kwargs):\n    return False", "def {name}(*args, **kwargs):\n    return True"
# For what belongs to a feature that is gone as a whole, such as pruning. The file imports it, and seldom uses it.
REFUSAL = (
    "class {name}:\n    def __init__(self, *args, **kwargs):\n"
    '        raise ImportError("{name} is not in this release of transformers")'
)
# What stands in for an import. It is written into the model's file, whose helpers are imported only at its end.
STAND_INS = {
    name: code
    for code, names in {
        NO: "is_torch_npu_available is_torch_fx_available is_torch_tpu_available is_tf_available is_flax_available",
        YES: "is_torch_sdpa_available is_safetensors_available",
        "{name} = True": "is_torch_greater_or_equal_than_1_13",
        'def {name}(x):\n    return type(x).__name__ == "device"': "_is_torch_device",
        "from transformers.utils import is_flash_attn_2_available as {name}": "is_flash_attn_available",
        "from transformers.utils import TransformersKwargs as {name}": "LossKwargs",
        "from transformers import LogitsProcessor as {name}": "LogitsWarper",
        "from transformers.generation.utils import GenerateOutput as {name}": "GreedySearchOutput SampleOutput",
        "from transformers.initialization import {name}": "no_init_weights",
        REFUSAL: "find_pruneable_heads_and_indices prune_conv1d_layer prune_layer SequenceSummary assert_device_map "
        "get_device_map OnnxConfig OnnxConfigWithPast PatchingSpec HybridCache SlidingWindowCache",
    }.items()
    for name in names.split()
}
# What could also be imported from `transformers.modeling_utils`, with the module that it belongs to.
HOMES = {
    **dict.fromkeys(("Conv1D", "apply_chunking_to_forward", "prune_linear_layer"), "transformers.pytorch_utils"),
    **dict.fromkeys(("GenerationMixin", "PretrainedConfig"), "transformers"),
    "ModelOutput": "transformers.utils",
}


@repair("import-or-stand-in", "stand in for the names that a release lacks", "为某些版本缺少的名称提供替代")
def import_or_stand_in(folder: Folder) -> Iterator[Defect]:
    for source in folder.model_sources:
        for statement in source.tree.body:
            module = statement.module or "" if isinstance(statement, ast.ImportFrom) and not statement.level else ""
            if not isinstance(statement, ast.ImportFrom) or module.partition(".")[0] != "transformers":
                continue
            stand_ins = {alias: code for alias in statement.names if (code := _stand_in(module, alias))}
            if not stand_ins or not source.has_own_lines(statement):
                continue
            others = [ast.unparse(alias) for alias in statement.names if alias not in stand_ins]
            lines = [f"from {module} import {', '.join(others)}"] if others else []
            for alias, code in stand_ins.items():
                lines += ["try:", f"    from {module} import {ast.unparse(alias)}", "except ImportError:"]
                lines += [f"    {line}" for line in code.splitlines()]
            is_absent = any(folder.installed.has_name(module, alias.name) is False for alias in stand_ins)
            edit = source.replace(statement, "\n".join(lines))
            yield defect(REMOVED, source, statement, edit, severity="error" if is_absent else "info")


def _stand_in(module: str, alias: ast.alias) -> str:
    if module == "transformers.modeling_utils" and alias.name in HOMES:
        return f"from {HOMES[alias.name]} import {ast.unparse(alias)}"
    return STAND_INS.get(alias.name, "").format(name=alias.asname or alias.name)


@repair("supply-removed-members", "supply the methods and settings that were removed", "补上已被删除的方法和配置项")
def supply_removed_members(folder: Folder) -> Iterator[Defect]:
    id = "remote-code-transformers-5"
    # A family's config has a repair of its own.
    configured = {"use_cache"} if any(config.families for config in folder.configs) else set()
    configured |= {name for config in folder.configs for name in SETTINGS if mentions(config.node, name)}
    for code in folder.model_code:
        source, tree = code.source, code.source.tree
        defined = {function.name for function in nodes(tree, ast.FunctionDef)}
        if used := [name for name in METHODS if calls(tree, name) and name not in defined]:
            wire = call("removed.supply_methods", code.base.name, *map(repr, used))
            yield defect(id, source, calls(tree, *used)[0], wire, form="removed-member")
        reads = {
            node.attr: node
            for node in nodes(tree, ast.Attribute)
            if node.attr in SETTINGS and node.attr not in configured and ast.unparse(node.value).endswith("config")
        }
        if reads and not code.base.families:
            wires = [call("removed.supply_config_defaults", m.name, *map(repr, sorted(reads))) for m in code.models]
            is_given = (
                reads.keys() - {"use_cache"} <= folder.settings("config.json").keys() and "use_cache" not in reads
            )
            place = next(iter(reads.values()))
            yield defect(id, source, place, *wires, form="removed-member", severity="info" if is_given else None)
        table = mentions(tree, "ROPE_INIT_FUNCTIONS")
        if table and "compute_default_rope_parameters" not in defined:
            wire = Wire("removed", "with_default_rope", "ROPE_INIT_FUNCTIONS = with_default_rope(ROPE_INIT_FUNCTIONS)")
            if any(alias.name == "ROPE_INIT_FUNCTIONS" for node in tree.body for alias in getattr(node, "names", ())):
                yield defect(id, source, table, wire, form="removed-member")
