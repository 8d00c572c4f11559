"""Repairs to what fine-tuning needs from a model's code."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import PREFIX_ENCODER, of_all

from ..editing.source import Edit, assigned, calls, constant, keyword, last_name, mentions, method, nodes, parameters
from ..folder import Folder
from ..recognition import Class
from ..repair import Defect, call, defect, repair_list

REPAIRS, repair = repair_list()


@repair(
    "cast-at-norms", "let layer norms keep fp32 weights in an fp16 model", "让 LayerNorm 在 fp16 模型中保持 fp32 权重"
)
def cast_at_norms(folder: Folder) -> Iterator[Defect]:
    for model in folder.models:
        # ChatGLM2 and later choose RMSNorm, which casts at its own boundary.
        if norms := calls(model.method("__init__"), "LayerNorm"):
            wire = call("norms.cast_at_layer_norms", model.name)
            yield defect("half-float-mismatch", model.source, norms[0], wire)


@repair(
    "checkpointing-switch",
    "switch gradient checkpointing as the installed transformers does",
    "按当前 transformers 的方式开关梯度检查点",
)
def checkpointing_switch(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        enable = code.base.method("gradient_checkpointing_enable")
        if enable and not nodes(enable, ast.Assign) and len(nodes(enable, ast.Call)) == len(nodes(enable, ast.Raise)):
            wire = call("training.drop_empty_enable", code.base.name)
            yield defect("gradient-checkpointing-ignored", code.source, enable, wire)
        switch = code.base.method("_set_gradient_checkpointing")
        wire = call("training.use_library_checkpointing", code.base.name)
        # The library's switch raises where the code has no checkpointing, and the code's own does no harm.
        uses = (node for source in folder.with_imported(code.source) for node in nodes(source.tree, ast.Attribute))
        is_read = any(node.attr == "gradient_checkpointing" and isinstance(node.ctx, ast.Load) for node in uses)
        if switch and "value" in parameters(switch) and is_read:
            yield defect("gradient-checkpointing-old-signature", code.source, switch, wire)
        elif not switch and (place := mentions(code.base.node, "supports_gradient_checkpointing")):
            yield defect(
                "remote-code-needs-newer-transformers", code.source, place, wire, form="no-checkpointing-switch"
            )


@repair(
    "keep-gradient-path",
    "let gradients through checkpointed layers above frozen embeddings",
    "让梯度能穿过冻结词嵌入之上的检查点层",
)
def keep_gradient_path(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source = code.source
        uses = [
            use
            for use in calls(source.tree, "checkpoint")
            if ast.unparse(use.func) == "torch.utils.checkpoint.checkpoint"
        ]
        imports = {
            alias.name: node for node in source.tree.body if isinstance(node, ast.Import) for alias in node.names
        }
        if uses and "torch" in imports and "torch.utils.checkpoint" not in imports:
            start = source.line_span(imports["torch"])[1]
            edit = Edit(start, start, "import torch.utils.checkpoint\n")
            yield defect("checkpoint-not-imported", source, uses[0], edit)
        for use in uses:
            # Re-entrant checkpointing, the default, records nothing unless one of its inputs needs a gradient.
            if (
                len(use.args) > 1
                and isinstance(use.args[1], ast.Name)
                and re.fullmatch(r"x|h|hidden\w*", use.args[1].id)  # ids and masks can have no gradient
                and constant(keyword(use, "use_reentrant")) is not False
            ):
                edit = source.replace(use.args[1], f"{use.args[1].id}.requires_grad_()")
                yield defect("no-gradient-path", source, use, edit)


@repair("skip-empty-cache", "do not convert a cache that checkpointing left empty", "不再转换被梯度检查点留空的缓存")
def skip_empty_cache(folder: Folder) -> Iterator[Defect]:
    for model in folder.models:
        forward = model.method("forward")
        loops = (node for loop in nodes(forward, ast.For) for node in nodes(loop, ast.Assign))
        if not forward or "use_cache = False" not in map(ast.unparse, loops):  # which comes too late
            continue
        for branch in (node for node in forward.body if isinstance(node, ast.If)):
            name, _, rest = ast.unparse(branch.test).partition(" ")
            if rest == "is not None" and "() if use_cache else None" in map(
                ast.unparse, assigned(forward, ast.Name(name))
            ):
                yield defect(
                    "checkpointing-empties-cache", model.source, branch, model.source.replace(branch.test, name)
                )


@repair(
    "average-accumulated-loss",
    "average the loss over accumulated batches",
    "对累积的各批次的 loss 求平均",
)
def average_accumulated_loss(folder: Folder) -> Iterator[Defect]:
    id = "accumulated-loss-not-averaged"
    for model in folder.models:
        forward = model.method("forward")
        if not forward or "labels" not in parameters(forward) or _averages_itself(forward):
            continue
        wire = call("accumulation.average_over_batches", model.name)
        yield defect(id, model.source, forward, wire, form="any-forward")
        if forward.args.kwarg:
            wire = call("training.decline_loss_arguments", model.name)
            yield defect(id, model.source, forward, wire, form="forward-takes-kwargs")


def _averages_itself(forward: ast.FunctionDef) -> bool:
    """Whether its loss takes Trainer's count of labels, by name or among the other keywords."""
    rest = forward.args.kwarg
    losses = (use for use in nodes(forward, ast.Call) if mentions(use, "labels", "shift_labels"))
    return "num_items_in_batch" in ast.unparse(forward) or bool(rest and any(mentions(use, rest.arg) for use in losses))


@repair("shift-smoothed-labels", "shift the labels under label smoothing too", "使用标签平滑时也将标签错开一位")
def shift_smoothed_labels(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        for model in code.generators:
            forward = model.method("forward")
            if forward and "labels" in parameters(forward) and not _takes_shifted_labels(forward):
                wire = call("smoothing.shift_smoothed_labels", model.name)
                yield defect("smoothed-labels-not-shifted", code.source, forward, wire)


def _takes_shifted_labels(forward: ast.FunctionDef) -> bool:
    """Whether it works out its loss with no shift, and so leaves that to the data."""
    shifts = any(constant(part.lower) == 1 for part in nodes(forward, ast.Slice))
    return bool(calls(forward, "CrossEntropyLoss", "cross_entropy")) and not shifts


@repair(
    "mend-p-tuning",
    "initialise a new P-tuning prefix and keep the base frozen",
    "初始化新的 P-tuning 前缀并保持基座冻结",
)
def repair_p_tuning(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        for model in code.models:
            constructor = model.method("__init__")
            builds = calls(constructor, *(node.name for node in code.classes("PrefixEncoder")))
            if not (builds and mentions(constructor, PREFIX_ENCODER) and mentions(constructor, "prefix_tokens")):
                continue
            wire = call("prefix.initialise_new_prefix", code.base.name, last_name(builds[0]))
            yield defect("prefix-uninitialised", code.source, builds[0], wire)
            if freeze := mentions(constructor, "requires_grad"):
                wire = call("prefix.freeze_base_again", code.base.name)
                yield defect("base-model-unfrozen", code.source, freeze, wire)


@repair("mask-the-prefix", "extend the attention mask over a P-tuning prefix", "让注意力掩码覆盖 P-tuning 前缀")
def mask_the_prefix(folder: Folder) -> Iterator[Defect]:
    for model in folder.models:
        forward = model.method("forward")
        if not (forward and mentions(forward, "pre_seq_len") and "attention_mask" in parameters(forward)):
            continue
        masks = [*assigned(forward, ast.Name("attention_mask")), *assigned(forward, ast.Name("full_attention_mask"))]
        is_extended = any(calls(value, "cat", "pad") for value in masks)
        masking = next((statement for statement in forward.body if calls(statement, "get_masks")), None)
        if masking and not is_extended and model.source.has_own_lines(masking):
            start, indent = model.source.span(masking)[0], model.source.indent(masking)
            lines = (
                "if self.pre_seq_len is not None and attention_mask is not None:",
                "    attention_mask = torch.nn.functional.pad(attention_mask, (self.pre_seq_len, 0), value=1)",
            )
            edit = Edit(start, start, "".join(f"{line}\n{indent}" for line in lines))
            if not _search_for_markers(model) and not mentions(forward, "use_gmasks"):  # their mask is not flat
                yield defect("prefix-tuning-mask-mismatch", model.source, masking, edit)


@repair(
    "mend-classifier",
    "initialise a new classification head, and let peft train it",
    "初始化新的分类头，并让 peft 训练它",
)
def repair_classifier(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        if not (family := code.base.family_with("own_classifier")):
            continue
        for model in code.models:
            if not (head := mentions(model.method("__init__"), *family.layers.task_heads)):
                continue
            if not nodes(code.base.method("_init_weights"), ast.Call):
                wire = call("new_layers.initialise_if_new", code.base.name, model.name, repr(last_name(head)))
                yield defect("classifier-head-uninitialised", code.source, head, wire)
            wire = call("new_layers.train_new_head", model.name, repr(last_name(head)))
            yield defect("classifier-head-not-trained", code.source, head, wire)
            forward = model.method("forward")
            if forward and "output_attentions" not in parameters(forward) and not forward.args.kwarg:
                wire = call("training.accept_output_attentions", model.name)
                yield defect("classifier-refuses-peft", code.source, forward, wire)


@repair("accept-inputs-embeds", "take inputs_embeds without input_ids", "支持只传 inputs_embeds 而不传 input_ids")
def accept_inputs_embeds(folder: Folder) -> Iterator[Defect]:
    id = "inputs-embeds-unsupported"
    for code in folder.model_code:
        for model in code.models:
            forward = model.method("forward")
            if not forward or "inputs_embeds" not in parameters(forward) or not calls(forward, "get_masks"):
                continue
            shapes = [
                node
                for node in forward.body
                if isinstance(node, ast.Assign) and ast.unparse(node.value) == "input_ids.shape"
            ]
            masks = code.base.method("get_masks")
            cache_axis = re.search(r"past_key_values\[0\]\[0\]\.shape\[(\d)\]", ast.unparse(masks) if masks else "")
            if shapes and cache_axis:
                embeddings = of_all(lambda family: family.layers.embeddings, model.families)
                tables = (node for node in code.classes("Embedding") if mentions(node, *embeddings))
                sequence_first = any(calls(method(node, "forward"), "transpose") for node in tables)
                layout = f"{sequence_first=}", f"cache_axis={cache_axis[1]}"
                wire = call("embeddings.accept_embeddings_alone", model.name, *layout)
                yield defect(id, code.source, shapes[0], wire)
            elif (place := _search_for_markers(model)) and mentions(forward, "use_gmasks"):
                wires = [call("embeddings.locate_markers_in_embeddings", model.name)]
                wires += [call("embeddings.generate_after_virtual_tokens", head.name) for head in code.generators]
                yield defect(id, code.source, place, *wires)


def _search_for_markers(model: Class) -> ast.expr | None:
    """Where `forward` reads the ids of the tokens that it looks for in its input."""
    return mentions(model.method("forward"), *of_all(lambda family: family.prompt.marker_ids, model.families))


@repair("resize-embeddings", "grow the input and output embeddings together", "同时扩充输入和输出词嵌入")
def resize_embeddings(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        tree = code.source.tree
        defined = {function.name for function in nodes(tree, ast.FunctionDef)}
        if "resize_token_embeddings" in defined:
            continue
        id, resizable = "embedding-accessor-or-resize", call("embeddings.make_resizable", code.base.name)
        family = code.base.family_with("hidden_head")
        head = mentions(tree, family.layers.head) if family else None
        if family and head and mentions(tree, family.sizes.vocabulary[0]) and mentions(tree, *family.layers.embeddings):
            wires = [resizable]
            if "set_input_embeddings" not in defined:
                wires.append(call("embeddings.expose_embeddings", code.base.name))
            yield defect(id, code.source, head, *wires)
        for own_head in code.classes("NormHead"):
            yield defect(id, code.source, own_head, resizable)


@repair(
    "mend-norm-head",
    "let the output layer be sharded or offloaded",
    "让输出层可以被分片或卸载",
)
def mend_norm_head(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        for head in code.classes("NormHead"):
            if flag := mentions(method(head, "forward"), "first_flag"):
                wire = call("norm_head.let_head_be_sharded", head.name)
                yield defect("norm-head-sharded", code.source, flag, wire)
