"""Repairs that give a model's code what it takes from transformers, on the releases that lack it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from glm_doctor_quant.common.families import MODELS_THAT_ADD_MASKS, MODELS_THAT_MARK_MASKS
from glm_doctor_quant.common.text import Text

from ..editing.source import calls, constant, last_name, mentions, nodes, parameters
from ..folder import Folder
from ..libraries.history import span_of_import
from ..libraries.replacements import MOVED_MODULES
from ..recognition import ModelCode
from ..repair import Defect, Severity, Wire, call, defect, repair_list
from .loading import NEEDS_NEWER, ON_5

REPAIRS, repair = repair_list()
REMOVED = "remote-code-name-removed"
ROPE_TABLE = "ROPE_INIT_FUNCTIONS"
MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")
METHODS = ("get_head_mask", "get_extended_attention_mask", "invert_attention_mask", "_tie_or_clone_weights")
SETTINGS = (
    *("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "decoder_start_token_id"),
    *("is_decoder", "add_cross_attention", "torchscript", "tie_word_embeddings", "use_cache"),
)
NO_STAND_IN = Text("There is no repair for `{name}`.", "`{name}` 没有对应的修复。")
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
# Until 4.35 each built-in model had its own makers of masks. Most add theirs to the scores, and some mark with True.
ADDED_MASKS = {
    "_expand_mask": """def {name}(mask, dtype, tgt_len=None):
    import torch
    blocked = (mask == 0)[:, None, None, :].expand(-1, 1, tgt_len or mask.shape[1], -1)
    return blocked.to(dtype) * torch.finfo(dtype).min""",
    "_make_causal_mask": """def {name}(input_ids_shape, dtype, device, past_key_values_length=0):
    import torch
    (rows, length), past = input_ids_shape, past_key_values_length
    blocked = torch.full((length, past + length), torch.finfo(dtype).min, dtype=dtype, device=device)
    return blocked.triu(past + 1).expand(rows, 1, -1, -1)""",
}
MARKED_MASKS = {
    "_expand_mask": """def {name}(mask, tgt_length):
    return (mask == 0)[:, None, None, :].expand(-1, 1, tgt_length or mask.shape[1], -1)""",
    "_make_causal_mask": """def {name}(input_ids_shape, device, past_key_values_length):
    import torch
    (rows, length), past = input_ids_shape, past_key_values_length
    blocked = torch.ones(length, past + length, dtype=torch.bool, device=device)
    return blocked.triu(past + 1).expand(rows, 1, -1, -1)""",
}
OLD_MASKS = {
    f"transformers.models.{model}.modeling_{model}": masks
    for models, masks in ((MODELS_THAT_ADD_MASKS, ADDED_MASKS), (MODELS_THAT_MARK_MASKS, MARKED_MASKS))
    for model in models
}
# What could also be imported from `transformers.modeling_utils`, with the module that it belongs to.
HOMES = {
    **dict.fromkeys(("Conv1D", "apply_chunking_to_forward", "prune_linear_layer"), "transformers.pytorch_utils"),
    **dict.fromkeys(("GenerationMixin", "PretrainedConfig"), "transformers"),
    "ModelOutput": "transformers.utils",
}


@repair("import-or-stand-in", "stand in for the names that a release lacks", "为某些版本缺少的名称提供替代")
def import_or_stand_in(folder: Folder) -> Iterator[Defect]:
    is_unknown = not all(code.base.families for code in folder.model_code)
    for source in folder.model_sources:
        for statement in source.tree.body:
            if not isinstance(statement, ast.ImportFrom) or statement.level:
                continue
            module = str(statement.module)
            stand_ins = {alias: code for alias in statement.names if (code := _stand_in(module, alias))}
            # Reading the library takes time, and the imports of the families' code are all known.
            if is_unknown and module.partition(".")[0] == "transformers":
                for alias in statement.names:
                    if alias not in stand_ins and alias.name != "*" and _is_lacking(folder, module, alias.name):
                        yield defect(REMOVED, source, statement, advice=NO_STAND_IN.format(name=alias.name))
            if not stand_ins or not source.has_own_lines(statement):
                continue
            others = [ast.unparse(alias) for alias in statement.names if alias not in stand_ins]
            lines = [f"from {module} import {', '.join(others)}"] if others else []
            for alias, code in stand_ins.items():
                lines += ["try:", f"    from {module} import {ast.unparse(alias)}", "except ImportError:"]
                lines += [f"    {line}" for line in code.splitlines()]
            is_absent = any(_is_lacking(folder, module, alias.name) for alias in stand_ins)
            edit = source.replace(statement, "\n".join(lines))
            yield defect(REMOVED, source, statement, edit, severity="error" if is_absent else "info")


def _is_lacking(folder: Folder, module: str, name: str) -> bool:
    """Where transformers is not installed, the question is whether today's release lacks it."""
    if folder.installed.has_module("transformers") is False:
        span = span_of_import(f"{module}.{name}")
        return bool(span and span.last)
    return folder.installed.has_name(module, name) is False


def _stand_in(module: str, alias: ast.alias) -> str:
    if module == "transformers.modeling_utils" and alias.name in HOMES:
        return f"from {HOMES[alias.name]} import {ast.unparse(alias)}"
    if module.startswith(("transformers.deepspeed", "transformers.generation_")) and module in MOVED_MODULES:
        return f"from {MOVED_MODULES[module]} import {ast.unparse(alias)}"
    stand_ins = STAND_INS | OLD_MASKS.get(module, {})
    code = stand_ins.get(alias.name, "") if module.partition(".")[0] == "transformers" else ""
    return code.format(name=alias.asname or alias.name)


@repair(
    "hide-flash-import",
    "load without flash_attn where the code allows for that",
    "在代码允许时，不装 flash_attn 也能加载",
)
def hide_flash_import(folder: Folder) -> Iterator[Defect]:
    """Old releases insist on every package that a file imports outside a `try`."""
    for source in folder.model_sources:
        guards = (node for node in source.tree.body if isinstance(node, ast.If))
        for guard in (node for node in guards if last_name(node.test).startswith("is_flash_attn")):
            for node in guard.body:
                is_flash = isinstance(node, ast.ImportFrom) and str(node.module).startswith("flash_attn")
                if is_flash and source.has_own_lines(node):
                    lines = ("try:", f"    {ast.unparse(node)}", "except ImportError:", "    raise")
                    edit = source.replace(node, f"\n{source.indent(node)}".join(lines))
                    yield defect(NEEDS_NEWER, source, node, edit, form="imports-flash-attn")


@repair("supply-removed-members", "supply the methods and settings that were removed", "补上已被删除的方法和配置项")
def supply_removed_members(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source = code.source
        defined = {function.name for function in nodes(source.tree, ast.FunctionDef)}
        if used := [name for name in METHODS if calls(source.tree, name) and name not in defined]:
            wire = call("removed.supply_methods", code.base.name, *map(repr, used))
            yield defect(ON_5, source, calls(source.tree, *used)[0], wire, form="removed-member")
        if not code.base.families:  # whose configs have a repair of their own
            yield from _absent_settings(folder, code)
        imported = {
            alias.name: node for node in source.tree.body if isinstance(node, ast.ImportFrom) for alias in node.names
        }
        if ROPE_TABLE in imported and "compute_default_rope_parameters" not in defined:
            wires = [Wire("removed", "with_default_rope", f"{ROPE_TABLE} = with_default_rope({ROPE_TABLE})")]
            layers = (layer for layer in code.classes("RotaryEmbedding") if mentions(layer, "original_inv_freq"))
            wires += [call("removed.supply_default_rope", layer.name) for layer in layers]
            yield defect(ON_5, source, imported[ROPE_TABLE], *wires, form="removed-member")
        words = {constant(node) for node in nodes(source.tree, ast.Constant)}
        words |= {node.arg for node in nodes(source.tree, ast.keyword)}
        for name in MASK_MAKERS:
            if name in imported and words & {"input_embeds", "cache_position"}:
                wire = Wire("removed", "with_old_keywords", f"{name} = with_old_keywords({name})")
                yield defect(ON_5, source, imported[name], wire, form="removed-member")


def _absent_settings(folder: Folder, code: ModelCode) -> Iterator[Defect]:
    reads = {
        node.attr: node
        for node in nodes(code.source.tree, ast.Attribute)
        if node.attr in SETTINGS and isinstance(node.ctx, ast.Load) and last_name(node.value) == "config"
    }
    names = sorted(name for name in reads if not any(mentions(config.node, name) for config in folder.configs))
    wires = [
        call("removed.supply_config_defaults", model.name, *map(repr, names))
        for model in code.models
        if (constructor := model.method("__init__")) and "config" in parameters(constructor)
    ]
    if names and wires:
        given = folder.settings("config.json").keys() - {"use_cache"}  # which transformers 5 does not take from there
        severity: Severity = "info" if given >= {*names} else "error"
        yield defect(ON_5, code.source, reads[names[0]], *wires, form="removed-member", severity=severity)
