"""What a script or a framework's arguments do with a model, held against that model's own files."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from glm_doctor_quant.common.families import FAMILIES, UNKNOWN, of_all
from glm_doctor_quant.common.text import Text

from ...context import NamedFolder
from ...editing.document import Document, Entry, UnparsableError
from ...editing.memory import remembered
from ...editing.source import Source, calls, constant, keyword, last_name
from ...folder import Folder
from ...repair import Defect, Severity, repair_list, setting_defect
from .edits import BY_HAND, Rewrite, report
from .flow import is_conditional, library_class, model_loads, only_value, origin, owner_of
from .paths import fixed_path, scripts_of_the_model

REPAIRS, repair = repair_list()
# For each framework in the families' `Templates`, its keys for the model.
MODEL_KEYS = {"llama_factory": ("model_name_or_path",), "swift": ("model", "model_id_or_path")}
DTYPE_KEYS = ("dtype", "torch_dtype", "infer_dtype")
FLOAT16 = ("float16", "half", "fp16")
IS_ADAPTER = Text("{path} holds an adapter{base}.", "{path} 中是适配器{base}。")
OF_BASE = Text(" for {base}", "，其基座是 {base}")
IS_BFLOAT16 = Text("{path} is a bfloat16 model.", "{path} 是 bfloat16 模型。")
TAKES = Text("{family} takes `{template}`.", "{family} 应使用 `{template}`。")
ONE_OF = Text("This model's own is one of: {templates}.", "该模型自己的模板是以下之一：{templates}。")
CHOOSES = Text(
    "Leave this setting out, and ms-swift chooses the model's own.", "删除这项设置，ms-swift 会自动选用模型自己的模板。"
)


@repair("load-from-the-base", "load an adapter's tokenizer from its base", "从适配器的基座模型加载分词器")
def load_from_the_base(folder: Folder) -> Iterator[Defect]:
    id = "adapter-loaded-as-model"
    for script in folder.scripts:
        for load in (*calls(script.tree, "from_pretrained"), *_engines(script)):
            place, path, named = _named(folder, script, load)
            if place and named and named.is_adapter and _needs_a_whole_model(folder, script, load, named):
                # The base's weights in place of the adapter would run, and silently lose the fine-tune.
                is_tokenizer = "Tokenizer" in last_name(owner_of(load))
                can_move = is_tokenizer and named.base and not is_conditional(script, load)
                rewrite = Rewrite.of(script.replace(place, ascii(named.base))) if can_move else BY_HAND
                severity: Severity | None = "warning" if is_conditional(script, load) else None
                yield report(id, script, load, rewrite, _is_adapter(path, named), severity)
    for document, table, framework, model in _jobs(folder, "template"):
        named = folder.context.look_up(model.value)
        if named and named.is_adapter and framework == "llama_factory" and "template" in table:
            yield setting_defect(id, document, model, advice=_is_adapter(model.value, named))


def _needs_a_whole_model(folder: Folder, script: Source, load: ast.Call, adapter: NamedFolder) -> bool:
    name = library_class(script, owner_of(load), "transformers")
    if "Tokenizer" in name:
        return not adapter.has_tokenizer
    if load in model_loads(script):  # later releases load the base and add the adapter by themselves
        return folder.has("transformers", "<4.33") and keyword(load, "config") is None
    return name == "AutoConfig" or load in _engines(script)


def _is_adapter(path: str, adapter: NamedFolder) -> Text:
    return IS_ADAPTER.format(path=path, base=OF_BASE.format(base=adapter.base) if adapter.base else "")


@repair("load-in-bfloat16", "load a bfloat16 model in bfloat16", "以 bfloat16 加载 bfloat16 模型")
def load_in_bfloat16(folder: Folder) -> Iterator[Defect]:
    """Unsafe, since a GPU before Ampere has no bfloat16."""
    id = "bf16-model-in-fp16"
    usual = {script.name: model.name for script, model in scripts_of_the_model(folder)}
    for script in folder.scripts:
        for load in (*model_loads(script), *_engines(script)):
            if (cast := _to_float16(script, load)) is None or is_conditional(script, load):
                continue
            _, path, named = _named(folder, script, load)
            if named is None and script.name in usual:
                path = usual[script.name]
                named = folder.context.look_up(path)
            if named and named.is_bfloat16:
                yield report(id, script, cast, _to_bfloat16(script, cast), IS_BFLOAT16.format(path=path))
    for document, table, _, model in _jobs(folder, rf"dtype\W+({'|'.join(FLOAT16)})"):
        for entry in (table[key] for key in DTYPE_KEYS if key in table and table[key].value in FLOAT16):
            if (named := folder.context.look_up(model.value)) and named.is_bfloat16:
                edit = document.replace(entry, "bf16" if entry.value == "fp16" else "bfloat16")
                yield setting_defect(id, document, entry, edit, safe=False, advice=IS_BFLOAT16.format(path=model.value))


def _to_float16(script: Source, load: ast.Call) -> ast.expr | None:
    """The dtype that it is given, or the `.half` that follows it."""
    for given in filter(None, (keyword(load, key) for key in DTYPE_KEYS)):
        value = only_value(script, given)
        if constant(value) in FLOAT16 or origin(script, value) in ("torch.float16", "torch.half"):
            return given
    return _halved(script).get(load)


@remembered
def _halved(script: Source) -> dict[ast.expr, ast.expr]:
    """Each value that is always cast to float16, with its `.half`."""
    found: dict[ast.expr, ast.expr] = {}
    for cast in calls(script.tree, "half"):
        owner = only_value(script, owner_of(cast))
        while (
            isinstance(owner, ast.Call)
            and last_name(owner) in ("cuda", "eval", "to")
            and owner_of(owner) is not owner.func
        ):
            owner = owner_of(owner)
        if not is_conditional(script, cast):
            found.setdefault(owner, cast.func)
    return found


def _to_bfloat16(script: Source, cast: ast.expr) -> Rewrite:
    text, count = re.subn(r"""\b(?:float16|half)(?=['"]?$)""", "bfloat16", script.segment(cast))
    return Rewrite.of(script.replace(cast, text), safe=False) if count and not isinstance(cast, ast.Name) else BY_HAND


@repair("use-the-models-template", "name the model's own prompt template", "改用模型自己的提示词模板")
def use_the_models_template(folder: Folder) -> Iterator[Defect]:
    """Unsafe, since what was trained with one template needs that one. A name that we do not know is the user's own."""
    known = of_all(lambda family: sum(family.prompt.templates, ()), (*FAMILIES, UNKNOWN))
    for document, table, framework, model in _jobs(folder, "template"):
        entry = table.get("template") or table.get("template_type")
        is_tuned = table.keys() & {"adapter_name_or_path", "checkpoint_dir", "adapters", "ckpt_dir"}
        is_pretraining = "stage" in table and table["stage"].value == "pt"
        if not entry or entry.value not in known or is_tuned or is_pretraining:
            continue
        named = folder.context.look_up(model.value)
        rows = [family for family in FAMILIES if named and named.is_for_chat and family.name in named.families]
        fitting = [getattr(family.prompt.templates, framework) for family in rows]
        if not fitting or not all(fitting) or any(entry.value in names for names in fitting):
            continue
        if framework == "swift":  # whose names change from release to release
            advice, edits = CHOOSES, [document.remove(entry)]
        elif len(rows) == 1 and rows[0].prompt.template and named and not named.is_descendant:
            advice = TAKES.format(family=rows[0].name, template=fitting[0][0])
            edits = [document.replace(entry, fitting[0][0])]
        else:
            advice, edits = ONE_OF.format(templates=", ".join(dict.fromkeys(sum(fitting, ())))), []
        yield setting_defect("prompt-template-mismatch", document, entry, *edits, safe=False, advice=advice)


def _engines(script: Source) -> list[ast.Call]:
    return [call for call in calls(script.tree, "LLM") if origin(script, call.func) == "vllm.LLM"]


def _named(folder: Folder, script: Source, load: ast.Call) -> tuple[ast.expr | None, str, NamedFolder | None]:
    """Where a load names its folder, that name if it is fixed, and what is known of the folder."""
    given = (*load.args[:1], keyword(load, "pretrained_model_name_or_path"), keyword(load, "model"))
    place = next(filter(None, given), None)
    path = fixed_path(script, only_value(script, place)) if place else None
    return place, path or "", folder.context.look_up(path) if path else None


def _jobs(folder: Folder, pattern: str) -> Iterator[tuple[Document, dict[str, Entry], str, Entry]]:
    """Each set of arguments that names a model, in the files that have this pattern, with its framework."""
    for document in folder.arguments.values():
        if not re.search(pattern, document.text):
            continue
        try:
            tables = document.tables
        except UnparsableError:  # the verdict lists it as not examined
            continue
        for table in tables:
            for framework, keys in MODEL_KEYS.items():
                model = next((table[key] for key in keys if key in table), None)
                if model and isinstance(model.value, str) and model.value:
                    yield document, table, framework, model
                    break
