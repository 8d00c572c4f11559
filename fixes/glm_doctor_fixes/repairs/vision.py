"""Repairs to the code of models that take images."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import PREFIX_ENCODER, TOWERS

from ..editing.source import Edit, Source, calls, last_name, mentions, method, nodes, parameters
from ..folder import Folder
from ..repair import Defect, call, defect, repair_list
from .settings import CONFIG, TOKENIZER, set_setting

REPAIRS, repair = repair_list()
IMAGE_LOST, P_TUNING = "image-lost-in-padded-batch", "vision-p-tuning-broken"
ABOUT_IMAGES = re.compile(r"image|boi|patches")
PATCH_COUNT = re.compile(rb"image_size\W*//.*patch_size\W*// *2\b")  # as the runtime counts them


@repair(
    "keep-images-in-batches",
    "keep each image in step with its row's padding and labels",
    "让每张图像与所在行的填充和标签保持对齐",
)
def keep_images_in_batches(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source, takers = code.source, _image_takers(code.source)
        for cls, forward in takers:
            if (tower := calls(forward, *TOWERS)) and (split := _split_at_one_column(forward)):
                wire = call("images.place_images_after_padding", cls.name, repr(last_name(tower[0])))
                yield defect(IMAGE_LOST, source, split, wire)
        bodies = [(cls, forward) for cls, forward in takers if _swaps_in_patches(forward)]
        heads = [(cls, forward) for cls, forward in takers if method(cls, "prepare_inputs_for_generation")]
        if not (bodies and heads):
            continue
        (body, body_forward), (head, head_forward) = bodies[0], heads[0]
        wires = [call("images.mask_image_patches", body.name), call("images.accept_rows_without_images", head.name)]
        if "full_attention_mask" not in parameters(body_forward) or not PATCH_COUNT.search(source.utf8):
            wires = []
        for statement, condition in _assignments(body_forward, "inputs_embeds"):
            is_lookup = "embed" in last_name(statement.value) and isinstance(statement.value, ast.Call)
            if is_lookup and "attention_mask" in condition and "inputs_embeds" not in condition:
                yield defect(IMAGE_LOST, source, statement, *wires)
        masking = [use for use in calls(body_forward, "get_masks") if mentions(use, "attention_mask")]
        masks = [*_assignments(body_forward, "attention_mask"), *_assignments(head_forward, "attention_mask")]
        if masking and all(re.search("training|pre_seq_len", when) for _, when in masks):
            yield defect("image-mask-too-short", source, masking[0], *wires)
        for function in (head_forward, body_forward, method(head, "prepare_inputs_for_generation")):
            if function and (growth := _growth_without_image(function)):
                yield defect("text-only-sample-fails", source, growth, *wires)


@repair(
    "repair-vision-p-tuning",
    "make P-tuning run with an image, and train only the prefix",
    "让 P-tuning 能带图像运行，并且只训练前缀",
)
def repair_vision_p_tuning(folder: Folder) -> Iterator[Defect]:
    for code in folder.model_code:
        source, takers = code.source, _image_takers(code.source)
        if not (takers and mentions(source.tree, PREFIX_ENCODER)):
            continue
        for cls, _ in takers:
            constructor = method(cls, "__init__")
            tower = mentions(constructor, *TOWERS)
            if tower and not mentions(constructor, "requires_grad", "requires_grad_"):
                wire = call("images.freeze_tower_under_prefix", cls.name, repr(last_name(tower)))
                yield defect(P_TUNING, source, tower, wire)
        for model in code.models:
            yield from _misshapen_prefix(source, model.method("get_prompt"), code.base.method("get_masks"))
            yield from _unset_batch_size(source, model.method("forward"))


@repair("restore-image-size", "give the tokenizer the size of the model's images", "把模型的图像尺寸写回分词器")
def restore_image_size(folder: Folder) -> Iterator[Defect]:
    tower, settings = folder.settings(CONFIG).get("vision_config"), folder.settings(TOKENIZER)
    size = tower.get("image_size") if isinstance(tower, dict) else None
    if not (size and settings) or settings.get("image_size"):
        return
    constructors = (tokenizer.method("__init__") for tokenizer in folder.tokenizers)
    if any("image_size" in parameters(constructor) for constructor in constructors if constructor):
        yield set_setting("image-size-lost", folder.documents[TOKENIZER], "image_size", size, "error")


def _image_takers(source: Source) -> list[tuple[ast.ClassDef, ast.FunctionDef]]:
    """Each class whose `forward` takes both text and images, with that method."""
    forwards = ((cls, method(cls, "forward")) for cls in source.tree.body if isinstance(cls, ast.ClassDef))
    return [(cls, forward) for cls, forward in forwards if forward and {"input_ids", "images"} <= parameters(forward)]


def _swaps_in_patches(forward: ast.FunctionDef) -> bool:
    """Whether it puts an image between two markers, and builds the mask of the longer sequence."""
    return bool(calls(forward, *TOWERS) and mentions(forward, "eoi_token_id") and calls(forward, "get_masks"))


def _split_at_one_column(forward: ast.FunctionDef) -> ast.Call | None:
    splits = (use for use in calls(forward, "tensor_split") if mentions(use, "pre_image_length"))
    return next((use for use in splits if use.args and last_name(use.args[0]) == "input_ids"), None)


def _growth_without_image(function: ast.FunctionDef) -> ast.Call | None:
    """Where it makes room for an image in the labels or the mask, without asking whether there is one."""
    for use in calls(function, "cat"):
        parts = [last_name(part.value) for part in nodes(use, ast.Subscript)]
        is_growth = parts.count("labels") > 1 or parts.count("attention_mask") > 1
        if is_growth and not ABOUT_IMAGES.search(_condition(function, use)):
            return use
    return None


def _assignments(function: ast.FunctionDef, name: str) -> list[tuple[ast.Assign, str]]:
    """Each with its condition."""
    statements = (node for node in nodes(function, ast.Assign) if any(mentions(to, name) for to in node.targets))
    return [(node, _condition(function, node)) for node in statements]


def _condition(function: ast.FunctionDef, node: ast.stmt | ast.expr) -> str:
    """The text of the tests that decide whether `node` runs: those around it, and earlier ones that leave."""
    tests = []
    for branch in nodes(function, ast.If):
        leaves = isinstance(branch.body[-1], (ast.Continue, ast.Return))
        if branch.lineno <= node.lineno and (leaves or node in nodes(branch, type(node))):
            tests.append(ast.unparse(branch.test))
    return " ".join(tests)


def _misshapen_prefix(
    source: Source, prompt: ast.FunctionDef | None, masks: ast.FunctionDef | None
) -> Iterator[Defect]:
    """GLM-4V views the prefix with its length twice, and orders it for ChatGLM2's cache, which had tokens first."""
    for view in calls(prompt, "view"):
        for first, second in zip(view.args, view.args[1:]):
            if last_name(first) == last_name(second) == "pre_seq_len":
                yield defect(P_TUNING, source, second, Edit(source.span(first)[1], source.span(second)[1], ""))
    has_heads_first = masks and "past_key_values[0][0].shape[2]" in ast.unparse(masks)
    for order in calls(prompt, "permute"):
        if has_heads_first and [*map(ast.unparse, order.args)] == ["[2, 1, 0, 3, 4]"]:
            yield defect(P_TUNING, source, order, source.replace(order.args[0], "[2, 0, 3, 1, 4]"))


def _unset_batch_size(source: Source, forward: ast.FunctionDef | None) -> Iterator[Defect]:
    """VisualGLM only warns when it has both ids and embeddings, as it does with an image, and measures neither."""
    for branch in nodes(forward, ast.If):
        if ast.unparse(branch.test) != "input_ids is not None and inputs_embeds is not None":
            continue
        last = branch.body[-1]
        setters = [node for node in nodes(branch, ast.Assign) if mentions(node.targets[0], "batch_size")]
        is_unset = setters and not any(mentions(line, "batch_size") for line in branch.body)
        if is_unset and not isinstance(last, ast.Raise) and source.has_own_lines(last):
            end = source.line_span(last)[1]
            line = f"{source.indent(last)}{source.segment(setters[0])}\n"
            yield defect(P_TUNING, source, branch, Edit(end, end, line))
