"""Make the settings that transformers 5 saved mean the same to transformers 4, which many serving engines pin."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from glm_doctor_quant.common.families import NATIVE_TYPES
from glm_doctor_quant.common.text import Text

from ..folder import Folder
from ..libraries.installed import read_if_possible
from ..repair import Defect, Severity, repair_list, setting_defect
from .settings import CONFIG, TOKENIZER

REPAIRS, repair = repair_list()
ID = "saved-by-transformers-5"
NUMBERS = ("rope_theta", "partial_rotary_factor")
# Where transformers 4's config has names of its own for those, or for the base of its local layers.
OWN_NAMES = {"gpt_neox": ("rotary_emb_base", "rotary_pct")}
LOCAL_BASES = {"gemma3_text": "rope_local_base_freq", "gemma3n_text": "rope_local_base_freq"}
OWN_EXPERT_COUNT = ("qwen3_moe", "qwen3_vl_moe")
IGNORED = Text("transformers 4 ignores it, with no error.", "transformers 4 会忽略它，而且不报错。")


@repair(
    "spell-rope-for-both",
    "state the rope settings as transformers 4 reads them",
    "按 transformers 4 的写法写出 rope 设置",
)
def spell_rope_for_both(folder: Folder) -> Iterator[Defect]:
    config = folder.settings(CONFIG)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    rope = text.get("rope_parameters")
    if not isinstance(rope, dict) or "auto_map" in config:  # a model's own code reads the same names on every release
        return
    kind = str(text.get("model_type"))
    wanted = _as_transformers_4(rope, kind)
    if wanted and kind.startswith(OWN_EXPERT_COUNT) and "num_local_experts" in text:
        wanted["num_experts"] = text["num_local_experts"]
    absent = {name: value for name, value in (wanted or {}).items() if name not in text or (value and not text[name])}
    defaults = _defaults(folder, str(config.get("model_type")))
    if wanted is not None and all(defaults.get(name) == value for name, value in absent.items()):
        return
    document = folder.documents[CONFIG]
    table = next(
        table for table in document.tables if "rope_parameters" in table and table["rope_parameters"].value == rope
    )
    entry = table["rope_parameters"]
    edits = [
        document.replace(table[name], value) if name in table else document.insert_before(entry, name, value)
        for name, value in absent.items()
    ]
    yield setting_defect(ID, document, entry, *edits, severity=_severity(folder), advice=IGNORED)


def _as_transformers_4(rope: dict[str, Any], kind: str) -> dict[str, Any] | None:
    """None if each kind of layer has settings of its own, and we do not know how this model once spelled them."""
    if layers := [value for value in rope.values() if isinstance(value, dict)]:
        if all(value == layers[0] for value in layers):
            return _as_transformers_4(layers[0], kind)
        if kind not in LOCAL_BASES or rope.keys() != {"full_attention", "sliding_attention"}:
            return None
        local = {LOCAL_BASES[kind]: rope["sliding_attention"].get("rope_theta")}
        return (_as_transformers_4(rope["full_attention"], kind) or {}) | local
    names = dict(zip(NUMBERS, OWN_NAMES.get(kind, NUMBERS)))
    settings = {old: rope[new] for new, old in names.items() if new in rope}
    scaling = {name: value for name, value in rope.items() if name not in NUMBERS}
    if all(value in ("default", None) for value in scaling.values()):
        return settings | {"rope_scaling": None}
    # Some models' code asks for `type`, and some for `rope_type`.
    return settings | {"rope_scaling": {"type": scaling.get("rope_type")} | scaling}


def _defaults(folder: Folder, kind: str) -> dict[str, float]:
    """What transformers 4 takes for a setting that is absent: read from its source if it is the one installed."""
    defaults = dict(zip(NUMBERS, (10000.0, 0.5 if kind.startswith(NATIVE_TYPES) else 1.0)))
    if kind.isidentifier() and folder.has("transformers", "<5"):
        source = folder.installed.source(f"transformers.models.{kind}.configuration_{kind}")
        code = read_if_possible(source) if source else ""
        defaults |= {name: float(value) for name, value in re.findall(r"(?m)^ +(\w+)(?::.*)? ?= ?(\d[\d._e]*),$", code)}
    return defaults


@repair(
    "name-tokenizer-for-both", "name the tokenizer as transformers 4 does", "按 transformers 4 的写法写出分词器设置"
)
def name_tokenizer_for_both(folder: Folder) -> Iterator[Defect]:
    settings = folder.settings(TOKENIZER)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        document = folder.documents[TOKENIZER]
        entry = document.tables[0]["tokenizer_class"]
        edit = document.replace(entry, "PreTrainedTokenizerFast")
        yield setting_defect(ID, document, entry, edit, severity=_severity(folder))
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes only a dict under this name
        document = folder.documents[TOKENIZER]
        table = document.tables[0]
        entry = table["extra_special_tokens"]
        edits = [document.rename(entry, "additional_special_tokens")]
        if "additional_special_tokens" in table:
            edits.append(document.remove(table["additional_special_tokens"]))
        yield setting_defect(ID, document, entry, *edits, severity=_severity(folder))


def _severity(folder: Folder) -> Severity:
    return "error" if folder.has("transformers", "<5") else "info"
