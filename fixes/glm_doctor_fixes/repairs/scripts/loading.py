"""Keywords that the installed `from_pretrained` does not take."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from ...editing.scopes import is_none
from ...editing.source import Located, Source, calls, constant, keyword
from ...folder import Folder
from ...libraries.advice import RENAME, THEN
from ...libraries.interfaces import class_body, method_body, source_text
from ...libraries.replacements import MODEL_LOAD, keywords_of
from ...repair import Defect, repair_list
from .edits import (
    BY_HAND,
    Rewrite,
    add_keywords,
    choose_by,
    is_inert,
    remove_keyword,
    rename_keyword,
    report,
    spread_names,
    use,
    writing,
)
from .flow import BITSANDBYTES_SWITCHES, certain_bits, library_class, model_loads, only_value, owner_of
from .guards import allows_for_versions
from .paths import model_names, scripts_of_the_model

REPAIRS, repair = repair_list()
NEW_KEYWORDS = {old: str(keywords_of(*MODEL_LOAD)[old].new) for old in ("use_auth_token", "dtype")}
FLASH = "use_flash_attention_2"
CONFIG_OPTIONS = (
    *(f"bnb_4bit_{name}" for name in ("compute_dtype", "quant_type", "use_double_quant", "quant_storage")),
    *(f"llm_int8_{name}" for name in ("threshold", "skip_modules", "enable_fp32_cpu_offload", "has_fp16_weight")),
)
NOT_TAKEN = Text(
    "transformers {version} does not take `{name}` here.", "transformers {version} 在这里不接受 `{name}`。"
)
ONLY_THE_CONFIG = Text(
    "Pass only `quantization_config=BitsAndBytesConfig(...)`, with this switch inside it, or None for no quantization.",
    "请只传入 `quantization_config=BitsAndBytesConfig(...)`，把这个开关写在其中；不量化时传 None。",
)
CHOOSE_FLASH = Text(
    'Remove it. From transformers 4.36, `attn_implementation="flash_attention_2"` does its job.',
    '请删除它。从 transformers 4.36 起，对应的写法是 `attn_implementation="flash_attention_2"`。',
)
NOT_TRUSTED = Text(
    "{model} has its own code, so this load needs `trust_remote_code=True`.",
    "{model} 自带代码，因此这次加载需要 `trust_remote_code=True`。",
)
BY_HAND_ADVICE = {
    **{old: RENAME.format(old=old, new=new) for old, new in NEW_KEYWORDS.items()},
    **dict.fromkeys(BITSANDBYTES_SWITCHES, ONLY_THE_CONFIG),
    FLASH: CHOOSE_FLASH,
}


@repair("update-load-keywords", "pass from_pretrained the keywords that it takes", "改用 from_pretrained 支持的参数")
def update_load_keywords(folder: Folder) -> Iterator[Defect]:
    loads = [
        (script, load)
        for script in folder.scripts
        for load in model_loads(script)
        if any(argument.arg in BY_HAND_ADVICE for argument in load.keywords)
        or spread_names(script, load, BY_HAND_ADVICE)
    ]
    if not loads:
        return
    model = class_body(source_text(folder.installed, "transformers.modeling_utils"), "PreTrainedModel")
    if not (library := method_body(model, "from_pretrained")):
        return
    lacking = [
        name
        for name in BY_HAND_ADVICE
        if f'kwargs.pop("{name}"' not in library and f"\n        {name}: " not in library
    ]
    version = folder.installed.version("transformers")
    for script, load in loads:
        if not allows_for_versions(script, load):
            for name, node, rewrite in _refused(script, load, lacking, library):
                advice = NOT_TAKEN.format(version=version, name=name)
                advice = advice if rewrite.edits else THEN.format(first=advice, second=BY_HAND_ADVICE[name])
                yield report("load-in-kbit-kwarg", script, node, rewrite, advice)


@repair("trust-the-models-code", "let transformers run the model's own code", "允许 transformers 运行模型自带的代码")
def trust_the_models_code(folder: Folder) -> Iterator[Defect]:
    """Only the user can decide to trust code, so this is never safe. In a terminal, transformers asks instead."""
    for script, model in scripts_of_the_model(folder):
        if not (model.auto_classes and model.model_type) or folder.installed.find(
            f"transformers.models.{model.model_type}"
        ):
            continue
        names = model_names(script)
        for load in calls(script.tree, "from_pretrained"):
            auto = library_class(script, owner_of(load), "transformers")
            path = constant(only_value(script, load.args[0])) if load.args else ...
            is_its_tokenizer = auto == "AutoTokenizer" and model.tokenizer_members and (path is ... or path in names)
            is_given = any(argument.arg in (None, "trust_remote_code") for argument in load.keywords)
            if (is_its_tokenizer or (auto.startswith("AutoModel") and auto in model.auto_classes)) and not is_given:
                rewrite = Rewrite.of(*add_keywords(script, load, "trust_remote_code=True"), safe=False)
                advice = NOT_TRUSTED.format(model=model.name)
                yield report("remote-code-not-trusted", script, load, rewrite, advice, "warning")


def _refused(
    script: Source, load: ast.Call, lacking: list[str], library: str
) -> Iterator[tuple[str, Located, Rewrite]]:
    given = {argument.arg: argument for argument in load.keywords}
    yield from ((name, load, BY_HAND) for name in spread_names(script, load, lacking) or ())
    for old, new in NEW_KEYWORDS.items():
        if old in given and old in lacking:
            yield old, given[old], rename_keyword(script, load, given[old], new)
    if FLASH in given and FLASH in lacking:
        yield FLASH, given[FLASH], _without_flash(script, load, given[FLASH], library)
    if not (switches := [argument for argument in load.keywords if argument.arg in BITSANDBYTES_SWITCHES]):
        return
    name = str(switches[0].arg)
    config = keyword(load, "quantization_config")
    if config is None or is_none(config):
        if name in lacking:
            yield name, switches[0], _into_config(script, load, switches)
        return
    is_on = any(constant(switch.value) is True for switch in switches)
    is_config = isinstance(only_value(script, config), ast.Call)
    if name in lacking or (is_on and is_config and "can't pass `load_in_4bit`" in library):
        # The config has always overruled these. One that may be None leaves the choice to the script's author.
        is_overruled = not is_none(only_value(script, config)) and certain_bits(script, load)
        are_fixed = all(isinstance(switch.value, ast.Constant) for switch in switches)
        can_go = all(map(_is_off, switches)) or (is_overruled and are_fixed)
        yield name, switches[0], Rewrite.of(*(remove_keyword(script, s) for s in switches)) if can_go else BY_HAND


def _without_flash(script: Source, load: ast.Call, switch: ast.keyword, library: str) -> Rewrite:
    if _is_off(switch):
        return Rewrite.of(remove_keyword(script, switch))
    edits = choose_by(script, switch, "attn_implementation", '"flash_attention_2"', "None")
    return writing(script, load, ["attn_implementation"], *edits) if "attn_implementation" in library else BY_HAND


def _is_off(switch: ast.keyword) -> bool:
    return constant(switch.value) in (False, None)


def _into_config(script: Source, load: ast.Call, switches: list[ast.keyword]) -> Rewrite:
    live = [switch for switch in switches if not _is_off(switch)]
    options = [argument for argument in load.keywords if str(argument.arg).startswith(("bnb_4bit_", "llm_int8_"))]
    are_inert = all(is_inert(option.value) for option in options)
    if not live:
        removals = [remove_keyword(script, argument) for argument in (*switches, *options)]
        return Rewrite.of(*removals) if are_inert else BY_HAND
    if not (spelling := use(script, "transformers.BitsAndBytesConfig", load.func)):
        return BY_HAND
    config, edits = spelling
    kept = {*live, *options}
    places = [place for place, argument in enumerate(load.keywords) if argument in kept]
    stretch = load.keywords[places[0] : places[-1] + 1]
    is_on = any(constant(switch.value) is True for switch in live)
    can_reorder = all(is_inert(argument.value) for argument in stretch)
    if len(live) == 1 and not is_on and are_inert:
        first = live[0]
        inside = ", ".join([f"{live[0].arg}=True", *map(script.segment, options)])
        edits += choose_by(script, first, "quantization_config", f"{config}({inside})", "None")
        keeps_order = can_reorder or not options
    elif is_on or can_reorder:
        first = stretch[0]
        inside = ", ".join(script.segment(argument) for argument in stretch if argument in kept)
        tests = " or ".join(_operand(script, switch.value) for switch in live)
        condition = "" if is_on else f" if {tests} else None"
        edits.append(script.replace(first, f"quantization_config={config}({inside}){condition}"))
        keeps_order = can_reorder or len(stretch) == len(kept)
    else:
        return BY_HAND  # an expression would be worked out twice, or not at all
    empty = [argument for argument in load.keywords if argument.arg == "quantization_config"]
    edits += [remove_keyword(script, argument) for argument in (*switches, *options, *empty) if argument is not first]
    # What comes through `**` would stay outside the config.
    named = {argument.arg for argument in load.keywords}
    others = {"quantization_config", *BITSANDBYTES_SWITCHES, *CONFIG_OPTIONS} - named
    return writing(script, load, others, *edits).safe_only_if(keeps_order)


def _operand(script: Source, value: ast.expr) -> str:
    return f"({script.segment(value)})" if isinstance(value, ast.IfExp) else script.segment(value)
