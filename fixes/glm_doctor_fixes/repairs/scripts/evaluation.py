"""Old code that fails at its first evaluation, after the training and before anything is saved."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import FAMILIES

from ...editing.scopes import index
from ...editing.source import Source, calls, constant, last_name, nodes
from ...folder import Folder
from ...libraries.replacements import CONFIG_DEFAULTS
from ...repair import Defect, repair_list
from .edits import BY_HAND, Rewrite, insert_before, report
from .flow import owner_of

REPAIRS, repair = repair_list()
PUBLISHED = re.compile("|".join(family.published for family in FAMILIES if family.published).encode(), re.I)
DROP = '{inputs} = {{name: value for name, value in {inputs}.items() if name != "labels" or value is not None}}'


@repair("drop-absent-labels", "drop the `labels=None` of unlabelled rows", "去掉无标签样本的 `labels=None`")
def drop_absent_labels(folder: Folder) -> Iterator[Defect]:
    if not folder.has("transformers", ">=4.40"):
        return
    for script in folder.scripts:
        if not all(word in script.text for word in ("prediction_step", "Seq2SeqTrainer", "DataCollatorForSeq2Seq")):
            continue
        for step in nodes(script.tree, ast.FunctionDef):
            if step.name == "prediction_step" and _hands_on_unseen_labels(step) and _has_unlabelled_rows(script):
                first = step.body[1] if ast.get_docstring(step) is not None else step.body[0]
                line = DROP.format(inputs=step.args.args[2].arg)
                yield report("eval-returns-no-loss", script, step, Rewrite.of(insert_before(script, first, line)), None)


def _hands_on_unseen_labels(step: ast.FunctionDef) -> bool:
    hands_on = any(last_name(owner_of(call)) == "super" for call in calls(step, "prediction_step"))
    return hands_on and len(step.args.args) > 2 and all(node.value != "labels" for node in nodes(step, ast.Constant))


def _has_unlabelled_rows(script: Source) -> bool:
    returned = (node.value for node in nodes(script.tree, ast.Return) if isinstance(node.value, ast.Dict))
    rows = ({constant(key) for key in row.keys} for row in returned)
    return any("input_ids" in keys and keys.isdisjoint(("labels", "label", ...)) for keys in rows)


def with_old_default(folder: Folder, script: Source, node: ast.Attribute) -> Rewrite:
    """For `config.num_beams` and its like. transformers 5 also drops a value that config.json gives them.

    The models of the family table give none, so for them the default is what the script got.
    """
    if not isinstance(node.ctx, ast.Load) or node in index(script).in_f_strings or node.lineno != node.end_lineno:
        return BY_HAND
    read = f'getattr({script.segment(node.value)}, "{node.attr}", {CONFIG_DEFAULTS[node.attr]})'
    model = folder.context.model
    if model:
        is_known = any(family.model_type == model.model_type for family in FAMILIES)
    else:
        is_known = any(map(PUBLISHED.search, folder.project.files.values()))
    return Rewrite.of(script.replace(node, read), safe=is_known)
